"""Undoing what hooks did to a module's attributes, and doing it again later."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from regiontensor.filling.copies import is_plain, place
from regiontensor.trace.tensor import RegionTensor

_Header = tuple[torch.Tensor, type, bool]
_CONTAINERS = (dict, list, set, deque)
_ATOMS = frozenset({bool, int, float, str, type(None)})


class Snapshot:
    """The containers that a module holds, and which memory each of its tensors views. It keeps no tensor's values."""

    def __init__(self, module: nn.Module) -> None:
        parts = list(_parts(module))
        self.tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        self._containers = [(part, _contents(part)) for part in parts if isinstance(part, _CONTAINERS)]
        self._headers = [(each, _header(each)) for each in self.tensors if is_plain(each) or nn.parameter.is_lazy(each)]

    def undo(self) -> None:
        """Go back to the state at the snapshot. After this, `redo` returns to the present one."""
        self._changes = [(part, old, _contents(part)) for part, old in self._containers if _differs(part, old)]
        self._moves = [(tensor, _header(tensor), old) for tensor, old in self._headers if _has_moved(tensor, old)]
        self._containers, self._headers, self.tensors = [], [], []
        for container, old, new in self._changes:
            _change(container, new, old)
        for tensor, _, header in self._moves:
            _set_header(tensor, header)

    def redo(self) -> None:
        for container, old, new in self._changes:
            _change(container, old, new)
        for tensor, header, _ in self._moves:
            _set_header(tensor, header)


def replace_symbolic(module: nn.Module, replacement: Callable[[RegionTensor], torch.Tensor]) -> None:
    """Replace each symbolic tensor that `module` holds."""

    def replaced(entry: Any) -> Any:
        if isinstance(entry, tuple) and _differs(entries := list(map(replaced, entry)), entry):
            return getattr(entry, "_make", tuple)(entries)
        return replacement(entry) if isinstance(entry, RegionTensor) else entry

    for part in _parts(module):
        if part is not module and isinstance(part, dict | list | deque):
            for key, entry in list(part.items() if isinstance(part, dict) else enumerate(part)):
                if type(entry) not in _ATOMS and (new := replaced(entry)) is not entry:
                    part[key] = new


def _parts(module: nn.Module) -> Iterator[Any]:
    """What `module` holds. Other objects are followed one step only, since they can lead to the whole program."""
    seen: set[int] = set()
    pending: list[tuple[Any, bool]] = [(module, False)]
    while pending:
        part, is_foreign = pending.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        if isinstance(part, (*_CONTAINERS, tuple)):
            entries = part.values() if isinstance(part, dict) else part
            pending += [(entry, is_foreign) for entry in entries if type(entry) not in _ATOMS] if part else ()
        elif isinstance(part, nn.Module | torch.Tensor):
            pending.append((vars(part), is_foreign))
        elif not is_foreign and not callable(part) and type(part).__module__ != "builtins":
            pending.append((getattr(part, "__dict__", ()), True))


def _contents(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _differs(container: Any, old: Any) -> bool:
    if len(container) != len(old):
        return True
    if old and isinstance(old, dict):
        return list(container) != list(old) or _differs(container.values(), old.values())
    return any(first is not second for first, second in zip(container, old)) if old else False


def _change(container: Any, old: Any, new: Any) -> None:
    if isinstance(container, dict) and list(old) == list(new):
        # Other attributes, such as `training`, may have been set since.
        new = {key: entry for key, entry in new.items() if entry is not old[key]}
    else:
        container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(new)


def _header(tensor: torch.Tensor) -> _Header:
    return tensor.data, type(tensor), tensor.requires_grad


def _has_moved(tensor: torch.Tensor, header: _Header) -> bool:
    return (type(tensor), tensor.requires_grad) != header[1:] or place(tensor.data) != place(header[0])


def _set_header(tensor: torch.Tensor, header: _Header) -> None:
    tensor.requires_grad_(False)
    tensor.data, tensor.__class__, tensor.requires_grad = header
