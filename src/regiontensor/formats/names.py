"""What the name of a weight file says: the checkpoint that it is part of, and which part."""

import re
from typing import NamedTuple

_SHARDED_STEMS = ("model", "diffusion_pytorch_model")
SINGLE_FILE_STEMS = ("adapter_model", "pytorch_lora_weights", "pytorch_custom_diffusion_weights", "learned_embeds")
"""Peft and diffusers look for these as one file, and read no index."""

VARIANT = r"(?!safetensors\b|\d+\b)[\w-]+"
_LIBRARY_VARIANT = re.compile(
    rf"(?P<stem>pytorch_model|{'|'.join(_SHARDED_STEMS + SINGLE_FILE_STEMS)})\.(?P<variant>{VARIANT})"
)
_KNOWN_VARIANT = re.compile(r"(?P<stem>.+)\.(?P<variant>fp8|fp16|bf16|fp32|ema|non_ema)")
_SUFFIX = r"\.(?P<suffix>safetensors|bin|pt|pth|ckpt)"
# Writers put a variant before or after a shard's number, and on either side of `index`.
_FORMS = (
    re.compile(rf"(?P<stem>.+){_SUFFIX}(?P<early>\.[\w-]+)?(?P<index>\.index)(?P<late>\.[\w-]+)?\.json"),
    re.compile(rf"(?P<stem>.+?)[-_.]?(?P<number>\d+)[-_]of[-_](?P<count>\d+)(?P<late>\.[\w-]+)?{_SUFFIX}"),
    re.compile(rf"(?P<stem>.+){_SUFFIX}"),
)


class BaseName(NamedTuple):
    """What the files of one checkpoint have in common, in whichever format it is saved."""

    stem: str = "model"
    variant: str = ""

    @property
    def is_standard(self) -> bool:
        """Whether transformers, diffusers or peft looks for it."""
        return self.stem in _SHARDED_STEMS + SINGLE_FILE_STEMS

    @property
    def expects_index(self) -> bool:
        return self.stem in _SHARDED_STEMS

    @property
    def single_file(self) -> str:
        return f"{self.stem}{self._dotted}.safetensors"

    @property
    def index_file(self) -> str:
        return f"{self.stem}.safetensors.index{self._dotted}.json"

    def shard_file(self, number: int, count: int) -> str:
        return f"{self.stem}{self._dotted}-{number:05}-of-{count:05}.safetensors"

    @property
    def _dotted(self) -> str:
        return self.variant and f".{self.variant}"


DEFAULT_NAME = BaseName()


class FileName(NamedTuple):
    base: BaseName
    suffix: str
    is_index: bool
    number: int | None
    shard_count: int | None


def parse_name(name: str) -> FileName | None:
    """None if it is not the name of a weight file or an index."""
    match = next(filter(None, (form.fullmatch(name) for form in _FORMS)), None)
    if match is None:
        return None
    parts = match.groupdict()
    stem, variant = parts["stem"].removesuffix(".safetensors"), (parts.get("early") or parts.get("late") or "")[1:]
    if not variant and (split := _LIBRARY_VARIANT.fullmatch(stem) or _KNOWN_VARIANT.fullmatch(stem)):
        stem, variant = split["stem"], split["variant"]
    base = BaseName("model" if stem == "pytorch_model" else stem, variant)
    number, count = (int(parts[part]) if parts.get(part) else None for part in ("number", "count"))
    return FileName(base, parts["suffix"], "index" in parts, number, count)


def is_index(name: str) -> bool:
    parsed = parse_name(name)
    return parsed is not None and parsed.is_index


def is_saved_as(name: str, base: BaseName, suffix: str = "safetensors") -> bool:
    """Whether `name` is the single file, a shard or the index of `base` in that format."""
    parsed = parse_name(name)
    return parsed is not None and (parsed.base, parsed.suffix) == (base, suffix)
