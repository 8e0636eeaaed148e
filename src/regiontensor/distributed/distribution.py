"""Where the shards of a tensor lie, from what each rank says about its own."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from regiontensor.algebra.compress import expand
from regiontensor.algebra.cover import covers
from regiontensor.algebra.nest import Loop, Nest, advance, coalesce, is_ordered, select, shift
from regiontensor.distributed.shards import Selection, Sharding, selections, views
from regiontensor.errors import CheckpointError
from regiontensor.regions.blocks import run
from regiontensor.regions.layout import Shape, row_major

PITCH = 1 << 44
"""Shard `k` of a tensor has the addresses from `k * PITCH` on. So a loop can run over ranks as it does over rows."""


class Mesh(NamedTuple):
    shape: Shape
    ranks: tuple[Nest, ...]
    """From a row-major position to the rank of the job that is there. A list would grow with the job."""


class Geometry(NamedTuple):
    """What a rank says about a tensor. It is the same on most ranks."""

    shape: Shape
    dtype: torch.dtype
    strides: Shape | None
    """Of the shard, unless it is contiguous."""

    mesh: int | None = None
    """Which of the rank's meshes it lies on."""

    shardings: tuple[Sharding, ...] = ()
    fits: tuple[bool, ...] = (True,)
    """Which readings of the placements the shard fits."""


class Member(NamedTuple):
    rank: int
    """In the group."""

    job_rank: int
    meshes: tuple[Mesh, ...]


class Distribution:
    """Of a tensor that has a geometry on each of some `members`."""

    def __init__(self, name: str, reports: Sequence[tuple[Geometry, Sequence[Member]]], rank: int) -> None:
        (first, members), *others = reports
        for geometry, [member, *_] in others:
            if geometry[:2] != first[:2]:
                raise CheckpointError(
                    f"{name!r} is {first.dtype} {list(first.shape)} on rank {members[0].rank}, and {geometry.dtype} "
                    f"{list(geometry.shape)} on rank {member.rank}. Make it a DTensor, or give each part its own name."
                )
        self.shape, self.dtype = first.shape, first.dtype
        self.holders: list[tuple[int, ...]] = []
        """The ranks that hold each shard."""
        self.nests: list[Nest] = []
        """From the row-major addresses of the whole to those of the shards."""
        self.is_vouched_for = True
        """Whether a mesh says that the ranks which hold the same elements are replicas."""
        self.is_here = False
        """Whether this rank has all the elements."""
        whole = row_major(self.shape, self.dtype)
        for selection, held in sorted(_shards(reports).items(), key=lambda item: item[0].runs):
            strides = held[0][1]
            base = len(self.holders) * PITCH
            self.nests += [shift(coalesce(select(view, [1, 0])), 1, base) for view in views(selection, whole, strides)]
            self.holders.append(tuple(sorted([holder for holder, own, _ in held if own == strides])))
            self.is_vouched_for &= len({mesh for _, _, mesh in held}) == 1
            self.is_here |= selection.shape == self.shape and any(holder == rank for holder, _, _ in held)
        self.own = next((index for index, holders in enumerate(self.holders) if rank in holders), None)
        self.merged = _merged(self.nests)
        """The same, with a loop over shards where they are alike."""
        if prod(self.shape) and not covers(self.merged, run(prod(self.shape), 1)):
            raise CheckpointError(
                f"The shards of {name!r} do not make up the tensor: some are missing, or ranks divide it in different "
                "ways. Pass a `group` that has every rank of its mesh."
            )


def _shards(
    reports: Sequence[tuple[Geometry, Sequence[Member]]],
) -> dict[Selection, list[tuple[int, Shape | None, object]]]:
    """For each that is not empty: its ranks, with their strides and their meshes."""
    found: dict[Selection, list[tuple[int, Shape | None, object]]] = {}
    distinct = {geometry for geometry, _ in reports}
    for geometry, members in reports:
        shape, _, strides, number, shardings, fits = geometry
        alike = [other.fits for other in distinct if other.shardings == shardings]
        reading = next((index for index, all_ in enumerate(zip(*alike)) if all(all_)), fits.index(True))
        known: dict[Shape, Selection] = {}
        for rank, job_rank, meshes in members:
            mesh = None if number is None else meshes[number]
            if (coordinate := _coordinates(mesh).get(job_rank) if mesh else ()) is None:
                continue
            if (key := tuple([coordinate[axis] for axis, _, _ in shardings])) not in known:
                known[key] = list(selections(shape, shardings, mesh.shape if mesh else (), coordinate))[reading]
            if 0 not in known[key].shape:
                # Two jobs may number their meshes alike.
                found.setdefault(known[key], []).append((rank, strides, (mesh, job_rank - rank) if mesh else rank))
    return found


@lru_cache(256)
def _coordinates(mesh: Mesh) -> dict[int, Shape]:
    found: dict[int, Shape] = {}
    for starts, loops in mesh.ranks:
        positions, ranks = [expand(starts[c], [(length, steps[c]) for length, steps in loops]) for c in (0, 1)]
        found |= zip(ranks.tolist(), zip(*[each.tolist() for each in np.unravel_index(positions, mesh.shape)]))
    return found


def _merged(nests: list[Nest]) -> list[Nest]:
    """Nests that differ only by equal steps from shard to shard become one."""
    rows: list[tuple[Nest, int, tuple[int, ...]]] = []
    for nest in sorted(nests, key=lambda nest: (nest.loops, nest.starts[1] % PITCH, nest.starts[1])):
        if rows and rows[-1][0].loops == nest.loops:
            first, times, steps = rows[-1]
            steps = advance(nest.starts, first.starts, -1) if times == 1 else steps
            if not steps[1] % PITCH and advance(first.starts, steps, times) == nest.starts:
                if is_ordered(_repeated(first, times + 1, steps)):
                    rows[-1] = first, times + 1, steps
                    continue
        rows.append((nest, 1, ()))
    return nests if len(rows) == len(nests) else _merged([_repeated(*row) for row in rows])


def _repeated(nest: Nest, times: int, steps: tuple[int, ...]) -> Nest:
    return coalesce(Nest(nest.starts, (Loop(times, steps), *nest.loops)))
