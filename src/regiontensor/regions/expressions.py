"""What a block computes from the elements that it reads."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from regiontensor.algebra.nest import CACHE_SIZE
from regiontensor.regions.operations import Operation


class Operand(NamedTuple):
    expression: "Expression | None"
    """None is the element itself, as read."""

    reads: tuple[int, ...]
    """Which reads of the enclosing expression are this one's own. Binding them here saves renumbering a long chain."""


@dataclass(eq=False, slots=True, repr=False)
class Expression:
    """A node of a graph whose leaves are reads. Equal nodes are usually one object, so shared work is done once."""

    operation: Operation
    operands: tuple[Operand, ...]
    depth: int = field(init=False)
    """The longest chain of operations."""

    size: int = field(init=False)
    """No fewer than the operations that compute it, and found without listing them."""

    def __post_init__(self) -> None:
        nodes = [node for node, _ in self.operands if node]
        reads = {read for _, own in self.operands for read in own}
        self.depth = 1 + max([node.depth for node in nodes], default=0)
        self.size = min(1 + sum([node.size for node in nodes]), self.depth * max(len(reads), 1))


apply = lru_cache(CACHE_SIZE)(Expression)


class Instruction(NamedTuple):
    operation: Operation
    inputs: tuple[int, ...]
    """Registers: the reads come first, then the result of each instruction."""


@lru_cache(1024)
def flatten(expression: Expression | None, read_count: int) -> tuple[Instruction, ...]:
    """The instructions that compute `expression`, each once. The last gives the result."""
    registers = {Operand(None, (read,)): read for read in range(read_count)}
    instructions: dict[Instruction, int] = {}
    pending = [Operand(expression, tuple(range(read_count)))]
    while pending:
        node, reads = current = pending.pop()
        if node is None or current in registers:
            continue
        operands = [Operand(operand, tuple([reads[read] for read in own])) for operand, own in node.operands]
        if waiting := [operand for operand in operands if operand not in registers]:
            pending += [current, *reversed(waiting)]
        else:
            instruction = Instruction(node.operation, tuple([registers[operand] for operand in operands]))
            registers[current] = instructions.setdefault(instruction, read_count + len(instructions))
    return tuple(instructions)


def evaluate(instructions: Iterable[Instruction], reads: Iterable[Any]) -> list[torch.Tensor]:
    """All the registers, after running `instructions` on whole tensors. A read that none uses may be anything."""
    registers = list(reads)
    for operation, inputs in instructions:
        registers.append(operation.function(*[registers[register] for register in inputs]))
    return registers


@lru_cache(CACHE_SIZE)
def substitute(expression: Expression | None, operands: tuple[Operand, ...], read_count: int) -> Expression | None:
    """`expression` of `read_count` new reads, with `operands[k]` in the place of its old read `k`."""
    registers, reads = list(operands), tuple(range(read_count))
    for operation, inputs in flatten(expression, len(operands)):
        registers.append(Operand(apply(operation, tuple([registers[register] for register in inputs])), reads))
    result = registers[-1]
    if result.reads != reads:  # the operand itself, with its reads renumbered
        return substitute(result.expression, tuple([Operand(None, (read,)) for read in result.reads]), read_count)
    return result.expression
