"""A load whose leaves come through someone else's storage reader, in that reader's order and on its threads."""

import threading
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from regiontensor.compat import without_overrides
from regiontensor.dcp.leaves import ReaderChunk, in_metadata
from regiontensor.dcp.requests import request
from regiontensor.errors import CheckpointError
from regiontensor.io.spool import Spool
from regiontensor.planning.schedule import Output
from regiontensor.regions.deferred import Call
from regiontensor.runtime.buffers import writable_bytes
from regiontensor.runtime.plan import WholePlan, default_budget

_SMALLEST_SPILLED = 1 / 1024
"""Of the budget. A process may map only so many files."""


class _Unconverted(torch.Tensor):
    """A quantised buffer. `QuantizedHuggingFaceStorageReader` promises that dtype, and copies in dequantised values."""

    chunk_of_reader: ReaderChunk

    def detach(self) -> "_Unconverted":
        return self

    def copy_(self, other: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        chunk = self.chunk_of_reader
        if other.dtype not in (chunk.dtype, self.dtype):
            raise CheckpointError(
                f"The reader delivers {chunk.index.fqn!r} as {other.dtype}, but its metadata says {chunk.dtype}. "
                "Use a reader that does not dequantise, and apply the scales in the conversion."
            )
        return super().copy_(other, non_blocking)


class Delivery(WholePlan):
    """A plan that goes on as far as it can each time that a box arrives."""

    def __init__(self, outputs: list[Output], metadata: Metadata, **options: Any) -> None:
        self._most_held = (options["buffer_size"] or default_budget()) // 2
        leaves = in_metadata(metadata)
        self._requests, outputs = request(outputs, leaves, _slices(metadata), self._most_held)
        super().__init__(outputs, leaves=leaves, **options)
        self._run = self._pool()
        self._staging: dict[Call, torch.Tensor] = {}
        self._held: dict[Call, int] = {}
        self._lock = threading.Lock()

    def items(self) -> list[ReadItem]:
        """They may be pickled on their way to the reader, so each carries its number."""
        return [
            ReadItem(
                LoadItemType.TENSOR,
                dest_index=MetadataIndex(chunk.index.fqn, None, number),
                dest_offsets=torch.Size([0] * len(box)),
                storage_index=chunk.index,
                storage_offsets=torch.Size([side.start for side in box]),
                lengths=torch.Size(map(len, box)),
            )
            for number, (chunk, box, _) in enumerate(self._requests)
        ]

    def begin(self) -> None:
        """Write what needs nothing from the reader."""
        self._run.run()

    def resolve(self, number: int) -> torch.Tensor:
        chunk, _, target = self._requests[number]
        with without_overrides():
            if isinstance(target, Call) and target not in self._staging:
                self._staging[target] = torch.empty(target.results[0].shape, dtype=chunk.dtype, device="cpu")
            tensor = self._staging[target] if isinstance(target, Call) else target
            if chunk.dtype.itemsize == 1:
                tensor = tensor.as_subclass(_Unconverted)
                tensor.chunk_of_reader = chunk
        return tensor

    def commit(self, number: int, tensor: torch.Tensor) -> None:
        resolved = self.resolve(number)
        with without_overrides():
            if tensor.data_ptr() != resolved.data_ptr():  # the reader kept the values in a tensor of its own
                resolved.copy_(tensor)
            if isinstance(call := self._requests[number].target, Call):
                with self._lock:
                    self._arrive(call, self._staging.pop(call))

    def _arrive(self, call: Call, box: torch.Tensor) -> None:
        self._run.supply(call, box)
        self._run.run()
        results, size = self._run.results, box.nbytes
        self._held = {each: nbytes for each, nbytes in self._held.items() if each in results}
        if call not in results or size < _SMALLEST_SPILLED * self._most_held:
            return
        # Readers go file by file, so the other operands may be a whole checkpoint away.
        if sum(self._held.values()) + size <= self._most_held:
            self._held[call] = size
        else:
            spool, data = Spool(), writable_bytes(box, 0, size)
            file = spool.file(repr(call.name), lambda output: output.writelines([data]))
            mapped = torch.from_file(file.name, False, box.numel(), dtype=box.dtype)
            vars(mapped)["spool"] = spool  # the file lasts as long as its mapping
            results[call] = [mapped]


def _slices(metadata: Metadata) -> bool:
    """A reader that records the byte offset of each chunk, as `FileSystemReader` does, loads chunks whole."""
    places = metadata.storage_data
    return not (isinstance(places, dict) and hasattr(next(iter(places.values()), None), "offset"))
