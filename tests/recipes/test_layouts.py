"""The recipes that fuse, stack, join and pad give what eager torch gives, and keep the model's meaning."""

import json
from pathlib import Path

import pytest
import torch
from recipe_runs import (
    TOKENS,
    converted,
    fp8,
    logits,
    random_model,
    read_config,
    status,
    store,
)
from safetensors.torch import load_file
from stored import assert_same
from torch.nn.functional import linear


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
