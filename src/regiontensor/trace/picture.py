"""A tensor beside its sources, as inline SVG. It is drawn from a fixed number of samples, and reads no data.

A source has a hue, which darkens down its rows and drifts along its columns, and each element of the result takes the
colour of its origin. Where neighbouring elements do not come from neighbours, a close-up shows the first few exactly.
"""

import re
from collections.abc import Iterator, Sequence
from colorsys import hls_to_rgb
from functools import cache
from html import escape
from itertools import groupby, islice, pairwise, takewhile
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from regiontensor.algebra.compress import Addresses
from regiontensor.regions.blocks import Block
from regiontensor.regions.expressions import flatten
from regiontensor.regions.layout import Shape, row_major
from regiontensor.trace.provenance import CONSTANT, UNWRITTEN, Origin, Origins
from regiontensor.trace.wrapping import value_of
from regiontensor.units import counted

_HUES = (212, 28, 140, 300, 55, 180)
_SHADES, _DRIFTS = 16, 4
_OTHER = -3
_SOURCELESS = {CONSTANT: "constant", UNWRITTEN: "never written"}
_GREYS = {CONSTANT: "#9a9a9a", UNWRITTEN: "none", _OTHER: "#a89a8c"}

_RESOLUTIONS, _MOST_RECTANGLES, _MOST_STRIPES = (96, 48, 24), 1500, 50
_CLOSE_UPS, _CLOSE_UP_LENGTH = 2, 16

_WIDTH, _BOX, _CHIP, _LINE = 720, 192, 36, 14
_LEFT, _RIGHT = 380, 500
"""Where sources end, and where the result begins."""

_LETTER = 7.3
"""The width of a character."""


class Family(NamedTuple):
    """Sources that share a hue, drawn as if they were stacked."""

    name: str
    members: list[int]


def picture(tensor: torch.Tensor) -> str:
    """Text takes the colour of the page, and nothing has an id, so any number of pictures suit any page."""
    value = value_of(tensor)
    shape, blocks = tuple(value.shape), value.blocks
    drawing = _Drawing(shape, Origins(blocks))
    summary = f"{list(shape)} {str(value.dtype).removeprefix('torch.')}, {counted(len(blocks), 'block')}"
    if operations := _operations(blocks):
        summary += f", with {', '.join(operations)}"
    drawing.heading(summary)
    if 0 not in shape:
        drawing.overview()
        for dimension, origins in islice(drawing.irregular_dimensions(), _CLOSE_UPS):
            drawing.close_up(dimension, origins)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{_WIDTH}" viewBox="0 0 {_WIDTH} {drawing.bottom}" '
        'style="max-width:100%;height:auto" fill="currentColor" font-family="ui-monospace,Menlo,Consolas,monospace" '
        f'font-size="12"><title>{_safe(_shortened(summary, 200))}</title>\n' + "\n".join(drawing.parts) + "\n</svg>"
    )


class _Drawing:
    """Panels, added from the top down."""

    def __init__(self, shape: Shape, origins: Origins) -> None:
        self.parts: list[str] = []
        self.bottom = 4
        self._shape, self._origins = shape, origins
        self._names = _without_common_prefix([source.name for source in origins.sources])
        self._families = _families(self._names)
        # By source number. The two places at the end serve UNWRITTEN and CONSTANT, which are negative.
        self._hues = np.array([_OTHER] * len(origins.sources) + [UNWRITTEN, CONSTANT])
        self._places, self._counts = np.zeros_like(self._hues), np.ones_like(self._hues)
        for hue, (_, members) in enumerate(self._families):
            self._hues[members], self._places[members], self._counts[members] = hue, range(len(members)), len(members)
        self._matrices = np.array([_matrix(source.shape) for source in origins.sources] + [(1, 1)] * 2)

    def heading(self, text: str) -> None:
        self.parts.append(_text(8, self.bottom + _LINE, text, _WIDTH - 16, 'font-weight="bold"'))
        self.bottom += 2 * _LINE

    def overview(self) -> None:
        rows, columns = _matrix(self._shape)
        for resolution in _RESOLUTIONS:
            down, across = _samples(rows, resolution), _samples(columns, resolution)
            colours = self._colours((down[:, None] * columns + across).ravel()).reshape(len(down), len(across))
            rectangles = _rectangles(colours)
            if sum(map(len, rectangles.values())) <= _MOST_RECTANGLES and not _blurs(colours):
                break
        top = self.bottom + _LINE
        self.parts += [
            _text(_RIGHT, top - 4, "result", _BOX),
            _box(_RIGHT, top, _BOX, _BOX, colours.shape, rectangles),
            f'<path d="M{_LEFT + 30} {top + _BOX // 2}H{_RIGHT - 30}m-8-6l8 6-8 6" fill="none" stroke="currentColor"/>',
        ]
        notes = [f"as {rows:,} rows of {columns:,}"] if len(self._shape) > 2 else []
        [number], [address] = self._origins.at(np.zeros(1, np.int64))
        notes += [f"starts at {list(_index(int(address), self._origins.sources[number]))}"] if address else []
        notes += ["sampled"] if colours.size < rows * columns else []
        for line, note in enumerate(notes, 1):
            self.parts.append(_text(_RIGHT, top + _BOX + line * _LINE, note, _WIDTH - _RIGHT, 'opacity=".7"'))
        for hue, family in enumerate(self._families):
            self._family(hue, family, rows)
        others = int((self._hues == _OTHER).sum())
        for grey, label in {_OTHER: f"{others:,} more sources", **_SOURCELESS}.items():
            if others if grey == _OTHER else grey in rectangles:
                self._source(label, np.array([[grey]]), _LINE)
        self.bottom = max(self.bottom, top + _BOX + len(notes) * _LINE) + _LINE

    def irregular_dimensions(self) -> Iterator[tuple[int, list[tuple[int, Shape]]]]:
        """Those whose first elements are no plain run of one source, with the source and index of each element."""
        for dimension, stride in enumerate(row_major(self._shape, torch.uint8).strides):
            numbers, addresses = self._origins.at(np.arange(min(self._shape[dimension], _CLOSE_UP_LENGTH)) * stride)
            origins = [
                (number, _index(address, self._origins.sources[number]) if number >= 0 else ())
                for number, address in zip(numbers.tolist(), addresses.tolist())
            ]
            if not all(_follows(*pair) for pair in pairwise(origins)):
                yield dimension, origins

    def close_up(self, dimension: int, origins: Sequence[tuple[int, Shape]]) -> None:
        """Origins stand in their own order on the left, so lines cross where the conversion reorders."""
        size = self._shape[dimension]
        self.heading(f"along dimension {dimension}" + f", the first {len(origins)} of {size:,}" * (len(origins) < size))
        top = y = self.bottom - _LINE // 2
        ordered, ends = sorted(set(origins)), {}
        hues = [int(self._hues[number]) for number, _ in ordered]
        for place, (origin, hue) in enumerate(zip(ordered, hues)):
            y += 4 * (place > 0 and not _follows(ordered[place - 1], origin))
            # The shades spread over the few elements shown, which are all of one shade in the overview.
            shade = (2 * hues[:place].count(hue) + 1) * _SHADES // (2 * hues.count(hue))
            colour = _colour(hue if hue < 0 else (hue * _SHADES + shade) * _DRIFTS + 1)
            ends[origin] = y, colour
            number, index = origin
            label = f"{self._names[number]}{list(index)}" if number >= 0 else _SOURCELESS[number]
            self.parts += [
                _chip(_LEFT - _CHIP, y, colour),
                _text(_LEFT - _CHIP - 6, y + 10, label, _LEFT - _CHIP - 10, 'text-anchor="end"'),
            ]
            y += _LINE
        middle, pitch = (_LEFT + _RIGHT) // 2, max(_LINE, (y - top - _LINE) // (len(origins) - 1))
        for place, origin in enumerate(origins):
            (start, colour), end = ends[origin], top + place * pitch
            label = f"result{[place * (axis == dimension) for axis in range(len(self._shape))]}"
            self.parts += [
                f'<path d="M{_LEFT} {start + 6}C{middle} {start + 6} {middle} {end + 6} {_RIGHT} {end + 6}" '
                f'fill="none" stroke="{colour}" stroke-width="2"/>',
                _chip(_RIGHT, end, colour),
                _text(_RIGHT + _CHIP + 6, end + 10, label, _WIDTH - _RIGHT - _CHIP - 8),
            ]
        self.bottom = max(y, top + len(origins) * pitch) + _LINE

    def _colours(self, addresses: Addresses) -> Addresses:
        numbers, within = self._origins.at(addresses)
        rows, columns = self._matrices[numbers].T
        down = (self._places[numbers] + (within // columns + 0.5) / rows) / self._counts[numbers]
        hues = self._hues[numbers]
        return np.where(hues < 0, hues, _codes(hues, down, (within % columns + 0.5) / columns))

    def _family(self, hue: int, family: Family, result_rows: int) -> None:
        shapes = {self._origins.sources[member].shape for member in family.members}
        count = f" \N{MULTIPLICATION SIGN} {len(family.members):,}" if len(family.members) > 1 else ""
        label = family.name + (f" {list(*shapes)}" if len(shapes) == 1 else "") + count
        rows, columns = sum(self._matrices[family.members, 0].tolist()), int(self._matrices[family.members, 1].max())
        down, across = ((np.arange(cells) + 0.5) / cells for cells in (min(rows, _SHADES), min(columns, _DRIFTS)))
        tallest = _BOX if len(self._families) == 1 else _BOX * 2 // 3 if len(self._families) <= 3 else _BOX // 4
        self._source(label, _codes(hue, down[:, None], across), min(max(_BOX * rows // result_rows, _LINE), tallest))

    def _source(self, label: str, colours: Addresses, height: int) -> None:
        top = self.bottom + _LINE
        self.parts += [
            _text(_LEFT, top - 4, label, _LEFT - 4, 'text-anchor="end"'),
            _box(_LEFT - _BOX, top, _BOX, height, colours.shape, _rectangles(colours)),
        ]
        self.bottom = top + height + 8


def _operations(blocks: Sequence[Block]) -> list[str]:
    expressions = {(expression, len(sources)): None for _, sources, expression in blocks}
    names = {step.operation.name: None for expression in islice(expressions, 64) for step in flatten(*expression)}
    return [name for name in names if name != "constant"]


def _without_common_prefix(names: list[str]) -> list[str]:
    """Each name keeps its last two parts at least, and a number keeps the word before it."""
    parts = [name.split(".") for name in names]
    common = len(list(takewhile(lambda column: len(set(column)) == 1, zip(*[own[:-2] for own in parts]))))
    while common and any(own[common].isdigit() for own in parts):
        common -= 1
    return [".".join(own[common:]) for own in parts]


def _families(names: Sequence[str]) -> list[Family]:
    """One for each source while the hues last. Beyond that, names that differ only in numbers share one."""
    if len(names) <= len(_HUES):
        return [Family(name, [number]) for number, name in enumerate(names)]
    patterns: dict[str, list[int]] = {}
    for number, name in enumerate(names):
        patterns.setdefault(re.sub(r"(?<![^._])[0-9]+(?![^._])", "*", name), []).append(number)
    families = islice(patterns.items(), len(_HUES))
    return [Family(pattern if len(members) > 1 else names[members[0]], members) for pattern, members in families]


def _matrix(shape: Shape) -> tuple[int, int]:
    """Rows and columns. A vector stands upright, like the rows of the weight that it goes with."""
    return (prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (prod(shape), 1)


def _index(address: int, source: Origin) -> Shape:
    strides = row_major(source.shape, torch.uint8).strides
    return tuple([address // stride % size for size, stride in zip(source.shape, strides)])


def _follows(origin: tuple[int, Shape], following: tuple[int, Shape]) -> bool:
    steps = [after - before for before, after in zip(origin[1], following[1]) if after != before]
    return origin[0] == following[0] and (steps == [1] or origin[0] < 0)


def _samples(length: int, resolution: int) -> Addresses:
    """A rising index for each cell. Even spacing could hit only even rows, and so hide an interleave: sample `k` is
    congruent to `k` instead, modulo as many small periods as fit in a cell."""
    cells = length if length < 2 * resolution else resolution
    period = max(period for period in (1, 2, 4, 12) if period <= length // cells)
    starts = np.array([cell * length // cells for cell in range(cells)])
    samples: Addresses = starts + (np.arange(cells) - starts) % period
    return samples


def _codes(hue: Addresses | int, down: np.ndarray, across: np.ndarray) -> Addresses:
    """The colours at fractions of the way down and across a family."""
    shade = np.minimum(down * _SHADES, _SHADES - 1).astype(np.int64)
    drift = np.minimum(across * _DRIFTS, _DRIFTS - 1).astype(np.int64)
    codes: Addresses = (hue * _SHADES + shade) * _DRIFTS + drift
    return codes


@cache
def _colour(code: int) -> str:
    if code < 0:
        return _GREYS[code]
    hue, shade, drift = code // (_SHADES * _DRIFTS), code // _DRIFTS % _SHADES, code % _DRIFTS
    # Neither end comes near white or black, which pages use.
    channels = hls_to_rgb((_HUES[hue] + 7 * (drift - 1.5)) / 360, 0.80 - 0.48 * shade / (_SHADES - 1), 0.75)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def _blurs(colours: Addresses) -> bool:
    """Whether hues alternate so finely that the eye would mix them to grey."""
    hues = colours // (_SHADES * _DRIFTS)
    return any(np.count_nonzero(np.diff(hues, axis=axis), axis=axis).max() > _MOST_STRIPES for axis in (0, 1))


def _rectangles(colours: Addresses) -> dict[int, list[str]]:
    """Paths by colour. Equal neighbours in a row merge, and so do equal rows."""
    rectangles: dict[int, list[str]] = {}
    tops = [0, *(1 + np.flatnonzero((colours[1:] != colours[:-1]).any(axis=1))).tolist(), len(colours)]
    for top, bottom in pairwise(tops):
        left = 0
        for code, run in groupby(colours[top].tolist()):
            width = len(list(run))
            rectangles.setdefault(code, []).append(f"M{left} {top}h{width}v{bottom - top}H{left}")
            left += width
    return rectangles


def _box(x: int, y: int, width: int, height: int, cells: Shape, rectangles: dict[int, list[str]]) -> str:
    paths = "".join(f'<path fill="{_colour(code)}" d="{"".join(own)}"/>' for code, own in rectangles.items())
    scale = f"scale({width / cells[1]:.5g} {height / cells[0]:.5g})"
    return (
        f'<g transform="translate({x} {y}) {scale}" shape-rendering="crispEdges">{paths}</g>'
        f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="none" stroke="currentColor" opacity=".4"/>'
    )


def _chip(x: int, y: int, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{_CHIP}" height="{_LINE - 2}" fill="{colour}"/>'


def _text(x: int, y: int, text: str, room: int, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{_safe(_shortened(text, int(room / _LETTER)))}</text>'


def _shortened(text: str, length: int) -> str:
    """The ends of a name tell it from others best."""
    return (
        text if len(text) <= length else f"{text[: length // 3]}\N{HORIZONTAL ELLIPSIS}{text[-(length // 3 * 2 - 1) :]}"
    )


def _safe(text: str) -> str:
    """XML has no way to spell most control characters."""
    return escape("".join(letter if letter.isprintable() else "\N{REPLACEMENT CHARACTER}" for letter in text))
