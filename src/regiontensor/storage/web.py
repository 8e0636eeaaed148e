"""Files on HTTP servers.

Requests go through the session of fsspec's file system, so its configuration applies. Its own `cat_file` would hide
whether the server honoured the range, and which version of the file it came from.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO
from urllib.parse import quote, urlsplit

import aiohttp
from fsspec.implementations.http import HTTPFileSystem

from regiontensor.storage.directory import Directory, Result
from regiontensor.storage.file import START_LENGTH, File, changed
from regiontensor.storage.remote import Absent, Connection, Refused, RemoteDirectory, RemoteFile, public_name, request
from regiontensor.storage.spool import Spool

_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt", ".metadata")
_LISTING_SUFFIXES = (".index.json", ".metadata")
_LISTING_START = 2**24
"""Listings are read whole, so the first request asks for more of them."""
_PAGE_TYPES = ("text/html", "text/xml", "application/xml", "application/json", "application/x-directory")
"""What servers and buckets answer with at the address of a directory."""
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_PIECE = 2**20


async def _session(**options: Any) -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(sock_connect=20, sock_read=60)  # No limit on the total: files are large.
    return aiohttp.ClientSession(**{"trust_env": True, "timeout": timeout, "read_bufsize": _PIECE, **options})


def connect() -> Connection:
    # `encoded`, because quoting a signed URL afresh breaks its signature.
    return Connection(partial(HTTPFileSystem, get_client=_session, encoded=True))


def _is_compressed(response: aiohttp.ClientResponse) -> bool:
    """Buckets send a file that was uploaded compressed as it is. Ranges and sizes then count the compressed bytes."""
    return response.headers.get("Content-Encoding", "identity") != "identity"


def _describe(response: aiohttp.ClientResponse) -> tuple[int, int | None, str | None]:
    """Where in the file the body starts, the size of the file if it is given, and its version."""
    version = response.headers.get("ETag") or response.headers.get("Last-Modified")
    if _is_compressed(response):
        return 0, None, version
    if response.status != 206:
        return 0, response.content_length, version
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if not match:
        raise ValueError("a partial response without its range")
    return int(match[1]), int(match[2]), version


def _run(coroutine: Coroutine[Any, Any, Result], loop: asyncio.AbstractEventLoop) -> Result:
    """After Ctrl-C, fsspec's `sync` would leave the coroutine writing into memory that its caller has freed."""
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result()
    finally:
        if future.cancel():
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()  # The loop has now seen the cancellation.


async def _fill(response: aiohttp.ClientResponse, skipped: int, buffers: Sequence[memoryview]) -> None:
    """Copy the body after `skipped` bytes as the socket gives it. Holding it whole would cost a copy and new pages."""
    piece = memoryview(b"")
    for buffer in buffers:
        while buffer:
            if not piece:
                data, ends_chunk = await response.content.readchunk()
                if not data and not ends_chunk:
                    raise EOFError
                piece, skipped = memoryview(data)[skipped:], max(skipped - len(data), 0)
            count = min(len(piece), len(buffer))
            buffer[:count] = piece[:count]
            buffer, piece = buffer[count:], piece[count:]


class WebFile(RemoteFile):
    """`headers` go to the origin of `url`, and not to another that it redirects to."""

    def __init__(self, connection: Connection, url: str, name: str, headers: Mapping[str, str] | None = None) -> None:
        self.name, self._connection, self._headers, self._spool = name, connection, dict(headers or {}), Spool()
        self._url = quote(url, safe="%/:?#[]@!$&'()*+,;=")
        # One round trip gives the size, the version and most headers. Not HEAD, which a URL signed for GET refuses.
        length = _LISTING_START if name.endswith(_LISTING_SUFFIXES) else START_LENGTH
        self._get(f"bytes=0-{length - 1}", partial(self._learn, length))
        self.copied = self._stated_size is None
        self.size = self._whole().size if self._stated_size is None else self._stated_size

    def _get(self, wanted: str | None, receive: Callable[[aiohttp.ClientResponse], Awaitable[Result]]) -> Result:
        async def get(system: Any) -> Result:
            url = system.encode_url(self._url)

            # Given as plain headers, a token is refused by aiohttp whenever `~/.netrc` has an entry for the host.
            async def add_headers(outgoing: Any, send: Any) -> Any:
                if outgoing.url.origin() == url.origin():
                    outgoing.headers.update(self._headers)
                return await send(outgoing)

            headers = {**system.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
            options = {**system.kwargs, "headers": {**headers, "Range": wanted} if wanted else headers}
            if self._headers:
                options["middlewares"] = [add_headers]
            session = await system.set_session()
            async with session.get(url, **options) as response:
                if response.status != 416:  # The range is past the end, which tells something about the file.
                    response.raise_for_status()
                return await receive(response)

        system = self._connection.system
        return request(self.name, lambda: _run(get(system), system.loop))

    async def _learn(self, length: int, response: aiohttp.ClientResponse) -> None:
        _, size, self._version = _describe(response)
        self._stated_size = 0 if response.status == 416 else size
        self._has_ranges = response.status == 206 and not _is_compressed(response)
        self.content_type = response.content_type
        self._start = bytearray(min(length, self._stated_size or 0))
        await _fill(response, 0, [memoryview(self._start)])

    def read_start(self) -> bytearray:
        start, self._start = self._start, bytearray()  # Handed over, since the file lives as long as its tensors.
        return start or super().read_start()

    def _checked_start(self, response: aiohttp.ClientResponse) -> int:
        start, size, version = _describe(response)
        if response.status == 416 or size not in (self._stated_size, None) or version != self._version:
            raise changed(self.name)
        return start

    def fetch(self, start: int, stop: int, buffers: Sequence[memoryview]) -> None:
        # A server without ranges sends the whole file each time. That will do for a header, but data is fetched once.
        if not self._has_ranges and start > 8:
            with self._whole().open() as reader:
                return reader.read(start, buffers)

        async def receive(response: aiohttp.ClientResponse) -> None:
            position = self._checked_start(response)
            if position > start:
                raise ValueError("another range than was asked for")
            await _fill(response, start - position, buffers)

        self._get(f"bytes={start}-{stop - 1}" if self._has_ranges else None, receive)

    def _whole(self) -> File:
        def download(output: BinaryIO) -> None:
            async def receive(response: aiohttp.ClientResponse) -> OSError | None:
                self._checked_start(response)
                output.seek(0)  # This may be a second attempt.
                async for piece in response.content.iter_chunked(_PIECE):
                    try:
                        output.write(piece)
                    except OSError as error:  # A full disk is no reason to ask the server again.
                        return error
                return None

            if error := self._get(None, receive):
                raise error

        return self._spool.file(self.name, download)


class WebDirectory(RemoteDirectory):
    def __init__(self, connection: Connection, url: str) -> None:
        self._connection, self._url = connection, urlsplit(url)
        self.name = public_name(url).rstrip("/")
        self._found: dict[str, WebFile] = {}
        self._absent: set[str] = set()
        self._refused: set[str] = set()

    def file(self, name: str) -> WebFile:
        # The query stays, since it may be a token for the whole directory.
        url = self._url._replace(path=f"{self._url.path.rstrip('/')}/{quote(name)}").geturl()
        return self._found.get(name) or WebFile(self._connection, url, f"{self.name}/{name}")

    def entries(self, guesses: Collection[str]) -> dict[str, bool]:
        self.map(self._probe, set(guesses).difference(self._found, self._absent, self._refused))
        if self._refused.issuperset(guesses):
            raise Refused(f"{self.name} cannot be read: access was refused. Check the address and your credentials.")
        return {name: False for name in guesses if name in self._found}

    def _probe(self, name: str) -> None:
        try:
            file = self.file(name)
        except Refused:  # Buckets that may not be listed say this of files that they lack.
            self._refused.add(name)
        except Absent:
            self._absent.add(name)
        else:
            if file.content_type == "text/html":  # Some servers answer every address with a page.
                self._absent.add(name)
            else:
                self._found[name] = file


def locate_on_web(url: str, guesses: Collection[str]) -> tuple[Directory, File | None]:
    connection, name = connect(), public_name(url)
    parts = request(name, lambda: urlsplit(url))
    directory = WebDirectory(connection, url)
    parent = WebDirectory(connection, parts._replace(path=parts.path.rpartition("/")[0]).geturl())
    if name.endswith(_FILE_SUFFIXES):
        return parent, WebFile(connection, url, name)
    if not name.endswith("/"):
        # It may be either, so ask both ways at once. A failure of `entries` comes again if it is a directory.
        with ThreadPoolExecutor(1) as pool, suppress(Absent, Refused):
            pool.submit(directory.entries, guesses)
            file = WebFile(connection, url, name)
            if file.size and file.content_type not in _PAGE_TYPES:
                return parent, file
    return directory, None
