"""A block's expression as steps that write into reused buffers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import torch

from regiontensor.planning.tables import INDEX_BYTES, Table, tabulated
from regiontensor.regions.expressions import Expression, Instruction, flatten
from regiontensor.regions.layout import RAW
from regiontensor.regions.operations import BoundOperator, Kind, Operation, Slot, cast

_HALVES = {torch.float16, torch.bfloat16}
_VIEWS = (Kind.BITCAST, Kind.CHECK)

HOARDED = 12
"""A thread's allocator keeps about this many freed temporaries, as glibc cannot reuse an aligned block at once."""


class Step(NamedTuple):
    operation: Operation
    inputs: tuple[int, ...]
    writes: bool
    """False if the operation can only make its own result, or a view of an operand."""

    buffer: int
    """Which of the thread's buffers holds the result."""

    in_place: bool
    """Whether the destination may be written instead."""


@dataclass(eq=False, slots=True)
class Program:
    steps: tuple[Step, ...]
    reads: tuple[torch.dtype, ...]
    """The dtypes to view the reads as."""

    dtype: torch.dtype
    """The dtype to view the destination as. Storing the result casts it to this."""

    copies: bool
    itemsize: int
    """Of the widest value."""

    working: int = 0
    """About how many bytes of temporaries a thread holds for each element of a tile."""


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
    if all(instruction.operation.kind is Kind.BITCAST for instruction in instructions):
        return Program((), (RAW[dtype.itemsize],), RAW[dtype.itemsize], True, dtype.itemsize)
    if key_bytes:
        instructions = tabulated(instructions, reads, key_bytes, moving)
    dtypes = [*reads, *[operation.dtype for operation, _ in instructions]]
    looks_up = any(isinstance(operation.function, Table) for operation, _ in instructions)
    itemsize = max([own.itemsize for own in dtypes[len(reads) :]] + [4 * looks_up])
    if instructions[-1].operation.kind is Kind.CAST:
        *earlier, (_, inputs) = instructions
        if {dtypes[inputs[0]], dtype} == _HALVES:  # the direct cast's two roundings, but in vector code
            earlier.append(Instruction(cast(torch.float32), inputs))
        instructions = tuple(earlier)
    steps = _steps(instructions, len(reads), dtype)
    return Program(
        steps, reads, dtype, False, itemsize, _working(steps, moving or (True,) * len(reads)) + INDEX_BYTES * looks_up
    )


def _working(steps: Sequence[Step], moving: Sequence[bool]) -> int:
    """Only values that vary within a tile count, and not the results of reductions."""
    is_large, buffers, allocated = list(moving), dict[int, int](), 0
    for operation, inputs, writes, buffer, _ in steps:
        is_large.append(operation.kind is not Kind.REDUCTION and any(is_large[each] for each in inputs))
        if is_large[-1] and operation.kind not in _VIEWS:
            buffers[buffer] = max(buffers.get(buffer, 0), operation.dtype.itemsize)
            allocated = max(allocated, 0 if writes else operation.dtype.itemsize)
    return sum(buffers.values()) + HOARDED * allocated


def _steps(instructions: Sequence[Instruction], first: int, dtype: torch.dtype) -> tuple[Step, ...]:
    """`first` is the register of the first result."""
    writes = [_can_write(operation) for operation, _ in instructions]
    last_use = {register: index for index, (_, inputs) in enumerate(instructions) for register in inputs}
    # A result that was not written to a buffer may be a view of an operand, whose buffer then stays taken.
    held_until = {**last_use, first + len(instructions) - 1: len(instructions)}
    in_place = len(instructions)
    for index, (operation, inputs) in reversed(list(enumerate(instructions))):
        for register in () if writes[index] else inputs:
            held_until[register] = max(held_until[register], held_until[first + index])
        # The last results can all be in the destination, as long as each serves only the next.
        if in_place == index + 1 and writes[index] and operation.dtype == dtype:
            in_place -= last_use.get(first + index, index) <= index + 1
    steps, taken = [], dict[int, int]()
    for index, (operation, inputs) in enumerate(instructions):
        buffer = next(buffer for buffer in count() if taken.get(buffer, -1) < index)
        taken[buffer] = held_until[first + index]
        steps.append(Step(operation, inputs, writes[index], buffer, index >= in_place))
    return tuple(steps)


def _can_write(operation: Operation) -> bool:
    function = operation.function
    if isinstance(function, BoundOperator):
        return function.with_out(0) is not None and Slot not in map(type, function.keywords.values())
    return operation.kind is Kind.CAST or isinstance(function, Table)
