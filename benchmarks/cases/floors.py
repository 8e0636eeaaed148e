"""Moving as many bytes with no format and no conversion: what the machine allows."""

import ctypes
import mmap
import os
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.cases.common import CORES, output_of
from benchmarks.measure import timed

_CHUNK = 8 << 20


def _chunks(path, fraction, flags):
    """A descriptor, a position, a length and a place in the output, for each chunk of a part of each file."""
    chunks, total = [], 0
    for file in sorted(path.iterdir()):
        descriptor = os.open(file, flags)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        size = int(file.stat().st_size * fraction) // mmap.PAGESIZE * mmap.PAGESIZE
        chunks += [(descriptor, start, min(_CHUNK, size - start), total + start) for start in range(0, size, _CHUNK)]
        total += size
    return chunks, total


def _huge_pages(size):
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def reading(fraction=1.0, cold=False):
    """Positional reads into fresh huge pages. Of a result that is larger than the files, the rest is only touched."""

    def run(path):
        with timed(), ThreadPoolExecutor(16 if cold else CORES) as pool:
            chunks, total = _chunks(path, min(fraction, 1), os.O_RDONLY | (os.O_DIRECT if cold else 0))
            view = _huge_pages(int(total * max(fraction, 1)))

            def read(descriptor, position, length, place):
                assert os.preadv(descriptor, [view[place : place + length]], position) == length

            def touch(place):
                np.frombuffer(view[place : place + _CHUNK], np.uint8)[:: mmap.PAGESIZE].fill(0)

            list(pool.map(read, *zip(*chunks)))
            list(pool.map(touch, range(total, len(view), _CHUNK)))

    return run


def copying(path, sync=False):
    """Reads into reused buffers and writes to a preallocated file, which measures faster than `copy_file_range`."""
    write_back = ctypes.CDLL(None).sync_file_range
    with timed(), ThreadPoolExecutor(CORES) as pool:
        chunks, total = _chunks(path, 1.0, os.O_RDONLY)
        output = os.open(output_of(path) / "copy", os.O_WRONLY | os.O_CREAT)
        os.posix_fallocate(output, 0, total)

        buffers = defaultdict(lambda: _huge_pages(_CHUNK))

        def copy(descriptor, position, length, place):
            buffer = buffers[threading.get_ident()][:length]
            assert os.preadv(descriptor, [buffer], position) == os.pwrite(output, buffer, place) == length
            if sync:  # the disk starts on it now, which measures faster than leaving all to `fsync`
                write_back(output, ctypes.c_long(place), ctypes.c_long(length), 2)

        list(pool.map(copy, *zip(*chunks)))
        if sync:
            os.fsync(output)
