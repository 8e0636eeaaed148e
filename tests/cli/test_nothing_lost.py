"""`convert` carries over or names all that a source holds, and `--dtype` damages nothing."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from stored import assert_holds, assert_same, numbered, write_index

import regiontensor as rt

SECOND = "model-00002-of-00002.safetensors"
DRAFT = {"draft.proj": numbered(2, 2)}


@pytest.mark.parametrize("destination", ["out", "in --overwrite"])
def test_a_tensor_that_the_index_leaves_out(run, model, destination):
    assert run("convert in before").status == 0
    save_file(load_file(f"in/{SECOND}") | DRAFT, "new")
    os.replace("new", f"in/{SECOND}")
    assert "only in A  draft.proj" in run("diff in before").out
    assert run(f"convert in {destination}").status == 0
    assert_holds(destination.split()[0], model | DRAFT)


def test_further_weights_are_copied_and_copies_of_the_model_are_named(run, model):
    further = [
        "model-00001-of-00001.safetensors",
        "model.head.safetensors",
        "mtp.safetensors",
        "value_head.pt",
        "voices.bin",
    ]
    copies = ["consolidated.safetensors", "last.ckpt", "model.fp16.safetensors", "model.onnx", "optimizer.pt"]
    save_file({"other": numbered(1)}, f"in/{further[0]}")
    save_file(DRAFT | {"layers.0.q": model["layers.0.q"]}, "in/mtp.safetensors")
    torch.save(DRAFT, "in/value_head.pt")
    save_file(DRAFT, "in/model.head.safetensors")
    Path("in/voices.bin").write_bytes(b"no tensors")
    save_file({f"renamed.{number}": tensor for number, tensor in enumerate(model.values())}, f"in/{copies[0]}")
    torch.save({"state_dict": model, "step": 1}, "in/last.ckpt")
    save_file(model, "in/model.fp16.safetensors")
    Path("in/model.onnx").touch()
    torch.save(DRAFT, "in/optimizer.pt")
    out = run("convert in out").out
    assert f"Copied, not converted: {', '.join(further)}\n" in out
    assert f"trainer's state: {', '.join(copies)}\n" in out
    assert set(os.listdir("out")) == {"config.json", "tokenizer.model", "model.safetensors", *further}
    assert all(Path("out", name).read_bytes() == Path("in", name).read_bytes() for name in further)
    assert_holds("out", model)
    assert run("convert in out --overwrite").status == 0
    assert f"Left as they were: {', '.join(sorted(further + copies))}\n" in run("convert in in --overwrite").out
    assert set(os.listdir("in")) == {*os.listdir("out"), *copies}


def test_one_file_of_a_directory_in_place(run, model):
    save_file(DRAFT, "in/mtp.safetensors")
    torch.save(DRAFT, "in/head.pt")
    for name in SECOND, "head.pt":
        run(f"convert in/{name} in --overwrite").assert_error("would lose")
    assert run("convert in/mtp.safetensors in --overwrite --dtype float64").status == 0
    assert_holds("in", model)
    assert json.loads(Path("in/config.json").read_text())["torch_dtype"] == "float32"
    assert_holds("in/mtp.safetensors", {"draft.proj": DRAFT["draft.proj"].double()})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("form", ["bin", "dcp"])
def test_values_that_are_not_tensors_are_named_and_their_files_stay(run, form):
    Path("in").mkdir()
    state = DRAFT | {"step": 7}
    torch.save(state, "in/pytorch_model.bin") if form == "bin" else dcp.save(state, checkpoint_id="in", no_dist=True)
    before = set(os.listdir("in"))
    assert "1 stored value not compared, as no tensor:\n  step\n" in run("diff in in").out
    for command in "inspect in", "convert in out", "convert in in --overwrite":
        assert run(command).out.endswith("1 stored value left out, as no tensor:\n  step\n")
    assert set(os.listdir("in")) == before | {"model.safetensors"}
    assert_holds("in", DRAFT)


def test_numpy_arrays(run):
    for name, start in ("a.pth", 0), ("b.pth", 1):
        torch.save({"w": torch.ones(2), "mean": np.arange(start, start + 3.0)}, name)
    assert run("diff a.pth b.pth").out.startswith("values     mean: 3 of 3")
    assert run("convert a.pth out").status == run("diff a.pth out").status == 0
    assert load_file("out/model.safetensors")["mean"].tolist() == [0, 1, 2]


def test_metadata_is_carried_shown_and_compared(run):
    save_file(DRAFT, "a.safetensors", {"alpha": "8", "note": "\x1b[2J" + "x" * 200})
    assert run("convert a.safetensors out --dtype float32").status == run("diff a.safetensors out").status == 0
    out = run("inspect out").out
    assert "Metadata:\n  alpha: 8\n" in out and "\x1b" not in out and out.endswith("x'...\n")
    assert json.loads(run("inspect out --json").out)["metadata"] == rt.open_checkpoint("out").metadata
    assert run("convert out out --overwrite", "def convert(t): t.metadata['alpha'] = '16'; return dict(t)").status == 0
    expected = "metadata   alpha: '8' and '16'\nDifferent: 0 of 1 tensor, and 1 key of the metadata\n"
    assert run("diff a.safetensors out") == (1, expected, "")


def test_the_ranks_that_were_found_are_counted(run):
    Path("in").mkdir()
    for rank in range(3):
        offsets = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [rank]}})}
        save_file({"w": torch.ones(1)}, f"in/shard-0000{rank + 1}-model-00001-of-00001.safetensors", offsets)
    for command in "inspect in", "convert in out":
        assert "files of 3 ranks. Whole shapes are not recorded" in run(command).out
    assert os.listdir("out") == ["model.safetensors"]


@pytest.mark.parametrize(
    "source, name, expected",
    [
        ("in/adapter_model.bin", "adapter_model.bin", "adapter_model.safetensors"),
        ("in", "pytorch_model.fp16.bin", "model.fp16.safetensors"),
        ("in", "consolidated.safetensors", "consolidated.safetensors"),
        ("in/tuned.safetensors", "tuned.safetensors", "model.safetensors"),
        ("in", "epoch3.pt", "model.safetensors"),
    ],
)
def test_names_follow_the_source(run, source, name, expected):
    Path("in").mkdir()
    save_file(DRAFT, f"in/{name}")
    assert run(f"convert {source} out").status == 0
    assert os.listdir("out") == [expected]


def test_an_adapter_does_not_replace_a_model(run, model):
    save_file(DRAFT, "adapter_model.safetensors")
    run("convert adapter_model.safetensors in --overwrite").assert_error("opened through model.safetensors.index.json")
    assert_holds("in", model)


@pytest.mark.parametrize("name", ["consolidated.safetensors", "adapter_model.safetensors"])
def test_another_model_does_not_take_the_name_of_its_source(run, model, name):
    Path("own").mkdir()
    save_file(DRAFT, f"own/{name}")
    function = """
import regiontensor as rt
def convert(t): return {n: x + t["draft.proj"][0, 0].long() for n, x in rt.open_checkpoint("in").items()}
"""
    assert run("convert own own --overwrite", function).status == 0
    assert_same(load_file("own/model.safetensors"), model)
    assert_same(load_file(f"own/{name}"), DRAFT)


def test_a_variant_that_names_the_dtype_goes_with_it(run):
    Path("in").mkdir()
    save_file({"w": torch.ones(2).half()}, "in/model.fp16.safetensors")
    assert run("convert in out --dtype float32").status == 0
    assert os.listdir("out") == ["model.safetensors"]


@pytest.mark.parametrize("name", ["pytorch_model.bin", "epoch3.pt"])
def test_a_rerun_does_not_convert_twice_when_the_source_stays(run, monkeypatch, name):
    Path("in").mkdir()
    torch.save(DRAFT | {"step": 1}, f"in/{name}")
    function, rename = "def convert(t): return {n: 2 * x for n, x in t.items()}", os.rename

    def interrupted(origin, destination):
        rename(origin, destination)
        if Path(destination).name == "model.safetensors":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", interrupted)
        assert run("convert in in --overwrite", function).status == 130
    run("convert in in --overwrite", function).assert_error("a second time")
    assert sorted(os.listdir("in")) == sorted([name, "model.safetensors"])
    assert_holds("in", {"draft.proj": 2 * DRAFT["draft.proj"]})


@pytest.mark.parametrize(
    "others, function",
    [
        ({"a.qweight": torch.ones(8, 8).int()}, "t['a.qweight'] = t.pop('a.qweight').half(); return t"),
        ({"w": torch.ones(8, 8).half(), "state": torch.ones(99)}, "del t['state']; return t"),
        ({"w": torch.ones(8, 8).half(), "optimizer.w": torch.ones(99)}, "return t"),
        ({"w": torch.ones(8, 8).half()}, "t['bias'] = t.pop('gate').materialize(); return t"),
    ],
)
def test_the_bulk_is_that_of_the_model(run, others, function):
    rt.save_checkpoint(others | {"gate": (bias := 7 + torch.arange(4) / 1000)}, "in")
    assert run("convert in out --dtype bfloat16", f"def convert(t): {function}").status == 0
    saved = load_file("out/model.safetensors")
    assert torch.equal(saved.get("gate", saved.get("bias")), bias)


@pytest.mark.parametrize("destination", ["out", "in --overwrite"])
def test_a_function_changes_companion_files(run, model, destination):
    function = """
def convert(tensors, companion_files):
    companion_files["template.jinja"] = companion_files.pop("tokenizer.model") + b"!"
    return tensors
"""
    assert "Updated template.jinja\n" in run(f"convert in {destination}", function).out
    out = Path(destination.split()[0])
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors", "template.jinja"]
    assert (out / "template.jinja").read_bytes() == b"\xff\0tokens!"
    function = "def convert(t, companion_files): companion_files['../a'] = b''; return t"
    run("convert in other", function).assert_error("'../a'")


def test_no_sync(run, model, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    assert run("convert in scratch --no-sync").status == 0 and not synced
    assert run("convert in out").status == 0 and synced


@pytest.mark.parametrize("destination", ["out", "in --overwrite"])
@pytest.mark.parametrize(
    "stored, value, dtype",
    [
        (torch.float32, 1e5, "float16"),
        (torch.float32, 65520.0, "float16"),
        (torch.bfloat16, -1e5, "float16"),
        (torch.float32, torch.finfo(torch.float32).min, "bfloat16"),
        (torch.float64, 1e300, "float32"),
    ],
)
def test_a_finite_value_never_becomes_infinite(run, destination, stored, value, dtype):
    tensors = {"fine": torch.ones(9, dtype=stored), "large": torch.tensor([float("nan"), 1, value], dtype=stored)}
    rt.save_checkpoint(tensors, "in")
    run(f"convert in {destination} --dtype {dtype}").assert_error("'large'", "infinity")
    assert os.listdir() == ["in"]
    assert_holds("in", tensors)
    assert run("convert in out", f"def convert(t): return {{'w': t['large'].to(torch.{dtype})}}").status == 0
    assert load_file("out/model.safetensors")["w"][2].isinf()


def test_a_new_tensor_is_not_stored_wider(run):
    rt.save_checkpoint({"w": torch.ones(9).half()}, "in")
    assert run("convert in out --dtype bf16", "def convert(t): return t | {'bias': torch.zeros(2)}").status == 0
    assert_holds("out", {"w": torch.ones(9).bfloat16(), "bias": torch.zeros(2).bfloat16()})


def test_values_that_fit_or_were_not_finite_are_cast(run):
    tensors = {"w": torch.tensor([[65519.0, float("-inf")], [float("nan"), -0.0]]), "scalar": torch.tensor(2.0)}
    rt.save_checkpoint(tensors, "in")
    assert run("convert in out --dtype float16", "def convert(t): return t | {'w': t['w'].T}").status == 0
    assert_holds("out", {"w": tensors["w"].T.half(), "scalar": tensors["scalar"].half()})


def test_only_stored_values_count_as_overflow_when_a_table_dequantises(run):
    codes = torch.ones(1 << 13).to(torch.float8_e4m3fn)
    rt.save_checkpoint({"w": codes}, "in")
    function = "def convert(t): return {'w': t['w'].float() * %d}"
    assert run("convert in out --dtype float16", function % 1000).status == 0
    assert_holds("out", {"w": (codes.float() * 1000).half()})
    run("convert in other --dtype float16", function % 70000).assert_error("'w'")


@pytest.mark.parametrize("function", [None, "def convert(t): return {n: x.float() for n, x in t.items()}"])
@pytest.mark.parametrize("dtype, is_kept", [("bfloat16", True), ("float16", True), ("float64", False)])
def test_what_is_stored_wider_than_the_bulk_keeps_its_dtype(run, function, dtype, is_kept):
    tensors = {"w": torch.randn(8, 8).bfloat16(), "router.bias": 7 + torch.arange(4) / 1000}
    rt.save_checkpoint(tensors, "in")
    out = run(f"convert in out --dtype {dtype}", function).out
    assert ("1 tensor stored wider than the rest, so not cast:\n  router.bias\n" in out) == is_kept
    expected = {name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()}
    assert_same(
        load_file("out/model.safetensors"), expected | ({"router.bias": tensors["router.bias"]} if is_kept else {})
    )


@pytest.mark.parametrize("left, is_plain", [({}, True), ({"b.w4": torch.uint8, "b.scales": torch.float32}, False)])
def test_dequantising_leaves_no_word_of_quantisation(run, left, is_plain):
    dtypes = {"a.weight": torch.uint32, "a.scales": torch.float32, "position_ids": torch.int32, "mask": torch.uint8}
    dtypes["logit_scale"] = torch.float32
    rt.save_checkpoint({name: torch.ones(2, 2).to(dtype) for name, dtype in (dtypes | left).items()}, "in")
    settings, codec = {"bits": 4, "group_size": 64}, {"codec": {"quantization": {"levels": 8}}}
    config = {"quantization": settings, "quantization_config": settings, "text_config": {"quantization": settings}}
    Path("in/config.json").write_text(json.dumps(config | codec))
    function = "def convert(t): t['a.weight'] = t['a.weight'].float() * t.pop('a.scales'); return t"
    assert run("convert in out", function).status == 0
    assert json.loads(Path("out/config.json").read_text()) == ({"text_config": {}} if is_plain else config) | codec


@pytest.mark.parametrize("destination", ["out", "in --overwrite"])
def test_the_config_names_the_new_weights(run, destination):
    Path("in").mkdir()
    save_file(DRAFT, "in/part.safetensors")
    write_index(Path("in"), {"draft.proj": "part.safetensors"}, "tuned.safetensors.index.json")
    Path("in/config.json").write_text('{"transformers_weights": "tuned.safetensors.index.json"}')
    assert "Updated config.json" in run(f"convert in {destination}").out
    out = Path(destination.split()[0])
    assert json.loads((out / "config.json").read_text()) == {"transformers_weights": "tuned.safetensors"}
    assert sorted(os.listdir(out)) == ["config.json", "tuned.safetensors"]


def test_a_function_may_leave_out_what_cannot_be_read(run):
    torch.save({"sparse": torch.ones(2).to_sparse(), **DRAFT}, "in.pt")
    for command in "convert in.pt out", "convert in.pt out --dtype float16", "diff in.pt in.pt":
        run(command).assert_error("'sparse'", "not a plain dense tensor")
    assert run("convert in.pt out --dtype float64", "def convert(t): del t['sparse']; return t").out.endswith(
        "sparse\n"
    )
    assert_holds("out", {"draft.proj": DRAFT["draft.proj"].double()})
