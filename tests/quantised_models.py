"""Small models whose layers are wide enough to quantise, and compressed-tensors' way of doing that."""

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from recipe_runs import read_config

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 50, "num_key_value_heads": 2, "head_dim": 64}
MODELS = {
    "llama": TEXT | {"tie_word_embeddings": True},
    "gpt_neox": SIZES | {"vocab_size": 50},
    "mixtral": TEXT | {"num_local_experts": 2},
    "qwen2_moe": TEXT | {"num_experts": 4, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128},
    "gpt_oss": TEXT | {"num_local_experts": 4},
    "gemma3": {"text_config": TEXT, "vision_config": SIZES | {"image_size": 8, "patch_size": 4}},
}


def model_of(kind, dtype=torch.bfloat16, **options):
    """It is saved in `in`. Its first linear layer has a block of zeros."""
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind] | options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    next(module for module in model.modules() if isinstance(module, torch.nn.Linear)).weight[:128] = 0
    model.save_pretrained("in")
    return model


def loaded(directory, dequantize=True):
    config = transformers.AutoConfig.from_pretrained(directory)
    if "quantization_config" in read_config(directory):
        config.quantization_config["dequantize"] = dequantize
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        directory, config=config, output_loading_info=True
    )
    assert not any(report.values())
    return model


def compress(model, schemes, directory):
    """Saves the model with scales from the range of each weight, and gives it decompressed again."""
    groups = {f"group_{index}": each for index, each in enumerate(schemes if isinstance(schemes, list) else [schemes])}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            calibrate(module, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(directory)
    compressor.update_config(directory)
    compressor.decompress_model(model)
    return model


def calibrate(module, settings):
    weight, overall = module.weight.data, None
    rows, columns = weight.shape
    block = settings.block_structure or (rows if settings.strategy == "tensor" else 1, settings.group_size or columns)
    high, low = (sign * torch.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (1, -1))
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.data.copy_(generate_gparam(weight.min(), weight.max()))
    for name, value in zip(("weight_scale", "weight_zero_point"), calculate_qparams(low, high, settings, overall)):
        if hasattr(module, name):
            getattr(module, name).data.copy_(value.view_as(getattr(module, name)))
