"""`regiontensor convert`, and the handling of the user's function that `plan` shares."""

import codecs
import io
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from stored import assert_holds, assert_same

import regiontensor as rt
from regiontensor.io import commit

FUSE = """
def convert(tensors):
    return {f"layers.{n}.qk": torch.cat([tensors[f"layers.{n}.q"], tensors[f"layers.{n}.k"]]).T for n in range(2)}
"""
ADD_ONE = "def convert(tensors): return {name: tensor + 1 for name, tensor in tensors.items()}"


def config(directory="out"):
    return json.loads(Path(directory, "config.json").read_bytes())


def test_a_function_converts_and_the_summary_names_what_it_left(run, model):
    status, out, err = run("convert in out", FUSE)
    expected = {f"layers.{n}.qk": torch.cat([model[f"layers.{n}.q"], model[f"layers.{n}.k"]]).T for n in range(2)}
    assert_same(load_file("out/model.safetensors"), expected)
    assert (status, err) == (0, "")
    assert out.startswith("Wrote 2 tensors, 512 B, to out in ")
    assert out.endswith("config.json, tokenizer.model\n3 source tensors unused:\n  layers.2.k\n  layers.2.q\n  steps\n")


def test_a_tensor_that_is_overwritten_counts_as_unused(run, model):
    out = run("convert in out", "def convert(tensors): tensors['steps'].zero_(); return tensors").out
    assert out.endswith("1 source tensor unused:\n  steps\n")


def test_resharding_carries_companions_as_they_are(run, model):
    for name, size in ("64.tflite", 1), ("training_args.bin", 1), ("data.tar", 10**8 + 1):
        with open(f"in/{name}", "wb") as file:
            file.truncate(size)
    out = run("convert in out --max-shard-size 256").out
    assert_holds("out", model)
    assert "over 100 MB: data.tar" in out
    companions = {name for name in os.listdir("out") if not name.startswith("model")}
    assert (companions, len(os.listdir("out"))) == ({"config.json", "tokenizer.model"}, 7)
    assert all(Path("out", name).read_bytes() == Path("in", name).read_bytes() for name in companions)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("source", ["run.pth", "dcp"])
def test_changing_the_format(run, source):
    tensors = {"w": torch.randn(3, 5).T, "b": torch.arange(3)}
    torch.save(tensors, source) if source == "run.pth" else dcp.save(tensors, checkpoint_id=source, no_dist=True)
    assert run(f"convert {source} out").status == 0
    assert_same(load_file("out/model.safetensors"), tensors)
    assert os.listdir("out") == ["model.safetensors"]


@pytest.mark.parametrize(
    "options, function",
    [("--dtype bf16", None), ("", "def convert(t): return {n: x.bfloat16() if x.ndim else x for n, x in t.items()}")],
)
def test_a_cast_leaves_integers_alone_and_keeps_the_config_true(run, model, options, function):
    assert "Updated config.json" in run(f"convert in out {options}", function).out
    assert_holds("out", {name: tensor if name == "steps" else tensor.bfloat16() for name, tensor in model.items()})
    assert config() == {"heads": 2, "torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}}


@pytest.mark.parametrize("source", ["in", "in/model.safetensors.index.json", "in/../in/"])
def test_in_place(run, model, source):
    tokenizer = os.stat("in/tokenizer.model")
    run(f"convert {source} in --dtype float64").assert_error("already holds", "--overwrite")
    assert run(f"convert {source} in --dtype float64 --overwrite").status == 0
    assert rt.open_checkpoint("in")["layers.0.q"].dtype == torch.float64
    assert config("in")["torch_dtype"] == "float64"
    assert os.path.samestat(os.stat("in/tokenizer.model"), tokenizer)


@pytest.mark.parametrize(
    "name, dtype",
    [
        ("a.weight", torch.float8_e4m3fn),
        ("a.qweight", torch.int32),
        ("a.weight", torch.uint8),
        ("a_blocks", torch.uint8),
        ("a.weight.quant_state.bitsandbytes__nf4", torch.uint8),
        ("a.weight._data", torch.int8),
        ("a.codes", torch.int16),
    ],
    ids=str,
)
def test_a_cast_refuses_quantised_weights(run, name, dtype):
    save_file({name: torch.ones(2, 2).to(dtype), "a.scales": torch.ones(2)}, "q.safetensors")
    run("convert q.safetensors out --dtype float16").assert_error("quantised", name)
    assert run("convert q.safetensors out").status == 0


@pytest.mark.parametrize("text", ['{"quantization_config": {"a": 4}}', '{"t": {"quantization_config": {"a": 4}}}'])
def test_a_cast_refuses_a_quantised_config(run, model, text):
    Path("in/config.json").write_text(text)
    run("convert in out --dtype float16").assert_error("quantization_config")


@pytest.fixture
def quantised(run):
    rt.save_checkpoint({"a.weight": torch.ones(2).to(torch.float8_e4m3fn), "a.weight_scale": torch.tensor(3.0)}, "in")
    Path("in/config.json").write_text('{"text_config": {"quantization_config": {"bits": 8}}}')
    Path("in/hf_quant_config.json").write_text("{}")


def test_nothing_calls_dequantised_weights_quantised(run, quantised):
    function = "def convert(t): return {'a.weight': t['a.weight'].float() * t['a.weight_scale']}"
    assert "quantised now: hf_quant_config.json" in run("convert in out --dtype bf16", function).out
    assert (config(), sorted(os.listdir("out"))) == ({"text_config": {}}, ["config.json", "model.safetensors"])
    run("convert in in --overwrite", function).assert_error("hf_quant_config.json", "Move it away")


@pytest.mark.parametrize(
    "result", ["{'w': t['a.weight'].view(torch.uint8)}", "{name: tensor.float() for name, tensor in t.items()}"]
)
def test_weights_that_still_need_scales_keep_their_config(run, quantised, result):
    assert "Copied config.json, hf_quant_config.json" in run("convert in out", f"def convert(t): return {result}").out


def test_the_config_of_the_destination_stays_true_when_the_source_has_none(run):
    save_file({"w": torch.ones(2)}, "tuned.safetensors")
    Path("out").mkdir()
    Path("out/config.json").write_text('{"heads": 2, "dtype": "float16", "quantization_config": {"bits": 8}}')
    run("convert tuned.safetensors out").assert_error("config.json names another dtype", "--overwrite")
    for option, dtype in ("--dtype bf16", "bfloat16"), ("", "float32"):
        assert "Updated config.json" in run(f"convert tuned.safetensors out --overwrite {option}").out
        assert config() == {"heads": 2, "dtype": dtype}
    assert "Updated" not in run("convert tuned.safetensors out --overwrite").out


def test_the_summary_names_the_directories_left_behind(run, model):
    for name in "1_Pooling", ".cache", "out":
        Path("in", name).mkdir()
    assert run("convert in in/out").out.endswith("Did not copy the sub-directories 1_Pooling\n")


def test_a_source_without_tensors_is_no_success(run):
    torch.save({"w": [1.0, 2.0]}, "lists.pt")
    run("convert lists.pt out").assert_error("no tensors")
    run("diff lists.pt lists.pt").assert_error("Neither")


@pytest.mark.parametrize("start, encoding", [(codecs.BOM_UTF8, "utf-8"), (b"", "utf-16")])
def test_a_config_from_a_windows_editor_keeps_its_values(run, model, start, encoding):
    Path("in/config.json").write_bytes(start + '{"é": Infinity,\r\n"dtype": "float32"}'.encode(encoding))
    assert run("convert in out --dtype float16").status == 0
    assert config() == {"é": float("inf"), "dtype": "float16"}


@pytest.mark.parametrize("text", ["{,", "[]", ""])
def test_a_damaged_config(run, model, text):
    Path("in/config.json").write_text(text)
    run("convert in out --dtype float16").assert_error("config.json is damaged")


def test_arguments_come_from_the_config_and_the_command_line(run, model):
    function = """
def convert(tensors, config, name: str, count, sizes, *, flag=True, scale=1.0, left="out"):
    config["seen"] = [config["heads"], name, count, sizes, flag, scale, left]
    return tensors
"""
    settings = "--set name=007 --set count=3 --set sizes=[1,2] --set flag=False --set scale=2"
    assert run(f"convert in out {settings}", function).status == 0
    assert repr(config()["seen"]) == repr([2, "007", 3, [1, 2], False, 2.0, "out"])
    run(f"convert in other {settings} --set flag=no", function).assert_error("`flag` must be bool")
    run(f"convert in other {settings} --set cuont=3", function).assert_error("cuont", "count")
    run("convert in other", function).assert_error("--set name=VALUE")
    run(f"convert in/model-00001-of-00002.safetensors other {settings}", function).assert_error("no config.json")


@pytest.mark.parametrize("future", ["", "from __future__ import annotations"])
def test_optional_and_path_arguments(run, model, future):
    Path("g.py").write_text(f"""{future}
from pathlib import Path
from typing import Optional
def convert(t, flag: Optional[bool], name: Optional[str], path: Path, count: int | None = 1, base=Path()):
    print([flag, name, path / "a" == Path("2024/a"), count, base.name])
    return t
""")
    command = "plan in --with g.py --set name=7 --set path=2024 --set count=None --set base=1 --set flag="
    assert run(command + "FALSE").out.startswith("[False, '7', True, None, '1']")
    run(command + "no").assert_error("must be bool")


def test_no_command_lists_the_commands(run):
    assert "{inspect,convert,plan,diff,recipes}" in run("").err


def test_functions_chain_and_import_their_neighbours(run, model, monkeypatch):
    Path("my recipes").mkdir()
    Path("my recipes/neighbour_of_a_recipe.py").write_text("FACTOR = 2")
    Path("my recipes/double.py").write_text(
        "from neighbour_of_a_recipe import FACTOR\n"
        "def convert(tensors): return {name: tensor * FACTOR for name, tensor in tensors.items()}\n"
        "if __name__ == '__main__': raise SystemExit(9)"
    )
    assert run("convert in out --with 'my recipes/double.py'", ADD_ONE).status == 0
    assert_holds("out", {name: tensor * 2 + 1 for name, tensor in model.items()})


def test_filling_a_new_tensor_stays_lazy(run, model):
    function = "def convert(t): out = torch.zeros(9, 4); out[1:] = t['layers.0.q']; return {'out': out}"
    assert "needs 128 B" in run("plan in", function).out


@pytest.mark.parametrize(
    "function, line, last",
    [
        ("def convert(t):\n    return t['absent']", "return t['absent']", "KeyError: 'absent'"),
        ("def convert(t):\n    return t['layers.0.q'].view(5)", "view(5)", "RuntimeError: shape '[5]' is invalid"),
        ("\nimport no_such_module", "import no_such_module", "ModuleNotFoundError"),
        ("\ndef convert(t:", "def convert(t:", "SyntaxError"),
    ],
)
def test_a_fault_in_the_function_gives_a_traceback_of_it_alone(run, model, function, line, last):
    status, _, err = run("convert in out", function)
    assert status == 2
    assert 'File "f.py", line 3' in err and err.count('File "') == 1 and line in err
    assert err.splitlines()[-1].startswith(last)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "command, function, words",
    [
        ("convert absent out", None, "absent does not exist"),
        ("convert in in/config.json", None, "config.json"),
        ("convert in memory://out", None, "mounted file system"),
        ("convert in out --max-shard-size lots", None, "--max-shard-size"),
        ("convert in out --with absent.py:convert", None, "absent.py cannot be read"),
        ("convert in out", "def other(t): pass", "It defines other"),
        ("convert in out", "def convert(): pass", "takes no arguments"),
        ("convert in out", "def convert(t): t.clear()", "returned NoneType"),
        ("convert in out", "def convert(t): return {}", "no tensors"),
        ("convert in out", "def convert(t): return {'model': t}", "dict under the key 'model'"),
        ("convert in out", "def convert(t): return {'a': torch.empty(2)}", "never written"),
        ("convert in out", "def convert(t, config): config['a'] = torch.half; return t", "only JSON values"),
        ("plan in --html absent/plan.html", None, "absent/plan.html"),
    ],
)
def test_other_errors_are_one_line(run, model, command, function, words):
    run(command, function)._replace(out="").assert_error(words)
    assert not Path("out").exists()


def test_a_function_that_exits_is_no_success(run, model):
    run("convert in out", "def convert(t): raise SystemExit").assert_error("exited")


def test_ctrl_c(run, model):
    assert run("convert in out", "def convert(t): raise KeyboardInterrupt") == (130, "", "regiontensor: interrupted\n")


def test_progress_on_a_terminal(run, model, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    assert run("convert in out").status == 0
    assert "/776 [" in sys.stderr.getvalue() and "B/s" in sys.stderr.getvalue()


@pytest.mark.parametrize("source", ["in", "in/model.safetensors.index.json"])
def test_a_rerun_in_place_recovers_and_never_converts_twice(run, model, monkeypatch, source):
    """A copy of the directory between two steps of the commit is what a kill there leaves."""
    states = []

    def copying(function):
        def step(*arguments, **keywords):
            function(*arguments, **keywords)
            states.append(shutil.copytree("in", f"state{len(states)}"))

        return step

    command = f"convert {source} in --overwrite --max-shard-size 512"
    with monkeypatch.context() as patch:
        patch.setattr(commit.os, "rename", copying(os.rename))
        assert run(command, ADD_ONE).status == 0
    assert len(states) > 5
    for state in states:
        shutil.rmtree("in")
        os.rename(state, "in")
        outcome = run(command, ADD_ONE)
        if state == states[-1]:
            outcome.assert_error("a second time")
        else:
            assert outcome.status == 0, outcome
        assert_holds("in", {name: tensor + 1 for name, tensor in model.items()})
        assert not Path("in", commit.WORKSPACE).exists()
