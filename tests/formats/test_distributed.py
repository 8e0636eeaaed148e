import json
import os
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import World
from safetensors.torch import save_file
from stored import assert_holds, assert_refused, numbered
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import regiontensor as rt

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save_on_a_mesh(root):
    grid, line = init_device_mesh("cpu", (2, 2)), init_device_mesh("cpu", (4,))
    whole = torch.arange(35.0).reshape(5, 7)
    model = {
        "tiles": distribute_tensor(whole, grid, [Shard(0), Shard(1)]),
        "replicas": distribute_tensor(whole, grid, [Replicate(), Shard(1)]),
        "ragged": distribute_tensor(whole, line, [Shard(0)]),
        "plain": whole,
    }
    dcp.save({"model": model, "step": 3}, checkpoint_id=f"{root}/distcp")
    dcp.save({"model": model, "step": 3}, checkpoint_id=f"{root}/uncoordinated", use_collectives=False)
    dcp.save({"model": model}, storage_writer=dcp.HuggingFaceStorageWriter(f"{root}/ranks", save_distributed=True))


@pytest.fixture(scope="module")
def saved_on_a_mesh(tmp_path_factory):
    root = tmp_path_factory.mktemp("mesh")
    with World(4) as world:
        world.run(save_on_a_mesh, root)
    return root


@pytest.mark.parametrize("kind", ["distcp", "uncoordinated", "ranks"])
def test_a_save_on_a_mesh_opens_in_one_process(saved_on_a_mesh, kind):
    whole, path = numbered(5, 7), saved_on_a_mesh / kind
    assert_holds(path, {f"model.{name}": whole for name in ("tiles", "replicas", "ragged", "plain")})
    for tensor in rt.open_checkpoint(path).values():
        assert torch.equal(tensor.t()[1::2, 1:4].materialize(), whole.t()[1::2, 1:4])


@pytest.mark.parametrize(
    ("kind", "pattern", "cause"),
    [
        ("distcp", "__1_0.distcp", "__1_0.distcp does not exist"),
        ("distcp", ".metadata", "no .metadata"),
        ("uncoordinated", "__3.metadata", "leave a gap"),
        ("ranks", "shard-00002-*", "leave a gap"),
    ],
)
def test_a_missing_file(saved_on_a_mesh, tmp_path, kind, pattern, cause):
    shutil.copytree(saved_on_a_mesh / kind, tmp_path / kind, ignore=shutil.ignore_patterns(pattern))
    assert_refused(tmp_path / kind, cause)


@pytest.mark.parametrize("form", SerializationFormat)
def test_chunks_keep_their_strides_and_dtypes(tmp_path, form):
    tensors = {
        "plain": numbered(4, 4),
        "again": numbered(4, 4, start=3),
        "scalar": torch.tensor(3),
        "empty": numbered(0, 2),
        "eight bits": numbered(2, 2).to(torch.float8_e5m2),
    }
    if form is SerializationFormat.TORCH_SAVE:  # The other form refuses strides.
        tensors["transposed"] = numbered(4, 4).t()
    dcp.save({**tensors, "note": "text"}, storage_writer=dcp.FileSystemWriter(tmp_path, serialization_format=form))
    assert_holds(tmp_path, tensors)
    assert_holds(tmp_path / ".metadata", tensors)


def test_a_truncated_or_foreign_data_file(tmp_path):
    dcp.save({"weight": numbered(2, 3)}, checkpoint_id=tmp_path / "model")
    dcp.save({"weight": numbered(3, 2)}, checkpoint_id=tmp_path / "other")
    shutil.copy(tmp_path / "other/__0_0.distcp", tmp_path / "model")
    assert_refused(tmp_path / "model", "__0_0.distcp", "the metadata says")
    os.truncate(tmp_path / "other/__0_0.distcp", 900)
    assert_refused(tmp_path / "other", "__0_0.distcp", "truncated")


def save_with_edited_place(directory, **changes):
    dcp.save({"edited": numbered(2), "plain": numbered(3)}, checkpoint_id=directory)
    metadata = dcp.FileSystemReader(directory).read_metadata()
    [place] = [place for index, place in metadata.storage_data.items() if index.fqn == "edited"]
    vars(place).update(changes)
    (directory / ".metadata").write_bytes(pickle.dumps(metadata))


def test_metadata_that_points_outside(tmp_path):
    save_with_edited_place(tmp_path, relative_path="../__0_0.distcp")
    assert_refused(tmp_path, ".metadata", "outside its directory")


def test_compressed_chunks_fail_only_when_used(tmp_path):
    save_with_edited_place(tmp_path, transform_descriptors=["stream.zstd/1"])
    checkpoint = rt.open_checkpoint(tmp_path)
    assert checkpoint["plain"].materialize().tolist() == [0, 1, 2]
    with pytest.raises(rt.CheckpointError, match=r"'edited' .* stream\.zstd"):
        checkpoint["edited"].materialize()


def save_rows(path, rows, start):
    save_file({"weight": rows}, path, {"DCP_SHARDING_INFO": json.dumps({"weight": {"saved_offsets": [start, 0]}})})


def test_rank_files_of_two_saves(tmp_path):
    for count in (1, 2):
        save_rows(tmp_path / f"shard-00001-model-00001-of-{count:05}.safetensors", numbered(2, 2, start=count), 0)
    assert_refused(tmp_path, "several saves")


def test_an_indexed_file_that_holds_one_ranks_piece(tmp_path):
    dcp.save({"weight": numbered(4, 2)}, storage_writer=dcp.HuggingFaceStorageWriter(tmp_path))
    assert_holds(tmp_path, {"weight": numbered(4, 2)})
    save_rows(tmp_path / "model-00001-of-00001.safetensors", numbered(4, 2)[2:], 2)
    assert_refused(tmp_path, "one rank's piece of 'weight'", "save_distributed=True")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([(0, 2), (2, 5), (0, 2), (2, 5)], None),
        ([(0, 2), (3, 5)], "leave a gap at (2, 0)"),
        ([(0, 3), (2, 3), (4, 5)], "overlap"),
    ],
)
def test_chunks_must_cover_their_tensor_once(tmp_path, rows, cause):
    whole = numbered(5, 2)
    for rank, (start, stop) in enumerate(rows, 1):
        save_rows(tmp_path / f"shard-{rank:05}-model-00001-of-00001.safetensors", whole[start:stop], start)
    if cause:
        assert_refused(tmp_path, str(tmp_path), "'weight'", cause)
    else:
        assert_holds(tmp_path, {"weight": whole})


def save_ranks(directory, files):
    """`files` has a rank, a file's number, a name and the first of two rows for each."""
    for rank, number, name, start in files:
        offsets = {"DCP_SHARDING_INFO": json.dumps({name: {"saved_offsets": [start, 0]}}), "DCP_VERSION": "1.0"}
        path = directory / f"shard-{rank:05}-model-{number:05}-of-00002.safetensors"
        save_file({name: numbered(2, 2, start=2 * start)}, path, offsets)


def test_another_file_of_the_last_rank_shows_that_one_is_missing(tmp_path):
    save_ranks(tmp_path, [(r, n, name, 2 * r - 2) for r in (1, 2, 3, 4) for n, name in ((1, "a"), (2, "b"))])
    assert_holds(tmp_path, dict.fromkeys("ab", numbered(8, 2)))
    assert rt.open_checkpoint(tmp_path).metadata == {}
    (tmp_path / "shard-00004-model-00002-of-00002.safetensors").unlink()
    assert_refused(tmp_path, "'b' has 3 pieces", "file 2 of shard 4 is missing")


def test_pipeline_stages_have_files_of_their_own(tmp_path):
    save_ranks(tmp_path, [(1, 1, "a", 0), (2, 1, "a", 2), (3, 2, "b", 0), (4, 2, "b", 2)])
    assert_holds(tmp_path, dict.fromkeys("ab", numbered(4, 2)))


def test_the_config_shows_that_the_last_rank_is_missing(tmp_path):
    save_ranks(tmp_path, [(rank, 1, "model.embed_tokens.weight", 2 * rank - 2) for rank in (1, 2, 3)])
    (tmp_path / "config.json").write_text('{"vocab_size": 6}')
    assert_holds(tmp_path, {"model.embed_tokens.weight": numbered(6, 2)})
    (tmp_path / "config.json").write_text('{"vocab_size": 8}')
    assert_refused(tmp_path, "has 6 rows", "vocab_size of 8")


def test_the_index_shows_that_the_first_rank_overwrote_the_others(tmp_path):
    dcp.save({"weight": numbered(4, 2)}, storage_writer=dcp.HuggingFaceStorageWriter(tmp_path))
    save_rows(tmp_path / "model-00001-of-00001.safetensors", numbered(2, 2), 0)
    assert_refused(tmp_path, "lists 32 bytes", "save_distributed=True")
