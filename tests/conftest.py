import gc
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

# Some hosts set this to years, which overflows the `poll` of the Hub's client.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 3600:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "3600"

pytest.register_assert_rewrite("recipe_runs", "saved")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Each full collection would take a second or two to walk the objects of torch and transformers again."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def recipe_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def published():
    """Gives the directory of a model from the Hugging Face Hub. Skips the test when the Hub cannot be reached."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    def download(name):
        try:
            return snapshot_download(name, allow_patterns=["*.safetensors", "*.json", "*.txt"], ignore_patterns=["*/*"])
        except LocalEntryNotFoundError:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"{name} is not cached, and the Hub cannot be reached")

    return download
