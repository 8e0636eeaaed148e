"""Operations that need whole operands, and so wait until load time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import torch

from regiontensor.errors import user_line
from regiontensor.regions.blocks import Block, Contents, run
from regiontensor.regions.layout import Layout, reach
from regiontensor.regions.reductions import Reduction, Selection
from regiontensor.regions.sources import Chunk, InMemory, Origin, Source


class Argument(NamedTuple):
    """A tensor with eager's `layout`. Its `blocks` fill the view `filled` of the same storage."""

    layout: Layout
    filled: Layout
    blocks: list[Block]


@dataclass(eq=False, slots=True, repr=False)
class Call:
    """`function` takes the real `arguments`, which it may change, and gives tensors that fit the dense `results`."""

    name: str
    function: Callable[..., Sequence[torch.Tensor]] | None
    """None if the results are supplied while the plan runs."""

    arguments: Sequence[Argument]
    results: Sequence[Layout]
    line: str = field(default_factory=user_line)
    promotion: torch.dtype | None = None
    """The default dtype of tracing, if the call promotes its integers to that. It may be another when the call runs."""

    writes: bool = True
    into: Callable[..., object] | None = None
    """Like `function`, but it takes tensors for the results too."""

    is_placed: bool = False
    """Whether a plan has its result written into a destination."""

    slicing: Reduction | Selection | None = None

    looks: float = 0
    """How many times tracing has computed it."""

    kept: list[torch.Tensor] | None = None
    """The storages of its results, if tracing has kept them. It then never runs again."""

    @property
    def blocks(self) -> list[Block]:
        """Those of all its operands."""
        return [block for argument in self.arguments for block in argument.blocks]

    @property
    def nbytes(self) -> int:
        return self.result_bytes + sum([reach(each.layout) * each.layout.dtype.itemsize for each in self.arguments])

    @property
    def result_bytes(self) -> int:
        return 0 if self.is_placed else sum([reach(layout) * layout.dtype.itemsize for layout in self.results])

    @property
    def needs(self) -> tuple["Call", ...]:
        """The calls whose results are among its operands."""
        return calls_of(self.blocks)

    def source(self, index: int) -> Source:
        """The storage of one result."""
        result = self.results[index]
        return Source(f"<{self.name}>", (prod(result.shape),), result.dtype, Result(self, index))

    def contents(self, index: int) -> Contents:
        [size] = (source := self.source(index)).shape
        return Contents([Block(run(size, 2), (source,))] if size else [], size, source.dtype)


class Result(Origin, frozen=True):
    """The elements are the storage of a result of `call`."""

    named = False
    call: Call
    index: int

    def chunks(self) -> Sequence[Chunk] | None:
        if self.call.kept is None:
            return None
        flat = self.call.kept[self.index]
        return [Chunk((0,), flat.shape, (1,), InMemory(flat))]

    def lend(self, results: Mapping[Call, list[torch.Tensor]]) -> torch.Tensor:
        return results[self.call][self.index]


def calls_of(blocks: Iterable[Block]) -> tuple[Call, ...]:
    """The calls whose results `blocks` read directly."""
    origins = [source.origin for block in blocks for source in block.sources]
    return tuple({origin.call: None for origin in origins if type(origin) is Result})


def in_dependency_order(calls: Iterable[Call], seen: set[Call]) -> Iterator[Call]:
    """Each of `calls` and of those that they need, after all that it needs. Skips and extends `seen`."""
    pending = [(call, False) for call in reversed(list(calls))]
    while pending:
        call, ready = pending.pop()
        if ready:
            yield call
        elif call not in seen:
            seen.add(call)
            pending += [(call, True), *[(earlier, False) for earlier in reversed(call.needs)]]


def all_blocks(blocks: Sequence[Block]) -> list[Block]:
    """`blocks`, and those of the arguments of every call behind them."""
    calls = in_dependency_order(calls_of(blocks), set())
    return [*blocks, *[block for call in calls for block in call.blocks]]


def source_names(blocks: Sequence[Block]) -> set[str]:
    """Of the stored tensors and leaves that `blocks` depend on."""
    return {source.name for block in all_blocks(blocks) for source in block.sources if source.origin.named}
