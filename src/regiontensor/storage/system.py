"""What the operating system offers beyond `os`. Outside Linux, each function gives the cautious answer."""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from regiontensor.storage.file import Positions

LINUX = sys.platform == "linux"
PAGE = mmap.PAGESIZE
VECTOR_LIMIT = 1024
"""The most buffers that one system call takes (IOV_MAX)."""

HUGE_PAGE = 2 << 20

_COLLAPSE = 25  # MADV_COLLAPSE, which kernels before 6.1 refuse
_MAP_FAILED = ctypes.c_void_p(-1).value


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.madvise.argtypes = [pointer, size, integer]
    libc.mincore.argtypes = [pointer, size, pointer]
    libc.mmap.argtypes = [pointer, size, integer, integer, integer, ctypes.c_long]
    libc.mmap.restype = pointer
    libc.munmap.argtypes = [pointer, size]
    libc.process_vm_writev.argtypes = [integer, pointer, size, pointer, size, size]
    libc.process_vm_writev.restype = ctypes.c_ssize_t
    return libc


def advise_huge_pages(address: int, length: int) -> None:
    """Ask for huge pages within fresh memory, since faulting it in 4 KB at a time costs more than filling it."""
    start, stop = -(-address // PAGE) * PAGE, (address + length) // PAGE * PAGE
    if LINUX and stop - start >= HUGE_PAGE:
        _libc().madvise(start, stop - start, mmap.MADV_HUGEPAGE)


def own_pages(size: int) -> NDArray[np.uint8]:
    """New memory in huge pages, which goes back to the system when it is freed. The allocator would hoard it."""
    rounded = round(size / HUGE_PAGE) * HUGE_PAGE
    memory = np.frombuffer(mmap.mmap(-1, max(size, rounded) + HUGE_PAGE, access=mmap.ACCESS_COPY), np.uint8)
    memory = memory[-memory.ctypes.data % HUGE_PAGE :]
    advise_huge_pages(memory.ctypes.data, rounded)
    return memory[:size]


def back_with_huge_pages(allocations: list[tuple[int, int]]) -> None:
    """`advise_huge_pages` for new allocations, each an address and a length, and also where they meet.

    The allocator's records between them have small pages already, which keep a huge page from each such place.
    """
    if not LINUX:
        return
    runs: list[list[int]] = []
    end = -PAGE * 2
    for address, length in sorted(allocations):
        if address - end >= PAGE * 2:
            runs.append([address, address])
        end = address + length
        runs[-1][-1:] = address, end
    for start, *joints, stop in runs:
        advise_huge_pages(start, stop - start)
        for page in {joint - joint % HUGE_PAGE for joint in joints}:
            if start <= page and page + HUGE_PAGE <= stop:
                _libc().madvise(page, HUGE_PAGE, _COLLAPSE)


@cache
def reuse_temporaries() -> None:
    """glibc hands blocks of a megabyte back to the kernel when they are freed, until it has seen a larger one go."""
    np.empty(8 << 20, np.uint8)


def core_count() -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    if not LINUX:
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *_core_quotas()])


@cache
def _core_quotas() -> list[int]:
    root = Path("/sys/fs/cgroup")
    settings = [[root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"]]
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip().lstrip("/"))
        settings += [[root / ancestor / "cpu.max"] for ancestor in (group, *group.parents)]
    quotas = []
    for files in settings:
        with suppress(OSError, ValueError):  # No such controller, or the quota is "max".
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                quotas.append(math.ceil(quota / period))
    return quotas


@contextmanager
def _mapped(descriptor: int, start: int, stop: int) -> Iterator[int | None]:
    """The address of byte `start` of a mapping. Only the kernel may touch it: if the file shrank, we would crash."""
    skipped = start % PAGE
    length = stop - start + skipped
    address = _libc().mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, start - skipped)
    if address == _MAP_FAILED:
        yield None
        return
    try:
        yield address + skipped
    finally:
        # munmap would hold up every other thread's page faults while it drops the pages. This does not.
        _libc().madvise(address, length, mmap.MADV_DONTNEED)
        _libc().munmap(address, length)


def is_cached(descriptor: int, position: int) -> bool:
    """Whether the page cache is known to hold a byte. Asking may start a read of its page."""
    if not LINUX:
        return False
    try:
        os.preadv(descriptor, [bytearray(1)], position, os.RWF_NOWAIT)
    except BlockingIOError:
        return False
    except OSError:
        # This file system has no RWF_NOWAIT. mincore comes second, as it calls every write-protected file cached.
        page, resident = position - position % PAGE, ctypes.c_ubyte()
        with _mapped(descriptor, page, page + 1) as address:
            if address:
                _libc().mincore(address, 1, ctypes.byref(resident))
        return bool(resident.value & 1)
    return True


@contextmanager
def bypassing_cache(descriptor: int) -> Iterator[None]:
    """Within the block, reads go from the disk straight to aligned memory. Raises `OSError` where they cannot."""
    import fcntl

    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
    try:
        yield
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)


def gather_mapped(descriptor: int, positions: Positions, length: int, buffer: memoryview) -> bool:
    """`Reader.gather`, by one system call for 1,024 runs. False if the kernel refuses, or the file has shrunk."""
    start, count = int(positions.min()), len(positions)
    with _mapped(descriptor, start, int(positions.max()) + length) as address:
        if address is None:
            return False
        runs = np.empty((count, 2), np.uintp)
        runs[:, 0], runs[:, 1] = positions + (address - start), length
        runs_address, buffer_address = runs.ctypes.data, np.frombuffer(buffer, np.uint8, count * length).ctypes.data
        copy, process = _libc().process_vm_writev, os.getpid()
        for first in range(0, count, VECTOR_LIMIT):
            batch = min(VECTOR_LIMIT, count - first)
            target = (ctypes.c_size_t * 2)(buffer_address + first * length, batch * length)
            if copy(process, runs_address + first * runs.strides[0], batch, target, 1, 0) != batch * length:
                return False
    return True
