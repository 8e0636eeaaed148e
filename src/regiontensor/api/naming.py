"""Which checkpoint a save converts or replaces, and the file names that it takes over from that."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from regiontensor.formats.discovery import CONFIG, INDEX_SUFFIX, NAMED_WEIGHTS, RANK_FILE, read_config
from regiontensor.formats.headers import Checkpoint
from regiontensor.formats.names import DEFAULT_NAME, SINGLE_FILE_STEMS, BaseName, is_index, is_saved_as, parse_name
from regiontensor.formats.replacing import Destination, ExtraFiles
from regiontensor.io.file import File
from regiontensor.regions.deferred import all_blocks
from regiontensor.regions.values import Value

_DTYPE_VARIANTS = ("fp8", "fp16", "bf16", "fp32")


def choose_name(
    values: Mapping[str, Value], source: Checkpoint, in_place: bool, destination: Destination, config: Mapping[str, Any]
) -> BaseName:
    """What the library that `values` came from will look for. `source` is empty if the caller does not know it."""
    sizes, old_dtypes = _origins(values.values())
    files = source.files[:1] if source.files and is_index(source.files[0]) else source.files
    names = {parsed[:2] if (parsed := parse_name(file)) and not RANK_FILE.fullmatch(file) else None for file in files}
    base, suffix = (len(names) == 1 and names.pop()) or (DEFAULT_NAME, "")
    if sizes and (not source or base.stem in SINGLE_FILE_STEMS):
        parsed = parse_name(max(sizes, key=sizes.__getitem__).base_name)
        base, suffix = parsed[:2] if parsed and parsed.base.is_standard else (DEFAULT_NAME, "")
    if not base.is_standard:
        # Whatever looks for such a name expects the same tensors under it, and the old file may be needed still.
        is_same = source.keys() == values.keys() and all(is_saved_as(file, base) for file in source.files)
        is_same |= config.get(NAMED_WEIGHTS) in source.files
        base = base if suffix == "safetensors" and is_same and (in_place or not source.is_lone_file) else DEFAULT_NAME
    if in_place:
        return base
    if base.variant in _DTYPE_VARIANTS:
        dtypes: Counter[torch.dtype] = Counter()
        for value in values.values():
            dtypes[value.dtype] += math.prod(value.shape)
        if old_dtypes and dtypes.most_common(1)[0][0] != old_dtypes.most_common(1)[0][0]:
            base = BaseName(base.stem)
    # The checkpoint that is replaced has its library's config beside it.
    held = destination.read() if destination.entries() else Checkpoint()
    if held and (parsed := parse_name(held.files[0])) and base.stem in (DEFAULT_NAME.stem, parsed.base.stem):
        if parsed.base.expects_index or (parsed.base.is_standard and not held.keys().isdisjoint(values)):
            return parsed.base
    return base


def source_in(destination: Destination, values: Mapping[str, Value]) -> Checkpoint:
    """The checkpoint in `destination` that `values` are a conversion of. Empty if they come from elsewhere."""
    sizes, _ = _origins(values.values())
    if not (own := Counter({file: size for file, size in sizes.items() if _name_within(destination, file)})):
        return Checkpoint()
    [(largest, _)] = own.most_common(1)
    alone, name = largest.opened_alone and len({file.name for file in own}) == 1, _name_within(destination, largest)
    source = destination.read(name) if alone else destination.holding(name)
    return source if 2 * own.total() >= sizes.total() or not source.keys().isdisjoint(values) else Checkpoint()


def reads_from(destination: Destination, values: Iterable[Value]) -> bool:
    return any(_name_within(destination, file) for file in _origins(values)[0])


def config_of(destination: Destination, extra_files: ExtraFiles) -> dict[str, Any]:
    """The config that the new weights will be loaded by. Empty if there is none, or a damaged one."""
    if not isinstance(given := extra_files.get(CONFIG), bytes):
        return read_config(destination, destination.entries())
    try:
        config = json.loads(given)
    except ValueError:
        return {}
    return config if isinstance(config, dict) else {}


def with_named_weights(
    base: BaseName,
    shards: list[str],
    destination: Destination,
    extra_files: ExtraFiles,
    config: dict[str, Any],
    source: Checkpoint,
) -> tuple[list[str], ExtraFiles]:
    """The shards and their index, and `extra_files` with a config that names them if it named the old weights."""
    entries = destination.entries()
    named = config.get(NAMED_WEIGHTS)
    # A conversion in place may be of another file than the one that the config names.
    if not isinstance(named, str) or (source.files and named not in source.files and named in entries):
        return shards + [base.index_file] * (len(shards) > 1), extra_files
    # Transformers takes no variant at the end of a name that it finds in the config.
    weights = shards + [base.single_file + INDEX_SUFFIX] * (len(shards) > 1)
    text = json.dumps(config | {NAMED_WEIGHTS: weights[-1]}, indent=2) + "\n"
    return weights, extra_files if named == weights[-1] else {**extra_files, CONFIG: text.encode()}


def _origins(values: Iterable[Value]) -> tuple[Counter[File], Counter[torch.dtype]]:
    """The elements of the stored tensors behind `values`, by file and by dtype.

    Adapters count only if there is nothing else: a merged model is not an adapter, however large that was.
    """
    sizes: Counter[File] = Counter()
    dtypes: Counter[torch.dtype] = Counter()
    blocks = all_blocks([block for value in values for block in value.contents.blocks])
    sources = dict.fromkeys([source for block in blocks for source in block.sources])
    places = [(place, source.dtype) for source in sources for place in source.origin.files(source.shape)]
    for ((file, shape), dtype), count in Counter(places).items():
        sizes[file] += count * math.prod(shape)
        dtypes[dtype] += count * math.prod(shape)
    names = {file: parse_name(file.base_name) for file in sizes}
    models = {file: sizes[file] for file, name in names.items() if not name or name.base.stem not in SINGLE_FILE_STEMS}
    return Counter(models) or sizes, dtypes


def _name_within(destination: Destination, file: File) -> str:
    """The name of a file that lies in `destination`, or that is a link to one there. Otherwise empty."""
    for path in file.name, os.path.realpath(file.name):
        if os.path.realpath(os.path.dirname(path)) == os.path.realpath(destination.name):
            return os.path.basename(path)
    return ""
