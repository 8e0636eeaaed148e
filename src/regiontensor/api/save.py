"""Save tensors as safetensors files, alone or as one rank of a group."""

import os
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from regiontensor.api.load import OpenedCheckpoint
from regiontensor.api.naming import choose_name, config_of, reads_from, source_in, with_named_weights
from regiontensor.compat import without_collection
from regiontensor.distributed.collective import from_first, place_in, together
from regiontensor.distributed.fingerprints import Checksums
from regiontensor.distributed.plan import SharedPlan
from regiontensor.distributed.writers import share_of
from regiontensor.errors import CheckpointError
from regiontensor.filling.keys import check_dict
from regiontensor.formats.headers import Checkpoint
from regiontensor.formats.names import BaseName
from regiontensor.formats.replacing import Destination, ExtraFiles, check_extra_files
from regiontensor.formats.writing import Description, Shard, index_of, lay_out, parse_size
from regiontensor.io.commit import Staging
from regiontensor.io.file import File
from regiontensor.io.output import MOST_OPEN
from regiontensor.io.paths import is_url
from regiontensor.planning.destinations import FileRange
from regiontensor.regions.layout import row_major
from regiontensor.regions.sources import Extent, Source
from regiontensor.regions.values import Value, whole
from regiontensor.runtime.plan import Plan, Progress
from regiontensor.trace.wrapping import value_of


def save_checkpoint(
    tensors: Mapping[str, torch.Tensor],
    directory: str | os.PathLike[str],
    *,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    overwrite: bool = False,
    sync: bool = True,
    group: ProcessGroup | None = None,
    progress: Progress | None = None,
    threads: int | None = None,
    buffer_size: int | None = None,
) -> None:
    """Write symbolic and real `tensors` into `directory` as safetensors files, named as Hugging Face names them.

    However the save ends, the directory never opens as a half-written or mixed checkpoint, and no data is lost.

    Args:
        max_shard_size: Bytes of data in a file, as a number or as text like "5GB", which is the default. A larger
            tensor gets its own file.
        metadata: Strings for the header of each file. By default those of `tensors`, if `open_checkpoint` gave that
            dict, or those of the checkpoint that is converted in place.
        overwrite: Replace the checkpoint in `directory`, which may be the one that `tensors` come from.
        sync: Return only when the files would survive a power cut. A save that replaces files always does.
        group: A process group whose ranks share a file system and all make this call with the same tensors. Each
            writes what it holds of live tensors, and an equal share of the rest. If one fails, all raise.
        progress: Called with the bytes done and the bytes in all, of this rank's share.
        threads: How many threads read and write.
        buffer_size: The budget for staging buffers, in bytes.

    Example:
        >>> rt.save_checkpoint({"w": torch.arange(6.0).view(2, 3)}, "original")
        >>> tensors = rt.open_checkpoint("original")
        >>> rt.save_checkpoint({"weight": tensors["w"].T.half()}, "converted")
        >>> rt.open_checkpoint("converted")
        {'weight': RegionTensor([3, 2], torch.float16, 1 block from 'weight')}
    """
    write_checkpoint(**locals())


class Saved(NamedTuple):
    weights: list[str]
    """The files of the checkpoint, ending with the one that readers start from."""

    extra_files: ExtraFiles
    removed: list[str]


def write_checkpoint(
    tensors: Mapping[str, torch.Tensor],
    directory: str | os.PathLike[str],
    *,
    extra_files: ExtraFiles | None = None,
    base: BaseName | None = None,
    source: Checkpoint | None = None,
    in_place: bool = False,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    overwrite: bool = False,
    sync: bool = True,
    group: ProcessGroup | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Saved:
    """`save_checkpoint`, with other files that are committed together with the weights.

    Rank 0 alone names and commits the files, so only its arguments count for that, and only its result is complete.

    Args:
        base: The name of the files. By default, that of the checkpoint which they convert or replace.
        source: The checkpoint that is converted, `in_place` or not. By default, the tensors tell.
        options: For the plan.
    """
    rank, rank_count = place_in(group)
    with together(group), without_collection():
        check_dict(tensors)
        path, shard_size = local_path(directory), None if max_shard_size is None else parse_size(max_shard_size)
        values = {name: value_of(tensor, name) for name, tensor in tensors.items()}
        own = [Description(name, tuple(value.shape), value.dtype) for name, value in values.items()]
        checksums = Checksums()
        digests = {name: checksums.of(value.blocks) for name, value in values.items()} if rank_count > 1 else {}
    staging, destination = Staging(path, from_first(group, uuid.uuid4().hex)), Destination(str(path))

    shards: list[Shard] = []
    with ExitStack() as attempt:
        attempt.callback(staging.close)
        with together(group), without_collection():
            if rank == 0:
                was_replaced = attempt.enter_context(staging.begin())
                if not source:
                    source = source_in(destination, values) if destination.entries() else Checkpoint()
                    in_place = bool(source)
                if was_replaced and (in_place or reads_from(destination, values.values())):
                    raise converted_already(path)
                config = config_of(destination, extra_files or {})
                base = base or choose_name(values, source, in_place, destination, config)
                source = source if in_place else Checkpoint()
                if metadata is None:
                    metadata = tensors.metadata if isinstance(tensors, OpenedCheckpoint) else source.metadata
                shards = lay_out(own, shard_size, base, metadata)
                names = [shard.name for shard in shards]
                weights, extras = with_named_weights(base, names, destination, extra_files or {}, config, source)
                check_extra_files(extras, weights)
                replacement = partial(destination.replacement, base, weights, extras, source, values, overwrite)
                if (replacing := any(replacement())) and not values:
                    raise CheckpointError(f"There are no tensors to save, so the checkpoint in {path} is kept.")
                sync = sync or replacing  # or a power cut could take the old files and leave no new ones
        # Rank 0's order holds for all: a converter that walks a set yields another order in each process.
        agreed, agreed_size, agreed_digests, shards, sync = from_first(group, (own, shard_size, digests, shards, sync))
        with together(group), without_collection():
            if rank:
                _check_agreement(own, agreed, shard_size, agreed_size)
                _check_values(digests, agreed_digests)
            files = {
                each.name: staging.file(each.name, each.size, b"" if rank else each.header, sync) for each in shards
            }
            placed = [
                (name, values[name], FileRange(files[shard.name], position))
                for shard in shards
                for name, position in shard.positions.items()
            ]
            outputs, division = share_of(placed, rank, rank_count)
            if rank == 0:
                index = {weights[-1]: index_of(shards)} if len(shards) > 1 else {}
                for name, contents in {**extras, **index}.items():
                    if isinstance(contents, File):
                        files[name] = staging.file(name, contents.size, b"", sync)
                        outputs.append((contents.name, _bytes_of(contents), FileRange(files[name], 0)))
                    elif contents is not None:
                        files[name] = staging.file(name, len(contents), contents, sync)
            for _, value, (file, _) in outputs:
                file.share += value.nbytes
        plan = Plan(outputs, **options) if group is None else SharedPlan(outputs, group, shares_reads=False, **options)
        with together(group, division):
            for number, file in enumerate(files.values() if rank == 0 else ()):
                if number < MOST_OPEN // 2 or not file.share:
                    file.create()
        plan.execute(progress=progress)
        with together(group), attempt.pop_all():
            if rank:
                return Saved([], {}, [])
            hidden, old = replacement()  # again, since writing can take hours
            new = [*[name for name in files if name != weights[-1]], weights[-1]]
            staging.commit(hidden=hidden, old=old, new=new, sync=sync)
    return Saved(weights, extras, [name for name in old if name not in files])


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


def _check_agreement(
    own: Sequence[Description], first: Sequence[Description], own_size: object, first_size: object
) -> None:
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


def _check_values(own: Mapping[str, object], first: Mapping[str, object]) -> None:
    if differing := [name for name in own if own[name] != first[name]]:
        raise CheckpointError(
            f"The ranks disagree: {differing[0]!r} is made from other values here than on rank 0. Every rank must pass "
            "the whole checkpoint, not its own shard, and draw the same random numbers."
        )


def _bytes_of(file: File) -> Value:
    source = Source(file.name, (file.size,), torch.uint8, Extent(file, 0))
    return Value(row_major(source.shape, source.dtype), whole(source))
