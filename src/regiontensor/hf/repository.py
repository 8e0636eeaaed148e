"""The files of a pretrained model, chosen as transformers chooses them. Only those that are needed are downloaded."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig, PreTrainedConfig
from transformers.distributed.checkpoint import is_sharded_checkpoint
from transformers.modeling_utils import get_state_dict_dtype
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files, resolve_revision
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from regiontensor.api.load import open_checkpoint, readable, symbolic_tensors
from regiontensor.errors import CheckpointError
from regiontensor.formats.checkpoint import companion_files, read_checkpoint
from regiontensor.formats.discovery import DCP_METADATA, INDEX_SUFFIX, RANK_FILE
from regiontensor.io.paths import is_url
from regiontensor.io.remote import public_name
from regiontensor.trace.tensor import RegionTensor

_HUB_DEFAULTS = {
    **dict.fromkeys(("cache_dir", "proxies", "token")),
    **dict.fromkeys(("force_download", "local_files_only"), False),
    "revision": "main",
    "subfolder": "",
}


class Weights(NamedTuple):
    tensors: dict[str, RegionTensor]
    dtype: torch.dtype | str
    """What `dtype="auto"` means if the config names none."""
    is_distributed: bool = False


class Repository(NamedTuple):
    """A local directory or a Hub name, and the options that transformers takes with one."""

    name: str
    hub: dict[str, Any]
    variant: str | None
    use_safetensors: bool | None
    url: str | None = None
    """If the weights stay behind a URL, `name` is a directory with copies of the configs."""

    @property
    def title(self) -> str:
        """For messages and configs, so free of credentials."""
        return public_name(self.url) if self.url else self.name

    def find(self, file: str) -> str | None:
        return cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self.hub)

    def check_config(self) -> None:
        """Given a directory without one, transformers silently takes the class's default config."""
        if os.path.exists(self.name) and not Path(self.name, self.hub["subfolder"], CONFIG_NAME).is_file():
            raise CheckpointError(
                f"{self.title} is not a directory with a {CONFIG_NAME}. Pass the model's directory, or `config`."
            )

    def generation_config(self, overrides: dict[str, Any]) -> GenerationConfig | None:
        if self.find(GENERATION_CONFIG_NAME) is None:
            return None
        return GenerationConfig.from_pretrained(self.name, **self.hub, **overrides)

    def weights(self, config: PreTrainedConfig) -> Weights:
        if self.find(ADAPTER_CONFIG_NAME):
            raise CheckpointError(
                f"{self.title} holds a PEFT adapter, which would be left out. Load the base model, then the adapter."
            )
        weights = _opened(self.url) if self.url else self._open(config)
        for file in filter(None, map(self.find, type(config).extra_files)):
            weights.tensors.update(open_checkpoint(file))
        return weights

    def _open(self, config: PreTrainedConfig) -> Weights:
        names = self._weight_names(config)
        path = next(filter(None, map(self.find, names)), None)
        directory = os.path.join(self.name, self.hub["subfolder"])
        if path and is_sharded_checkpoint(directory):
            raise CheckpointError(
                f"{directory} holds both {os.path.basename(path)} and the shard-* files of a distributed save, and "
                "nothing says which is current. Move one of them elsewhere."
            )
        if os.path.isdir(directory) and names[0] == SAFE_WEIGHTS_NAME:
            # The directory can also hold a distributed checkpoint, or an index that rivals the single file.
            if (path is None and not self.use_safetensors) or path == os.path.join(directory, SAFE_WEIGHTS_NAME):
                path = directory
        if path is None:
            raise CheckpointError(f"{directory} holds none of {', '.join(names)}. Check `variant` and `subfolder`.")
        if not path.endswith(INDEX_SUFFIX):
            return _opened(path)
        read_checkpoint(path, allow_absent=True)  # refuses shards that are damaged, or hold one rank's pieces
        # Transformers takes all that the shards hold, whether or not the index lists it.
        files, metadata = get_checkpoint_shard_files(self.name, path, **self.hub)
        first, *others = map(_opened, files)
        for other in others:
            first.tensors.update(other.tensors)
        return Weights(first.tensors, metadata.get("dtype") or first.dtype)

    def _weight_names(self, config: PreTrainedConfig) -> list[str]:
        """In order of preference."""
        if named := getattr(config, "transformers_weights", None):
            if Path(named).anchor or ".." in Path(named).parts:
                raise CheckpointError(
                    f"The config of {self.name} puts the weights in {named!r}, which is outside its directory. "
                    "Move them into the directory, and correct `transformers_weights`."
                )
            return [named]
        kinds = {None: (SAFE_WEIGHTS_NAME, WEIGHTS_NAME), True: (SAFE_WEIGHTS_NAME,), False: (WEIGHTS_NAME,)}
        names = [Path(name + suffix) for name in kinds[self.use_safetensors] for suffix in ("", INDEX_SUFFIX)]
        return [f"{name.stem}.{self.variant}{name.suffix}" if self.variant else name.name for name in names]


def _opened(path: str) -> Weights:
    """Transformers takes the dtype of the first tensor, and meets those of safetensors in the order of their names."""
    checkpoint = read_checkpoint(path, allow_absent=True)  # what the model needs and does not get is reported later
    tensors = symbolic_tensors(checkpoint)
    known = readable(tensors)
    dtype = get_state_dict_dtype(known if path.endswith(".bin") else dict(sorted(known.items()))) if known else "auto"
    start = checkpoint.files[0]
    return Weights(tensors, dtype, bool(DCP_METADATA.fullmatch(start) or RANK_FILE.fullmatch(start)))


@contextmanager
def open_repository(path: str | os.PathLike[str], options: dict[str, Any]) -> Iterator[Repository]:
    """Takes its own options out of `options`."""
    name = os.path.expanduser(path)
    hub = {option: options.pop(option, default) for option, default in _HUB_DEFAULTS.items()}
    repository = Repository(name, hub, options.pop("variant", None), options.pop("use_safetensors", None))
    if not is_url(name):
        # One commit for all files, however the branch moves meanwhile.
        access = {option: hub[option] for option in ("token", "local_files_only", "cache_dir")}
        hub["revision"] = resolve_revision(name, hub["revision"], **access)
        yield repository
        return
    if (hub, repository.variant, repository.use_safetensors) != (_HUB_DEFAULTS, None, None):
        raise TypeError("A URL takes no Hub options, such as `revision` or `subfolder`. Say them in the URL.")
    with TemporaryDirectory() as copies:
        for file in companion_files(name):
            if file.base_name in (CONFIG_NAME, GENERATION_CONFIG_NAME, ADAPTER_CONFIG_NAME):
                Path(copies, file.base_name).write_bytes(file.read_bytes(0, file.size))
        yield repository._replace(name=copies, url=name)
