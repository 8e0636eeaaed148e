"""What the quantisers write is what other libraries write, and transformers loads it."""

import pytest
import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from quantised_models import MODELS, TEXT, compress, loaded, model_of
from recipe_runs import TOKENS, converted, read_config, relative_error, status
from stored import assert_same
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import regiontensor as rt
from regiontensor.recipes import dequantize, quantize_mxfp4
from regiontensor.recipes.layers import PLAIN_MODELS

pytestmark = pytest.mark.usefixtures("recipe_directory")

PRESETS = {
    "FP8_BLOCK": ("quantize_fp8", {"per": "block", "format": "compressed-tensors"}),
    "FP8_DYNAMIC": ("quantize_fp8", {"per": "row"}),
    "FP8": ("quantize_fp8", {"per": "tensor"}),
    "MXFP4A16": ("quantize_mxfp4", {}),
}
AWKWARD = {
    "falcon": {"head_dim": None},  # has a subclass of Linear
    "t5": {"d_ff": 128},  # keeps a linear layer in float32
    "gpt_neox_japanese": {},  # has a tied head of an unusual name
    "nemotron_h": {"layers_block_type": ["mlp"]},  # has an infinity in its config
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 0},  # shares layers
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("preset", PRESETS)
def test_the_bits_of_compressed_tensors(preset, dtype):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.input_activations = None
    compress(model_of("llama", dtype, intermediate_size=160), scheme, "theirs")
    name, settings = PRESETS[preset]
    assert_same(converted(name, **settings), rt.load(rt.open_checkpoint("theirs")))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_bits_of_torchao(dtype):
    weight = (torch.randn(64, 256) * torch.logspace(-30, 30, 64)[:, None]).to(dtype)
    scale, codes = to_mx(weight, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.EVEN)
    expected = {"0.proj.weight_packed": codes.view(torch.uint8), "0.proj.weight_scale": scale.view(torch.uint8)}
    assert_same(quantize_mxfp4({"0.proj.weight": weight}, {}), expected)


@pytest.mark.parametrize("kind", [kind for kind in MODELS if kind != "gpt_oss"])
@pytest.mark.parametrize("preset", [*list(PRESETS)[1:], "whole blocks"])
def test_transformers_loads_the_weights_that_we_mean(preset, kind):
    model_of(kind)
    name, settings = PRESETS.get(preset, ("quantize_fp8", {}))
    assert_loads(converted(name, **settings))


def test_transformers_loads_ragged_blocks():
    model_of("llama", intermediate_size=192)
    assert_loads(converted("quantize_fp8", per="block"))


def test_ragged_blocks_and_experts(capsys):
    model_of("mixtral", intermediate_size=192)
    assert status("quantize_fp8", per="block") == 2 and "per=row" in capsys.readouterr().err
    assert_loads(converted("quantize_fp8"))


@pytest.mark.parametrize("settings", [{}, {"per": "row"}], ids=["default", "rows"])
@pytest.mark.parametrize("kind", [*PLAIN_MODELS, *AWKWARD])
def test_transformers_expects_the_scales_that_we_write(kind, settings, monkeypatch):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # as on a GPU
    sizes = TEXT | {"pad_token_id": 0} | AWKWARD.get(kind, {})
    config = transformers.AutoConfig.for_model(kind, **{key: size for key, size in sizes.items() if size is not None})
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    auto.from_config(config, dtype=torch.bfloat16).save_pretrained("in")
    assert status("quantize_fp8", **settings) == 0
    model, report = auto.from_pretrained("out", output_loading_info=True)
    assert not any(report.values()) and any("_scale" in name for name in model.state_dict())


def test_packing_is_refused_where_transformers_joins_other_weights(capsys):
    sizes = TEXT | {"num_hidden_layers": 2, "pad_token_id": 0, "layer_types": ["linear_attention", "full_attention"]}
    config = transformers.AutoConfig.for_model("olmo_hybrid", **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("in")
    assert status("quantize_mxfp4") == 2 and "conv1d.weight would stay" in capsys.readouterr().err


def test_experts_are_kept_by_whole_layers(capsys, monkeypatch):
    model_of("mixtral", num_hidden_layers=2)
    for name, keep in ("quantize_fp8", r"experts\.0"), ("quantize_fp8", "w2"), ("quantize_mxfp4", r"layers\.0"):
        assert status(name, keep=keep) == 2 and "Change `keep`" in capsys.readouterr().err
    quantised = converted("quantize_fp8", keep=r"layers\.0")
    assert_loads(quantised)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    layers = loaded("out", dequantize=False).model.layers
    assert [layer.mlp.experts.down_proj.dtype for layer in layers] == [torch.bfloat16, torch.float8_e4m3fn]


def test_transformers_loads_gpt_oss():
    model_of("gpt_oss")
    assert_loads(converted("quantize_mxfp4"))


def assert_loads(quantised):
    rt.save_checkpoint(dequantize(quantised, read_config("out")), "in", overwrite=True)
    assert_same(loaded("out").state_dict(), loaded("in").state_dict())


@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "gemma3"])
@pytest.mark.parametrize("preset", PRESETS)
def test_transformers_runs_it_compressed(preset, kind):
    """Only here does the config decide which modules have scales."""
    expected = model_of(kind)(TOKENS).logits
    name, settings = PRESETS[preset]
    assert status(name, **settings) == 0
    assert relative_error(loaded("out", dequantize=False)(TOKENS).logits, expected) < 0.4


@pytest.mark.download
@pytest.mark.parametrize("preset, error", [("FP8_BLOCK", 0.1), ("FP8_DYNAMIC", 0.1), ("MXFP4A16", 0.5)])
def test_a_published_model(published, preset, error):
    source, (name, settings) = published("HuggingFaceTB/SmolLM2-135M-Instruct"), PRESETS[preset]
    assert status(name, source, **{key: settings[key] for key in settings.keys() - {"format"}}) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    tokens = tokenizer("Rome is the capital of Italy, and Paris is the capital of", return_tensors="pt").input_ids
    found, expected = (loaded(path)(tokens).logits[0] for path in ("out", source))
    assert tokenizer.decode(found[-1].argmax()) == " France"
    assert relative_error(found.log_softmax(-1), expected.log_softmax(-1)) < error
