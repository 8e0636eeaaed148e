"""A plan's graph: which batches wait for which deferred calls, and an order that frees their results early."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch

from regiontensor.algebra.cover import covers
from regiontensor.algebra.nest import Nest, count, from_fields
from regiontensor.errors import UnsupportedRegionOp
from regiontensor.planning.batches import Batch, batches
from regiontensor.planning.destinations import Destination, FileRange, Fresh, Memory, room_of
from regiontensor.planning.locate import Locator
from regiontensor.planning.overlaps import depths
from regiontensor.planning.tasks import RUN, TILE, Piece
from regiontensor.planning.windows import Staged, by_calls, window_batches
from regiontensor.regions.blocks import Block, Contents
from regiontensor.regions.deferred import Call, calls_of, in_dependency_order
from regiontensor.regions.layout import layout_of, row_major
from regiontensor.regions.sources import Source
from regiontensor.regions.values import Value

Output = tuple[str, Value, Destination]
_CPU = torch.device("cpu")
_JOBS_A_CORE = 8
_SMALLEST_TILE, _MOST_SMALL_TILES = 4096, 100_000
"""Tiny tiles serve tests on tiny tensors. On large ones they would take hours."""


@dataclass(slots=True, eq=False)
class Node:
    """Batches that may run at once. If there is a `call`, they fill its `arguments`, and it runs after them."""

    batches: list[Batch]
    needs: tuple[Call, ...]
    """The calls whose results it reads."""

    after: list["Node"]
    call: Call | None = None
    arguments: list[Memory] = field(default_factory=list)


class Schedule:
    def __init__(
        self, outputs: list[Output], nbytes: int, leaves: Mapping[str, Source], buffer_size: int, cores: int
    ) -> None:
        self.locator = Locator(leaves)
        self.nodes: list[Node] = []
        """Each comes after those that it waits for."""
        self.memories: dict[str, Memory] = {}
        """In the order of the outputs."""
        self.blocks: list[list[Block]] = []
        """All that the plan evaluates, located."""
        self.nbytes = nbytes
        """Of the outputs."""
        self._largest_window = max(buffer_size // 4, 1)
        self._tile_size = min(TILE, max(buffer_size // 16, 1))
        self._job_size = min(RUN, self.nbytes // (_JOBS_A_CORE * cores))
        self._of_call: dict[Call, Node] = {}
        self._scheduled: set[Call] = set()
        self._last_checked: object = None
        given = {n: tensor for n, (_, _, tensor) in enumerate(outputs) if type(tensor) not in (Fresh, FileRange)}
        if depth := depths(given):  # type: ignore[arg-type]
            layers: defaultdict[int, list[Output]] = defaultdict(list)
            for index, output in enumerate(outputs):
                layers[depth.get(index, 0)].append(output)
            earlier: list[Node] = []
            for level in sorted(layers):
                self.nodes.append(barrier := Node([], (), earlier))
                earlier = [barrier, *self._add(layers[level], [barrier])]
            self.memories = {name: self.memories[name] for name, _, _ in outputs if name in self.memories}
        else:
            self._add(outputs, [])
        moved = self.nbytes + sum([call.nbytes for call in self._of_call])
        if self._tile_size < _SMALLEST_TILE and moved > self._tile_size * _MOST_SMALL_TILES:
            raise ValueError(
                f"buffer_size={buffer_size} would cut {moved:,} bytes into pieces of {self._tile_size}. "
                f"It counts bytes: give at least {16 * _SMALLEST_TILE}, or leave it out."
            )

    def _add(self, outputs: list[Output], after: list[Node]) -> list[Node]:
        """Gives the nodes that write `outputs`."""
        plain: list[Piece] = []
        pieces: dict[tuple[Call, ...], list[Piece]] = {(): plain}
        staged: dict[tuple[Call, ...], list[Staged]] = {(): []}
        for name, value, destination in outputs:
            shape, _, _, dtype, _, _ = value.layout
            if type(destination) is not FileRange:
                if type(destination) is Fresh:
                    memory = Memory(row_major(shape, dtype), destination.device)
                else:
                    assert isinstance(destination, torch.Tensor)
                    memory = Memory(layout_of(destination), destination.device, destination)
                self.memories[name] = memory
                layout, _, target, expanded, addressable = memory.room
                assert layout.shape == shape and layout.dtype is dtype
                if expanded:
                    raise ValueError(f"The destination of {name!r} is expanded, so its elements share memory.")
                if addressable and memory.device == _CPU:
                    blocks = self._checked(name, value.blocks_at(layout.strides, layout.offset), target)
                    if not self.locator.met_calls or not calls_of(blocks):
                        plain.append(from_fields(Piece, (memory, dtype, blocks)))
                        continue
                    for block in blocks:
                        pieces.setdefault(calls_of([block]), []).append(Piece(memory, dtype, [block]))
                    continue
            layout, end, target, _, _ = room_of(row_major(shape, dtype))
            size, place = end // dtype.itemsize, destination if type(destination) is FileRange else memory
            contents = Contents(self._checked(name, value.blocks_at(layout.strides), target), size, dtype)
            if self.locator.met_calls:
                for needs, part in by_calls(place, contents):
                    staged.setdefault(needs, []).append(part)
            else:
                staged[()].append(from_fields(Staged, (place, contents, range(size))))
        added = []
        for needs in _by_shared_calls(list(pieces | staged)):
            for call in in_dependency_order(needs, self._scheduled):
                self._add_call(call)
            own = batches(pieces.get(needs, []), self._tile_size, self._job_size)
            own += window_batches(staged.get(needs, []), self._largest_window, self._tile_size)
            added.append(Node(own, needs, [*after, *map(self._of_call.__getitem__, needs)]))
            self.nodes.append(added[-1])
        return added

    def _add_call(self, call: Call) -> None:
        name, needs = f"an operand of {call.name} at {call.line}", call.needs
        memories = [Memory(argument.filled, _CPU) for argument in call.arguments]
        pieces = [
            Piece(memory, argument.layout.dtype, self._checked(name, argument.blocks, memory.room.footprint))
            for memory, argument in zip(memories, call.arguments)
        ]
        own = batches(pieces, self._tile_size, min(RUN, call.nbytes // _JOBS_A_CORE))
        self._of_call[call] = node = Node(own, needs, [self._of_call[needed] for needed in needs], call, memories)
        self.nodes.append(node)

    def _checked(self, name: str, blocks: list[Block], target: Nest | None) -> list[Block]:
        """The located blocks, once it is certain that they write each address of `target` exactly once."""
        blocks = self.locator.locate(blocks)
        nests = [block.nest for block in blocks]
        if target and (nests, target) != self._last_checked and not covers(nests, target):
            missing = count(target) - sum(count(block.nest) for block in blocks)
            if missing <= 0:
                raise AssertionError(f"The blocks of {name} overlap. This is a fault in regiontensor.")
            raise UnsupportedRegionOp(
                f"{missing:,} of the {count(target):,} elements of {name} were never written: "
                "they come from `empty` or the like. Assign to them, or start from `zeros`."
            )
        self._last_checked = nests, target  # equal tensors come in a row, and comparing is faster than hashing
        self.blocks.append(blocks)
        return blocks


def _by_shared_calls(groups: list[tuple[Call, ...]]) -> Iterator[tuple[Call, ...]]:
    """Each group, as soon as possible after another that depends on one of its calls, whose result can then go."""
    users: defaultdict[Call, list[Call | tuple[Call, ...]]] = defaultdict(list)
    for group in groups:
        for call in group:
            users[call].append(group)
    for call in in_dependency_order(list(users), set()):
        for needed in call.needs:
            users[needed].append(call)
    pending: list[Call | tuple[Call, ...]] = list(reversed(groups))
    given: set[tuple[Call, ...]] = set()
    started: set[Call] = set()
    passed: set[Call] = set()
    while pending:
        item = pending.pop()
        if isinstance(item, Call):
            if item not in passed and item not in started:
                passed.add(item)
                pending += reversed(users[item])
        elif item not in given:
            given.add(item)
            yield item
            for call in in_dependency_order(item, started):
                pending += reversed(users[call])
