import pytest
import torch
from tiny_models import assert_same_model, assert_same_tensors, edit_config, edit_weights, make_checkpoint
from transformers import FineGrainedFP8Config, Mxfp4Config

import regiontensor as rt
from regiontensor import hf

EXPERTS = "model.layers.0.mlp.experts.gate_up_proj"


def fp8_checkpoint(path, block, method="fp8"):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            grid = [-(-size // length) for size, length in zip(tensors[name].shape, block)]
            tensors[name] = (100 * tensors[name]).to(torch.float8_e4m3fn)
            exponents = torch.randint(120, 130, grid, dtype=torch.uint8)
            tensors[f"{name}_scale_inv"] = torch.rand(grid) if method == "fp8" else exponents

    cls, _ = make_checkpoint("Qwen3MoeForCausalLM", path, torch.bfloat16)
    edit_config(path, quantization_config={"quant_method": method, "weight_block_size": block})
    return cls, edit_weights(path, quantize)


def mxfp4_checkpoint(path):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, columns, rows = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(120, 130, (experts, rows, columns // 32), dtype=torch.uint8)

    cls, _ = make_checkpoint("GptOssForCausalLM", path, torch.bfloat16)
    edit_config(path, quantization_config={"quant_method": "mxfp4"})
    return cls, edit_weights(path, quantize)


def assert_dequantizes(cls, path, settings, dtype):
    expected = cls.from_pretrained(path, quantization_config=settings, dtype=dtype)
    assert_same_model(hf.from_pretrained(cls, path, dtype=dtype), expected)
    experts = hf.trace_pretrained(cls, path, quantization_config=settings, dtype=dtype)[EXPERTS]
    quarter = slice(len(experts) // 4, len(experts) // 2)
    whole, shard = (rt.RemapLoadPlanner({"experts": tensor}).plan() for tensor in (experts, experts[quarter]))
    assert 4 * shard.bytes_needed == whole.bytes_needed > 0
    assert_same_tensors(shard.execute(), {"experts": expected.get_parameter(EXPERTS)[quarter]})
    return shard


@pytest.mark.parametrize("dtype", ["auto", torch.float32])
def test_fp8(tmp_path, dtype):
    cls, _ = fp8_checkpoint(tmp_path, [8, 16])
    assert not assert_dequantizes(cls, tmp_path, FineGrainedFP8Config(dequantize=True), dtype).deferred


def test_mxfp8(tmp_path):
    cls, _ = fp8_checkpoint(tmp_path, [1, 16], "mxfp8")
    shard = assert_dequantizes(cls, tmp_path, FineGrainedFP8Config(dequantize=True), "auto")
    assert {deferred.operation for deferred in shard.deferred} <= {"exp2"}  # of the scales alone


@pytest.mark.parametrize("dtype", ["auto", torch.float32])
def test_mxfp4(tmp_path, dtype):
    cls, _ = mxfp4_checkpoint(tmp_path)
    assert not assert_dequantizes(cls, tmp_path, Mxfp4Config(dequantize=True), dtype).deferred


@pytest.mark.parametrize("block", [[12, 8], [20, 12]])  # 32 rows among 3 scales is an error there, and among 2 is wrong
def test_a_short_last_block_keeps_its_own_scale(tmp_path, block):
    cls, stored = fp8_checkpoint(tmp_path, block)
    name = "model.layers.0.self_attn.q_proj.weight"
    rows, columns = torch.arange(32)[:, None] // block[0], torch.arange(32) // block[1]
    expected = (stored[name].float() * stored[f"{name}_scale_inv"][rows, columns]).bfloat16()
    assert torch.equal(hf.from_pretrained(cls, tmp_path).get_parameter(name), expected)


@pytest.mark.parametrize("settings", [{"quant_method": "gptq"}, {"quant_method": "novel"}, {"bits": 4}])
def test_other_methods_are_refused(llama, settings):
    cls, path = llama
    edit_config(path, quantization_config=settings)
    with pytest.raises(rt.CheckpointError, match=f"quantised with {settings.get('quant_method', 'an unnamed')}"):
        hf.trace_pretrained(cls, path)


def test_quantizing_is_refused(llama):
    with pytest.raises(TypeError, match="only dequantises"):
        hf.from_pretrained(*llama, quantization_config=FineGrainedFP8Config())


def test_a_weight_without_its_scale_is_refused(tmp_path):
    cls, _ = fp8_checkpoint(tmp_path, [8, 16])
    edit_weights(tmp_path, lambda tensors: tensors.pop("model.layers.1.self_attn.o_proj.weight_scale_inv"))
    with pytest.raises(rt.CheckpointError, match=r"layers\.1\.self_attn\.o_proj\.weight' is stored as torch\.float8"):
        hf.from_pretrained(cls, tmp_path)


def test_experts_without_any_scales_are_refused(tmp_path):
    """Transformers leaves them in FP8, and `load_into` would then cast the codes."""
    cls, _ = fp8_checkpoint(tmp_path, [8, 16])
    edit_weights(tmp_path, lambda t: [t.pop(name) for name in list(t) if "experts" in name and "scale" in name])
    with pytest.raises(rt.CheckpointError, match=r"experts.*is stored as torch\.float8.*unscaled"):
        hf.trace_pretrained(cls, tmp_path)


def test_an_fp8_embedding_keeps_its_scale(tmp_path):
    cls, stored = fp8_checkpoint(tmp_path, [8, 16])
    name = "model.embed_tokens.weight"
    embedding = {name: stored[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.rand(1)}
    edit_weights(tmp_path, lambda tensors: tensors.update(embedding))
    settings = {"quant_method": "fp8", "weight_block_size": [8, 16], "modules_to_convert": ["embed_tokens"]}
    edit_config(tmp_path, quantization_config=settings | {"modules_to_not_convert": ["lm_head"], "dequantize": True})
    assert_same_model(hf.from_pretrained(cls, tmp_path), cls.from_pretrained(tmp_path))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.int32])
def test_codes_that_the_config_does_not_mention_are_refused(llama, dtype):
    cls, path = llama
    name = "model.layers.0.mlp.up_proj.weight"
    edit_weights(path, lambda tensors: tensors.update({name: tensors[name].to(dtype)}))
    with pytest.raises(rt.CheckpointError, match=f"stored as {dtype}.*unscaled"):
        hf.trace_pretrained(cls, path)


@pytest.mark.parametrize("make", [lambda path: fp8_checkpoint(path, [8, 16]), mxfp4_checkpoint], ids=["fp8", "mxfp4"])
def test_a_dequantized_export_does_not_claim_to_be_quantized(tmp_path, make):
    cls, _ = make(tmp_path)
    with torch.device("meta"):
        model = cls(cls.config_class.from_pretrained(tmp_path))
    traced = hf.trace_pretrained(cls, tmp_path)
    hf.save_pretrained(model, traced, tmp_path / "out")
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()
    assert_same_tensors(cls.from_pretrained(tmp_path / "out").state_dict(), rt.load(traced))
