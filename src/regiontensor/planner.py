"""Planning a load apart from running it."""

from collections.abc import Mapping

import torch
from torch.distributed.checkpoint.planner import LoadPlanner

from regiontensor.checkpoint import fresh_outputs
from regiontensor.filling import Filling, Target
from regiontensor.plan.plan import Plan


class RemapLoadPlanner(LoadPlanner):
    """Turns the blocks of `tensors` into reads."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], *, allow_deferred: bool = True) -> None:
        self._tensors, self._allow_deferred = dict(tensors), allow_deferred

    def plan(
        self,
        target: Target | None = None,
        *,
        strict: bool = True,
        threads: int | None = None,
        buffer_size: int | None = None,
    ) -> Plan:
        """The plan of `load_into(target, tensors)`, or with no target that of `load(tensors)`. It reads no data."""
        filling = None if target is None else Filling(target, self._tensors, strict)
        return Plan(
            filling.outputs if filling else fresh_outputs(self._tensors),
            finish=filling.finish if filling else None,
            allow_deferred=self._allow_deferred,
            threads=threads,
            buffer_size=buffer_size,
        )
