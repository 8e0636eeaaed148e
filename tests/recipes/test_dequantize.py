"""`dequantize` applies each kind of scale, and refuses what it does not know. tests/peers has the packed formats."""

import pytest
import torch
from recipe_runs import converted, fp8, read_config, recipe, store
from stored import assert_same

import regiontensor as rt


@pytest.mark.parametrize("method", [None, "fp8", "fbgemm_fp8"])
def test_fp8(method):
    quantisation = {"quant_method": method, "weight_block_size": [128, 64]}
    rows, columns = torch.arange(576)[:, None] // 128, torch.arange(130) // 64
    scales = {
        "ragged.weight": ("_scale_inv", fp8(576, 130), torch.rand(5, 3), lambda scale: scale[rows, columns]),
        "experts.up": ("_scale_inv", fp8(2, 576, 130), torch.rand(2, 5, 3), lambda scale: scale[:, rows, columns]),
        "rows.weight": ("_scale", fp8(6, 6), torch.rand(6, 1).bfloat16(), lambda scale: scale),
        "whole.weight": ("_scale", fp8(4, 6), torch.rand(1), lambda scale: scale),
    }
    tensors, expected = {"layer_scale_2": torch.rand(4), "whole.input_scale": torch.rand(())}, {}
    for name, (suffix, weight, scale, spread) in scales.items():
        tensors |= {name: weight, name + suffix: scale}
        expected[name] = (weight.float() * spread(scale).float()).half()
    store(tensors, {"torch_dtype": "bfloat16", "quantization_config": quantisation})
    assert_same(converted("dequantize", dtype="float16"), expected | {"layer_scale_2": tensors["layer_scale_2"]})
    assert read_config("out") == {"torch_dtype": "float16"}
    lazy = recipe("dequantize")(rt.open_checkpoint("in"), read_config("in"))
    assert not rt.RemapLoadPlanner(lazy).plan().deferred


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_by_the_config_of_the_text_model(key):
    weight, scale = fp8(4, 4), torch.rand(2, 2)
    config = {"text_config": {key: {"weight_block_size": [2, 2]}}}
    found = recipe("dequantize")({"a.weight": weight, "a.weight_scale": scale}, config, "float32")
    assert_same(found, {"a.weight": weight.float() * scale.kron(torch.ones(2, 2))})
    assert config == {"text_config": {}}


def test_refusals(refused):
    good = {"a.weight": fp8(8, 8), "a.weight_scale": torch.ones(())}
    for tensors, words in [
        ({"a.weight": fp8(576, 128), "a.weight_scale_inv": torch.ones(5, 1)}, "block size"),
        ({"a.weight": fp8(8, 8)}, "no floating-point"),
        (good | {"a.weight_scale": torch.ones(8, 1, dtype=torch.uint8)}, "no floating-point"),
        (good | {"a.weight_zero_point": torch.ones(())}, "another kind"),
        (good | {"b.weight": torch.ones(8, 8, dtype=torch.int8), "b.weight_scale": torch.ones(())}, "another kind"),
        (good | {"a.pre_quant_scale": torch.ones(8)}, "another kind"),
        ({"a.weight": torch.ones(2)}, "no quantised"),
    ]:
        store(tensors)
        refused("dequantize", words)
    store(good)
    refused("dequantize", "dtype='int8'", dtype="int8")


def gptq(**changes):
    """Column `c` has the code `c % 8`. Its group is `c % 2`, whose zero point is 3 or 0, and whose scale is 1 or 2."""
    return {
        "a.qweight": torch.full((2, 8), 0x76543210, dtype=torch.int32),
        "a.qzeros": torch.tensor([[0x33333333], [0]], dtype=torch.int32) - 0x11111111,
        "a.scales": torch.tensor([[1.0], [2.0]]).expand(2, 8).half(),
        "a.g_idx": torch.arange(16, dtype=torch.int32) % 2,
    } | changes


def test_gptq_in_activation_order_with_a_zero_point_of_zero():
    store(gptq(), {"dtype": "float16", "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 8}})
    assert_same(converted("dequantize"), {"a.weight": torch.tensor([-3, 2, -1, 6, 1, 10, 3, 14]).repeat(8, 2).half()})
    assert read_config("out") == {"dtype": "float16"}


def test_conv1d_layers_are_transposed_back():
    config = {"dtype": "float16", "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 8}}
    store({name.replace("a.", "h.0.c_fc.", 1): part for name, part in gptq().items()}, config | {"model_type": "gpt2"})
    expected = torch.tensor([-3, 2, -1, 6, 1, 10, 3, 14]).repeat(8, 2).half().T
    assert_same(converted("dequantize"), {"h.0.c_fc.weight": expected})


def test_the_experts_of_llama_4_are_stacked_again():
    stacked, tensors = {"gate_up_proj": fp8(2, 4, 8), "down_proj": fp8(2, 4, 4)}, {}
    for role, weights in zip(("gate", "up", "down"), (*stacked["gate_up_proj"].chunk(2, -1), stacked["down_proj"])):
        for index, weight in enumerate(weights):
            name = f"experts.{index}.{role}_proj.weight"
            tensors |= {name: weight.T.contiguous(), f"{name}_scale": torch.ones(4, 1)}
    store(tensors, {"model_type": "llama4", "text_config": {"dtype": "float32"}})
    assert_same(converted("dequantize"), {f"experts.{name}": each.float() for name, each in stacked.items()})


def test_unknown_schemes_are_refused_by_name(refused):
    plain, scaled = {"quant_method": "gptq", "bits": 4, "group_size": 8}, {"a.weight_scale": torch.ones(())}
    compressed = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"g": {}}}
    groups = {str(bits): {"targets": ["Linear"], "weights": {"num_bits": bits}} for bits in (4, 8)}
    for tensors, scheme, words in [
        (gptq(), {"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        (gptq(), {}, "another kind"),
        (gptq(), plain | {"bits": 3}, "bits=3"),
        (gptq(), plain | {"bits": 8}, "not packed in 8 bits"),
        (gptq(), plain | {"checkpoint_format": "marlin"}, "'marlin'"),
        (gptq(), plain | {"group_size": 4}, "groups of 4"),
        (gptq(**{"a.g_idx": torch.full((16,), -1)}), plain, "g_idx"),
        (gptq(), plain | {"quant_method": "awq", "version": "GEMV"}, "version='gemv'"),
        (scaled, {"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "'NVFP4_SVD'"),
        (scaled, compressed | {"format": "marlin-24"}, "'marlin-24'"),
        (scaled, compressed | {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        (scaled, compressed | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (scaled, compressed | {"config_groups": groups}, "just one way"),
        (scaled, compressed, "tensor a.weight."),
    ]:
        store(tensors, {"quantization_config": scheme})
        refused("dequantize", words)
