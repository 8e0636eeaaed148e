"""A range of a file as a Python stream, for parsers that want one."""

import io
from typing import Any

from regiontensor.io.file import File, Reader


class _Window(io.RawIOBase):
    def __init__(self, reader: Reader, start: int, length: int) -> None:
        self.reader, self.start, self.length, self.position = reader, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.position, self.length)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(0, self.length - self.position)]
        self.reader.read(self.start + self.position, [wanted])
        self.position += len(wanted)
        return len(wanted)


def stream(file: File, reader: Reader, start: int, length: int) -> io.BufferedReader:
    """The `length` bytes from `start` on, for as long as `reader` is open."""
    return io.BufferedReader(_Window(reader, start, length), max(1024, file.gap // 4))
