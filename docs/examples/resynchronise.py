"""Train SmolLM2 under FSDP2, update a tensor-parallel copy with fused projections after each step, and export it.

    torchrun --standalone --nproc-per-node 3 resynchronise.py [DIRECTORY [EXPORT]]

The copy is the model of load_fsdp_tensor_parallel.py, so the number of ranks is a multiple of three. It runs on the
CPU. Without a directory, the checkpoint is downloaded.
"""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import regiontensor as rt

engine_code = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("load_fsdp_tensor_parallel.py"))))


def main():
    dist.init_process_group("gloo")
    world, tokens = dist.group.WORLD, torch.arange(1000, 1016)[None]
    patterns = ["model.*", "config.json"]
    directory = sys.argv[1] if sys.argv[1:] else snapshot_download(engine_code.MODEL, allow_patterns=patterns)
    export = sys.argv[2] if sys.argv[2:] else "exported"
    config = SimpleNamespace(**json.loads(Path(directory, "config.json").read_text()))

    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (world.size(),))
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh)
    optimizer, engine = torch.optim.SGD(model.parameters(), lr=1e-3), engine_code.sharded_model(config)

    live = rt.open_state_dict(model, group=world)
    plan = rt.RemapLoadPlanner(engine_code.convert(live, config)).plan(engine, group=world)

    for step in range(2):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        plan.execute()
        with torch.no_grad():
            trained = model(tokens, labels=tokens)
            torch.testing.assert_close(engine(tokens), trained.logits, atol=1e-3, rtol=0)
        if world.rank() == 0:
            print(f"Step {step}: the loss is {trained.loss:.2f}, and the copy gives the same logits.")

    rt.hf.save_pretrained(model, live, export, group=world, overwrite=True)
    if world.rank() == 0:
        assert torch.equal(AutoModelForCausalLM.from_pretrained(export)(tokens).logits, trained.logits)
        print("The logits match those of the export.")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
