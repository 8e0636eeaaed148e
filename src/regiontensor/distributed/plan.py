"""A plan that the ranks of a group make together, and execute together."""

import secrets
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from regiontensor.compat import without_collection, without_overrides
from regiontensor.distributed.agreement import compare, conversion_claims, for_each, replica_claims
from regiontensor.distributed.collective import device_of, from_all, to_each, together
from regiontensor.distributed.exchange import Exchange, asked_of_each
from regiontensor.distributed.locating import group_states
from regiontensor.distributed.replicas import Replicas
from regiontensor.distributed.requests import Request, Requests
from regiontensor.distributed.state import OPENED
from regiontensor.distributed.transport import Transport
from regiontensor.errors import CheckpointError
from regiontensor.planning.destinations import Fresh
from regiontensor.planning.locate import Absent
from regiontensor.planning.overlaps import depths
from regiontensor.planning.schedule import Output
from regiontensor.regions.layout import CPU
from regiontensor.regions.sources import Source
from regiontensor.regions.values import Value
from regiontensor.runtime.live import LiveSources
from regiontensor.runtime.plan import Plan, Progress, check_positive, counting, default_budget

_LIVE_BUDGET = 128 << 20
"""A trainer has little to spare. A quarter each goes to sending, receiving, packing and the rank's own plan."""

_MOST_ROUNDS = 10_000


class _Offer(NamedTuple):
    digests: bytes
    budget: int | None
    default_budget: int
    tokens: set[str]
    has_accelerator: bool
    number: int


class SharedPlan(Plan):
    """Each rank fetches what it needs of the others' live shards.

    Args:
        shares_reads: Whether ranks that are to hold the same stored values divide the reading.
        converted: Gives what the ranks should agree on: their conversion, and the names that go to DTensors.
    """

    def __init__(
        self,
        outputs: Sequence[Output],
        group: dist.ProcessGroup,
        *,
        shares_reads: bool = True,
        converted: Callable[[], tuple[Mapping[str, Value], Collection[str]]] = lambda: ({}, ()),
        **options: Any,
    ) -> None:
        self._group = group
        self._fresh = [name for name, _, destination in outputs if type(destination) is Fresh]
        self._exchange: Exchange | None = None
        self._repeats: list[tuple[torch.Tensor, str]] = []
        with _planning(group):
            self._replicas = Replicas(outputs if shares_reads else (), options.get("leaves", {}), group.rank())
            own = _offer(outputs, group, self._replicas.digests, options.get("buffer_size"))
        offers = from_all(group, own)
        tokens, self._number = set().union(*[offer.tokens for offer in offers]), offers[0].number
        self._device = device_of(group, bool(tokens) and all(offer.has_accelerator for offer in offers))
        self._trades = any(offer.digests for offer in offers)
        budget = min([offer.budget or (_LIVE_BUDGET if tokens else offer.default_budget) for offer in offers])
        with _planning(group):
            if tokens:
                options["buffer_size"] = budget = max(budget // 4, 1)
            if shares_reads:
                outputs = self._replicas.divide([offer.digests for offer in offers], budget)
            outputs, requests = self._fetching(outputs, options.get("leaves", {}), budget) if tokens else (outputs, [])
            super().__init__(outputs, **options)
            for file in self.files:
                if isinstance(file, Absent):
                    file.open()  # a leaf with no file raises now, before another rank writes
            asking = asked_of_each(requests, group.size())
        if tokens:
            asked = to_each(group, asking)
            with _planning(group):
                packing = {"threads": self._threads, "buffer_size": budget}
                self._exchange = Exchange(requests, asked, group.rank(), budget, self._device, packing)
                self._live = LiveSources(used := self._schedule.locator.live | self._exchange.served)
                states = [state for token in tokens if (state := OPENED.get(token))]
                claims = for_each([*conversion_claims(*converted()), *replica_claims(states, used)], group.size())
            claims = to_each(group, claims)
            with together(group):
                compare(claims)

    def _fetching(
        self, outputs: Sequence[Output], leaves: Mapping[str, Source], round_size: int
    ) -> tuple[list[Output], list[Request]]:
        """The outputs, of which those that other ranks have a part in are now made from their answers."""
        tensors = {index: tensor for index, (_, _, tensor) in enumerate(outputs) if isinstance(tensor, torch.Tensor)}
        overlap = bool(depths(tensors))  # then their order matters
        stored, live, blocks, firsts = [], [], [], dict[object, str]()
        for index, (name, value, destination) in enumerate(outputs):
            if not group_states(own := value.blocks) and not overlap:
                stored.append((name, value, destination))
                continue
            first = firsts.setdefault((value.shape, value.dtype, *own), name)
            if first != name and index in tensors and not overlap:
                self._repeats.append((tensors[index], first))  # tied sources are sent once
            else:
                live.append((name, value, destination))
                blocks += own
        round_size = max(round_size, sum([value.nbytes for _, value, _ in live]) // _MOST_ROUNDS)
        requests = Requests(blocks, leaves, self._group.rank(), round_size, self._device)
        found = requests.local_outputs(live, overlap)
        self._urgent = requests.arguments
        return found + stored, requests.requests

    @cached_property
    def peak_memory(self) -> int:
        messages = self._exchange.buffer_size if self._exchange else 0
        return super().peak_memory + messages + self._replicas.buffer_size

    @cached_property
    def _gpus(self) -> list[torch.device]:
        served = self._exchange.served if self._exchange else ()
        return list({self._device, *super()._gpus, *[each.state.shards[each.name].device for each in served]} - {CPU})

    def execute(self, *, progress: Progress | None = None) -> dict[str, torch.Tensor]:
        group, transport, given = self._group, Transport(self._group), self._replicas.tensors
        finished = counting(progress, self._schedule.nbytes + sum([value.nbytes for _, value, _ in self._urgent]))
        with together(group, self._number), without_overrides():
            if self._check is not None:
                self._check()
            pool = self._bound(finished, lent := self._live.bind(given.values()))
            torch.autograd.graph.increment_version(given.values())
            loaded = given or {name: pool.tensors[self._schedule.memories[name]] for name in self._fresh}
            buffer = torch.empty(self._replicas.buffer_size, dtype=torch.uint8, device=self._device)
        with without_overrides(), torch.inference_mode(), _saying_if_written(bool(given and self._exchange)):
            if self._exchange is not None:
                self._exchange.run(transport, pool, lent, loaded, finished)
            with together(group):
                transport.raise_failure()
                pool.run()
                for tensor, first in self._repeats:
                    tensor.copy_(loaded[first])
                self._synchronize()
            if self._trades:
                self._replicas.trade(transport, buffer)
                with together(group):
                    transport.raise_failure()
                    self._synchronize()
        with together(group):
            if self._finish is not None:
                self._finish(loaded)
        return loaded


@contextmanager
def _planning(group: dist.ProcessGroup) -> Iterator[None]:
    with together(group), without_overrides(), without_collection():
        yield


@contextmanager
def _saying_if_written(is_written: bool) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        error.args = (f"{error}\nThe target is partly written, so do not use it.",) if is_written else error.args
        raise


def _offer(outputs: Sequence[Output], group: dist.ProcessGroup, digests: bytes, budget: int | None) -> _Offer:
    states = group_states([block for _, value, _ in outputs for block in value.contents.blocks])
    if any(state.group is not group for state in states):
        raise ValueError("Pass the same `group` that `open_state_dict` was given.")
    check_positive("buffer_size", budget)
    devices = {getattr(destination, "device", CPU) for _, _, destination in outputs}
    devices |= {shard.device for state in OPENED.values() if state.group is group for shard in state.shards.values()}
    tokens = {state.token for state in states}
    return _Offer(digests, budget, default_budget(), tokens, devices != {CPU}, secrets.randbits(62))
