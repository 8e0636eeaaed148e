"""What the operating system offers beyond `os`. Where a call is missing, each function gives the cautious answer.

`os` and `mmap` have only what the C library had where Python was built, and conda-forge builds on a very old one. So
newer calls come from the C library that is running, and Linux's constants are spelt out.
"""

import ctypes
import errno
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
from numpy.typing import NDArray

from regiontensor.io.file import Positions

LINUX = sys.platform == "linux"
PAGE = mmap.PAGESIZE
VECTOR_LIMIT = 1024
"""The most buffers that one system call takes (IOV_MAX)."""

HUGE_PAGE = 2 << 20
_LEAST_MAPPED, _MAPPED_TO_READ = 16 << 20, 8

NORMAL, RANDOM, WILL_NEED = 0, 1, 3  # POSIX_FADV_*
_DONT_NEED, _HUGE_PAGES, _COLLAPSE = 4, 14, 25  # MADV_*. Kernels before 6.1 refuse the last.
_READABLE = _SHARED = 1  # PROT_READ and MAP_SHARED
_WRITE_BACK = 2  # SYNC_FILE_RANGE_WRITE
_NO_WAIT = 8  # RWF_NOWAIT
_COARSE_CLOCK = 5  # CLOCK_REALTIME_COARSE

_POINTER, _SIZE, _INT, _LONG = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_long
_SIGNATURES = {  # The result, then the parameters.
    "copy_file_range": (_LONG, _INT, _POINTER, _INT, _POINTER, _SIZE, _INT),
    "fallocate": (_INT, _INT, _INT, _LONG, _LONG),
    "madvise": (_INT, _POINTER, _SIZE, _INT),
    "mincore": (_INT, _POINTER, _SIZE, _POINTER),
    "mmap": (_LONG, _POINTER, _SIZE, _INT, _INT, _INT, _LONG),
    "munmap": (_INT, _POINTER, _SIZE),
    "posix_fadvise": (_INT, _INT, _LONG, _LONG, _INT),
    "preadv": (_LONG, _INT, _POINTER, _INT, _LONG),
    "preadv2": (_LONG, _INT, _POINTER, _INT, _LONG, _INT),
    "process_vm_writev": (_LONG, _INT, _POINTER, _SIZE, _POINTER, _SIZE, _SIZE),
    "sync_file_range": (_INT, _INT, ctypes.c_int64, ctypes.c_int64, _INT),
}


def _unavailable(*_: object) -> int:
    ctypes.set_errno(errno.ENOSYS)
    return -1


@cache
def _libc(name: str) -> Callable[..., int]:
    """A function of Linux's C library. One that is missing fails as it would on a kernel that lacks it."""
    with suppress(OSError, AttributeError):
        if LINUX:
            function = ctypes.CDLL(None, use_errno=True)[name]
            function.restype, *parameters = _SIGNATURES[name]
            function.argtypes = parameters
            return function
    return _unavailable


def advise(descriptor: int, advice: int, position: int = 0, length: int = 0) -> None:
    """Say how a range of a file, or all of it, will be read. A file system is free to refuse."""
    _libc("posix_fadvise")(descriptor, position, length, advice)


def allocate(descriptor: int, size: int) -> int:
    """Give a file its blocks. Returns 0, or the number of the error.

    Not `os.posix_fallocate`: on file systems without the call, glibc imitates it by writing to every block.
    """
    if _LONG(size).value != size:
        return errno.ENOSYS
    return _libc("fallocate")(descriptor, 0, 0, size) and ctypes.get_errno()


def start_writing_back(descriptor: int, position: int, length: int) -> None:
    """Have the disk start on a range that was written, without waiting for it."""
    _libc("sync_file_range")(descriptor, position, length, _WRITE_BACK)


def copy_range(source: int, position: int, length: int, destination: int, offset: int) -> bool:
    """Have the kernel copy between two open files. False if it stops short, for whatever reason."""
    copy, done = getattr(os, "copy_file_range", _copy_file_range), 0
    with suppress(OSError):
        while (count := copy(source, destination, length - done, position + done, offset + done)) > 0:
            done += count
    return done == length


def _copy_file_range(source: int, destination: int, length: int, position: int, offset: int) -> int:
    read, written = ctypes.byref(ctypes.c_int64(position)), ctypes.byref(ctypes.c_int64(offset))
    return _libc("copy_file_range")(source, read, destination, written, length, 0)


def advise_huge_pages(address: int, length: int) -> None:
    """Ask for huge pages within fresh memory, since faulting it in 4 KB at a time costs more than filling it."""
    start, stop = -(-address // PAGE) * PAGE, (address + length) // PAGE * PAGE
    if stop - start >= HUGE_PAGE:
        _libc("madvise")(start, stop - start, _HUGE_PAGES)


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
                _libc("madvise")(page, HUGE_PAGE, _COLLAPSE)


def file_clock() -> int:
    """A time in nanoseconds that no write from now on is stamped before. Files go by a clock that lags."""
    if LINUX:
        with suppress(OSError, AttributeError):
            return time.clock_gettime_ns(_COARSE_CLOCK)
    return time.time_ns() - 20_000_000


@contextmanager
def _mapped(descriptor: int, start: int, stop: int) -> Iterator[int | None]:
    """The address of byte `start` of a mapping. Only the kernel may touch it: if the file shrank, we would crash."""
    skipped = start % PAGE
    length = stop - start + skipped
    address = _libc("mmap")(None, length, _READABLE, _SHARED, descriptor, start - skipped)
    if address == -1:
        yield None
        return
    try:
        yield address + skipped
    finally:
        # munmap would hold up every other thread's page faults while it drops the pages. This does not.
        _libc("madvise")(address, length, _DONT_NEED)
        _libc("munmap")(address, length)


def is_cached(descriptor: int, position: int) -> bool:
    """Whether the page cache is known to hold a byte. Asking may start a read of its page."""
    byte = ctypes.c_ubyte()
    if _libc("preadv2")(descriptor, (_SIZE * 2)(ctypes.addressof(byte), 1), 1, position, _NO_WAIT) >= 0:
        return True
    if ctypes.get_errno() == errno.EAGAIN:
        return False
    # There is no RWF_NOWAIT here. mincore comes second, as it calls every write-protected file cached.
    page = position - position % PAGE
    with _mapped(descriptor, page, page + 1) as address:
        if address:
            _libc("mincore")(address, 1, ctypes.byref(byte))
    return bool(byte.value & 1)


@contextmanager
def bypassing_cache(descriptor: int) -> Iterator[None]:
    """Within the block, reads go from the disk straight to aligned memory. Raises `OSError` where they cannot."""
    if not (LINUX and hasattr(os, "O_DIRECT") and hasattr(os, "preadv")):  # The flag differs between processors.
        raise OSError(errno.ENOSYS, "no direct reads")
    import fcntl

    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
    try:
        yield
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)


def _vectors(addresses: Positions, length: int) -> NDArray[np.uintp]:
    vectors = np.empty((len(addresses), 2), np.uintp)
    vectors[:, 0], vectors[:, 1] = addresses, length
    return vectors


def read_scattered(descriptor: int, position: int, length: int, places: Positions, buffer: memoryview) -> bool:
    """`Reader.scatter`, by one system call for 1,024 runs. False if one stops short, for whatever reason."""
    vectors = _vectors(places + np.frombuffer(buffer, np.uint8).ctypes.data, length)
    for first in range(0, len(places), VECTOR_LIMIT):
        batch = vectors[first : first + VECTOR_LIMIT]
        if _libc("preadv")(descriptor, batch.ctypes.data, len(batch), position + first * length) != len(batch) * length:
            return False
    return True


def gather_mapped(descriptor: int, positions: Positions, length: int, buffer: memoryview) -> bool:
    """`Reader.gather`, by one system call for 1,024 runs. False if the kernel refuses, or the file has shrunk."""
    start, count = int(positions.min()), len(positions)
    extent = int(positions.max()) + length - start
    with _mapped(descriptor, start, start + extent) as address:
        if address is None:
            return False
        runs = _vectors(positions + (address - start), length)
        runs_address, buffer_address = runs.ctypes.data, np.frombuffer(buffer, np.uint8, count * length).ctypes.data
        copy, process = _libc("process_vm_writev"), os.getpid()
        # The kernel maps the pages around each run too, and they count as our memory until they are dropped.
        most = max(_LEAST_MAPPED, _MAPPED_TO_READ * count * length)
        each = min(VECTOR_LIMIT, max(count * most // extent, most // HUGE_PAGE))
        for first in range(0, count, each):
            if first and extent > most:
                _libc("madvise")(address - start % PAGE, extent + start % PAGE, _DONT_NEED)
            batch = min(each, count - first)
            target = (ctypes.c_size_t * 2)(buffer_address + first * length, batch * length)
            if copy(process, runs_address + first * runs.strides[0], batch, target, 1, 0) != batch * length:
                return False
    return True
