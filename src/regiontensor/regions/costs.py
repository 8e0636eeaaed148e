"""What the history of a storage costs beyond eager's work. Time is counted in the bytes that could be read in it.

Eager's work is estimated from the longest chain of operations. So a long history is cheap, unless it repeats work.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from regiontensor.algebra.nest import count
from regiontensor.regions.blocks import Block, Contents
from regiontensor.regions.sources import InMemory, Source

STEP = 64 << 10
"""The time to plan and to start one operation of one block."""

PLAN = 16 * STEP
"""The time to make and to run a small plan."""

READ = 4 << 10
"""The time to start a read."""

_PIECES = 8
"""Eager's operation on one tensor may take this many steps here, as when unpacking makes a block for each nibble."""

_PASSES = 3
"""Eager's pass over the elements may take this many here, since tiles stay in the cache."""


class Waste(NamedTuple):
    overhead: int
    """Of the interpreter, which does not depend on the size of tensors."""

    passes: int
    """Over elements that have been read or computed before."""


def waste(contents: Contents, writes: int) -> Waste:
    """Of a storage that has had this many `writes` to parts of it."""
    blocks = contents.blocks
    programs = {block.expression for block in blocks if block.expression}
    depth = max([expression.depth for expression in programs], default=1)
    steps, visits, widest = sum([expression.size for expression in programs]), 0, 1
    for nest, reads, _ in blocks:
        if len(reads) > 1:
            steps, widest = steps + len(reads) - len(set(reads)), max(widest, len(reads))
            visits += count(nest) * sum(map(all, zip(*[loop.steps[1:] for loop in nest.loops])))
    if writes > _PIECES:  # a loop of them: each cuts blocks, and copies the list of all
        steps += len(blocks) * (2048 + writes) // 1024
    sources = {source for block in blocks for source in block.sources}
    replayed = [source for source in sources if 0 < source.depth <= 2 * depth]
    steps += max([source.replayed_steps for source in replayed], default=0)
    steps -= _PIECES * (max(len(sources) // widest, 1) * depth + writes)
    repeated = [visits - sum([source.size for source in sources]) - _PASSES * depth * contents.size]
    repeated += [each.replayed_elements - _PASSES * each.depth * max(each.size, contents.size) for each in replayed]
    return Waste(steps * STEP, max(repeated) * contents.dtype.itemsize)


def charge(blocks: Iterable[Block]) -> None:
    """Note that `blocks` are evaluated. A longer history than the last on a source is taken to replay that one."""
    for nest, sources, expression in blocks:
        depth = expression.depth if expression else 0
        for source in sources if depth else ():
            if depth > source.depth:
                source.replayed_steps += source.depth
                source.replayed_elements += source.depth * min(count(nest), source.size)
                source.depth = depth
            elif 2 * depth < source.depth:  # another history has begun
                source.depth, source.replayed_steps, source.replayed_elements = depth, 0, 0


def held_bytes(blocks: Iterable[Block]) -> int:
    """Of the real tensors that `blocks` read directly."""
    origins = {source.origin for block in blocks for source in block.sources if type(source.origin) is InMemory}
    return sum([origin.flat.nbytes for origin in origins])


def stored_bytes(blocks: Iterable[Block]) -> int:
    """About how many `blocks` read directly from stored tensors, if they read none twice."""
    counts: Counter[Source] = Counter()
    for nest, sources, _ in blocks:
        counts.update({source: count(nest) for source in sources if source.origin.named})
    return sum([min(number, source.size) * source.dtype.itemsize for source, number in counts.items()])
