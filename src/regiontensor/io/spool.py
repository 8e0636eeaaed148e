"""Bytes that can only be had in order: they go to a temporary file once, and ranges are read from that."""

import hashlib
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import BinaryIO

from regiontensor.errors import CheckpointError
from regiontensor.io.file import File, Reader, changed
from regiontensor.io.local import LocalFile

_PIECE = 2**20


class Spool:
    """A temporary file that lasts as long as this object. A pickled copy starts empty.

    Where nothing else tells versions apart, give a `digest` of b"". Every copy must then equal the first.
    """

    def __init__(self, digest: bytes | None = None) -> None:
        self._lock, self._digest = threading.Lock(), digest
        self._file: LocalFile | None = None

    def __reduce__(self) -> tuple[type["Spool"], tuple[bytes | None]]:
        return Spool, (self._digest,)

    def file(self, name: str, fill: Callable[[BinaryIO], None]) -> LocalFile:
        """The first call has `fill` write the contents, while other threads wait."""
        with self._lock:
            if self._file is None:
                try:
                    descriptor, path = tempfile.mkstemp(prefix="regiontensor-")
                    weakref.finalize(self, _remove, path, os.getpid())
                    with open(descriptor, "wb") as output:
                        fill(output)
                except OSError as error:
                    raise CheckpointError(
                        f"{name} cannot be read by range, and its temporary copy cannot be written: "
                        f"{error.strerror}. Set TMPDIR to a directory with room for it."
                    ) from None
                file = LocalFile(path)
                if self._digest is not None:
                    digest = hashlib.sha256()
                    for position in range(0, file.size, _PIECE):
                        digest.update(file.read_bytes(position, _PIECE))
                    if self._digest not in (b"", digest.digest()):
                        raise changed(name)
                    self._digest = digest.digest()
                self._file = file
            return self._file


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child shares the file, and must leave it to its parent.
        with suppress(OSError):
            os.remove(path)


class InflatedFile(File):
    """A deflated member of a zip. Nothing is inflated until it is read."""

    gap = LocalFile.gap

    def __init__(self, archive: File, position: int, length: int, size: int, checksum: int) -> None:
        self.name, self.size = archive.name, size
        self._archive, self._range, self._checksum = archive, range(position, position + length), checksum
        self._spool = Spool()

    def open(self) -> AbstractContextManager[Reader]:
        return self._spool.file(self.name, self.inflate).open()

    def inflate(self, output: BinaryIO) -> None:
        inflater, checksum, size = zlib.decompressobj(-zlib.MAX_WBITS), 0, 0
        with suppress(zlib.error):  # The checksum reports it.
            for position in self._range[::_PIECE]:
                packed = bytes(self._archive.read_bytes(position, min(_PIECE, self._range.stop - position)))
                while size <= self.size and (piece := inflater.decompress(packed, _PIECE)):
                    output.write(piece)
                    packed, checksum, size = inflater.unconsumed_tail, zlib.crc32(piece, checksum), size + len(piece)
        if (size, checksum) != (self.size, self._checksum):
            raise CheckpointError(f"{self.name} is damaged: a compressed record fails its checksum. Download it again.")
