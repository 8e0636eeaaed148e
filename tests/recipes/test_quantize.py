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
    ("quantize_fp8", {}, 0.03),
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


@pytest.mark.parametrize(
    "rows, settings, scale, shape",
    [
        (256, {}, "_scale_inv", (2, 1)),
        (192, {}, "_scale", (192, 1)),
        (192, {"per": "block"}, "_scale", (2, 1)),
        (576, {"format": "fp8"}, "_scale_inv", (5, 1)),
    ],
)
def test_the_format_is_one_that_is_not_misread(rows, settings, scale, shape):
    assert quantize_fp8({UP: torch.ones(rows, 128)}, config := {}, **settings)[UP + scale].shape == shape
    assert config["quantization_config"]["quant_method"] == ("fp8" if scale == "_scale_inv" else "compressed-tensors")


def test_a_tensor_that_is_named_like_a_scale_rules_out_deepseeks_format():
    assert f"{UP}_scale" in quantize_fp8({UP: torch.ones(128, 128), "layers.0.norm.scale": torch.ones(4)}, {})


def test_small_rows_of_float16_keep_their_precision():
    weight, config = (torch.randn(4, 32) * torch.tensor([[1e-3], [1e-4], [2e-5], [4e-6]])).half(), {}
    back = dequantize(quantize_fp8({UP: weight}, config, per="row"), config, "float32")[UP]
    assert all(relative_error(found, row) < 0.04 for found, row in zip(back, weight))


def test_by_name_serves_a_model_that_transformers_lacks(refused):
    store({UP: torch.ones(4, 32)}, {"model_type": "mine", "architectures": ["MineForCausalLM"]})
    refused("quantize_mxfp4", "layers of mine")
    assert f"{UP}_packed" in converted("quantize_mxfp4", by_name=True)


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
        ({UP: torch.ones(192, 128)}, {}, {"format": "fp8"}, "[192, 128] has blocks that are cut short"),
        (good, {"model_type": "opt", "architectures": ["OPTModel"], "hidden_size": "?"}, {}, "cannot build OPTModel"),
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
