"""Open a checkpoint as symbolic tensors, and load tensors into new memory."""

import os
from collections.abc import Mapping

import torch

from regiontensor.formats.checkpoint import read_checkpoint
from regiontensor.keys import check_dict
from regiontensor.pauses import without_collection
from regiontensor.plan.destinations import Fresh
from regiontensor.plan.plan import Plan, Progress
from regiontensor.plan.schedule import Output
from regiontensor.regions.layout import row_major
from regiontensor.regions.sources import Source
from regiontensor.trace.tensor import RegionTensor, Storage, wrap
from regiontensor.trace.values import value_of


def open_checkpoint(path: str | os.PathLike[str]) -> dict[str, RegionTensor]:
    """The tensors of a weight file, an index, a directory or a URL, by name. Only headers are read."""
    tensors = {}
    shared: dict[Source, Storage] = {}
    with without_collection():
        for name, source in read_checkpoint(path).items():
            if source.views is None:
                tensors[name] = wrap(row_major(source.shape, source.dtype), Storage(source))
            else:
                layout = source.views[name]
                storage = shared.setdefault(source, Storage(source))
                tensors[name] = wrap(layout._replace(shape=torch.Size(layout.shape)), storage)
    return tensors


def load(
    tensors: Mapping[str, torch.Tensor],
    *,
    device: torch.device | str | int = "cpu",
    progress: Progress | None = None,
    threads: int | None = None,
    buffer_size: int | None = None,
) -> dict[str, torch.Tensor]:
    """Real, contiguous tensors that own their memory. To load a shard, pass `tensor[box]`.

    Args:
        progress: Called with the bytes done and the bytes in all.
        threads: How many threads read. By default one for each core, or more while reads wait for a disk or network.
        buffer_size: The budget for staging buffers, in bytes.
    """
    return Plan(fresh_outputs(tensors, device), threads=threads, buffer_size=buffer_size).execute(progress=progress)


def fresh_outputs(tensors: Mapping[str, torch.Tensor], device: torch.device | str | int = "cpu") -> list[Output]:
    check_dict(tensors)
    # Allocating settles which device "cuda" means, which worker threads would not know.
    destination = Fresh(torch.empty(0, device=device).device)
    if destination.device.type == "meta":
        raise ValueError("Tensors on the meta device hold no values, so nothing can be loaded there.")
    with without_collection():
        return [(name, value_of(tensor, name), destination) for name, tensor in tensors.items()]
