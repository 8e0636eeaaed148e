"""Quantisers as people write them give eager's bits, and one shard of eight reads only its share."""

import pytest
import torch
from safetensors.torch import save_file

import regiontensor as rt
from regiontensor.testing import assert_matches_eager, first_difference

FP8 = torch.float8_e4m3fn
GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def by_row_in_place(w):
    scale = w.abs().max(dim=-1, keepdim=True).values.float().div_(448).clamp_(min=1e-9)
    return w.float().div_(scale).nan_to_num_().to(FP8), scale


def by_block_permuted(w):
    blocks = w.reshape(8, 128, -1, 128).permute(0, 2, 1, 3).float()
    scale = blocks.abs().amax(-1).amax(-1) / 448
    scale = torch.where(scale > 0, scale, torch.ones_like(scale))
    return (blocks * scale.reciprocal()[..., None, None]).to(FP8).transpose(1, 2).reshape(w.shape), scale


def by_block_in_a_loop(w):
    codes, scale = torch.empty_like(w, dtype=FP8), w.new_empty(8, 10, dtype=torch.float32)
    for row in range(8):
        for column in range(10):
            box = slice(row * 128, row * 128 + 128), slice(column * 128, column * 128 + 128)
            scale[row, column] = w[box].float().abs().max().clamp(1e-9) / 448
            codes[box] = (w[box] / scale[row, column]).to(FP8)
    return codes, scale


def by_ragged_block_with_repeated_scales(w):
    padded = w.new_zeros(1024, 1152)
    padded[:, :1100] = w = w[:, :1100]
    scale = padded.view(8, 128, 9, 128).abs().float().amax(dim=(1, 3)).clamp(1e-4) / 448
    return (w / scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, :1100]).to(FP8), scale


def asymmetric_around_zero(w):
    groups = w.float().reshape(-1, 64)
    low, high = torch.aminmax(groups, dim=1, keepdim=True)
    low, high = torch.minimum(low, torch.zeros_like(low)), torch.maximum(high, torch.zeros_like(high))
    scale = torch.max((high - low) / 15, torch.tensor(1e-9))
    zero = torch.round(-low / scale)
    codes = torch.clamp(torch.round(groups / scale) + zero, 0, 15).byte().view(len(w), -1, 2)
    return codes[..., 0] + codes[..., 1] * 16, scale, zero


def symmetric_packed_by_a_sum(w):
    groups = w.unflatten(1, (-1, 32))
    scale = torch.max(groups.amax(-1, True).abs(), groups.amin(-1, True).abs()).clamp(min=1e-4) / 7
    codes = torch.clamp(groups / scale, torch.tensor(-8.0), torch.tensor(7.0)).round().int() + 8
    return (codes.view(len(w), -1, 8) << torch.arange(0, 32, 4, dtype=torch.int32)).sum(-1, dtype=torch.int32), scale


def mxfp4_by_distance(w):
    groups = w.float().view(-1, 32)
    exponent = torch.ceil(torch.log2(groups.abs().amax(1, True).clamp(min=1e-30) / 6))
    scaled = groups / 2**exponent
    codes = (scaled.abs()[..., None] - GRID).abs().argmin(-1) + 8 * scaled.signbit()
    return (codes[:, 1::2] * 16 + codes[:, ::2]).to(torch.uint8), (exponent + 127).byte()


def mxfp4_by_frexp(w):
    groups = w.float().view(-1, 32)
    exponent = torch.frexp(groups.abs().amax(1, True)).exponent - 3
    codes = (torch.ldexp(groups, -exponent).abs()[..., None] > (GRID[1:] + GRID[:-1]) / 2).sum(-1)
    return codes.byte(), exponent


def mxfp4_by_bits(w):
    groups = w.float().view(-1, 32)
    exponent = (groups.abs().amax(1, True).view(torch.int32) >> 23).clamp(min=3) - 2
    return torch.searchsorted(GRID, (groups / (exponent << 23).view(torch.float32)).abs()).byte(), exponent.byte()


def two_of_four(w):
    groups = w.view(-1, 4)
    kept = groups.abs().topk(2).indices.sort().values
    return groups.gather(1, kept), kept.byte()


STYLES = [
    *(by_row_in_place, by_block_permuted, by_block_in_a_loop, by_ragged_block_with_repeated_scales),
    *(asymmetric_around_zero, symmetric_packed_by_a_sum, mxfp4_by_distance, mxfp4_by_frexp, mxfp4_by_bits, two_of_four),
]


@pytest.mark.parametrize("quantise", STYLES)
def test_a_style(quantise, tmp_path):
    real = torch.randn(1024, 1280, generator=torch.Generator().manual_seed(0)).bfloat16()
    real[384:400] *= 0
    save_file({"w": real}, tmp_path / "model.safetensors")
    expected, traced = ([part.chunk(8)[3] for part in quantise(w)] for w in (real, rt.open_checkpoint(tmp_path)["w"]))
    plan = rt.RemapLoadPlanner({str(n): part for n, part in enumerate(traced)}).plan()
    assert not any(map(first_difference, plan.execute().values(), expected))
    assert plan.bytes_read <= 1.05 * real.nbytes / 8


@pytest.mark.parametrize("quantise", [asymmetric_around_zero, symmetric_packed_by_a_sum, mxfp4_by_distance])
def test_a_shard_of_columns(quantise, tmp_path):
    real = torch.randn(300, 8192, generator=torch.Generator().manual_seed(0)).bfloat16()
    save_file({"w": real}, tmp_path / "model.safetensors")
    both = real, rt.open_checkpoint(tmp_path)["w"]
    expected, traced = ([part.view(300, -1).chunk(8, 1)[7] for part in quantise(w)] for w in both)
    plan = rt.RemapLoadPlanner({str(n): part for n, part in enumerate(traced)}).plan()
    assert not any(map(first_difference, plan.execute().values(), expected))
    assert plan.bytes_read <= 1.05 * real.nbytes / 8


@pytest.mark.parametrize("shift", [1, 7, 99, 100, 150])
def test_overlapping_columns_of_one_tensor(shift):
    def convert(tensors):
        w = tensors["w"]
        return {"sum": w[:, 5:105] - w[:, 5 + shift : 105 + shift].flip(1) * w[:, 90:290:2] + w[:, 50:51]}

    assert_matches_eager(convert, {"w": torch.randn(200, 1000, generator=torch.Generator().manual_seed(0))})


def test_a_shard_of_columns_of_unpacked_pairs_reads_each_byte_once():
    codes, scales = (rt.RegionTensor.leaf(name, (64, size), torch.uint8) for name, size in [("c", 8192), ("s", 512)])
    weight = torch.stack([codes & 15, codes >> 4], -1).flatten(1) * scales.repeat_interleave(32, 1)
    assert rt.RemapLoadPlanner({"w": weight.chunk(8, 1)[3]}).plan().bytes_read == (codes.nbytes + scales.nbytes) // 8
