"""From the quantised formats that models are published in, back to floats.

Each format has a function that removes its tensors from a dict, and yields the weights that they stand for as float32.
"""

import re
from collections.abc import Iterator, Sequence

import torch

from regiontensor.errors import CheckpointError
from regiontensor.recipes.codes import fp4_values, group_of_each, integers, powers_of_two, spread
from regiontensor.recipes.common import CONV1D, CONV1D_MODELS, Config, Tensors, quantisation_entries, require_known
from regiontensor.recipes.experts import EXPERT, stack_experts

Stored = dict[str, torch.Tensor]
Weights = Iterator[tuple[str, torch.Tensor]]

FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
FOR_ACTIVATIONS = re.compile(r".*\.(input_(global_)?scale|input_scale_ub|input_zero_point|activation_scale)")
FOR_THE_CACHE = re.compile(r".*\.[qkv]_(scale|zero_point)")
OTHER_SCHEMES = re.compile(
    r".*(weight_(global_)?scale(_inv|_2)?|weight_packed|qweight|\.scales|_zero_point|g_idx|_blocks|pre_quant_scale)"
)
MODELOPT_ALGORITHMS = (None, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")
COMPRESSED_FORMATS = [f"{kind}-quantized" for kind in ("float", "int", "naive", "pack", "mxfp4-pack", "nvfp4-pack")]
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
"""Where in a word each of its eight columns lies."""


def dequantize(tensors: Tensors, config: Config, dtype: str | None = None) -> dict[str, torch.Tensor]:
    """Turn FP8, MXFP4, NVFP4, compressed-tensors' integers, GPTQ or AWQ into floats, as the config describes them.

    `dtype` is `bfloat16`, `float16` or `float32`. The default is the one that the config names, or else `bfloat16`.
    """
    named = [part.get(key) for part in (config, config.get("text_config") or {}) for key in ("dtype", "torch_dtype")]
    dtype = dtype or next(filter(None, named), "bfloat16")
    require_known("dtype", dtype, ("bfloat16", "float16", "float32"))
    entries = quantisation_entries(config)
    scheme: Config = next((section[key] for section, key in entries), {})
    readers = dict.fromkeys([None, "fp8", "fbgemm_fp8", "modelopt"], _scaled)
    readers |= {"mxfp4": _gpt_oss, "compressed-tensors": _compressed_tensors, "gptq": _gptq, "awq": _awq}
    require_known("quant_method", scheme.get("quant_method"), readers)
    rest = {name: tensor for name, tensor in tensors.items() if not FOR_ACTIVATIONS.fullmatch(name)}
    if scheme.get("kv_cache_scheme"):
        rest = {name: tensor for name, tensor in rest.items() if not FOR_THE_CACHE.fullmatch(name)}
    weights = readers[scheme.get("quant_method")](rest, scheme)
    converted = {name: weight.to(getattr(torch, dtype)) for name, weight in weights}
    for name, tensor in rest.items():
        is_code = tensor.dtype in FP8 or (name.endswith("weight") and not tensor.dtype.is_floating_point)
        if is_code or OTHER_SCHEMES.fullmatch(name):
            raise CheckpointError(f"{name} belongs to another kind of quantisation than config.json describes.")
    if not converted:
        raise CheckpointError("Found no quantised weights.")
    for section, key in entries:
        del section[key]
    return _as_floats_are_stored(rest, converted, config.get("model_type"))


def _as_floats_are_stored(rest: Stored, converted: Stored, model_type: str | None) -> Stored:
    """Quantisers turn `Conv1D` layers and the stacked experts of Llama 4 into linear layers. This turns them back."""
    if model_type in CONV1D_MODELS:
        converted |= {name: each.T for name, each in converted.items() if CONV1D.fullmatch(name.rpartition(".")[0])}
    plain = rest | converted
    if model_type in ("llama4", "llama4_text") and any(map(EXPERT.fullmatch, plain)):
        return {name: tensor if name in plain else tensor.mT for name, tensor in stack_experts(plain).items()}
    return plain


def _take(stored: Stored, name: str, *dtypes: torch.dtype) -> torch.Tensor:
    """Remove a tensor that the format needs. It has one of `dtypes`, or else holds floats."""
    tensor = stored.pop(name, None)
    if tensor is None or not (tensor.dtype in dtypes if dtypes else tensor.dtype.is_floating_point):
        raise CheckpointError(f"The checkpoint has no {dtypes[0] if dtypes else 'floating-point'} tensor {name}.")
    return tensor


def _stems(stored: Stored, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in stored if name.endswith(suffix)]


def _scaled(stored: Stored, scheme: Config) -> Weights:
    """The FP8 of DeepSeek, FBGEMM and ModelOpt, and ModelOpt's NVFP4. Even a `scale_inv` is a factor."""
    require_known("quant_algo", scheme.get("quant_algo"), MODELOPT_ALGORITHMS)
    for name in [name for name in stored if f"{name}_scale_2" in stored]:
        values = fp4_values(_take(stored, name, torch.uint8))
        scale = _take(stored, f"{name}_scale").float()
        scale = scale * spread(name, _take(stored, f"{name}_scale_2").float(), scale.shape, None)
        yield name, values * spread(name, scale, values.shape, (1, 16))
    scales = {f"{name}_scale{suffix}" for name in stored for suffix in ("", "_inv")}
    for name in [name for name, tensor in stored.items() if tensor.dtype in FP8 and name not in scales]:
        values = stored.pop(name).float()
        scale = _take(stored, f"{name}_scale_inv" if f"{name}_scale_inv" in stored else f"{name}_scale").float()
        yield name, values * spread(name, scale, values.shape, scheme.get("weight_block_size"))


def _gpt_oss(stored: Stored, scheme: Config) -> Weights:
    """Its experts are quantised by rows of inputs, and are transposed when they are floats."""
    for name in _stems(stored, "_blocks"):
        values = fp4_values(_take(stored, f"{name}_blocks", torch.uint8).flatten(-2))
        scale = powers_of_two(_take(stored, f"{name}_scales", torch.uint8))
        yield name, (values * spread(name, scale, values.shape, (1, 32))).mT


def _compressed_tensors(stored: Stored, scheme: Config) -> Weights:
    if scheme.get("transform_config"):
        raise CheckpointError("config.json has a transform_config: these weights were rotated, and stay so as floats.")
    require_known("sparsity_config.format", (scheme.get("sparsity_config") or {}).get("format"), (None, "dense"))
    for module in _stems(stored, ".weight_scale"):
        name, group = f"{module}.weight", _group_for(module, list((scheme.get("config_groups") or {}).values()))
        format, settings = group.get("format") or scheme.get("format", ""), group.get("weights") or {}
        require_known("format", format, COMPRESSED_FORMATS)
        is_mx, zero = format == "mxfp4-pack-quantized", None
        scale = _take(stored, f"{name}_scale", *[torch.uint8] * is_mx)
        scale = powers_of_two(scale) if is_mx else scale.float()
        if format == "nvfp4-pack-quantized":
            scale = scale / spread(name, _take(stored, f"{name}_global_scale").float(), scale.shape, None)
        if format == "pack-quantized":  # which adds half the range to codes and zero points, to store them unsigned
            bits, shape = settings.get("num_bits", 8), _take(stored, f"{name}_shape", torch.int64, torch.int32).tolist()
            values = integers(name, _take(stored, f"{name}_packed", torch.int32), bits, shape[-1]) - 2 ** (bits - 1)
            if not settings.get("symmetric", True):
                words = _take(stored, f"{name}_zero_point", torch.int32)
                zero = integers(name, words.mT, bits, values.shape[-2]).mT - 2 ** (bits - 1)
        elif "fp4" in format:
            values = fp4_values(_take(stored, f"{name}_packed", torch.uint8))
        else:
            values = _take(stored, name, *FP8, torch.int8).float()
            if not settings.get("symmetric", True):
                zero = _take(stored, f"{name}_zero_point", *FP8, torch.int8).float()
        block = settings.get("block_structure") or (1, settings.get("group_size") or -1)
        yield name, _affine(name, values, scale, zero, block, stored.pop(f"{name}_g_idx", None))


def _group_for(module: str, groups: list[Config]) -> Config:
    """A target is a module's name, a regular expression or the name of a class, and they count in that order."""
    targets = [(target, group) for group in groups for target in group.get("targets", ())]
    found = [group for target, group in targets if target == module]
    found = found or [group for target, group in targets if target[:3] == "re:" and re.match(target[3:], module)]
    found = found or [group for target, group in targets if target == ("Embedding" if "embed" in module else "Linear")]
    found = found or groups
    if not found or any(group.get("weights") != found[0].get("weights") for group in found):
        raise CheckpointError(f"The config_groups in config.json do not say in just one way how {module} is quantised.")
    return found[0]


def _gptq(stored: Stored, scheme: Config) -> Weights:
    format, bits = scheme.get("checkpoint_format") or scheme.get("format") or "gptq", scheme.get("bits", 0)
    require_known("checkpoint_format", "marlin" if scheme.get("is_marlin_format") else format, ("gptq", "gptq_v2"))
    for module in _stems(stored, ".qweight"):
        name, scale = f"{module}.weight", _take(stored, f"{module}.scales").float()
        values = integers(name, _take(stored, f"{module}.qweight", torch.int32).T, bits)
        words = _take(stored, f"{module}.qzeros", torch.int32)
        if format == "gptq":  # which takes one from each zero point, by one subtraction for the whole word
            words = words + sum(1 << shift for shift in range(0, 32, bits))
        zero, block = integers(name, words, bits, len(values)), (1, scheme.get("group_size", -1))
        yield name, _affine(name, values, scale.T, zero.T, block, stored.pop(f"{module}.g_idx", None))


def _awq(stored: Stored, scheme: Config) -> Weights:
    require_known("version", str(scheme.get("version") or scheme.get("format") or "gemm").lower(), ("gemm",))
    require_known("bits", scheme.get("bits"), (4,))
    for module in _stems(stored, ".qweight"):
        name, scale = f"{module}.weight", _take(stored, f"{module}.scales").float()
        values, zero = (
            integers(name, _take(stored, f"{module}.{part}", torch.int32), 4, scale.shape[-1], AWQ_ORDER)
            for part in ("qweight", "qzeros")
        )
        yield name, _affine(name, values.T, scale.T, zero.T, (1, scheme.get("group_size", -1)), None)


def _affine(
    name: str,
    values: torch.Tensor,
    scale: torch.Tensor,
    zero: torch.Tensor | None,
    block: Sequence[int],
    groups: torch.Tensor | None,
) -> torch.Tensor:
    """`groups` says which scale each column has, where the columns were quantised in another order than their own."""
    order = None if groups is None else group_of_each(name, groups, values.shape[-1], block[1])

    def of_each(part: torch.Tensor) -> torch.Tensor:
        in_order = spread(name, part, values.shape, block)  # which checks the shape too
        return in_order if order is None else part[..., order]

    return (values if zero is None else values - of_each(zero)) * of_each(scale)
