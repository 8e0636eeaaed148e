"""Each recipe, run through the command line as it is, gives what eager torch gives, and keeps the model's meaning."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from stored import assert_same
from torch.nn.functional import linear

import regiontensor as rt
from regiontensor.cli import main

EXAMPLES = Path(__file__).parent.parent / "docs" / "examples"
TOKENS = torch.tensor([[1, 5, 9, 2, 7]])


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    torch.manual_seed(0)


def recipe(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["convert"]


def store(tensors, config=None, directory="in"):
    Path(directory).mkdir(exist_ok=True)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, f"{directory}/model.safetensors")
    Path(directory, "config.json").write_text(json.dumps(config or {}))


def read_config(directory):
    return json.loads(Path(directory, "config.json").read_text())


def status(name, source="in", **settings):
    options = [f"--set={key}={value}" for key, value in settings.items()]
    return main(["convert", str(source), "out", "--with", f"{EXAMPLES / name}.py:convert", *options])


def converted(name, source="in", *, takes_config=True, **settings):
    """What the command writes, having checked it against the same function on real tensors."""
    assert status(name, source, **settings) == 0
    found = load_file("out/model.safetensors")
    config = {"config": read_config(source)} if takes_config else {}
    assert_same(found, recipe(name)(load_file(f"{source}/model.safetensors"), **config, **settings))
    return found


@pytest.fixture
def refused(capsys):
    def check(name, words, **settings):
        capsys.readouterr()
        assert status(name, **settings) == 2
        message = capsys.readouterr().err
        assert words in message and "Traceback" not in message
        assert not Path("out").exists()

    return check


def random_model(kind, directory="in", **options):
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **sizes, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    model.save_pretrained(directory)
    return model


def llama(**options):
    return random_model("llama", **{"intermediate_size": 24, "num_key_value_heads": 2} | options)


def logits(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory)(TOKENS).logits


@pytest.mark.parametrize("biases", ["", "qkv", "qv"])
def test_fuse_qkv(biases):
    tensors = {f"attn.{role}_proj.weight": torch.randn(rows, 6) for role, rows in zip("vqko", (2, 8, 2, 6))}
    tensors |= {f"attn.{role}_proj.bias": torch.randn(len(tensors[f"attn.{role}_proj.weight"])) for role in biases}
    store(tensors)
    fused, x = converted("fuse_qkv", takes_config=False), torch.randn(3, 6)
    assert len(fused) == 2 + bool(biases)
    apart = [linear(x, tensors[f"attn.{role}_proj.weight"], tensors.get(f"attn.{role}_proj.bias")) for role in "qkv"]
    together = linear(x, fused["attn.qkv_proj.weight"], fused.get("attn.qkv_proj.bias"))
    torch.testing.assert_close(together, torch.cat(apart, 1))


def test_fuse_qkv_leaves_cross_attention():
    store({f"{kind}_attn.{role}_proj.weight": torch.randn(4, 4) for kind in ("self", "encoder") for role in "qkv"})
    expected = {"self_attn.qkv_proj.weight", *(f"encoder_attn.{role}_proj.weight" for role in "qkv")}
    assert converted("fuse_qkv", takes_config=False).keys() == expected


def test_fuse_qkv_refuses(refused):
    weights = {f"attn.{role}_proj.weight": torch.ones(4, 4) for role in "qkv"}
    for tensors, words in [
        (weights | {"attn.k_proj.weight_scale": torch.ones(())}, "k_proj.weight_scale"),
        (weights | {"attn.k_proj.weight": torch.ones(4, 5)}, "same input"),
        ({"attn.k_proj.weight": torch.ones(4, 4)}, "Cannot fuse"),
        ({"attn.qkv_proj.weight": torch.ones(4, 4)}, "nothing to fuse"),
    ]:
        store(tensors)
        refused("fuse_qkv", words)


@pytest.mark.parametrize(
    "kind, options",
    [("mixtral", {"num_local_experts": 12}), ("qwen3_moe", {"num_experts": 12, "moe_intermediate_size": 8})],
)
def test_stack_experts_as_transformers_holds_them(kind, options):
    model = random_model(kind, intermediate_size=8, num_key_value_heads=2, **options)
    stacked = converted("stack_experts", takes_config=False)
    assert_same({name.replace("block_sparse_moe", "mlp"): t for name, t in stacked.items()}, model.state_dict())


def test_stack_experts_with_biases_or_gaps(refused):
    tensors = {
        f"experts.{expert}.{role}_proj.{kind}": torch.randn(shape)
        for expert in range(3)
        for role in ("gate", "up", "down")
        for kind, shape in [("weight", (2, 2)), ("bias", (2,))]
    }
    store({name: tensor for name, tensor in tensors.items() if not name.startswith("experts.1.")})
    refused("stack_experts", "Expert 1")
    store(tensors | {"experts.0.up_proj.weight_scale_inv": torch.ones(1, 1)})
    refused("stack_experts", "Dequantise")
    store(tensors)
    biases = converted("stack_experts", takes_config=False)["experts.gate_up_proj_bias"]
    assert torch.equal(biases[2], torch.cat([tensors["experts.2.gate_proj.bias"], tensors["experts.2.up_proj.bias"]]))


def fp8(*shape):
    return torch.randn(shape).to(torch.float8_e4m3fn)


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


def store_ranks(embedding_dimension, **changes):
    splits = {"tok_embeddings": (20, 8, embedding_dimension), "output": (20, 8, 0)}
    splits |= {f"layers.0.attention.{n}": s for n, s in {"wq": (8, 8, 0), "wk": (4, 8, 0), "wo": (8, 8, 1)}.items()}
    splits |= {f"layers.0.feed_forward.{n}": s for n, s in {"w1": (12, 8, 0), "w2": (8, 12, 1)}.items()}
    whole = {f"{name}.weight": torch.randn(split[:2]).bfloat16() for name, split in splits.items()}
    copies = {"norm.weight": torch.randn(8), "rope.freqs": torch.randn(2)}
    Path("in").mkdir(exist_ok=True)
    for rank in range(4):
        own = {name: t.chunk(4, splits[name[: -len(".weight")]][2])[rank].clone() for name, t in whole.items()}
        torch.save(own | copies | (changes if rank == 2 else {}), f"in/consolidated.{rank:02}.pth")
    Path("in/params.json").write_text(json.dumps({"dim": 8, "n_heads": 8, "n_kv_heads": 4}))
    return whole | copies


@pytest.mark.parametrize("embedding_dimension", [0, 1])
def test_merge_ranks(embedding_dimension):
    whole = store_ranks(embedding_dimension)
    assert status("merge_ranks") == 0
    assert_same(load_file("out/model.safetensors"), whole)
    assert Path("out/params.json").exists()


def test_merge_ranks_refuses(refused):
    store_ranks(0, **{"norm.weight": torch.zeros(8)})
    refused("merge_ranks", "norm.weight differs")
    store_ranks(0, **{"output.weight": fp8(5, 8)})
    refused("merge_ranks", "output.weight is quantised")
    store_ranks(0, extra=torch.zeros(8))
    refused("merge_ranks", "different names")
    store_ranks(0)
    Path("in/params.json").write_text(json.dumps({"dim": 8, "n_heads": 8, "n_kv_heads": 2}))
    refused("merge_ranks", "wk.weight 4 rows")
    store_ranks(0)
    Path("in/consolidated.03.pth").unlink()
    refused("merge_ranks", "A file is missing")


@pytest.mark.parametrize("kind", ["gpt2", "phi"])  # a tied head; a head of its own, with a bias
def test_pad_vocabulary(kind):
    before = random_model(kind, intermediate_size=24)(TOKENS).logits
    converted("pad_vocabulary", multiple=32)
    expected = torch.cat([before, before.mean(-1, keepdim=True).expand(-1, -1, 14)], -1)
    torch.testing.assert_close(logits("out"), expected)


def test_pad_vocabulary_updates_every_size_that_it_changes():
    def config(size):
        sizes = {"vocab_size": size, "decoder_vocab_size": size, "decoder": {"vocab_size": size}}
        return sizes | {"type_vocab_size": 2, "unpadded_vocab_size": 50, "text_config": None}

    store({"shared.weight": torch.randn(50, 4)}, config(50))
    converted("pad_vocabulary")
    assert read_config("out") == config(128)


def test_pad_vocabulary_refuses(refused):
    store({"embed_tokens.weight": torch.ones(58, 4), "lm_head.weight": torch.ones(50, 4)}, {"vocab_size": 50})
    refused("pad_vocabulary", "embed_tokens.weight [58, 4]")
    store({"wte.weight": torch.ones(50, 4), "final_logits_bias": torch.ones(1, 50)}, {"vocab_size": 50})
    refused("pad_vocabulary", "final_logits_bias")
    store({"wte.weight": fp8(50, 4)}, {"vocab_size": 50})
    refused("pad_vocabulary", "quantised")
    store({"wte.weight": torch.ones(64, 4)}, {"vocab_size": 50})
    refused("pad_vocabulary", "No tensor")


def test_gpt2_keeps_its_meaning():
    block, x = random_model("gpt2").transformer.h[1], torch.randn(3, 16)
    tensors = converted("gpt2")

    def apply(name):
        return linear(x, tensors[f"transformer.h.1.{name}.weight"], tensors[f"transformer.h.1.{name}.bias"])

    torch.testing.assert_close(torch.cat([apply(f"attn.{role}_proj") for role in "qkv"], 1), block.attn.c_attn(x))
    torch.testing.assert_close(apply("attn.c_proj"), block.attn.c_proj(x))
    torch.testing.assert_close(apply("mlp.c_fc"), block.mlp.c_fc(x))


def test_smollm2_keeps_its_meaning():
    layer, x = llama(attention_bias=True, mlp_bias=True).model.layers[1], torch.randn(16)
    tensors = converted("smollm2")

    def apply(name):
        return linear(x, tensors[f"model.layers.1.{name}.weight"], tensors[f"model.layers.1.{name}.bias"])

    q, k, v = (getattr(layer.self_attn, f"{role}_proj")(x).view(-1, 4) for role in "qkv")
    q, k = q[:, [0, 2, 1, 3]], k[:, [0, 2, 1, 3]]
    torch.testing.assert_close(apply("self_attn.qkv_proj"), torch.cat([*q[:2], k[0], v[0], *q[2:], k[1], v[1]]))
    torch.testing.assert_close(apply("mlp.gate_up_proj"), torch.cat([layer.mlp.gate_proj(x), layer.mlp.up_proj(x)]))


@pytest.mark.download
@pytest.mark.parametrize(
    "name, model, count",
    [("gpt2", "openai-community/gpt2", 196), ("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", 182)],
)
def test_published_models(published, name, model, count):
    source = Path(published(model))
    assert len(converted(name, source)) == count
    for companion in "config.json", "tokenizer.json":
        assert Path("out", companion).read_bytes() == (source / companion).read_bytes()


def test_demo():
    done = subprocess.run([sys.executable, EXAMPLES / "demo.py"], capture_output=True, text=True, check=True)
    assert done.stdout.count("bit for bit") == 2
