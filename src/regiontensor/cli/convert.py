"""`regiontensor convert`: file to file, alone or as one rank under torchrun."""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from regiontensor.cli.companions import carry
from regiontensor.cli.conversion import trace
from regiontensor.cli.failures import UsageError
from regiontensor.cli.tables import printable, total
from regiontensor.collective import place_in, together
from regiontensor.formats.checkpoint import companion_files
from regiontensor.formats.writing import parse_size
from regiontensor.plan.plan import Progress
from regiontensor.save import converted_already, local_path, write_checkpoint
from regiontensor.storage.commit import recover
from regiontensor.storage.paths import is_url


def run(options: Namespace) -> int:
    started = time.perf_counter()
    with _ranks() as group:
        rank, rank_count = place_in(group)
        with together(group):
            try:
                shard_size = parse_size(options.max_shard_size)
            except ValueError as error:
                raise UsageError(f"--max-shard-size: {error}") from None
            destination = local_path(options.destination)
            source = _directory_of(options.source)
            in_place = source == os.path.realpath(destination)
            # An interrupted save may have moved the source away, so here it cannot wait for the next save to begin.
            if in_place and rank == 0 and recover(destination):
                raise converted_already(destination)
        with together(group):
            companions = companion_files(destination if in_place else options.source)
            conversion = trace(options, companions)
            files: dict[str, bytes] = {}
            if rank == 0:
                files, report = carry(
                    [] if in_place else companions, source, destination, conversion, options.overwrite
                )
        with _progress(rank, rank_count) as progress:
            write_checkpoint(
                conversion.tensors,
                destination,
                extra_files=files,
                max_shard_size=shard_size,
                overwrite=options.overwrite,
                group=group,
                progress=progress,
            )
    if rank == 0:
        ranks = f" on {rank_count} ranks" if rank_count > 1 else ""
        seconds = time.perf_counter() - started
        print(f"Wrote {total(conversion.tensors.values())}, to {options.destination} in {seconds:.1f} s{ranks}")
        for heading, names in report.items():
            if names:
                print(heading, ", ".join(map(printable, names)))
        if conversion.unused:
            print(conversion.describe_unused())
    return 0


def _directory_of(source: str) -> str:
    path = os.path.expanduser(source)
    return source if is_url(source) else os.path.realpath(path if os.path.isdir(path) else os.path.dirname(path))


@contextmanager
def _ranks() -> Iterator["dist.ProcessGroup | None"]:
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
