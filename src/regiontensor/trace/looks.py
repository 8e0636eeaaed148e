"""Reading values while tracing. A deferred result is kept if that is cheaper than computing it for each look."""

from collections.abc import Callable, Sequence

import torch

from regiontensor.planning.destinations import Fresh
from regiontensor.planning.schedule import Output
from regiontensor.regions.blocks import Block, Contents
from regiontensor.regions.costs import PLAN, READ, charge, held_bytes
from regiontensor.regions.deferred import Argument, Call, calls_of, source_names
from regiontensor.regions.layout import CPU, reach, row_major, with_layout
from regiontensor.regions.ledger import LEDGER, note_kept
from regiontensor.regions.live import by_state, live_in
from regiontensor.regions.values import Value, of_real
from regiontensor.runtime.plan import Look, Plan

_SMALL = 32
"""A result is kept at the first look if its call takes this many times its bytes."""

_LOOKS = 3
"""Any other is kept at this look. Two checks of each tensor of a model should not hold all of it."""

_realizations = 0


def realizations() -> int:
    """A number that changes whenever tracing reads values."""
    return _realizations


def realized(values: Sequence[Value]) -> list[torch.Tensor]:
    """Read `values` now, into tensors with eager's strides."""
    outputs: list[Output] = []
    tensors = []
    for index, (layout, part, blocks) in enumerate(value.as_argument() for value in values):
        flat = torch.empty(layout.offset + reach(layout), dtype=layout.dtype, device=CPU)
        outputs.append(
            (f"operand {index}", Value(part, Contents(blocks, len(flat), part.dtype)), with_layout(flat, part))
        )
        tensors.append(with_layout(flat, layout))
    look(outputs)
    return tensors


def look(outputs: list[Output]) -> None:
    """Fill the destinations now."""
    global _realizations
    _realizations += 1
    blocks = [block for _, value, _ in outputs for block in value.blocks]
    charge(blocks)
    calls = _unkept(blocks, lambda call: False)
    live = live_in([*blocks, *[block for call in calls for block in call.blocks]])
    if calls and not live:  # what depends on live tensors is not kept, since they change
        # A look at a shard of a result may compute only that. It then counts as a part of a look.
        sliced = any(call.slicing for call in calls)
        share = min(_cost(Plan(outputs)) / _cost(_plan_of(calls_of(blocks))), 1) if sliced else 1
        for call in calls:
            call.looks += share
        if due := list(filter(_is_due, _unkept(blocks, lambda call: _is_due(call) and not _is_cheap(call)))):
            _keep(due)
    Look(outputs).execute()
    for state, names in by_state(live).items():
        state.note_look(names)


def note_dropped(blocks: list[Block]) -> None:
    if ledger := LEDGER.get():
        ledger.dropped |= source_names(blocks)


def _unkept(blocks: list[Block], is_last: Callable[[Call], bool]) -> list[Call]:
    """The calls that evaluating `blocks` runs, but for those behind one that `is_last`."""
    found: dict[Call, None] = {}
    pending = list(calls_of(blocks))
    while pending:
        if (call := pending.pop()) not in found and call.kept is None:
            found[call] = None
            pending += () if is_last(call) else call.needs
    return list(found)


def _is_due(call: Call) -> bool:
    return call.looks > (1 if _is_cheap(call) else _LOOKS) - 0.25


def _is_cheap(call: Call) -> bool:
    return call.result_bytes * _SMALL <= call.nbytes or _holds_more(call)


def _holds_more(call: Call) -> bool:
    """Whether the real tensors among its operands take as much memory as its results would."""
    return held_bytes(call.blocks) >= call.result_bytes


def _cost(plan: Plan) -> int:
    return PLAN + plan.bytes_read + READ * plan.read_count + sum([each.nbytes for each in plan.deferred])


def _plan_of(calls: Sequence[Call]) -> Plan:
    """It gives the storage of each result, in order."""
    results = [call.contents(index) for call in calls for index in range(len(call.results))]
    values = [Value(row_major((contents.size,), contents.dtype), contents) for contents in results]
    return Plan([(f"result {index}", value, Fresh()) for index, value in enumerate(values)])


def _keep(calls: list[Call]) -> None:
    computed = iter(_plan_of(calls).execute().values())
    for call in calls:
        call.kept = [note_kept(next(computed)) for _ in call.results]
        # A history that costs nothing stays, so that a look changes neither `sources()` nor what ranks compare.
        if call.result_bytes * _SMALL > call.nbytes and _holds_more(call):
            note_dropped(call.blocks)
            values = [of_real(flat, copy=False) for flat in call.kept]
            call.arguments = [Argument(value.layout, value.layout, value.blocks) for value in values]
