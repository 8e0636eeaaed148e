import json
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from stored import numbered, write_shards

from regiontensor.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def assert_error(self, *words):
        """One line, and so no traceback."""
        assert (self.status, self.out, self.err.count("\n")) == (2, "", 1), self
        for word in words:
            assert word in self.err


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in an empty directory. `function` is written to f.py and given `--with`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def call(command, function=None):
        if function:
            Path("f.py").write_text(f"import torch\n{function}\n")
            command += " --with f.py:convert"
        try:
            status = main(shlex.split(command))
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return call


@pytest.fixture
def model(tmp_path):
    """The tensors of the checkpoint in the directory `in`."""
    layers = [{f"layers.{n}.{w}": numbered(8, 4, start=100 * n + ord(w)) / 7 for w in "qk"} for n in range(3)]
    tensors = write_shards(tmp_path / "in", layers[0] | layers[1], layers[2] | {"steps": torch.tensor(2**40 + 1)})
    config = {"heads": 2, "torch_dtype": "float32", "text_config": {"dtype": "float32"}}
    (tmp_path / "in" / "config.json").write_text(json.dumps(config))
    (tmp_path / "in" / "tokenizer.model").write_bytes(b"\xff\0tokens")
    return tensors
