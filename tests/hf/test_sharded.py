import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import World
from safetensors.torch import load_file
from tiny_models import assert_same_model, assert_same_tensors
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import regiontensor as rt
from regiontensor import hf

EXAMPLE = str(Path(__file__).parents[2] / "docs" / "examples" / "load_transformers_sharded.py")


@pytest.fixture(scope="module")
def world():
    with World(2) as world:
        yield world


def load_and_export(path, scratch):
    model = runpy.run_path(EXAMPLE)["load_sharded"](path, init_device_mesh("cpu", (2,)))
    dcp.save(model.state_dict(), checkpoint_id=scratch / "run")
    hf.save_pretrained(model, rt.open_checkpoint(scratch / "run"), scratch / "out", group=dist.group.WORLD)
    tokens = torch.arange(16)[None]
    torch.testing.assert_close(model(tokens).logits, AutoModelForCausalLM.from_pretrained(path)(tokens).logits)


@pytest.mark.parametrize("kind", ["Qwen3MoeForCausalLM", "MixtralForCausalLM"])
def test_the_example_loads_for_fsdp_and_its_run_exports(world, tiny, kind, tmp_path):
    _, path = tiny(kind)
    world.run(load_and_export, path, tmp_path)
    assert_same_tensors(load_file(tmp_path / "out" / "model.safetensors"), load_file(path / "model.safetensors"))


def load_in_parallel(path):
    mesh = init_device_mesh("cpu", (2,))
    model = hf.from_pretrained(AutoModelForCausalLM, path, device="meta")
    for layer in model.model.layers:
        parallelize_module(layer.self_attn, mesh, {"[qkv]_proj": ColwiseParallel(), "o_proj": RowwiseParallel()})
        for name, stack in list(layer.mlp.experts.named_parameters()):
            setattr(layer.mlp.experts, name, torch.nn.Parameter(distribute_tensor(stack.data, mesh, [Shard(0)])))
    rt.load_into(model, hf.trace_pretrained(AutoModelForCausalLM, path))
    sharded = {name: tensor.full_tensor() for name, tensor in model.state_dict().items() if "_proj" in name}
    assert_same_tensors(model.state_dict() | sharded, AutoModelForCausalLM.from_pretrained(path).state_dict())


def test_tensor_and_expert_parallel(world, tiny):
    world.run(load_in_parallel, tiny("Qwen3MoeForCausalLM")[1])


def load_under_accelerate(path):
    torch.manual_seed(0)
    expected = AutoModelForSequenceClassification.from_pretrained(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_RANK", str(dist.get_rank()))
        patch.setenv("ACCELERATE_USE_FSDP", "true")
        patch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
        torch.manual_seed(0)
        assert_same_model(hf.from_pretrained(AutoModelForSequenceClassification, path, allow_missing=True), expected)
        assert os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] == "true"


def test_every_rank_gets_a_whole_model_under_accelerate_launch(world, tiny):
    world.run(load_under_accelerate, tiny("Qwen3MoeForCausalLM")[1])


def test_the_example_runs_under_torchrun(tiny):
    _, path = tiny("Qwen3MoeForCausalLM")
    tokens = torch.arange(16)[None]
    loss = AutoModelForCausalLM.from_pretrained(path)(tokens, labels=tokens).loss.item()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    on_loopback = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    run = subprocess.run([*launcher, EXAMPLE, path], capture_output=True, text=True, env=os.environ | on_loopback)
    assert run.returncode == 0, run.stderr
    assert [float(found) for found in re.findall(r"loss (\d+\.\d+)", run.stdout)] == pytest.approx([loss] * 2, abs=1e-3)
