"""Steps that the ranks of a process group take together, so that all go on or all raise."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from regiontensor.compat import without_overrides
from regiontensor.errors import CheckpointError

T = TypeVar("T")

TAG = 0x7274  # keeps our messages apart from any that the caller has in flight
_LONGEST_CAUSE = 2000  # every rank receives every cause, padded to the longest


def place_in(group: dist.ProcessGroup | None) -> tuple[int, int]:
    """This process's rank in `group`, and the number of ranks. Without a group, a process is alone."""
    if group is None:
        return 0, 1
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("This rank is not in `group`. Make the call only on the ranks that are.")
    return rank, dist.get_world_size(group)


@contextmanager
def together(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Wait at the end of the block for every rank. If the block raised on any of them, raise on all.

    A rank that failed raises its own exception, and the others a `CheckpointError` that quotes it. The block itself
    must make no collective call, since a rank that has already failed would not join it.
    """
    if group is None:
        yield
        return
    place_in(group)
    try:
        yield
    except BaseException as error:
        with suppress(CheckpointError):  # this rank's own cause says more than a lost connection
            from_all(group, f"{type(error).__name__}: {error}".removesuffix(": ")[:_LONGEST_CAUSE])
        raise
    failures = [(rank, cause) for rank, cause in enumerate(from_all(group, None)) if cause is not None]
    if failures:
        rank, cause = failures[0]
        others = f" ({len(failures)} ranks failed in all)" if len(failures) > 1 else ""
        raise CheckpointError(f"Rank {rank} failed{others}: {cause}")


def from_first(group: dist.ProcessGroup | None, value: T) -> T:
    """The `value` that rank 0 of `group` passed. It must be picklable."""
    if group is None:
        return value
    box = [value]
    with communicating():
        dist.broadcast_object_list(box, group=group, group_src=0)
    return box[0]


def from_all(group: dist.ProcessGroup, value: T) -> list[T]:
    """The `value` that each rank of `group` passed. It must be picklable."""
    values: list[Any] = [None] * dist.get_world_size(group)
    with communicating():
        if is_on_cpu(group):
            _call_roll(group)
        dist.all_gather_object(values, value, group=group)
    return values


def is_on_cpu(group: dist.ProcessGroup) -> bool:
    return "cpu:" in dist.get_backend_config(group)


def _call_roll(group: dist.ProcessGroup) -> None:
    """Rank 0 hears from each rank, and tells each who is gone.

    Gloo gathers in a ring, where only the neighbours of a dead rank notice. The rest would wait for the timeout.
    """
    gone, cause = torch.zeros(1, dtype=torch.int64, device="cpu"), None
    if dist.get_rank(group):
        dist.send(gone, group=group, group_dst=0, tag=TAG)
        dist.recv(gone, group=group, group_src=0, tag=TAG)
    else:
        others = range(1, dist.get_world_size(group))
        for rank in others:
            try:
                dist.recv(torch.empty_like(gone), group=group, group_src=rank, tag=TAG)
            except RuntimeError as error:
                gone, cause = gone.fill_(rank), error
        for rank in others:
            with suppress(RuntimeError):
                dist.send(gone, group=group, group_dst=rank, tag=TAG)
    if gone.item():
        raise RuntimeError(f"rank {gone.item()} does not answer") from cause


@contextmanager
def communicating() -> Iterator[None]:
    """Say what a failure of the transport means. Its tensors stay real, even inside `tracing()`."""
    try:
        with without_overrides():
            yield
    except RuntimeError as error:
        raise CheckpointError(
            f"Another rank has died, or did not arrive within the group's timeout: {error}"
        ) from error
