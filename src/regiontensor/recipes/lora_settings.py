"""What the `adapter_config.json` of a LoRA adapter says."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from regiontensor.errors import CheckpointError

# With any of these, the adapted model is not the stored base plus a scaled product.
VARIANTS = re.compile(r"use_(?!rslora)\w+|(?!eva_|megatron_)\w+_config|layer_replication|target_parameters|alora_\w+")
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
MALFORMED = (ValueError, OverflowError, RecursionError, msgspec.ValidationError, re.error)


class Settings(msgspec.Struct):
    lora_alpha: float
    alpha_pattern: dict[str, float] | None = None
    r: int | None = None
    rank_pattern: dict[str, int] | None = None
    lora_bias: bool | None = None
    use_rslora: bool | None = None
    fan_in_fan_out: bool | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None


def read_settings(path: Path) -> Settings:
    if not path.is_file():
        raise CheckpointError(f"{path} does not exist. Set `adapter` to the local directory that PEFT saved.")
    try:
        fields: dict[str, Any] = msgspec.convert(json.loads(path.read_bytes()), dict)
        unusual = [key for key, value in fields.items() if value and VARIANTS.fullmatch(key)]
        unusual += ["peft_type"] * (fields.get("peft_type") != "LORA")
        unusual += ["init_lora_weights"] * (fields.get("init_lora_weights", True) not in PLAIN_INITIALISATIONS)
        if unusual:
            raise CheckpointError(f"{path} has {unusual[0]}={fields.get(unusual[0])!r}, so it is not plain LoRA.")
        settings = msgspec.convert(fields, Settings)
        for pattern in [*(settings.alpha_pattern or ()), *(settings.rank_pattern or ())]:
            for_module({pattern: 0}, "", 0)  # Compiles it.
        is_targeted(settings, "")  # So does this.
        for alpha in [settings.lora_alpha, *(settings.alpha_pattern or {}).values()]:
            if not math.isfinite(alpha):
                raise ValueError(f"an alpha is {alpha}")
    except MALFORMED as error:
        raise CheckpointError(f"{path} is malformed: {error}. Save or download the adapter again.") from None
    return settings


def for_module(patterns: Mapping[str, float] | None, module: str, default: Any) -> Any:
    return next((value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


def scaling(settings: Settings, module: str, rank: int) -> float:
    stated = for_module(settings.rank_pattern, module, settings.r)
    if not rank or stated not in (rank, None):
        raise CheckpointError(
            f"The factors of {module} have rank {rank}, but `r` and `rank_pattern` in the adapter's config give "
            f"{stated}. Save or download the adapter again."
        )
    alpha: float = for_module(settings.alpha_pattern, module, settings.lora_alpha)
    return alpha / (math.sqrt(rank) if settings.use_rslora else rank)


def is_targeted(settings: Settings, module: str) -> bool:
    """Whether PEFT adapts this module. It drops the factors of any other without a word."""

    def is_among(modules: str | list[str]) -> bool:
        if isinstance(modules, str):
            return modules == "all-linear" or bool(re.fullmatch(modules, module))
        return any(f".{module}".endswith(f".{each}") for each in modules)

    targets, layers, pattern = settings.target_modules, settings.layers_to_transform, settings.layers_pattern or r"\w+"
    is_chosen = [is_among(targets or ".*"), not is_among(settings.exclude_modules or [])]
    if layers not in (None, []) and isinstance(targets, list) and module not in targets:
        layer = re.search(rf"\.(?:{pattern if isinstance(pattern, str) else '|'.join(pattern)})\.(\d+)\.", f".{module}")
        is_chosen.append(layer is not None and int(layer[1]) in (layers if isinstance(layers, list) else [layers]))
    return all(is_chosen)
