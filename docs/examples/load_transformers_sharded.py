"""Load a transformers model for FSDP2 training. Each rank reads only the shard that it holds.

torchrun --nproc-per-node 2 docs/examples/load_transformers_sharded.py openai-community/gpt2
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import regiontensor as rt
from regiontensor import hf


def load_sharded(path, mesh):
    # The weights have no memory yet. Non-persistent buffers, such as rotary frequencies, are in no checkpoint:
    # they are real already.
    model = hf.from_pretrained(AutoModelForCausalLM, path, device="meta")

    # Tensor or expert parallelism goes here too. Any placement of DTensors will do.
    for module in list(model.modules()):
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)

    rt.load_into(model, hf.trace_pretrained(AutoModelForCausalLM, path), device=mesh.device_type)
    return model


def main(path):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    model = load_sharded(path, mesh)

    tokens = torch.arange(16, device=device)[None]
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    held = sum(parameter.to_local().numel() for parameter in model.parameters())
    print(f"rank {dist.get_rank()} holds {held:,} of {model.num_parameters():,} parameters; loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
