"""Steps that the ranks of a process group take together, so that all go on or all raise."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from regiontensor.errors import CheckpointError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")

_LONGEST_CAUSE = 2000  # every rank receives every cause, padded to the longest


def place_in(group: "ProcessGroup | None") -> tuple[int, int]:
    """This process's rank in `group`, and the number of ranks. Without a group, a process is alone."""
    if group is None:
        return 0, 1
    import torch.distributed as dist

    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("This rank is not in `group`. Make the call only on the ranks that are.")
    return rank, dist.get_world_size(group)


@contextmanager
def together(group: "ProcessGroup | None") -> Iterator[None]:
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


def from_first(group: "ProcessGroup | None", value: T) -> T:
    """The `value` that rank 0 of `group` passed. It must be picklable."""
    if group is None:
        return value
    import torch.distributed as dist

    box = [value]
    with communicating():
        dist.broadcast_object_list(box, group=group, group_src=0)
    return box[0]


def from_all(group: "ProcessGroup", value: T) -> list[T]:
    """The `value` that each rank of `group` passed. It must be picklable."""
    import torch.distributed as dist

    values: list[Any] = [None] * dist.get_world_size(group)
    with communicating():
        dist.all_gather_object(values, value, group=group)
    return values


@contextmanager
def communicating() -> Iterator[None]:
    """Say what a failure of the transport means."""
    try:
        yield
    except RuntimeError as error:
        raise CheckpointError(
            f"Another rank has died, or did not arrive within the group's timeout: {error}"
        ) from error
