"""From a path or URL to the tensors that it holds. Only headers are read."""

import codecs
import os
from collections.abc import Iterable

import msgspec

from regiontensor.errors import CheckpointError
from regiontensor.formats.chunks import check_whole, join_rank_files
from regiontensor.formats.discovery import (
    DCP_METADATA,
    STANDARD_COMPANIONS,
    STANDARD_NAMES,
    checkpoint_names,
    companion_names,
)
from regiontensor.formats.safetensors import Header, read_safetensors
from regiontensor.formats.validation import HEADER_LIMIT, ZIP_MAGIC, check_unique_keys, parsing, read_start, read_whole
from regiontensor.regions.sources import Source
from regiontensor.storage.directory import Directory
from regiontensor.storage.file import File
from regiontensor.storage.paths import locate

_LEGACY_NUMBER = 0x1950A86A20F9469CFC6C
_LEGACY_MAGICS = (_LEGACY_NUMBER.to_bytes(10, "little"), b"L%dL" % _LEGACY_NUMBER)  # As text before pickle protocol 2.
_OTHER_FORMATS = {
    b"\x1f\x8b\x08": "is compressed with gzip. Unpack it first.",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Unpack it first.",
    b"GGUF": "is a GGUF file, which cannot be read. Use the model's safetensors or torch.save files.",
    b"\x80": "is a plain pickle, which torch.save did not write. If you trust it, load it and use torch.save.",
}


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Source]:
    """The tensors of a weight file, an index or a directory, in the order in which they are stored."""
    directory, file = locate(path, STANDARD_NAMES)
    files = [file] if file else directory.map(directory.file, checkpoint_names(directory))
    if DCP_METADATA.fullmatch(files[0].base_name):
        from regiontensor.formats.distributed import read_distributed

        return read_distributed(directory, files)
    if files[0].name.endswith(".json"):
        return _read_indexed(directory, files[0])
    headers = directory.map(_read_weights, files)
    if not file and all(header.sharding for header in headers):
        return join_rank_files(directory.name, zip(files, headers))
    return _join_unindexed(files, (header.sources for header in headers))


def companion_files(path: str | os.PathLike[str]) -> list[File]:
    """The config, tokenizer and other such files of a checkpoint that is given as a directory, or by its index.

    A lone weight file has none: what lies beside it may have nothing to do with it.
    """
    directory, file = locate(path, STANDARD_COMPANIONS)
    if file and not file.name.endswith(".json"):
        return []
    return directory.map(directory.file, companion_names(directory))


def _read_weights(file: File) -> Header:
    """Contents decide the format, since names mislead: `.bin` and `.pt` are used for both."""
    start = read_start(file)
    # The length of a safetensors header can look like the start of any other format, but none has `{` after it.
    if start[8:9] != b"{":
        zipped = start.startswith(ZIP_MAGIC)
        if zipped or any(magic in start[:32] for magic in _LEGACY_MAGICS):
            from regiontensor.formats.torch_save import read_torch_save

            return Header(read_torch_save(file, zipped))
        if int.from_bytes(start[:8], "little") > HEADER_LIMIT:
            for magic, cause in _OTHER_FORMATS.items():
                if start.startswith(magic):
                    raise CheckpointError(f"{file.name} {cause}")
    return read_safetensors(file, start)


def _read_shard(directory: Directory, index: File, name: str) -> tuple[File, dict[str, Source]]:
    file = directory.listed_file(name, index)
    header = _read_weights(file)
    check_whole(file, header)
    return file, header.sources


def _read_indexed(directory: Directory, index: File) -> dict[str, Source]:
    weight_map = _read_weight_map(index)
    shards = sorted(set(weight_map.values()))
    contents = directory.map(lambda shard: _read_shard(directory, index, shard), shards)
    shard_of = weight_map.get
    sources = {
        name: source
        for shard, (_, held) in zip(shards, contents)
        for name, source in held.items()
        if shard_of(name) == shard
    }
    if len(sources) < len(weight_map):
        name = next(name for name in weight_map if name not in sources)
        raise CheckpointError(
            f"{index.name} says that {name!r} is in {weight_map[name]}, which does not hold it. "
            "They are not of the same save: download or save the checkpoint again."
        )
    # A save may have come between the index and the shards. Old shards then fail when they are read, and new ones
    # that hold just what the index lists are the whole new checkpoint. Otherwise the index must still be current.
    if sum(len(held) for _, held in contents) > len(sources) or any(file.copied for file, _ in contents):
        index.read_bytes(0, 1)
    return sources


def _read_weight_map(index: File) -> dict[str, str]:
    if index.size > HEADER_LIMIT:
        raise CheckpointError(
            f"{index.name} takes {index.size:,} bytes, over the limit of {HEADER_LIMIT // 10**6} MB for an index. "
            "Check the path, or split the checkpoint."
        )
    text = read_whole(index)
    with parsing(index, "the index"):
        members = msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=dict[str, msgspec.Raw])
        if "weight_map" not in members:
            raise CheckpointError(
                f'{index.name} is not the index of a checkpoint: it has no "weight_map". Pass its directory instead.'
            )
        weight_map = msgspec.json.decode(members.pop("weight_map"), type=dict[str, str])
        other_quotes = sum(2 + bytes(member).count(b'"') for member in members.values())
        check_unique_keys(text, 2 + 4 * len(weight_map) + other_quotes)
    return weight_map


def _join_unindexed(files: list[File], contents: Iterable[dict[str, Source]]) -> dict[str, Source]:
    joined: dict[str, Source] = {}
    earlier: list[tuple[File, dict[str, Source]]] = []
    for file, sources in zip(files, contents):
        if joined and not joined.keys().isdisjoint(sources):
            name = next(name for name in sources if name in joined)
            other = next(other for other, held in earlier if name in held)
            raise CheckpointError(
                f"{other.name} and {file.name} both hold {name!r}, and no index says which is current. "
                "Pass the path of the file that you mean."
            )
        joined.update(sources)
        earlier.append((file, sources))
    return joined
