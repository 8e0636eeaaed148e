"""Ranks that are to hold the same values each read a part of them, and send it to the others."""

from collections.abc import Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

import numpy as np
import torch

from regiontensor.distributed import fingerprints
from regiontensor.distributed.transport import Message, Transport, in_order
from regiontensor.planning.destinations import Destination, Fresh, Memory, bounds_of
from regiontensor.planning.schedule import Output
from regiontensor.regions.layout import layout_of, reach
from regiontensor.regions.sources import Source
from regiontensor.regions.values import Value
from regiontensor.runtime.buffers import bind

_Output = tuple[str, Value, torch.Tensor]
_Pieces = list[torch.Tensor]
"""Byte views of destinations, that travel together."""

_LARGEST_MESSAGE = 16 << 20


class _Team(NamedTuple):
    """Ranks that hold the same outputs, and what each of them sends to all the others."""

    ranks: tuple[int, ...]
    messages: list[list[_Pieces]]
    message_size: int


class Replicas:
    """Ranks tell each other their `digests`. Then each can `divide` the reads, and after its own it can `trade`."""

    def __init__(self, outputs: Sequence[Output], leaves: Mapping[str, Source], rank: int) -> None:
        placed = [(name, value, _allocated(value, destination)) for name, value, destination in outputs]
        self.tensors = {name: tensor for name, _, tensor in placed}
        self._offered, self._rest = _offers(placed, fingerprints.Fingerprints(leaves))
        self.digests, self._rank = b"".join(self._offered), rank
        self._teams: list[_Team] = []

    def divide(self, digests: list[bytes], budget: int) -> list[Output]:
        """What this rank is to produce itself."""
        own: list[Output] = list(self._rest)
        for ranks, held in _holders(self._offered, digests):
            shares = _shares(held, len(ranks))
            own += [_part(*part) for part in shares[ranks.index(self._rank)]]
            size = max(min(budget // len(ranks), _LARGEST_MESSAGE), 1)
            if len(ranks) > 1:
                self._teams.append(_Team(ranks, [_messages(share, size) for share in shares], size))
        return own

    @property
    def buffer_size(self) -> int:
        return max([len(team.ranks) * team.message_size for team in self._teams], default=0)

    def trade(self, transport: Transport, buffer: torch.Tensor) -> None:
        for team in self._teams:
            for pieces in zip_longest(*team.messages):
                self._round(transport, buffer, team, pieces)

    def _round(self, transport: Transport, buffer: torch.Tensor, team: _Team, all_: Sequence[_Pieces | None]) -> None:
        """Each rank of the team sends its pieces to the others."""
        messages, received = [], []
        for index, (owner, pieces) in enumerate(zip(team.ranks, all_)):
            if pieces is None:
                continue
            sizes = list(map(len, pieces))
            direct = len(pieces) == 1 and pieces[0].device == buffer.device
            slot = pieces[0] if direct else buffer.narrow(0, index * team.message_size, sum(sizes))
            staged = [] if direct else list(zip(pieces, slot.split(sizes)))
            if owner == self._rank:
                _copy(transport, [(copy, piece) for piece, copy in staged])
                messages += [Message(owner, peer, slot) for peer in team.ranks if peer != owner]
            else:
                received += staged
                messages.append(Message(owner, self._rank, slot))
        transport.exchange(in_order(messages))
        _copy(transport, received)


def _copy(transport: Transport, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    with transport.surviving():
        for destination, source in pairs if transport.failure is None else ():
            destination.copy_(source)


def _allocated(value: Value, destination: Destination) -> torch.Tensor:
    if isinstance(destination, Fresh):
        destination = torch.empty(value.shape, dtype=value.dtype, device=destination.device)
    assert isinstance(destination, torch.Tensor)
    bind([Memory(bounds_of(layout_of(destination)), destination.device, destination)])
    return destination.detach()


def _offers(outputs: list[_Output], prints: fingerprints.Fingerprints) -> tuple[dict[bytes, _Output], list[_Output]]:
    """The outputs that can arrive as plain bytes, by fingerprint, and the rest."""
    spans = sorted(
        (tensor.data_ptr(), reach(layout_of(tensor)) * tensor.dtype.itemsize, name) for name, _, tensor in outputs
    )
    overlapping: set[str] = set()
    end, furthest = 0, ""
    for start, size, name in spans:
        if start < end:
            overlapping |= {name, furthest}
        end, furthest = max((end, furthest), (start + size, name))
    offered, rest = {}, []
    for output in outputs:
        name, value, tensor = output
        plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg() or name in overlapping)
        if plain and tensor.numel() and (digest := prints.of(name, value)):
            offered[digest] = output
        else:
            rest.append(output)
    return offered, rest


def _holders(offered: dict[bytes, _Output], offers: list[bytes]) -> list[tuple[tuple[int, ...], list[_Output]]]:
    """The outputs, grouped by the ranks that offered them. Every rank gets its groups in the same order."""
    kind = np.dtype(f"S{fingerprints.SIZE}")
    mine = np.frombuffer(b"".join(offered), kind)
    matches = {digests: np.isin(mine, np.frombuffer(digests, kind)) for digests in set(offers)}
    grouped: dict[bytes, list[_Output]] = {}
    for output, column in zip(offered.values(), np.stack([matches[digests] for digests in offers], 1)):
        grouped.setdefault(column.tobytes(), []).append(output)
    return [
        (tuple(np.frombuffer(column, bool).nonzero()[0].tolist()), sorted(grouped[column], key=lambda held: held[0]))
        for column in sorted(grouped)
    ]


def _shares(outputs: list[_Output], count: int) -> list[list[tuple[_Output, int, int]]]:
    """For each of `count` ranks, an equal share of the bytes, as outputs with a first and a last element."""
    total = sum(value.nbytes for _, value, _ in outputs)
    shares: list[list[tuple[_Output, int, int]]] = [[] for _ in range(count)]
    passed = 0
    for output in outputs:
        size, width = output[1].nbytes, output[1].dtype.itemsize
        first, last = passed * count // total, (passed + size - 1) * count // total
        cuts = [(total * owner // count - passed) // width for owner in range(first + 1, last + 1)]
        for owner, (start, stop) in enumerate(pairwise([0, *cuts, size // width]), first):
            if start < stop:
                shares[owner].append((output, start, stop))
        passed += size
    return shares


def _flat(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return tensor.as_strided((stop - start,), (1,), tensor.storage_offset() + start)


def _part(output: _Output, start: int, stop: int) -> _Output:
    name, value, tensor = output
    return (
        output if stop - start == tensor.numel() else (name, value.flat_range(start, stop), _flat(tensor, start, stop))
    )


def _messages(share: list[tuple[_Output, int, int]], size: int) -> list[_Pieces]:
    messages: list[_Pieces] = []
    room = 0
    for (_, _, tensor), start, stop in share:
        for piece in _flat(tensor, start, stop).view(torch.uint8).split(size):
            if len(piece) > room:
                messages.append([])
                room = size
            messages[-1].append(piece)
            room -= len(piece)
    return messages
