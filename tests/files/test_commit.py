"""A save that is killed, interrupted or out of space, at any point, loses nothing."""

import errno
import hashlib
import itertools
import json
import os
import random
import shutil
import signal
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers

import regiontensor as rt
from regiontensor.api.save import write_checkpoint
from regiontensor.io.commit import WORKSPACE, Staging, recover

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has loaded torch"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]

SINGLE, SHARDED = "5GB", 3000
STALE, OLD, NEW = 7, 1, 2
CONFIG = transformers.LlamaConfig(
    vocab_size=32, hidden_size=8, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
)
with torch.device("meta"):
    SHAPES = {name: tensor.shape for name, tensor in transformers.LlamaForCausalLM(CONFIG).state_dict().items()}


def weights(version):
    return {name: torch.full(shape, float(version)) for name, shape in SHAPES.items()}


def config(version):
    return {"config.json": json.dumps(CONFIG.to_dict() | {"version": version}).encode()}


def version_of(tensors, config_version):
    """Fails unless the tensors are all there, and they and the config are of one save."""
    assert {name: tensor.shape for name, tensor in tensors.items()} == SHAPES
    assert torch.cat([tensor.flatten() for tensor in tensors.values()]).unique().tolist() == [config_version]
    return config_version


def seen_by_us(directory):
    try:
        tensors = rt.open_checkpoint(directory)
    except rt.CheckpointError:
        return None
    return version_of(rt.load(tensors), json.loads((directory / "config.json").read_bytes())["version"])


def seen_by_transformers(directory):
    try:
        # With a config of our own, so that a missing config.json cannot be all that protects the weights.
        model = transformers.LlamaForCausalLM.from_pretrained(directory, config=CONFIG, local_files_only=True)
    except OSError:
        return None
    return version_of(model.state_dict(), json.loads((directory / "config.json").read_bytes())["version"])


def digest(path):
    return os.readlink(path) if path.is_symlink() else hashlib.sha256(path.read_bytes()).hexdigest()


def listing(directory):
    paths = directory.iterdir() if directory.exists() else ()
    return {path.name: "directory" if path.is_dir() else digest(path) for path in paths}


@dataclass
class Conversion:
    """Adds one to every weight, so that converting twice shows."""

    root: Path
    old: str | int | None
    new: str | int
    in_place: bool = False
    stale_bin: bool = False
    linked: bool = False

    def __post_init__(self):
        self.destination, self.template = self.root / "destination", self.root / "template"
        self.source = self.destination if self.in_place else self.root / "source"
        write_checkpoint(weights(OLD), self.root / "source", extra_files=config(OLD), max_shard_size=SHARDED)
        self.template.mkdir()
        if self.old == "bin":
            torch.save(weights(OLD), self.template / "pytorch_model.bin")
            (self.template / "config.json").write_bytes(config(OLD)["config.json"])
        elif self.old:
            write_checkpoint(weights(OLD), self.template, extra_files=config(OLD), max_shard_size=self.old)
        if self.stale_bin:
            torch.save(weights(STALE), self.template / "pytorch_model.bin")
        (self.root / "blobs").mkdir()
        for path in list(self.template.iterdir()) if self.linked else ():
            path.rename(self.root / "blobs" / path.name)
            path.symlink_to(Path("..", "blobs", path.name))
        (self.template / "notes.txt").write_text("unrelated")
        self.before, self.blobs, self.checked = listing(self.template), listing(self.root / "blobs"), set()
        self.reset()
        self.run()
        self.after = listing(self.destination)
        assert seen_by_us(self.destination) == seen_by_transformers(self.destination) == NEW

    def reset(self):
        shutil.rmtree(self.destination, ignore_errors=True)
        shutil.copytree(self.template, self.destination, symlinks=True)

    def run(self):
        tensors = {name: tensor + 1 for name, tensor in rt.open_checkpoint(self.source).items()}
        options = {"max_shard_size": self.new, "overwrite": bool(self.old)}
        write_checkpoint(tensors, self.destination, extra_files=config(NEW), **options)

    def check_nothing_is_lost(self):
        visible = listing(self.destination)
        if (state := frozenset(visible.items())) not in self.checked:
            assert {seen_by_us(self.destination), seen_by_transformers(self.destination)} <= {None, OLD, NEW}
            self.checked.add(state)
        anywhere = {(path.name, digest(path)) for path in self.destination.rglob("*") if not path.is_dir()}
        assert anywhere >= set(self.before.items()) or anywhere >= set(self.after.items())
        assert listing(self.root / "blobs") == self.blobs

    def check_rerun(self):
        """Does what the error messages say, and ends with exactly the files of an undisturbed run."""
        journal = self.destination / WORKSPACE / "journal.json"
        finished = self.after.items() <= listing(self.destination).items() and not journal.exists()
        if finished and self.in_place:  # killed with nothing left to do, which is the same as killed after returning
            recover(self.destination)
        else:
            try:
                self.run()
            except rt.CheckpointError as error:
                if "recover(" in str(error):
                    assert self.in_place
                    recover(self.destination)
                    self.run()
                else:
                    assert ("a second time" if self.in_place else "already holds a checkpoint") in str(error)
                    assert self.in_place or not self.old
        assert listing(self.destination) == self.after


CONVERSIONS = {
    "fresh": {"old": None, "new": SHARDED},
    "single to sharded": {"old": SINGLE, "new": SHARDED},
    "sharded to single, beside a stale bin": {"old": SHARDED, "new": SINGLE, "stale_bin": True},
    "sharded to the same names": {"old": SHARDED, "new": SHARDED},
    "in place": {"old": SHARDED, "new": SHARDED, "in_place": True},
    "in place from links": {"old": SINGLE, "new": SINGLE, "in_place": True, "linked": True},
    "in place from a bin": {"old": "bin", "new": SHARDED, "in_place": True},
}
STEPS = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.link", "os.symlink"}


def fork(function):
    """Start `function` in a copy of this process, which exits with 0 if it returns and 1 if it raises."""
    child = os.fork()
    if child == 0:
        try:
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            function()
            os._exit(0)
        except (KeyboardInterrupt, rt.CheckpointError):
            os._exit(1)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(2)
    return child


def exit_code(child):
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code != 2, "the child raised an unexpected exception"
    return code


def disturb(function, step, disturbance):
    """Run `function` in a child, with `disturbance` before its change number `step` to any directory.

    Returns the exit code, or None if there were not that many steps.
    """
    reader, writer = os.pipe()
    steps = itertools.count()

    def hook(event, arguments):
        if (event in STEPS or (event == "open" and arguments[2] & os.O_CREAT)) and next(steps) == step:
            os.write(writer, b"!")
            disturbance()

    def disturbed():
        sys.addaudithook(hook)
        function()

    child = fork(disturbed)
    os.close(writer)
    code = exit_code(child)
    with open(reader, "rb") as pipe:
        reached = pipe.read()
    assert reached or code == 0
    return code if reached else None


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    raise KeyboardInterrupt


def run_out_of_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("name", CONVERSIONS)
def test_killed_at_every_step(tmp_path, name):
    conversion = Conversion(tmp_path, **CONVERSIONS[name])
    for step in itertools.count():
        conversion.reset()
        if disturb(conversion.run, step, kill) is None:
            break
        conversion.check_nothing_is_lost()
        conversion.check_rerun()
    assert step > 15


def test_killed_at_fifty_random_moments(tmp_path):
    generator = random.Random(0)
    conversions = []
    for number, options in enumerate(CONVERSIONS.values()):
        conversions.append(conversion := Conversion(tmp_path / str(number), **options))
        conversion.reset()
        started = time.perf_counter()
        assert exit_code(fork(conversion.run)) == 0
        conversion.duration = time.perf_counter() - started
    kills = 0
    while kills < 50:
        conversion = generator.choice(conversions)
        conversion.reset()
        child = fork(conversion.run)
        time.sleep(generator.random() * conversion.duration)
        os.kill(child, signal.SIGKILL)
        kills += exit_code(child) == -signal.SIGKILL
        conversion.check_nothing_is_lost()
        conversion.check_rerun()


@pytest.mark.parametrize("disturbance", [interrupt, run_out_of_space])
def test_an_exception_at_every_step_leaves_the_old_or_the_new_checkpoint(tmp_path, disturbance):
    conversion = Conversion(tmp_path, SHARDED, SHARDED, in_place=True, stale_bin=True)
    outcomes = set()
    for step in itertools.count():
        conversion.reset()
        if disturb(conversion.run, step, disturbance) is None:
            break
        visible = listing(conversion.destination)
        outcomes.add(visible == conversion.before)
        assert visible == conversion.before or conversion.after.items() <= visible.items()
        conversion.check_rerun()
    assert outcomes == {True, False}


def kill_before_the_commit_point(conversion):
    """Leaves every old file moved out, and every new one but the index moved in."""
    conversion.reset()

    def hook(event, arguments):
        if event == "os.rename" and Path(arguments[1]) == conversion.destination / "model.safetensors.index.json":
            kill()

    assert exit_code(fork(lambda: (sys.addaudithook(hook), conversion.run()))) == -signal.SIGKILL


def test_recovery_killed_at_every_step(tmp_path):
    conversion = Conversion(tmp_path, SHARDED, SHARDED, in_place=True, stale_bin=True)
    kill_before_the_commit_point(conversion)
    conversion.template = shutil.copytree(conversion.destination, tmp_path / "interrupted")
    for step in itertools.count():
        conversion.reset()
        if disturb(lambda: recover(conversion.destination), step, kill) is None:
            break
        conversion.check_nothing_is_lost()
        assert not recover(conversion.destination)
        assert listing(conversion.destination) == conversion.before
    assert step > 10


@pytest.mark.parametrize("change", ["saved over", "staged files deleted"])
def test_recovery_keeps_everything_when_the_directory_was_changed_since(tmp_path, change):
    conversion = Conversion(tmp_path, SHARDED, SHARDED)
    kill_before_the_commit_point(conversion)
    if change == "saved over":
        transformers.LlamaForCausalLM(CONFIG).save_pretrained(conversion.destination, max_shard_size=SHARDED)
    else:
        shutil.rmtree(next((conversion.destination / WORKSPACE).glob("new-*")))
    before = listing(conversion.destination), listing(conversion.destination / WORKSPACE / "old")
    with pytest.raises(rt.CheckpointError, match="something else has"):
        conversion.run()
    assert (listing(conversion.destination), listing(conversion.destination / WORKSPACE / "old")) == before


@pytest.mark.parametrize("text", ["", "[]", '{"staged": "new-0", "hidden": [], "old": [], "new": ["../kept", "a"]}'])
def test_a_damaged_journal_is_not_followed(tmp_path, text):
    (tmp_path / "out" / WORKSPACE / "new-0").mkdir(parents=True)
    (tmp_path / "out" / WORKSPACE / "new-0" / "a").touch()
    (tmp_path / "out" / WORKSPACE / "journal.json").write_text(text)
    (tmp_path / "kept").touch()
    with pytest.raises(rt.CheckpointError, match=r"journal\.json is damaged"):
        recover(tmp_path / "out")
    assert (tmp_path / "kept").exists()


def test_a_linked_workspace_is_not_emptied(tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept" / "file").touch()
    (tmp_path / WORKSPACE).symlink_to("kept")
    with pytest.raises(rt.CheckpointError, match="is a link"):
        rt.save_checkpoint(weights(NEW), tmp_path)
    assert (tmp_path / "kept" / "file").exists()


def test_a_second_save_is_refused_while_one_runs(tmp_path):
    with Staging(tmp_path, "first").begin():
        with pytest.raises(rt.CheckpointError, match="Another save"):
            rt.save_checkpoint(weights(NEW), tmp_path, overwrite=True)
        assert (tmp_path / WORKSPACE / "new-first").is_dir()


def test_racing_saves_leave_one_whole_checkpoint(tmp_path):
    def save(version):
        for _ in range(20):
            try:
                options = {"max_shard_size": SHARDED, "overwrite": True}
                write_checkpoint(weights(version), tmp_path, extra_files=config(version), **options)
            except rt.CheckpointError as error:
                assert "Another save" in str(error)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save, range(3)))
    assert seen_by_us(tmp_path) in range(3)
    assert WORKSPACE not in listing(tmp_path)


def test_a_writer_left_over_from_a_cleared_save_fails(tmp_path):
    staging = Staging(tmp_path, "first")
    with suppress(KeyboardInterrupt), staging.begin():
        staging.file("model.safetensors", 8, b"", False).create()
        interrupt()
    with Staging(tmp_path, "second").begin(), pytest.raises(rt.CheckpointError, match=r"Cannot write .*model\.safe"):
        staging.file("model.safetensors", 8, b"", False).create()
