"""Transformers builds a model out of symbolic tensors. Then we read them."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.initialization import meta_device_safe_creation_ops
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

from regiontensor.api.load import load
from regiontensor.compat import PARAMETER_MARK, without_collection
from regiontensor.errors import CheckpointError
from regiontensor.filling.keys import listed
from regiontensor.hf.hooks import from_tensors
from regiontensor.hf.quantized import ask_to_dequantize, check_scaled, spread_ragged_scales
from regiontensor.hf.repository import Repository, open_repository
from regiontensor.runtime.plan import Progress
from regiontensor.trace.tensor import RegionTensor

_PLACING = "Pass `device`, or shard a model that has `device='meta'` and fill it with `load_into`."
_REFUSED = {
    **dict.fromkeys(("device_map", "max_memory", "offload_folder", "offload_buffers"), _PLACING),
    **dict.fromkeys(("distributed_config", "device_mesh", "tp_plan", "tp_size"), _PLACING),
    **dict.fromkeys(
        ("gguf_file", "state_dict", "output_loading_info", "adapter_kwargs"), "Use transformers' own from_pretrained."
    ),
    "target_lang": "Call `load_adapter` on the model instead.",
}


class TracedStateDict(dict[str, torch.Tensor]):
    """A state dict that also knows the buffers that state dicts leave out, so that `load_into` can fill them."""

    non_persistent_buffers: dict[str, torch.Tensor]


def trace_pretrained(
    cls: type[Any], path: str | os.PathLike[str], *, allow_missing: bool = False, **options: Any
) -> TracedStateDict:
    """The state dict of `cls.from_pretrained(path, **options)`, as symbolic tensors.

    Args:
        cls: A model class of transformers, or an auto class.
        path: A directory, a Hub name or a URL.
        allow_missing: Let transformers initialise the weights that the checkpoint lacks, as real tensors.

    Example:
        >>> from transformers import GPT2Config, GPT2Model
        >>> model = GPT2Model(GPT2Config(n_layer=1, n_head=1, n_embd=8))
        >>> model.save_pretrained("tiny")
        >>> rt.hf.trace_pretrained(GPT2Model, "tiny")["ln_f.weight"]
        RegionTensor([8], torch.float32, 1 block from 'ln_f.weight')
    """
    with without_collection():
        model = _symbolic_model(cls, path, allow_missing, {**options, "use_kernels": False})
        traced = TracedStateDict(model.state_dict())
        traced.non_persistent_buffers = dict(model.named_non_persistent_buffers(remove_duplicate=False))
    return traced


def from_pretrained(
    cls: type[Any],
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    allow_missing: bool = False,
    progress: Progress | None = None,
    threads: int | None = None,
    buffer_size: int | None = None,
    **options: Any,
) -> PreTrainedModel:
    """The model that `cls.from_pretrained(path, **options)` gives, with weights that own their memory.

    Args:
        cls, path, allow_missing: As for `trace_pretrained`.
        device: By default torch's. On "meta" no weight is read, and non-persistent buffers stay real on the CPU.
        progress, threads, buffer_size: As for `load`.

    Example:
        >>> from transformers import GPT2Config, GPT2Model
        >>> model = GPT2Model(GPT2Config(n_layer=1, n_head=1, n_embd=8))
        >>> model.save_pretrained("tiny")
        >>> loaded = rt.hf.from_pretrained(GPT2Model, "tiny")
        >>> torch.equal(loaded.wte.weight, model.wte.weight)
        True
    """
    device = torch.empty(0, device=device).device
    if on_meta := device.type == "meta":
        options.setdefault("use_kernels", False)
    with without_collection():
        model = _symbolic_model(cls, path, allow_missing, options)
        stored = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()} if on_meta else ()
        places = [place for place in _places(model) if isinstance(place[-1], RegionTensor) or id(place[-1]) in stored]
        distinct = dict({id(tensor): (name, tensor) for name, _, _, tensor in reversed(places)}.values())
        if on_meta:
            loaded = {name: torch.empty(old.shape, dtype=old.dtype, device=device) for name, old in distinct.items()}
        else:
            loaded = load(distinct, device=device, progress=progress, threads=threads, buffer_size=buffer_size)
        replacements = {id(old): _in_place_of(old, loaded[name]) for name, old in distinct.items()}
        for _, module, attribute, tensor in places:
            setattr(module, attribute, replacements[id(tensor)])
    if device.type not in ("cpu", "meta"):
        model.to(device)
        if model.use_kernels:  # they were chosen for the CPU
            model.set_use_kernels(True, model.kernel_config, model.kernels_mode)
    return model


def _places(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    """Each attribute that holds a tensor: its full name, its module, its own name and the tensor."""
    for prefix, module in model.named_modules():
        members = [*module.named_parameters("", False, False), *module.named_buffers("", False, False)]
        members += [member for member in vars(module).items() if type(member[1]) is RegionTensor]
        for attribute, tensor in members:
            yield f"{prefix}.{attribute}".removeprefix("."), module, attribute, tensor


def _in_place_of(old: torch.Tensor, loaded: torch.Tensor) -> torch.Tensor:
    tensor = nn.Parameter(loaded, old.requires_grad) if isinstance(old, nn.Parameter) else loaded
    if not loaded.is_meta:  # transformers marks what it has loaded, so that nothing initialises it again
        vars(tensor).update({name: mark for name, mark in vars(old).items() if name != PARAMETER_MARK})
    return tensor


def _symbolic_model(
    cls: type[Any], path: str | os.PathLike[str], allow_missing: bool, options: dict[str, Any]
) -> PreTrainedModel:
    _take_refused(options)
    older_name = options.pop("torch_dtype", None)
    dtype = options.pop("dtype", None) or older_name or "auto"
    allow_mismatched = options.pop("ignore_mismatched_sizes", False)
    generation_config = options.pop("generation_config", None)
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with on_cpu, open_repository(path, options) as repository:
        model_class, config, unused = _configured(cls, repository, options)
        # What overrides the config overrides the generation config too, but an auto class does not pass it on.
        overrides = {key: options[key] for key in options.keys() - unused.keys()} if model_class is cls else {}
        quantization = ask_to_dequantize(config, repository.title)
        weights = repository.weights(config)
        spread_ragged_scales(weights.tensors, quantization)
        generation_config = generation_config or repository.generation_config(overrides)
        model, report = from_tensors(
            model_class,
            repository.name,
            weights.tensors,
            config=config,
            dtype=(config.dtype or weights.dtype) if dtype == "auto" else dtype,
            generation_config=generation_config,
            ignore_mismatched_sizes=True,
            **repository.hub,
            **unused,
        )
        if generation_config is None and model.can_generate() and hasattr(model, "adjust_generation_fn"):
            # Older models keep these settings in config.json.
            model.adjust_generation_fn(
                None, False, None, repository.name, trust_remote_code=False, **repository.hub, **overrides
            )
    check_scaled(dict(model.named_parameters()))
    _check_report(report, repository.title, model_class.__name__, allow_missing, allow_mismatched)
    if weights.is_distributed:  # a model saves in the layout that it was loaded from, but this one is not the Hub's
        vars(model).pop("_weight_conversions", None)
    model.config.name_or_path = repository.title
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.config is model.config:
            module.name_or_path = repository.title
    return cast(PreTrainedModel, model)


def _take_refused(options: dict[str, Any]) -> None:
    for option, way_out in _REFUSED.items():
        if (given := options.pop(option, None)) is not None and given is not False:  # a `device_map` can be 0
            raise TypeError(f"regiontensor.hf does not take `{option}`. {way_out}")
    settings = options.pop("quantization_config", None)
    if settings is not None and not dict(settings).get("dequantize"):
        raise TypeError("regiontensor.hf only dequantises. To quantise, use transformers' own from_pretrained.")


def _configured(
    cls: type[Any], repository: Repository, options: dict[str, Any]
) -> tuple[type[Any], PreTrainedConfig, dict[str, Any]]:
    """The model's class, a config of our own, and the options that the config did not use."""
    is_auto = not issubclass(cls, PreTrainedModel)
    code = {"trust_remote_code": options.pop("trust_remote_code", False)}
    code["code_revision"] = options.pop("code_revision", None)
    config, unused = options.pop("config", None), options
    if isinstance(config, PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        if config is None:
            repository.check_config()
        read: Any = partial(AutoConfig.from_pretrained, **code) if is_auto else cls.config_class.from_pretrained
        config, unused = read(config or repository.name, return_unused_kwargs=True, **repository.hub, **options)
        unused = {key: value for key, value in unused.items() if key in options}
    if not is_auto:
        return cls, config, unused
    reference = getattr(config, "auto_map", {}).get(cls.__name__)
    if reference and code["trust_remote_code"] and not _is_registered_by_user(cls, config):
        # `from_config` would fetch the code without the Hub options.
        own: Any = get_class_from_dynamic_module(reference, repository.name, **code, **repository.hub)
        own.register_for_auto_class(cls)
        return add_generation_mixin_to_remote_model(own), config, unused
    # An auto class needs a path in `from_pretrained`, and tells its choice only by making one.
    config.name_or_path = repository.name
    # Some constructors draw numbers even on the meta device, which would change what missing weights get.
    with torch.random.fork_rng(devices=[]), torch.device("meta"), meta_device_safe_creation_ops():
        chosen = cls.from_config(copy.deepcopy(config), trust_remote_code=code["trust_remote_code"])
    if type(chosen.config) is not type(config):  # the language model of a multimodal checkpoint
        config = config.get_text_config()
        if settings := getattr(chosen.config, "quantization_config", None):
            config.quantization_config = settings
    return type(chosen), config, unused


def _is_registered_by_user(auto_class: type[Any], config: PreTrainedConfig) -> bool:
    """Such a class wins over the code of a repository."""
    return type(config) in auto_class._model_mapping._extra_content


def _check_report(
    report: Mapping[str, Any], checkpoint: str, model: str, allow_missing: bool, allow_mismatched: bool
) -> None:
    if report["mismatched_keys"] and not allow_mismatched:
        key, found, wanted = min(report["mismatched_keys"])
        raise CheckpointError(
            f"{checkpoint} gives {key!r} the shape {list(found)}, but {model} needs {list(wanted)}. "
            "Check the config, or pass ignore_mismatched_sizes=True to initialise such weights."
        )
    if report["missing_keys"] and not allow_missing:
        lines = [
            f"{checkpoint} lacks weights of {model}. Check the class, or pass allow_missing=True to initialise them.",
            *listed("Missing", sorted(report["missing_keys"]), report["unexpected_keys"]),
        ]
        raise CheckpointError("\n".join(lines))
