"""The loop nest: a set of points, each of which has one address in every column."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

CACHE_SIZE = 1 << 14
"""Addresses are relative to a tensor, so layers and experts repeat the same nests, and results are worth keeping."""

from_fields = tuple.__new__
"""`from_fields(kind, fields)` is twice as fast as calling a named tuple, which counts where each tensor takes one."""


class Loop(NamedTuple):
    length: int
    steps: tuple[int, ...]


class Nest(NamedTuple):
    """At the point `index`, column `c` is `starts[c] + sum(index[k] * loops[k].steps[c])`. No loop is empty."""

    starts: tuple[int, ...]
    loops: tuple[Loop, ...]


def strided(lengths: Sequence[int], *columns: tuple[int, Sequence[int]]) -> Nest:
    """The nest over `lengths` with one column for each `(start, strides)`."""
    starts, strides = zip(*columns)
    return Nest(starts, tuple(map(Loop, lengths, zip(*strides))))


def count(nest: Nest) -> int:
    """The number of points."""
    return prod([loop.length for loop in nest.loops])


def span(nest: Nest, column: int) -> range:
    """The smallest range that holds every address `column` takes."""
    low = high = nest.starts[column]
    for length, steps in nest.loops:
        reach = (length - 1) * steps[column]
        if reach < 0:
            low += reach
        else:
            high += reach
    return range(low, high + 1)


def comb(nest: Nest, column: int) -> tuple[int, int]:
    """A `pitch` and a `width`: each address is under `width` past the lowest, give or take a multiple of `pitch`.

    Interleaved nests, such as the columns of a matrix, have overlapping spans, but their combs miss each other.
    """
    best, pitch, width = (1, 1), 0, len(span(nest, column))
    for step, length in sorted([(abs(steps[column]), length) for length, steps in nest.loops], reverse=True):
        pitch, width = gcd(pitch, step), width - (length - 1) * step
        if width * best[0] < pitch * best[1]:
            best = pitch, width
    return best if best[0] > 1 else (0, len(span(nest, column)))


def advance(starts: tuple[int, ...], steps: tuple[int, ...], times: int) -> tuple[int, ...]:
    return tuple([start + times * step for start, step in zip(starts, steps)])


def restrict(nest: Nest, axis: int, first: int, stop: int) -> Nest:
    """The points whose index in loop `axis` is from `first` up to `stop`."""
    steps = nest.loops[axis].steps
    kept = (Loop(stop - first, steps),) if stop - first > 1 else ()
    return Nest(advance(nest.starts, steps, first), nest.loops[:axis] + kept + nest.loops[axis + 1 :])


def shift(nest: Nest, column: int, distance: int) -> Nest:
    """The same points, with `distance` added to `column`."""
    starts = list(nest.starts)
    starts[column] += distance
    return Nest(tuple(starts), nest.loops)


def select(nest: Nest, columns: Iterable[int]) -> Nest:
    """The same points, with just these columns in this order."""
    chosen = list(columns)
    loops = [Loop(length, tuple([steps[column] for column in chosen])) for length, steps in nest.loops]
    return Nest(tuple([nest.starts[column] for column in chosen]), tuple(loops))


def combine(nest: Nest, weights: Sequence[Sequence[int]]) -> Nest:
    """The same points, with one column for each row of `weights`: that weighted sum of the old columns."""

    def weigh(values: tuple[int, ...]) -> tuple[int, ...]:
        return tuple([sum([weight * value for weight, value in zip(row, values)]) for row in weights])

    return Nest(weigh(nest.starts), tuple([Loop(length, weigh(steps)) for length, steps in nest.loops]))


def coalesce(nest: Nest) -> Nest:
    """The same points in normal form: the fewest loops, ordered by their step in column 0, which is not negative."""
    starts, ordered = nest.starts, []
    for length, steps in nest.loops:
        if length > 1:
            if steps[0] < 0:
                starts, steps = advance(starts, steps, length - 1), tuple([-step for step in steps])
            ordered.append((steps, length))
    ordered.sort()
    merged: list[Loop] = []
    for steps, length in ordered:
        if merged and steps == tuple([step * merged[-1].length for step in merged[-1].steps]):
            merged[-1] = Loop(merged[-1].length * length, merged[-1].steps)
        else:
            merged.append(Loop(length, steps))
    return Nest(starts, tuple(reversed(merged)))


@lru_cache(CACHE_SIZE)
def is_ordered(nest: Nest) -> bool:
    """Whether column 0 of a coalesced nest rises from each point to the next, so that no address repeats."""
    reach = 0
    for length, steps in reversed(nest.loops):
        if steps[0] <= reach:
            return False
        reach += (length - 1) * steps[0]
    return True
