"""Which rank writes which bytes of a save. Every rank works it out for itself, from what all of them know."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

from regiontensor.algebra.compress import expand
from regiontensor.algebra.nest import Nest, coalesce, count, select
from regiontensor.distributed.distribution import PITCH
from regiontensor.distributed.locating import (
    ShardLocator,
    group_states,
    in_shards,
    is_own,
    parted,
    read_bytes,
    shard_axes,
    sharded_reads,
)
from regiontensor.planning.destinations import FileRange
from regiontensor.regions.blocks import Block
from regiontensor.regions.values import Value

_WORTH_A_WRITE = 128 << 10

Written = tuple[str, Value, FileRange]
_Ranks = tuple[int, ...]


class _Run(NamedTuple):
    start: int
    stop: int
    ranks: _Ranks
    """Any of these may write it."""


def share_of(outputs: Sequence[Written], rank: int, rank_count: int) -> tuple[list[Written], int]:
    """The parts that `rank` writes: of live tensors what it holds, and of all others an equal share.

    Also a checksum of what decided that. Only ranks that have the same one write each byte once between them.
    """
    stored, live = list[Written](), list[Written]()
    for output in outputs:
        is_live = rank_count > 1 and group_states(output[1].contents.blocks)
        (live if is_live else stored).append(output)
    share, checksum = list(_equal_share(stored, rank, rank_count)), len(live)
    locator = ShardLocator([block for _, value, _ in live for block in value.contents.blocks], {})
    for number, output in enumerate(live):
        value = output[1]
        blocks = [_by_largest_read(block) for block in locator.locate(value.blocks)]
        checksum = zlib.crc32(repr([block.nest for block in blocks]).encode(), checksum)
        shortest = max(_WORTH_A_WRITE // value.dtype.itemsize, 1)
        for start, stop, ranks in _runs(locator, blocks, shortest, tuple(range(rank_count))):
            if rank in ranks:  # replicas share a long run, and take turns with short ones
                parts = max(min((stop - start) // shortest, len(ranks)), 1)
                if (index := (ranks.index(rank) - number) % len(ranks)) < parts:
                    share.append(_part(output, *[start + (stop - start) * at // parts for at in (index, index + 1)]))
    return share, checksum


def _equal_share(outputs: Sequence[Written], rank: int, rank_count: int) -> Iterator[Written]:
    """The elements that start within this rank's part of all the data."""
    total = sum([value.nbytes for _, value, _ in outputs])
    first, last = total * rank // rank_count, total * (rank + 1) // rank_count
    end = 0
    for output in outputs:
        begin, end = end, end + output[1].nbytes
        if first <= begin and end <= last:
            yield output
        elif first < end and begin < last:
            start, stop = (
                -((begin - byte) // output[1].dtype.itemsize) for byte in (max(first, begin), min(last, end))
            )
            if start < stop:
                yield _part(output, start, stop)


def _part(output: Written, start: int, stop: int) -> Written:
    name, value, (file, position) = output
    if stop - start == prod(value.shape):
        return output
    return name, value.flat_range(start, stop), FileRange(file, position + start * value.dtype.itemsize)


def _runs(locator: ShardLocator, blocks: list[Block], shortest: int, everyone: _Ranks) -> list[_Run]:
    """Runs that make up a tensor, but for some that this rank has no part in."""
    size = sum([count(block.nest) for block in blocks])
    if size >= shortest * sum([count(block.nest) // _run_length(block.nest) for block in blocks]):
        return _joined([run for block in blocks for run in _own_runs(block, everyone)])
    # Each holder takes a stretch as long as what it has, in their order. Of rows, that is still what it has.
    held: Counter[_Ranks] = Counter()
    for block in sorted(blocks, key=lambda block: block.nest.starts[0]):
        shards = locator.holders(block, 0, shard_axes(block.nest, [0])).ranks if block.sources else (everyone,)
        for ranks in shards:
            held[ranks] += count(block.nest) // len(shards)
    if size < shortest * len(held):
        return [_Run(0, size, tuple(sorted({rank for ranks in held for rank in ranks})))]
    return [_Run(start, stop, ranks) for (start, stop), ranks in zip(pairwise([0, *accumulate(held.values())]), held)]


def _by_largest_read(block: Block) -> Block:
    """It reads only the shards of that, and its loops tell apart only those."""
    if not (reads := sharded_reads(block)):
        return Block(coalesce(select(block.nest, [0])), ())
    read = max(reads, key=lambda read: read_bytes(block, read))
    (start, address), loops = select(block.nest, [0, 1 + read])
    loops = tuple([loop._replace(steps=(loop.steps[0], in_shards(loop.steps[1]) * PITCH)) for loop in loops])
    return Block(coalesce(Nest((start, address // PITCH * PITCH), loops)), (block.sources[read],))


def _run_length(nest: Nest) -> int:
    length, (step, *others) = nest.loops[-1] if nest.loops else (1, (0,))
    return length if step == 1 and not any(others) else 1


def _own_runs(block: Block, everyone: _Ranks) -> Iterator[_Run]:
    for piece in parted(block, 0) if block.sources else [block]:
        if not piece.sources or is_own(piece, 0):
            (start, *address), loops = nest = coalesce(piece.nest)
            ranks = sharded_reads(piece)[0].distribution.holders[address[0] // PITCH] if address else everyone
            outer = loops[: -1 if (length := _run_length(nest)) > 1 else None]
            for first in expand(start, [(times, steps[0]) for times, steps in outer]).tolist():
                yield _Run(first, first + length, ranks)


def _joined(runs: list[_Run]) -> list[_Run]:
    found: list[_Run] = []
    for run in sorted(runs):
        if found and (found[-1].stop, found[-1].ranks) == (run.start, run.ranks):
            run = run._replace(start=found.pop().start)
        found.append(run)
    return found
