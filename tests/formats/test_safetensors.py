import gzip
import json
import os
import pickle
import tracemalloc

import pytest
import torch
from safetensors.torch import load_file, save_file
from stored import assert_holds, assert_refused, assert_same, bits, entry, numbered, write_raw

import regiontensor as rt
from regiontensor.formats.dtypes import DTYPES


def test_every_dtype_is_read_in_the_official_order_and_written_back(tmp_path):
    tensors = {
        name: (numbered(3, 8, dtype=torch.uint8) % (2 if name == "BOOL" else 100)).view(dtype)
        for name, dtype in DTYPES.items()
    }
    assert {"F4", "F8_E8M0"} <= tensors.keys()
    save_file(tensors, tmp_path / "model.safetensors")
    checkpoint = rt.open_checkpoint(tmp_path)
    assert list(checkpoint) == list(load_file(tmp_path / "model.safetensors"))
    assert_same(rt.load(checkpoint), tensors)
    rt.save_checkpoint(checkpoint, tmp_path / "out")
    assert_same(load_file(tmp_path / "out/model.safetensors"), tensors)


@pytest.mark.parametrize("padding", range(8))
def test_unaligned_header_and_data(tmp_path, padding):
    tensors = {"flag": numbered(1, dtype=torch.uint8, start=7), "weight": numbered(2, 3)}
    header = json.dumps({"weight": entry("F32", [2, 3], 1, 25), "flag": entry("U8", [1], 0, 1)}) + " " * padding
    path = write_raw(tmp_path / "odd.safetensors", header.encode(), b"".join(map(bits, tensors.values())))
    assert_holds(path, tensors)
    assert torch.equal(rt.open_checkpoint(path)["weight"].t()[1:].materialize(), tensors["weight"].t()[1:])


@pytest.mark.parametrize("tensors", [{}, {"scalar": torch.tensor(2.5), "a": numbered(0, 3), "b": numbered(2, 0)}])
def test_scalars_empty_tensors_and_empty_files(tmp_path, tensors):
    save_file(tensors, tmp_path / "model.safetensors")
    assert_holds(tmp_path, tensors)


@pytest.mark.parametrize("metadata", [None, {"dtype": "bf16", "shape": '"{', "epoch": 3}])
def test_quotes_extra_fields_and_any_metadata(tmp_path, metadata):
    header = {'a "b" é': {**entry("U8", [1], 0, 1), "note": "x"}, "__metadata__": metadata}
    assert_holds(write_raw(tmp_path / "weights.bin", header, b"\1"), {'a "b" é': torch.ones(1, dtype=torch.uint8)})


@pytest.mark.parametrize(("dtype", "shape"), [("F6_E2M3", [4]), ("F2_FUTURE", [12]), ("F4", [2, 3])])
def test_a_dtype_that_torch_lacks_fails_only_when_used(tmp_path, dtype, shape):
    header = {"exotic": entry(dtype, shape, 0, 3), "plain": entry("U8", [1], 3, 4)}
    checkpoint = rt.open_checkpoint(write_raw(tmp_path / "model.safetensors", header, b"abc\5"))
    assert checkpoint["plain"].materialize().tolist() == [5]
    with pytest.raises(rt.CheckpointError, match=rf"'exotic' in .*model\.safetensors .*{dtype}"):
        rt.load(checkpoint)


ONE = json.dumps(entry("U8", [4], 0, 4))
MALFORMED = {
    "overlap": ({"a": entry("U8", [3], 0, 3), "b": entry("U8", [2], 2, 4)}, "'b' overlaps"),
    "shared range": ({"a": entry("U8", [4], 0, 4), "b": entry("U8", [4], 0, 4)}, "'b' overlaps"),
    "hole": ({"a": entry("U8", [1], 0, 1), "b": entry("U8", [2], 2, 4)}, "'b' follows a hole"),
    "trailing bytes": ({"a": entry("U8", [1], 0, 1)}, "3 bytes follow"),
    "truncated": ({"a": entry("U8", [5], 0, 5)}, "truncated"),
    "wrong size": ({"a": entry("F32", [2], 0, 4)}, "disagrees"),
    "negative sizes": ({"a": entry("U8", [-2, -2], 0, 4)}, "natural number"),
    "fractional size": ({"a": entry("U8", [4.0], 0, 4)}, "Expected `int`"),
    "overflow": ({"a": entry("U8", [0, 2**40, 2**40], 0, 0)}, "too large"),
    "too many dimensions": ({"a": entry("U8", [1] * 65 + [4], 0, 4)}, "limit of 64"),
    "half a byte": ({"a": entry("F4", [9], 0, 4)}, "whole bytes"),
    "duplicate name": (f'{{"a":{ONE},"a":{ONE}}}'.encode(), "duplicate key 'a'"),
    "duplicate by escape": (f'{{"a":{ONE},"\\u0061":{ONE}}}'.encode(), "duplicate key 'a'"),
    "duplicate field": (f'{{"a":{{"dtype":"I8",{ONE[1:]}}}'.encode(), "duplicate key 'dtype'"),
    "deep nesting": (b'{"a":' + b"[" * 10**6, "nested too deeply"),
    "not an object": (b"[]", "not a JSON object"),
    "not UTF-8": (b'{"\xff":' + ONE.encode() + b"}", "malformed"),
    "no header": (b"", "malformed"),
}


@pytest.mark.parametrize(("header", "cause"), MALFORMED.values(), ids=MALFORMED)
def test_malformed_headers(tmp_path, header, cause):
    assert_refused(write_raw(tmp_path / "bad.safetensors", header, b"abcd"), "bad.safetensors", cause, "again")


@pytest.mark.parametrize(("length", "cause"), [(10**8 + 1, "limit of 100 MB"), (10**8, "not a JSON object")])
def test_a_huge_header_is_refused_unread(tmp_path, length, cause):
    path = tmp_path / "huge.safetensors"
    path.write_bytes(length.to_bytes(8, "little"))
    os.truncate(path, length + 8)
    rt.open_checkpoint(write_raw(tmp_path / "imports.safetensors", {}))
    tracemalloc.start()
    try:
        assert_refused(path, "huge.safetensors", cause)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html></html>", "web page"),
        (b"", "truncated"),
        (b"\x40\0\0\0\0\0\0\0{", "truncated"),
        (b"GGUF\3\0\0\0 and so on", "is a GGUF file"),
        (gzip.compress(b"weights", mtime=1), "compressed with gzip"),
        (pickle.dumps({"weight": [1.0]}), "plain pickle"),
        (b"any other text", "not a checkpoint"),
    ],
)
def test_files_that_are_something_else(tmp_path, contents, cause):
    (tmp_path / "model.safetensors").write_bytes(contents)
    assert_refused(tmp_path, "model.safetensors", cause)


@pytest.mark.parametrize("change", ["cut", "replaced", "rewritten", "removed"])
def test_a_source_that_changes_after_opening(tmp_path, change):
    path = tmp_path / "model.safetensors"
    save_file({"weight": numbered(512, 512)}, path)
    save_file({"weight": numbered(512, 512, start=1)}, tmp_path / "new")
    os.utime(path, (0, 0))
    weight = rt.open_checkpoint(path)["weight"]
    {
        "cut": lambda: os.truncate(path, 1000),
        "replaced": lambda: os.replace(tmp_path / "new", path),
        "rewritten": lambda: path.write_bytes((tmp_path / "new").read_bytes()),
        "removed": path.unlink,
    }[change]()
    for tensor in (weight, weight[:, :8], weight.half()):
        with pytest.raises(rt.CheckpointError, match=r"model\.safetensors was changed"):
            tensor.materialize()
