"""What all files behind URLs share: retries, merged ranges, and messages that are free of credentials."""

import os
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from regiontensor.errors import CheckpointError
from regiontensor.storage.directory import Directory, Item, Result
from regiontensor.storage.file import File, Positions, Reader, changed, missing
from regiontensor.storage.ranges import gather_range, merge

CONCURRENCY = 32
RETRY_DELAYS = (0.1, 0.3, 1.0, 3.0)
"""Seconds to wait before each further attempt."""

# The second form is a password that holds `/`, `?` or `#` unescaped, as secret keys often do.
_USER = re.compile(r"(?<=://)(?:[^/?#]*@|[^/?#:\[]*:(?!\d+(?:[/?#]|$))[^@]*@)")


class Absent(CheckpointError):
    """The server has no such file."""


class Refused(CheckpointError):
    """The server will not say whether it has the file."""


def public_name(url: str) -> str:
    """The URL without its user, password, query and fragment."""
    return re.split("[?#]", _USER.sub("", url))[0]


def request(name: str, attempt: Callable[[], Result]) -> Result:
    """Call `attempt` until it succeeds or fails for good.

    The errors of clients quote whole URLs, so only their type and status are passed on, and they are never chained.
    """
    for delay in (*RETRY_DELAYS, None):
        try:
            return attempt()
        except CheckpointError:
            raise
        except Exception as error:
            kind, status = type(error), getattr(error, "status", None)
        cause = f"HTTP {status}" if isinstance(status, int) else kind.__name__
        if issubclass(kind, FileNotFoundError) or status in (404, 410):
            raise Absent(*missing(name).args)
        if issubclass(kind, PermissionError) or status in (401, 403) or "Credentials" in cause:
            raise Refused(f"{name} cannot be read: access was refused ({cause}). Check your credentials.")
        if issubclass(kind, ValueError | TypeError) or (status in range(400, 500) and status not in (408, 429)):
            raise CheckpointError(f"{name} cannot be read: the request is not valid ({cause}). Check the address.")
        if delay is not None:
            time.sleep(delay)
    raise CheckpointError(
        f"{name} cannot be read: {len(RETRY_DELAYS) + 1} attempts failed, the last with {cause}. "
        "Check the address and the connection, and try again."
    )


def concurrently(function: Callable[[Item], Result], items: Iterable[Item], threads: int = CONCURRENCY) -> list[Result]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


class Connection:
    """An fsspec file system. They do not survive a fork, so each process makes its own."""

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect = connect
        self._systems: dict[int, Any] = {}

    def __reduce__(self) -> tuple[type["Connection"], tuple[Callable[[], Any]]]:
        return Connection, (self._connect,)

    @property
    def system(self) -> Any:
        if os.getpid() not in self._systems:
            self._systems[os.getpid()] = self._connect()
        return self._systems[os.getpid()]


class RemoteFile(File):
    gap = 2**18
    remote = True

    @abstractmethod
    def fetch(self, start: int, stop: int, buffers: Sequence[memoryview]) -> None:
        """Fill `buffers`, one after another, with a range that is not empty."""

    def check_version(self) -> None:
        """Raise if the file has changed, unless `fetch` would have."""

    @contextmanager
    def open(self) -> Iterator[Reader]:
        try:
            yield _RemoteReader(self)
            self.check_version()
        except Absent:
            raise changed(self.name) from None

    def concurrency(self, position: int) -> int:
        return CONCURRENCY


class _RemoteReader(Reader):
    def __init__(self, file: RemoteFile) -> None:
        self.file = file

    def read(self, position: int, buffers: Sequence[memoryview]) -> None:
        if length := sum(map(len, buffers)):
            self.file.fetch(position, position + length, buffers)

    def gather(self, positions: Positions, length: int, buffer: memoryview) -> None:
        spans = merge(positions, length, self.file.gap)
        # Few threads, since many callers may be gathering at once.
        concurrently(lambda span: gather_range(self, span, positions, length, buffer), spans, threads=8)


class RemoteDirectory(Directory):
    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return concurrently(function, items)
