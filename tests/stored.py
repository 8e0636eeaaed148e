"""Checkpoints written by hand, and checks of what opening them gives."""

import json
from collections.abc import Mapping
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import regiontensor as rt


def numbered(*shape: int, dtype: torch.dtype = torch.float32, start: int = 0) -> torch.Tensor:
    return torch.arange(start, start + torch.Size(shape).numel()).reshape(shape).to(dtype)


def bits(tensor: torch.Tensor) -> bytes:
    dense = tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return bytes(dense.untyped_storage().tolist()) if dense.numel() < 2 else dense.view(torch.uint8).numpy().tobytes()


def assert_same(found: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> None:
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].shape, found[name].dtype) == (tensor.shape, tensor.dtype), name
        assert bits(found[name]) == bits(tensor), name


def assert_holds(path: Path | str, expected: Mapping[str, torch.Tensor]) -> None:
    assert_same(rt.load(rt.open_checkpoint(path)), expected)


def assert_refused(path: Path | str, *words: str) -> None:
    with pytest.raises(rt.CheckpointError) as caught:
        rt.open_checkpoint(path)
    for word in words:
        assert word in str(caught.value)


def entry(dtype: str, shape: list[int], start: int, stop: int) -> dict[str, object]:
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def write_raw(path: Path, header: object, data: bytes = b"") -> Path:
    """A safetensors file with exactly this header, given as bytes or as a value."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def write_index(directory: Path, weight_map: object, name: str = "model.safetensors.index.json") -> Path:
    (directory / name).write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}, indent=2))
    return directory / name


def write_shards(directory: Path, *shards: dict[str, torch.Tensor], index: bool = True) -> dict[str, torch.Tensor]:
    """Saves them under the standard names, and returns all their tensors."""
    directory.mkdir(exist_ok=True)
    files = {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}
    for file, shard in files.items():
        save_file(shard, directory / file)
    if index:
        write_index(directory, {name: file for file, shard in files.items() for name in shard})
    return {name: tensor for shard in shards for name, tensor in shard.items()}
