"""Make a small mixture-of-experts checkpoint, convert it, load one rank of eight, and check both against eager."""

import resource
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from regiontensor import RemapLoadPlanner, open_checkpoint, save_checkpoint
from regiontensor.recipes import stack_experts

LAYERS, EXPERTS, HIDDEN, INNER = 4, 32, 1024, 384
RANK, RANKS = 3, 8


def make_checkpoint(directory):
    """One file for each expert, so that making it does not raise the peak of memory that the demo reports."""
    directory.mkdir()
    shapes = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
    for layer in range(LAYERS):
        for expert in range(EXPERTS):
            prefix = f"model.layers.{layer}.mlp.experts.{expert}"
            tensors = {f"{prefix}.{name}.weight": torch.rand(shape).bfloat16() for name, shape in shapes.items()}
            save_file(tensors, directory / f"layer{layer}-expert{expert}.safetensors")


def load_all(directory):
    return {name: tensor for path in directory.glob("*.safetensors") for name, tensor in load_file(path).items()}


def one_rank(tensors):
    return {name: tensor.chunk(RANKS)[RANK] for name, tensor in tensors.items()}


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def measured(title, bytes_read, baseline):
    started = time.perf_counter()
    yield
    seconds, memory = time.perf_counter() - started, peak_memory() - baseline
    print(f"{title:<40}{bytes_read / 1e6:>7.0f} MB{seconds:>8.2f} s{memory / 1e6:>10.0f} MB")


def check(title, found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    print(f"{title} equal eager torch's, bit for bit.")


def main(root):
    source = root / "original"
    make_checkpoint(source)
    checkpoint = open_checkpoint(source)
    converted = stack_experts(checkpoint)  # ordinary torch code, which reads nothing here
    size = sum(tensor.nbytes for tensor in checkpoint.values())
    print(f"Made {LAYERS} layers of {EXPERTS} experts: {len(checkpoint)} tensors, {size / 1e6:.0f} MB.")
    print(f"The conversion stacks the experts and joins gate and up, which gives {len(converted)} tensors.\n")
    whole_read = RemapLoadPlanner(converted).plan().bytes_read
    rank_read = RemapLoadPlanner(one_rank(converted)).plan().bytes_read

    # The peak of a process never falls, so the steps go from the leanest to the largest.
    baseline = peak_memory()
    print(f"{'':<40}{'read':>10}{'time':>10}{'peak memory':>13}")
    with measured("regiontensor: convert, file to file", whole_read, baseline):
        save_checkpoint(stack_experts(open_checkpoint(source)), root / "converted")
    with measured(f"regiontensor: load rank {RANK} of {RANKS}", rank_read, baseline):
        shard = RemapLoadPlanner(one_rank(stack_experts(open_checkpoint(source)))).plan().execute()
    with measured("eager torch: load all and convert", size, baseline):
        eager = stack_experts(load_all(source))

    print()
    check("The converted files", load_all(root / "converted"), eager)
    check(f"The tensors of rank {RANK}", shard, one_rank(eager))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
