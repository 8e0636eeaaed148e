"""Filling a state dict: its tensors are written in place, and its other values are replaced."""

from collections.abc import Collection, Mapping, MutableMapping
from numbers import Number
from typing import Any

import torch

from regiontensor.compat import without_overrides
from regiontensor.errors import CheckpointError
from regiontensor.filling.copies import Copies, Copy, Device, place, storages_at
from regiontensor.filling.keys import THROUGH_STATE_DICT, Keys, Owners, flattened, mismatch
from regiontensor.filling.sharded import Sharded, is_sharded
from regiontensor.regions.operations import tensors_in


class StateDictFilling:
    """`supplied` names the values, other than tensors, that a storage reader will `assign` if `tensors` lacks them."""

    def __init__(
        self,
        target: Mapping[str, Any],
        tensors: Mapping[str, Any],
        strict: bool,
        device: Device = "cpu",
        supplied: Collection[str] = (),
    ) -> None:
        self._target = target
        self._owners: Owners = {}
        self._values: dict[str, Any] = {}
        with without_overrides():
            self._copies = Copies(device)
            wanted, given = flattened(target, self._owners), flattened(tensors)
            self._is_flat = not self._owners and isinstance(target, dict) and wanted.keys() == target.keys()
            sharded = {name: wanted.pop(name) for name in self._owners if is_sharded(wanted[name])}
            self._owners = {name: owner for name, owner in self._owners.items() if name not in sharded}
            places = {name: place(tensor) for name, tensor in wanted.items() if name not in self._owners}
            copies = [Copy(name, wanted[name], where, given[name]) for name, where in places.items() if name in given]
            filled = {copy.place for copy in copies}
            self.awaited = [name for name in self._owners if name in supplied and name not in given]
            for name in self._owners:
                copies += self._pair_value(name, wanted[name], given)
            missing = [name for name in wanted if name not in given and places.get(name) not in filled]
            data = [place(entry.data) for entry in sharded.values() if isinstance(entry.data, torch.Tensor)]
            written = storages_at([*filled, *data]) if sharded else ()
            for entry in map(Sharded, sharded, sharded.values()):
                copies += entry.copies(given, written)
                missing += [key for key in dict.fromkeys(entry.keys) if key not in given and key not in wanted]
                missing += entry.lost
                wanted |= dict.fromkeys(entry.keys)
            self.keys = Keys(
                [name for name in missing if name not in self.awaited], [name for name in given if name not in wanted]
            )
            if strict and any(self.keys):
                raise CheckpointError(mismatch(self.keys, wanted, given, objects=getattr(tensors, "_objects", ())))
            if meta := next((copy.name for copy in copies if copy.tensor.is_meta), None):
                raise CheckpointError(
                    f"{meta!r} is on the meta device, and a state dict cannot give its owner memory. "
                    "Pass the module itself to `load_into`, or call `to_empty` on it first."
                )
            self.outputs = self._copies.outputs(copies, {})

    def _pair_value(self, name: str, old: object, given: Mapping[str, Any]) -> list[Copy]:
        """Find the value for an entry that is no tensor. If that value is one, give the copy that loads it."""
        new = given.get(name)
        if _holds_state(old) or (isinstance(new, torch.Tensor) and not isinstance(old, Number | None)):
            raise CheckpointError(
                f"{name!r} is a {type(old).__name__}, which cannot be loaded into. "
                f"Put its tensors in the target instead. If it has a state dict, {THROUGH_STATE_DICT}"
            )
        if name not in given and name not in self.awaited:
            return []
        if not isinstance(self._owners[name][0], MutableMapping | list):
            if name in given and type(new) is type(old) and new == old:
                return []
            kind = type(self._owners[name][0]).__name__
            raise CheckpointError(f"{name!r} cannot be assigned, since it is in a {kind}. Use a dict or a list.")
        if not isinstance(new, torch.Tensor):
            self._values |= {name: new} if name in given else {}
            return []
        tensor = self._values[name] = torch.empty(new.shape, dtype=new.dtype, device=new.device)
        return [Copy(name, tensor, place(tensor), new)]

    def entries(self) -> Mapping[str, Any]:
        """Its tensors now. Any other value is about to be replaced, so the container that holds it stands for it."""
        if self._is_flat:
            return self._target
        owners: Owners = {}
        entries = flattened(self._target, owners)
        for name, (owner, _) in owners.items():
            entries[name] = entries[name].data if is_sharded(entries[name]) else owner
        return entries

    @property
    def changes_entries(self) -> bool:
        return bool(self._values)

    def assign(self, name: str, value: object) -> None:
        owner, key = self._owners[name]
        owner[key] = value

    def finish(self, loaded: Mapping[str, torch.Tensor]) -> None:
        self._copies.finish()
        for name, value in self._values.items():
            self.assign(name, value)


def _holds_state(entry: object) -> bool:
    """Whether replacing the object would leave its tensors, which others may use, with their old values."""
    if isinstance(entry, list | tuple):
        return any(map(_holds_state, entry))
    slots = [getattr(entry, name, None) for name in getattr(type(entry), "__slots__", ())]
    return hasattr(entry, "load_state_dict") or bool(tensors_in(getattr(entry, "__dict__", None), slots))
