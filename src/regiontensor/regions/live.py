"""Sources that stand for the live tensors of a state dict. Their values are those that it has when a plan runs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from regiontensor.errors import CheckpointError, user_line
from regiontensor.regions.blocks import Block
from regiontensor.regions.layout import Shape
from regiontensor.regions.sources import Chunk, Origin


class Shard(NamedTuple):
    """The memory that this process holds under a name."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device


class State(Protocol):
    """A state dict that was opened."""

    shards: dict[str, Shard]
    group: Any
    token: str
    """All the ranks of the group know it by this."""

    def held_whole(self, name: str) -> bool:
        """Whether this process has all the elements."""

    def tensors(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        """The storage of each shard as it is now, from its first element to its last."""

    def in_use(self, names: Collection[str]) -> set[str]:
        """Those whose memory the model still uses."""

    def note_look(self, names: Collection[str]) -> None:
        """Tracing depends on the present values of these, so they must not change."""

    def check_looks(self) -> None:
        """Raise if they have."""


class Local(Origin, frozen=True):
    """The elements are those of this process's shard, at their addresses in its storage."""

    state: State
    name: str

    def lend(self, results: Mapping[Any, list[torch.Tensor]]) -> torch.Tensor:
        return results[self][0]


class Live(Origin, frozen=True):
    """The elements are those of a whole tensor, whose shards may lie on other ranks."""

    state: State
    name: str

    def chunks(self) -> Sequence[Chunk]:
        if not self.state.held_whole(self.name):
            raise CheckpointError(
                f"{user_line()} needs values of {self.name!r}, of which other ranks hold parts. Only "
                "`save_checkpoint`, `load_into` and `plan` can fetch them, given the `group` of `open_state_dict`. In "
                "a conversion, keep such values in tensors: write `w / w.abs().max()` without `.item()`."
            )
        shape, strides, _, _ = self.state.shards[self.name]
        return [Chunk((0,) * len(shape), shape, strides, Local(self.state, self.name))]


def live_in(blocks: Iterable[Block]) -> list[Live]:
    """Those that `blocks` read directly."""
    return [source.origin for block in blocks for source in block.sources if type(source.origin) is Live]


def by_state(origins: Iterable[Live | Local]) -> dict[State, set[str]]:
    names: dict[State, set[str]] = {}
    for origin in origins:
        names.setdefault(origin.state, set()).add(origin.name)
    return names
