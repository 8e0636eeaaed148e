"""Files in whatever fsspec can list: S3, Google Cloud Storage, the Hugging Face Hub and the rest."""

import posixpath
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, BinaryIO

import fsspec
import numpy as np

from regiontensor.errors import CheckpointError
from regiontensor.io import web
from regiontensor.io.address import Address, connect
from regiontensor.io.directory import Directory
from regiontensor.io.file import File, changed
from regiontensor.io.ranges import fill
from regiontensor.io.remote import CONCURRENCY, Connection, RemoteDirectory, RemoteFile, public_name, request
from regiontensor.io.spool import Spool

# Each file system has its own word for a file's version. The first that it gives is the most exact.
_VERSION_FIELDS = (
    *("ETag", "etag", "generation", "sha", "hex", "CRC"),
    *("mtime", "LastModified", "last_modified", "modificationTime", "modify", "updated", "created"),
)
_PIECE = 2**24


def _status(system: Any, path: str) -> dict[str, Any]:
    system.invalidate_cache()  # All of it: the listing of any ancestor could answer in place of the server.
    return dict(system.info(path))


class StoredFile(RemoteFile):
    def __init__(self, connection: Connection, path: str, name: str) -> None:
        self.name, self._connection, self._path = name, connection, path
        self.size, self._version = self._identify()
        # With no version, nothing would show that two ranges are of the same file.
        self.copied, self._spool = self._version is None, Spool(b"")
        if self.copied:
            self._spool.file(name, self._download)

    def _identify(self) -> tuple[int, object]:
        status = request(self.name, lambda: _status(self._connection.system, self._path))
        return status["size"], next((status[field] for field in _VERSION_FIELDS if status.get(field) is not None), None)

    def check_version(self) -> None:
        if not self.copied and self._identify() != (self.size, self._version):
            raise changed(self.name)

    def fetch(self, start: int, stop: int, buffers: Sequence[memoryview]) -> None:
        if self.copied:
            with self._spool.file(self.name, self._download).open() as reader:
                return reader.read(start, buffers)
        fill(iter([np.frombuffer(self._range(start, stop), np.uint8)]), buffers)

    def _range(self, start: int, stop: int) -> bytes:
        data: bytes = request(self.name, lambda: self._connection.system.cat_file(self._path, start=start, end=stop))
        if len(data) != stop - start:
            raise changed(self.name)
        return data

    def _download(self, output: BinaryIO) -> None:
        for start in range(0, self.size, _PIECE):
            output.write(self._range(start, min(start + _PIECE, self.size)))


class StoredDirectory(RemoteDirectory):
    def __init__(self, connection: Connection, path: str, name: str) -> None:
        self.name, self._connection, self._path = name, connection, path.rstrip("/")

    def entries(self, guesses: Collection[str]) -> dict[str, bool]:
        system = self._connection.system
        system.invalidate_cache()
        listing = request(self.name, lambda: system.ls(self._path, detail=True))
        return {posixpath.basename(entry["name"].rstrip("/")): entry["type"] == "directory" for entry in listing}

    def file(self, name: str) -> File:
        return StoredFile(self._connection, f"{self._path}/{name}", f"{self.name}/{name}")


class HubDirectory(StoredDirectory):
    """Its files are read as plain HTTP: fsspec would read ahead, and spend an API call on each check of a version."""

    def __init__(self, connection: Connection, path: str, name: str) -> None:
        super().__init__(connection, path, name)
        self._revisions: list[str] = []

    def file(self, name: str) -> File:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        system, full_name = self._connection.system, f"{self.name}/{name}"
        url = request(full_name, lambda: system.url(f"{self._path}/{name}"))
        return web.WebFile(Address(connect(), url, build_hf_headers(token=system.token), self._revisions), full_name)


def _connect(url: str) -> tuple[Any, str]:
    options = {}
    if url.startswith("s3://"):  # By default botocore queues all but ten requests.
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": CONCURRENCY, **configured}
    try:
        system, path = fsspec.url_to_fs(url, **options)
    except ImportError as error:
        raise CheckpointError(f"{public_name(url)} needs a package that is not installed: {error}") from None
    return system, path.rstrip("/")


def _system(url: str) -> Any:
    return _connect(url)[0]


def locate_url(url: str, guesses: Collection[str]) -> tuple[Directory, File | None]:
    if url.startswith(("http://", "https://")):
        return web.locate_on_web(url, guesses)
    name, connection = public_name(url).rstrip("/"), Connection(partial(_system, url))
    kind = HubDirectory if url.startswith("hf://") else StoredDirectory
    system, path = request(name, lambda: _connect(url))
    if request(name, lambda: _status(system, path))["type"] == "directory":
        return kind(connection, path, name), None
    directory = kind(connection, posixpath.dirname(path), name.rpartition("/")[0])
    if kind is HubDirectory:
        return directory, directory.file(posixpath.basename(path))
    return directory, StoredFile(connection, path, name)
