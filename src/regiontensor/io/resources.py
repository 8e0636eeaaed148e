"""The cores and the memory that this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
"""Where torchrun, Open MPI and Slurm say how many ranks share the host."""


def core_count() -> int:
    """Those of its affinity, and no more than its share of the host's or of its container's quota."""
    own = host = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        with suppress(OSError):
            own = len(os.sched_getaffinity(0))
    return min(own, math.ceil(min([host, *_core_quotas()]) / _ranks_on_host()))


def memory_size() -> float:
    """Its share of the host's memory or of its container's limit, in bytes. Infinite where the system does not say."""
    return min(_memory_limits(), default=math.inf) / _ranks_on_host()


def _ranks_on_host() -> int:
    counts = [os.environ.get(name, "") for name in _RANK_COUNTS]
    return next((max(int(count), 1) for count in counts if count.isdecimal()), 1)


@cache
def _core_quotas() -> list[float]:
    settings = _settings("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return [quota / period for quota, period in settings if quota > 0]


@cache
def _memory_limits() -> list[int]:
    limits = [limit for (limit,) in _settings("memory.max", "memory/memory.limit_in_bytes")]
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return limits


def _settings(name: str, *version_1: str) -> Iterator[list[int]]:
    """The numbers in the file `name` of this process's cgroup and of each above it, or in the files of `version_1`."""
    places = [[_CGROUPS / file for file in version_1]]
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip().lstrip("/"))
        places += [[_CGROUPS / ancestor / name] for ancestor in (group, *group.parents)]
    for files in places:
        try:
            yield [int(word) for file in files for word in file.read_text().split()]
        except (OSError, ValueError):  # No such controller, or the limit is "max".
            continue
