"""Many short runs of a file, read as a few ranges."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from regiontensor.io.file import Positions, Reader

Bytes = NDArray[np.uint8]

_WINDOW = 2**22
"""The runs of one range start within this many bytes, which bounds the memory that it needs."""


class Range(NamedTuple):
    """Bytes `start` to `stop` of a file hold the runs whose indices are `runs`."""

    start: int
    stop: int
    runs: NDArray[np.intp]


def merge(positions: Positions, length: int, gap: int) -> list[Range]:
    """Ranges that hold every run once, and no more than `gap` unwanted bytes in a row."""
    if not len(positions) or not length:
        return []
    order = np.argsort(positions, kind="stable")
    ordered = positions[order]
    apart = (np.diff(ordered) > length + gap) | (np.diff(ordered // _WINDOW) > 0)
    bounds = [0, *(np.flatnonzero(apart) + 1).tolist(), len(order)]
    starts = ordered.tolist()
    return [Range(starts[low], starts[high - 1] + length, order[low:high]) for low, high in pairwise(bounds)]


def gather_range(reader: Reader, span: Range, positions: Positions, length: int, buffer: memoryview) -> None:
    """The part of `reader.gather(positions, length, buffer)` that lies in `span`."""
    if len(span.runs) == 1:
        offset = int(span.runs[0]) * length
        reader.read(span.start, [buffer[offset : offset + length]])
        return
    data = np.empty(span.stop - span.start, np.uint8)
    reader.read(span.start, [data.data])
    runs = np.frombuffer(buffer, (np.void, length), len(positions))
    runs[span.runs] = at_each_byte(data.data, length)[positions[span.runs] - span.start]


def at_each_byte(buffer: memoryview, length: int) -> NDArray[np.void]:
    """Element `i` is the `length` bytes from byte `i` on."""
    return np.ndarray(len(buffer) - length + 1, (np.void, length), buffer, strides=(1,))


def fill(pieces: Iterator[Bytes], buffers: Sequence[memoryview]) -> bool:
    """Fill `buffers` from consecutive `pieces`, each used up before the next is asked for. False if they run out."""
    piece: Bytes | None = np.empty(0, np.uint8)
    for buffer in buffers:
        target = np.frombuffer(buffer, np.uint8)  # Unlike a memoryview, numpy copies without the interpreter lock.
        while len(target):
            if piece is None:
                return False
            count = min(len(piece), len(target))
            target[:count] = piece[:count]
            target, piece = target[count:], piece[count:] if count else next(pieces, None)
    return True
