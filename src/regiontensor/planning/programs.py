"""Evaluating a block's expression on a tile."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple

import torch

from regiontensor.planning.buffers import RAW, Temporaries, geometry_for
from regiontensor.planning.tables import INDEX_BYTES, Table, tabulated
from regiontensor.regions.expressions import Expression, Instruction, flatten
from regiontensor.regions.operations import BoundOperator, Operation, cast

_HALVES = {torch.float16, torch.bfloat16}

HOARDED = 12
"""A thread's allocator keeps about this many freed temporaries, as glibc cannot reuse an aligned block at once."""

Writer = Callable[..., torch.Tensor]
"""Takes the thread's temporaries, the tensor to fill, and the operands."""


class Step(NamedTuple):
    operation: Operation
    inputs: tuple[int, ...]
    write: Writer | None
    """None if the operation can only make its own result, or a view of an operand."""

    buffer: int
    """Which of the thread's temporaries is written."""

    in_place: bool
    """Whether the destination may be written instead."""

    releases: tuple[int, ...]
    """The registers that it is the last to use."""


class Program(NamedTuple):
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

    allocates: bool = False
    """Whether some step makes its own result."""

    def run(self, reads: Sequence[torch.Tensor], destination: torch.Tensor, temporaries: Temporaries) -> torch.Tensor:
        """The result, which may be `destination` itself."""
        registers: list[Any] = list(reads)
        for operation, inputs, write, buffer, in_place, releases in self.steps:
            operands = [registers[register] for register in inputs]
            # A lone element may be taken as 0-d, and then torch would resize `out`, or see a partial overlap.
            if write is None or (type(operation.function) is BoundOperator and max(map(torch.numel, operands)) == 1):
                registers.append(operation.function(*operands))
            else:
                geometry = geometry_for(*operands)
                fits = in_place and geometry == (destination.shape, destination.stride())
                out = destination if fits else temporaries.view(buffer, operation.dtype, *geometry)
                registers.append(write(temporaries, out, *operands))
            for register in releases:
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
        return Program((), (RAW[dtype.itemsize],), RAW[dtype.itemsize], True, dtype.itemsize)
    if key_bytes:
        instructions = tabulated(instructions, reads, key_bytes, moving)
    dtypes = [*reads, *[operation.dtype for operation, _ in instructions]]
    looks_up = any(operation.name == "table" for operation, _ in instructions)
    itemsize = max([own.itemsize for own in dtypes[len(reads) :]] + [4 * looks_up])
    if instructions[-1].operation.name == "to":
        *earlier, (_, inputs) = instructions
        if {dtypes[inputs[0]], dtype} == _HALVES:  # the direct cast's two roundings, but in vector code
            earlier.append(Instruction(cast(torch.float32), inputs))
        instructions = tuple(earlier)
    steps = _steps(instructions, len(reads), dtype)
    buffers = len({step.buffer for step in steps if step.write})
    if allocates := not all(step.write or step.operation.name in ("view", "constant", "check") for step in steps):
        buffers = HOARDED + len({step.buffer for step in steps})
    widest = max([step.operation.dtype.itemsize for step in steps], default=0)
    return Program(steps, reads, dtype, False, itemsize, buffers * widest + INDEX_BYTES * looks_up, allocates)


def _steps(instructions: Sequence[Instruction], first: int, dtype: torch.dtype) -> tuple[Step, ...]:
    """`first` is the register of the first result."""
    writers = [_writer(operation, len(inputs)) for operation, inputs in instructions]
    last_use = {register: index for index, (_, inputs) in enumerate(instructions) for register in inputs}
    # A result that was not written to a buffer may be a view of an operand, whose buffer then stays taken.
    held_until = {**last_use, first + len(instructions) - 1: len(instructions)}
    in_place = len(instructions)
    for index, (operation, inputs) in reversed(list(enumerate(instructions))):
        for register in inputs if writers[index] is None else ():
            held_until[register] = max(held_until[register], held_until[first + index])
        # The last results can all be in the destination, as long as each serves only the next.
        if in_place == index + 1 and writers[index] and operation.dtype == dtype:
            in_place -= last_use.get(first + index, index) <= index + 1
    steps, taken = [], dict[int, int]()
    for index, ((operation, inputs), write) in enumerate(zip(instructions, writers)):
        buffer = next(buffer for buffer in count() if taken.get(buffer, -1) < index)
        taken[buffer] = held_until[first + index]
        releases = tuple({register for register in inputs if last_use[register] == index})
        steps.append(Step(operation, inputs, write, buffer, index >= in_place, releases))
    return tuple(steps)


def _writer(operation: Operation, operands: int) -> Writer | None:
    function = operation.function
    if isinstance(function, Table):
        return function
    if operation.name == "to":
        return lambda temporaries, out, operand: out.copy_(operand)
    with_out = function.with_out(operands) if isinstance(function, BoundOperator) else None
    return with_out and partial(_with_out, with_out)


def _with_out(function: BoundOperator, temporaries: Temporaries, out: torch.Tensor, *operands: torch.Tensor) -> Any:
    return function(*operands, out)
