"""The tensors that blocks read from, and the places where their values can be."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any, ClassVar, NamedTuple

import msgspec
import torch

from regiontensor.algebra.compress import expand
from regiontensor.errors import CheckpointError
from regiontensor.io.file import File, Positions
from regiontensor.regions.layout import Layout, Shape

Repeats = tuple[tuple[int, int], ...]
"""Loops of `(length, step)`, in elements."""


class Origin(msgspec.Struct, frozen=True, gc=False):
    """Where the elements of a source are.

    A plan replaces an origin by its `chunks`. One that has none is an `Extent`, whose runs are read, or else it can
    `lend` its memory.
    """

    named: ClassVar[bool] = True
    """Whether users know the source by name."""

    def chunks(self) -> Sequence["Chunk"] | None:
        return None

    def lend(self, results: Mapping[Any, list[torch.Tensor]]) -> torch.Tensor:
        """A tensor whose storage has the elements in row-major order, given the `results` of deferred calls."""
        raise NotImplementedError

    def files(self, shape: Shape) -> list[tuple[File, Shape]]:
        """Each file that stores a part of a source of this `shape`, with the shape of that part."""
        return []


class Extent(Origin, frozen=True):
    """The elements lie in a file, row-major and little-endian, from byte `position` on."""

    file: File
    position: int

    def runs(self, address: int, repeats: Repeats, itemsize: int) -> tuple[int, Positions | None]:
        """The position of the first run in the file. If there are more, also the distance of each from there."""
        return self.position + address * itemsize, offsets_of(repeats, itemsize) if repeats else None

    def files(self, shape: Shape) -> list[tuple[File, Shape]]:
        return [(self.file, shape)]


@lru_cache(256)
def offsets_of(repeats: Repeats, itemsize: int) -> Positions:
    return expand(0, repeats) * itemsize


class Chunk(NamedTuple):
    """A box of a source. Its first element is that of `origin`, and `strides` count elements from there."""

    offsets: Shape
    shape: Shape
    strides: Shape
    origin: Origin


class Chunks(Origin, frozen=True):
    """The elements lie in boxes, none empty, that cover the source exactly once."""

    parts: tuple[Chunk, ...]

    def chunks(self) -> Sequence[Chunk]:
        return self.parts

    def files(self, shape: Shape) -> list[tuple[File, Shape]]:
        return [place for part in self.parts for place in part.origin.files(part.shape)]


class InMemory(Origin, frozen=True, eq=False):
    """The elements are those of a real tensor of one dimension."""

    named = False
    flat: torch.Tensor

    def lend(self, results: Mapping[Any, list[torch.Tensor]]) -> torch.Tensor:
        return self.flat


class Unbound(Origin, frozen=True):
    """The values are supplied later, by name, as they are for a leaf that was made by hand."""


class Unreadable(Origin, frozen=True):
    """The tensor is listed but has no values in torch."""

    reason: str

    def chunks(self) -> None:
        raise CheckpointError(self.reason)


class Source(msgspec.Struct, eq=False, gc=False):
    """A tensor whose elements blocks address in row-major order.

    Like contents and storages, it is part of no cycle, and there can be 100,000: so the collector is not told of it.
    """

    name: str
    shape: Shape
    dtype: torch.dtype
    origin: Origin = Unbound()
    views: Mapping[str, Layout] | None = None
    """Where a file stores views of a shared storage, the source is that storage and these are its named tensors."""

    slices: Repeats = ()
    """In a plan, a read may take a slice for each point: these loops, from its address on. A reduction uses them up."""

    depth: int = 0
    """Of the longest history that tracing has evaluated on it, for a look or for a deferred call."""

    replayed_steps: int = 0
    replayed_elements: int = 0
    """What those evaluations repeated of the shorter histories before them."""

    was_computed: bool = False
    """Whether tracing has computed a storage from it."""

    @property
    def size(self) -> int:
        return prod(self.shape)


def in_memory(name: str, tensor: torch.Tensor) -> Source:
    """A source that reads the real `tensor`, from its own memory where that is possible."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return Source(name, tensor.shape, tensor.dtype, InMemory(flat.as_strided((flat.numel(),), (1,))))
