"""The way back from a conversion: exchange the source and the destination of each block."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import chain
from math import prod
from typing import NamedTuple

import torch

from regiontensor.algebra.cover import covers
from regiontensor.algebra.join import join, subtract
from regiontensor.algebra.nest import Loop, Nest, coalesce, count, is_ordered, restrict, select, span
from regiontensor.algebra.split import without_limit
from regiontensor.compat import without_collection
from regiontensor.errors import CheckpointError, UnsupportedRegionOp
from regiontensor.filling.keys import check_dict
from regiontensor.regions.blocks import Block, Contents, run, then
from regiontensor.regions.deferred import Result, all_blocks
from regiontensor.regions.expressions import flatten
from regiontensor.regions.layout import Layout, Shape, footprint, row_major
from regiontensor.regions.operations import Kind, Operation, bitcast, cast
from regiontensor.regions.retype import spread_out
from regiontensor.regions.rows import without_tables
from regiontensor.regions.sources import InMemory, Source, Unbound
from regiontensor.regions.values import Value
from regiontensor.trace.tensor import RegionTensor, current, new
from regiontensor.trace.wrapping import captured, value_of


class _Route(NamedTuple):
    """A converted tensor that holds elements of a source, and the operations that turn them back."""

    name: str
    undo: tuple[Operation, ...]
    exact: bool


class _Copy(NamedTuple):
    """Column 0 of the ordered `nest` is an address in the source, and column 1 is where the route's tensor has it."""

    nest: Nest
    route: _Route


def invert(
    tensors: Mapping[str, torch.Tensor], *, allow_real: bool = False
) -> Callable[[Mapping[str, torch.Tensor]], dict[str, torch.Tensor]]:
    """The function that undoes the conversion whose symbolic results are `tensors`.

    It takes symbolic or real tensors with their names and shapes, and gives symbolic ones with the original names and
    shapes. Padding is dropped, an element that was copied comes from its first exact copy, and casts are cast back.

    Args:
        allow_real: Real values among `tensors`, such as random padding or a new head, owe nothing to the checkpoint.

    Raises:
        UnsupportedRegionOp: The conversion does arithmetic, drops part of a tensor, or has real values.

    Example:
        >>> rt.save_checkpoint({"w": torch.arange(6.0).view(2, 3)}, "original")
        >>> tensors = rt.open_checkpoint("original")
        >>> back = rt.invert({"weight": tensors["w"].T})
        >>> rt.load(back({"weight": torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])}))["w"].tolist()
        [[1.0, 3.0, 5.0], [2.0, 4.0, 6.0]]
    """
    check_dict(tensors)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    with without_collection():
        copies = _copies_by_source(tensors)
        if not allow_real:
            _check_symbolic(tensors)
        if not copies:
            raise UnsupportedRegionOp(
                "Cannot invert: no tensor says where it came from. Convert the tensors of `open_checkpoint`, and use "
                "`tracing()` if the conversion fills tensors that it makes."
            )
        chosen = {source: _choose(source, found) for source, found in copies.items()}
        layouts = {source: _originals(source, found) for source, found in chosen.items()}

    def inverse(converted: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        check_dict(converted)
        originals: dict[str, torch.Tensor] = {}
        with without_collection():
            values = {name: _checked(name, tensor, shapes) for name, tensor in converted.items()}
            for source, found in chosen.items():
                if absent := next((route.name for _, route in found if route.name not in values), None):
                    # A checkpoint holds one name of a tie, which need not be the first.
                    others = _choose(source, [copy for copy in copies[source] if copy.route.name in values])
                    if _total(others) < _total(found):
                        raise CheckpointError(
                            f"{absent!r} is missing, and {source.name!r} needs it. Pass every converted tensor."
                        )
                    found = others
                contents = _gathered(source, found, values)
                for name, layout in layouts[source].items():
                    dtype = contents.dtype if layout.dtype == source.dtype else layout.dtype
                    originals[name] = new(Value(layout._replace(dtype=dtype), contents))
        return originals

    return inverse


def _copies_by_source(tensors: Mapping[str, torch.Tensor]) -> dict[Source, list[_Copy]]:
    copies: dict[Source, list[_Copy]] = {}
    by_name: dict[str, Source] = {}
    for name, tensor in tensors.items():
        blocks = current(tensor).blocks if isinstance(tensor, RegionTensor) else ()
        for block in chain.from_iterable(map(without_tables, blocks)):
            if route := _route(name, block):
                source = _one_for_each_name(block.sources[0], by_name)
                copies.setdefault(source, []).extend([_Copy(nest, route) for nest in _exchanged(block.nest)])
    return copies


def _check_symbolic(tensors: Mapping[str, torch.Tensor]) -> None:
    """Real values may have been read from an original tensor, which the way back would then silently lack."""
    for name, tensor in tensors.items():
        if isinstance(tensor, RegionTensor):
            sources = {source for block in all_blocks(current(tensor).blocks) for source in block.sources}
            is_real = any(isinstance(each.origin, InMemory) and not _is_constant(each.origin.flat) for each in sources)
        else:
            is_real = tensor.numel() > 0
        if is_real:
            raise UnsupportedRegionOp(
                f"Cannot invert {name!r}: it holds real values, and nothing says where they came from. If the "
                "conversion fills tensors that it makes, run it inside `tracing()`. If they owe nothing to the "
                "checkpoint, as with random padding or a new head, pass allow_real=True."
            )


def _is_constant(flat: torch.Tensor) -> bool:
    elements = flat.view(torch.uint8).view(len(flat), -1)
    return torch.equal(elements[1:], elements[:-1])


def _one_for_each_name(source: Source, by_name: dict[str, Source]) -> Source:
    first = by_name.setdefault(source.name, source)
    leaves = first.origin == source.origin == Unbound()
    if first is not source and not (leaves and (first.shape, first.dtype) == (source.shape, source.dtype)):
        raise UnsupportedRegionOp(
            f"Cannot invert: the conversion reads two tensors called {source.name!r}, from checkpoints that were "
            "opened separately. Invert the part that comes from each."
        )
    return first


def _route(name: str, block: Block) -> _Route | None:
    """None for padding: a block that owes nothing to the checkpoint."""
    named = [source for behind in all_blocks([block]) for source in behind.sources if source.origin.named]
    if not named:
        return None

    def refusal(operation: str) -> UnsupportedRegionOp:
        return UnsupportedRegionOp(
            f"Cannot invert {name!r}: it comes from {named[0].name!r} through {operation}, and only rearrangements "
            "and casts can be undone. Leave it out, and convert it back by hand."
        )

    for source in block.sources:
        if isinstance(source.origin, Result):
            raise refusal(f"{source.origin.call.name} at {source.origin.call.line}")
    dtype, exact = named[0].dtype, True
    undo: list[Operation] = []
    for operation, _ in flatten(block.expression, len(block.sources)):
        if operation.kind is Kind.CAST:
            exact &= _holds(operation.dtype, dtype)
            if not undo or undo[0].kind is not Kind.CAST:  # casts in a row are undone by one, which rounds once
                undo.insert(0, cast(dtype))
        elif operation.kind is Kind.BITCAST:
            undo[:0] = [cast(operation.dtype), bitcast(dtype)]
        elif operation.kind is Kind.RESIZE:
            raise refusal(f"view({operation.dtype}), which changes the size of elements")
        elif operation.kind is Kind.CONSTANT:
            continue  # the operation that takes it is the one to name
        else:
            raise refusal(repr(operation))
        dtype = operation.dtype
    return _Route(name, tuple(undo), exact)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return wide == narrow or (wide.itemsize > narrow.itemsize and wide.is_floating_point >= narrow.is_floating_point)


def _exchanged(nest: Nest) -> Iterator[Nest]:
    """Ordered nests with the two columns of `nest` exchanged, which together take every address of its column 1."""
    pending = [select(Nest(nest.starts, tuple([loop for loop in nest.loops if loop.steps[1]])), (1, 0))]
    while pending:
        piece = coalesce(pending.pop())
        if is_ordered(piece):
            yield piece
        else:  # windows that overlap, as from `unfold`
            length, axis = min([(loop.length, axis) for axis, loop in enumerate(piece.loops)])
            pending += [restrict(piece, axis, index, index + 1) for index in reversed(range(length))]


def _choose(source: Source, copies: Iterable[_Copy]) -> list[_Copy]:
    """Parts of `copies` that take each of their source addresses once, from the first exact copy if there is one."""
    by_region: dict[Nest, _Copy] = {}
    for copy in sorted(copies, key=lambda copy: not copy.route.exact):
        by_region.setdefault(coalesce(select(copy.nest, (0,))), copy)
    size = prod(source.shape)
    if covers(by_region, run(size, 1)):
        return list(by_region.values())
    regions = Contents([Block(region, ()) for region in by_region], size, source.dtype)
    rank = {region: index for index, region in enumerate(by_region)}
    chosen = []
    for region, (nest, route) in by_region.items():
        pieces = [nest]
        for earlier in [block.nest for block in regions.near(span(nest, 0)) if rank[block.nest] < rank[region]]:
            pieces = [part for piece in pieces for part in without_limit(subtract, piece, earlier)]
        chosen += [_Copy(piece, route) for piece in pieces]
    return chosen


def _originals(source: Source, copies: Sequence[_Copy]) -> dict[str, Layout]:
    """The named tensors that `copies` restore. Raises if they hold only a part of one."""
    views = source.views or {source.name: row_major(source.shape, source.dtype)}
    views = {name: layout._replace(shape=torch.Size(layout.shape)) for name, layout in views.items()}
    if _total(copies) == prod(source.shape):
        return views
    # Of the views that share a storage, some may be left out, as any whole tensor may.
    whole, rest = {}, [copy.nest for copy in copies]
    partial: list[tuple[int, int, str]] = []
    for name, layout in views.items():
        ratio = layout.dtype.itemsize // source.dtype.itemsize
        starts, loops = spread_out(footprint(layout), ratio)
        regions = _exchanged(select(Nest(starts, (*loops, Loop(ratio, (1,)))), (0, 0)))
        own = [copy.nest for copy in _choose(source, [_Copy(region, copies[0].route) for region in regions])]
        size = sum(map(count, own))
        kept = sum(count(hit) for copy in copies for region in own for hit in without_limit(join, copy.nest, 0, region))
        if kept == size:
            whole[name] = layout
            for region in own:
                rest = [part for piece in rest for part in without_limit(subtract, piece, region)]
        elif kept:
            partial.append((size, kept, name))
    if rest:
        size, kept, name = min(partial, default=(prod(source.shape), _total(copies), source.name))
        raise UnsupportedRegionOp(
            f"Cannot invert {copies[0].route.name!r}: slicing, indexing or overwriting drops {size - kept:,} of the "
            f"{size:,} elements of {name!r}. Keep them in another converted tensor, or convert it back by hand."
        )
    return whole


def _checked(name: str, tensor: torch.Tensor, shapes: Mapping[str, Shape]) -> Value:
    if name not in shapes:
        raise CheckpointError(f"The conversion makes no {name!r}, so it has no original. Leave it out.")
    value = value_of(tensor, name)
    if value.shape != shapes[name]:
        raise CheckpointError(f"{name!r} has shape {list(value.shape)}, but the conversion gives {list(shapes[name])}.")
    return captured(tensor).laid_out(row_major(value.shape, value.dtype))


def _gathered(source: Source, copies: Sequence[_Copy], values: Mapping[str, Value]) -> Contents:
    nests: dict[_Route, list[Nest]] = {}
    for nest, route in copies:
        nests.setdefault(route, []).append(nest)
    # Where the conversion cast nothing, neither do we: a float32 master copy of bfloat16 weights stays float32.
    was_cast = any(route.undo for route in nests) or any(
        view.dtype != source.dtype for view in (source.views or {}).values()
    )
    dtype = source.dtype if was_cast else reduce(torch.promote_types, {values[route.name].dtype for route in nests})
    gathered = []
    for route, views in nests.items():
        blocks, now = values[route.name].read(views), values[route.name].dtype
        for operation in (*route.undo, cast(dtype)):
            if operation.dtype != now:
                blocks, now = then(blocks, operation), operation.dtype
        gathered += blocks
    return Contents(gathered, prod(source.shape), dtype)


def _total(copies: Iterable[_Copy]) -> int:
    return sum(count(copy.nest) for copy in copies)
