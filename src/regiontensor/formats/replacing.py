"""What a save does to the files that are already in its destination."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from regiontensor.errors import CheckpointError
from regiontensor.formats.checkpoint import read_from
from regiontensor.formats.discovery import CONFIG, DCP_METADATA, RANK_FILE, candidates, checkpoint_names, is_weights
from regiontensor.formats.headers import Checkpoint
from regiontensor.formats.names import DEFAULT_NAME, BaseName, is_index, is_saved_as, parse_name
from regiontensor.formats.safetensors import read_index
from regiontensor.io.commit import WORKSPACE, is_file_name
from regiontensor.io.directory import LocalDirectory
from regiontensor.io.file import File
from regiontensor.io.output import writing_to

ExtraFiles = Mapping[str, bytes | File | None]
"""What is committed together with the weights: contents, a file to copy, or None for a file to remove."""

_WAY_OUT = "Pass overwrite=True (--overwrite on the command line) to replace it, or choose another directory."
_DISTRIBUTED = re.compile(rf"{DCP_METADATA.pattern}|.+\.distcp|{RANK_FILE.pattern}")
_MODELS = (DEFAULT_NAME, BaseName("diffusion_pytorch_model"))


class Replacement(NamedTuple):
    hidden: list[str]
    """Files that stay, but are out of sight during the commit."""

    old: list[str]
    """Files that go, in the order in which to move them out."""


class Destination(LocalDirectory):
    """The directory of a save, as a reader saw it before that save began."""

    def entries(self, guesses: Collection[str] = ()) -> dict[str, bool]:
        return {name: is_directory for name, is_directory in super().entries(guesses).items() if name != WORKSPACE}

    def read(self, start: str | None = None) -> Checkpoint:
        """What it holds, or what one of its files does. Empty if that cannot be read."""
        try:
            return read_from(self, [self.file(start)] if start else None, allow_absent=True)
        except CheckpointError:
            return Checkpoint()

    def holding(self, file: str) -> Checkpoint:
        """The checkpoint that `file` is part of."""
        starts = [None, *filter(is_index, self.entries()), file]
        return next((found for found in map(self.read, starts) if file in found.files), Checkpoint())

    def replacement(
        self,
        base: BaseName,
        weights: Sequence[str],
        extra_files: ExtraFiles,
        source: Checkpoint,
        tensor_names: Collection[str],
        overwrite: bool,
    ) -> Replacement:
        """Raises unless `overwrite` allows the save to change what the directory holds.

        Args:
            weights: The new weight files, ending with the one that readers start from.
            source: The checkpoint in this directory that is being converted in place. Otherwise it is empty.
        """
        entries = self.entries()
        old = self._with_shards({name for name in entries if is_saved_as(name, base)}, entries)
        if not overwrite and (held := candidates(entries) or sorted(old)):
            raise CheckpointError(f"{self.name} already holds a checkpoint ({held[0]}). {_WAY_OUT}")
        replaced = self._superseded(source.files or self._current(), base, entries)
        # Safetensors cannot hold a step count or a training configuration, so the files of this model that do stay.
        converted = source or (self.read() if replaced - old else Checkpoint())
        if not converted.objects or not (source or any(name in converted for name in tensor_names)):
            old |= replaced
        if source:
            old -= self._irreplaceable(old.difference(source.files), source, tensor_names, weights)
        old |= self._in_the_way(extra_files, overwrite)
        for name in old:
            if entries.get(name) and not os.path.islink(path := os.path.join(self.name, name)):
                raise CheckpointError(f"{path} is a directory, which a save never deletes. Move it away.")
        staying = {name: entries[name] for name in entries if name not in old}
        rivals = candidates(staying | dict.fromkeys(weights, False))
        if not source.files and (others := [name for name in rivals if name not in weights]):
            raise CheckpointError(
                f"{self.name} would be opened through {others[0]}, and not through the new {weights[-1]}. "
                "Move it away, or choose another directory."
            )
        # Moved out with the last choice of a reader first, none uncovers another.
        fallbacks = {*replaced, *source.files, *(candidates(staying) if CONFIG in extra_files else ())}
        hidden = [name for name in staying if is_saved_as(name, base, "bin") or name in fallbacks]
        return Replacement(sorted(filter(_is_start, hidden), key=_preference), sorted(old, key=_preference))

    def _current(self) -> list[str]:
        try:
            return checkpoint_names(self)
        except CheckpointError:  # none, or one so muddled that we delete only what goes by our own names
            return []

    def _superseded(self, checkpoint: Sequence[str], base: BaseName, entries: Collection[str]) -> set[str]:
        """The files of `checkpoint`, unless it only happens to lie here: one such as `epoch3.pt` may be anything."""
        if not checkpoint:
            return set()
        parsed = parse_name(checkpoint[0])
        if base not in _MODELS and not (parsed and parsed.base == base):
            return set()  # an adapter or a variant does not take the place of a model
        if _DISTRIBUTED.fullmatch(checkpoint[0]):
            return set(filter(_DISTRIBUTED.fullmatch, entries))
        if parsed and parsed.base in (base, *_MODELS) and parsed.suffix in ("safetensors", "bin"):
            return self._with_shards({name for name in entries if is_saved_as(name, *parsed[:2])}, entries)
        return self._with_shards(set(filter(is_index, checkpoint)), entries)

    def _with_shards(self, names: set[str], entries: Collection[str]) -> set[str]:
        for index in list(filter(is_index, names)):
            with suppress(CheckpointError):  # a damaged index should not stand in the way of its own replacement
                shards = set(read_index(self.file(index)).weight_map.values())
                names |= set(filter(parse_name, shards.intersection(entries)))
        return names

    def _irreplaceable(
        self, others: set[str], source: Checkpoint, saved: Collection[str], weights: Sequence[str]
    ) -> set[str]:
        """Those of `others` that hold a tensor neither in `source` nor `saved`. Raises if one cannot stay."""
        kept = set()
        for name in sorted(others, key=_preference):
            if lost := [tensor for tensor in self.read(name) if tensor not in source and tensor not in saved]:
                if name in weights or _is_start(name):
                    raise CheckpointError(
                        f"Saving in place would lose {lost[0]!r}, which {name} has and {source.files[0]} does not. "
                        f"Convert the whole checkpoint, or move {name} away, or choose another directory."
                    )
                kept.add(name)
        return kept

    def _in_the_way(self, extra_files: ExtraFiles, overwrite: bool) -> set[str]:
        present = {name for name in extra_files if os.path.lexists(os.path.join(self.name, name))}
        with writing_to(self.name):
            for name in () if overwrite else sorted(present):
                path = Path(self.name, name)
                if not (path.is_file() and path.read_bytes() == extra_files[name]):
                    raise CheckpointError(f"{path} exists, with other contents. {_WAY_OUT}")
        return present


def check_extra_files(extra_files: ExtraFiles, weights: Collection[str]) -> None:
    for name, contents in extra_files.items():
        if isinstance(contents, File):
            if name in weights:
                raise CheckpointError(f"{contents.name} has the name of a new shard. Rename it.")
        elif not is_file_name(name) or is_weights(name):
            raise ValueError(f"Cannot save an extra file as {name!r}. Give a plain file name that weights do not use.")


def _is_start(name: str) -> bool:
    """Whether a reader could start from it."""
    parsed = parse_name(name)
    return parsed.number is None if parsed else bool(DCP_METADATA.fullmatch(name))


def _preference(name: str) -> tuple[bool, bool, bool, str]:
    return not _is_start(name), ".safetensors" in name, not is_index(name), name
