"""Files cannot be read into, so they are filled one window of a staging buffer at a time."""

from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from itertools import groupby, pairwise
from math import isqrt, lcm
from operator import attrgetter
from typing import NamedTuple

from regiontensor.algebra.join import compose
from regiontensor.algebra.nest import Loop, coalesce, count, shift, span, strided
from regiontensor.algebra.split import clip, without_limit
from regiontensor.planning.batches import Batch, Job, Piece, batches, jobs, signature
from regiontensor.planning.destinations import FileRange, Window
from regiontensor.planning.tasks import RUN, Own
from regiontensor.planning.tiles import transposes
from regiontensor.regions.blocks import Block, Contents, run
from regiontensor.regions.deferred import Call, calls_of
from regiontensor.regions.sources import Extent, Origin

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
    for needs, alike in groupby(parts, lambda part: calls_of(_between(contents, part, 0))):
        joined = list(alike)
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
            found.append(Batch(partial(_large, output, largest, tile_size), nbytes, _signature([output])))
        elif nbytes:
            file, at = destination
            at += addresses.start * itemsize
            if follows != (file, at) or held + nbytes > limit or held % itemsize:
                groups.append([])
                held = 0
            groups[-1].append(output)
            follows, held = (file, at + nbytes), held + nbytes
    return [_small(group, tile_size) for group in groups] + found


def shared_batches(outputs: list[Staged], largest: int, tile_size: int) -> tuple[list[Batch], list[Staged]]:
    """Batches that read once for outputs that reduce the same slices, as codes and scales do, and the other outputs."""
    groups: dict[Origin, list[tuple[Staged, int, Loop]]] = {}
    found, others = [], []
    for output in outputs:
        blocks = output.contents.near(output.addresses)
        nest, sources, _ = max(blocks, key=lambda block: count(block.nest)) if blocks else Block(run(1, 1), ())
        reads = [read for read, source in enumerate(sources) if source.slices and type(source.origin) is Extent]
        length, steps = nest.loops[0] if nest.loops else Loop(1, (1,) * len(nest.starts))
        if reads and steps[1 + reads[0]] > 0:
            loop = Loop(length, (steps[0], steps[1 + reads[0]]))
            groups.setdefault(sources[reads[0]].origin, []).append((output, nest.starts[0], loop))
        else:
            others.append(output)
    for group in groups.values():
        # Wide elements come first, so that each part of the staging buffer is aligned.
        group.sort(key=lambda member: -member[0].contents.dtype.itemsize)
        parts, period = [output for output, _, _ in group], lcm(*[loop.steps[1] for _, _, loop in group])
        # Each output moves on this far while the source moves on by `period`.
        paces = [loop.steps[0] * period // loop.steps[1] for _, _, loop in group]
        each = sum([pace * output.contents.dtype.itemsize for pace, output in zip(paces, parts)])
        if each > largest:
            others += parts
            continue
        times = max(min(WINDOW, largest) // each, 1)
        cuts = [(start, pace * times) for (_, start, _), pace in zip(group, paces)]
        nbytes = sum([len(addresses) * contents.dtype.itemsize for _, contents, addresses in parts])
        found.append(Batch(partial(_in_step, parts, cuts, tile_size), nbytes, _signature(parts)))
    return found, others


def _in_step(outputs: list[Staged], cuts: list[tuple[int, int]], tile_size: int, job_size: int) -> Iterator[Job]:
    """`cuts` has an address of each output at which a window starts, and the length of its windows."""
    edges = [(each.addresses, *cut) for each, cut in zip(outputs, cuts)]
    first = min([(addresses.start - start) // length for addresses, start, length in edges])
    for turn in range(first, max([-((start - addresses.stop) // length) for addresses, start, length in edges])):
        parts = [
            output._replace(addresses=range(max(at, addresses.start), min(at + length, addresses.stop)))
            for output, (addresses, start, length) in zip(outputs, edges)
            for at in [start + turn * length]
        ]
        if parts := [part for part in parts if part.addresses]:
            yield _job(list(map(_window, parts)), _pieces(parts), tile_size)


def _signature(outputs: list[Staged]) -> Hashable | None:
    blocks = [block for output in outputs for block in output.contents.blocks]
    places = [(addresses, contents.dtype, len(contents.blocks)) for _, contents, addresses in outputs]
    return (key := signature(blocks)) and (key, *places, *[block.nest.starts[0] for block in blocks])


def _window(output: Staged) -> Window:
    (file, position), contents, addresses = output
    itemsize = contents.dtype.itemsize
    return Window(file, position + addresses.start * itemsize, len(addresses) * itemsize)


def _small(outputs: list[Staged], tile_size: int) -> Batch:
    first, last = _window(outputs[0]), _window(outputs[-1])
    job = _job([first._replace(width=last.position + last.width - first.position)], _pieces(outputs), tile_size)
    return Batch(lambda size: [job], job.nbytes)


def _pieces(outputs: list[Staged]) -> list[Piece]:
    """They lie one after another in the staging buffer."""
    pieces: list[Piece] = []
    nbytes = 0
    for _, contents, addresses in outputs:
        itemsize = contents.dtype.itemsize
        pieces.append((Own.STAGING, contents.dtype, _between(contents, addresses, nbytes // itemsize)))
        nbytes += len(addresses) * itemsize
    return pieces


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
                yield _job([window], [(Own.STAGING, dtype, _within(contents, start, shape, pitch))], tile_size)
        addresses = addresses[row_count * pitch :]
    for start in range(0, len(addresses), size):
        part = output._replace(addresses=addresses[start : start + size])
        yield _job([_window(part)], _pieces([part]), tile_size)


def _job(windows: list[Window], pieces: list[Piece], tile_size: int) -> Job:
    tasks = [task for job in jobs(batches(pieces, tile_size), RUN) for task in job.tasks]
    return Job(tasks, sum([window.rows * window.width for window in windows]), windows)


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
