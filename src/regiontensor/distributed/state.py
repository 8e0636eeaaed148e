"""A state dict that was opened: what this rank holds under each name, and what the other ranks do."""

import pickle
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist

from regiontensor.algebra.compress import compress
from regiontensor.compat import local_tensor, shard_order, tensor_count, without_overrides
from regiontensor.distributed.collective import from_all, place_in, together
from regiontensor.distributed.distribution import Distribution, Geometry, Member, Mesh
from regiontensor.distributed.fingerprints import checksum_of
from regiontensor.distributed.shards import readings, shardings_of
from regiontensor.errors import CheckpointError, user_line
from regiontensor.planning.destinations import bounds_of
from regiontensor.regions.layout import layout_of, reach, row_major
from regiontensor.regions.live import Shard
from regiontensor.trace.tensor import RegionTensor
from regiontensor.trace.wrapping import value_of

OPENED: "WeakValueDictionary[str, OpenedState]" = WeakValueDictionary()
"""By token. A rank may be asked for tensors that its own plan never mentions."""


class OpenedState:
    """`entries` gives the tensors as they are at that moment.

    Args:
        is_snapshot: Whether they are aliases of a module's tensors, which the module may leave behind.
    """

    def __init__(
        self, entries: Callable[[], Mapping[str, Any]], is_snapshot: bool, group: dist.ProcessGroup | None
    ) -> None:
        self._entries, self._is_snapshot, self.group = entries, is_snapshot, group
        self.shards: dict[str, Shard] = {}
        self._placements: dict[str, object] = {}
        self._looks: dict[str, tuple[object, str]] = {}
        rank, _ = place_in(group)
        with together(group), without_overrides():
            tensors = {name: each for name, each in entries().items() if isinstance(each, torch.Tensor)}
            geometries, meshes = self._describe(tensors)
            distinct = {id(local): local for local in map(local_tensor, tensors.values())}
            self._sharers = Counter([local.untyped_storage() for local in distinct.values() if is_snapshot])
            job_rank = dist.get_rank() if meshes else rank
            report = uuid.uuid4().hex, zlib.compress(pickle.dumps(geometries), 1), job_rank - rank, meshes
        reports = [report] if group is None else from_all(group, report)
        with together(group):
            members: dict[bytes, list[Member]] = {}
            for other, (_, packed, lead, meshes) in enumerate(reports):
                members.setdefault(packed, []).append(Member(other, other + lead, meshes))
            self._distribute([(pickle.loads(zlib.decompress(packed)), own) for packed, own in members.items()], rank)
        self.token = reports[0][0]
        OPENED[self.token] = self

    def _describe(self, tensors: dict[str, torch.Tensor]) -> tuple[dict[str, tuple[Geometry, str]], tuple[Mesh, ...]]:
        """The geometry of each tensor that this rank has, and the first name that it has it under."""
        meshes: dict[Any, int] = {}
        known: dict[object, Geometry] = {}
        found, firsts = {}, dict[object, str]()
        for name, tensor in tensors.items():
            local, placement = _checked(name, tensor), _placement(tensor)
            shard = _shard(local)
            if (key := (placement, shard)) not in known:
                strides = None if shard.strides == row_major(shard.shape, shard.dtype).strides else shard.strides
                known[key] = Geometry(tuple(tensor.shape), shard.dtype, strides)
                if placement is not None:
                    sharded: Any = tensor
                    shardings = shardings_of(name, sharded)
                    fits = tuple([each is not None for each in readings(name, sharded, shardings)])
                    mesh = meshes.setdefault(sharded.device_mesh, len(meshes))
                    known[key] = known[key]._replace(mesh=mesh, shardings=shardings, fits=fits)
            if known[key].fits:  # otherwise the rank is outside the mesh
                self.shards[name], self._placements[name] = shard, placement
                found[name] = known[key], firsts.setdefault((placement, _memory(local)), name)
        ranks = [mesh.mesh.flatten().long().numpy() for mesh in meshes]
        return found, tuple([Mesh(mesh.shape, tuple(compress(own, len(own)))) for mesh, own in zip(meshes, ranks)])

    def _distribute(self, kinds: list[tuple[dict[str, tuple[Geometry, str]], list[Member]]], rank: int) -> None:
        """Ranks are of one kind if they said the same."""
        said: dict[str, list[tuple[int, Geometry]]] = {}
        firsts: dict[str, set[str]] = {}
        for kind, (geometries, _) in enumerate(kinds):
            for name, (geometry, first) in geometries.items():
                said.setdefault(name, []).append((kind, geometry))
                firsts.setdefault(name, set()).add(first)
        known: dict[object, Distribution] = {}
        self.distributions: dict[str, Distribution] = {}
        self.ties: dict[str, str] = {}
        """For each name that stands for the same tensor as an earlier one on every rank, that one."""
        for name, own in said.items():
            if (key := tuple(own)) not in known:
                known[key] = Distribution(name, [(geometry, kinds[kind][1]) for kind, geometry in own], rank)
            self.distributions[name] = known[key]
            first, *others = firsts[name]
            if first != name and not others and said[first] == own:
                self.ties[name] = first

    def held_whole(self, name: str) -> bool:
        return self.distributions[name].is_here

    def tensors(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        now, found = self._entries(), {}
        for name in names:
            local = self._unchanged(name, now).detach()
            if local.is_conj() or local.is_neg():
                local = local.resolve_conj().resolve_neg().contiguous()
            found[name] = local.as_strided((reach(layout_of(local)),), (1,))
        for name, first in self.ties.items():
            if first in names and _memory(self._unchanged(name, now)) != _memory(local_tensor(now[first])):
                _refuse(name, f"is no longer tied to {first!r}")
        return found

    def _unchanged(self, name: str, now: Mapping[str, Any]) -> torch.Tensor:
        if not isinstance(tensor := now.get(name), torch.Tensor):
            _refuse(name, "has gone")
        if _placement(tensor) != self._placements[name] or _shard(local := local_tensor(tensor)) != self.shards[name]:
            _refuse(name, "has changed its shape, placements, strides, dtype or device")
        if bounds_of(layout_of(local)).end > local.untyped_storage().nbytes():
            _refuse(name, "has lost its memory, as the gathered parameters of FSDP do,")
        return local

    def in_use(self, names: Collection[str]) -> set[str]:
        now = self._entries() if self._is_snapshot else {}
        storages = {name: local_tensor(now[name]).untyped_storage() for name in names if torch.is_tensor(now.get(name))}
        return {name for name, storage in storages.items() if tensor_count(storage) > self._sharers[storage]}

    def note_look(self, names: Collection[str]) -> None:
        with without_overrides():
            for name, flat in self.tensors(set(names) - self._looks.keys()).items():
                self._looks[name] = checksum_of(flat), user_line()

    def check_looks(self) -> None:
        for name, flat in self.tensors(self._looks).items() if self._looks else ():
            checksum, line = self._looks[name]
            if checksum != checksum_of(flat):
                raise CheckpointError(
                    f"{line} read the values of {name!r}, which have changed since, so the conversion may be out of "
                    "date. Keep such values in tensors, without `.item()` or `if`, or open and convert again."
                )


def _checked(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Its local tensor, if that is a real one with a plain array of values."""
    if isinstance(local := local_tensor(tensor), RegionTensor):
        raise TypeError(f"{name!r} is symbolic already. Put it beside the opened tensors instead.")
    value_of(local, name)
    return local


def _placement(tensor: Any) -> object:
    if local_tensor(tensor) is tensor:
        return None
    return tensor.shape, tensor.device_mesh, tensor.placements, shard_order(tensor)


def _shard(local: torch.Tensor) -> Shard:
    is_dense = local.is_contiguous() or local.is_conj() or local.is_neg()
    strides = row_major(local.shape, local.dtype).strides if is_dense else local.stride()
    return Shard(local.shape, strides, local.dtype, local.device)


def _memory(local: torch.Tensor) -> object:
    return local.untyped_storage(), layout_of(local)


def _refuse(name: str, change: str) -> NoReturn:
    raise CheckpointError(
        f"The source {name!r} {change} since `open_state_dict`. Open the state dict again, and make a new plan."
    )
