"""A pause leaves the collector as it found it."""

import gc
import os
import weakref

import pytest

from regiontensor.compat import without_collection


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.mark.parametrize("enabled", [True, False])
def test_a_pause_restores_the_collector(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with without_collection():
            assert not gc.isenabled()
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_a_long_pause_does_not_hide_young_garbage():
    """A model with a cycle would keep its weights until a full collection, which might never come."""
    gc.collect()
    with without_collection():
        cycle, many = weakref.ref(Cycle()), [[] for _ in range(100_000)]
    gc.collect(1)
    assert cycle() is None and many


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_pause_collects():
    with without_collection():
        if not (child := os.fork()):
            os._exit(int(gc.isenabled()))
        assert not gc.isenabled()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
