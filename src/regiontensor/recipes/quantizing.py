"""Rounding the linear layers of a model to FP8 or MXFP4. Neither needs sample data."""

import re
from collections.abc import Sequence
from itertools import filterfalse

import torch
from torch.nn.functional import pad

from regiontensor.errors import CheckpointError
from regiontensor.recipes.common import (
    CONV1D_MODELS,
    Config,
    Tensors,
    quantisation_entries,
    require_known,
    require_plain,
)

# Only what is surely a linear layer, since a loader would take the codes of any other module for its values.
LINEAR = re.compile(
    r"(.*\.)?\d+\.(.*\.)?"
    r"(\w*proj\w*|(c_)?fc\w*|c_attn|dense\w*|query\w*|key|value|w[123]|([Ww]|to_)?(qkv|kv|[qkvoi])(_\w+)?|\w+_out)"
    r"\.weight"
)
SENSITIVE = re.compile(
    r"embed|router|norm\b|lm_head|vision|visual|audio|projector|\b(sam|asr)_|"
    r"\b(x|dt|eh|weights)_proj|\bin_proj_(a|b|ba)\b"
)
STACKED_EXPERTS = re.compile(r"experts|moe\b")
TIED_HEADS = ("lm_head", "lm_head.decoder", "cls.predictions.decoder", "proj_out", "output_projection")
"""Linear layers that a model may have though its checkpoint has no weight for them."""

BLOCK, FP8_MAX, MX_GROUP = 128, 448.0, 32


def quantize_fp8(
    tensors: Tensors, config: Config, per: str = "block", format: str | None = None, keep: str | None = None
) -> dict[str, torch.Tensor]:
    """Round linear layers to FP8, with a scale `per` block of 128 by 128, row or tensor.

    `format` is `fp8`, which is DeepSeek's and has only blocks, or `compressed-tensors`. The default is the first
    if all blocks are whole. Tensors in whose names the regular expression `keep` is found stay as they are.
    """
    require_known("per", per, ("block", "row", "tensor"))
    require_known("format", format, (None, "compressed-tensors", *["fp8"] * (per == "block")))
    names = _linear_weights(tensors, config, keep)
    # transformers misreads ragged blocks in DeepSeek's format, and cannot read blocks of experts in the other.
    is_whole = per == "block" and not any(size % BLOCK for name in names for size in tensors[name].shape)
    is_deepseek = format == "fp8" if format else is_whole
    converted = dict(tensors)
    for name in names:
        if is_deepseek:
            converted[name], converted[f"{name}_scale_inv"] = _to_fp8(tensors[name].float(), per)
        else:
            converted[name], converted[f"{name}_scale"] = _to_fp8(tensors[name], per)

    kept, fp8 = _kept_modules(tensors, names), {"type": "float", "num_bits": 8, "symmetric": True}
    weights: Config = {"strategy": "channel" if per == "row" else per}
    inputs: Config = {"strategy": "token", "dynamic": True}
    if per == "block":
        weights["block_structure"] = [BLOCK, BLOCK]
        inputs |= {"strategy": "group", "group_size": BLOCK}
    config["quantization_config"] = (
        {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": kept,
        }
        if is_deepseek
        else _compressed_tensors("float-quantized", fp8 | weights, fp8 | inputs, kept, names)
    )
    return converted


def quantize_mxfp4(tensors: Tensors, config: Config, keep: str | None = None) -> dict[str, torch.Tensor]:
    """Round linear layers to 4-bit floats, with a power of two as the scale of each 32.

    Of gpt-oss it rounds the experts, and writes OpenAI's format. For other models it writes compressed-tensors'.
    Tensors in whose names the regular expression `keep` is found stay as they are.
    """
    converted = dict(tensors)
    if config.get("model_type") == "gpt_oss":
        names = [name for name in tensors if name.endswith((".experts.gate_up_proj", ".experts.down_proj"))]
        if keep:
            raise CheckpointError("The format of gpt-oss rounds all experts and nothing else. Leave `keep` out.")
        _check(tensors, config, names)
        for name in names:
            converted[f"{name}_blocks"], converted[f"{name}_scales"] = _to_mxfp4(name, converted.pop(name).mT)
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
        return converted

    names = _linear_weights(tensors, config, keep)
    for name in names:
        codes, converted[f"{name}_scale"] = _to_mxfp4(name, converted.pop(name))
        converted[f"{name}_packed"] = codes.flatten(1)
    weights = {"type": "float", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": MX_GROUP}
    config["quantization_config"] = _compressed_tensors(
        "mxfp4-pack-quantized", weights | {"scale_dtype": "torch.uint8"}, None, _kept_modules(tensors, names), names
    )
    return converted


def _to_fp8(weight: torch.Tensor, per: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and the scales, computed in the dtype of `weight`."""
    rows, columns = weight.shape
    height, width = {"block": (BLOCK, BLOCK), "row": (1, columns), "tensor": (rows, columns)}[per]
    padded = pad(weight, (0, -columns % width, 0, -rows % height))
    blocks = padded.reshape(len(padded) // height, height, -1, width)
    scale = blocks.abs().amax((1, 3), keepdim=True) / FP8_MAX
    scale = scale.masked_fill(scale == 0, torch.finfo(scale.dtype).eps)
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


def _linear_weights(tensors: Tensors, config: Config, keep: str | None) -> list[str]:
    if config.get("model_type") in CONV1D_MODELS:
        raise CheckpointError(f"{config['model_type']} has Conv1D layers, which loaders do not take quantised.")
    try:
        offered = [name for name in tensors if not SENSITIVE.search(name) and not (keep and re.search(keep, name))]
    except re.error as error:
        raise CheckpointError(f"keep={keep!r} is not a regular expression: {error}.") from None
    if stacked := next((name for name in offered if tensors[name].ndim == 3 and STACKED_EXPERTS.search(name)), None):
        raise CheckpointError(f"{stacked} holds stacked experts, and this recipe needs a matrix for each expert.")
    names = [name for name in offered if tensors[name].ndim == 2 and LINEAR.fullmatch(name)]
    _check(tensors, config, names)
    return names


def _check(tensors: Tensors, config: Config, names: Sequence[str]) -> None:
    if quantisation_entries(config):
        raise CheckpointError("config.json says that the model is quantised. Put `--with dequantize` first.")
    if not names:
        raise CheckpointError("Found no weight to quantise, such as `layers.0.mlp.up_proj.weight`.")
    for name in names:
        require_plain(name, tensors[name])


def _kept_modules(tensors: Tensors, names: Sequence[str]) -> list[str]:
    """Those that a loader might take for quantised linear layers."""
    kept = [name for name in tensors.keys() - names if name.endswith(".weight") and tensors[name].ndim == 2]
    return sorted({*TIED_HEADS, *(name.removesuffix(".weight") for name in kept)})


def _compressed_tensors(
    format: str, weights: Config, inputs: Config | None, kept: Sequence[str], names: Sequence[str]
) -> Config:
    def endings(module: str) -> list[str]:
        parts = module.split(".")
        return [".".join(parts[start:]) for start in reversed(range(len(parts)))]

    # Loaders rename how a module's name begins, so each is named by the shortest ending that no quantised one has.
    taken = {ending for name in names for ending in endings(name.removesuffix(".weight"))}
    ignored = {f"re:.*({SENSITIVE.pattern})"}
    for module in filterfalse(SENSITIVE.search, kept):
        free = next((ending for ending in endings(module) if ending not in taken), None)
        ignored.add(rf"re:(.*\.)?{re.escape(free)}$" if free else module)
    group = {"targets": ["Linear"], "format": format, "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": sorted(ignored),
    }
