"""A safetensors header says where each tensor lies in its file, and an index says which shard holds each tensor."""

import codecs
import json
import math
from functools import lru_cache
from typing import NamedTuple

import msgspec
import torch

from regiontensor.errors import CheckpointError
from regiontensor.formats.dtypes import BITS, DTYPES
from regiontensor.formats.headers import (
    HEADER_LIMIT,
    Checkpoint,
    check_unique_keys,
    checked_shape,
    damaged,
    parsing,
    read_whole,
)
from regiontensor.io.file import File
from regiontensor.regions.layout import Shape
from regiontensor.regions.sources import Extent, Source, Unreadable


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_QUOTES_PER_ENTRY = 10
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_entry = msgspec.json.Decoder(_Entry).decode
_decode_metadata = msgspec.json.Decoder(dict[str, object] | None).decode


def read_safetensors(file: File, start: bytearray, position: int = 0) -> Checkpoint:
    """Read what lies from `position` to the end of the file. `start` holds the first bytes of it, at least eight."""
    length = int.from_bytes(start[:8], "little")
    if length > HEADER_LIMIT:
        raise CheckpointError(
            f"{file.name} is not a checkpoint, or is damaged: read as safetensors, its header takes {length:,} bytes, "
            f"over the limit of {HEADER_LIMIT // 10**6} MB. Check the path, or download it again."
        )
    base = position + 8 + length
    if base > file.size:
        raise damaged(file, f"it is truncated, with {file.size:,} bytes where its header needs {base:,}")
    with parsing(file, "its header"):
        if length and start[8:].lstrip()[:1] not in b"{":
            raise ValueError("it is not a JSON object")
        text = start[8 : 8 + length] if 8 + length <= len(start) else file.read_bytes(position + 8, length)
        members = _decode_object(text)
        quotes, metadata = 0, None
        if "__metadata__" in members:
            raw = bytes(members.pop("__metadata__"))
            quotes, metadata = 2 + raw.count(b'"'), _decode_metadata(raw)
        entries = list(map(_decode_entry, members.values()))
        check_unique_keys(text, quotes + _QUOTES_PER_ENTRY * len(entries))
        sources = _sources(file, base, list(members), entries)
    # The format allows only strings, but writers that make the header by hand put numbers in too.
    for key, value in (metadata or {}).items():
        sources.metadata[key] = value if isinstance(value, str) else json.dumps(value)
    return sources


def _sources(file: File, base: int, names: list[str], entries: list[_Entry]) -> Checkpoint:
    ranges = [entry.data_offsets for entry in entries]
    sources, end = Checkpoint(), 0
    for index in sorted(range(len(ranges)), key=ranges.__getitem__):
        name, entry, (start, stop) = names[index], entries[index], ranges[index]
        if start != end:
            raise ValueError(f"{name!r} " + ("overlaps the bytes before it" if start < end else "follows a hole"))
        shape, dtype, size, problem = _interpret(entry.dtype, entry.shape)
        if stop - start != size and (size is not None or stop < start):
            raise ValueError(f"{name!r} has {stop - start} bytes, which disagrees with {entry.dtype} {entry.shape}")
        extent = Extent(file, base + start)
        origin = Unreadable(f"{name!r} in {file.name} {problem}") if problem else extent
        sources[name] = Source(name, shape, dtype, origin)
        end = stop
    if base + end > file.size:
        raise damaged(file, f"it is truncated, with {file.size:,} of its {base + end:,} bytes")
    if base + end < file.size:
        raise damaged(file, f"{file.size - base - end:,} bytes follow its last tensor")
    return sources


@lru_cache(maxsize=4096)
def _interpret(name: str, shape: Shape) -> tuple[Shape, torch.dtype, int | None, str]:
    """Torch's shape and dtype, the size in bytes if it is known, and what keeps torch from holding the values."""
    count, size = math.prod(checked_shape(shape)), None
    if name in BITS:
        size, spare_bits = divmod(count * BITS[name], 8)
        if spare_bits:
            raise ValueError(f"{name} {shape} does not fill whole bytes")
    if name not in DTYPES:
        problem = f"has dtype {name}, which torch {torch.__version__} lacks. Leave it out, or upgrade torch."
        return shape, torch.uint8, size, problem
    if name == "F4":
        if shape[-1] % 2:
            return shape, torch.uint8, size, "has an odd number of F4 columns, and torch holds pairs. Leave it out."
        shape = (*shape[:-1], shape[-1] // 2)
    return shape, DTYPES[name], size, ""


class Index(NamedTuple):
    weight_map: dict[str, str]
    total_size: object
    """The bytes of data, by the writer's word."""


def read_index(file: File) -> Index:
    if file.size > HEADER_LIMIT:
        raise CheckpointError(
            f"{file.name} takes {file.size:,} bytes, over the limit of {HEADER_LIMIT // 10**6} MB for an index. "
            "Check the path, or split the checkpoint."
        )
    text = read_whole(file)
    with parsing(file, "the index"):
        members = msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=dict[str, msgspec.Raw])
        if "weight_map" not in members:
            raise CheckpointError(
                f'{file.name} is not the index of a checkpoint: it has no "weight_map". Pass its directory instead.'
            )
        weight_map = msgspec.json.decode(members.pop("weight_map"), type=dict[str, str])
        other_quotes = sum(2 + bytes(member).count(b'"') for member in members.values())
        check_unique_keys(text, 2 + 4 * len(weight_map) + other_quotes)
        metadata = msgspec.json.decode(members.get("metadata", b"null"))
    return Index(weight_map, metadata.get("total_size") if isinstance(metadata, dict) else None)
