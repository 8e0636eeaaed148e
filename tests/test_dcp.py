"""`dcp.load` in one process: with our reader, with torch's, and with one that takes every liberty."""

import dataclasses
import os
import random
import tempfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from entry_points import ALONE, as_leaves, blanks, convert, dcp_load, load, originals, write
from hypothesis import given, settings
from hypothesis import strategies as st
from memory_reader import MemoryReader
from stored import assert_same, numbered
from torch.futures import Future
from trace_programs import DTYPES, STORED, Program
from trace_templates import BLOCKS, DEFERRED

import regiontensor as rt
from regiontensor.testing import first_difference, random_tensor, shard_boxes

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write(tmp_path_factory.mktemp("checkpoint"), originals())


@pytest.mark.parametrize("entry", ALONE)
@pytest.mark.parametrize("buffer_size", [None, 256])
def test_every_entry_point_gives_eager(checkpoint, entry, buffer_size):
    target = blanks(convert(originals()))
    load(entry, target, checkpoint, convert, buffer_size=buffer_size)
    assert_same(target, convert(originals()))


@settings(max_examples=40)
@given(st.data(), st.integers(1, 3), st.sampled_from([None, 128, 1024]), st.booleans(), st.integers(0, 99))
def test_any_shard_in_any_order_from_any_chunks(data, pieces, buffer_size, own_tensors, seed):
    chance, expected, converted = random.Random(seed), convert(originals()), convert(as_leaves(originals()))
    target = {}
    for name in chance.sample(sorted(expected), 6):
        box = data.draw(shard_boxes(expected[name].shape))
        converted[name], shard = converted[name][box], expected[name][box]
        order = chance.sample(range(shard.ndim), shard.ndim)
        roomy = torch.empty_permuted([2 * size for size in shard.shape], order, dtype=shard.dtype)
        target[name], expected[name] = roomy[(slice(1, None, 2),) * shard.ndim], shard
    reader = MemoryReader(originals(), pieces, lambda items: chance.sample(items, len(items)), own_tensors)
    dcp_load(target, converted, reader, buffer_size=buffer_size)
    assert_same(target, {name: expected[name] for name in target})


def test_random_programs_through_a_reader():
    generator = np.random.default_rng(0)
    tensors = {str(dtype): random_tensor([STORED // 32, 4, 8], dtype, generator) for dtype in DTYPES}
    flat = [{name: tensor.flatten() for name, tensor in side.items()} for side in (tensors, as_leaves(tensors))]
    templates = [*[template for family in BLOCKS.values() for template in family], *DEFERRED]
    for seed in range(int(os.environ.get("REGIONTENSOR_EXAMPLES", 150))):
        chance, program = random.Random(seed), Program(flat)
        try:
            for _ in range(4):
                program.step(chance.choice(templates), chance.getrandbits(32))
        except AssertionError as error:
            assert "has no file behind it" in str(error.__cause__)  # this line needs values at once
            continue
        target = blanks({name: program.eager[name] for name in program.names})
        reader = MemoryReader(tensors, chance.randint(1, 2), lambda items: items[::-1])
        # Some programs use no leaf, and a reader that is ignored is refused.
        converted = {name: program.traced[name] for name in target} | {"unused": flat[1][str(DTYPES[0])]}
        dcp_load(target, converted, reader, buffer_size=chance.choice([None, 2000]))
        for name, tensor in target.items():
            assert first_difference(tensor, program.eager[name]) is None, f"{program}\n{name}"


def test_leaves_mix_with_opened_and_real_tensors(checkpoint):
    stored, other = rt.open_checkpoint(checkpoint / "hf"), {"five": numbered(5, 7)}
    converted = {"sum": stored["five"] + as_leaves(other)["five"] * numbered(7), "five": stored["five"]}
    dcp_load(target := blanks(converted), converted, MemoryReader(other))
    five = originals()["five"]
    assert_same(target, {"sum": five + other["five"] * numbered(7), "five": five})
    dcp_load(target := {"five": torch.zeros(5, 7)}, converted, MemoryReader(other))
    assert_same(target, {"five": five})


def test_plain_boxes_go_straight_to_the_destination_in_one_item_each():
    tensors = {name: numbered(256, 256, start=start) for start, name in enumerate("abc")}

    def join(t):
        return {"cat": torch.cat([t["a"], t["b"].t()], 1).double(), "top": t["c"][:128], "bottom": t["c"][128:]}

    dcp_load(target := blanks(join(tensors)), join(as_leaves(tensors)), reader := MemoryReader(tensors))
    assert_same(target, join(tensors))
    assert len(reader.items) == 4
    assert {storage() for storage, _ in reader.resolved} == {tensor.untyped_storage() for tensor in target.values()}


def test_a_reader_that_loads_whole_chunks_is_asked_for_each_once(tmp_path):
    items, tensors = [], {"qkv": numbered(768, 256)}

    class Counting(dcp.FileSystemReader):
        def read_data(self, plan, planner):
            items.extend(plan.items)
            return super().read_data(plan, planner)

    def split(t):
        return dict(zip("qkv", t["qkv"].chunk(3))) | {"turned": t["qkv"].view(6, 2, 64, 256).transpose(1, 2)}

    dcp_load(target := blanks(split(tensors)), split(as_leaves(tensors)), Counting(write(tmp_path, tensors) / "dcp"))
    assert_same(target, split(tensors))
    assert len(items) == 1


def test_staging_is_bounded_even_when_operands_arrive_far_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tensors = {f"{side}{n}": numbered(128, 128, start=n) * (side == "a" or 3) for side in "ab" for n in range(8)}
    held, spilled = [], []

    class Watching(MemoryReader):
        def observe(self):
            held.append(sum(size for storage, size in self.resolved if storage() is not None))
            spilled.append(len(list(tmp_path.iterdir())))

    def average(t):
        return {str(n): (t[f"a{n}"] + t[f"b{n}"]) / 2 for n in range(8)}

    reader = Watching(tensors, arrange=lambda items: sorted(items, key=lambda item: item.storage_index.fqn))
    dcp_load(target := blanks(average(tensors)), average(as_leaves(tensors)), reader, buffer_size=65536)
    assert_same(target, average(tensors))
    assert max(size for _, size in reader.resolved) <= 32768
    assert 0 < max(held) <= 32768
    assert (max(spilled) > 0, spilled[-1], held[-1]) == (True, 0, 0)


@pytest.mark.parametrize("by_reader", [False, True])
def test_nested_state_dicts_modules_and_other_objects(tmp_path, by_reader):
    original = torch.nn.Linear(3, 2)
    saved = {"net": original, "state": [{"m": numbered(2)}], "groups": [{"lr": 0.5, "betas": (0.9, 0.99)}]}
    dcp.save(saved, checkpoint_id=tmp_path)
    t = rt.open_checkpoint(tmp_path)
    t = as_leaves(t) if by_reader else t
    converted = {"model": {"weight": t["net.weight"] * 2, "bias": t["net.bias"]}, "moments.0": t["state.0.m"]}
    converted |= {"step": 7} | ({} if by_reader else {"groups": saved["groups"]})
    target = {
        "model": torch.nn.Linear(3, 2),
        "moments": [torch.zeros(2)],
        "groups": [{"lr": 0, "betas": ()}],
        "step": 0,
    }
    dcp_load(target, converted, dcp.FileSystemReader(tmp_path) if by_reader else rt.RemapStorageReader())
    assert_same(target.pop("model").state_dict(), {"weight": original.weight * 2, "bias": original.bias})
    assert torch.equal(target.pop("moments")[0], numbered(2))
    assert target == {"groups": saved["groups"], "step": 7}


def test_our_reader_finds_leaves_in_any_checkpoint(tmp_path):
    weight = numbered(4, 6)
    torch.save(tensors := {"w": weight, "turned": weight.t(), "tail": weight[3:]}, tmp_path / "model.pt")
    planner, target = rt.RemapLoadPlanner(as_leaves(tensors)), blanks(tensors)
    dcp.load(target, checkpoint_id=tmp_path / "model.pt", storage_reader=rt.RemapStorageReader(), planner=planner)
    assert_same(target, tensors)


@pytest.mark.parametrize("entry", ALONE)
def test_a_load_works_inside_tracing(checkpoint, entry):
    target = blanks(convert(originals()))
    with rt.tracing():
        load(entry, target, checkpoint, convert)
    assert_same(target, convert(originals()))


def test_boxes_that_arrive_after_a_failure_do_not_wait_for_it():
    """A reader's other threads go on when one has raised."""
    failures, table = [], torch.ones(4)

    class Persistent(MemoryReader):
        def read_data(self, plan, planner):
            for item in plan.items:
                try:
                    done = super().read_data(dataclasses.replace(plan, items=[item]), planner)
                except (IndexError, RuntimeError) as error:
                    failures.append(error)
                    done = Future()
                    done.set_result(None)
            return done

    tensors = {"bad": torch.full([8], 9), "good": torch.full([8], 1)}
    converted = {name: table[tensor] for name, tensor in as_leaves(tensors).items()}
    dcp_load(blanks(converted), converted, Persistent(tensors), threads=2)
    assert len(failures) == 2 and "an earlier part of it failed" in str(failures[1])


def test_a_product_waits_for_the_weight_that_it_is_added_to():
    """Or every product would be held, since the factors come first."""
    tensors = {
        f"{kind}{n}": numbered(*shape) % 7 for kind, shape in {"a": (2, 64), "w": (64, 64)}.items() for n in "012"
    }
    made, counts = [], []

    @torch.library.custom_op("regiontensor_tests::gram", mutates_args=())
    def gram(factor: torch.Tensor) -> torch.Tensor:
        made.append(None)
        return factor.T @ factor

    class Watching(MemoryReader):
        def observe(self):
            counts.append(len(made))

    def merge(t):
        return {n: t[f"w{n}"] + gram(t[f"a{n}"]) for n in "012"}

    gram.register_fake(lambda factor: factor.new_empty(64, 64))
    converted, expected = merge(as_leaves(tensors)), merge(tensors)
    made.clear()
    reader = Watching(tensors, arrange=lambda items: sorted(items, key=lambda item: item.storage_index.fqn))
    dcp_load(target := blanks(expected), converted, reader)
    assert_same(target, expected)
    assert counts == [0, 0, 0, 1, 2, 3]
