"""What `save_checkpoint` writes, and what it refuses to write."""

import os
import stat
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from saved import INDEX, SHARDS, bits, contents, convert, posix_only, saved, weights

import regiontensor as rt
from regiontensor.api.save import write_checkpoint
from regiontensor.formats.dtypes import NAMES


@pytest.mark.parametrize("max_shard_size", ["5GB", 50])
def test_a_conversion_saves_what_eager_computes(tmp_path, max_shard_size):
    rt.save_checkpoint(weights(), tmp_path / "source")
    rt.save_checkpoint(
        convert(rt.open_checkpoint(tmp_path / "source")), tmp_path / "out", max_shard_size=max_shard_size
    )
    assert saved(tmp_path / "out") == bits(convert(weights()))


def test_every_dtype_is_read_and_written_back(tmp_path):
    data = torch.arange(48, dtype=torch.uint8).reshape(3, 16)
    tensors = {name: (data % 2 if name == "BOOL" else data.clone()).view(dtype) for dtype, name in NAMES.items()}
    assert {"F4", "F8_E8M0"} <= tensors.keys()
    save_file(tensors, tmp_path / "source.safetensors")
    rt.save_checkpoint(rt.open_checkpoint(tmp_path / "source.safetensors"), tmp_path / "symbolic")
    rt.save_checkpoint(tensors, tmp_path / "real")
    assert saved(tmp_path / "symbolic") == saved(tmp_path / "real") == bits(tensors)


def test_two_names_for_one_tensor_are_both_saved(tmp_path):
    rt.save_checkpoint(weights(), tmp_path / "source")
    symbolic, real = rt.open_checkpoint(tmp_path / "source")["a"], weights()["a"]
    rt.save_checkpoint({"p": symbolic, "q": symbolic, "r": real, "s": real}, tmp_path / "out")
    assert saved(tmp_path / "out") == bits(dict.fromkeys("pqrs", real))


@pytest.mark.parametrize("max_shard_size", ["5GB", "2KB"])
def test_transformers_loads_what_we_save(tmp_path, max_shard_size):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=8, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    tensors = transformers.LlamaForCausalLM(config).state_dict()
    extra_files = {"config.json": config.to_json_string().encode()}
    write_checkpoint(tensors, tmp_path, extra_files=extra_files, max_shard_size=max_shard_size)
    assert bits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()) == bits(tensors)


def test_the_same_input_gives_the_same_bytes(tmp_path):
    rt.save_checkpoint(weights(), tmp_path / "source")
    symbolic = convert(rt.open_checkpoint(tmp_path / "source"))
    rt.save_checkpoint(symbolic, tmp_path / "first", max_shard_size=100)
    rt.save_checkpoint(symbolic, tmp_path / "second", max_shard_size=100, threads=1, buffer_size=4096)
    rt.save_checkpoint(convert(weights()), tmp_path / "eager", max_shard_size=100)
    assert contents(tmp_path / "first") == contents(tmp_path / "second") == contents(tmp_path / "eager")


def test_progress_reaches_the_size_of_the_data(tmp_path):
    calls = []
    rt.save_checkpoint(weights(), tmp_path, progress=lambda *call: calls.append(call))
    assert calls[-1] == (144, 144)


@posix_only
@pytest.mark.parametrize("umask", [0o022, 0o077, 0o002])
def test_modes_follow_the_umask(tmp_path, umask):
    previous = os.umask(umask)
    try:
        write_checkpoint(weights(), tmp_path / "a" / "out", extra_files={"config.json": b"{}"}, max_shard_size=48)
    finally:
        os.umask(previous)
    assert stat.S_IMODE((tmp_path / "a" / "out").stat().st_mode) == 0o777 & ~umask
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "a" / "out").iterdir()} == {0o666 & ~umask}


@pytest.mark.parametrize("name", ["../config.json", "a/b", "", INDEX, "pytorch_model.bin"])
def test_extra_files_need_plain_names(tmp_path, name):
    with pytest.raises(ValueError, match="extra file"):
        write_checkpoint(weights(), tmp_path / "out", extra_files={name: b""})
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, dtype=torch.complex128),
        lambda: torch.ones(2, device="meta"),
        lambda: rt.RegionTensor.leaf("mistake", (2,), torch.float32),
        lambda: {"nested": torch.ones(2)},
    ],
    ids=["complex128", "meta", "no file", "not a tensor"],
)
def test_a_mistake_is_named_and_leaves_nothing(tmp_path, make):
    with pytest.raises((rt.CheckpointError, rt.UnsupportedRegionOp, TypeError), match="mistake'"):
        rt.save_checkpoint(weights() | {"mistake": make()}, tmp_path / "out")
    assert not os.listdir(tmp_path)


def test_a_destination_must_be_a_local_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").write_bytes(b"mine")
    for destination in ["file", "file/out", "", "memory://out", Path("memory://out"), "new.safetensors"]:
        with pytest.raises(rt.CheckpointError, match=r"Cannot write .*file|mounted file system|a slash|names a file"):
            rt.save_checkpoint(weights(), destination, overwrite=True)
    assert contents(tmp_path) == {"file": b"mine"}


def test_a_module_in_place_of_its_tensors(tmp_path):
    for action in (rt.load, lambda module: rt.save_checkpoint(module, tmp_path)):
        with pytest.raises(TypeError, match=r"not a Linear. Pass its `state_dict\(\)`"):
            action(torch.nn.Linear(1, 1))


def test_a_source_replaced_since_opening_saves_nothing(tmp_path):
    rt.save_checkpoint(weights(), tmp_path / "source")
    tensors = rt.open_checkpoint(tmp_path / "source")
    rt.save_checkpoint(weights(1), tmp_path / "source", overwrite=True)
    with pytest.raises(rt.CheckpointError, match="was changed"):
        rt.save_checkpoint(tensors, tmp_path / "out")
    assert os.listdir(tmp_path) == ["source"]


def test_metadata_is_saved_in_each_shard_and_kept_in_place(tmp_path):
    metadata = {"alpha": "8", 'é "\n': "😀"}
    rt.save_checkpoint(weights(), tmp_path, metadata=metadata, max_shard_size=48)
    for name in SHARDS:
        with safe_open(tmp_path / name, "pt") as file:
            assert file.metadata() == metadata | {"format": "pt"}
    rt.save_checkpoint(convert(rt.open_checkpoint(tmp_path)), tmp_path, overwrite=True)
    assert rt.open_checkpoint(tmp_path).metadata == metadata | {"format": "pt"}
    rt.save_checkpoint(rt.open_checkpoint(tmp_path), tmp_path, overwrite=True, metadata={"format": "mlx"})
    assert rt.open_checkpoint(tmp_path).metadata == {"format": "mlx"}
    rt.save_checkpoint(weights(), tmp_path, overwrite=True)  # other weights, of which it may not be true
    assert rt.open_checkpoint(tmp_path).metadata == {"format": "pt"}
    rt.save_checkpoint(weights(), tmp_path, overwrite=True, metadata={"alpha": "4"})
    rt.save_checkpoint(rt.load(rt.open_checkpoint(tmp_path)), tmp_path, overwrite=True)
    rt.save_checkpoint(rt.open_checkpoint(tmp_path), tmp_path / "copy")
    mine, other = rt.open_checkpoint(tmp_path), rt.open_checkpoint(tmp_path / "copy")
    rt.save_checkpoint({name: mine[name] + other[name] for name in mine}, tmp_path, overwrite=True)
    assert other.metadata == rt.open_checkpoint(tmp_path).metadata == {"alpha": "4", "format": "pt"}
    with pytest.raises(rt.CheckpointError, match="metadata 'rank'"):
        rt.save_checkpoint(weights(), tmp_path, overwrite=True, metadata={"rank": 4})


def test_a_converted_adapter_is_named_as_one(tmp_path):
    save_file(weights(), tmp_path / "adapter_model.safetensors")
    rt.save_checkpoint(convert(rt.open_checkpoint(tmp_path)), tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["adapter_model.safetensors"]
