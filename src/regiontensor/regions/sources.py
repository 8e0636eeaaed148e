"""The tensors that blocks read from, and the places where their values can be."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import torch

from regiontensor.io.file import File
from regiontensor.regions.layout import Layout, Shape


class Extent(NamedTuple):
    """The elements lie in a file, row-major and little-endian, from byte `position` on."""

    file: File
    position: int


class Chunk(NamedTuple):
    """A box of a source. Its first element lies at `extent`, and `strides` count elements from there."""

    offsets: Shape
    shape: Shape
    strides: Shape
    extent: Extent


class Chunks(NamedTuple):
    """The elements lie in boxes, none empty, that cover the source exactly once."""

    chunks: tuple[Chunk, ...]


class Unreadable(NamedTuple):
    """The tensor is listed but has no values in torch. Using them raises `CheckpointError(reason)`."""

    reason: str


class Derived:
    """The elements follow from other sources, in a way that loops cannot express."""

    __slots__ = ()


class Source(msgspec.Struct, eq=False, gc=False):
    """A tensor whose elements blocks address in row-major order.

    Like contents and storages, it is part of no cycle, and there can be 100,000: so the collector is not told of it.
    """

    name: str
    shape: Shape
    dtype: torch.dtype
    origin: Extent | Chunks | Unreadable | Derived | torch.Tensor | None
    """A tensor is real and flat. None is for a leaf made by hand, whose values are supplied by name."""

    views: Mapping[str, Layout] | None = None
    """Where a file stores views of a shared storage, the source is that storage and these are its named tensors."""


def in_memory(name: str, tensor: torch.Tensor) -> Source:
    """A source that reads the real `tensor`, from its own memory where that is possible."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return Source(name, tensor.shape, tensor.dtype, flat.as_strided((flat.numel(),), (1,)))
