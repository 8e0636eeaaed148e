"""Files on HTTP servers."""

import re
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import BinaryIO
from urllib.parse import quote, urlsplit

import aiohttp

from regiontensor.io.address import PIECE, Address, Receive, Version, connect, just_modified
from regiontensor.io.directory import Directory, Result
from regiontensor.io.file import START_LENGTH, File, changed
from regiontensor.io.remote import Absent, Connection, Refused, RemoteDirectory, RemoteFile, public_name, request
from regiontensor.io.spool import Spool

_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt", ".metadata")
_LISTING_SUFFIXES = (".index.json", ".metadata")
_LISTING_START = 2**24
"""Listings are read whole, so the first request asks for more of them."""
_PAGE_TYPES = ("text/html", "text/xml", "application/xml", "application/json", "application/x-directory")
"""What servers and buckets answer with at the address of a directory."""
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


def _is_compressed(response: aiohttp.ClientResponse) -> bool:
    """Buckets send a file that was uploaded compressed as it is. Ranges and sizes then count the compressed bytes."""
    return response.headers.get("Content-Encoding", "identity") != "identity"


def _describe(response: aiohttp.ClientResponse) -> tuple[int, int | None]:
    """Where in the file the body starts, and the size of the file if it is given."""
    if _is_compressed(response):
        return 0, None
    if response.status != 206:
        return 0, response.content_length
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if not match:
        raise ConnectionError("a partial response without its range")
    return int(match[1]), int(match[2])


def _is_recent(response: aiohttp.ClientResponse, version: Version) -> bool:
    """Whether the version is only the second that is passing, which another write could share."""
    if not (modified := just_modified(response)):
        return False
    if response.headers.get("ETag", "").startswith("W/"):  # Apache's way to say so.
        return True
    exact = version.linked or version.tag
    return not exact or f"{int(modified):x}" in exact  # nginx makes its ETag of that time and the size.


async def _fill(response: aiohttp.ClientResponse, skipped: int, buffers: Sequence[memoryview]) -> None:
    """Copy the body after `skipped` bytes as the socket gives it. Holding it whole would cost a copy and new pages."""
    piece = memoryview(b"")
    for buffer in buffers:
        while buffer:
            if not piece:
                data, ends_chunk = await response.content.readchunk()
                if not data and not ends_chunk:
                    raise ConnectionError("the body ends early")
                piece, skipped = memoryview(data)[skipped:], max(skipped - len(data), 0)
            count = min(len(piece), len(buffer))
            buffer[:count] = piece[:count]
            buffer, piece = buffer[count:], piece[count:]


class WebFile(RemoteFile):
    def __init__(self, address: Address, name: str) -> None:
        self.name, self._address, self._start = name, address, bytearray()
        # One round trip gives the size, the version and most headers. Not HEAD, which a URL signed for GET refuses.
        length = _LISTING_START if name.endswith(_LISTING_SUFFIXES) else START_LENGTH
        learn = partial(self._get, f"bytes=0-{length - 1}", partial(self._learn, length))
        if learn():
            time.sleep(1)
            learn()
        # With no version, nothing would show that two ranges are of the same file.
        self._spool = Spool(None if any(self._version) else b"")
        self.copied = self._stated_size is None or not any(self._version)
        if self.copied:
            start, self._start = self._start, bytearray()
            if len(start) == self._stated_size:  # The first response held all of it.
                self._spool.file(name, lambda output: output.writelines([start]))
        self.size = self._whole().size if self.copied else self._stated_size or 0

    def _get(self, wanted: str | None, receive: Receive[Result]) -> Result:
        return request(self.name, partial(self._address.get, wanted, receive, []))

    async def _learn(self, length: int, response: aiohttp.ClientResponse, version: Version) -> bool:
        """True if it is too early to rely on the version."""
        self._version, self.content_type = version, response.content_type
        self._stated_size = 0 if response.status == 416 else _describe(response)[1]
        self._has_ranges = any(version) and response.status == 206 and not _is_compressed(response)
        self._start = bytearray(min(length, self._stated_size or 0))
        await _fill(response, 0, [memoryview(self._start)])
        return _is_recent(response, version)

    def read_start(self) -> bytearray:
        start, self._start = self._start, bytearray()  # Handed over, since the file lives as long as its tensors.
        return start or super().read_start()

    def _checked_start(self, response: aiohttp.ClientResponse, version: Version) -> int:
        start, size = _describe(response)
        if response.status == 416 or size not in (self._stated_size, None) or not version.matches(self._version):
            raise changed(self.name)
        return start

    def fetch(self, start: int, stop: int, buffers: Sequence[memoryview]) -> None:
        # A server without ranges sends the whole file each time. That will do for a header, but data is fetched once.
        if not any(self._version) or (not self._has_ranges and start > 8):
            with self._whole().open() as reader:
                return reader.read(start, buffers)

        async def receive(response: aiohttp.ClientResponse, version: Version) -> None:
            position = self._checked_start(response, version)
            if position > start:
                raise ConnectionError("another range than was asked for")
            await _fill(response, start - position, buffers)

        self._get(f"bytes={start}-{stop - 1}" if self._has_ranges else None, receive)

    def _whole(self) -> File:
        def download(output: BinaryIO) -> None:
            async def receive(response: aiohttp.ClientResponse, version: Version) -> OSError | None:
                self._checked_start(response, version)
                output.seek(0)  # This may be a second attempt.
                output.truncate()
                async for piece in response.content.iter_chunked(PIECE):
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
        self._found: dict[str, WebFile | None] = {}
        self._refused: set[str] = set()
        self._revisions: list[str] = []

    def file_at(self, url: str, name: str) -> WebFile:
        return WebFile(Address(self._connection, url, {}, self._revisions), name)

    def file(self, name: str) -> WebFile:
        # The query stays, since it may be a token for the whole directory.
        url = self._url._replace(path=f"{self._url.path.rstrip('/')}/{quote(name)}").geturl()
        return self._found.get(name) or self.file_at(url, f"{self.name}/{name}")

    def entries(self, guesses: Collection[str]) -> dict[str, bool]:
        self.map(self._probe, set(guesses).difference(self._found, self._refused))
        if self._refused.issuperset(guesses):
            raise Refused(f"{self.name} cannot be read: access was refused. Check the address and your credentials.")
        return {name: False for name in guesses if self._found.get(name)}

    def _probe(self, name: str) -> None:
        try:
            file = self.file(name)
            # Some servers answer every address with a page.
            self._found[name] = None if file.content_type == "text/html" else file
        except Refused:  # Buckets that may not be listed say this of files that they lack.
            self._refused.add(name)
        except Absent:
            self._found[name] = None


def locate_on_web(url: str, guesses: Collection[str]) -> tuple[Directory, File | None]:
    connection, name = connect(), public_name(url)
    parts = request(name, lambda: urlsplit(url))
    directory = WebDirectory(connection, url)
    parent = WebDirectory(connection, parts._replace(path=parts.path.rpartition("/")[0]).geturl())
    if name.endswith(_FILE_SUFFIXES):
        return parent, parent.file_at(url, name)
    if not name.endswith("/"):
        # It may be either, so ask both ways at once. A failure of `entries` comes again if it is a directory.
        with ThreadPoolExecutor(1) as pool, suppress(Absent, Refused):
            pool.submit(directory.entries, guesses)
            file = parent.file_at(url, name)
            if file.size and file.content_type not in _PAGE_TYPES:
                return parent, file
    return directory, None
