"""Grouping blocks into batches, whose tasks are made only as they are about to run."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import torch

from regiontensor.algebra.nest import CACHE_SIZE, Nest, count, span
from regiontensor.planning.destinations import Window
from regiontensor.planning.interleaving import interleaved
from regiontensor.planning.programs import program
from regiontensor.planning.tasks import (
    MOST_SHARED,
    RUN,
    Placed,
    Run,
    Sink,
    Task,
    direct_tasks,
    is_addressable,
    tiled_tasks,
)
from regiontensor.regions.blocks import Block
from regiontensor.regions.rows import Rows
from regiontensor.regions.sources import Extent, Origin

_SMALL = 256 << 10

Piece = tuple[Sink, torch.dtype, list[Block]]


class Job(NamedTuple):
    """Tasks for one thread. With `windows`, they fill the staging buffer, whose parts then go there in turn."""

    tasks: list[Task]
    nbytes: int
    windows: Sequence[Window] = ()


class Needs(NamedTuple):
    """The bytes that a thread holds to run some jobs."""

    scratch: int = 0
    staging: int = 0
    working: int = 0

    def including(self, job: Job) -> "Needs":
        scratch, staging, working = self
        for task in job.tasks:
            if task.scratch > scratch or task.working > working:
                scratch, working = max(scratch, task.scratch), max(working, task.working)
        return Needs(scratch, max(staging, job.nbytes) if job.windows else staging, working)


class Batch(NamedTuple):
    """Work that `make` spells out when it is called, so that a plan need not hold it."""

    make: Callable[[int], Iterable[Task | Job]]
    """It takes the bytes that a job should have."""

    nbytes: int
    signature: Hashable | None = None
    """Batches with equal signatures read and hold the same amounts, as the layers of a model do."""

    def kept(self) -> "Batch":
        made = list(self.make(RUN))
        return self._replace(make=lambda size: made)


def jobs(batches: Iterable[Batch], size: int) -> Iterator[Job]:
    """Neighbouring tasks share a job: it opens their file once, and two threads do not both zero a new page."""
    tasks: list[Task] = []
    held = 0
    for batch in batches:
        for made in batch.make(size):
            if isinstance(made, Job):
                yield made
                continue
            each, repeats = size // made.nbytes or 1, made.repeats
            for first in repeats[::each]:
                task = made if repeats.stop <= each else made._replace(repeats=repeats[first : first + each])
                nbytes = task.nbytes * len(task.repeats)
                if tasks and (held + nbytes > size or (task.transfers and task.transfers[0].file.remote)):
                    yield Job(tasks, held)
                    tasks, held = [], 0
                tasks.append(task)
                held += nbytes
    if tasks:
        yield Job(tasks, held)


def batches(pieces: Iterable[Piece], tile_size: int) -> list[Batch]:
    """Batches that write all of `pieces`, whose sources are located."""
    runs: list[Run] = []
    others: list[Placed] = []
    for sink, dtype, blocks in pieces:
        itemsize, left, direct = dtype.itemsize, [], is_addressable(sink)
        for block in blocks:
            nest, sources, expression = block
            if direct and len(sources) == 1 and type(extent := sources[0].origin) is Extent:
                if length := _run_length(nest):
                    if expression is None or program(expression, (sources[0].dtype,), dtype).copies:
                        (start, address), file = nest.starts, extent.file
                        position = extent.position + address * itemsize
                        runs.append((id(file), position, length * itemsize, file, sink, start * itemsize, dtype, block))
                        continue
            if sources or expression:  # a block with neither is written by someone else
                left.append(block)
        if left:
            others += [(sink, own, block) for own, part in interleaved(left, dtype) for block in part]
    runs.sort(key=itemgetter(1))
    runs.sort(key=itemgetter(0))  # two sorts of integers are faster than one of pairs
    # Bytes that several outputs share are read once, through the scratch buffer.
    shared = {
        each
        for index, (before, run) in enumerate(pairwise(runs))
        if before[1] == run[1] and before[:3] == run[:3]
        for each in (index, index + 1)
    }
    if shared:
        others += [(runs[index][4], *runs[index][6:]) for index in sorted(shared)]
        runs = [run for index, run in enumerate(runs) if index not in shared]
    # Small blocks have no more tasks than there are blocks, so theirs are made now and serve every run.
    batch = Batch(partial(direct_tasks, runs), sum(map(itemgetter(2), runs)))
    found = [batch.kept() if batch.nbytes <= _SMALL * len(runs) else batch] if runs else []
    for group, nbytes in _sharing_reads(others, tile_size):
        is_small = nbytes <= min(_SMALL, tile_size) * len(group)
        key = None if is_small else signature([block for _, _, block in group])
        key = key and (key, *[(dtype, is_addressable(sink)) for sink, dtype, _ in group])
        batch = Batch(partial(_tiled, group, tile_size), nbytes, key)
        found.append(batch.kept() if is_small else batch)
    return found


def _tiled(group: list[Placed], tile_size: int, size: int) -> Iterator[Task]:
    return tiled_tasks(group, tile_size)


def signature(blocks: Sequence[Block]) -> Hashable | None:
    """All that decides how `blocks` are cut and read. None if that takes a table of rows."""
    key: list[object] = []
    numbers: dict[Origin, int] = {}
    for nest, sources, expression in blocks:
        key += nest.loops, nest.starts[1:], expression
        for source in sources:
            if type(origin := source.origin) is Rows:
                return None
            gap = origin.file.gap if type(origin) is Extent else None
            key.append((source.dtype, numbers.setdefault(origin, len(numbers)), source.slices, gap))
    return tuple(key)


def _sharing_reads(blocks: list[Placed], tile_size: int) -> Iterator[tuple[list[Placed], int]]:
    """In the order of their files. Blocks stay together if their largest reads overlap, or if they are small."""
    ordered = []
    for placed in blocks:
        nest, sources, _ = placed[2]
        points, spans = _extents(nest)
        largest = 0, 0, 0
        for source, (start, length) in zip(sources, spans):
            itemsize = source.dtype.itemsize
            if source.slices:
                length += sum([(each - 1) * abs(step) for each, step in source.slices])
            if type(extent := source.origin) is Extent and length * itemsize > largest[2]:
                largest = id(extent.file), extent.position + start * itemsize, length * itemsize
        ordered.append((*largest, points * placed[1].itemsize, placed))
    ordered.sort(key=itemgetter(0, 1))
    group: list[Placed] = []
    end, held, is_full = (0, 0), 0, False
    for file, position, length, nbytes, placed in ordered:
        if group and (file, position) >= end and (is_full or nbytes > tile_size):
            yield group, held
            group, held = [], 0
        group.append(placed)
        end, held = max(end, (file, position + length)), held + nbytes
        is_full = nbytes > tile_size or held >= MOST_SHARED * tile_size
    if group:
        yield group, held


@lru_cache(CACHE_SIZE)
def _extents(nest: Nest) -> tuple[int, list[tuple[int, int]]]:
    """The number of points, and the start and length of the span of each read."""
    spans = [span(nest, column) for column in range(1, len(nest.starts))]
    return count(nest), [(addresses.start, len(addresses)) for addresses in spans]


def _run_length(nest: Nest) -> int:
    loops = nest.loops
    if not loops:
        return 1
    return loops[0].length if len(loops) == 1 and loops[0].steps == (1, 1) else 0
