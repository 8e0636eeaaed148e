import numpy as np
import pytest
from safetensors.torch import save_file
from trace_programs import DTYPES, STORED

import regiontensor as rt
from regiontensor.runtime.plan import Plan
from regiontensor.testing import random_tensor


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """A long flat tensor of each dtype, real and opened from a file. Programs cut their leaves out of these."""
    generator = np.random.default_rng(0)
    tensors = {str(dtype): random_tensor([STORED], dtype, generator) for dtype in DTYPES}
    path = tmp_path_factory.mktemp("stored") / "model.safetensors"
    save_file(tensors, path)
    return tensors, rt.open_checkpoint(path)


@pytest.fixture
def opened(tmp_path_factory):
    """Writes real tensors to a file, and opens it."""

    def write_and_open(**tensors):
        path = tmp_path_factory.mktemp("opened") / "model.safetensors"
        save_file(tensors, path)
        return rt.open_checkpoint(path)

    return write_and_open


@pytest.fixture
def plans(monkeypatch):
    """Those that have run."""
    ran, execute = [], Plan.execute
    monkeypatch.setattr(Plan, "execute", lambda plan, **options: ran.append(plan) or execute(plan, **options))
    return ran
