import sys
from pathlib import Path

import pytest
import torch
from recipe_runs import status


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    torch.manual_seed(0)


@pytest.fixture
def refused(capsys):
    def check(name, words, **settings):
        capsys.readouterr()
        assert status(name, **settings) == 2
        message = capsys.readouterr().err
        assert words in message and "Traceback" not in message
        assert not Path("out").exists()

    return check
