import functools

import pytest
from tiny_models import make_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the class and the directory of a tiny model, which tests share and so must not change."""
    return functools.cache(lambda kind: make_checkpoint(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture
def llama(tmp_path):
    """A tiny model that the test may change."""
    return make_checkpoint("LlamaForCausalLM", tmp_path / "llama")
