"""Rounding the linear layers of a model to FP8 or MXFP4. Neither needs sample data."""

import torch
from torch.nn.functional import pad

from regiontensor.errors import CheckpointError
from regiontensor.recipes.common import Config, Tensors, require_known
from regiontensor.recipes.layers import Layers, require_quantisable

BLOCK, FP8_MAX, MX_GROUP = 128, 448.0, 32


def quantize_fp8(
    tensors: Tensors,
    config: Config,
    per: str | None = None,
    format: str | None = None,
    keep: str | None = None,
    by_name: bool = False,
) -> dict[str, torch.Tensor]:
    """Round linear layers to FP8, with a scale `per` block of 128 by 128, row or tensor.

    `format` is `fp8`, which is DeepSeek's and has only blocks, or `compressed-tensors`. The default is the first where
    it suits the model, and else rows in the second. Tensors in whose names the regular expression `keep` is found stay
    as they are. With `by_name`, transformers is not asked which layers it can load quantised.
    """
    require_known("per", per, (None, "block", "row", "tensor"))
    require_known("format", format, (None, "compressed-tensors", *["fp8"] * (per in (None, "block"))))
    layers = Layers(tensors, config, keep, by_name, is_packed=False)
    scheme: Config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    scheme |= {"weight_block_size": [BLOCK, BLOCK], "modules_to_not_convert": layers.kept}
    if format != "compressed-tensors" and per in (None, "block"):
        obstacle = _misread(tensors, layers.names, insists=format == "fp8") or layers.fp8_obstacle(scheme)
        if obstacle and (format or (per and layers.has_experts)):  # It reads blocks of experts in no other format.
            raise CheckpointError(f"Blocks in the format fp8 do not suit this model: {obstacle}. Use `per=row`.")
        format = "compressed-tensors" if obstacle else "fp8"
    per = per or ("block" if format == "fp8" else "row")
    converted = dict(tensors)
    for name in layers.names:
        if format == "fp8":
            converted[name], converted[f"{name}_scale_inv"] = _to_fp8(tensors[name].float(), per)
        else:
            converted[name], converted[f"{name}_scale"] = _to_fp8(tensors[name], per)

    if format != "fp8":
        fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
        weights: Config = {"strategy": "channel" if per == "row" else per}
        inputs: Config = {"strategy": "token", "dynamic": True}
        if per == "block":
            weights["block_structure"] = [BLOCK, BLOCK]
            inputs |= {"strategy": "group", "group_size": BLOCK}
        scheme = _compressed_tensors("float-quantized", fp8 | weights, fp8 | inputs, layers)
    config["quantization_config"] = scheme
    return converted


def quantize_mxfp4(
    tensors: Tensors, config: Config, keep: str | None = None, by_name: bool = False
) -> dict[str, torch.Tensor]:
    """Round linear layers to 4-bit floats, with a power of two as the scale of each 32.

    Of gpt-oss it rounds the experts, and writes OpenAI's format. For other models it writes compressed-tensors'.
    `keep` and `by_name` are as for `quantize_fp8`.
    """
    converted = dict(tensors)
    if config.get("model_type") == "gpt_oss":
        names = [name for name in tensors if name.endswith((".experts.gate_up_proj", ".experts.down_proj"))]
        if keep:
            raise CheckpointError("The format of gpt-oss rounds all experts and nothing else. Leave `keep` out.")
        require_quantisable(tensors, config, names)
        for name in names:
            converted[f"{name}_blocks"], converted[f"{name}_scales"] = _to_mxfp4(name, converted.pop(name).mT)
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
        return converted

    layers = Layers(tensors, config, keep, by_name, is_packed=True)
    for name in layers.names:
        codes, converted[f"{name}_scale"] = _to_mxfp4(name, converted.pop(name))
        converted[f"{name}_packed"] = codes.flatten(1)
    weights = {"type": "float", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": MX_GROUP}
    config["quantization_config"] = _compressed_tensors(
        "mxfp4-pack-quantized", weights | {"scale_dtype": "torch.uint8"}, None, layers
    )
    return converted


def _misread(tensors: Tensors, names: list[str], insists: bool) -> str | None:
    """What transformers gets wrong in DeepSeek's format. If the user `insists`, only what it gets wrong silently."""
    if name := next((name for name in tensors if ".scale" in name), None):
        return f"transformers would take {name} for the scale of a weight"
    # It divides a size by its number of scales to find that of a block, and fails only on a remainder.
    for name in names:
        for size in tensors[name].shape:
            count = -(-size // BLOCK)
            if size % BLOCK and (not insists or (count > 1 and size % count == 0)):
                return f"{name} {list(tensors[name].shape)} has blocks that are cut short, which transformers misreads"
    return None


def _to_fp8(weight: torch.Tensor, per: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and the scales, computed in the dtype of `weight`."""
    rows, columns = weight.shape
    height, width = {"block": (BLOCK, BLOCK), "row": (1, columns), "tensor": (rows, columns)}[per]
    padded = pad(weight, (0, -columns % width, 0, -rows % height))
    blocks = padded.reshape(len(padded) // height, height, -1, width)
    largest, limits = blocks.abs().amax((1, 3), keepdim=True), torch.finfo(weight.dtype)
    scale = (largest / FP8_MAX).clamp(min=limits.tiny).masked_fill(largest == 0, limits.eps)
    codes = (blocks / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return codes.reshape(padded.shape)[:rows, :columns], scale.flatten() if per == "tensor" else scale[:, 0, :, 0]


def _to_mxfp4(name: str, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each group along the last dimension, 16 bytes of codes and the exponent of its scale plus 127."""
    if weight.shape[-1] % MX_GROUP:
        raise CheckpointError(
            f"{name} has {weight.shape[-1]} inputs, and MXFP4 needs a multiple of {MX_GROUP}. Name it in `keep`."
        )
    groups = weight.float().unflatten(-1, (-1, MX_GROUP))
    largest = groups.abs().amax(-1, keepdim=True)
    # The scale brings the largest magnitude to at least 3.5 and under 7, so that it rounds to 4 or 6.
    exponent = (((largest.view(torch.int32) + (1 << 21)) >> 23) - 2).clamp(0, 253)
    scaled = groups * ((254 - exponent) << 23).view(torch.float32)
    # Codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6: the step doubles at 2 and at 4. Ties go to the even code.
    size = scaled.abs()
    steps = (size.clamp(max=2) * 2).round() + (size.clamp(2, 4).round() - 2) + ((size.clamp(4, 6) / 2).round() - 2)
    codes = steps.to(torch.uint8) | (scaled < 0).to(torch.uint8) << 3
    exponent = torch.where(largest < torch.inf, exponent, 255)  # which stands for NaN
    return codes[..., ::2] | codes[..., 1::2] << 4, exponent.squeeze(-1).to(torch.uint8)


def _compressed_tensors(format: str, weights: Config, inputs: Config | None, layers: Layers) -> Config:
    group = {"targets": ["Linear"], "format": format, "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": layers.ignored(),
    }
