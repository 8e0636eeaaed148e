"""What the executor needs from anything that holds bytes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import NDArray

Positions = NDArray[np.int64]


class Reader(ABC):
    """An open file, used by one thread. Each call moves every byte asked for or raises `CheckpointError`."""

    @abstractmethod
    def read(self, position: int, buffers: Sequence[memoryview]) -> None:
        """Fill the byte `buffers`, one after another, with the bytes that start at `position`."""

    def gather(self, positions: Positions, length: int, buffer: memoryview) -> None:
        """Fill `buffer` with the `length` bytes at each of `positions`, which may repeat and come in any order."""
        for index, position in enumerate(positions.tolist()):
            self.read(position, [buffer[index * length : (index + 1) * length]])

    def send(self, position: int, length: int, descriptor: int, offset: int) -> bool:
        """Have the kernel copy a range to `offset` of an open file. False if it cannot: read and write instead."""
        return False


class File(ABC):
    """One version of a file. It holds nothing open, and can be pickled and shared between threads."""

    name: str
    """For messages, so free of credentials."""

    size: int

    gap: int
    """Unwanted bytes between two ranges that cost less to read than to skip."""

    remote: bool = False
    """Whether each read waits for a round trip, so that reads should not queue behind each other."""

    @abstractmethod
    def open(self) -> AbstractContextManager[Reader]:
        """Cheap enough to call for every few megabytes.

        If the block ends without `CheckpointError`, all that it read belongs to this version of the file.
        """

    def concurrency(self, position: int) -> int:
        """How many reads near `position` should be in flight to hide waiting: 0 if they only cost processor time."""
        return 0
