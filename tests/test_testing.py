import sys

import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

import regiontensor as rt
from regiontensor import testing
from regiontensor.testing import assert_matches_eager, checkpoints, first_difference, shard_boxes

WEIGHTS = {"w": torch.arange(12.0).view(3, 4), "v": torch.ones(3, 4)}


def differently(symbolic, real):
    """A conversion that tells the two runs apart."""
    return lambda tensors: {"out": (symbolic if isinstance(tensors["w"], rt.RegionTensor) else real)(**tensors)}


@settings(max_examples=25)
@given(checkpoints())
def test_drawn_checkpoints_survive_a_conversion(tensors):
    assert_matches_eager(lambda given: {name: torch.stack([x, x]) for name, x in given.items()}, tensors)


@settings(max_examples=10)
@given(checkpoints({"gate": (4, 3), "up": (4, 3)}, [torch.bfloat16]), shard_boxes((3, 8)))
def test_given_shapes_and_boxes(tensors, box):
    assert [(x.shape, x.dtype) for x in tensors.values()] == [((4, 3), torch.bfloat16)] * 2
    assert_matches_eager(lambda x: {"both": torch.cat([x["gate"], x["up"]]).T}, tensors, boxes={"both": [box]})


@pytest.mark.parametrize(
    "wanted", [lambda x: x.ndim == 0, lambda x: x.numel() == 0, lambda x: x.is_floating_point() and x.isnan().any()]
)
def test_checkpoints_include_the_awkward_cases(wanted):
    found = find(
        checkpoints(), lambda tensors: any(map(wanted, tensors.values())), settings=settings(phases=[Phase.generate])
    )
    assert any(map(wanted, found.values()))


@settings(max_examples=25)
@given(st.data(), st.lists(st.integers(0, 5), max_size=3))
def test_boxes_lie_within_the_shape(data, shape):
    box = data.draw(shard_boxes(shape))
    assert all(0 <= part.start <= part.stop <= size for part, size in zip(box, shape, strict=True))


def test_a_failure_names_the_tensor_the_index_and_the_place_read():
    convert = differently(lambda w, v: torch.cat([v, w.flip(1) * 2]), lambda w, v: torch.cat([v, w * 2]))
    with pytest.raises(AssertionError) as failure:
        assert_matches_eager(convert, WEIGHTS)
    assert str(failure.value) == (
        "'out' differs from eager at [3, 0]: 6.0 (0x40c00000) instead of 0.0 (0x00000000). "
        "It was read from w[0, 3], through mul(2)."
    )


@pytest.mark.parametrize(
    ("symbolic", "message"),
    [
        (lambda w, v: w.T, r"'out' is torch.float32 \[4, 3\], but eager gives torch.float32 \[3, 4\]"),
        (lambda w, v: w.double(), "'out' is torch.float64"),
        (lambda w, v: torch.where(w == 0, -0.0, w), r"at \[0, 0\]: -0.0"),
        (lambda w, v: w.cumsum(1), r"at \[0, 2\].*<cumsum>.*computed from \['w'\]"),
        (lambda w, v: torch.zeros_like(w), "a constant"),
        (lambda w, v: torch.zeros(3, 4), "in a real tensor"),
    ],
)
def test_each_kind_of_difference_fails(symbolic, message):
    with pytest.raises(AssertionError, match=message):
        assert_matches_eager(differently(symbolic, lambda w, v: w), WEIGHTS)


def test_a_fault_in_one_shard_fails(monkeypatch):
    def load_wrongly(tensors, **options):
        return {name: x + (name == "w" and x.shape == (2, 4)) for name, x in rt.load(tensors).items()}

    monkeypatch.setattr(testing, "load", load_wrongly)
    with pytest.raises(AssertionError, match=r"at \[1, 0\] in the shard \[1:3, 0:4\]"):
        assert_matches_eager(dict, WEIGHTS)


def test_other_names_fail():
    with pytest.raises(AssertionError, match=r"only eager gives \['Tensor'\]"):
        assert_matches_eager(lambda x: {type(x["w"]).__qualname__: x["w"]}, WEIGHTS)


def test_mistakes_in_the_call():
    with pytest.raises(TypeError, match="must return a dict of tensors, but it returned None"):
        assert_matches_eager(lambda tensors: None, WEIGHTS)
    with pytest.raises(ValueError, match="missing"):
        assert_matches_eager(dict, WEIGHTS, boxes={"missing": []})


def test_the_tensors_given_stay_as_they_were():
    tensors = {"w": torch.ones(2, 3).T}
    assert_matches_eager(lambda x: {"w": x.pop("w").mul_(2).view(-1) + torch.randn(6)}, tensors)
    assert torch.equal(tensors["w"], torch.ones(3, 2))


def test_an_opened_checkpoint_will_do(tmp_path):
    rt.save_checkpoint(WEIGHTS, tmp_path)
    with pytest.raises(AssertionError, match=r"w\[0, 1\]"):
        assert_matches_eager(differently(lambda w, v: w * v, lambda w, v: w * w.roll(1)), rt.open_checkpoint(tmp_path))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.complex64])
def test_nans_are_alike_and_zeros_are_not(dtype):
    first, second = torch.tensor([[torch.nan, 1.0, 0.0]]), torch.tensor([[-torch.nan, 1.0, -0.0]])
    assert first_difference(first.to(dtype), second.to(dtype)) == (0, 2)
    assert first_difference(first[:, :2].to(dtype), second[:, :2].to(dtype)) is None


def test_only_the_strategies_need_hypothesis(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    assert_matches_eager(dict, WEIGHTS)
    for strategy in checkpoints, lambda: shard_boxes([1]):
        with pytest.raises(ImportError, match=r"regiontensor\[testing\]"):
            strategy()
