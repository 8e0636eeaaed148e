"""Which part of a DTensor this rank holds. Only loads that meet a DTensor import this."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from regiontensor.algebra.nest import CACHE_SIZE, Loop, Nest, coalesce
from regiontensor.compat import local_tensor, shard_order, split_factor
from regiontensor.errors import CheckpointError
from regiontensor.regions.layout import Layout, Shape, row_major
from regiontensor.regions.values import Value, dense


class Runs(NamedTuple):
    """`repeats` runs of `length` indices, the first at `start`, and each `step` after the one before."""

    start: int
    length: int
    repeats: int = 1
    step: int = 0


class Selection(NamedTuple):
    """The indices that a rank holds along each dimension, and the shape that they make up."""

    shape: Shape
    runs: tuple[tuple[Runs, ...], ...]

    def of(self, value: Value) -> Value:
        if 0 in self.shape:
            return dense(row_major(self.shape, value.dtype), [])
        if (box := _box(self, value.layout)) is not None:
            return Value(box, value.contents)
        return dense(row_major(self.shape, value.dtype), value.read(_views(self, value.layout)))


class _Split(NamedTuple):
    """Chunk `dimension` into `factor` parts and each of them into `pieces`, and keep piece `kept` of every part."""

    dimension: int
    factor: int
    pieces: int
    kept: int


class Shards:
    """Works out each distinct shape, placement and mesh once."""

    def __init__(self) -> None:
        self._known: dict[object, Selection | None] = {}

    def selection(self, name: str, tensor: DTensor) -> Selection | None:
        """None if there is nothing to write: the rank is outside the mesh, and its local tensor is a stand-in."""
        key = id(tensor.device_mesh), tensor.placements, shard_order(tensor), tensor.shape, local_tensor(tensor).shape
        try:
            return self._known[key]
        except KeyError:
            return self._known.setdefault(key, _selection(name, tensor))


def _selection(name: str, tensor: DTensor) -> Selection | None:
    mesh, shape, held = tensor.device_mesh, tensor.shape, local_tensor(tensor).shape
    for placement in tensor.placements:
        if not isinstance(placement, Replicate | Shard) and split_factor(placement) is None:
            raise CheckpointError(
                f"{name!r} is placed as {placement!r}, which does not say what each rank holds. "
                "Redistribute it to Replicate or Shard first."
            )
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return Selection(held, ()) if 0 in held else None
    order = [axis for _, axes in shard_order(tensor) or () for axis in axes] or range(mesh.ndim)
    candidates = list(selections(shape, tensor.placements, mesh.shape, coordinate, order))
    for selection in candidates:
        if selection.shape == held or (0 in selection.shape and 0 in held):
            return selection._replace(shape=held)
    raise CheckpointError(
        f"{name!r} has shape {list(shape)} and placements {tensor.placements}, so this rank should hold "
        f"{list(candidates[0].shape)}, but its local tensor is {list(held)}. Shards follow `torch.chunk`, and "
        "`DTensor.from_local` needs `shape` and `stride` when they are uneven."
    )


def selections(
    shape: Shape, placements: Sequence[Placement], mesh_shape: Shape, coordinate: Sequence[int], order: Sequence[int]
) -> Iterator[Selection]:
    """What the placements can mean, the likelier first.

    FSDP writes "after tensor parallel" as a strided shard. `distribute_tensor` applies the same placements from left
    to right. With uneven shards the two can differ, and only the size of the local tensor tells which it was.
    """
    splits = [
        _Split(placement.dim % len(shape), split_factor(placement) or 1, mesh_shape[axis], coordinate[axis])  # type: ignore[attr-defined]
        for axis in order
        if not isinstance(placement := placements[axis], Replicate)
    ]
    if (nested := _as_nested(splits)) is not None:
        yield _select(shape, nested)
    yield _select(shape, splits)


def _as_nested(splits: list[_Split]) -> list[_Split] | None:
    """Plain splits in another order, if each factor is the number of pieces that some later splits make."""
    nested: list[_Split] = []
    for split in reversed(splits):
        pieces = [other.pieces if other.dimension == split.dimension else 1 for other in nested]
        place = next((place for place in range(len(nested) + 1) if prod(pieces[:place]) == split.factor), None)
        if place is None:
            return None
        nested.insert(place, split._replace(factor=1))
    return nested


def _select(shape: Shape, splits: list[_Split]) -> Selection:
    held = [[range(size)] for size in shape]
    for dimension, factor, pieces, index in splits:
        whole = range(sum(map(len, held[dimension])))
        kept = [_chunk(_chunk(whole, factor, part), pieces, index) for part in range(factor)]
        held[dimension] = [piece for positions in kept for piece in _at(held[dimension], positions) if piece]
    return Selection(torch.Size([sum(map(len, ranges)) for ranges in held]), tuple(map(_as_runs, held)))


def _chunk(indices: range, pieces: int, index: int) -> range:
    size = -(-len(indices) // pieces)
    return indices[index * size : (index + 1) * size]


def _at(ranges: list[range], positions: range) -> Iterator[range]:
    """The indices at `positions` of the `ranges` laid end to end."""
    passed = 0
    for indices in ranges:
        yield indices[max(positions.start - passed, 0) : max(positions.stop - passed, 0)]
        passed += len(indices)


def _as_runs(ranges: list[range]) -> tuple[Runs, ...]:
    found: list[Runs] = []
    for indices in ranges:
        if found and found[-1].length == len(indices):
            start, length, repeats, step = found[-1]
            if repeats == 1 or indices.start == start + repeats * step:
                found[-1] = Runs(start, length, repeats + 1, (indices.start - start) // repeats)
                continue
        found.append(Runs(indices.start, len(indices)))
    return tuple(found)


@lru_cache(CACHE_SIZE)
def _box(selection: Selection, layout: Layout) -> Layout | None:
    if any(len(runs) > 1 or runs[0].repeats > 1 for runs in selection.runs):
        return None
    offset = sum([runs[0].start * stride for runs, stride in zip(selection.runs, layout.strides)])
    return layout._replace(shape=selection.shape, offset=layout.offset + offset)


@lru_cache(CACHE_SIZE)
def _views(selection: Selection, layout: Layout) -> list[Nest]:
    """Nests from the row-major addresses of the shard to the storage of the whole."""
    dimensions = []
    for runs, here, there in zip(selection.runs, row_major(selection.shape, layout.dtype).strides, layout.strides):
        nests, passed = [], 0
        for start, length, repeats, step in runs:
            loops = Loop(repeats, (length * here, step * there)), Loop(length, (here, there))
            nests.append(Nest((passed * here, start * there), loops))
            passed += repeats * length
        dimensions.append(nests)
    views = []
    for chosen in product(*dimensions):
        starts = sum(nest.starts[0] for nest in chosen), layout.offset + sum(nest.starts[1] for nest in chosen)
        views.append(coalesce(Nest(starts, tuple([loop for nest in chosen for loop in nest.loops]))))
    return views
