"""A storage reader delivers boxes of its chunks, without steps. This cuts blocks into parts that need small boxes."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch

from regiontensor.algebra.nest import CACHE_SIZE, Nest, coalesce, combine, count, restrict, shift, span
from regiontensor.algebra.split import unravel, without_limit
from regiontensor.regions.layout import Shape, row_major

Box = tuple[range, ...]


class Wanted(NamedTuple):
    """A column of a nest, that holds row-major addresses of a chunk."""

    column: int
    shape: Shape
    itemsize: int


class Cut(NamedTuple):
    """Some points of a nest. After its own columns come the coordinates of each wanted one, which lie in `boxes`."""

    nest: Nest
    boxes: tuple[Box, ...]


def volume(box: Box) -> int:
    return prod(map(len, box))


def hull(first: Box, second: Box) -> Box:
    return tuple([range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second)])


@lru_cache(CACHE_SIZE)
def in_coordinates(nest: Nest, wanted: tuple[Wanted, ...]) -> list[Cut]:
    pieces = [nest]
    for column, shape, _ in wanted:
        pieces = [part for piece in pieces for part in without_limit(unravel, piece, column, shape)]
    return [_cut(coalesce(piece), wanted) for piece in pieces]


def within(cut: Cut, wanted: tuple[Wanted, ...], limit: int) -> Iterator[Cut]:
    """Halve `cut` until the boxes of each part take `limit` bytes at most."""
    sizes = [volume(box) * itemsize for box, (_, _, itemsize) in zip(cut.boxes, wanted)]
    if not sizes or sum(sizes) <= limit or count(cut.nest) == 1:
        yield cut
        return
    column, loops = wanted[sizes.index(max(sizes))].column, cut.nest.loops
    axis = max(range(len(loops)), key=lambda axis: abs(loops[axis].steps[column]))
    length = loops[axis].length
    for first, stop in (0, length // 2), (length // 2, length):
        yield from within(_cut(restrict(cut.nest, axis, first, stop), wanted), wanted, limit)


def _cut(nest: Nest, wanted: tuple[Wanted, ...]) -> Cut:
    columns = iter(range(_own_columns(nest, wanted), len(nest.starts)))
    return Cut(nest, tuple([tuple([span(nest, next(columns)) for _ in shape]) for _, shape, _ in wanted]))


def _own_columns(nest: Nest, wanted: Sequence[Wanted]) -> int:
    return len(nest.starts) - sum([len(shape) for _, shape, _ in wanted])


@lru_cache(CACHE_SIZE)
def plain_strides(cut: Cut) -> Shape | None:
    """The strides that make column 0 a view of the cut's one box, if each loop walks along one side of that."""
    (box,) = cut.boxes
    strides = [1] * len(box)
    for length, steps in cut.nest.loops:
        direction = steps[len(steps) - len(box) :]
        if sorted(direction) != [0] * (len(box) - 1) + [1] or len(box[direction.index(1)]) != length:
            return None
        strides[direction.index(1)] = steps[0]
    return tuple(strides)


@lru_cache(CACHE_SIZE)
def addressing(nest: Nest, wanted: tuple[Wanted, ...], boxes: tuple[Box, ...]) -> Nest:
    """The own columns of a cut's `nest`, with each wanted one as a row-major address in its one of `boxes`."""
    width, first = len(nest.starts), _own_columns(nest, wanted)
    weights = [[int(row == column) for column in range(width)] for row in range(first)]
    origins = []
    for (column, _, _), box in zip(wanted, boxes):
        strides = row_major(tuple(map(len, box)), torch.uint8).strides
        weights[column] = [0] * first + [*strides] + [0] * (width - first - len(box))
        origins.append((column, sum([side.start * stride for side, stride in zip(box, strides)])))
        first += len(box)
    nest = combine(nest, weights)
    for column, origin in origins:
        nest = shift(nest, column, -origin)
    return coalesce(nest)
