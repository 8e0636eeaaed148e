"""Making a test of a symbolic tensor's exact type take the branch that it takes in eager."""

import sys
from typing import Any

from regiontensor.compat import TensorType

_DISPATCHING = frozenset({"torch", "regiontensor"})
"""These keep sets of types to choose an implementation, so to them the classes must stay distinct."""


def _caller_dispatches() -> bool:
    """Whether the code that called our caller must be told the real class."""
    frame = sys._getframe(1).f_back
    return frame is None or str(frame.f_globals.get("__name__")).partition(".")[0] in _DISPATCHING


class EagerType(TensorType):
    """The metaclass of symbolic tensors. Such a class equals `_eager`, which the tensor would have in eager."""

    _eager: type

    def __eq__(cls, other: object) -> bool:
        return cls is other or (cls._eager is eager_type(other) and not _caller_dispatches())

    def __hash__(cls) -> int:
        return hash(cls._eager)

    @property
    def __name__(cls) -> str:  # type: ignore[override]
        return cls.__qualname__ if _caller_dispatches() else cls._eager.__name__


def eager_type(value: Any) -> Any:
    """The class that a class of symbolic tensors stands for. Any other value is returned as it is."""
    return value._eager if type(value) is EagerType else value


def _reported_class(tensor: Any) -> type:
    return type(tensor) if _caller_dispatches() else type(tensor)._eager


reported_class = property(_reported_class, vars(object)["__class__"].__set__)
"""The `__class__` of a symbolic tensor."""
