"""Grouping blocks into batches, whose jobs are made only as they are about to run."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

from regiontensor.algebra.nest import CACHE_SIZE, Nest, count, span
from regiontensor.io.rows import RowFile
from regiontensor.planning.destinations import Window
from regiontensor.planning.interleaving import interleaved
from regiontensor.planning.programs import program
from regiontensor.planning.tasks import MOST_SHARED, Piece, Placed, Run, Task, direct_tasks, tiled_tasks
from regiontensor.regions.blocks import Block
from regiontensor.regions.sources import Extent


class Job(NamedTuple):
    """Tasks for one thread. With a `window`, they fill the staging buffer, which then goes there."""

    tasks: list[Task]
    nbytes: int
    window: Window | None = None


class Needs(NamedTuple):
    """The bytes that running some jobs takes."""

    scratch: int = 0
    staging: int = 0
    hoarded: int = 0
    working: int = 0
    """Unlike the others, only while a thread computes."""

    def including(self, job: Job) -> "Needs":
        scratch, staging, hoarded, working = self
        for task in job.tasks:
            scratch = max(scratch, task.scratch)
            if task.hoards:
                hoarded = max(hoarded, task.working)
            else:
                working = max(working, task.working)
        return Needs(scratch, max(staging, job.nbytes) if job.window else staging, hoarded, working)


class Batch(NamedTuple):
    """Work that `make` spells out when it is called, so that a plan need not hold it."""

    make: Callable[[], Iterable[Job]]
    signature: Hashable | None = None
    """Batches with equal signatures read and hold the same amounts, as the layers of a model do."""

    def kept(self) -> "Batch":
        return Batch(list(self.make()).copy, self.signature)


def batches(pieces: Iterable[Piece], tile_size: int, job_size: int) -> list[Batch]:
    """Batches that write all of `pieces`, whose sources are located."""
    runs: list[Run] = []
    others: list[Placed] = []
    for memory, dtype, blocks in pieces:
        itemsize, left = dtype.itemsize, []
        for block in blocks:
            nest, sources, expression = block
            if len(sources) == 1 and type(extent := sources[0].origin) is Extent and (length := _run_length(nest)):
                if expression is None or program(expression, (sources[0].dtype,), dtype).copies:
                    (start, address), (file, position) = nest.starts, extent
                    position += address * itemsize
                    runs.append((id(file), position, length * itemsize, file, memory, start * itemsize, dtype, block))
                    continue
            left.append(block)
        if left:
            others += [(memory, own, block) for own, part in interleaved(left, dtype) for block in part]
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
    direct = Batch(partial(_jobs, job_size, direct_tasks, runs))
    found = [direct.kept() if sum(map(itemgetter(2), runs)) <= tile_size * len(runs) else direct] if runs else []
    for group, nbytes in _sharing_reads(others, MOST_SHARED * tile_size):
        key = signature(group[0][2]) if len(group) == 1 else None
        batch = Batch(partial(_jobs, job_size, tiled_tasks, group, tile_size), key and (key, group[0][1]))
        found.append(batch.kept() if nbytes <= tile_size * len(group) else batch)
    return found


def signature(block: Block) -> Hashable | None:
    """All that decides how `block` is cut and read. None if that takes a table of rows."""
    nest, sources, expression = block
    reads = []
    for source in sources:
        file = source.origin.file if type(source.origin) is Extent else None
        if isinstance(file, RowFile):
            return None
        reads.append((source.dtype, sources.index(source), file and file.gap))
    return nest.loops, nest.starts[1:], expression, tuple(reads)


def _sharing_reads(blocks: list[Placed], size: int) -> Iterator[tuple[list[Placed], int]]:
    """In the order of their files. Blocks stay together if their largest reads overlap, or until they have `size`."""
    ordered = []
    for placed in blocks:
        nest, sources, _ = placed[2]
        points, spans = _extents(nest)
        largest = 0, 0, 0
        for source, (start, length) in zip(sources, spans):
            itemsize = source.dtype.itemsize
            if type(extent := source.origin) is Extent and length * itemsize > largest[2]:
                largest = id(extent.file), extent.position + start * itemsize, length * itemsize
        ordered.append((*largest, points * placed[1].itemsize, placed))
    ordered.sort(key=itemgetter(0, 1))
    group: list[Placed] = []
    end, held = (0, 0), 0
    for file, position, length, nbytes, placed in ordered:
        if group and (file, position) >= end and held + nbytes > size:
            yield group, held
            group, held = [], 0
        group.append(placed)
        end, held = max(end, (file, position + length)), held + nbytes
    if group:
        yield group, held


@lru_cache(CACHE_SIZE)
def _extents(nest: Nest) -> tuple[int, list[tuple[int, int]]]:
    """The number of points, and the start and length of the span of each read."""
    spans = [span(nest, column) for column in range(1, len(nest.starts))]
    return count(nest), [(addresses.start, len(addresses)) for addresses in spans]


def _jobs(size: int, make: Callable[..., Iterable[Task]], *arguments: Any) -> Iterator[Job]:
    """Neighbouring tasks share a job: it opens their file once, and two threads do not both zero a new page."""
    tasks: list[Task] = []
    nbytes = 0
    for task in make(*arguments):
        if tasks and (nbytes + task.nbytes > size or (task.transfers and task.transfers[0].file.remote)):
            yield Job(tasks, nbytes)
            tasks, nbytes = [], 0
        tasks.append(task)
        nbytes += task.nbytes
    if tasks:
        yield Job(tasks, nbytes)


def _run_length(nest: Nest) -> int:
    loops = nest.loops
    if not loops:
        return 1
    return loops[0].length if len(loops) == 1 and loops[0].steps == (1, 1) else 0
