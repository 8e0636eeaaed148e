"""Ranks that are to hold the same values each read a part of them, and send it to the others."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from regiontensor.compat import without_collection, without_overrides
from regiontensor.distributed import fingerprints
from regiontensor.distributed.collective import TAG, communicating, from_all, is_on_cpu, together
from regiontensor.planning.destinations import Fresh, Memory, bounds_of
from regiontensor.planning.locate import Absent
from regiontensor.regions.layout import layout_of, reach
from regiontensor.regions.values import Value
from regiontensor.runtime.buffers import bind
from regiontensor.runtime.plan import Plan, Progress, default_budget

_Output = tuple[str, Value, torch.Tensor]
Message = list[torch.Tensor]
"""Byte views of destinations, that travel together."""

_LARGEST_MESSAGE = 16 << 20


class _Team(NamedTuple):
    """Ranks that hold the same outputs, and what each of them sends to all the others."""

    ranks: tuple[int, ...]
    messages: list[list[Message]]
    message_size: int


class SharedPlan:
    """Like `Plan`, but every rank of `group` makes it at once, and executes it at once."""

    def __init__(
        self,
        outputs: Sequence[tuple[str, Value, Any]],
        group: dist.ProcessGroup,
        *,
        finish: Callable[[Mapping[str, torch.Tensor]], None],
        **options: Any,
    ) -> None:
        self._group, self._finish = group, finish
        self._teams: list[_Team] = []
        with together(group), without_overrides(), without_collection():
            placed = [(name, value, _allocated(value, destination)) for name, value, destination in outputs]
            self._tensors = {name: tensor for name, _, tensor in placed}
            offered, own = _offers(placed, fingerprints.Fingerprints(options.get("leaves", {})))
        offers = from_all(group, (b"".join(offered), options.get("buffer_size") or default_budget()))
        with together(group), without_overrides(), without_collection():
            rank, budget = dist.get_rank(group), min(size for _, size in offers)
            for ranks, held in _holders(offered, [digests for digests, _ in offers]):
                shares = _shares(held, len(ranks))
                own += [_part(*part) for part in shares[ranks.index(rank)]]
                size = max(min(budget // len(ranks), _LARGEST_MESSAGE), 1)
                if len(ranks) > 1:
                    self._teams.append(_Team(ranks, [_messages(share, size) for share in shares], size))
            self._own = Plan(own, **options)
            for file in self._own.files:
                if isinstance(file, Absent):
                    file.open()  # a leaf with no file raises now, before another rank writes

    def execute(self, *, progress: Progress | None = None) -> None:
        with together(self._group):
            trade = _Trade(self._group, max([len(team.ranks) * team.message_size for team in self._teams], default=0))
            self._own.execute(progress=progress)
        with without_overrides(), torch.inference_mode():
            for team in self._teams:
                for messages in zip_longest(*team.messages):
                    trade.round(team, messages)
        with together(self._group):
            torch.autograd.graph.increment_version(self._tensors.values())
            if trade.failure is not None:
                raise trade.failure
        with together(self._group):
            self._finish(self._tensors)


def _allocated(value: Value, destination: torch.Tensor | Fresh) -> torch.Tensor:
    if isinstance(destination, Fresh):
        destination = torch.empty(value.shape, dtype=value.dtype, device=destination.device)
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


def _messages(share: list[tuple[_Output, int, int]], size: int) -> list[Message]:
    messages: list[Message] = []
    room = 0
    for (_, _, tensor), start, stop in share:
        for piece in _flat(tensor, start, stop).view(torch.uint8).split(size):
            if len(piece) > room:
                messages.append([])
                room = size
            messages[-1].append(piece)
            room -= len(piece)
    return messages


class _Trade:
    """A rank that fails keeps taking its turns, since its peers wait for them. It tells them afterwards."""

    def __init__(self, group: dist.ProcessGroup, buffer_size: int) -> None:
        self._group, self._rank = group, dist.get_rank(group)
        device = "cpu" if is_on_cpu(group) else torch.accelerator.current_accelerator()
        with without_overrides():
            self._buffer = torch.empty(buffer_size, dtype=torch.uint8, device=device)
        self.failure: Exception | None = None

    def round(self, team: _Team, messages: Sequence[Message | None]) -> None:
        """Each rank of the team sends its one of `messages` to the others."""
        operations, received = [], []
        for index, (owner, message) in enumerate(zip(team.ranks, messages)):
            if message is None:
                continue
            sizes = list(map(len, message))
            direct = len(message) == 1 and message[0].device == self._buffer.device
            slot = message[0] if direct else self._buffer.narrow(0, index * team.message_size, sum(sizes))
            staged = [] if direct else list(zip(message, slot.split(sizes)))
            if owner == self._rank:
                self._copy([(copy, piece) for piece, copy in staged])
                peers = [peer for peer in team.ranks if peer != owner]
                operations += [dist.P2POp(dist.isend, slot, None, self._group, TAG, peer) for peer in peers]
            else:
                received += staged
                operations.append(dist.P2POp(dist.irecv, slot, None, self._group, TAG, owner))
        # NCCL needs them in one batch. On the CPU, a batch would end at the first dead peer and leave the rest waiting.
        pending = []
        for batch in [[operation] for operation in operations] if self._buffer.is_cpu else [operations]:
            with self._surviving(), communicating():
                pending += dist.batch_isend_irecv(batch)
        for work in pending:
            with self._surviving(), communicating():
                work.wait()
        self._copy(received)

    def _copy(self, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        with self._surviving():
            for destination, source in pairs if self.failure is None else ():
                destination.copy_(source)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = self.failure or error
