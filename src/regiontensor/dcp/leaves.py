"""Finding the leaves that users made by hand, in a checkpoint or in the metadata of a storage reader."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from regiontensor.errors import CheckpointError
from regiontensor.filling.keys import suggestion
from regiontensor.formats.checkpoint import read_checkpoint
from regiontensor.formats.chunks import join_chunks
from regiontensor.regions.deferred import all_blocks
from regiontensor.regions.layout import Shape, row_major
from regiontensor.regions.sources import Chunk, Chunks, Extent, Origin, Source, Unbound, Unreadable
from regiontensor.trace.tensor import RegionTensor, current

_IN_MEMORY = "tensors in memory"


class ReaderChunk(Origin, frozen=True, eq=False):
    """A chunk that only a storage reader can deliver. A plan reads the boxes of it that are `staged`."""

    index: MetadataIndex
    shape: Shape
    dtype: torch.dtype
    staged: list[Chunk]

    def chunks(self) -> list[Chunk] | None:
        return self.staged or None


class Leaves(Mapping[str, Source]):
    """Makes a source only of the entries that a rank asks for. Asking for one that is not there is an error."""

    def __init__(self, entries: Mapping[str, Any], source_of: Callable[[str, Any], Source], place: str) -> None:
        self._entries, self._source_of, self._place = entries, source_of, place
        self._sources: dict[str, Source] = {}

    def __getitem__(self, name: str) -> Source:
        if name not in self._entries:
            raise CheckpointError(f"The leaf {name!r} is not in {self._place}{suggestion(name, self._entries)}.")
        if name not in self._sources:
            self._sources[name] = self._source_of(name, self._entries[name])
        return self._sources[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __bool__(self) -> bool:
        return True


def in_metadata(metadata: Metadata) -> Leaves:
    return Leaves(metadata.state_dict_metadata, _from_metadata, "the reader's metadata")


def in_checkpoint(path: str | os.PathLike[str] | None, converted: Collection[torch.Tensor]) -> Leaves:
    """Refuses a checkpoint that would be ignored, since nothing of `converted` comes from it."""
    if path is None:
        return Leaves({}, _from_checkpoint, "a file: give RemapStorageReader the path of a checkpoint")
    sources = read_checkpoint(path)
    if other := _read_instead(converted, filter(None, map(_file_name, sources.values()))):
        raise CheckpointError(
            f"The conversion reads {other}, and nothing from the checkpoint that RemapStorageReader "
            "was given. Opened tensors always come from their own files: open the reader's checkpoint, or give it no "
            "path."
        )
    return Leaves(sources, _from_checkpoint, "the reader's checkpoint")


def check_reader(
    reader: object, metadata: Metadata, converted: Collection[torch.Tensor], supplies_values: bool
) -> None:
    """Refuse another's reader whose tensors would be ignored. Only the identity of files can show that they are not.

    A conversion may rename, so one that `supplies_values`, such as a step count, is excused only if it has no tensors.
    """
    entries = metadata.state_dict_metadata.values()
    if supplies_values and not any(isinstance(entry, TensorStorageMetadata) for entry in entries):
        return
    if other := _read_instead(converted, _files_of(reader, metadata)):
        values = " Load the reader's other values in a `dcp.load` of their own." if supplies_values else ""
        raise CheckpointError(
            f"The conversion reads {other}, and no file that {type(reader).__name__} is known to "
            "read. Opened tensors always come from their own files. To load the reader's checkpoint, open that one or "
            f"convert leaves made by `RegionTensor.leaf`. To load the opened one, use RemapStorageReader().{values}"
        )


def _files_of(reader: object, metadata: Metadata) -> Iterator[str]:
    if isinstance(reader, FileSystemReader) and isinstance(metadata.storage_data, dict):
        # Despite its name, the path that the Hugging Face reader records includes the directory.
        directory = "" if isinstance(reader, HuggingFaceStorageReader) else reader.path
        for name in {getattr(place, "relative_path", "") for place in metadata.storage_data.values()}:
            yield os.path.join(directory, name)


def _read_instead(converted: Collection[torch.Tensor], files: Iterable[str]) -> str | None:
    """Where the values of `converted` come from, unless it has a leaf or anything from `files`."""
    resolve, other = cache(os.path.realpath), None
    own = set(map(resolve, files))
    for tensor in converted:
        if not isinstance(tensor, RegionTensor):
            other = other or _IN_MEMORY
            continue
        for source in (source for block in all_blocks(current(tensor).blocks) for source in block.sources):
            name = _file_name(source)
            if type(source.origin) is Unbound or (name and resolve(name) in own):
                return None
            other = name or other or _IN_MEMORY
    return other


def _file_name(source: Source) -> str | None:
    return next((file.name for file, _ in source.origin.files(source.shape)), None)


def _from_metadata(name: str, entry: object) -> Source:
    if not isinstance(entry, TensorStorageMetadata):
        raise CheckpointError(f"The leaf {name!r} is not a tensor in the reader's metadata.")
    shape, dtype, chunks = tuple(entry.size), entry.properties.dtype, []
    if 0 not in shape and sum(tuple(chunk.sizes) == shape for chunk in entry.chunks) > 1:
        raise CheckpointError(
            f"The reader found {name!r} in several files, and would take any of them. "
            "Remove the stale ones, or use RemapStorageReader, which follows the index."
        )
    for index, chunk in enumerate(entry.chunks):
        origin = ReaderChunk(MetadataIndex(name, chunk.offsets, index), tuple(chunk.sizes), dtype, [])
        chunks.append(Chunk(tuple(chunk.offsets), origin.shape, row_major(origin.shape, dtype).strides, origin))
    return join_chunks("the reader's checkpoint", name, shape, dtype, chunks)


def _from_checkpoint(name: str, source: Source) -> Source:
    if source.views is None:
        return source
    shape, strides, offset, dtype, conjugate, negative = source.views[name]
    if conjugate or negative or not isinstance(source.origin, Extent):
        reason = f"{name!r} is stored as a conjugate or negative view. Take it from `open_checkpoint`, not as a leaf."
        return Source(name, shape, dtype, Unreadable(reason))
    extent = Extent(source.origin.file, source.origin.position + offset * dtype.itemsize)
    return Source(name, shape, dtype, Chunks((Chunk((0,) * len(shape), shape, strides, extent),)))
