"""From SRC, `--with`, `--set` and `--dtype` to symbolic results, for `convert` and `plan` alike."""

import copy
import json
from argparse import Namespace
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from regiontensor.checkpoint import open_checkpoint
from regiontensor.cli.dtypes import are_plain, cast, drop_quantisation, main_dtype, quantised, set_dtype
from regiontensor.cli.failures import UsageError
from regiontensor.cli.functions import Function
from regiontensor.cli.tables import fold
from regiontensor.formats.validation import parsing
from regiontensor.storage.file import File
from regiontensor.trace.tensor import RegionTensor
from regiontensor.units import counted

CONFIG = "config.json"
_MOST_UNUSED = 10


class Conversion(NamedTuple):
    tensors: dict[str, torch.Tensor]
    config: bytes | None
    """The new config.json, if it differs from the old."""

    unused: list[str]
    """The tensors of SRC that no result is made from."""

    dequantised: bool = False
    """Whether SRC has quantised weights, and the results have none."""

    def describe_unused(self) -> str:
        if not self.unused:
            return ""
        names = list(fold(dict.fromkeys(self.unused)))
        if len(names) > _MOST_UNUSED:
            names[_MOST_UNUSED:] = ["..."]
        return "\n  ".join([f"{counted(len(self.unused), 'source tensor')} unused:", *names])


def trace(options: Namespace, companions: Iterable[File]) -> Conversion:
    functions = [Function(reference) for reference in options.functions]
    settings = dict(options.settings)
    _check(functions, settings)
    opens_source = bool(functions) and functions[0].opens_source
    tensors: dict[str, torch.Tensor] = {} if opens_source else dict(open_checkpoint(options.source))
    if not tensors and not opens_source:
        raise UsageError("SRC holds no torch tensors. Other values, such as NumPy arrays, are not read.")
    if not functions and not options.dtype:
        return Conversion(tensors, None, [])

    # Now, since the functions may write to these tensors.
    stored, old_dtype = {name: _sources([tensor]) for name, tensor in tensors.items()}, main_dtype(tensors)
    was_quantised = bool(quantised(tensors))
    old_config = next((_read_config(file) for file in companions if file.base_name == CONFIG), None)
    config = copy.deepcopy(old_config)
    for function in functions:
        tensors = function(options.source if function.opens_source else tensors, config, settings)
    if functions and not tensors:
        raise UsageError(f"{functions[-1].name} returned no tensors. Check its names against `regiontensor inspect`.")
    dequantised = was_quantised and are_plain(tensors)
    if config and dequantised:
        drop_quantisation(config)
    if options.dtype:
        tensors = cast(tensors, options.dtype, config or {})
    if config and (dtype := main_dtype(tensors)) and (options.dtype or dtype != old_dtype):
        set_dtype(config, dtype)
    used = _sources(tensors.values())
    unused = [name for name, sources in stored.items() if not sources <= used]
    return Conversion(tensors, None if config == old_config else _encode(config), unused, dequantised)


def adopted_config(file: File, tensors: Mapping[str, torch.Tensor]) -> bytes | None:
    """A config that was written for other weights, made true of these. None if it is so already."""
    old_config = _read_config(file)
    config = copy.deepcopy(old_config)
    if are_plain(tensors):
        drop_quantisation(config)
    if dtype := main_dtype(tensors):
        set_dtype(config, dtype)
    return None if config == old_config else _encode(config)


def _check(functions: list[Function], settings: Mapping[str, str]) -> None:
    known = {name for function in functions for name in function.parameters} - {"config"}
    for name in settings:
        if name not in known:
            raise UsageError(
                f"--set {name}: no function of --with takes that. There is {', '.join(sorted(known)) or 'none'} to set."
            )
    for function in functions[1:]:
        if function.opens_source:
            raise UsageError(f"{function.name} opens SRC itself, so it must be the first --with.")


def _sources(tensors: Iterable[torch.Tensor]) -> set[str]:
    return {name for tensor in tensors if isinstance(tensor, RegionTensor) for name in tensor.sources()}


def _read_config(file: File) -> dict[str, Any]:
    # Not msgspec: transformers writes Infinity and NaN.
    with parsing(file, "its JSON"):
        config = json.loads(file.read_bytes(0, file.size))
        if not isinstance(config, dict):
            raise ValueError("it is not an object")
    return config


def _encode(config: object) -> bytes:
    try:
        return (json.dumps(config, indent=2) + "\n").encode()
    except (TypeError, ValueError) as error:
        raise UsageError(f"The changed config cannot be written: {error}. Put only JSON values in it.") from None
