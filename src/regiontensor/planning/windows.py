"""Destinations that cannot be read into, files and devices, are filled one window at a time."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby, pairwise
from math import isqrt
from operator import attrgetter
from typing import NamedTuple

from regiontensor.algebra.join import compose
from regiontensor.algebra.nest import coalesce, shift, span, strided
from regiontensor.algebra.split import clip, without_limit
from regiontensor.planning.batches import Batch, Job, batches, signature
from regiontensor.planning.destinations import FileRange, Memory, Window
from regiontensor.planning.tasks import RUN, Piece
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

    destination: FileRange | Memory
    contents: Contents
    addresses: range


def by_calls(destination: FileRange | Memory, contents: Contents) -> Iterator[tuple[tuple[Call, ...], Staged]]:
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
            is_file = type(destination) is FileRange
            key = (keys, addresses, contents.dtype, is_file) if all(each for each, _ in keys) else None
            found.append(Batch(partial(_large, output, largest, tile_size), key))
        elif nbytes:
            file, at = destination if type(destination) is FileRange else (destination, 0)
            at += addresses.start * itemsize
            if follows != (file, at) or held + nbytes > limit or held % itemsize:
                groups.append([])
                held = 0
            groups[-1].append(output)
            follows, held = (file, at + nbytes), held + nbytes
    return [Batch(partial(_small, group, tile_size)).kept() for group in groups] + found


def _small(outputs: list[Staged], tile_size: int) -> list[Job]:
    pieces, nbytes = [], 0
    for _, contents, addresses in outputs:
        itemsize = contents.dtype.itemsize
        pieces.append(Piece(None, contents.dtype, _between(contents, addresses, nbytes // itemsize)))
        nbytes += len(addresses) * itemsize
    destination, contents, addresses = outputs[0]
    return [_job(Window(destination, addresses.start * contents.dtype.itemsize, nbytes), pieces, tile_size)]


def _large(output: Staged, largest: int, tile_size: int) -> Iterator[Job]:
    destination, contents, addresses = output
    dtype, itemsize, pitch = contents.dtype, contents.dtype.itemsize, _transposed_pitch(contents)
    size = max(min(_TRANSPOSED_WINDOW if pitch else _worthwhile(contents), largest) // itemsize, 1)
    # Whole rows of a wide transposition would take a few bytes from every page of its source, again and again.
    height = isqrt(size // _WRITE_TO_READ)
    if type(destination) is FileRange and pitch * height > size:
        row_count, parts = len(addresses) // pitch, -(-pitch * height // size)
        for row in range(0, row_count, height):
            for column in range(0, pitch, width := -(-pitch // parts)):
                start, shape = (
                    addresses[row * pitch + column],
                    (min(height, row_count - row), min(width, pitch - column)),
                )
                window = Window(destination, start * itemsize, shape[1] * itemsize, shape[0], pitch * itemsize)
                yield _job(window, [Piece(None, dtype, _within(contents, start, shape, pitch))], tile_size)
        addresses = addresses[row_count * pitch :]
    for start in range(0, len(addresses), size):
        part = addresses[start : start + size]
        window = Window(destination, part.start * itemsize, len(part) * itemsize)
        yield _job(window, [Piece(None, dtype, _between(contents, part, 0))], tile_size)


def _job(window: Window, pieces: list[Piece], tile_size: int) -> Job:
    tasks = [task for batch in batches(pieces, tile_size, RUN) for job in batch.make() for task in job.tasks]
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
