"""What a save does to the files that are already in its destination."""

import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from regiontensor.errors import CheckpointError
from regiontensor.formats.discovery import DCP_METADATA, INDEX_SUFFIX, candidates, checkpoint_names
from regiontensor.formats.writing import INDEX_FILE, SINGLE_FILE
from regiontensor.storage.commit import WORKSPACE, is_file_name
from regiontensor.storage.directory import LocalDirectory
from regiontensor.storage.output import writing_to

# What transformers starts from, its last choice first. Moved out in this order, none uncovers another.
_FALLBACKS = ("pytorch_model.bin.index.json", "pytorch_model.bin")
_STARTS = (*_FALLBACKS, INDEX_FILE, SINGLE_FILE)

_WAY_OUT = "Pass overwrite=True (--overwrite on the command line) to replace it, or choose another directory."

_OURS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# Files of other writers whose names alone show that they belong together.
_FAMILIES = (
    re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?"),
    re.compile(r"diffusion_pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?"),
    re.compile(r"diffusion_pytorch_model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"),
    re.compile(rf"{DCP_METADATA.pattern}|.+\.distcp|shard-\d+-model-\d+-of-\d+\.safetensors"),
)


class Replacement(NamedTuple):
    hidden: list[str]
    """Files that stay, but are out of sight during the commit."""

    old: list[str]
    """Files that go, in the order in which to move them out."""


class _Destination(LocalDirectory):
    """The directory as a reader saw it before this save began."""

    def entries(self, guesses: Collection[str]) -> dict[str, bool]:
        return {name: is_directory for name, is_directory in super().entries(guesses).items() if name != WORKSPACE}


def check_extra_name(name: str) -> None:
    if not is_file_name(name) or any(family.fullmatch(name) for family in (_OURS, *_FAMILIES)):
        raise ValueError(f"Cannot save an extra file as {name!r}. Give a plain file name that weights do not use.")


def replacement(directory: Path, extra_files: Mapping[str, bytes], overwrite: bool) -> Replacement:
    """Raises unless `overwrite` allows the save to change what `directory` holds."""
    destination = _Destination(str(directory))
    entries = destination.entries(())
    try:
        current = checkpoint_names(destination)
    except CheckpointError:  # none, or one so muddled that we delete only what goes by our own names
        current = []
    families = [_OURS, *(family for family in _FAMILIES if any(map(family.fullmatch, current)))]
    old = {name for name in entries if any(family.fullmatch(name) for family in families)}
    # Weights that only happen to lie here, such as `epoch3.pt`, may be anything. They stay, outranked by ours.
    for index in [name for name in {*old, *current} if name.endswith(INDEX_SUFFIX)]:
        old |= {index, *_shards_of(directory / index).intersection(entries)}
    hidden = [name for name in _FALLBACKS if name in entries and name not in old]
    if not overwrite and (held := candidates(entries) or sorted(old)):
        raise CheckpointError(f"{directory} already holds a checkpoint ({held[0]}). {_WAY_OUT}")
    with writing_to(str(directory)):
        for name, contents in extra_files.items():
            path = directory / name
            if os.path.lexists(path):
                if not overwrite and not (path.is_file() and path.read_bytes() == contents):
                    raise CheckpointError(f"{path} exists, with other contents. {_WAY_OUT}")
                old.add(name)
        for name in old:
            if entries.get(name) and not (directory / name).is_symlink():
                raise CheckpointError(f"{directory / name} is a directory, which a save never deletes. Move it away.")
    return Replacement(hidden, [*(name for name in _STARTS if name in old), *sorted(old.difference(_STARTS))])


def _shards_of(index: Path) -> set[str]:
    """A damaged index names nothing: it should not stand in the way of its own replacement."""
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return {name for name in names if name.endswith((".safetensors", ".bin", ".pt", ".pth"))}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return set()
