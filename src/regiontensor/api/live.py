"""Open the tensors that a process, or a group of them, holds in memory."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.distributed import ProcessGroup

from regiontensor.api.load import OpenedCheckpoint
from regiontensor.compat import with_versions, without_collection
from regiontensor.distributed.collective import together
from regiontensor.distributed.state import OpenedState
from regiontensor.filling.keys import flattened
from regiontensor.filling.recorder import outside_tracing
from regiontensor.regions.layout import row_major
from regiontensor.regions.live import Live
from regiontensor.regions.sources import Source
from regiontensor.trace.tensor import RegionTensor, Storage, wrap


def open_state_dict(
    state_dict: Mapping[str, Any] | torch.nn.Module, *, group: ProcessGroup | None = None
) -> dict[str, RegionTensor]:
    """Whole symbolic tensors over live ones, which may be DTensors. No data is copied.

    A plan reads them as they are each time that it runs. Given a module, it asks for its state dict anew each time.

    Args:
        group: A process group whose ranks all make this call, each with the tensors that it holds, if any. All get
            every name. Pass it again to `save_checkpoint`, `load_into` or `plan`.

    Example:
        >>> model, copy = torch.nn.Linear(2, 1), {"weight": torch.empty(2, 1)}
        >>> plan = rt.RemapLoadPlanner({"weight": rt.open_state_dict(model)["weight"].T}).plan(copy)
        >>> _ = model.weight.data.fill_(3)
        >>> plan.execute()["weight"].tolist()
        [[3.0], [3.0]]
    """
    with without_collection():
        with together(group):
            if isinstance(state_dict, torch.nn.Module):
                entries = partial(_state_of, state_dict)
            else:
                is_flat = flattened(state_dict).keys() == state_dict.keys()
                entries = partial(lambda state: state if is_flat else flattened(state), state_dict)
        state = OpenedState(entries, hasattr(state_dict, "_metadata"), group)
        tensors = with_versions(OpenedCheckpoint(), state_dict)
        tensors.metadata, storages = {}, dict[str, Storage]()
        for name, distribution in state.distributions.items():
            layout, first = row_major(torch.Size(distribution.shape), distribution.dtype), state.ties.get(name, name)
            storage = Storage(Source(first, layout.shape, layout.dtype, Live(state, first)))
            tensors[name] = wrap(layout, storages.setdefault(first, storage))
    return tensors  # type: ignore[no-any-return]


def _state_of(module: torch.nn.Module) -> Mapping[str, Any]:
    with outside_tracing()():
        return module.state_dict()
