"""Calls that never reach the dispatcher, and would otherwise act on the empty meta tensor underneath."""

import copy
import sys
from collections.abc import Iterable
from typing import Any

import torch

from regiontensor.compat import before_setting_data
from regiontensor.errors import unsupported
from regiontensor.regions.blocks import Block, Contents
from regiontensor.regions.deferred import all_blocks, calls_of, in_dependency_order
from regiontensor.regions.expressions import Expression
from regiontensor.regions.layout import row_major
from regiontensor.regions.operations import map_arguments
from regiontensor.trace.history import values_of
from regiontensor.trace.rules.views import become
from regiontensor.trace.tensor import RegionTensor, Storage, function_rule, intercepted, operator_rule, rebuilt
from regiontensor.trace.wrapping import is_wrapper, sample

Tensor: Any = torch.Tensor


def _repr_html(tensor: RegionTensor) -> str:
    from regiontensor.trace.picture import picture  # only notebooks need it

    return picture(tensor)


RegionTensor._repr_html_ = _repr_html  # type: ignore[attr-defined]


@function_rule(Tensor.data.__set__)
def _set_data(function: Any, tensor: RegionTensor, other: torch.Tensor) -> None:
    if not _is_dense_on_cpu(other):
        raise unsupported("Assigning to .data", "a symbolic tensor can only become another dense CPU tensor.")
    become(tensor, other)


def _can_set_data(old: torch.Tensor, new: torch.Tensor) -> bool | None:
    """`real.data = symbolic` takes over whatever memory is under `symbolic`, so read the values into some first."""
    if isinstance(old, RegionTensor):
        return _is_dense_on_cpu(new)  # otherwise `Module.to` makes a new parameter
    if isinstance(new, RegionTensor) and old.is_meta:
        return False
    if isinstance(new, RegionTensor) and new.untyped_storage().device.type == "meta":
        Tensor.data.__set__(new, new._storage.share(new._layout))
    return None


def _is_dense_on_cpu(tensor: object) -> bool:
    return isinstance(tensor, RegionTensor) or (
        isinstance(tensor, torch.Tensor) and tensor.is_cpu and tensor.layout == torch.strided and not is_wrapper(tensor)
    )


# Under `inference_mode` the question skips the hook, and arrives as an operator.
_ask = before_setting_data(_can_set_data)
operator_rule(torch.ops.aten._has_compatible_shallow_copy_type.default)(lambda operator, old, new: _ask(old, new))


@function_rule(torch.tensor_split, Tensor.tensor_split)
def _split_at_tensor(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """It reads the positions straight from their memory."""
    tensor = arguments[0] if arguments else keywords["input"]

    def read(given: RegionTensor) -> torch.Tensor:
        return given if given is tensor else values_of(given)

    arguments, keywords = map_arguments(read, RegionTensor, (arguments, keywords))
    return intercepted(function, *arguments, **keywords)


@function_rule(Tensor.numpy, Tensor.__array__)
def _export(function: Any, tensor: RegionTensor, *arguments: Any, **keywords: Any) -> Any:
    return function(tensor._storage.share(tensor._layout).requires_grad_(tensor.requires_grad), *arguments, **keywords)


@function_rule(Tensor.tolist)
def _to_list(function: Any, tensor: RegionTensor) -> Any:
    return function(values_of(tensor))


@function_rule(Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__, Tensor.__complex__)
def _number(function: Any, tensor: RegionTensor) -> Any:
    """`torch.tensor([x])` calls these with `__torch_dispatch__` switched off."""
    return function(values_of(tensor)) if tensor.numel() == 1 else NotImplemented


@function_rule(Tensor.__format__)
def _format(function: Any, tensor: RegionTensor, specification: str) -> str:
    return format(repr(tensor) if tensor.ndim else tensor.item(), specification)


@function_rule(Tensor.new_tensor, Tensor.new)
def _new_real(function: Any, tensor: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
    """These take their device from the dispatch keys, which say `meta`."""
    if not isinstance(tensor, RegionTensor):
        return NotImplemented
    if function is Tensor.new and arguments and isinstance(arguments[0], RegionTensor):
        return arguments[0].view(arguments[0].shape)
    return function(sample(tensor.dtype), *arguments, **keywords)


@function_rule(
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.__dlpack__, Tensor.share_memory_),
    *(Tensor.apply_, Tensor.map_, Tensor.map2_, getattr(Tensor, "const_data_ptr", Tensor.data_ptr)),
)
def _needs_memory(function: Any, *arguments: Any, **keywords: Any) -> None:
    reason = "a symbolic tensor has no memory. Write it with `regiontensor.save_checkpoint`, or read it with `load`."
    raise unsupported(f"{function.__name__}()", reason)


@function_rule(Tensor.is_set_to)
def _is_set_to(function: Any, first: torch.Tensor, second: torch.Tensor) -> bool:
    if not isinstance(first, RegionTensor) or not isinstance(second, RegionTensor):
        return False
    return first._storage is second._storage and first._layout[:3] == second._layout[:3]


@function_rule(Tensor.__deepcopy__)
def _deepcopy(function: Any, tensor: RegionTensor, memo: dict[int, Any]) -> RegionTensor:
    # Views that shared a storage share its copy. The memo keeps the original alive, so that its id stays its own.
    if id(tensor._storage) not in memo:
        memo[id(tensor._storage)] = tensor._storage, Storage(_whole_storage(tensor))
    _, storage = memo[id(tensor._storage)]
    return rebuilt(tensor._layout, storage, tensor.requires_grad, copy.deepcopy(vars(tensor), memo))


def _whole_storage(tensor: RegionTensor) -> Contents:
    contents = tensor._storage.contents
    return tensor._storage.value(row_major((contents.size,), contents.dtype)).contents


@function_rule(Tensor.__reduce_ex__)
def _reduce(function: Any, tensor: RegionTensor, protocol: int) -> Any:
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.serialization":
        frame = frame.f_back
    if frame is not None:  # `torch.save` makes a checkpoint, which must hold values
        real = tensor.materialize().requires_grad_(tensor.requires_grad)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return (torch.nn.Parameter(real, real.requires_grad) if is_parameter else real).__reduce_ex__(protocol)
    contents = _whole_storage(tensor)
    blocks = contents.blocks
    # Pickle recurses. With each node listed after those that it refers to, it never goes deep.
    nodes = [*_expressions_in_order(all_blocks(blocks)), *in_dependency_order(calls_of(blocks), set())]
    return _unpickled, (nodes, tensor._layout, Storage(contents), tensor.requires_grad, vars(tensor))


def _expressions_in_order(blocks: Iterable[Block]) -> list[Expression]:
    done: dict[Expression, None] = {}
    pending = [block.expression for block in blocks if block.expression]
    while pending:
        waiting = [operand for operand, _ in pending[-1].operands if operand and operand not in done]
        if waiting:
            pending += waiting
        else:
            done[pending.pop()] = None
    return list(done)


def _unpickled(nodes: object, *parts: Any) -> RegionTensor:
    return rebuilt(*parts)
