"""A merged model computes what the base and its adapter compute."""

import json
from pathlib import Path

import pytest
import torch
from recipe_runs import (
    TOKENS,
    converted,
    fp8,
    llama,
    logits,
    random_model,
    read_config,
    status,
    store,
)
from safetensors.torch import save_file
from stored import assert_same


def store_adapter(tensors, **settings):
    Path("adapter").mkdir(exist_ok=True)
    save_file({f"base_model.model.{name}": t for name, t in tensors.items()}, "adapter/adapter_model.safetensors")
    Path("adapter/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 6} | settings))


def adapt(model, path, rank, inputs, outputs, scaling):
    """Makes the module compute what LoRA computes, with no merging. Gives the adapter's tensors."""
    module, a, b = model.get_submodule(path), torch.randn(rank, inputs) / 4, torch.randn(outputs, rank) / 4
    if isinstance(module, torch.nn.Embedding):
        module.register_forward_hook(lambda _, x, y: y + a.T[x[0]] @ b.T * scaling)
        return {f"{path}.lora_embedding_A": a, f"{path}.lora_embedding_B": b}
    module.register_forward_hook(lambda _, x, y: y + x[0] @ a.T @ b.T * scaling)
    return {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}


@pytest.mark.parametrize("stabilised", [False, True])
def test_merge_lora(stabilised):
    model, power = llama(tie_word_embeddings=False), 0.5 if stabilised else 1
    tensors = adapt(model, "model.layers.0.self_attn.q_proj", 4, 16, 16, 6 / 4**power)
    tensors |= adapt(model, "model.layers.1.mlp.up_proj", 2, 16, 24, 10 / 2**power)
    tensors |= adapt(model, "model.embed_tokens", 4, 50, 16, 6 / 4**power)
    tensors["model.embed_tokens.base_layer.weight"] = model.model.embed_tokens.weight.mul_(2)
    tensors["lm_head.weight"] = model.lm_head.weight.normal_()
    store_adapter(tensors, use_rslora=stabilised, alpha_pattern={"up_proj": 10, "proj": 99}, use_dora=False)
    converted("merge_lora", adapter="adapter")
    torch.testing.assert_close(logits("out"), model(TOKENS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("flag", [False, True])
def test_merge_lora_into_conv1d_saved_without_its_prefix(flag):
    model = random_model("gpt2")
    store(model.transformer.state_dict(), read_config("in"))
    store_adapter(adapt(model, "transformer.h.1.attn.c_proj", 2, 16, 16, 3), fan_in_fan_out=flag)
    converted("merge_lora", adapter="adapter")
    torch.testing.assert_close(logits("out"), model(TOKENS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_merge_lora_beside_a_whole_model(suffix):
    store({"q.weight": torch.zeros(2, 2)})
    store({"q.weight": torch.full((2, 2), 9.0)}, directory="adapter")
    store_adapter({"q.lora_A.weight": torch.ones(1, 2), "q.lora_B.weight": torch.ones(2, 1)})
    Path("adapter/adapter_model.safetensors").rename(f"adapter/adapter_model.{suffix}")
    assert_same(converted("merge_lora", adapter="adapter"), {"q.weight": torch.full((2, 2), 6.0)})


@pytest.mark.parametrize(
    "other, config", [("shared.weight", {}), ("norm.weight", {"text_config": {"tie_word_embeddings": True}})]
)
def test_merge_lora_refuses_ties_that_the_top_of_the_config_denies(refused, other, config):
    name = "encoder.embed_tokens"
    store(dict.fromkeys([f"{name}.weight", other], torch.ones(2, 2)), {"tie_word_embeddings": False} | config)
    store_adapter({f"{name}.lora_embedding_{factor}": torch.ones(2, 2) for factor in "AB"})
    refused("merge_lora", "tied", adapter="adapter")


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"peft_type": "LORA",',
        "[]",
        '{"peft_type": "LORA"}',
        '{"peft_type": "LORA", "lora_alpha": "16"}',
        '{"peft_type": "LORA", "lora_alpha": NaN}',
        '{"peft_type": "LORA", "lora_alpha": 16, "use_rslora": "false"}',
        '{"peft_type": "LORA", "lora_alpha": 16, "alpha_pattern": ["q"]}',
        '{"peft_type": "LORA", "lora_alpha": 16, "alpha_pattern": {"q(": 2}}',
        '{"peft_type": "LORA", "lora_alpha": 16, "alpha_pattern": {"a{99999999999}": 2}}',
        '{"peft_type": "LORA", "lora_alpha": 16, "rank_pattern": {"a{99999999999}": 2}}',
        '{"peft_type": "LORA", "lora_alpha": 16, "r": "x"}',
        pytest.param("[" * 100_000, id="nested"),
    ],
)
def test_merge_lora_with_a_malformed_config(refused, text):
    store({"q.weight": torch.zeros(2, 2)})
    store_adapter({"q.lora_A.weight": torch.ones(1, 2), "q.lora_B.weight": torch.ones(2, 1)})
    Path("adapter/adapter_config.json").write_text(text)
    refused("merge_lora", "adapter_config.json is malformed", adapter="adapter")


@pytest.mark.parametrize("known", [False, True])
def test_merge_lora_with_a_larger_vocabulary(refused, known):
    model = llama(tie_word_embeddings=False)
    store(model.state_dict(), read_config("in") | ({} if known else {"architectures": ["Unknown"]}))
    model.resize_token_embeddings(53, mean_resizing=False)
    tensors = adapt(model, "model.layers.0.self_attn.q_proj", 4, 16, 16, 6 / 4)
    tensors["model.embed_tokens.weight"] = model.model.embed_tokens.weight.data
    store_adapter(tensors)
    refused("merge_lora", "vocabulary of 53 but no lm_head.weight", adapter="adapter")
    store_adapter(tensors | {"lm_head.weight": model.lm_head.weight.data})
    converted("merge_lora", adapter="adapter")
    torch.testing.assert_close(logits("out"), model(TOKENS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "own, kept, added",
    [
        ({}, "tokenizer.json tokenizer_config.json added_tokens.json chat_template.jinja chat_template.json", {}),
        ({"chat_template.jinja": "new"}, "tokenizer.json tokenizer_config.json added_tokens.json", {}),
        ({"tokenizer.model": "new", "tokenizer_config.json": "{}"}, "chat_template.jinja chat_template.json", {}),
        ({"vocab.txt": "new", "tokenizer_config.json": '{"chat_template": "t"}'}, "", {"chat_template.jinja": "t"}),
    ],
)
def test_merge_lora_takes_the_tokenizer_of_the_adapter(own, kept, added):
    store({"q.weight": torch.zeros(2, 2)})
    store_adapter({"q.lora_A.weight": torch.ones(1, 2), "q.lora_B.weight": torch.ones(2, 1)})
    for name in ["LICENSE", "tokenizer.json", "tokenizer_config.json", "added_tokens.json"]:
        Path("in", name).write_text("old")
    for suffix in "jinja", "json":
        Path(f"in/chat_template.{suffix}").write_text("old")
    for name, text in (own | {"README.md": "about the adapter"}).items():
        Path("adapter", name).write_text(text)
    assert status("merge_lora", adapter="adapter") == 0
    found = {path.name: path.read_text() for path in Path("out").iterdir() if path.stem not in ("model", "config")}
    assert found == dict.fromkeys(["LICENSE", *kept.split()], "old") | own | added


def test_merge_lora_refuses(refused):
    def pair(module, outputs=4):
        return {f"{module}.lora_A.weight": torch.ones(2, 4), f"{module}.lora_B.weight": torch.ones(outputs, 2)}

    store({"q.weight": torch.ones(4, 4), "k.weight": fp8(4, 4), "embed_tokens.weight": torch.ones(4, 4)})
    for tensors, settings, words in [
        (pair("q"), {"use_dora": True}, "use_dora"),
        (pair("q"), {"init_lora_weights": "pissa"}, "pissa"),
        (pair("q"), {"kasa_config": {"beta": 1}}, "kasa_config"),
        (pair("q"), {"peft_type": "ADALORA"}, "ADALORA"),
        (pair("q") | {"q.lora_B.bias": torch.ones(4)}, {}, "lora_B.bias"),
        (pair("q") | {"q.lora_B.bias": torch.ones(4)}, {"lora_bias": True}, "has no q.bias"),
        (pair("q"), {"lora_bias": True}, "lacks q.lora_B.bias"),
        (pair("q"), {"target_modules": ["k", "aq"]}, "q, which PEFT would ignore"),
        (pair("q"), {"target_modules": "q("}, "malformed"),
        (pair("q"), {"r": 4}, "q have rank 2"),
        (pair("q"), {"r": 0}, "q have rank 2"),
        (pair("q"), {"r": 2, "rank_pattern": {"q": 3}}, "give 3"),
        (pair("q") | {"q.lora_B.weight": torch.ones(4, 3)}, {}, "of one rank"),
        (pair("q"), {"modules_to_save": ["score", "embed_tokens"]}, "lacks embed_tokens.weight"),
        (pair("q", outputs=1), {}, "[1, 4] in the adapter"),
        ({}, {}, "saved empty"),
        (pair("k"), {}, "quantised"),
        (pair("v"), {}, "matches 0"),
        (pair("embed_tokens"), {}, "tied"),
    ]:
        store_adapter(tensors, **settings)
        refused("merge_lora", words, adapter="adapter")
    refused("merge_lora", "--set adapter=")
    store_adapter(pair("q"))
    Path("adapter/tokenizer_config.json").write_text("[" * 100_000)
    refused("merge_lora", "tokenizer_config.json is malformed", adapter="adapter")
