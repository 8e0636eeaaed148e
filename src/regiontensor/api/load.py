"""Open a checkpoint as symbolic tensors, and load tensors into new memory."""

import copy
import os
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from regiontensor.compat import without_collection
from regiontensor.filling.copies import Device, real_device
from regiontensor.filling.keys import check_dict
from regiontensor.formats.checkpoint import read_checkpoint
from regiontensor.formats.headers import Checkpoint
from regiontensor.planning.destinations import Fresh
from regiontensor.planning.schedule import Output
from regiontensor.regions.layout import row_major
from regiontensor.regions.sources import Source
from regiontensor.runtime.plan import Plan, Progress
from regiontensor.trace.tensor import RegionTensor, Storage, UnreadableTensor, wrap
from regiontensor.trace.wrapping import value_of


class OpenedCheckpoint(dict[str, RegionTensor]):
    metadata: dict[str, str]
    """The strings in the headers of its safetensors files."""

    _objects: list[str]
    _metadata: dict[str, object]
    """The versions of modules, where `load_state_dict` looks for them."""

    def __reduce__(self) -> tuple[Any, ...]:
        # As a state dict is pickled, so that `torch.load` takes it without knowing this class.
        return OrderedDict, (), vars(self), None, iter(self.items())


def open_checkpoint(path: str | os.PathLike[str]) -> OpenedCheckpoint:
    """The tensors of a weight file, an index, a directory or a URL, by name. Only headers are read.

    Example:
        >>> rt.save_checkpoint({"w": torch.arange(6.0).view(2, 3)}, "original")
        >>> rt.open_checkpoint("original")
        {'w': RegionTensor([2, 3], torch.float32, 1 block from 'w')}
    """
    with without_collection():
        return symbolic_tensors(read_checkpoint(path))


def symbolic_tensors(checkpoint: Checkpoint) -> OpenedCheckpoint:
    tensors = OpenedCheckpoint()
    tensors.metadata = dict(checkpoint.metadata)
    tensors._objects = checkpoint.objects
    if checkpoint.versions:
        tensors._metadata = checkpoint.versions
    shared: dict[Source, Storage] = {}
    for name, source in checkpoint.items():
        if source.views is None:
            tensors[name] = wrap(row_major(source.shape, source.dtype), Storage(source))
        else:
            layout = source.views[name]
            storage = shared.setdefault(source, Storage(source))
            tensors[name] = wrap(layout._replace(shape=torch.Size(layout.shape)), storage)
    restored: dict[object, Any] = {}
    for name, (identity, is_parameter, requires_grad) in checkpoint.pickled.items():
        if identity not in restored:
            tensor = tensors[name]
            requires_grad &= tensor.dtype.is_floating_point or tensor.dtype.is_complex
            if is_parameter:
                restored[identity] = torch.nn.Parameter(tensor, requires_grad)
            else:
                restored[identity] = tensor.requires_grad_() if requires_grad else tensor
        tensors[name] = restored[identity]
    return tensors


def readable(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those whose shapes and dtypes can be asked for."""
    return {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, UnreadableTensor)}


def load(
    tensors: Mapping[str, torch.Tensor],
    *,
    device: Device = "cpu",
    progress: Progress | None = None,
    threads: int | None = None,
    buffer_size: int | None = None,
) -> dict[str, torch.Tensor]:
    """Real, contiguous tensors that own their memory. To load a shard, pass `tensor[box]`.

    Args:
        progress: Called with the bytes done and the bytes in all.
        threads: How many threads read. By default one for each core, or more while reads wait for a disk or network.
        buffer_size: The budget for staging buffers, in bytes.

    Example:
        >>> rt.save_checkpoint({"w": torch.arange(6.0).view(2, 3)}, "original")
        >>> tensors = rt.open_checkpoint("original")
        >>> rt.load({"column": tensors["w"][:, 1] * 2})
        {'column': tensor([2., 8.])}
    """
    loaded = Plan(fresh_outputs(tensors, device), threads=threads, buffer_size=buffer_size).execute(progress=progress)
    if isinstance(tensors, OpenedCheckpoint):  # a later save or load needs what it knows
        loaded = OpenedCheckpoint(loaded)  # type: ignore[arg-type, assignment]
        vars(loaded).update(copy.deepcopy(vars(tensors)))
    return loaded


def fresh_outputs(tensors: Mapping[str, torch.Tensor], device: Device = "cpu") -> list[Output]:
    check_dict(tensors)
    destination = Fresh(real_device(device))
    with without_collection():
        return [(name, value_of(tensor, name), destination) for name, tensor in tensors.items()]
