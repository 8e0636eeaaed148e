"""Planning a load apart from running it, and running it through `torch.distributed.checkpoint.load`."""

import io
import os
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from regiontensor.api.load import fresh_outputs
from regiontensor.compat import running_reader, without_collection, without_overrides
from regiontensor.dcp.delivery import Delivery
from regiontensor.dcp.leaves import check_reader, in_checkpoint
from regiontensor.distributed.collective import together
from regiontensor.errors import CheckpointError
from regiontensor.filling.bindings import Bindings
from regiontensor.filling.copies import Device
from regiontensor.filling.keys import flattened, listed
from regiontensor.filling.state_dict import StateDictFilling
from regiontensor.filling.targets import Target, filling_of, plan_of
from regiontensor.runtime.plan import Plan, Progress

_NEEDS_PLANNER = "RemapStorageReader needs `planner=RemapLoadPlanner(tensors)`."


class RemapLoadPlanner(LoadPlanner):
    """Turns the blocks of `tensors` into reads: for `plan`, or as the `planner` of `dcp.load`.

    Args:
        allow_deferred: Whether an operation may need its whole operands in memory.
        allow_partial_load: In `dcp.load`, leave alone the entries that `tensors` lacks, rather than raise.
        threads, buffer_size: As for `load`.

    Example:
        >>> rt.save_checkpoint({"w": torch.arange(6.0).view(2, 3)}, "original")
        >>> tensors = rt.open_checkpoint("original")
        >>> rt.RemapLoadPlanner({"row": tensors["w"][1]}).plan().bytes_read
        12
    """

    def __init__(
        self,
        tensors: Mapping[str, Any],
        *,
        allow_deferred: bool = True,
        allow_partial_load: bool = False,
        threads: int | None = None,
        buffer_size: int | None = None,
    ) -> None:
        self._tensors, self._allow_partial_load = tensors, allow_partial_load
        self._options: dict[str, Any] = {
            "allow_deferred": allow_deferred,
            "threads": threads,
            "buffer_size": buffer_size,
        }

    def plan(
        self,
        target: Target | None = None,
        *,
        strict: bool = True,
        device: Device = "cpu",
        group: ProcessGroup | None = None,
    ) -> Plan:
        """The plan of `load_into(target, tensors)`, or with no target that of `load(tensors)`. It reads no data.

        With a `group`, all its ranks make the plan at once, and execute it at once.

        Example:
            >>> rt.save_checkpoint({"w": torch.arange(6.0).view(2, 3)}, "original")
            >>> tensors = rt.open_checkpoint("original")
            >>> state = {"row": torch.empty(3)}
            >>> plan = rt.RemapLoadPlanner({"row": tensors["w"][1]}).plan(state)
            >>> _ = plan.execute()
            >>> state
            {'row': tensor([3., 4., 5.])}
        """
        with together(group):
            filling = None if target is None else filling_of(target, self._tensors, strict, device, group)
            fresh = fresh_outputs(self._tensors, device) if filling is None else []
            # Another kind of mapping may make new tensors each time that it is asked.
            tensors = self._tensors if isinstance(self._tensors, dict) else dict(self._tensors)
            is_flat = all(map(torch.is_tensor, tensors.values()))
            sources = Bindings("source", lambda: tensors if is_flat else flattened(tensors))
            destinations = Bindings("destination", dict if filling is None else filling.entries)
        if filling is None:
            return plan_of(None, tensors, group, fresh, check=sources.check, **self._options)

        def check() -> None:
            sources.check()
            destinations.check()

        def finish(loaded: Mapping[str, torch.Tensor]) -> None:
            filling.finish(loaded)
            if filling.changes_entries:
                destinations.accept()

        return plan_of(filling, tensors, group, check=check, finish=finish, **self._options)

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        self._state_dict, self._metadata = state_dict, metadata or Metadata({})
        self._delivery: Delivery | None = None
        self._plan: Plan | None = None

    def create_local_plan(self) -> LoadPlan:
        """Every mistake is found here, and `dcp.load` lets no rank write until all have come through."""
        if isinstance(reader := self._metadata.storage_data, RemapStorageReader):
            # With `no_dist` or another group, `dcp.load` would not tell those who are about to wait for this rank.
            with together(reader.group):
                self._match()
                leaves = in_checkpoint(reader.path, self._converted())
            self._plan = plan_of(self._filling, self._tensors, reader.group, leaves=leaves, **self._options)
            return LoadPlan([])
        with without_overrides(), without_collection():
            entries, none = self._metadata.state_dict_metadata, torch.Size([0])
            self._match({name for name, entry in entries.items() if isinstance(entry, BytesStorageMetadata)})
            stored = self._filling.awaited
            check_reader(running_reader(), self._metadata, self._converted(), bool(stored))
            self._delivery = Delivery(self._filling.outputs, self._metadata, **self._options)
            objects = [
                ReadItem(LoadItemType.BYTE_IO, index, none, index, none, none) for index in map(MetadataIndex, stored)
            ]
            return LoadPlan(self._delivery.items() + objects)

    def _match(self, supplied: Collection[str] = ()) -> None:
        """Find a value for each entry of the state dict. The reader can supply those that are `supplied`."""
        with without_collection():
            self._filling = StateDictFilling(self._state_dict, self._tensors, strict=False, supplied=supplied)
        missing, unexpected = self._filling.keys
        if missing and not self._allow_partial_load:
            entries = flattened(self._state_dict)
            absent = [name for name in missing if name in entries and not torch.is_tensor(entries[name])]
            lines = listed("Missing", [name for name in missing if name not in absent], unexpected)
            if absent:
                lines += listed("Missing, and not a tensor", absent, unexpected)
                lines.append("Put such values beside the converted tensors, or use a reader that has them.")
            raise CheckpointError("\n".join(["Pass allow_partial_load=True to load only the keys that match.", *lines]))

    def _converted(self) -> list[torch.Tensor]:
        """All that the conversion gives, to this rank or to another."""
        return list(filter(torch.is_tensor, flattened(self._tensors).values()))

    def create_global_plan(self, global_plan: list[LoadPlan]) -> list[LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: LoadPlan) -> LoadPlan:
        if self._delivery is not None:
            self._filling.finish({})
            self._delivery.begin()
        return central_plan

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self._filling.assign(read_item.dest_index.fqn, torch.load(value, weights_only=True))

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        assert self._delivery is not None and read_item.dest_index.index is not None
        return self._delivery.resolve(read_item.dest_index.index)

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        assert self._delivery is not None and read_item.dest_index.index is not None
        self._delivery.commit(read_item.dest_index.index, tensor)


class _Entries(dict[str, Any]):
    """Ours lists nothing. Only another planner looks, and that would blame a missing key."""

    def __contains__(self, name: object) -> bool:
        raise TypeError(_NEEDS_PLANNER)


class RemapStorageReader(StorageReader):
    """Has `dcp.load` run the plan of a `RemapLoadPlanner` as `load_into` would.

    Args:
        path: The checkpoint in which to find leaves made by hand. Opened tensors know their own files.
        group, progress: As for `load_into`.

    Example:
        >>> import torch.distributed.checkpoint as dcp
        >>> rt.save_checkpoint({"w": torch.arange(6.0).view(2, 3)}, "original")
        >>> tensors = rt.open_checkpoint("original")
        >>> state, planner = {"row": torch.empty(3)}, rt.RemapLoadPlanner({"row": tensors["w"][1]})
        >>> dcp.load(state, storage_reader=rt.RemapStorageReader(), planner=planner, no_dist=True)
        >>> state
        {'row': tensor([3., 4., 5.])}
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        group: ProcessGroup | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.path, self.group, self._progress = path, group, progress

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self.path = checkpoint_id or self.path

    def read_metadata(self) -> Metadata:
        # The metadata is all that a planner sees of its reader. It never leaves this rank.
        return Metadata(_Entries(), storage_data=self)

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        if not isinstance(planner, RemapLoadPlanner) or planner._plan is None:
            raise TypeError(_NEEDS_PLANNER)
        planner._plan.execute(progress=self._progress)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return bool(checkpoint_id)
