"""How a save syncs its files, and meets full disks, limits and Ctrl-C."""

import errno
import os
import stat
from pathlib import Path

import pytest
import torch
from saved import bits, contents, posix_only, saved, weights

import regiontensor as rt
from regiontensor.api.save import write_checkpoint
from regiontensor.io.output import OutputFile


@posix_only
@pytest.mark.parametrize("sync", [True, False])
def test_new_files_are_synced_before_old_ones_move(tmp_path, monkeypatch, sync):
    synced, synced_at_first_move = set(), []
    rename = os.rename

    def recording_rename(origin, destination):
        if Path(origin).parent == tmp_path and not synced_at_first_move:
            synced_at_first_move.extend(synced)
        rename(origin, destination)

    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "rename", recording_rename)
    rt.save_checkpoint(weights(), tmp_path, sync=False)
    assert not synced
    options = {"max_shard_size": 48, "overwrite": True, "sync": sync}
    write_checkpoint(weights(1), tmp_path, extra_files={"config.json": b"{}"}, **options)
    assert {path.stat().st_ino for path in tmp_path.iterdir()} <= set(synced_at_first_move)


@posix_only
@pytest.mark.parametrize("room", range(0, 600, 100))
def test_a_disk_that_fills_up_keeps_the_old_checkpoint(tmp_path, monkeypatch, room):
    rt.save_checkpoint(weights(), tmp_path)
    before, pwrite = contents(tmp_path), os.pwrite

    def take(count):
        nonlocal room
        count = min(count, room)
        if count <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        room -= count
        return count

    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, at: pwrite(descriptor, data[: take(len(data))], at))
    monkeypatch.setattr(os, "copy_file_range", lambda *_: take(0), raising=False)
    with pytest.raises(rt.CheckpointError, match=r"Cannot write .*No space left.*Free some space"):
        rt.save_checkpoint(rt.open_checkpoint(tmp_path), tmp_path, max_shard_size=48, overwrite=True)
    assert contents(tmp_path) == before


@posix_only
def test_a_file_that_cannot_fit_fails_before_any_data_moves(tmp_path):
    import resource

    tensors, calls = {"w": torch.ones(1).expand(2**29)}, []
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**30, limits[1]))
    try:
        with pytest.raises(rt.CheckpointError, match=r"model\.safetensors.*File too large"):
            rt.save_checkpoint(tensors, tmp_path / "out", progress=lambda *call: calls.append(call))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not calls
    assert not os.listdir(tmp_path)


def test_ctrl_c_keeps_the_old_checkpoint(tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    rt.save_checkpoint(weights(), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        rt.save_checkpoint(weights(1), tmp_path, overwrite=True, progress=interrupt)
    assert contents(tmp_path) == before


def test_writing_without_positional_writes_and_in_short_pieces(tmp_path, monkeypatch):
    write = os.write
    with monkeypatch.context() as patch:
        patch.delattr(os, "pwrite", raising=False)
        patch.setattr(os, "write", lambda descriptor, data: write(descriptor, data[:3]))
        output = OutputFile(str(tmp_path / "file"), 14, b"head", False, set())
        output.share = 8
        output.write(6, memoryview(b"\n1234567").cast("I"))
    assert (tmp_path / "file").read_bytes() == b"head\0\0\n1234567"


@posix_only
@pytest.mark.parametrize("shards", [1, 3, 300])
def test_each_file_is_opened_once_and_synced_before_the_commit(tmp_path, monkeypatch, shards):
    events, system_open, rename = [], os.open, os.rename

    def recording_open(path, flags, *rest, **keywords):
        if flags & os.O_WRONLY:
            events.append(Path(path).name)
        return system_open(path, flags, *rest, **keywords)

    def recording_sync(descriptor):
        status = os.fstat(descriptor)
        is_file = stat.S_ISREG(status.st_mode)
        events.append((status.st_ino, Path(f"/dev/fd/{descriptor}").read_bytes() if is_file else None))

    monkeypatch.setattr(os, "open", recording_open)
    monkeypatch.setattr(os, "fsync", recording_sync)
    monkeypatch.setattr(os, "rename", lambda *paths: (events.append("rename"), rename(*paths)))
    out, tensors = tmp_path / "new" / "out", {str(number): torch.randn(1024) for number in range(shards)}
    rt.save_checkpoint(tensors, out, max_shard_size=4096, buffer_size=4096, threads=2)
    first, last = events.index("rename"), len(events) - events[::-1].index("rename")
    for path in out.iterdir():
        assert events.count(path.name) == 1
        assert (path.stat().st_ino, path.read_bytes()) in events[:first]
    assert {(path.stat().st_ino, None) for path in (out, out.parent, tmp_path)} <= set(events[last:])


@posix_only
def test_more_unfinished_files_than_descriptors(tmp_path):
    import resource

    rt.save_checkpoint(weights(), tmp_path / "source")
    symbolic = rt.open_checkpoint(tmp_path / "source")

    def convert(tensors):
        return {f"{n}.{kind}": t for n in range(300) for kind, t in enumerate([tensors["a"], tensors["b"].cumsum(0)])}

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 200, limits[1]))
    try:
        rt.save_checkpoint(convert(symbolic), tmp_path / "out", max_shard_size=96, sync=False)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert saved(tmp_path / "out") == bits(convert(weights()))
