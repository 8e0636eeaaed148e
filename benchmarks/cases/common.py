"""What contenders set up alike, outside the timing."""

import json
import os

import torch
from safetensors.torch import load_file

from benchmarks import conversions

CORES = len(os.sched_getaffinity(0))


def files_of(path):
    return sorted(map(str, path.glob("*.safetensors")))


def output_of(path):
    """A directory that is empty at the start of the timed part."""
    output = path.with_name("output")
    output.mkdir(exist_ok=True)
    return output


def load_files(path, **options):
    return {name: tensor for file in files_of(path) for name, tensor in load_file(file, **options).items()}


def shapes_of(tensors):
    """What can be compared of tensors that have no values."""
    return {name: torch.tensor(tensor.shape) for name, tensor in tensors.items()}


def stored_shapes(path):
    """The stored tensors on the meta device. Only headers are read."""
    tensors = {}
    for file in files_of(path):
        with open(file, "rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        header.pop("__metadata__")
        for name, entry in header.items():
            assert entry["dtype"] == "BF16"
            tensors[name] = torch.empty(entry["shape"], dtype=torch.bfloat16, device="meta")
    return tensors


def destinations(path):
    """Tensors in the converted layout whose memory exists already."""
    shapes = conversions.stack_experts(stored_shapes(path))
    return {name: torch.ones(tensor.shape, dtype=tensor.dtype) for name, tensor in shapes.items()}


def allocated_model(path):
    model = torch.nn.Module()
    for name, tensor in destinations(path).items():
        *parents, leaf = name.split(".")
        module = model
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, torch.nn.Module())
            module = getattr(module, parent)
        module.register_parameter(leaf, torch.nn.Parameter(tensor))
    return model


def expert_names():
    """The names and shapes of DeepSeek-V3's 44,544 routed expert matrices, and of their routers."""
    parts = {"gate": (2048, 7168), "up": (2048, 7168), "down": (7168, 2048)}
    shapes = {}
    for layer in range(58):
        shapes[f"layers.{layer}.mlp.gate.weight"] = (256, 7168)
        for expert in range(256):
            shapes |= {f"layers.{layer}.mlp.experts.{expert}.{part}_proj.weight": parts[part] for part in parts}
    return shapes
