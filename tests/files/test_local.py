import ctypes
import errno
import mmap
import os
import pickle
import shutil
import sys
import time
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from stored import assert_holds, numbered

import regiontensor as rt
from regiontensor.errors import CheckpointError
from regiontensor.io import system
from regiontensor.io.local import LocalFile
from regiontensor.io.ranges import merge

DATA = np.random.default_rng(0).integers(0, 256, 6 * 2**20 + 123, np.uint8)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux system calls")


@pytest.fixture
def file(tmp_path):
    DATA.tofile(tmp_path / "data")
    return LocalFile(tmp_path / "data")


@pytest.fixture(params=["cached", "uncached", "no direct reads", "short reads", "portable"])
def conditions(request, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.EINVAL, "Invalid argument")

    if request.param in ("uncached", "no direct reads", "short reads"):
        monkeypatch.setattr(system, "is_cached", lambda *_: False)
    if request.param in ("no direct reads", "short reads"):
        monkeypatch.setattr(system, "bypassing_cache", refuse)
    if request.param == "short reads":
        preadv = os.preadv
        monkeypatch.setattr(os, "preadv", lambda file, buffers, position: preadv(file, [buffers[0][:999]], position))
    if request.param == "portable":
        monkeypatch.setattr(system, "LINUX", False)
        monkeypatch.setattr(system, "_libc", cache(system._libc.__wrapped__))
        monkeypatch.delattr(os, "preadv", raising=False)


@pytest.mark.parametrize("sizes", [[], [0], [5], [0, 3, 0, 0, 7, 0], [3] * 2500, [2**21 + 5, 0, 1, 2**20]])
def test_read_fills_each_buffer(file, conditions, sizes):
    for position in (1, len(DATA) - sum(sizes)):
        buffers = [memoryview(bytearray(size)) for size in sizes]
        with file.open() as reader:
            reader.read(position, buffers)
        assert b"".join(buffers) == DATA[position : position + sum(sizes)].tobytes()


@pytest.mark.parametrize(("count", "length"), [(0, 4), (3, 4), (2500, 1), (2500, 100), (40, 2**16)])
def test_gather_takes_runs_in_any_order(file, conditions, count, length):
    positions = np.random.default_rng(1).integers(0, len(DATA) - length, count)
    positions[:2] = len(DATA) - length
    found = np.zeros(count * length, np.uint8)
    with file.open() as reader:
        reader.gather(positions, length, found.data)
    assert found.tobytes() == b"".join(DATA[position : position + length] for position in positions)


OPTIONAL = {
    os: "O_DIRECT POSIX_FADV_NORMAL POSIX_FADV_RANDOM POSIX_FADV_WILLNEED RWF_NOWAIT copy_file_range "
    "posix_fadvise preadv pwrite sched_getaffinity",
    mmap: "MADV_DONTNEED MADV_HUGEPAGE MAP_SHARED PROT_READ",
}
"""What some builds of Python lack."""


def remove(monkeypatch, names):
    for module, optional in OPTIONAL.items():
        for name in set(optional.split()) & set(names):
            monkeypatch.delattr(module, name, raising=False)


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("name", sorted({*" ".join(OPTIONAL.values()).split(), *system._SIGNATURES}))
def test_a_system_that_lacks_a_call_or_a_constant(tmp_path, monkeypatch, name, cached):
    def look_up(library, symbol, look_up=ctypes.CDLL.__getitem__):
        return look_up(library, "no_such_symbol" if symbol == name else symbol)

    weight = numbered(1024, 1024)
    torch.save({"weight": weight}, tmp_path / "model.pt")
    remove(monkeypatch, [name])
    monkeypatch.setattr(ctypes.CDLL, "__getitem__", look_up)
    monkeypatch.setattr(system, "_libc", cache(system._libc.__wrapped__))
    if not cached:
        monkeypatch.setattr(system, "is_cached", lambda *_: False)
    assert torch.equal(rt.open_checkpoint(tmp_path / "model.pt")["weight"][:, :8].materialize(), weight[:, :8])
    rt.save_checkpoint(rt.open_checkpoint(tmp_path / "model.pt"), tmp_path / "first")
    rt.save_checkpoint(rt.open_checkpoint(tmp_path / "first"), tmp_path / "second")
    assert_holds(tmp_path / "second", {"weight": weight})


@linux_only
def test_the_kernel_is_used_whatever_python_was_built_with(file, tmp_path, monkeypatch):
    remove(monkeypatch, " ".join(OPTIONAL.values()).split())
    with open(tmp_path / "copy", "wb") as output, file.open() as reader:
        assert reader.is_cached(0, len(DATA))
        assert reader.send(0, 5, output.fileno(), 0)
        assert system.gather_mapped(reader.descriptor, np.array([9, 0]), 1, (found := memoryview(bytearray(2))))
    assert (tmp_path / "copy").read_bytes() + found == DATA[[0, 1, 2, 3, 4, 9, 0]].tobytes()


def test_merged_ranges_skip_only_large_gaps():
    spans = merge(np.array([100, 0, 14, 0, 29]), length=4, gap=10)
    found = [(start, stop, runs.tolist()) for start, stop, runs in spans]
    assert found == [(0, 18, [1, 3, 2]), (29, 33, [4]), (100, 104, [0])]


@pytest.mark.parametrize("length", [64, 2**21])
def test_a_file_that_shrinks_while_open(file, conditions, length):
    positions = np.arange(0, len(DATA) - length, 64 * length)
    with pytest.raises(CheckpointError, match="data was changed"), file.open() as reader:
        os.truncate(file.name, 5000)
        reader.gather(positions, length, memoryview(bytearray(len(positions) * length)))
        pytest.fail("the read itself must fail")


@linux_only
def test_a_mapping_past_the_end_is_refused_not_fatal(file):
    buffer = memoryview(bytearray(2))
    with file.open() as reader:
        assert not system.gather_mapped(reader.descriptor, np.array([0, 2 * len(DATA)]), 1, buffer)


def test_a_write_during_a_block_is_noticed_at_its_end(file):
    os.utime(file.name, (0, 0))
    with pytest.raises(CheckpointError, match="was changed"), LocalFile(file.name).open():
        DATA[::-1].tofile(file.name)


def restate(monkeypatch, **fields):
    """Has `fstat` give what each function makes of the true value of its field."""

    def fstat(descriptor, fstat=os.fstat):
        status = fstat(descriptor)
        found = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return SimpleNamespace(**found | {name: change(found[name]) for name, change in fields.items()})

    monkeypatch.setattr(os, "fstat", fstat)


def rewrite(name, position, length=1):
    """Changes some bytes, and sets the modification time back."""
    status = os.stat(name)
    with open(name, "r+b") as stream:
        stream.seek(position)
        stream.write((~DATA[position : position + length]).tobytes())
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns))


def replace(name, position, length=1):
    rewrite(shutil.copy2(name, f"{name}.new"), position, length)
    os.replace(f"{name}.new", name)


def assert_changed(file):
    with pytest.raises(CheckpointError, match="was changed"):
        file.read_bytes(0, 1)


@pytest.fixture(params=["chmod", "link", "inode", "device"])
def harmless(request, file, tmp_path, monkeypatch):
    return {
        "chmod": lambda: os.chmod(file.name, os.stat(file.name).st_mode ^ 0o040),
        "link": lambda: os.link(file.name, f"{file.name}.{len(os.listdir(tmp_path))}"),
        "inode": lambda: restate(monkeypatch, st_ino=lambda number: number + 1),
        "device": lambda: restate(monkeypatch, st_dev=lambda number: number + 1),
    }[request.param]


def test_what_leaves_the_contents_alone_is_no_change(file, harmless):
    for _ in range(2):
        harmless()
        assert file.read_bytes(7, 9) == DATA[7:16].tobytes()
    with file.open():
        harmless()
    assert file.read_bytes(7, 9) == DATA[7:16].tobytes()


@linux_only
@pytest.mark.parametrize("change", [rewrite, replace])
def test_one_byte_that_changes_under_the_old_modification_time(file, harmless, change):
    harmless()
    file.read_bytes(0, 1)
    time.sleep(0.02)  # Past the clock tick of that change.
    change(file.name, 100_000)
    assert_changed(file)
    harmless()
    assert_changed(file)


@pytest.mark.parametrize("change", [rewrite, replace])
def test_new_weights_cannot_hide_behind_a_harmless_change(file, harmless, change):
    change(file.name, 5000, len(DATA) // 2)
    harmless()
    assert_changed(file)


@linux_only
def test_a_replacement_during_a_block_is_not_taken_for_a_new_inode_number(file):
    os.link(file.name, f"{file.name}.link")
    with file.open():
        replace(file.name, 100_000)
    assert_changed(file)


def test_a_small_file_is_judged_by_its_contents(tmp_path):
    DATA[:60_000].tofile(tmp_path / "small")
    file = LocalFile(tmp_path / "small")
    replace(file.name, 0, 0)
    assert file.read_bytes(7, 9) == DATA[7:16].tobytes()
    rewrite(file.name, 31_234)
    os.chmod(file.name, 0o400)
    assert_changed(file)


@pytest.mark.parametrize(("stamp", "tick"), [(100 * 10**9 + 1, 1), (100 * 10**9, 2 * 10**9)])
def test_opening_outlasts_the_clock_tick_of_the_last_write(file, monkeypatch, stamp, tick):
    clock = [stamp]
    restate(monkeypatch, st_mtime_ns=lambda _: stamp, st_ctime_ns=lambda _: stamp)
    monkeypatch.setattr(system, "file_clock", lambda: clock[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: clock.append(clock.pop() + round(seconds * 1e9)))
    LocalFile(file.name)
    assert stamp + tick <= clock[0] <= stamp + tick + 10**6


@linux_only
def test_send_copies_between_files(file, tmp_path):
    with open(tmp_path / "copy", "wb") as output, file.open() as reader:
        assert reader.send(3, 2**21, output.fileno(), 2)
        assert not reader.send(len(DATA), 1, output.fileno(), 0)
    assert (tmp_path / "copy").read_bytes() == b"\0\0" + DATA[3 : 3 + 2**21].tobytes()


@linux_only
def test_files_hold_no_descriptor_and_can_be_pickled(file):
    before = len(os.listdir("/proc/self/fd"))
    copy = pickle.loads(pickle.dumps(LocalFile(file.name)))
    assert copy.read_bytes(len(DATA) - 2, 10) == DATA[-2:].tobytes()
    assert len(os.listdir("/proc/self/fd")) == before


@linux_only
def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CheckpointError, match="not a regular file"):
        LocalFile(tmp_path / "pipe")


def bytes_from_disk():
    with open("/proc/thread-self/io") as counters:
        return int(dict(line.split(":") for line in counters)["read_bytes"])


@linux_only
@pytest.mark.parametrize("length", [2**18, 2**21])
def test_a_cold_read_takes_little_more_than_it_needs(file, length):
    assert file.concurrency(0) == 0
    with file.open() as reader:
        os.fsync(reader.descriptor)
        os.posix_fadvise(reader.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    if not file.concurrency(5 * 2**20):
        pytest.skip("this file system keeps its files in memory")
    before = bytes_from_disk()
    for position in (77, 77 + length):
        assert file.read_bytes(position, length) == DATA[position : position + length].tobytes()
    assert bytes_from_disk() - before <= 1.05 * 2 * length


@linux_only
def test_huge_pages_are_advised_only_within_the_range():
    if not os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        pytest.skip("this kernel has no huge pages")
    memory = np.frombuffer(mmap.mmap(-1, 2 * system.HUGE_PAGE, mmap.MAP_PRIVATE), np.uint8)
    system.advise_huge_pages(memory.ctypes.data + 1, len(memory) - 2)
    with open("/proc/self/maps") as maps:
        assert f"{memory.ctypes.data + system.PAGE:x}-{memory.ctypes.data + len(memory) - system.PAGE:x}" in maps.read()
