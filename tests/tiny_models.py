"""Tiny transformers checkpoints in the layout that they have on the Hub, and ways to compare models."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from regiontensor.testing import first_difference

LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**LAYERS, "vocab_size": 64, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 64}
DECODER |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
# More than ten experts, so that sorting "10" before "2" would show.
EXPERTS = {**DECODER, "num_experts_per_tok": 2}
VISION = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 8, "patch_size": 4}

KINDS = {
    "Qwen3MoeForCausalLM": {**EXPERTS, "num_experts": 12, "moe_intermediate_size": 16},  # stacks and joins experts
    "MixtralForCausalLM": {**EXPERTS, "num_local_experts": 12, "tie_word_embeddings": True},  # renames as well
    "GptOssForCausalLM": {**EXPERTS, "num_local_experts": 4, "intermediate_size": 64},  # keeps norms in float32
    "NomicBertForMaskedLM": {**LAYERS, "vocab_size": 64},  # splits a fused QKV, and ties a bias
    "Dinov2Model": {**VISION, "use_swiglu_ffn": True},  # splits a fused gate
    "Qwen3VLMoeForConditionalGeneration": {  # transposes experts, in a model of several parts
        "text_config": {**EXPERTS, "num_experts": 3, "moe_intermediate_size": 24},
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
        | {"out_hidden_size": 32, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]},
    },
    "LlamaForCausalLM": {**DECODER, "tie_word_embeddings": True},  # no conversion
    "T5ForConditionalGeneration": {"vocab_size": 64, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1},  # 4 ties
    "ResNetModel": {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]},  # persistent integer buffers
    "Wav2Vec2Model": {  # parametrised weights
        **LAYERS,
        "conv_dim": [4],
        "conv_stride": [2],
        "conv_kernel": [3],
        "num_conv_pos_embeddings": 4,
        "num_conv_pos_embedding_groups": 2,
    },
}


def make_checkpoint(kind, directory, dtype=torch.float32, save_options=(), **changes):
    cls = getattr(transformers, kind)
    torch.manual_seed(0)
    model = cls(cls.config_class(**KINDS[kind] | changes))
    for tensor in model.state_dict().values():  # norms and biases too, or a swap of two would not show
        if tensor.is_floating_point():
            tensor.uniform_(0.01, 0.3).mul_(torch.randn_like(tensor).sign())
    model.to(dtype).save_pretrained(directory, **dict(save_options))
    return cls, directory


def edit_weights(directory, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    return tensors


def edit_config(directory, file="config.json", **changes):
    (directory / file).write_text(json.dumps(json.loads((directory / file).read_text()) | changes))


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert type(tensor) in (torch.Tensor, torch.nn.Parameter), name
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape), name
        assert first_difference(tensor, expected[name]) is None, name


def assert_same_model(found, expected):
    assert_same_tensors(found.state_dict(), expected.state_dict())
    assert_same_tensors(dict(found.named_buffers()), dict(expected.named_buffers()))
    assert facts(found) == facts(expected)


def facts(model):
    ties = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        ties.setdefault(id(tensor), []).append((name, type(tensor), tensor.requires_grad))
    return {
        "class": type(model),
        "name": model.name_or_path,
        "ties": list(ties.values()),
        "training": [module.training for module in model.modules()],
        "config": model.config.to_dict(),
        "attention": model.config._attn_implementation,
        "generation": model.generation_config.to_dict() if model.can_generate() else None,
    }
