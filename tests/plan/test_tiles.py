"""The paths that only large tensors take give eager's bits: in memory, in files and in shards, with any buffers."""

from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import regiontensor as rt
from regiontensor.runtime.buffers import Buffers
from regiontensor.runtime.storing import store_transposed
from regiontensor.testing import assert_matches_eager, first_difference, random_tensor

FP8 = torch.float8_e4m3fn
TABLE = torch.linspace(-6, 6, 16).bfloat16()
SHUFFLE = torch.randperm(700, generator=torch.Generator().manual_seed(0))

CONVERSIONS = {
    "transposed": lambda t: t["half"].T,
    "transposed bytes": lambda t: t["codes"].T,
    "transposed floats": lambda t: t["float"].T,
    "transposed even part": lambda t: t["half"][:512, :256].T,
    "transposed odd part": lambda t: t["half"][1:, 3:].T,
    "transposed with steps": lambda t: t["half"][::3, ::2].T,
    "transposed and flipped": lambda t: t["half"].flip(0, 1).T,
    "transposed and cast": lambda t: t["float"].T.half(),
    "transposed plus plain": lambda t: t["half"][:384].T + t["half"][300:684],
    "transposed bools": lambda t: (t["half"] > 0).T,
    "experts transposed": lambda t: t["half"].view(5, 140, 384).transpose(1, 2),
    "axes reversed": lambda t: t["half"].view(20, 35, 384).permute(2, 1, 0),
    "rotary": lambda t: t["half"].view(7, 2, 50, 384).transpose(1, 2).reshape(700, 384),
    "long rows rearranged": lambda t: t["float"].view(7, 2, 50, 384).transpose(1, 2).reshape(700, 384),
    "long rows side by side": lambda t: torch.cat([t["float"][:350], t["float"][350:], t["half"][:350].float()], 1),
    "long rows repeated": lambda t: t["float"].repeat_interleave(2, 0),
    "long rows that overlap": lambda t: t["float"].view(-1).unfold(0, 384, 192),
    "narrow columns": lambda t: t["float"][:, 100:130],
    "wide columns": lambda t: t["float"][:, 2:],
    "interleaved": lambda t: torch.stack([t["half"][:350], t["half"][350:]], -1),
    "interleaved by three": lambda t: torch.stack([t["codes"], t["codes"] >> 1, t["codes"].flip(0)], -1),
    "interleaved by four": lambda t: torch.stack([t["codes"], t["nibbles"], ~t["codes"], t["codes"].flip(1)], -1),
    "interleaved FP8": lambda t: torch.stack([t["codes"], t["nibbles"]], -1).view(FP8),
    "interleaved with zeros": lambda t: torch.stack([torch.zeros_like(t["half"]), t["float"].bfloat16()], -1),
    "interleaved, from the second on": lambda t: torch.stack([t["half"], -t["half"]], -1).flatten()[1:],
    "interleaved beside plain": lambda t: torch.cat([t["half"].repeat_interleave(2, 1), t["half"]], 1),
    "interleaved and transposed": lambda t: torch.stack([t["half"].T, t["half"].flip(0).T], -1),
    "a view that outlives its operand": lambda t: (t["codes"] * 2).view(torch.int8) ^ (t["codes"] * 3 + 1).char(),
    "every other element": lambda t: t["half"][:, 1::2],
    "between halves": lambda t: t["half"].half(),
    "between halves and back": lambda t: t["float"].half().bfloat16(),
    "FP8 widened": lambda t: t["codes"].view(FP8).bfloat16(),
    "FP8 from an odd place": lambda t: t["codes"].view(FP8).flatten()[1:-1].float(),
    "FP8 to an odd place": lambda t: torch.cat([t["float"][0, :1], t["codes"].view(FP8).flatten().float()]),
    "FP8 by blocks": lambda t: t["codes"].view(FP8).float().view(7, 100, 3, 128) * t["float"][:7, None, :3, None],
    "FP8 transposed": lambda t: t["codes"].view(FP8).T.float() * 3,
    "FP8 times FP8": lambda t: t["codes"].view(FP8).float() * t["codes"][:, :1].view(torch.float8_e5m2).float(),
    "nibbles looked up": lambda t: torch.stack([TABLE[(t["codes"] & 15).int()], TABLE[(t["codes"] >> 4).int()]], -1),
    "nibbles scaled": lambda t: torch.ldexp(TABLE[(t["codes"] & 15).int()], t["codes"][:, :1].int() - 127),
    "a table too short for some bytes": lambda t: TABLE[t["nibbles"].int()],
    "shuffled rows": lambda t: t["half"][SHUFFLE],
    "some shuffled rows, twice": lambda t: t["half"][SHUFFLE[:300].repeat(2)],
    "shuffled parts of rows": lambda t: t["half"][SHUFFLE, 10:200],
    "shuffled and cast": lambda t: t["half"][SHUFFLE].float(),
    "one source twice": lambda t: torch.cat([t["half"], t["half"]]),
    "a product": lambda t: t["nibbles"].float() + t["nibbles"][:, :8].float() @ t["nibbles"][:8].float(),
    "a sum": lambda t: t["nibbles"].float().sum(0),
}


@pytest.fixture(scope="module")
def tensors():
    generator, dtypes = np.random.default_rng(0), {"half": torch.bfloat16, "float": torch.float32}
    codes = torch.from_numpy(generator.integers(256, size=(700, 384), dtype=np.uint8))
    floats = {name: random_tensor((700, 384), dtype, generator) for name, dtype in dtypes.items()}
    return floats | {"codes": codes, "nibbles": codes & 15}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64])
def test_transposing_any_remainder(dtype):
    """Vector code has a path for each number of rows and columns that is left over."""
    numbers, buffers = random_tensor((100 * 140,), dtype, np.random.default_rng(0)), Buffers()
    for rows, columns in product(range(16, 100), range(64, 140)):
        matrix, out = numbers[: rows * columns].view(rows, columns).T, torch.empty(columns, rows, dtype=dtype)
        store_transposed(out, matrix, buffers)
        assert np.array_equal(out.numpy(), matrix.numpy()), (rows, columns)


def test_transposing_without_vector_code(tensors, monkeypatch):
    monkeypatch.setattr("regiontensor.runtime.storing.transposer", lambda itemsize: None)
    assert_matches_eager(lambda tensors: {"out": tensors["half"].T}, tensors)


@pytest.mark.parametrize("options", [{}, {"threads": 3, "buffer_size": 600_000}], ids=["default", "small buffers"])
@pytest.mark.parametrize("name", CONVERSIONS)
def test_against_eager(name, options, tensors, tmp_path):
    convert = CONVERSIONS[name]
    assert_matches_eager(lambda tensors: {"out": convert(tensors)}, tensors, **options)

    save_file(tensors, tmp_path / "in.safetensors")
    traced, expected = convert(rt.open_checkpoint(tmp_path / "in.safetensors")), convert(tensors)
    rt.save_checkpoint({"out": traced}, tmp_path / "out", **options)
    assert first_difference(load_file(tmp_path / "out" / "model.safetensors")["out"], expected) is None

    backwards = torch.empty(expected.shape[::-1], dtype=expected.dtype).permute(*reversed(range(expected.ndim)))
    rt.load_into({"out": backwards}, {"out": traced}, **options)
    assert first_difference(backwards, expected) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8, torch.bool, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("columns", [1000, 1001])
def test_every_other_element(dtype, columns, tmp_path):
    """The lone byte puts the matrix at an odd place in the file."""
    bits = torch.randint(2 if dtype == torch.bool else 256, (301, columns * dtype.itemsize), dtype=torch.uint8)
    tensors = {"a": torch.ones(1, dtype=dtype), "w": bits.view(dtype)}

    def convert(tensors):
        w = tensors["w"]
        even, odd = w[:, :-1:2], w[:, 1::2]
        return {"a": tensors["a"], "even": even, "odd": odd, "flat": w.flatten()[1::2], "flipped": odd.float().flip(1)}

    for name in "even", "odd", "flat", "flipped":
        assert_matches_eager(lambda tensors, name=name: {name: convert(tensors)[name]}, tensors)
    assert_matches_eager(convert, tensors)
