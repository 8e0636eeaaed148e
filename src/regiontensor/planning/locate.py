"""From the sources that blocks name to places that can be read: a range of a file, or memory."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache, partial
from math import inf, prod
from typing import NoReturn

import torch
from msgspec.structs import replace

from regiontensor.algebra.join import compose
from regiontensor.algebra.nest import Nest, coalesce, span, strided
from regiontensor.algebra.split import without_limit
from regiontensor.errors import CheckpointError, unsupported
from regiontensor.io.file import File
from regiontensor.planning.narrowing import LONGEST_SLICE, narrowed
from regiontensor.regions.blocks import READ_LIMIT, Block, Contents, share_reads
from regiontensor.regions.deferred import Call, Result, in_dependency_order
from regiontensor.regions.expressions import Expression, Operand, substitute
from regiontensor.regions.layout import row_major
from regiontensor.regions.live import Local
from regiontensor.regions.reductions import Reduction
from regiontensor.regions.sources import Extent, InMemory, Source, Unbound
from regiontensor.regions.values import Value, assembled, whole

_MOST_REPEATED, _MOST_READS = 8, 32

Load = Callable[[Value], torch.Tensor]


class Absent(File):
    """Stands in for the file of a leaf made by hand, so that its reads can be planned and counted."""

    gap = 0

    def __init__(self, source: Source) -> None:
        self.name, self.size = source.name, prod(source.shape) * source.dtype.itemsize

    def open(self) -> NoReturn:
        reason = f"the leaf {self.name!r} has no file behind it. Pass its tensor to `materialize` by name."
        raise unsupported("Reading values", reason)


class Locator:
    """Rewrites blocks, and the calls behind them, until no source's origin has chunks.

    If it `narrows`, blocks compute the results of reductions that they read, from the slices that those depend on.
    `load` computes a value as it was traced. Without it, a reduction that might need that is left whole.
    """

    def __init__(self, leaves: Mapping[str, Source], narrows: bool = False, load: Load | None = None) -> None:
        self._leaves, self._narrows, self._load = leaves, narrows, load
        self._calls: dict[Call, Call] = {}
        self._seen: set[Call] = set()
        self._sliced = cache(lambda source, slices: replace(source, slices=slices))
        self._narrowed: dict[Source, Contents | None] = {}
        self._held: dict[Source, Contents] = {}
        self._uses: Counter[Source] = Counter()
        self._parts: dict[Source, Source | Contents] = {}
        self.absent: list[Absent] = []
        self.devices: set[torch.device] = set()
        """Of the real tensors that are read."""
        self.live: set[Local] = set()
        self.met_calls = False

    def locate(self, blocks: list[Block], window: float = inf) -> list[Block]:
        """They will be evaluated in parts of about `window` addresses."""
        for block in blocks:
            for source in block.sources:
                if type(source.origin) is not Extent:
                    return [piece for block in blocks for piece in self._locate(block, window)]
        return blocks

    def _locate(self, block: Block, window: float) -> list[Block]:
        blocks, axes, loops = [block], list[set[int]](), block.nest.loops
        wide = {axis for axis, (length, steps) in enumerate(loops) if length * steps[0] > window}
        for read, source in reversed(list(enumerate(block.sources))):  # a read may turn into several
            if source not in self._parts:
                self._parts[source] = self._resolve(source)
            parts = self._parts[source]
            if isinstance(parts, Source) and type(parts.origin) is Result and parts.origin.call.slicing:
                # Each window would compute again what does not vary between windows. So would each tile, if it
                # needed both whole rows and whole columns.
                own = {axis for axis, loop in enumerate(loops) if loop.steps[1 + read]}
                is_once = not own or (own >= wide and all(own <= other or own >= other for other in axes))
                parts = self._narrow(source, parts.origin, block, read, is_once) or parts
                axes += [own] * is_once
            if parts is not source:
                blocks = [piece for block in blocks for piece in _redirect(block, read, parts)]
        return list(map(_without_repeated_reads, blocks)) if axes else blocks

    def _narrow(self, source: Source, result: Result, block: Block, read: int, is_once: bool) -> Contents | None:
        """`result` is `source`, located. Each block that reads it computes it again, so there is a limit."""
        if not self._narrows:
            return None
        call = result.call
        if source not in self._narrowed:
            load = self._load and partial(self._load, Value(call.results[result.index], whole(source)))
            self._narrowed[source] = narrowed(call, result.index, self._sliced, load)
        if (contents := self._narrowed[source]) is None:
            return None
        if prod(call.arguments[0].layout.shape) <= LONGEST_SLICE * source.shape[0] or source.shape[0] > 1:
            self._uses[source] += prod([length for length, steps in block.nest.loops if steps[1 + read]])
        widest = max([len(part.sources) for part in contents.blocks] + [READ_LIMIT // _MOST_READS])
        is_cheap = self._uses[source] <= _MOST_REPEATED * source.shape[0] and len(block.sources) * widest <= READ_LIMIT
        if is_once and is_cheap:
            return contents
        if isinstance(call.slicing, Reduction) and source not in self._held:  # its operand still streams
            self._held[source] = assembled(contents, contents.dtype, call.name, call.line)
        return self._held.get(source)

    def _resolve(self, source: Source) -> Source | Contents:
        name, shape, dtype, origin = source.name, source.shape, source.dtype, source.origin
        if (chunks := origin.chunks()) is not None:
            strides, blocks = row_major(shape, dtype).strides, []
            for chunk in chunks:
                start = sum([offset * stride for offset, stride in zip(chunk.offsets, strides)])
                nest = coalesce(strided(chunk.shape, (start, strides), (0, chunk.strides)))
                blocks.append(Block(nest, (Source(name, chunk.shape, dtype, chunk.origin),)))
            return Contents(self.locate(blocks), prod(shape), dtype)
        if type(origin) is Result:
            self.met_calls = True
            for call in in_dependency_order([origin.call], self._seen):
                arguments = [each._replace(blocks=self.locate(each.blocks)) for each in call.arguments]
                self._calls[call] = dataclasses.replace(call, arguments=arguments) if arguments else call
            return replace(source, origin=Result(self._calls[origin.call], origin.index))
        if type(origin) is not Unbound:
            if type(origin) is InMemory:
                self.devices.add(origin.flat.device)
            elif type(origin) is Local:
                self.devices.add(origin.state.shards[origin.name].device)
                self.live.add(origin)
            return source
        if (supplied := self._leaves.get(name)) is None:
            self.absent.append(Absent(source))
            return Source(name, shape, dtype, Extent(self.absent[-1], 0))
        if (tuple(supplied.shape), supplied.dtype) != (tuple(shape), dtype):
            raise CheckpointError(
                f"The leaf {name!r} was declared as {dtype} {list(shape)}, "
                f"but its tensor is {supplied.dtype} {list(supplied.shape)}."
            )
        return self._resolve(supplied)


def _redirect(block: Block, read: int, parts: Source | Contents) -> list[Block]:
    """`block`, with one of its reads going to `parts`."""
    nest, sources, expression = block
    if isinstance(parts, Source):
        return [Block(nest, (*sources[:read], parts, *sources[read + 1 :]), expression)]
    return [
        _substituted(piece, sources, read, part, expression)
        for part in parts.near(span(nest, 1 + read))
        for piece in without_limit(compose, nest, 1 + read, part.nest)
    ]


def _substituted(nest: Nest, outer: tuple[Source, ...], read: int, part: Block, expression: Expression | None) -> Block:
    """`nest` has the reads of `part` in the place of `read`."""
    sources = (*outer[:read], *part.sources, *outer[read + 1 :])
    if part.expression is None:
        return Block(nest, sources, expression)
    reads, stop = tuple(range(len(sources))), read + len(part.sources)
    before, after = ([Operand(None, (each,)) for each in some] for some in (reads[:read], reads[stop:]))
    operands = (*before, Operand(part.expression, reads[read:stop]), *after)
    return Block(nest, sources, substitute(expression, operands, len(sources)))


def _without_repeated_reads(block: Block) -> Block:
    """This renumbers the reads, so it waits until all are located."""
    nest, distinct, reads = share_reads(block.nest, (), block.sources)
    if len(distinct) == len(reads):
        return block
    operands = tuple([Operand(None, (read,)) for read in reads])
    return Block(nest, distinct, substitute(block.expression, operands, len(distinct)))
