"""Pad the vocabulary to a multiple, so that it divides among ranks, and update `vocab_size` in config.json.

    regiontensor convert SRC DST --with pad_vocabulary.py:convert [--set multiple=256]

New rows are the mean of the old ones, so a new token's logit is the mean logit. Rows of zeros would give it a logit of
0, which wins wherever the real ones are negative, as GPT-2's are.
"""

import re

import torch

import regiontensor as rt

BY_TOKEN = re.compile(
    r"(.*\.)?(embed_tokens|embed_in|embed_out|tok_embeddings|word_embeddings|wte|shared|lm_head|proj_out|predictions)"
    r"(\.decoder)?\.(weight|bias)"
)
SIZES = re.compile(r"((encoder|decoder|src|tgt|padded)_)?vocab_size")


def convert(tensors, config, multiple=128):
    section = config.get("text_config") or config
    if "vocab_size" not in section or multiple < 1:
        raise rt.CheckpointError("Padding needs a vocab_size in config.json, and a positive `multiple`.")
    size = section["vocab_size"]
    added = -size % multiple
    names = [name for name, tensor in tensors.items() if size in tensor.shape or BY_TOKEN.fullmatch(name)]
    if not any(size in tensors[name].shape for name in names):
        raise rt.CheckpointError(f"No tensor has a dimension of {size}, which is the vocab_size in config.json.")
    padded = dict(tensors)
    for name in names:
        tensor = tensors[name]
        if not BY_TOKEN.fullmatch(name) or len(tensor) != size:
            raise rt.CheckpointError(f"{name} {list(tensor.shape)} may depend on the vocabulary, in an unknown way.")
        if tensor.dtype.itemsize == 1 or not tensor.dtype.is_floating_point:
            raise rt.CheckpointError(f"{name} is quantised. Dequantise it first.")
        if added:
            padded[name] = torch.cat([tensor, tensor.mean(0).expand(added, *tensor.shape[1:])])
    resize(config, size, size + added)
    return padded


def resize(config, old, new):
    for key, value in config.items():
        if isinstance(value, dict):
            resize(value, old, new)
        elif SIZES.fullmatch(key) and value == old:
            config[key] = new
