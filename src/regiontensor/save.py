"""Save tensors as safetensors files, alone or as one rank of a group."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from regiontensor.collective import from_first, place_in, together
from regiontensor.errors import CheckpointError
from regiontensor.formats.replacing import check_extra_name, replacement
from regiontensor.formats.writing import INDEX_FILE, Description, Shard, index_of, lay_out, parse_size
from regiontensor.keys import check_dict
from regiontensor.pauses import without_collection
from regiontensor.plan.destinations import FileRange
from regiontensor.plan.plan import Plan
from regiontensor.storage.commit import Staging
from regiontensor.storage.paths import is_url
from regiontensor.trace.values import Value, value_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def save_checkpoint(
    tensors: Mapping[str, torch.Tensor],
    directory: str | os.PathLike[str],
    *,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    group: "ProcessGroup | None" = None,
    progress: Callable[[int, int], None] | None = None,
    threads: int | None = None,
    buffer_size: int | None = None,
) -> None:
    """Write symbolic and real `tensors` into `directory` as safetensors files, named as Hugging Face names them.

    However the save ends, the directory never opens as a half-written or mixed checkpoint, and no data is lost.

    Args:
        max_shard_size: Bytes of data in a file, as a number or as text like "5GB". A larger tensor gets its own file.
        overwrite: Replace the checkpoint in `directory`, which may be the one that `tensors` come from.
        group: A process group whose ranks share a file system and all make this call with the same tensors. Each
            writes an equal share of the bytes. If one fails, all raise.
        progress: Called with the bytes done and the bytes in all, of this rank's share.
        threads: How many threads read and write.
        buffer_size: The budget for staging buffers, in bytes.
    """
    write_checkpoint(
        tensors,
        directory,
        extra_files={},
        max_shard_size=max_shard_size,
        overwrite=overwrite,
        group=group,
        progress=progress,
        threads=threads,
        buffer_size=buffer_size,
    )


def write_checkpoint(
    tensors: Mapping[str, torch.Tensor],
    directory: str | os.PathLike[str],
    *,
    extra_files: Mapping[str, bytes],
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    group: "ProcessGroup | None" = None,
    progress: Callable[[int, int], None] | None = None,
    threads: int | None = None,
    buffer_size: int | None = None,
) -> None:
    """`save_checkpoint`, with small files that are committed together with the weights.

    Rank 0 alone creates and commits files, so only its `extra_files` and `overwrite` count.
    """
    rank, rank_count = place_in(group)
    with together(group), without_collection():
        check_dict(tensors)
        path, shard_size = local_path(directory), parse_size(max_shard_size)
        for name in extra_files:
            check_extra_name(name)
        values = {name: value_of(tensor, name) for name, tensor in tensors.items()}
        own = [Description(name, tuple(value.shape), value.dtype) for name, value in values.items()]

    # Rank 0's order holds for all: a converter that walks a set yields another order in each process.
    token, agreed, agreed_size = from_first(group, (uuid.uuid4().hex, own if rank == 0 else [], shard_size))
    with together(group), without_collection():
        if rank:
            _check_agreement(own, agreed, shard_size, agreed_size)
        shards = lay_out(agreed, shard_size)
        staging = Staging(path, token)
        plan = Plan(list(_share(values, shards, staging, rank, rank_count)), threads=threads, buffer_size=buffer_size)

    with ExitStack() as attempt:
        was_replaced = replacing = False
        with together(group):
            if rank == 0:
                was_replaced = attempt.enter_context(staging.begin())
                replacing = any(replacement(path, extra_files, overwrite))
                if replacing and not values:
                    raise CheckpointError(f"There are no tensors to save, so the checkpoint in {path} is kept.")
        was_replaced, replacing = from_first(group, (was_replaced, replacing))
        with together(group):
            if was_replaced and _reads_from(plan, path):
                raise converted_already(path)
            new = _create(staging, shards, extra_files) if rank == 0 else []
        with together(group):
            plan.execute(progress=progress)
            if replacing and rank:  # only its own host can flush what a rank wrote
                for shard in shards:
                    staging.file(shard.name).sync()
        with together(group), attempt.pop_all():
            if rank == 0:
                hidden, old = replacement(path, extra_files, overwrite)  # again, since writing can take hours
                staging.commit(hidden=hidden, old=old, new=new)


def converted_already(directory: Path) -> CheckpointError:
    return CheckpointError(
        f"An interrupted save had already replaced the checkpoint in {directory}, so it holds the result and "
        "this save would convert that a second time. It is now cleaned up, and nothing is left to do. "
        "If you do mean to convert the result, run this again."
    )


def local_path(directory: str | os.PathLike[str]) -> Path:
    text = os.fspath(directory)
    if not text or is_url(text):
        # A URL is not quoted, since it may hold credentials.
        raise CheckpointError("Saving needs the path of a directory on a mounted file system. Save there, then upload.")
    path = Path(text).expanduser().absolute()
    if not os.path.isdir(path) and (path.suffix == ".safetensors" or os.path.isfile(path)):
        raise CheckpointError(f"{path} names a file. Give a directory: the files in it get their standard names.")
    return path


def _check_agreement(own: Sequence[Description], first: Sequence[Description], own_size: int, first_size: int) -> None:
    if own_size != first_size:
        raise CheckpointError(f"max_shard_size is {own_size} here and {first_size} on rank 0. Pass the same on all.")
    if differing := set(own).symmetric_difference(first):
        name = min((description.name for description in differing), key=str)
        here, there = (
            next((f"{dtype} of shape {shape}" for key, shape, dtype in side if key == name), "missing")
            for side in (own, first)
        )
        raise CheckpointError(
            f"The ranks disagree: {name!r} is {here} here and {there} on rank 0. "
            "Every rank must pass the whole checkpoint, not its own shard."
        )


def _share(
    values: Mapping[str, Value], shards: Sequence[Shard], staging: Staging, rank: int, rank_count: int
) -> Iterator[tuple[str, Value, FileRange]]:
    """The elements that start within this rank's part of all the data, taken in the order of the files."""
    total = sum(shard.size - len(shard.header) for shard in shards)
    first, last = total * rank // rank_count, total * (rank + 1) // rank_count
    end = 0
    for shard in shards:
        output = staging.file(shard.name)
        for name, position in shard.positions.items():
            value = values[name]
            begin, end = end, end + value.nbytes
            if first <= begin and end <= last:
                yield name, value, FileRange(output, position)
            elif first < end and begin < last:
                width = value.dtype.itemsize
                start, stop = (-((begin - byte) // width) for byte in (max(first, begin), min(last, end)))
                if start < stop:
                    yield name, value.flat_range(start, stop), FileRange(output, position + start * width)


def _create(staging: Staging, shards: Sequence[Shard], extra_files: Mapping[str, bytes]) -> list[str]:
    """Stage everything but the tensors' data. Returns the names, ending with the one that readers start from."""
    files = [(name, contents, len(contents)) for name, contents in extra_files.items()]
    files += [(shard.name, shard.header, shard.size) for shard in shards]
    if len(shards) > 1:
        index = index_of(shards)
        files.append((INDEX_FILE, index, len(index)))
    for name, head, size in files:
        staging.file(name).create(head, size)
    return [name for name, _, _ in files]


def _reads_from(plan: Plan, directory: Path) -> bool:
    """Whether a source lies in `directory`, or is a link to a file there."""
    parents = {os.path.dirname(path) for file in plan.files for path in (file.name, os.path.realpath(file.name))}
    return os.path.realpath(directory) in map(os.path.realpath, parents)
