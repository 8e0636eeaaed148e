"""Symbolic tensors among the rest of torch: modules, modes, copying and saving."""

import copy
import operator
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import regiontensor as rt
from regiontensor.testing import assert_matches_eager

W = torch.arange(24.0).view(4, 6) / 7


@pytest.fixture
def w(opened):
    return opened(w=W)["w"]


def unreadable(*shape):
    return rt.RegionTensor.leaf("w", shape, torch.float32)


def test_parameters():
    def convert(tensors):
        parameter = nn.Parameter(tensors["w"].T)
        assert isinstance(parameter, nn.Parameter) and parameter.requires_grad
        with pytest.raises(RuntimeError, match="leaf Variable"):
            parameter.mul_(2)
        parameter.data[0] += 1
        with torch.no_grad():
            parameter.mul_(3)
        return {"w": tensors["w"], "joined": torch.cat([parameter, parameter * 2]), "copied": copy.deepcopy(parameter)}

    assert_matches_eager(convert, {"w": W})


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict(w, assign):
    module = nn.Linear(4, 6)
    module.load_state_dict({"weight": w.T, "bias": w[0] * 2}, assign=assign)
    assert isinstance(module.weight, rt.RegionTensor) == assign
    loaded = rt.load(module.half().state_dict())
    assert torch.equal(loaded["weight"], W.T.half()) and torch.equal(loaded["bias"], (W[0] * 2).half())


def test_copying_into_part_of_a_parameter_reads_only_that_part(w, monkeypatch):
    sizes, execute = [], rt.Plan.execute
    monkeypatch.setattr(rt.Plan, "execute", lambda plan: sizes.append(plan.bytes_read) or execute(plan))
    parameter = nn.Parameter(torch.zeros(5, 6))
    parameter.data.narrow(0, 1, 2).copy_(w.narrow(0, 2, 2))
    assert sizes == [2 * 6 * 4] and torch.equal(parameter, torch.cat([torch.zeros(1, 6), W[2:], torch.zeros(2, 6)]))


@pytest.mark.parametrize("context", [nullcontext, rt.tracing, torch.no_grad, torch.inference_mode])
def test_becoming_the_data_of_real_tensors(w, context):
    first, second, given = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1)), w.T
    with context():
        first.data = second.data = given
    assert type(first) is nn.Parameter and first.is_cpu and first.stride() == (1, 6) and torch.equal(first, W.T)
    assert first.data_ptr() == second.data_ptr()
    assert torch.equal((given * 2).materialize(), W.T * 2)
    w.mul_(2)
    assert torch.equal(first, W.T * 2)


def as_data(tensor):
    real = torch.zeros(1)
    real.data = tensor
    return real


def from_data(tensor):
    tensor.data = real = torch.tensor(tensor.tolist())
    return real


@pytest.mark.parametrize(
    "alias",
    [
        as_data,
        from_data,
        lambda w: as_data(w.T[1:, ::2]),
        lambda w: as_data(as_data(w[0]).numel() and w.view(torch.uint8)[:, ::4]),
        lambda w: torch.zeros(1).set_(w[1:]),
        lambda w: torch.from_numpy(w.numpy()),
        lambda w: torch.from_numpy(np.asarray(w[:, 2:])),
    ],
)
def test_a_real_alias_and_its_symbolic_tensor_see_each_other_s_writes(alias):
    def convert(tensors):
        w = tensors["w"]
        first = alias(w)
        earlier = {"sum": w + 1, "copy": copy.deepcopy(w), "pickled": pickle.loads(pickle.dumps(w)), "mm": w @ w.T}
        first.mul_(3)
        second, between = as_data(w[2:]), torch.cat([w, w])
        w[[0, 2]] += 1
        second[:, 3].neg_()
        return {"w": w, "first": first, "second": second, "between": between, **earlier}

    assert_matches_eager(convert, {"w": W})


def test_only_the_aliased_elements_are_read_and_held(w):
    real = as_data(w[1])
    assert w[2:].sources() == {"w"} and rt.RemapLoadPlanner({"w": w}).plan().bytes_read == 3 * 6 * 4
    assert real.as_strided((4, 6), (6, 1), 0).count_nonzero() == 6


AUGMENTED = [name for name in dir(operator) if name[:3] == "__i" and f"__{name[3:]}" in dir(torch.Tensor)]
AUGMENTED.remove("__imatmul__")  # torch has no in-place form


@pytest.mark.parametrize("name", AUGMENTED)
def test_a_refused_write_is_not_turned_into_a_rebinding(name):
    dtype = torch.float32 if name == "__itruediv__" else torch.int32
    symbolic = rt.RegionTensor.leaf("w", [2, 3], dtype)
    with pytest.raises(rt.UnsupportedRegionOp, match="no file behind it"):
        getattr(operator, name)(torch.ones(2, 3, dtype=dtype), symbolic)
    with pytest.raises(rt.UnsupportedRegionOp, match="overlaps"):
        getattr(operator, name)(symbolic[:, 1:], symbolic[:, :-1])


def test_a_refusal_is_a_plain_exception():
    with pytest.raises(rt.UnsupportedRegionOp, match="no file behind it") as caught:
        torch.ones(3)[:] = unreadable(3)
    assert caught.type is rt.UnsupportedRegionOp and not isinstance(caught.value, TypeError)


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.matmul])
def test_a_refusal_is_not_turned_into_false_or_another_error(compare):
    with pytest.raises(rt.UnsupportedRegionOp, match="no file behind it"):
        compare(torch.eye(3).to_sparse(), unreadable(3, 3))


def test_a_deferred_write_checks_its_operands_for_overlap(w):
    with pytest.raises(RuntimeError, match="refer to a single memory location"):
        w[1:].add_(w[:-1], alpha=0.5)
    with pytest.raises(rt.UnsupportedRegionOp, match="overlaps"):
        w[:, 1:].lerp_(w[:, :-1], 0.5)


def test_compiled_code_gets_an_error_and_no_null_pointer(w):
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(w)


def test_a_module_of_symbolic_parameters_can_move_to_another_device():
    module = nn.Linear(4, 6, bias=False)
    module.weight = nn.Parameter(unreadable(6, 4))
    assert type(module.to("meta").weight) is nn.Parameter and module.weight.is_meta


def test_meta_tensors_keep_their_own_rules_for_data():
    tensor = torch.empty(2, device="meta")
    tensor.data = torch.empty(3, device="meta")
    assert tensor.shape == (3,)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.zeros(2).data = tensor
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        tensor.data = unreadable(3)


def mixture(tensors):
    w = tensors["w"]
    out = w.new_zeros(6, 4)
    out[1:3] = w.T[2:4]
    out.view(-1)[::5] *= 2
    joined = torch.cat([w.bfloat16(), w.roll(1, 0).bfloat16()])
    return {
        "out": out,
        "joined": joined,
        "product": w @ w.T,
        "norm": torch.linalg.matrix_norm(w, "nuc"),
        "rows": w[[2, 0]],
    }


@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_modes(context):
    assert_matches_eager(context()(mixture), {"w": W})
    with context():
        assert_matches_eager(mixture, {"w": W})


def test_autocast_reads_nothing():
    with torch.autocast("cpu", dtype=torch.float16):
        assert (unreadable(2, 3) @ unreadable(3, 2)).dtype == torch.float16


def test_the_default_dtype_is_that_of_tracing(w):
    torch.set_default_dtype(torch.float64)
    try:
        traced, expected = ({"exp": x.int().exp(), "sin": x.int().sin(), "third": x.int() / 3} for x in (w, W))
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(rt.load(traced), expected, rtol=0, atol=0)


@pytest.mark.parametrize("context", [rt.tracing, lambda: torch.device("meta")], ids=["tracing", "meta"])
def test_our_verbs_within_a_mode(tmp_path, context):
    module, expected, ones = nn.Linear(4, 6, bias=False), mixture({"w": W}), torch.ones(4, 6)
    torch.save({"w": W}, tmp_path / "w.pt")
    with context():
        rt.save_checkpoint({"w": rt.open_checkpoint(tmp_path / "w.pt")["w"] * ones, "real": W}, tmp_path / "first")
        tensors = rt.open_checkpoint(tmp_path / "first")
        converted = mixture(tensors)
        rt.save_checkpoint(converted, tmp_path / "second")
        rt.load_into(module, {"weight": tensors["real"].T})
        loaded, out = rt.load(converted), converted["out"].materialize()
        planned = rt.RemapLoadPlanner(converted).plan().execute()
        assert tensors["w"][1, 1].item() == 1 and tensors["w"][0].tolist() == W.tolist()[0]
    for results in loaded, planned, load_file(tmp_path / "second" / "model.safetensors"):
        assert {type(tensor) for tensor in results.values()} == {torch.Tensor}
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert torch.equal(module.weight, W.T) and torch.equal(out, expected["out"])


def test_an_element_that_was_never_written_is_an_error(w):
    with rt.tracing():
        out = torch.empty(6, 6)
    out[:4] = w
    assert torch.equal(out[:4].materialize(), W)
    for tensor in out, out * 2, out.sum(0):
        with pytest.raises(rt.UnsupportedRegionOp, match=r"12 of the 36 elements .* never written"):
            tensor.materialize()


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda tensors: pickle.loads(pickle.dumps(tensors)),
        lambda tensors: {name: copy.copy(tensor) for name, tensor in tensors.items()},
    ],
)
def test_copies_alias_as_in_eager(duplicate):
    def convert(tensors):
        w = tensors["w"] + W
        copied = duplicate({"w": w, "again": w, "row": w[0], "norm": w.norm(), "table": W[0][w.long() % 6]})
        copied["again"][0] = 5
        return {"original": w, **copied}

    assert_matches_eager(convert, {"w": W})


def test_a_real_operand_is_copied_when_it_is_used(w):
    operand = torch.ones(4, 60)
    results = w * operand[:, ::10], w + operand[0, 0], torch.cat([w, operand], 1), w.T @ operand
    expected = W, W + 1, torch.cat([W, operand], 1), W.T @ operand
    operand.zero_()
    assert all(torch.equal(result.materialize(), wanted) for result, wanted in zip(results, expected))


def test_torch_save_writes_values(w, tmp_path):
    torch.save({"w": w.T * 2, "parameter": nn.Parameter(w)}, tmp_path / "w.pt")
    loaded = torch.load(tmp_path / "w.pt", weights_only=True)
    assert (
        type(loaded["w"]) is torch.Tensor and torch.equal(loaded["w"], W.T * 2) and torch.equal(loaded["parameter"], W)
    )
    assert type(loaded["parameter"]) is nn.Parameter


def test_save_file_names_the_way_out(w, tmp_path):
    with pytest.raises(rt.UnsupportedRegionOp, match="save_checkpoint"):
        save_file({"w": w}, tmp_path / "w.safetensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "refused",
    [
        lambda w: w.data_ptr(),
        lambda w: w.untyped_storage(),
        lambda w: w.apply_(abs),
        lambda w: w.set_(W.untyped_storage()),
        lambda w: operator.iadd(w[:, 1:], w[:, :-1]),
        lambda w: w.unfold(1, 3, 1).add_(1),
        lambda w: w[:, 1:].copy_(w[:, :-1]),
        lambda w: torch.nn.functional.batch_norm(w, w[0], w[1], training=True),
        lambda w: unreadable(1).item(),
    ],
)
def test_a_refusal_names_the_line(w, refused):
    with pytest.raises(rt.UnsupportedRegionOp, match=f"{__file__}:{refused.__code__.co_firstlineno}"):
        refused(w)


@pytest.mark.parametrize(
    "convert",
    [
        torch.tensor,
        torch.as_tensor,
        torch.asarray,
        torch.Tensor,
        np.array,
        lambda w: w.detach().numpy().copy(),
        lambda w: W.new_tensor(w),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_constructors(convert):
    assert_matches_eager(lambda tensors: {"w": torch.as_tensor(convert(tensors["w"]))}, {"w": W})


@pytest.mark.parametrize("name", AUGMENTED)
def test_augmented_assignment_writes_in_place(name):
    def convert(tensors):
        row = tensors["w"][1]
        assert getattr(operator, name)(row, 3) is row
        return tensors

    assert_matches_eager(convert, {"w": W if name == "__itruediv__" else (W * 7).int()})


def test_random_draws_are_eager_s():
    def convert(tensors):
        w = tensors["w"]
        return {"noisy": w + torch.randn_like(w), "padded": torch.cat([w, w.new_empty(2, 6).normal_()])}

    assert_matches_eager(convert, {"w": W})


def test_showing_a_tensor_reads_nothing():
    tensor = torch.cat([unreadable(2, 3), torch.zeros(1, 3)]).T
    assert repr(tensor) == f"{tensor}" == "RegionTensor([3, 3], torch.float32, 2 blocks from 'w')"
    assert "<svg" in tensor._repr_html_()
