"""The result of a reduction as blocks, so that a shard or a tile of it reads only the slices that it depends on."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from math import prod

import torch

from regiontensor.algebra.nest import CACHE_SIZE, Loop, Nest, coalesce, count, is_ordered, select, strided
from regiontensor.algebra.split import TooFragmented, check_size, divide, with_copy
from regiontensor.regions.blocks import Block, Contents, elementwise, then
from regiontensor.regions.deferred import Argument, Call
from regiontensor.regions.expressions import Expression
from regiontensor.regions.layout import Layout, Shape, reach, row_major
from regiontensor.regions.operations import BoundOperator, Kind, Operation
from regiontensor.regions.reductions import Reduce, Reducer
from regiontensor.regions.sources import Repeats, Source
from regiontensor.regions.values import transfer

LONGEST_SLICE = 1 << 16
"""Elements. A tile holds whole slices."""

_FARTHEST = 1 << 22
"""Elements from the first of a slice to its last. Beyond that, a tile would read a little of each of many pages."""

_MOST_COMBINED = 64
_MOST_READS = 16

Sliced = Callable[[Source, Repeats], Source]
"""Gives the same source for the same slices, so that equal reads can be told."""


def narrowed(call: Call, index: int, sliced: Sliced) -> Contents | None:
    """The storage of a result of the reduction `call`, whose operand is located. None if it must run whole."""
    assert call.reduction is not None
    dimensions, reducer = call.reduction.dimensions, call.reduction.reducers[index]
    [(layout, _, blocks)], result = call.arguments, call.results[index]
    size, slices = prod(result.shape), row_major(tuple([layout.shape[each] for each in dimensions]), layout.dtype)
    length = prod(slices.shape)
    in_any_order = reducer.in_any_order is not None and (
        reducer.in_order is None or not layout.dtype.is_floating_point or all(map(_has_no_sign, blocks))
    )
    is_row = all(layout.strides[each] == stride or own == 1 for each, own, stride in zip(dimensions, *slices[:2]))
    # With one result, eager divides the row among its threads.
    if not (in_any_order or (reducer.in_order and is_row and size > 1)) or layout.negative:
        return None
    if length > LONGEST_SLICE and size > 1:
        return None
    # The operand is laid out so that each slice lies in one run, and the runs lie in the order of the results.
    kept = [each for each in range(len(layout.shape)) if each not in dimensions]
    outer = result.strides if len(result.shape) == len(kept) else [result.strides[each] for each in kept]
    strides = dict(zip(dimensions, slices.strides)) | {each: stride * length for each, stride in zip(kept, outer)}
    view = transfer(layout, tuple([strides[each] for each in sorted(strides)]), 0)
    assert view is not None
    try:
        blocks = Contents(blocks, layout.offset + reach(layout), layout.dtype).read(view)
        if sum([count(block.nest) for block in blocks]) != size * length:  # the plan will say that some are unwritten
            return None
        reduce = partial(_reduction, call.name, reducer, not in_any_order, result.dtype)
        parts = [part for block in blocks for part in _parts(block, min(length, LONGEST_SLICE), reduce, sliced)]
        if size == 1 and (len(parts) > 1 or length > LONGEST_SLICE):
            return _in_two_steps(call, parts, reducer, result)
        if sum([count(part.nest) for part in parts]) == size:
            return Contents(parts, size, result.dtype)
        return _combined(parts, reducer, size, result.dtype) if in_any_order else None
    except TooFragmented:
        return None


def _has_no_sign(block: Block) -> bool:
    """Whether it gives magnitudes, among which there is no negative zero."""
    expression: Expression | None = block.expression
    while expression and expression.operation.kind is Kind.CAST and expression.operation.dtype.is_floating_point:
        expression = expression.operands[0].expression
    function = expression and expression.operation.function
    return isinstance(function, BoundOperator) and function.operator is torch.ops.aten.abs.default


def _parts(block: Block, length: int, reduce: Callable[[Shape], Operation], sliced: Sliced) -> Iterator[Block]:
    """Blocks that each reduce the part that `block` has of some runs of `length` addresses."""
    check_size(len(block.sources), _MOST_READS)
    for nest, inner in _split(block.nest, length):
        loops = [tuple([(each.length, each.steps[1 + read]) for each in inner]) for read in range(len(block.sources))]
        sources = tuple([sliced(source, source.slices + own) for source, own in zip(block.sources, loops)])
        for source in sources:
            check_size(prod([each for each, step in source.slices if step]), LONGEST_SLICE)
            check_size(sum([(each - 1) * abs(step) for each, step in source.slices]), _FARTHEST)
        yield from then([Block(nest, sources, block.expression)], reduce(tuple([each.length for each in inner])))


@lru_cache(CACHE_SIZE)
def _split(nest: Nest, length: int) -> list[tuple[Nest, list[Loop]]]:
    """For each piece: the loops that lead from run to run, with the number of the run in column 0, and the others."""
    found, width = [], len(nest.starts)
    for piece in divide(with_copy(nest, 0), length):
        starts, loops = coalesce(piece)
        inner = [loop for loop in loops if not loop.steps[-2]] or [Loop(1, (0,) * width)]
        outer = Nest(starts, tuple([loop for loop in loops if loop.steps[-2]]))
        found.append((coalesce(select(outer, [-2, *range(1, width)])), inner))
        if not is_ordered(found[-1][0]):
            raise TooFragmented
    return found


@lru_cache(CACHE_SIZE)
def _reduction(name: str, reducer: Reducer, in_order: bool, dtype: torch.dtype, lengths: Shape) -> Operation:
    function = reducer.in_order if in_order else reducer.in_any_order
    assert function is not None
    return Operation(name, Reduce(function, lengths, in_order, dtype), dtype, Kind.REDUCTION)


@lru_cache(CACHE_SIZE)
def _combination(reducer: Reducer, dtype: torch.dtype) -> Operation:
    assert reducer.combine is not None
    return Operation(reducer.combine.__name__, reducer.combine, dtype)


def _combined(parts: list[Block], reducer: Reducer, size: int, dtype: torch.dtype) -> Contents:
    """For slices that lie in several blocks, as those at a padded edge do."""
    check_size(len(parts), _MOST_COMBINED)
    contents = Contents([], size, dtype)
    for part in parts:
        both = elementwise(_combination(reducer, dtype), [contents.blocks, [part]], size)
        for block in part, *both:
            contents = contents.write(select(block.nest, [0]), [block])
    return contents


def _in_two_steps(call: Call, parts: list[Block], reducer: Reducer, result: Layout) -> Contents:
    """For a whole tensor: a call that reduces the results of its parts, which are all that is held."""
    blocks, size = [], 0
    for nest, sources, expression in parts:
        shape = tuple([loop.length for loop in nest.loops])
        reads = [(start, [loop.steps[column] for loop in nest.loops]) for column, start in enumerate(nest.starts)]
        placed = strided(shape, (size, row_major(shape, result.dtype).strides), *reads[1:])
        blocks.append(Block(coalesce(placed), sources, expression))
        size += prod(shape)
    layout = row_major((size,), result.dtype)
    function = partial(_last_step, reducer, result.shape)
    layouts = [row_major(result.shape, result.dtype)]
    return Call(call.name, function, [Argument(layout, layout, blocks)], layouts, call.line).contents(0)


def _last_step(reducer: Reducer, shape: Shape, parts: torch.Tensor) -> list[torch.Tensor]:
    assert reducer.in_any_order is not None
    return [reducer.in_any_order(parts, dim=0).view(shape)]
