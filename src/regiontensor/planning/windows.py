"""Files cannot be read into, so they are filled one window of a staging buffer at a time."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby, pairwise
from math import isqrt
from operator import attrgetter
from typing import NamedTuple

from regiontensor.algebra.join import compose
from regiontensor.algebra.nest import coalesce, shift, span, strided
from regiontensor.algebra.split import clip, without_limit
from regiontensor.planning.batches import Batch, Job, Piece, batches, jobs, signature
from regiontensor.planning.destinations import FileRange, Window
from regiontensor.planning.tasks import RUN, Own
from regiontensor.planning.tiles import transposes
from regiontensor.regions.blocks import Block, Contents
from regiontensor.regions.deferred import Call, calls_of

WINDOW = 4 << 20
_TRANSPOSED_WINDOW = 16 << 20
_PART = 256 << 10
_WRITE_TO_READ = 8
"""A run that is written costs a system call, so it should be this much longer than one that is read."""


class Staged(NamedTuple):
    """The row-major `addresses` of `contents`, which are to go to `destination`."""

    destination: FileRange
    contents: Contents
    addresses: range


def by_calls(destination: FileRange, contents: Contents) -> Iterator[tuple[tuple[Call, ...], Staged]]:
    """Parts that wait for different calls, so that the results of all need not be held at once."""
    if len({calls_of([block]) for block in contents.blocks}) <= 1:
        yield calls_of(contents.blocks), Staged(destination, contents, range(contents.size))
        return
    edges, end = {*range(0, contents.size, WINDOW // contents.dtype.itemsize), contents.size}, 0
    for addresses in sorted([span(block.nest, 0) for block in contents.blocks], key=attrgetter("start")):
        if addresses.start >= end:  # no block crosses it
            edges.add(addresses.start)
        end = max(end, addresses.stop)
    parts = [range(start, stop) for start, stop in pairwise(sorted(edges))]
    for needs, run in groupby(parts, lambda part: calls_of(_between(contents, part, 0))):
        joined = list(run)
        yield needs, Staged(destination, contents, range(joined[0].start, joined[-1].stop))


def window_batches(outputs: Iterable[Staged], largest: int, tile_size: int) -> list[Batch]:
    """No window has more than `largest` bytes. Small neighbours in a file share one."""
    found: list[Batch] = []
    groups: list[list[Staged]] = []
    follows, held, limit = None, 0, min(WINDOW, largest)
    for output in outputs:
        destination, contents, addresses = output
        itemsize = contents.dtype.itemsize
        nbytes = len(addresses) * itemsize
        if nbytes > limit:
            keys = tuple([(signature(block), block.nest.starts[0]) for block in contents.blocks])
            key = (keys, addresses, contents.dtype) if all(each for each, _ in keys) else None
            found.append(Batch(partial(_large, output, largest, tile_size), nbytes, key))
        elif nbytes:
            file, at = destination
            at += addresses.start * itemsize
            if follows != (file, at) or held + nbytes > limit or held % itemsize:
                groups.append([])
                held = 0
            groups[-1].append(output)
            follows, held = (file, at + nbytes), held + nbytes
    return [_small(group, tile_size) for group in groups] + found


def _small(outputs: list[Staged], tile_size: int) -> Batch:
    pieces: list[Piece] = []
    nbytes = 0
    for _, contents, addresses in outputs:
        itemsize = contents.dtype.itemsize
        pieces.append((Own.STAGING, contents.dtype, _between(contents, addresses, nbytes // itemsize)))
        nbytes += len(addresses) * itemsize
    (file, position), contents, addresses = outputs[0]
    job = _job(Window(file, position + addresses.start * contents.dtype.itemsize, nbytes), pieces, tile_size)
    return Batch(lambda size: [job], nbytes)


def _large(output: Staged, largest: int, tile_size: int, job_size: int) -> Iterator[Job]:
    (file, position), contents, addresses = output
    dtype, itemsize, pitch = contents.dtype, contents.dtype.itemsize, _transposed_pitch(contents)
    size = max(min(_TRANSPOSED_WINDOW if pitch else _worthwhile(contents), largest) // itemsize, 1)
    # Whole rows of a wide transposition would take a few bytes from every page of its source, again and again.
    height = isqrt(size // _WRITE_TO_READ)
    if pitch * height > size:
        row_count, parts = len(addresses) // pitch, -(-pitch * height // size)
        for row in range(0, row_count, height):
            for column in range(0, pitch, width := -(-pitch // parts)):
                start = addresses[row * pitch + column]
                rows, columns = shape = min(height, row_count - row), min(width, pitch - column)
                window = Window(file, position + start * itemsize, columns * itemsize, rows, pitch * itemsize)
                yield _job(window, [(Own.STAGING, dtype, _within(contents, start, shape, pitch))], tile_size)
        addresses = addresses[row_count * pitch :]
    for start in range(0, len(addresses), size):
        part = addresses[start : start + size]
        window = Window(file, position + part.start * itemsize, len(part) * itemsize)
        yield _job(window, [(Own.STAGING, dtype, _between(contents, part, 0))], tile_size)


def _job(window: Window, pieces: list[Piece], tile_size: int) -> Job:
    tasks = [task for job in jobs(batches(pieces, tile_size), RUN) for task in job.tasks]
    return Job(tasks, window.rows * window.width, window)


def _transposed_pitch(contents: Contents) -> int:
    """How far apart the destination puts neighbours in a source that it transposes. 0 if it transposes none."""
    for nest, _, _ in contents.blocks:
        if transposes(nest):
            column = max(range(1, len(nest.starts)), key=lambda column: abs(nest.loops[-1].steps[column]))
            return min([(abs(steps[column]), steps[0]) for _, steps in nest.loops if steps[column]])[1]
    return 0


def _worthwhile(contents: Contents) -> int:
    """A window takes a part of each block that crosses it."""
    end = WINDOW // contents.dtype.itemsize
    spans = [span(block.nest, 0) for block in contents.near(range(end))]
    return max(WINDOW, _PART * sum(end in addresses for addresses in spans))


def _within(contents: Contents, start: int, shape: tuple[int, int], pitch: int) -> list[Block]:
    """The blocks of a box of rows, moved to lie without gaps from 0 on."""
    view = coalesce(strided(shape, (0, (shape[1], 1)), (start, (pitch, 1))))
    return [
        Block(piece, sources, expression)
        for nest, sources, expression in contents.meeting(view, 1)
        for piece in without_limit(compose, view, 1, nest)
    ]


def _between(contents: Contents, addresses: range, base: int) -> list[Block]:
    """The blocks of a range, moved to begin at `base`."""
    start, stop, whole = addresses.start, addresses.stop, len(addresses) == contents.size
    return [
        Block(shift(piece, 0, base - start), sources, expression)
        for nest, sources, expression in contents.near(addresses)
        for piece in ((nest,) if whole else map(coalesce, clip(nest, 0, start, stop)[0]))
    ]
