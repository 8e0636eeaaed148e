"""The receiver's half of a plan over live shards: what it asks of other ranks, and the blocks that use the answers."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

import torch

from regiontensor.algebra.compress import expand
from regiontensor.algebra.nest import Loop, Nest, coalesce, count, select, shift, strided
from regiontensor.distributed.distribution import PITCH
from regiontensor.distributed.fingerprints import pickled
from regiontensor.distributed.locating import (
    Holders,
    Sharded,
    ShardLocator,
    in_shards,
    is_own,
    parted,
    read_bytes,
    shard_axes,
    sharded_reads,
    sliced,
)
from regiontensor.distributed.splitting import Read, Term, split
from regiontensor.planning.destinations import FileRange, Fresh
from regiontensor.planning.schedule import Output
from regiontensor.regions.blocks import BLOCK_LIMIT, Block
from regiontensor.regions.deferred import Call, Result, calls_of, in_dependency_order
from regiontensor.regions.expressions import flatten
from regiontensor.regions.layout import Shape, row_major
from regiontensor.regions.live import Local
from regiontensor.regions.sources import Repeats, Source
from regiontensor.regions.values import dense

WORTH_A_MESSAGE = 512 << 10
"""Bytes. A run this long travels alone, so that neither end has to copy it."""

Turn = tuple[int, int]
"""A round, which fits the buffers, and a step in it. Arguments may need what an earlier step brings."""


class Operand(NamedTuple):
    """A read of the holder's: of its shard of `name`, or without a `token` of the next argument, of `size` elements."""

    dtype: torch.dtype
    token: str | None
    name: str = ""
    slices: Repeats = ()
    size: int = 0


class Part(NamedTuple):
    """A block, as it travels."""

    nest: Nest
    operands: tuple[Operand, ...]
    instructions: bytes


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    """Each of `peers` is to send `size` elements that the same `parts` make of its own shards."""

    turn: Turn
    peers: list[int]
    dtype: torch.dtype
    call: Call
    """Its result is their answers, one after another."""

    size: int = 0
    parts: list[Part] = dataclasses.field(default_factory=list)
    arguments: list[torch.Tensor] = dataclasses.field(default_factory=list)
    """Each has a row for each peer."""

    place: tuple[str, list[int]] | None = None
    """An output, and the address there at which each answer is received instead."""


class Requests:
    """A round asks for about `round_size` bytes. Messages lie on `device`."""

    def __init__(
        self, blocks: list[Block], leaves: Mapping[str, Source], rank: int, round_size: int, device: torch.device
    ) -> None:
        self.locator, self._rank = ShardLocator(blocks, leaves), rank
        self._round_size, self._device = round_size, device
        self.requests: list[Request] = []
        self.arguments: list[Output] = []
        self._round = self._held = 0
        self._packed: dict[tuple[Turn, Holders, torch.dtype], Request] = {}
        self._asked: Counter[int] = Counter()
        self._ready: dict[Call, Turn] = {}
        """The first turn that can use its result."""
        self._answered: dict[Call, Request] = {}
        self._seen: set[Call] = set()
        self._unsettled: list[list[Block]] = []
        self._local = cache(_local)
        self._pickled = cache(lambda expression, read_count: pickled(flatten(expression, read_count)) or b"")

    def local_outputs(self, outputs: Sequence[Output], overlap: bool) -> list[Output]:
        """The same outputs, made from this rank's shards and from answers. Call this once."""
        found: list[Output] = []
        for name, value, destination in (part for output in outputs for part in self._in_ranges(output)):
            window = self._round_size / 2 / value.dtype.itemsize if type(destination) is FileRange else float("inf")
            blocks = self.locator.locate(value.blocks, window)
            for call in in_dependency_order(calls_of(blocks), self._seen):
                call.arguments = [each._replace(blocks=self._fetched(each.blocks)) for each in call.arguments]
                call.slicing, self._ready[call] = None, self._first_turn(call.blocks)
            takes_bytes = not overlap and _takes_bytes(destination, self._device)
            blocks = self._fetched(blocks, name if takes_bytes else None)
            found.append((name, dense(row_major(value.shape, value.dtype), blocks), destination))
        for request in self.requests:
            request.call.results = [row_major((request.size * len(request.peers),), request.dtype)]
        for blocks in self._unsettled:
            blocks[:] = map(self._settled, blocks)
        return found

    def _in_ranges(self, output: Output) -> Iterator[Output]:
        """A window of a file waits for all its blocks, so those must come in one round or two."""
        name, value, destination = output
        if type(destination) is not FileRange or value.nbytes <= self._round_size // 2:
            yield output
            return
        size, itemsize = prod(value.shape), value.dtype.itemsize
        for start in range(0, size, length := max(self._round_size // 2 // itemsize, 1)):
            place = FileRange(destination.output, destination.position + start * itemsize)
            yield name, value.flat_range(start, min(start + length, size)), place

    def _fetched(self, blocks: list[Block], output: str | None = None, may_end_round: bool = True) -> list[Block]:
        """Blocks that read no other rank's shard. Answers may be received straight into `output`."""
        found: list[Block] = []
        self._unsettled.append(found)
        rounds = [(piece, list(self._uniform(piece))) for block in blocks for piece in self._within_round(block)]
        if sum([len(pieces) for _, pieces in rounds]) > BLOCK_LIMIT // 4:  # they might be assembled, gaps and all
            output = None
        for whole, pieces in rounds:
            # Its own shard counts too, so that ranks which want the same ask alike, and are served from one buffer.
            nbytes = _remote_bytes(whole)
            if may_end_round and self._held and self._held + nbytes > self._round_size:
                self._round, self._held = self._round + 1, 0
            self._held += nbytes
            found += [self._requested(piece, output) for piece in pieces]
        return found

    def _within_round(self, block: Block) -> Iterator[Block]:
        """Pieces that each fit a round, and that leave something for each replica to send."""
        if not (nbytes := _remote_bytes(block)):
            yield block
            return
        reads = sharded_reads(block)
        largest, over_shards = max(reads, key=lambda read: read_bytes(block, read)), shard_axes(block.nest, reads)
        shard_count = prod([block.nest.loops[axis].length for axis in over_shards])
        replicas = len(reads[largest].distribution.holders[block.nest.starts[1 + largest] // PITCH])
        limit = min(self._round_size, max(-(-nbytes // replicas), 2 * WORTH_A_MESSAGE * shard_count))
        pending = [block]
        while pending:
            block = pending.pop()
            axes = [axis for axis, loop in enumerate(block.nest.loops) if loop.steps[1 + largest]]
            if (nbytes := _remote_bytes(block)) <= limit or not axes:
                yield block
                continue
            # Drawing on all ranks at once spreads the work, as long as messages stay large.
            over_shards = shard_axes(block.nest, reads)
            within = [axis for axis in axes if axis not in over_shards]
            is_wide = prod([block.nest.loops[axis].length for axis in over_shards]) * WORTH_A_MESSAGE > limit
            axis = (over_shards if over_shards and (is_wide or not within) else within)[0]
            length = block.nest.loops[axis].length
            pending += reversed(list(sliced(block, axis, -(-length // -(-length // max(length * limit // nbytes, 1))))))

    def _uniform(self, block: Block) -> Iterator[Block]:
        """Pieces whose loops over shards ask the same of each, and do not include this rank's."""
        pending, reads = [block], sharded_reads(block)
        for read in reads:
            pending = [piece for each in pending for piece in parted(each, read)]
        pending.reverse()
        while pending:
            nest, sources, expression = block = pending.pop()
            axes = shard_axes(nest, reads)
            uneven = [axis for axis in axes if any(nest.loops[axis].steps[1 + read] % PITCH for read in reads)]
            if len(reads) > 1 and len({self.locator.holders(block, read, axes) for read in reads}) > 1:
                uneven = axes
            if not uneven and reads and expression is None and not is_own(block, 0) and nest.loops:
                *outer, (length, steps) = nest.loops
                if steps == (1, 1) and length * sources[0].dtype.itemsize >= WORTH_A_MESSAGE:
                    uneven = [axis for axis in range(len(outer)) if axis not in axes]
            if uneven:
                pending += reversed(list(sliced(block, uneven[0], 1)))
            else:
                yield block

    def _requested(self, block: Block, output: str | None) -> Block:
        """Asks for all that the uniform `block` needs of other ranks, starting with the holders of its largest read."""
        while remote := [read for read in sharded_reads(block) if not is_own(block, read)]:
            axes = shard_axes(block.nest, remote)
            first = max(remote, key=lambda read: read_bytes(block, read))
            holders, held = self.locator.holders(block, first, axes), set()
            for read in sharded_reads(block):
                if (other := self.locator.holders(block, read, axes)) is holders:
                    held.add(read)
                elif not axes and (common := set(holders.ranks[0]).intersection(other.ranks[0])):
                    holders = self.locator.interned((tuple(sorted(common)),))
                    held.add(read)
            block = self._split(block, held, holders, axes, output)
        nest, sources = block.nest, list(block.sources)
        for read in sharded_reads(block):
            nest = shift(nest, 1 + read, -(nest.starts[1 + read] // PITCH * PITCH))
            sources[read] = self._local(sources[read])
        return Block(coalesce(nest), tuple(sources), block.expression)

    def _split(self, block: Block, held: set[int], holders: Holders, axes: list[int], output: str | None) -> Block:
        """The block that is left for this rank, once `holders` compute what they should from the reads `held`."""
        nest, sources, expression = block
        lengths = tuple([1 if axis in axes else loop.length for axis, loop in enumerate(nest.loops)])
        columns = [(start, [loop.steps[column] for loop in nest.loops]) for column, start in enumerate(nest.starts)]
        reads = [
            Read(
                read in held, source.dtype, frozenset([axis for axis, step in enumerate(steps) if step]), _size(source)
            )
            for read, (source, (_, steps)) in enumerate(zip(sources, columns[1:]))
        ]
        arguments, sent, rest = split(expression, tuple(reads), lengths)
        given = {register: self._argument(block, term, axes) for register, term in arguments.items()}
        across = _strides([loop.length if axis in axes else 1 for axis, loop in enumerate(nest.loops)], PITCH)
        answers = {}
        for register, term in sent.items():
            slices = sources[register].slices if register < len(sources) else ()
            shape = [*_only(lengths, term.axes), *[length if step else 1 for length, step in slices]]
            turn = max([(self._round, 0), *[given[leaf][1] for leaf in term.leaves if leaf in given]])
            request = self._request(turn, holders, term.dtype, prod(shape))
            operands, theirs = [], [(request.size, strides := _strides(shape))]
            for leaf in term.leaves:
                if leaf in given:
                    request.arguments.append(rows := given[leaf][0])
                    operands.append(Operand(rows.dtype, None, size=rows.shape[1]))
                    theirs.append((0, _strides(_only(lengths, arguments[leaf].axes))))
                else:
                    origin, (start, steps) = sharded_reads(block)[leaf], columns[1 + leaf]
                    own = () if slices else sources[leaf].slices
                    operands.append(Operand(sources[leaf].dtype, origin.state.token, origin.name, own))
                    theirs.append((start % PITCH, [*steps, *[step for _, step in slices]]))
            instructions = self._pickled(term.expression, len(term.leaves))
            request.parts.append(Part(coalesce(strided(shape, *theirs)), tuple(operands), instructions))
            start, request.size = request.size, request.size + prod(shape)
            is_result = rest.expression is None and rest.leaves == (register,) and term.dtype is rest.dtype
            is_run = all(axis in axes or strides[axis] == step for axis, step in enumerate(columns[0][1]))
            if output is not None and is_result and is_run and prod(shape) * term.dtype.itemsize >= WORTH_A_MESSAGE:
                starts = expand(nest.starts[0], [(nest.loops[axis].length, columns[0][1][axis]) for axis in axes])
                request.place = output, starts.tolist()
                return Block(select(nest, [0]), ())
            sliced_as = tuple([(length, step) for (length, _), step in zip(slices, strides[len(lengths) :])])
            source = Source("<answer>", (count(nest),), term.dtype, Result(request.call, 0), slices=sliced_as)
            answers[register] = source, (start, [own + other for own, other in zip(strides, across)])
        kept = [answers.get(leaf) or (sources[leaf], columns[1 + leaf]) for leaf in rest.leaves]
        left = strided([loop.length for loop in nest.loops], columns[0], *[column for _, column in kept])
        return Block(left, tuple([source for source, _ in kept]), rest.expression)

    def _argument(self, block: Block, term: Term, axes: list[int]) -> tuple[torch.Tensor, Turn]:
        """The tensor that will have a row of `term` for each peer, and the first turn in which it does."""
        nest = select(block.nest, [1 + leaf for leaf in term.leaves])
        loops = [nest.loops[axis] for axis in (*axes, *sorted(term.axes.difference(axes)))]
        shape = [loop.length for loop in loops]
        placed = [Loop(length, (stride, *steps)) for (length, steps), stride in zip(loops, _strides(shape))]
        sources = tuple([block.sources[leaf] for leaf in term.leaves])
        whole = Block(coalesce(Nest((0, *nest.starts), tuple(placed))), sources, term.expression)
        blocks = self._fetched([whole], may_end_round=False)
        rows = torch.empty(prod(shape[: len(axes)]), prod(shape[len(axes) :]), dtype=term.dtype, device=self._device)
        value = dense(row_major(rows.shape, term.dtype), blocks)
        self.arguments.append((f"<argument {len(self.arguments)}>", value, rows))
        return rows, self._first_turn(blocks)

    def _request(self, turn: Turn, holders: Holders, dtype: torch.dtype, size: int) -> Request:
        """One to add `size` elements to. Of replicas, it goes to the one that this rank has asked for least."""
        key, nbytes = (turn, holders, dtype), size * dtype.itemsize
        if nbytes < WORTH_A_MESSAGE and (request := self._packed.get(key)):
            if request.size * dtype.itemsize < 2 * WORTH_A_MESSAGE:
                return request
        peers = [ranks[0] if len(ranks) == 1 else self._least_asked(ranks, nbytes) for ranks in holders.ranks]
        self.requests.append(request := Request(turn, peers, dtype, Call("answer", None, (), (), "")))
        self._ready[request.call], self._answered[request.call] = (turn[0], turn[1] + 1), request
        if nbytes < WORTH_A_MESSAGE:
            self._packed[key] = request
        return request

    def _least_asked(self, ranks: tuple[int, ...], nbytes: int) -> int:
        first = self._rank % len(ranks)
        peer = min(ranks[first:] + ranks[:first], key=self._asked.__getitem__)
        self._asked[peer] += max(nbytes, WORTH_A_MESSAGE)
        return peer

    def _first_turn(self, blocks: list[Block]) -> Turn:
        return max([self._ready[call] for call in calls_of(blocks)], default=(0, 0))

    def _settled(self, block: Block) -> Block:
        """Only now is it known how far apart the answers of a request lie."""
        (starts, loops), sources, expression = block
        for column, source in enumerate(sources, 1):
            if type(source.origin) is Result and (request := self._answered.get(source.origin.call)):
                closer = [(PITCH - request.size) * in_shards(loop.steps[column]) for loop in loops]
                loops = tuple(
                    Loop(length, (*steps[:column], steps[column] - by, *steps[column + 1 :]))
                    for (length, steps), by in zip(loops, closer)
                )
        return block if loops is block.nest.loops else Block(coalesce(Nest(starts, loops)), sources, expression)


def _remote_bytes(block: Block) -> int:
    """No fewer than will travel."""
    return sum([read_bytes(block, read) for read in sharded_reads(block) if not is_own(block, read)])


def _local(source: Source) -> Source:
    origin = source.origin
    assert isinstance(origin, Sharded)
    return Source(source.name, source.shape, source.dtype, Local(origin.state, origin.name), slices=source.slices)


def _takes_bytes(destination: object, device: torch.device) -> bool:
    if isinstance(destination, torch.Tensor):
        is_plain = destination.is_contiguous() and not (destination.is_conj() or destination.is_neg())
        return is_plain and destination.device == device
    return destination == Fresh(device)


def _size(source: Source) -> int:
    return prod([length for length, step in source.slices if step]) if source.slices else 0


def _only(lengths: Shape, axes: frozenset[int]) -> list[int]:
    return [length if axis in axes else 1 for axis, length in enumerate(lengths)]


def _strides(shape: Sequence[int], unit: int = 1) -> list[int]:
    """Row-major, and 0 where there is one element."""
    return [stride * unit * (length > 1) for length, stride in zip(shape, row_major(tuple(shape), torch.uint8).strides)]
