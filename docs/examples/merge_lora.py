"""Add a LoRA adapter, as PEFT saves it, to the weights of its base model.

regiontensor convert BASE DST --with merge_lora.py:convert --set adapter=DIRECTORY
"""

import copy
import json
import math
import re
from pathlib import Path

import msgspec
import torch

import regiontensor as rt

FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB]|B\.bias)(?:\.weight)?")
WRAPPERS = re.compile(r"\.(base_layer|modules_to_save(\.default)?|token_adapter)(?=\.)")
EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|embed_in|embed_out|wte|word_embeddings|shared|lm_head|decoder|proj_out)\.weight"
)
CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)")
# With any of these, the adapted model is not the stored base plus a scaled product.
VARIANTS = re.compile(r"use_(?!rslora)\w+|(?!eva_|megatron_)\w+_config|layer_replication|target_parameters|alora_\w+")
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
VOCABULARY_FILE = re.compile(r"(tokenizer|tekken|vocab)\.(json|txt)|merges\.txt|.+\.(model(\.v\d+)?|spm|tiktoken)")
TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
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


def convert(tensors, adapter: str, config=None, companion_files=None):
    directory = Path(adapter).expanduser()
    settings = read_settings(directory / "adapter_config.json")
    base, whole, factors, tokens = Base(tensors, {} if config is None else config), {}, {}, {}
    # By name, since a trainer may have saved a whole model beside it.
    paths = [directory / "adapter_model.safetensors", directory / "adapter_model.bin"]
    for key, tensor in rt.open_checkpoint(next(filter(Path.exists, paths), paths[0])).items():
        key = WRAPPERS.sub("", key.removeprefix("base_model.model."))
        if match := FACTOR.fullmatch(key):
            factors.setdefault((match[1], bool(match[2])), {})[match[3]] = tensor
        elif key.endswith(".trainable_tokens_delta"):
            tokens[key.rpartition(".")[0]] = tensor
        elif ".original_module." not in key:  # saved whole: a bias, a resized embedding, or one of `modules_to_save`
            whole[key] = tensor
    if not factors:
        raise rt.CheckpointError(f"The adapter in {directory} has no lora_A or lora_B. Was it saved empty?")

    merged = replace_whole(base, whole, settings)
    for module, rows in tokens.items():
        name, indices = base.find(f"{module}.weight"), settings.trainable_token_indices
        if isinstance(indices, dict):
            indices = next((indices[key] for key in indices if module.endswith(key)), None)
            if indices is None and name in base.ties and len(tokens) > 1:
                continue  # A tied head repeats the rows of the embedding.
        for other in merged.keys() & base.ties.get(name, [name]):
            if len(indices or ()) != len(rows) or max(indices) >= len(merged[other]):
                raise rt.CheckpointError(f"The adapter trains tokens that {other} lacks. Resize the base model first.")
            merged[other] = merged[other].index_copy(0, torch.tensor(indices), rows.to(merged[other].dtype))
    for (module, is_embedding), pair in factors.items():
        name = base.find(f"{module}.weight")
        if name in base.ties:  # PEFT's merge would change both, unlike the adapter that was trained.
            raise rt.CheckpointError(f"The adapter changes {name}, which is tied. Untie the base model first.")
        bias = pair.pop("B.bias", None)
        if pair.keys() != {"A", "B"} or pair["A"].ndim != 2 or pair["B"].shape[1:] != pair["A"].shape[:1]:
            raise rt.CheckpointError(
                f"The adapter of {module} is not a pair of matrices of one rank, lora_A and lora_B."
            )
        if (bias is not None) != bool(settings.lora_bias):
            raise rt.CheckpointError(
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


def add_bias(base, merged, name, delta):
    if name in base.ties:
        raise rt.CheckpointError(f"The adapter changes {name}, which is tied. Untie the base model first.")
    if name not in merged:
        raise rt.CheckpointError(f"The adapter has lora_bias=True, but the base model has no {name} to add it to.")
    check_shape(name, delta.shape, merged[name].shape)
    merged[name] = (merged[name] + delta).to(merged[name].dtype)


def read_settings(path):
    if not path.is_file():
        raise rt.CheckpointError(f"{path} does not exist. Set `adapter` to the local directory that PEFT saved.")
    try:
        fields = msgspec.convert(json.loads(path.read_bytes()), dict)
        unusual = [key for key, value in fields.items() if value and VARIANTS.fullmatch(key)]
        unusual += ["peft_type"] * (fields.get("peft_type") != "LORA")
        unusual += ["init_lora_weights"] * (fields.get("init_lora_weights", True) not in PLAIN_INITIALISATIONS)
        if unusual:
            raise rt.CheckpointError(f"{path} has {unusual[0]}={fields.get(unusual[0])!r}, so it is not plain LoRA.")
        settings = msgspec.convert(fields, Settings)
        for pattern in [*(settings.alpha_pattern or ()), *(settings.rank_pattern or ())]:
            for_module({pattern: 0}, "", 0)  # Compiles it.
        for alpha in [settings.lora_alpha, *(settings.alpha_pattern or {}).values()]:
            if not math.isfinite(alpha):
                raise ValueError(f"an alpha is {alpha}")
    except MALFORMED as error:
        raise rt.CheckpointError(f"{path} is malformed: {error}. Save or download the adapter again.") from None
    return settings


def for_module(patterns, module, default):
    return next((patterns[key] for key in patterns or () if re.fullmatch(rf"(.*\.)?({key})", module)), default)


def scaling(settings, module, rank):
    stated = for_module(settings.rank_pattern, module, settings.r)
    if not rank or stated not in (rank, None):
        raise rt.CheckpointError(
            f"The factors of {module} have rank {rank}, but `r` and `rank_pattern` in the adapter's config give "
            f"{stated}. Save or download the adapter again."
        )
    alpha = for_module(settings.alpha_pattern, module, settings.lora_alpha)
    return alpha / (math.sqrt(rank) if settings.use_rslora else rank)


def replace_whole(base, whole, settings):
    """The base's tensors, with those that the adapter holds whole. Updates the config to match."""
    merged, given = dict(base.tensors), {base.find(key): key for key in whole}
    for name, key in given.items():
        merged[name] = whole[key].to(base.stored(name).dtype)
    check_saved(base, given, settings.modules_to_save or ())
    tied, differing = {}, None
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
    shapes = {name: base.stored(name).shape for name in merged}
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
            raise rt.CheckpointError(
                f"The adapter has a vocabulary of {sizes[0]} but no {name} of that size. "
                "Save it with `save_embedding_layers=True`, or resize the base model first."
            )
        check_shape(name, tensor.shape, shapes[name])
    return merged


def check_saved(base, given, modules):
    """PEFT needs every tensor of `modules_to_save`, and ignores an entry that names no module."""
    names = {name: name for name in base.tensors if name.endswith(".weight")}
    if base.model is not None:
        names = {key: base.names[key] for key in base.weights if key in base.names}
    for key, name in names.items():
        if name not in given and (module := next((module for module in modules if f".{module}." in f".{key}"), None)):
            raise rt.CheckpointError(
                f"The adapter's config has {module} in `modules_to_save`, but the adapter lacks {key}. "
                "Save or download the adapter again."
            )


def check_shape(name, new, old):
    if new != old:
        raise rt.CheckpointError(f"{name} is {list(old)} in the base model and {list(new)} in the adapter.")


class Base:
    """An adapter names the weights of the model in memory. transformers knows how those relate to the stored ones.

    Without transformers, or for a model that it lacks, names are taken as they are stored.
    """

    def __init__(self, tensors, config):
        self.tensors, self.config, self.model = tensors, config, empty_model(config)
        self.names = {}
        """From names in memory to stored names, or to None for weights that loading does more to than rename."""
        self.ties = {}
        """For each stored name, or the one that it would have, all those that share its tensor."""
        if self.model is not None:
            self.map_names()

    def map_names(self):
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, revert_weight_conversion

        self.weights, rules = self.model.state_dict(keep_vars=True), get_model_conversion_mapping(self.model)
        self.renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self.converters = [rule for rule in rules if rule not in self.renamings]
        for name in self.tensors:
            loaded, converted = self.rename(name)
            self.names[loaded] = None if converted else name
        sharing = {}
        for name, weight in self.weights.items():
            sharing.setdefault(id(weight), []).append(name)
        for group in sharing.values():
            if len(group) > 1 and any(map(self.names.get, group)):
                renamed = any(self.names.get(name, name) != name for name in group)
                for name in set(group) - set(self.names):
                    alone = {name: self.weights[name]}
                    [self.names[name]] = revert_weight_conversion(self.model, alone) if renamed else alone
                stored = tuple(filter(None, map(self.names.get, group)))
                self.ties |= dict.fromkeys(stored, stored)

    def rename(self, name):
        """The name that loading gives it, and whether loading also splits, joins or reorders it."""
        from transformers.core_model_loading import rename_source_key

        prefix = self.model.base_model_prefix
        loaded, converted = rename_source_key(name, self.renamings, self.converters, prefix, self.weights)
        if loaded not in self.weights and name in self.weights:
            return name, False
        return loaded, bool(converted)

    def find(self, key):
        """The stored name of one of the adapter's weights."""
        if self.model is not None:
            loaded, converted = (key, False) if key in self.weights else self.rename(key)
            if loaded in self.names and not converted:
                if self.names[loaded] is None:
                    raise rt.CheckpointError(
                        f"The adapter changes {key}, which transformers splits, joins or reorders as it loads the "
                        "base model. Merge it with PEFT."
                    )
                return self.unquantised(self.names[loaded])
        # A checkpoint may have been saved with or without its head, and so with or without a prefix such as `model.`.
        names = [name for name in (key, key.partition(".")[2]) if name in self.tensors][:1]
        names = names or [name for name in self.tensors if name.partition(".")[2] == key]
        advice = " For a model of transformers, run `pip install 'regiontensor[hf]'`." * (self.model is None)
        if self.model is None and EMBEDDING.fullmatch(key) and self.may_be_tied(key):
            raise rt.CheckpointError(f"The adapter changes {key}, which may be tied. Untie the base first.{advice}")
        if len(names) != 1:
            raise rt.CheckpointError(f"The adapter has {key}, which matches {len(names)} tensors of the base.{advice}")
        return self.unquantised(names[0])

    def unquantised(self, name):
        if self.stored(name).dtype.itemsize == 1 or not self.stored(name).dtype.is_floating_point:
            raise rt.CheckpointError(f"{name} is quantised. Dequantise it first.")
        return name

    def stored(self, name):
        return next(self.tensors[other] for other in (name, *self.ties.get(name, ())) if other in self.tensors)

    def module(self, name):
        loaded = self.model is not None and self.rename(name)[0]
        return self.model.get_submodule(loaded.rpartition(".")[0]) if loaded and loaded in self.weights else None

    def is_embedding(self, name):
        return bool(EMBEDDING.fullmatch(name)) or isinstance(self.module(name), torch.nn.Embedding)

    def is_transposed(self, name, settings):
        """PEFT saves one flag for all layers, which is that of the last if it adapted both `Conv1D` and `Linear`."""
        if (module := self.module(name)) is not None:
            return type(module).__name__ == "Conv1D"
        if self.config.get("model_type") in CONV1D_MODELS:
            return bool(CONV1D.fullmatch(name.removesuffix(".weight")))
        return settings.fan_in_fan_out

    def sections(self):
        """The config, and that of the text model if it has its own."""
        return [self.config, *filter(None, [self.config.get("text_config")])]

    def may_be_tied(self, key):
        """An encoder and a decoder share their embedding, whatever the config says of the head."""
        if key != "lm_head.weight" and any(name.split(".")[-2:] == ["shared", "weight"] for name in self.tensors):
            return True
        return self.config.get("tie_word_embeddings", True) or self.sections()[-1].get("tie_word_embeddings")

    def untie(self, group):
        # One flag governs all the ties, as of BERT's two biases, and in T5 the scale of the logits too.
        if sum(not name.endswith(".bias") for name in self.ties) > 2:
            raise rt.CheckpointError(f"The adapter makes {' and '.join(group)} differ. Untie the base model first.")
        for section in self.sections():
            section["tie_word_embeddings"] = False
        self.tensors, self.ties = {**self.tensors, **{name: self.stored(name) for name in self.ties}}, {}

    def resize_vocabulary(self, size):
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
        return {self.names.get(name): weights[name].shape for name in changed}


def empty_model(config):
    """The model with no weights, if transformers is installed and has it."""
    try:
        import transformers
    except ModuleNotFoundError:
        return None
    kind = getattr(transformers, (config.get("architectures") or [""])[0], None)
    if kind is None or config.get("model_type") != kind.config_class.model_type or "auto_map" in config:
        return None
    with torch.device("meta"):
        return kind(kind.config_class.from_dict(copy.deepcopy(config), attn_implementation="eager"))


def take_tokenizer(directory, files):
    """The adapter's tokenizer and chat template replace the base's, whose files could otherwise outrank them."""

    def is_tokenizer(name):
        return name in TOKENIZER_FILES or VOCABULARY_FILE.fullmatch(name)

    own = [path for path in directory.iterdir() if is_tokenizer(path.name) or path.name in TEMPLATE_FILES]
    own = {path.name: path.read_bytes() for path in own}
    stale = list(filter(is_tokenizer, files)) if any(map(VOCABULARY_FILE.fullmatch, own)) else []
    try:
        options = msgspec.convert(json.loads(own.get("tokenizer_config.json", b"{}")), dict)
    except MALFORMED as error:
        raise rt.CheckpointError(f"{directory / 'tokenizer_config.json'} is malformed: {error}.") from None
    if named := sorted(directory.glob("additional_chat_templates/*.jinja")):  # Only files can be handed over.
        templates = {"default": own.pop("chat_template.jinja", None)} | {path.stem: path.read_bytes() for path in named}
        options["chat_template"] = [{"name": key, "template": text.decode()} for key, text in templates.items() if text]
        own["tokenizer_config.json"] = json.dumps(options, indent=2).encode()
    if options.get("chat_template") or own.keys() & TEMPLATE_FILES:
        stale += files.keys() & TEMPLATE_FILES
        if isinstance(options.get("chat_template"), str) and files.keys() & TEMPLATE_FILES:
            own.setdefault("chat_template.jinja", options["chat_template"].encode())  # Processors look only there.
    for name in stale:
        del files[name]
    files.update(own)
