"""Write a model's tensors back in the layout that its checkpoints have on the Hub."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import GENERATION_CONFIG_NAME

from regiontensor.api.save import write_checkpoint
from regiontensor.compat import without_collection
from regiontensor.distributed.collective import together
from regiontensor.errors import CheckpointError
from regiontensor.filling.keys import listed
from regiontensor.formats.names import DEFAULT_NAME
from regiontensor.trace.factories import tracing
from regiontensor.trace.tensor import RegionTensor, current, new
from regiontensor.trace.wrapping import value_of

_COMPARED_AT_ONCE = 1 << 23


def save_pretrained(
    model: nn.Module,
    tensors: Mapping[str, torch.Tensor],
    directory: str | os.PathLike[str],
    *,
    group: ProcessGroup | None = None,
    **options: Any,
) -> None:
    """Write what `model.save_pretrained(directory)` would if `tensors` were its state dict, in bounded memory.

    The model gives only names, shapes and configs, so it may be on the meta device. The options are those of
    `save_checkpoint`.

    Example:
        >>> from transformers import GPT2Config, GPT2Model
        >>> model = GPT2Model(GPT2Config(n_layer=1, n_head=1, n_embd=8))
        >>> rt.hf.save_pretrained(model, model.state_dict(), "exported")
        >>> torch.equal(GPT2Model.from_pretrained("exported").wte.weight, model.wte.weight)
        True
    """
    with together(group), without_collection():
        model = _unwrapped(model)
        state = _state_to_save(model, {name: new(value_of(tensor, name)) for name, tensor in tensors.items()})
        files = _config_files(model, state)
        with tracing():
            original = revert_weight_conversion(model, dict(state))
    write_checkpoint(original, directory, extra_files=files, base=DEFAULT_NAME, group=group, **options)


def _unwrapped(wrapper: nn.Module) -> PreTrainedModel:
    """The model inside any wrappers, such as those of `torch.compile` and DistributedDataParallel."""
    modules = wrapper.modules() if isinstance(wrapper, nn.Module) else ()
    model = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if model is None:
        raise TypeError(
            f"Expected a transformers model, not a {type(wrapper).__name__}. "
            "`from_pretrained(cls, path, device='meta')` makes one that takes no memory."
        )
    if getattr(model, "hf_quantizer", None) is not None:
        raise CheckpointError("The model is quantised, which only its own save_pretrained can write.")
    if hasattr(model, "peft_config"):
        raise CheckpointError("The model has PEFT adapters. Merge them first, or use its own save_pretrained.")
    return model


def _state_to_save(model: PreTrainedModel, tensors: dict[str, RegionTensor]) -> dict[str, RegionTensor]:
    """`tensors`, checked against the model, under the one name that transformers saves of each tie."""
    own, title = model.state_dict(keep_vars=True), type(model).__name__
    stand_ins = {
        name: torch.empty(tensor.shape, device="meta")
        for name, tensor in own.items()
        if name not in (model._keys_to_ignore_on_save or ())
    }
    saved = remove_tied_weights_from_state_dict(stand_ins, model)
    given = {id(own[name]) for name in tensors if name in own}
    missing = [name for name in saved if id(own[name]) not in given]
    unexpected = [name for name in tensors if name not in own]
    if missing or unexpected:
        lines = [f"The tensors are not the state dict of {title}. Use its names, and leave out the optimizer's state."]
        lines += listed("Missing", missing, unexpected) + listed("Unexpected", unexpected, missing)
        raise CheckpointError("\n".join(lines))
    chosen: dict[int, str] = {}
    for name, tensor in tensors.items():
        if tensor.shape != own[name].shape:
            raise CheckpointError(
                f"{name!r} has shape {list(tensor.shape)}, but {title} has {list(own[name].shape)}. "
                "Build the model from the config that the tensors were trained with."
            )
        first = chosen.setdefault(id(own[name]), name)
        if first != name and not _same_bits(tensors[first], tensor):
            raise CheckpointError(
                f"{title} ties {name!r} to {first!r}, but their values differ, so one would be lost. "
                "Build the model with tie_word_embeddings=False, or leave one out."
            )
    return {name: tensors[chosen[id(own[name])]] for name in saved}


def _same_bits(first: RegionTensor, second: RegionTensor) -> bool:
    if first.dtype != second.dtype:
        return False
    if current(first).blocks == current(second).blocks:
        return True
    parts: Any = zip(first.reshape(-1).split(_COMPARED_AT_ONCE), second.reshape(-1).split(_COMPARED_AT_ONCE))
    return all(torch.equal(*[part.materialize().view(torch.uint8) for part in pair]) for pair in parts)


def _config_files(model: PreTrainedModel, state: Mapping[str, RegionTensor]) -> dict[str, bytes]:
    """All that the model's own `save_pretrained` writes but the weights, with a config that describes `state`."""
    with TemporaryDirectory() as directory:
        own = model.config
        model.config = config = copy.deepcopy(own)
        try:
            model.save_pretrained(directory, state_dict={}, save_original_format=False)
        finally:
            model.config = own
        dtypes = (state[name].dtype for name, _ in model.named_parameters(remove_duplicate=False) if name in state)
        config.dtype = next((dtype for dtype in dtypes if dtype.is_floating_point), config.dtype)
        # A config taken from a quantised checkpoint still has these settings, though the model is not quantised.
        for holder in config, config.get_text_config(decoder=True):
            vars(holder).pop("quantization_config", None)
        config.save_pretrained(directory)
        if model.can_generate() and not Path(directory, GENERATION_CONFIG_NAME).exists():
            model.generation_config.save_pretrained(directory)  # transformers writes only on rank 0 of the world
        return {file.name: file.read_bytes() for file in Path(directory).iterdir() if file.suffix != ".safetensors"}
