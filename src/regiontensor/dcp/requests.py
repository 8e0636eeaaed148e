"""What to ask a storage reader for, and which outputs can be evaluated once it has arrived."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch

from regiontensor.algebra.nest import span
from regiontensor.dcp.boxes import Box, Cut, Wanted, addressing, hull, in_coordinates, plain_strides, volume, within
from regiontensor.dcp.leaves import ReaderChunk
from regiontensor.planning.locate import Locator
from regiontensor.planning.schedule import Output
from regiontensor.regions.blocks import Block, Contents
from regiontensor.regions.deferred import Call, Result, calls_of, in_dependency_order
from regiontensor.regions.expressions import flatten
from regiontensor.regions.layout import Layout
from regiontensor.regions.operations import cast
from regiontensor.regions.sources import Extent, Source
from regiontensor.regions.values import Value

_SLICE = 8 << 20
"""Bytes in a staged box, where the reader can slice: little memory, and still little of the time is Python's."""

_WORTH_AN_ITEM = 64 << 10


@dataclass(eq=False, slots=True)
class Request:
    """A box of a chunk. It goes straight to `place`, or else is staged and becomes the origin of `source`."""

    chunk: ReaderChunk
    box: Box
    place: torch.Tensor | None = None
    source: Source = field(init=False)
    units: list["Unit"] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.source = Source(self.chunk.name, tuple(map(len, self.box)), self.chunk.dtype, None)

    @property
    def nbytes(self) -> int:
        return volume(self.box) * self.chunk.dtype.itemsize


@dataclass(eq=False, slots=True)
class Unit:
    """Outputs that one plan evaluates, when all that it `needs` is there."""

    outputs: list[Output] = field(default_factory=list)
    needs: set[Request] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class _Part:
    block: Block
    wanted: tuple[Wanted, ...]
    chunks: tuple[ReaderChunk, ...]
    cut: Cut
    requests: dict[int, Request] = field(default_factory=dict)


class Requests:
    """Rewrites outputs that read leaves, so that they read the staged boxes of `requests`.

    Args:
        outputs: Each with the blocks that write its destination's storage.
        slices: Whether the reader reads only the box asked for. If it loads the whole chunk, fewer boxes are better.
        limit: The bytes of the largest staged box.
    """

    def __init__(
        self,
        outputs: Iterable[tuple[str, list[Block], torch.Tensor]],
        leaves: Mapping[str, Source],
        slices: bool,
        limit: int,
    ) -> None:
        self._locator, self._slices = Locator(leaves), slices
        self._limit = min(limit, _SLICE) if slices else limit
        self.requests: list[Request] = []
        self.independent: list[Output] = []
        """The parts of the outputs that need nothing from the reader."""

        written = [(name, part, tensor) for name, blocks, tensor in outputs for part in self._parts(blocks)]
        arguments = {
            call: [self._staged(self._parts(argument.blocks)) for argument in call.arguments]
            for call in in_dependency_order(calls_of(part.block for _, part, _ in written), set())
        }
        operands = [part for each in arguments.values() for parts in each for part in parts]
        uses = Counter(chunk for part in [*operands, *[part for _, part, _ in written]] for chunk in part.chunks)
        staged = [
            (name, piece, tensor)
            for name, part, tensor in written
            if not self._send_straight(part, tensor, uses)
            for piece in self._staged([part])
        ]
        self._request([*operands, *[part for _, part, _ in staged]])

        self._calls: dict[Call, tuple[Call, set[Request], Unit]] = {}
        for call, each in arguments.items():
            rebuilt = [old._replace(blocks=list(map(self._block, parts))) for old, parts in zip(call.arguments, each)]
            needs, unit = self._needs([part for parts in each for part in parts])
            self._calls[call] = replace(call, arguments=rebuilt), needs, unit
        for number, (name, part, tensor) in enumerate(staged):
            needs, unit = self._needs([part])
            output = _output(f"{name} (part {number})", self._block(part), tensor)
            (unit.outputs if needs else self.independent).append(output)
            for request in needs - unit.needs:
                unit.needs.add(request)
                request.units.append(unit)

    def _parts(self, blocks: list[Block]) -> list[_Part]:
        parts = []
        for block in self._locator.locate(blocks):
            chunks = {
                column: source.origin.file
                for column, source in enumerate(block.sources, 1)
                if isinstance(source.origin, Extent) and isinstance(source.origin.file, ReaderChunk)
            }
            wanted = tuple([Wanted(column, chunk.shape, chunk.dtype.itemsize) for column, chunk in chunks.items()])
            parts += [_Part(block, wanted, tuple(chunks.values()), cut) for cut in in_coordinates(block.nest, wanted)]
        return parts

    def _staged(self, parts: list[_Part]) -> list[_Part]:
        """At half the limit, so that boxes which nearly coincide can still be merged."""
        return [
            _Part(part.block, part.wanted, part.chunks, cut)
            for part in parts
            for cut in within(part.cut, part.wanted, self._limit // 2)
        ]

    def _send_straight(self, part: _Part, tensor: torch.Tensor, uses: Counter[ReaderChunk]) -> bool:
        """The reader's own `copy_` can copy, transpose and cast a box."""
        _, sources, expression = part.block
        if len(sources) != 1 or not part.chunks or (strides := plain_strides(part.cut)) is None:
            return False
        if [instruction.operation for instruction in flatten(expression, 1)] not in ([], [cast(tensor.dtype)]):
            return False
        request = Request(part.chunks[0], part.cut.boxes[0])
        if uses[request.chunk] > 1 and not (self._slices and request.nbytes >= _WORTH_AN_ITEM):
            return False
        request.place = tensor.as_strided(request.source.shape, strides, part.cut.nest.starts[0])
        self.requests.append(request)
        return True

    def _request(self, parts: list[_Part]) -> None:
        """Give each box of `parts` a request that holds it. Neighbours in a chunk share one."""
        by_chunk: dict[ReaderChunk, list[tuple[Box, _Part, int]]] = {}
        for part in parts:
            for index, (chunk, box) in enumerate(zip(part.chunks, part.cut.boxes)):
                by_chunk.setdefault(chunk, []).append((box, part, index))
        # Small chunks first: a scale that is there already lets each box of its weight go as soon as it comes.
        for chunk in sorted(by_chunk, key=lambda chunk: chunk.size > self._limit // 8):
            groups: list[tuple[Box, list[tuple[_Part, int]]]] = []
            for box, part, index in sorted(by_chunk[chunk], key=lambda use: [side.start for side in use[0]]):
                if groups and self._worth_merging(groups[-1][0], box, chunk.dtype.itemsize):
                    groups[-1] = hull(groups[-1][0], box), groups[-1][1]
                else:
                    groups.append((box, []))
                groups[-1][1].append((part, index))
            for box, users in groups:
                self.requests.append(Request(chunk, box))
                for part, index in users:
                    part.requests[index] = self.requests[-1]

    def _worth_merging(self, first: Box, second: Box, itemsize: int) -> bool:
        size = volume(hull(first, second))
        waste = size - volume(first) - volume(second)
        return size * itemsize <= self._limit and (not self._slices or waste * itemsize < _WORTH_AN_ITEM)

    def _needs(self, parts: list[_Part]) -> tuple[set[Request], Unit]:
        """What comes from one deferred call is in one unit, so that the call runs once."""
        upstream = [self._calls[call] for call in calls_of(part.block for part in parts)]
        needs = {request for part in parts for request in part.requests.values()}
        needs.update(*[requests for _, requests, _ in upstream])
        return needs, next((unit for _, requests, unit in upstream if requests), Unit())

    def _block(self, part: _Part) -> Block:
        requests = [part.requests[index] for index in range(len(part.wanted))]
        sources = [
            Source(source.name, source.shape, source.dtype, Result(self._calls[origin.call][0], origin.index))
            if isinstance(origin := source.origin, Result)
            else source
            for source in part.block.sources
        ]
        for wanted, request in zip(part.wanted, requests):
            sources[wanted.column - 1] = request.source
        nest = addressing(part.cut.nest, part.wanted, tuple([request.box for request in requests]))
        return Block(nest, tuple(sources), part.block.expression)


def _output(name: str, block: Block, tensor: torch.Tensor) -> Output:
    """The view of `tensor` that `block` writes, and its value."""
    starts, loops = block.nest
    shape, strides = torch.Size([loop.length for loop in loops]), tuple([loop.steps[0] for loop in loops])
    contents = Contents([block], span(block.nest, 0).stop, tensor.dtype)
    value = Value(Layout(shape, strides, starts[0], tensor.dtype), contents)
    return name, value, tensor.as_strided(shape, strides, starts[0])
