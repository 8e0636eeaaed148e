"""From SRC, `--with`, `--set` and `--dtype` to symbolic results, for `convert` and `plan` alike."""

import copy
import json
from argparse import Namespace
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from regiontensor.api.load import readable, symbolic_tensors
from regiontensor.cli.casting import PLAIN, checked_cast, kinds_of, main_dtype, narrows, set_dtype, wider_than_the_bulk
from regiontensor.cli.failures import UsageError
from regiontensor.cli.functions import SUPPLIED, Function
from regiontensor.cli.listings import folded_list, source_remarks
from regiontensor.cli.quantisation import are_plain, drop_quantisation, quantised, refuse_quantised
from regiontensor.compat import without_collection
from regiontensor.errors import CheckpointError
from regiontensor.formats.checkpoint import read_checkpoint
from regiontensor.formats.discovery import CONFIG, is_weights
from regiontensor.formats.headers import Checkpoint, read_json_object
from regiontensor.io.commit import is_file_name
from regiontensor.io.file import File
from regiontensor.io.local import LocalFile
from regiontensor.regions.ledger import Ledger
from regiontensor.trace.tensor import RegionTensor
from regiontensor.units import counted


@dataclass
class Conversion:
    source: Checkpoint
    """Empty if the function opens SRC itself, and SRC is not one checkpoint."""

    tensors: dict[str, torch.Tensor]
    metadata: dict[str, str]
    changed_files: dict[str, bytes | None] = field(default_factory=dict)
    """The new contents of the config and of other companions. None is for one that a function removed."""

    unused: list[str] = field(default_factory=list)
    """The tensors of SRC that no result is made from."""

    uncast: list[str] = field(default_factory=list)
    narrowed: dict[str, torch.Tensor] = field(default_factory=dict)
    """The results that `--dtype` could overflow, as they were before it."""

    is_plain: bool = False
    """Whether no result is quantised."""

    was_quantised: bool = False
    tracing: list[str] = field(default_factory=list)
    """What the functions read and kept, for people."""

    def remarks(self) -> list[str]:
        """What tracing took, and what the results lack or have other than was asked."""
        return [
            *self.tracing,
            *folded_list(
                f"{counted(len(self.uncast), 'tensor')} stored wider than the rest, so not cast:", self.uncast
            ),
            *folded_list(f"{counted(len(self.unused), 'source tensor')} unused:", self.unused),
            *source_remarks(self.source),
        ]


def trace(options: Namespace, companions: Mapping[str, File]) -> Conversion:
    functions = [Function(reference) for reference in options.functions]
    settings = dict(options.settings)
    _check(functions, settings)
    opens_source = bool(functions) and functions[0].opens_source
    with without_collection():
        source = Checkpoint()
        with suppress(*[CheckpointError] * opens_source):
            source = read_checkpoint(options.source)
        opened = symbolic_tensors(source)
    if not opened and not opens_source:
        raise UsageError("SRC holds no tensors.")
    tensors: dict[str, Any] = opened
    if not functions and not options.dtype:
        return Conversion(source, tensors, opened.metadata, is_plain=are_plain(tensors, ()))

    # Now, since the functions may write to these tensors.
    stored, old_dtype = _sources(tensors), main_dtype(known := readable(tensors))
    kinds, quantised_names = kinds_of(known), set(quantised(known))
    codes = _union(stored, quantised_names)
    old_config = read_json_object(companions[CONFIG]) if CONFIG in companions else None
    wanted = any("companion_files" in function.parameters for function in functions)
    old_files = {name: bytes(file.read_bytes(0, file.size)) for name, file in companions.items() if wanted}
    old_files.pop(CONFIG, None)
    config, files = copy.deepcopy(old_config), dict(old_files)
    with (ledger := Ledger()).open():
        for function in functions:
            first = options.source if function.opens_source else tensors
            tensors = function(first, {"config": config, "companion_files": files}, settings)
    if functions and not tensors:
        raise UsageError(f"{functions[-1].name} returned no tensors. Check its names against `regiontensor inspect`.")

    made_from = _sources(tensors)
    used = _union(made_from, tensors) | ledger.dropped
    # A real result does not say what it is made from, so it stands for the stored tensor of its name.
    made_from = {name: found or stored.get(name, found) for name, found in made_from.items()}
    conversion = Conversion(source, tensors, opened.metadata, _changes(old_files, files), was_quantised=bool(codes))
    conversion.tracing = ledger.report()
    conversion.unused = [] if opens_source else [name for name, sources in stored.items() if not sources <= used]
    conversion.is_plain = are_plain(tensors, {name for name, found in made_from.items() if not found or found & codes})
    if codes and conversion.is_plain:
        drop_quantisation(config or {})
        conversion.metadata = {key: text for key, text in opened.metadata.items() if "quantization" not in key}
    if options.dtype:
        refuse_quantised(tensors, config or {})
        needed = _union(made_from, tensors)
        bulk = {name: kind for name, kind in kinds.items() if stored[name] & needed}
        wide = _union(stored, wider_than_the_bulk(bulk, quantised_names))
        narrow = _union(stored, bulk) - wide
        kept = [name for name, found in made_from.items() if found & wide and not found & narrow]
        # Where nothing says how a result was stored, the other results are all there is to go by.
        for name in wider_than_the_bulk(kinds_of(tensors)):
            is_constant = isinstance(tensors[name], RegionTensor) and not made_from[name]
            if not is_constant and not made_from[name] & (wide | narrow):
                kept.append(name)
        _cast(conversion, PLAIN[options.dtype], kept)
    if config and (dtype := main_dtype(conversion.tensors)) and (options.dtype or dtype != old_dtype):
        set_dtype(config, dtype)
    if config != old_config:
        conversion.changed_files[CONFIG] = _encode(config)
    return conversion


def _cast(conversion: Conversion, dtype: torch.dtype, wide: list[str]) -> None:
    floats = {name: tensor for name, tensor in conversion.tensors.items() if tensor.dtype.is_floating_point}
    conversion.uncast = [name for name in wide if name in floats and floats[name].dtype.itemsize > dtype.itemsize]
    for name in conversion.uncast:
        del floats[name]
    conversion.narrowed = {name: tensor for name, tensor in floats.items() if narrows(tensor.dtype, dtype)}
    conversion.tensors = conversion.tensors | {
        name: checked_cast(tensor, dtype) if name in conversion.narrowed else tensor.to(dtype)
        for name, tensor in floats.items()
    }


def adopted_config(destination: Path, conversion: Conversion, overwrite: bool) -> bytes | None:
    """The config in DST, which was written for other weights, made true of these. None if there is nothing to do."""
    if not (path := destination / CONFIG).is_file():
        return None
    old_config = read_json_object(LocalFile(path))
    config = copy.deepcopy(old_config)
    if conversion.is_plain:
        drop_quantisation(config)
    if dtype := main_dtype(conversion.tensors):
        set_dtype(config, dtype)
    if config == old_config:
        return None
    if not overwrite:
        raise UsageError(
            f"{path} names another dtype or quantisation than the new weights have. "
            "Pass --overwrite to update it, or choose another directory."
        )
    return _encode(config)


def _check(functions: list[Function], settings: Mapping[str, str]) -> None:
    known = {name for function in functions for name in function.parameters} - {*SUPPLIED}
    for name in settings:
        if name not in known:
            raise UsageError(
                f"--set {name}: no function of --with takes that. There is {', '.join(sorted(known)) or 'none'} to set."
            )
    for function in functions[1:]:
        if function.opens_source:
            raise UsageError(f"{function.name} opens SRC itself, so it must be the first --with.")


def _sources(tensors: Mapping[str, torch.Tensor]) -> dict[str, set[str]]:
    return {name: tensor.sources() if isinstance(tensor, RegionTensor) else set() for name, tensor in tensors.items()}


def _union(sources: Mapping[str, set[str]], names: Iterable[str]) -> set[str]:
    return {source for name in names for source in sources[name]}


def _changes(old: Mapping[str, bytes], new: Mapping[str, object]) -> dict[str, bytes | None]:
    changes: dict[str, bytes | None] = {name: None for name in old if name not in new}
    for name, contents in new.items():
        if not isinstance(contents, bytes) or not is_file_name(name) or is_weights(name) or name == CONFIG:
            raise UsageError(
                f"companion_files[{name!r}] cannot be written. Give bytes, under a plain file name that is neither "
                "config.json nor that of weights."
            )
        if contents != old.get(name):
            changes[name] = contents
    return changes


def _encode(config: object) -> bytes:
    try:
        return (json.dumps(config, indent=2) + "\n").encode()
    except (TypeError, ValueError) as error:
        raise UsageError(f"The changed config cannot be written: {error}. Put only JSON values in it.") from None
