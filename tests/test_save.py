"""What `save_checkpoint` writes, refuses, replaces and leaves alone."""

import errno
import json
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import regiontensor as rt
from regiontensor.api.save import write_checkpoint
from regiontensor.formats.dtypes import NAMES
from regiontensor.io.output import OutputFile

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs links, modes or resource limits")

INDEX = "model.safetensors.index.json"
SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]


def weights(start=0):
    """Three tensors of 48 bytes."""
    return {name: torch.arange(12.0).reshape(3, 4) + start + 100 * number for number, name in enumerate("abc")}


def bits(tensors):
    return {
        name: (tensor.dtype, tensor.shape, tensor.reshape(-1).contiguous().view(torch.uint8).tolist())
        for name, tensor in tensors.items()
    }


def saved(directory):
    """The checkpoint as we read it, after checking that the safetensors package reads the same."""
    ours = bits(rt.load(rt.open_checkpoint(directory)))
    files = {"model.safetensors"}
    if (directory / INDEX).exists():
        files = set(json.loads((directory / INDEX).read_text())["weight_map"].values())
    assert ours == bits({name: tensor for file in files for name, tensor in load_file(directory / file).items()})
    return ours


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def convert(tensors):
    return {
        "copied": tensors["a"],
        "fused": torch.cat([tensors["b"], tensors["c"]], 1).t(),
        "cast": (tensors["a"] * 0.5).bfloat16(),
        "product": tensors["a"] @ tensors["b"].t(),
        "real": torch.arange(6).reshape(2, 3).t(),
        "parameter": torch.nn.Parameter(torch.ones(3)),
        "expanded": torch.tensor([1, 2], dtype=torch.int8).expand(3, 2),
        "scalar": tensors["c"][1, 2],
        "empty": tensors["c"][:0],
    }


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


@posix_only
@pytest.mark.parametrize("sync", [True, False])
def test_new_files_are_synced_before_old_ones_move(tmp_path, monkeypatch, sync):
    synced, synced_at_first_move = set(), []
    rename = os.rename

    def recording_rename(origin, destination):
        if Path(origin).parent == tmp_path and not synced_at_first_move:
            synced_at_first_move.extend(synced)
        rename(origin, destination)

    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "rename", recording_rename)
    rt.save_checkpoint(weights(), tmp_path, sync=False)
    assert not synced
    options = {"max_shard_size": 48, "overwrite": True, "sync": sync}
    write_checkpoint(weights(1), tmp_path, extra_files={"config.json": b"{}"}, **options)
    assert {path.stat().st_ino for path in tmp_path.iterdir()} <= set(synced_at_first_move)


def test_an_extra_file_is_replaced_only_on_request(tmp_path):
    (tmp_path / "config.json").write_bytes(b"mine")
    with pytest.raises(rt.CheckpointError, match=r"config\.json exists, with other contents"):
        write_checkpoint(weights(), tmp_path, extra_files={"config.json": b"new"})
    write_checkpoint(weights(), tmp_path, extra_files={"config.json": b"mine"})
    write_checkpoint(weights(), tmp_path, extra_files={"config.json": b"new", "empty": b""}, overwrite=True)
    assert contents(tmp_path).items() >= {"config.json": b"new", "empty": b""}.items()


@pytest.mark.parametrize("name", ["../config.json", "a/b", "", INDEX, "pytorch_model.bin"])
def test_extra_files_need_plain_names(tmp_path, name):
    with pytest.raises(ValueError, match="extra file"):
        write_checkpoint(weights(), tmp_path / "out", extra_files={name: b""})
    assert not os.listdir(tmp_path)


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
    with pytest.raises((rt.CheckpointError, TypeError), match="mistake'"):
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


def test_a_muddled_checkpoint_is_still_one(tmp_path):
    (tmp_path / "llama-00001-of-00002.safetensors").write_bytes(b"mine")
    with pytest.raises(rt.CheckpointError, match="already holds a checkpoint"):
        rt.save_checkpoint(weights(), tmp_path)


def test_a_source_replaced_since_opening_saves_nothing(tmp_path):
    rt.save_checkpoint(weights(), tmp_path / "source")
    tensors = rt.open_checkpoint(tmp_path / "source")
    rt.save_checkpoint(weights(1), tmp_path / "source", overwrite=True)
    with pytest.raises(rt.CheckpointError, match="was changed"):
        rt.save_checkpoint(tensors, tmp_path / "out")
    assert os.listdir(tmp_path) == ["source"]


@posix_only
@pytest.mark.parametrize("room", range(0, 600, 100))
def test_a_disk_that_fills_up_keeps_the_old_checkpoint(tmp_path, monkeypatch, room):
    rt.save_checkpoint(weights(), tmp_path)
    before, pwrite = contents(tmp_path), os.pwrite

    def take(count):
        nonlocal room
        count = min(count, room)
        if count <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        room -= count
        return count

    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, at: pwrite(descriptor, data[: take(len(data))], at))
    monkeypatch.setattr(os, "copy_file_range", lambda *_: take(0), raising=False)
    with pytest.raises(rt.CheckpointError, match=r"Cannot write .*No space left.*Free some space"):
        rt.save_checkpoint(rt.open_checkpoint(tmp_path), tmp_path, max_shard_size=48, overwrite=True)
    assert contents(tmp_path) == before


@posix_only
def test_a_file_that_cannot_fit_fails_before_any_data_moves(tmp_path):
    import resource

    tensors, calls = {"w": torch.ones(1).expand(2**29)}, []
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**30, limits[1]))
    try:
        with pytest.raises(rt.CheckpointError, match=r"model\.safetensors.*File too large"):
            rt.save_checkpoint(tensors, tmp_path / "out", progress=lambda *call: calls.append(call))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not calls
    assert not os.listdir(tmp_path)


def test_ctrl_c_keeps_the_old_checkpoint(tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    rt.save_checkpoint(weights(), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        rt.save_checkpoint(weights(1), tmp_path, overwrite=True, progress=interrupt)
    assert contents(tmp_path) == before


def test_writing_without_positional_writes_and_in_short_pieces(tmp_path, monkeypatch):
    write = os.write
    with monkeypatch.context() as patch:
        patch.delattr(os, "pwrite", raising=False)
        patch.setattr(os, "write", lambda descriptor, data: write(descriptor, data[:3]))
        output = OutputFile(str(tmp_path / "file"), 14, b"head", False, set())
        output.share = 8
        output.write(6, memoryview(b"\n1234567").cast("I"))
    assert (tmp_path / "file").read_bytes() == b"head\0\0\n1234567"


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


@posix_only
@pytest.mark.parametrize("shards", [1, 3, 300])
def test_each_file_is_opened_once_and_synced_before_the_commit(tmp_path, monkeypatch, shards):
    events, system_open, rename = [], os.open, os.rename

    def recording_open(path, flags, *rest, **keywords):
        if flags & os.O_WRONLY:
            events.append(Path(path).name)
        return system_open(path, flags, *rest, **keywords)

    def recording_sync(descriptor):
        status = os.fstat(descriptor)
        is_file = stat.S_ISREG(status.st_mode)
        events.append((status.st_ino, Path(f"/dev/fd/{descriptor}").read_bytes() if is_file else None))

    monkeypatch.setattr(os, "open", recording_open)
    monkeypatch.setattr(os, "fsync", recording_sync)
    monkeypatch.setattr(os, "rename", lambda *paths: (events.append("rename"), rename(*paths)))
    out, tensors = tmp_path / "new" / "out", {str(number): torch.randn(1024) for number in range(shards)}
    rt.save_checkpoint(tensors, out, max_shard_size=4096, buffer_size=4096, threads=2)
    first, last = events.index("rename"), len(events) - events[::-1].index("rename")
    for path in out.iterdir():
        assert events.count(path.name) == 1
        assert (path.stat().st_ino, path.read_bytes()) in events[:first]
    assert {(path.stat().st_ino, None) for path in (out, out.parent, tmp_path)} <= set(events[last:])


@posix_only
def test_more_unfinished_files_than_descriptors(tmp_path):
    import resource

    rt.save_checkpoint(weights(), tmp_path / "source")
    symbolic = rt.open_checkpoint(tmp_path / "source")

    def convert(tensors):
        return {f"{n}.{kind}": t for n in range(300) for kind, t in enumerate([tensors["a"], tensors["b"].cumsum(0)])}

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 200, limits[1]))
    try:
        rt.save_checkpoint(convert(symbolic), tmp_path / "out", max_shard_size=96, sync=False)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert saved(tmp_path / "out") == bits(convert(weights()))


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


def test_a_converted_adapter_is_named_as_one(tmp_path):
    save_file(weights(), tmp_path / "adapter_model.safetensors")
    rt.save_checkpoint(convert(rt.open_checkpoint(tmp_path)), tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["adapter_model.safetensors"]
