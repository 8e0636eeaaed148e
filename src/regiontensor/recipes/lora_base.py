"""The base model of an adapter: how its weights are named, tied and shaped in memory."""

import re

import torch

from regiontensor.errors import CheckpointError
from regiontensor.recipes.architecture import Architecture, empty_model
from regiontensor.recipes.common import CONV1D, CONV1D_MODELS, Config, Tensors, require_plain
from regiontensor.recipes.lora_settings import Settings

EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|embed_in|embed_out|wte|word_embeddings|shared|lm_head|decoder|proj_out)\.weight"
)


class Base(Architecture):
    """An adapter names the weights of the model in memory. transformers knows how those relate to the stored ones.

    Without transformers, or for a model that it lacks, names are taken as they are stored.
    """

    def __init__(self, tensors: Tensors, config: Config) -> None:
        super().__init__(config)
        self.tensors, self.config = tensors, config
        self.names: dict[str, str | None] = {}
        """From names in memory to stored names, or to None for weights that loading does more to than rename."""
        self.ties: dict[str, tuple[str, ...]] = {}
        """For each stored name, or the one that it would have, all those that share its tensor."""
        if self.model is not None:
            self.map_names()

    def map_names(self) -> None:
        from transformers.core_model_loading import revert_weight_conversion

        for name in self.tensors:
            loaded, converted = self.rename(name)
            self.names[loaded] = None if converted else name
        for group in self.shared():
            if any(map(self.names.get, group)):
                renamed = any(self.names.get(name, name) != name for name in group)
                for name in set(group) - set(self.names):
                    alone = {name: self.weights[name]}
                    [self.names[name]] = revert_weight_conversion(self.model, alone) if renamed else alone
                stored = tuple(filter(None, map(self.names.get, group)))
                self.ties |= dict.fromkeys(stored, stored)

    def find(self, key: str) -> str:
        """The stored name of one of the adapter's weights."""
        if self.model is not None:
            loaded, converted = (key, None) if key in self.weights else self.rename(key)
            if loaded in self.names and not converted:
                if (stored := self.names[loaded]) is None:
                    raise CheckpointError(
                        f"The adapter changes {key}, which transformers splits, joins or reorders as it loads the "
                        "base model. Merge it with PEFT."
                    )
                return self.unquantised(stored)
        # A checkpoint may have been saved with or without its head, and so with or without a prefix such as `model.`.
        names = [name for name in (key, key.partition(".")[2]) if name in self.tensors][:1]
        names = names or [name for name in self.tensors if name.partition(".")[2] == key]
        advice = " For a model of transformers, run `pip install 'regiontensor[hf]'`." * (self.model is None)
        if self.model is None and EMBEDDING.fullmatch(key) and self.may_be_tied(key):
            raise CheckpointError(f"The adapter changes {key}, which may be tied. Untie the base first.{advice}")
        if len(names) != 1:
            raise CheckpointError(f"The adapter has {key}, which matches {len(names)} tensors of the base.{advice}")
        return self.unquantised(names[0])

    def unquantised(self, name: str) -> str:
        require_plain(name, self.stored(name))
        return name

    def stored(self, name: str) -> torch.Tensor:
        return next(self.tensors[other] for other in (name, *self.ties.get(name, ())) if other in self.tensors)

    def is_embedding(self, name: str) -> bool:
        return bool(EMBEDDING.fullmatch(name)) or isinstance(self.module(name), torch.nn.Embedding)

    def is_transposed(self, name: str, settings: Settings) -> bool:
        """PEFT saves one flag for all layers, which is that of the last if it adapted both `Conv1D` and `Linear`."""
        if (module := self.module(name)) is not None:
            return type(module).__name__ == "Conv1D"
        if self.config.get("model_type") in CONV1D_MODELS:
            return bool(CONV1D.fullmatch(name.removesuffix(".weight")))
        return bool(settings.fan_in_fan_out)

    def sections(self) -> list[Config]:
        """The config, and that of the text model if it has its own."""
        return [self.config, *filter(None, [self.config.get("text_config")])]

    def may_be_tied(self, key: str) -> bool:
        """An encoder and a decoder share their embedding, whatever the config says of the head."""
        if key != "lm_head.weight" and any(name.split(".")[-2:] == ["shared", "weight"] for name in self.tensors):
            return True
        return bool(self.config.get("tie_word_embeddings", True) or self.sections()[-1].get("tie_word_embeddings"))

    def untie(self, group: tuple[str, ...]) -> None:
        # One flag governs all the ties, as of BERT's two biases, and in T5 the scale of the logits too.
        if sum(not name.endswith(".bias") for name in self.ties) > 2:
            raise CheckpointError(f"The adapter makes {' and '.join(group)} differ. Untie the base model first.")
        for section in self.sections():
            section["tie_word_embeddings"] = False
        self.tensors, self.ties = {**self.tensors, **{name: self.stored(name) for name in self.ties}}, {}

    def resize_vocabulary(self, size: int) -> dict[str, tuple[int, ...]]:
        """Gives the new shapes of the tensors that must follow."""
        for section in self.sections():
            if "vocab_size" in section or section is self.sections()[-1]:
                section["vocab_size"] = size
        if self.model is None:
            names = [name for name in self.tensors if EMBEDDING.fullmatch(re.sub(r"\.bias$", ".weight", name))]
            shapes = {name: (1, size) for name in self.tensors if name.endswith("final_logits_bias")}
            return shapes | {name: (size, *self.tensors[name].shape[1:]) for name in names}
        weights = empty_model(self.config).state_dict()
        changed = [name for name in weights if weights[name].shape != self.weights[name].shape]
        return {stored: weights[name].shape for name in changed if (stored := self.names.get(name))}
