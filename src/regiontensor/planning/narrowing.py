"""The result of a reduction or a selection as blocks, so that a tile reads only the slices that it depends on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import prod

import torch

from regiontensor.algebra.nest import CACHE_SIZE, Loop, Nest, coalesce, count, is_ordered, select, strided
from regiontensor.algebra.split import TooFragmented, check_size, divide, with_copy
from regiontensor.regions.blocks import Block, Contents, elementwise, then
from regiontensor.regions.deferred import Argument, Call
from regiontensor.regions.expressions import Expression, Operand, apply
from regiontensor.regions.layout import CPU, Layout, Shape, broadcast, reach, row_major, with_layout
from regiontensor.regions.operations import Kind, Operation, cast
from regiontensor.regions.reductions import Reduce, Reducer, Reduction, Select, Selection, largest_magnitude
from regiontensor.regions.sources import Repeats, Source
from regiontensor.regions.values import Value, of_real, transfer

LONGEST_SLICE = 1 << 16
"""Elements. A tile holds whole slices."""

_FARTHEST = 1 << 22
"""Elements from the first of a slice to its last. Beyond that, a tile would read a little of each of many pages."""

_WIDEN = cast(torch.float32)
_VECTOR_OF_HALVES = 64
"""Torch reduces a shorter slice of two-byte elements in scalar code."""

_MOST_COMBINED = 64
_MOST_READS = 16

Sliced = Callable[[Source, Repeats], Source]
"""Gives the same source for the same slices, so that equal reads can be told."""

Whole = Callable[[], torch.Tensor]
"""Computes a result from whole operands, in the rare case that their slices cannot decide."""


def narrowed(call: Call, index: int, sliced: Sliced, whole: Whole | None) -> Contents | None:
    """The storage of a result of `call`, whose operands are located. None if it must run whole."""
    try:
        if isinstance(call.slicing, Selection):
            return _selected(call, call.slicing, index, sliced)
        return call.slicing and _reduced(call, call.slicing, index, sliced, whole)
    except TooFragmented:
        return None


def _reduced(call: Call, reduction: Reduction, index: int, sliced: Sliced, whole: Whole | None) -> Contents | None:
    dimensions, reducer = reduction.dimensions, reduction.reducers[index]
    [(layout, _, blocks)], result = call.arguments, call.results[index]
    size, slices = prod(result.shape), row_major(tuple([layout.shape[each] for each in dimensions]), layout.dtype)
    length, value = prod(slices.shape), _value(call.arguments[0])
    magnitudes = [_magnitudes(expression, *[each.dtype for each in sources]) for _, sources, expression in blocks]
    is_magnitude = reducer.in_order is not None and layout.dtype.is_floating_point and all(magnitudes)
    may_tie = reducer.in_order is not None and layout.dtype.is_floating_point and not is_magnitude
    if is_magnitude and length >= _VECTOR_OF_HALVES:
        blocks = [block._replace(expression=each) for block, each in zip(blocks, magnitudes)]
        value = _value(call.arguments[0]._replace(blocks=blocks))
    in_any_order = reducer.in_any_order is not None and (not may_tie or size == 1)
    is_row = all(layout.strides[each] == stride or own == 1 for each, own, stride in zip(dimensions, *slices[:2]))
    # With one result, eager divides the row among its threads.
    if not (in_any_order or (reducer.in_order and is_row and size > 1)) or (length > LONGEST_SLICE and size > 1):
        return None
    if size == 1 and may_tie and (length <= LONGEST_SLICE or whole is None):
        return None
    outer = list(result.strides)
    for each in dimensions if len(outer) < len(layout.shape) else ():
        outer.insert(each, 0)
    if size == 1 and length > LONGEST_SLICE:  # any order will do, so it is that of the sources
        elements = _written(value, row_major(layout.shape, layout.dtype).strides)
        value, dimensions, outer = _value(_packed(elements, layout.dtype)), (0,), [0]
    reduce = partial(_reduction, call.name, reducer, not in_any_order, is_magnitude, result.dtype)
    pieces = _slices(value, dimensions, outer, sliced)
    parts = [part for block, lengths in pieces for part in then([block], reduce(lengths))]
    if size == 1 and (len(parts) > 1 or length > LONGEST_SLICE):
        return _in_two_steps(call, parts, reducer, result, whole if may_tie else None)
    if sum([count(part.nest) for part in parts]) == size:
        return Contents(parts, size, result.dtype)
    if in_any_order and len(parts) > _MOST_COMBINED:
        return _combined_by_call(call, parts, reducer, result)
    return _combined(parts, reducer, size, result.dtype) if in_any_order else None


def _selected(call: Call, selection: Selection, index: int, sliced: Sliced) -> Contents | None:
    values, result = list(map(_value, call.arguments)), call.results[index]
    operand = values.pop(selection.operand)
    dimension, length = selection.dimension % len(result.shape), operand.shape[selection.dimension]
    if length > LONGEST_SLICE:
        return None
    # An index may be smaller than what it gathers from, and one row of edges may serve all values.
    shape = (*result.shape[:dimension], 1, *result.shape[dimension + 1 :])
    slices = row_major(shape if len(operand.shape) > 1 else (1,), result.dtype)
    own = dimension if len(operand.shape) > 1 else 0
    operand = operand.box([0] * len(slices.shape), (*slices.shape[:own], length, *slices.shape[own + 1 :]))
    pieces = _slices(operand, (own,), slices.strides, sliced)
    if sum([count(block.nest) for block, _ in pieces]) != prod(slices.shape):
        return None
    if not values:
        positions = torch.arange(result.shape[dimension], device=CPU).view(-1, *[1] * (len(shape) - 1 - dimension))
        values.append(of_real(positions.expand(result.shape), copy=False))
    size, blocks = prod(result.shape), list[Block]()
    others = _written(values[0], result.strides)
    for block, lengths in pieces:
        spread = Value(broadcast(slices, result.shape), Contents([block], prod(slices.shape), result.dtype))
        operation = _selection(call.name, Select(selection.functions[index], lengths), selection.dtype or result.dtype)
        blocks += elementwise(operation, [spread.contents.read(_view(spread, result.strides)), others], size)
    return Contents(then(blocks, cast(result.dtype)) if selection.dtype else blocks, size, result.dtype)


def _value(argument: Argument) -> Value:
    layout = argument.layout
    return Value(layout, Contents(argument.blocks, layout.offset + reach(layout), layout.dtype))


def _view(value: Value, strides: Shape) -> Nest:
    view = transfer(value.layout, strides, 0)
    assert view is not None
    return view


def _written(value: Value, strides: Shape) -> list[Block]:
    """Like `blocks_at`, but it adds no call. A whole call is left to say that some elements were never written."""
    blocks = value.contents.read(_view(value, strides))
    if value.layout.negative or sum([count(block.nest) for block in blocks]) != prod(value.shape):
        raise TooFragmented
    return blocks


def _slices(value: Value, dimensions: Shape, outer: Sequence[int], sliced: Sliced) -> list[tuple[Block, Shape]]:
    """Blocks that give a slice along `dimensions`, or a part of one, at each address by the strides `outer`."""
    slices = row_major(tuple([value.shape[each] for each in dimensions]), value.dtype)
    length, inner = prod(slices.shape), dict(zip(dimensions, slices.strides))
    # The operand is laid out so that each slice lies in one run, and the runs lie in the order of the results.
    blocks = _written(value, tuple([inner.get(each, stride * length) for each, stride in enumerate(outer)]))
    return [part for block in blocks for part in _parts(block, min(length, LONGEST_SLICE), sliced)]


def _before_widening(operand: Operand, dtypes: Sequence[torch.dtype]) -> Operand:
    """What `operand` is a cast of, if that is from a float of two bytes to one of four, or else itself."""
    inner = _first_operand(operand) if operand.expression and operand.expression.operation is _WIDEN else operand
    return inner if _dtype(inner, dtypes) in (torch.float16, torch.bfloat16) else operand


def _first_operand(operand: Operand) -> Operand:
    assert operand.expression is not None
    expression, reads = operand.expression.operands[0]
    return Operand(expression, tuple([operand.reads[read] for read in reads]))


def _dtype(operand: Operand, dtypes: Sequence[torch.dtype]) -> torch.dtype:
    return operand.expression.operation.dtype if operand.expression else dtypes[operand.reads[0]]


@lru_cache(CACHE_SIZE)
def _magnitudes(expression: Expression | None, *dtypes: torch.dtype) -> Expression | None:
    """If it gives magnitudes, among which there is no negative zero: the same, but not widened, which is faster."""
    outer = _before_widening(Operand(expression, tuple(range(len(dtypes)))), dtypes)
    if not outer.expression or outer.expression.operation.name != "abs":
        return None
    signed = _before_widening(_first_operand(outer), dtypes)
    return apply(replace(outer.expression.operation, dtype=_dtype(signed, dtypes)), (signed,))


def _parts(block: Block, length: int, sliced: Sliced) -> Iterator[tuple[Block, Shape]]:
    """The part that `block` has of each run of `length` addresses, with the shape of that part."""
    check_size(len(block.sources), _MOST_READS)
    for nest, inner in _split(block.nest, length):
        loops = [tuple([(each.length, each.steps[1 + read]) for each in inner]) for read in range(len(block.sources))]
        sources = tuple([sliced(source, source.slices + own) for source, own in zip(block.sources, loops)])
        for source in sources:
            check_size(prod([each for each, step in source.slices if step]), LONGEST_SLICE)
            check_size(sum([(each - 1) * abs(step) for each, step in source.slices]), _FARTHEST)
        yield Block(nest, sources, block.expression), tuple([each.length for each in inner])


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
def _reduction(
    name: str, reducer: Reducer, in_order: bool, is_magnitude: bool, dtype: torch.dtype, lengths: Shape
) -> Operation:
    function = reducer.in_order if in_order else reducer.in_any_order
    assert function is not None
    if is_magnitude and function is torch.amax:
        function = largest_magnitude
    return Operation(name, Reduce(function, lengths, in_order, dtype), dtype, Kind.REDUCTION)


@lru_cache(CACHE_SIZE)
def _selection(name: str, select: Select, dtype: torch.dtype) -> Operation:
    return Operation(name, select, dtype, Kind.SELECTION)


@lru_cache(CACHE_SIZE)
def _combination(reducer: Reducer, dtype: torch.dtype) -> Operation:
    assert reducer.combine is not None
    return Operation(reducer.combine.__name__, reducer.combine, dtype)


def _combined(parts: list[Block], reducer: Reducer, size: int, dtype: torch.dtype) -> Contents:
    """For slices that lie in several blocks, as those at a padded edge do."""
    contents = Contents([], size, dtype)
    for part in parts:
        both = elementwise(_combination(reducer, dtype), [contents.blocks, [part]], size)
        for block in part, *both:
            contents = contents.write(select(block.nest, [0]), [block])
    return contents


def _combined_by_call(call: Call, parts: list[Block], reducer: Reducer, result: Layout) -> Contents:
    """For slices that lie in very many blocks, as they do across the shards of a large job."""
    places = [select(_as_stored(part.nest), [0]) for part in parts]
    function = partial(_combine, reducer, places, result)
    return Call(call.name, function, [_packed(parts, result.dtype)], [result], call.line).contents(0)


def _combine(reducer: Reducer, places: list[Nest], layout: Layout, parts: torch.Tensor) -> list[torch.Tensor]:
    assert reducer.combine is not None
    result = parts.new_empty(prod(layout.shape))
    is_set = torch.zeros_like(result, dtype=torch.bool)
    for (starts, loops), part in zip(places, parts.split(list(map(count, places)))):
        view = [loop.length for loop in loops], [loop.steps[0] for loop in loops], starts[0]
        old, was_set, new = result.as_strided(*view), is_set.as_strided(*view), part.view(view[0])
        old.copy_(torch.where(was_set, reducer.combine(old, new), new))
        was_set.fill_(True)
    return [with_layout(result, layout)]


def _as_stored(nest: Nest) -> Nest:
    return Nest(nest.starts, tuple(sorted(nest.loops, key=lambda loop: -max(map(abs, loop.steps[1:]), default=0))))


def _packed(parts: list[Block], dtype: torch.dtype) -> Argument:
    """All their elements in one row, each block's in the order that they are stored in."""
    blocks, size = [], 0
    for nest, sources, expression in parts:
        starts, loops = _as_stored(nest)
        shape = tuple([loop.length for loop in loops])
        reads = [(start, [loop.steps[column] for loop in loops]) for column, start in enumerate(starts)]
        placed = strided(shape, (size, row_major(shape, dtype).strides), *reads[1:])
        blocks.append(Block(coalesce(placed), sources, expression))
        size += prod(shape)
    return Argument(layout := row_major((size,), dtype), layout, blocks)


def _in_two_steps(call: Call, parts: list[Block], reducer: Reducer, result: Layout, whole: Whole | None) -> Contents:
    """For a whole tensor: a call that reduces the results of its parts, which are all that is held."""
    function = partial(_last_step, reducer, result.shape, whole)
    layouts = [row_major(result.shape, result.dtype)]
    return Call(call.name, function, [_packed(parts, result.dtype)], layouts, call.line).contents(0)


def _last_step(reducer: Reducer, shape: Shape, whole: Whole | None, parts: torch.Tensor) -> list[torch.Tensor]:
    """Only eager, on the `whole` tensor, can say which of two zeros is the larger."""
    assert reducer.in_any_order is not None
    result = reducer.in_any_order(parts, dim=0).to(parts.dtype).view(shape)
    return [whole() if whole and result == 0 else result]
