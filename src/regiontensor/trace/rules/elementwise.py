"""Elementwise operations that give the same bits on a tile as on the whole tensor, and so stay blocks."""

from functools import cache, lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import torch

from regiontensor.algebra.nest import CACHE_SIZE
from regiontensor.compat import OpOverload, operator_path, out_parameters, parameters, without_out
from regiontensor.errors import user_line
from regiontensor.regions.blocks import elementwise, then
from regiontensor.regions.layout import Layout, broadcast, layout_of, row_major
from regiontensor.regions.operations import BoundOperator, Kind, Operation, Slot, cast, map_arguments, nth
from regiontensor.regions.values import Value, dense
from regiontensor.trace.rules.exactness import (
    CLAMPS,
    COMPARISONS,
    EXACT,
    EXTREMES,
    POWERS,
    has_ordinary_ties,
    is_exact_power,
    later_wins,
    with_ties,
)
from regiontensor.trace.rules.views import fit_output
from regiontensor.trace.rules.writes import assign, check_fits, check_overlap
from regiontensor.trace.strides import broadcast_shape, copied, iterated
from regiontensor.trace.tensor import RegionTensor, new, operator_rule
from regiontensor.trace.wrapping import captured, sample

aten = torch.ops.aten

_UNEVEN_ON_BYTES = ("abs", "mul")
"""On floats of one byte, only the scalar code of `abs` clears the sign of -0.0, and `mul` refuses a lone element."""

_SCALARS_ARE_PARAMETERS = (*CLAMPS, "pow", "nan_to_num")
_STEPS = {"min": torch.maximum, "max": torch.minimum, "maximum": torch.maximum, "minimum": torch.minimum}
_UNPROMOTED = {"where": ("condition",), "masked_fill": ("mask", "value"), "ldexp": ("self", "other")}


@cache
def functional(operator: OpOverload) -> OpOverload | None:
    """The exact elementwise operator that `operator` is, or is the in-place or `out=` form of."""
    namespace, name, _ = operator_path(operator)
    name = name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
    return without_out(operator, name) if namespace == "aten" and name in EXACT else None


class _Scalar(NamedTuple):
    """Keeps apart what compares equal: 1, 1.0 and True, or 0.0 and -0.0."""

    text: str
    value: Any


def scalar(value: Any) -> _Scalar:
    return _Scalar(repr(value), value)


class _Recipe(NamedTuple):
    operation: Operation
    layout: Layout
    casts: tuple[Operation | None, ...]
    exact: bool
    """On all values. Otherwise it may still be so on the few that an operand can take."""

    tied: Operation | None
    """For an extreme of floats: the same, with `later_wins` as one more operand."""


def rule(operator: OpOverload, *arguments: Any, **keywords: Any) -> Any:
    pure = functional(operator)
    written = None if pure is operator else keywords.pop("out") if out_parameters(operator) else arguments[0]
    given = (*arguments, *keywords.values())
    values, described = [], []
    for argument in given:
        if isinstance(argument, torch.Tensor):
            values.append(value := captured(argument))
            described.append(value.layout._replace(offset=0) if value.layout.offset else value.layout)
        else:
            described.append(scalar(argument))  # type: ignore[arg-type]
    target = None if written is None else (operator, written.dtype)
    recipe = _recipe(pure, tuple(described), tuple(keywords), target, torch.get_default_dtype())
    if recipe is None:
        return NotImplemented
    operation, layout, casts, exact, tied = recipe
    if tied and sum([_may_be_zero(each, layout.dtype) for each in given if isinstance(each, torch.Tensor)]) > 1:
        if not has_ordinary_ties() or (written is not None and layout_of(written)._replace(offset=0) != layout):
            return NotImplemented
        layouts = tuple([each for each in described if isinstance(each, Layout)])
        values.append(later_wins(operation, layouts, layout, user_line()))
        operation, casts = tied, (*[None if own.dtype is layout.dtype else cast(layout.dtype) for own in layouts], None)
    result = combined(operation, values, layout, casts)
    if not (exact or tied or all(map(is_exact_power, result.contents.blocks))):
        return NotImplemented
    if written is None:
        return new(result)
    if not out_parameters(operator) or any(written is argument for argument in given):
        check_fits(result.shape, written.shape)
    else:
        fit_output(written, result.layout)
    for argument in given:
        check_overlap(operator, written, argument)
    return assign(operator, written, result)


def _may_be_zero(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return isinstance(tensor, RegionTensor) or not tensor.to(dtype).all()


def combined(operation: Operation, values: list[Value], layout: Layout, casts: tuple[Operation | None, ...]) -> Value:
    """`operation` of `values`, each broadcast and cast, in a new storage with `layout`."""
    operands = []
    for (own, contents), to in zip(values, casts):
        blocks = Value(broadcast(own, layout.shape), contents).blocks_at(layout.strides)
        operands.append(then(blocks, to) if to else blocks)
    return dense(layout, elementwise(operation, operands, prod(layout.shape)))


@lru_cache(CACHE_SIZE)
def _recipe(
    operator: OpOverload,
    described: tuple[Layout | _Scalar, ...],
    keyword_names: tuple[str, ...],
    target: tuple[OpOverload, torch.dtype] | None,
    default_dtype: torch.dtype,
) -> _Recipe | None:
    name, positional = operator_path(operator)[1], len(described) - len(keyword_names)
    layouts = [argument for argument in described if isinstance(argument, Layout)]
    if name in _UNEVEN_ON_BYTES and isinstance(last := described[-1], Layout):
        if last.dtype.is_floating_point and last.dtype.itemsize == 1 and prod(last.shape) > 1:
            return None
    slots = (Slot(index, not layout.shape) for index, layout in enumerate(layouts))
    template = [next(slots) if isinstance(argument, Layout) else argument.value for argument in described]
    named = dict(zip((*parameters(operator)[:positional], *keyword_names), template))
    function = BoundOperator(operator, template[:positional], dict(zip(keyword_names, template[positional:])))

    shape = broadcast_shape([layout.shape for layout in layouts])
    samples = [sample(layout.dtype, (1,) if layout.shape else ()) for layout in layouts]
    dtype = common = function(*samples).dtype
    if target is not None:
        out = dict.fromkeys(out_parameters(target[0]), sample(target[1], (1,) if shape else ()))
        if out or samples[0].ndim or not shape:
            BoundOperator(target[0], function.arguments, {**function.keywords, **out})(*samples)
    given = map_arguments(lambda slot: samples[slot.index], Slot, named)
    if name in COMPARISONS:
        common = torch.result_type(*given.values())
    elif dtype == torch.bool and len(layouts) == 1:
        common = layouts[0].dtype
    exact = EXACT[name](given, common)
    has_ties = not exact and name in EXTREMES and bool(shape) and all(own.dtype.is_floating_point for own in layouts)
    if not (exact or has_ties or (name in POWERS and len(layouts) == 1)):
        return None
    if any(each.is_complex for each in [common, *[own.dtype for own in layouts]]):
        return None

    kept = [slot.index for parameter in _UNPROMOTED.get(name, ()) if isinstance(slot := named[parameter], Slot)]
    promoted = [index not in kept and layout.dtype != common for index, layout in enumerate(layouts)]
    # Kernels treat a lone element as a scalar, which they promote later and so round differently. Casting ahead
    # keeps a one-element tile from being taken for one, and keeps the default dtype at load time from mattering.
    no_floats = common.is_floating_point and not any(layout.dtype.is_floating_point for layout in layouts)
    casts = [
        cast(common) if wanted and (no_floats or prod(own.shape) != 1) else None
        for wanted, own in zip(promoted, layouts)
    ]
    operands = [copied(layout, common) if wanted else layout for wanted, layout in zip(promoted, layouts)]
    if name not in _SCALARS_ARE_PARAMETERS and not all(isinstance(argument, Slot) for argument in template[:2]):
        operands.append(row_major((), common))
    if name == "masked_fill" or operator is aten.pow.Scalar:
        layout = row_major(shape, dtype)
    elif name in ("ldexp", "nan_to_num") and layouts[0].shape == shape:
        layout = copied(layouts[0], dtype)
    else:
        layout = iterated(operands[:: -1 if name == "rsub" else 1], dtype)
    on_tiles = partial(_ldexp, function) if name == "ldexp" else function if shape else partial(_as_tile, function)
    kind = Kind.SERIAL if operator.overloadpacket is aten.ldexp else Kind.ARITHMETIC
    details = tuple([argument.value for argument in described if isinstance(argument, _Scalar)])
    steps = [step for bound, step in _STEPS.items() if named.get(bound) is not None or bound == name]
    tied = Operation(name, partial(with_ties, steps), dtype) if has_ties else None
    return _Recipe(Operation(name, on_tiles, dtype, kind, details), layout, tuple(casts), exact, tied)


def _as_tile(function: BoundOperator, *tensors: torch.Tensor) -> torch.Tensor:
    """A later operation may take a view of a 0-d result, and promotion must then see a dimension."""
    return function(*tensors).reshape(1)  # type: ignore[no-any-return]


def _ldexp(function: BoundOperator, mantissa: torch.Tensor, exponent: torch.Tensor) -> torch.Tensor:
    """It warns if it has to broadcast the mantissa itself."""
    return function(torch.broadcast_tensors(mantissa, exponent)[0], exponent)  # type: ignore[no-any-return]


@operator_rule(aten.frexp.Tensor)
def _frexp(operator: OpOverload, tensor: torch.Tensor) -> Any:
    value = captured(tensor)
    parts = [_frexp_part(index, part.dtype) for index, part in enumerate(operator(sample(value.dtype)))]
    return tuple([new(combined(part, [value], copied(value.layout, part.dtype), (None,))) for part in parts])


@cache
def _frexp_part(index: int, dtype: torch.dtype) -> Operation:
    return Operation("frexp", partial(nth, index, torch.frexp), dtype, Kind.SERIAL)
