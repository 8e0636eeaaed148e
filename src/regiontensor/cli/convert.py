"""`regiontensor convert`: file to file, alone or as one rank under torchrun."""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from regiontensor.api.save import converted_already, local_path, write_checkpoint
from regiontensor.cli.casting import naming_overflow
from regiontensor.cli.companions import carry, surroundings
from regiontensor.cli.conversion import trace
from regiontensor.cli.failures import UsageError
from regiontensor.cli.listings import printable, total
from regiontensor.distributed.collective import place_in, together
from regiontensor.formats.discovery import CONFIG
from regiontensor.formats.names import DEFAULT_NAME, is_saved_as
from regiontensor.formats.replacing import ExtraFiles
from regiontensor.formats.writing import parse_size
from regiontensor.io.commit import recover
from regiontensor.io.paths import is_url
from regiontensor.runtime.plan import Progress


def run(options: Namespace) -> int:
    started = time.perf_counter()
    with _ranks() as group:
        rank, rank_count = place_in(group)
        with together(group):
            try:
                shard_size = None if options.max_shard_size is None else parse_size(options.max_shard_size)
            except ValueError as error:
                raise UsageError(f"--max-shard-size: {error}") from None
            destination = local_path(options.destination)
            source = _directory_of(options.source)
            in_place = source == os.path.realpath(destination)
            # An interrupted save may have moved the source away, so here it cannot wait for the next save to begin.
            if in_place and rank == 0 and recover(destination):
                raise converted_already(destination)
        with together(group):
            around = surroundings(destination if in_place else options.source)
            conversion = trace(options, around.companions)
            files: ExtraFiles = {}
            if rank == 0:
                files, report = carry(around, destination, conversion, in_place, options.overwrite)
        with _progress(rank, rank_count) as progress, naming_overflow(conversion.narrowed):
            saved = write_checkpoint(
                conversion.tensors,
                destination,
                extra_files=files,
                source=conversion.source,
                in_place=in_place,
                max_shard_size=shard_size,
                metadata=conversion.metadata,
                overwrite=options.overwrite,
                sync=options.sync,
                group=group,
                progress=progress,
            )
    if rank == 0:
        ranks = f" on {rank_count} ranks" if rank_count > 1 else ""
        seconds = time.perf_counter() - started
        start = saved.weights[-1]
        place = options.destination if is_saved_as(start, DEFAULT_NAME) else os.path.join(options.destination, start)
        print(f"Wrote {total(conversion.tensors.values())}, to {printable(place)} in {seconds:.1f} s{ranks}")
        if saved.extra_files.get(CONFIG) != files.get(CONFIG) and CONFIG not in report["Updated"]:
            report["Updated"].append(CONFIG)
            report["Copied"] = [name for name in report.get("Copied", ()) if name != CONFIG]
        if in_place:
            report["Left as they were:"] = [n for n in around.weights if n not in (*saved.weights, *saved.removed)]
        for heading, names in report.items():
            if names:
                print(heading, ", ".join(map(printable, names)))
        for line in conversion.remarks():
            print(line)
    return 0


def _directory_of(source: str) -> str:
    path = os.path.expanduser(source)
    return source if is_url(source) else os.path.realpath(path if os.path.isdir(path) else os.path.dirname(path))


@contextmanager
def _ranks() -> Iterator[dist.ProcessGroup | None]:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield None
        return
    dist.init_process_group("gloo")
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


@contextmanager
def _progress(rank: int, rank_count: int) -> Iterator[Progress | None]:
    if rank or not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    with tqdm(
        desc=f"Rank 0 of {rank_count}" if rank_count > 1 else None, unit="B", unit_scale=True, leave=False
    ) as bar:

        def advance(done: int, in_all: int) -> None:
            if bar.total is None:  # planning is over, and should not count against the rate
                bar.reset(in_all)
            bar.update(done - bar.n)

        yield advance
