"""A storage reader delivers boxes of its chunks, without steps. This finds the boxes that blocks read."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod

from regiontensor.algebra.nest import CACHE_SIZE, Nest, coalesce, span
from regiontensor.algebra.split import unravel, without_limit
from regiontensor.regions.layout import Shape

Box = tuple[range, ...]


def volume(box: Box) -> int:
    return prod(map(len, box))


@lru_cache(CACHE_SIZE)
def boxes_of(nest: Nest, column: int, shape: Shape) -> list[tuple[Box, Shape | None]]:
    """Boxes that hold the row-major addresses in `column`.

    If the points that read one take each of its elements once, it comes with the strides that they write them at.
    """
    found = []
    for piece in map(coalesce, without_limit(unravel, nest, column, shape)):
        box = tuple([span(piece, own) for own in range(len(nest.starts), len(piece.starts))])
        found.append((box, _strides(piece, box)))
    return found


def _strides(nest: Nest, box: Box) -> Shape | None:
    """Its last columns are coordinates. Each loop must walk along one side of the box."""
    strides = [1] * len(box)
    for length, steps in nest.loops:
        direction = steps[len(steps) - len(box) :]
        if sorted(direction) != [0] * (len(box) - 1) + [1] or len(box[direction.index(1)]) != length:
            return None
        strides[direction.index(1)] = steps[0]
    return tuple(strides)


def covering(boxes: list[Box], limit: int, gap: float) -> Iterator[Box]:
    """Disjoint boxes of up to `limit` elements that hold all of `boxes`, and leave out any slice of over `gap`."""
    hull = tuple([range(min(side.start for side in sides), max(side.stop for side in sides)) for sides in zip(*boxes)])
    for axis, whole in enumerate(hull):
        groups: list[list[Box]] = []
        end = 0
        for box in sorted(boxes, key=lambda box: box[axis].start):
            if not groups or (box[axis].start - end) * volume(hull) // len(whole) > gap:
                groups.append([])
            groups[-1].append(box)
            end = max(end, box[axis].stop)
        if len(groups) > 1:
            yield from (box for group in groups for box in covering(group, limit, gap))
            return
    if volume(hull) <= max(limit, 1):
        yield hull
        return
    axis = next(axis for axis, side in enumerate(hull) if len(side) > 1)
    for half in hull[axis][: len(hull[axis]) // 2], hull[axis][len(hull[axis]) // 2 :]:
        sides = [range(max(box[axis].start, half.start), min(box[axis].stop, half.stop)) for box in boxes]
        inside = [(*box[:axis], side, *box[axis + 1 :]) for box, side in zip(boxes, sides) if side]
        yield from covering(inside, limit, gap)
