"""Rows of stored tensors in an order too irregular for loops: one block, with a table of where each row starts."""

from collections.abc import Iterator

import numpy as np

from regiontensor.algebra.compress import Addresses, expand
from regiontensor.algebra.nest import Loop, Nest, coalesce, restrict, select, span
from regiontensor.algebra.split import divide, with_copy
from regiontensor.io.file import File, Positions
from regiontensor.regions.blocks import Block
from regiontensor.regions.layout import Shape
from regiontensor.regions.sources import Extent, Repeats, Source

_MARGIN = 1 << 24
"""Unused addresses after each row: more than any gap that is read through, so that no read spans two rows."""


class Rows(Extent, frozen=True, eq=False):
    """Row `i` begins at address `i * pitch` here, and at address `starts[i]` of the stored `source`."""

    source: Source
    starts: Addresses
    pitch: int

    def stored(self, addresses: Addresses) -> Addresses:
        rows, columns = np.divmod(addresses, self.pitch)
        found: Addresses = self.starts[rows] + columns
        return found

    def runs(self, address: int, repeats: Repeats, itemsize: int) -> tuple[int, Positions | None]:
        offsets = self.stored(expand(address, repeats)) * itemsize
        return self.position + int(offsets[0]), offsets - offsets[0] if repeats else None

    def files(self, shape: Shape) -> list[tuple[File, Shape]]:
        return [(self.file, self.source.shape)]


def gathered(row: Block, steps: tuple[int, ...], index: Addresses) -> Block:
    """The block that does `row` once for each `i`: `i` steps on in column 0, and `index[i]` steps on in the others.

    Each source must lie in one `Extent`.
    """
    starts, row_steps, sources = [row.nest.starts[0]], [steps[0]], []
    for column, source in enumerate(row.sources, 1):
        if not steps[column]:  # all rows read the same, and a 0-d operand must stay one element
            sources.append(source)
            starts.append(row.nest.starts[column])
            row_steps.append(0)
            continue
        assert isinstance(source.origin, Extent)
        addresses = span(row.nest, column)
        table, pitch = addresses.start + index * steps[column], len(addresses) + _MARGIN
        rows = Rows(source.origin.file, source.origin.position, source, table, pitch)
        sources.append(Source(source.name, (len(index), pitch), source.dtype, rows))
        starts.append(row.nest.starts[column] - addresses.start)
        row_steps.append(pitch)
    nest = Nest(tuple(starts), (Loop(len(index), tuple(row_steps)), *row.nest.loops))
    return Block(coalesce(nest), tuple(sources), row.expression)


def without_tables(block: Block) -> Iterator[Block]:
    """Blocks that say the same with the stored sources alone: one for each row."""
    pending = [block]
    while pending:
        nest, sources, expression = block = pending.pop()
        read = next((read for read, source in enumerate(sources) if isinstance(source.origin, Rows)), None)
        if read is None:
            yield block
            continue
        rows, width = sources[read].origin, len(nest.starts)
        assert isinstance(rows, Rows)
        plain = (*sources[:read], rows.source, *sources[read + 1 :])
        pieces = divide(with_copy(nest, 1 + read), rows.pitch)
        while pieces:
            piece = pieces.pop()
            axis = next((axis for axis, loop in enumerate(piece.loops) if loop.steps[-2]), None)
            if axis is None:
                piece = piece._replace(
                    starts=(*piece.starts[:-1], piece.starts[-1] + int(rows.starts[piece.starts[-2]]))
                )
                columns = [*range(1 + read), -1, *range(2 + read, width)]
                pending.append(Block(coalesce(select(piece, columns)), plain, expression))
            else:
                pieces += [restrict(piece, axis, index, index + 1) for index in range(piece.loops[axis].length)]
