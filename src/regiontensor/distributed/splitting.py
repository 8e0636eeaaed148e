"""Dividing a block's expression between the rank that holds some of its reads and the rank that wants its result."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch

from regiontensor.algebra.nest import CACHE_SIZE
from regiontensor.distributed.fingerprints import pickled
from regiontensor.regions.expressions import Expression, Instruction, Operand, apply, flatten
from regiontensor.regions.operations import Kind, Operation

_SMALL_SHARE, _SMALL = 32, 256
"""An argument has at most this share of the bytes that it is applied to, or this many. Plans hold all at once."""


class Read(NamedTuple):
    is_held: bool
    dtype: torch.dtype
    axes: frozenset[int]
    """The loops along which it varies."""

    slice_size: int
    """The elements that it takes at each point, if it takes a slice, and otherwise 0."""


class Term(NamedTuple):
    """A part of the expression. Its reads are the values of the registers `leaves`."""

    expression: Expression | None
    leaves: tuple[int, ...]
    dtype: torch.dtype
    axes: frozenset[int]


class Split(NamedTuple):
    """The terms, by register, in the order that they are computed."""

    arguments: dict[int, Term]
    """The receiver computes these from the other reads, and sends them. Scales are the usual case."""

    sent: dict[int, Term]
    """The holder computes these from its reads and the arguments."""

    rest: Term
    """The receiver computes this from the other reads and what was sent."""


class _Register(NamedTuple):
    read: Read
    """What it would be as a read. It is held if it depends on any read that is."""

    is_constant: bool
    arguments: frozenset[int] | None
    """What the holder needs to compute it. None if it cannot."""

    cheapest: frozenset[int]
    """What must travel, either way, for the receiver to get it."""


@lru_cache(CACHE_SIZE)
def split(expression: Expression | None, reads: tuple[Read, ...], lengths: tuple[int, ...]) -> Split:
    """The division that sends the fewest bytes, for loops of these `lengths`."""
    instructions = flatten(expression, len(reads))

    def nbytes(read: Read) -> int:
        return prod([lengths[axis] for axis in read.axes]) * max(read.slice_size, 1) * read.dtype.itemsize

    small = max(max([nbytes(read) for read in reads if read.is_held]) // _SMALL_SHARE, _SMALL)

    def alone(index: int, read: Read) -> _Register:
        if read.is_held:
            return _Register(read, False, frozenset(), frozenset([index]))
        is_argument = nbytes(read) <= small and not read.slice_size
        return _Register(read, False, frozenset([index]) if is_argument else None, frozenset())

    registers = [alone(index, read) for index, read in enumerate(reads)]
    for index, (operation, inputs) in enumerate(instructions, len(reads)):
        operands = [registers[each] for each in inputs]
        is_reduced = operation.kind in (Kind.REDUCTION, Kind.SELECTION)
        read = Read(
            any(each.read.is_held for each in operands),
            operation.dtype,
            frozenset().union(*[each.read.axes for each in operands]),
            0 if is_reduced else max([each.read.slice_size for each in operands], default=0),
        )
        is_constant = all(each.is_constant for each in operands)
        if not (read.is_held or is_constant):
            registers.append(alone(index, read))
            continue
        needed = [each.arguments for each in operands if each.arguments is not None]
        arguments = frozenset().union(*needed) if len(needed) == len(inputs) and _can_travel(operation) else None
        cheapest = frozenset().union(*[each.cheapest for each in operands])
        if read.is_held and arguments is not None and not read.slice_size:
            costs = [sum([nbytes(registers[each].read) for each in some]) for some in (arguments, cheapest)]
            cheapest = arguments | {index} if nbytes(read) + costs[0] <= costs[1] else cheapest
        registers.append(_Register(read, is_constant, arguments, cheapest))

    def term(root: int, leaves: Collection[int]) -> Term:
        _, dtype, axes, _ = registers[root].read
        return Term(*_extracted(instructions, len(reads), root, leaves), dtype, axes)

    travelling = sorted(registers[-1].cheapest)
    sent = [each for each in travelling if registers[each].read.is_held]
    given = {each: term(each, ()) for each in travelling if each not in sent}
    return Split(given, {each: term(each, given) for each in sent}, term(len(registers) - 1, sent))


@lru_cache(CACHE_SIZE)
def _can_travel(operation: Operation) -> bool:
    return pickled(operation) is not None


def _extracted(
    instructions: Sequence[Instruction], read_count: int, root: int, stops: Collection[int]
) -> tuple[Expression | None, tuple[int, ...]]:
    """What computes the register `root` from reads and `stops`, and those of them that it uses."""
    used, leaves = {root}, []
    for register in range(root, -1, -1):
        if register in used and (register < read_count or register in stops):
            leaves.append(register)
        elif register in used:
            used.update(instructions[register - read_count].inputs)
    leaves.reverse()
    values = {leaf: Operand(None, (read,)) for read, leaf in enumerate(leaves)}
    for register in sorted(used - values.keys()):
        operation, inputs = instructions[register - read_count]
        operands = tuple([values[each] for each in inputs])
        values[register] = Operand(apply(operation, operands), tuple(range(len(leaves))))
    return values[root].expression, tuple(leaves)


def assembled_from(instructions: Sequence[Instruction], read_count: int) -> Expression | None:
    """The opposite of `flatten`, if every read is used."""
    return _extracted(instructions, read_count, read_count + len(instructions) - 1, ())[0]
