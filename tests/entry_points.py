"""A checkpoint, a conversion with every kind of block, and each way of loading the result."""

import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from stored import write_index

import regiontensor as rt

ALONE = ["load_into", "remap", "remap by name", "hf", "hf threaded", "hf opened", "dcp", "dcp opened"]
TOGETHER = ["load_into group", "remap group"]


def originals():
    generator = torch.Generator().manual_seed(0)
    shapes = {"gate": (6, 8), "up": (10, 8), "q": (16, 6), "five": (5, 7), "one": (1, 3), "scale": (3, 2)}
    shapes |= {"a": (2, 8), "b": (6, 2), "scalar": (), "none": (0, 4)} | {f"expert.{n}": (4, 6) for n in range(6)}
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return tensors | {"fp8": torch.randn(12, 8, generator=generator).to(torch.float8_e4m3fn)}


def convert(t):
    product = t["gate"] + t["b"] @ t["a"]
    return {
        "cat": torch.cat([t["gate"], t["up"]]),
        "rotary": t["q"].view(2, 2, 4, 6).transpose(1, 2).reshape(16, 6),
        "five": t["five"],
        "one": t["one"],
        "turned": t["up"].t().bfloat16(),
        "interleaved": torch.stack([t["gate"], t["up"][2:8]], 1).flatten(0, 1),
        "stepped": t["q"][1::3].flip(1),
        "experts": torch.stack([t[f"expert.{n}"] for n in range(6)]).transpose(1, 2),
        "dequantised": t["fp8"].float() * t["scale"].repeat_interleave(4, 0).repeat_interleave(4, 1),
        "padded": torch.nn.functional.pad(t["five"], (1, 0, 0, 2), value=3.0),
        "merged": product,
        "merged again": product.softmax(1).t() * t["scalar"],
        "real": torch.arange(35.0).view(7, 5),
        "vector": t["five"].flatten(),
        "scalar": t["scalar"],
        "none": t["none"],
    }


def write(directory, tensors):
    """Both formats. Neighbouring tensors go to different safetensors files."""
    (directory / "hf").mkdir()
    files = {name: f"model-0000{number % 3 + 1}-of-00003.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, directory / "hf" / file)
    write_index(directory / "hf", files)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(tensors, checkpoint_id=directory / "dcp", no_dist=True)
    return directory


def as_leaves(tensors):
    return {name: rt.RegionTensor.leaf(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def blanks(tensors):
    return {name: torch.zeros(tensor.shape, dtype=tensor.dtype) for name, tensor in tensors.items()}


def dcp_load(target, tensors, reader, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(target, storage_reader=reader, planner=rt.RemapLoadPlanner(tensors, **options))


def load(entry, target, directory, convert, **options):
    """Fill `target` with the conversion of the checkpoint that `write` put in `directory`."""
    kind, _, variant = entry.partition(" ")
    path = str(directory / ("dcp" if kind == "dcp" else "hf"))
    tensors = rt.open_checkpoint(path)
    by_name = variant == "by name" or (kind in ("hf", "dcp") and variant != "opened")
    converted = convert(as_leaves(tensors) if by_name else tensors)
    group = dist.group.WORLD if variant == "group" else None
    if kind == "load_into":
        return rt.load_into(target, converted, group=group, **options)
    if kind == "remap":
        reader = rt.RemapStorageReader(path if by_name else None, group=group)
    elif kind == "hf":
        reader = dcp.HuggingFaceStorageReader(path, thread_count=3 if variant == "threaded" else 1)
    else:
        reader = dcp.FileSystemReader(path)
    if isinstance(target, torch.nn.Module):
        target, converted = {"model": target}, {"model": converted}
    return dcp_load(target, converted, reader, **options)
