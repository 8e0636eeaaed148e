"""Indexing by tensors: known indices become runs, and a symbolic index into a small table becomes a lookup."""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from regiontensor.algebra.compress import Addresses, compress
from regiontensor.algebra.nest import Loop, Nest, coalesce, combine, is_ordered, restrict, select, shift, span, strided
from regiontensor.algebra.split import PIECE_LIMIT, TooFragmented
from regiontensor.compat import OpOverload
from regiontensor.regions.blocks import Block
from regiontensor.regions.costs import READ, STEP
from regiontensor.regions.deferred import calls_of
from regiontensor.regions.layout import Layout, Shape, broadcast, is_writable, layout_of, row_major
from regiontensor.regions.ledger import note_kept
from regiontensor.regions.operations import lookup, tensors_in
from regiontensor.regions.rows import gathered
from regiontensor.regions.sources import Extent
from regiontensor.regions.values import Value, dense, of_real
from regiontensor.trace.looks import realized
from regiontensor.trace.rules.elementwise import combined
from regiontensor.trace.rules.joining import join, wrapped
from regiontensor.trace.rules.opaque import defer
from regiontensor.trace.rules.views import viewed
from regiontensor.trace.rules.writes import assign, check_fits
from regiontensor.trace.strides import broadcast_shape, iterated
from regiontensor.trace.tensor import RegionTensor, current, intercepted, new, operator_rule
from regiontensor.trace.wrapping import captured, sample

aten = torch.ops.aten

_FEW_RUNS, _FEW_WRITES = 64, 16
_CHANCE_RUN = 4
_SHORT_ROW = 16
_LARGEST_TABLE = 1 << 16
_MASKS, _INTEGERS = (torch.bool, torch.uint8), (torch.int64, torch.int32)


class _Selection(NamedTuple):
    """The view `rest`, moved along by each of `offsets`. Those come in the place of its dimension `position`."""

    rest: Layout
    position: int
    offsets: Addresses
    indices: dict[int, torch.Tensor]
    """Real integers, by the dimension that they index."""

    @property
    def shape(self) -> Shape:
        return torch.Size(self.around(self.rest.shape, self.offsets.shape))

    def around(self, outer: Sequence[int], inner: Sequence[int]) -> Shape:
        return (*outer[: self.position], *inner, *outer[self.position :])

    def row(self, count: int) -> tuple[Nest, int]:
        """The first of `count` selected rows, from its row-major address to `rest`, and the step to the next."""
        strides = list(row_major(self.around(self.rest.shape, (count,)), self.rest.dtype).strides)
        step = strides.pop(self.position)
        return strided(self.rest.shape, (0, strides), (self.rest.offset, self.rest.strides)), step

    def nests(self, offsets: Addresses, limit: int) -> list[Nest]:
        """Column 0 is the row-major address of an element selected by the flat `offsets`, and column 1 its own."""
        each, step = self.row(len(offsets))
        runs = [combine(run, [(step, 0), (0, 1)]) for run in compress(offsets, limit)]
        return [coalesce(shift(Nest(run.starts, run.loops + each.loops), 1, self.rest.offset)) for run in runs]


def _known(index: torch.Tensor) -> torch.Tensor | None:
    """The values of an index, unless reading them can be deferred. Those of a mask decide a shape, so they cannot."""
    if not isinstance(index, RegionTensor):
        return index
    return realized([current(index)])[0] if index.dtype in _MASKS or not index.sources() else None


def _select(layout: Layout, given: Sequence[torch.Tensor | None]) -> _Selection | None:
    indices: dict[int, torch.Tensor] = {}
    dimension = 0
    for index in given:
        if index is None:
            dimension += 1
            continue
        if index.dtype not in _MASKS + _INTEGERS:
            raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
        if (known := _known(index)) is None or (index.dtype in _MASKS and not index.ndim):
            return None
        if index.dtype in _MASKS and index.shape != layout.shape[dimension : dimension + index.ndim]:
            raise IndexError(f"The shape of the mask {list(index.shape)} does not match that of {list(layout.shape)}")
        for part in known.nonzero().unbind(1) if index.dtype in _MASKS else [known]:
            indices[dimension] = part
            dimension += 1
    if dimension > len(layout.shape):
        raise IndexError(f"too many indices for tensor of dimension {len(layout.shape)}")
    try:
        shape = broadcast_shape([index.shape for index in indices.values()])
    except RuntimeError as error:
        raise IndexError("shape mismatch: indexing tensors could not be broadcast together") from error
    # Eager checks an index only where it fetches an element, or where there are none to choose from.
    if 0 not in shape and (0 not in layout.shape or any(layout.shape[dimension] == 0 for dimension in indices)):
        offsets = np.asarray(reduce(np.add, [_offsets(layout, *indexed) for indexed in indices.items()]))
    else:
        offsets = np.zeros(shape, np.int64)
    kept = [dimension for dimension in range(len(layout.shape)) if dimension not in indices]
    rest = layout._replace(
        shape=tuple([layout.shape[d] for d in kept]), strides=tuple([layout.strides[d] for d in kept])
    )
    adjacent = max(indices) - min(indices) + 1 == len(indices)
    return _Selection(rest, min(indices) if adjacent else 0, offsets, indices)


def _offsets(layout: Layout, dimension: int, index: torch.Tensor) -> Addresses:
    size, array = layout.shape[dimension], index.numpy().astype(np.int64, copy=False)
    if (least := array.min()) < -size or array.max() >= size:
        outside = array[(array < -size) | (array >= size)]
        raise IndexError(f"index {outside[0]} is out of bounds for dimension {dimension} with size {size}")
    return (array % size if least < 0 else array) * layout.strides[dimension]


def _gather(value: Value, selection: _Selection) -> Value:
    """The selected elements, row-major."""
    layout, offsets = row_major(selection.shape, value.dtype), selection.offsets.ravel()
    if 0 in layout.shape:
        return dense(layout, [])
    with suppress(TooFragmented):
        return dense(layout, value.read(selection.nests(offsets, _FEW_RUNS)))
    rest = selection.rest
    if prod(layout.shape) > PIECE_LIMIT * _SHORT_ROW and prod(rest.shape[selection.position :]) < _SHORT_ROW:
        raise TooFragmented  # picking single elements from a file is slower than reading them all
    if (block := _by_table(value, selection)) is not None:
        return dense(layout, [block])
    return dense(layout, value.read(selection.nests(offsets, PIECE_LIMIT)))


def _by_table(value: Value, selection: _Selection) -> Block | None:
    """One block for all rows, if each is the same block of stored tensors, moved along."""
    offsets = selection.offsets.ravel()
    least = int(offsets.min())
    index = offsets - least
    index //= (step := int(np.gcd.reduce(index)))
    row, row_step = selection.row(len(offsets))
    # With a hole after each row, the loop over rows cannot merge with another.
    every_row = Loop(int(index.max()) + 1, (2 * len(span(row, 0)), step))
    blocks = value.read([coalesce(shift(Nest(row.starts, (every_row, *row.loops)), 1, least))])
    if len(blocks) != 1 or not all(type(source.origin) is Extent for source in blocks[0].sources):
        return None
    (starts, (outer, *loops)), sources, expression = blocks[0]
    if outer.length != every_row.length or outer.steps[0] != every_row.steps[0]:
        return None
    return gathered(Block(Nest(starts, tuple(loops)), sources, expression), (row_step, *outer.steps[1:]), index)


@operator_rule(aten.index.Tensor)
def _index(operator: OpOverload, tensor: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Any:
    layout = layout_of(tensor)
    if (selection := _select(layout, indices)) is None:
        return _look_up(tensor, indices)
    known = selection.indices
    result = _indexed(selection.rest, selection.position, [layout_of(index) for index in known.values()])
    try:
        return new(_gather(captured(tensor), selection).laid_out(result))
    except TooFragmented:
        # Without masks the shape is known, so the call can be deferred.
        return defer(operator, tensor, [known.get(dimension) for dimension in range(max(known) + 1)])


def _indexed(rest: Layout, position: int, indices: Sequence[Layout]) -> Layout:
    """Eager's kernel iterates over the dimensions that are kept, and over the indices reshaped to lie among them."""
    inner = broadcast_shape([index.shape for index in indices])

    def around(outer: Sequence[int], middle: Sequence[int]) -> Shape:
        return torch.Size((*outer[:position], *middle, *outer[position:]))

    operands = [Layout(around(rest.shape, inner), around(rest.strides, [0] * len(inner)), 0, rest.dtype)]
    for index in indices:
        operands.append(viewed(aten.view.default, broadcast(index, inner), around([1] * len(rest.shape), inner)))
    return iterated(operands, rest.dtype)


def _look_up(table: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Any:
    index = indices[0]
    if len(indices) > 1 or not isinstance(index, RegionTensor) or index.dtype not in _INTEGERS:
        return NotImplemented
    if table.ndim not in (1, 2) or not 0 < table.numel() <= min(_LARGEST_TABLE, _SHORT_ROW * table.shape[0]):
        return NotImplemented
    if isinstance(table, RegionTensor):
        if table.sources():
            return NotImplemented
        (table,) = realized([current(table)])
    result = _indexed(layout_of(table.detach()[0]), 0, [index._layout])
    each = row_major(index.shape, table.dtype) if table.ndim == 2 else result
    columns = table.detach().reshape(len(table), -1).unbind(1)
    found = [new(combined(lookup(column.clone()), [current(index)], each, (None,))) for column in columns]
    return new(current(join(aten.stack.default, found, -1)).laid_out(result)) if table.ndim == 2 else found[0]


@operator_rule(aten.index_select.default)
def _index_select(operator: OpOverload, tensor: torch.Tensor, dimension: int, index: torch.Tensor) -> Any:
    dimension = wrapped(dimension, tensor.ndim)
    if not tensor.ndim or index.ndim > 1 or index.dtype not in _INTEGERS or (known := _known(index)) is None:
        return NotImplemented
    # In torch, this would wake threads that then spin for milliseconds.
    if known.numel() and not 0 <= known.numpy().min() <= known.numpy().max() < tensor.shape[dimension]:
        raise IndexError("index out of range in self")
    selection = _select(layout_of(tensor), [*[None] * dimension, known.reshape(-1)])
    assert selection is not None
    return new(_gather(captured(tensor), selection))


def _lone_mask(tensor: RegionTensor, indices: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    """The only index, aligned with `tensor`, if it is a mask."""
    *skipped, mask = indices
    if mask is None or mask.dtype != torch.bool or any(index is not None for index in skipped):
        return None
    after = tensor.ndim - len(skipped) - mask.ndim
    if after < 0 or mask.shape != tensor.shape[len(skipped) : tensor.ndim - after]:
        return None
    return intercepted(mask.view, (*mask.shape, *[1] * after))  # type: ignore[no-any-return]


@operator_rule(aten.index_put_.default)
def _index_put(
    operator: OpOverload,
    tensor: RegionTensor,
    indices: Sequence[torch.Tensor | None],
    values: torch.Tensor,
    accumulate: bool = False,
) -> Any:
    target = current(tensor)
    if accumulate or not is_writable(target.layout):
        return NotImplemented
    if values.dtype != tensor.dtype:
        raise RuntimeError(
            f"Index put requires the source and destination dtypes match, got {tensor.dtype} and {values.dtype}."
        )
    aliased = isinstance(values, RegionTensor) and values._storage is tensor._storage
    if not values.ndim and (mask := _lone_mask(tensor, indices)) is not None:
        # A known mask is better converted to runs, since what they overwrite is then never read.
        if aliased or (isinstance(mask, RegionTensor) and (mask.sources() or calls_of(current(mask).blocks))):
            return intercepted(tensor.masked_fill_, new(captured(mask)), new(captured(values)))
    if aliased or (selection := _select(target.layout, indices)) is None:
        return NotImplemented
    check_fits(values.shape, selection.shape)
    if 0 in selection.shape:
        return tensor
    # In rising order the destinations compress well. Of repeated ones the last wins, as in eager.
    flat = selection.offsets.ravel()
    offsets, from_end = np.unique(flat[::-1], return_index=True)
    # A run cuts the blocks around it, and with them the reads of every row that it crosses.
    each = 16 * STEP + READ * prod(selection.rest.shape[: selection.position])
    try:
        nests = selection.nests(offsets, min(_FEW_WRITES + tensor.nbytes // each, PIECE_LIMIT))
    except TooFragmented:
        return _fill_by_mask(tensor, indices, selection, values)
    own, contents = captured(values)
    spread = Value(broadcast(own, selection.shape), contents).laid_out(row_major(selection.shape, own.dtype))
    rows = row_major(selection.around(selection.rest.shape, flat.shape), own.dtype)
    order = _select(rows, [*[None] * selection.position, torch.from_numpy(len(flat) - 1 - from_end)])
    assert order is not None
    ordered = _gather(Value(rows, spread.contents), order)
    for view in [view for nest in nests for view in _apart(coalesce(select(nest, (1, 0))))]:
        if not is_ordered(view):
            return NotImplemented
        target = Value(target.layout, target.written(coalesce(select(view, (0,))), ordered.read([view])))
    tensor._storage.write(target.layout, target.contents)
    return tensor


def _apart(view: Nest) -> list[Nest]:
    """A few random rows can make a loop, but writing them as one would cut all the storage into periods of its step."""
    if view.loops and (length := view.loops[0].length) <= _CHANCE_RUN and view.loops[0].steps[0] > 1:
        return [restrict(view, 0, index, index + 1) for index in range(length)]
    return [view]


def _fill_by_mask(
    tensor: RegionTensor, indices: Sequence[torch.Tensor | None], selection: _Selection, value: torch.Tensor
) -> Any:
    """Scattered writes of one value stay one block, if a mask takes about as little memory as the indices."""
    shape = [size if dimension in selection.indices else 1 for dimension, size in enumerate(tensor.shape)]
    largest = max(sum([index.nbytes for index in tensors_in(indices)]), tensor.nbytes // 64)
    if value.numel() != 1 or prod(shape) > largest:
        return NotImplemented
    mask = np.zeros(shape, bool)
    mask[tuple([selection.indices[each].numpy() if each in selection.indices else 0 for each in range(len(shape))])] = 1
    real, element = of_real(note_kept(torch.from_numpy(mask)), copy=False), captured(value)
    scalar = Value(element.layout._replace(shape=torch.Size(), strides=()), element.contents)
    return assign("index_put_", tensor, current(intercepted(torch.where, new(real), new(scalar), tensor)))


@operator_rule(aten.index_fill_.int_Scalar)
def _index_fill(operator: OpOverload, tensor: RegionTensor, dimension: int, index: torch.Tensor, number: Any) -> Any:
    dimension = wrapped(dimension, tensor.ndim)
    if not tensor.numel() or index.ndim > 1 or index.dtype != torch.int64 or (known := _known(index)) is None:
        return NotImplemented
    value = operator(sample(tensor.dtype, (1,)).clone(), 0, known.new_zeros(min(known.numel(), 1)), number)[0]
    written = tensor if tensor.ndim else intercepted(tensor.unsqueeze, 0)
    result = _index_put(operator, written, [*[None] * dimension, known.reshape(-1)], value)
    return result if result is NotImplemented else tensor
