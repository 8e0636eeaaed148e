"""Live shards as sources: what travels, what a plan follows, and what is refused on every rank."""

import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from meshes import local, meshes, sharded, traffic, wiped
from ranks import World
from stored import assert_holds, assert_same, numbered
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial

import regiontensor as rt
from regiontensor.distributed.transport import Transport
from regiontensor.recipes.quantizing import _to_fp8


def weight(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def opened(**state):
    return rt.open_state_dict(state, group=dist.group.WORLD)


def send_to_last(convert, state, whole, **options):
    """Rank 3 is a server. Gives the traffic, over the bytes of `w`."""
    expected = convert(whole) if dist.get_rank() == 3 else {}
    target = {name: torch.zeros(each.shape, dtype=each.dtype) for name, each in expected.items()}
    with traffic() as counts:
        rt.load_into(target, convert(opened(**state)), group=dist.group.WORLD, **options)
    assert_same(target, expected)
    return counts["sent"] / whole["w"].nbytes, counts["received"] / whole["w"].nbytes


CONVERSIONS = {
    "copy": lambda t: {"w": t["w"].T},
    "widen": lambda t: {"w": t["w"].float()},
    "cast": lambda t: {"w": t["w"].to(torch.float8_e4m3fn)},
    **{per: lambda t, per=per: dict(zip("ws", _to_fp8(t["w"].float(), per))) for per in ("block", "row", "tensor")},
}


def measure(name, dimension):
    w = weight(1100, 900)  # blocks straddle the shards, and are cut short at the edges
    return send_to_last(CONVERSIONS[name], {"w": sharded(w, "low", dimension)}, {"w": w}, buffer_size=4 << 20)


@pytest.mark.parametrize("dimension", [0, 1])
@pytest.mark.parametrize("name", CONVERSIONS)
def test_arithmetic_runs_where_it_makes_the_message_smaller(four, name, dimension):
    received = sum(each for _, each in four.run(measure, name, dimension))
    assert received == 1 if name in ("copy", "widen") else 0.5 <= received <= 0.52


def send_replicas():
    w = weight(2048, 2048)
    state = {"w": w, "tied": w} if dist.get_rank() < 2 else {}
    return send_to_last(dict, state, {"w": w, "tied": w})


def test_replicas_share_the_sending_and_ties_are_sent_once(four):
    assert four.run(send_replicas) == [(0.5, 0), (0.5, 0), (0, 0), (0, 1)]


def export(directory, dimension):
    w = weight(1024, 1024)
    with traffic() as counts:
        rt.save_checkpoint({"w": opened(w=sharded(w, "line", dimension))["w"]}, directory, group=dist.group.WORLD)
    assert_holds(directory, {"w": w})
    return counts["received"] / w.nbytes


@pytest.mark.parametrize(("dimension", "received"), [(0, 0), (1, 3 / 16)])
def test_an_export_exchanges_only_short_runs(four, tmp_path, dimension, received):
    assert four.run(export, tmp_path, dimension) == [received] * 4


def follow_fsdp(as_module):
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Linear(6, 7), nn.Linear(7, 3)), mesh=meshes()["line"])
    live = rt.open_state_dict(model if as_module else model.state_dict(), group=dist.group.WORLD)
    plan = rt.RemapLoadPlanner(live).plan(group=dist.group.WORLD)
    for _ in range(2):
        model(torch.ones(6)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        with torch.no_grad():
            model(torch.ones(6))  # the root's parameters now stay gathered
        assert_same(plan.execute(), {name: each.full_tensor() for name, each in model.state_dict().items()})
    model.double().float()
    with nullcontext() if as_module else pytest.raises(rt.CheckpointError, match="no longer uses the memory"):
        assert_same(plan.execute(), {name: each.full_tensor() for name, each in model.state_dict().items()})


@pytest.mark.parametrize("as_module", [False, True])
def test_a_plan_follows_training_and_never_reads_memory_that_was_left(four, as_module):
    four.run(follow_fsdp, as_module)


def save_unopened(directory):
    rt.save_checkpoint({"w": sharded(numbered(8), "line", 0)}, directory, group=dist.group.WORLD)


def test_a_dtensor_that_was_not_opened_is_refused_with_the_way_out(four, tmp_path):
    assert all("open_state_dict" in error for error in four.errors(save_unopened, tmp_path))


def swap_in_place():
    state = {"w": sharded(w := numbered(8, 8), "line", 0)}
    rt.load_into(state, {"w": opened(**state)["w"].flip(0)}, group=dist.group.WORLD, buffer_size=64)
    assert torch.equal(state["w"].full_tensor(), w.flip(0))


def test_a_source_may_be_its_own_destination(four):
    four.run(swap_in_place)


def join_two_jobs(path):
    rank, w = dist.get_rank(), numbered(6, 4)
    both = dist.ProcessGroupGloo(dist.FileStore(str(path), 4), 3 - rank, 4)  # no rank has its usual number
    state = {"w": sharded(w, "low", 0)}
    live = rt.open_state_dict(state if rank < 2 else {}, group=both)
    target = {} if rank < 2 else {"w": torch.zeros(6, 2)}
    rt.load_into(target, {} if rank < 2 else {"w": live["w"].chunk(2, 1)[rank - 2]}, group=both)
    assert rank < 2 or torch.equal(target["w"], w.chunk(2, 1)[rank - 2])


def test_a_group_made_from_a_store_serves_slices_taken_by_hand(four, tmp_path):
    four.run(join_two_jobs, tmp_path / "store")


def make_mistake(mistake):
    odd, w, group = dist.get_rank() == 1, numbered(8, 8), dist.group.WORLD
    state = {"w": sharded(w, "line", 0), "plain": w + (odd and mistake == "replicas")}
    target = {"w": sharded(w, "line", 1), "plain": w.clone()}
    wiped(target)
    if mistake == "partial":
        state["w"] = DTensor.from_local(w, meshes()["line"], [Partial()])
    if odd and mistake in ("shape", "missing"):
        state = state | {"plain": w[1:]} if mistake == "shape" else {"plain": w}
    converted = rt.open_state_dict(state, group=group)
    if odd and mistake in target:
        converted[mistake] = converted[mistake].T
    try:
        plan = rt.RemapLoadPlanner(converted).plan(target, group=group)
        other = rt.RemapLoadPlanner(converted).plan(target, group=group)
        if odd and mistake == "changed":
            state["w"] = sharded(w, "line", 1)
        (other if odd and mistake == "order" else plan).execute()
    finally:
        assert all(each.eq(1).all() for each in local(target).values()), "written"


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("partial", "placed as Partial"),
        ("shape", "[7, 8] on rank 1"),
        ("missing", "do not make up the tensor"),
        ("replicas", "hold it as a replica"),
        ("w", "make 'w' in different ways"),
        ("plain", "make 'plain' in different ways"),
        ("changed", "has changed its shape, placements"),
        ("order", "disagree about the plan"),
    ],
)
def test_mistakes_raise_on_every_rank_before_anything_is_written(four, mistake, words):
    for error in four.errors(make_mistake, mistake):
        assert words in error and "AssertionError: written" not in error


def break_down(dies):
    w = numbered(64, 64)
    converted, target = opened(w=sharded(w, "line", 0)), {"w": sharded(w, "line", 1)}
    plan = rt.RemapLoadPlanner(converted, buffer_size=4000).plan(target, group=dist.group.WORLD)
    death = mock.patch.object(Transport, "exchange", lambda *_: os._exit(1))
    failure = mock.patch("regiontensor.runtime.pool.Pool.run", side_effect=rt.CheckpointError("the cause"))
    with (death if dies else failure) if dist.get_rank() == 2 else nullcontext():
        plan.execute()


def test_a_rank_that_fails_or_dies_leaves_nobody_waiting(four):
    assert all("the cause" in error and "partly written" in error for error in four.errors(break_down, False))
    with World(4) as world:
        errors = world.errors(break_down, True)
    assert errors.pop(2) == "died" and all("partly written" in error for error in errors)


def test_values_that_tracing_has_read_may_not_change():
    live = rt.open_state_dict(state := {"w": numbered(4)})
    lazy = rt.RemapLoadPlanner({"w": live["w"] / live["w"].abs().max()}).plan()
    state["w"] = state["w"] + 1
    assert_same(lazy.execute(), {"w": state["w"] / 4})
    frozen = rt.RemapLoadPlanner({"w": live["w"] / live["w"].max().item()}).plan()
    state["w"].add_(1)
    assert torch.equal(live["w"], state["w"])
    with pytest.raises(rt.CheckpointError, match=r"test_live.py:\d+ read the values of 'w'"):
        frozen.execute()


def move_over_nccl(path, directory):
    from torch.distributed.device_mesh import DeviceMesh

    torch.cuda.set_device(rank := dist.get_rank())
    group, w = dist.new_group(backend="nccl"), weight(2048, 1024)
    mesh = DeviceMesh.from_group(group, "cuda")
    state = {"w": DTensor.from_local(w.chunk(2)[rank].cuda(), mesh, [torch.distributed.tensor.Shard(0)])}
    for own in group, dist.ProcessGroupNCCL(dist.FileStore(str(path), 2), rank, 2):

        def convert(t):
            return {"columns": t["w"].chunk(2, 1)[rank], "rows": t["w"].chunk(2)[1 - rank], "cast": t["w"].half()}

        live, expected = rt.open_state_dict(state, group=own), convert({"w": w})
        target = {name: torch.zeros(each.shape, dtype=each.dtype, device="cuda") for name, each in expected.items()}
        rt.load_into(target, convert(live), group=own)
        assert_same({name: each.cpu() for name, each in target.items()}, expected)
        rt.save_checkpoint({"w": live["w"].T}, directory, group=own, overwrite=True)
        assert_holds(directory, {"w": w.T})


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_shards_on_gpus_travel_over_nccl(two, tmp_path):
    two.run(move_over_nccl, tmp_path / "store", tmp_path / "export")
