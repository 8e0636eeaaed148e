"""Every placement, through every entry point, against `distribute_tensor` of the eager result."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from entry_points import ALONE, TOGETHER, convert, load, originals
from stored import assert_same, numbered
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import regiontensor as rt
from regiontensor.distributed.shards import Sharding, selections
from regiontensor.trace.tensor import new
from regiontensor.trace.wrapping import value_of

ENTRIES = ALONE + TOGETHER


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[-len(shape) :])


@functools.cache
def partial_mesh():
    return DeviceMesh("cpu", list(range(1, dist.get_world_size()))[-2:])


def layouts():
    size = dist.get_world_size()
    strided = _StridedShard(0, split_factor=2)
    lines = [Replicate(), Shard(0), Shard(1), Shard(2), strided, _StridedShard(1, split_factor=3)]
    yield from ((mesh_of(size), [placement]) for placement in lines)
    yield from ((partial_mesh(), [placement]) for placement in lines[:3])
    grids = [*itertools.product(lines[:3], repeat=2), (strided, Shard(0)), (Shard(0), strided)]
    yield from ((mesh_of(size // 2, 2), placements) for placements in grids)


@functools.cache
def distributed():
    return {
        f"{name}/{number}": distribute_tensor(tensor.contiguous(), mesh, placements, src_data_rank=None)
        for number, (mesh, placements) in enumerate(layouts())
        for name, tensor in convert(originals()).items()
        if all(getattr(placement, "dim", -1) < tensor.ndim for placement in placements)
    }


def blank(tensor):
    local = torch.full_like(tensor.to_local(), -7)
    return DTensor.from_local(local, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())


def locals_of(tensors):
    return {name: tensor.to_local() for name, tensor in tensors.items()}


def fill_every_layout(entry, checkpoint):
    expected = distributed()
    target = {name: blank(tensor) for name, tensor in expected.items()}

    def repeated(tensors):
        converted = convert(tensors)
        return {name: converted[name.partition("/")[0]] for name in expected}

    load(entry, target, checkpoint, repeated)
    inside = [name for name in expected if expected[name].device_mesh.get_coordinate() is not None]
    assert_same(*[locals_of({name: side[name] for name in inside}) for side in (target, expected)])
    return len(inside)


@pytest.mark.parametrize("entry", ENTRIES)
def test_every_placement(world, checkpoint, entry):
    counts = world.run(fill_every_layout, entry, checkpoint)
    assert 200 < counts[0] < counts[-1]


def fill_without_communication(checkpoint):
    distributed()
    if dist.get_rank() == 1:  # a collective call would wait for the others
        fill_every_layout("load_into", checkpoint)


def test_one_rank_loads_while_the_others_do_not(four, checkpoint):
    four.run(fill_without_communication, checkpoint)


class Network(nn.Module):
    """Its sizes divide unevenly over four ranks, and its head is tied."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 8), nn.Linear(8, 5, bias=False)
        self.up, self.down = nn.Linear(8, 16, bias=False), nn.Linear(16, 8, bias=False)
        self.experts = nn.ParameterDict({"weight": torch.empty(6, 6, 4)})
        self.shift = nn.Parameter(torch.empty(1, 8))
        self.register_buffer("gain", torch.empty(()))
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.down(self.up(self.embed(tokens)).relu()) * self.gain + self.shift)


def for_network(t):
    fused = torch.cat([t["gate"], t["up"]])
    return {
        "embed.weight": t["up"][:5] * 2,
        "up.weight": fused,
        "down.weight": fused.t(),
        "experts.weight": convert(t)["experts"],
        "shift": t["a"][1:],
        "gain": t["scalar"],
    }


def shard_experts(_, module, mesh):
    for name, weight in module.named_parameters():
        module[name] = nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)]))


def parallelise(model, style):
    size = dist.get_world_size()
    line, grid = mesh_of(size), mesh_of(size // 2, 2)
    if "tp" in style:
        inner = line if style == "tp" else grid["inner"]
        parallelize_module(model, inner, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        distribute_module(model.experts, inner, shard_experts)
    if style != "tp":
        fully_shard(model, mesh={"fsdp": line, "hsdp": grid, "fsdp over tp": grid["outer"]}[style])
    return model


def fill_network(style, entry, checkpoint):
    reference = Network()
    with torch.device("meta"):
        model = Network()
    parallelise(model, style)
    if not entry.startswith("load_into"):
        model.to_empty(device="cpu")
        model.head.weight = model.embed.weight
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    tokens = torch.tensor([[0, 4, 2]])
    for factor in 1, -0.5:  # the second load finds FSDP's parameters gathered

        def scaled(tensors, factor=factor):
            return {name: tensor if factor == 1 else tensor * factor for name, tensor in for_network(tensors).items()}

        reference.load_state_dict(scaled(originals()), strict=False)
        load(entry, model, checkpoint, scaled)
        assert model.head.weight is model.embed.weight
        found = {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in model.state_dict().items()}
        assert_same(found, reference.state_dict())
        torch.testing.assert_close(model(tokens), reference(tokens))
    model(tokens).sum().backward()
    optimizer.step()
    assert not torch.equal(model.state_dict()["up.weight"].full_tensor(), reference.up.weight)


@pytest.mark.parametrize("style", ["fsdp", "hsdp", "tp", "fsdp over tp"])
@pytest.mark.parametrize("entry", ["load_into", "load_into group", "remap", "hf threaded", "dcp"])
def test_a_sharded_model_computes_and_trains(world, checkpoint, style, entry):
    world.run(fill_network, style, entry, checkpoint)


def fill_with_hooks(device):
    def build():
        model = nn.Sequential(nn.Linear(2, 5), nn.BatchNorm1d(5), checkpoint_wrapper(nn.Linear(5, 3)))
        model[0].register_load_state_dict_pre_hook(lambda _, state, *rest: state.update({"0.bias": state.pop("0.b")}))
        model[0].register_load_state_dict_post_hook(halve)
        return model.eval()

    def halve(module, keys):
        module.weight.detach().mul_(0.5)

    reference = build()
    with torch.device(device):
        model = fully_shard(build(), mesh=mesh_of(2))
    for start, group in (0, None), (3, dist.group.WORLD):
        state = {name: numbered(*old.shape, start=start) for name, old in reference.state_dict().items()}
        state["0.b"] = state.pop("0.bias")
        del state["1.num_batches_tracked"]
        reference.load_state_dict(state)
        rt.load_into(model, state, group=group)
        found = {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in model.state_dict().items()}
        assert_same(found, reference.state_dict())
        torch.testing.assert_close(model(numbered(4, 2)), reference(numbered(4, 2)))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_hooks_run_on_a_sharded_model(two, device):
    two.run(fill_with_hooks, device)


def fill_while_tracing():
    model = fully_shard(nn.Linear(2, 5, device="meta"), mesh=mesh_of(2))
    with rt.tracing():
        rt.load_into(model, {"weight": numbered(5, 2), "bias": numbered(5)})
    return [type(parameter.to_local().data) for parameter in model.parameters()]


def test_fsdp_pads_uneven_shards_with_real_memory_inside_tracing(two):
    assert two.run(fill_while_tracing) == [[torch.Tensor] * 2] * 2


def fill_stage(entry, checkpoint):
    mesh, expected = mesh_of(dist.get_world_size() // 2, 2), convert(originals())
    names = list(expected)[:8][mesh["inner"].get_local_rank() :: 2]
    expected = {name: distribute_tensor(expected[name].contiguous(), mesh["outer"], [Shard(0)]) for name in names}
    target = {name: blank(tensor) for name, tensor in expected.items()}
    load(entry, target, checkpoint, convert, **{"strict": False} if "load_into" in entry else {})
    assert_same(locals_of(target), locals_of(expected))


@pytest.mark.parametrize("entry", ENTRIES)
def test_pipeline_stages_hold_only_some_keys(world, checkpoint, entry):
    world.run(fill_stage, entry, checkpoint)


def fill_outside_the_mesh():
    model = nn.ParameterDict({"w": distribute_tensor(torch.empty(5, 2, device="meta"), partial_mesh(), [Shard(0)])})
    rt.load_into(model, {"w": numbered(5, 2)})
    return model["w"].to_local().tolist()


def test_a_meta_parameter_outside_its_mesh(four):
    assert four.run(fill_outside_the_mesh) == [[], [], [[0, 1], [2, 3], [4, 5]], [[6, 7], [8, 9]]]


def save_fused(directory):
    fused = {"gate_up": distribute_tensor(numbered(12, 5), mesh_of(4), [Shard(0)])}
    dcp.save(fused, checkpoint_id=directory / "dcp")
    dcp.save(fused, storage_writer=dcp.HuggingFaceStorageWriter(str(directory / "hf"), save_distributed=True))


def load_fused(entry, directory):
    def regroup(tensors):
        gate, up = tensors["gate_up"].chunk(2)
        return {"gate": gate, "up": up, "by_rank": tensors["gate_up"].view(2, 2, 3, 5).transpose(0, 1).reshape(12, 5)}

    eager = regroup({"gate_up": numbered(12, 5)})
    expected = {name: distribute_tensor(tensor, mesh_of(2), [Shard(0)]) for name, tensor in eager.items()}
    target = {name: blank(tensor) for name, tensor in expected.items()}
    load(entry, target, directory, regroup)
    assert_same(locals_of(target), locals_of(expected))


def test_gate_and_up_saved_on_four_ranks_load_on_two(four, two, tmp_path):
    four.run(save_fused, tmp_path)
    for entry in ENTRIES:
        two.run(load_fused, entry, tmp_path)


def fill_mistaken(mistake, entry, checkpoint):
    mesh = mesh_of(dist.get_world_size())
    if mistake == "partial":
        wrong = DTensor.from_local(torch.zeros(5, 7), mesh, [Partial()])
    else:
        wrong = DTensor.from_local(torch.zeros(2 + dist.get_rank(), 7), mesh, [Shard(0)], shape=(5, 7), stride=(7, 1))
    target = {"one": torch.zeros(1, 3), "five": wrong}
    try:
        load(entry, target, checkpoint, lambda tensors: {name: tensors[name] for name in target})
    finally:
        assert not target["one"].any()


@pytest.mark.parametrize("entry", ["load_into", "load_into group", "remap", "hf"])
@pytest.mark.parametrize(("mistake", "words"), [("partial", "placed as Partial"), ("size", "should hold")])
def test_a_placement_that_cannot_be_filled_is_refused(two, checkpoint, entry, mistake, words):
    for error in two.errors(fill_mistaken, mistake, entry, checkpoint):
        assert words in error and "AssertionError" not in error


def rows_held(rows, shardings, mesh_shape, coordinate):
    value = value_of(numbered(rows))
    found = selections((rows,), shardings, mesh_shape, coordinate)
    return [new(selection.of(value)).materialize().tolist() for selection in found]


def padded_chunk(tensor, count, index):
    return [*tensor.chunk(count), *[tensor[:0]] * count][index]


@pytest.mark.parametrize("mesh_shape", [(2, 2), (4, 2), (2, 4), (3, 3)])
def test_uneven_strided_shards_mean_what_fsdp_or_distribute_tensor_means(mesh_shape):
    outer, inner = mesh_shape
    strided = _StridedShard(0, split_factor=inner)
    for rows, (i, j) in itertools.product(range(1, 30), itertools.product(range(outer), range(inner))):
        fsdp = padded_chunk(padded_chunk(numbered(rows), inner, j), outer, i).tolist()
        in_order = padded_chunk(
            strided._split_tensor(numbered(rows), outer, with_padding=False)[0][i], inner, j
        ).tolist()
        assert rows_held(rows, [Sharding(0, 0, inner), Sharding(1, 0, 1)], mesh_shape, (i, j)) == [fsdp, in_order]
        assert len(fsdp) != len(in_order) or fsdp == in_order  # so the size of the local tensor settles it
