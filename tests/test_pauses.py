"""A pause leaves the collector as it found it."""

import gc
import weakref

import pytest

from regiontensor.pauses import without_collection


class Cycle:
    def __init__(self):
        self.itself = self


def pause_for_many_objects():
    with without_collection():
        return weakref.ref(Cycle()), [[] for _ in range(100_000)]


@pytest.mark.parametrize("enabled", [True, False])
def test_garbage_of_a_long_pause_is_still_collected(enabled):
    frozen = gc.get_freeze_count()
    (gc.enable if enabled else gc.disable)()
    try:
        cycle, _ = pause_for_many_objects()
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
    assert gc.get_freeze_count() <= frozen
    gc.collect()
    assert cycle() is None


def test_what_the_user_froze_stays_frozen():
    cycle = weakref.ref(kept := Cycle())
    gc.freeze()
    try:
        del kept
        pause_for_many_objects()
        gc.collect()
        assert cycle() is not None
    finally:
        gc.unfreeze()
