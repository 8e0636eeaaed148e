"""Random numbers. A large draw is kept as the state of its generator, and drawn again at load time."""

from functools import partial
from typing import Any

import torch

from regiontensor.compat import OpOverload, operator_path
from regiontensor.regions.costs import STEP
from regiontensor.regions.deferred import Call
from regiontensor.regions.layout import CPU, Layout, is_dense, is_writable, row_major
from regiontensor.regions.operations import BoundOperator, Slot, map_arguments, tensors_in
from regiontensor.regions.values import Value, of_real
from regiontensor.runtime.buffers import temporary
from regiontensor.trace.rules.opaque import DRAWS, run_eagerly
from regiontensor.trace.rules.writes import assign, check_overlap
from regiontensor.trace.tensor import RegionTensor, operator_rule
from regiontensor.trace.wrapping import captured

aten = torch.ops.aten
_OVERLOADS = [getattr(getattr(aten, name), overload) for name in DRAWS for overload in getattr(aten, name).overloads()]


@operator_rule(*_OVERLOADS)
def _draw(operator: OpOverload, tensor: RegionTensor, *arguments: Any, **keywords: Any) -> Any:
    """How far these move the generator depends on the layout, and not on any values."""
    if tensor.nbytes <= STEP or not is_writable(tensor._layout):
        return run_eagerly(operator, tensor, *arguments, **keywords)
    generator = keywords.pop("generator", None) or torch.default_generator
    state, given = generator.get_state(), tensors_in(arguments)  # only `bernoulli_` takes a tensor
    for probabilities in given:
        check_overlap(operator, tensor, probabilities)
    function = BoundOperator(operator, (Slot(0), *map_arguments(lambda _: Slot(1), torch.Tensor, arguments)), keywords)
    own = tensor._layout._replace(offset=0)
    # Torch has no way to skip ahead, so the numbers are drawn now too, and dropped.
    halves = [torch.full((), 0.5, dtype=each.dtype, device=CPU).expand(each.shape) for each in given]
    _drawn(function, generator, temporary(own), *halves)
    result = own if is_dense(own) else row_major(own.shape, own.dtype)
    operands = [value.as_argument() for value in (of_real(state, copy=False), *map(captured, given))]
    call = Call(operator_path(operator)[1], partial(_replayed, function, own), operands, [result])
    return assign(operator, tensor, Value(result, call.contents(0)))


def _drawn(function: BoundOperator, generator: torch.Generator, *tensors: torch.Tensor) -> Any:
    return BoundOperator(function.operator, function.arguments, {**function.keywords, "generator": generator})(*tensors)


def _replayed(function: BoundOperator, layout: Layout, state: torch.Tensor, *given: torch.Tensor) -> list[torch.Tensor]:
    return [_drawn(function, torch.Generator(CPU).set_state(state), temporary(layout), *given)]
