"""The commands that write no checkpoint: `inspect`, `plan` and `diff`."""

import itertools
import json
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from stored import entry, write_raw

from regiontensor.cli import pieces
from regiontensor.cli.listings import fold

NAN, INFINITY = float("nan"), float("inf")


def spelled(label):
    """The names that a label stands for."""
    choices = []
    for place, part in enumerate(re.split(r"[{}]", label)):
        runs = [[int(number) for number in run.split("..")] for run in part.split(",")] if place % 2 else []
        choices.append([str(n) for run in runs for n in range(run[0], run[-1] + 1)] or [part])
    return sorted(map("".join, itertools.product(*choices)))


@given(st.dictionaries(st.from_regex(r"([0-3ab]|10|01)([._][0-3a]){0,3}", fullmatch=True), st.booleans(), max_size=40))
def test_a_fold_spells_exactly_its_names(kinds):
    folds = fold(kinds)
    assert sorted(name for names in folds.values() for name in names) == sorted(kinds)
    for label, names in folds.items():
        assert spelled(label) == sorted(names)
        assert len({kinds[name] for name in names}) == 1


def test_layers_and_experts_fold():
    names = [f"layers.{layer}.experts.{expert}.w1" for layer in (3, 4, 5, 10) for expert in range(64)]
    assert list(fold(dict.fromkeys(names[::-1]))) == ["layers.{3..5,10}.experts.{0..63}.w1"]


def test_inspect(run, model):
    assert run("inspect in").out == (
        "name             count  shape   dtype     size  files\n"
        "layers.{0..2}.k      3  [8, 4]  float32  384 B  2 files\n"
        "layers.{0..2}.q      3  [8, 4]  float32  384 B  2 files\n"
        "steps                1  []      int64      8 B  model-00002-of-00002.safetensors\n"
        "\n7 tensors, 776 B, 193 elements, in 2 files\n"
    )
    report = json.loads(run("inspect in --json").out)
    assert (report["bytes"], len(report["files"]), report["tensors"].keys()) == (776, 2, model.keys())
    expected = {"shape": [8, 4], "dtype": "float32", "bytes": 128, "files": ["model-00001-of-00002.safetensors"]}
    assert report["tensors"]["layers.1.q"] == expected


def test_inspect_views_odd_names_and_what_cannot_be_read(run):
    torch.save({"view": torch.ones(9, 9)[:2].T, "a\x1b[2J\nb": torch.ones(1)}, "run.pt")
    out = run("inspect run.pt").out
    assert "[9, 2]" in out and r"'a\x1b[2J\nb'" in out
    write_raw(Path("six.safetensors"), {"w": entry("F6_E2M3", [4], 0, 3)}, bytes(3))
    assert "1 tensor cannot be read" in run("inspect six.safetensors").out
    save_file({}, "none.safetensors")
    assert "0 tensors, 0 B" in run("inspect none.safetensors").out


@pytest.mark.parametrize("shard, rows", [("0/3", 3), ("2/3", 2), ("6/7", 0)])
def test_plan_of_a_shard(run, model, shard, rows):
    out = run(f"plan in --shard {shard}").out
    assert f"[{rows}, 4]" in out and f"needs {6 * rows * 16 + 8} B" in out
    assert sorted(path.name for path in Path().iterdir()) == ["in"]


def test_plan_says_what_convert_would_do(run, model):
    out = run("plan in", "def convert(t): return {'w': t['layers.0.q'].double()}").out
    assert "convert would read 128 B, write 256 B and hold at most 384 B\n" in out


def test_plan_names_deferred_operations_and_their_lines(run, model):
    out = run("plan in", "def convert(t):\n    return {'product': t['layers.0.q'] @ t['layers.0.k'].T}").out
    assert re.search(r"reads 256 B in \d read", out) and "holds at most" in out
    assert "defers mm at f.py:3" in out and "5 source tensors unused" in out


@pytest.mark.parametrize("command", ["plan in", "convert in out"])
def test_what_tracing_read_and_kept_is_reported_by_line(run, model, command):
    function = """def convert(t):
    for w in t.values():
        assert not w.isnan().any()
    t['layers.0.q'] * torch.arange(4.0)
    return {'w': t['layers.0.q'] * torch.arange(32.0).view(8, 4)}"""
    report = "tracing read 776 B and kept 128 B:\n  f.py:4 read 776 B and kept 0 B\n  f.py:6 read 0 B and kept 128 B\n"
    assert report in run(command, function).out
    assert "tracing" not in run("plan in", "def convert(t): return t").out


def test_a_tensor_that_tracing_computed_is_not_called_unused(run, model):
    function = """def convert(t):
    for step in range(3):
        t['layers.0.q'] += torch.arange(32.0).view(8, 4)
    return t"""
    out = run("plan in", function).out
    assert "f.py:4 read 128 B and kept 128 B" in out and "unused" not in out


@pytest.mark.parametrize("options", ["--shard 8/8", "--shard 3", "--dtype int8", "--set 3"])
def test_bad_options(run, options):
    status, _, err = run(f"plan in {options}")
    assert status == 2 and options.split()[1] in err


def test_plan_draws_each_distinct_layout(run, model):
    function = """
def convert(t):
    orders = ["qk", "qk", "kq"]
    return {f"<b>.{n}": torch.cat([t[f"layers.{n}.{w}"] for w in order]) * 2 for n, order in enumerate(orders)}
"""
    assert "drew 2 layouts" in run("plan in --html plan.html", function).out
    page = Path("plan.html").read_text(encoding="utf-8")
    assert re.findall("<h2>(.*)</h2>", page) == ["&lt;b&gt;.{0..1}", "&lt;b&gt;.2"]
    assert page.count("<svg") == 2


def test_diff_across_formats(run, model, monkeypatch):
    monkeypatch.setattr(pieces, "_BATCH", 13)
    monkeypatch.setattr(pieces, "_TILE", 5)
    torch.save({name: tensor.t().contiguous().t() for name, tensor in model.items()}, "same.pt")
    assert run("diff in same.pt") == (0, "Identical: 7 tensors, 776 B\n", "")

    model["layers.0.q"][0, 0] += 0.25
    model["layers.1.q"][7, 3] += 2
    model |= {"layers.0.k": model["layers.0.k"].T, "layers.1.k": model["layers.1.k"].double(), "new": model["steps"]}
    del model["steps"]
    torch.save(model, "other.pt")
    assert run("diff in other.pt")[:2] == (
        1,
        "only in A  steps\n"
        "only in B  new\n"
        "shape      layers.0.k: [8, 4] and [4, 8]\n"
        "dtype      layers.1.k: float32 and float64\n"
        "values     layers.{0..1}.q: 2 of 64 elements, by up to 2\n"
        "The largest difference is 2, in layers.1.q\n"
        "Different: 6 of 8 tensors\n",
    )
    run("diff in absent").assert_error("absent")


def pair(first, second, dtype=torch.float32, second_dtype=None):
    return torch.tensor(first, dtype=dtype), torch.tensor(second, dtype=second_dtype or dtype)


@pytest.mark.parametrize(
    "tensors, options, status, largest",
    [
        (pair([NAN, INFINITY], [NAN, INFINITY]), "", 0, None),
        (pair([0.0], [-0.0]), "", 1, None),
        (pair([0.0, NAN, INFINITY], [-0.0, NAN, INFINITY]), "--atol 0", 0, None),
        (pair([NAN, 1], [1, 3]), "--atol 9", 1, "nan"),
        (pair([1], [INFINITY]), "--rtol 9", 1, "inf"),
        (pair([1], [1.5]), "--atol 0.5", 0, "0.5"),
        (pair([1], [1.5]), "--atol 0.4", 1, "0.5"),
        (pair([90], [100]), "--rtol 0.1", 0, "10"),
        (pair([2**62 + 1], [2**62], torch.int64), "--atol 0.5", 1, "1"),
        (pair([-(2**63)], [2**63 - 1], torch.int64), "", 1, "1.84e+19"),
        (pair([2**64 - 1], [2**64 - 2], torch.uint64), "", 1, "1"),
        (pair([-1, 2**40 + 1], [-1, 2**40 + 1], torch.int64, torch.float64), "--ignore-dtypes", 0, None),
        (pair([-1], [-1 - 2**-44], torch.int64, torch.float64), "--ignore-dtypes", 1, "5.68e-14"),
        (pair([2**62 + 1], [2**62], torch.int64, torch.float64), "--ignore-dtypes", 1, "1"),
        (pair([0], [255], torch.uint8), "", 1, "255"),
        (pair([True], [False], torch.bool), "", 1, "1"),
        (pair([3 + 4j], [0], torch.complex128), "", 1, "5"),
        (pair([1], [2], torch.float8_e4m3fn), "", 1, "1"),
        (pair([1.001], [1], torch.float32, torch.bfloat16), "--ignore-dtypes", 1, "0.001"),
        (pair([1.001], [1], torch.float32, torch.bfloat16), "--ignore-dtypes --rtol 0.01", 0, "0.001"),
        ([side.view(torch.float4_e2m1fn_x2) for side in pair([1], [2], torch.uint8)], "--atol 9", 1, "nan"),
        (pair([], []), "", 0, None),
    ],
)
def test_diff_of_values(run, tensors, options, status, largest):
    for name, tensor in zip("ab", tensors):
        torch.save({"w": tensor}, f"{name}.pt")
    outcome = run(f"diff a.pt b.pt {options}")
    assert outcome.status == status, outcome
    assert re.findall("difference is (.*), in w", outcome.out) == ([largest] if largest else [])


def test_the_manual_shows_what_the_commands_print(run):
    page = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    sessions = re.findall(r"^\$ regiontensor (.*)\n((?:[^$`].*\n|\n)*?)(?=[$`])", page, re.MULTILINE)
    assert len(sessions) == page.count("$ regiontensor")
    for command, printed in sessions:
        assert re.sub(r"in \d+\.\d s", "in 0.0 s", run(command).out) == printed
