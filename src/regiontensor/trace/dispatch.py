"""Choosing the rule for an operator."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from regiontensor.algebra.split import TooFragmented
from regiontensor.compat import (
    OpOverload,
    composite_kernel,
    operator_path,
    out_parameters,
    portable_kernel,
    returns_tensors,
    without_out,
    written_parameters,
)
from regiontensor.errors import unsupported
from regiontensor.regions.layout import row_major
from regiontensor.regions.operations import tensors_in
from regiontensor.trace.factories import COMPOSED, compose
from regiontensor.trace.history import runs_in_memory
from regiontensor.trace.rules import draws, elementwise, indexing, joining  # noqa: F401
from regiontensor.trace.rules.opaque import defer, run_eagerly, run_in_memory, written_tensors
from regiontensor.trace.rules.views import fit_output, set_to, view, view_in_place
from regiontensor.trace.rules.writes import assign, copy
from regiontensor.trace.tensor import (
    OPERATOR_RULES,
    RegionTensor,
    Rule,
    function_rule,
    in_torch,
    intercepted,
    operator_rule,
)
from regiontensor.trace.wrapping import captured, is_wrapper

aten = torch.ops.aten
_EAGER_TAGS = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}
_WRONG_META = frozenset(
    {
        *("native_layer_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training"),
        *("_batch_norm_with_update", "_batch_norm_no_update", "_embedding_bag", "_embedding_bag_forward_only"),
        *("max_unpool2d", "linalg_eig", "nonzero_static"),
        *("quantize_per_tensor", "quantize_per_tensor_dynamic", "quantize_per_channel"),
    }
)
"""Their meta kernels give other shapes, dtypes or strides than the CPU, so they run eagerly."""

_WRONG_META_STRIDES = frozenset(
    {
        *("convolution", "reflection_pad2d", "reflection_pad3d", "replication_pad2d", "replication_pad3d"),
        *("nll_loss2d_forward", "log_sigmoid_forward", "native_dropout_backward", "floor_divide", "ldexp"),
    }
)
"""The same, unless all operands are row-major. Strides decide the order in which a later reduction adds."""

_LINEAR_ALGEBRA = (
    *("svdvals", "eigvals", "eigvalsh", "norm", "matrix_norm", "cond", "matrix_rank", "pinv", "matrix_power"),
    *("inv", "solve", "cholesky", "lu_factor", "ldl_factor", "tensorinv", "tensorsolve"),
)


def dispatch(operator: OpOverload, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    rule = rule_for(operator)
    if not _keeps_its_rule(operator) and _is_in_memory(operator, arguments, keywords):
        rule = run_in_memory
    elif rule not in (view, _decompose, copy, set_to) and _meets_real_memory(operator, arguments, keywords):
        rule = run_eagerly
    try:
        result = rule(operator, *arguments, **keywords)
    except TooFragmented:
        result = NotImplemented
    return _defer(operator, *arguments, **keywords) if result is NotImplemented else result


RegionTensor._dispatch = dispatch


@cache
def _keeps_its_rule(operator: OpOverload) -> bool:
    """Even on storages in memory."""
    name = operator_path(operator)[1]
    is_about_layout = torch.Tag.inplace_view in operator.tags or name.startswith(("new_", "is_", "_has_", "resize"))
    # `repeat` would hold many times its operand, and `_batch_norm` has to see its own.
    return (
        rule_for(operator) in (view, _decompose, _batch_norm) or is_about_layout or name.endswith(("_like", "repeat"))
    )


def _is_in_memory(operator: object, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    return runs_in_memory(tensors_in(*arguments, *keywords.values()), written_tensors(operator, arguments, keywords))


def _defer(operator: OpOverload, *arguments: Any, **keywords: Any) -> Any:
    may_differ = operator_path(operator)[1] in _WRONG_META_STRIDES
    now = may_differ and not all(map(_is_row_major, tensors_in(arguments, keywords)))
    return (run_eagerly if now else defer)(operator, *arguments, **keywords)


def _is_row_major(tensor: torch.Tensor) -> bool:
    return tensor.stride() == row_major(tensor.shape, tensor.dtype).strides


def _meets_real_memory(operator: object, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Whether the call writes to a real tensor, or has an operand that only eager can work with."""
    real = [tensor for tensor in tensors_in(*arguments, *keywords.values()) if not isinstance(tensor, RegionTensor)]
    if not real:
        return False
    if any(not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_quantized for tensor in real):
        return True
    return any(not isinstance(tensor, RegionTensor) for tensor in written_tensors(operator, arguments, keywords))


@cache
def rule_for(operator: OpOverload) -> Rule:
    name, tags = operator_path(operator)[1], set(operator.tags)
    if operator is aten.copy_.default:
        return copy
    if operator in OPERATOR_RULES:
        return OPERATOR_RULES[operator]
    if composite_kernel(operator):
        return _decompose  # only under `inference_mode`: otherwise autograd has done so
    if name.startswith("_foreach_") and portable_kernel(operator):
        return _decompose
    if operator.is_view:
        return view
    if torch.Tag.inplace_view in tags:
        return _refuse if name == "set_" else view_in_place
    if elementwise.functional(operator):
        return elementwise.rule
    if (
        out_parameters(operator) == ("out",)
        and (pure := without_out(operator))
        and rule_for(pure) not in (_defer, run_eagerly)
    ):
        return _into_out
    if (
        (name in COMPOSED or torch.Tag.view_copy in tags)
        and portable_kernel(operator)
        and not written_parameters(operator)
    ):
        return compose
    if tags & _EAGER_TAGS or name in _WRONG_META or not (returns_tensors(operator) or written_parameters(operator)):
        return run_eagerly
    return _defer


@function_rule(*[getattr(torch.linalg, name) for name in _LINEAR_ALGEBRA], torch.norm, torch.Tensor.norm)
@function_rule(torch.nuclear_norm, torch.inverse, torch.Tensor.inverse)
def _whole(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """For a subclass, these composites pick an algorithm that rounds otherwise, or check their result eagerly."""
    tensors = tensors_in(*arguments, *keywords.values())
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return NotImplemented  # eager then picks that algorithm too
    if any(is_wrapper(tensor) and not isinstance(tensor, RegionTensor) for tensor in tensors):
        return NotImplemented
    if _is_in_memory(function, arguments, keywords):
        return run_in_memory(function, *arguments, **keywords)
    now = torch.is_autocast_enabled("cpu") or _meets_real_memory(function, arguments, keywords)
    return (run_eagerly if now else defer)(function, *arguments, **keywords)


@function_rule(
    torch.matmul, torch.linalg.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.Tensor.__rmatmul__
)
def _product(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """For a subclass, a batch of one times a larger batch goes to another kernel."""
    operands = tensors_in(*arguments, *[keywords[name] for name in keywords if name != "out"])
    batched = all(operand.ndim == 3 for operand in operands) and len({len(operand) for operand in operands}) > 1
    return _whole(function, *arguments, **keywords) if batched else NotImplemented


@function_rule(torch.max_pool1d, torch.nn.functional.max_pool1d)
def _pool(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """For a subclass it takes another kernel, which keeps channels last where eager's does not."""
    operands = tensors_in(*arguments, *keywords.values())
    plain = all(_is_row_major(tensor) or (tensor.requires_grad and torch.is_grad_enabled()) for tensor in operands)
    return NotImplemented if plain else run_eagerly(function, *arguments, **keywords)


@in_torch
def _decompose(operator: OpOverload, *arguments: Any, **keywords: Any) -> Any:
    kernel = composite_kernel(operator) or portable_kernel(operator)
    assert kernel is not None
    return kernel(*arguments, **keywords)


def _into_out(operator: OpOverload, *arguments: Any, out: RegionTensor, **keywords: Any) -> Any:
    pure = without_out(operator)
    assert pure is not None
    result = captured(intercepted(pure, *arguments, **keywords))
    if result.dtype != out.dtype:
        return NotImplemented
    fit_output(out, result.layout)
    if any(isinstance(tensor, RegionTensor) and tensor._storage is out._storage for tensor in tensors_in(arguments)):
        raise unsupported(operator, "`out` shares its storage with an operand, so the result is undefined.")
    return assign(operator, out, result)


def _refuse(operator: OpOverload, *arguments: Any, **keywords: Any) -> Any:
    raise unsupported(operator, "a symbolic tensor has no memory. Call `materialize()` first.")


@operator_rule(aten.native_batch_norm.default)
def _batch_norm(operator: OpOverload, *arguments: Any) -> Any:
    _, _, _, mean, variance, training, *_ = arguments
    if training and (isinstance(mean, RegionTensor) or isinstance(variance, RegionTensor)):
        raise unsupported(operator, "in training it updates its running statistics behind the dispatcher's back.")
    return run_eagerly(operator, *arguments)  # as for `_WRONG_META`


@operator_rule(aten._fft_r2c.default, aten._fft_c2r.default, aten._fft_c2c.default)
def _fourier(operator: OpOverload, tensor: RegionTensor, dimensions: list[int], *arguments: Any) -> Any:
    """But for the plainest cases, the strides of the result depend on the library that torch was built with."""
    plain = len(dimensions) == 1, _is_row_major(tensor)
    inferred = any(plain) if operator is aten._fft_c2c.default else all(plain)
    return (defer if inferred else run_eagerly)(operator, tensor, dimensions, *arguments)


@operator_rule(aten.is_same_size.default)
def _is_same_size(operator: OpOverload, first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape


@operator_rule(aten.is_pinned.default)
def _is_pinned(operator: OpOverload, *arguments: Any) -> bool:
    return False
