"""Runs a recipe through the command line as it is, from `in` to `out`, and makes checkpoints for it."""

import json
import runpy
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from stored import assert_same

from regiontensor import recipes
from regiontensor.cli import main

EXAMPLES = Path(__file__).parent.parent / "docs" / "examples"
TOKENS = torch.tensor([[1, 5, 9, 2, 7]])


def recipe(name):
    return getattr(recipes, name, None) or runpy.run_path(str(EXAMPLES / f"{name}.py"))["convert"]


def store(tensors, config=None, directory="in"):
    Path(directory).mkdir(exist_ok=True)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, f"{directory}/model.safetensors")
    Path(directory, "config.json").write_text(json.dumps(config or {}))


def read_config(directory):
    return json.loads(Path(directory, "config.json").read_text())


def status(name, source="in", **settings):
    options = [
        f"--set={key}={json.dumps(value) if isinstance(value, list) else value}" for key, value in settings.items()
    ]
    reference = name if name in recipes.__all__ else f"{EXAMPLES / name}.py:convert"
    return main(["convert", str(source), "out", "--with", reference, *options])


def converted(name, source="in", *, takes_config=True, **settings):
    """What the command writes, having checked it against the same function on real tensors."""
    assert status(name, source, **settings) == 0
    found = load_file("out/model.safetensors")
    config = {"config": read_config(source)} if takes_config else {}
    assert_same(found, recipe(name)(load_file(f"{source}/model.safetensors"), **config, **settings))
    return found


def random_model(kind, directory="in", dtype=torch.float32, **options):
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **sizes | options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    model.save_pretrained(directory)
    return model


def llama(**options):
    return random_model("llama", **{"intermediate_size": 24, "num_key_value_heads": 2} | options)


def relative_error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def logits(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory)(TOKENS).logits


def fp8(*shape):
    return torch.randn(shape).to(torch.float8_e4m3fn)
