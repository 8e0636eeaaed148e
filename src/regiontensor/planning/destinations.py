"""Where a plan puts its results: in memory, which lends views of itself, or in a file, which takes windows."""

from functools import lru_cache
from typing import NamedTuple

import msgspec
import torch

from regiontensor.algebra.nest import CACHE_SIZE, Nest
from regiontensor.io.output import OutputFile
from regiontensor.regions.layout import CPU, Layout, footprint, is_writable, reach, without_repeats


class FileRange(NamedTuple):
    """Row-major bytes of a file, from `position` on."""

    output: OutputFile
    position: int


class Fresh(NamedTuple):
    """A new contiguous tensor."""

    device: torch.device = CPU


Destination = torch.Tensor | FileRange | Fresh


class Bounds(NamedTuple):
    """What a layout takes of its storage. Models repeat a few layouts, so this is worked out once for each."""

    layout: Layout
    end: int
    """Bytes from the start of the storage to the end of the last element."""

    footprint: Nest | None
    """None if it is empty."""

    expanded: bool
    ordered: bool


@lru_cache(CACHE_SIZE)
def bounds_of(layout: Layout) -> Bounds:
    size = reach(layout) and layout.offset + reach(layout)
    expanded = size > 0 and without_repeats(layout).shape != layout.shape
    nest = footprint(layout) if size else None
    return Bounds(layout, size * layout.dtype.itemsize, nest, expanded, is_writable(layout))


class Memory(msgspec.Struct, eq=False, gc=False):
    """A tensor that tasks write to. Unless it is `given`, each run allocates its own."""

    bounds: Bounds
    device: torch.device
    given: torch.Tensor | None = None


class Window(NamedTuple):
    """Bytes of a file: `rows` of `width`, which start `pitch` apart."""

    output: OutputFile
    position: int
    width: int
    rows: int = 1
    pitch: int = 0
