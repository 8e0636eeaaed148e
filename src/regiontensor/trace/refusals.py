"""Getting a refusal past torch's Python operators.

They turn any `TypeError` into `NotImplemented`. Python then does `x = x + y` for `x += y`, which leaves the aliases of
`x` stale, and answers `x == y` with False. The left operand may be real, so overriding our own operators is no cure.
"""

from regiontensor.errors import UnsupportedRegionOp

_BEHIND_OPERATORS = {
    *("add", "sub", "mul", "div", "floor_divide", "remainder", "pow", "matmul"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
}


class _WithoutTypeError(type):
    def mro(cls) -> list[type]:
        return [base for base in super().mro() if base is not TypeError]


class RefusedOperator(UnsupportedRegionOp, metaclass=_WithoutTypeError):
    """Caught as an `UnsupportedRegionOp`, but not as a `TypeError`."""


def may_be_operator(function: object) -> bool:
    """Whether a Python operator can be what called the torch `function`."""
    name = getattr(function, "__name__", "")
    return name.removesuffix("_") in _BEHIND_OPERATORS or (name.startswith("__") and "item" not in name)


def recast(refusal: UnsupportedRegionOp, kind: type[UnsupportedRegionOp]) -> UnsupportedRegionOp:
    return kind(*refusal.args).with_traceback(refusal.__traceback__)
