"""Stacking the experts of a mixture, as grouped matrix products want them."""

import re

import torch

from regiontensor.errors import CheckpointError
from regiontensor.recipes.common import Tensors

EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.(.+)")
ROLES = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "w1": "gate", "w3": "up", "w2": "down"}
SUFFIXES = {"weight": "", "bias": "_bias"}


def stack_experts(tensors: Tensors) -> dict[str, torch.Tensor]:
    """Stack the experts of each layer into `experts.gate_up_proj` and `experts.down_proj`.

    It takes `experts.N.{gate,up,down}_proj`, or Mixtral's `w1`, `w3` and `w2`. Stacked biases end in `_bias`.
    """
    converted = {}
    layers: dict[str, dict[tuple[str, str, int], torch.Tensor]] = {}
    for name, tensor in tensors.items():
        if not (match := EXPERT.fullmatch(name)):
            converted[name] = tensor
            continue
        projection, _, kind = match[3].partition(".")
        if projection not in ROLES or kind not in SUFFIXES:
            raise CheckpointError(f"Cannot stack {name}: it is no plain weight or bias. Dequantise it first.")
        layers.setdefault(match[1], {})[kind, ROLES[projection], int(match[2])] = tensor
    if not layers:
        raise CheckpointError("Found no experts to stack: no name has `experts.N.` in it.")

    for prefix, parts in layers.items():
        experts = range(1 + max(expert for _, _, expert in parts))
        for kind in sorted({kind for kind, _, _ in parts}):
            try:
                gate, up, down = ([parts[kind, role, expert] for expert in experts] for role in ("gate", "up", "down"))
            except KeyError as error:
                _, role, expert = error.args[0]
                raise CheckpointError(f"Expert {expert} of {prefix} has no {role} {kind}.") from None
            converted[f"{prefix}.gate_up_proj{SUFFIXES[kind]}"] = torch.cat([torch.stack(gate), torch.stack(up)], dim=1)
            converted[f"{prefix}.down_proj{SUFFIXES[kind]}"] = torch.stack(down)
    return converted
