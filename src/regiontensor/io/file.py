"""What the executor needs from anything that holds bytes."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import NDArray

from regiontensor.errors import CheckpointError

Positions = NDArray[np.int64]

START_LENGTH = 2**16


def changed(name: str) -> CheckpointError:
    return CheckpointError(f"{name} was changed, cut short or removed after it was opened. Open the checkpoint again.")


def missing(name: str) -> CheckpointError:
    return CheckpointError(f"{name} does not exist. Check the path, and that the download or copy finished.")


class Reader(ABC):
    """An open file, used by one thread. Each call moves every byte asked for or raises `CheckpointError`."""

    @abstractmethod
    def read(self, position: int, buffers: Sequence[memoryview]) -> None:
        """Fill the byte `buffers`, one after another, with the bytes that start at `position`."""

    def gather(self, positions: Positions, length: int, buffer: memoryview) -> None:
        """Fill `buffer` with the `length` bytes at each of `positions`, which may repeat and come in any order."""
        for index, position in enumerate(positions.tolist()):
            self.read(position, [buffer[index * length : (index + 1) * length]])

    def scatter(self, position: int, length: int, places: Positions, buffer: memoryview) -> bool:
        """Have the kernel put consecutive runs at `places` of `buffer`. False if it cannot: read and copy instead."""
        return False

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

    copied: bool = False
    """Whether it had to be copied as it was opened, so that reads do not notice a later change."""

    opened_alone: bool = False
    """Whether the user gave its own path, and so may know nothing of the files beside it."""

    @abstractmethod
    def open(self) -> AbstractContextManager[Reader]:
        """Cheap enough to call for every few megabytes.

        If the block ends without `CheckpointError`, all that it read belongs to this version of the file.
        """

    def concurrency(self, position: int) -> int:
        """How many reads near `position` should be in flight to hide waiting: 0 if they only cost processor time."""
        return 0

    @property
    def base_name(self) -> str:
        """The name within its directory."""
        return os.path.basename(self.name)

    def read_start(self) -> bytearray:
        """As many of the first bytes as come for the price of one."""
        return self.read_bytes(0, min(self.gap, START_LENGTH))

    def read_bytes(self, position: int, length: int) -> bytearray:
        """One range, cut short where the file ends."""
        data = bytearray(max(0, min(length, self.size - position)))
        with self.open() as reader:
            reader.read(position, [memoryview(data)])
        return data
