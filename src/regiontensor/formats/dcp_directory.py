"""`torch.distributed.checkpoint` directories: `.metadata` lists each chunk, and `.distcp` files hold them."""

import io
from typing import Any, NamedTuple

import torch

from regiontensor.errors import CheckpointError
from regiontensor.formats.archives import PICKLE_LIMIT, read_zip
from regiontensor.formats.chunks import join_chunks
from regiontensor.formats.headers import (
    ZIP_MAGIC,
    Checkpoint,
    checked_naturals,
    checked_shape,
    damaged,
    parsing,
    read_whole,
)
from regiontensor.formats.pickles import dtype_of, plain_sizes, unpickle
from regiontensor.formats.safetensors import read_safetensors
from regiontensor.formats.torch_save import view_of
from regiontensor.io.directory import Directory
from regiontensor.io.file import File
from regiontensor.regions.layout import Shape, row_major
from regiontensor.regions.sources import Chunk, Extent, Source, Unbound, Unreadable

_PREFIX_LENGTH = 1024
"""Enough for all that `torch.save` writes before the data of one tensor."""


class _Stored(NamedTuple):
    """A chunk as the metadata lists it."""

    name: str
    dtype: torch.dtype
    offsets: Shape
    shape: Shape
    path: str
    position: int
    length: int


def read_distributed(directory: Directory, listings: list[File]) -> Checkpoint:
    """`listings` is `.metadata`, or one `__0.metadata` and so on for each rank of a save without collectives."""
    if listings[0].base_name == ".metadata":
        listings = listings[:1]
    sources = Checkpoint()
    stored = [chunk for listing in listings for chunk in _read_metadata(listing, sources)]
    paths = sorted({chunk.path for chunk in stored})
    sources.files = [*[listing.base_name for listing in listings], *paths]
    files = dict(zip(paths, directory.map(lambda path: directory.listed_file(path, listings[0]), paths)))
    finder = _ChunkFinder()
    chunks: dict[str, list[Chunk]] = {name: [] for name, source in sources.items() if source.origin == Unbound()}
    for listed, chunk in zip(stored, directory.map(lambda chunk: finder.find(files[chunk.path], chunk), stored)):
        chunks.get(listed.name, []).append(chunk)
    for name, found in chunks.items():
        sources[name] = join_chunks(directory.name, name, sources[name].shape, sources[name].dtype, found)
    return sources


def _read_metadata(listing: File, sources: Checkpoint) -> list[_Stored]:
    """Adds its tensors to `sources`, unbound unless they are unreadable."""
    if listing.size > PICKLE_LIMIT:
        raise CheckpointError(f"{listing.name} takes over 1 GB, the limit. Save the checkpoint in parts.")
    stored = []
    with parsing(listing, "its list of chunks", untyped=True):
        metadata = unpickle(io.BytesIO(read_whole(listing))).state
        places = {
            (index.state["fqn"], plain_sizes(index.state.get("offset"))): place.state
            for index, place in metadata["storage_data"].items()
        }
        for name, entry in metadata["state_dict_metadata"].items():
            if entry.name.endswith(".BytesStorageMetadata"):
                sources.objects.append(str(name))
                continue
            source = _describe(listing, name, entry.state)
            earlier = sources.setdefault(name, source)
            if (earlier.shape, earlier.dtype) != (source.shape, source.dtype):
                raise ValueError(f"another rank gives {name!r} another shape or dtype")
            for chunk in entry.state["chunks"]:
                offsets = checked_naturals(plain_sizes(chunk.state["offsets"]))
                shape = checked_shape(plain_sizes(chunk.state["sizes"]))
                # A chunk that is listed but was not written shows as a gap.
                place = places.get((name, offsets))
                if place and place.get("transform_descriptors"):
                    earlier.origin = Unreadable(
                        f"{name!r} in {listing.name} is encoded by {', '.join(place['transform_descriptors'])}, so it "
                        "cannot be read by range. Load it with torch.distributed.checkpoint, and save it plain."
                    )
                elif place and 0 not in shape and source.origin == Unbound():
                    position, length = checked_naturals((place["offset"], place["length"]))
                    path = str(place["relative_path"])
                    stored.append(_Stored(name, source.dtype, offsets, shape, path, position, length))
    return stored


def _describe(listing: File, name: object, entry: dict[str, Any]) -> Source:
    if not isinstance(name, str):
        raise ValueError("the name of a tensor is not a string")
    properties = entry["properties"].state
    named_dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    shape, dtype = checked_shape(plain_sizes(entry["size"])), dtype_of(named_dtype)
    if dtype is None:
        reason = f"{name!r} in {listing.name} has dtype {named_dtype.name}, which this torch lacks. Upgrade torch."
        return Source(name, shape, torch.uint8, Unreadable(reason))
    return Source(name, shape, dtype)


class _ChunkFinder:
    """Finds the data of chunks. Each is a zip of its own, but most begin with the same bytes as an earlier one."""

    def __init__(self) -> None:
        self._zips: dict[tuple[Shape, torch.dtype, int], tuple[bytearray, Shape, int]] = {}
        self._headers: dict[tuple[File, int], dict[str, Source]] = {}

    def find(self, file: File, chunk: _Stored) -> Chunk:
        if chunk.position + chunk.length > file.size:
            raise damaged(file, f"it is truncated, with {file.size:,} bytes where {chunk.name!r} ends later")
        start = file.read_bytes(chunk.position, _PREFIX_LENGTH)
        with parsing(file, f"the chunk of {chunk.name!r} at {chunk.offsets}", untyped=True):
            find = self._find_in_zip if start.startswith(ZIP_MAGIC) else self._find_in_safetensors
            return Chunk(chunk.offsets, chunk.shape, *find(file, chunk, start))

    def _find_in_zip(self, file: File, chunk: _Stored, start: bytearray) -> tuple[Shape, Extent]:
        kind = chunk.shape, chunk.dtype, chunk.length
        if (known := self._zips.get(kind)) and start.startswith(known[0]):
            return known[1], Extent(file, chunk.position + known[2])
        with file.open() as reader:
            archive = read_zip(file, reader, chunk.position, chunk.length)
        view = view_of(archive, archive.root)
        if isinstance(view, str):
            raise CheckpointError(f"{chunk.name!r} in {file.name} {view}")
        (extent, _), layout = view
        holder, position = extent.file, extent.position
        _check_match(chunk, layout.shape, layout.dtype)
        if layout.conjugate or layout.negative:
            raise CheckpointError(
                f"{chunk.name!r} in {file.name} was saved as a lazily conjugated or negated view. "
                "Call resolve_conj() and resolve_neg() on it before saving."
            )
        first = position + layout.offset * layout.dtype.itemsize
        prefix = start[: position - chunk.position]
        if holder is file and len(prefix) < len(start) and b"data.pkl" in prefix:
            self._zips[kind] = prefix, layout.strides, first - chunk.position
        return layout.strides, Extent(holder, first)

    def _find_in_safetensors(self, file: File, chunk: _Stored, start: bytearray) -> tuple[Shape, Extent]:
        """With `SerializationFormat.SAFETENSORS`, all tensors of a file are listed at the start of one header."""
        if (file, chunk.position) not in self._headers:
            self._headers[file, chunk.position] = read_safetensors(file, start, chunk.position)
        source = self._headers[file, chunk.position][chunk.name]
        _check_match(chunk, source.shape, source.dtype)
        assert isinstance(source.origin, Extent)
        return row_major(source.shape, source.dtype).strides, source.origin


def _check_match(chunk: _Stored, shape: Shape, dtype: torch.dtype) -> None:
    if (shape, dtype) != (chunk.shape, chunk.dtype):
        raise ValueError(f"it is {dtype} {shape}, where the metadata says {chunk.dtype} {chunk.shape}")
