"""What one thread does with a job: read, compute, write."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from regiontensor.io.file import File, Reader
from regiontensor.io.ranges import at_each_byte
from regiontensor.io.system import PAGE
from regiontensor.planning.batches import Job, Needs
from regiontensor.planning.destinations import Memory, Window
from regiontensor.planning.tasks import Own, Sink, Task, Tile
from regiontensor.regions.deferred import Call
from regiontensor.regions.layout import Shape
from regiontensor.runtime.buffers import Buffers, writable_bytes
from regiontensor.runtime.kernels import Kernel

_WORTH_SENDING = 64 << 10
_MOST_OPEN = 4
_MOST_KERNELS = 64


class _Readers(dict[File, Reader]):
    """The last few files that were read stay open."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def __missing__(self, file: File) -> Reader:
        if len(self) == _MOST_OPEN:
            self.clear()
            self._stack.close()
        self[file] = reader = self._stack.enter_context(file.open())
        return reader


class Worker:
    """`tensors` and `results` are those of the run. Buffers that a GPU copies to or from should be `pinned`."""

    def __init__(
        self, tensors: Mapping[Memory, torch.Tensor], results: Mapping[Call, list[torch.Tensor]], pinned: bool
    ) -> None:
        self._tensors, self._results, self._pinned = tensors, results, pinned
        self._buffers = Buffers()
        self._needs: Needs | None = None
        self._own: dict[Own, torch.Tensor] = {}
        self._kernels: dict[Hashable, Kernel] = {}

    def run(self, job: Job, needs: Needs) -> None:
        """`needs` include those of `job`."""
        with ExitStack() as stack:
            readers = _Readers(stack)
            if len(job.windows) == 1 and _send(job, job.windows[0], readers):
                return
            if needs is not self._needs:
                self._needs = needs
                self._kernels.clear()
                for name, size in (Own.SCRATCH, needs.scratch), (Own.STAGING, needs.staging):
                    self._own[name] = self._buffers.reserve(name, size, pinned=self._pinned)
            for task in job.tasks:
                self._run(task, readers)
        offset = 0
        for output, position, width, rows, pitch in job.windows:
            output.write(position, self._bytes(Own.STAGING, offset, width * rows), rows, pitch)
            offset += width * rows

    def _run(self, task: Task, readers: _Readers) -> None:
        if task.scatter:
            (sink, start, length, places), [transfer] = task.scatter, task.transfers
            whole = self._bytes(sink, start, int(places.max()) + length)
            if transfer.offsets is None and readers[transfer.file].scatter(transfer.position, length, places, whole):
                return
        targets: Iterable[list[memoryview]] = ([self._bytes(*at) for at in each.targets] for each in task.transfers)
        if len(task.repeats) > 1:  # otherwise there may be so many that keeping them sets off the cycle collector
            targets = list(targets)
        kernels = [self._bind(tile, task.repeats) for tile in task.tiles]
        for turn, repeat in enumerate(task.repeats):
            for (file, position, length, offsets, _, step), buffers in zip(task.transfers, targets):
                if offsets is None:
                    readers[file].read(position + repeat * step, buffers)
                else:
                    readers[file].gather(offsets + (position + repeat * step), length, buffers[0])
            for kernel, moving in kernels:
                kernel.run(moving[turn])
        if task.scatter:
            rows = np.frombuffer(self._bytes(*transfer.targets[0]), (np.void, task.scatter.length))
            at_each_byte(whole, task.scatter.length)[places] = rows

    def _bytes(self, sink: Sink, offset: int, length: int) -> memoryview:
        """`offset` counts from the start of the storage."""
        if isinstance(sink, Own):
            return writable_bytes(self._own[sink], offset, length)
        layout = sink.bounds.layout
        return writable_bytes(self._tensors[sink], offset - layout.offset * layout.dtype.itemsize, length)

    def _bind(self, tile: Tile, repeats: range) -> tuple[Kernel, list[tuple[torch.Tensor, ...]]]:
        """The kernel for `tile`, and the tensors that it takes at each repeat."""
        sink, start, tiling, program, inputs, steps, _ = tile
        destination = self._own[sink] if isinstance(sink, Own) else self._tensors[sink]
        moving = [(destination, program.dtype, tiling.shape, tiling.strides, start, steps[0])]
        for (origin, address), access, dtype, step in zip(inputs, tiling.accesses, program.reads, steps[1:]):
            if origin is not None:
                flat = origin.lend(self._results)
                moving.append((flat, dtype, access.shape, access.strides, address + int(flat.storage_offset()), step))
        devices, even = [each[0].device for each in moving], {(each[4] | each[5]) & 1 for each in moving} == {0}
        aliased = any(each[0].data_ptr() == destination.data_ptr() for each in moving[1:])
        key = program, tiling, even, aliased, *devices, *[None if origin else address for origin, address in inputs]
        if (kernel := self._kernels.get(key)) is None:
            allocations = self._buffers.allocations
            kernel = Kernel(tile, self._own[Own.SCRATCH], self._buffers, devices, even, aliased)
            if allocations != self._buffers.allocations or len(self._kernels) == _MOST_KERNELS:
                self._kernels.clear()  # they would keep the buffers that were replaced
            self._kernels[key] = kernel
        return kernel, list(zip(*[_views(repeats, *each) for each in moving]))


def _views(
    repeats: range, tensor: torch.Tensor, dtype: torch.dtype, shape: Shape, strides: Shape, start: int, step: int
) -> Sequence[Any]:
    """Of the storage of `tensor`. One call makes them all, since each call of torch lets go of the interpreter lock."""
    if dtype.itemsize != tensor.itemsize or tensor.is_conj() or tensor.is_neg():
        tensor = torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())
    elif dtype is not tensor.dtype:
        tensor = tensor.view(dtype)
    start += step * repeats[-1 if step < 0 else 0]
    if len(repeats) == 1:
        return [tensor.as_strided(shape, strides, start)]
    return tensor.as_strided((len(repeats), *shape), (abs(step), *strides), start).unbind()[:: -1 if step < 0 else 1]


def _send(job: Job, window: Window, readers: _Readers) -> bool:
    """Have the system copy the window, if it is a few long runs whose pages line up with the destination's.

    File systems can share such pages. Others the system copies at a third of the speed of a read and a write.
    """
    if window.rows > 1 or any(task.tiles or task.scratch for task in job.tasks):
        return False
    sends = []
    for file, position, _, offsets, targets, _ in (transfer for task in job.tasks for transfer in task.transfers):
        if offsets is not None:
            return False
        for _, offset, length in targets:
            sends.append((file, position, length, window.position + offset))
            position += length
    if len(sends) * _WORTH_SENDING > job.nbytes or any((read - write) % PAGE for _, read, _, write in sends):
        return False

    def send(descriptor: int) -> bool:
        return all(readers[file].send(at, length, descriptor, offset) for file, at, length, offset in sends)

    return window.output.fill(window.position, job.nbytes, send)
