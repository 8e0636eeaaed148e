"""Joining the files of tensor-parallel ranks. For another model than Llama, change `SPLIT` and `WHOLE`."""

import json
import re
from pathlib import Path

import torch

from regiontensor.api.load import open_checkpoint
from regiontensor.errors import CheckpointError

SPLIT = {r".*\.(wq|wk|wv|w1|w3)\.weight|output\.weight": 0, r".*\.(wo|w2)\.weight": 1}
WHOLE = re.compile(r".*norm\.weight|.*rope\.freqs")


def merge_ranks(source_path: str | Path) -> dict[str, torch.Tensor]:
    """Join the `consolidated.NN.pth` files in which Meta publishes Llama 1 to 3.

    All files hold the same names, so the directory does not open as one checkpoint, and this takes its path.
    """
    directory = Path(source_path).expanduser()
    paths = sorted(directory.glob("consolidated.[0-9][0-9].pth"))
    if not paths or not (directory / "params.json").is_file():
        raise CheckpointError(f"{directory} is not a directory with consolidated.00.pth and params.json.")
    params = json.loads((directory / "params.json").read_bytes())
    ranks = [open_checkpoint(path) for path in paths]
    if any(rank.keys() != ranks[0].keys() for rank in ranks):
        raise CheckpointError(f"The files in {directory} hold different names, so they are not ranks of one model.")
    merged = {name: _join(name, [rank[name] for rank in ranks], params["dim"]) for name in ranks[0]}

    # Nothing else tells that a file is missing, or that ranks hold copies of one key-value head.
    shared = params["n_heads"] // (params.get("n_kv_heads") or params["n_heads"])
    for suffix, rows in ("wq.weight", params["dim"]), ("wk.weight", params["dim"] // shared):
        for name, tensor in merged.items():
            if name.endswith(suffix) and len(tensor) != rows:
                raise CheckpointError(
                    f"{len(paths)} files give {name} {len(tensor)} rows, and params.json {rows}. "
                    "A file is missing, or there are more ranks than key-value heads."
                )
    return merged


def _join(name: str, parts: list[torch.Tensor], hidden: int) -> torch.Tensor:
    if any(part.dtype.itemsize == 1 for part in parts):
        raise CheckpointError(f"{name} is quantised, and each rank has scales of its own. Use unquantised files.")
    if name == "tok_embeddings.weight":  # Llama 3 splits the vocabulary, and earlier ones the hidden dimension
        return torch.cat(parts, dim=0 if parts[0].shape[1] == hidden else 1)
    for pattern, dimension in SPLIT.items():
        if re.fullmatch(pattern, name):
            return torch.cat(parts, dim=dimension)
    if not WHOLE.fullmatch(name):
        raise CheckpointError(f"Nothing says how {name} is split among the ranks. Is this Llama 1, 2 or 3?")
    if not all(torch.equal(part, parts[0]) for part in parts[1:]):  # reads these small tensors now
        raise CheckpointError(f"{name} differs between the ranks, though each should hold the same copy.")
    return parts[0]
