"""The checkpoints that the benchmarks read. Each is built once, from a seed."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

HEAD = 128
BUILDERS = {}


def builder(function):
    BUILDERS[function.__name__] = function
    return function


def build(name, root):
    """The directory of the checkpoint `name`."""
    path = Path(root) / name
    if not path.exists():
        partial = path.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        torch.manual_seed(0)
        BUILDERS[name](partial)
        partial.rename(path)
    return path


def weights(*shape):
    return torch.randn(shape).mul_(0.02).bfloat16()


def save_shards(groups, path):
    weight_map = {}
    for number, tensors in enumerate(groups, 1):
        name = f"model-{number:05}.safetensors"
        save_file(tensors, path / name, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, name)
    (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def attention(prefix, hidden, heads, groups):
    rows = {"q_proj": heads * HEAD, "k_proj": groups * HEAD, "v_proj": groups * HEAD}
    tensors = {f"{prefix}.self_attn.{name}.weight": weights(size, hidden) for name, size in rows.items()}
    tensors[f"{prefix}.self_attn.o_proj.weight"] = weights(hidden, heads * HEAD)
    return tensors | {f"{prefix}.{name}_layernorm.weight": weights(hidden) for name in ("input", "post_attention")}


def feed_forward(prefix, hidden, inner):
    shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    return {f"{prefix}.{name}.weight": weights(*shape) for name, shape in shapes.items()}


def mixture(path, layers, experts, hidden, inner, vocabulary):
    """A Qwen3-MoE model in the layout of the Hub."""
    heads, groups = max(hidden // HEAD, 1), max(hidden // HEAD // 4, 1)

    def shards():
        for layer in range(layers):
            prefix = f"model.layers.{layer}"
            tensors = attention(prefix, hidden, heads, groups)
            tensors |= {f"{prefix}.self_attn.{name}_norm.weight": weights(HEAD) for name in "qk"}
            tensors[f"{prefix}.mlp.gate.weight"] = weights(experts, hidden)
            for expert in range(experts):
                tensors |= feed_forward(f"{prefix}.mlp.experts.{expert}", hidden, inner)
            yield tensors
        ends = {f"{name}.weight": weights(vocabulary, hidden) for name in ("model.embed_tokens", "lm_head")}
        yield ends | {"model.norm.weight": weights(hidden)}

    save_shards(shards(), path)
    config = {
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "head_dim": HEAD,
        "moe_intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "num_experts": experts,
        "tie_word_embeddings": False,
    }
    (path / "config.json").write_text(json.dumps(config))


@builder
def experts(path):
    mixture(path, layers=4, experts=64, hidden=2048, inner=768, vocabulary=24_000)


@builder
def experts_tenth(path):
    mixture(path, layers=1, experts=24, hidden=2048, inner=768, vocabulary=2400)


@builder
def small(path):
    mixture(path, layers=2, experts=8, hidden=128, inner=48, vocabulary=256)


def dense_layers():
    for layer in range(4):
        prefix = f"model.layers.{layer}"
        yield attention(prefix, 3072, 24, 8) | feed_forward(f"{prefix}.mlp", 3072, 8192)


@builder
def dense(path):
    save_shards(dense_layers(), path)


@builder
def adapted(path):
    def with_adapter(tensors):
        for name, tensor in list(tensors.items()):
            if tensor.ndim == 2:
                tensors[name.replace("weight", "lora_A")] = weights(16, tensor.shape[1])
                tensors[name.replace("weight", "lora_B")] = weights(tensor.shape[0], 16)
        return tensors

    save_shards(map(with_adapter, dense_layers()), path)


@builder
def distributed(path):
    import torch.distributed.checkpoint as dcp

    dcp.save({name: tensor for layer in dense_layers() for name, tensor in layer.items()}, checkpoint_id=path)


@builder
def pickled(path):
    torch.save({name: tensor for layer in dense_layers() for name, tensor in layer.items()}, path / "model.pth")


@builder
def fp8(path):
    weight = torch.randn(7168, 9344).mul_(64).clamp_(-448, 448).to(torch.float8_e4m3fn)
    save_shards([{"weight": weight, "scale": torch.rand(56, 73) / 1000}], path)


@builder
def mxfp4(path):
    blocks = torch.randint(256, (8, 5760, 90, 16), dtype=torch.uint8)
    save_shards([{"blocks": blocks, "scales": torch.randint(118, 128, (8, 5760, 90), dtype=torch.uint8)}], path)


@builder
def matrix(path):
    save_shards([{"weight": weights(7168, 9216)}], path)


@builder
def ragged(path):
    save_shards([{"down": weights(4000, 14_336), "up": weights(14_300, 4096)}], path)


@builder
def slim(path):
    """The 210 matrices of a model of 120 million parameters."""
    layers = [f"model.layers.{layer}" for layer in range(30)]
    save_shards([attention(layer, 640, 5, 1) | feed_forward(f"{layer}.mlp", 640, 1536) for layer in layers], path)


@builder
def embedding(path):
    save_shards([{"weight": weights(150_000, 2048)}], path)


@builder
def huge(path):
    save_shards([{"weight": torch.randint(1 << 62, (1 << 15, 15_360)).view(torch.uint8)}], path)


@builder
def tiny(path, count=100_000):
    save_shards([{f"tensor.{index}": row for index, row in enumerate(weights(count, 8, 16))}], path)


@builder
def tiny_tenth(path):
    tiny(path, 10_000)


@builder
def nothing(path):
    """For the cases that read no file."""
