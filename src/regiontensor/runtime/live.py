"""Finding the memory of live sources, by name, each time that a plan runs."""

from collections.abc import Iterable

import torch

from regiontensor.errors import CheckpointError
from regiontensor.regions.live import Local, by_state
from regiontensor.runtime.pool import Results


class LiveSources:
    def __init__(self, origins: Iterable[Local]) -> None:
        self._names = by_state(origins)
        self._in_use = {state: state.in_use(names) for state, names in self._names.items()}

    def bind(self, destinations: Iterable[torch.Tensor], is_look: bool = False) -> Results:
        """What each origin lends. One that shares memory with a destination is copied, so that it is read first."""
        written = {tensor.untyped_storage().data_ptr() for tensor in destinations} if self._names else ()
        bound = {}
        for state, names in self._names.items():
            if left := self._in_use[state] - state.in_use(names):
                raise CheckpointError(
                    f"The model no longer uses the memory that its state dict has for {min(left)!r}: it was moved, "
                    "cast or deleted after the plan was made. Give `open_state_dict` the module, or open it again."
                )
            if not is_look:
                state.check_looks()
            for name, flat in state.tensors(names).items():
                bound[Local(state, name)] = [flat.clone() if flat.untyped_storage().data_ptr() in written else flat]
        return bound
