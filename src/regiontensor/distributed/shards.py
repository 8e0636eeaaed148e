"""Which part of a DTensor a rank holds."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import torch

from regiontensor.algebra.nest import CACHE_SIZE, Loop, Nest, coalesce
from regiontensor.compat import local_tensor, shard_order, split_factor
from regiontensor.errors import CheckpointError
from regiontensor.regions.layout import Layout, Shape, row_major
from regiontensor.regions.values import Value, dense

if TYPE_CHECKING:  # it takes half a second to import
    from torch.distributed.tensor import DTensor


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
        return dense(row_major(self.shape, value.dtype), value.read(views(self, value.layout)))


class Sharding(NamedTuple):
    """A placement that is not `Replicate`: `axis` of the mesh divides `dimension` of the tensor."""

    axis: int
    dimension: int
    factor: int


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

    def selection(self, name: str, tensor: "DTensor") -> Selection | None:
        """None if there is nothing to write: the rank is outside the mesh, and its local tensor is a stand-in."""
        key = id(tensor.device_mesh), tensor.placements, shard_order(tensor), tensor.shape, local_tensor(tensor).shape
        try:
            return self._known[key]
        except KeyError:
            return self._known.setdefault(key, _selection(name, tensor))


def _selection(name: str, tensor: "DTensor") -> Selection | None:
    held = local_tensor(tensor).shape
    for selection in readings(name, tensor, shardings_of(name, tensor)):
        if selection is not None:
            return selection._replace(shape=held)
    return Selection(held, ()) if 0 in held else None


def shardings_of(name: str, tensor: "DTensor") -> tuple[Sharding, ...]:
    """In the order that they apply."""
    placements = tensor.placements
    for placement in placements:
        if not (placement.is_replicate() or placement.is_shard()) and split_factor(placement) is None:
            raise CheckpointError(
                f"{name!r} is placed as {placement!r}, which does not say what each rank holds. "
                "Redistribute it to Replicate or Shard first."
            )
    order = [axis for _, axes in shard_order(tensor) or () for axis in axes] or range(len(placements))
    return tuple(
        Sharding(axis, placement.dim % tensor.ndim, split_factor(placement) or 1)  # type: ignore[attr-defined]
        for axis in order
        if not (placement := placements[axis]).is_replicate()
    )


def readings(name: str, tensor: "DTensor", shardings: Sequence[Sharding]) -> list[Selection | None]:
    """This rank's `selections`, with None for those that its local tensor contradicts. Empty outside the mesh."""
    mesh, shape, held = tensor.device_mesh, tensor.shape, local_tensor(tensor).shape
    if (coordinate := mesh.get_coordinate()) is None:
        return []
    candidates = list(selections(shape, shardings, mesh.shape, coordinate))
    found = [each if each.shape == held or (0 in each.shape and 0 in held) else None for each in candidates]
    if not any(found):
        raise CheckpointError(
            f"{name!r} has shape {list(shape)} and placements {tensor.placements}, so this rank should hold "
            f"{list(candidates[0].shape)}, but its local tensor is {list(held)}. Shards follow `torch.chunk`, and "
            "`DTensor.from_local` needs `shape` and `stride` when they are uneven."
        )
    return found


def selections(
    shape: Shape, shardings: Sequence[Sharding], mesh_shape: Shape, coordinate: Sequence[int]
) -> Iterator[Selection]:
    """What the placements can mean, the likelier first.

    FSDP writes "after tensor parallel" as a strided shard. `distribute_tensor` applies the same placements from left
    to right. With uneven shards the two can differ, and only the size of the local tensor tells which it was.
    """
    splits = [_Split(dimension, factor, mesh_shape[axis], coordinate[axis]) for axis, dimension, factor in shardings]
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
def views(selection: Selection, layout: Layout, strides: Shape | None = None) -> list[Nest]:
    """Nests from the addresses of the shard, which are row-major or have these `strides`, to the whole's storage."""
    dimensions, strides = [], strides or row_major(selection.shape, layout.dtype).strides
    for runs, here, there in zip(selection.runs, strides, layout.strides):
        nests, passed = [], 0
        for start, length, repeats, step in runs:
            loops = Loop(repeats, (length * here, step * there)), Loop(length, (here, there))
            nests.append(Nest((passed * here, start * there), loops))
            passed += repeats * length
        dimensions.append(nests)
    found = []
    for chosen in product(*dimensions):
        starts = sum(nest.starts[0] for nest in chosen), layout.offset + sum(nest.starts[1] for nest in chosen)
        found.append(coalesce(Nest(starts, tuple([loop for nest in chosen for loop in nest.loops]))))
    return found
