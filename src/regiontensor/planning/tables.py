"""Slow work on one or two bytes, done once for each of their values and then looked up."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import torch

from regiontensor.regions.expressions import Instruction, evaluate
from regiontensor.regions.layout import RAW
from regiontensor.regions.operations import Kind, Operation

INDEX_BYTES = 8
"""Of temporaries, for each element that is looked up."""


class Table:
    """The result for each value of `low + 256 * high`, for the bytes `low` and `high`."""

    def __init__(self, values: torch.Tensor) -> None:
        self.dtype, self.raw = values.dtype, values.view(RAW[values.itemsize])

    def __call__(self, index: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
        return torch.index_select(self.raw, 0, index, out=out)


_TABLES: WeakValueDictionary[tuple[torch.dtype, bytes], Table] = WeakValueDictionary()
"""Converters build their constants anew for each tensor, and the equal tables that result share their memory."""


@lru_cache(4)
def for_pairs(table: Table) -> Table:
    """The results of two neighbouring bytes as one element, for each value of the two."""
    pairs = torch.stack(torch.broadcast_tensors(table.raw, table.raw[:, None]), -1)
    return Table(pairs.view(-1).view(RAW[2 * pairs.itemsize]))


def tabulated(
    instructions: tuple[Instruction, ...], reads: tuple[torch.dtype, ...], key_bytes: int, moving: tuple[bool, ...]
) -> tuple[Instruction, ...]:
    """The same results, by tables whose key is up to `key_bytes` of the reads that are `moving`."""
    keys = [frozenset([read]) for read in range(len(reads))]
    eligible = {
        read for read, dtype in enumerate(reads) if moving[read] and dtype.itemsize == 1 and dtype != torch.bool
    }
    dtypes, slow = [*reads, *[operation.dtype for operation, _ in instructions]], [False] * len(reads)
    for operation, inputs in instructions:
        # A reduction depends on whole slices, which are no key.
        keys.append(
            frozenset([-1] * (operation.kind in (Kind.REDUCTION, Kind.SELECTION))).union(
                *[keys[register] for register in inputs]
            )
        )
        narrow = any(dtypes[register].is_floating_point and dtypes[register].itemsize == 1 for register in inputs)
        # Torch also reads floats of one byte an element at a time.
        is_slow = operation.kind is Kind.SERIAL or (narrow and operation.kind is not Kind.BITCAST)
        slow.append(is_slow or any(slow[register] for register in inputs))
    replaced = list(instructions)
    needed = {len(keys) - 1}
    for register in reversed(range(len(reads), len(keys))):
        index, key = register - len(reads), sorted(keys[register])
        if register in needed and slow[register] and 0 < len(key) <= key_bytes and eligible.issuperset(key):
            table = _table(_only_needed(instructions[: index + 1], len(reads)), reads, key)
            if table is not None:
                replaced[index] = Instruction(Operation("table", table, table.dtype), tuple(key))
        if register in needed:
            needed.update(replaced[index].inputs)
    return _only_needed(replaced, len(reads))


def _only_needed(instructions: Sequence[Instruction], read_count: int) -> tuple[Instruction, ...]:
    """Those that the last one depends on."""
    needed = {*range(read_count), read_count + len(instructions) - 1}
    for index in reversed(range(len(instructions))):
        if read_count + index in needed:
            needed.update(instructions[index].inputs)
    renumbered = {old: new for new, old in enumerate(sorted(needed))}
    return tuple(
        Instruction(operation, tuple([renumbered[register] for register in inputs]))
        for register, (operation, inputs) in enumerate(instructions, read_count)
        if register in needed
    )


def _table(instructions: Sequence[Instruction], reads: Sequence[torch.dtype], key: list[int]) -> Table | None:
    """The result for each value of the bytes `key`. None if some value fails, such as an index that is too large."""
    numbers = torch.arange(256 ** len(key), dtype=torch.int32, device="cpu")
    registers: list[Any] = [None] * len(reads)
    for place, read in enumerate(key):
        registers[read] = (numbers >> 8 * place).to(torch.uint8).view(reads[read])
    try:
        values = evaluate(instructions, registers)[-1].contiguous()
    except (IndexError, RuntimeError):
        return None
    return _TABLES.setdefault((values.dtype, values.view(torch.uint8).numpy().tobytes()), Table(values))
