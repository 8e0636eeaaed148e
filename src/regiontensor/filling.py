"""Load tensors into a module or a state dict that exists already."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from regiontensor.errors import CheckpointError
from regiontensor.internals import without_overrides
from regiontensor.plan.destinations import Destination, Fresh
from regiontensor.plan.plan import Plan, Progress
from regiontensor.plan.schedule import Output
from regiontensor.regions.layout import layout_of
from regiontensor.regions.values import Value
from regiontensor.trace.values import is_wrapper, value_of
from regiontensor.trace.writes import check_cast

Target = nn.Module | Mapping[str, Any]
_LISTED = 8


def load_into(
    target: Target,
    tensors: Mapping[str, torch.Tensor],
    *,
    strict: bool = True,
    progress: Progress | None = None,
    threads: int | None = None,
    buffer_size: int | None = None,
) -> "Keys":
    """Fill a module or a state dict in place. Every mistake is found before anything is written.

    A module's tensors on the meta device get CPU memory. Tied tensors stay tied, and one of their names is enough.

    Args:
        strict: Refuse missing and unexpected keys. Otherwise they are returned, as from `load_state_dict`.
        progress, threads, buffer_size: As for `load`.
    """
    filling = Filling(target, tensors, strict)
    Plan(filling.outputs, finish=filling.finish, threads=threads, buffer_size=buffer_size).execute(progress=progress)
    return filling.keys


class Keys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Filling:
    """Pairs the tensors of a target with their values. Once a plan has written `outputs`, `finish` does the rest."""

    def __init__(self, target: Target, tensors: Mapping[str, torch.Tensor], strict: bool) -> None:
        self._module = target if isinstance(target, nn.Module) else None
        state = dict(flattened(target.state_dict(keep_vars=True) if isinstance(target, nn.Module) else target))
        tensors = dict(flattened(tensors))
        with without_overrides():
            places = {name: _place(tensor) for name, tensor in state.items()}
            # As in `load_state_dict`, the last of several names for one tensor wins.
            chosen = {places[name]: name for name in state if name in tensors}
            missing = [name for name in state if places[name] not in chosen]
            self.keys = Keys(missing, [name for name in tensors if name not in state])
            if strict and any(self.keys):
                raise CheckpointError(_describe_keys(self.keys, list(state), list(tensors)))
            own = [*self._module.parameters(), *self._module.buffers()] if self._module else []
            self._own = {id(tensor) for tensor in own}
            self._memory = {_storage_address(tensor) for tensor in own}
            self._replaced: dict[str, torch.Tensor] = {}
            self._hooked: list[str] = []
            written = {_storage_address(state[name]) for name in chosen.values()} - {0}
            self.outputs: list[Output] = []
            for name in chosen.values():
                tensor = tensors[name]
                if _storage_address(tensor) in written:
                    tensor = tensor.detach().clone()  # or it could be overwritten before it is read
                value = _checked(name, value_of(tensor, name), state[name])
                self.outputs.append((name, value, self._destination(name, state[name])))

    def _destination(self, name: str, tensor: torch.Tensor) -> Destination:
        if is_wrapper(tensor):
            raise CheckpointError(f"{name!r} is a {type(tensor).__name__}, which has no plain memory to load into.")
        if tensor.is_meta and self._module is None:
            raise CheckpointError(
                f"{name!r} is on the meta device, and a state dict cannot give its owner memory. "
                "Pass the module itself, or call `to_empty` on it first."
            )
        if (
            self._module
            and id(tensor) not in self._own
            and (tensor.is_meta or _storage_address(tensor) not in self._memory)
        ):
            if tensor.is_meta:
                raise CheckpointError(
                    f"{name!r} comes from a state dict hook on the meta device. Call `to_empty` first."
                )
            self._hooked.append(name)  # a copy made by a hook: only the module's own loading can put it back
            return Fresh(tensor.device)
        if tensor.is_meta:
            self._replaced[name] = tensor
            return Fresh()
        return tensor.detach()

    def finish(self, loaded: Mapping[str, torch.Tensor]) -> None:
        if self._module is None:
            return
        replacements = {id(old): _in_place_of(old, loaded[name]) for name, old in self._replaced.items()}
        for module in self._module.modules() if replacements else ():
            named = module.named_parameters(recurse=False, remove_duplicate=False)
            for name, tensor in [*named, *module.named_buffers(recurse=False, remove_duplicate=False)]:
                if id(tensor) in replacements:
                    setattr(module, name, replacements[id(tensor)])
        if self._hooked:
            self._module.load_state_dict({name: loaded[name] for name in self._hooked}, strict=False)


def flattened(state: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors of nested dicts and lists, under dotted keys."""
    for key, entry in state.items():
        if isinstance(entry, torch.Tensor):
            yield f"{prefix}{key}", entry
        elif isinstance(entry, (Mapping, list, tuple)):
            yield from flattened(entry if isinstance(entry, Mapping) else dict(enumerate(entry)), f"{prefix}{key}.")


def _storage_address(tensor: torch.Tensor) -> int:
    return 0 if is_wrapper(tensor) or tensor.layout != torch.strided else tensor.untyped_storage().data_ptr()


def _place(tensor: torch.Tensor) -> object:
    """Equal for tensors that are tied."""
    address = _storage_address(tensor)
    return (address, layout_of(tensor)) if address else id(tensor)


def _in_place_of(old: torch.Tensor, loaded: torch.Tensor) -> torch.Tensor:
    tensor = torch.Tensor._make_subclass(type(old), loaded, old.requires_grad)
    vars(tensor).update(vars(old))
    return tensor


def _checked(name: str, value: Value, destination: torch.Tensor) -> Value:
    if value.shape != destination.shape:
        raise CheckpointError(
            f"{name!r} has shape {list(value.shape)}, but its destination has {list(destination.shape)}."
        )
    if value.dtype.is_floating_point and value.dtype.itemsize == 1 and destination.dtype.itemsize > 1:
        raise CheckpointError(
            f"{name!r} is {value.dtype} and its destination is {destination.dtype}, so its scale has probably been "
            f"forgotten. Dequantise it, or say `.to({destination.dtype})` if it has none."
        )
    check_cast(value.dtype, destination.dtype)
    return value.to(destination.dtype)


def _describe_keys(keys: Keys, wanted: list[str], given: list[str]) -> str:
    lines = ["The keys do not match. Pass strict=False to load those that do."]
    for kind, names, others in ("Missing", keys[0], keys[1] or given), ("Unexpected", keys[1], keys[0] or wanted):
        for name in names[:_LISTED]:
            near = difflib.get_close_matches(name, others[:5000], 1)
            lines.append(f"{kind}: {name!r}" + (f" (the nearest name is {near[0]!r})" if near else ""))
        if len(names) > _LISTED:
            lines.append(f"{kind}: {len(names) - _LISTED:,} more")
    return "\n".join(lines)
