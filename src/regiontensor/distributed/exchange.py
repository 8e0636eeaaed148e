"""The messages of a plan over live shards: answering what other ranks asked for, and taking in their answers."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import torch

from regiontensor.algebra.nest import Loop
from regiontensor.distributed.requests import Operand, Part, Request, Turn
from regiontensor.distributed.splitting import assembled_from
from regiontensor.distributed.state import OPENED
from regiontensor.distributed.transport import Message, Transport, in_order
from regiontensor.errors import CheckpointError
from regiontensor.regions.blocks import Block
from regiontensor.regions.deferred import Call
from regiontensor.regions.layout import row_major
from regiontensor.regions.live import Local
from regiontensor.regions.sources import InMemory, Source
from regiontensor.regions.values import REAL, Value, dense
from regiontensor.runtime.buffers import new_bytes
from regiontensor.runtime.plan import WholePlan
from regiontensor.runtime.pool import Pool, Results

Asked = list[tuple[Turn, bytes]]
"""What one rank wants of another, in order."""

_ALIGNMENT = 64


class _Range(NamedTuple):
    """Bytes of memory that each run finds anew: of a live source, of an output by name, or of a buffer."""

    memory: Hashable
    start: int
    length: int


_Data = _Range | torch.Tensor | Value
"""A value is still to be computed into the buffer for sending."""


class _Step(NamedTuple):
    messages: list[Message[Any]]
    packing: "_Packing | None" = None
    """It runs before the messages go."""

    arrived: Sequence[tuple[Call, _Range]] = ()
    """The results that are complete after them."""


class _Packing(WholePlan):
    def run(self, lent: Results) -> None:
        self._bound(None, lent).run()


def asked_of_each(requests: Sequence[Request], rank_count: int) -> list[Asked]:
    asked: list[Asked] = [[] for _ in range(rank_count)]
    for request in requests:
        entry = request.turn, pickle.dumps((request.dtype, request.size, request.parts))
        for peer in request.peers:
            asked[peer].append(entry)
    return asked


class Exchange:
    """Of one rank. It packs at most `round_size` bytes at a time, with plans that take `options`."""

    def __init__(
        self,
        requests: Sequence[Request],
        asked: Sequence[Asked],
        rank: int,
        round_size: int,
        device: torch.device,
        options: dict[str, Any],
    ) -> None:
        self._rank, self._device = rank, device
        self.served: set[Local] = set()
        self._source, self._expression = cache(self._shard), cache(_expression)
        self._known: dict[bytes, _Data] = {}
        self._messages: defaultdict[tuple[Turn, bool], list[Message[_Data]]] = defaultdict(list)
        """Arguments go first, and then answers."""
        self._arrived: defaultdict[Turn, list[tuple[Call, _Range]]] = defaultdict(list)
        for request in requests:
            self._expect(request)
        for peer, entries in enumerate(asked):
            for turn, data in entries:
                self._answer(peer, turn, data)
        batches = [(key, *each) for key in sorted(self._messages) for each in _batches(self._messages[key], round_size)]
        sizes = {
            "sent": [place.start + place.length for _, _, packed in batches for _, place in packed],
            "received": [place.start + place.length for own in self._arrived.values() for _, place in own],
        }
        self._buffers = {name: new_bytes(max(ends, default=0), device) for name, ends in sizes.items()}
        self.buffer_size = sum(map(len, self._buffers.values()))
        self._steps: list[_Step] = []
        for (turn, are_answers), own in groupby(batches, lambda batch: batch[0]):
            for _, messages, packed in own:
                outputs = [
                    (f"an answer at {place.start}", value, self._sent(place, value.dtype)) for value, place in packed
                ]
                self._steps.append(_Step(messages, _Packing(outputs, **options) if outputs else None))
            self._steps[-1] = self._steps[-1]._replace(arrived=self._arrived[turn] if are_answers else ())
        del self._messages, self._known, self._source, self._expression

    def _sent(self, place: _Range, dtype: torch.dtype) -> torch.Tensor:
        return self._buffers["sent"].narrow(0, place.start, place.length).view(dtype)

    def _expect(self, request: Request) -> None:
        turn, itemsize, length = request.turn, request.dtype.itemsize, request.size * request.dtype.itemsize
        if request.place:
            places = [_Range(("output", request.place[0]), at * itemsize, length) for at in request.place[1]]
        else:
            last = self._arrived[turn][-1][1] if self._arrived[turn] else _Range("received", 0, 0)
            whole = _Range("received", _aligned(last.start + last.length), length * len(request.peers))
            self._arrived[turn].append((request.call, whole))
            places = [_Range("received", whole.start + index * length, length) for index in range(len(request.peers))]
        self._messages[turn, True] += [Message(peer, self._rank, at) for peer, at in zip(request.peers, places)]
        for index, peer in enumerate(request.peers if request.arguments else ()):
            self._messages[turn, False] += [
                Message(self._rank, peer, _bytes(rows[index])) for rows in request.arguments
            ]

    def _answer(self, peer: int, turn: Turn, data: bytes) -> None:
        """Ranks that ask alike get the same memory, so it is computed once."""
        if (answer := self._known.get(data)) is None:
            dtype, size, parts = pickle.loads(data)
            arguments: list[torch.Tensor] = []
            answer = self._value([self._block(part, arguments) for part in parts], dtype, size)
            if arguments:
                self._messages[turn, False] += [Message(peer, self._rank, _bytes(each)) for each in arguments]
            else:
                self._known[data] = answer
        self._messages[turn, True].append(Message(self._rank, peer, answer))

    def _block(self, part: Part, arguments: list[torch.Tensor]) -> Block:
        sources = []
        for operand in part.operands:
            if operand.token is None:
                arguments.append(flat := torch.empty(operand.size, dtype=operand.dtype, device=self._device))
                sources.append(Source(REAL, flat.shape, flat.dtype, InMemory(flat)))
            else:
                sources.append(self._source(operand))
        return Block(part.nest, tuple(sources), self._expression(part.instructions, len(sources)))

    def _shard(self, operand: Operand) -> Source:
        if (state := OPENED.get(operand.token or "")) is None:
            raise CheckpointError(
                f"Another rank needs {operand.name!r} from this one, which has dropped what `open_state_dict` gave it. "
                "Keep that until the plan is made."
            )
        self.served.add(origin := Local(state, operand.name))
        return Source(operand.name, state.shards[operand.name].shape, operand.dtype, origin, slices=operand.slices)

    def _value(self, blocks: list[Block], dtype: torch.dtype, size: int) -> _Data:
        """A run of a shard is sent from where it is."""
        nest, sources, expression = blocks[0]
        if len(blocks) == 1 and expression is None and nest.loops == (Loop(size, (1, 1)),):
            if type(origin := sources[0].origin) is Local and origin.state.shards[origin.name].device == self._device:
                return _Range(origin, nest.starts[1] * dtype.itemsize, size * dtype.itemsize)
        return dense(row_major((size,), dtype), blocks)

    def run(
        self,
        transport: Transport,
        pool: Pool,
        lent: Results,
        outputs: dict[str, torch.Tensor],
        placed: Callable[[int], None] | None,
    ) -> None:
        """Runs `pool` as answers come in. `placed` hears of the bytes that go straight into `outputs`."""

        @cache
        def memory(key: Any) -> torch.Tensor:
            return self._buffers[key] if type(key) is str else _bytes(lent[key][0] if key in lent else outputs[key[1]])

        def tensor(data: _Range | torch.Tensor) -> torch.Tensor:
            return memory(data.memory).narrow(0, data.start, data.length) if isinstance(data, _Range) else data

        def work(function: Callable[..., object], *arguments: object) -> None:
            if transport.failure is None:
                with transport.surviving():
                    function(*arguments)

        def take_in(arrived: Sequence[tuple[Call, _Range]]) -> None:
            for call, place in arrived:
                pool.supply(call, tensor(place).view(call.results[0].dtype))
            pool.run()
            for call, _ in arrived:
                if call in pool.results:  # a block waits for more, and the buffer is about to be filled again
                    pool.results[call] = [pool.results[call][0].clone()]

        work(pool.run)
        for messages, packing, arrived in self._steps:
            if packing is not None:
                work(packing.run, lent)
            transport.exchange([Message(sender, receiver, tensor(data)) for sender, receiver, data in messages])
            if placed and (ranges := [at for _, _, at in messages if type(at) is _Range and type(at.memory) is tuple]):
                work(placed, sum([at.length for at in ranges]))
            if arrived:
                work(take_in, arrived)


def _batches(
    messages: list[Message[_Data]], limit: int
) -> Iterator[tuple[list[Message[Any]], list[tuple[Value, _Range]]]]:
    """The messages in order, and the values to compute first, whenever those fill the buffer for sending."""
    batch: list[Message[Any]] = []
    packed: dict[int, tuple[Value, _Range]] = {}
    used = 0
    for message in in_order(messages):
        if isinstance(value := message.data, Value):
            if id(value) not in packed:
                if packed and used + value.nbytes > limit:
                    yield batch, list(packed.values())
                    batch, packed, used = [], {}, 0
                packed[id(value)] = value, _Range("sent", used, value.nbytes)
                used = _aligned(used + value.nbytes)
            message = Message(message.sender, message.receiver, packed[id(value)][1])
        batch.append(message)
    yield batch, list(packed.values())


def _expression(instructions: bytes, read_count: int) -> Any:
    return assembled_from(pickle.loads(instructions), read_count)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _bytes(contiguous: torch.Tensor) -> torch.Tensor:
    return contiguous.detach().as_strided((contiguous.numel(),), (1,)).view(torch.uint8)
