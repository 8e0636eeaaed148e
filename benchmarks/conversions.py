"""Ordinary torch code. Every contender that converts runs these same functions, but for those written by hand."""

import torch

HEAD = 128
RANK, RANKS = 3, 8


def unchanged(tensors):
    return tensors


def stack_experts(tensors):
    """Each layer's experts as two tensors, with gate and up joined, as transformers holds them."""
    for router in [name for name in tensors if name.endswith("mlp.gate.weight")]:
        prefix, count = router.replace("gate.weight", "experts"), tensors[router].shape[0]
        gate, up, down = (
            [tensors.pop(f"{prefix}.{expert}.{name}_proj.weight") for expert in range(count)]
            for name in ("gate", "up", "down")
        )
        tensors[f"{prefix}.gate_up_proj"] = torch.cat([torch.stack(gate), torch.stack(up)], 1)
        tensors[f"{prefix}.down_proj"] = torch.stack(down)
    return tensors


def share(length):
    return slice(length * RANK // RANKS, length * (RANK + 1) // RANKS)


def rows(tensors):
    return {name: tensor[share(tensor.shape[0])] for name, tensor in tensors.items()}


def rank_of_experts(tensors):
    return rows(stack_experts(tensors))


def columns(tensors):
    return {name: tensor[:, share(tensor.shape[1])] for name, tensor in tensors.items() if tensor.ndim == 2}


def rotary(tensors):
    return {
        name: tensor.view(-1, 2, HEAD // 2, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        for name, tensor in tensors.items()
        if "q_proj" in name or "k_proj" in name
    }


def interleave(tensors):
    return {
        name: torch.stack([gate, tensors[name.replace("gate", "up")]], -1).flatten(1)
        for name, gate in tensors.items()
        if "gate_proj" in name
    }


def cast(tensors):
    return {name: tensor.to(torch.float16) for name, tensor in tensors.items()}


def stack_and_cast(tensors):
    return cast(stack_experts(tensors))


def transpose(tensors):
    return {"weight": tensors["weight"].T}


def permute_rows(tensors):
    order = torch.randperm(len(tensors["weight"]), generator=torch.Generator().manual_seed(0))
    return {"weight": tensors["weight"].index_select(0, order)}


def merge_adapter(tensors):
    for name in [name for name in tensors if name.endswith("lora_A")]:
        update = tensors.pop(name.replace("lora_A", "lora_B")) @ tensors.pop(name)
        weight = name.replace("lora_A", "weight")
        tensors[weight] = update.mul_(2.0).add_(tensors[weight])
    return tensors


def dequantise_fp8(tensors):
    weight, scale = tensors["weight"], tensors["scale"]
    blocks = weight.float().view(scale.shape[0], 128, scale.shape[1], 128)
    return {"weight": blocks.mul_(scale[:, None, :, None]).view(weight.shape).bfloat16()}


def dequantise_mxfp4(tensors):
    blocks, exponents = tensors["blocks"], tensors["scales"].int() - 127
    values = _nibbles(blocks)
    return {"weight": torch.ldexp(values, exponents[..., None], out=values).flatten(-2)}


def _nibbles(blocks):
    magnitudes = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
    table = torch.tensor(magnitudes + [-magnitude for magnitude in magnitudes], dtype=torch.bfloat16)
    return torch.stack([table[(blocks & 15).int()], table[(blocks >> 4).int()]], -1).flatten(-2)


def dequantise_fp8_by_rows(tensors):
    """By hand: a row of blocks at a time, so that temporaries stay in the cache."""
    result = torch.empty(tensors["weight"].shape, dtype=torch.bfloat16)
    for part, weight, scale in zip(result.split(128), tensors["weight"].split(128), tensors["scale"]):
        part.copy_(weight.float().view(128, -1, 128).mul_(scale[:, None]).flatten(1))
    return {"weight": result}


def mxfp4_by_rows(tensors):
    """By hand: some rows at a time, with one lookup for each byte and a product in the place of `ldexp`."""
    blocks, scales = tensors["blocks"].view(-1, 16), tensors["scales"].view(-1, 1)
    pairs = _nibbles(torch.arange(256, dtype=torch.uint8)).view(torch.int32)
    result = torch.empty(len(blocks), 32, dtype=torch.bfloat16)
    for part, codes, scale in zip(*[tensor.split(1 << 14) for tensor in (result, blocks, scales)]):
        values = pairs.index_select(0, codes.flatten().int()).view(torch.bfloat16).view(part.shape)
        torch.mul(values, (scale.float() - 127).exp2().bfloat16(), out=part)
    return {"weight": result.view(*tensors["blocks"].shape[:2], -1)}
