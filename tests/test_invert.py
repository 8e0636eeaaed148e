"""`invert` undoes whatever only moves elements, and refuses the rest by name."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import regiontensor as rt
from regiontensor.testing import checkpoints, first_difference


def leaves(tensors):
    return {name: rt.RegionTensor.leaf(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def assert_same(symbolic, expected):
    assert all(isinstance(tensor, rt.RegionTensor) for tensor in symbolic.values())
    assert symbolic.keys() == expected.keys()
    for name, tensor in rt.load(symbolic).items():
        assert (tensor.shape, tensor.dtype) == (expected[name].shape, expected[name].dtype), name
        assert first_difference(tensor, expected[name]) is None, name


def draw_step(data, first, second):
    """A function from two tensors of these shapes to some that hold all their elements."""

    def integer(low, high):
        return data.draw(st.integers(low, high))

    dimension = integer(0, first.ndim - 1)
    size, number = first.shape[dimension], integer(1, 3)
    divisor = data.draw(st.sampled_from([d for d in range(1, first.numel() + 1) if first.numel() % d == 0]))
    order, cut = data.draw(st.permutations(range(first.ndim))), integer(1, size)
    index = torch.tensor(data.draw(st.permutations([*range(size), *range(integer(0, min(size, 2)))])))
    common = min(first.numel(), second.numel())

    def written(a, b):
        out = a.new_zeros(2 * a.numel() + b.numel())
        out[1 : 2 * a.numel() : 2], out[2 * a.numel() :] = a.flatten(), b.flatten()
        return [out]

    def interleaved(a, b):
        a, b = a.flatten(), b.flatten()
        return [torch.stack([a[:common], b[:common]], 1), a[common:], b[common:]]

    steps = {
        "permute": lambda a, b: [a.permute(order), b],
        "reshape": lambda a, b: [a.reshape(divisor, -1), b],
        "flip": lambda a, b: [a.flip(dimension), b],
        "roll": lambda a, b: [a.roll(cut, dimension), b],
        "split": lambda a, b: [*a.split(cut, dimension), b],
        "deal": lambda a, b: [*[a[start :: number + 1] for start in range(number + 1)], b],
        "overlap": lambda a, b: [a.narrow(dimension, 0, cut), a.narrow(dimension, cut - 1, size - cut + 1), b],
        "join": lambda a, b: [torch.cat([a.flatten(), b.flatten()])],
        "interleave": interleaved,
        "write": written,
        "gather": lambda a, b: [a.index_select(dimension, index), b],
        "pad": lambda a, b: [torch.nn.functional.pad(a, (number, 1)), b],
        "repeat": lambda a, b: [a.repeat_interleave(2, dimension), b],
        "expand": lambda a, b: [a.expand(2, *a.shape).flatten(0, 1), b],
        "unfold": lambda a, b: [a.unfold(dimension, min(size, 2), 1).flatten(-2), b],
        "copy": lambda a, b: [a, a.transpose(0, -1), b],
    }
    return steps[data.draw(st.sampled_from(list(steps)))]


def stepped(tensors, step, first, second):
    rest = [tensor for index, tensor in enumerate(tensors) if index not in (first, second)]
    return [tensor for tensor in rest + step(tensors[first], tensors[second]) if tensor.numel()]


@settings(max_examples=300)
@given(st.data())
def test_random_rearrangements_are_undone(data):
    shape = st.lists(st.integers(1, 5), min_size=1, max_size=3)
    shapes = data.draw(st.dictionaries(st.sampled_from("abcd"), shape, min_size=2))
    original = data.draw(checkpoints(shapes, [torch.bfloat16, torch.float32, torch.int64, torch.uint8]))
    real, symbolic = list(original.values()), list(leaves(original).values())
    for _ in range(data.draw(st.integers(1, 6))):
        if len(real) == 1:
            real, symbolic = (list(tensors[0].flatten().tensor_split(2)) for tensors in (real, symbolic))
        first, second, *_ = data.draw(st.permutations(range(len(real))))
        step = draw_step(data, real[first], real[second])
        real, symbolic = stepped(real, step, first, second), stepped(symbolic, step, first, second)
    if data.draw(st.booleans()):
        real, symbolic = (
            [tensor.double() if tensor.is_floating_point() else tensor for tensor in side] for side in (real, symbolic)
        )
    # The inverse comes from leaves with no values, so all that it gives is taken from its argument.
    inverse = rt.invert({f"t{index}": tensor for index, tensor in enumerate(symbolic)})
    assert_same(inverse({f"t{index}": tensor for index, tensor in enumerate(real)}), original)


def inverse_of(convert, dtype=torch.float32):
    return rt.invert(convert(rt.RegionTensor.leaf("w", (4, 6), dtype)))


W = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))


def test_a_file_converts_back_by_reading_only_what_is_asked_for(tmp_path):
    inverse = rt.invert({"qk": torch.cat(list(leaves({"q": W, "k": W}).values()))})
    save_file({"qk": torch.cat([W, -W])}, tmp_path / "tuned.safetensors")
    original = inverse(rt.open_checkpoint(tmp_path / "tuned.safetensors"))
    assert_same(original, {"q": W, "k": -W})
    assert rt.RemapLoadPlanner({"k": original["k"]}).plan().bytes_read == W.nbytes


def test_padding_and_new_tensors_are_dropped():
    converted = {"padded": torch.cat([leaves({"w": W})["w"], torch.rand(1, 6)]), "new": torch.ones(2)}
    inverse = rt.invert(converted, allow_real=True)
    padded = torch.cat([W, W[:1]])
    assert_same(inverse({"padded": padded, "new": torch.zeros(2)}), {"w": W})
    original = inverse({"padded": padded})
    padded.zero_()  # as in eager, this comes too late to matter
    assert_same(original, {"w": W})


def test_constant_padding_needs_no_option():
    inverse = inverse_of(lambda w: {"padded": torch.cat([torch.zeros(2, 6), w, torch.full((1, 6), torch.nan)])})
    assert_same(inverse({"padded": torch.cat([W[:2], W, W[:1]])}), {"w": W})


def test_the_first_exact_copy_that_is_given_counts():
    inverse = inverse_of(lambda w: {"rounded": w.half(), "twice": w.repeat(2, 1), "last": w})
    given = {"rounded": W.half(), "twice": torch.cat([W + 1, W + 2]), "last": W + 3}
    for name, expected in ("twice", W + 1), ("last", W + 3), ("rounded", W.half().float()):
        assert_same(inverse(given), {"w": expected})
        del given[name]
    with pytest.raises(rt.CheckpointError, match="'twice' is missing, and 'w' needs it"):
        inverse(given)


def test_casts_are_cast_back_and_nothing_else_is():
    assert_same(inverse_of(lambda w: {"c": w.half().float()}, torch.bfloat16)({"c": W}), {"w": W.bfloat16()})
    assert_same(inverse_of(lambda w: {"c": w.T}, torch.bfloat16)({"c": W.T}), {"w": W})
    inverse = inverse_of(lambda w: {"bits": w.half().view(torch.int16).int()})
    assert_same(inverse({"bits": W.half().view(torch.int16).int()}), {"w": W.half().float()})


def test_rows_in_any_order(tmp_path):
    table = torch.randn(3000, 8)
    order = torch.cat([torch.randperm(3000), torch.arange(5)])
    save_file({"table": table}, tmp_path / "model.safetensors")
    inverse = rt.invert({"rows": rt.open_checkpoint(tmp_path)["table"][order]})
    assert_same(inverse({"rows": -table[order]}), {"table": -table})


def test_views_of_one_stored_storage(tmp_path):
    torch.save({"q": W[:2], "k": W[2:3].T, "v": W[3:], "tied": W[3:]}, tmp_path / "model.pt")
    stored = rt.open_checkpoint(tmp_path / "model.pt")
    inverse = rt.invert({"k": stored["k"].flip(0), "v": stored["v"]})
    assert_same(inverse({"k": W[:1].T.flip(0), "v": W[1:2]}), {"k": W[:1].T, "v": W[1:2], "tied": W[1:2]})
    with pytest.raises(rt.UnsupportedRegionOp, match="drops 6 of the 12 elements of 'q'"):
        rt.invert({"half": stored["q"][0], "v": stored["v"]})


def zeroed(w):
    w[0, :2] = 0
    return w


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda w: w[:3], "slicing, indexing or overwriting drops 6 of the 24 elements of 'w'"),
        (lambda w: torch.cat([w[:2], w[1:3]]), "slicing.* drops 6 of the 24 elements of 'w'"),
        (zeroed, "overwriting drops 2 of the 24"),
        (lambda w: (w * 2).half(), r"from 'w' through mul\(2\)"),
        (lambda w: w + torch.ones(1), "from 'w' through add"),
        (lambda w: w - w.flip(0), "from 'w' through sub"),
        (lambda w: (w @ w.T).T, r"from 'w' through mm at .*test_invert\.py:\d+"),
        (lambda w: w.view(torch.uint8), r"from 'w' through view\(torch\.uint8\)"),
    ],
)
def test_refusals_name_the_tensor_and_the_operation(convert, message):
    with pytest.raises(rt.UnsupportedRegionOp, match=f"Cannot invert 'out': .*{message}"):
        inverse_of(lambda w: {"out": convert(w)})


def test_results_that_say_nothing_or_two_things_are_refused(tmp_path):
    with pytest.raises(rt.UnsupportedRegionOp, match="no tensor says where it came from"):
        rt.invert({"w": W}, allow_real=True)
    save_file({"w": W}, tmp_path / "model.safetensors")
    with pytest.raises(rt.UnsupportedRegionOp, match="two tensors called 'w'"):
        rt.invert({"both": torch.cat([rt.open_checkpoint(tmp_path)["w"] for _ in range(2)])})


@pytest.mark.parametrize(
    "finish",
    [
        lambda out, other: out,
        lambda out, other: out.T.double(),
        lambda out, other: torch.cat([other, out]),
        lambda out, other: torch.cat([other, torch.cat([out, out]).double()]),
    ],
)
def test_a_filled_tensor_needs_tracing(tmp_path, finish):
    def convert(tensors):
        out = torch.zeros(5, 6)
        out[:4] = tensors["w"]
        return {"out": finish(out, tensors["other"]), "other": tensors["other"]}

    original = {"w": W, "other": -W}
    save_file(original, tmp_path / "model.safetensors")
    with pytest.raises(rt.UnsupportedRegionOp, match=r"'out': it holds real values.*tracing\(\).*allow_real=True"):
        rt.invert(convert(rt.open_checkpoint(tmp_path)))
    with rt.tracing():
        converted = convert(rt.open_checkpoint(tmp_path))
    assert_same(rt.invert(converted)(convert(original)), original)


def test_arguments_that_do_not_fit_are_refused():
    inverse = inverse_of(lambda w: {"t": w.T})
    with pytest.raises(rt.CheckpointError, match=r"'t' has shape \[4, 6\], but the conversion gives \[6, 4\]"):
        inverse({"t": W})
    with pytest.raises(rt.CheckpointError, match="makes no 'head'"):
        inverse({"t": W.T, "head": W})
    with pytest.raises(TypeError, match="state_dict"):
        inverse(torch.nn.Linear(1, 1))
