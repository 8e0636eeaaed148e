"""Lists of tensors for people: repeated layers and experts folded, columns aligned, names safe for a terminal."""

import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch

from regiontensor.formats.headers import Checkpoint
from regiontensor.units import counted, size_text

_INDEX = re.compile(r"(?<![^._/])(0|[1-9][0-9]{0,8})(?![^._/])")
_MOST_LISTED = 20
_LONGEST_TEXT = 100


def fold(kinds: Mapping[str, Hashable]) -> dict[str, list[str]]:
    """Labels such as `layers.{0..31}.weight`, each with exactly the names that it spells. Those are of one kind."""
    # Text and indices alternate. An index is a tuple of the numbers that it takes.
    groups: dict[tuple[Any, ...], list[str]] = {}
    for name, kind in kinds.items():
        parts = [(int(part),) if place % 2 else part for place, part in enumerate(_INDEX.split(name))]
        groups[(*parts, kind)] = [name]
    for place in reversed(range(1, max(map(len, groups), default=0) - 1, 2)):
        merged: dict[tuple[Any, ...], tuple[list[int], list[str]]] = {}
        short = {key: names for key, names in groups.items() if place >= len(key) - 1}
        for key, names in groups.items():
            if key not in short:
                numbers, members = merged.setdefault(key[:place] + key[place + 1 :], ([], []))
                numbers += key[place]
                members += names
        groups = short | {
            (*key[:place], tuple(sorted(numbers)), *key[place:]): members for key, (numbers, members) in merged.items()
        }
    labels: dict[str, list[str]] = {}
    for key in sorted(groups, key=lambda key: key[:-1]):
        label = "".join(_spell(part) if place % 2 else part for place, part in enumerate(key[:-1]))
        # Quoted, a name with braces of its own cannot be taken for a fold.
        labels[repr(label) if any("{" in text for text in key[:-1:2]) else printable(label)] = groups[key]
    return labels


def folded_list(heading: str, names: Collection[str]) -> list[str]:
    """The lines of `heading` over the first few folds. None if there are no names."""
    labels = list(fold(dict.fromkeys(names)))
    if len(labels) > _MOST_LISTED:
        labels[_MOST_LISTED:] = ["..."]
    return [heading, *[f"  {label}" for label in labels]] if labels else []


def source_remarks(source: Checkpoint) -> list[str]:
    """What the tensors of a checkpoint do not tell."""
    remarks = folded_list(f"{counted(len(source.objects), 'stored value')} left out, as no tensor:", source.objects)
    if source.rank_count:
        remarks.append(
            f"Found the files of {counted(source.rank_count, 'rank')}. Whole shapes are not recorded in them, "
            "so check that no more ranks saved."
        )
    return remarks


def _spell(numbers: Sequence[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return "{" + ",".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) + "}"


def printable(text: str) -> str:
    """A name comes from a file, and must not move the cursor or forge a line."""
    return text if text.isprintable() else repr(text)


def shortened(text: str) -> str:
    """Metadata can hold a whole picture."""
    return printable(text[:_LONGEST_TEXT]) + "..." * (len(text) > _LONGEST_TEXT)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def total(tensors: Collection[torch.Tensor]) -> str:
    return f"{counted(len(tensors), 'tensor')}, {size_text(_nbytes(tensors))}"


def listing(tensors: Mapping[str, torch.Tensor], files: Mapping[str, Collection[str]] | None = None) -> str:
    """A row for each fold. With `files`, it ends with where the tensors are stored."""
    rows = [["name", "count", "shape", "dtype", "size", "" if files is None else "files"]]
    for label, names in fold({name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}).items():
        first, size = tensors[names[0]], size_text(_nbytes(tensors[name] for name in names))
        held = {file for name in names for file in files[name]} if files else set()
        place = counted(len(held), "file") if len(held) > 1 else printable("".join(held))
        rows.append([label, f"{len(names):,}", str(list(first.shape)), dtype_name(first.dtype), size, place])
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<><<><", widths)).rstrip() for row in rows
    )


def _nbytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.shape.numel() * tensor.dtype.itemsize for tensor in tensors)
