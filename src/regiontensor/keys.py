"""The keys of a load: flattening them, and saying which do not match."""

import difflib
import heapq
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch

_LISTED = 8
_COMPARED = 100


class Keys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def check_dict(tensors: object) -> None:
    if not isinstance(tensors, Mapping):
        way_out = (
            " Pass its `state_dict()`, or pass it first if it is to be filled."
            if isinstance(tensors, torch.nn.Module)
            else ""
        )
        raise TypeError(f"Expected a dict of tensors, not a {type(tensors).__name__}.{way_out}")


def flattened(state: Mapping[Any, Any]) -> dict[str, torch.Tensor]:
    """The tensors of nested dicts and lists, under dotted keys."""
    found: dict[str, torch.Tensor] = {}

    def visit(entries: Iterable[tuple[Any, Any]], prefix: str) -> None:
        for key, entry in entries:
            if isinstance(entry, torch.Tensor):
                if found.setdefault(name := f"{prefix}{key}", entry) is not entry:
                    raise ValueError(f"Two entries have the dotted key {name!r}. Rename one.")
            elif isinstance(entry, Mapping | list | tuple):
                visit(entry.items() if isinstance(entry, Mapping) else enumerate(entry), f"{prefix}{key}.")
            elif isinstance(entry, torch.nn.Module):
                raise TypeError(f"'{prefix}{key}' is a module inside a dict. Pass it alone, or its `state_dict()`.")

    check_dict(state)
    visit(state.items(), "")
    return found


def listed(kind: str, names: list[str], others: Collection[str]) -> list[str]:
    """A line for each of the first few `names`, with the one among `others` that was probably meant."""
    lines = [f"{kind}: {name!r}{suggestion(name, others)}" for name in names[:_LISTED]]
    return lines + [f"{kind}: {len(names) - _LISTED:,} more"] * (len(names) > _LISTED)


def suggestion(name: str, others: Collection[str]) -> str:
    # difflib would take minutes over a large model, so it only sees the names that share most words with this one.
    words = set(name.split("."))
    likely = heapq.nsmallest(_COMPARED, others, key=lambda other: len(words.symmetric_difference(other.split("."))))
    near = difflib.get_close_matches(name, likely, 1)
    return f" (the nearest name is {near[0]!r})" if near else ""
