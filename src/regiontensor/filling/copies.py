"""From copies into existing tensors to the outputs of a plan: checks, ties, shards, and memory for meta tensors."""

from collections.abc import Container, Iterable, Mapping
from functools import cache, cached_property, partial
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from regiontensor.algebra.nest import count
from regiontensor.compat import local_tensor
from regiontensor.errors import CheckpointError
from regiontensor.filling.wrappers import inner_tensors, traced_copy, with_inner, with_memory, wraps
from regiontensor.planning.destinations import Destination, Fresh
from regiontensor.planning.schedule import Output
from regiontensor.regions.blocks import Contents
from regiontensor.regions.layout import Layout, Shape, layout_of, with_layout
from regiontensor.regions.values import Value
from regiontensor.trace.tensor import RegionTensor, new
from regiontensor.trace.wrapping import is_wrapper, sample, value_of

if TYPE_CHECKING:
    from regiontensor.distributed.shards import Selection, Shards

Device = torch.device | str | int
Tensors = dict[str, torch.Tensor]
Place = tuple[object, Any]
"""What a tensor's memory is part of, and its layout there. Both are equal for tensors that are tied.

A wrapper has the place of its inner tensor, or else a tuple of all their places, and None.
"""


class Copy(NamedTuple):
    name: str
    tensor: torch.Tensor
    place: Place
    source: Any


class Copies:
    """Turns copies into outputs, and remembers which tensors on the meta device they give memory."""

    def __init__(self, device: Device) -> None:
        self._resolve = cache(real_device)
        self._device = self._resolve(device)
        self._wrappers: list[torch.Tensor] = []
        self._allocated: dict[object, torch.Tensor] = {}
        self._inner_devices: dict[object, torch.device] = {}
        self._fresh: dict[Place, str] = {}
        self.filled: set[Place] = set()
        """The places on the meta device that need no more values."""

    def outputs(self, copies: list[Copy], metas: Mapping[Place, str], *, eager: bool = False) -> list[Output]:
        """What `copies` do, if made in order.

        Args:
            metas: The target's places on the meta device, with a name for each.
            eager: A hook is about to use the results, so it may apply an FP8 scale, and `view` must find them.
        """
        written = storages_at([copy.place for copy in copies])
        copies = [each for copy in copies for each in self.unwrapped(copy, written, eager)]
        wrappers = [where for where in metas if where[1] is None]
        if wrappers:
            metas = {inner: name for where, name in metas.items() for inner in _inner_places(where)}
        last: dict[Place, tuple[str, Value, torch.Tensor]] = {}
        for name, tensor, where, source in copies:
            if (value := self._value(name, source, tensor, written, eager)) is None:
                self.filled.add(where)
            else:
                last.pop(where, None)
                last[where] = name, value, tensor
        sharing: dict[object, list[Place]] = {}
        for where in metas:
            sharing.setdefault(where[0], []).append(where)
            if where[0] in self._allocated:  # an earlier call has filled the storage
                self.filled.add(where)
        shared = {where[0] for where in (*metas, *last) if sharing.get(where[0]) != [where]} if metas else ()
        outputs: dict[str, Output] = {}
        in_parts: dict[object, list[tuple[Layout, Value]]] = {}
        for where, (name, value, tensor) in last.items():
            local = local_tensor(tensor)
            if not local.is_meta:
                # A subclass's overrides would run in the worker threads.
                _add(outputs, name, value, local if type(local) in (torch.Tensor, nn.Parameter) else local.detach())
            elif where in metas and where[0] not in shared and local.is_contiguous() and not eager:
                self._fresh[where] = _add(outputs, name, value, Fresh(self.device_of(tensor)))
                self.filled.add(where)
            elif where[0] in sharing:
                self._allocate(where[0], tensor)
                in_parts.setdefault(where[0], []).append((where[1], value))
        for storage, parts in in_parts.items():
            contents = _assembled(self._allocated[storage].numel(), parts)
            for where in sharing[storage]:
                value = Value(where[1], contents)
                if where in last or sum([count(block.nest) for block in value.blocks]) == prod(value.shape):
                    _add(outputs, metas[where], value, self.view(where))
                    self.filled.add(where)
        self.filled.update([where for where in wrappers if self.filled.issuperset(_inner_places(where))])
        return list(outputs.values())

    def unwrapped(self, copy: Copy, written: Container[object], eager: bool = False) -> list[Copy]:
        """The copies between plain tensors that `copy` comes down to. `written` has the storages that will change."""
        tensor: Any
        name, tensor, _, source = copy
        if not (wraps(local := local_tensor(tensor)) or wraps(source)):
            return [copy]
        inner = inner_tensors(local, name)
        if not all(map(is_plain, inner.values())):
            raise not_a_destination(name, local)
        _check(name, source, tensor, eager)
        selection = None if local is tensor else self._shards.selection(name, tensor)
        if local is not tensor and (selection is None or not selection.runs):  # the rank is outside the mesh
            self.filled.update(map(place, inner.values()))
            return []
        source = with_inner(source, partial(apart_from, written))
        values = traced_copy(name, local, source, partial(_shard, selection))
        self._wrappers += tensor, local
        self._inner_devices |= {storage_of(each): self.device_of(tensor) for each in inner.values() if each.is_meta}
        return [Copy(path, inner[path], place(inner[path]), value) for path, value in values.items()]

    def _value(self, name: str, source: Any, tensor: Any, written: set[object], eager: bool) -> Value | None:
        """What this rank's part of `tensor` is to hold, if it has a part."""
        local = local_tensor(tensor)
        if not is_plain(local):
            raise not_a_destination(name, local)
        _check(name, source, tensor, eager)
        value = value_of(apart_from(written, source), name)
        if local is not tensor:
            if (selection := self._shards.selection(name, tensor)) is None:
                return None
            value = selection.of(value)
            self._wrappers.append(tensor)
        return value.to(local.dtype)

    @cached_property
    def _shards(self) -> "Shards":
        from regiontensor.distributed.shards import Shards

        return Shards()

    def device_of(self, meta: Any) -> torch.device:
        if local_tensor(meta) is not meta:
            return self._resolve(meta.device_mesh.device_type)
        return self._inner_devices.get(storage_of(meta), self._device) if self._inner_devices else self._device

    def _allocate(self, storage: object, meta: torch.Tensor) -> None:
        if storage not in self._allocated:
            size = local_tensor(meta).untyped_storage().nbytes()
            self._allocated[storage] = torch.empty(size, dtype=torch.uint8, device=self.device_of(meta))

    def view(self, where: Place) -> torch.Tensor:
        """The memory for a place on the meta device. Strides are kept, and so is what views of one storage share."""
        storage, layout = where
        return with_layout(self._allocated[storage].view(layout.dtype), layout)

    def finish(self) -> None:
        torch.autograd.graph.increment_version(self._wrappers)

    def replacements(
        self, metas: Iterable[tuple[torch.Tensor, Place]], loaded: Mapping[str, torch.Tensor]
    ) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
        """Each of `metas` that was filled, with the tensor that is to take its place."""
        for old, where in metas:
            places = _inner_places(where)
            if where in self.filled and all(each in self._fresh or each[0] in self._allocated for each in places):
                memory = [loaded[self._fresh[each]] if each in self._fresh else self.view(each) for each in places]
                yield old, with_memory(old, memory)


def _check(name: str, source: object, tensor: Any, eager: bool) -> None:
    if not isinstance(source, torch.Tensor):
        raise CheckpointError(f"{name!r} is a {type(source).__name__}, but its destination is a tensor.")
    shape, dtype, local = source.shape, source.dtype, local_tensor(tensor)
    # Outside its mesh, a DTensor may not even know its shape.
    if shape != tensor.shape and (local is tensor or tensor.device_mesh.get_coordinate() is not None):
        raise CheckpointError(wrong_shape(name, shape, tensor.shape))
    if dtype is not local.dtype and (problem := _cast_problem(dtype, local.dtype, eager)):
        raise CheckpointError(f"{name!r} is {dtype} and its destination is {local.dtype}, {problem}")


def apart_from(written: Container[object], source: torch.Tensor) -> torch.Tensor:
    """A copy of `source` if it could be overwritten before it is read."""
    return source.detach().clone() if is_plain(source) and place(source)[0] in written else source


def _shard(selection: "Selection | None", source: torch.Tensor) -> torch.Tensor:
    """A wrapper is sliced by its own code, which knows the scales that belong to each row."""
    if selection is None:
        return source
    if isinstance(source, RegionTensor):
        return new(selection.of(value_of(source)))
    for dimension, runs in enumerate(selection.runs):
        if selection.shape[dimension] != source.shape[dimension]:
            spans = [(start + i * step, length) for start, length, repeats, step in runs for i in range(repeats)]
            parts = [source.narrow(dimension, *span) for span in spans or [(0, 0)]]
            source = parts[0] if len(parts) == 1 else torch.cat(parts, dimension)
    return source


def _add(outputs: dict[str, Output], name: str, value: Value, destination: Destination) -> str:
    """A hook may fill one tensor in several parts, and a plan needs a name for each."""
    name = f"{name} (part {len(outputs)})" if name in outputs else name
    outputs[name] = name, value, destination
    return name


def _assembled(nbytes: int, parts: list[tuple[Layout, Value]]) -> Contents:
    """A storage that holds only `parts`, written in order."""
    dtype = parts[0][0].dtype
    contents = Contents([], nbytes // dtype.itemsize, dtype)
    for layout, value in parts:
        contents = Value(layout, contents).assigned(value)
    return contents


def real_device(device: Device) -> torch.device:
    """Allocating settles which device "cuda" means, which worker threads would not know."""
    found = torch.empty(0, device=device).device
    if found.type == "meta":
        raise ValueError("`device` is where tensors get their memory, so it cannot be the meta device.")
    return found


def is_plain(tensor: torch.Tensor) -> bool:
    return not (
        is_wrapper(tensor) or tensor.layout != torch.strided or tensor.is_quantized or nn.parameter.is_lazy(tensor)
    )


def place(tensor: torch.Tensor) -> Place:
    local = local_tensor(tensor)
    if not is_plain(local):
        if not wraps(local):
            return id(tensor), None
        places = tuple(map(place, inner_tensors(local).values()))
        return places[0] if len(places) == 1 else (places, None)
    storage = local.untyped_storage()
    return storage.data_ptr() or storage, layout_of(local)


def _inner_places(where: Place) -> tuple[Place, ...]:
    return where[0] if type(where[0]) is tuple else (where,)


def storages_at(places: Iterable[Place]) -> set[object]:
    return {inner[0] for where in places for inner in _inner_places(where)}


def storage_of(tensor: torch.Tensor) -> object:
    """Unlike its address, this stays the same when a hook resizes it."""
    local = local_tensor(tensor)
    return local.untyped_storage() if is_plain(local) else id(tensor)


def wrong_shape(name: str, found: Shape, wanted: Shape) -> str:
    hint = " Is it transposed?" if found[::-1] == wanted else ""
    return f"{name!r} has shape {list(found)}, but its destination has {list(wanted)}.{hint}"


def not_a_destination(name: str, tensor: torch.Tensor) -> CheckpointError:
    if isinstance(tensor, RegionTensor):
        return CheckpointError(f"{name!r} is a RegionTensor, which cannot be loaded into. The target comes first.")
    return CheckpointError(
        f"{name!r} is a {type(tensor).__name__} with no plain array of values to load into. "
        "Load before wrapping or quantising it. For a lazy tensor, pass its module."
    )


@cache
def _cast_problem(old: torch.dtype, new: torch.dtype, may_be_scaled: bool) -> str | None:
    if old.is_floating_point and old.itemsize == 1 and new.itemsize > 1 and not may_be_scaled:
        return f"so its scale has probably been forgotten. Dequantise it, or say `.to({new})` if it has none."
    try:
        sample(old).to(new)
    except RuntimeError:
        return "and torch cannot cast the one to the other."
    return None
