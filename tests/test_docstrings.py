"""Each public name has an example in its docstring, and the example is true."""

import doctest
from operator import attrgetter

import pytest
import torch

import regiontensor as rt

NAMES = [
    *rt.__all__,
    *[f"hf.{name}" for name in rt.hf.__all__],
    *[f"testing.{name}" for name in rt.testing.__all__],
    *[f"RegionTensor.{name}" for name in ("leaf", "blocks", "sources", "materialize")],
    "RemapLoadPlanner.plan",
]


@pytest.mark.parametrize("name", NAMES)
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = attrgetter(name)(rt).__doc__
    test = doctest.DocTestParser().get_doctest(text, {"rt": rt, "torch": torch}, name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test)
    assert not failed
    assert attempted
