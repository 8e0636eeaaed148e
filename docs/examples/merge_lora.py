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
# With any of these, the adapted model is not the stored base plus a scaled product.
VARIANTS = re.compile(r"use_(?!rslora)\w+|(?!eva_|megatron_)\w+_config|layer_replication|target_parameters|alora_\w+")
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


def convert(tensors, adapter: str, config=None):
    settings = read_settings(Path(adapter).expanduser() / "adapter_config.json")
    merged, factors = dict(tensors), {}
    for key, tensor in rt.open_checkpoint(adapter).items():
        key = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
        if match := FACTOR.fullmatch(key):
            factors.setdefault((match[1], bool(match[2])), {})[match[3]] = tensor
        else:  # trained whole: a bias, or one of `modules_to_save`
            name = base_name(key, tensors, config)
            check_shape(name, tensor, tensors[name])
            merged[name] = tensor.to(tensors[name].dtype)

    for (module, is_embedding), pair in factors.items():
        name = base_name(f"{module}.weight", tensors, config)
        if pair.keys() != {"A", "B"} or pair["A"].ndim != 2:
            raise rt.CheckpointError(f"The adapter of {module} is not a pair of matrices, lora_A and lora_B.")
        delta = pair["B"].float() @ pair["A"].float() * scaling(settings, module, rank=len(pair["A"]))
        if is_embedding or settings.get("fan_in_fan_out"):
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


def base_name(key, tensors, config):
    """A checkpoint may have been saved with or without its head, and so with or without a prefix such as `model.`."""
    names = [name for name in (key, key.partition(".")[2]) if name in tensors][:1]
    names = names or [name for name in tensors if name.partition(".")[2] == key]
    if TIED.fullmatch(key) and (config or {}).get("tie_word_embeddings", True):
        raise rt.CheckpointError(f"The adapter changes {key}, which may be tied. Untie the base model's head first.")
    if len(names) != 1:
        raise rt.CheckpointError(f"The adapter has {key}, which matches {len(names)} tensors of the base model.")
    if tensors[names[0]].dtype.itemsize == 1 or not tensors[names[0]].dtype.is_floating_point:
        raise rt.CheckpointError(f"{names[0]} is quantised. Dequantise it first.")
    return names[0]


def check_shape(name, new, old):
    if new.shape != old.shape:
        raise rt.CheckpointError(f"{name} is {list(old.shape)} in the base model and {list(new.shape)} in the adapter.")
