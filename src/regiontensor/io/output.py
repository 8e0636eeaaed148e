"""A file that threads and processes fill together, each at its own positions."""

import errno
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from regiontensor.errors import CheckpointError
from regiontensor.io import system

_WRITE = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
_LONGEST_WRITE = 1 << 30  # macOS and Windows refuse 2 GiB at once
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)

MOST_OPEN = 128
"""Output files that one save keeps open. A process may be allowed as few as 256 descriptors."""


@contextmanager
def writing_to(name: str) -> Iterator[None]:
    """Turn an `OSError` into a `CheckpointError` about `name`."""
    try:
        yield
    except OSError as error:
        advice = " Free some space, or save somewhere else." if error.errno in _NO_ROOM else ""
        raise CheckpointError(f"Cannot write {name}: {error}.{advice}") from error


class OutputFile:
    """A file of `size` bytes, of which this process writes `head` and then `share` more. Its mode follows the umask.

    It is opened for the first write and closed after the last, since a bucket mount uploads a file at each close.

    Args:
        sync: Whether it is to survive a power cut once it is closed.
        open_files: Those of the same save that are open.
    """

    def __init__(self, name: str, size: int, head: bytes, sync: bool, open_files: set["OutputFile"]) -> None:
        self.name, self._size, self._head, self._sync, self._open_files = name, size, head, sync, open_files
        self.share = 0
        self._descriptor: int | None = None
        self._writers = 0
        self._created = False
        self._lock = threading.Lock()

    def create(self) -> None:
        """Do now what the first write would, so that a full disk shows before the work."""
        if not self._created:
            self.fill(None, 0, lambda descriptor: True)

    def write(self, position: int, buffer: memoryview, rows: int = 1, pitch: int = 0) -> None:
        """Write the contiguous `buffer` at `position`, or as so many `rows` that start `pitch` bytes apart."""
        width = len(data := buffer.cast("B")) // rows

        def write_rows(descriptor: int) -> bool:
            with nullcontext() if hasattr(os, "pwrite") else self._lock:  # or threads would share one position
                for row in range(rows):
                    _write(descriptor, position + row * pitch, data[row * width : (row + 1) * width])
            return True

        self.fill(position if rows == 1 else None, len(data), write_rows)

    def fill(self, position: int | None, length: int, writer: Callable[[int], bool]) -> bool:
        """Lend the descriptor to `writer`, which says whether it wrote. Scattered bytes have no `position`."""
        with writing_to(self.name):
            with self._lock:
                descriptor = self._open() if self._descriptor is None else self._descriptor
                self._writers += 1
            written = writer(descriptor)
            if written and position is not None and self._sync:
                system.start_writing_back(descriptor, position, length)  # little is then left to wait for at the end
            with self._lock:
                self._writers -= 1
                self.share -= length * written
                if not self._writers and (not self.share or len(self._open_files) > MOST_OPEN):
                    if self._sync and not self.share:
                        flush(descriptor)
                    self.close()
        return written

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        self._open_files.discard(self)
        if descriptor is not None:
            os.close(descriptor)  # network file systems report a full disk here

    def _open(self) -> int:
        self._descriptor = descriptor = os.open(self.name, _WRITE, 0o666)
        self._open_files.add(self)
        if not self._created:
            if self._size > len(self._head):
                _reserve(descriptor, self._size)
            _write(descriptor, 0, memoryview(self._head))
            self._created = True
        return descriptor


def flush(descriptor: int) -> None:
    """Wait until a file or directory would survive a power cut, if its file system has a way to."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    if sys.platform == "darwin":  # there, fsync stops at the drive's cache
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, getattr(fcntl, "F_FULLFSYNC", 51))


def _write(descriptor: int, position: int, remaining: memoryview) -> None:
    while remaining:
        if hasattr(os, "pwrite"):
            written = os.pwrite(descriptor, remaining[:_LONGEST_WRITE], position)
        else:
            os.lseek(descriptor, position, os.SEEK_SET)
            written = os.write(descriptor, remaining[:_LONGEST_WRITE])
        position += written
        remaining = remaining[written:]


def _reserve(descriptor: int, size: int) -> None:
    """Allocate the file's blocks at once: a full disk shows before the work, and writes on ext4 are faster."""
    if number := system.allocate(descriptor, size):
        if number in _NO_ROOM:
            raise OSError(number, os.strerror(number))
        os.ftruncate(descriptor, size)
