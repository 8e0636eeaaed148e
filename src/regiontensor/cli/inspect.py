"""`regiontensor inspect`: what a checkpoint holds, from its headers."""

import json
from argparse import Namespace

import torch

from regiontensor.cli.listings import dtype_name, listing, printable, shortened, source_remarks, total
from regiontensor.formats.checkpoint import read_checkpoint
from regiontensor.formats.writing import DEFAULT_METADATA
from regiontensor.regions.sources import Source, Unreadable
from regiontensor.units import counted


def run(options: Namespace) -> int:
    sources = read_checkpoint(options.source)
    tensors, files = {}, {}
    for name, source in sources.items():
        layout = sources.layout(name)
        tensors[name] = torch.empty(layout.shape, dtype=layout.dtype, device="meta")
        files[name] = _files(source)
    unreadable = {name: s.origin.reason for name, s in sources.items() if isinstance(s.origin, Unreadable)}
    distinct = sorted({file for held in files.values() for file in held})
    if options.json:
        entries = {
            name: {
                "shape": tensor.shape,
                "dtype": dtype_name(tensor.dtype),
                "bytes": tensor.nbytes,
                "files": files[name],
            }
            | ({"unreadable": unreadable[name]} if name in unreadable else {})
            for name, tensor in tensors.items()
        }
        nbytes = sum(tensor.nbytes for tensor in tensors.values())
        report = {"bytes": nbytes, "files": distinct, "tensors": entries, "metadata": sources.metadata}
        report |= {"objects": sources.objects} | ({"ranks": sources.rank_count} if sources.rank_count else {})
        print(json.dumps(report))
        return 0
    print(listing(tensors, files))
    elements = sum(tensor.numel() for tensor in tensors.values())
    print(f"\n{total(tensors.values())}, {counted(elements, 'element')}, in {counted(len(distinct), 'file')}")
    if unreadable:
        print(f"{counted(len(unreadable), 'tensor')} cannot be read. {printable(next(iter(unreadable.values())))}")
    if not sources.metadata.items() <= DEFAULT_METADATA.items():
        print(
            "Metadata:", *[f"  {shortened(key)}: {shortened(text)}" for key, text in sources.metadata.items()], sep="\n"
        )
    for line in source_remarks(sources):
        print(line)
    return 0


def _files(source: Source) -> list[str]:
    return sorted({file.base_name for file, _ in source.origin.files(source.shape)})
