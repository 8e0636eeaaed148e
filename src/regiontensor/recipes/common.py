"""The types and the refusals that recipes share."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from regiontensor.errors import CheckpointError

Tensors = Mapping[str, torch.Tensor]
Config = dict[str, Any]

CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)")
"""Those models store the weights of these layers transposed."""


def require_plain(name: str, tensor: torch.Tensor) -> None:
    if tensor.dtype.itemsize == 1 or not tensor.dtype.is_floating_point:
        raise CheckpointError(f"{name} is quantised. Dequantise it first.")


def require_known(setting: str, value: object, known: Collection[object]) -> None:
    if value not in list(known):
        choices = ", ".join(str(each) for each in known if each is not None)
        raise CheckpointError(f"{setting}={value!r} is not supported. This recipe knows {choices}.")


def quantisation_entries(config: Config) -> list[tuple[Config, str]]:
    """Each section and key under which the config, or that of its text model, describes a quantisation."""
    sections = config, config.get("text_config") or {}
    return [(part, key) for part in sections for key in ("quantization_config", "compression_config") if part.get(key)]
