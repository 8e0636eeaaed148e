"""Chosen rows of a file, seen as a file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from regiontensor.io.file import File, Positions, Reader


class RowFile(File):
    """Position `row * pitch` here is position `starts[row]` of `file`. No read may run from one row into the next."""

    def __init__(self, file: File, starts: Positions, pitch: int) -> None:
        self.file, self.starts, self.pitch = file, starts, pitch
        self.name, self.gap, self.remote = file.name, file.gap, file.remote
        self.size = len(starts) * pitch

    def resolve(self, positions: Positions) -> Positions:
        rows, columns = np.divmod(positions, self.pitch)
        resolved: Positions = self.starts[rows] + columns
        return resolved

    @contextmanager
    def open(self) -> Iterator[Reader]:
        with self.file.open() as reader:
            yield _RowReader(self, reader)

    def concurrency(self, position: int) -> int:
        return self.file.concurrency(int(self.starts[position // self.pitch]))


@dataclass
class _RowReader(Reader):
    rows: RowFile
    reader: Reader

    def read(self, position: int, buffers: Sequence[memoryview]) -> None:
        self.reader.read(int(self.rows.resolve(np.array([position]))[0]), buffers)

    def gather(self, positions: Positions, length: int, buffer: memoryview) -> None:
        self.reader.gather(self.rows.resolve(positions), length, buffer)
