"""What one thread does with a job: read, compute, store."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext

import numpy as np
import torch

from regiontensor.algebra.compress import expand
from regiontensor.algebra.nest import strided
from regiontensor.algebra.split import clip
from regiontensor.io.file import File, Reader
from regiontensor.io.system import PAGE
from regiontensor.planning.batches import Job, Needs
from regiontensor.planning.buffers import RAW, Buffer, Temporaries, TemporariesPool
from regiontensor.planning.destinations import FileRange, Memory, Window
from regiontensor.planning.tasks import SCRATCH, Spread, Tile, Transfer
from regiontensor.regions.deferred import Call, Result
from regiontensor.regions.layout import row_major
from regiontensor.runtime.storing import store

_WORTH_SENDING = 64 << 10


class _OpenFile(ExitStack):
    """The file that was last read stays open."""

    _file: File | None = None

    def reader(self, file: File) -> Reader:
        if file is not self._file:
            self.close()
            self._file, self._reader = file, self.enter_context(file.open())
        return self._reader


class Worker:
    def __init__(self, results: Mapping[Call, list[torch.Tensor]], pool: TemporariesPool, pinned: bool) -> None:
        self._results, self._pool, self._pinned = results, pool, pinned
        self._scratch = self._staging = Buffer(0)
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def run(self, job: Job, needs: Needs) -> None:
        """`needs` include those of `job`."""
        window = job.window
        if window and self._send(job, window):
            return
        if needs.scratch > self._scratch.size:
            self._scratch = Buffer(needs.scratch)
        if needs.staging > self._staging.size:
            self._staging = Buffer(needs.staging, self._pinned)
        with _OpenFile() as opened:
            for task in job.tasks:
                self._read(task.transfers, opened)
                if task.spread:
                    self._spread(task.spread)
                if task.tiles:
                    self.compute(task.tiles)
        if window and isinstance(destination := window.destination, FileRange):
            position = destination.position + window.start
            destination.output.write(position, self._staging.bytes[: job.nbytes], window.rows, window.pitch)
        elif window:
            self._upload(window)

    def compute(self, tiles: list[Tile]) -> None:
        temporaries = self._pool.take()
        try:
            for tile in tiles:
                self._compute(tile, temporaries)
        finally:
            self._pool.give_back(temporaries)

    def _read(self, transfers: list[Transfer], opened: _OpenFile) -> None:
        current: object = self
        whole = memoryview(b"")
        held = []  # the bytes do not keep their tensor alive, and a plan that is interrupted twice lets go of it
        for file, position, length, repeats, targets in transfers:
            buffers = []
            for memory, offset, size in targets:
                if memory is not current:
                    current = memory
                    if isinstance(memory, Memory):
                        held.append(memory.tensor)
                        whole = memory.bytes
                    else:
                        whole = (self._scratch if memory is SCRATCH else self._staging).bytes
                buffers.append(whole[offset : offset + size])
            if repeats:
                opened.reader(file).gather(expand(position, repeats), length, buffers[0])
            else:
                opened.reader(file).read(position, buffers)

    def _spread(self, spread: Spread) -> None:
        memory, start, length, places = spread
        run, whole = np.dtype((np.void, length)), self._staging.bytes if memory is None else memory.bytes
        runs = np.frombuffer(whole, run, int(places.max()) + 1, start)
        runs[places] = np.frombuffer(self._scratch.bytes, run, len(places))

    def _compute(self, tile: Tile, temporaries: Temporaries) -> None:
        memory, start, tiling, program, inputs, _ = tile
        reads = []
        for (source, address), access, dtype in zip(inputs, tiling.accesses, program.reads):
            if source is None:
                read = self._scratch.view(dtype, access.shape, access.strides, address)
            else:
                origin = source.origin
                flat = self._results[origin.call][origin.index] if isinstance(origin, Result) else origin
                assert isinstance(flat, torch.Tensor)
                read = _as(flat, dtype).as_strided(access.shape, access.strides, address + int(flat.storage_offset()))
                read = read if read.is_cpu else read.cpu()
            reads.append(read.view(RAW[dtype.itemsize]).flip(access.flips).view(dtype) if access.flips else read)
        if memory is None:
            destination = self._staging.view(program.dtype, tiling.shape, tiling.strides, start)
        else:
            destination = _as(memory.tensor, program.dtype).as_strided(tiling.shape, tiling.strides, start)
        if (result := program.run(reads, destination, temporaries)) is not destination:
            store(result, destination, temporaries)

    def _send(self, job: Job, window: Window) -> bool:
        """Have the kernel copy the window, if it is a few long runs whose pages line up with the destination's.

        File systems can share such pages. Others the kernel copies at a third of the speed of a read and a write.
        """
        if not isinstance(window.destination, FileRange) or window.rows > 1:
            return False
        output, start = window.destination.output, window.destination.position + window.start
        transfers = [transfer for task in job.tasks for transfer in task.transfers]
        if any(task.tiles or task.scratch for task in job.tasks) or any(transfer.repeats for transfer in transfers):
            return False
        sends = []
        for file, position, _, _, targets in transfers:
            for _, offset, length in targets:
                sends.append((file, position, length, start + offset))
                position += length
        if len(sends) * _WORTH_SENDING > job.nbytes or any((read - write) % PAGE for _, read, _, write in sends):
            return False

        def send(descriptor: int) -> bool:
            with _OpenFile() as opened:
                return all(
                    opened.reader(file).send(at, length, descriptor, offset) for file, at, length, offset in sends
                )

        return output.fill(start, job.nbytes, send)

    def _upload(self, window: Window) -> None:
        """Copy the window to its device. The other threads read meanwhile, which is what overlaps the two."""
        assert isinstance(window.destination, Memory)
        tensor, layout = window.destination.tensor, window.destination.room.layout
        start, nbytes = window.start // layout.dtype.itemsize, window.width
        dtype = layout.dtype if layout.conjugate or layout.negative else RAW[layout.dtype.itemsize]
        base, staged = _as(tensor, dtype), self._staging.tensor.view(dtype)
        nest = strided(layout.shape, (-start, row_major(layout.shape, dtype).strides), (layout.offset, layout.strides))
        with self._own_stream(tensor.device) if tensor.is_cuda else nullcontext():
            for starts, loops in clip(nest, 0, 0, nbytes // dtype.itemsize)[0]:
                shape = [loop.length for loop in loops]
                box = staged.as_strided(shape, [loop.steps[0] for loop in loops], starts[0])
                place = base.as_strided(shape, [loop.steps[1] for loop in loops], starts[1])
                place.copy_(box, non_blocking=tensor.is_cuda)

    @contextmanager
    def _own_stream(self, device: torch.device) -> Iterator[None]:
        # A new thread starts on GPU 0, and leaving a stream from there would make a context on that GPU too.
        with torch.cuda.device(device):
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device)
            try:
                with torch.cuda.stream(self._streams[device]):
                    yield
            finally:
                self._streams[device].synchronize()


def _as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A tensor of `dtype` with the same storage, to take views of."""
    if dtype.itemsize == tensor.itemsize:
        return tensor if tensor.dtype is dtype else tensor.view(dtype)
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())
