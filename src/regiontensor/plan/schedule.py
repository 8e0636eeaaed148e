"""The order of a plan's work: each deferred call runs just before its first use, and is freed after its last."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from regiontensor.algebra.cover import covers
from regiontensor.algebra.nest import Nest, count, from_fields
from regiontensor.errors import UnsupportedRegionOp
from regiontensor.plan.destinations import Destination, FileRange, Fresh, Memory, room_of
from regiontensor.plan.locate import Locator
from regiontensor.plan.tasks import RUN, TILE, Piece, tasks
from regiontensor.plan.windows import Window, windows
from regiontensor.plan.worker import Job
from regiontensor.regions.blocks import Block, Contents
from regiontensor.regions.deferred import Call, calls_of, in_dependency_order
from regiontensor.regions.layout import layout_of, reach, row_major
from regiontensor.regions.sources import Source
from regiontensor.regions.values import Value

Output = tuple[str, Value, Destination]
_CPU = torch.device("cpu")
_FEWEST_JOBS = 8 * (os.cpu_count() or 1)


@dataclass(slots=True)
class Stage:
    """Jobs that may run at once. If there is a `call`, they fill its `arguments`, and it runs after them."""

    jobs: list[Job]
    needs: tuple[Call, ...]
    call: Call | None = None
    arguments: list[Memory] = field(default_factory=list)
    frees: list[Call] = field(default_factory=list)


class Schedule:
    def __init__(self, outputs: Iterable[Output], leaves: Mapping[str, Source], buffer_size: int) -> None:
        self.locator = Locator(leaves)
        self.stages: list[Stage] = []
        self.memories: dict[str, Memory] = {}
        """In the order of the outputs."""
        self.blocks: list[list[Block]] = []
        """All that the plan evaluates, located."""
        self._largest_window = max(buffer_size // 4, 1)
        self._tile_size = min(TILE, max(buffer_size // 16, 1))
        self._scheduled: set[Call] = set()
        self._last_checked: object = None
        layers = _layers(outputs := list(outputs))
        for layer in layers:
            self._add(layer)
        if len(layers) > 1:
            self.memories = {name: self.memories[name] for name, _, _ in outputs if name in self.memories}
        last_uses = {call: stage for stage in self.stages for call in stage.needs}
        for call, stage in last_uses.items():
            stage.frees.append(call)

    def _add(self, outputs: list[Output]) -> None:
        plain: list[Piece] = []
        pieces: dict[tuple[Call, ...], list[Piece]] = {(): plain}
        staged: list[tuple[FileRange | Memory, Contents]] = []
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
            contents = Contents(
                self._checked(name, value.blocks_at(layout.strides), target), end // dtype.itemsize, dtype
            )
            staged.append((destination if type(destination) is FileRange else memory, contents))
        grouped: dict[tuple[Call, ...], list[Window]] = {}
        for window in windows(sorted(staged, key=_file_order), self._largest_window):
            grouped.setdefault(window.needs, []).append(window)
        for needs in _by_shared_calls(list(pieces | grouped)):
            for call in in_dependency_order(needs, self._scheduled):
                self._add_call(call)
            jobs = self._jobs(pieces.get(needs, []))
            jobs += [
                Job(tasks(own, self._tile_size), nbytes, place) for place, nbytes, own, _ in grouped.get(needs, [])
            ]
            self.stages.append(Stage(jobs, needs))

    def _add_call(self, call: Call) -> None:
        name = f"an operand of {call.name} at {call.line}"
        memories = [Memory(argument.filled, _CPU) for argument in call.arguments]
        pieces = [
            Piece(memory, argument.layout.dtype, self._checked(name, argument.blocks, memory.room.footprint))
            for memory, argument in zip(memories, call.arguments)
        ]
        self.stages.append(Stage(self._jobs(pieces), call.needs, call, memories))

    def _jobs(self, pieces: list[Piece]) -> list[Job]:
        """Neighbouring tasks share a job: it opens their file once, and two threads do not both zero a new page."""
        found = tasks(pieces, self._tile_size)
        limit = min(RUN, sum([task.nbytes for task in found]) // _FEWEST_JOBS)
        jobs: list[Job] = []
        for task in found:
            waits = any(transfer.file.remote for transfer in task.transfers[:1])
            if jobs and not waits and jobs[-1].nbytes + task.nbytes <= limit:
                jobs[-1].tasks.append(task)
                jobs[-1] = Job(jobs[-1].tasks, jobs[-1].nbytes + task.nbytes)
            else:
                jobs.append(Job([task], task.nbytes))
        return jobs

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


def _file_order(output: tuple[FileRange | Memory, Contents]) -> tuple[str, int]:
    return (output[0].output.name, output[0].position) if isinstance(output[0], FileRange) else ("", 0)


def _layers(outputs: list[Output]) -> list[list[Output]]:
    """Outputs in groups to run one after another, so that the last wins where destinations share memory."""
    ranges = sorted(
        (tensor.data_ptr(), index, tensor)
        for index, (_, _, tensor) in enumerate(outputs)
        if type(tensor) is not Fresh and isinstance(tensor, torch.Tensor)
    )
    clusters: list[list[int]] = []
    end = 0
    for start, index, tensor in ranges:
        if start >= end:
            clusters.append([])
        clusters[-1].append(index)
        end = max(end, start + reach(layout_of(tensor)) * tensor.dtype.itemsize)
    depths = {index: depth for cluster in clusters for depth, index in enumerate(sorted(cluster)) if depth}
    if not depths:
        return [outputs]
    layers: list[list[Output]] = [[] for _ in range(1 + max(depths.values()))]
    for index, output in enumerate(outputs):
        layers[depths.get(index, 0)].append(output)
    return layers
