"""The results as a Markdown table and as a chart."""

from html import escape
from math import log2
from typing import NamedTuple

from benchmarks.cases import FLOOR, OURS
from regiontensor.units import size_text

HEADER = "| Case | Contender | Time | Times ours | Peak memory | Read |\n|---|---|--:|--:|--:|--:|"


class Figures(NamedTuple):
    seconds: float
    memory: int
    read: int | None


def rows(title, results):
    lines = []
    for who, (seconds, memory, read) in results.items():
        time = f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
        ratio = "" if who == OURS else f"{seconds / results[OURS].seconds:.2f}"
        sizes = [size_text(size) if size else "" for size in (memory, read)]
        lines.append("| " + " | ".join([title if who == OURS else "", who, time, ratio, *sizes]) + " |")
    return "\n".join(lines)


def chart(results):
    """A bar for each case: the time of its fastest peer over ours, on a scale of doublings."""
    line, origin, doubling, widest = 20, 440, 60, 3
    parts = []
    for power in range(-2, widest + 2):
        x = origin + power * doubling
        parts.append(f'<path d="M{x} 44v{line * len(results)}" stroke="{"#ddd" if power else "#555"}"/>')
        parts.append(f'<text x="{x}" y="38" text-anchor="middle" fill="#555">{2.0**power:g}x</text>')
    for index, (title, figures) in enumerate(results.items()):
        best = min(each.seconds for who, each in figures.items() if who not in (OURS, FLOOR))
        ratio, y = best / figures[OURS].seconds, 48 + index * line
        length = max(min(log2(ratio), widest + 1), -widest) * doubling
        colour = "#2a7ab0" if ratio >= 1 else "#d1622b"
        parts.append(f'<text x="250" y="{y + 11}" text-anchor="end">{escape(title)}</text>')
        parts.append(f'<path d="M{origin} {y}h{length:.1f}v13H{origin}z" fill="{colour}"/>')
        parts.append(f'<text x="{origin + max(length, 0) + 5:.1f}" y="{y + 11}">{ratio:.2g}x</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 730 {56 + line * len(results)}" '
        'font-family="sans-serif" font-size="12">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        f'<text x="{origin}" y="18" text-anchor="middle" font-weight="bold">Speed against the fastest peer</text>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
