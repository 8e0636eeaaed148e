"""Messages between pairs of ranks, in an order that cannot deadlock."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from regiontensor.distributed.collective import TAG, communicating

T = TypeVar("T")

_MOST_AT_ONCE = 128
"""NCCL can deadlock on a batch of very many operations."""


class Message(NamedTuple, Generic[T]):
    sender: int
    receiver: int
    data: T


def in_order(messages: Sequence[Message[T]]) -> list[Message[T]]:
    """Every rank sorts its part of one order of all messages, so the first that is left can always go.

    Pairs with equal keys have no rank in common, and so all ranks are busy at once.
    """
    return sorted(messages, key=lambda message: (message.sender ^ message.receiver, message.sender))


class Transport:
    """A rank that fails keeps taking its turns, since its peers wait for them. It tells them afterwards."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._rank = group, group.rank()
        self.failure: BaseException | None = None

    def exchange(self, messages: Sequence[Message[torch.Tensor]]) -> None:
        """Send and receive `messages`, which are `in_order`. Both ends may divide them into calls as they like."""
        for first in range(0, len(messages), _MOST_AT_ONCE):
            batch, pending = messages[first : first + _MOST_AT_ONCE], []
            # NCCL makes a communicator for each pair outside a batch. Gloo would end a batch at the first dead peer.
            is_batched = type(self._group) is dist.ProcessGroup and not batch[0].data.is_cpu
            for start in [partial(self._start_all, batch)] if is_batched else [partial(self._start, m) for m in batch]:
                with self.surviving(), communicating():
                    pending += start()
            for work in pending:
                with self.surviving(), communicating():
                    work.wait()

    def _start(self, message: Message[torch.Tensor]) -> list[dist.Work]:
        sender, receiver, tensor = message
        if sender == self._rank:
            return [self._group.send([tensor], receiver, TAG)]
        return [self._group.recv([tensor], sender, TAG)]

    def _start_all(self, messages: Sequence[Message[torch.Tensor]]) -> list[dist.Work]:
        return dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, tensor, None, self._group, TAG, receiver)
                if sender == self._rank
                else dist.P2POp(dist.irecv, tensor, None, self._group, TAG, sender)
                for sender, receiver, tensor in messages
            ]
        )

    def raise_failure(self) -> None:
        if self.failure is not None:
            raise self.failure

    @contextmanager
    def surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = self.failure or error
