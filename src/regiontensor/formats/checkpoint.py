"""From a path or URL to the tensors that it holds. Only headers are read."""

import codecs
import os
from collections.abc import Iterable

import msgspec

from regiontensor.errors import CheckpointError
from regiontensor.formats.discovery import DCP_METADATA, checkpoint_names, companion_names
from regiontensor.formats.safetensors import Header, read_safetensors
from regiontensor.formats.validation import HEADER_LIMIT, ZIP_MAGIC, check_unique_keys, parsing, read_start
from regiontensor.regions.sources import Source
from regiontensor.storage.directory import Directory, locate
from regiontensor.storage.file import File

_SHARDING_KEY = "DCP_SHARDING_INFO"
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Source]:
    """The tensors of a weight file, an index or a directory, in the order in which they are stored."""
    directory, file = locate(path)
    files = [file] if file else directory.map(directory.file, checkpoint_names(directory))
    if DCP_METADATA.fullmatch(files[0].base_name):
        from regiontensor.formats.distributed import read_distributed

        return read_distributed(directory, files)
    if files[0].name.endswith(".json"):
        return _read_indexed(directory, files[0])
    headers = directory.map(_read_weights, files)
    if not file and all(_SHARDING_KEY in header.metadata for header in headers):
        from regiontensor.formats.chunks import join_rank_files

        ranks = [(file, header.sources, header.metadata[_SHARDING_KEY]) for file, header in zip(files, headers)]
        return join_rank_files(directory.name, ranks)
    return _join_unindexed(files, (header.sources for header in headers))


def companion_files(path: str | os.PathLike[str]) -> list[File]:
    """The config, tokenizer and other such files of a checkpoint that is given as a directory, or by its index.

    A lone weight file has none: what lies beside it may have nothing to do with it.
    """
    directory, file = locate(path)
    if file and not file.name.endswith(".json"):
        return []
    return directory.map(directory.file, companion_names(directory))


def _read_weights(file: File) -> Header:
    """Contents decide the format, since names mislead: `.bin` and `.pt` are used for both."""
    start = read_start(file)
    # The length of a safetensors header can look like the start of a zip, but no zip has `{` after it.
    zipped = start.startswith(ZIP_MAGIC) and start[8:9] != b"{"
    if zipped or _LEGACY_MAGIC in start[:32]:
        from regiontensor.formats.torch_save import read_torch_save

        return Header(read_torch_save(file, zipped), {})
    return read_safetensors(file, start)


def _read_indexed(directory: Directory, index: File) -> dict[str, Source]:
    weight_map = _read_weight_map(index)
    shards = sorted(set(weight_map.values()))
    headers = directory.map(lambda shard: _read_weights(directory.listed_file(shard, index)), shards)
    shard_of = weight_map.get
    sources = {
        name: source
        for shard, header in zip(shards, headers)
        for name, source in header.sources.items()
        if shard_of(name) == shard
    }
    if len(sources) < len(weight_map):
        name = next(name for name in weight_map if name not in sources)
        raise CheckpointError(
            f"{index.name} says that {name!r} is in {weight_map[name]}, which does not hold it. "
            "They are not of the same save: download or save the checkpoint again."
        )
    # A save replaces the index before any shard, so while it is unchanged the shards are all of one save.
    index.read_bytes(0, 1)
    return sources


def _read_weight_map(index: File) -> dict[str, str]:
    if index.size > HEADER_LIMIT:
        raise CheckpointError(
            f"{index.name} takes {index.size:,} bytes, over the limit of {HEADER_LIMIT // 10**6} MB for an index. "
            "Check the path, or split the checkpoint."
        )
    start = read_start(index)
    text = start if len(start) == index.size else index.read_bytes(0, index.size)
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
