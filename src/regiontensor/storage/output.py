"""A file that threads and processes fill together, each at its own positions."""

import ctypes
import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from regiontensor.errors import CheckpointError

_WRITE = os.O_WRONLY | getattr(os, "O_BINARY", 0)
_LONGEST_WRITE = 1 << 30  # macOS and Windows refuse 2 GiB at once
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing_to(name: str) -> Iterator[None]:
    """Turn an `OSError` into a `CheckpointError` about `name`."""
    try:
        yield
    except OSError as error:
        advice = " Free some space, or save somewhere else." if error.errno in _NO_ROOM else ""
        raise CheckpointError(f"Cannot write {name}: {error}.{advice}") from error


@dataclass(frozen=True)
class Writer:
    """An open file, used by one thread."""

    descriptor: int

    def write(self, position: int, buffer: memoryview) -> None:
        """Write all of the contiguous `buffer` at `position`."""
        if not buffer.nbytes:
            return
        remaining = buffer.cast("B")
        while remaining:
            if hasattr(os, "pwrite"):
                written = os.pwrite(self.descriptor, remaining[:_LONGEST_WRITE], position)
            else:
                os.lseek(self.descriptor, position, os.SEEK_SET)
                written = os.write(self.descriptor, remaining[:_LONGEST_WRITE])
            position += written
            remaining = remaining[written:]


@dataclass(frozen=True)
class OutputFile:
    """A path to write to. It holds nothing open, and need not exist until it is opened."""

    name: str

    def create(self, head: bytes, size: int) -> None:
        """Make a new file of `size` bytes that starts with `head`. Its mode follows the umask."""
        with self._open(_WRITE | os.O_CREAT | os.O_EXCL) as writer:
            if size > len(head):
                _reserve(writer.descriptor, size)
            writer.write(0, memoryview(head))

    @contextmanager
    def open(self) -> Iterator[Writer]:
        """Cheap enough to call for every few megabytes. An `OSError` in the block becomes a `CheckpointError`."""
        # Never creates: a writer whose save was cleared away must fail, not leave a file with holes.
        with self._open(_WRITE) as writer:
            yield writer

    def sync(self) -> None:
        """Wait until what was written would survive a power cut."""
        with self.open() as writer:
            os.fsync(writer.descriptor)
            if sys.platform == "darwin":  # there, fsync stops at the drive's cache
                import fcntl

                with suppress(OSError):
                    fcntl.fcntl(writer.descriptor, fcntl.F_FULLFSYNC)

    @contextmanager
    def _open(self, flags: int) -> Iterator[Writer]:
        with writing_to(self.name):
            descriptor = os.open(self.name, flags, 0o666)
            try:
                yield Writer(descriptor)
            finally:
                os.close(descriptor)  # network file systems report a full disk here


def _reserve(descriptor: int, size: int) -> None:
    """Allocate the file's blocks at once: a full disk shows before the work, and writes on ext4 are faster."""
    if sys.platform == "linux" and ctypes.sizeof(ctypes.c_long) == 8:
        # Not os.posix_fallocate: on file systems without the call, glibc imitates it by writing to every block.
        fallocate = ctypes.CDLL(None, use_errno=True).fallocate
        if fallocate(descriptor, 0, ctypes.c_long(0), ctypes.c_long(size)) == 0:
            return
        if (number := ctypes.get_errno()) in _NO_ROOM:
            raise OSError(number, os.strerror(number))
    os.ftruncate(descriptor, size)
