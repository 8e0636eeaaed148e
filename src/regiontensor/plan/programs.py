"""Evaluating a block's expression on a tile."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from regiontensor.plan.storing import HALVES
from regiontensor.regions.expressions import Expression, Instruction, flatten
from regiontensor.regions.operations import BoundOperator, Operation

RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
"""For each size, a dtype that every copying kernel accepts and leaves bit for bit."""

_SLOW = ("lookup", "ldexp")
"""Operations that torch runs an element at a time, as it does all that reads a float of one byte."""

_HOARDED = 12
"""A thread's allocator keeps about this many freed temporaries, as glibc cannot reuse an aligned block at once."""

_TABLES: WeakValueDictionary[tuple[torch.dtype, bytes], torch.Tensor] = WeakValueDictionary()
"""Converters build their constants anew for each tensor, and the equal tables that result share their memory."""


class Program(NamedTuple):
    instructions: tuple[Instruction, ...]
    releases: tuple[tuple[int, ...], ...]
    """The registers that each instruction is the last to use."""

    reads: tuple[torch.dtype, ...]
    """The dtypes to view the reads as."""

    dtype: torch.dtype
    """The dtype to view the destination as. Storing the result casts it to this."""

    copies: bool
    itemsize: int
    """Of the widest value."""

    working: int = 0
    """About how many bytes of temporaries a thread holds for each element of a tile."""

    in_place: tuple[BoundOperator | None, ...] = ()
    """For each instruction whose result the destination may hold, the function that writes it there."""

    def run(self, reads: Sequence[torch.Tensor], destination: torch.Tensor) -> torch.Tensor:
        """The result, which may be `destination` itself."""
        registers: list[Any] = list(reads)
        for (operation, inputs), released, in_place in zip(self.instructions, self.releases, self.in_place):
            operands = [registers[register] for register in inputs]
            if in_place and _line_up(operands, destination):
                in_place(*operands, destination)
                registers.append(destination)
            else:
                registers.append(operation.function(*operands))
            for register in released:
                registers[register] = None
        result: torch.Tensor = registers[-1]
        return result


@lru_cache(1024)
def program(
    expression: Expression | None,
    reads: tuple[torch.dtype, ...],
    dtype: torch.dtype,
    key_bytes: int = 0,
    moving: tuple[bool, ...] = (),
) -> Program:
    """A table of results may have up to `key_bytes` of the reads that are `moving` as its key."""
    instructions = flatten(expression, len(reads))
    if all(instruction.operation.name == "view" for instruction in instructions):
        return Program((), (), (RAW[dtype.itemsize],), RAW[dtype.itemsize], True, dtype.itemsize)
    itemsize = max([instruction.operation.dtype.itemsize for instruction in instructions])
    if key_bytes:
        tabulated = _tabulated(instructions, reads, key_bytes, moving)
        instructions, itemsize = tabulated, itemsize if tabulated == instructions else max(itemsize, 4)
    if instructions[-1].operation.name == "to":
        instructions = instructions[:-1]
    last_use = {register: index for index, instruction in enumerate(instructions) for register in instruction.inputs}
    releases = [
        tuple({register for register in instruction.inputs if last_use[register] == index})
        for index, instruction in enumerate(instructions)
    ]
    alive = accumulate(1 - sum(register >= len(reads) for register in released) for released in releases)
    working = (_HOARDED + max(alive)) * itemsize if instructions else 4 * ({*reads, dtype} == HALVES)
    in_place = _in_place(instructions, len(reads), last_use, dtype)
    return Program(instructions, tuple(releases), reads, dtype, False, itemsize, working, in_place)


def _in_place(
    instructions: Sequence[Instruction], first: int, last_use: dict[int, int], dtype: torch.dtype
) -> tuple[BoundOperator | None, ...]:
    """The last instructions can all write to the destination, as long as each result serves only the next."""
    functions: list[BoundOperator | None] = [None] * len(instructions)
    for index in reversed(range(len(instructions))):
        operation, inputs = instructions[index]
        only_next = last_use.get(first + index, index) <= index + 1
        if only_next and operation.dtype == dtype and isinstance(operation.function, BoundOperator):
            functions[index] = operation.function.with_out(len(inputs))
        if not functions[index]:
            break
    return tuple(functions)


def _line_up(operands: Sequence[torch.Tensor], destination: torch.Tensor) -> bool:
    """Whether the result would have the shape of `destination`, and the kernel could run along the rows of all."""
    if destination.numel() == 1:
        return False  # an operand may then be taken as 0-d, and torch would see a partial overlap
    along_rows = all(tensor.stride(-1) <= 1 for tensor in (*operands, destination) if tensor.ndim)
    return along_rows and any(tensor.shape == destination.shape for tensor in operands)


def _tabulated(
    instructions: tuple[Instruction, ...], reads: tuple[torch.dtype, ...], key_bytes: int, moving: tuple[bool, ...]
) -> tuple[Instruction, ...]:
    """The same results, with slow work on one or two bytes done once for each of their values, and looked up."""
    keys = [frozenset([read]) for read in range(len(reads))]
    eligible = {
        read for read, dtype in enumerate(reads) if moving[read] and dtype.itemsize == 1 and dtype != torch.bool
    }
    slow = [dtype.is_floating_point and dtype.itemsize == 1 for dtype in reads]
    for operation, inputs in instructions:
        keys.append(frozenset().union(*[keys[register] for register in inputs]))
        slow.append(operation.name in _SLOW or any(slow[register] for register in inputs))
    replaced = list(instructions)
    needed = {len(keys) - 1}
    for register in reversed(range(len(reads), len(keys))):
        index, key = register - len(reads), sorted(keys[register])
        if register in needed and slow[register] and 0 < len(key) <= key_bytes and eligible.issuperset(key):
            table = _table(_only_needed(instructions[: index + 1], len(reads)), reads, key)
            if table is not None:
                replaced[index] = Instruction(Operation("table", partial(_look_up, table), table.dtype), tuple(key))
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


def _table(instructions: Sequence[Instruction], reads: Sequence[torch.dtype], key: list[int]) -> torch.Tensor | None:
    """The result for each value of the bytes `key`. None if some value fails, such as an index that is too large."""
    numbers = torch.arange(256 ** len(key), dtype=torch.int32, device="cpu")
    registers: list[Any] = [None] * len(reads)
    for place, read in enumerate(key):
        registers[read] = (numbers >> 8 * place).to(torch.uint8).view(reads[read])
    try:
        for operation, inputs in instructions:
            registers.append(operation.function(*[registers[register] for register in inputs]))
    except (IndexError, RuntimeError):
        return None
    table: torch.Tensor = registers[-1].contiguous()
    return _TABLES.setdefault((table.dtype, table.view(torch.uint8).numpy().tobytes()), table)


def _look_up(table: torch.Tensor, low: torch.Tensor, high: torch.Tensor | None = None) -> torch.Tensor:
    index = low.view(torch.uint8).int()
    if high is not None:
        index = torch.add(index, high.view(torch.uint8).int(), alpha=256)
    found = table.view(RAW[table.itemsize]).index_select(0, index.as_strided((index.numel(),), (1,)))
    return found.view(table.dtype).as_strided(index.shape, index.stride())
