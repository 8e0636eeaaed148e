"""GET requests for one URL. Its redirects are followed once, and again when the address that they led to expires.

Requests go through the session of fsspec's file system, so its configuration applies. Its own `cat_file` would hide
whether the server honoured the range, and which version of the file it came from.
"""

import asyncio
import string
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
from fsspec.implementations.http import HTTPFileSystem

from regiontensor.storage.directory import Result
from regiontensor.storage.remote import Connection, is_final

PIECE = 2**20
_CREDENTIALS = ("Authorization", "Cookie")

Receive = Callable[[aiohttp.ClientResponse, str | None], Awaitable[Result]]
"""Takes a response, and the version of the file that it is from."""


async def _session(**options: Any) -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(sock_connect=20, sock_read=60)  # No limit on the total: files are large.
    defaults = {"trust_env": True, "timeout": timeout, "read_bufsize": PIECE, "requote_redirect_url": False}
    return aiohttp.ClientSession(**{**defaults, **options})


def connect() -> Connection:
    return Connection(partial(HTTPFileSystem, get_client=_session, encoded=True))


def _escape(url: object) -> str:
    """Only what a request line cannot hold, because quoting a signed URL afresh breaks its signature."""
    return quote(str(url), safe=string.punctuation, errors="surrogateescape")


def _run(coroutine: Coroutine[Any, Any, Result], loop: asyncio.AbstractEventLoop) -> Result:
    """After Ctrl-C, fsspec's `sync` would leave the coroutine writing into memory that its caller has freed."""
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result()
    finally:
        if future.cancel():
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()  # The loop has now seen the cancellation.


class _Target(NamedTuple):
    """Where the redirects led."""

    url: str | None
    """None if there were none."""
    credentials: dict[str, str]
    """Those that were sent there. aiohttp drops the first server's when a redirect leaves it."""
    validator: str | None
    version: str | None
    """The Hub names the contents in its redirect. The servers that it sends to may each have their own ETag."""
    revision: str
    checked: int
    """How many files of the directory had been opened."""


class _Expired(Exception):
    pass


class Address:
    """`headers` go to the origin of `url`, and not to another that it redirects to.

    A directory's files share `revisions`, to which each adds the commit that it was opened at, or else its own URL.
    """

    def __init__(
        self, connection: Connection, url: str, headers: Mapping[str, str], revisions: list[str] | None = None
    ) -> None:
        self._connection, self._url, self._headers = connection, _escape(url), dict(headers)
        self._revisions = [] if revisions is None else revisions
        self._target: _Target | None = None
        self._lock, self._opened = threading.Lock(), False

    def __reduce__(self) -> tuple[type["Address"], tuple[object, ...]]:
        """Without the target, which differs between ranks that read one file."""
        return Address, (self._connection, self._url, self._headers)

    def get(self, wanted: str | None, receive: Receive[Result]) -> Result:
        """One attempt. `wanted` is the value of a Range header."""
        system = self._connection.system

        def send(target: _Target | None) -> Result:
            return _run(self._send(system, target if target and target.url else None, wanted, receive), system.loop)

        for _ in range(2):
            target = self._target
            if target and self._is_current(target):
                with suppress(_Expired):
                    return send(target)
            with self._lock:  # One thread finds the new address for all.
                if self._target is target:
                    return send(None)
        return send(None)  # Addresses that work only once.

    def _is_current(self, target: _Target) -> bool:
        """An address can outlive its file. If a save came while the directory was opened, it would mix two saves."""
        return not target.url or all(revision == target.revision for revision in self._revisions[target.checked :])

    async def _send(self, system: Any, target: _Target | None, wanted: str | None, receive: Receive[Result]) -> Result:
        home, checked = system.encode_url(self._url), len(self._revisions)
        url = system.encode_url(target.url) if target else home

        async def prepare(outgoing: Any, send: Any) -> Any:
            outgoing.url = system.encode_url(_escape(outgoing.url))
            if target:
                for name in _CREDENTIALS:
                    outgoing.headers.popall(name, None)
                if outgoing.url.origin() == url.origin():
                    outgoing.headers.update(target.credentials)
            # Given as plain headers, a token is refused by aiohttp whenever `~/.netrc` has an entry for the host.
            if outgoing.url.origin() == home.origin():
                outgoing.headers.update(self._headers)
            return await send(outgoing)

        headers = {**system.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        options = {**system.kwargs, "headers": {**headers, "Range": wanted} if wanted else headers}
        options["middlewares"] = [*system.client_kwargs.get("middlewares", ()), prepare]
        if target:
            options.pop("params", None)
        session = await system.set_session()
        try:
            async with session.get(url, **options) as response:
                if response.status != 416:  # The range is past the end, which tells something about the file.
                    response.raise_for_status()
                validator = response.headers.get("ETag") or response.headers.get("Last-Modified")
                known = target or self._remember(response, validator, checked)
                return await receive(response, known.version if validator == known.validator else validator)
        except aiohttp.ClientError as error:
            # Stores differ in their status for an old signature: 400, 401, 403, 404 and 410 all occur.
            if target and (isinstance(error, aiohttp.ClientConnectorError) or is_final(getattr(error, "status", None))):
                raise _Expired from None
            raise

    def _remember(self, response: aiohttp.ClientResponse, validator: str | None, checked: int) -> _Target:
        def first(name: str) -> str | None:
            return next((hop.headers[name] for hop in (*response.history, response) if name in hop.headers), None)

        sent = response.request_info.headers
        self._target = target = _Target(
            url=str(response.url) if response.history else None,
            credentials={name: sent[name] for name in _CREDENTIALS if name in sent},
            validator=validator,
            version=first("X-Linked-ETag") or validator,
            revision=first("X-Repo-Commit") or self._url,
            checked=checked,
        )
        if not self._opened:
            self._opened = True
            self._revisions.append(target.revision)
        return target
