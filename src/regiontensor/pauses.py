"""Keeping Python's cycle collector out of work that makes many objects and no cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 50_000


@contextmanager
def without_collection() -> Iterator[None]:
    """A full collection walks all that importing torch made, which takes longer than planning a whole model."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
                # This moves all to the oldest generation at once. Otherwise two collections would walk them there.
                gc.freeze()
                gc.unfreeze()
            gc.enable()
