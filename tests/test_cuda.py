"""Sources and destinations on a GPU."""

import pytest
import torch
import torch.distributed as dist
from entry_points import ALONE, convert, load, originals, write
from safetensors.torch import load_file, save_file
from stored import assert_same, numbered
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import regiontensor as rt
from regiontensor.compat import negative_view

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write(tmp_path_factory.mktemp("checkpoint"), originals())


def on_cpu(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


@pytest.mark.parametrize("place", [negative_view, pytest.param(torch.Tensor.cuda, marks=gpu)])
@pytest.mark.parametrize("entry", ALONE)
@pytest.mark.parametrize(("transposed", "buffer_size"), [(False, None), (True, 400)])
def test_every_entry_point(checkpoint, place, entry, transposed, buffer_size):
    expected, target = convert(originals()), {}
    for name, tensor in expected.items():
        order = list(range(tensor.ndim))[:: -1 if transposed else 1]
        target[name] = place(torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).zero_())
    load(entry, target, checkpoint, convert, buffer_size=buffer_size, threads=3)
    assert_same(on_cpu(target), expected)


@gpu
def test_load_gives_tensors_on_the_device(checkpoint):
    loaded = rt.load(convert(rt.open_checkpoint(checkpoint / "hf")), device="cuda")
    assert all(tensor.is_cuda for tensor in loaded.values())
    assert_same(on_cpu(loaded), convert(originals()))


@gpu
def test_buffers_are_reused_without_overtaking_queued_work(tmp_path):
    save_file({"w": (weight := numbered(4096, 4096, dtype=torch.int32))}, tmp_path / "model.safetensors")
    target = {"w": torch.empty_like(weight, device="cuda")}
    for _ in range(200):
        target["w"].fill_(-1)
    torch.cuda.reset_peak_memory_stats()
    rt.load_into(target, rt.open_checkpoint(tmp_path), buffer_size=4 << 20)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 4 << 20
    assert torch.equal(target["w"].cpu(), weight)


@gpu
def test_a_meta_module_gets_memory_on_the_device():
    original, model = torch.nn.Linear(4, 3), torch.nn.Linear(4, 3, device="meta")
    rt.load_into(model, original.state_dict(), device="cuda")
    assert model.weight.is_cuda
    assert_same(on_cpu(model.state_dict()), original.state_dict())


@gpu
def test_a_mesh_decides_the_device(tmp_path):
    original, model = torch.nn.Linear(4, 3), torch.nn.Linear(4, 3, device="meta")
    dist.init_process_group("nccl", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        fully_shard(model, mesh=init_device_mesh("cuda", (1,)))
        rt.load_into(model, original.state_dict(), group=dist.group.WORLD)
        torch.testing.assert_close(model(torch.ones(4, device="cuda")).cpu(), original(torch.ones(4)))
    finally:
        dist.destroy_process_group()


@gpu
def test_a_run_follows_the_work_on_the_current_stream(tmp_path):
    source, target = torch.zeros(2048, 2048, device="cuda"), {"w": torch.empty(2048, 2048, dtype=torch.half)}
    plan = rt.RemapLoadPlanner({"w": source.T}, threads=4).plan(target)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        source.fill_(3)
        plan.execute()
        torch.cuda._sleep(500_000_000)
        source.fill_(5)
        rt.save_checkpoint({"w": source}, tmp_path)
    assert target["w"].eq(3).all() and load_file(tmp_path / "model.safetensors")["w"].eq(5).all()
