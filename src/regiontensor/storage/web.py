"""Files on HTTP servers.

Requests go through the session of fsspec's file system, so its configuration applies. Its own `cat_file` would hide
whether the server honoured the range, and which version of the file it came from.
"""

import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial
from typing import Any, BinaryIO
from urllib.parse import quote, urlsplit

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem

from regiontensor.storage.directory import Directory, Result
from regiontensor.storage.file import File, changed
from regiontensor.storage.remote import Absent, Connection, Refused, RemoteDirectory, RemoteFile, public_name, request
from regiontensor.storage.spool import Spool

_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt", ".metadata")
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_PIECE = 2**20


async def _session(**options: Any) -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(sock_connect=20, sock_read=60)  # No limit on the total: files are large.
    return aiohttp.ClientSession(**{"trust_env": True, "timeout": timeout, "read_bufsize": _PIECE, **options})


def connect() -> Connection:
    # `encoded`, because quoting a signed URL afresh breaks its signature.
    return Connection(partial(HTTPFileSystem, get_client=_session, encoded=True))


def _describe(response: aiohttp.ClientResponse) -> tuple[int, int | None, str | None]:
    """Where in the file the body starts, the size of the file if it is given, and its version."""
    version = response.headers.get("ETag") or response.headers.get("Last-Modified")
    if response.status != 206:
        return 0, None if "Content-Encoding" in response.headers else response.content_length, version
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if not match:
        raise ValueError("a partial response without its range")
    return int(match[1]), int(match[2]), version


class WebFile(RemoteFile):
    def __init__(self, connection: Connection, url: str, name: str, headers: Mapping[str, str] | None = None) -> None:
        self.name, self._connection, self._headers, self._spool = name, connection, dict(headers or {}), Spool()
        self._url = quote(url, safe="%/:?#[]@!$&'()*+,;=")
        self._get("bytes=0-0", self._learn)  # Not HEAD, which a URL signed for GET does not allow.
        self.size = self._whole().size if self._stated_size is None else self._stated_size

    def _get(self, wanted: str | None, receive: Callable[[aiohttp.ClientResponse], Awaitable[Result]]) -> Result:
        async def get(system: Any) -> Result:
            headers = {**system.kwargs.get("headers", {}), **self._headers, "Accept-Encoding": "identity"}
            options = {**system.kwargs, "headers": {**headers, "Range": wanted} if wanted else headers}
            session = await system.set_session()
            async with session.get(system.encode_url(self._url), **options) as response:
                if response.status != 416:  # The range is past the end, which tells something about the file.
                    response.raise_for_status()
                return await receive(response)

        system = self._connection.system
        result: Result = request(self.name, lambda: sync(system.loop, get, system))
        return result

    async def _learn(self, response: aiohttp.ClientResponse) -> None:
        _, size, self._version = _describe(response)
        self._stated_size = 0 if response.status == 416 else size
        self._has_ranges, self.is_page = response.status == 206, response.content_type == "text/html"
        if self._has_ranges:
            await response.read()  # So that the connection can be used again.

    def _checked_start(self, response: aiohttp.ClientResponse) -> int:
        start, size, version = _describe(response)
        if response.status == 416 or size not in (self._stated_size, None) or version != self._version:
            raise changed(self.name)
        return start

    def fetch(self, start: int, stop: int) -> bytes | bytearray:
        # A server without ranges sends the whole file each time. That will do for a header, but data is fetched once.
        if not self._has_ranges and start > 8:
            return self._whole().read_bytes(start, stop - start)

        async def receive(response: aiohttp.ClientResponse) -> bytes:
            position = self._checked_start(response)
            if position > start:
                raise ValueError("another range than was asked for")
            while position < start:
                position += len(await response.content.readexactly(min(_PIECE, start - position)))
            return await response.content.readexactly(stop - start)

        return self._get(f"bytes={start}-{stop - 1}", receive)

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
        self._probed: dict[str, WebFile] = {}

    def file(self, name: str) -> WebFile:
        # The query stays, since it may be a token for the whole directory.
        url = self._url._replace(path=f"{self._url.path.rstrip('/')}/{quote(name)}").geturl()
        return self._probed.get(name) or WebFile(self._connection, url, f"{self.name}/{name}")

    def entries(self, guesses: Collection[str]) -> dict[str, bool]:
        refusals = []

        def probe(name: str) -> None:
            try:
                if not (file := self.file(name)).is_page:  # Some servers answer every address with a page.
                    self._probed[name] = file
            except Refused as refusal:  # Buckets that may not be listed say this of files that they lack.
                refusals.append(refusal)
            except Absent:
                pass

        self.map(probe, guesses)
        if len(refusals) == len(guesses):
            raise Refused(f"{self.name} cannot be read: access was refused. Check the address and your credentials.")
        return {name: False for name in guesses if name in self._probed}


def locate_on_web(url: str) -> tuple[Directory, File | None]:
    connection, name = connect(), public_name(url)
    parts = request(name, lambda: urlsplit(url))
    if not name.endswith("/"):
        named_as_file = name.endswith(_FILE_SUFFIXES)
        try:
            file = WebFile(connection, url, name)
            if named_as_file or not file.is_page:
                return WebDirectory(connection, parts._replace(path=parts.path.rpartition("/")[0]).geturl()), file
        except (Absent, Refused):
            if named_as_file:
                raise
    return WebDirectory(connection, url), None
