"""Finding ranks that differ in what should be the same on all: their conversions, and their replicas."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from regiontensor.distributed.fingerprints import Checksums, checksum_of
from regiontensor.distributed.locating import group_states
from regiontensor.distributed.state import OpenedState
from regiontensor.errors import CheckpointError
from regiontensor.regions.live import Local
from regiontensor.regions.values import Value

_SAMPLE = 4096
"""Elements of a replica that are compared. Comparing all would cost more than an export."""


class Claim(NamedTuple):
    """Ranks that have the same `name` and `scope` should have the same `digest`."""

    name: str
    scope: object
    digest: object
    is_replica: bool = False
    is_used: bool = True


def conversion_claims(values: Mapping[str, Value], sharded: Collection[str]) -> Iterator[Claim]:
    """Ranks may take slices of their own under one name, unless that is one of the DTensors, which are `sharded`."""
    checksums = Checksums()
    for name, value in values.items():
        if group_states(blocks := value.blocks):
            digest = checksums.of(blocks), value.shape, value.dtype
            yield Claim(name, checksums.of_reads(blocks), digest)
            if name in sharded:
                yield Claim(name, None, digest)


def replica_claims(states: Iterable[OpenedState], used: Collection[Local]) -> Iterator[Claim]:
    for state in states:
        doubtful = {
            name: each.own
            for name, each in state.distributions.items()
            if not each.is_vouched_for and each.own is not None
        }
        for name, flat in state.tensors(doubtful).items():
            shape, strides, _, _ = state.shards[name]
            positions = torch.linspace(0, torch.Size(shape).numel() - 1, _SAMPLE, dtype=torch.float64, device="cpu")
            indices = torch.unravel_index(positions.long().unique_consecutive(), shape) if shape else ()
            addresses = sum(
                [index * stride for index, stride in zip(indices, strides)], torch.zeros(1, dtype=torch.long)
            )
            sample = flat.view(torch.uint8).view(len(flat), -1)[addresses.to(flat.device)].flatten()
            yield Claim(name, (state.token, doubtful[name]), checksum_of(sample), True, Local(state, name) in used)


def for_each(claims: Iterable[Claim], rank_count: int) -> list[list[Claim]]:
    """Each rank compares the claims about a share of the names."""
    shares: list[list[Claim]] = [[] for _ in range(rank_count)]
    for claim in claims:
        shares[zlib.crc32(claim.name.encode(errors="replace")) % rank_count].append(claim)
    return shares


def compare(claims: Iterable[Iterable[Claim]]) -> None:
    """They come from each rank in turn."""
    found: dict[object, list[tuple[int, Claim]]] = {}
    for rank, own in enumerate(claims):
        for claim in own:
            found.setdefault((claim.name, claim.scope, claim.is_replica), []).append((rank, claim))
    for (rank, first), *others in found.values():
        other = next((other for other, claim in others if claim.digest != first.digest), None)
        if other is not None and not first.is_replica:
            raise CheckpointError(
                f"The ranks disagree: rank {rank} and rank {other} make {first.name!r} in different ways. "
                "Run the same conversion on all."
            )
        if other is not None and (first.is_used or any(claim.is_used for _, claim in others)):
            raise CheckpointError(
                f"The ranks disagree: {first.name!r} has other values on rank {other} than on rank {rank}, though both "
                "hold it as a replica. Make a DTensor of shards, give each its own name, or open it on one rank only."
            )
