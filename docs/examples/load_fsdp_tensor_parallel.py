"""Load SmolLM2 into a model with fused projections, under FSDP2 over tensor parallel, and check its logits.

    torchrun --standalone --nproc-per-node 6 load_fsdp_tensor_parallel.py [DIRECTORY]

The model has three key-value heads, so tensor parallel is three ways, and the number of ranks is a multiple of three.
It runs on the CPU. Without a directory, the checkpoint is downloaded.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import regiontensor as rt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def convert(tensors, config):
    """Fuse so that a slice of rows holds whole groups of heads, and whole pairs of gate and up."""
    converted = {"embed.weight": tensors["model.embed_tokens.weight"], "norm.weight": tensors["model.norm.weight"]}
    for layer in range(config.num_hidden_layers):
        old, new = f"model.layers.{layer}", f"layers.{layer}"
        qkv = [tensors[f"{old}.self_attn.{role}_proj.weight"] for role in "qkv"]
        groups = [weight.unflatten(0, (config.num_key_value_heads, -1)) for weight in qkv]
        gate_up = [tensors[f"{old}.mlp.{role}_proj.weight"] for role in ("gate", "up")]
        converted |= {
            f"{new}.qkv.weight": torch.cat(groups, dim=1).flatten(0, 1),
            f"{new}.out.weight": tensors[f"{old}.self_attn.o_proj.weight"],
            f"{new}.gate_up.weight": torch.stack(gate_up, dim=1).flatten(0, 1),
            f"{new}.down.weight": tensors[f"{old}.mlp.down_proj.weight"],
            f"{new}.attention_norm.weight": tensors[f"{old}.input_layernorm.weight"],
            f"{new}.mlp_norm.weight": tensors[f"{old}.post_attention_layernorm.weight"],
        }
    return converted


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, heads, groups = config.hidden_size, config.num_attention_heads, config.num_key_value_heads
        self.head_size, self.queries, self.theta = width // heads, heads // groups, config.rope_theta
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(width, config.rms_norm_eps) for _ in range(2))
        self.qkv = nn.Linear(width, (heads + 2 * groups) * self.head_size, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate_up = nn.Linear(width, 2 * config.intermediate_size, bias=False)
        self.down = nn.Linear(config.intermediate_size, width, bias=False)

    def rotate(self, x):
        angles = torch.arange(x.shape[-2])[:, None] * self.theta ** -(torch.arange(0, x.shape[-1], 2) / x.shape[-1])
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], dim=-1)

    def forward(self, x):
        groups = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.queries + 2, self.head_size))
        q, k, v = (part.flatten(2, 3).transpose(1, 2) for part in groups.split([self.queries, 1, 1], dim=3))
        mixed = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).unflatten(-1, (-1, 2)).unbind(-1)
        return x + self.down(F.silu(gate) * up)


class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.Sequential(*[Layer(config) for _ in range(config.num_hidden_layers)])
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.layers(self.embed(tokens))))


def sharded_model(config):
    groups = config.num_key_value_heads
    if dist.get_world_size() % groups:
        sys.exit(f"The number of ranks must be a multiple of {groups}.")
    mesh = init_device_mesh("cpu", (dist.get_world_size() // groups, groups), mesh_dim_names=("data", "tensor"))
    with torch.device("meta"):
        model = Model(config)
    for layer in model.layers:
        styles = {"qkv": ColwiseParallel, "out": RowwiseParallel, "gate_up": ColwiseParallel, "down": RowwiseParallel}
        parallelize_module(layer, mesh["tensor"], {name: style() for name, style in styles.items()})
        fully_shard(layer, mesh=mesh["data"])
    return fully_shard(model, mesh=mesh["data"])


@torch.no_grad()
def main():
    dist.init_process_group("gloo")
    directory = sys.argv[1] if sys.argv[1:] else snapshot_download(MODEL, allow_patterns=["model.*", "config.json"])
    config = SimpleNamespace(**json.loads(Path(directory, "config.json").read_text()))
    model = sharded_model(config)

    rt.load_into(model, convert(rt.open_checkpoint(directory), config))

    tokens = torch.arange(1000, 1016)[None]
    logits, first = model(tokens), dist.get_rank() == 0
    dist.barrier()
    dist.destroy_process_group()
    if first:
        from transformers import AutoModelForCausalLM

        expected = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)(tokens).logits
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
        print(f"The logits match the unsharded model's, to within {(logits - expected).abs().max():.1e}.")


if __name__ == "__main__":
    main()
