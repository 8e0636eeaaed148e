import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from stored import assert_holds, assert_refused, assert_same, numbered, write_index, write_shards

import regiontensor as rt
from regiontensor.formats import checkpoint as reading

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
STALE = {"weight": numbered(2, 2, start=100)}
SHARDS = {"weight": numbered(4, 4).to(torch.float8_e4m3fn)}, {"scale": numbered(4, 1, start=2)}


def add_strays(directory):
    for name in ("consolidated", "model.fp16", "model.fp16-00001-of-00001", "adapter_model"):
        save_file(STALE, directory / f"{name}.safetensors")
    write_index(directory, {"weight": "model.fp16.safetensors"}, "model.safetensors.index.fp16.json")
    torch.save(STALE, directory / "pytorch_model.bin")
    for name in ("training_args.bin", "._model.safetensors", f"._{FIRST}", f"._{INDEX}", "config.json", "vocab.txt"):
        (directory / name).write_bytes(b"\0\5\x16\7")
    (directory / "original").mkdir()


def test_the_index_decides(tmp_path):
    write_shards(tmp_path, STALE, {"old": numbered(1)}, {"older": numbered(1)})
    tensors = write_shards(tmp_path, *SHARDS)
    save_file({**SHARDS[1], **STALE, "unlisted": numbered(1)}, tmp_path / SECOND)
    tensors["unlisted"] = numbered(1)
    add_strays(tmp_path)
    assert_holds(tmp_path, tensors)
    assert_holds(tmp_path / INDEX, tensors)


def test_strays_beside_a_single_file(tmp_path):
    save_file(SHARDS[0], tmp_path / "model.safetensors")
    add_strays(tmp_path)
    assert_holds(tmp_path, SHARDS[0])


def test_strays_beside_a_whole_set_without_an_index(tmp_path):
    tensors = write_shards(tmp_path, *SHARDS, index=False)
    add_strays(tmp_path)
    assert_holds(tmp_path, tensors)


@pytest.mark.parametrize("stem", ["diffusion_pytorch_model", "consolidated", "adapter_model"])
def test_other_names_and_their_variants(tmp_path, stem):
    save_file(STALE, tmp_path / f"{stem}.fp16.safetensors")
    assert_holds(tmp_path, STALE)
    save_file(SHARDS[0], tmp_path / f"{stem}.safetensors")
    assert_holds(tmp_path, SHARDS[0])


def test_a_weight_and_its_scale_in_different_files(tmp_path):
    tensors = write_shards(tmp_path, *SHARDS)
    checkpoint = rt.open_checkpoint(tmp_path)
    scaled = checkpoint["weight"].float() * checkpoint["scale"]
    assert torch.equal(scaled.materialize(), tensors["weight"].float() * tensors["scale"])


def test_two_names_for_one_tensor_are_both_saved(tmp_path):
    save_file(STALE, tmp_path / "in.safetensors")
    weight = rt.open_checkpoint(tmp_path)["weight"]
    rt.save_checkpoint({"embedding": weight, "head": weight}, tmp_path / "out")
    assert_same(load_file(tmp_path / "out/model.safetensors"), dict.fromkeys(["embedding", "head"], STALE["weight"]))


def test_symbolic_links_of_the_hugging_face_cache(tmp_path):
    tensors = write_shards(tmp_path / "blobs", *SHARDS)
    (snapshot := tmp_path / "snapshots/main").mkdir(parents=True)
    for number, name in enumerate((FIRST, SECOND, INDEX)):
        os.rename(tmp_path / "blobs" / name, tmp_path / f"blobs/{number}")
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    assert_holds(snapshot, tensors)
    assert_holds(snapshot / INDEX, tensors)
    (tmp_path / "blobs/1").unlink()
    assert_refused(snapshot, SECOND, "does not exist")


def test_a_relative_path_survives_a_change_of_directory(tmp_path, monkeypatch):
    tensors = write_shards(tmp_path / "model", *SHARDS)
    monkeypatch.chdir(tmp_path)
    checkpoint = rt.open_checkpoint("model")
    monkeypatch.chdir("model")
    assert_same(rt.load(checkpoint), tensors)


def test_an_index_as_a_windows_editor_saves_it(tmp_path):
    tensors = write_shards(tmp_path, *SHARDS)
    (tmp_path / INDEX).write_text((tmp_path / INDEX).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_holds(tmp_path, tensors)


def test_missing_and_truncated_shards(tmp_path):
    write_shards(tmp_path, *SHARDS)
    os.truncate(tmp_path / SECOND, os.path.getsize(tmp_path / SECOND) - 1)
    assert_refused(tmp_path, SECOND, "truncated")
    (tmp_path / SECOND).unlink()
    assert_refused(tmp_path, SECOND, "does not exist")
    (tmp_path / INDEX).unlink()
    assert_refused(tmp_path, "no index", "1 of 2")


@pytest.mark.parametrize("target", ["../a.safetensors", "x/../../a.safetensors", "..\\a.safetensors", "C:a", "", None])
def test_an_index_that_points_outside(tmp_path, target):
    save_file(STALE, tmp_path / "a.safetensors")
    (tmp_path / "model").mkdir()
    write_index(tmp_path / "model", {"weight": str(tmp_path / "a.safetensors") if target is None else target})
    assert_refused(tmp_path / "model", INDEX, "outside its directory")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f'{{"weight_map": {{"absent": "{FIRST}"}}}}', "does not hold it"),
        (f'{{"weight_map": {{"weight": "{SECOND}", "weight": "{FIRST}"}}}}', "duplicate key 'weight'"),
        ('{"weight_map": {"weight": 1}}', "malformed"),
        ('{"weight_map": {"weight": "mod', "truncated"),
        ('{"model_type": "llama"}', 'no "weight_map"'),
        ("version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_malformed_indexes(tmp_path, text, cause):
    write_shards(tmp_path, *SHARDS)
    (tmp_path / INDEX).write_text(text)
    assert_refused(tmp_path, INDEX, cause)


def test_a_single_file_beside_an_index(tmp_path):
    tensors = write_shards(tmp_path, *SHARDS)
    save_file(STALE, tmp_path / "model.safetensors")
    assert_refused(tmp_path, f"model.safetensors and {INDEX}", "Pass the path")
    assert_holds(tmp_path / INDEX, tensors)
    assert_holds(tmp_path / "model.safetensors", STALE)


def test_unindexed_files_must_not_share_a_name(tmp_path):
    save_file(SHARDS[0], tmp_path / "a.safetensors")
    save_file(SHARDS[1], tmp_path / "b.safetensors")
    assert_holds(tmp_path, SHARDS[0] | SHARDS[1])
    save_file(STALE, tmp_path / "c.safetensors")
    assert_refused(tmp_path, "a.safetensors", "c.safetensors", "both hold 'weight'")
    assert_holds(tmp_path / "c.safetensors", STALE)


def test_two_unindexed_sets(tmp_path):
    write_shards(tmp_path, *SHARDS, index=False)
    write_shards(tmp_path, {"old": numbered(1)}, index=False)
    assert_refused(tmp_path, "several saves")


def test_an_interrupted_save(tmp_path):
    tensors = write_shards(tmp_path, *SHARDS)
    journal = tmp_path / ".regiontensor-save" / "journal.json"
    journal.parent.mkdir()
    journal.touch()
    assert_holds(tmp_path, tensors)
    (tmp_path / INDEX).unlink()
    assert_refused(tmp_path, "interrupted", "Rerun", "regiontensor.recover(")
    journal.unlink()  # with no journal, nothing has been moved
    assert_holds(tmp_path, tensors)
    for shard in tmp_path.glob("*.safetensors"):
        shard.unlink()
    assert_refused(tmp_path, "interrupted", "Rerun")


@pytest.mark.parametrize("step", ["read_index", "read_safetensors"])
@pytest.mark.parametrize("more", [{}, {"bias": numbered(1)}])
def test_a_save_while_opening_gives_no_mixture_and_no_part(tmp_path, monkeypatch, step, more):
    write_shards(tmp_path / "model", *SHARDS)
    new = write_shards(tmp_path / "new", STALE, {"scale": numbered(1), **more})
    read = getattr(reading, step)

    def read_then_replace(*arguments):
        result = read(*arguments)
        for path in (tmp_path / "new").iterdir():
            os.replace(path, tmp_path / "model" / path.name)
        return result

    monkeypatch.setattr(reading, step, read_then_replace)
    if step == "read_index" and not more:
        assert_holds(tmp_path / "model", new)
    else:
        with pytest.raises(rt.CheckpointError, match="was changed"):
            rt.load(rt.open_checkpoint(tmp_path / "model"))


def test_a_variant_does_not_outrank_the_weights_in_the_older_format(tmp_path):
    save_file(STALE, tmp_path / "diffusion_pytorch_model.fp16.safetensors")
    torch.save(SHARDS[1], tmp_path / "diffusion_pytorch_model.bin")
    assert_holds(tmp_path, SHARDS[1])


def test_a_url_that_went_through_pathlib_is_not_quoted():
    with pytest.raises(rt.CheckpointError, match="lost a slash") as caught:
        rt.open_checkpoint(Path("http://alice:hunter2@127.0.0.1/model?signature=sesame"))
    assert not any(word in str(caught.value) for word in ("hunter2", "sesame"))


def test_paths_that_hold_no_checkpoint(tmp_path):
    (tmp_path / "unet").mkdir()
    assert_refused(tmp_path, "no checkpoint", "such as unet")
    assert_refused(tmp_path / "absent", "absent", "does not exist")


def test_companion_files(tmp_path):
    write_shards(tmp_path, *SHARDS)
    add_strays(tmp_path)
    for path in (tmp_path, tmp_path / INDEX):
        assert [file.base_name for file in reading.companion_files(path)] == ["config.json", "vocab.txt"]
    assert reading.companion_files(tmp_path / FIRST) == []


def test_local_safetensors_need_no_other_machinery(tmp_path):
    write_shards(tmp_path, *SHARDS)
    program = "import sys, regiontensor; regiontensor.open_checkpoint(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).split()
    assert not {"fsspec", "aiohttp", "regiontensor.formats.pickles", "torch.distributed.checkpoint"} & set(modules)


def test_a_bare_hub_name_says_how_to_write_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_refused("google/flan-t5-small", "does not exist", "hf://google/flan-t5-small")


def test_a_shard_that_the_index_leaves_out_belongs_to_its_set(tmp_path):
    tensors = write_shards(tmp_path, *SHARDS)
    write_index(tmp_path, {"weight": FIRST})
    assert_holds(tmp_path, tensors)
    assert_holds(tmp_path / INDEX, tensors)


def test_an_index_that_names_the_wrong_shard(tmp_path):
    tensors = write_shards(tmp_path, *SHARDS)
    write_index(tmp_path, {"weight": SECOND, "scale": FIRST})
    assert_holds(tmp_path, tensors)


def test_unlisted_copies_must_agree(tmp_path):
    shards = [{**shard, "same": numbered(3), "other": numbered(3, start=start)} for start, shard in enumerate(SHARDS)]
    write_shards(tmp_path, *shards)
    write_index(tmp_path, {"weight": FIRST, "scale": SECOND})
    tensors = rt.open_checkpoint(tmp_path)
    assert tensors["same"].tolist() == [0, 1, 2]
    with pytest.raises(rt.CheckpointError, match=f"'other' is in {FIRST} and in {SECOND} with different values"):
        tensors["other"].materialize()


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model", "other"])
@pytest.mark.parametrize(
    "form", ["{}-0000{}-of-00002.fp16.safetensors", "{}.fp16-0000{}-of-00002.safetensors", "{}_{}_of_2.bf16.bin"]
)
def test_half_of_a_variant_is_refused(tmp_path, stem, form):
    save_file(SHARDS[0], tmp_path / form.format(stem, 1))
    assert_refused(tmp_path, "1 of 2")
    save_file(SHARDS[1], tmp_path / form.format(stem, 2))
    assert_holds(tmp_path, SHARDS[0] | SHARDS[1])


@pytest.mark.parametrize("index", ["model.safetensors.index.fp16.json", "model.safetensors.fp16.index.json"])
def test_the_index_of_a_variant(tmp_path, index):
    save_file(SHARDS[0], tmp_path / "model.fp16-00001-of-00002.safetensors")
    save_file(SHARDS[0] | SHARDS[1], tmp_path / "model.fp16-00002-of-00002.safetensors")
    write_index(tmp_path, {"weight": "model.fp16-00001-of-00002.safetensors"}, index)
    assert_holds(tmp_path, SHARDS[0] | SHARDS[1])


@pytest.mark.parametrize("name", ["model.fp16", "diffusion_pytorch_model.non_ema", "adapter_model", "model.mine"])
def test_a_standard_name_does_not_lose_to_a_file_beside_it(tmp_path, name):
    save_file(SHARDS[0], tmp_path / f"{name}.safetensors")
    save_file(SHARDS[1], tmp_path / "learned_embeds.safetensors")
    assert_holds(tmp_path, SHARDS[0])


def test_a_file_is_a_variant_only_of_its_twin(tmp_path):
    save_file(SHARDS[0], tmp_path / "unet.fp16.safetensors")
    save_file(SHARDS[1], tmp_path / "vae.safetensors")
    save_file(STALE, tmp_path / "vae.fp16.safetensors")
    assert_holds(tmp_path, SHARDS[0] | SHARDS[1])


def test_a_single_file_beside_an_index_that_is_no_rival(tmp_path):
    save_file(SHARDS[0], tmp_path / "model.safetensors")
    write_index(tmp_path, {"weight": "model.safetensors"})
    assert_holds(tmp_path, SHARDS[0])
    write_index(tmp_path, {"weight": FIRST, "old": SECOND})  # whose shards are gone
    assert_holds(tmp_path, SHARDS[0])
    save_file(SHARDS[1], tmp_path / "mtp.safetensors")
    write_index(tmp_path, {"weight": "model.safetensors", "scale": "mtp.safetensors"})
    assert_holds(tmp_path, SHARDS[0] | SHARDS[1])


@pytest.mark.parametrize("numbers, is_whole", [("01", True), ("012", True), ("02", False), ("0", False)])
def test_shards_numbered_from_zero(tmp_path, numbers, is_whole):
    for number in numbers:
        save_file({number: numbered(1)}, tmp_path / f"model-0000{number}-of-00002.safetensors")
    if is_whole:
        assert_holds(tmp_path, dict.fromkeys(numbers, numbered(1)))
    else:
        assert_refused(tmp_path, "shards are missing")


def test_the_config_may_name_the_weights(tmp_path):
    save_file(STALE, tmp_path / "model.safetensors")
    save_file(SHARDS[0], tmp_path / "tuned.safetensors")
    (tmp_path / "config.json").write_text('{"transformers_weights": "tuned.safetensors"}')
    assert_holds(tmp_path, SHARDS[0])
    (tmp_path / "config.json").write_text('{"transformers_weights": "gone.safetensors"}')
    assert_holds(tmp_path, STALE)
    (tmp_path / "config.json").write_text('{"transformers_weights": "tuned.safetensors",}')
    assert_refused(tmp_path, "config.json is damaged")


def test_the_metadata_of_all_shards_is_kept(tmp_path):
    write_shards(tmp_path, *SHARDS)
    save_file(SHARDS[0], tmp_path / FIRST, {"alpha": "8", "part": "1"})
    save_file(SHARDS[1], tmp_path / SECOND, {"alpha": "8", "part": "2", "rank": "4"})
    tensors = rt.open_checkpoint(tmp_path)
    assert isinstance(tensors, dict)
    assert tensors.metadata == {"alpha": "8", "part": "1", f"{SECOND}:part": "2", "rank": "4"}
    torch.save(tensors, tmp_path / "copy.pt")
    assert_same(torch.load(tmp_path / "copy.pt"), SHARDS[0] | SHARDS[1])


@pytest.mark.parametrize("fault", [AttributeError, ValueError, KeyError, MemoryError])
@pytest.mark.parametrize("save", [save_file, torch.save])
def test_a_fault_of_ours_is_not_blamed_on_the_file(tmp_path, monkeypatch, save, fault):
    save({"weight" * 100: numbered(3)}, tmp_path / "model.bin")
    preadv = os.preadv

    def failing(descriptor, buffers, position):
        if position:
            raise fault("ours")
        return preadv(descriptor, buffers, position)

    monkeypatch.setattr(os, "preadv", failing)
    with pytest.raises(fault, match="ours"):
        rt.open_checkpoint(tmp_path)


def test_an_index_that_leaves_out_shard_zero(tmp_path):
    tensors = write_shards(tmp_path, *SHARDS)
    save_file({"first": numbered(1)}, tmp_path / "model-00000-of-00002.safetensors")
    assert_holds(tmp_path, tensors | {"first": numbered(1)})


@pytest.mark.parametrize("name", ["model.pt", "pytorch_model-00001-of-00001.bin", "weights/w.safetensors"])
def test_the_model_does_not_lose_to_a_head_in_a_better_format(tmp_path, name):
    (tmp_path / "weights").mkdir()
    save_file(SHARDS[0], tmp_path / name)
    save_file(SHARDS[1], tmp_path / "value_head.safetensors")
    (tmp_path / "config.json").write_text('{"transformers_weights": "weights/w.safetensors"}')
    assert_holds(tmp_path, SHARDS[0])
