"""The model that transformers builds from a config, and the names that it gives to stored weights."""

import json
from typing import Any

import torch

from regiontensor.errors import CheckpointError
from regiontensor.recipes.common import Config


class Architecture:
    """`model` is None without transformers, or for a model that it lacks. Then there are no `weights`."""

    def __init__(self, config: Config) -> None:
        self.model = empty_model(config)
        self.weights: dict[str, torch.Tensor] = {}
        if self.model is not None:
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightConverter, WeightRenaming

            self.weights, rules = self.model.state_dict(keep_vars=True), get_model_conversion_mapping(self.model)
            self.renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
            self.converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def rename(self, name: str) -> tuple[str, str | None]:
        """The name that loading gives it, and the pattern of the rule that splits, joins or reorders it, if any."""
        if self.model is None:
            return name, None
        from transformers.core_model_loading import rename_source_key

        prefix = self.model.base_model_prefix
        loaded, rule = rename_source_key(name, self.renamings, self.converters, prefix, self.weights)
        return (name, None) if loaded not in self.weights and name in self.weights else (loaded, rule)

    def module(self, name: str) -> torch.nn.Module | None:
        """The one that holds a stored weight."""
        loaded = self.rename(name)[0]
        return self.model.get_submodule(loaded.rpartition(".")[0]) if loaded in self.weights else None

    def shared(self) -> list[list[str]]:
        """The groups of names in memory that have one tensor."""
        sharing: dict[int, list[str]] = {}
        for name, weight in self.weights.items():
            sharing.setdefault(id(weight), []).append(name)
        return [group for group in sharing.values() if len(group) > 1]


def empty_model(config: Config) -> Any:
    """The model with no weights, if transformers is installed and has it."""
    if not config.get("architectures") or "auto_map" in config:
        return None
    try:
        import transformers
    except ModuleNotFoundError:
        return None
    kind = getattr(transformers, config["architectures"][0], None)
    if kind is None or config.get("model_type") != kind.config_class.model_type:
        return None
    # A copy, with the infinities that transformers writes as `{"__float__": "Infinity"}` made floats again.
    config = json.loads(json.dumps(config), object_hook=lambda of: float(of["__float__"]) if "__float__" in of else of)
    try:
        with torch.device("meta"):
            return kind(kind.config_class.from_dict(config, attn_implementation="eager"))
    except Exception as error:
        raise CheckpointError(f"transformers cannot build {kind.__name__} from config.json: {error}") from error
