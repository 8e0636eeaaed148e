"""Every private name of torch that this package leans on, and its one setting of the interpreter."""

import contextlib
import ctypes
import functools
import gc
import os
import sys
from collections.abc import Callable, Container, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch._C import _TensorMeta as TensorType
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

__all__ = ["OpOverload", "TensorType"]

make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
negative_view = torch._neg_view
refuse_pointers = torch._C._set_throw_on_mutable_data_ptr
"""Compiled code that asks for the tensor's memory gets an error, where it would get a null pointer and crash."""

empty_on_cpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
"""`torch.empty_strided` in a third of the time. It takes plain tuples, and no `torch.Size`."""

set_conjugate = torch._C._set_conj
set_negative = torch._C._set_neg
without_subclasses = torch._C.DisableTorchFunctionSubclass
without_overrides = torch._C.DisableTorchFunction
"""Switches off modes too, such as `tracing()` and `with torch.device(...)`."""

with_overrides = torch._C._EnableTorchFunction

PARAMETER_MARK = "_is_param"
"""The attribute that `nn.Parameter` sets on a tensor of a subclass, which keeps its class."""

push_mode = torch._C._push_on_torch_dispatch_stack
pop_mode = torch._C._pop_torch_dispatch_stack
top_mode = _get_current_dispatch_mode
AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)

_LIBRARY = torch.library.Library("aten", "IMPL")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@functools.cache
def composite_kernel(operator: OpOverload) -> Callable[..., Any] | None:
    """Eager's own definition of `operator` in terms of others, if it has one and no CPU kernel that overrides it."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    if (
        torch._C._dispatch_has_kernel(operator.name())
        and has_kernel(_COMPOSITE)
        and not has_kernel(torch._C.DispatchKey.CPU)
    ):
        return functools.partial(operator._op_dk, _COMPOSITE)
    return None


@functools.cache
def portable_kernel(operator: OpOverload) -> Callable[..., Any] | None:
    """The definition of `operator` for devices with no kernel of their own. It allocates, and calls other operators."""
    keys = torch._C.DispatchKey.CompositeExplicitAutograd, torch._C.DispatchKey.CompositeExplicitAutogradNonFunctional
    for key in keys:
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
            return functools.partial(operator._op_dk, key)
    return None


@functools.cache
def structured_kernel(operator: OpOverload) -> Callable[..., Any] | None:
    """A kernel that checks the arguments and allocates as the CPU's does, and then calls the `out=` form."""
    key = torch._C.DispatchKey.CompositeExplicitAutogradNonFunctional
    if torch._C._dispatch_has_kernel(operator.name()):
        if all(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), own) for own in (key, "CPU")):
            return functools.partial(operator._op_dk, key)
    return None


def before_setting_data(allow: Callable[[torch.Tensor, torch.Tensor], bool | None]) -> Callable[..., bool]:
    """Ask `allow(old, new)` in each `old.data = new` that involves the meta device. No other hook sees `new`.

    Where it gives None, torch decides as usual. Returns the function that does both.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(old: torch.Tensor, new: torch.Tensor) -> bool:
        with without_overrides():
            allowed = allow(old, new)
            return bool(operator._op_dk(_COMPOSITE, old, new)) if allowed is None else allowed

    _LIBRARY.impl(operator, is_compatible, "AutogradMeta")
    return is_compatible


class DispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else its first use imports the compiler, which takes a second


@functools.cache
def returns_tensors(operator: OpOverload) -> bool:
    return any("Tensor" in str(result.type) for result in operator._schema.returns)


@functools.cache
def out_parameters(operator: OpOverload) -> tuple[str, ...]:
    return tuple(argument.name for argument in operator._schema.arguments if argument.is_out)


@functools.cache
def parameters(operator: OpOverload) -> tuple[str, ...]:
    return tuple(argument.name for argument in operator._schema.arguments)


@functools.cache
def without_out(operator: OpOverload, name: str | None = None) -> OpOverload | None:
    """The overload of this operator, or of the one called `name`, that has its parameters but for those of `out=`."""

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments]

    wanted = [parameter for parameter in signature(operator) if parameter[0] not in out_parameters(operator)]
    packet = getattr(torch.ops.aten, name) if name else operator.overloadpacket
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    return next((overload for overload in overloads if signature(overload) == wanted), None)


@functools.cache
def structured_out(operator: OpOverload) -> OpOverload | None:
    """The `out=` form of an operator that is no more than an allocation and a call of that form."""
    is_alike = operator in (torch.ops.aten.abs.default, torch.ops.aten.where.self)  # written by hand in the same way
    if written_parameters(operator) or not (is_alike or structured_kernel(operator)):
        return None
    overloads = [getattr(operator.overloadpacket, overload) for overload in operator.overloadpacket.overloads()]
    return next((other for other in overloads if out_parameters(other) and without_out(other) is operator), None)


@functools.cache
def written_parameters(operator: OpOverload) -> tuple[str, ...]:
    arguments = operator._schema.arguments
    return tuple(argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write)


def operator_path(operator: OpOverload) -> tuple[str, str, str]:
    """The attributes that lead from `torch.ops` to `operator`."""
    return operator.namespace, operator.overloadpacket.__name__, operator._overloadname


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The shard that a DTensor holds. Any other tensor is its own."""
    return getattr(tensor, "_local_tensor", tensor)


def shard_order(tensor: Any) -> tuple[tuple[int, tuple[int, ...]], ...] | None:
    """Each sharded dimension of a DTensor, with the dimensions of the mesh in the order that they split it."""
    return getattr(tensor._spec, "shard_order", None)


def split_factor(placement: object) -> int | None:
    """That of a `_StridedShard`, and None for any other placement."""
    return getattr(placement, "split_factor", None)


def device_types(group: Any) -> set[str]:
    """Those that a process group has a backend for. A lone backend is gloo's, or else one for accelerators."""
    if isinstance(group, torch.distributed.ProcessGroup):
        return {device.type for device in group._device_types}
    return {"cpu"} if group.name() == "gloo" else set()


def tensor_count(storage: torch.UntypedStorage) -> int:
    """How many tensors use `storage`."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def like(old: Any, values: torch.Tensor) -> torch.Tensor:
    """A tensor, parameter or DTensor with the class and attributes of `old`, whose local memory is `values`."""
    tensor: torch.Tensor
    if local_tensor(old) is old:
        tensor = torch.Tensor._make_subclass(type(old), values, old.requires_grad)
    else:
        tensor = type(old)(values, old._spec, requires_grad=old.requires_grad)
    vars(tensor).update(vars(old))
    return tensor


class Members(NamedTuple):
    """What a module and its descendants hold, by path, in the order of `load_state_dict`."""

    modules: dict[str, torch.nn.Module]
    """By the prefix of their keys."""

    absent: set[str]
    """The prefixes of children that are None."""

    saved: dict[str, torch.Tensor]
    unsaved: dict[str, torch.Tensor]
    """Non-persistent buffers, and plain attributes on the meta device."""


def members(root: torch.nn.Module) -> Members:
    modules, absent, saved, unsaved = found = Members({}, set(), {}, {})

    def visit(module: torch.nn.Module, prefix: str) -> None:
        modules[prefix], parameters = module, module._parameters
        for name, parameter in parameters.items():
            if parameter is not None:
                saved[prefix + name] = parameter
        for name, buffer in module._buffers.items():
            if buffer is not None:
                (unsaved if name in module._non_persistent_buffers_set else saved)[prefix + name] = buffer
        attributes = vars(module)
        for name in sorted(attributes.keys() - _MODULE_ATTRIBUTES):
            if isinstance(attribute := attributes[name], torch.Tensor) and attribute.is_meta:
                # `weight_norm`, `spectral_norm` and `prune` compute theirs again before each call.
                if f"{name}_v" not in parameters and f"{name}_orig" not in parameters:
                    unsaved[prefix + name] = attribute
        for name, child in module._modules.items():
            if child is None:
                absent.add(f"{prefix}{name}.")
            else:
                visit(child, f"{prefix}{name}.")

    visit(root, "")
    return found


_MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
EXTRA_STATE = torch.nn.modules.module._EXTRA_STATE_KEY_SUFFIX


def load_hooks(module: torch.nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks that run before and after `load_state_dict`."""
    return module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks


def is_fsdp_hook(hook: object) -> bool:
    """Whether it is one of FSDP2's, which take no notice of their arguments."""
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp._fully_shard")


def is_overridden(module: torch.nn.Module, method: str) -> bool:
    return method in vars(module) or getattr(type(module), method) is not getattr(torch.nn.Module, method)


def customises_loading(module: torch.nn.Module, prefix: str, keys: Container[str]) -> bool:
    """Whether code of this module's own, other than FSDP2's, has a part in loading a state dict with `keys`."""
    before, after = load_hooks(module)
    if (before or after) and not all(map(is_fsdp_hook, [*before.values(), *after.values()])):
        return True
    if is_overridden(module, "set_extra_state"):
        return True
    if not is_overridden(module, "_load_from_state_dict"):
        return False
    # BatchNorm only supplies a counter that is absent.
    loaders = [vars(each).get("_load_from_state_dict") for each in (module, *type(module).__mro__)]
    return list(filter(None, loaders)) != _BATCH_NORM_LOADERS or f"{prefix}num_batches_tracked" not in keys


_BATCH_NORM_LOADERS = [torch.nn.BatchNorm1d._load_from_state_dict, torch.nn.Module._load_from_state_dict]


def with_versions(state: Any, original: object) -> Any:
    """The `OrderedDict` `state`, with the versions of modules that `state_dict()` attached to `original`."""
    if hasattr(original, "_metadata"):
        state._metadata = original._metadata
    return state


def running_reader() -> object:
    """The storage reader of the `dcp.load` that is running, if any. A planner is not told which it is."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.distributed.checkpoint.state_dict_loader":
        frame = frame.f_back
    return frame and frame.f_locals.get("storage_reader")


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """How many threads torch uses for an operation of this thread. `torch.set_num_threads` would reach all."""
    before = torch.get_num_threads()  # this also has torch set the thread's limit now, rather than over ours
    limit = getattr(_torch_library(), "omp_set_num_threads", int)
    limit(count)
    try:
        yield
    finally:
        limit(before)


@functools.cache
def transposer(itemsize: int) -> Callable[[int, int, int, int, int, int], None] | None:
    """`fbgemm::transpose_simd`, which torch ships on x86: rows, columns, source, its pitch, destination, its pitch.

    It is two to four times as fast as `copy_`. The name spells out the parameters, so others would not be found.
    """
    element = {1: "h", 2: "t", 4: "f"}.get(itemsize)
    function = getattr(_torch_library(), f"_ZN6fbgemm14transpose_simdI{element}EEvllPKT_lPS1_l", None)
    if function is not None:
        function.argtypes, function.restype = (
            [ctypes.c_long, *[ctypes.c_long, ctypes.c_void_p] * 2, ctypes.c_long],
            None,
        )
    return function


@functools.cache
def _torch_library() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pause the cycle collector in work that makes an object for each tensor. It would walk them again and again."""
    if not gc.isenabled():
        yield
        return
    try:
        _PAUSES.append(None)
        gc.disable()
        yield
    finally:
        _end_pause()


def _end_pause() -> None:
    if _PAUSES:
        _PAUSES.clear()
        gc.enable()


_PAUSES: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_pause)  # the thread that would have ended it is not in the child
