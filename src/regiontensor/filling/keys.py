"""The keys of a load: flattening them, regrouping those of extra state, and saying which do not match."""

import difflib
import heapq
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from regiontensor.compat import EXTRA_STATE
from regiontensor.errors import CheckpointError
from regiontensor.filling.sharded import is_sharded
from regiontensor.regions.operations import map_arguments

_LISTED = 8
_COMPARED = 100

THROUGH_STATE_DICT = "load into `state = it.state_dict()`, and then call `it.load_state_dict(state)`."
"""Without the second step, what a state dict only copies, such as a learning rate, stays old."""

Owners = dict[str, tuple[Any, Any]]
"""For a dotted key, the container of its entry and the entry's own key."""


class Keys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def check_dict(tensors: object) -> None:
    if not isinstance(tensors, Mapping):
        way_out = (
            " Pass its `state_dict()`, or pass it first if it is to be filled."
            if isinstance(tensors, torch.nn.Module)
            else f" To fill it, {THROUGH_STATE_DICT}"
            if hasattr(tensors, "load_state_dict")
            else ""
        )
        raise TypeError(f"Expected a dict of tensors, not a {type(tensors).__name__}.{way_out}")


def _has_parts(name: str, entry: object) -> bool:
    """As `dcp.save` divides them: a list of plain values is one value."""
    if isinstance(entry, list | tuple):
        return any(isinstance(part, torch.Tensor) or is_sharded(part) or _has_parts(name, part) for part in entry)
    return isinstance(entry, Mapping)


def flattened(
    state: Mapping[Any, Any], owners: Owners | None = None, is_nested: Callable[[str, Any], bool] = _has_parts
) -> dict[str, Any]:
    """The entries of nested dicts and lists, under dotted keys. Those that are no tensors are added to `owners`."""
    found: dict[str, Any] = {}

    def visit(owner: Any, prefix: str) -> None:
        for key, entry in owner.items() if isinstance(owner, Mapping) else enumerate(owner):
            name = f"{prefix}{key}"
            if not isinstance(entry, torch.Tensor):
                if isinstance(entry, Mapping | list | tuple) and is_nested(name, entry):
                    visit(entry, f"{name}.")
                    continue
                if isinstance(entry, torch.nn.Module):
                    raise TypeError(f"{name!r} is a module inside a dict. Pass it alone, or {THROUGH_STATE_DICT}")
                if owners is not None:
                    owners[name] = owner, key
            if found.setdefault(name, entry) is not entry:
                raise ValueError(f"Two entries have the dotted key {name!r}. Rename one.")

    check_dict(state)
    visit(state, "")
    return found


def regroup(given: dict[str, Any], objects: Collection[str], owner_of: Callable[[str], torch.nn.Module | None]) -> None:
    """Replace the parts of each extra state in `given` by the whole, or refuse.

    Args:
        objects: The names of the stored values that are not tensors, which `given` lacks.
        owner_of: Gives the module that takes the extra state under a key, if any does.
    """
    groups, lost = _by_extra_state(given), _by_extra_state(objects)
    # The names of objects do not follow a key that was renamed in place, so these could belong to any.
    strays = [key for key in lost if key not in groups and key not in given]
    for key, parts in groups.items():
        if key in given or (owner := owner_of(key)) is None:
            continue
        if damaged := next((each for each in (key, *strays) if each in lost), None):
            name = f"{damaged}.{lost[damaged][0]}"
            raise _refusal(key, f"the checkpoint's {name!r} is not a tensor, and only tensors are read")
        given[key] = _whole(key, {part: given.pop(f"{key}.{part}") for part in parts}, owner)


def _by_extra_state(names: Collection[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        prefix, found, part = name.partition(f"{EXTRA_STATE}.")
        if found:
            groups.setdefault(prefix + EXTRA_STATE, []).append(part)
    return groups


def _whole(key: str, parts: dict[str, Any], owner: torch.nn.Module) -> Any:
    """Names do not tell a list from a tuple, 0 from "0" or a level from a dot in a key. The present state may."""
    present = None
    with suppress(Exception):  # a module need not have a state before its first load
        present = owner.get_extra_state()
    if isinstance(present, dict | list | tuple):
        entries = flattened(
            {key: present}, is_nested=lambda _, entry: isinstance(entry, dict | list | tuple) and bool(entry)
        )
        names = [name.removeprefix(f"{key}.") for name in entries if name != key]
        if set(names) == parts.keys():
            if all(map(torch.is_tensor, entries.values())):
                ordered = map(parts.__getitem__, names)
                return map_arguments(lambda _: next(ordered), torch.Tensor, present)
        elif isinstance(present, dict) and (lacking := [name for name in names if name not in parts]):
            raise _refusal(key, f"the module's has {lacking[0]!r}, and the checkpoint has no such tensor")
    elif present is not None and not isinstance(present, torch.Tensor) and hasattr(present, "__dict__"):
        raise _refusal(key, f"the module's is a {type(present).__name__}, and not a dict or a list")
    if list(parts) == list(map(str, range(len(parts)))) and not isinstance(present, dict):
        return (tuple if isinstance(present, tuple) else list)(parts.values())
    if unclear := [part for part in parts if "." in part or part.isdigit()]:
        raise _refusal(key, f"the name '{key}.{unclear[0]}' does not say how it was nested")
    return parts


def _refusal(key: str, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{key!r} cannot be put together from its parts: {cause}. "
        "Replace the parts by the whole value under that key, such as the one from `torch.load`."
    )


def mismatch(
    keys: Keys,
    wanted: Collection[str],
    given: Collection[str],
    unsaved: Collection[str] = (),
    objects: Collection[str] = (),
) -> str:
    """Why a strict load is refused.

    Args:
        unsaved: The tensors of a module that its state dict leaves out.
        objects: The values in the checkpoint that are not tensors.
    """
    missing = [name for name in keys.missing_keys if name not in unsaved]
    lines = ["The keys do not match. Pass strict=False to load those that do."]
    lines += listed("Missing", missing, keys.unexpected_keys or given)
    lines += listed("Unexpected", keys.unexpected_keys, missing or wanted)
    if unread := sorted(set(missing).intersection(objects)):
        lines += listed("In the checkpoint, but not a tensor", unread, ())
        lines.append("Only tensors are read. Put such values beside them, for example from `torch.load`.")
    if valueless := [name for name in keys.missing_keys if name in unsaved]:
        lines += listed("On the meta device, and in no state dict", valueless, ())
        lines.append("Build such non-persistent buffers and attributes on a real device, or pass their values by name.")
    return "\n".join(lines)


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
