"""Steps that the ranks of a process group take together, so that all go on or all raise.

They call the group's own methods, since a group that joins two jobs is unknown to `torch.distributed`'s functions.
"""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from regiontensor.compat import device_types, without_overrides
from regiontensor.errors import CheckpointError
from regiontensor.regions.layout import CPU

T = TypeVar("T")

TAG = 0x7274  # keeps our messages apart from any that the caller has in flight
_LONGEST_CAUSE = 2000  # every rank receives every cause, padded to the longest


def place_in(group: dist.ProcessGroup | None) -> tuple[int, int]:
    """This process's rank in `group`, and the number of ranks. Without a group, a process is alone."""
    if group is None:
        return 0, 1
    if group == dist.GroupMember.NON_GROUP_MEMBER:  # type: ignore[comparison-overlap]
        raise ValueError("This rank is not in `group`. Make the call only on the ranks that are.")
    return group.rank(), group.size()


def device_of(group: dist.ProcessGroup, prefers_accelerator: bool = False) -> torch.device:
    """Where tensors must lie for `group` to send them."""
    kinds, accelerator = device_types(group), torch.accelerator.current_accelerator()
    if accelerator and ("cpu" not in kinds or (prefers_accelerator and accelerator.type in kinds)):
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return CPU


@contextmanager
def together(group: dist.ProcessGroup | None, step: int = 0) -> Iterator[None]:
    """Wait at the end of the block for every rank. If the block raised on any of them, raise on all.

    A rank that failed raises its own exception, and the others a `CheckpointError` that quotes it. The block itself
    must make no collective call, since a rank that has already failed would not join it. Ranks that give
    different numbers for the `step` raise too.
    """
    if group is None:
        yield
        return
    place_in(group)
    try:
        yield
    except BaseException as error:
        with suppress(CheckpointError):  # this rank's own cause says more than a lost connection
            from_all(group, f"{type(error).__name__}: {error}".removesuffix(": ")[:_LONGEST_CAUSE], step)
        raise
    failures = [(rank, cause) for rank, cause in enumerate(from_all(group, None, step)) if cause is not None]
    if failures:
        rank, cause = failures[0]
        others = f" ({len(failures)} ranks failed in all)" if len(failures) > 1 else ""
        raise CheckpointError(f"Rank {rank} failed{others}: {cause}")


def from_first(group: dist.ProcessGroup | None, value: T) -> T:
    """The `value` that rank 0 of `group` passed. It must be picklable."""
    if group is None:
        return value
    data = b"" if group.rank() else _pickled(value)
    with communicating():
        tensor = _tensor(group, data.ljust(_sizes(group, data)[0]))
        group.broadcast([tensor]).wait()
        return _unpickled(tensor.cpu().numpy()) if group.rank() else value


def from_all(group: dist.ProcessGroup, value: T, step: int = 0) -> list[T]:
    """The `value` that each rank of `group` passed. It must be picklable."""
    data = _pickled(value)
    with communicating():
        if not any(sizes := _sizes(group, data, step)):
            return [value] * len(sizes)
        rows = _gathered(group, _tensor(group, data.ljust(max(sizes)))).numpy()
    return [_unpickled(row[:size]) for row, size in zip(rows, sizes)]


def to_each(group: dist.ProcessGroup, values: Sequence[T]) -> list[T]:
    """Send each rank its one of `values`. Gives what each rank had for this one."""
    parts = list(map(_pickled, values))
    sent = list(map(len, parts))
    with communicating():
        _call_roll(group)
        counts = torch.tensor([sent, sent], device=device_of(group))
        group.alltoall_base(counts[1], counts[0], [], []).wait()
        received = counts[1].tolist()
        data = counts.new_empty(sum(received), dtype=torch.uint8)
        group.alltoall_base(data, _tensor(group, b"".join(parts)), received, sent).wait()
        array = data.cpu().numpy()
    return [_unpickled(array[start:stop]) for start, stop in pairwise([0, *accumulate(received)])]


def _pickled(value: object) -> bytes:
    return b"" if value is None else pickle.dumps(value)


def _unpickled(data: np.ndarray) -> Any:
    return pickle.loads(data.data) if len(data) else None


def _tensor(group: dist.ProcessGroup, data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy()).to(device_of(group))


def _sizes(group: dist.ProcessGroup, data: bytes, step: int = 0) -> list[int]:
    _call_roll(group)
    sizes, steps = _gathered(group, torch.tensor([len(data), step], device=device_of(group))).T.tolist()
    if len(set(steps)) > 1:
        raise CheckpointError("The ranks disagree about the plan to run. All must make the same calls, in one order.")
    return sizes  # type: ignore[no-any-return]


def _gathered(group: dist.ProcessGroup, tensor: torch.Tensor) -> torch.Tensor:
    rows = tensor.new_empty(group.size(), len(tensor))
    group.allgather([list(rows)], [tensor]).wait()
    return rows.cpu()


def _call_roll(group: dist.ProcessGroup) -> None:
    """On the CPU, rank 0 hears from each rank, and tells each who is gone.

    Gloo gathers in a ring, where only the neighbours of a dead rank notice. The rest would wait for the timeout.
    """
    if device_of(group) != CPU:
        return
    gone, cause = torch.zeros(1, dtype=torch.int64, device=CPU), None
    if group.rank():
        group.send([gone], 0, TAG).wait()
        group.recv([gone], 0, TAG).wait()
    else:
        others = range(1, group.size())
        for rank in others:
            try:
                group.recv([torch.empty_like(gone)], rank, TAG).wait()
            except RuntimeError as error:
                gone, cause = gone.fill_(rank), error
        for rank in others:
            with suppress(RuntimeError):
                group.send([gone], rank, TAG).wait()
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
