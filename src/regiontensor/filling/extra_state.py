"""Putting together the extra state that a checkpoint gives in parts, under dotted names."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from regiontensor.compat import EXTRA_STATE
from regiontensor.errors import CheckpointError
from regiontensor.filling.keys import flattened
from regiontensor.regions.operations import map_arguments


def regroup(given: dict[str, Any], objects: Collection[str], owner_of: Callable[[str], nn.Module | None]) -> None:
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


def _whole(key: str, parts: dict[str, Any], owner: nn.Module) -> Any:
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
