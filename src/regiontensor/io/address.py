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

from regiontensor.errors import CheckpointError
from regiontensor.io.directory import Result
from regiontensor.io.rate_limits import timestamp
from regiontensor.io.remote import Connection, failed_response, is_final

PIECE = 2**20
_CREDENTIALS = ("Authorization", "Cookie")
_PRIVATE_OPTIONS = ("headers", "auth", "cookies")
"""aiohttp would send these wherever a redirect leads, and any header may hold a token."""


class Version(NamedTuple):
    """What a response says of the contents of a file, with the most exact first."""

    linked: str | None
    """The Hub names the contents in its redirect. The servers that it sends to may each have their own ETag."""
    tag: str | None
    modified: str | None

    def matches(self, other: "Version") -> bool:
        """By the most exact field that both have, since servers leave some out of partial responses."""
        return next(
            (ours == theirs for ours, theirs in zip(self, other, strict=True) if ours and theirs), self == other
        )


Receive = Callable[[aiohttp.ClientResponse, Version], Awaitable[Result]]
"""Takes a response, and the version of the file that it is from."""


def just_modified(response: aiohttp.ClientResponse) -> float | None:
    """The modification time, if it is the second that is passing, which another write could share."""
    modified = timestamp(response.headers.get("Last-Modified", ""))
    return modified if modified == timestamp(response.headers.get("Date", "")) else None


def _version(response: aiohttp.ClientResponse, linked: str | None = None) -> Version:
    tag = response.headers.get("ETag", "").removeprefix("W/")  # Proxies weaken it in some responses only.
    modified = None if tag and just_modified(response) else response.headers.get("Last-Modified")
    return Version(linked and linked.removeprefix("W/"), tag or None, modified)


def _public(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in _PRIVATE_OPTIONS}


def _take_cookies(outgoing: Any) -> list[str]:
    return [pair for header in outgoing.headers.popall("Cookie", ()) for pair in header.split("; ") if pair]


def _add_configured(outgoing: Any, system: Any, has_user: bool) -> None:
    """A user in the URL, and cookies that the server has set, outrank the configuration."""
    own, user = _take_cookies(outgoing), outgoing.headers.get("Authorization")
    for options in system.client_kwargs, system.kwargs:
        outgoing.headers.update(options.get("headers") or {})
        if options.get("auth"):
            outgoing.update_auth(options["auth"])
    for options in system.client_kwargs, system.kwargs:
        outgoing.update_cookies(options.get("cookies"))
    if cookies := {pair.partition("=")[0]: pair for pair in _take_cookies(outgoing) + own}:
        outgoing.headers["Cookie"] = "; ".join(cookies.values())
    if has_user and user:
        outgoing.headers["Authorization"] = user


def _remove_configured(outgoing: Any, system: Any) -> None:
    """A configured jar gives its cookies that name no domain to every server."""
    jar = system.client_kwargs.get("cookie_jar") or ()
    shared = {cookie.key for cookie in jar if not cookie["domain"]}
    if cookies := [pair for pair in _take_cookies(outgoing) if pair.partition("=")[0] not in shared]:
        outgoing.headers["Cookie"] = "; ".join(cookies)


async def _session(**options: Any) -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(sock_connect=20, sock_read=60)  # No limit on the total: files are large.
    defaults = {"trust_env": True, "timeout": timeout, "read_bufsize": PIECE, "requote_redirect_url": False}
    return aiohttp.ClientSession(**{**defaults, **_public(options)})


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
    version: Version
    content_type: str
    revision: str
    checked: int
    """How many files of the directory had been opened."""


class _Expired(Exception):
    pass


class Address:
    """`headers` and configured credentials go to the origin of `url`, and not to another that it redirects to.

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

    def get(self, wanted: str | None, receive: Receive[Result], failures: list[object]) -> Result:
        """One attempt. `wanted` is the value of a Range header. The attempts of one request share `failures`."""
        system = self._connection.system

        def send(target: _Target | None) -> Result:
            target = target if target and target.url else None
            try:
                return _run(self._send(system, target, wanted, receive), system.loop)
            except Exception:
                if target:
                    failures.append(target)
                raise

        for _ in range(2):
            target = self._target
            if sum(failed is target for failed in failures) > 1:  # It may have expired in a way that looks passing.
                failures.pop()  # It gets another turn if the origin fails too.
            elif target and self._is_current(target):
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
            if outgoing.url.origin() == home.origin():
                _add_configured(outgoing, system, has_user=bool(home.user or home.password))
                outgoing.headers.update(self._headers)
            else:
                _remove_configured(outgoing, system)
            outgoing.headers["Accept-Encoding"] = "identity"
            if wanted:
                outgoing.headers["Range"] = wanted
            return await send(outgoing)

        options = _public(system.kwargs)
        options["middlewares"] = [*system.client_kwargs.get("middlewares", ()), prepare]
        if target:
            options.pop("params", None)
        session = await system.set_session()
        try:
            async with session.get(url, **options) as response:
                if response.status != 416:  # The range is past the end, which tells something about the file.
                    response.raise_for_status()
                if not target:
                    return await receive(response, self._remember(response, checked).version)
                version, known = _version(response), target.version._replace(linked=None)
                if version.matches(known) and response.content_type == target.content_type:
                    with suppress(CheckpointError):
                        return await receive(response, version._replace(linked=target.version.linked))
                raise _Expired  # This may be a page that asks to sign in. Only the origin can tell of a change.
        except aiohttp.ClientError as error:
            # Stores differ in their status for an old signature: 400, 401, 403, 404 and 410 all occur.
            if target and (isinstance(error, aiohttp.ClientConnectorError) or is_final(*failed_response(error))):
                raise _Expired from None
            raise

    def _remember(self, response: aiohttp.ClientResponse, checked: int) -> _Target:
        def first(name: str) -> str | None:
            return next((hop.headers[name] for hop in (*response.history, response) if name in hop.headers), None)

        sent = response.request_info.headers
        self._target = target = _Target(
            url=str(response.url) if response.history else None,
            credentials={name: sent[name] for name in _CREDENTIALS if name in sent},
            version=_version(response, first("X-Linked-ETag")),
            content_type=response.content_type,
            revision=first("X-Repo-Commit") or self._url,
            checked=checked,
        )
        if not self._opened:
            self._opened = True
            self._revisions.append(target.revision)
        return target
