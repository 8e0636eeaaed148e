"""A history is dropped once it is dearer than its values, and no sooner."""

import pickle

import pytest
import torch
from laziness import bytes_read, check, kept_bytes, plan_of, real, steps
from safetensors.torch import save_file

import regiontensor as rt
from regiontensor.regions.ledger import Ledger
from regiontensor.testing import first_difference


def error_feedback(w):
    for i in range(w.shape[1] - 1):
        w[:, i + 1 :] += (w[:, i] - w[:, i].round())[:, None] * 0.01
    return w


def error_feedback_by_products(w):
    inverse, codes = real(w.shape[1], w.shape[1]) / 100, torch.zeros_like(w)
    for i in range(w.shape[1]):
        codes[:, i] = w[:, i].round()
        w[:, i:] -= (w[:, i] - codes[:, i])[:, None] @ inverse[i : i + 1, i:]
    return codes


def error_feedback_without_writes(w):
    columns = []
    while w.shape[1]:
        columns.append(w[:, 0].round())
        w = w[:, 1:] + (w[:, 0] - columns[-1])[:, None] * 0.01
    return torch.stack(columns, 1)


def butterfly(w):
    for level in range(w.shape[1].bit_length() - 1):
        first, second = w.view(len(w), -1, 2, 1 << level).unbind(2)
        w = torch.stack([first + second, first - second], 2).view(w.shape)
    return w


def smoothing(w):
    for _ in range(w.shape[1]):
        w = (w + w.roll(1, 0) + w.roll(1, 1)) / 3
    return w


def normalising(w):
    for step in range(w.shape[1]):
        w = w / w.norm(dim=step % 2, keepdim=True)
    return w


def shrinking(w):
    for _ in range(w.shape[1]):
        w = w * 0.99
        assert w.abs().max() > 0
    return w


def rows_and_columns(w):
    for index in torch.randperm(w.shape[1]).tolist():
        w[index % len(w)] += 1
        w[:, index] *= 2
    return w


LOOPS = [error_feedback, error_feedback_by_products, error_feedback_without_writes, butterfly, smoothing, normalising]


@pytest.mark.parametrize("convert", [*LOOPS, shrinking, rows_and_columns])
def test_a_history_that_feeds_on_itself_stops_growing(convert, opened, plans):
    check(convert, opened, real(64, 256))
    assert steps(plans) < 6000 and len(plans) < 300


@pytest.mark.parametrize("convert", [error_feedback, butterfly, normalising])
def test_with_no_file_it_is_deferred_instead(convert, plans):
    result = convert(rt.RegionTensor.leaf("w", (16, 128), torch.float32))
    assert not plans and result.sources() == {"w"}
    assert first_difference(result.materialize({"w": real(16, 128)}), convert(real(16, 128))) is None
    assert steps(plans) < 15_000


def test_a_large_butterfly_waits_for_load_time(opened, plans):
    result = butterfly(opened(w=(w := real(2048, 1024)))["w"])
    assert not plans and len(plan_of(result).deferred) <= 4
    assert first_difference(result.materialize(), butterfly(w)) is None


def test_unwritten_elements_stay_unwritten(opened):
    w = opened(w=real(16, 64))["w"]
    out = w.new_empty(17, 64)
    out[:16] = w
    assert first_difference(error_feedback(out[:16]).materialize(), error_feedback(real(16, 64))) is None
    with pytest.raises(rt.UnsupportedRegionOp, match="never written"):
        out.materialize()


def test_views_and_earlier_values_survive_computing(opened):
    def convert(w):
        view, before = w[3], w * 2
        error_feedback(w)
        after = torch.cat([w, before])
        view.neg_()
        return torch.cat([pickle.loads(pickle.dumps(w)), before, after])

    check(convert, opened, real(16, 64))


def test_a_plan_notices_a_later_write_as_it_would_without_computing(opened):
    w = error_feedback(opened(w=real(16, 64))["w"])
    plan = plan_of(w)
    w.neg_()
    with pytest.raises(rt.CheckpointError, match="after the plan was made"):
        plan.execute()
    assert torch.equal(w.materialize(), -error_feedback(real(16, 64)))


@pytest.mark.parametrize("change", [torch.Tensor.neg_, torch.Tensor.numpy])
def test_a_plan_outlasts_the_history_but_not_a_change(change, opened):
    w = opened(w=real(16, 64))["w"].add_(real(16, 64, seed=1))
    plan = plan_of(w)
    assert w.tolist() and not w.sources()
    assert torch.equal(plan.execute()["out"], real(16, 64) + real(16, 64, seed=1))
    change(w)
    with pytest.raises(rt.CheckpointError, match="after the plan was made"):
        plan.execute()


@pytest.mark.parametrize("add", [torch.add, torch.Tensor.add_])
@pytest.mark.parametrize("has_file", [True, False])
def test_a_computed_tensor_does_not_have_others_read(add, has_file, opened, plans):
    w = opened(w=real(64, 64))["w"] if has_file else rt.RegionTensor.leaf("w", (64, 64), torch.float32)[0]
    update = w.new_zeros(64, 64)
    for seed in range(5):
        update += real(64, 64, seed=seed)
    assert plans and add(update, w).sources() == {"w"} and not bytes_read(plans)


@pytest.mark.parametrize(
    "apply",
    [
        lambda w, scale: w / scale.expand_as(w),
        lambda w, scale: w / scale.repeat(w.shape),
        lambda w, scale: w / scale.view(1, 1).repeat_interleave(512, 0).repeat_interleave(512, 1),
    ],
)
def test_a_computed_scale_leaves_its_weight_unread(apply, opened):
    def convert(w):
        scale = w.abs().max().div_(448)
        assert scale.item() > 0
        return apply(w, scale)

    assert plan_of(check(convert, opened, real(512, 512))[:64]).bytes_read == 64 * 512 * 4


def test_a_product_of_exported_factors_is_still_deferred(opened):
    def convert(w, a, b):
        assert a.numpy().any() and b.numpy().any()
        return w + b @ a

    result = check(convert, opened, real(64, 64), real(4, 64), real(64, 4))
    assert [each.operation for each in plan_of(result).deferred] == ["mm"]


def test_running_statistics_are_refused_beside_a_computed_input(opened):
    w, mean, variance = opened(a=real(16, 64), b=real(64), c=real(64).abs()).values()
    with pytest.raises(rt.UnsupportedRegionOp, match="running statistics"):
        torch.nn.functional.batch_norm(error_feedback(w), mean, variance, training=True)


def test_what_is_read_into_a_computed_tensor_counts_as_used(opened):
    w, bias = opened(a=real(16, 64), b=real(64)).values()
    with (ledger := Ledger()).open():
        result = error_feedback(w) + bias
    assert ledger.dropped | result.sources() == {"a", "b"}


def test_a_padded_shuffle_can_be_inverted(opened):
    a, b = opened(a=real(1024, 64), b=real(1024, 64, seed=1)).values()
    padded = a.new_zeros(2056, 64)
    padded[:2048] = torch.cat([a, b])[torch.randperm(2048)]
    converted = {"w": padded.double()}
    assert torch.equal(rt.invert(converted)(rt.load(converted))["a"].materialize(), real(1024, 64))


def unpacked(w):
    return torch.stack([(w.view(torch.int32) >> shift) & 15 for shift in range(0, 32, 4)], -1).flatten(-2)


def packed(w, bits):
    codes = ((w - w.amin(1, keepdim=True)) / w.abs().amax(1, keepdim=True) * 3).round().clamp(0, 2**bits - 1).int()
    out = codes.new_zeros(len(w), w.shape[1] * bits // 32)
    for index in range(32 // bits):
        out |= codes[:, index :: 32 // bits] << bits * index
    return out * 1


def long_chain(w):
    for _ in range(500):
        w = w.mul(1.001).add_(w, alpha=1).T
    return w


def by_rows(w):
    out = torch.empty_like(w)
    for row in range(len(w)):
        out[row] = w[-1 - row] * 2
    return out.half()


def filled(*experts):
    out = experts[0].new_zeros(len(experts), len(experts[0]) + 1, experts[0].shape[1])
    for index, expert in enumerate(experts):
        out[index, :-1] = expert.bfloat16() * (index + 1)
    return out.half()


def best_scale(w):
    errors = [((w / scale).round().clamp(-8, 7) * scale - w).abs().amax(1) for scale in torch.linspace(0.1, 1, 20)]
    return w / torch.stack(errors).amin(0)[:, None]


ORDINARY = {
    "stacked experts": (256, lambda *experts: ((torch.stack(experts).bfloat16() * 2 + 1).mT.abs() / 3).half().clone()),
    "unpacked experts": (256, lambda *experts: (torch.stack(list(map(unpacked, experts))) - 8).half() * 0.5),
    "scales of experts": (256, lambda *experts: torch.stack([w.abs().max() / 448 for w in experts]).reciprocal() * 2),
    "filled experts": (256, filled),
    "average": (200, lambda *models: sum(model * 0.005 for model in models).half()),
    "four bits": (1, lambda w: packed(w, 4)),
    "one bit": (1, lambda w: packed(w, 1)),
    "long chain": (1, long_chain),
    "by rows": (1, by_rows),
    "best scale": (1, best_scale),
    "real operands": (1, lambda w: ((w.bfloat16().float() + real(*w.shape)).bfloat16() * real(w.shape[1])).half()),
    "shuffled": (2, lambda a, b: (torch.cat([a, b * 2])[torch.randperm(2 * len(a))] * 3).half()),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_conversion_stays_as_it_is(name, opened, plans):
    count, convert = ORDINARY[name]
    stored = opened(**{f"w{index}": real(512 if count < 3 else 4, 64) for index in range(count)})
    result = convert(*stored.values())
    assert not plans and result.sources() == stored.keys()
    assert "too many blocks" not in [each.operation for each in plan_of(result).deferred]


@pytest.mark.parametrize(
    ("kind", "settings", "steps_with_file"),
    [
        (torch.optim.AdamW, {}, 1),
        (torch.optim.Adam, {"foreach": True}, 1),
        (torch.optim.Adam, {"fused": True}, 1),
        (torch.optim.SGD, {"momentum": 0.9}, 1),
        (torch.optim.RMSprop, {"momentum": 0.9, "centered": True}, 1),
        (torch.optim.Adagrad, {}, 1),
        (torch.optim.Adam, {"amsgrad": True}, 3),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}, 3),
        (torch.optim.Adamax, {}, 3),
        (torch.optim.NAdam, {}, 3),
        (torch.optim.RAdam, {}, 3),
        (torch.optim.Adadelta, {}, 3),
    ],
)
def test_training_goes_on_without_its_checkpoint(kind, settings, steps_with_file, tmp_path, plans):
    def train(optimizer, seeds):
        for seed in seeds:
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.grad = real(*parameter.shape, seed=seed)
            optimizer.step()

    first, second = (kind([torch.nn.Parameter(real(*s)) for s in [(32, 48), (5,)]], **settings) for _ in range(2))
    train(first, [0]), train(second, [0])
    saved = first.state_dict()
    save_file({f"{n}.{key}": t for n, own in saved["state"].items() for key, t in own.items()}, path := tmp_path / "o")
    stored = rt.open_checkpoint(path)
    state = {number: {key: stored[f"{number}.{key}"] for key in own} for number, own in saved["state"].items()}
    second.load_state_dict(saved | {"state": state})
    train(second, range(steps_with_file))
    path.unlink()
    train(second, range(steps_with_file, 10))
    plans.clear()
    train(second, range(10, 20)), train(first, range(20))
    assert not plans
    assert all(map(torch.equal, *[optimizer.param_groups[0]["params"] for optimizer in (first, second)]))


def test_a_running_average_does_not_hold_each_update(opened):
    w, expected = opened(w=real(32, 32))["w"], real(32, 32)
    with (ledger := Ledger()).open():
        for seed in range(50):
            w, expected = (each * 0.9 + real(32, 32, seed=seed) for each in (w, expected))
            assert kept_bytes(ledger) <= 3 * w.nbytes
    assert first_difference(w.materialize(), expected) is None
