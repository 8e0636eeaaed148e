"""From a path or URL to the tensors that it holds. Only headers are read."""

import math
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress

from regiontensor.errors import CheckpointError
from regiontensor.formats.discovery import (
    CONFIG,
    DCP_METADATA,
    RANK_FILE,
    STANDARD_COMPANIONS,
    STANDARD_NAMES,
    checkpoint_names,
    is_weights,
    read_config,
)
from regiontensor.formats.headers import HEADER_LIMIT, ZIP_MAGIC, Checkpoint, read_start
from regiontensor.formats.names import parse_name
from regiontensor.formats.rank_files import SHARDING, check_whole, join_rank_files, take_offsets
from regiontensor.formats.safetensors import read_index, read_safetensors
from regiontensor.io.directory import Directory
from regiontensor.io.file import File
from regiontensor.io.paths import locate
from regiontensor.regions.sources import Extent, Source, Unreadable

_COMPARED_AT_ONCE = 8 << 20
_SHARD_NUMBER = re.compile(r"(?P<start>.+-)(?P<number>\d+)(?P<end>-of-(?P<count>\d+)\..+)")
_MOST_UNLISTED = 1000
"""A count in a name that exceeds the listed shards by more than this is a placeholder."""

_LEGACY_NUMBER = 0x1950A86A20F9469CFC6C
_LEGACY_MAGICS = (_LEGACY_NUMBER.to_bytes(10, "little"), b"L%dL" % _LEGACY_NUMBER)  # As text before pickle protocol 2.
_OTHER_FORMATS = {
    b"\x1f\x8b\x08": "is compressed with gzip. Unpack it first.",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Unpack it first.",
    b"GGUF": "is a GGUF file, which cannot be read. Use the model's safetensors or torch.save files.",
    b"\x80": "is a plain pickle, which torch.save did not write. If you trust it, load it and use torch.save.",
}


def read_checkpoint(path: str | os.PathLike[str], *, allow_absent: bool = False) -> Checkpoint:
    """The tensors of a weight file, an index or a directory, in the order in which they are stored.

    With `allow_absent`, an index may list tensors that no shard holds.
    """
    directory, file = locate(path, STANDARD_NAMES)
    return read_from(directory, [file] if file else None, allow_absent=allow_absent)


def read_from(directory: Directory, given: list[File] | None = None, *, allow_absent: bool = False) -> Checkpoint:
    """The checkpoint that starts from the `given` files, or else the one that discovery finds."""
    files = given or directory.map(directory.file, checkpoint_names(directory))
    if DCP_METADATA.fullmatch(files[0].base_name):
        from regiontensor.formats.dcp_directory import read_distributed

        return read_distributed(directory, files)
    if files[0].name.endswith(".json"):
        return _read_indexed(directory, files[0], allow_absent)
    parts = dict(zip(files, directory.map(_read_weights, files)))
    if not given and all(SHARDING in part.metadata for part in parts.values()):
        return join_rank_files(directory.name, parts, read_config(directory, directory.entries([CONFIG])))
    joined = _join_unindexed(parts)
    joined.is_lone_file = bool(given)
    return joined


def neighbourhood(path: str | os.PathLike[str]) -> tuple[Directory, dict[str, bool]]:
    """The directory of a checkpoint, and whether each visible entry in it is a directory.

    A lone weight file gets no entries: what lies beside it may have nothing to do with it.
    """
    directory, file = locate(path, STANDARD_COMPANIONS)
    if file and not file.name.endswith(".json"):
        return directory, {}
    entries = directory.entries(STANDARD_COMPANIONS)
    return directory, {name: entries[name] for name in sorted(entries) if not name.startswith(".")}


def companion_files(path: str | os.PathLike[str]) -> list[File]:
    """The config, tokenizer and other files beside a checkpoint that are not weights."""
    directory, entries = neighbourhood(path)
    return directory.map(directory.file, [name for name in entries if not entries[name] and not is_weights(name)])


def _read_weights(file: File) -> Checkpoint:
    """Contents decide the format, since names mislead: `.bin` and `.pt` are used for both."""
    start = read_start(file)
    # The length of a safetensors header can look like the start of any other format, but none has `{` after it.
    if start[8:9] != b"{":
        zipped = start.startswith(ZIP_MAGIC)
        if zipped or any(magic in start[:32] for magic in _LEGACY_MAGICS):
            from regiontensor.formats.torch_save import read_torch_save

            return read_torch_save(file, zipped)
        if int.from_bytes(start[:8], "little") > HEADER_LIMIT:
            for magic, cause in _OTHER_FORMATS.items():
                if start.startswith(magic):
                    raise CheckpointError(f"{file.name} {cause}")
    return read_safetensors(file, start)


def _read_indexed(directory: Directory, index: File, allow_absent: bool) -> Checkpoint:
    """All that the shards hold. The index only decides between copies of a name."""

    def read_shard(name: str) -> tuple[File, Checkpoint]:
        file = directory.listed_file(name, index)
        return file, _read_weights(file)

    weight_map, total_size = read_index(index)
    listed = set(weight_map.values())
    shards = sorted(listed | _unlisted_shards(directory, listed))
    parts = dict(directory.map(read_shard, shards))
    check_whole(index, total_size, parts)
    joined, shard_of = Checkpoint(), weight_map.get
    undecided: dict[str, dict[str, Source]] = {}
    for shard, part in zip(shards, parts.values()):
        for name, source in part.items():
            if shard_of(name) == shard:
                joined[name] = source
            else:
                joined.setdefault(name, source)
                undecided.setdefault(name, {})[shard] = source
    held = dict(zip(shards, parts.values()))
    for name, copies in undecided.items():
        if name not in held.get(weight_map.get(name, ""), ()) and not _are_equal(copies.values()):
            reason = (
                f"{name!r} is in {' and in '.join(copies)} with different values, and {index.name} does not say "
                "which is current. Add it to the index, or leave it out."
            )
            joined[name] = Source(name, joined[name].shape, joined[name].dtype, Unreadable(reason))
    agrees = not undecided and len(joined) == len(weight_map)
    if not agrees and not allow_absent and (absent := [name for name in weight_map if name not in joined]):
        raise CheckpointError(
            f"{index.name} says that {absent[0]!r} is in {weight_map[absent[0]]}, which does not hold it. "
            "They are not of the same save: download or save the checkpoint again."
        )
    # A save may have come between the index and the shards. Old shards then fail when they are read, and new ones
    # that hold just what the index lists are the whole new checkpoint. Otherwise the index must still be current.
    if not agrees or any(file.copied for file in parts):
        index.read_bytes(0, 1)
    joined.files.append(index.base_name)
    for shard, part in held.items():
        joined.adopt(shard, part)
    return joined


def _unlisted_shards(directory: Directory, listed: set[str]) -> set[str]:
    """The shards whose numbers put them among the `listed` ones."""
    guesses, zeroth = set(), set()
    for name in {(parsed.base, parsed.shard_count): name for name in listed if (parsed := parse_name(name))}.values():
        if (match := _SHARD_NUMBER.fullmatch(name)) and int(match["count"]) <= len(listed) + _MOST_UNLISTED:
            numbers = range(int(match["count"]) + 1)
            first, *others = [f"{match['start']}{number:0{len(match['number'])}}{match['end']}" for number in numbers]
            zeroth.add(first)  # few sets have one, so it is not worth a request of its own
            guesses.update(others)
    with suppress(CheckpointError):  # a bucket may let us read and not list
        return zeroth and (guesses | zeroth).intersection(directory.entries(guesses - listed))
    return set()


def _are_equal(sources: Collection[Source]) -> bool:
    """Whether copies of a tensor have the same bytes, as a buffer that each rank wrote into its own shard does."""
    if len(sources) == 1:
        return True
    first = next(iter(sources))
    extents = [source.origin for source in sources if isinstance(source.origin, Extent) and source.views is None]
    if len(extents) < len(sources) or any((each.shape, each.dtype) != (first.shape, first.dtype) for each in sources):
        return False
    size = math.prod(first.shape) * first.dtype.itemsize
    for start in range(0, size, _COMPARED_AT_ONCE):
        pieces = (at.file.read_bytes(at.position + start, min(_COMPARED_AT_ONCE, size - start)) for at in extents)
        expected = next(pieces)
        if any(piece != expected for piece in pieces):
            return False
    return True


def _join_unindexed(parts: Mapping[File, Checkpoint]) -> Checkpoint:
    joined = Checkpoint()
    for file, part in parts.items():
        if joined and not joined.keys().isdisjoint(part):
            name = next(name for name in part if name in joined)
            other = next(other for other in parts if name in parts[other])
            raise CheckpointError(
                f"{other.name} and {file.name} both hold {name!r}, and no index says which is current. "
                "Pass the path of the file that you mean."
            )
        if any(map(any, take_offsets(file, part).values())) or RANK_FILE.fullmatch(file.base_name):
            joined.rank_count += 1
        joined.update(part)
        joined.adopt(file.base_name, part)
    return joined
