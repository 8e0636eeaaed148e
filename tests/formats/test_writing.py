"""The layout of saved files, checked against the safetensors package."""

import json
import math

import pytest
import safetensors.torch
import torch

from regiontensor.errors import CheckpointError
from regiontensor.formats import writing
from regiontensor.formats.dtypes import NAMES
from regiontensor.formats.writing import Description, index_of, lay_out, parse_size


def describe(tensors):
    return [Description(name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()]


def of_sizes(*sizes):
    return [Description(f"t{number}", (size,), torch.uint8) for number, size in enumerate(sizes)]


def raw(tensor):
    return bytes(tensor.reshape(-1).view(torch.uint8).tolist())


def filled(shard, tensors):
    data = bytearray(shard.header.ljust(shard.size, b"\0"))
    for name, position in shard.positions.items():
        data[position : position + tensors[name].nbytes] = raw(tensors[name])
    return bytes(data)


def numbered(shape, dtype):
    numbers = torch.arange(math.prod(shape) * dtype.itemsize) % (2 if dtype == torch.bool else 251)
    return numbers.to(torch.uint8).view(dtype).reshape(shape)


def test_safetensors_reads_every_dtype_and_each_tensor_is_aligned(tmp_path):
    tensors = {name: numbered((3, 5), dtype) for dtype, name in NAMES.items()}
    tensors |= {
        "scalar": torch.tensor(1.5),
        "empty": torch.ones(0, 4),
        'é "\\\n\0 😀': torch.ones(1),
        "": torch.ones(2),
    }
    [shard] = lay_out(describe(tensors), "5GB")
    (tmp_path / shard.name).write_bytes(filled(shard, tensors))
    loaded = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert set(describe(loaded)) == set(describe(tensors))
    for name, tensor in tensors.items():
        assert raw(loaded[name]) == raw(tensor)
        assert shard.positions[name] % tensor.itemsize == 0


def test_bytes_equal_the_official_writers_for_sorted_names():
    dtypes = {"a": torch.int8, "b": torch.float32, "c": torch.bfloat16, "d": torch.float32, "e": torch.int64}
    tensors = {name: numbered((3, 1), dtype) for name, dtype in dtypes.items()}
    [shard] = lay_out(describe(tensors), "5GB")
    assert filled(shard, tensors) == safetensors.torch.save(tensors, {"format": "pt"})


def test_order_is_kept_within_a_width():
    dtypes = {"z": torch.float16, "y": torch.float32, "x": torch.bfloat16, "w": torch.int32, "v": torch.float16}
    [shard] = lay_out([Description(name, (2,), dtype) for name, dtype in dtypes.items()], "5GB")
    assert sorted(shard.positions, key=shard.positions.get) == ["y", "w", "z", "x", "v"]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((), [[]]),
        ((4, 6), [[4, 6]]),
        ((4, 6, 1), [[4, 6], [1]]),
        ((99,), [[99]]),
        ((0, 99, 0), [[0, 99, 0]]),
        ((1, 99, 1, 2), [[1], [99], [1, 2]]),
    ],
)
def test_shards_fill_in_order(sizes, expected):
    shards = lay_out(of_sizes(*sizes), 10)
    assert [[sizes[int(name[1:])] for name in shard.positions] for shard in shards] == expected


def test_index_is_as_hugging_face_writes_it():
    first, second = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
    expected = {"metadata": {"total_size": 17}, "weight_map": {"t0": first, "t1": first, "t2": second}}
    assert index_of(lay_out(of_sizes(4, 6, 7), 10)).decode() == json.dumps(expected, indent=2) + "\n"


def test_a_full_header_starts_a_new_shard(monkeypatch):
    monkeypatch.setattr(writing, "HEADER_LIMIT", 1000)
    shards = lay_out(of_sizes(*[1] * 100), "5GB")
    assert all(len(shard.header) - 8 <= 1000 for shard in shards)
    assert [name for shard in shards for name in shard.positions] == [f"t{number}" for number in range(100)]
    with pytest.raises(CheckpointError, match="too long"):
        lay_out([Description("n" * 1000, (), torch.uint8)], "5GB")


@pytest.mark.parametrize(
    ("description", "message"),
    [
        (Description("w", (2,), torch.complex128), "'w': safetensors has no torch.complex128"),
        (Description("w", (), torch.float4_e2m1fn_x2), "'w': safetensors has no 0-d"),
        (Description("__metadata__", (2,), torch.uint8), "reserves"),
        (Description(7, (2,), torch.uint8), "key 7: .* strings"),
        (Description("\ud800", (2,), torch.uint8), "Unicode"),
    ],
)
def test_what_safetensors_cannot_hold_is_refused(description, message):
    with pytest.raises(CheckpointError, match=message):
        lay_out([description], "5GB")


@pytest.mark.parametrize(
    ("size", "count"),
    [(7, 7), (5e9, 5 * 10**9), ("5GB", 5 * 10**9), ("500MiB", 500 * 2**20), (" 4.1 gb", 41 * 10**8), ("12", 12)],
)
def test_sizes(size, count):
    assert parse_size(size) == count


@pytest.mark.parametrize("size", [0, -1, True, None, "", "GB", "5G", "0MB", "-1GB", "5GBs", math.inf])
def test_what_is_not_a_size_is_refused(size):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(size)
