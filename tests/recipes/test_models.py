"""The conversions of whole models keep their meaning, and the demo runs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from recipe_runs import EXAMPLES, converted, llama, random_model
from torch.nn.functional import linear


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
