"""Small weights to save, and ways to read what a save left."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file

import regiontensor as rt

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs links, modes or resource limits")

INDEX = "model.safetensors.index.json"
SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]


def weights(start=0):
    """Three tensors of 48 bytes."""
    return {name: torch.arange(12.0).reshape(3, 4) + start + 100 * number for number, name in enumerate("abc")}


def bits(tensors):
    return {
        name: (tensor.dtype, tensor.shape, tensor.reshape(-1).contiguous().view(torch.uint8).tolist())
        for name, tensor in tensors.items()
    }


def saved(directory):
    """The checkpoint as we read it, after checking that the safetensors package reads the same."""
    ours = bits(rt.load(rt.open_checkpoint(directory)))
    files = {"model.safetensors"}
    if (directory / INDEX).exists():
        files = set(json.loads((directory / INDEX).read_text())["weight_map"].values())
    assert ours == bits({name: tensor for file in files for name, tensor in load_file(directory / file).items()})
    return ours


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def convert(tensors):
    return {
        "copied": tensors["a"],
        "fused": torch.cat([tensors["b"], tensors["c"]], 1).t(),
        "cast": (tensors["a"] * 0.5).bfloat16(),
        "product": tensors["a"] @ tensors["b"].t(),
        "real": torch.arange(6).reshape(2, 3).t(),
        "parameter": torch.nn.Parameter(torch.ones(3)),
        "expanded": torch.tensor([1, 2], dtype=torch.int8).expand(3, 2),
        "scalar": tensors["c"][1, 2],
        "empty": tensors["c"][:0],
    }
