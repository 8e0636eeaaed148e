"""What only a process of its own shows: its imports, its memory, its pipes, and torchrun."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from stored import entry, write_raw

import regiontensor as rt


def python(*arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options, text=True)


def imports(command):
    done = python("-X", "importtime", "-m", "regiontensor", *command.split(), check=True)
    return {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}


def torchrun(command):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return python(*launcher, "-m", "regiontensor", *command.split(), env=environment, timeout=120)


def test_help_imports_no_torch():
    imported = imports("convert --help")
    assert "regiontensor.cli.arguments" in imported and not imported & {"torch", "numpy"}


def test_convert_imports_nothing_needless(run, model):
    imported = imports("convert in out --dtype bf16")
    assert "regiontensor.api.save" in imported
    assert not imported & {"torch.distributed.checkpoint", "torch._dynamo", "transformers", "fsspec", "sympy"}


def test_a_closed_pipe_is_no_error(run, model):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = python("-m", "regiontensor", "inspect", "in", stdout=pipe)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_diff_takes_bounded_memory(run):
    for name, last in ("a", 0), ("b", 1):
        with write_raw(Path(name), {"w": entry("U8", [2**29], 0, 2**29)}).open("r+b") as file:
            file.seek(2**29 - 1, os.SEEK_END)
            file.write(bytes([last]))
    script = """
import re, regiontensor.cli.diff
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
print(regiontensor.cli.main(["diff", "a", "b"]), peak() - before)
"""
    out = python("-c", script, check=True).stdout
    status, kilobytes = map(int, out.split()[-2:])
    assert status == 1 and "1 of 536,870,912 elements" in out
    assert kilobytes < 100_000


def test_torchrun_writes_the_files_of_one_process(run, model):
    options = "--dtype float16 --max-shard-size 200"
    assert run(f"convert in alone {options}", "def convert(t): return {n: x.t() for n, x in t.items()}").status == 0
    done = torchrun(f"convert in shared {options} --with f.py:convert")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote 7 tensors") == 1 and "on 2 ranks" in done.stdout
    alone, shared = ({path.name: path.read_bytes() for path in Path(name).iterdir()} for name in ("alone", "shared"))
    assert shared == alone
    assert rt.open_checkpoint("shared")["layers.0.q"].dtype == torch.float16


def test_torchrun_fails_on_all_ranks_together(run, model):
    Path("f.py").write_text(
        "import os, signal\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that each rank ends by itself, not by torchrun\n"
        "def convert(tensors):\n"
        "    return tensors if os.environ['RANK'] == '0' else tensors['absent']\n"
    )
    done = torchrun("convert in out --with f.py:convert")
    assert done.returncode and not Path("out").exists()
    assert "regiontensor: error: Rank 1 failed" in done.stderr
    assert done.stderr.count("KeyError: 'absent'") == 2
