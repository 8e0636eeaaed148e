"""What `save_checkpoint` replaces, and what it leaves alone."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from saved import INDEX, SHARDS, bits, contents, posix_only, saved, weights

import regiontensor as rt
from regiontensor.api.save import write_checkpoint


def write_indexed(directory, index, pattern, write):
    for number, (name, tensor) in enumerate(weights().items(), 1):
        write({name: tensor}, directory / pattern.format(number))
    weight_map = {name: pattern.format(number) for number, name in enumerate(weights(), 1)}
    (directory / index).write_text(json.dumps({"weight_map": weight_map}))


def write_distributed(directory):
    import torch.distributed.checkpoint as dcp

    dcp.save(weights(), checkpoint_id=directory, no_dist=True)


OLD_CHECKPOINTS = {
    "single": lambda directory: rt.save_checkpoint(weights(), directory),
    "sharded": lambda directory: rt.save_checkpoint(weights(), directory, max_shard_size=48),
    "two shards": lambda directory: rt.save_checkpoint(weights(), directory, max_shard_size=96),
    "other shard names": lambda directory: write_indexed(directory, INDEX, "part{}.safetensors", save_file),
    "other index": lambda directory: write_indexed(directory, "x.safetensors.index.json", "{}.safetensors", save_file),
    "bin": lambda directory: torch.save(weights(), directory / "pytorch_model.bin"),
    "sharded bin": lambda directory: write_indexed(
        directory, "pytorch_model.bin.index.json", "pytorch_model-0000{}-of-00003.bin", torch.save
    ),
    "distributed": write_distributed,
}
UNRELATED = dict.fromkeys(["config.json", "training_args.bin", "model.fp16.safetensors", "ema.pt", ".hidden"], b"mine")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("old", OLD_CHECKPOINTS)
@pytest.mark.parametrize(("max_shard_size", "names"), [("5GB", ["model.safetensors"]), (48, [*SHARDS, INDEX])])
def test_a_checkpoint_is_replaced_only_on_request_even_by_its_own_conversion(tmp_path, old, max_shard_size, names):
    OLD_CHECKPOINTS[old](tmp_path)
    tensors = {name: tensor + 1 for name, tensor in rt.open_checkpoint(tmp_path).items()}
    for name, data in UNRELATED.items():
        (tmp_path / name).write_bytes(data)
    before = contents(tmp_path)
    with pytest.raises(rt.CheckpointError, match=r"already holds a checkpoint.*overwrite=True"):
        rt.save_checkpoint(tensors, tmp_path, max_shard_size=max_shard_size)
    assert contents(tmp_path) == before

    rt.save_checkpoint(tensors, tmp_path, max_shard_size=max_shard_size, overwrite=True)
    assert saved(tmp_path) == bits(weights(1))
    assert {name: data for name, data in contents(tmp_path).items() if name not in names} == UNRELATED


def test_stale_shards_and_a_damaged_index_go_and_other_weights_stay(tmp_path):
    others = ["consolidated.safetensors", "pytorch_model.bin"]
    for name in ["model.safetensors", INDEX, "model-00007-of-00009.safetensors", *others]:
        (tmp_path / name).write_bytes(b"old")
    rt.save_checkpoint(weights(), tmp_path, max_shard_size=48, overwrite=True)
    assert set(os.listdir(tmp_path)) == {*SHARDS, INDEX, *others}
    assert saved(tmp_path) == bits(weights())


@pytest.mark.parametrize("names", [["epoch1.pt", "epoch2.pt"], ["style.safetensors"]])
def test_weights_under_other_names_are_outranked_only_on_request_and_never_deleted(tmp_path, names):
    for name in names:
        (tmp_path / name).write_bytes(b"mine")
    with pytest.raises(rt.CheckpointError, match=names[0]):
        rt.save_checkpoint(weights(), tmp_path)
    rt.save_checkpoint(weights(), tmp_path, overwrite=True)
    assert set(os.listdir(tmp_path)) == {"model.safetensors", *names}
    assert saved(tmp_path) == bits(weights())


def test_an_index_cannot_have_other_files_deleted(tmp_path):
    (tmp_path / "out").mkdir()
    kept = [tmp_path / "outside.safetensors", tmp_path / "out" / "notes.txt"]
    for path in kept:
        path.touch()
    weight_map = {"a": "../outside.safetensors", "b": str(kept[0]), "c": "notes.txt"}
    (tmp_path / "out" / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    rt.save_checkpoint(weights(), tmp_path / "out", overwrite=True)
    assert all(path.exists() for path in kept)


@posix_only
@pytest.mark.parametrize("link", ["directory", "symbolic", "hard"])
def test_a_destination_that_links_to_the_source(tmp_path, link):
    source, out = tmp_path / "source", tmp_path / "out"
    rt.save_checkpoint(weights(), source, max_shard_size=48)
    if link == "directory":
        out.symlink_to(source)
    else:
        shutil.copytree(source, out, copy_function=os.symlink if link == "symbolic" else os.link)
    tensors = {name: tensor + 1 for name, tensor in rt.open_checkpoint(source).items()}
    with pytest.raises(rt.CheckpointError, match="already holds"):
        rt.save_checkpoint(tensors, out)
    rt.save_checkpoint(tensors, out, max_shard_size=48, overwrite=True)
    assert saved(out) == bits(weights(1))
    assert saved(source) == bits(weights(1 if link == "directory" else 0))


def test_an_extra_file_is_replaced_only_on_request(tmp_path):
    (tmp_path / "config.json").write_bytes(b"mine")
    with pytest.raises(rt.CheckpointError, match=r"config\.json exists, with other contents"):
        write_checkpoint(weights(), tmp_path, extra_files={"config.json": b"new"})
    write_checkpoint(weights(), tmp_path, extra_files={"config.json": b"mine"})
    write_checkpoint(weights(), tmp_path, extra_files={"config.json": b"new", "empty": b""}, overwrite=True)
    assert contents(tmp_path).items() >= {"config.json": b"new", "empty": b""}.items()


def test_a_directory_in_the_way_is_not_deleted(tmp_path):
    (tmp_path / "model.safetensors").mkdir()
    rt.save_checkpoint(weights(), tmp_path / "model.safetensors")
    with pytest.raises(rt.CheckpointError, match="is a directory"):
        rt.save_checkpoint(weights(1), tmp_path, overwrite=True)
    assert saved(tmp_path / "model.safetensors") == bits(weights())


def test_no_tensors_make_a_checkpoint_but_replace_none(tmp_path):
    rt.save_checkpoint({}, tmp_path)
    assert load_file(tmp_path / "model.safetensors") == {}
    rt.save_checkpoint(weights(), tmp_path, overwrite=True)
    with pytest.raises(rt.CheckpointError, match="no tensors"):
        rt.save_checkpoint({}, tmp_path, overwrite=True)
    assert saved(tmp_path) == bits(weights())


def test_a_muddled_checkpoint_is_still_one(tmp_path):
    (tmp_path / "llama-00001-of-00002.safetensors").write_bytes(b"mine")
    with pytest.raises(rt.CheckpointError, match="already holds a checkpoint"):
        rt.save_checkpoint(weights(), tmp_path)


@pytest.mark.parametrize("read", [lambda tensors: tensors, rt.load], ids=["symbolic", "real"])
@pytest.mark.parametrize("stem", ["adapter_model", "diffusion_pytorch_model", "diffusion_pytorch_model.fp16"])
@pytest.mark.parametrize("suffix, save", [("safetensors", save_file), ("bin", torch.save)])
def test_a_save_in_place_keeps_the_name_that_its_library_looks_for(tmp_path, read, stem, suffix, save):
    save(weights(), tmp_path / f"{stem}.{suffix}")
    rt.save_checkpoint(
        read({name: t + 1 for name, t in rt.open_checkpoint(tmp_path).items()}), tmp_path, overwrite=True
    )
    assert os.listdir(tmp_path) == [f"{stem}.safetensors"]
    assert bits(load_file(tmp_path / f"{stem}.safetensors")) == bits(weights(1))


def test_a_merged_model_does_not_replace_its_adapter(tmp_path):
    rt.save_checkpoint(weights(), tmp_path / "base")
    save_file({"delta": torch.ones(4)}, adapter := tmp_path / "adapter_model.safetensors")
    delta = rt.open_checkpoint(adapter)["delta"]
    rt.save_checkpoint(
        {n: t + delta for n, t in rt.open_checkpoint(tmp_path / "base").items()}, tmp_path, overwrite=True
    )
    assert saved(tmp_path) == bits(weights(1))
    assert load_file(adapter).keys() == {"delta"}


def test_a_save_in_place_of_one_shard_does_not_lose_the_others(tmp_path):
    rt.save_checkpoint(weights(), tmp_path, max_shard_size=48)
    before = contents(tmp_path)
    with pytest.raises(rt.CheckpointError, match="would lose 'b'"):
        rt.save_checkpoint(rt.open_checkpoint(tmp_path / SHARDS[0]), tmp_path, overwrite=True)
    assert contents(tmp_path) == before
    rt.save_checkpoint({"a": rt.open_checkpoint(tmp_path)["a"]}, tmp_path, overwrite=True)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_a_part_of_a_file_is_saved_beside_it(tmp_path):
    save_file(weights(), source := tmp_path / "pipeline.safetensors")
    rt.save_checkpoint({"a": rt.open_checkpoint(source)["a"]}, tmp_path, overwrite=True)
    assert bits(load_file(source)) == bits(weights())
    assert saved(tmp_path) == bits({"a": weights()["a"]})


def test_real_tensors_do_not_destroy_the_other_values_of_their_model(tmp_path):
    torch.save(weights() | {"step": 7}, tmp_path / "pytorch_model.bin")
    rt.save_checkpoint(weights(1), tmp_path, overwrite=True)
    assert saved(tmp_path) == bits(weights(1))
    assert torch.load(tmp_path / "pytorch_model.bin")["step"] == 7
