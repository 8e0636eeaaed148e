"""When an elementwise operation gives the same bits in torch's vector code as in its scalar code.

Which of the two computes an element depends on its position, and a tile does not keep that.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from regiontensor.algebra.nest import CACHE_SIZE
from regiontensor.regions.blocks import Block
from regiontensor.regions.deferred import Call
from regiontensor.regions.expressions import Expression, evaluate, flatten
from regiontensor.regions.layout import CPU, Layout, reach, row_major
from regiontensor.regions.operations import BoundOperator, Kind, Operation, constant
from regiontensor.regions.values import Value, filled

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


COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor")
_BITS = ("bitwise_and", "bitwise_or", "bitwise_xor")
_SHIFTS = ("bitwise_left_shift", "bitwise_right_shift", "__lshift__", "__rshift__")
_UNARY = ("neg", "abs", "reciprocal", "exp", "log", "log2", "sqrt", "tanh", "sign", "floor", "ceil", "trunc")
CLAMPS = ("clamp", "clamp_min", "clamp_max")
EXACT: dict[str, Condition] = {
    **dict.fromkeys((*COMPARISONS, *_BITS, *_SHIFTS, *_UNARY), _always),
    **dict.fromkeys(("mul", "where", "masked_fill", "bitwise_not", "logical_not"), _always),
    **dict.fromkeys(("isnan", "nan_to_num", "relu", "signbit", "copysign"), _always),
    **dict.fromkeys(("add", "sub", "rsub"), _unscaled),
    # Which of 0.0 and -0.0 is the larger differs between vector and scalar code.
    **dict.fromkeys(("floor_divide", "remainder", "fmod", "maximum", "minimum"), _integers),
    **dict.fromkeys(CLAMPS, _scalar_bounds),
    "div": lambda given, dtype: given.get("rounding_mode") is None or not dtype.is_floating_point,
    "round": lambda given, dtype: "decimals" not in given,
    "pow": lambda given, dtype: not torch.is_tensor(given["exponent"]) and given["exponent"] in (2, 3, 0.5),
    "exp2": lambda given, dtype: False,
    "ldexp": _whole_exponents,
}
"""By operator name: when its vector and scalar code agree. The tests try each on all kinds of value."""

POWERS = ("exp2", "pow")
"""Microscaling formats scale by powers of two, so it is worth asking which values these are given."""

EXTREMES = ("maximum", "minimum", *CLAMPS)
"""Between tensors of floats, these are exact but for which of two zeros they choose."""

_ROUNDINGS = ("floor", "ceil", "trunc", "round")
_KEEP_WHOLE = ("add", "sub", "rsub", "mul", "neg", "abs", "where", "masked_fill", "to", *EXTREMES)


def is_exact_power(block: Block) -> bool:
    """Whether the last operation of `block`, one of `POWERS`, is exact on all that it can be given."""
    dtypes = [source.dtype for source in block.sources]
    return _is_whole_power_of_two(block.expression, *dtypes) or _agrees_on_every_byte(block.expression, *dtypes)


@lru_cache(1024)
def _is_whole_power_of_two(expression: Expression, *reads: torch.dtype) -> bool:
    *earlier, (last, (operand,)) = flatten(expression, len(reads))
    whole = [not dtype.is_floating_point for dtype in reads]
    for operation, inputs in earlier:
        if not operation.dtype.is_floating_point or operation.name in _ROUNDINGS:
            whole.append(True)
        else:
            keeps = operation.kind is Kind.CONSTANT or (operation.name in _KEEP_WHOLE and operation.dtype.itemsize > 1)
            numbers = [operation.function().item()] if operation.kind is Kind.CONSTANT else operation.details
            whole.append(keeps and all(whole[each] for each in inputs) and not any(map(_is_fraction, numbers)))
    takes_exponent = isinstance(last.function, BoundOperator) and last.function.arguments[0] == 2
    return whole[operand] and (last.name == "exp2" or takes_exponent)


def _is_fraction(number: object) -> bool:
    return isinstance(number, float) and not number.is_integer()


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


def has_ordinary_ties() -> bool:
    """Whether vector code gives the later of two equal operands, as on x86. Scalar code gives the earlier."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@lru_cache(CACHE_SIZE)
def later_wins(probe: Operation, operands: tuple[Layout, ...], result: Layout, line: str) -> Value:
    """Where `probe`, one of `EXTREMES`, chooses the later of two zeros. It asks eager, and reads nothing."""
    zeros = [torch.tensor(-0.0 if n else 0.0, dtype=each.dtype, device=CPU) for n, each in enumerate(operands)]
    arguments = [
        Value(layout, filled(row_major((reach(layout),), layout.dtype), constant(zero)).contents).as_argument()
        for layout, zero in zip(operands, zeros)
    ]
    signs = result._replace(dtype=torch.bool)
    return Value(signs, Call(probe.name, partial(_signs, probe.function), arguments, [signs], line).contents(0))


def _signs(function: Callable[..., torch.Tensor], *zeros: torch.Tensor) -> list[torch.Tensor]:
    return [function(*zeros).signbit()]


def with_ties(
    steps: Sequence[Callable[..., torch.Tensor]], result: torch.Tensor, *others: torch.Tensor
) -> torch.Tensor:
    """Takes the maximum or minimum with each of `others` in turn, but for the last, which is `later_wins`."""
    for step, bound in zip(steps, others):
        result = torch.where(result == bound, torch.where(others[-1], bound, result), step(result, bound))
    return result
