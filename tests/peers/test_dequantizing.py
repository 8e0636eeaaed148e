"""`dequantize` reads what each format's library writes, and gives the weights that the library does."""

import pytest
import torch
import transformers
from auto_round.export.formats.awq.utils import WQLinear_GEMM
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from quantised_models import compress, model_of
from recipe_runs import converted, store
from stored import assert_same
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.quantizers import AutoHfQuantizer

import regiontensor as rt

pytestmark = pytest.mark.usefixtures("recipe_directory")

PRESETS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "MXFP4A16", "NVFP4A16", "NVFP4"]
OTHERS = [{"num_bits": 2, "group_size": 32}, {"num_bits": 8, "strategy": "channel", "symmetric": False}]


@pytest.mark.parametrize(
    "scheme",
    [
        *(pytest.param(preset_name_to_scheme(preset, ["Linear"]), id=preset) for preset in PRESETS),
        *(QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights)) for weights in OTHERS),
        [preset_name_to_scheme("W8A16", ["Linear"]), preset_name_to_scheme("W4A16_ASYM", ["re:.*mlp.*proj"])],
    ],
)
def test_compressed_tensors(scheme):
    expected = compress(model_of("llama"), scheme, "theirs").state_dict()
    assert_same(converted("dequantize", "theirs"), {name: expected[name] for name in rt.open_checkpoint("in")})


def test_the_fp8_of_transformers():
    settings = transformers.FineGrainedFP8Config(weight_block_size=(32, 64))
    quantiser = AutoHfQuantizer.from_config(settings)
    tensors = Fp8Quantize(quantiser).convert({"a.weight": torch.randn(64, 192)})
    store(tensors, {"quantization_config": settings.to_dict()})
    expected = Fp8Dequantize(quantiser).convert({key[2:]: each for key, each in tensors.items()}, "a.weight")
    assert_same(converted("dequantize", dtype="float32"), expected)


def test_the_nvfp4_of_torchao_under_the_names_of_modelopt():
    weight = torch.randn(8, 64)
    theirs = NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=per_tensor_amax_to_scale(weight.abs().max()))
    tensors = {"a.weight": theirs.qdata, "a.weight_scale": theirs.scale, "a.weight_scale_2": theirs.per_tensor_scale}
    scheme = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    store(tensors | {"a.input_scale": torch.ones(())}, {"quantization_config": scheme})
    assert_same(converted("dequantize", dtype="float32"), {"a.weight": theirs.dequantize(torch.float32)})


def assert_reads(layer, scheme):
    """A layer's own product with the identity is its weight."""
    tensors = {f"a.{name}": tensor.contiguous() for name, tensor in layer.state_dict().items()}
    store(tensors, {"torch_dtype": "float16", "quantization_config": scheme})
    assert torch.equal(converted("dequantize")["a.weight"].T, layer(torch.eye(128).half()[None])[0])


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("size, shuffled", [(32, False), (32, True), (-1, False)])
@pytest.mark.parametrize("format, kernel", [("gptq", qlinear_torch_zp), ("gptq_v2", qlinear_torch)])
def test_gptq(format, kernel, size, shuffled, bits):
    layer, groups = kernel.QuantLinear(bits, size, 128, 64, False), 4 if size > 0 else 1
    scales, zeros = (torch.rand(64, groups) + 1) / 2**bits / 8, torch.randint(1, 2**bits, (64, groups))
    layer.pack(torch.nn.Linear(128, 64, bias=False), scales, zeros)
    if shuffled:
        layer.register_buffer("g_idx", (torch.randperm(128) // size).int())
    assert_reads(layer, transformers.GPTQConfig(bits, group_size=size, format=format).to_dict())


def test_awq():
    scales, zeros = (torch.rand(4, 64) + 1) / 128, torch.randint(16, (4, 64))
    layer = WQLinear_GEMM.from_linear(torch.nn.Linear(128, 64, bias=False), 4, 32, scales=scales, zeros=zeros)
    assert_reads(layer, transformers.AwqConfig(group_size=32).to_dict())
