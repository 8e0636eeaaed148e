"""One run of one contender, in this process: `python -m benchmarks.measure CASE CONTENDER PATH [WORD...]`.

It sets up, says that it is ready, and waits for a line of input. The words are `cold`, to drop the checkpoint from the
page cache, `check`, to report a digest of the result, and `untimed`, if the time will not be used.
"""

import gc
import json
import mmap
import os
import resource
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np

from benchmarks.cache import set_cached

FIGURES = {}
READY = "ready"


def counter(file, name):
    return next(int(line.split()[1]) for line in Path(file).read_text().splitlines() if line.startswith(name))


def size_to_warm(path):
    return (2 + (2 * stored_bytes(path) >> 30)) << 30


def stored_bytes(path):
    return sum(file.stat().st_size for file in Path(path).iterdir())


def warm_memory(size):
    """Virtual machines charge several times as much for memory that has been free for some seconds."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda half: half.fill(0), np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE].reshape(2, -1)))
    return memory


@contextmanager
def _turn(files, cached):
    """Some systems drop idle pages from the cache within seconds, so its state is set again at the last moment."""
    print(READY, flush=True)
    input()
    mapped = [line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    libraries = {name for name in mapped if ".so" in name and os.path.isfile(name)}

    def set_cache():
        set_cached(libraries, True)
        set_cached(files, cached)

    set_cache()
    yield
    set_cache()


@contextmanager
def timed(cap=None):
    """Marks the part of a contender that counts. Imports and the making of destinations come before it.

    Meanwhile the private memory of the process, imports included, cannot pass `cap` bytes.
    """
    with FIGURES.pop("turn", nullcontext()):
        if size := FIGURES.pop("warm"):
            warm_memory(size).close()
        gc.enable()
        gc.collect()  # or chance decides who pays for the full collection that importing torch has made due
    Path("/proc/self/clear_refs").write_text("5")
    resident, read = counter("/proc/self/status", "VmRSS"), counter("/proc/self/io", "read_bytes")
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (cap or limits[0], limits[1]))
    start = time.perf_counter()
    yield
    FIGURES["seconds"] = time.perf_counter() - start
    resource.setrlimit(resource.RLIMIT_DATA, limits)
    FIGURES["memory"] = 1024 * (counter("/proc/self/status", "VmHWM") - resident)
    FIGURES["read"] = FIGURES["disk"] = counter("/proc/self/io", "read_bytes") - read


def timed_process(*arguments):
    """Time a whole Python process, imports and exit included."""
    with timed():
        process = os.posix_spawn(sys.executable, [sys.executable, *map(str, arguments)], os.environ)
        _, status, usage = os.wait4(process, 0)
    assert status == 0, arguments
    # A child starts with its parent's peak as its own, so a small child's figure says nothing.
    own = counter("/proc/self/status", "VmHWM")
    FIGURES["memory"] = 1024 * usage.ru_maxrss if usage.ru_maxrss > own else None


def digest(result):
    """Of tensors by name, or of a directory of safetensors files."""
    import torch
    from safetensors.torch import load_file

    if isinstance(result, Path):
        result = {name: tensor for file in result.glob("*.safetensors") for name, tensor in load_file(file).items()}

    def of_tensor(name):
        tensor = result[name].detach().cpu().contiguous()
        return name, tensor.dtype, tensor.shape, zlib.crc32(tensor.view(-1).view(torch.uint8).numpy())

    def of_tensors(names):
        return list(map(of_tensor, names))

    names = sorted(result)
    with ThreadPoolExecutor(2) as pool:
        return zlib.crc32(repr(list(pool.map(of_tensors, [names[::2], names[1::2]]))).encode())


def main(case, contender, path, *words):
    gc.disable()  # until the timed part: imports are quicker so
    from benchmarks.cases import CASES

    FIGURES["warm"] = 0 if "untimed" in words else size_to_warm(path)
    FIGURES["turn"] = _turn(list(Path(path).iterdir()), "cold" not in words)
    result = CASES[case].contenders[contender](Path(path))
    if "check" in words and result is not None:
        FIGURES["digest"] = digest(result)
    print(json.dumps(FIGURES), flush=True)
    os._exit(0)


if __name__ == "__main__":
    from benchmarks import measure  # the contenders fill the figures of that module, not of `__main__`

    measure.main(*sys.argv[1:])
