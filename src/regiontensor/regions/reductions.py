"""Reductions whose every result depends on one slice of the operand, and has the same bits when computed alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from regiontensor.regions.layout import Shape

aten = torch.ops.aten


class Reducer(NamedTuple):
    """How to get one result of a reduction. Each function takes a tensor and `dim`."""

    in_order: Callable[..., torch.Tensor] | None
    """For a slice that is one contiguous row, as eager's was. Which zero or which index wins depends on the order."""

    in_any_order: Callable[..., torch.Tensor] | None = None
    """For slices with at most one kind of zero."""

    combine: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None
    """Gives the result for two parts of such a slice from those of each."""


class Reduction(NamedTuple):
    dimensions: tuple[int, ...]
    reducers: Sequence[Reducer]


@dataclass(frozen=True, slots=True)
class Reduce:
    """Reduces the first dimensions of a tile, which have these `lengths` unless it does not vary along them."""

    function: Callable[..., torch.Tensor]
    lengths: Shape
    in_order: bool
    dtype: torch.dtype

    def __call__(self, tile: torch.Tensor) -> torch.Tensor:
        rank = len(self.lengths)
        tile = tile.expand(*self.lengths, *(tile.shape[rank:] or (1,)))
        if self.in_order:
            return self.function(tile.flatten(0, rank - 1).movedim(0, -1).contiguous(), dim=-1)
        return self.function(tile, dim=tuple(range(rank))).to(self.dtype)


def _nth(index: int, function: Callable[..., Sequence[torch.Tensor]], tile: torch.Tensor, dim: int) -> torch.Tensor:
    return function(tile, dim=dim)[index]


_LARGEST, _SMALLEST = Reducer(torch.amax, torch.amax, torch.maximum), Reducer(torch.amin, torch.amin, torch.minimum)
_REDUCERS: dict[Any, list[Reducer]] = {
    **{operator: [_LARGEST] for operator in (aten.amax.default, aten.max.default)},
    **{operator: [_SMALLEST] for operator in (aten.amin.default, aten.min.default)},
    **{getattr(aten.any, name): [Reducer(None, torch.any, torch.maximum)] for name in ("default", "dim", "dims")},
    **{getattr(aten.all, name): [Reducer(None, torch.all, torch.minimum)] for name in ("default", "dim", "dims")},
    **{operator: [Reducer(None, torch.sum, torch.add)] for operator in (aten.sum.default, aten.sum.dim_IntList)},
    aten.argmax.default: [Reducer(torch.argmax)],
    aten.argmin.default: [Reducer(torch.argmin)],
    aten.max.dim: [_LARGEST._replace(in_order=partial(_nth, 0, torch.max)), Reducer(partial(_nth, 1, torch.max))],
    aten.min.dim: [_SMALLEST._replace(in_order=partial(_nth, 0, torch.min)), Reducer(partial(_nth, 1, torch.min))],
    aten.aminmax.default: [
        _SMALLEST._replace(in_order=partial(_nth, 0, torch.aminmax)),
        _LARGEST._replace(in_order=partial(_nth, 1, torch.aminmax)),
    ],
}


def reduction_of(operator: Any, dim: Any, operand: torch.Tensor, result: torch.dtype) -> Reduction | None:
    """What a call of `operator` with this `dim` is, if it can be computed slice by slice."""
    if operator not in _REDUCERS or not operand.ndim or operand.dtype.is_complex or dim in ([], ()):
        return None
    is_sum = _REDUCERS[operator][0].combine is torch.add
    if is_sum and (operand.dtype.is_floating_point or result is not torch.int64):  # floats round otherwise in pieces
        return None
    dimensions = range(operand.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return Reduction(tuple(sorted([each % operand.ndim for each in dimensions])), _REDUCERS[operator])
