"""Tensors that ranks saved in pieces."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from regiontensor.errors import CheckpointError
from regiontensor.formats.headers import is_row_major
from regiontensor.regions.layout import Shape
from regiontensor.regions.sources import Chunk, Chunks, Source

_CELL_LIMIT = 2**24


def join_chunks(place: str, name: str, shape: Shape, dtype: torch.dtype, chunks: Iterable[Chunk]) -> Source:
    """The source that `chunks` make up. Replicas count once, and empty chunks not at all."""
    unique: dict[tuple[Shape, Shape], Chunk] = {}
    for chunk in chunks:
        if 0 not in chunk.shape:
            unique.setdefault((chunk.offsets, chunk.shape), chunk)
    whole = unique.get(((0,) * len(shape), shape))
    if whole and len(unique) == 1 and is_row_major(shape, whole.strides):
        return Source(name, shape, dtype, whole.origin)
    if problem := _coverage_problem(shape, list(unique)):
        raise CheckpointError(
            f"In {place}, the chunks of {name!r} {problem}. Check that it holds the files of every rank, of one save."
        )
    return Source(name, shape, dtype, Chunks(tuple(unique[box] for box in sorted(unique))))


def _coverage_problem(shape: Shape, boxes: Sequence[tuple[Shape, Shape]]) -> str | None:
    """Cut the tensor at every edge of a box. Each cell must then lie in exactly one."""
    edges = [{0, size} for size in shape]
    for offsets, sizes in boxes:
        if not len(offsets) == len(sizes) == len(shape):
            return "differ in their number of dimensions"
        for cuts, offset, size in zip(edges, offsets, sizes):
            cuts.update((offset, offset + size))
    if any(max(cuts) > size for cuts, size in zip(edges, shape)):
        return f"reach outside its shape {shape}"
    if math.prod(len(cuts) - 1 for cuts in edges) > _CELL_LIMIT:
        return f"cut it into over {_CELL_LIMIT:,} cells, the limit"
    cell_at = [{edge: cell for cell, edge in enumerate(sorted(cuts))} for cuts in edges]
    covered = np.zeros([len(cuts) - 1 for cuts in edges], bool)
    for offsets, sizes in boxes:
        cells = tuple(slice(at[offset], at[offset + size]) for at, offset, size in zip(cell_at, offsets, sizes))
        if covered[cells].any():
            return f"overlap in the one at {offsets}"
        covered[cells] = True
    if covered.all():
        return None
    gap = np.unravel_index(covered.argmin(), covered.shape)
    return f"leave a gap at {tuple(sorted(cuts)[cell] for cuts, cell in zip(edges, gap))}"
