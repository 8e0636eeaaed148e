"""Matching the addresses of one nest against the destination of another."""

from functools import lru_cache

from regiontensor.algebra.nest import CACHE_SIZE, Loop, Nest, advance, coalesce, is_ordered, select, shift, span
from regiontensor.algebra.split import check_size, clip, divide


@lru_cache(CACHE_SIZE)
def join(nest: Nest, column: int, block: Nest) -> tuple[Nest, ...]:
    """The points of `nest` whose `column` lands on column 0 of the ordered nest `block`.

    They keep their columns, and gain the other columns that `block` has at that address.
    """
    return tuple([coalesce(hit) for hit in _hits(nest, column, block)])


@lru_cache(CACHE_SIZE)
def compose(nest: Nest, column: int, block: Nest) -> tuple[Nest, ...]:
    """`join`, with the other columns of `block` in the place of `column`."""
    width = len(nest.starts)
    columns = [*range(column), *range(width, width + len(block.starts) - 1), *range(column + 1, width)]
    return tuple([coalesce(select(hit, columns)) for hit in _hits(nest, column, block)])


@lru_cache(CACHE_SIZE)
def subtract(nest: Nest, block: Nest) -> tuple[Nest, ...]:
    """The points of `nest` whose column 0 is not in column 0 of the ordered nest `block`."""
    hits, misses = _match(nest, 0, block)
    if not hits:
        return (nest,)
    return tuple([coalesce(select(miss, range(len(nest.starts)))) for miss in misses])


def _hits(nest: Nest, column: int, block: Nest) -> list[Nest]:
    whole = _within_run(nest, column, block)
    return [whole] if whole else _match(nest, column, block)[0]


def _within_run(nest: Nest, column: int, block: Nest) -> Nest | None:
    """All of `block`, if `column` passes over it once and in one run. Joining what was joined before moves it so."""
    if not (loops := _rising_runs(nest, column)):
        return None
    *outer, (length, steps) = loops
    starts, rest = nest.starts, block.starts[0] - nest.starts[column]
    for repeats, stride in outer:
        index, rest = divmod(rest, stride[column])
        if not 0 <= index < repeats:
            return None
        starts = advance(starts, stride, index)
    if not 0 <= rest <= length - len(span(block, 0)):
        return None
    moved = [Loop(own, (*[step * along[0] for step in steps], *along[1:])) for own, along in block.loops]
    return Nest(advance(starts, steps, rest) + block.starts[1:], tuple(moved))


@lru_cache(CACHE_SIZE)
def _rising_runs(nest: Nest, column: int) -> tuple[Loop, ...]:
    """The loops in an order in which `column` rises, with an innermost step of 1. Empty if there is no such order."""
    loops = tuple(sorted(nest.loops, key=lambda loop: -loop.steps[column]))
    rises = loops and loops[-1].steps[column] == 1 and is_ordered(select(Nest(nest.starts, loops), [column]))
    return loops if rises else ()


def _match(nest: Nest, column: int, block: Nest) -> tuple[list[Nest], list[Nest]]:
    # The last column is the part of the address that the block's loops have not yet accounted for.
    blank = (0,) * (len(block.starts) - 1)
    address = nest.starts[column] - block.starts[0]
    lead = _lead(block, address)
    starts = (*nest.starts, *block.starts[1:], address + lead)
    hits = [Nest(starts, tuple([Loop(length, (*steps, *blank, steps[column])) for length, steps in nest.loops]))]
    misses: list[Nest] = []
    for length, steps in block.loops:
        gains = (0,) * len(nest.starts) + steps[1:]
        quotients, hits = [part for piece in hits for part in divide(piece, steps[0])], []
        for piece in quotients:
            inside, outside = clip(piece, -2, 0, length)
            hits += [shift(_spend_quotient(part, gains), -1, -lead) for part in inside]
            misses += outside
            check_size(len(hits) + len(misses))
        lead = 0
    exact = []
    for piece in hits:
        inside, outside = clip(piece, -1, 0, 1)
        exact += [select(part, range(len(starts) - 1)) for part in inside]
        misses += outside
    return exact, misses


def _lead(block: Nest, address: int) -> int:
    """How early the outermost periods of `block` can begin, so that one begins at `address` and none is cut there."""
    if not block.loops:
        return 0
    (length, (step, *_)), reach = block.loops[0], len(span(block, 0))
    lead = -address % step
    return lead if lead + reach <= length * step else 0


def _spend_quotient(nest: Nest, gains: tuple[int, ...]) -> Nest:
    """Drop the last column but one, after adding it, times `gains`, to the columns before it."""

    def spend(values: tuple[int, ...]) -> tuple[int, ...]:
        return (*advance(values, gains, values[-2]), values[-1])

    return Nest(spend(nest.starts), tuple([Loop(length, spend(steps)) for length, steps in nest.loops]))
