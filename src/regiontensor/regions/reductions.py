"""Operations whose every result depends on one slice of an operand, and has the same bits when computed alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from regiontensor.regions.layout import RAW, Shape
from regiontensor.regions.operations import BoundOperator, Slot, nth

aten = torch.ops.aten
_WRAPPING = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FEW_EDGES = 32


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


class Selection(NamedTuple):
    """Results that each depend on a slice of one operand, and on one element of the other or else on their position."""

    operand: int
    dimension: int
    functions: Sequence[Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]
    """For each result: it takes a matrix of slices, and one with as many rows of the others."""

    dtype: torch.dtype | None = None
    """What the functions give, if that is narrower than the results."""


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
            return self.function(tile.flatten(0, rank - 1).movedim(0, -1).contiguous(), dim=-1).to(self.dtype)
        return self.function(tile, dim=tuple(range(rank))).to(self.dtype)


@dataclass(frozen=True, slots=True)
class Select:
    """Like `Reduce`, for a function of a `Selection`."""

    function: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    lengths: Shape

    def __call__(self, tile: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
        rank = len(self.lengths)
        tile = tile.expand(*self.lengths, *(tile.shape[rank:] or (1,))).flatten(0, rank - 1).movedim(0, -1)
        others = others.expand(torch.broadcast_tensors(tile[..., 0], others)[0].shape)
        # The dimensions in which the slice stays the same become one, so that it is sorted only once.
        varying = [each for each in range(-others.ndim, 0) if -each < tile.ndim and tile.shape[each - 1] > 1]
        others = others.movedim(varying, first := list(range(len(varying))))
        slices = tile.reshape(-1, tile.shape[-1]).contiguous()
        results = self.function(slices, others.reshape(len(slices), -1).contiguous())
        return results.view(others.shape).movedim(first, varying)


def largest_magnitude(tile: torch.Tensor, dim: Shape) -> torch.Tensor:
    """Floats without a sign are ordered like their bits, with NaN last, and torch compares integers faster."""
    return tile.view(RAW[tile.itemsize]).amax(dim).view(tile.dtype)


def _gather(slices: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return slices.gather(1, index)


def _ranked(index: int, rank: BoundOperator, slices: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return _gather(rank(slices)[index], positions)


def _search(right: bool, edges: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    is_short = edges.dtype is values.dtype is torch.float32 and len(edges) == 1 and edges.numel() <= _FEW_EDGES
    if not (is_short and (edges[0, :-1] <= edges[0, 1:]).all()):
        return torch.searchsorted(edges, values, right=right, out_int32=True)
    # Torch searches for one element at a time. It compares in vector code, if the result is of floats too.
    counts, is_below = torch.full_like(values, edges.numel()), torch.empty_like(values)
    for edge in edges[0]:
        counts -= (torch.lt if right else torch.le)(values, edge, out=is_below)
    return counts.int()


_SEARCHES = [partial(_search, right) for right in (False, True)]
_LARGEST, _SMALLEST = Reducer(torch.amax, torch.amax, torch.maximum), Reducer(torch.amin, torch.amin, torch.minimum)
_REDUCERS: dict[Any, list[Reducer]] = {
    **{operator: [_LARGEST] for operator in (aten.amax.default, aten.max.default)},
    **{operator: [_SMALLEST] for operator in (aten.amin.default, aten.min.default)},
    **{getattr(aten.any, name): [Reducer(None, torch.any, torch.maximum)] for name in ("default", "dim", "dims")},
    **{getattr(aten.all, name): [Reducer(None, torch.all, torch.minimum)] for name in ("default", "dim", "dims")},
    **{operator: [Reducer(None, torch.sum, torch.add)] for operator in (aten.sum.default, aten.sum.dim_IntList)},
    aten.argmax.default: [Reducer(torch.argmax)],
    aten.argmin.default: [Reducer(torch.argmin)],
    aten.max.dim: [_LARGEST._replace(in_order=partial(nth, 0, torch.max)), Reducer(partial(nth, 1, torch.max))],
    aten.min.dim: [_SMALLEST._replace(in_order=partial(nth, 0, torch.min)), Reducer(partial(nth, 1, torch.min))],
    aten.aminmax.default: [
        _SMALLEST._replace(in_order=partial(nth, 0, torch.aminmax)),
        _LARGEST._replace(in_order=partial(nth, 1, torch.aminmax)),
    ],
}


def slicing_of(operator: Any, named: Mapping[str, Any], result: torch.dtype) -> Reduction | Selection | None:
    """How a call of `operator` with the `named` arguments can be computed slice by slice, if it can."""
    tensors = [each for each in named.values() if isinstance(each, torch.Tensor)]
    dim = named.get("dim")
    if not all(tensor.ndim and tensor.numel() and not tensor.is_complex() for tensor in tensors) or dim in ([], ()):
        return None
    if operator in _REDUCERS:
        is_sum = _REDUCERS[operator][0].combine is torch.add
        if is_sum and (tensors[0].is_floating_point() or result not in _WRAPPING):  # floats round otherwise in pieces
            return None
        dimensions = range(tensors[0].ndim) if dim is None else [dim] if isinstance(dim, int) else dim
        return Reduction(tuple(sorted([each % tensors[0].ndim for each in dimensions])), _REDUCERS[operator])
    dim = -1 if dim is None else dim
    if operator in (aten.sort.default, aten.sort.stable, aten.topk.default):
        if tensors[0].numel() == tensors[0].shape[dim]:  # a lone slice gets another algorithm, and there is no gain
            return None
        rank = BoundOperator(operator, [Slot(0)], {name: named[name] for name in named.keys() - {"self", "dim"}})
        return Selection(0, dim, [partial(_ranked, index, rank) for index in (0, 1)])
    if len(tensors) != 2 or tensors[0] is tensors[1]:
        return None
    if operator in (aten.bucketize.Tensor, aten.searchsorted.Tensor):
        is_right = bool(named.get("right")) or named.get("side") == "right"
        return Selection(int(operator is aten.bucketize.Tensor), -1, [_SEARCHES[is_right]], torch.int32)
    return Selection(0, dim, [_gather]) if operator is aten.gather.default else None
