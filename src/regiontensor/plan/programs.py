"""Evaluating a block's expression on a tile."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from regiontensor.regions.expressions import Expression, Instruction, flatten

RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
"""For each size, a dtype that every copying kernel accepts and leaves bit for bit."""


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

    def evaluate(self, reads: Sequence[torch.Tensor]) -> torch.Tensor:
        registers: list[Any] = list(reads)
        for (operation, inputs), released in zip(self.instructions, self.releases):
            registers.append(operation.function(*[registers[register] for register in inputs]))
            for register in released:
                registers[register] = None
        result: torch.Tensor = registers[-1]
        return result


@lru_cache(1024)
def program(expression: Expression | None, reads: tuple[torch.dtype, ...], dtype: torch.dtype) -> Program:
    instructions = flatten(expression, len(reads))
    if all(instruction.operation.name == "view" for instruction in instructions):
        return Program((), (), (RAW[dtype.itemsize],), RAW[dtype.itemsize], True, dtype.itemsize)
    itemsize = max([instruction.operation.dtype.itemsize for instruction in instructions])
    if instructions[-1].operation.name == "to":
        instructions = instructions[:-1]
    last_use = {register: index for index, instruction in enumerate(instructions) for register in instruction.inputs}
    releases = [
        tuple({register for register in instruction.inputs if last_use[register] == index})
        for index, instruction in enumerate(instructions)
    ]
    return Program(instructions, tuple(releases), reads, dtype, False, itemsize)
