"""Tests of a tensor's exact type take eager's branch, and an unreadable tensor says why."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from stored import assert_holds, assert_same, numbered
from torch import nn
from torch.overrides import handle_torch_function

import regiontensor as rt

QUESTIONS = [
    "type(w) == kind",
    "kind == type(w)",
    "type(w) != kind",
    "kind != type(w)",
    "type(w) in (int, kind)",
    "kind in [type(w)]",
    "type(w) in {int, kind}",
    "kind in {type(w)}",
    "{kind: 1}.get(type(w))",
    "w.__class__ is kind",
    "w.__class__ == kind",
    "type(w).__name__ == kind.__name__",
    "w.__class__.__name__",
    "type(w) == type(w + 1)",
    "isinstance(w, kind)",
    "w.type()",
]
KINDS = {
    "tensor": lambda w: w,
    "parameter": nn.Parameter,
    "parameter of a parameter": lambda w: nn.Parameter(nn.Parameter(w), requires_grad=False),
    "data": lambda w: nn.Parameter(w).data,
    "detached": lambda w: nn.Parameter(w).detach(),
    "view": lambda w: nn.Parameter(w).t(),
    "not cast": lambda w: nn.Parameter(w).float(),
    "cast": lambda w: nn.Parameter(w, requires_grad=False).half(),
    "buffer": lambda w: nn.Buffer(nn.Parameter(w)),
    "copy": lambda w: copy.copy(nn.Parameter(w)),
    "deep copy": lambda w: copy.deepcopy(nn.Parameter(w)),
    "pickled": lambda w: pickle.loads(pickle.dumps(nn.Parameter(w))),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("kind", [torch.Tensor, nn.Parameter])
def test_a_question_about_the_type_gets_eagers_answer(make, kind):
    def answers(w):
        return {question: eval(question, {"w": make(w), "kind": kind}) for question in QUESTIONS}

    symbolic = rt.RegionTensor.leaf("w", (2, 3), torch.float32)
    assert answers(symbolic) == answers(numbered(2, 3))
    assert isinstance(make(symbolic), rt.RegionTensor)


def test_a_parameter_is_traced_like_any_other_tensor():
    def convert(w):
        p = nn.Parameter(w, requires_grad=False)
        return torch.cat([p, w]).add_(torch.stack([p, p]).flatten(0, 1)) * p.sum() + p.half()[0]

    traced = convert(rt.RegionTensor.leaf("w", (2, 3), torch.float32))
    assert torch.equal(traced.materialize({"w": numbered(2, 3)}), convert(numbered(2, 3)))


def test_torch_still_finds_a_symbolic_operand_behind_a_real_one():
    def function(*operands):
        return handle_torch_function(torch.Tensor.is_set_to, operands, *operands)

    symbolic = rt.RegionTensor.leaf("w", (2,), torch.float32)
    assert function(torch.ones(2), symbolic) is False
    with pytest.raises(rt.UnsupportedRegionOp, match="map_"):
        handle_torch_function(torch.Tensor.map_, (torch.ones(2), symbolic), torch.ones(2), symbolic, max)


CONVERSION = """\
import operator, torch
from package.neighbour import is_plain

def convert(tensors):
    w = tensors["w"]
    kind, parameter = type(w), torch.nn.Parameter(w)
    assert kind is not None is not torch.Tensor is kind and type(w) is type(torch.ones(1))
    assert type(parameter) is torch.nn.Parameter and not is_plain(parameter) and w is not w.clone()
    assert isinstance(w, torch.FloatTensor) and not isinstance(w, (torch.HalfTensor, dict, torch.nn.Parameter))
    assert issubclass(type(parameter), torch.nn.Parameter) and not issubclass(kind, (torch.nn.Parameter, dict))
    assert operator.is_(kind, torch.Tensor) and not operator.is_not(torch.Tensor, kind) and operator.is_(*[w, w])
    if "fail" in tensors:
        return type(w) is missing
    return {"w": w.half() if is_plain(w) and type(w) is torch.Tensor else w}
"""


@pytest.mark.parametrize("fails", [False, True])
def test_the_command_line_makes_is_agree_with_eager(tmp_path, fails):
    (tmp_path / "package").mkdir()
    (tmp_path / "f.py").write_text(CONVERSION)
    (tmp_path / "package/neighbour.py").write_text("import torch\nis_plain = lambda w: torch.Tensor is type(w)\n")
    rt.save_checkpoint({"w": numbered(2), "fail" if fails else "other": numbered(1)}, tmp_path / "in")
    command = [sys.executable, "-m", "regiontensor", "convert", "in", "out", "--with", "f.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    if fails:
        assert 'File "f.py", line 13, in convert\n    return type(w) is missing\n' in done.stderr
    else:
        assert done.returncode == 0, done.stderr
        assert_holds(tmp_path / "out", {"w": numbered(2).half()})
    assert not (tmp_path / "package/__pycache__").exists()


USES = {
    "shape": lambda w: w.shape == (3, 3),
    "size": lambda w: w.size(1),
    "dtype": lambda w: w.is_floating_point(),
    "len": len,
    "index": lambda w: w[:, 0],
    "view": lambda w: w.view(9),
    "transposed": lambda w: w.T,
    "cast": lambda w: w.half(),
    "join": lambda w: torch.cat([rt.RegionTensor.leaf("x", (3, 3), torch.float32), w]),
    "product": lambda w: torch.ones(3, 3) @ w,
    "in place": lambda w: torch.ones(3, 3).add_(w),
    "parameter": lambda w: nn.Parameter(w, requires_grad=False).t(),
    "load": lambda w: rt.load({"w": w}),
    "load_into": lambda w: rt.load_into({"w": torch.ones(3, 3)}, {"w": w}),
    "module": lambda w: rt.load_into(nn.Linear(3, 3), {"weight": w}, strict=False),
    "module with an override": lambda w: rt.load_into(nn.BatchNorm1d(3), {"weight": w}, strict=False),
    "load_state_dict": lambda w: nn.Linear(3, 3).load_state_dict({"weight": w}, strict=False),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_any_use_of_an_unreadable_tensor_gives_the_cause(tmp_path, use):
    torch.save({"w": torch.eye(3).to_sparse(), "plain": numbered(2)}, tmp_path / "model.pt")
    tensors = rt.open_checkpoint(tmp_path / "model.pt")
    with pytest.raises(rt.CheckpointError, match=r"'w' in .*model.pt is not a plain dense tensor"):
        use(tensors["w"])
    assert "not a plain dense tensor" in repr(tensors.pop("w"))
    assert_same(rt.load(tensors), {"plain": numbered(2)})
