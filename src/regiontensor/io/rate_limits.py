"""Waiting for as long as a server asks, with all the threads that use it."""

import logging
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timezone
from email.utils import parsedate_to_datetime

LONGEST_WAIT = 600
"""Seconds that one request waits in all. The Hub counts requests over five minutes."""
MOST_WAITS = 10
"""How often a request waits while the server answers no other."""

_logger = logging.getLogger("regiontensor")


@dataclass
class Server:
    """Threads share it without a lock. A lost update costs one early request, which is told to wait again."""

    name: str
    ready: float = 0.0
    """When it may be asked again, by the monotonic clock."""
    answers: int = 0
    interrupts: int = 0

    def hold(self, seconds: float, cause: str) -> None:
        ready = time.monotonic() + seconds
        earlier, self.ready = self.ready, max(self.ready, ready)
        if ready > earlier + seconds / 2:  # The requests that were in flight together all bring the same news.
            _logger.warning("%s asks for a wait (%s). Trying again in %.0f s.", self.name, cause, seconds)

    def wait(self, interrupts: int) -> bool:
        """False if there has been an interrupt since there were `interrupts`."""
        while (rest := self.ready - time.monotonic()) > 0:
            if self.interrupts != interrupts:
                return False
            time.sleep(min(rest, 0.1))
        return True


_servers: dict[str, Server] = {}


def server_of(url: str) -> Server:
    name = "/".join(url.split("/")[:3])
    return _servers.setdefault(name, Server(name))


def interrupt_waits() -> None:
    """Ctrl-C reaches only the main thread, which would then wait minutes for the others."""
    for server in list(_servers.values()):
        server.interrupts += 1


def requested_wait(headers: Mapping[str, str]) -> float:
    """The seconds that a failed response asks for, or 0. The keys of `headers` are in lower case."""
    waits, retry_after = [0.0], headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        waits.append(float(retry_after))
    elif until := timestamp(retry_after):
        waits.append(until - (timestamp(headers.get("date", "")) or time.time()))  # Our clock may be off.
    # `"resolvers";r=0;t=55` for each quota, as the Hub sends it. Earlier drafts of the standard have the other forms.
    quotas = re.split(r',\s*(?=")', headers.get("ratelimit", ""))
    quotas.append(f"r={headers.get('ratelimit-remaining', 0)};t={headers.get('ratelimit-reset', 0)}")
    for quota in quotas:
        fields = dict(re.findall(r"(\w+)\s*=\s*(\d+)", quota))
        if not float(fields.get("r", fields.get("remaining", 0))):
            reset = float(fields.get("t", fields.get("reset", 0)))
            waits.append(reset - time.time() if reset > 1e9 else reset)  # Some give the time, not the delay.
    return max(waits)


def timestamp(date: str) -> float | None:
    """The seconds since the epoch of an HTTP date."""
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(date)
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    return None
