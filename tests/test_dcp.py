"""`dcp.load` in one process: with our reader, with torch's, and with one that takes every liberty."""

import dataclasses
import os
import pickle
import random
import tempfile
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from entry_points import ALONE, as_leaves, blanks, convert, dcp_load, load, originals, write
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from stored import assert_same, numbered, write_index
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.futures import Future
from trace_programs import DTYPES, STORED, Program
from trace_templates import BLOCKS, DEFERRED

import regiontensor as rt
from regiontensor.testing import first_difference, random_tensor, shard_boxes

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write(tmp_path_factory.mktemp("checkpoint"), originals())


class MemoryReader(dcp.StorageReader):
    """Cuts each tensor into a grid of chunks, and delivers copies of the items in the order that `arrange` gives."""

    def __init__(self, tensors, pieces=1, arrange=list, own_tensors=False):
        self.tensors, self.pieces, self.arrange, self.own_tensors = tensors, pieces, arrange, own_tensors
        self.items, self.resolved = [], []

    def read_metadata(self):
        entries = {}
        for name, tensor in self.tensors.items():
            boxes = [((), ())]
            for size in tensor.shape:
                step = -(-size // self.pieces) or 1
                boxes = [((*o, at), (*s, min(step, size - at))) for o, s in boxes for at in range(0, size, step)]
            chunks = [ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes]
            entries[name] = TensorStorageMetadata(TensorProperties(tensor.dtype), tensor.shape, chunks)
        self.metadata = dcp.Metadata(entries)
        return self.metadata

    def read_data(self, plan, planner):
        self.items = self.arrange(pickle.loads(pickle.dumps(plan.items)))
        for item in self.items:
            index = item.storage_index
            chunk, values = self.metadata.state_dict_metadata[index.fqn].chunks[index.index], self.tensors[index.fqn]
            assert chunk.offsets == index.offset
            for axis, box in enumerate(zip(item.storage_offsets, item.lengths)):
                values = values.narrow(axis, chunk.offsets[axis], chunk.sizes[axis]).narrow(axis, *box)
            tensor = planner.resolve_tensor(item)
            self.resolved.append((weakref.ref(tensor.untyped_storage()), tensor.untyped_storage().nbytes()))
            assert tensor.shape == values.shape
            planner.commit_tensor(item, values.clone() if self.own_tensors else tensor.detach().copy_(values))
            del tensor
            self.observe()
        done = Future()
        done.set_result(None)
        return done

    def observe(self):
        pass

    def prepare_local_plan(self, plan):
        return plan

    prepare_global_plan = prepare_local_plan
    reset = set_up_storage_reader = validate_checkpoint_id = lambda *_: None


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


def leaf(name, *shape, dtype=torch.float32):
    return rt.RegionTensor.leaf(name, shape, dtype)


MISTAKES = {
    "unknown": (leaf("fife", 5, 7), {}, "'fife' is not in .*nearest name is 'five'"),
    "shape": (leaf("five", 7, 5).t(), {}, r"declared as torch.float32 \[7, 5\]"),
    "dtype": (leaf("five", 5, 7, dtype=torch.int32), {}, "declared as torch.int32"),
    "destination": (leaf("five", 5, 7).t(), {}, "transposed"),
    "missing": (None, {}, "Missing: 'second'"),
    "deferred": (leaf("five", 5, 7).softmax(0), {"allow_deferred": False}, "allow_deferred"),
    "unwritten": (torch.cat([leaf("five", 5, 7)[:4], leaf("five", 5, 7).new_empty(1, 7)]), {}, "never written"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("reader", [rt.RemapStorageReader, dcp.HuggingFaceStorageReader])
def test_a_mistake_raises_before_anything_is_written(checkpoint, mistake, reader):
    second, options, message = MISTAKES[mistake]
    target = {"first": torch.zeros(1, 3), "real": torch.zeros(2), "second": torch.zeros(5, 7)}
    converted = {"first": leaf("one", 1, 3), "real": torch.ones(2), "second": second}
    converted = {name: tensor for name, tensor in converted.items() if tensor is not None}
    with pytest.raises(dcp.CheckpointException, match=message):
        dcp_load(target, converted, reader(str(checkpoint / "hf")), **options)
    assert not any(tensor.any() for tensor in target.values())


def test_what_is_missing_can_be_left_alone():
    target = {"a": torch.zeros(2), "b": torch.zeros(2), "step": 3}
    with pytest.raises(dcp.CheckpointException, match="Missing, and not a tensor: 'step'"):
        dcp_load(target, {"a": torch.ones(2), "b": torch.ones(2)}, rt.RemapStorageReader())
    dcp_load(target, {"a": torch.ones(2)}, rt.RemapStorageReader(), allow_partial_load=True)
    assert (target["a"].tolist(), target["b"].tolist(), target["step"]) == ([1, 1], [0, 0], 3)


def test_a_meta_entry_and_a_leaf_with_no_path_are_refused():
    with pytest.raises(dcp.CheckpointException, match="meta device"):
        dcp_load({"a": torch.empty(2, device="meta")}, {"a": torch.ones(2)}, rt.RemapStorageReader())
    with pytest.raises(dcp.CheckpointException, match="give RemapStorageReader the path"):
        dcp_load({"a": torch.empty(2)}, {"a": leaf("a", 2)}, rt.RemapStorageReader())


@pytest.mark.parametrize("written", [True, False])
def test_a_strided_destination_is_filled_whole_or_not_at_all(written):
    stored, memory = numbered(2, 3, start=1), torch.zeros(3, 4)
    rows = leaf("w", 2, 3, dtype=stored.dtype)
    last = rows[:1] if written else rows.new_empty(1, 3)
    with nullcontext() if written else pytest.raises(dcp.CheckpointException, match="never written"):
        dcp_load({"w": memory[:, ::2].t()}, {"w": torch.cat([rows[1:], last])}, MemoryReader({"w": stored}))
    assert torch.equal(memory[:, ::2].t(), stored.flip(0).float() * written)
    assert not memory[:, 1::2].any()


def test_an_expanded_destination_is_refused():
    target = {"w": torch.zeros(1, 2).expand(2, 2)}
    with pytest.raises(dcp.CheckpointException, match="is expanded"):
        dcp_load(target, {"w": leaf("w", 2, 2)}, MemoryReader({"w": numbered(2, 2)}))


def test_our_reader_needs_our_planner():
    with pytest.raises(dcp.CheckpointException, match="needs `planner=RemapLoadPlanner"):
        dcp.load({"a": torch.empty(2)}, storage_reader=rt.RemapStorageReader())


@pytest.mark.parametrize(("kept", "message"), [([0, 2], "leave a gap at"), ([0, 1, 2, 3], "overlap")])
def test_chunks_must_cover_a_leaf_exactly_once(kept, message):
    class Damaged(MemoryReader):
        def read_metadata(self):
            entry = super().read_metadata().state_dict_metadata["w"]
            chunks = [*entry.chunks, dataclasses.replace(entry.chunks[0], offsets=torch.Size([1]))]
            entry.chunks = [chunks[index] for index in kept]
            return self.metadata

    with pytest.raises(dcp.CheckpointException, match=message):
        dcp_load({"w": torch.zeros(6)}, {"w": leaf("w", 6)}, Damaged({"w": numbered(6)}, pieces=3))


def test_a_stale_copy_that_the_reader_would_take_is_refused(tmp_path):
    for name in "ab":
        save_file({"w": torch.full([2], float(ord(name)))}, tmp_path / f"{name}.safetensors")
    with pytest.raises(dcp.CheckpointException, match="several files"):
        dcp_load({"w": torch.zeros(2)}, {"w": leaf("w", 2)}, dcp.HuggingFaceStorageReader(str(tmp_path)))


@pytest.mark.parametrize(("reader", "kind"), [(dcp.HuggingFaceStorageReader, "hf"), (dcp.FileSystemReader, "dcp")])
@pytest.mark.parametrize(
    "change",
    [
        lambda t: {"five": -t["five"]},
        lambda t: t | {"q": t["q"].index_fill(0, torch.tensor(15), 0)},
        lambda t: {"renamed": t["five"]},
    ],
)
def test_a_reader_of_another_checkpoint_is_not_ignored(checkpoint, tmp_path, reader, kind, change):
    write(tmp_path, change(originals()))
    target = {"five": torch.zeros(5, 7)}
    with pytest.raises(dcp.CheckpointException, match=f"no file that {reader.__name__} is known to read"):
        dcp_load(target, rt.open_checkpoint(checkpoint / kind), reader(str(tmp_path / kind)))
    assert not target["five"].any()


@pytest.mark.parametrize(("reader", "kind"), [(dcp.HuggingFaceStorageReader, "hf"), (dcp.FileSystemReader, "dcp")])
def test_a_reader_of_the_opened_files_may_spell_their_path_otherwise(checkpoint, tmp_path, monkeypatch, reader, kind):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to(checkpoint / kind)
    dcp_load(target := {"five": torch.zeros(5, 7)}, rt.open_checkpoint(checkpoint / kind), reader("link"))
    assert_same(target, {"five": originals()["five"]})


def test_a_reader_whose_files_are_unknown_is_refused(checkpoint):
    with pytest.raises(dcp.CheckpointException, match="no file that MemoryReader is known to read"):
        dcp_load({"five": torch.zeros(5, 7)}, rt.open_checkpoint(checkpoint / "hf"), MemoryReader(originals()))


@pytest.mark.parametrize("name", [None, "w", "five", "other"])
def test_a_reader_may_supply_only_plain_values_if_it_has_no_tensors(checkpoint, tmp_path, name):
    dcp.save({"step": 7} | ({name: torch.ones(5, 7)} if name else {}), checkpoint_id=tmp_path)
    target = {"w": torch.zeros(5, 7), "step": 0}
    with pytest.raises(dcp.CheckpointException, match="no file that") if name else nullcontext():
        dcp_load(target, {"w": rt.open_checkpoint(checkpoint / "hf")["five"]}, dcp.FileSystemReader(tmp_path))
    assert target["step"] == 7 * (not name)
    assert torch.equal(target["w"], originals()["five"] * (not name))


@pytest.mark.parametrize("reader", [dcp.FileSystemReader, rt.RemapStorageReader])
def test_a_reader_is_not_ignored_for_real_tensors(checkpoint, reader):
    target = {"five": torch.zeros(5, 7)}
    with pytest.raises(dcp.CheckpointException, match="reads tensors in memory"):
        dcp_load(target, {"five": torch.ones(5, 7)}, reader(checkpoint / "dcp"))
    assert not target["five"].any()


@pytest.mark.parametrize("kind", ["hf", "dcp"])
def test_a_path_of_another_checkpoint_is_not_ignored(checkpoint, tmp_path, kind):
    write(tmp_path, originals())
    (tmp_path / "link").symlink_to(checkpoint / kind)
    converted, target = convert(rt.open_checkpoint(checkpoint / kind)), blanks(convert(originals()))
    with pytest.raises(dcp.CheckpointException, match="nothing from the checkpoint that RemapStorageReader was given"):
        dcp_load(target, converted, rt.RemapStorageReader(tmp_path / kind))
    assert not target["five"].any()
    dcp_load(target, converted, rt.RemapStorageReader(tmp_path / "link"))
    assert_same(target, convert(originals()))
    dcp_load(target, converted | {"five": leaf("five", 5, 7)}, rt.RemapStorageReader(tmp_path / kind))


@pytest.mark.parametrize("change", [torch.clone, torch.Tensor.bfloat16, lambda weight: weight.float() * 2])
def test_a_reader_that_dequantises_is_refused(tmp_path, change):
    tensors = {"a.weight": numbered(4, 4).to(torch.float8_e4m3fn), "a.weight_scale_inv": torch.full([1, 1], 1e-3)}
    save_file(tensors, tmp_path / "part.safetensors")
    write_index(tmp_path, dict.fromkeys(tensors, "part.safetensors"))
    converted = {"w": change(as_leaves(tensors)["a.weight"])}
    with pytest.raises(dcp.CheckpointException, match=r"delivers 'a.weight' as torch.float32"):
        dcp_load(blanks(converted), converted, dcp.QuantizedHuggingFaceStorageReader(str(tmp_path)))
    dcp_load(target := blanks(converted), converted, dcp.HuggingFaceStorageReader(str(tmp_path)))
    assert_same(target, {"w": change(tensors["a.weight"])})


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
