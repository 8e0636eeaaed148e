"""Adding a LoRA adapter to the weights of its base model."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch

from regiontensor.api.load import open_checkpoint
from regiontensor.errors import CheckpointError
from regiontensor.recipes.common import Config, Tensors
from regiontensor.recipes.lora_base import Base
from regiontensor.recipes.lora_settings import Settings, is_targeted, read_settings, scaling
from regiontensor.recipes.lora_tokenizer import take_tokenizer

FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB]|B\.bias)(?:\.weight)?")
WRAPPERS = re.compile(r"\.(base_layer|modules_to_save(\.default)?|token_adapter)(?=\.)")


def merge_lora(
    tensors: Tensors, adapter: str, config: Config | None = None, companion_files: dict[str, bytes] | None = None
) -> dict[str, torch.Tensor]:
    """Add the LoRA adapter that PEFT saved in the directory `adapter` to its base model."""
    directory = Path(adapter).expanduser()
    settings = read_settings(directory / "adapter_config.json")
    base, whole, tokens = Base(tensors, {} if config is None else config), {}, {}
    factors: dict[tuple[str, bool], dict[str, torch.Tensor]] = {}
    # By name, since a trainer may have saved a whole model beside it.
    paths = [directory / "adapter_model.safetensors", directory / "adapter_model.bin"]
    for key, tensor in open_checkpoint(next(filter(Path.exists, paths), paths[0])).items():
        key = WRAPPERS.sub("", key.removeprefix("base_model.model."))
        if match := FACTOR.fullmatch(key):
            factors.setdefault((match[1], bool(match[2])), {})[match[3]] = tensor
        elif key.endswith(".trainable_tokens_delta"):
            tokens[key.rpartition(".")[0]] = tensor
        elif ".original_module." not in key:  # saved whole: a bias, a resized embedding, or one of `modules_to_save`
            whole[key] = tensor
    if not factors:
        raise CheckpointError(f"The adapter in {directory} has no lora_A or lora_B. Was it saved empty?")

    merged = replace_whole(base, whole, settings)
    for module, rows in tokens.items():
        name, indices = base.find(f"{module}.weight"), settings.trainable_token_indices
        if isinstance(indices, dict):
            indices = next((indices[key] for key in indices if module.endswith(key)), None)
            if indices is None and name in base.ties and len(tokens) > 1:
                continue  # A tied head repeats the rows of the embedding.
        for other in merged.keys() & base.ties.get(name, [name]):
            if not indices or len(indices) != len(rows) or max(indices) >= len(merged[other]):
                raise CheckpointError(f"The adapter trains tokens that {other} lacks. Resize the base model first.")
            merged[other] = merged[other].index_copy(0, torch.tensor(indices), rows.to(merged[other].dtype))
    for (module, is_embedding), pair in factors.items():
        if not is_targeted(settings, module):
            raise CheckpointError(
                f"The adapter has factors for {module}, which PEFT would ignore: its config leaves the module out, by "
                "`target_modules`, `exclude_modules` or `layers_to_transform`. Correct the config."
            )
        name = base.find(f"{module}.weight")
        if name in base.ties:  # PEFT's merge would change both, unlike the adapter that was trained.
            raise CheckpointError(f"The adapter changes {name}, which is tied. Untie the base model first.")
        bias = pair.pop("B.bias", None)
        if pair.keys() != {"A", "B"} or pair["A"].ndim != 2 or pair["B"].shape[1:] != pair["A"].shape[:1]:
            raise CheckpointError(f"The adapter of {module} is not a pair of matrices of one rank, lora_A and lora_B.")
        if (bias is not None) != bool(settings.lora_bias):
            raise CheckpointError(
                f"The adapter {'lacks' if bias is None else 'has'} {module}.lora_B.bias, "
                f"but its config has lora_bias={bool(settings.lora_bias)}."
            )
        weight, scale = merged[name], scaling(settings, module, rank=len(pair["A"]))
        if bias is not None:
            add_bias(base, merged, name.removesuffix("weight") + "bias", bias.float() * scale)
        delta = pair["B"].float() @ pair["A"].float() * scale
        if is_embedding:
            delta = delta.T.to(weight.dtype)  # PEFT rounds this one before it adds it.
        elif base.is_transposed(name, settings):
            delta = delta.T
        check_shape(name, delta.shape, weight.shape)
        merged[name] = (weight + delta).to(weight.dtype)
    if companion_files is not None:
        take_tokenizer(directory, companion_files)
    return merged


def add_bias(base: Base, merged: dict[str, torch.Tensor], name: str, delta: torch.Tensor) -> None:
    if name in base.ties:
        raise CheckpointError(f"The adapter changes {name}, which is tied. Untie the base model first.")
    if name not in merged:
        raise CheckpointError(f"The adapter has lora_bias=True, but the base model has no {name} to add it to.")
    check_shape(name, delta.shape, merged[name].shape)
    merged[name] = (merged[name] + delta).to(merged[name].dtype)


def replace_whole(base: Base, whole: Tensors, settings: Settings) -> dict[str, torch.Tensor]:
    """The base's tensors, with those that the adapter holds whole. Updates the config to match."""
    merged, given = dict(base.tensors), {base.find(key): key for key in whole}
    for name, key in given.items():
        merged[name] = whole[key].to(base.stored(name).dtype)
    check_saved(base, given, settings.modules_to_save or ())
    tied: dict[str, torch.Tensor] = {}
    differing = None
    for group in dict.fromkeys(base.ties[name] for name in given if name in base.ties):
        # PEFT gives each of `modules_to_save` a copy of its own. The others still share one tensor.
        shared = [
            merged[name]
            for name in group
            if name in given and not any(f"{module}." in given[name] for module in settings.modules_to_save or ())
        ]
        tied |= {name: merged[name] if name in given else [*shared, base.stored(name)][0] for name in group}
        if not all(torch.equal(tied[group[0]], tied[name]) for name in group[1:]):
            differing = group
    if differing:
        base.untie(differing)
    merged = {name: tied.get(name, merged.get(name, tensor)) for name, tensor in base.tensors.items()}
    shapes: dict[str, tuple[int, ...]] = {name: base.stored(name).shape for name in merged}
    sizes = [len(merged[name]) for name in merged if merged[name].shape != shapes[name] and base.is_embedding(name)]
    if sizes:
        shapes |= base.resize_vocabulary(sizes[0])
    for name, tensor in merged.items():
        if tensor.shape != shapes[name] and name.endswith("final_logits_bias") and name not in given:
            # PEFT does not save this buffer of BART and its kin. Resizing cuts it, or pads it with zeros.
            kept = tensor[:, : shapes[name][1]]
            padding = torch.zeros(1, shapes[name][1] - kept.shape[1], dtype=tensor.dtype)
            merged[name] = tensor = torch.cat([kept, padding], 1)
        if tensor.shape != shapes[name] and tensor.shape == base.stored(name).shape:
            raise CheckpointError(
                f"The adapter has a vocabulary of {sizes[0]} but no {name} of that size. "
                "Save it with `save_embedding_layers=True`, or resize the base model first."
            )
        check_shape(name, tensor.shape, shapes[name])
    return merged


def check_saved(base: Base, given: dict[str, str], modules: Sequence[str]) -> None:
    """PEFT needs every tensor of `modules_to_save`, and ignores an entry that names no module."""
    names: dict[str, str | None] = {name: name for name in base.tensors if name.endswith(".weight")}
    if base.model is not None:
        names = {key: base.names[key] for key in base.weights if key in base.names}
    for key, name in names.items():
        if name not in given and (module := next((module for module in modules if f".{module}." in f".{key}"), None)):
            raise CheckpointError(
                f"The adapter's config has {module} in `modules_to_save`, but the adapter lacks {key}. "
                "Save or download the adapter again."
            )


def check_shape(name: str, new: tuple[int, ...], old: tuple[int, ...]) -> None:
    if new != old:
        raise CheckpointError(f"{name} is {list(old)} in the base model and {list(new)} in the adapter.")
