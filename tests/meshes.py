"""DTensors on random meshes, and a count of what ranks send each other. For cases that run in a `ranks.World`."""

import functools
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from regiontensor.distributed.transport import Transport


@functools.cache
def meshes():
    """Of four ranks, by name. Making one takes them all."""
    ranks = {
        "line": [0, 1, 2, 3],
        "grid": [[0, 1], [2, 3]],
        "turned": [[0, 2], [1, 3]],
        "low": [0, 1],
        "high": [2, 3],
        "three": [0, 1, 3],
        "last": [3],
    }
    return {name: DeviceMesh("cpu", each) for name, each in ranks.items()}


def sharded(tensor, mesh, *placements):
    """A number stands for `Shard`, and None for `Replicate`. Nothing is communicated."""
    placements = [
        Replicate() if each is None else Shard(each) if isinstance(each, int) else each for each in placements
    ]
    return distribute_tensor(tensor.detach().contiguous().clone(), meshes()[mesh], placements, src_data_rank=None)


def placed(chance, tensor):
    """`tensor` on a random mesh, or plain on some ranks and None on the others. All must draw alike."""
    if chance.random() < 0.2:
        ranks = chance.sample(range(4), chance.randint(1, 4))
        return restrided(chance, tensor if dist.get_rank() in ranks else None)
    name = chance.choice([*meshes(), "line", "line", "grid"])
    choices = [None, *range(tensor.ndim), *range(tensor.ndim)]
    if meshes()[name].ndim == 1 and tensor.ndim and tensor.numel():
        choices.append(_StridedShard(chance.randrange(tensor.ndim), split_factor=2))
    whole = sharded(tensor, name, *[chance.choice(choices) for _ in range(meshes()[name].ndim)])
    local = restrided(chance, whole.to_local())
    if whole.device_mesh.get_coordinate() is None:
        return whole
    return DTensor.from_local(local, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride())


def restrided(chance, tensor):
    """A copy, which on one rank in four has its dimensions in the other order."""
    is_turned = chance.randrange(4) == dist.get_rank()
    if tensor is None:
        return None
    order = list(range(tensor.ndim))[:: -1 if is_turned else 1]
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor.detach())


def all_placed(chance, tensors):
    return {name: each for name, tensor in tensors.items() if (each := placed(chance, tensor)) is not None}


def local(tensors):
    return {name: each.to_local() if isinstance(each, DTensor) else each for name, each in tensors.items()}


def wiped(tensors):
    """Overwrites them, and gives what they held."""
    held = {name: tensor.clone() for name, tensor in local(tensors).items()}
    for tensor in local(tensors).values():
        tensor.fill_(1)
    return held


@contextmanager
def traffic():
    """Counts the bytes that this rank has "sent" and "received"."""
    counts, exchange = Counter(), Transport.exchange

    def counted(self, messages):
        for sender, _, tensor in messages:
            counts["sent" if sender == dist.get_rank() else "received"] += tensor.nbytes
        exchange(self, messages)

    with mock.patch.object(Transport, "exchange", counted):
        yield counts
