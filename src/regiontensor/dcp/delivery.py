"""A load whose leaves come through someone else's storage reader, in that reader's order and on its threads."""

import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from regiontensor.algebra.cover import covers
from regiontensor.compat import without_overrides
from regiontensor.dcp.leaves import ReaderChunk, in_metadata, sources_of
from regiontensor.dcp.requests import Request, Requests
from regiontensor.errors import CheckpointError
from regiontensor.io.spool import Spool
from regiontensor.planning.destinations import Memory, Room, writable_bytes
from regiontensor.planning.schedule import Output
from regiontensor.regions.blocks import Block
from regiontensor.regions.deferred import calls_of
from regiontensor.regions.layout import layout_of
from regiontensor.regions.sources import Extent
from regiontensor.runtime.plan import Plan, default_budget


class _Unconverted(torch.Tensor):
    """A quantised buffer. `QuantizedHuggingFaceStorageReader` promises that dtype, and copies in dequantised values."""

    chunk_of_reader: ReaderChunk

    def detach(self) -> "_Unconverted":
        return self

    def copy_(self, other: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        chunk = self.chunk_of_reader
        if other.dtype not in (chunk.dtype, self.dtype):
            raise CheckpointError(
                f"The reader delivers {chunk.name!r} as {other.dtype}, but its metadata says {chunk.dtype}. "
                "Use a reader that does not dequantise, and apply the scales in the conversion."
            )
        return super().copy_(other, non_blocking)


class Delivery:
    """Plans every output, and evaluates each part as soon as its last box has arrived.

    `options` are for each `Plan`.
    """

    def __init__(self, outputs: Iterable[Output], metadata: Metadata, **options: Any) -> None:
        self._options = options
        self._budget = (options["buffer_size"] or default_budget()) // 2
        own, unproven, placed = [], [], []
        for output in outputs:
            name, value, tensor = output
            assert isinstance(tensor, torch.Tensor)
            blocks = value.blocks_at(tensor.stride(), int(tensor.storage_offset()))
            if any(source.origin is None for source in sources_of(blocks)):
                memory = Memory(layout_of(tensor), tensor.device, tensor)
                memory.prepare()
                placed.append((name, blocks, tensor.detach()))
                if not _cover_directly(blocks, memory.room):
                    unproven.append(output)
            else:
                own.append(output)
        leaves = in_metadata(metadata)
        Plan(unproven, leaves=leaves, **options)  # never run: it checks deferred calls, and that all is written once
        requests = Requests(placed, leaves, _slices(metadata), self._budget)
        self._own = Plan([*own, *requests.independent], **options)
        self._requests = requests.requests
        self._staging: dict[Request, torch.Tensor] = {}
        self._spools: dict[Request, Spool] = {}
        self._held = 0
        self._lock = threading.Lock()

    def items(self) -> list[ReadItem]:
        """They may be pickled on their way to the reader, so each carries its number."""
        return [
            ReadItem(
                LoadItemType.TENSOR,
                dest_index=MetadataIndex(request.chunk.name, None, number),
                dest_offsets=torch.Size([0] * len(request.box)),
                storage_index=request.chunk.index,
                storage_offsets=torch.Size([side.start for side in request.box]),
                lengths=torch.Size(request.source.shape),
            )
            for number, request in enumerate(self._requests)
        ]

    def begin(self) -> None:
        """Write what needs nothing from the reader."""
        self._own.execute()

    def resolve(self, item: ReadItem) -> torch.Tensor:
        request = self._request(item)
        with without_overrides():
            if request.place is None and request not in self._staging:
                self._staging[request] = torch.empty(request.source.shape, dtype=request.chunk.dtype, device="cpu")
            tensor = self._staging[request] if request.place is None else request.place
            if request.chunk.dtype.itemsize == 1:
                tensor = tensor.as_subclass(_Unconverted)
                tensor.chunk_of_reader = request.chunk
        return tensor

    def commit(self, item: ReadItem, tensor: torch.Tensor) -> None:
        request, resolved = self._request(item), self.resolve(item)
        with without_overrides():
            if tensor.data_ptr() != resolved.data_ptr():  # the reader kept the values in a tensor of its own
                resolved.copy_(tensor)
            if request.place is not None:
                return
            # Plans start threads of their own.
            with self._lock:
                self._arrive(request, self._staging.pop(request).view(-1))

    def _request(self, item: ReadItem) -> Request:
        assert item.dest_index.index is not None
        return self._requests[item.dest_index.index]

    def _arrive(self, request: Request, flat: torch.Tensor) -> None:
        request.source.origin = flat
        self._held += request.nbytes
        ready = [unit for unit in request.units if all(need.source.origin is not None for need in unit.needs)]
        Plan([output for unit in ready for output in unit.outputs], **self._options).execute()
        done = set(ready)
        for need in {need for unit in ready for need in unit.needs}:
            need.units = [unit for unit in need.units if unit not in done]
            if not need.units:
                self._held -= 0 if self._spools.pop(need, None) else need.nbytes
                need.source.origin = None
        # Readers go file by file, so the other operands may be a whole checkpoint away.
        if request.units and self._held > self._budget:
            self._spools[request] = spool = Spool()
            file = spool.file(repr(request.chunk.name), lambda output: output.writelines([writable_bytes(flat)]))
            request.source.origin = Extent(file, 0)
            self._held -= request.nbytes


def _cover_directly(blocks: list[Block], room: Room) -> bool:
    """Whether they write each element once, with no deferred call. Most do, and need no further check."""
    if room.expanded or not room.addressable or not room.footprint or calls_of(blocks):
        return False
    return covers([block.nest for block in blocks], room.footprint)


def _slices(metadata: Metadata) -> bool:
    """A reader that records the byte offset of each chunk, as `FileSystemReader` does, loads chunks whole."""
    places = metadata.storage_data
    return not (isinstance(places, dict) and hasattr(next(iter(places.values()), None), "offset"))
