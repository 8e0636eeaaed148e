"""Running transformers' `from_pretrained` on symbolic tensors, through a subclass that lives for one call."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.distributed.fsdp import is_fsdp_enabled
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from regiontensor.trace.factories import tracing

_IN_THIS_THREAD = {"": "cpu", "<no module>": "disk"}
"""A device map that mentions the disk makes transformers convert without its pool of threads."""

_BUILDING = threading.RLock()
"""Transformers sets the default dtype while it builds a model, so two threads must not do that together."""


def from_tensors(
    model_class: type[Any], path: str, tensors: Mapping[str, torch.Tensor], **options: Any
) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report of the load.

    Transformers takes a path or tensors, never both, but a class that overrides `from_pretrained` needs the path for
    files of its own. So the tensors replace the path only where the override calls `super()`.
    """
    report: dict[str, Any] = {}
    converted = False

    def from_pretrained(cls: type[Any], _path: str, *arguments: Any, **keywords: Any) -> Any:
        keywords |= {"state_dict": tensors, "output_loading_info": True}
        model, found = vars(PreTrainedModel)["from_pretrained"].__func__(cls, None, *arguments, **keywords)
        report.update(found)
        return model

    def convert(model: Any, state: dict[str, Any], _files: object, config: Any, *_: Any, **__: Any) -> Any:
        nonlocal converted
        if is_deepspeed_zero3_enabled() and not config.is_quantized:
            raise RuntimeError("regiontensor.hf cannot load under DeepSpeed ZeRO-3. Use transformers' from_pretrained.")
        converted = True
        # Converters that fill a `torch.empty` need this, but construction and initialisation must make real tensors.
        with tracing():
            return convert_and_load_state_dict_in_model(model, state, replace(config, device_map=_IN_THIS_THREAD))

    overrides = {
        "__new__": lambda _, *arguments, **keywords: model_class(*arguments, **keywords),
        "from_pretrained": classmethod(from_pretrained),
        "_load_pretrained_model": staticmethod(convert),
        "_finalize_model_loading": staticmethod(_finalize_on_every_rank),
    }
    loader: Any = type(model_class.__name__, (model_class, type("FromTensors", (PreTrainedModel,), overrides)), {})
    with _BUILDING:
        model = loader.from_pretrained(path, **options)
    if not converted:
        raise RuntimeError(
            f"Transformers {transformers.__version__} did not run the loading loop that regiontensor.hf traces: this "
            "release has changed it, or the class loads weights in another way. Upgrade regiontensor, install "
            "transformers 5.27, or use transformers' own from_pretrained."
        )
    return model, report


def _finalize_on_every_rank(model: Any, *arguments: Any, **keywords: Any) -> Any:
    """Under `accelerate launch` with FSDP, transformers initialises nothing except on the first rank of a host."""
    overrides = {}
    if is_fsdp_enabled():
        move = model._move_missing_keys_from_meta_to_device
        overrides = {
            # It makes an exception for a model that has a quantiser, and only asks whether there is one.
            "_move_missing_keys_from_meta_to_device": lambda keys, devices, mesh, _: move(keys, devices, mesh, True),
            "_initialize_missing_keys": lambda _: model.initialize_weights(),
        }
    vars(model).update(overrides)
    try:
        return PreTrainedModel._finalize_model_loading(model, *arguments, **keywords)
    finally:
        for name in overrides:
            del vars(model)[name]
