"""The safetensors files that `HuggingFaceStorageWriter` leaves for each rank.

They say where each piece starts, but neither how large the whole tensor is nor how many ranks there were.
"""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from regiontensor.errors import CheckpointError
from regiontensor.formats.chunks import join_chunks
from regiontensor.formats.discovery import RANK_FILE
from regiontensor.formats.headers import Checkpoint, checked_naturals, parsing
from regiontensor.io.file import File
from regiontensor.regions.layout import Shape, row_major
from regiontensor.regions.sources import Chunk, Extent, Source, Unreadable

SHARDING = "DCP_SHARDING_INFO"
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|tok_embeddings|word_embeddings|wte|lm_head)\.weight")
_WAY_OUT = "Check that it holds the files of every rank."


class _Piece(NamedTuple):
    offsets: Shape
    source: Source
    rank: int
    number: int
    """Of its file, among those of its rank."""


def take_offsets(file: File, part: Checkpoint) -> dict[str, Shape]:
    """Where each piece starts, if ranks wrote the file. That leaves the metadata, since it is true of no other file."""
    if SHARDING not in part.metadata:
        return {}
    part.metadata.pop("DCP_VERSION", None)
    with parsing(file, "its record of offsets", untyped=True):
        records = json.loads(part.metadata.pop(SHARDING))
        return {name: checked_naturals(records[name]["saved_offsets"]) for name in part}


def check_whole(index: File, total_size: object, parts: Mapping[File, Checkpoint]) -> None:
    """Ranks that save without `save_distributed` overwrite each other's file, and index the pieces of them all."""
    way_out = "Save it again with `HuggingFaceStorageWriter(..., save_distributed=True)`."
    offsets = {file: take_offsets(file, part) for file, part in parts.items()}
    for file, starts in offsets.items():
        for name in (name for name in starts if any(starts[name])):
            raise CheckpointError(
                f"{file.name} holds only one rank's piece of {name!r}, from {starts[name]} on. {way_out}"
            )
    if any(offsets.values()) and isinstance(total_size, int):
        size = sum(math.prod(each.shape) * each.dtype.itemsize for part in parts.values() for each in part.values())
        if size < total_size:
            raise CheckpointError(
                f"{index.name} lists {total_size:,} bytes, and its files hold one rank's {size:,}. {way_out}"
            )


def join_rank_files(place: str, parts: Mapping[File, Checkpoint], config: Mapping[str, Any]) -> Checkpoint:
    """`config` is the model's config.json, or is empty."""
    pieces: dict[str, list[_Piece]] = {}
    written = set()
    for order, (file, part) in enumerate(parts.items(), 1):
        match = RANK_FILE.fullmatch(file.base_name)
        rank, number = (int(match["rank"]), int(match["number"])) if match else (order, 1)
        written.add((rank, number))
        for name, offsets in take_offsets(file, part).items():
            pieces.setdefault(name, []).append(_Piece(offsets, part[name], rank, number))
    joined = Checkpoint((name, _join_pieces(place, name, found)) for name, found in pieces.items())
    for file, part in parts.items():
        joined.adopt(file.base_name, part)
    ranks = {rank for rank, _ in written}
    joined.rank_count = len(ranks)
    text = config.get("text_config")
    vocabulary = (text if isinstance(text, dict) else config).get("vocab_size")
    for name, found in pieces.items():
        # The ranks of a mesh are a multiple of the pieces that it cuts a tensor into.
        following = found[-1].rank + 1, found[-1].number
        if max(ranks) % len(found) and following[0] <= max(ranks) and following not in written:
            raise CheckpointError(
                f"In {place}, {name!r} has {len(found)} pieces though at least {max(ranks)} ranks saved, and file "
                f"{following[1]} of shard {following[0]} is missing. {_WAY_OUT}"
            )
        rows = joined[name].shape[:1]
        if isinstance(vocabulary, int) and _EMBEDDING.fullmatch(name) and rows and _is_cut_short(found, vocabulary):
            raise CheckpointError(
                f"In {place}, {name!r} has {rows[0]:,} rows, and config.json has a vocab_size of {vocabulary:,}. "
                + _WAY_OUT
            )
    return joined


def _is_cut_short(pieces: list[_Piece], rows: int) -> bool:
    """Whether they are the first few of the equal parts that `torch.chunk` makes of so many rows."""
    sizes = {piece.source.shape[0] for piece in pieces}
    size = max(sizes)
    if len(sizes) > 1 or not size or max(piece.offsets[0] for piece in pieces) + size >= rows:
        return False
    return math.ceil(rows / math.ceil(rows / size)) == size


def _join_pieces(place: str, name: str, pieces: list[_Piece]) -> Source:
    dtype, chunks = pieces[0].source.dtype, []
    for offsets, piece, _, _ in pieces:
        if isinstance(piece.origin, Unreadable):
            return piece
        if piece.dtype != dtype:
            raise CheckpointError(f"In {place}, {name!r} is both {dtype} and {piece.dtype}. Keep one save's files.")
        assert isinstance(piece.origin, Extent)
        chunks.append(Chunk(offsets, piece.shape, row_major(piece.shape, dtype).strides, piece.origin))
    # The whole shape is as far as the chunks reach, and an empty one may lie beyond.
    filled = [chunk for chunk in chunks if 0 not in chunk.shape] or chunks
    ends = [map(sum, zip(chunk.offsets, chunk.shape)) for chunk in filled]
    return join_chunks(place, name, tuple(map(max, zip(*ends))), dtype, chunks)
