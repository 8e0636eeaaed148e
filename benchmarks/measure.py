"""One run of one contender, in this process: `python -m benchmarks.measure CASE CONTENDER PATH [check]`."""

import gc
import json
import mmap
import os
import resource
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

FIGURES = {}


def _counter(file, name):
    return next(int(line.split()[1]) for line in Path(file).read_text().splitlines() if line.startswith(name))


def warm_memory(size):
    """Virtual machines charge several times as much for memory that they have not touched of late."""
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory, ThreadPoolExecutor(2) as pool:
        memory.madvise(mmap.MADV_HUGEPAGE)
        list(pool.map(lambda half: half.fill(0), np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE].reshape(2, -1)))


@contextmanager
def timed(cap=None):
    """Marks the part of a contender that counts. Imports and the making of destinations come before it.

    Meanwhile the private memory of the process, imports included, cannot pass `cap` bytes.
    """
    warm_memory(FIGURES.pop("warm"))
    gc.collect()  # or chance decides who pays for the full collection that importing torch has made due
    Path("/proc/self/clear_refs").write_text("5")
    resident, read = _counter("/proc/self/status", "VmRSS"), _counter("/proc/self/io", "read_bytes")
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (cap or limits[0], limits[1]))
    start = time.perf_counter()
    yield
    FIGURES["seconds"] = time.perf_counter() - start
    resource.setrlimit(resource.RLIMIT_DATA, limits)
    FIGURES["memory"] = 1024 * (_counter("/proc/self/status", "VmHWM") - resident)
    FIGURES["read"] = _counter("/proc/self/io", "read_bytes") - read


def timed_process(*arguments):
    """Time a whole Python process, imports and exit included."""
    with timed():
        process = os.posix_spawn(sys.executable, [sys.executable, *map(str, arguments)], os.environ)
        _, status, usage = os.wait4(process, 0)
    assert status == 0, arguments
    # A child starts with its parent's peak as its own, so a small child's figure says nothing.
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    FIGURES["memory"] = 1024 * usage.ru_maxrss if usage.ru_maxrss > own else None


def digest(result):
    """Of tensors by name, or of a directory of safetensors files."""
    import torch
    from safetensors.torch import load_file

    if isinstance(result, Path):
        result = {name: tensor for file in result.glob("*.safetensors") for name, tensor in load_file(file).items()}
    total = 0
    for name, tensor in sorted(result.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {tensor.shape}".encode(), total)
        total = zlib.crc32(tensor.detach().contiguous().view(torch.uint8).numpy(), total)
    return total


def main(case, contender, path, check=False):
    from benchmarks.cases import CASES

    stored = sum(file.stat().st_size for file in Path(path).iterdir())
    FIGURES["warm"] = (2 + (2 * stored >> 30)) << 30
    result = CASES[case].contenders[contender](Path(path))
    if check and result is not None:
        FIGURES["digest"] = digest(result)
    print(json.dumps(FIGURES), flush=True)
    os._exit(0)


if __name__ == "__main__":
    from benchmarks import measure  # the contenders fill the figures of that module, not of `__main__`

    measure.main(*sys.argv[1:])
