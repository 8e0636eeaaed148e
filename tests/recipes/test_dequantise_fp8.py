"""The FP8 recipe applies each kind of scale, and refuses what it does not understand."""

import pytest
import torch
from recipe_runs import converted, fp8, read_config, recipe, store
from stored import assert_same

import regiontensor as rt


@pytest.mark.parametrize(
    "quantisation",
    [{"weight_block_size": [128, 64]}, {"config_groups": {"g": {"weights": {"block_structure": [128, 64]}}}}],
)
def test_dequantise_fp8(quantisation):
    rows, columns = torch.arange(576)[:, None] // 128, torch.arange(130) // 64
    scales = {
        "ragged.weight": ("_scale_inv", fp8(576, 130), torch.rand(5, 3), lambda scale: scale[rows, columns]),
        "experts.up": ("_scale_inv", fp8(2, 576, 130), torch.rand(2, 5, 3), lambda scale: scale[:, rows, columns]),
        "rows.weight": ("_scale", fp8(6, 6), torch.rand(6, 1).bfloat16(), lambda scale: scale),
        "whole.weight": ("_scale", fp8(4, 6), torch.rand(1), lambda scale: scale),
    }
    tensors, expected = {"norm.weight": torch.rand(4), "whole.input_scale": torch.rand(())}, {}
    for name, (suffix, weight, scale, spread) in scales.items():
        tensors |= {name: weight, name + suffix: scale}
        expected[name] = (weight.float() * spread(scale).float()).half()
    store(tensors, {"torch_dtype": "bfloat16", "quantization_config": quantisation})
    assert_same(converted("dequantise_fp8", dtype="float16"), expected | {"norm.weight": tensors["norm.weight"]})
    assert read_config("out") == {"torch_dtype": "float16"}
    lazy = recipe("dequantise_fp8")(rt.open_checkpoint("in"), read_config("in"))
    assert not rt.RemapLoadPlanner(lazy).plan().deferred


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_dequantise_fp8_by_the_config_of_the_text_model(key):
    weight, scale = fp8(4, 4), torch.rand(2, 2)
    config = {"text_config": {key: {"weight_block_size": [2, 2]}}}
    found = recipe("dequantise_fp8")({"a.weight": weight, "a.weight_scale": scale}, config, "float32")
    assert_same(found, {"a.weight": weight.float() * scale.kron(torch.ones(2, 2))})
    assert config == {"text_config": {}}


def test_dequantise_fp8_refuses(refused):
    good = {"a.weight": fp8(8, 8), "a.weight_scale": torch.ones(())}
    for tensors, words in [
        ({"a.weight": fp8(576, 128), "a.weight_scale_inv": torch.ones(5, 1)}, "block size"),
        ({"a.weight": fp8(8, 8)}, "no floating-point"),
        (good | {"a.weight_scale": torch.ones(8, 1, dtype=torch.uint8)}, "no floating-point"),
        (good | {"a.weight_zero_point": torch.ones(())}, "another kind"),
        (good | {"b.weight": torch.ones(8, 8, dtype=torch.int8), "b.weight_scale": torch.ones(())}, "another kind"),
        (good | {"a.pre_quant_scale": torch.ones(8)}, "another kind"),
        ({"a.weight": torch.ones(2)}, "no FP8"),
    ]:
        store(tensors)
        refused("dequantise_fp8", words)
    store(good)
    refused("dequantise_fp8", "to int8", dtype="int8")
