"""Add a LoRA adapter, as PEFT saves it, to the weights of its base model.

regiontensor convert BASE DST --with merge_lora.py:convert --set adapter=DIRECTORY
"""

import json
import math
import re
from pathlib import Path

import regiontensor as rt

FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
TIED = re.compile(
    r"(.*\.)?(embed_tokens|embed_in|embed_out|wte|word_embeddings|shared|lm_head|decoder|proj_out)\.weight"
)
CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)")
# With any of these, the adapted model is not the stored base plus a scaled product.
VARIANTS = re.compile(r"use_(?!rslora)\w+|(?!eva_|megatron_)\w+_config|layer_replication|target_parameters|alora_\w+")
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


def convert(tensors, adapter: str, config=None):
    directory = Path(adapter).expanduser()
    settings = read_settings(directory / "adapter_config.json")
    # By name, since a trainer may have saved a whole model beside it.
    paths = [directory / "adapter_model.safetensors", directory / "adapter_model.bin"]
    merged, factors = dict(tensors), {}
    for key, tensor in rt.open_checkpoint(next(filter(Path.exists, paths), paths[0])).items():
        key = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
        if match := FACTOR.fullmatch(key):
            factors.setdefault((match[1], bool(match[2])), {})[match[3]] = tensor
        else:  # trained whole: a bias, or one of `modules_to_save`
            name = base_name(key, tensors, config)
            check_shape(name, tensor, tensors[name])
            merged[name] = tensor.to(tensors[name].dtype)
    if not factors:
        raise rt.CheckpointError(f"The adapter in {directory} has no lora_A or lora_B. Was it saved empty?")

    for (module, is_embedding), pair in factors.items():
        name = base_name(f"{module}.weight", tensors, config)
        if pair.keys() != {"A", "B"} or pair["A"].ndim != 2:
            raise rt.CheckpointError(f"The adapter of {module} is not a pair of matrices, lora_A and lora_B.")
        delta = pair["B"].float() @ pair["A"].float() * scaling(settings, module, rank=len(pair["A"]))
        if is_embedding or is_transposed(module, settings, config or {}):
            delta = delta.T
        check_shape(name, delta, merged[name])
        merged[name] = (merged[name].float() + delta).to(merged[name].dtype)
    return merged


def read_settings(path):
    if not path.is_file():
        raise rt.CheckpointError(f"{path} does not exist. Set `adapter` to the local directory that PEFT saved.")
    settings = json.loads(path.read_bytes())
    unusual = [key for key, value in settings.items() if value and VARIANTS.fullmatch(key)]
    unusual += ["peft_type"] * (settings.get("peft_type") != "LORA")
    unusual += ["init_lora_weights"] * (settings.get("init_lora_weights", True) not in PLAIN_INITIALISATIONS)
    if unusual:
        raise rt.CheckpointError(f"{path} has {unusual[0]}={settings.get(unusual[0])!r}, so it is not plain LoRA.")
    return settings


def scaling(settings, module, rank):
    patterns = (settings.get("alpha_pattern") or {}).items()
    alpha = next((alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), settings["lora_alpha"])
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def is_transposed(module, settings, config):
    """PEFT saves one flag for all layers, which is that of the last if it adapted both `Conv1D` and `Linear`."""
    if config.get("model_type") in CONV1D_MODELS:
        return bool(CONV1D.fullmatch(module))
    return settings.get("fan_in_fan_out")


def base_name(key, tensors, config):
    """A checkpoint may have been saved with or without its head, and so with or without a prefix such as `model.`."""
    names = [name for name in (key, key.partition(".")[2]) if name in tensors][:1]
    names = names or [name for name in tensors if name.partition(".")[2] == key]
    if TIED.fullmatch(key) and may_be_tied(key, tensors, config or {}):
        raise rt.CheckpointError(f"The adapter changes {key}, which may be tied. Untie the base model first.")
    if len(names) != 1:
        raise rt.CheckpointError(f"The adapter has {key}, which matches {len(names)} tensors of the base model.")
    if tensors[names[0]].dtype.itemsize == 1 or not tensors[names[0]].dtype.is_floating_point:
        raise rt.CheckpointError(f"{names[0]} is quantised. Dequantise it first.")
    return names[0]


def may_be_tied(key, tensors, config):
    """An encoder and a decoder share their embedding, whatever the config says of the head."""
    if key != "lm_head.weight" and any(name.split(".")[-2:] == ["shared", "weight"] for name in tensors):
        return True
    return config.get("tie_word_embeddings", True) or (config.get("text_config") or {}).get("tie_word_embeddings")


def check_shape(name, new, old):
    if new.shape != old.shape:
        raise rt.CheckpointError(f"{name} is {list(old.shape)} in the base model and {list(new.shape)} in the adapter.")
