"""Files on a mounted file system."""

import os
import stat
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from regiontensor.errors import CheckpointError
from regiontensor.io import system
from regiontensor.io.file import File, Positions, Reader, changed, missing
from regiontensor.io.ranges import Bytes, fill, gather_range, merge
from regiontensor.io.version import Version

# O_NONBLOCK only keeps a named pipe from hanging the call that would refuse it.
_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_DIRECT_SIZE = 2**20
"""Uncached reads of this size or more bypass the page cache."""
_JUDGED_TOGETHER = 2**24
"""Bytes that are taken to be cached if one page of them is."""
_LONG_RUN = 2**15
"""From this length on, one system call for each run costs less than mapping its pages."""
_FEW_RUNS = 16
_DISK_CONCURRENCY = 16

_thread = threading.local()


def unreadable(name: str, error: OSError) -> CheckpointError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return missing(name)
    return CheckpointError(f"{name} cannot be read: {error.strerror}. Check the path, its permissions and its disk.")


class LocalFile(File):
    """The file at `path` as it is now. Any later change to its contents makes reading fail."""

    gap = 256

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Not `abspath`, which would drop a `..` that follows a symbolic link.
        self.name = os.fspath(path) if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        try:
            descriptor = os.open(self.name, _FLAGS)
        except OSError as error:
            raise unreadable(self.name, error) from None
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise CheckpointError(
                    f"{self.name} is not a regular file. Checkpoints are read from files, by byte range."
                )
            system.advise(descriptor, system.RANDOM)
            self.size, self.version = status.st_size, Version(descriptor, status, _read_up_to)
        except OSError as error:
            raise unreadable(self.name, error) from None
        finally:
            os.close(descriptor)

    def open(self) -> "LocalReader":
        return LocalReader(self)

    def concurrency(self, position: int) -> int:
        with self.open() as reader:
            return 0 if reader.is_cached(position, _DIRECT_SIZE) else _DISK_CONCURRENCY


class LocalReader(Reader):
    def __init__(self, file: LocalFile) -> None:
        self.file = file
        self._cached, self._read_some = range(0), _vector_reader()

    def __enter__(self) -> "LocalReader":
        try:
            self.descriptor = os.open(self.file.name, _FLAGS)
        except FileNotFoundError:
            raise changed(self.file.name) from None
        except OSError as error:
            raise unreadable(self.file.name, error) from None
        # We ask for all that we need. Readahead would fetch the shards of other ranks.
        system.advise(self.descriptor, system.RANDOM)
        if not self._is_current(just_opened=True):
            os.close(self.descriptor)
            raise changed(self.file.name)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        current = self._is_current(just_opened=False)
        os.close(self.descriptor)
        if not current and error_type is None:
            raise changed(self.file.name)

    def _is_current(self, *, just_opened: bool) -> bool:
        try:
            return self.file.version.holds(self.descriptor, just_opened=just_opened)
        except OSError:  # NFS reports a replaced file as a stale handle.
            return False

    def is_cached(self, position: int, length: int) -> bool:
        """Judged by one page of the range: another one each time, because asking can bring that page in."""
        length = min(length, self.file.size - position)
        return length <= 0 or system.is_cached(self.descriptor, position + time.perf_counter_ns() * 4099 % length)

    def read(self, position: int, buffers: Sequence[memoryview]) -> None:
        length = sum(map(len, buffers))
        if length >= _DIRECT_SIZE and position + length not in self._cached:
            if self.is_cached(position, length):
                self._cached = range(position, position + _JUDGED_TOGETHER)
            else:
                with suppress(OSError), system.bypassing_cache(self.descriptor):
                    if fill(self._direct_pieces(position, position + length), buffers):
                        return
        stop = position + length
        while position < stop:
            try:
                count = self._read_some(self.descriptor, buffers[: system.VECTOR_LIMIT], position)
            except OSError as error:
                raise unreadable(self.file.name, error) from None
            position += count
            if position == stop:
                return
            filled, rest = 0, count
            while rest >= len(buffers[filled]):
                rest -= len(buffers[filled])
                filled += 1
            if not count and not filled:
                raise changed(self.file.name)
            buffers = [buffers[filled][rest:], *buffers[filled + 1 :]]

    def _direct_pieces(self, position: int, stop: int) -> Iterator[Bytes]:
        """Direct reads move whole pages to aligned memory, which tensors in a file do not line up with."""
        if not hasattr(_thread, "aligned"):
            # One huge page is one segment for the disk to fill, where ordinary pages would be 512.
            _thread.aligned = system.own_pages(system.HUGE_PAGE)
        while position < stop:
            skipped = position % system.PAGE
            pages = -(-(stop - position + skipped) // system.PAGE)
            count = os.preadv(self.descriptor, [_thread.aligned[: pages * system.PAGE]], position - skipped)
            if count <= skipped:
                return
            yield _thread.aligned[skipped:count]
            position += count - skipped

    def gather(self, positions: Positions, length: int, buffer: memoryview) -> None:
        if len(positions) < _FEW_RUNS:
            return super().gather(positions, length, buffer)
        cached = self.is_cached(int(positions[time.perf_counter_ns() % len(positions)]), length)
        if cached and length < _LONG_RUN and system.gather_mapped(self.descriptor, positions, length, buffer):
            return
        if cached and length >= _LONG_RUN:
            return super().gather(positions, length, buffer)
        # Disks move whole pages, so a gap of less than one comes for free.
        spans = merge(positions, length, system.PAGE - 1)
        if not cached:
            for start, stop, _ in spans:
                if stop - start < _DIRECT_SIZE:  # Have them all in flight before waiting for the first.
                    system.advise(self.descriptor, system.WILL_NEED, start, stop - start)
        for span in spans:
            gather_range(self, span, positions, length, buffer)

    def scatter(self, position: int, length: int, places: Positions, buffer: memoryview) -> bool:
        cached = self.is_cached(position, length * len(places))
        return cached and system.read_scattered(self.descriptor, position, length, places, buffer)

    def send(self, position: int, length: int, descriptor: int, offset: int) -> bool:
        # The kernel copies a few pages at a time, and without readahead would wait for the disk at each.
        system.advise(self.descriptor, system.NORMAL)
        # Whatever stops the kernel, reading and writing either works or tells which of the two files is at fault.
        sent = system.copy_range(self.descriptor, position, length, descriptor, offset)
        system.advise(self.descriptor, system.RANDOM)
        return sent


def _read_up_to(descriptor: int, position: int, length: int) -> bytes:
    data, done = memoryview(bytearray(length)), 0
    while done < length and (count := _vector_reader()(descriptor, [data[done:]], position + done)):
        done += count
    return bytes(data[:done])


def _vector_reader() -> Callable[[int, Sequence[memoryview], int], int]:
    return getattr(os, "preadv", _seek_and_read)


def _seek_and_read(descriptor: int, buffers: Sequence[memoryview], position: int) -> int:
    with open(descriptor, "rb", buffering=0, closefd=False) as stream:
        stream.seek(position)
        return stream.readinto(buffers[0])
