"""The results as a Markdown table and as a chart."""

from html import escape
from math import log2
from typing import NamedTuple

from benchmarks.cases import FLOOR, HUGE, OURS
from regiontensor.units import size_text

HEADER = "| Case | Contender | Time | Times ours | Peak memory | Read |\n|---|---|--:|--:|--:|--:|"
_WIN, _LOSS = "#2a7ab0", "#d1622b"


class Figures(NamedTuple):
    seconds: float
    memory: int
    read: int | None


def rows(title, results):
    lines = []
    for who, (seconds, memory, read) in results.items():
        time = f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"
        ratio = "" if who == OURS else f"{seconds / results[OURS].seconds:.2f}"
        sizes = [size_text(size) if size else "" for size in (memory, read)]
        lines.append("| " + " | ".join([title if who == OURS else "", who, time, ratio, *sizes]) + " |")
    return "\n".join(lines)


def _ratio(figures, huge_pages):
    """The time of the fastest peer that has huge pages, or of those that do not, over ours."""
    times = [
        each.seconds for who, each in figures.items() if who not in (OURS, FLOOR) and who.endswith(HUGE) == huge_pages
    ]
    return min(times) / figures[OURS].seconds if times else None


def _bar(x, y, length, colour):
    return f'<path d="M{x} {y}h{length:.1f}v13H{x}z" fill="{colour}"/>'


def _marker(x, y):
    return f'<path d="M{x:.1f} {y + 1}l5.5 5.5l-5.5 5.5l-5.5 -5.5z" fill="#fff" stroke="#111" stroke-width="1.5"/>'


def _text(x, y, text, anchor="start", style=""):
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}"{style}>{escape(text)}</text>'


def chart(results):
    """For each case a bar and a marker, on a scale of doublings, with their figures in columns on the right."""
    line, top, origin, doubling, powers = 20, 88, 400, 60, range(-2, 5)
    bar_column, marker_column = 700, 760

    def offset(ratio):
        return max(min(log2(ratio), powers[-1] + 0.2), powers[0] - 0.2) * doubling

    parts = [
        _text(390, 18, "Time of the fastest peer over ours", "middle", ' font-weight="bold"'),
        _bar(60, 33, 12, _LOSS),
        _bar(72, 33, 24, _WIN),
        _text(104, 44, "Peers with torch's default settings"),
        _marker(380, 33),
        _text(392, 44, "Peers with huge pages, where one was run"),
        _bar(bar_column - 24, top - 21, 24, _WIN),
        _marker(marker_column - 12, top - 21),
    ]
    for power in powers:
        x = origin + power * doubling
        parts.append(f'<path d="M{x} {top - 4}v{line * len(results)}" stroke="{"#ddd" if power else "#555"}"/>')
        parts.append(_text(x, top - 10, f"{2.0**power:g}x", "middle", ' fill="#555"'))
    for index, (title, figures) in enumerate(results.items()):
        y, plain, huge = top + index * line, _ratio(figures, False), _ratio(figures, True)
        parts.append(_text(255, y + 11, title, "end"))
        parts.append(_bar(origin, y, offset(plain), _WIN if plain >= 1 else _LOSS))
        parts.append(_text(bar_column, y + 11, f"{plain:.2f}x", "end"))
        if huge:
            parts += [_marker(origin + offset(huge), y), _text(marker_column, y + 11, f"{huge:.2f}x", "end")]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 780 {top + 8 + line * len(results)}" '
        'font-family="sans-serif" font-size="12">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
