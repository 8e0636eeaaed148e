"""Choosing the weights to quantise, so that a loader expects scales for those and for no others.

A loader does not refuse a checkpoint that disagrees with its config. It takes codes for values, or makes up scales.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import filterfalse

import torch

from regiontensor.errors import CheckpointError
from regiontensor.recipes.architecture import Architecture
from regiontensor.recipes.common import CONV1D_MODELS, Config, Tensors, quantisation_entries, require_plain

LINEAR = re.compile(
    r"(.*\.)?\d+\.(.*\.)?"
    r"(\w*proj\w*|(c_)?fc\w*|c_attn|dense\w*|query\w*|key|value|w[123]|([Ww]|to_)?(qkv|kv|[qkvoi])(_\w+)?|\w+_out)"
    r"\.weight"
)
SENSITIVE = re.compile(
    r"embed|router|norm\b|lm_head|vision|visual|audio|projector|\b(sam|asr)_|"
    r"\b(x|dt|eh|weights)_proj|\bin_proj_(a|b|ba)\b"
)
STACKED_EXPERTS = re.compile(r"experts|moe\b")
TIED_HEADS = ("lm_head", "lm_head.decoder", "cls.predictions.decoder", "proj_out", "output_projection")
"""Linear layers that a model may have though its checkpoint has no weight for them."""

PLAIN_MODELS = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3")
"""These are loaded as they are stored, so there is no need to import transformers and ask it."""


class Layers:
    """`names` are the stored weights to quantise. `kept` are the other modules, as they are stored and loaded."""

    def __init__(self, tensors: Tensors, config: Config, keep: str | None, by_name: bool, is_packed: bool) -> None:
        self.names = _by_name(tensors, config, keep)
        self.architecture = architecture = _architecture(config, by_name)
        matrices = {name: architecture.rename(name) for name in _matrices(tensors)}
        unfit = {name for group in architecture.shared() for name in group}
        for part in "", "_strict":
            for pattern in getattr(architecture.model, f"_keep_in_fp32_modules{part}", None) or ():
                unfit.update(filter(re.compile(pattern).search, architecture.weights))

        def fits(name: str) -> bool:
            loaded, rule = matrices[name]
            if loaded in unfit or SENSITIVE.search(loaded):
                return False
            return _is_expert(loaded) if rule else isinstance(architecture.module(name), torch.nn.Linear | None)

        self.names = list(filter(fits, self.names))
        require_quantisable(tensors, config, self.names)
        self.loaded = {matrices[name][0] for name in self.names}
        self.has_experts = any(matrices[name][1] for name in self.names)
        """Whether loading stacks some of them."""
        self.taken = _modules([*self.names, *self.loaded])
        others = matrices.keys() - self.names
        for name in sorted(tensors.keys() - self.names if is_packed else others):
            loaded, rule = architecture.rename(name)
            # transformers applies such a rule to the scales too, and in FP8 lets a whole layer of experts have none.
            is_layer = not is_packed and _is_expert(loaded) and _modules([loaded]).isdisjoint(self.taken)
            if rule and rule.endswith(".weight") and not is_layer:
                raise CheckpointError(
                    f"{name} would stay unquantised, and in a quantised model transformers could then not split or "
                    f"join it, as it must.{' Change `keep`.' * bool(keep and re.search(keep, name))}"
                )
        in_memory = [*_matrices(architecture.weights), *filter(_is_expert, architecture.weights)]
        heads = TIED_HEADS if architecture.model is None else ["lm_head"]
        self.kept = sorted(_modules([*others, *in_memory]).union(heads) - self.taken)

    def fp8_obstacle(self, scheme: Config) -> str | None:
        """What goes wrong when transformers puts its own FP8 layers into the model, which only works once."""
        if (model := self.architecture.model) is None:
            return None
        from transformers import FineGrainedFP8Config
        from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

        try:
            with torch.device("meta"):
                FineGrainedFP8HfQuantizer(FineGrainedFP8Config(**scheme)).preprocess_model(model)
        except Exception as error:
            return f"transformers fails to build the model ({error})"
        scaled = {name.removesuffix("_scale_inv") for name in model.state_dict() if name.endswith("_scale_inv")}
        wrong = scaled ^ (self.loaded & self.architecture.weights.keys())
        return f"transformers would misread {min(wrong)}" if wrong else None

    def ignored(self) -> list[str]:
        """`kept` for compressed-tensors.

        Loaders rename how a module's name begins, so each is named by the shortest ending that no quantised one has.
        """
        taken = {ending for module in self.taken for ending in _endings(module)}
        ignored = {f"re:.*({SENSITIVE.pattern})"}
        for module in filterfalse(SENSITIVE.search, self.kept):
            free = next(filterfalse(taken.__contains__, _endings(module)), None)
            ignored.add(rf"re:(.*\.)?{re.escape(free)}$" if free else module)
        return sorted(ignored)


def require_quantisable(tensors: Tensors, config: Config, names: Sequence[str]) -> None:
    if quantisation_entries(config):
        raise CheckpointError("config.json says that the model is quantised. Put `--with dequantize` first.")
    if not names:
        raise CheckpointError("Found no weight to quantise, such as `layers.0.mlp.up_proj.weight`.")
    for name in names:
        require_plain(name, tensors[name])


def _by_name(tensors: Tensors, config: Config, keep: str | None) -> list[str]:
    if config.get("model_type") in CONV1D_MODELS:
        raise CheckpointError(f"{config['model_type']} has Conv1D layers, which loaders do not take quantised.")
    try:
        offered = [name for name in tensors if not SENSITIVE.search(name) and not (keep and re.search(keep, name))]
    except re.error as error:
        raise CheckpointError(f"keep={keep!r} is not a regular expression: {error}.") from None
    names = [name for name in offered if tensors[name].ndim == 2 and LINEAR.fullmatch(name)]
    if stacked := next((name for name in offered if tensors[name].ndim == 3 and STACKED_EXPERTS.search(name)), None):
        raise CheckpointError(f"{stacked} holds stacked experts, and this recipe needs a matrix for each expert.")
    require_quantisable(tensors, config, names)
    return names


def _architecture(config: Config, by_name: bool) -> Architecture:
    if by_name or config.get("model_type") in (None, *PLAIN_MODELS):
        return Architecture({})
    # Whatever code comes with a model, transformers prefers its own.
    architecture = Architecture({key: value for key, value in config.items() if key != "auto_map"})
    if architecture.model is None:
        raise CheckpointError(
            f"Only transformers can tell which layers of {config['model_type']} may be quantised, and it is missing or "
            "lacks the `architectures` of config.json. Run `pip install -U 'regiontensor[hf]'`, or give "
            "`--set by_name=true` to choose layers by their names alone, for a loader of your own."
        )
    return architecture


def _matrices(tensors: Tensors) -> list[str]:
    return [name for name, tensor in tensors.items() if name.endswith(".weight") and tensor.ndim == 2]


def _is_expert(loaded: str) -> bool:
    return loaded.rpartition(".")[0].endswith(".experts")


def _modules(names: Iterable[str]) -> set[str]:
    return {name.rpartition(".")[0] for name in names}


def _endings(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]
