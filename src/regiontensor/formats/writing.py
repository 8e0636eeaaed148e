"""From names, shapes and dtypes to safetensors files: their names, their headers, and where each tensor goes."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from json.encoder import encode_basestring
from typing import NamedTuple

import torch

from regiontensor.errors import CheckpointError
from regiontensor.formats.dtypes import NAMES
from regiontensor.formats.headers import HEADER_LIMIT
from regiontensor.formats.names import DEFAULT_NAME, SINGLE_FILE_STEMS, BaseName

DEFAULT_METADATA = {"format": "pt"}

_SHARD_SIZE = 5 * 10**9
_OFFSETS_ROOM = len(f"{2**64},{2**64}]}}")
_PREFIXES = "KMGT"


class Description(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Shard(NamedTuple):
    """One safetensors file. The tensors follow `header` in the order of `positions`, and end at byte `size`."""

    name: str
    header: bytes
    positions: dict[str, int]
    size: int


class _Entry(NamedTuple):
    name: str
    text: bytes
    """Its part of the header, up to the offsets."""
    width: int
    nbytes: int


def parse_size(size: int | str) -> int:
    """Bytes in a size such as 1000, "5GB" (powers of 1000) or "500MiB" (powers of 1024)."""
    count = 0
    if isinstance(size, str):
        if match := re.fullmatch(rf"(\d+\.?\d*|\.\d+) *(?:([{_PREFIXES}])(I?)B|B?)", size.strip().upper()):
            number, prefix, binary = match.groups()
            count = int(Fraction(number) * (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1 if prefix else 0))
    elif isinstance(size, int | float) and not isinstance(size, bool) and math.isfinite(size):
        count = int(size)
    if count <= 0:
        raise ValueError(f'{size!r} is not a size. Give a positive number of bytes, or text like "5GB" or "500MiB".')
    return count


def lay_out(
    tensors: Iterable[Description],
    max_shard_size: int | str | None,
    base: BaseName = DEFAULT_NAME,
    metadata: Mapping[str, str] = DEFAULT_METADATA,
) -> list[Shard]:
    """Fill shards in the given order. Only a shard with one tensor holds more than `max_shard_size` bytes of data."""
    if base.stem in SINGLE_FILE_STEMS or (max_shard_size is None and not base.expects_index):
        data_limit = math.inf
    else:
        data_limit = _SHARD_SIZE if max_shard_size is None else parse_size(max_shard_size)
    opening = _opening(metadata)
    header_limit = HEADER_LIMIT - len(opening) - 8  # the closing brace and the padding
    groups: list[list[_Entry]] = [[]]
    data_size = header_size = 0
    kinds: dict[tuple[tuple[int, ...], torch.dtype], tuple[bytes, int, int]] = {}
    for name, shape, dtype in tensors:
        key = _key(name)
        if (kind := kinds.get((shape, dtype))) is None:
            kind = kinds[shape, dtype] = _kind(name, shape, dtype)
        fields, width, nbytes = kind
        text = key + fields
        room = len(text) + _OFFSETS_ROOM
        if room > header_limit:
            raise CheckpointError(f"The name {name[:60]!r}... is too long for a safetensors header. Shorten it.")
        if (data_size and nbytes and data_size + nbytes > data_limit) or header_size + room > header_limit:
            groups.append([])
            data_size = header_size = 0
        groups[-1].append(_Entry(name, text, width, nbytes))
        data_size += nbytes
        header_size += room
    if len(groups) == 1:
        return [_shard(base.single_file, opening, groups[0])]
    return [_shard(base.shard_file(number, len(groups)), opening, group) for number, group in enumerate(groups, 1)]


def index_of(shards: Sequence[Shard]) -> bytes:
    total_size = sum(shard.size - len(shard.header) for shard in shards)
    weight_map = {name: shard.name for shard in shards for name in shard.positions}
    lines = json.dumps(weight_map, separators=(",\n    ", ": "))[1:-1]  # `indent` would leave the C encoder
    metadata = f'"metadata": {{\n    "total_size": {total_size}\n  }}'
    return f'{{\n  {metadata},\n  "weight_map": {{\n    {lines}\n  }}\n}}\n'.encode()


def _opening(metadata: Mapping[str, str]) -> bytes:
    """The start of each shard's header."""
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata is a {type(metadata).__name__}. Give a dict from strings to strings.")
    for key, text in metadata.items():
        if not isinstance(key, str) or not isinstance(text, str):
            raise CheckpointError(
                f"Cannot save the metadata {key!r}: safetensors maps strings to strings. Encode it, as with json.dumps."
            )
    entries = dict(sorted({**DEFAULT_METADATA, **metadata}.items()))
    try:
        opening = b'{"__metadata__":' + json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError:
        raise CheckpointError("Cannot save the metadata: it is not valid Unicode.") from None
    if len(opening) > HEADER_LIMIT * 0.99:
        raise CheckpointError(f"The metadata fills the {HEADER_LIMIT // 10**6} MB of a header. Save it as a file.")
    return opening


def _key(name: object) -> bytes:
    if not isinstance(name, str):
        raise CheckpointError(f"Cannot save the key {name!r}: safetensors names are strings. Rename it.")
    if name == "__metadata__":
        raise CheckpointError("Cannot save a tensor named '__metadata__': safetensors reserves that name. Rename it.")
    try:
        return f",{encode_basestring(name)}:".encode()
    except UnicodeEncodeError:
        raise CheckpointError(f"Cannot save the key {name!r}: it is not valid Unicode. Rename it.") from None


def _kind(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[bytes, int, int]:
    """What tensors of one shape and dtype share: header fields, bytes in an element, and bytes in all."""
    if dtype not in NAMES:
        raise CheckpointError(
            f"Cannot save {name!r}: safetensors has no {dtype}. Cast it, or view it as another dtype."
        )
    lengths = list(shape)
    if NAMES[dtype] == "F4":  # the file counts 4-bit values, and torch counts pairs of them
        if not lengths:
            raise CheckpointError(f"Cannot save {name!r}: safetensors has no 0-d {dtype}. Give it the shape (1,).")
        lengths[-1] *= 2
    fields = f'{{"dtype":"{NAMES[dtype]}","shape":[{",".join(map(str, lengths))}],"data_offsets":['
    return fields.encode(), dtype.itemsize, math.prod(shape) * dtype.itemsize


def _shard(file_name: str, opening: bytes, entries: list[_Entry]) -> Shard:
    # The format allows no padding, so widest first is what aligns every tensor.
    entries.sort(key=lambda entry: -entry.width)
    parts, offsets, end = [opening], [], 0
    for _, text, _, nbytes in entries:
        offsets.append(end)
        parts.append(b"%b%d,%d]}" % (text, end, end + nbytes))
        end += nbytes
    body = b"".join(parts) + b"}"
    body += b" " * (-len(body) % 8)
    start = 8 + len(body)
    positions = {entry.name: start + offset for entry, offset in zip(entries, offsets)}
    return Shard(file_name, len(body).to_bytes(8, "little") + body, positions, start + end)
