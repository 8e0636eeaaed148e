"""Loading with `group`: who shares what, and what happens when a rank fails."""

import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from entry_points import ALONE, TOGETHER, as_leaves, blanks, convert, dcp_load, load, originals
from ranks import World
from safetensors.torch import save_file
from stored import assert_same
from web_server import WebServer

import regiontensor as rt
from regiontensor.distributed.fingerprints import Fingerprints
from regiontensor.distributed.transport import Transport
from regiontensor.io.local import LocalReader
from regiontensor.trace.wrapping import value_of


def fill_replicas(checkpoint):
    expected = convert(originals())
    for buffer_size in None, 200 + 64 * dist.get_rank():
        target = blanks(expected)
        if dist.get_rank() == 1:  # this rank cannot take these as plain bytes
            target["cat"] = torch.zeros(8, 16).t()
            target = dict(reversed(target.items()))
        load("load_into group", target, checkpoint, convert, buffer_size=buffer_size)
        assert_same(target, expected)


def test_ranks_may_differ_in_strides_order_and_budget(world, checkpoint):
    world.run(fill_replicas, checkpoint)


def fill_by_hand(checkpoint):
    rank = dist.get_rank()

    def own_part(t):
        return {
            "rows": t["q"][4 * (rank // 2) :][:4],
            "expert": t[f"expert.{rank}"],
            "scaled": t["five"] * (1 + rank * 1e-6),
            "by a tensor": t["five"] * torch.tensor(float(rank)),
            "by a row": t["five"] * torch.full([7], float(rank)),
            "padded": torch.nn.functional.pad(t["five"], (1, 0), value=rank),
            "gathered": t["q"][torch.randperm(16, generator=torch.Generator().manual_seed(rank))],
            "deferred": t["five"].softmax(rank % 2),
        }

    load("load_into group", target := blanks(own_part(originals())), checkpoint, own_part)
    assert_same(target, own_part(originals()))


def test_equal_names_and_shapes_are_not_taken_for_equal_values(four, checkpoint):
    four.run(fill_by_hand, checkpoint)


def fingerprint_own_file(directory):
    """As on hosts that each keep other weights at one path."""
    for rank in range(dist.get_world_size()):
        if rank == dist.get_rank():
            save_file({"w": torch.full([64], float(rank))}, directory / "model.safetensors")
            os.utime(directory / "model.safetensors", (rank, rank))
            digest = Fingerprints({}).of("w", value_of(rt.open_checkpoint(directory)["w"]))
        dist.barrier()
    return digest


def test_other_files_at_one_path_are_not_taken_for_the_same(two, tmp_path):
    first, second = two.run(fingerprint_own_file, tmp_path)
    assert first and second and first != second


def fingerprint_url(url, query):
    tensors = rt.open_checkpoint(f"{url}/hf/model-00001-of-00003.safetensors?{query.format(dist.get_rank())}")
    return Fingerprints({}).of("w", value_of(tensors["gate"]))


@pytest.mark.parametrize(("query", "count"), [("stage=0", 1), ("stage={}", 2)])
def test_urls_are_the_same_only_with_the_same_query(two, checkpoint, query, count):
    with WebServer(checkpoint) as server:
        digests = two.run(fingerprint_url, server.url, query)
    assert all(digests) and len(set(digests)) == count


def fill_from_own_checkpoint(directory):
    own, path = {"w": torch.full([64], float(dist.get_rank()))}, directory / f"{dist.get_rank()}.safetensors"
    save_file(own, path)
    dcp_load(target := blanks(own), as_leaves(own), rt.RemapStorageReader(path, group=dist.group.WORLD))
    assert_same(target, own)


def test_leaves_found_in_other_checkpoints_are_not_taken_for_the_same(two, tmp_path):
    two.run(fill_from_own_checkpoint, tmp_path)


def fill_while_tracing(checkpoint, directory):
    target = blanks(expected := convert(originals()))
    converted = convert(rt.open_checkpoint(checkpoint / "hf"))
    with rt.tracing():
        rt.load_into(target, converted, group=dist.group.WORLD)
        rt.save_checkpoint(converted, directory, group=dist.group.WORLD)
    assert_same(target, expected)
    assert_same(rt.load(rt.open_checkpoint(directory)), expected)


def test_a_group_works_inside_tracing(two, checkpoint, tmp_path):
    two.run(fill_while_tracing, checkpoint, tmp_path)


def fill_overlapping(checkpoint):
    tensors, memory = rt.open_checkpoint(checkpoint / "hf"), torch.zeros(10, 8)
    rt.load_into({"up": memory, "gate": memory[2:8]}, tensors, strict=False, group=dist.group.WORLD)
    assert torch.equal(memory, originals()["up"].slice_scatter(originals()["gate"], 0, 2, 8))


def test_the_last_of_overlapping_destinations_wins(four, checkpoint):
    four.run(fill_overlapping, checkpoint)


def fill_in_pairs(checkpoint):
    pair, _ = dist.new_subgroups(2)
    tensors, target = rt.open_checkpoint(checkpoint / "hf"), {"q": torch.zeros(16, 6)}
    totals = []
    rt.load_into(target, tensors, strict=False, group=pair, progress=lambda done, total: totals.append(total))
    assert_same(target, {"q": originals()["q"]})
    return totals[-1]


def test_a_group_may_be_part_of_the_world(four, checkpoint):
    assert four.run(fill_in_pairs, checkpoint) == [16 * 6 * 4 // 2] * 4


def fail_on_one(stage, entry, checkpoint):
    failing = dist.get_rank() == 1
    target = blanks(convert(originals()))
    if failing and stage == "checking":
        target["five"] = torch.zeros(2)
    error = mock.Mock(side_effect=OSError("the cause"))
    breakage = {
        "reading": mock.patch("regiontensor.runtime.pool.Pool.run", error),
        "exchanging": mock.patch("torch.Tensor.copy_", lambda to, x: error() if x.dtype == torch.uint8 else to),
    }
    try:
        with breakage.get(stage, nullcontext()) if failing else nullcontext():
            load(entry, target, checkpoint, convert)
    finally:
        assert stage != "checking" or not any(tensor.any() for tensor in target.values()), "written"


@pytest.mark.parametrize(
    ("stage", "entry"),
    [
        *[("checking", entry) for entry in ALONE[1:] + TOGETHER],
        *[("reading", entry) for entry in ALONE[1:] + TOGETHER],
        *[("exchanging", entry) for entry in TOGETHER],
    ],
)
def test_a_failure_on_one_rank_raises_on_all(four, checkpoint, stage, entry):
    for error in four.errors(fail_on_one, stage, entry, checkpoint):
        assert ("'five' has shape" if stage == "checking" else "the cause") in error
        assert "AssertionError: written" not in error
    four.run(fill_overlapping, checkpoint)  # the ranks are still in step


def fail_without_dcp_collectives(checkpoint):
    planner = rt.RemapLoadPlanner(rt.open_checkpoint(checkpoint / "hf"))
    reader = rt.RemapStorageReader(group=dist.group.WORLD)
    dcp.load({"five": torch.zeros(5, 7 + dist.get_rank())}, storage_reader=reader, planner=planner, no_dist=True)


def test_a_reader_tells_its_group_what_dcp_would_not(two, checkpoint):
    assert all("'five' has shape" in error for error in two.errors(fail_without_dcp_collectives, checkpoint))


def fail_in_one_pair(checkpoint):
    pair, _ = dist.new_subgroups(2)
    leaves = {"w": rt.RegionTensor.leaf("fife" if dist.get_rank() == 3 else "five", [5, 7], torch.float32)}
    target = {"w": torch.zeros(5, 7), "step": 0}
    with pytest.raises(dcp.CheckpointException, match="'fife' is not in"):
        dcp_load(target, leaves | {"step": 1}, rt.RemapStorageReader(checkpoint / "hf", group=pair))
    assert not target["w"].any() and target["step"] == 0


def test_a_mistake_in_one_group_stops_the_others_before_they_write(four, checkpoint):
    four.run(fail_in_one_pair, checkpoint)


def die(where, victim, checkpoint):
    target = blanks(convert(originals()))
    converted = convert(rt.open_checkpoint(checkpoint / "hf"))
    owner, name = {"reading": (LocalReader, "read"), "exchanging": (Transport, "exchange")}[where]
    with mock.patch.object(owner, name, lambda *_: os._exit(1)) if dist.get_rank() == victim else nullcontext():
        rt.load_into(target, converted, group=dist.group.WORLD, buffer_size=400)


@pytest.mark.parametrize("where", ["reading", "exchanging"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_leaves_nobody_waiting(checkpoint, where, victim):
    with World(4) as world:
        errors = world.errors(die, where, victim, checkpoint)
    assert errors.pop(victim) == "died"
    assert all("Another rank has died" in error for error in errors)
