"""`dcp.load` refuses a conversion, a destination or a reader that does not fit."""

import dataclasses
from contextlib import nullcontext

import pytest
import torch
import torch.distributed.checkpoint as dcp
from entry_points import as_leaves, blanks, convert, dcp_load, originals, write
from memory_reader import MemoryReader, leaf
from safetensors.torch import save_file
from stored import assert_same, numbered, write_index

import regiontensor as rt

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write(tmp_path_factory.mktemp("checkpoint"), originals())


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
