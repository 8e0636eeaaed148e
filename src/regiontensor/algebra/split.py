"""Splitting a nest into pieces on which a comparison or a division is affine."""

from collections.abc import Callable, Sequence
from math import gcd
from typing import Any

from regiontensor.algebra.nest import Loop, Nest, advance, coalesce, restrict, shift, span

PIECE_LIMIT = 4096


class TooFragmented(Exception):
    """The result needs so many pieces that computing the whole tensor is the cheaper way."""


def check_size(size: int, limit: int = PIECE_LIMIT) -> None:
    if size > limit:
        raise TooFragmented


def without_limit(split: Callable[..., Sequence[Nest]], nest: Nest, *arguments: Any) -> Sequence[Nest]:
    """`split(nest, *arguments)` in however many pieces it takes, for when there is nothing to fall back on."""
    try:
        return split(nest, *arguments)
    except TooFragmented:
        length = nest.loops[0].length
        halves = [restrict(nest, 0, first, stop) for first, stop in ((0, length // 2), (length // 2, length))]
        return [piece for half in halves for piece in without_limit(split, coalesce(half), *arguments)]


def cut(nest: Nest, column: int, threshold: int) -> tuple[list[Nest], list[Nest]]:
    """The pieces whose `column` is below `threshold`, and the rest."""
    below: list[Nest] = []
    above: list[Nest] = []
    pending = [nest]
    while pending:
        piece = pending.pop()
        addresses = span(piece, column)
        if addresses.stop <= threshold or addresses.start >= threshold:
            (below if addresses.stop <= threshold else above).append(piece)
            continue
        _, axis = max([(abs(steps[column]), axis) for axis, (length, steps) in enumerate(piece.loops) if length > 1])
        length, steps = piece.loops[axis]
        step = abs(steps[column])
        # Counted from the iteration with the lowest addresses, which is the last one if the step is negative.
        lowest_stop = addresses.stop - (length - 1) * step
        wholly_below = max((threshold - lowest_stop) // step + 1, 0)
        partly_below = min(-((addresses.start - threshold) // step), length)
        check_size(len(below) + len(above) + len(pending) + partly_below - wholly_below)
        parts = [(below, 0, wholly_below), (above, partly_below, length)]
        parts += [(pending, index, index + 1) for index in range(wholly_below, partly_below)]
        for side, first, stop in parts:
            if first < stop:
                bounds = (first, stop) if steps[column] > 0 else (length - stop, length - first)
                side.append(restrict(piece, axis, *bounds))
    return below, above


def divide(nest: Nest, divisor: int) -> list[Nest]:
    """The same points, with the last column `x` replaced by two: `x // divisor` and `x % divisor`."""
    loops = []
    for length, steps in nest.loops:
        quotient = steps[-1] // divisor if steps[-1] >= 0 else -(-steps[-1] // divisor)
        loops.append(Loop(length, (*steps[:-1], quotient, steps[-1] - quotient * divisor)))
    pending = [Nest(nest.starts[:-1] + divmod(nest.starts[-1], divisor), tuple(loops))]
    pieces: list[Nest] = []
    while pending:
        piece = pending.pop()
        remainders = span(piece, -1)
        first, last = remainders.start // divisor, (remainders.stop - 1) // divisor
        if first == last:
            pieces.append(shift(shift(piece, -2, first), -1, -first * divisor) if first else piece)
        elif periods := _split_by_period(piece, divisor):
            pending += periods
        else:
            check_size(last - first)
            below, above = cut(piece, -1, (first + 1) * divisor)
            pending += above + below
        check_size(len(pieces) + len(pending))
    return pieces


def _split_by_period(nest: Nest, divisor: int) -> list[Nest]:
    """Factor a loop whose remainders repeat into whole periods, which only move the quotient, and what is left."""
    for axis, (length, steps) in enumerate(nest.loops):
        period = divisor // gcd(steps[-1], divisor)
        if steps[-1] and length >= 2 * period:
            repeats, left = divmod(length, period)
            *others, quotient, remainder = advance((0,) * len(steps), steps, period)
            factors = (Loop(repeats, (*others, quotient + remainder // divisor, 0)), Loop(period, steps))
            whole = Nest(nest.starts, nest.loops[:axis] + factors + nest.loops[axis + 1 :])
            return [whole, restrict(nest, axis, length - left, length)] if left else [whole]
    return []


def clip(nest: Nest, column: int, start: int, stop: int) -> tuple[list[Nest], list[Nest]]:
    """The pieces whose `column` is from `start` up to `stop`, and the rest."""
    outside, candidates = cut(nest, column, start)
    inside = []
    for candidate in candidates:
        below, above = cut(candidate, column, stop)
        inside += below
        outside += above
    return inside, outside


def unravel(nest: Nest, column: int, shape: tuple[int, ...]) -> list[Nest]:
    """The same points, with the coordinates in `shape` of the row-major address `column` as new last columns."""
    if not shape:
        return [nest]
    pieces = [with_copy(nest, column)]
    stride = 1
    strides = [stride := stride * size for size in reversed(shape[1:])]
    for stride in reversed(strides):
        pieces = [part for piece in pieces for part in divide(piece, stride)]
        check_size(len(pieces))
    return pieces


def with_copy(nest: Nest, column: int) -> Nest:
    """The same points, with `column` once more at the end."""
    loops = [Loop(length, (*steps, steps[column])) for length, steps in nest.loops]
    return Nest((*nest.starts, nest.starts[column]), tuple(loops))
