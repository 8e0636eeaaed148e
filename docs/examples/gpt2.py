"""GPT-2 for `nn.Linear`: transpose the Conv1D weights, and split `c_attn` into `q_proj`, `k_proj` and `v_proj`.

regiontensor convert hf://openai-community/gpt2 DST --with gpt2.py:convert
"""

import regiontensor as rt

CONV1D = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")
MASKS = (".attn.bias", ".attn.masked_bias")


def convert(tensors, config):
    if config.get("model_type") != "gpt2" or config.get("add_cross_attention") or config.get("quantization_config"):
        raise rt.CheckpointError("config.json is not that of an unquantised GPT-2 without cross-attention.")
    if not any(name.endswith(".c_attn.weight") for name in tensors):
        raise rt.CheckpointError("Found no c_attn.weight. Is this checkpoint converted already?")
    converted = {}
    for name, tensor in tensors.items():
        if name.endswith(CONV1D):
            tensor = tensor.T
        if ".c_attn." in name:
            for role, part in zip("qkv", tensor.chunk(3)):
                converted[name.replace("c_attn", f"{role}_proj")] = part
        elif not name.endswith(MASKS):  # the causal mask is no weight
            converted[name] = tensor
    return converted
