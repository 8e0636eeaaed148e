"""`regiontensor plan`: a dry run."""

from argparse import Namespace
from collections.abc import Hashable, Mapping
from html import escape
from pathlib import Path

import torch

from regiontensor.api.load import fresh_outputs
from regiontensor.cli.companions import surroundings
from regiontensor.cli.conversion import trace
from regiontensor.cli.listings import fold, listing, total
from regiontensor.io.output import OutputFile
from regiontensor.planning.destinations import FileRange
from regiontensor.regions.expressions import flatten
from regiontensor.regions.rows import Rows
from regiontensor.runtime.plan import Plan
from regiontensor.trace.picture import picture
from regiontensor.trace.wrapping import value_of
from regiontensor.units import counted, size_text

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>regiontensor plan</title>
<style>
:root { color-scheme: light dark }
body { font-family: system-ui, sans-serif; max-width: 50em; margin: 2em auto; padding: 0 1em }
section { border-top: 1px solid #8886; padding: .5em 0 1em }
h2 { font: bold 1em/1.5 ui-monospace, monospace; overflow-wrap: anywhere }
pre { white-space: pre-wrap }
</style>
<h1>Plan</h1>
"""


def run(options: Namespace) -> int:
    conversion = trace(options, surroundings(options.source).companions)
    tensors, part = conversion.tensors, ""
    if options.shard:
        rank, rank_count = options.shard
        tensors = {name: _shard(tensor, rank, rank_count) for name, tensor in tensors.items()}
        part = f" on rank {rank} of {rank_count}"
    explanation = Plan(fresh_outputs(tensors)).explain()
    saving = [] if options.shard else [_describe_save(tensors)]
    summary = "\n".join([f"gives {total(tensors.values())}{part}", explanation, *saving, *conversion.remarks()])
    print(f"{listing(tensors)}\n\n{summary}")
    if options.html:
        sections = _sections(tensors)
        page = f"{_HEAD}<pre>{escape(summary)}</pre>\n{''.join(sections)}</html>\n"
        Path(options.html).expanduser().write_text(page, encoding="utf-8")
        print(f"drew {counted(len(sections), 'layout')} in {options.html}")
    return 0


def _describe_save(tensors: Mapping[str, torch.Tensor]) -> str:
    file, outputs, size = OutputFile("", 0, b"", False, set()), [], 0  # never opened
    for name, tensor in tensors.items():
        outputs.append((name, value := value_of(tensor, name), FileRange(file, size)))
        size += value.nbytes
    plan = Plan(outputs)
    return (
        f"convert would read {size_text(plan.bytes_read)}, write {size_text(size)} "
        f"and hold at most {size_text(plan.peak_memory)}"
    )


def _shard(tensor: torch.Tensor, rank: int, rank_count: int) -> torch.Tensor:
    """As DTensor's `Shard(0)` cuts: the last ranks may get less, or nothing. Every rank holds a scalar."""
    if not tensor.ndim:
        return tensor
    rows = -(-tensor.shape[0] // rank_count)
    return tensor[rank * rows : (rank + 1) * rows]


def _sections(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    layouts = {name: _layout(tensor) for name, tensor in tensors.items()}
    alike: dict[Hashable, tuple[str, list[str]]] = {}
    for label, names in fold(layouts).items():
        alike.setdefault(layouts[names[0]], (names[0], []))[1].append(escape(label))
    return [
        f"<section><h2>{'<br>'.join(labels)}</h2>\n{picture(tensors[example])}</section>\n"
        for example, labels in alike.values()
    ]


def _layout(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are made in the same way from sources that differ only in their layer or expert."""
    value = value_of(tensor)
    blocks, names = [], {}
    for nest, sources, expression in value.blocks:
        tables = tuple([source.origin.starts.tobytes() for source in sources if isinstance(source.origin, Rows)])
        operations = tuple([(repr(operation), inputs) for operation, inputs in flatten(expression, len(sources))])
        blocks.append((nest, tuple([(source.shape, source.dtype) for source in sources]), tables, operations))
        names.update({(len(blocks), read): source.name for read, source in enumerate(sources)})
    # Two layers that take gate and up in opposite orders must not pass for one layout.
    order = {name: place for place, name in enumerate(sorted(set(names.values())))}
    return value.shape, value.dtype, tuple(blocks), tuple([order[name] for name in names.values()])
