"""Filling a module as its `load_state_dict` would."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from regiontensor.compat import (
    EXTRA_STATE,
    PARAMETER_MARK,
    Members,
    customises_loading,
    is_fsdp_hook,
    is_overridden,
    load_hooks,
    members,
    with_versions,
    without_overrides,
)
from regiontensor.errors import CheckpointError
from regiontensor.filling.copies import Copies, Copy, Device, Place, Tensors, not_a_destination, place, wrong_shape
from regiontensor.filling.keys import Keys, flattened, mismatch, regroup
from regiontensor.filling.recorder import Recorder, outside_tracing
from regiontensor.filling.snapshot import Snapshot, replace_symbolic
from regiontensor.regions.layout import is_dense, layout_of
from regiontensor.regions.operations import map_arguments, tensors_in
from regiontensor.trace.tensor import RegionTensor, intercepted

_Metas = dict[str, tuple[torch.Tensor, Place]]

_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")
"""What `torch.compile` and activation checkpointing add to a name."""

_SIZE_MISMATCH = re.compile(r"size mismatch for (.*): copying a param with shape .*?\[(.*?)\].*\[(.*?)\]\)\.")


class ModuleFilling:
    """If loading runs any code of the module's own, `load_state_dict` runs once, and all that it did is held back."""

    def __init__(self, module: nn.Module, tensors: Mapping[str, Any], strict: bool, device: Device) -> None:
        self._module, self._strict = module, strict
        self._snapshot: Snapshot | None = None
        self._displaced: set[int] = set()
        self._last_hooks: list[Any] = []
        with outside_tracing()():
            found = _sharded(module)
        after = [hook for owner in found.modules.values() for hook in load_hooks(owner)[1].values()]
        self._fsdp_hooks = list(filter(is_fsdp_hook, after))
        with without_overrides():
            self._copies = Copies(device)
            paths = {*found.modules, *[_WRAPPERS.sub("", path) for path in found.modules if "_" in path]}
            self._given = given = flattened(tensors, is_nested=lambda name, _: f"{name}." in paths)
            copies = _for_unsaved(found, given, getattr(tensors, "non_persistent_buffers", {}))
        # Only a dict that says what it lacks can show that an extra state is whole.
        self._objects = getattr(tensors, "_objects", None)
        if self._objects is not None and any(f"{EXTRA_STATE}." in name for name in given):
            owners = {
                _WRAPPERS.sub("", prefix) + EXTRA_STATE: owner
                for prefix, owner in found.modules.items()
                if is_overridden(owner, "set_extra_state")
            }
            with outside_tracing()():
                regroup(given, self._objects, lambda key: owners.get(_WRAPPERS.sub("", key)))
        if is_overridden(module, "load_state_dict") or any(
            customises_loading(owner, prefix, given) for prefix, owner in found.modules.items()
        ):
            self._record(with_versions(OrderedDict(given), tensors), found, copies)
        else:
            with without_overrides():
                metas = _metas(found)
                self._settle(found, copies + self._pair(found, given, metas), metas)

    def _pair(self, found: Members, given: Mapping[str, Any], metas: _Metas) -> list[Copy]:
        """The copies and keys of torch's own loop, which takes time for each pair of a child and a key."""
        copies, missing = [], []
        for name, tensor in found.saved.items():
            if name in given:
                source = given[name]
                if not tensor.ndim and isinstance(source, torch.Tensor) and source.shape == (1,):
                    source = intercepted(source.__getitem__, 0)
                copies.append(Copy(name, tensor, metas[name][1] if name in metas else place(tensor), source))
            else:
                missing.append(name)
        if missing:
            missing = _untied(missing, found.saved, {copy.place for copy in copies})
        self.keys = Keys(missing, _unexpected([name for name in given if name not in found.saved], found))
        self._check(self.keys, found)
        return copies

    def _record(self, state: dict[str, Any], found: Members, copies: list[Copy]) -> None:
        module = self._module
        for name, tensor in found.saved.items():
            if isinstance(tensor, RegionTensor):
                raise not_a_destination(name, tensor)
        for name, value in state.items():
            if name.endswith(EXTRA_STATE) and any(isinstance(each, RegionTensor) for each in tensors_in(value)):
                state[name] = map_arguments(RegionTensor.materialize, RegionTensor, value)
        with without_overrides():
            self._snapshot = snapshot = Snapshot(module)
        recorder = Recorder(self._copies, snapshot.tensors, lambda: _all(members(module)))
        try:
            with without_overrides():
                for copy in copies:
                    recorder.postpone(copy)
            with recorder.on():
                self._run_load_state_dict(state, found, recorder)
            with without_overrides():
                kept = _give_memory(module, set(map(id, snapshot.tensors)))
                found = members(module)
                copies, metas = recorder.pending() + kept, _metas(found)
        finally:
            with without_overrides():
                again = recorder.undo()
                snapshot.undo()
        with without_overrides():
            self._settle(found, again + copies, metas)

    def _run_load_state_dict(self, state: dict[str, Any], found: Members, recorder: Recorder) -> None:
        module, self.keys = self._module, Keys([], [])
        own = [hook for hook in load_hooks(module)[1].values() if not is_fsdp_hook(hook)]

        def at_end(_: nn.Module, keys: Keys) -> None:
            with without_overrides():
                now = members(module)
                lacking = any(place(each) not in recorder.written for each in now.unsaved.values() if each.is_meta)
            # With nothing left for them to excuse or supply, and nothing after them, they can wait for the plan.
            if any(keys) or lacking or is_overridden(module, "load_state_dict"):
                for hook in own:
                    hook(module, keys)
            else:
                self._last_hooks = own
            with without_overrides():
                keys.missing_keys[:] = _untied(keys.missing_keys, now.saved, recorder.written)
            self.keys = Keys(*keys)

        try:
            with _ending_with(at_end, found):
                result = module.load_state_dict(state) if self._strict else module.load_state_dict(state, strict=False)
        except RuntimeError as error:
            if not str(error).startswith("Error(s) in loading state_dict"):
                raise
            self._check(self.keys, found)
            raise CheckpointError(_SIZE_MISMATCH.sub(_wrong_shape, str(error))) from None
        if hasattr(result, "missing_keys"):
            self.keys = Keys(list(result.missing_keys), list(result.unexpected_keys))

    def _settle(self, found: Members, copies: list[Copy], metas: _Metas) -> None:
        """Make the outputs. A tensor that they leave on the meta device is missing, whatever a hook has said."""
        self.outputs = self._copies.outputs(copies, {where: name for name, (_, where) in reversed(metas.items())})
        self._metas = metas
        filled, missing = self._copies.filled, set(self.keys.missing_keys)
        valueless = [name for name, (_, where) in metas.items() if where not in filled and name not in missing]
        valueless = [name if name in found.saved else _WRAPPERS.sub("", name) for name in valueless]
        self.keys.missing_keys.extend(valueless)
        self._check(Keys(valueless, []), found)

    def _check(self, keys: Keys, found: Members) -> None:
        if self._strict and any(keys):
            unsaved = {_WRAPPERS.sub("", name) for name in found.unsaved}
            raise CheckpointError(mismatch(keys, found.saved, self._given, unsaved, self._objects or ()))

    def entries(self) -> Tensors:
        """What the module holds now."""
        with outside_tracing()():
            return _all(_sharded(self._module))

    @property
    def changes_entries(self) -> bool:
        return bool(self._metas or self._snapshot or self._last_hooks)

    def finish(self, loaded: Mapping[str, torch.Tensor]) -> None:
        self._copies.finish()
        with without_overrides():
            if self._snapshot is not None:
                self._snapshot.redo()
            self._replace_metas(loaded)
        keys = Keys([], [])
        with outside_tracing()():
            for hook in self._fsdp_hooks:
                hook(self._module, keys)  # this is how FSDP learns of new memory
            for hook in self._last_hooks:
                hook(self._module, keys)
        if any(keys):
            self.keys = keys
            self._check(keys, members(self._module))

    def _replace_metas(self, loaded: Mapping[str, torch.Tensor]) -> None:
        """Each old tensor becomes the new one, so that ties, optimizers and FSDP keep pointing at the right object."""
        distinct = {id(tensor): (tensor, where) for tensor, where in self._metas.values()}
        held = {}
        for old, replacement in self._copies.replacements(distinct.values(), loaded):
            if id(old) not in self._displaced:  # or else an earlier run has taken it out of the module
                with suppress(RuntimeError):  # a view or a weak reference holds on to it
                    torch.utils.swap_tensors(old, replacement)
                    continue
            held[id(old)] = replacement
        self._displaced = set(held)
        modules = members(self._module).modules if held else {}
        for name, (old, _) in self._metas.items():
            if id(old) in held:
                path = name[: name.rfind(".") + 1]
                setattr(modules[path], name.removeprefix(path), held[id(old)])


def _sharded(module: nn.Module) -> Members:
    """Its members, once FSDP has put the shards back in place of any gathered parameters."""
    found = members(module)
    hooks = [hook for owner in found.modules.values() for hook in load_hooks(owner)[0].values() if is_fsdp_hook(hook)]
    for hook in hooks:
        hook()
    return members(module) if hooks else found


@contextmanager
def _ending_with(last_hook: object, found: Members) -> Iterator[None]:
    """`last_hook` replaces the root's post-hooks. FSDP's are left out: they need the memory that a plan allocates."""
    taken = []
    for path, owner in found.modules.items():
        hooks = load_hooks(owner)[1]
        if (keys := [key for key, hook in hooks.items() if not path or is_fsdp_hook(hook)]) or not path:
            taken.append((hooks, dict(hooks)))
            for key in keys:
                del hooks[key]
    load_hooks(found.modules[""])[1][-1] = last_hook
    try:
        yield
    finally:
        for hooks, originals in taken:
            hooks.clear()
            hooks.update(originals)


def _all(found: Members) -> Tensors:
    return found.saved | found.unsaved


def _metas(found: Members) -> _Metas:
    return {name: (tensor, place(tensor)) for name, tensor in _all(found).items() if tensor.is_meta}


def _for_unsaved(found: Members, given: dict[str, Any], computed: Tensors) -> list[Copy]:
    """The copies into tensors outside the state dict. They take their values out of `given`."""
    copies = []
    for path, tensor in found.unsaved.items():
        name = _WRAPPERS.sub("", path)
        if name in computed or (tensor.is_meta and name in given):
            copies.append(Copy(name, tensor, place(tensor), given.pop(name) if name in given else computed[name]))
    return copies


def _untied(missing: list[str], saved: Tensors, written: set[Place]) -> list[str]:
    """Without the names of tensors that were filled under another name."""
    lacking = set(missing)
    filled = {place(tensor) for name, tensor in saved.items() if name not in lacking} & written if missing else ()
    return [name for name in missing if name not in saved or place(saved[name]) not in filled]


def _unexpected(names: list[str], found: Members) -> list[str]:
    """In torch's order, which is that of their nearest modules. It passes over those of a child that is None."""
    order = {path: index for index, path in enumerate(found.modules)} if names else {}

    def nearest(name: str) -> str:
        path = name[: name.rfind(".") + 1]
        return path if path in order or path in found.absent else nearest(path[:-1])

    return sorted([name for name in names if nearest(name) in order], key=lambda name: order[nearest(name)])


def _wrong_shape(match: re.Match[str]) -> str:
    found, wanted = [tuple(map(int, re.findall(r"\d+", sizes))) for sizes in match.groups()[1:]]
    return wrong_shape(match[1], found, wanted)


def _give_memory(module: nn.Module, earlier: set[int]) -> list[Copy]:
    """Replace the symbolic tensors that hooks have kept in `module` by real ones. Gives the copies that fill them."""
    copies: dict[int, Copy] = {}

    def replacement(symbolic: RegionTensor) -> torch.Tensor:
        if id(symbolic) in earlier:
            return symbolic
        if id(symbolic) not in copies:
            tensor = torch.empty(symbolic.shape, dtype=symbolic.dtype, device="cpu")
            if is_dense(layout := layout_of(symbolic)):
                tensor = tensor.as_strided(layout.shape, layout.strides).detach()
            kind = nn.Parameter if isinstance(symbolic, nn.Parameter) else torch.Tensor.requires_grad_
            tensor = kind(tensor, symbolic.requires_grad)
            vars(tensor).update({name: mark for name, mark in vars(symbolic).items() if name != PARAMETER_MARK})
            copies[id(symbolic)] = Copy("a tensor that a hook keeps", tensor, place(tensor), symbolic)
        return copies[id(symbolic)].tensor

    replace_symbolic(module, replacement)
    return list(copies.values())
