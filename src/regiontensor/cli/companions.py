"""The files that `convert` writes beside the weights, and those that it leaves behind."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from regiontensor.cli.conversion import CONFIG, Conversion, adopted_config
from regiontensor.cli.failures import UsageError
from regiontensor.storage.directory import LocalDirectory
from regiontensor.storage.file import File
from regiontensor.storage.paths import is_url
from regiontensor.units import size_text

_LARGEST = 100 * 10**6
"""Companions are held in memory. No tokenizer comes near this, so a larger file is weights or data of some kind."""

_OF_QUANTISATION = ("hf_quant_config.json", "quant_config.json", "quantization_config.json", "quantize_config.json")
"""A loader that finds one of these takes the weights for quantised."""


class Companions(NamedTuple):
    files: dict[str, bytes]
    report: dict[str, list[str]]
    """The names under each heading of the summary."""


def carry(
    offered: Sequence[File], source: str, destination: Path, conversion: Conversion, overwrite: bool
) -> Companions:
    """`offered` are the files of the directory `source`. In place there are none, since they stay where they are."""
    stale = _OF_QUANTISATION if conversion.dequantised else ()
    for name in stale:
        if (destination / name).exists():
            raise UsageError(f"{destination / name} would call the new weights quantised. Move it away first.")
    too_large = [file.base_name for file in offered if file.size > _LARGEST]
    outdated = [file.base_name for file in offered if file.base_name in stale]
    files = {
        file.base_name: bytes(file.read_bytes(0, file.size))
        for file in offered
        if file.base_name not in too_large + outdated
    }
    config = conversion.config
    if config is None and CONFIG not in files and source != os.path.realpath(destination):
        config = _config_in(destination, conversion, overwrite)
    updated = {} if config is None else {CONFIG: config}
    report = {
        "Updated": list(updated),
        "Copied": [name for name in files if name not in updated],
        f"Did not copy, as over {size_text(_LARGEST)}:": too_large,
        "Did not copy, as nothing is quantised now:": outdated,
        "Did not copy the sub-directories": _directories_in(source, destination)
        if offered and not is_url(source)
        else [],
    }
    return Companions(files | updated, report)


def _config_in(destination: Path, conversion: Conversion, overwrite: bool) -> bytes | None:
    """SRC brings no config, so the one that lies in DST is what the new weights will be loaded by."""
    if not (destination / CONFIG).is_file():
        return None
    config = adopted_config(LocalDirectory(str(destination)).file(CONFIG), conversion.tensors)
    if config is not None and not overwrite:
        raise UsageError(
            f"{destination / CONFIG} names another dtype or quantisation than the new weights have. "
            "Pass --overwrite to update it, or choose another directory."
        )
    return config


def _directories_in(source: str, destination: Path) -> list[str]:
    """Some models, such as sentence-transformers, keep a part of themselves in one."""
    paths = (path for path in Path(source).glob("[!.]*") if path.is_dir())
    return sorted(path.name for path in paths if path.resolve() != destination.resolve())
