"""Cutting a nest into tiles that fit the cache, and saying which bytes each tile reads."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from regiontensor.algebra.nest import CACHE_SIZE, Loop, Nest, advance, restrict
from regiontensor.regions.sources import Repeats

_FAR = 1 << 16
_TRANSPOSED_RUN = 128
_READS_AT_ONCE = 4
"""A step of a program uses only a few of the reads, so together they may take this many budgets."""


class Input(NamedTuple):
    itemsize: int
    gap: int | None
    """The widest gap, in bytes, to read through. None if the source is in memory."""

    slices: Repeats = ()


class Access(NamedTuple):
    """How a tile gets one of its reads, in elements: it fetches runs, one after another, and views them."""

    lowest: int
    """Where the first run starts, relative to the tile's start in this column."""

    run: int
    repeats: Repeats
    fetched: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    flips: tuple[int, ...]
    skipped: int = 0
    """How many of the fetched elements lie before the view."""


class Tiling(NamedTuple):
    """What all tiles with the same loops have in common."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    size: int
    accesses: tuple[Access, ...]
    in_place: bool
    """Whether the runs of the one read, laid end to end, are the destination."""

    flips: bool
    largest: int
    """The elements of its largest value, which are more than `size` where it reduces slices."""


class Series(NamedTuple):
    """`nest`, `times` times. Each time, its columns are `steps` further on."""

    nest: Nest
    times: int
    steps: tuple[int, ...]

    def nests(self) -> list[Nest]:
        return [Nest(advance(self.nest.starts, self.steps, index), self.nest.loops) for index in range(self.times)]


def transposes(nest: Nest) -> bool:
    """Whether a row of the destination reaches far through a source, in between the elements of other rows."""
    if len(nest.loops) < 2:
        return False
    *outer, (length, steps) = nest.loops
    return any(
        length * abs(step) > _FAR and any(0 < abs(loop.steps[column]) < abs(step) for loop in outer)
        for column, step in enumerate(steps)
    )


@lru_cache(CACHE_SIZE)
def cut(nest: Nest, inputs: tuple[Input, ...], itemsize: int, budget: int, most: int = 1) -> tuple[Series, ...]:
    """Pieces of `nest`, each of up to `most` tiles that need about `budget` bytes for one read or value."""
    tiling = tiling_of(nest.loops, inputs)
    sizes = [
        access.fetched * source.itemsize * (source.gap is not None) for access, source in zip(tiling.accesses, inputs)
    ]
    # Slices are never cut, so a read that takes just one cannot get smaller.
    sliced = {
        column: prod(access.shape) * itemsize
        for column, (access, source) in enumerate(zip(tiling.accesses, inputs), 1)
        if source.slices and any(loop.steps[column] for loop in nest.loops)
    }
    sizes = [
        0 if source.slices and read not in sliced else size for read, (size, source) in enumerate(zip(sizes, inputs), 1)
    ]
    cost = max([*sizes, sum(sizes) // _READS_AT_ONCE, tiling.size * itemsize, *sliced.values()])
    if cost <= budget or tiling.size == 1:
        return (Series(nest, 1, (0,) * len(nest.starts)),)
    # Cutting the outermost loop of the largest read keeps its runs long, and reads none of its bytes twice.
    column = max(sliced, key=sliced.__getitem__) if sliced else 1 + sizes.index(max(sizes)) if any(sizes) else 0
    axes = sorted(range(len(nest.loops)), key=lambda axis: -abs(nest.loops[axis].steps[column]))
    # But where that loop is the destination's innermost, a tile keeps enough of it to fill whole cache lines.
    # A cut along another loop would not make slices fewer, and each tile would read them again.
    fewest = _TRANSPOSED_RUN if axes[0] == len(axes) - 1 > 0 and not sliced else 1
    axis = axes[0] if nest.loops[axes[0]].length > fewest else axes[1]
    length, steps = nest.loops[axis]
    each = max(length * budget // cost, fewest if axis == axes[0] else 1)
    each = -(-length // -(-length // each))
    whole = Series(restrict(nest, axis, 0, each), length // each, tuple([each * step for step in steps]))
    found = [whole]
    if sum([series.times for series in cut(whole.nest, inputs, itemsize, budget)]) > most:
        found = [series for piece in whole.nests() for series in cut(piece, inputs, itemsize, budget, most)]
    if rest := length % each:
        found += cut(restrict(nest, axis, length - rest, length), inputs, itemsize, budget, most)
    return tuple(found)


@lru_cache(CACHE_SIZE)
def tiling_of(loops: tuple[Loop, ...], inputs: tuple[Input, ...]) -> Tiling:
    loops = loops or (Loop(1, (1,) * (1 + len(inputs))),)
    shape, strides = tuple([loop.length for loop in loops]), tuple([loop.steps[0] for loop in loops])
    accesses = tuple(
        [_access(shape, [loop.steps[column] for loop in loops], source) for column, source in enumerate(inputs, 1)]
    )
    size = prod(shape)
    in_place = [(access.fetched, access.strides, access.flips) for access in accesses] == [(size, strides, ())]
    largest = max([size, *[prod(access.shape) for access in accesses]])
    dense = 1 + sum([(length - 1) * stride for length, stride in zip(shape, strides)]) == size
    return Tiling(shape, strides, size, accesses, in_place and dense, any(access.flips for access in accesses), largest)


@lru_cache(CACHE_SIZE)
def with_shared_runs(tiling: Tiling, sources: tuple[int, ...], starts: tuple[int, ...]) -> Tiling:
    """Reads that gather overlapping runs of one source, as the halves of packed pairs do, all fetch their union."""
    accesses = list(tiling.accesses)
    runs = [(start + each.lowest, start + each.lowest + each.run) for start, each in zip(starts, accesses)]
    for read, (access, (start, stop)) in enumerate(zip(tiling.accesses, runs)):
        alike = [n for n, each in enumerate(accesses) if (sources[n], each.repeats) == (sources[read], access.repeats)]
        if access.repeats and (met := [runs[n] for n in alike if runs[n][0] < stop and start < runs[n][1]]):
            skipped = start - min(met)[0]
            run = skipped + max([end for _, end in met]) - start
            strides = tuple([each // access.run * run if each >= access.run else each for each in access.strides])
            fetched, lowest = access.fetched // access.run * run, access.lowest - skipped
            accesses[read] = access._replace(lowest=lowest, run=run, fetched=fetched, strides=strides, skipped=skipped)
    return tiling._replace(accesses=tuple(accesses))


def rows_of(tiling: Tiling, shortest: int) -> Repeats | None:
    """If its one read is a range that holds each row once: the loops of the destination, in the order of that range."""
    [access], reach = tiling.accesses, 1
    loops = sorted(zip(access.strides, tiling.shape, tiling.strides))
    if access.repeats or access.flips or loops[0] != (1, tiling.shape[-1], 1) or tiling.shape[-1] < shortest:
        return None
    for stride, length, _ in loops:
        if stride != reach:
            return None
        reach *= length
    return tuple([(length, stride) for _, length, stride in reversed(loops[1:])])


def _access(shape: tuple[int, ...], steps: list[int], source: Input) -> Access:
    shape, steps = (*[length for length, _ in source.slices], *shape), [step for _, step in source.slices] + steps
    run, lowest, flips, strides = 1, 0, [], [0] * len(shape)
    outer = sorted([axis for axis, step in enumerate(steps) if step], key=lambda axis: -abs(steps[axis]))
    while outer and (source.gap is None or (abs(steps[outer[-1]]) - run) * source.itemsize <= source.gap):
        axis = outer.pop()
        strides[axis] = abs(steps[axis])
        run += (shape[axis] - 1) * strides[axis]
        if steps[axis] < 0:
            lowest += (shape[axis] - 1) * steps[axis]
            flips.append(axis)
    # Runs are fetched in the destination's order, so that they can often go straight there.
    outer = outer if source.slices else sorted(outer)
    fetched = run
    for axis in reversed(outer):
        strides[axis] = fetched
        fetched *= shape[axis]
    repeats = tuple([(shape[axis], steps[axis]) for axis in outer])
    sizes = tuple([length if step else 1 for length, step in zip(shape, steps)])
    return Access(lowest, run, repeats, fetched, sizes, tuple(strides), tuple(flips))
