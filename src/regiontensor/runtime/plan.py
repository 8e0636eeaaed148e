"""A plan: everything that a load or a save will read and compute, known before any of it is done."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from math import prod
from typing import NamedTuple

import torch

from regiontensor.algebra.nest import Loop, Nest, coalesce, select
from regiontensor.compat import torch_threads, without_collection, without_overrides
from regiontensor.errors import UnsupportedRegionOp, user_line
from regiontensor.io.file import File
from regiontensor.io.resources import core_count, memory_size
from regiontensor.planning.batches import Batch, Needs, jobs
from regiontensor.planning.destinations import Fresh
from regiontensor.planning.locate import Locator
from regiontensor.planning.schedule import Output, Schedule
from regiontensor.planning.tasks import RUN
from regiontensor.regions.layout import CPU
from regiontensor.regions.ledger import LEDGER
from regiontensor.regions.sources import Extent, Source
from regiontensor.regions.values import Value
from regiontensor.runtime.buffers import bind
from regiontensor.runtime.live import LiveSources
from regiontensor.runtime.pool import Limits, Pool, Results
from regiontensor.units import counted, size_text

_SMALLEST_BUDGET, _BUDGET_A_CORE = 128 << 20, 32 << 20
_WORTH_THREADS = 2 << 20
_SAMPLES = 8

Progress = Callable[[int, int], None]
"""Called with the bytes produced so far and in all, from one thread at a time."""


class Read(NamedTuple):
    """A range of bytes of a file."""

    file: str
    position: int
    length: int


class Deferred(NamedTuple):
    """An operation that runs on whole operands, the line that called it, and the bytes of its operands and results."""

    operation: str
    line: str
    nbytes: int


class _Totals(NamedTuple):
    bytes_read: int
    read_count: int
    job_count: int
    needs: Needs


def default_budget() -> int:
    """Enough to keep every core busy, and at most a quarter of the memory."""
    return int(min(max(_SMALLEST_BUDGET, _BUDGET_A_CORE * core_count()), memory_size() / 4))


def check_positive(option: str, number: object) -> None:
    if number is not None and (not isinstance(number, int) or number < 1):
        raise ValueError(f"{option} must be a positive integer, not {number!r}.")


def counting(progress: Progress | None, total: int) -> Callable[[int], None] | None:
    """A function that adds bytes to those done, and tells `progress`."""
    done = 0

    def finished(nbytes: int) -> None:
        nonlocal done
        assert progress is not None
        progress(done := done + nbytes, total)

    return progress and finished


class Plan:
    """The reads and the arithmetic that fill some destinations. Making one reads no tensor data.

    Example:
        >>> plan = rt.RemapLoadPlanner({"w": torch.ones(2)}).plan()
        >>> plan.execute()
        {'w': tensor([1., 1.])}
    """

    _narrows, _is_look = True, False
    _urgent: Sequence[Output] = ()

    def __init__(
        self,
        outputs: Iterable[Output],
        *,
        leaves: Mapping[str, Source] | None = None,
        check: Callable[[], None] | None = None,
        finish: Callable[[dict[str, torch.Tensor]], None] | None = None,
        allow_deferred: bool = True,
        threads: int | None = None,
        buffer_size: int | None = None,
    ) -> None:
        check_positive("threads", threads)
        check_positive("buffer_size", buffer_size)
        self._check, self._finish = check, finish
        self._threads, self._buffer_size = threads, buffer_size
        with without_overrides(), without_collection(), torch_threads(1):  # lookup tables are computed here
            outputs = list(outputs)
            nbytes = sum([value.nbytes for _, value, _ in outputs])
            locator = Locator(leaves or {}, self._narrows, partial(_load, leaves))
            self._schedule = Schedule(outputs, nbytes, locator, self._budget(nbytes), self._urgent)
            self._live = LiveSources(locator.live)
        if not allow_deferred and self.deferred:
            operation, line, _ = self.deferred[0]
            raise UnsupportedRegionOp(f"{operation} at {line} needs whole operands, and allow_deferred is False.")

    @cached_property
    def deferred(self) -> list[Deferred]:
        """The operations that need whole operands, in the order that they start."""
        calls = [node.call for node in self._schedule.nodes if node.call]
        return [Deferred(call.name, call.line, call.nbytes) for call in calls]

    @cached_property
    def reads(self) -> list[Read]:
        """Each contiguous range that is read."""
        return [
            Read(file.name, position + repeat * step + offset, length)
            for job in jobs(self._batches(), RUN)
            for task in job.tasks
            for repeat in task.repeats
            for file, position, length, offsets, _, step in task.transfers
            for offset in ([0] if offsets is None else offsets.tolist())
        ]

    @cached_property
    def files(self) -> set[File]:
        """The files that are read."""
        origins = [source.origin for blocks in self._schedule.blocks for block in blocks for source in block.sources]
        return {origin.file for origin in origins if isinstance(origin, Extent)}

    @cached_property
    def read_count(self) -> int:
        """`len(reads)`, without making the list."""
        return self._totals.read_count

    @cached_property
    def bytes_read(self) -> int:
        return self._totals.bytes_read

    @cached_property
    def bytes_needed(self) -> int:
        """The stored bytes that the results depend on. A region that several blocks read alike counts once."""
        regions = set()
        for nest, sources, _ in (block for blocks in self._schedule.blocks for block in blocks):
            for column, source in enumerate(sources, 1):
                if isinstance(source.origin, Extent):
                    starts, loops = select(nest, [column])
                    starts, loops = coalesce(Nest(starts, (*loops, *[Loop(n, (step,)) for n, step in source.slices])))
                    moving = tuple([loop for loop in loops if loop.steps[0]])
                    regions.add((source.origin, source.dtype.itemsize, starts, moving))
        return sum(itemsize * prod([loop.length for loop in loops]) for _, itemsize, _, loops in regions)

    @cached_property
    def peak_memory(self) -> int:
        """About the most bytes held besides the destinations: buffers, and deferred operands and results."""
        limits, (_, _, job_count, needs) = self._limits(), self._totals
        buffers = sum(needs) * min(limits.threads_for(needs), job_count)
        uses = Counter([call for node in self._schedule.nodes for call in node.needs])
        peak, held = min(sum([call.nbytes for call in uses]), limits.deferred), 0
        for node in self._schedule.nodes:
            if node.call:
                peak, held = max(peak, held + node.call.nbytes), held + node.call.result_bytes
            uses.subtract(node.needs)
            held -= sum([call.result_bytes for call in node.needs if not uses[call]])
        return min(buffers, limits.buffers) + peak

    def explain(self) -> str:
        """What the plan will do, for people."""
        lines = [
            f"needs {size_text(self.bytes_needed)}",
            f"reads {size_text(self.bytes_read)} in {counted(self.read_count, 'read')} "
            f"from {counted(len(self.files), 'file')}",
            f"holds at most {size_text(self.peak_memory)} besides the results",
        ]
        sizes: dict[tuple[str, str], list[int]] = {}
        for operation, line, nbytes in self.deferred:
            sizes.setdefault((operation, line), []).append(nbytes)
        for (operation, line), each in sizes.items():
            lines.append(
                f"defers {operation} at {line}: {counted(len(each), 'call')}, up to {size_text(max(each))} each"
            )
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Plan: {self.explain()}>".replace("\n", "; ")

    def execute(self, *, progress: Progress | None = None) -> dict[str, torch.Tensor]:
        """Fill the destinations. Gives those that are tensors, by name."""
        pool = self._pool(progress)
        if ledger := LEDGER.get():
            ledger.read[user_line()] += self.bytes_read
        pool.run()
        self._synchronize()
        loaded = {name: pool.tensors[memory] for name, memory in self._schedule.memories.items()}
        if self._finish is not None:
            self._finish(loaded)
        return loaded

    def _pool(self, progress: Progress | None = None) -> Pool:
        """A run that is bound to the destinations, and has written nothing yet."""
        if self._check is not None:
            self._check()
        for absent in self._schedule.locator.absent:
            absent.open()
        return self._bound(counting(progress, self._schedule.nbytes))

    def _bound(self, finished: Callable[[int], None] | None, lent: Results | None = None) -> Pool:
        """It finds its live sources itself, unless they are `lent`."""
        memories = self._schedule.memories.values()
        with without_overrides(), without_collection():
            tensors = bind(memories, checked=self._check is not None)
            given = [each.given for each in memories if each.given is not None]
            results = dict(self._live.bind(given, self._is_look) if lent is None else lent)
            torch.autograd.graph.increment_version(given)
            return Pool(self._schedule.nodes, tensors, results, self._limits(), self._gpus, finished)

    def _synchronize(self) -> None:
        for device in self._gpus:
            torch.accelerator.current_stream(device).synchronize()

    @cached_property
    def _gpus(self) -> list[torch.device]:
        devices = {memory.device for memory in self._schedule.memories.values()} | self._schedule.locator.devices
        return [device for device in devices if device != CPU]

    def _budget(self, nbytes: int) -> int:
        """Asking the system would take a tenth of a small load."""
        return self._buffer_size or (_SMALLEST_BUDGET if nbytes < _WORTH_THREADS else default_budget())

    def _limits(self) -> Limits:
        calls = sum([each.nbytes for each in self.deferred])
        budget = self._budget(nbytes := self._schedule.nbytes + calls)
        deferred = min(-(-budget // 2), max(calls, 1)) if self.deferred else 0
        return Limits(self._threads or self._useful_threads(nbytes), budget - deferred, deferred)

    def _useful_threads(self, nbytes: int) -> int:
        """One for each core, or more where reads wait for a disk or a network."""
        blocks = self._schedule.blocks
        sampled = [each[:: len(each) // _SAMPLES + 1] for each in blocks[:: len(blocks) // _SAMPLES + 1]]
        places = [
            (source.origin.file, source.origin.runs(start, (), source.dtype.itemsize)[0])
            for each in sampled
            for nest, sources, _ in each
            for source, start in zip(sources, nest.starts[1:])
            if isinstance(source.origin, Extent)
        ]
        if nbytes < _WORTH_THREADS and not any(file.remote for file, _ in places):
            return 1
        return max([core_count(), *[file.concurrency(at) for file, at in places[:: len(places) // _SAMPLES + 1]]])

    def _batches(self) -> Iterator[Batch]:
        return (batch for node in self._schedule.nodes for batch in node.batches)

    @cached_property
    def _totals(self) -> _Totals:
        """Only one batch of each signature is spelt out."""
        repeats: Counter[Hashable] = Counter()
        examples = {}
        for batch in self._batches():
            examples[key := batch.signature or id(batch)] = batch
            repeats[key] += 1
        bytes_read = read_count = job_count = 0
        needs = Needs()
        with without_overrides():
            for key, batch in examples.items():
                for job in jobs([batch], RUN):
                    needs, job_count = needs.including(job), job_count + repeats[key]
                    for task in job.tasks:
                        for transfer in task.transfers:
                            read_count += (runs := transfer.run_count * len(task.repeats) * repeats[key])
                            bytes_read += runs * transfer.length
        return _Totals(bytes_read, read_count, job_count, needs)


class WholePlan(Plan):
    """One that runs every reduction on whole operands, and so never has to read them again."""

    _narrows = False


class Look(Plan):
    """One that tracing runs."""

    _is_look = True


def _load(leaves: Mapping[str, Source] | None, value: Value) -> torch.Tensor:
    return WholePlan([("", value, Fresh())], leaves=leaves).execute()[""]
