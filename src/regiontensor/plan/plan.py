"""A plan: everything that a load or a save will read and compute, known before any of it is done."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch

from regiontensor.algebra.compress import expand
from regiontensor.algebra.nest import coalesce, select
from regiontensor.errors import UnsupportedRegionOp
from regiontensor.internals import without_overrides
from regiontensor.pauses import without_collection
from regiontensor.plan.destinations import prepare
from regiontensor.plan.pool import Pool
from regiontensor.plan.schedule import Output, Schedule, Stage
from regiontensor.plan.tasks import Transfer
from regiontensor.regions.deferred import Call
from regiontensor.regions.layout import Layout, reach, with_layout
from regiontensor.regions.sources import Extent, Source
from regiontensor.storage.file import File
from regiontensor.storage.rows import RowFile
from regiontensor.units import counted, size_text

BUFFER_SIZE = 128 << 20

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


class Plan:
    """The reads and the arithmetic that fill some destinations. Making one reads no tensor data."""

    def __init__(
        self,
        outputs: Iterable[Output],
        *,
        leaves: Mapping[str, Source] | None = None,
        finish: Callable[[dict[str, torch.Tensor]], None] | None = None,
        allow_deferred: bool = True,
        threads: int | None = None,
        buffer_size: int | None = None,
    ) -> None:
        for option, number in ("threads", threads), ("buffer_size", buffer_size):
            if number is not None and (not isinstance(number, int) or number < 1):
                raise ValueError(f"{option} must be a positive integer, not {number!r}.")
        self._finish = finish
        self._threads, self._buffer_size = threads, buffer_size or BUFFER_SIZE
        with without_overrides(), without_collection():
            self._schedule = Schedule(outputs, leaves or {}, self._buffer_size)
        if not allow_deferred and self.deferred:
            operation, line, _ = self.deferred[0]
            raise UnsupportedRegionOp(f"{operation} at {line} needs whole operands, and allow_deferred is False.")

    @cached_property
    def deferred(self) -> list[Deferred]:
        """The operations that need whole operands, in the order that they run."""
        calls = [stage.call for stage in self._schedule.stages if stage.call]
        return [Deferred(call.name, call.line, call.nbytes) for call in calls]

    @cached_property
    def reads(self) -> list[Read]:
        """Each contiguous range that is read."""
        reads = []
        for file, position, length, repeats, _ in self._transfers():
            positions = expand(position, repeats)
            positions = file.resolve(positions) if isinstance(file, RowFile) else positions
            reads += [Read(file.name, start, length) for start in positions.tolist()]
        return reads

    @cached_property
    def files(self) -> set[File]:
        """The files that are read."""
        files = {transfer.file for transfer in self._transfers()}
        return {file.file if isinstance(file, RowFile) else file for file in files}

    @cached_property
    def read_count(self) -> int:
        """`len(reads)`, without making the list."""
        return sum(transfer.nbytes // transfer.length for transfer in self._transfers())

    @cached_property
    def bytes_read(self) -> int:
        return sum(transfer.nbytes for transfer in self._transfers())

    @cached_property
    def bytes_needed(self) -> int:
        """The stored bytes that the results depend on. A region that several blocks read alike counts once."""
        regions = set()
        for nest, sources, _ in (block for blocks in self._schedule.blocks for block in blocks):
            for column, source in enumerate(sources, 1):
                if isinstance(source.origin, Extent):
                    starts, loops = coalesce(select(nest, [column]))
                    moving = tuple([loop for loop in loops if loop.steps[0]])
                    regions.add((source.origin, source.dtype.itemsize, starts, moving))
        return sum(itemsize * prod([loop.length for loop in loops]) for _, itemsize, _, loops in regions)

    @cached_property
    def peak_memory(self) -> int:
        """About the most bytes held besides the destinations: buffers, and deferred operands and results."""
        held = peak = 0
        for stage in self._schedule.stages:
            buffers = [
                bool(job.destination) * job.nbytes + max(task.scratch + task.working for task in job.tasks)
                for job in stage.jobs
            ]
            peak = max(peak, held + min(sum(buffers), self._buffer_size) + (stage.call.nbytes if stage.call else 0))
            held += (_size(stage.call.results) if stage.call else 0) - sum(_size(call.results) for call in stage.frees)
        return peak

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
        schedule = self._schedule
        for absent in schedule.locator.absent:
            absent.open()
        total = progress and sum(job.nbytes for stage in schedule.stages if not stage.call for job in stage.jobs)
        done = 0

        def finished(nbytes: int) -> None:
            nonlocal done
            assert progress is not None and total is not None
            progress(done := done + nbytes, total)

        results: dict[Call, list[torch.Tensor]] = {}
        memories = schedule.memories
        with without_overrides():
            try:
                with without_collection():
                    prepare(memories.values())
                with Pool(results, self._threads, self._buffer_size) as pool:
                    for stage in schedule.stages:
                        prepare(stage.arguments)
                        pool.run(stage.jobs, finished if progress and not stage.call else None)
                        if stage.call:
                            results[stage.call] = _run_call(stage.call, stage)
                        for call in stage.frees:
                            del results[call]
                loaded = {name: memory.tensor for name, memory in memories.items()}
            finally:
                torch.autograd.graph.increment_version([m.given for m in memories.values() if m.given is not None])
                for memory in memories.values():
                    if hasattr(memory, "tensor"):
                        memory.release()
        if self._finish is not None:
            self._finish(loaded)
        return loaded

    def _transfers(self) -> Iterator[Transfer]:
        stages = self._schedule.stages
        return (transfer for stage in stages for job in stage.jobs for task in job.tasks for transfer in task.transfers)


def _size(layouts: Sequence[Layout]) -> int:
    return sum(reach(layout) * layout.dtype.itemsize for layout in layouts)


def _run_call(call: Call, stage: Stage) -> list[torch.Tensor]:
    arguments = [
        with_layout(memory.release(), argument.layout) for memory, argument in zip(stage.arguments, call.arguments)
    ]
    with torch.no_grad(), torch.autocast("cpu", enabled=False), _default_dtype(call.default_dtype):
        try:
            computed = call.function(*arguments)
        except Exception as error:
            raise RuntimeError(f"{call.name} at {call.line} failed when it ran: {error}") from error
        results = []
        for tensor, (shape, strides, _, dtype, _, _) in zip(computed, call.results, strict=True):
            if (tensor.shape, tensor.dtype) != (shape, dtype) or tensor.layout != torch.strided:
                raise UnsupportedRegionOp(
                    f"{call.name} at {call.line} gave {tensor.dtype} {list(tensor.shape)}, "
                    f"though torch foretold {dtype} {list(shape)}."
                )
            if tensor.stride() != strides or tensor.is_conj() or tensor.is_neg():
                tensor = torch.empty_strided(shape, strides, dtype=dtype).copy_(tensor)
            results.append(tensor)
    return results


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
