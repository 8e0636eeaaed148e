"""Stored bytes that several deferred calls need are read once, if holding them meanwhile takes little more memory."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod

from regiontensor.algebra.nest import Nest, shift, span
from regiontensor.regions.blocks import Block, Contents, run
from regiontensor.regions.costs import STEP
from regiontensor.regions.deferred import Call
from regiontensor.regions.sources import Extent, Source
from regiontensor.regions.values import assembled

_SMALLEST = 16 * STEP

_Range = tuple[Source, range]


def share_operands(calls: Sequence[Call]) -> None:
    """Changes the located `calls`, which run in this order, to read such bytes from the result of a new call."""
    users: defaultdict[_Range, dict[int, None]] = defaultdict(dict)
    for index, call in enumerate(calls):
        for nest, sources, _ in call.blocks:
            for column, source in enumerate(sources, 1):
                if found := _range(nest, column, source):
                    users[found][index] = None
    held, loaded = [0] * len(calls), {}
    for (source, addresses), indices in sorted(users.items(), key=lambda item: -len(item[1])):
        nbytes, during = len(addresses) * source.dtype.itemsize, range(min(indices), max(indices) + 1)
        # No more is held than one of these calls takes itself, or else two passes over a model would hold all of it.
        room = max([calls[index].nbytes for index in indices]) - nbytes
        if len(indices) > 1 and all(held[index] <= room for index in during):
            held[during.start : during.stop] = [held[index] + nbytes for index in during]
            loaded[source, addresses] = _loaded(source, addresses, calls[during.start].line)
    for call in calls if loaded else ():
        call.arguments = [each._replace(blocks=[_moved(b, loaded) for b in each.blocks]) for each in call.arguments]


def _range(nest: Nest, column: int, source: Source) -> _Range | None:
    """What the read takes, if that is all of a long range of a file."""
    if type(source.origin) is not Extent or source.slices:
        return None
    addresses, taken = span(nest, column), prod([length for length, steps in nest.loops if steps[column]])
    return (source, addresses) if taken >= len(addresses) >= _SMALLEST // source.dtype.itemsize else None


def _loaded(source: Source, addresses: range, line: str) -> Source:
    block = Block(shift(run(len(addresses), 2), 1, addresses.start), (source,))
    [held] = assembled(Contents([block], len(addresses), source.dtype), source.dtype, "a shared read", line).blocks
    return held.sources[0]


def _moved(block: Block, loaded: dict[_Range, Source]) -> Block:
    nest, sources = block.nest, list(block.sources)
    for read, source in enumerate(block.sources):
        if (key := (source, span(nest, 1 + read))) in loaded:
            nest, sources[read] = shift(nest, 1 + read, -key[1].start), loaded[key]
    return Block(nest, tuple(sources), block.expression)
