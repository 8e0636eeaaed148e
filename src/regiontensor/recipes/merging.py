"""Merging models of one architecture, tensor by tensor."""

import math
from collections.abc import Sequence
from functools import reduce

import torch

from regiontensor.api.load import open_checkpoint
from regiontensor.errors import CheckpointError
from regiontensor.recipes.common import Tensors, require_known, require_plain

NEARLY_PARALLEL = 0.9995
"""Beyond this cosine, SLERP would divide by nearly zero, and a straight line is as good."""


def merge_models(
    tensors: Tensors,
    models: list[str],
    method: str = "average",
    weights: list[float] | None = None,
    density: float | None = None,
) -> dict[str, torch.Tensor]:
    """Merge with the checkpoints at the paths `models`, by `average`, `slerp`, `task_arithmetic` or `ties`.

    For the first two, `weights` has a number for `tensors` and then one for each of `models`. For the others, `tensors`
    is the base, and has none. `density` is the share of each model's changes that `ties` keeps, by default 0.2.
    """
    require_known("method", method, ("average", "slerp", "task_arithmetic", "ties"))
    if not models or (method == "slerp" and len(models) > 1):
        raise CheckpointError(f"{method} cannot merge with {len(models)} other models. Change `models`.")
    has_base = method in ("task_arithmetic", "ties")
    count = len(models) + (not has_base)
    weights = [1.0] * count if weights is None else weights
    total = sum(weights)
    if len(weights) != count or not math.isfinite(total) or not (has_base or total):
        raise CheckpointError(f"{method} needs {count} finite weights{'' if has_base else ' whose sum is not 0'}.")
    if density is not None and (method != "ties" or not 0 < density <= 1):
        raise CheckpointError("`density` is for the method ties, and is above 0 and at most 1.")
    others = [open_checkpoint(path) for path in models]
    for path, other in zip(models, others):
        for name in sorted(tensors.keys() | other.keys()):
            if name not in tensors or name not in other or tensors[name].shape != other[name].shape:
                raise CheckpointError(f"{name} is not in both {path} and the first model, with one shape.")

    merged = {}
    for name, first in tensors.items():
        parts = [first, *(other[name] for other in others)]
        if all(part.dtype in (torch.int64, torch.bool) for part in parts):
            if not all(torch.equal(part, first) for part in parts[1:]):  # reads these buffers now
                raise CheckpointError(f"{name} differs between the models, and integers cannot be merged.")
            merged[name] = first
            continue
        for part in parts:
            require_plain(name, part)
        parts = [part.to(torch.promote_types(first.dtype, torch.float32)) for part in parts]
        if method == "average":
            result = _total([part * weight for part, weight in zip(parts, weights)]) / total
        elif method == "slerp":
            result = _slerp(parts[0], parts[1], weights[1] / total)
        elif method == "task_arithmetic":
            result = parts[0] + _total([(part - parts[0]) * weight for part, weight in zip(parts[1:], weights)])
        else:
            result = parts[0] + _ties([_trimmed(part - parts[0], density or 0.2) for part in parts[1:]], weights)
        merged[name] = result.to(first.dtype)
    return merged


def _total(terms: Sequence[torch.Tensor]) -> torch.Tensor:
    return reduce(torch.add, terms)


def _slerp(start: torch.Tensor, end: torch.Tensor, share: float) -> torch.Tensor:
    cosine = (start * end).sum() / ((start * start).sum().sqrt() * (end * end).sum().sqrt())
    angle, straight = cosine.acos(), torch.tensor([1 - share, share], dtype=start.dtype)
    # A tensor of zeros has no direction. Its cosine is NaN, so it takes the straight line too.
    factors = torch.where(cosine.abs() <= NEARLY_PARALLEL, (straight * angle).sin() / angle.sin(), straight)
    return start * factors[0] + end * factors[1]


def _trimmed(change: torch.Tensor, density: float) -> torch.Tensor:
    """Only the largest changes. All that equal the smallest of those stay."""
    dropped = change.numel() - max(1, int(density * change.numel()))
    if dropped <= 0:
        return change
    return change.masked_fill(change.abs() < change.abs().flatten().kthvalue(dropped + 1).values, 0)


def _ties(changes: Sequence[torch.Tensor], weights: Sequence[float]) -> torch.Tensor:
    """For each element, the weighted mean of the changes that have the sign of their weighted sum."""
    changes = [change * weight for change, weight in zip(changes, weights)]
    sign = (_total(changes) >= 0).to(changes[0].dtype) * 2 - 1
    votes = [(change.sign() == sign).to(sign.dtype) for change in changes]
    divisor = _total([vote * weight for vote, weight in zip(votes, weights)])
    return _total([vote * change for vote, change in zip(votes, changes)]) / divisor.masked_fill(divisor == 0, 1)
