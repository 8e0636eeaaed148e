"""A plan's graph: which batches wait for which deferred calls, and an order that frees their results early."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from regiontensor.algebra.cover import covers
from regiontensor.algebra.nest import Nest, count, from_fields
from regiontensor.errors import UnsupportedRegionOp
from regiontensor.planning.aliasing import lender, result_places
from regiontensor.planning.batches import Batch, Piece, batches
from regiontensor.planning.destinations import Destination, FileRange, Fresh, Memory, bounds_of
from regiontensor.planning.locate import Locator
from regiontensor.planning.overlaps import depths
from regiontensor.planning.rereads import share_operands
from regiontensor.planning.tasks import TILE
from regiontensor.planning.windows import WINDOW, Staged, by_calls, shared_batches, window_batches
from regiontensor.regions.blocks import Block, Contents
from regiontensor.regions.deferred import Call, Result, calls_of, in_dependency_order
from regiontensor.regions.layout import CPU, footprint, layout_of, row_major
from regiontensor.regions.values import Value, through_flags

Output = tuple[str, Value, Destination]
_SMALLEST_TILE, _MOST_SMALL_TILES = 4096, 100_000
"""Tiny tiles serve tests on tiny tensors. On large ones they would take hours."""


@dataclass(slots=True, eq=False)
class Node:
    """Batches that may run at once. If there is a `call`, they fill its `arguments`, and it runs after them."""

    batches: list[Batch]
    needs: tuple[Call, ...]
    """The calls whose results it reads."""

    after: Sequence["Node | Call"]
    """What else it waits for."""

    call: Call | None = None
    arguments: Sequence[Memory | Result] = ()
    place: Memory | None = None
    """The destination that takes the result of the call."""


class Schedule:
    """Whoever supplies results may first need the `urgent` outputs, so those wait only for what they read."""

    def __init__(
        self, outputs: list[Output], nbytes: int, locator: Locator, buffer_size: int, urgent: Sequence[Output] = ()
    ) -> None:
        self.locator = locator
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
        self._scheduled: set[Call] = set()
        self._last_checked: object = None
        if urgent:
            self._add(urgent, [], is_urgent=True)
        given = {n: tensor for n, (_, _, tensor) in enumerate(outputs) if type(tensor) not in (Fresh, FileRange)}
        if depth := depths(given):  # type: ignore[arg-type]
            layers: defaultdict[int, list[Output]] = defaultdict(list)
            for index, output in enumerate(outputs):
                layers[depth.get(index, 0)].append(output)
            earlier: list[Node] = []
            for level in sorted(layers):
                self.nodes.append(barrier := Node([], (), earlier))
                earlier = [barrier, *self._add(layers[level], [barrier])]
            self.memories = {name: self.memories[name] for name, _, _ in (*urgent, *outputs) if name in self.memories}
        else:
            self._add(outputs, [])
        moved = self.nbytes + sum([call.nbytes for call in self._scheduled])
        if self._tile_size < _SMALLEST_TILE and moved > self._tile_size * _MOST_SMALL_TILES:
            raise ValueError(
                f"buffer_size={buffer_size} would cut {moved:,} bytes into pieces of {self._tile_size}. "
                f"It counts bytes: give at least {16 * _SMALLEST_TILE}, or leave it out."
            )

    def _add(self, outputs: Sequence[Output], after: list[Node], is_urgent: bool = False) -> list[Node]:
        """Gives the nodes that write `outputs`."""
        locate = self.locator.locate
        plain: list[Piece] = []
        pieces: dict[tuple[Call, ...], list[Piece]] = {(): plain}
        staged: dict[tuple[Call, ...], list[Staged]] = {(): []}
        orders: dict[frozenset[Call], tuple[Call, ...]] = {}  # only what is in one node can share a read
        for name, value, destination in outputs:
            shape, _, _, dtype, _, _ = value.layout
            if type(destination) is FileRange:
                layout, end, target, _, _ = bounds_of(row_major(shape, dtype))
                size = end // dtype.itemsize
                blocks = locate(value.blocks_at(layout.strides), min(self._largest_window, 4 * WINDOW) / dtype.itemsize)
                contents = Contents(self._checked(name, blocks, target), size, dtype)
                if self.locator.met_calls:
                    for needs, part in by_calls(destination, contents):
                        staged.setdefault(orders.setdefault(frozenset(needs), needs), []).append(part)
                else:
                    staged[()].append(from_fields(Staged, (destination, contents, range(size))))
                continue
            if isinstance(destination, Fresh):
                memory = Memory(bounds_of(row_major(shape, dtype)), destination.device)
            else:
                assert isinstance(destination, torch.Tensor)
                memory = Memory(bounds_of(layout_of(destination)), destination.device, destination)
            self.memories[name] = memory
            layout, _, target, expanded, ordered = memory.bounds
            assert layout.shape == shape and layout.dtype is dtype
            if expanded:
                raise ValueError(f"The destination of {name!r} is expanded, so its elements share memory.")
            if not ordered:  # the proof needs ordered addresses
                self._checked(name, value.blocks, footprint(row_major(shape, dtype)))
            blocks = value.blocks_at(layout.strides, layout.offset)
            if layout.conjugate or layout.negative:
                blocks = through_flags(blocks, layout)
            blocks = self._checked(name, locate(blocks), target if ordered else None)
            if self.locator.met_calls and calls_of(blocks):
                for block in blocks:
                    needs = calls_of([block])
                    pieces.setdefault(orders.setdefault(frozenset(needs), needs), []).append((memory, dtype, [block]))
            else:
                plain.append((memory, dtype, blocks))
        added = []
        # With overlapping destinations or files, not all that reads a result is at hand.
        waiting = [piece for needs, own in pieces.items() if needs for piece in own]
        places = {} if after or len(staged) > 1 else result_places(waiting)
        groups = list(_by_shared_calls(list(pieces | staged)))
        share_operands(list(in_dependency_order([call for needs in groups for call in needs], set(self._scheduled))))
        for needs in groups:
            # A call waits for what else its first user does, or its result would be held meanwhile.
            supplied = [call for call in needs if call.function is None and not is_urgent]
            for call in in_dependency_order(needs, self._scheduled):
                if call.function is not None:
                    self._add_call(call, supplied, places.get(call))
            own = batches(pieces.get(needs, []), self._tile_size)
            unshared = staged.get(needs, [])
            if self.locator.met_calls:
                shared, unshared = shared_batches(unshared, self._largest_window, self._tile_size)
                own += shared
            own += window_batches(unshared, self._largest_window, self._tile_size)
            added.append(Node(own, needs, after))
            self.nodes.append(added[-1])
        return added

    def _add_call(self, call: Call, after: list[Call], place: Memory | None) -> None:
        name, call.is_placed = f"an operand of {call.name} at {call.line}", place is not None
        arguments: list[Memory | Result] = []
        pieces: list[Piece] = []
        for argument in call.arguments:
            memory = Memory(bounds_of(argument.filled), CPU)
            blocks = self._checked(name, argument.blocks, memory.bounds.footprint)
            arguments.append(lender(call, argument) or memory)
            pieces += [(memory, argument.layout.dtype, blocks)] if arguments[-1] is memory else []
        self.nodes.append(Node(batches(pieces, self._tile_size), call.needs, after, call, arguments, place))

    def _checked(self, name: str, blocks: list[Block], target: Nest | None) -> list[Block]:
        """`blocks`, once it is certain that they write each address of `target` exactly once."""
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
