"""Going through the values of a checkpoint a few megabytes at a time."""

from collections.abc import Iterable, Iterator, Mapping

import torch

from regiontensor.planning.destinations import Fresh
from regiontensor.runtime.plan import Plan
from regiontensor.trace.wrapping import value_of

_BATCH = 1 << 23
"""Elements that are read at once."""

_TILE = 1 << 18
"""Elements in a piece, which the caller may widen."""


def pieces(tensors: Mapping[str, torch.Tensor], names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """Flat ranges, which depend only on the sizes. Small tensors share a plan, so that their reads overlap."""
    for batch in _batches({name: tensors[name].shape.numel() for name in names}):
        outputs = [(name, value_of(tensors[name]).flat_range(*bounds), Fresh()) for name, bounds in batch.items()]
        loaded = Plan(outputs).execute()
        for name in batch:
            for piece in loaded.pop(name).split(_TILE):
                yield name, piece


def _batches(sizes: Mapping[str, int]) -> Iterator[dict[str, tuple[int, int]]]:
    batch: dict[str, tuple[int, int]] = {}
    room = _BATCH
    for name, size in sizes.items():
        start = 0
        while start < size:
            stop = min(size, start + room)
            batch[name], room, start = (start, stop), room - (stop - start), stop
            if not room:
                yield batch
                batch, room = {}, _BATCH
    yield batch
