"""What all files behind URLs share: retries, merged ranges, and messages that are free of credentials."""

import os
import re
import time
import traceback
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from regiontensor.errors import CheckpointError
from regiontensor.io.directory import Directory, Item, Result
from regiontensor.io.file import File, Positions, Reader, changed, missing
from regiontensor.io.ranges import gather_range, merge
from regiontensor.io.rate_limits import LONGEST_WAIT, MOST_WAITS, interrupt_waits, requested_wait, server_of

CONCURRENCY = 32
RETRY_DELAYS = (0.1, 0.3, 1.0, 3.0)
"""Seconds to wait before each further attempt."""

_MISTAKES = (AssertionError, AttributeError, LookupError, MemoryError, NameError, TypeError)
"""What no failure of a network or a server raises."""

# The second form is a password that holds `/`, `?` or `#` unescaped, as secret keys often do.
_USER = re.compile(r"(?<=://)(?:[^/?#]*@|[^/?#:\[]*:(?!\d+(?:[/?#]|$))[^@]*@)")


class Absent(CheckpointError):
    """The server has no such file."""


class Refused(CheckpointError):
    """The server will not say whether it has the file."""


def public_name(url: str) -> str:
    """The URL without its user, password, query and fragment."""
    return re.split("[?#]", _USER.sub("", url))[0]


def _is_rate_limit(status: int | None, headers: Mapping[str, str]) -> bool:
    return status == 429 or (status == 403 and "retry-after" in headers)  # GitHub sends the second form.


def is_final(status: int | None, headers: Mapping[str, str]) -> bool:
    """Whether the same request would fail again."""
    return status in range(400, 500) and status != 408 and not _is_rate_limit(status, headers)


def request(name: str, attempt: Callable[[], Result]) -> Result:
    """Call `attempt` until it succeeds or fails for good.

    The errors of clients quote whole URLs, so only their type and status are passed on, and they are never chained.
    """
    server, delays = server_of(name), list(RETRY_DELAYS)
    interrupts, answers, waits, waited = server.interrupts, server.answers, 0, 0.0
    with _passing_on_interrupts():
        while server.wait(interrupts):
            try:
                result = attempt()
            except Exception as error:
                if isinstance(error, CheckpointError) or _is_mistake(error):
                    raise
                kind, (status, headers) = type(error), failed_response(error)
            else:
                server.answers += 1
                return result
            cause = f"HTTP {status}" if status else kind.__name__
            if issubclass(kind, FileNotFoundError) or status in (404, 410):
                raise Absent(*missing(name).args)
            refused = issubclass(kind, PermissionError) or status in (401, 403) or "Credentials" in cause
            if refused and not _is_rate_limit(status, headers):
                raise Refused(f"{name} cannot be read: access was refused ({cause}). Check your credentials.")
            if status == 416:  # The range is past the end of a new version.
                raise changed(name)
            if issubclass(kind, ValueError) or is_final(status, headers):
                raise CheckpointError(f"{name} cannot be read: the request is not valid ({cause}). Check the address.")
            if seconds := requested_wait(headers):
                waits, answers, waited = waits + 1 if answers == server.answers else 1, server.answers, waited + seconds
                if waits > MOST_WAITS or waited > LONGEST_WAIT:
                    raise CheckpointError(
                        f"{name} cannot be read: the server asks for a wait of {seconds:.0f} s ({cause}). A request "
                        f"waits at most {MOST_WAITS} times and {LONGEST_WAIT} s in all. Try again later."
                    )
                server.hold(seconds, cause)
            elif delays:
                time.sleep(delays.pop(0))
            else:
                raise CheckpointError(
                    f"{name} cannot be read: {len(RETRY_DELAYS) + 1} attempts failed, the last with {cause}. "
                    "Check the address and the connection, and try again."
                )
    raise CheckpointError(f"{name} was not read, because the wait for its server was interrupted.")


def _is_mistake(error: Exception) -> bool:
    """Whether it is a fault in the code. This package reports a broken response as a `ConnectionError`."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    ours = frame.f_globals.get("__name__", "").startswith("regiontensor.")
    return not isinstance(error, OSError) and (ours or isinstance(error, _MISTAKES))


def failed_response(error: BaseException | None) -> tuple[int | None, dict[str, str]]:
    """The status and headers of the response that caused `error`, wherever its client keeps them."""
    while error:
        response: Any = getattr(error, "response", None)
        if isinstance(response, dict):  # botocore
            details = response.get("ResponseMetadata", {})
            status, headers = details.get("HTTPStatusCode"), details.get("HTTPHeaders")
        elif response is not None:  # httpx, requests and Azure
            status, headers = getattr(response, "status_code", None), getattr(response, "headers", None)
        elif type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs keeps nothing else of a 403.
            status, headers = 403, None
        else:  # aiohttp and gcsfs. Other errors have a `code` that no server sent.
            status = getattr(error, "code" if type(error).__name__ == "HttpError" else "status", None)
            headers = getattr(error, "headers", None)
        if isinstance(status, int) and status >= 300:
            return status, {key.lower(): value for key, value in (headers or {}).items()}
        error = error.__cause__
    return None, {}


@contextmanager
def _passing_on_interrupts() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        interrupt_waits()
        raise


def concurrently(function: Callable[[Item], Result], items: Iterable[Item], threads: int = CONCURRENCY) -> list[Result]:
    with ThreadPoolExecutor(threads) as pool, _passing_on_interrupts():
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


class RemoteFile(File, Reader):
    """It has nothing to hold open, so it is its own reader."""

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
            yield self
            self.check_version()
        except Absent:
            raise changed(self.name) from None

    def concurrency(self, position: int) -> int:
        return CONCURRENCY

    def read(self, position: int, buffers: Sequence[memoryview]) -> None:
        if length := sum(map(len, buffers)):
            self.fetch(position, position + length, buffers)

    def gather(self, positions: Positions, length: int, buffer: memoryview) -> None:
        spans = merge(positions, length, self.gap)
        # Few threads, since many callers may be gathering at once.
        concurrently(lambda span: gather_range(self, span, positions, length, buffer), spans, threads=8)


class RemoteDirectory(Directory):
    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return concurrently(function, items)
