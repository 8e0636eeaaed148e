"""What a save takes over from the checkpoint that it converts or replaces: file names and metadata."""

import json
import math
import os
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache

from regiontensor.formats.contents import Checkpoint
from regiontensor.formats.discovery import CONFIG, INDEX_SUFFIX, NAMED_WEIGHTS, RANK_FILE, read_config
from regiontensor.formats.names import DEFAULT_NAME, BaseName, is_index, parse_name
from regiontensor.formats.replacing import Destination, ExtraFiles
from regiontensor.regions.deferred import all_blocks
from regiontensor.regions.rows import Rows
from regiontensor.regions.sources import Chunk, Chunks, Extent
from regiontensor.regions.values import Value
from regiontensor.storage.file import File


def name_after(source: Checkpoint, *, any_name: bool) -> BaseName:
    """The name of `source` if a library looks for it, or with `any_name` if it is that of safetensors files."""
    starts = source.files[:1] if source.files and is_index(source.files[0]) else source.files
    names = {parsed[:2] if (parsed := parse_name(file)) and not RANK_FILE.fullmatch(file) else None for file in starts}
    if len(names) == 1 and (only := names.pop()):
        base, suffix = only
        if base.is_standard or (any_name and suffix == "safetensors"):
            return base
    return DEFAULT_NAME


def source_in(destination: Destination, values: Iterable[Value]) -> Checkpoint:
    """The checkpoint in `destination` that `values` are mostly made from. Empty if they come from elsewhere."""
    sizes = _files_of(values)
    within = cache(lambda path: _name_within(destination.name, path))
    own = Counter({file: size for file, size in sizes.items() if within(file.name)})
    # A whole model that is saved beside the adapter which it was merged with does not replace that adapter.
    if 2 * own.total() <= sizes.total():
        return Checkpoint()
    [(largest, _)] = own.most_common(1)
    if largest.opened_alone and len({file.name for file in own}) == 1:
        return destination.read(within(largest.name))
    return destination.holding(within(largest.name))


def reads_from(destination: Destination, values: Iterable[Value]) -> bool:
    return any(_name_within(destination.name, file.name) for file in _files_of(values))


def name_in(destination: Destination, tensor_names: Collection[str]) -> BaseName:
    """For a save that converts nothing in place: the name of the checkpoint that it replaces, if of the same model."""
    held = destination.read()
    return name_after(held, any_name=False) if any(name in held for name in tensor_names) else DEFAULT_NAME


def with_named_weights(
    base: BaseName, shards: list[str], destination: Destination, extra_files: ExtraFiles, source: Checkpoint
) -> tuple[list[str], ExtraFiles]:
    """The shards and their index, and `extra_files` with a config that names them if it named the old weights."""
    given, entries = extra_files.get(CONFIG), destination.entries()
    config = _decoded(given) if isinstance(given, bytes) else read_config(destination, entries)
    named = config.get(NAMED_WEIGHTS)
    # A conversion in place may be of another file than the one that the config names.
    if not isinstance(named, str) or (source.files and named not in source.files and named in entries):
        return shards + [base.index_file] * (len(shards) > 1), extra_files
    # Transformers takes no variant at the end of a name that it finds in the config.
    weights = shards + [base.single_file + INDEX_SUFFIX] * (len(shards) > 1)
    text = json.dumps(config | {NAMED_WEIGHTS: weights[-1]}, indent=2) + "\n"
    return weights, extra_files if named == weights[-1] else {**extra_files, CONFIG: text.encode()}


def _decoded(text: bytes) -> dict[str, object]:
    try:
        config = json.loads(text)
    except ValueError:  # it is copied as it is
        return {}
    return config if isinstance(config, dict) else {}


def _files_of(values: Iterable[Value]) -> Counter[File]:
    """The files behind the values, each with the elements of the tensors that are read from it."""
    sizes: Counter[File] = Counter()
    blocks = all_blocks([block for value in values for block in value.contents.blocks])
    for source in {source for block in blocks for source in block.sources}:
        origin = source.origin
        for place in origin.chunks if isinstance(origin, Chunks) else [origin]:
            if isinstance(extent := place.extent if isinstance(place, Chunk | Rows) else place, Extent):
                sizes[extent.file] += math.prod(place.shape if isinstance(place, Chunk) else source.shape)
    return sizes


def _name_within(directory: str, path: str) -> str:
    """The name of a file that lies in `directory`, or that is a link to one there. Otherwise empty."""
    for each in path, os.path.realpath(path):
        if os.path.realpath(os.path.dirname(each)) == os.path.realpath(directory):
            return os.path.basename(each)
    return ""
