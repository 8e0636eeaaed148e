"""Transformers' own `from_pretrained` is the oracle."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import huggingface_hub
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import (
    DECODER,
    KINDS,
    assert_same_model,
    assert_same_tensors,
    edit_config,
    edit_weights,
    make_checkpoint,
)
from transformers import AutoModel, AutoModelForCausalLM, LlamaForSequenceClassification
from web_server import WebServer

import regiontensor as rt
from regiontensor import hf


@pytest.mark.parametrize("dtype", ["auto", torch.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_equals_transformers(tiny, kind, dtype):
    cls, path = tiny(kind)
    expected = cls.from_pretrained(path, dtype=dtype)
    traced = hf.trace_pretrained(cls, path, dtype=dtype)
    assert all(isinstance(tensor, rt.RegionTensor) and tensor.sources() for tensor in traced.values())
    assert not rt.RemapLoadPlanner(traced).plan().deferred
    assert_same_tensors(rt.load(traced), expected.state_dict())
    assert_same_model(hf.from_pretrained(cls, path, dtype=dtype), expected)


def test_one_expert_comes_from_its_own_tensors(tiny):
    experts = hf.trace_pretrained(*tiny("Qwen3MoeForCausalLM"))["model.layers.1.mlp.experts.gate_up_proj"]
    assert experts[10].sources() == {f"model.layers.1.mlp.experts.10.{part}_proj.weight" for part in ("gate", "up")}


@pytest.mark.parametrize("cls", [AutoModelForCausalLM, AutoModel, transformers.MixtralForCausalLM])
def test_options_reach_the_config_and_the_model(tiny, cls):
    _, path = tiny("MixtralForCausalLM")
    options = {"use_cache": False, "num_hidden_layers": 1, "attn_implementation": "eager", "dtype": "bfloat16"}
    assert_same_model(hf.from_pretrained(cls, path, **options), cls.from_pretrained(path, **options))


def test_config_and_key_mapping(llama):
    cls, path = llama
    edit_weights(path, lambda tensors: tensors.update({"final.weight": tensors.pop("model.norm.weight")}))
    config = cls.config_class.from_pretrained(path, rms_norm_eps=0.5)
    options = {"config": config, "key_mapping": {"^final": "model.norm"}, "dtype": torch.float16}
    assert_same_model(hf.from_pretrained(cls, path, **options), cls.from_pretrained(path, **options))
    assert config.dtype == torch.float32


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generation_settings(llama, file):
    cls, path = llama
    edit_config(path, file, num_beams=3)
    if file == "config.json":
        (path / "generation_config.json").unlink()
    model = hf.from_pretrained(cls, path)
    assert model.generation_config.num_beams == 3
    assert_same_model(model, cls.from_pretrained(path))


@pytest.mark.parametrize("size", ["1GB", "10KB"])
def test_dtype_comes_from_the_weights_if_the_config_has_none(tmp_path, size):
    cls, path = make_checkpoint("LlamaForCausalLM", tmp_path, torch.bfloat16)
    tensors = load_file(path / "model.safetensors")
    tensors["model.layers.0.input_layernorm.weight"] = torch.rand(32)  # the widest dtype is stored first
    rt.save_checkpoint(tensors, path, overwrite=True, max_shard_size=size)
    edit_config(path, dtype=None)
    model = hf.from_pretrained(cls, path)
    assert model.dtype == torch.bfloat16
    assert_same_model(model, cls.from_pretrained(path))


@pytest.mark.parametrize("offset", [0, 1])
def test_a_tie_that_is_stored_twice_holds_only_if_both_agree(llama, offset):
    cls, path = llama
    edit_weights(path, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] + offset}))
    model = hf.from_pretrained(cls, path)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (not offset)
    assert_same_model(model, cls.from_pretrained(path))


def test_a_tensor_that_the_index_does_not_list_counts(tmp_path):
    cls, path = make_checkpoint("LlamaForCausalLM", tmp_path, save_options={"max_shard_size": "10KB"})
    shard = min(path.glob("*.safetensors"))
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    save_file(tensors | {"lm_head.weight": torch.randn(64, 32)}, shard, {"format": "pt"})
    assert_same_model(hf.from_pretrained(cls, path), cls.from_pretrained(path))


@pytest.mark.parametrize("remote", [False, True])
def test_an_index_may_list_an_absent_tensor_that_the_model_does_not_need(tmp_path, remote):
    cls, path = make_checkpoint("LlamaForCausalLM", tmp_path, save_options={"max_shard_size": "10KB"})
    index = json.loads((path / "model.safetensors.index.json").read_text())
    shard = index["weight_map"]["model.norm.weight"]
    index["weight_map"]["model.layers.0.self_attn.rotary_emb.inv_freq"] = shard
    (path / "model.safetensors.index.json").write_text(json.dumps(index))
    source = f"file://{path}" if remote else path
    assert_same_tensors(hf.from_pretrained(cls, source).state_dict(), cls.from_pretrained(path).state_dict())
    save_file(
        {name: t.clone() for name, t in load_file(path / shard).items() if name != "model.norm.weight"}, path / shard
    )
    with pytest.raises(rt.CheckpointError, match=r"Missing: 'model\.norm\.weight'"):
        hf.from_pretrained(cls, source)


def test_a_tensor_that_cannot_be_read_matters_only_if_it_is_needed(llama):
    cls, path = llama
    expected, tensors = cls.from_pretrained(path).state_dict(), load_file(path / "model.safetensors")
    torch.save({"extra": torch.ones(2).to_sparse(), **tensors}, path / "pytorch_model.bin")
    assert_same_tensors(hf.from_pretrained(cls, path, use_safetensors=False).state_dict(), expected)
    torch.save(tensors | {"model.norm.weight": torch.ones(2).to_sparse()}, path / "pytorch_model.bin")
    with pytest.raises(rt.CheckpointError, match="not a plain dense tensor"):
        hf.from_pretrained(cls, path, use_safetensors=False)


def test_the_model_trains_and_outlives_its_files(llama):
    cls, path = llama
    tokens = torch.arange(8)[None]
    expected = cls.from_pretrained(path)(tokens).logits
    model = hf.from_pretrained(cls, path)
    (path / "model.safetensors").write_bytes(b"")
    assert torch.equal(model(tokens).logits, expected)
    model.train()(tokens, labels=tokens).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_missing_weights_are_an_error_unless_allowed(tiny):
    _, path = tiny("LlamaForCausalLM")
    for load in hf.trace_pretrained, hf.from_pretrained:
        with pytest.raises(rt.CheckpointError, match=r"(?s)allow_missing=True.*'score\.weight'"):
            load(LlamaForSequenceClassification, path)
    torch.manual_seed(1)
    model = hf.from_pretrained(LlamaForSequenceClassification, path, allow_missing=True, num_labels=3)
    torch.manual_seed(1)
    assert_same_model(model, LlamaForSequenceClassification.from_pretrained(path, num_labels=3))


def test_choosing_the_class_draws_no_random_numbers(tiny):
    cls, (_, path) = transformers.AutoModelForCTC, tiny("Wav2Vec2Model")
    torch.manual_seed(1)
    model = hf.from_pretrained(cls, path, allow_missing=True)
    torch.manual_seed(1)
    assert_same_model(model, cls.from_pretrained(path))


def test_other_shapes_are_an_error_unless_allowed(tiny):
    cls, path = tiny("LlamaForCausalLM")
    with pytest.raises(rt.CheckpointError, match=r"embed_tokens.weight' the shape \[64, 32\].*\[70, 32\]"):
        hf.trace_pretrained(cls, path, vocab_size=70, allow_missing=True)
    assert hf.from_pretrained(cls, path, vocab_size=70, ignore_mismatched_sizes=True).lm_head.weight.shape == (70, 32)


def test_a_missing_expert_is_an_error(tmp_path):
    cls, path = make_checkpoint("Qwen3MoeForCausalLM", tmp_path)
    edit_weights(path, lambda tensors: tensors.pop("model.layers.0.mlp.experts.3.down_proj.weight"))
    with pytest.raises(rt.CheckpointError, match=r"experts\.down_proj' the shape \[11,"):
        hf.trace_pretrained(cls, path, allow_missing=True)


@pytest.mark.parametrize("start", ["from_pretrained", "meta", "to_empty"])
def test_load_into_fills_non_persistent_buffers(tiny, start):
    cls, path = tiny("Qwen3MoeForCausalLM")
    expected = cls.from_pretrained(path)
    with torch.device("meta"):
        model = hf.from_pretrained(cls, path) if start == "from_pretrained" else cls(expected.config)
        traced = hf.trace_pretrained(cls, path)
    assert all(parameter.is_meta for parameter in model.parameters())
    if start == "to_empty":
        model.to_empty(device="cpu").model.rotary_emb.inv_freq.fill_(7)
    rt.load_into(model, traced)
    assert_same_tensors(model.state_dict(), expected.state_dict())
    assert_same_tensors(dict(model.named_buffers()), dict(expected.named_buffers()))


@pytest.mark.parametrize("size", ["1GB", "10KB"])
def test_subfolder_and_variant(tmp_path, size):
    make_checkpoint("LlamaForCausalLM", tmp_path / "text")
    saving = {"variant": "half", "max_shard_size": size}
    cls, _ = make_checkpoint("LlamaForCausalLM", tmp_path / "text", torch.float16, saving)
    for variant in None, "half":
        options = {"subfolder": "text", "variant": variant, "dtype": torch.float32}
        assert_same_model(hf.from_pretrained(cls, tmp_path, **options), cls.from_pretrained(tmp_path, **options))
    with pytest.raises(rt.CheckpointError, match=r"holds none of model\.other\.safetensors"):
        hf.trace_pretrained(cls, tmp_path, subfolder="text", variant="other")


def test_a_hub_name_with_a_revision(tmp_path):
    cached = tmp_path / "models--owner--model"
    (cached / "refs").mkdir(parents=True)
    for branch, commit, dtype in ("main", "a" * 40, torch.float32), ("half", "b" * 40, torch.float16):
        (cached / "refs" / branch).write_text(commit)
        make_checkpoint("LlamaForCausalLM", cached / "snapshots" / commit / "text", dtype, {"max_shard_size": "10KB"})
    for revision, dtype in ("main", torch.float32), ("half", torch.float16):
        options = {"revision": revision, "subfolder": "text", "cache_dir": tmp_path, "local_files_only": True}
        model = hf.from_pretrained(AutoModelForCausalLM, "owner/model", **options)
        assert model.dtype == dtype
        assert_same_model(model, AutoModelForCausalLM.from_pretrained("owner/model", **options))


def test_other_formats(llama):
    cls, path = llama
    doubled = {name: 2 * tensor for name, tensor in load_file(path / "model.safetensors").items()}
    torch.save(doubled | {"lm_head.weight": doubled["model.embed_tokens.weight"]}, path / "pytorch_model.bin")
    assert_same_model(hf.from_pretrained(cls, path), cls.from_pretrained(path))
    expected = cls.from_pretrained(path, use_safetensors=False)
    assert_same_model(hf.from_pretrained(cls, path, use_safetensors=False), expected)
    (path / "model.safetensors").unlink()
    assert_same_model(hf.from_pretrained(cls, path), expected)
    (path / "pytorch_model.bin").unlink()
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(doubled, checkpoint_id=path)
    assert_same_model(hf.from_pretrained(cls, path), expected)


def test_weights_that_the_config_names(llama):
    cls, path = llama
    (path / "model.safetensors").rename(path / "named.safetensors")
    edit_config(path, transformers_weights="named.safetensors")
    assert_same_model(hf.from_pretrained(cls, path), cls.from_pretrained(path))
    edit_config(path, transformers_weights="../llama/named.safetensors")
    with pytest.raises(rt.CheckpointError, match="outside its directory"):
        hf.trace_pretrained(cls, path)


def test_a_url_is_read_in_ranges(tiny):
    cls, path = tiny("Qwen3MoeForCausalLM")
    with WebServer(path) as server:
        model = hf.from_pretrained(AutoModelForCausalLM, server.url)
        with pytest.raises(TypeError, match="Say them in the URL"):
            hf.trace_pretrained(cls, server.url, revision="old")
    expected = cls.from_pretrained(path)
    assert_same_tensors(model.state_dict(), expected.state_dict())
    assert model.generation_config == expected.generation_config


def test_a_repository_with_its_own_code(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    cached = tmp_path / "models--owner--model"
    cls, path = make_checkpoint("LlamaForCausalLM", cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(path.name)
    (path / "own.py").write_text("from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): ...\n")
    edit_config(path, auto_map={"AutoModelForCausalLM": "own.Own"})
    assert type(hf.from_pretrained(AutoModelForCausalLM, path)) is cls
    for name in path, "owner/model":
        options = {"trust_remote_code": True, "cache_dir": tmp_path}
        model = hf.from_pretrained(AutoModelForCausalLM, name, **options)
        assert type(model).__name__ == "Own"
        assert_same_model(model, AutoModelForCausalLM.from_pretrained(name, **options))
    hf.save_pretrained(model, model.state_dict(), tmp_path / "out")
    assert (tmp_path / "out" / "own.py").exists()
    monkeypatch.setitem(AutoModelForCausalLM._model_mapping._extra_content, cls.config_class, WithSpeakers)
    (path / "speakers.txt").write_text("")
    assert type(hf.from_pretrained(AutoModelForCausalLM, path, trust_remote_code=True)) is WithSpeakers


class WithSpeakers(transformers.LlamaForCausalLM):
    """Loads as Qwen2.5-Omni does."""

    @classmethod
    def from_pretrained(cls, path, *arguments, **options):
        model = super().from_pretrained(path, *arguments, **options)
        model.speakers = Path(path, "speakers.txt").read_text()
        return model


def test_a_class_that_reads_files_of_its_own(llama):
    _, path = llama
    (path / "speakers.txt").write_text("alto")
    model = hf.from_pretrained(WithSpeakers, path)
    assert model.speakers == "alto"
    assert_same_model(model, WithSpeakers.from_pretrained(path))
    assert all(tensor.sources() for tensor in hf.trace_pretrained(WithSpeakers, path).values())


def test_a_class_with_another_loading_loop_is_refused(llama):
    class Other(transformers.LlamaForCausalLM):
        _load_pretrained_model = staticmethod(transformers.PreTrainedModel._load_pretrained_model)

    for load in hf.trace_pretrained, hf.from_pretrained:
        with pytest.raises(RuntimeError, match=r"did not run the loading loop.*Upgrade regiontensor"):
            load(Other, llama[1])


def test_converters_run_in_this_thread_and_see_the_process_unchanged(llama, monkeypatch):
    seen, materialize = [], transformers.core_model_loading._materialize_copy

    def state():
        return threading.get_ident(), dict(os.environ), transformers.logging.set_tqdm_hook(None)

    def watched(*arguments):
        seen.append(state())
        return materialize(*arguments)

    monkeypatch.setattr(transformers.core_model_loading, "_materialize_copy", watched)
    before = state()
    assert type(hf.from_pretrained(*llama)) is transformers.LlamaForCausalLM
    assert seen and all(each == before for each in seen)


def test_what_would_load_other_weights_is_refused(llama):
    cls, path = llama
    for device_map in "auto", 0:
        with pytest.raises(TypeError, match=r"`device_map`.*Pass `device`"):
            hf.from_pretrained(cls, path, device_map=device_map)
    with pytest.raises(TypeError, match=r"`target_lang`.*`load_adapter`"):
        hf.from_pretrained(cls, path, target_lang="fra")
    (path / "model.safetensors.index.json").write_text("{}")
    with pytest.raises(rt.CheckpointError, match="nothing says which is current"):
        hf.from_pretrained(cls, path)
    (path / "adapter_config.json").write_text("{}")
    with pytest.raises(rt.CheckpointError, match="PEFT adapter"):
        hf.from_pretrained(cls, path)


def test_a_missing_config_is_not_made_up(llama):
    cls, path = llama
    expected = cls.from_pretrained(path)
    (path / "config.json").unlink()
    with pytest.raises(rt.CheckpointError, match=r"not a directory with a config\.json"):
        hf.trace_pretrained(cls, path)
    assert_same_model(hf.from_pretrained(cls, path, config=expected.config), expected)


def test_an_auto_class_takes_the_language_model_out_of_a_multimodal_one(tmp_path):
    vision = KINDS["Qwen3VLMoeForConditionalGeneration"]["vision_config"]
    config = transformers.Qwen3_5Config(
        text_config={**DECODER, "layer_types": ["full_attention"] * 2}, vision_config=vision
    )
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(tmp_path)
    model = hf.from_pretrained(AutoModelForCausalLM, tmp_path)
    assert type(model.config) is transformers.Qwen3_5TextConfig
    assert_same_model(model, AutoModelForCausalLM.from_pretrained(tmp_path))


def test_a_converter_that_fails_leaves_nothing_switched_on(tmp_path):
    cls, path = make_checkpoint("Qwen3MoeForCausalLM", tmp_path)
    edit_weights(path, lambda tensors: tensors.pop("model.layers.0.mlp.experts.3.up_proj.weight"))
    environment = dict(os.environ)
    with pytest.raises(RuntimeError, match="conversion"):
        hf.trace_pretrained(cls, path)
    assert os.environ == environment
    assert type(torch.zeros(1)) is torch.Tensor
    assert transformers.logging.set_tqdm_hook(None) is None


def test_without_transformers_the_message_names_the_extra():
    code = "import sys; sys.modules['transformers'] = None; import regiontensor; regiontensor.hf"
    assert (
        "pip install 'regiontensor[hf]'"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


TOKENS = torch.tensor([[101, 2023, 2003, 1037, 102]])
PUBLISHED = {
    "openai-community/gpt2": ("AutoModelForCausalLM", {"input_ids": TOKENS}),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", {"input_ids": TOKENS, "decoder_input_ids": TOKENS}),
    "google-bert/bert-base-uncased": ("AutoModelForMaskedLM", {"input_ids": TOKENS}),
    "openai/whisper-tiny": (
        "AutoModelForSpeechSeq2Seq",
        {"input_features": torch.linspace(-1, 1, 240_000).view(1, 80, 3000), "decoder_input_ids": TOKENS},
    ),
}


@pytest.mark.download
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models_by_name(published, name):
    published(name)
    auto, inputs = PUBLISHED[name]
    cls = getattr(transformers, auto)
    model, expected = hf.from_pretrained(cls, name), cls.from_pretrained(name)
    assert_same_model(model, expected)
    # Kernels round differently on memory that is not aligned, as that of a mapped file can be.
    for parameter in expected.parameters():
        parameter.data = parameter.data.clone()
    with torch.no_grad():
        assert torch.equal(model(**inputs).logits, expected(**inputs).logits)
