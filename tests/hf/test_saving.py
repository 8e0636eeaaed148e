"""Transformers' own `save_pretrained` is the oracle."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from tiny_models import KINDS, assert_same_model, assert_same_tensors

import regiontensor as rt
from regiontensor import hf


def on_meta(cls, path):
    with torch.device("meta"):
        return cls(cls.config_class.from_pretrained(path))


def assert_same_files(found, expected):
    texts = [{file.name: file.read_text() for file in side.glob("*.json")} for side in (found, expected)]
    assert texts[0] == texts[1]
    assert_same_tensors(load_file(found / "model.safetensors"), load_file(expected / "model.safetensors"))


@pytest.mark.parametrize("kind", KINDS)
def test_equals_transformers(tiny, kind, tmp_path):
    cls, path = tiny(kind)
    model = cls.from_pretrained(path)
    hf.save_pretrained(model, model.state_dict(), tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


@pytest.mark.filterwarnings("ignore:.*single process")
@pytest.mark.parametrize("kind", KINDS)
def test_a_training_run_exports_through_a_model_on_meta(tiny, kind, tmp_path):
    cls, path = tiny(kind)
    dcp.save(cls.from_pretrained(path).state_dict(), checkpoint_id=tmp_path / "run")
    hf.save_pretrained(on_meta(cls, path), rt.open_checkpoint(tmp_path / "run"), tmp_path / "out")
    assert_same_tensors(load_file(tmp_path / "out" / "model.safetensors"), load_file(path / "model.safetensors"))


@pytest.mark.filterwarnings("ignore:.*single process")
@pytest.mark.parametrize("writer", ["torch", "transformers"])
def test_a_model_loaded_from_a_distributed_save_still_exports_the_hub_layout(tiny, tmp_path, writer):
    cls, path = tiny("Qwen3MoeForCausalLM")
    model, run = cls.from_pretrained(path), tmp_path / "run"
    storage = (
        dcp.FileSystemWriter(run) if writer == "torch" else dcp.HuggingFaceStorageWriter(run, save_distributed=True)
    )
    dcp.save(model.state_dict(), storage_writer=storage)
    model.config.save_pretrained(run)
    hf.save_pretrained(hf.from_pretrained(cls, run, device="meta"), hf.trace_pretrained(cls, run), tmp_path / "out")
    assert_same_tensors(load_file(tmp_path / "out" / "model.safetensors"), load_file(path / "model.safetensors"))
    if writer == "transformers":
        assert_same_model(hf.from_pretrained(cls, run), cls.from_pretrained(run))
        model.save_pretrained(run)  # transformers would go on reading the older shards
        with pytest.raises(rt.CheckpointError, match="nothing says which is current"):
            hf.trace_pretrained(cls, run)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_wrappers_are_looked_through(tiny, tmp_path):
    cls, path = tiny("MixtralForCausalLM")
    model = cls.from_pretrained(path)
    hf.save_pretrained(torch.nn.DataParallel(torch.compile(model, backend="eager")), model.state_dict(), tmp_path)
    assert_same_files(tmp_path, path)


def test_models_that_only_transformers_can_save_are_refused(tiny, tmp_path):
    cls, path = tiny("LlamaForCausalLM")
    tensors = hf.trace_pretrained(cls, path)
    with pytest.raises(TypeError, match="Expected a transformers model"):
        hf.save_pretrained(cls, tensors, tmp_path)
    for attribute, message in ("hf_quantizer", "is quantised"), ("peft_config", "has PEFT adapters"):
        model = on_meta(cls, path)
        setattr(model, attribute, object())
        with pytest.raises(rt.CheckpointError, match=message):
            hf.save_pretrained(model, tensors, tmp_path)


def test_the_config_describes_the_tensors(tiny, tmp_path):
    cls, path = tiny("MixtralForCausalLM")
    model, tensors = on_meta(cls, path), hf.trace_pretrained(cls, path, dtype=torch.bfloat16)
    hf.save_pretrained(model, tensors, tmp_path, max_shard_size="50KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_same_tensors(cls.from_pretrained(tmp_path).state_dict(), rt.load(tensors))
    assert model.config.dtype == torch.float32


def test_a_checkpoint_is_replaced_only_when_asked(llama):
    cls, path = llama
    model, tensors = on_meta(cls, path), hf.trace_pretrained(cls, path, dtype=torch.float16)
    expected = rt.load(tensors)
    with pytest.raises(rt.CheckpointError, match="overwrite=True"):
        hf.save_pretrained(model, tensors, path)
    assert cls.from_pretrained(path).dtype == torch.float32
    hf.save_pretrained(model, tensors, path, overwrite=True)
    assert_same_tensors(cls.from_pretrained(path).state_dict(), expected)


@pytest.mark.parametrize("name", ["lm_head.weight", "model.embed_tokens.weight"])
def test_one_name_of_a_tie_is_enough(tiny, tmp_path, name):
    cls, path = tiny("LlamaForCausalLM")
    tensors = hf.trace_pretrained(cls, path)
    del tensors[name]
    hf.save_pretrained(hf.from_pretrained(cls, path, device="meta"), tensors, tmp_path)
    assert_same_files(tmp_path, path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), r"Missing.*'model\.norm\.weight'"),
        (lambda t: t.update({"optimizer.step": torch.ones(())}), r"Unexpected.*'optimizer\.step'"),
        (lambda t: t.update({"model.norm.weight": torch.ones(3)}), r"'model\.norm\.weight' has shape \[3\]"),
        (lambda t: t.update({"lm_head.weight": t["lm_head.weight"] + 1}), "their values differ"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tiny, tmp_path, change, message):
    cls, path = tiny("LlamaForCausalLM")
    tensors = hf.trace_pretrained(cls, path)
    change(tensors)
    with pytest.raises(rt.CheckpointError, match=message):
        hf.save_pretrained(on_meta(cls, path), tensors, tmp_path / "out")
    assert not (tmp_path / "out").exists()
