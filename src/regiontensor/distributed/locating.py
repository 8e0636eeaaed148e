"""Blocks over the shards of a group's live tensors, and the ranks that hold what they read."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from math import prod

from regiontensor.algebra.compress import expand
from regiontensor.algebra.nest import Nest, restrict, span
from regiontensor.algebra.split import clip, without_limit
from regiontensor.distributed.distribution import PITCH, Distribution
from regiontensor.distributed.state import OPENED, OpenedState
from regiontensor.planning.locate import Locator
from regiontensor.regions.blocks import Block, Contents
from regiontensor.regions.deferred import all_blocks, calls_of, in_dependency_order
from regiontensor.regions.live import Live, live_in
from regiontensor.regions.sources import Origin, Source


class Sharded(Origin, frozen=True):
    """The elements are those of all the shards of a live tensor, each `PITCH` after the one before."""

    state: OpenedState
    name: str

    @property
    def distribution(self) -> Distribution:
        return self.state.distributions[self.name]


def group_state(origin: Origin) -> OpenedState | None:
    """The state dict that `origin` is in, if a group opened it."""
    if type(origin) is Live and isinstance(origin.state, OpenedState) and origin.state.group is not None:
        return origin.state
    return None


def group_states(blocks: list[Block]) -> set[OpenedState]:
    """Those that `blocks` depend on. Most programs open none, and then no block is visited."""
    return set(filter(None, map(group_state, live_in(all_blocks(blocks))))) if OPENED else set()


@dataclass(eq=False, slots=True)
class Holders:
    """The ranks that hold each of a row of shards. Equal ones are one object, since the row can be long."""

    ranks: tuple[tuple[int, ...], ...]


class ShardLocator(Locator):
    """For `blocks`, or parts of them."""

    def __init__(self, blocks: Iterable[Block], leaves: Mapping[str, Source]) -> None:
        super().__init__(leaves, narrows=True)
        reductions = [call for call in in_dependency_order(calls_of(blocks), set()) if call.slicing]
        self._reduced = {source for call in reductions for block in call.blocks for source in block.sources}
        self._holders: dict[object, Holders] = {}

    def _resolve(self, source: Source) -> Source | Contents:
        if (state := group_state(source.origin)) is None:
            return super()._resolve(source)
        shards = Source(source.name, source.shape, source.dtype, origin := Sharded(state, source.name))
        # A slice must not run from shard to shard. In separate blocks, each rank reduces its own part of it.
        nests = origin.distribution.nests if source in self._reduced else origin.distribution.merged
        return Contents([Block(nest, (shards,)) for nest in nests], source.size, source.dtype)

    def holders(self, block: Block, read: int, axes: Iterable[int]) -> Holders:
        """Of what `read` takes, at each point of these loops."""
        nest, distribution = block.nest, sharded_reads(block)[read].distribution
        loops = tuple([(nest.loops[axis].length, in_shards(nest.loops[axis].steps[1 + read])) for axis in axes])
        if (key := (distribution, first := nest.starts[1 + read] // PITCH, loops)) not in self._holders:
            ranks = tuple([distribution.holders[shard] for shard in expand(first, loops).tolist()])
            self._holders[key] = self.interned(ranks)
        return self._holders[key]

    def interned(self, ranks: tuple[tuple[int, ...], ...]) -> Holders:
        return self._holders.setdefault(ranks, Holders(ranks))


def sharded_reads(block: Block) -> dict[int, Sharded]:
    return {read: source.origin for read, source in enumerate(block.sources) if type(source.origin) is Sharded}


def in_shards(step: int) -> int:
    """How many shards a step goes on."""
    return (step + PITCH // 2) // PITCH


def shard_axes(nest: Nest, reads: Iterable[int]) -> list[int]:
    """The loops that run over shards."""
    return [axis for axis, (_, steps) in enumerate(nest.loops) if any(in_shards(steps[1 + read]) for read in reads)]


def read_bytes(block: Block, read: int) -> int:
    source = block.sources[read]
    loops = [(length, steps[1 + read]) for length, steps in block.nest.loops]
    return prod([length for length, step in (*loops, *source.slices) if step]) * source.dtype.itemsize


def is_own(block: Block, read: int) -> bool:
    """Whether this rank holds all that `read` takes."""
    addresses = span(block.nest, 1 + read)
    return addresses[0] // PITCH == addresses[-1] // PITCH == sharded_reads(block)[read].distribution.own


def parted(block: Block, read: int) -> list[Block]:
    """In pieces, in each of which this rank holds either all of what `read` takes or nothing."""
    if (own := sharded_reads(block)[read].distribution.own) is None:
        return [block]
    pieces = without_limit(lambda nest: [*chain(*clip(nest, 1 + read, own * PITCH, (own + 1) * PITCH))], block.nest)
    return [block._replace(nest=piece) for piece in pieces]


def sliced(block: Block, axis: int, length: int) -> Iterator[Block]:
    """In pieces that have this much of a loop."""
    total = block.nest.loops[axis].length
    return (
        block._replace(nest=restrict(block.nest, axis, at, min(at + length, total))) for at in range(0, total, length)
    )
