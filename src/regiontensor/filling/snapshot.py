"""Undoing what hooks did to a module's attributes, and doing it again later."""

from collections import OrderedDict, deque
from collections.abc import Callable
from operator import is_not
from typing import Any

import torch
from torch import nn

from regiontensor.filling.copies import is_plain
from regiontensor.regions.layout import layout_of
from regiontensor.trace.tensor import RegionTensor

_Header = tuple[torch.Tensor, type, bool]
_CONTAINERS = (dict, list, set, deque)
_PLAIN = frozenset({*_CONTAINERS, OrderedDict})
_ATOMS = frozenset({bool, int, float, str, type(None)})


class Snapshot:
    """The containers that a module holds, and which memory each of its tensors views. It keeps no tensor's values."""

    def __init__(self, module: nn.Module) -> None:
        parts, self._empty = _parts(module)
        self.tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        self._containers = [(part, _contents(part)) for part in parts if isinstance(part, _CONTAINERS)]
        self._headers = [(each, _header(each)) for each in self.tensors if is_plain(each) or nn.parameter.is_lazy(each)]

    def undo(self) -> None:
        """Go back to the state at the snapshot. After this, `redo` returns to the present one."""
        self._changes = [(part, old, _contents(part)) for part, old in self._containers if _differs(part, old)]
        self._changes += [(part, type(part)(), _contents(part)) for part in filter(None, self._empty)]
        self._moves = [(tensor, _header(tensor), old) for tensor, old in self._headers if _has_moved(tensor, old)]
        self._containers, self._empty, self._headers, self.tensors = [], [], [], []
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

    parts, _ = _parts(module)
    for part in parts if any(issubclass(kind, RegionTensor) for kind in set(map(type, parts))) else ():
        if part is not module and isinstance(part, dict | list | deque):
            for key, entry in list(part.items() if isinstance(part, dict) else enumerate(part)):
                if type(entry) not in _ATOMS and (new := replaced(entry)) is not entry:
                    part[key] = new


def _parts(module: nn.Module) -> tuple[list[Any], list[Any]]:
    """What `module` holds, with the empty containers apart: each module has a dozen, and they must cost little.

    Other objects are followed one step only, since they can lead to the whole program.
    """
    found: dict[int, Any] = {}
    empty: list[Any] = []
    own: list[Any] = [module]
    foreign: list[Any] = []
    for pending in own, foreign:
        for part in pending:
            if (kind := type(part)) in _PLAIN and not part:
                empty.append(part)
            elif kind not in _ATOMS and id(part) not in found:
                found[id(part)] = part
                if isinstance(part, dict):
                    pending += part.values()
                elif isinstance(part, (nn.Module, torch.Tensor)):
                    pending.append(vars(part))
                elif isinstance(part, (*_CONTAINERS, tuple)):
                    pending += part
                elif pending is own and not callable(part) and kind.__module__ != "builtins":
                    foreign.append(getattr(part, "__dict__", ()))
    return list(found.values()), empty


def _contents(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _differs(container: Any, old: Any) -> bool:
    if len(container) != len(old):
        return True
    if isinstance(old, dict):
        return list(container) != list(old) or any(map(is_not, container.values(), old.values()))
    return any(map(is_not, container, old))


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
    if (type(tensor), tensor.requires_grad) != header[1:]:
        return True
    now, old = tensor.data, header[0]
    return not is_plain(now) or now.untyped_storage() is not old.untyped_storage() or layout_of(now) != layout_of(old)


def _set_header(tensor: torch.Tensor, header: _Header) -> None:
    tensor.requires_grad_(False)
    tensor.data, tensor.__class__, tensor.requires_grad = header
