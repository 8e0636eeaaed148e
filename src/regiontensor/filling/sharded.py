"""The entries of Megatron Core's sharded state dicts, which are recognised by their attributes.

A sharded tensor says which box of a whole tensor its `data` is. A factory divides its `data` into sharded tensors, and
joins their values again. A sharded object holds a module's extra state.
"""

import copy
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from regiontensor.compat import with_overrides
from regiontensor.errors import CheckpointError
from regiontensor.filling.copies import Copy, apart_from, place, wrong_shape
from regiontensor.filling.wrappers import borrowing


def is_sharded(entry: object) -> bool:
    return hasattr(entry, "key") and hasattr(entry, "data") and (hasattr(entry, "global_offset") or _is_factory(entry))


def _is_factory(entry: object) -> bool:
    return hasattr(entry, "build") and hasattr(entry, "merge_fn")


class Sharded:
    """The entry under `name`. It needs the whole tensors under `keys`, or else has the extra state `lost`."""

    def __init__(self, name: str, entry: Any) -> None:
        self._name, self._entry, self._parts = name, entry, entry
        self.keys: list[str] = []
        self.lost: list[str] = []
        if not (_is_factory(entry) or hasattr(entry, "global_slice")):
            is_empty = entry.data is None or (isinstance(entry.data, torch.Tensor) and not entry.data.numel())
            self.lost = [] if is_empty else [name]
            return
        if not isinstance(entry.data, torch.Tensor):
            raise CheckpointError(f"{name!r} has no `data` to load into. Call its `init_data` first.")
        if _is_factory(entry):
            # Its parts may be copies, so writing them would not do. On the meta device, making them costs nothing.
            factory = copy.copy(entry)
            factory.data = torch.empty(entry.data.shape, dtype=entry.data.dtype, device="meta")
            self._parts = factory.build()
        _replaced(self._parts, lambda part: self.keys.append(part.key))

    def copies(self, given: Mapping[str, Any], written: Container[object]) -> list[Copy]:
        """The one that fills `data`, if `given` has its keys. `written` has the storages that will change."""
        lacking = [key for key in self.keys if key not in given]
        if len(lacking) == len(self.keys):
            return []
        if lacking:
            raise CheckpointError(f"{self._name!r} is joined from several tensors, and {lacking[0]!r} is missing.")
        for key in self.keys:
            if not isinstance(given[key], torch.Tensor):
                raise CheckpointError(f"{key!r} is a {type(given[key]).__name__}, but its destination is a tensor.")
        with borrowing() as borrow:
            wholes = {key: borrow(apart_from(written, given[key])) for key in dict.fromkeys(self.keys)}
            with with_overrides():
                source = _replaced(self._parts, lambda part: _box(wholes[part.key], part))
                source = self._entry.merge_fn(source) if _is_factory(self._entry) else source
        return [Copy(self._name, self._entry.data, place(self._entry.data), source)]


def _replaced(parts: Any, replacement: Callable[[Any], object]) -> Any:
    """What a factory has built, as its `merge_fn` takes it."""
    if isinstance(parts, dict):
        return {key: _replaced(part, replacement) for key, part in parts.items()}
    if isinstance(parts, list):
        return [_replaced(part, replacement) for part in parts]
    return replacement(parts) if is_sharded(parts) else parts.unwrap() if hasattr(parts, "unwrap") else parts


def _box(whole: torch.Tensor, part: Any) -> torch.Tensor:
    found, wanted = whole.shape, torch.Size(part.global_shape)
    if found != wanted:
        # Megatron lets any dimension differ, but pads only a vocabulary. Another difference is a wrong conversion.
        rows = part.prepend_axis_num
        others = [(len(shape), shape[:rows], shape[rows + 1 :]) for shape in (found, wanted)]
        if not part.allow_shape_mismatch or others[0] != others[1]:
            raise CheckpointError(wrong_shape(part.key, found, wanted))
        padded, length = whole.new_zeros(wanted), min(found[rows], wanted[rows])
        padded.narrow(rows, 0, length).copy_(whole.narrow(rows, 0, length))
        whole = padded
    return whole[part.global_slice()]
