"""The files that `convert` writes beside the weights, and those that it leaves behind."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from regiontensor.cli.conversion import Conversion, adopted_config
from regiontensor.cli.failures import UsageError
from regiontensor.cli.quantisation import QUANTISATION_FILES
from regiontensor.errors import CheckpointError
from regiontensor.formats.checkpoint import neighbourhood, read_from
from regiontensor.formats.discovery import CONFIG, TRAINING_STATE, is_weights
from regiontensor.formats.headers import Checkpoint
from regiontensor.formats.names import BaseName, parse_name
from regiontensor.formats.replacing import Destination
from regiontensor.io.directory import Directory
from regiontensor.io.file import File
from regiontensor.regions.layout import Shape
from regiontensor.units import size_text

_LARGEST = 100 * 10**6
"""Companions are held in memory. No tokenizer comes near this, so a larger file is data of some kind."""

_NESTING = re.compile(r"^((model_)?state_dict|model|module|ema|_orig_mod)\.")
_UNDER_OTHER_NAMES = "consolidated"
"""Meta and Mistral publish the same model a second time, with their own names for its tensors."""


class Surroundings(NamedTuple):
    """What lies in the directory of SRC."""

    directory: Directory
    companions: dict[str, File]
    too_large: list[str]
    weights: list[str]
    directories: list[str]


def surroundings(path: str | Path) -> Surroundings:
    directory, entries = neighbourhood(path)
    weights = [name for name in entries if not entries[name] and is_weights(name)]
    names = [name for name in entries if not entries[name] and not is_weights(name)]
    files = dict(zip(names, directory.map(directory.file, names)))
    return Surroundings(
        directory,
        {name: file for name, file in files.items() if file.size <= _LARGEST},
        [name for name, file in files.items() if file.size > _LARGEST],
        weights,
        [name for name in entries if entries[name]],
    )


def carry(
    around: Surroundings, destination: Path, conversion: Conversion, in_place: bool, overwrite: bool
) -> tuple[dict[str, bytes | File | None], dict[str, list[str]]]:
    """The files to commit with the weights, and the names under each heading of the summary."""
    stale: tuple[str, ...] = QUANTISATION_FILES if conversion.was_quantised and conversion.is_plain else ()
    changed = dict(conversion.changed_files)
    if in_place and conversion.source:
        main = Destination(str(destination)).read().files
        if main and conversion.source.files[0] not in main:  # the config describes the model, and this lies beside it
            stale = ()
            changed.pop(CONFIG, None)
    for name in stale:
        if (destination / name).exists() and name not in changed:
            raise UsageError(f"{destination / name} would call the new weights quantised. Move it away first.")
    # If SRC brings no config, the one that lies in DST is what the new weights will be loaded by.
    if CONFIG not in around.companions and not in_place:
        if config := adopted_config(destination, conversion, overwrite):
            changed[CONFIG] = config
    report = {
        "Updated": [name for name in changed if changed[name] is not None],
        "Left out, as the function asked:": [name for name in changed if changed[name] is None],
    }
    if in_place:
        return {**changed}, report
    offered = [name for name in around.companions if name not in changed]
    small = {name: around.companions[name] for name in offered if name not in stale}
    others = [name for name in around.weights if name not in conversion.source.files]
    further = _further_weights(around.directory, others, conversion.source)
    report |= {
        "Copied": list(small),
        "Copied, not converted:": further,
        "Did not copy, as other copies of the model or a trainer's state:": [n for n in others if n not in further],
        f"Did not copy, as over {size_text(_LARGEST)}:": around.too_large,
        "Did not copy, as nothing is quantised now:": [name for name in offered if name in stale],
        # Some models, such as sentence-transformers, keep a part of themselves in one.
        "Did not copy the sub-directories": [
            name
            for name in around.directories
            if os.path.realpath(os.path.join(around.directory.name, name)) != os.path.realpath(destination)
        ],
    }
    files: dict[str, bytes | File | None] = {name: bytes(file.read_bytes(0, file.size)) for name, file in small.items()}
    return files | dict(zip(further, around.directory.map(around.directory.file, further))) | changed, report


def _further_weights(directory: Directory, names: list[str], source: Checkpoint) -> list[str]:
    """Those of the weight files `names` that are not the model of `source` again, such as a draft or value head."""
    if not source:  # the function has opened files of its own choice
        return []
    groups: defaultdict[tuple[BaseName, str], list[str]] = defaultdict(list)
    for name in names:
        if (parsed := parse_name(name)) and not TRAINING_STATE.fullmatch(name):
            groups[parsed.base, parsed.suffix].append(name)
    own = parse_name(source.files[0])
    further = []
    for (base, suffix), files in groups.items():
        if base.stem.partition(".")[0] == _UNDER_OTHER_NAMES:
            continue
        held: dict[str, Shape] = {}
        for name in files:
            with suppress(CheckpointError):  # `.bin` is the suffix of all kinds of data
                part = read_from(directory, [directory.file(name)])
                held |= {tensor: part.layout(tensor).shape for tensor in part}
        if base.stem == (own.base.stem if own else "model"):
            # Under the model's own name, only a shard or variant with nothing in common with it is something else.
            is_part = suffix == "safetensors" and (bool(base.variant) or base.single_file not in files)
            is_further = is_part and bool(held) and held.keys().isdisjoint(source)
        else:
            is_further = not _covers(held, source)
        further += files if is_further else []
    return sorted(further)


def _covers(held: Mapping[str, Shape], source: Checkpoint) -> bool:
    """Whether most tensors of `source` are among those `held`, perhaps as a trainer's checkpoint nests them."""
    shapes = {(key, shape) for name, shape in held.items() for key in (name, _NESTING.sub("", name))}
    return 2 * sum((name, source.layout(name).shape) in shapes for name in source) > len(source)
