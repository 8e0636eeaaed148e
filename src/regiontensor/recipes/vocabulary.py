"""Padding a vocabulary, so that it divides among ranks."""

import re

import torch

from regiontensor.errors import CheckpointError
from regiontensor.recipes.common import Config, Tensors, require_plain

BY_TOKEN = re.compile(
    r"(.*\.)?(embed_tokens|embed_in|embed_out|tok_embeddings|word_embeddings|wte|shared|lm_head|proj_out|predictions)"
    r"(\.decoder)?\.(weight|bias)"
)
SIZES = re.compile(r"((encoder|decoder|src|tgt|padded)_)?vocab_size")


def pad_vocabulary(tensors: Tensors, config: Config, multiple: int = 128) -> dict[str, torch.Tensor]:
    """Pad the embeddings and the head to a multiple of rows, and update `vocab_size`.

    New rows are the mean of the old ones, so a new token's logit is the mean logit. Rows of zeros would give it a logit
    of 0, which wins wherever the real ones are negative, as GPT-2's are.
    """
    section = config.get("text_config") or config
    if "vocab_size" not in section or multiple < 1:
        raise CheckpointError("Padding needs a vocab_size in config.json, and a positive `multiple`.")
    size = section["vocab_size"]
    added = -size % multiple
    names = [name for name, tensor in tensors.items() if size in tensor.shape or BY_TOKEN.fullmatch(name)]
    if not any(size in tensors[name].shape for name in names):
        raise CheckpointError(f"No tensor has a dimension of {size}, which is the vocab_size in config.json.")
    padded = dict(tensors)
    for name in names:
        tensor = tensors[name]
        if not BY_TOKEN.fullmatch(name) or len(tensor) != size:
            raise CheckpointError(f"{name} {list(tensor.shape)} may depend on the vocabulary, in an unknown way.")
        require_plain(name, tensor)
        if added:
            padded[name] = torch.cat([tensor, tensor.mean(0).expand(added, *tensor.shape[1:])])
    _resize(config, size, size + added)
    return padded


def _resize(config: Config, old: int, new: int) -> None:
    for key, value in config.items():
        if isinstance(value, dict):
            _resize(value, old, new)
        elif SIZES.fullmatch(key) and value == old:
            config[key] = new
