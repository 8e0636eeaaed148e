"""Torch calls kept for later: everything but their tensors is bound."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, partial, reduce
from typing import Any

import torch

from regiontensor.compat import OpOverload, operator_path, out_parameters, structured_out


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a tensor among bound arguments."""

    index: int
    zero_dimensional: bool = False
    """Tiles have dimensions, but promotion and rounding depend on which operands had none."""


def map_arguments(function: Callable[[Any], Any], kind: type, arguments: Any) -> Any:
    """`arguments`, with `function` applied to each `kind` in its lists, tuples and dicts."""
    if isinstance(arguments, kind):
        return function(arguments)
    if isinstance(arguments, (list, tuple)):
        mapped = [map_arguments(function, kind, argument) for argument in arguments]
        return mapped if isinstance(arguments, list) else tuple(mapped)
    if isinstance(arguments, dict):
        return {name: map_arguments(function, kind, argument) for name, argument in arguments.items()}
    return arguments


def tensors_in(*arguments: Any) -> list[torch.Tensor]:
    """The tensors of `arguments`, in the order that `map_arguments` visits them."""
    found: list[torch.Tensor] = []
    for argument in arguments:
        if isinstance(argument, (list, tuple, dict)):
            found += tensors_in(*(argument.values() if isinstance(argument, dict) else argument))
        elif isinstance(argument, torch.Tensor):
            found.append(argument)
    return found


@dataclass(slots=True)
class BoundOperator:
    """A torch function, to be called with the tensors that fill its slots."""

    operator: Callable[..., Any]
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]

    def __call__(self, *tensors: torch.Tensor) -> Any:
        def fill(slot: Slot) -> torch.Tensor:
            return tensors[slot.index].reshape(()) if slot.zero_dimensional else tensors[slot.index]

        return self.operator(*map_arguments(fill, Slot, self.arguments), **map_arguments(fill, Slot, self.keywords))

    def with_out(self, first: int) -> "BoundOperator | None":
        """The same kernel, writing its results to the tensors from slot `first` on, if torch has that form of it."""
        operator = structured_out(self.operator) if isinstance(self.operator, OpOverload) else None
        if operator is None:
            return None
        outs = {name: Slot(index) for index, name in enumerate(out_parameters(operator), first)}
        return BoundOperator(operator, self.arguments, {**self.keywords, **outs})

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.operator, OpOverload):
            return _rebind, (operator_path(self.operator), self.arguments, self.keywords)
        return BoundOperator, (self.operator, self.arguments, self.keywords)


def _rebind(path: tuple[str, ...], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> BoundOperator:
    operator: Any = reduce(getattr, path, torch.ops)
    return BoundOperator(operator, arguments, keywords)


class Kind(Enum):
    """What plans and inverses need to know of an operation."""

    ARITHMETIC = auto()
    SERIAL = auto()  # torch runs it an element at a time
    CAST = auto()
    BITCAST = auto()
    RESIZE = auto()  # a bitcast that changes the size of elements
    CONSTANT = auto()
    REDUCTION = auto()  # over the slices that its reads take
    SELECTION = auto()  # from the slices that the reads of its first operand take
    CHECK = auto()  # it gives its operand, or raises


@dataclass(eq=False, slots=True)
class Operation:
    """An elementwise function that gives the same bits on a tile as on the whole tensor."""

    name: str
    function: Callable[..., torch.Tensor]
    dtype: torch.dtype
    kind: Kind = Kind.ARITHMETIC
    details: tuple[object, ...] = ()
    """Its arguments that are not tensors."""

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.details))})" if self.details else self.name


@cache
def cast(dtype: torch.dtype) -> Operation:
    return Operation("to", partial(torch.Tensor.to, dtype=dtype), dtype, Kind.CAST, (dtype,))


@cache
def bitcast(dtype: torch.dtype) -> Operation:
    return Operation("view", partial(_bitcast, dtype), dtype, Kind.BITCAST, (dtype,))


@cache
def part(dtype: torch.dtype, index: int) -> Operation:
    """One of the narrower elements that make up an element."""
    return Operation("part", partial(_part, dtype, index), dtype, Kind.RESIZE)


@cache
def pack(dtype: torch.dtype) -> Operation:
    """The wider element that its operands make up."""
    return Operation("pack", partial(_pack, dtype), dtype, Kind.RESIZE)


@cache
def conjugate(dtype: torch.dtype) -> Operation:
    return Operation("conj", torch.conj_physical, dtype)


@cache
def negate(dtype: torch.dtype) -> Operation:
    return Operation("neg", torch.neg, dtype)


def constant(value: torch.Tensor) -> Operation:
    """The one element of the real tensor `value`, which nobody may change afterwards."""
    return Operation("constant", partial(torch.reshape, value, (1,)), value.dtype, Kind.CONSTANT)


def lookup(table: torch.Tensor) -> Operation:
    """`table[x]` for a real table of one dimension, which nobody may change afterwards."""
    return Operation("lookup", partial(_lookup, table), table.dtype, Kind.SERIAL)


def nth(index: int, function: Callable[..., Sequence[torch.Tensor]], *arguments: Any, **keywords: Any) -> torch.Tensor:
    """One of the results of `function`."""
    return function(*arguments, **keywords)[index]


def _bitcast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(dtype)


def _part(dtype: torch.dtype, index: int, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.unsqueeze(-1).view(dtype).select(-1, index)


def _pack(dtype: torch.dtype, *tensors: torch.Tensor) -> torch.Tensor:
    return torch.stack(torch.broadcast_tensors(*tensors), -1).contiguous().view(dtype).squeeze(-1)


def _lookup(table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return table[index]
