"""Which of the files in a directory are the checkpoint, judging by their names."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from regiontensor.errors import CheckpointError
from regiontensor.formats.headers import json_object
from regiontensor.formats.names import VARIANT, BaseName, is_index, parse_name
from regiontensor.formats.safetensors import read_index
from regiontensor.io.commit import JOURNAL, WORKSPACE
from regiontensor.io.directory import Directory

CONFIG = "config.json"
NAMED_WEIGHTS = "transformers_weights"
"""The key of a config that names the file which transformers starts from."""

INDEX_SUFFIX = ".index.json"
DCP_METADATA = re.compile(r"(__\d+)?\.metadata")
RANK_FILE = re.compile(r"shard-(?P<rank>\d+)-model-(?P<number>\d+)-of-\d+\.safetensors")

_ENTRY_POINTS = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
STANDARD_NAMES = (*_ENTRY_POINTS, *(name + INDEX_SUFFIX for name in _ENTRY_POINTS), ".metadata")
STANDARD_COMPANIONS = (
    *(CONFIG, "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja"),
)

TRAINING_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.(bin|pt|pth|safetensors)")
_OTHER_WEIGHTS = re.compile(
    r".*\.(distcp|metadata|index(\.\w+)?\.json|gguf|h5|keras|mlmodel|msgpack|nemo|onnx|onnx_data|ot|tflite)"
)

_RANKS = BaseName("shard-*-model")
_VARIANT = rf"\.(?![\w-]*-of-\d+\.){VARIANT}"
_SHARD_VARIANT = rf"(\.{VARIANT})?"
_NUMBER = r"-\d+-of-\d+"
_ANY_INDEX = r"(\.[\w-]+)?\.index(\.[\w-]+)?\.json"
# In order of preference. Of the files in a directory, only those that match the first pattern to match any count.
_KINDS = (
    r"model\.safetensors(\.index\.json)?",
    r"diffusion_pytorch_model\.safetensors(\.index\.json)?",
    r".+\.safetensors\.index\.json",
    DCP_METADATA.pattern,
    RANK_FILE.pattern,
    rf"model(\.safetensors)?{_NUMBER}\.safetensors",
    r"pytorch_model\.bin(\.index\.json)?",
    r"diffusion_pytorch_model\.bin(\.index\.json)?",
    rf"(diffusion_pytorch_)?model({_VARIANT}\.safetensors|\.safetensors{_ANY_INDEX})",
    rf"(diffusion_pytorch_)?model{_SHARD_VARIANT}{_NUMBER}{_SHARD_VARIANT}\.safetensors",
    rf"(adapter_model|pytorch_lora_weights)({_VARIANT})?\.safetensors",
    r"(adapter_model|pytorch_lora_weights)\.bin",
    rf"(diffusion_)?pytorch_model({_VARIANT}\.bin|\.bin{_ANY_INDEX})",
    rf"(diffusion_)?pytorch_model{_SHARD_VARIANT}{_NUMBER}{_SHARD_VARIANT}\.bin",
    r"model\.(bin|pt|pth|ckpt)",
    r".+\.safetensors",
    rf".+\.(bin|pt|pth){_ANY_INDEX}",
    r".+\.(bin|pt|pth|ckpt)",
)


def checkpoint_names(directory: Directory) -> list[str]:
    """One index, the metadata of a distributed checkpoint, or weight files that together are the checkpoint."""
    entries = directory.entries(STANDARD_NAMES)
    names = candidates(entries)
    # A commit moves the first kind out first and in last, so where that is present the rest is whole.
    if WORKSPACE in entries and not _matching(_KINDS[0], names) and (not names or _is_committing(directory, entries)):
        raise CheckpointError(
            f"{directory.name} holds no whole checkpoint: a save into it was interrupted, or is still running. "
            "Rerun the save. To get back what the directory held before, call `regiontensor.recover(directory)`: "
            "a conversion in place needs that first, and `regiontensor convert` does it by itself."
        )
    # With the files of one checkpoint, the config has nothing to choose between.
    if len(names) != 1 or any(entries.values()) or len({name[:2] for name in map(parse_name, entries) if name}) > 1:
        if isinstance(named := read_config(directory, entries).get(NAMED_WEIGHTS), str):
            with suppress(CheckpointError):  # the name may be left over from an earlier save
                directory.listed_file(named, directory.file(CONFIG))
                names = [named]
    if not names:
        raise _no_checkpoint(directory, entries)
    if len(names) > 1 and any(map(is_index, names)):
        return [_choose(directory, names)]
    _check_numbering(directory, names)
    return names


def candidates(entries: Mapping[str, bool]) -> list[str]:
    """The files of the most preferred kind that is present, whether or not they make one whole checkpoint."""
    files = sorted(name for name, is_directory in entries.items() if not is_directory and not _is_stray(name))
    names: list[str] = next(filter(None, (_matching(kind, files) for kind in _KINDS)), [])
    bases = {name: parsed.base for name in names if (parsed := parse_name(name))}
    plain = {base.stem for base in bases.values() if not base.variant}
    return [name for name in names if name not in bases or not (bases[name].variant and bases[name].stem in plain)]


def is_weights(name: str) -> bool:
    """Whether it names weights or an index, in any format."""
    return bool(parse_name(name) or _OTHER_WEIGHTS.fullmatch(name))


def read_config(directory: Directory, entries: Mapping[str, bool]) -> dict[str, Any]:
    """Empty if there is none. So is a damaged one, unless it may say where the weights are."""
    if CONFIG not in entries or entries[CONFIG]:
        return {}
    text = b""
    try:
        file = directory.file(CONFIG)
        text = bytes(file.read_bytes(0, file.size))
        return json_object(file, text)
    except CheckpointError:
        if NAMED_WEIGHTS.encode() in text:
            raise
        return {}


def _choose(directory: Directory, names: list[str]) -> str:
    """A single file and an index are rivals, unless the index lists that file or none of its own are left."""
    if len(names) == 2 and len(indexes := list(filter(is_index, names))) == 1:
        [index], [single] = indexes, set(names).difference(indexes)
        with suppress(CheckpointError):
            shards = set(read_index(directory.file(index)).weight_map.values())
            if single in shards:
                return index
            if not {shard.partition("/")[0] for shard in shards} & directory.entries(shards).keys():
                return single
    raise CheckpointError(
        f"{directory.name} holds both {names[0]} and {names[1]}, and nothing says which is current. "
        "Pass the path of the one that you mean."
    )


def _is_committing(directory: Directory, entries: dict[str, bool]) -> bool:
    """Whether `entries` may show a commit half done."""
    try:
        directory.file(f"{WORKSPACE}/{JOURNAL}")
    except CheckpointError:
        return directory.entries(STANDARD_NAMES) != entries  # it may have ended since they were listed
    return True


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    return list(filter(re.compile(pattern).fullmatch, names))


def _is_stray(name: str) -> bool:
    return (name.startswith(".") and name != ".metadata") or bool(TRAINING_STATE.fullmatch(name))


def _no_checkpoint(directory: Directory, entries: dict[str, bool]) -> CheckpointError:
    if any(name.endswith(".distcp") for name in entries):
        return CheckpointError(
            f"{directory.name} has .distcp files but no .metadata, which is written last and hidden. "
            "Copy it too, or save the checkpoint again."
        )
    inner = sorted(name for name, is_directory in entries.items() if is_directory and not name.startswith("."))
    return CheckpointError(
        f"{directory.name} holds no checkpoint: found no safetensors, torch.save or DCP files. Pass the path of a file"
        + (f", or of a directory in it such as {', '.join(inner[:5])}." if inner else ", or check the address.")
    )


def _check_numbering(directory: Directory, names: list[str]) -> None:
    """With no index, only their names tell that shards are all there, and of one save."""
    sets: dict[tuple[BaseName, int], set[int]] = {}
    for name in names:
        if (parsed := parse_name(name)) and parsed.number is not None and parsed.shard_count is not None:
            base = _RANKS if RANK_FILE.fullmatch(name) else parsed.base
            sets.setdefault((base, parsed.shard_count), set()).add(parsed.number)
    if len({base for base, _ in sets}) < len(sets):
        raise CheckpointError(
            f"{directory.name} holds shards of several saves, and no index that says which is current. "
            "Restore the index, or remove the older shards."
        )
    for (base, count), numbers in sets.items():
        # Writers count from 1 or from 0. The ranks of a distributed save write only the numbers that they have
        # tensors for.
        if base != _RANKS and not any(all(n in numbers for n in range(first, first + count)) for first in (0, 1)):
            raise CheckpointError(
                f"{directory.name} has no index, and shards are missing: it holds {len(numbers)} of "
                f"{max(count, len(numbers) + 1)} named {'.'.join(filter(None, base))}. "
                "Finish the download, copy or save."
            )
