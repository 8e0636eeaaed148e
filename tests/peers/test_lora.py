"""What the LoRA recipe writes loads in transformers as the model that peft's `merge_and_unload` gives."""

import json
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
from stored import assert_same

from regiontensor.cli import main

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 50, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
VISION = SIZES | {"image_size": 8, "patch_size": 4}

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("recipe_directory")]


def save_base(name, tied=False, dtype=torch.float32):
    kind, tie = getattr(transformers, name), {"tie_word_embeddings": tied}
    options = {"text_config": TEXT | tie, "vision_config": dict(VISION)} if "Conditional" in name else TEXT
    options = {
        "MixtralForCausalLM": TEXT | {"num_local_experts": 2},
        "T5ForConditionalGeneration": {"vocab_size": 50, "d_model": 16, "d_ff": 24, "d_kv": 4, "num_layers": 1},
        "BartForConditionalGeneration": {"vocab_size": 50, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1},
    }.get(name, options)
    kind(kind.config_class(**options, **tie)).to(dtype).save_pretrained("base")
    return kind


def load(kind, vocabulary):
    model = kind.from_pretrained("base")
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def save_adapter(kind, vocabulary=None, **options):
    options = {"target_modules": "all-linear", "r": 4, "lora_alpha": 6} | options
    model = peft.get_peft_model(load(kind, vocabulary), peft.LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.3)
    # peft does not notice a resized vocabulary in the config of a text model within another.
    unnoticed = vocabulary and hasattr(model.config, "text_config")
    model.save_pretrained("adapter", save_embedding_layers=True if unnoticed else "auto")


def merge(destination="out", *options):
    return main(["convert", "base", destination, "--with", "merge_lora", "--set", "adapter=adapter", *options])


def assert_agrees(kind, vocabulary=None):
    expected = peft.PeftModel.from_pretrained(load(kind, vocabulary), "adapter").merge_and_unload()
    assert merge() == 0
    found, report = kind.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert_same(found.state_dict(), expected.state_dict())
    assert found.config.get_text_config().vocab_size == (vocabulary or 50)
    if found.config.tie_word_embeddings:
        assert found.get_input_embeddings().weight is found.get_output_embeddings().weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "name",
    [
        *("LlamaForCausalLM", "GPT2LMHeadModel", "GPTNeoXForCausalLM", "BertForMaskedLM", "T5ForConditionalGeneration"),
        *("LlavaForConditionalGeneration", "Gemma3ForConditionalGeneration", "PaliGemmaForConditionalGeneration"),
    ],
)
def test_all_linear_layers(name, dtype):
    save_adapter(kind := save_base(name, tied=True, dtype=dtype), use_rslora=True)
    assert_agrees(kind)


@pytest.mark.parametrize("vocabulary", [None, 53, 47])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("saved", [None, ["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "LlavaForConditionalGeneration"])
def test_embeddings_that_are_saved_whole(name, saved, tied, vocabulary):
    kind = save_base(name, tied, torch.bfloat16)
    save_adapter(kind, vocabulary, target_modules=["q_proj"], modules_to_save=saved)
    assert_agrees(kind, vocabulary)


def test_embeddings_that_peft_keeps_tied():
    kind = save_base("LlamaForCausalLM", tied=True)
    save_adapter(kind, 53, modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    assert_agrees(kind, 53)


@pytest.mark.parametrize("vocabulary", [None, 53])
def test_factors_of_embeddings(vocabulary):
    kind = save_base("LlamaForCausalLM", dtype=torch.bfloat16)
    save_adapter(kind, vocabulary, target_modules=["embed_tokens", "lm_head"])
    assert_agrees(kind, vocabulary)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("indices", [[52, 3], {"embed_tokens": [52, 3]}])
def test_trainable_tokens(indices, tied):
    kind = save_base("LlamaForCausalLM", tied, torch.bfloat16)
    save_adapter(kind, 53, trainable_token_indices=indices)
    assert_agrees(kind, 53)


def test_factors_of_an_embedding_whose_tied_head_is_saved_whole():
    kind = save_base("LlamaForCausalLM", tied=True)
    save_adapter(kind, target_modules=["embed_tokens"], modules_to_save=["lm_head"])
    assert_agrees(kind)


def test_a_head_that_transformers_renames_and_that_has_a_bias():
    for name, saved in ("GPTNeoXForCausalLM", ["embed_in", "lm_head", "embed_out"]), ("PhiForCausalLM", ["lm_head"]):
        save_adapter(kind := save_base(name), 53, modules_to_save=saved)
        assert_agrees(kind, 53)
        Path("out").rename(name)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "saved, vocabulary",
    [(["cls"], None), (["cls"], 53), (["decoder"], None), (["embeddings"], None), (["transform"], None)],
)
def test_saved_modules_around_two_groups_of_ties(saved, vocabulary, tied):
    kind = save_base("BertForMaskedLM", tied)
    save_adapter(kind, vocabulary, target_modules=["query"], modules_to_save=saved)
    assert_agrees(kind, vocabulary)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bias", ["none", "all"])
def test_factors_with_a_bias(bias, dtype):
    kind = save_base("BertForMaskedLM", True, dtype)
    save_adapter(kind, target_modules=["query", "key"], lora_bias=True, bias=bias, rank_pattern={"key": 2})
    assert_agrees(kind)


@pytest.mark.parametrize("vocabulary", [53, 47])
def test_the_bias_of_the_logits_follows_the_vocabulary(vocabulary):
    model = (kind := save_base("BartForConditionalGeneration", tied=True)).from_pretrained("base")
    model.final_logits_bias.normal_()
    model.save_pretrained("base")
    save_adapter(kind, vocabulary, target_modules=["q_proj"])
    assert_agrees(kind, vocabulary)


@pytest.mark.parametrize(
    "change, words",
    [({"r": 8}, "rank 4"), ({"rank_pattern": {"q_proj": 2}}, "rank 4"), ({"modules_to_save": ["mlp"]}, "lacks model.")],
)
def test_a_config_that_peft_fails_on_is_refused(capsys, change, words):
    save_adapter(kind := save_base("LlamaForCausalLM"), target_modules=["q_proj"])
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises((RuntimeError, KeyError)):
        peft.PeftModel.from_pretrained(load(kind, None), "adapter")
    assert merge() == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    "choice",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": r".*\.0\..*_proj"},
        {"target_modules": ["q_proj", "up_proj"], "exclude_modules": ["mlp.up_proj"]},
        {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": 0},
        {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
    ],
)
def test_factors_that_peft_would_ignore_are_refused(capsys, choice):
    save_adapter(kind := save_base("LlamaForCausalLM"), **choice)
    assert_agrees(kind)
    narrower = Path("adapter/adapter_config.json").read_text()
    save_adapter(kind, target_modules=["q_proj", "up_proj"])
    Path("adapter/adapter_config.json").write_text(narrower)
    assert merge("other") == 2
    assert "which PEFT would ignore" in capsys.readouterr().err


def test_attention_beside_experts_that_transformers_joins():
    save_adapter(kind := save_base("MixtralForCausalLM"), target_modules=["q_proj"])
    assert_agrees(kind)


def test_factors_of_a_tied_embedding_are_refused(capsys):
    save_adapter(save_base("LlamaForCausalLM", tied=True), target_modules=["lm_head"])
    assert merge() == 2
    assert "lm_head.weight, which is tied" in capsys.readouterr().err


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("template", ["new", {"default": "new", "tool_use": "tools"}])
def test_the_tokenizer_of_the_adapter(template, in_place):
    save_adapter(save_base("LlamaForCausalLM"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="old", eos_token="a")
    tokenizer.save_pretrained("base")
    Path("base/special_tokens_map.json").write_text('{"eos_token": "a"}')
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = template
    tokenizer.save_pretrained("adapter")
    assert (merge("base", "--overwrite") if in_place else merge()) == 0
    found = transformers.AutoTokenizer.from_pretrained("base" if in_place else "out")
    assert (found.chat_template, found.eos_token, found.encode("<end>")) == (template, "<end>", [2])
