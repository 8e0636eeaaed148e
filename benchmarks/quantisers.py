"""Quantisers as plain torch. Each takes a matrix, and gives its codes and scales."""

import torch
from torch.nn.functional import pad

FP8 = torch.float8_e4m3fn


def fp8_by_tensor(weight):
    scale = weight.abs().max().float().clamp(min=1e-12) / 448
    return {"codes": (weight.float() / scale).clamp(-448, 448).to(FP8), "scale": scale}


def fp8_by_row(weight):
    weight = weight.float()
    scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / 448
    return {"codes": (weight / scale).clamp(-448, 448).to(FP8), "scale": scale}


def fp8_by_block(weight):
    rows, columns = weight.shape
    padded = pad(weight.float(), (0, -columns % 128, 0, -rows % 128))
    blocks = padded.view(-1, 128, padded.shape[1] // 128, 128)
    scale = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-12) / 448
    codes = (blocks / scale).clamp(-448, 448).to(FP8).view(padded.shape)
    return {"codes": codes[:rows, :columns].contiguous(), "scale": scale[:, 0, :, 0].contiguous()}


def int4_by_group(weight):
    groups = weight.float().view(len(weight), -1, 128)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scale = ((high - low) / 15).clamp(min=1e-12)
    zero = (-low / scale).round().clamp(0, 15)
    codes = ((groups / scale).round() + zero).clamp(0, 15).to(torch.uint8).flatten(1)
    return {"codes": codes[:, ::2] | codes[:, 1::2] << 4, "scale": scale.half(), "zero": zero.to(torch.uint8)}


def _e2m1(scaled):
    """The nearest of FP4's values, two to a byte."""
    edges = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    codes = (torch.bucketize(scaled.abs(), edges).to(torch.uint8) | (scaled < 0).to(torch.uint8) << 3).flatten(1)
    return codes[:, ::2] | codes[:, 1::2] << 4


def mxfp4(weight):
    groups = weight.float().view(len(weight), -1, 32)
    exponent = (groups.abs().amax(-1, keepdim=True).log2().floor() - 2).clamp(-127, 127)
    return {"codes": _e2m1(groups / exponent.exp2()), "scale": (exponent + 127).to(torch.uint8)}


def nvfp4(weight):
    groups = weight.float().view(len(weight), -1, 16)
    overall = weight.abs().max().float().clamp(min=1e-12) / (448 * 6)
    scale = (groups.abs().amax(-1, keepdim=True) / 6 / overall).clamp(2**-9, 448).to(FP8)
    return {"codes": _e2m1(groups / (scale.float() * overall)), "scale": scale, "overall": overall}


def each(quantise):
    """The conversion that quantises every matrix."""

    def convert(tensors):
        matrices = {name: tensor for name, tensor in tensors.items() if tensor.ndim == 2}
        return {f"{name}.{kind}": part for name, matrix in matrices.items() for kind, part in quantise(matrix).items()}

    return convert
