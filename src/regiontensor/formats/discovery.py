"""Which of the files in a directory are the checkpoint, judging by their names."""

import re
from collections.abc import Iterable, Mapping

from regiontensor.errors import CheckpointError
from regiontensor.storage.commit import JOURNAL, WORKSPACE
from regiontensor.storage.directory import Directory

INDEX_SUFFIX = ".index.json"
DCP_METADATA = re.compile(r"(__\d+)?\.metadata")

_ENTRY_POINTS = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
STANDARD_NAMES = (*_ENTRY_POINTS, *(name + INDEX_SUFFIX for name in _ENTRY_POINTS), ".metadata")
STANDARD_COMPANIONS = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja"),
)

_NUMBERED = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<count>\d+)\.(?P<suffix>\w+)")
_RANK_STEM = "shard-*-model"
_VARIANT = re.compile(r"\.(fp8|fp16|bf16|fp32|ema|non_ema)[.-]")
_TRAINING_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.\w+")
_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|distcp|metadata|index(\.\w+)?\.json"
    r"|gguf|h5|keras|mlmodel|msgpack|nemo|onnx|onnx_data|ot|tflite)"
)

# In order of preference. Of the files in a directory, only those that match the first pattern to match any count.
_KINDS = (
    r"model\.safetensors(\.index\.json)?",
    r"diffusion_pytorch_model\.safetensors(\.index\.json)?",
    r".+\.safetensors\.index\.json",
    DCP_METADATA.pattern,
    r"shard-\d+-model-\d+-of-\d+\.safetensors",
    r"model-\d+-of-\d+\.safetensors",
    r"pytorch_model\.bin(\.index\.json)?",
    r"diffusion_pytorch_model\.bin(\.index\.json)?",
    r".+\.safetensors",
    r".+\.(bin|pt|pth)\.index\.json",
    r".+\.(bin|pt|pth|ckpt)",
)


def checkpoint_names(directory: Directory) -> list[str]:
    """One index, the metadata of a distributed checkpoint, or weight files that together are the checkpoint."""
    entries = directory.entries(STANDARD_NAMES)
    names = candidates(entries)
    # A commit moves the first kind out first and in last, so where that is present the rest is whole.
    if WORKSPACE in entries and not _matching(_KINDS[0], names) and (not names or _is_committing(directory, entries)):
        raise CheckpointError(
            f"{directory.name} holds no whole checkpoint: a save into it was interrupted, or is still running. "
            "Rerun the save. To get back what the directory held before, call `regiontensor.recover(directory)`: "
            "a conversion in place needs that first, and `regiontensor convert` does it by itself."
        )
    if not names:
        raise _no_checkpoint(directory, entries)
    if len(names) > 1 and any(name.endswith(INDEX_SUFFIX) for name in names):
        raise CheckpointError(
            f"{directory.name} holds both {names[0]} and {names[1]}, and nothing says which is current. "
            "Pass the path of the one that you mean."
        )
    _check_numbering(directory, names)
    return names


def candidates(entries: Mapping[str, bool]) -> list[str]:
    """The files of the most preferred kind that is present, whether or not they make one whole checkpoint."""
    files = sorted(name for name, is_directory in entries.items() if not is_directory and not _is_stray(name))
    names: list[str] = next(filter(None, (_matching(kind, files) for kind in _KINDS)), [])
    return [name for name in names if not _VARIANT.search(name)] or names


def companion_names(directory: Directory) -> list[str]:
    """The files that are neither weights, indexes nor hidden."""
    return sorted(
        name
        for name, is_directory in directory.entries(STANDARD_COMPANIONS).items()
        if not is_directory and not name.startswith(".") and not _WEIGHTS.fullmatch(name)
    )


def _is_committing(directory: Directory, entries: dict[str, bool]) -> bool:
    """Whether `entries` may show a commit half done."""
    try:
        directory.file(f"{WORKSPACE}/{JOURNAL}")
    except CheckpointError:
        return directory.entries(STANDARD_NAMES) != entries  # it may have ended since they were listed
    return True


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    return list(filter(re.compile(pattern).fullmatch, names))


def _is_stray(name: str) -> bool:
    return (name.startswith(".") and name != ".metadata") or bool(_TRAINING_STATE.fullmatch(name))


def _no_checkpoint(directory: Directory, entries: dict[str, bool]) -> CheckpointError:
    if any(name.endswith(".distcp") for name in entries):
        return CheckpointError(
            f"{directory.name} has .distcp files but no .metadata, which is written last and hidden. "
            "Copy it too, or save the checkpoint again."
        )
    inner = sorted(name for name, is_directory in entries.items() if is_directory and not name.startswith("."))
    return CheckpointError(
        f"{directory.name} holds no checkpoint: found no safetensors, torch.save or DCP files. Pass the path of a file"
        + (f", or of a directory in it such as {', '.join(inner[:5])}." if inner else ", or check the address.")
    )


def _check_numbering(directory: Directory, names: list[str]) -> None:
    """With no index, only their names tell that shards are all there, and of one save."""
    sets: dict[tuple[str, int], list[int]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        stem = _RANK_STEM if re.fullmatch(r"shard-\d+-model", match["stem"]) else match["stem"]
        sets.setdefault((stem, int(match["count"])), []).append(int(match["number"]))
    if len({stem for stem, _ in sets}) < len(sets):
        raise CheckpointError(
            f"{directory.name} holds shards of several saves, and no index that says which is current. "
            "Restore the index, or remove the older shards."
        )
    for (stem, count), numbers in sets.items():
        # The ranks of a distributed save write only the numbers that they have tensors for.
        if stem != _RANK_STEM and len({number for number in numbers if 1 <= number <= count}) < count:
            raise CheckpointError(
                f"{directory.name} has no index, and shards are missing: it holds {len(numbers)} of {count} "
                f"named {stem}. Finish the download, copy or save."
            )
