"""Elementwise operations that give the same bits on a tile as on the whole tensor, and so stay blocks."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import torch

from regiontensor.algebra.nest import CACHE_SIZE
from regiontensor.compat import OpOverload, operator_path, out_parameters, parameters, without_out
from regiontensor.regions.blocks import elementwise, then
from regiontensor.regions.expressions import Expression, evaluate, flatten
from regiontensor.regions.layout import CPU, Layout, broadcast, row_major
from regiontensor.regions.operations import BoundOperator, Kind, Operation, Slot, cast, map_arguments
from regiontensor.regions.values import Value, dense
from regiontensor.trace.rules.views import fit_output
from regiontensor.trace.rules.writes import assign, check_fits, check_overlap
from regiontensor.trace.strides import broadcast_shape, copied, iterated
from regiontensor.trace.tensor import new
from regiontensor.trace.wrapping import captured, sample

aten = torch.ops.aten

Condition = Callable[[dict[str, Any], torch.dtype], bool]
"""Takes samples of the arguments by name, and the dtype that the kernel computes in."""


def _always(arguments: dict[str, Any], dtype: torch.dtype) -> bool:
    return True


def _integers(arguments: dict[str, Any], dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point


def _unscaled(arguments: dict[str, Any], dtype: torch.dtype) -> bool:
    """Vector code fuses the multiplication by `alpha` with the addition, and scalar code does not."""
    return arguments.get("alpha", 1) == 1 or not dtype.is_floating_point


def _scalar_bounds(arguments: dict[str, Any], dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point or not any(torch.is_tensor(arguments.get(name)) for name in ("min", "max"))


def _whole_exponents(arguments: dict[str, Any], dtype: torch.dtype) -> bool:
    """Otherwise it goes through a general `pow`."""
    mantissa, exponent = arguments["self"], arguments["other"]
    return bool(mantissa.ndim and mantissa.is_floating_point() and not exponent.is_floating_point())


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor")
_BITS = ("bitwise_and", "bitwise_or", "bitwise_xor")
_SHIFTS = ("bitwise_left_shift", "bitwise_right_shift", "__lshift__", "__rshift__")
_UNARY = ("neg", "abs", "reciprocal", "exp", "log", "sqrt", "tanh", "sign", "floor", "ceil", "trunc", "isnan", "relu")
_CLAMPS = ("clamp", "clamp_min", "clamp_max")
EXACT: dict[str, Condition] = {
    **dict.fromkeys((*_COMPARISONS, *_BITS, *_SHIFTS, *_UNARY), _always),
    **dict.fromkeys(("mul", "where", "masked_fill", "bitwise_not", "logical_not"), _always),
    **dict.fromkeys(("add", "sub", "rsub"), _unscaled),
    # Which of 0.0 and -0.0 is the larger differs between vector and scalar code.
    **dict.fromkeys(("floor_divide", "remainder", "fmod", "maximum", "minimum"), _integers),
    **dict.fromkeys(_CLAMPS, _scalar_bounds),
    "div": lambda given, dtype: given.get("rounding_mode") is None or not dtype.is_floating_point,
    "round": lambda given, dtype: "decimals" not in given,
    "pow": lambda given, dtype: not torch.is_tensor(given["exponent"]) and given["exponent"] in (2, 3, 0.5),
    "exp2": lambda given, dtype: False,
    "ldexp": _whole_exponents,
}
"""By operator name: when its vector and scalar code agree. The tests try each on all kinds of value."""

_POWERS = ("exp2", "pow")
"""Microscaling formats store a scale as one byte of exponent, so these are worth trying on each of its values."""

_UNEVEN_ON_BYTES = ("abs", "mul")
"""On floats of one byte, only the scalar code of `abs` clears the sign of -0.0, and `mul` refuses a lone element."""

_SCALARS_ARE_PARAMETERS = (*_CLAMPS, "pow")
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
    result = combined(recipe.operation, values, recipe.layout, recipe.casts)
    if not recipe.exact and not all(
        _agrees_on_every_byte(b.expression, *[s.dtype for s in b.sources]) for b in result.contents.blocks
    ):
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
    if name in _COMPARISONS:
        common = torch.result_type(*given.values())
    elif dtype == torch.bool and len(layouts) == 1:
        common = layouts[0].dtype
    exact = EXACT[name](given, common)
    if not (exact or (name in _POWERS and len(layouts) == 1)) or any(
        x.is_complex for x in [common, *[own.dtype for own in layouts]]
    ):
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
    elif name == "ldexp" and layouts[0].shape == shape:
        layout = copied(layouts[0], dtype)
    else:
        layout = iterated(operands[:: -1 if name == "rsub" else 1], dtype)
    on_tiles = partial(_ldexp, function) if name == "ldexp" else function if shape else partial(_as_tile, function)
    detail = ", ".join([argument.text for argument in described if isinstance(argument, _Scalar)])
    kind = Kind.SERIAL if operator.overloadpacket is aten.ldexp else Kind.ARITHMETIC
    return _Recipe(Operation(name, on_tiles, dtype, kind, detail), layout, tuple(casts), exact)


def _as_tile(function: BoundOperator, *tensors: torch.Tensor) -> torch.Tensor:
    """A later operation may take a view of a 0-d result, and promotion must then see a dimension."""
    return function(*tensors).reshape(1)  # type: ignore[no-any-return]


def _ldexp(function: BoundOperator, mantissa: torch.Tensor, exponent: torch.Tensor) -> torch.Tensor:
    """It warns if it has to broadcast the mantissa itself."""
    return function(torch.broadcast_tensors(mantissa, exponent)[0], exponent)  # type: ignore[no-any-return]


@lru_cache(1024)
def _agrees_on_every_byte(expression: Expression, *reads: torch.dtype) -> bool:
    """Whether `expression` is of one byte, and its last operation gives the same in vector and in scalar code."""
    if len(reads) != 1 or reads[0].itemsize > 1:
        return False
    *earlier, (last, (operand,)) = flatten(expression, 1)
    every_byte = torch.arange(256, dtype=torch.uint8, device=CPU).view(reads[0])
    try:
        values = evaluate(earlier, [every_byte])[operand].expand(256).contiguous()
        vector, scalar = last.function(values), torch.cat([last.function(value) for value in values.split(1)])
    except (IndexError, RuntimeError):  # a byte that is no valid index or divisor, or a 0-d operand
        return False
    return torch.equal(vector.view(torch.uint8), scalar.view(torch.uint8))
