"""What `convert` writes loads in the library that its source came from."""

import json
import os

import diffusers
import peft
import pytest
import transformers
from stored import assert_same

from regiontensor.cli import main

pytestmark = pytest.mark.parametrize("in_place", [False, True])


def converted(source, in_place, *options):
    """With every weight doubled, so that the old files cannot pass for the new."""
    destination, function = source if in_place else source.with_name("out"), source.with_name("double.py")
    function.write_text("def convert(tensors): return {name: 2 * tensor for name, tensor in tensors.items()}")
    assert main(["convert", str(source), str(destination), "--overwrite", "--with", str(function), *options]) == 0
    return destination


def doubled(state):
    return {name: 2 * tensor for name, tensor in state.items()}


def llama():
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=8, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config)


def unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=2,
    )


@pytest.mark.parametrize("safe", [True, False])
def test_a_peft_adapter(tmp_path, in_place, safe):
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, init_lora_weights=False))
    model.save_pretrained(tmp_path / "in", safe_serialization=safe)
    loaded = peft.PeftModel.from_pretrained(llama(), converted(tmp_path / "in", in_place, "--max-shard-size", "100"))
    assert_same(peft.get_peft_model_state_dict(loaded), doubled(peft.get_peft_model_state_dict(model)))


@pytest.mark.parametrize("variant", [None, "fp16", "8bit-EMA"])
@pytest.mark.parametrize(
    "safe, old_size, new_size",
    [(True, "1GB", "1GB"), (True, "20KB", "1GB"), (True, "1GB", "20KB"), (False, "20KB", "9KB")],
)
def test_a_diffusers_component(tmp_path, in_place, variant, safe, old_size, new_size):
    model = unet()
    model.save_pretrained(tmp_path / "in", variant=variant, safe_serialization=safe, max_shard_size=old_size)
    out = converted(tmp_path / "in", in_place, "--max-shard-size", new_size)
    assert_same(type(model).from_pretrained(out, variant=variant).state_dict(), doubled(model.state_dict()))
    assert not any(".bin" in name for name in os.listdir(out))


def test_a_diffusers_lora_keeps_its_alpha(tmp_path, in_place):
    model = unet()
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=32, target_modules=["to_q"], init_lora_weights=False))
    model.save_lora_adapter(tmp_path / "in")
    loaded = unet()
    loaded.load_lora_adapter(
        converted(tmp_path / "in", in_place), prefix=None, adapter_name="default", use_safetensors=True
    )
    assert loaded.peft_config["default"].lora_alpha == 32
    assert_same(peft.get_peft_model_state_dict(loaded), doubled(peft.get_peft_model_state_dict(model)))


@pytest.mark.parametrize("size", ["1GB", "2KB"])
@pytest.mark.parametrize("form", ["variant", "tuned.safetensors", "model.fp16.safetensors", "model.safetensors"])
def test_a_transformers_model(tmp_path, in_place, form, size):
    model, source, variant = llama(), tmp_path / "in", "fp16" if form == "variant" else None
    model.save_pretrained(source, variant=variant)
    if not variant:
        (source / "model.safetensors").rename(source / form)
        config = json.loads((source / "config.json").read_text())
        (source / "config.json").write_text(json.dumps(config | {"transformers_weights": form}))
    loaded = type(model).from_pretrained(converted(source, in_place, "--max-shard-size", size), variant=variant)
    assert_same(loaded.state_dict(), doubled(model.state_dict()))
