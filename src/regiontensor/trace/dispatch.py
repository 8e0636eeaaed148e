"""Choosing the rule for an operator."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from regiontensor.algebra.split import TooFragmented
from regiontensor.errors import unsupported
from regiontensor.internals import (
    OpOverload,
    composite_kernel,
    operator_path,
    out_parameters,
    portable_kernel,
    returns_tensors,
    without_out,
    written_parameters,
)
from regiontensor.regions.operations import tensors_in
from regiontensor.trace import elementwise, indexing, joining  # noqa: F401
from regiontensor.trace.factories import COMPOSED, compose
from regiontensor.trace.opaque import defer, run_now, written_tensors
from regiontensor.trace.tensor import OPERATOR_RULES, RegionTensor, Rule, current, operator_rule
from regiontensor.trace.views import grown, view, view_in_place
from regiontensor.trace.writes import assign, copy

aten = torch.ops.aten
_AT_ONCE = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}


def dispatch(operator: OpOverload, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    rule = rule_for(operator)
    if rule not in (view, _decompose, copy) and _meets_real_memory(operator, arguments, keywords):
        rule = run_now
    try:
        result = rule(operator, *arguments, **keywords)
    except TooFragmented:
        result = NotImplemented
    return defer(operator, *arguments, **keywords) if result is NotImplemented else result


RegionTensor._dispatch = dispatch


def _meets_real_memory(operator: OpOverload, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Whether the call writes to a real tensor, or has an operand that only eager can work with."""
    real = [tensor for tensor in tensors_in((arguments, keywords)) if type(tensor) is not RegionTensor]
    if not real:
        return False
    if any(not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_quantized for tensor in real):
        return True
    return any(type(tensor) is not RegionTensor for tensor in written_tensors(operator, arguments, keywords))


@cache
def rule_for(operator: OpOverload) -> Rule:
    name, tags = operator_path(operator)[1], set(operator.tags)
    if operator is aten.copy_.default:
        return copy
    if operator in OPERATOR_RULES:
        return OPERATOR_RULES[operator]
    if composite_kernel(operator):
        return _decompose  # only under `inference_mode`: otherwise autograd has done so
    if operator.is_view:
        return view
    if torch.Tag.inplace_view in tags:
        return _refuse if name == "set_" else view_in_place
    if elementwise.functional(operator):
        return elementwise.rule
    if (
        out_parameters(operator) == ("out",)
        and (pure := without_out(operator))
        and rule_for(pure) not in (defer, run_now)
    ):
        return _into_out
    if (
        (name in COMPOSED or torch.Tag.view_copy in tags)
        and portable_kernel(operator)
        and not written_parameters(operator)
    ):
        return compose
    return run_now if tags & _AT_ONCE or not (returns_tensors(operator) or written_parameters(operator)) else defer


def _decompose(operator: OpOverload, *arguments: Any, **keywords: Any) -> Any:
    kernel = composite_kernel(operator)
    assert kernel is not None
    return kernel(*arguments, **keywords)


def _into_out(operator: OpOverload, *arguments: Any, out: RegionTensor, **keywords: Any) -> Any:
    pure = without_out(operator)
    assert pure is not None
    result = pure(*arguments, **keywords)
    if not isinstance(result, RegionTensor) or result.dtype != out.dtype:
        return NotImplemented
    if out.shape != result.shape:
        grown(out, out._layout._replace(shape=result.shape, strides=result._layout.strides))
    if any(isinstance(tensor, RegionTensor) and tensor._storage is out._storage for tensor in tensors_in(arguments)):
        raise unsupported(operator, "`out` shares its storage with an operand, so the result is undefined.")
    return assign(operator, out, current(result))


def _refuse(operator: OpOverload, *arguments: Any, **keywords: Any) -> Any:
    raise unsupported(operator, "a symbolic tensor has no memory. Call `materialize()` first.")


@operator_rule(aten.native_batch_norm.default)
def _batch_norm(operator: OpOverload, *arguments: Any) -> Any:
    _, _, _, mean, variance, training, *_ = arguments
    if training and (mean is not None or variance is not None):
        raise unsupported(operator, "in training it updates its running statistics behind the dispatcher's back.")
    return NotImplemented


@operator_rule(aten.is_same_size.default)
def _is_same_size(operator: OpOverload, first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape


@operator_rule(aten.is_pinned.default)
def _is_pinned(operator: OpOverload, *arguments: Any) -> bool:
    return False
