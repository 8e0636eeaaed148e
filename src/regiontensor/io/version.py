"""Whether a local file still has the contents that it was opened with."""

import hashlib
import os
import time
from collections.abc import Callable
from operator import attrgetter

from regiontensor.io import system

_WHOLE = 2**16
"""Files of up to this size are compared in full."""
_SAMPLES, _SAMPLE_LENGTH = 4, 4096
"""Few, since each can be a request on a mounted bucket."""
_SECOND = 10**9
_attributes = attrgetter("st_mode", "st_uid", "st_gid", "st_nlink")


class Version:
    """A write sets both the modification time and the change time. A writer can set only the first one back.

    So a new change time means new contents, unless something else accounts for it. In case a write hides behind that,
    or behind an inode that seems only renumbered, samples of the contents must match too.
    """

    def __init__(self, descriptor: int, status: os.stat_result, read: Callable[[int, int, int], bytes]) -> None:
        """`read` takes a descriptor, a position and a length."""
        self._read = read
        self._last: os.stat_result | None = status
        """None once the file has changed: a later `chmod` must not account for that."""
        _wait_for_next_tick(status)
        self._digest = self._sample(descriptor, status.st_size)
        self.identity = status.st_size, status.st_mtime_ns, status.st_ctime_ns, self._digest
        """The same on every host that shares the file. Each numbers its inodes in its own way."""

    def holds(self, descriptor: int, *, just_opened: bool) -> bool:
        last, now = self._last, os.fstat(descriptor)
        if last and (now.st_size, now.st_mtime_ns) == (last.st_size, last.st_mtime_ns):
            same_inode = (now.st_dev, now.st_ino) == (last.st_dev, last.st_ino)
            same_time, same_attributes = now.st_ctime_ns == last.st_ctime_ns, _attributes(now) == _attributes(last)
            if same_inode and same_time and same_attributes:
                return True
            accounted_for = same_time or (same_inode and not same_attributes)
            if (accounted_for or now.st_size <= _WHOLE) and self._sample(descriptor, now.st_size) == self._digest:
                # An older descriptor may be of a file that was replaced, which gave it the new file's change time.
                if just_opened:
                    self._last = now
                return True
        self._last = None
        return False

    def _sample(self, descriptor: int, size: int) -> bytes:
        length, positions = size, [0]
        if size > _WHOLE:
            length = _SAMPLE_LENGTH
            positions = [(size - length) * index // (_SAMPLES - 1) for index in range(_SAMPLES)]
        for position in positions[1:]:  # Have them all in flight before waiting for the first.
            system.advise(descriptor, system.WILL_NEED, position, length)
        return hashlib.blake2b(b"".join([self._read(descriptor, position, length) for position in positions])).digest()


def _wait_for_next_tick(status: os.stat_result) -> None:
    """Two writes in one tick of the file system's clock leave the same times. After the wait, any write will show."""
    stamps = status.st_mtime_ns, status.st_ctime_ns
    tick = 0 if any(stamp % _SECOND for stamp in stamps) else 2 * _SECOND  # FAT counts in twos.
    # A time that is further ahead was set by hand, or by another machine's clock.
    while any(0 <= stamp + tick - system.file_clock() <= tick + _SECOND // 20 for stamp in stamps):
        time.sleep(0.001)
