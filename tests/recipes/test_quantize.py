"""The quantisers round the linear layers and nothing else, and `dequantize` undoes them."""

from pathlib import Path

import pytest
import torch
from recipe_runs import converted, fp8, read_config, relative_error, store
from stored import assert_same

import regiontensor as rt
from regiontensor.recipes import dequantize, quantize_fp8, quantize_mxfp4

UP, DOWN = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight"
SCHEMES = [
    *[("quantize_fp8", {"per": per}, 0.03) for per in ("block", "row", "tensor")],
    ("quantize_fp8", {"format": "fp8"}, 0.03),
    ("quantize_mxfp4", {}, 0.13),
]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name, settings, error", SCHEMES)
def test_there_and_back(name, settings, error, dtype):
    others = ["lm_head", "model.embed_tokens", "model.layers.0.mlp.gate", "model.layers.0.router.proj"]
    others += ["visual.blocks.0.attn.proj", "model.layers.0.relative_attention_bias", "model.layers.1.mlp.up_proj"]
    kept = {f"{other}.weight": torch.randn(8, 32) for other in others} | {"layers.0.norm.weight": torch.randn(8)}
    tensors = kept | {UP: torch.randn(200, 160) / 50, DOWN: torch.zeros(128, 128)}
    tensors[UP][:128, :128] = 0
    tensors = {key: tensor.to(getattr(torch, dtype)) for key, tensor in tensors.items()}
    store(tensors, {"dtype": dtype})
    quantised = converted(name, keep=r"layers\.1\.", **settings)
    back = dequantize(quantised, read_config("out"))
    assert 0 < relative_error(back.pop(UP), tensors.pop(UP)) < error
    assert_same(back, tensors)


def test_the_format_of_blocks_is_one_that_transformers_reads_correctly():
    for rows, method, scale in (256, "fp8", "_scale_inv"), (192, "compressed-tensors", "_scale"):
        config = {}
        assert quantize_fp8({UP: torch.ones(rows, 128)}, config)[UP + scale].shape == (2, 1)
        assert config["quantization_config"]["quant_method"] == method


def test_mxfp4_rounds_ties_to_even_and_keeps_nan():
    values = [6.9, 0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.1, -0.74, -2.51]
    weight, config = torch.zeros(3, 32), {}
    weight[0, :12], weight[1, 0], weight[2, 0] = torch.tensor(values) / 64, torch.nan, torch.inf
    back = dequantize(quantize_mxfp4({UP: weight}, config), config)[UP]
    assert (back[0, :12] * 64).tolist() == [6, 0, 0.5, 1, 1, 2, 2, 4, 4, 6, -0.5, -3]
    assert back[1:].isnan().all()


def test_the_experts_of_gpt_oss():
    name = "model.layers.0.mlp.experts.down_proj"
    tensors = {name: torch.randn(2, 64, 5).bfloat16(), UP: torch.randn(4, 32)}
    store(tensors, {"model_type": "gpt_oss"})
    found = converted("quantize_mxfp4")
    assert {key: tensor.shape for key, tensor in found.items()} == {
        f"{name}_blocks": (2, 5, 2, 16),
        f"{name}_scales": (2, 5, 2),
        UP: (4, 32),
    }
    Path("out").rename("quantised")
    assert relative_error(converted("dequantize", "quantised")[name], tensors[name]) < 0.13


@pytest.mark.parametrize("name, settings, error", [scheme for scheme in SCHEMES if scheme[1] != {"per": "tensor"}])
def test_a_shard_reads_its_own_rows(name, settings, error):
    quantise, weights = getattr(rt.recipes, name), {UP: torch.randn(1024, 160).bfloat16()}
    store(weights)
    quantised = quantise(rt.open_checkpoint("in"), {}, **settings)
    plan = rt.RemapLoadPlanner({key: tensor.chunk(8)[3] for key, tensor in quantised.items()}).plan()
    assert plan.bytes_read == 128 * 160 * 2
    rt.testing.assert_matches_eager(lambda tensors: quantise(tensors, {}, **settings), weights)


def test_refusals(refused):
    good = {UP: torch.ones(4, 32)}
    for tensors, config, settings, words in [
        (good, {}, {"per": "group"}, "per='group'"),
        (good, {}, {"per": "row", "format": "fp8"}, "format='fp8'"),
        (good, {}, {"keep": "("}, "regular expression"),
        (good, {}, {"keep": "up_proj"}, "no weight to quantise"),
        (good, {"model_type": "gpt2"}, {}, "Conv1D"),
        (good, {"text_config": {"quantization_config": {"quant_method": "awq"}}}, {}, "--with dequantize"),
        ({UP: fp8(4, 32)}, {}, {}, "is quantised"),
        (good | {"layers.0.experts.down_proj": torch.ones(2, 4, 32)}, {}, {}, "stacked experts"),
    ]:
        store(tensors, config)
        refused("quantize_fp8", words, **settings)
    store({UP: torch.ones(4, 48)})
    refused("quantize_mxfp4", "has 48 inputs")
