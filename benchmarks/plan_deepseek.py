"""Plan one rank of a large job for a checkpoint with DeepSeek-V3's names and shapes.

    python -m benchmarks.plan_deepseek [--layers N]

The files are sparse, so they take room only for their headers. The conversion applies the FP8 block scales, stacks the
experts and joins gate and up. The target is a meta model of DTensors: experts over `ep`, rows over `fsdp`, and the same
again on each replica. Each plan is made in a forked process with cold caches, as one rank of a fake process group.
"""

import argparse
import json
import math
import multiprocessing
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, empty
from torch.testing._internal.distributed.fake_pg import FakeStore

import regiontensor as rt
from regiontensor.api.planner import RemapLoadPlanner

HIDDEN, VOCABULARY, BLOCK, DENSE_LAYERS = 7168, 129_280, 128, 3
SIZES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
ATTENTION = {
    "q_a_proj": (1536, HIDDEN),
    "q_b_proj": (24_576, 1536),
    "kv_a_proj_with_mqa": (576, HIDDEN),
    "kv_b_proj": (32_768, 512),
    "o_proj": (HIDDEN, 16_384),
}
NORMS = {
    "input_layernorm": HIDDEN,
    "post_attention_layernorm": HIDDEN,
    "self_attn.q_a_layernorm": 1536,
    "self_attn.kv_a_layernorm": 512,
}
JOBS = {
    256: [(1, 16, 64), (16, 16, 64), (1, 16, 256), (1, 16, 16), (4, 16, 16)],
    64: [(4, 16, 16)],
}
"""For each number of experts, the sizes of the meshes: replicas, fsdp, ep."""


def quantised(name, shape):
    yield f"{name}.weight", "F8_E4M3", shape
    yield f"{name}.weight_scale_inv", "F32", [-(-size // BLOCK) for size in shape]


def feed_forward(prefix, inner):
    for role, shape in ("gate", (inner, HIDDEN)), ("up", (inner, HIDDEN)), ("down", (HIDDEN, inner)):
        yield from quantised(f"{prefix}.{role}_proj", shape)


def layer_entries(layer, experts):
    prefix = f"model.layers.{layer}"
    yield from ((f"{prefix}.{name}.weight", "BF16", [size]) for name, size in NORMS.items())
    for name, shape in ATTENTION.items():
        yield from quantised(f"{prefix}.self_attn.{name}", shape)
    if layer < DENSE_LAYERS:
        yield from feed_forward(f"{prefix}.mlp", 18_432)
        return
    yield f"{prefix}.mlp.gate.weight", "BF16", (experts, HIDDEN)
    yield f"{prefix}.mlp.gate.e_score_correction_bias", "F32", [experts]
    for name in "shared_experts", *[f"experts.{expert}" for expert in range(experts)]:
        yield from feed_forward(f"{prefix}.mlp.{name}", 2048)


def write_sparse(directory, layers, experts):
    ends = [(f"{name}.weight", "BF16", (VOCABULARY, HIDDEN)) for name in ("model.embed_tokens", "lm_head")]
    files = [
        *[layer_entries(layer, experts) for layer in range(layers)],
        [*ends, ("model.norm.weight", "BF16", [HIDDEN])],
    ]
    weight_map = {}
    for number, entries in enumerate(files, 1):
        header, end, path = {}, 0, directory / f"model-{number:05}-of-{len(files):05}.safetensors"
        for name, dtype, shape in entries:
            start, end = end, end + math.prod(shape) * SIZES[dtype]
            header[name], weight_map[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}, path.name
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def convert(tensors, layers, experts):
    tensors = dict(tensors)
    for name in [name for name in tensors if f"{name}_scale_inv" in tensors]:
        weight, scale = tensors[name], tensors.pop(f"{name}_scale_inv")
        scale = scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: weight.shape[0]]
        tensors[name] = (weight.float() * scale).bfloat16()
    for prefix in [f"model.layers.{layer}.mlp.experts" for layer in range(DENSE_LAYERS, layers)]:
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{expert}.{role}_proj.weight") for expert in range(experts)])
            for role in ("gate", "up", "down")
        )
        tensors[f"{prefix}.gate_up_proj"], tensors[f"{prefix}.down_proj"] = torch.cat([gate, up], 1), down
    return tensors


def sharded_model(converted, mesh):
    model = nn.Module()
    for name, tensor in converted.items():
        *path, last = name.split(".")
        owner = model
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        placements = [Replicate(), Shard(1 if tensor.ndim == 3 else 0), Shard(0)]
        shard = empty(tensor.shape, dtype=tensor.dtype, device_mesh=mesh, placements=placements)
        owner.register_parameter(last, nn.Parameter(shard.to("meta")))
    return model


def plan_one_rank(converted, experts, sizes):
    world = math.prod(sizes)
    dist.init_process_group("fake", store=FakeStore(), rank=world // 3, world_size=world)
    model = sharded_model(converted, init_device_mesh("cpu", sizes))
    start = time.perf_counter()
    plan = RemapLoadPlanner(converted).plan(model)
    seconds = time.perf_counter() - start
    share, mesh = sum(shard.to_local().nbytes for shard in model.parameters()), " x ".join(map(str, sizes))
    print(
        f"| {experts} | {world:,} | {mesh} | {experts // sizes[2]} | {share / 1e9:.2f} GB "
        f"| {plan.bytes_read / 1e9:.2f} GB | {plan.bytes_read / plan.bytes_needed:.3f} | {seconds:.2f} s |",
        flush=True,
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=61)
    layers, notes = parser.parse_args(arguments).layers, []
    print("| Experts | Ranks | replicas x fsdp x ep | Experts a rank | Share | Reads | Reads / needed | Planning |")
    print("|---" * 8 + "|", flush=True)
    for experts, jobs in JOBS.items():
        with tempfile.TemporaryDirectory() as directory:
            write_sparse(Path(directory), layers, experts)
            start = time.perf_counter()
            tensors = rt.open_checkpoint(directory)
            opened = time.perf_counter()
            converted = convert(tensors, layers, experts)
            traced = time.perf_counter()
            size = sum(path.stat().st_size for path in Path(directory).iterdir())
            notes.append(
                f"{experts} experts: {len(tensors):,} tensors, {size / 1e9:.0f} GB. Each rank also opens them in "
                f"{opened - start:.2f} s and traces the conversion in {traced - opened:.2f} s, whatever its share."
            )
            for sizes in jobs:
                process = multiprocessing.get_context("fork").Process(
                    None, plan_one_rank, None, (converted, experts, sizes)
                )
                process.start()
                process.join()
                if process.exitcode:
                    raise SystemExit(f"Planning for the mesh {sizes} failed.")
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
