"""Stack the experts of each mixture-of-experts layer, with gate and up joined, as grouped matmuls want them.

    regiontensor convert SRC DST --with stack_experts.py:convert

`experts.N.{gate,up,down}_proj.weight`, or Mixtral's `w1`, `w3` and `w2`, become `experts.gate_up_proj` and
`experts.down_proj`. Biases become `experts.gate_up_proj_bias` and `experts.down_proj_bias`.
"""

import re

import torch

import regiontensor as rt

EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.(.+)")
ROLES = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "w1": "gate", "w3": "up", "w2": "down"}
SUFFIXES = {"weight": "", "bias": "_bias"}


def convert(tensors):
    converted, layers = {}, {}
    for name, tensor in tensors.items():
        if not (match := EXPERT.fullmatch(name)):
            converted[name] = tensor
            continue
        projection, _, kind = match[3].partition(".")
        if projection not in ROLES or kind not in SUFFIXES:
            raise rt.CheckpointError(f"Cannot stack {name}: it is no plain weight or bias. Dequantise it first.")
        layers.setdefault(match[1], {})[kind, ROLES[projection], int(match[2])] = tensor
    if not layers:
        raise rt.CheckpointError("Found no experts to stack: no name has `experts.N.` in it.")

    for prefix, parts in layers.items():
        experts = range(1 + max(expert for _, _, expert in parts))
        for kind in sorted({kind for kind, _, _ in parts}):
            try:
                gate, up, down = ([parts[kind, role, expert] for expert in experts] for role in ("gate", "up", "down"))
            except KeyError as error:
                _, role, expert = error.args[0]
                raise rt.CheckpointError(f"Expert {expert} of {prefix} has no {role} {kind}.") from None
            converted[f"{prefix}.gate_up_proj{SUFFIXES[kind]}"] = torch.cat([torch.stack(gate), torch.stack(up)], dim=1)
            converted[f"{prefix}.down_proj{SUFFIXES[kind]}"] = torch.stack(down)
    return converted
