"""Load tensors into a module or a state dict that exists already."""

import copy
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from regiontensor.collective import together
from regiontensor.errors import CheckpointError
from regiontensor.internals import like, local_tensor, run_load_hooks, without_overrides
from regiontensor.keys import Keys, flattened, listed
from regiontensor.pauses import without_collection
from regiontensor.plan.destinations import Destination, Fresh
from regiontensor.plan.plan import Plan, Progress
from regiontensor.plan.schedule import Output
from regiontensor.regions.layout import layout_of, with_layout
from regiontensor.regions.values import Value
from regiontensor.trace.tensor import RegionTensor
from regiontensor.trace.values import is_wrapper, sample, value_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    from regiontensor.exchange import SharedPlan
    from regiontensor.shards import Shards

Target = nn.Module | Mapping[str, Any]
Device = torch.device | str | int
Tensors = dict[str, torch.Tensor]
Place = tuple[object, object]

_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module"})
"""What `torch.compile` and activation checkpointing add to a name."""


def load_into(
    target: Target,
    tensors: Mapping[str, Any],
    *,
    strict: bool = True,
    device: Device = "cpu",
    group: "ProcessGroup | None" = None,
    progress: Progress | None = None,
    threads: int | None = None,
    buffer_size: int | None = None,
) -> Keys:
    """Fill a module or a state dict in place. Every mistake is found before anything is written.

    Of a DTensor, a rank reads only the shard that it holds. Tied tensors stay tied, and one of their names is enough.

    Args:
        strict: Refuse missing and unexpected keys. Otherwise they are returned, as from `load_state_dict`.
        device: Where a module's tensors on the meta device get their memory. A DTensor's mesh decides for it.
        group: A process group whose ranks all make this call. Those that hold the same shard divide its reads and
            exchange the pieces. If one fails, all raise. Without it, nothing is communicated.
        progress, threads, buffer_size: As for `load`.
    """
    with together(group):
        filling = Filling(target, tensors, strict, device)
    filling.plan(group, threads=threads, buffer_size=buffer_size).execute(progress=progress)
    return filling.keys


class Filling:
    """Pairs the tensors of a target with their values. Once a plan has written `outputs`, `finish` does the rest."""

    def __init__(self, target: Target, tensors: Mapping[str, Any], strict: bool, device: Device = "cpu") -> None:
        self._resolve = cache(_real_device)
        self._device = self._resolve(device)
        self._module = module = target if isinstance(target, nn.Module) else None
        with without_collection(), _outside_tracing():
            self._state = target.state_dict(keep_vars=True) if isinstance(target, nn.Module) else target
            self._own = dict([*module.named_parameters(), *module.named_buffers()]) if module is not None else {}
            with without_overrides():
                wanted, given = flattened(self._state), flattened(tensors)
                unsaved = self._unsaved(wanted, given, getattr(tensors, "non_persistent_buffers", {}))
                places = {name: _place(tensor) for name, tensor in (unsaved | wanted).items()}
                # As in `load_state_dict`, the last of several names for one tensor wins.
                chosen = {place: name for name, place in places.items() if name in given}
                missing = [name for name, place in places.items() if place not in chosen]
                self.keys = Keys(missing, [name for name in given if name not in places])
                if strict and any(self.keys):
                    raise CheckpointError(_describe(self.keys, wanted, given, unsaved))
                self._pair(unsaved | wanted, given, places, chosen)

    def plan(self, group: "ProcessGroup | None", **options: Any) -> "Plan | SharedPlan":
        if group is None:
            return Plan(self.outputs, finish=self.finish, **options)
        from regiontensor.exchange import SharedPlan

        return SharedPlan(self.outputs, group, finish=self.finish, **options)

    def _unsaved(self, wanted: Tensors, given: Tensors, computed: Tensors) -> Tensors:
        """The module's tensors outside its state dict that need values, or have `computed` ones to add to `given`."""
        saved, unsaved = set(map(id, wanted.values())), {}
        for path, tensor in self._own.items():
            if id(tensor) not in saved:
                name = ".".join([part for part in path.split(".") if part not in _WRAPPERS])
                if name in computed:
                    given.setdefault(name, computed[name])
                if name in computed or tensor.is_meta:
                    unsaved[name] = tensor
        return unsaved

    def _pair(self, wanted: Tensors, given: Tensors, places: dict[str, Place], chosen: dict[Place, str]) -> None:
        own = set(map(id, self._own.values()))
        self._views = Counter([storage for storage, _ in set(places.values())])
        self._allocated: dict[object, torch.Tensor] = {}
        self._replaced: dict[int, tuple[torch.Tensor, str]] = {}
        self._wrappers: list[torch.Tensor] = []
        self._copied = False
        self.outputs: list[Output] = []
        for name, tensor in wanted.items():
            if (winner := chosen.get(places[name])) is None:
                continue
            value = self._value(name, given[name], tensor) if name in given else None
            if value is not None and name == winner:
                self.outputs.append((name, value, self._destination(tensor)))
            if tensor.is_meta:
                if id(tensor) not in own:
                    raise CheckpointError(_irreplaceable(name, self._module))
                self._replaced[id(tensor)] = tensor, winner
            elif self._module is not None and id(tensor) not in own:
                self._copied = self._copied or places[name][0] not in self._own_storages

    @cached_property
    def _own_storages(self) -> set[object]:
        return {_place(tensor)[0] for tensor in self._own.values()}

    @cached_property
    def _shards(self) -> "Shards":
        from regiontensor.shards import Shards

        return Shards()

    def _value(self, name: str, source: torch.Tensor, tensor: torch.Tensor) -> Value | None:
        """What this rank's part of `tensor` is to hold, if it has a part."""
        local = local_tensor(tensor)
        if isinstance(local, RegionTensor):
            raise CheckpointError(f"{name!r} is a RegionTensor, which cannot be loaded into. The target comes first.")
        if not _is_plain(local):
            raise CheckpointError(
                f"{name!r} is a {type(local).__name__} with no plain array of values to load into. "
                "Load before wrapping or quantising it, and run a lazy module once first."
            )
        if _is_plain(source) and _place(source)[0] in self._views:
            source = source.detach().clone()  # or it could be overwritten before it is read
        value = value_of(source, name)
        shape, dtype = value.layout.shape, value.layout.dtype
        # Outside its mesh, a DTensor may not even know its shape.
        if shape != tensor.shape and (local is tensor or _mesh(tensor).get_coordinate() is not None):
            hint = " Is it transposed?" if shape[::-1] == tensor.shape else ""
            raise CheckpointError(
                f"{name!r} has shape {list(shape)}, but its destination has {list(tensor.shape)}.{hint}"
            )
        if dtype is not local.dtype and (problem := _cast_problem(dtype, local.dtype)):
            raise CheckpointError(f"{name!r} is {dtype} and its destination is {local.dtype}, {problem}")
        if local is not tensor:
            if (selection := self._shards.selection(name, tensor)) is None:  # type: ignore[arg-type]
                return None
            value = selection.of(value)
            self._wrappers.append(tensor)
        return value.to(local.dtype)

    def _destination(self, tensor: torch.Tensor) -> Destination:
        local = local_tensor(tensor)
        if not local.is_meta:
            # A subclass's overrides would run in the worker threads.
            return local if type(local) in (torch.Tensor, nn.Parameter) else local.detach()
        device = self._device if local is tensor else self._resolve(_mesh(tensor).device_type)
        storage, _ = _place(local)
        if self._views[storage] == 1 and local.is_contiguous():
            return Fresh(device)
        # Strides are kept, and so is what different views of one storage share.
        if storage not in self._allocated:
            self._allocated[storage] = torch.empty(local.untyped_storage().nbytes(), dtype=torch.uint8, device=device)
        return with_layout(self._allocated[storage].view(local.dtype), layout_of(local))

    def finish(self, loaded: Mapping[str, torch.Tensor]) -> None:
        torch.autograd.graph.increment_version(self._wrappers)
        if self._module is None:
            return
        with without_collection(), without_overrides():
            _replace(
                self._module,
                [(old, like(old, loaded[name])) for old, name in self._replaced.values() if name in loaded],
            )
        with _outside_tracing():
            if self._copied:
                self._put_back(self._module)
            else:
                run_load_hooks(self._module, Keys(*map(list, self.keys)))

    def _put_back(self, module: nn.Module) -> None:
        """A state dict hook made copies, which only the module's own loading can put back."""
        paths = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
        # A copy that was not filled would undo the load of a tensor that it is tied to.
        stale = paths.keys() & self.keys.missing_keys
        stale |= {name for name, tensor in flattened(self._state).items() if tensor.is_meta}
        state: Any = copy.copy(self._state)  # which keeps the versions of the modules
        for name in stale:
            state.pop(name, None)
        module.load_state_dict(state, strict=False)


def _outside_tracing() -> AbstractContextManager[object]:
    """Hooks allocate memory for parameters, which `tracing()` would make symbolic. Otherwise they keep their modes."""
    return without_overrides() if is_wrapper(torch.empty(1, device="cpu")) else nullcontext()


def _real_device(device: Device) -> torch.device:
    """Allocating settles which device "cuda" means, which worker threads would not know."""
    found = torch.empty(0, device=device).device
    if found.type == "meta":
        raise ValueError("`device` is where meta tensors get their memory, so it cannot be the meta device.")
    return found


def _mesh(tensor: Any) -> "DeviceMesh":
    mesh: DeviceMesh = tensor.device_mesh
    return mesh


def _is_plain(tensor: torch.Tensor) -> bool:
    return not (
        is_wrapper(tensor) or tensor.layout != torch.strided or tensor.is_quantized or nn.parameter.is_lazy(tensor)
    )


def _place(tensor: torch.Tensor) -> Place:
    """What a tensor's memory is part of, and which part. Both are equal for tensors that are tied."""
    local = local_tensor(tensor)
    if not _is_plain(local):
        return tensor.__class__, id(tensor)
    storage = local.untyped_storage()
    return storage.data_ptr() or storage, layout_of(local)


@cache
def _cast_problem(old: torch.dtype, new: torch.dtype) -> str | None:
    if old.is_floating_point and old.itemsize == 1 and new.itemsize > 1:
        return f"so its scale has probably been forgotten. Dequantise it, or say `.to({new})` if it has none."
    try:
        sample(old).to(new)
    except RuntimeError:
        return "and torch cannot cast the one to the other."
    return None


def _replace(module: nn.Module, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Each old tensor becomes the new one, so that ties, optimizers and FSDP keep pointing at the right object."""
    held = {}
    for old, new in pairs:
        try:
            torch.utils.swap_tensors(old, new)
        except RuntimeError:  # a view or a weak reference holds on to it
            held[id(old)] = new
    for owner in module.modules() if held else ():
        named = owner.named_parameters(recurse=False, remove_duplicate=False)
        for name, tensor in [*named, *owner.named_buffers(recurse=False, remove_duplicate=False)]:
            if id(tensor) in held:
                setattr(owner, name, held[id(tensor)])


def _irreplaceable(name: str, module: nn.Module | None) -> str:
    if module is None:
        return (
            f"{name!r} is on the meta device, and a state dict cannot give its owner memory. "
            "Pass the module itself to `load_into`, or call `to_empty` on it first."
        )
    return f"{name!r} is on the meta device and comes from a state dict hook. Call `to_empty` on the module first."


def _describe(keys: Keys, wanted: Mapping[str, Any], given: Mapping[str, Any], unsaved: Mapping[str, Any]) -> str:
    missing = [name for name in keys.missing_keys if name not in unsaved]
    lines = ["The keys do not match. Pass strict=False to load those that do."]
    lines += listed("Missing", missing, keys.unexpected_keys or given)
    lines += listed("Unexpected", keys.unexpected_keys, missing or wanted)
    if valueless := [name for name in keys.missing_keys if name in unsaved]:
        lines += listed("On the meta device, and in no state dict", valueless, ())
        lines.append("Build such non-persistent buffers on a real device, or pass their values under these names.")
    return "\n".join(lines)
