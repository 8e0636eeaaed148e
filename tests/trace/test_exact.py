"""An operation that stays a block must give eager's bits on any tile, whichever loop of the kernel runs it."""

import functools
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import regiontensor as rt
from regiontensor.testing import assert_matches_eager, first_difference, random_tensor
from regiontensor.trace.rules.exactness import EXACT, EXTREMES

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
EIGHT_BITS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu]
SCALARS = [0, -0.0, 0.0, 1, 3, -2, 0.3, 1e-40, 70000.5, float("inf"), float("nan"), True]


def calls(names, arguments):
    return [f"torch.{name}({arguments})" for name in names.split()]


UNARY = [
    *calls("neg abs reciprocal exp log log2 sqrt tanh sign floor ceil trunc round", "a"),
    *calls("isnan relu bitwise_not logical_not signbit nan_to_num", "a"),
    "torch.nan_to_num(a, 0.3, 1e30, -0.0)",
    *("torch.pow(a, 2)", "torch.pow(a, 3)", "torch.pow(a, 0.5)", "torch.pow(a, 2.0)", "torch.pow(a, 3.0)"),
    *("torch.clamp(a, -0.0, 0.0)", "torch.clamp(a, 0.0, -0.0)", "torch.clamp(a, -2, 3)", "torch.clamp(a, 2, 1)"),
    *(
        f"torch.{name}(a, {bound})"
        for name in ("clamp_min", "clamp_max")
        for bound in ("0", "-0.0", "0.3", "torch.nan")
    ),
]
POWERS = ["torch.exp2(a)", "torch.pow(2, a)"]
BINARY = [
    *calls("add sub rsub mul div eq ne lt le gt ge copysign maximum minimum", "a, b"),
    *(f"torch.logical_{name}(a, b)" for name in ("and", "or", "xor")),
    *(f"torch.bitwise_{name}(a, b)" for name in ("and", "or", "xor", "left_shift", "right_shift")),
    *(f"torch.{name}(a, nonzero(b))" for name in ("floor_divide", "remainder", "fmod")),
    *(f"torch.div(a, nonzero(b), rounding_mode='{mode}')" for mode in ("floor", "trunc")),
    *("a.__lshift__(b)", "a.__rshift__(b)", "torch.add(a, b, alpha=3)", "torch.where(a > 1, a, b)"),
    *(
        "torch.masked_fill(a, b > 1, 3)",
        "torch.clamp(a, b)",
        "torch.clamp(a, b, -b)",
        "torch.clamp_max(a, b)",
        "torch.ldexp(a, b.int() % 300 - 150)",
    ),
]


def nonzero(divisor):
    """Also not -1, which traps with the least integer."""
    if not isinstance(divisor, torch.Tensor):
        return divisor or 5
    return torch.where((divisor == 0) | (divisor == -1), torch.ones_like(divisor), divisor)


@functools.cache
def edges(dtype):
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        sizes = [0, 0.5, 1, 1.5, 2.5, 3, 127, 130, 257, 4e4, 7e4, 3e9, 1e19, info.tiny / 4, info.tiny, info.max, np.inf]
        return torch.tensor([*sizes, *(-float(size) for size in sizes), np.nan], dtype=torch.float64).to(dtype)
    sizes = [0, 1, 2, 7, 8, 15, 16, 31, 32, 63, 64, 127, 128, 257, 2**15, 2**24 + 1, 2**31, 2**63 - 1]
    return torch.tensor([*sizes, *(-size - 1 for size in sizes)]).to(dtype)


@functools.cache
def many(dtype):
    """Every value of a narrow dtype. Of a wide one: its edges, random bits and everyday numbers."""
    if dtype.itemsize <= 2 and dtype != torch.bool:
        return torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
    generator = np.random.default_rng(0)
    bits = torch.from_numpy(generator.integers(0, 2 if dtype == torch.bool else 256, 4096 * dtype.itemsize, np.uint8))
    return torch.cat([edges(dtype), bits.view(dtype), random_tensor([4096], dtype, generator)])


@functools.cache
def some(dtype, seed):
    return torch.cat([edges(dtype), random_tensor([130 - len(edges(dtype))], dtype, np.random.default_rng(seed))])


def symbolic(tensor):
    return rt.RegionTensor.leaf("blank", tensor.shape, tensor.dtype).copy_(tensor)


def check(source, a, b=None, a_view="a", b_view="b"):
    """Whether it stayed a block. If so, whole tiles, tiles with holes and single elements all have eager's bits."""
    function = eval(f"lambda a, b: (lambda a, b: {source})({a_view}, {b_view})")
    try:
        expected = function(a, b)
    except (RuntimeError, TypeError):
        return False
    traced = function(symbolic(a), symbolic(b) if isinstance(b, torch.Tensor) else b)
    boxes = [(...,), (..., slice(1, None, 2)), (..., 1), (..., slice(3, 10)), (-1,) * expected.ndim]
    plan = rt.RemapLoadPlanner({str(box): traced[box] for box in boxes}).plan()
    if plan.deferred and not any(f".{name}(" in source for name in EXTREMES):  # those ask eager about ties
        return False
    for box, loaded in zip(boxes, plan.execute().values()):
        index = first_difference(loaded, expected[box])
        described = f"{source} on {a.dtype} as {a_view} and {getattr(b, 'dtype', b)} as {b_view}, in {box}"
        assert index is None, f"{described}: {loaded[index].item()} instead of {expected[box][index].item()} at {index}"
    return True


def test_every_exact_operation_is_tried():
    assert [name for name in EXACT if not any(f".{name}(" in source for source in UNARY + BINARY + POWERS)] == []


@pytest.mark.parametrize("source", POWERS)
def test_powers_stay_blocks_only_on_whole_numbers_or_where_every_byte_agrees(source):
    assert check(source, many(torch.uint8), a_view="a.float() - 127")
    for dtype in FLOATS:
        assert check(source, many(torch.int16), a_view=f"a.to({dtype}) - 127")
        assert check(source, many(dtype), a_view="(a.floor() - torch.tensor(2.0)).clamp(-2000, 2000)")
        for fraction in "a", "a.floor() - 0.5", "a.ceil() * torch.tensor(0.3)", "a.round().clamp(min=0.3)":
            assert not check(source, many(dtype), a_view=fraction)
    assert not check("torch.pow(3, a)", many(torch.float32), a_view="a.floor()")
    for dtype, scale in itertools.product(FLOATS, (1, 0.013)):
        check(source, many(torch.int8), a_view=f"a.to({dtype}) * {scale}")


@pytest.mark.parametrize("source", UNARY)
def test_unary(source):
    assert sum(check(source, many(dtype)) for dtype in FLOATS + INTEGERS)


@pytest.mark.parametrize("source", BINARY)
def test_binary(source):
    stayed = []
    for dtype in FLOATS + INTEGERS:
        a, b = some(dtype, 0), some(dtype, 1)
        stayed.append(check(source, *(grid.flatten() for grid in torch.meshgrid(a, b, indexing="ij"))))
        stayed.append(check(source, a, b, "a[:, None].expand(-1, 130)"))
        stayed.append(check(source, a, b, "a.expand(130, -1)", "b[:, None]"))
    assert any(stayed)


@pytest.mark.parametrize("source", [f"torch.{name}(a, b)" for name in ("add", "mul", "div", "lt", "ldexp")] + ["b / a"])
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_promotion(source):
    for first, second in itertools.permutations([*FLOATS[:3], torch.int32, torch.uint8], 2):
        a, b = some(first, 0), some(second, 1)
        for views in ("a", "b[:, None]"), ("a", "b[-2]"), ("a", "b[-2:-1]"), ("a[-2]", "b"), ("a[-2:-1]", "b"):
            check(source, a, b, *views)


@pytest.mark.parametrize("source", [source for source in BINARY if "b." not in source])
def test_with_a_number(source):
    for dtype, number in itertools.product([*FLOATS[:3], torch.int32, torch.uint8], SCALARS):
        check(source, some(dtype, 0), number)


@pytest.mark.parametrize("old", FLOATS + INTEGERS + EIGHT_BITS, ids=str)
def test_casts(old):
    for new in FLOATS + INTEGERS + EIGHT_BITS:
        assert check(f"a.to({new})", many(old))
        assert check(f"a.to({new}).clone().to({old})", many(old))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("call", [torch.abs, lambda x: x[2:] * x[:-2], lambda x: x[7] * x, lambda x: x.clone().abs_()])
def test_kernels_that_compute_in_one_byte(call, dtype):
    values = torch.tensor([-0.0, -0.0, 1.5, -2.0, -0.0]).repeat(1001).to(dtype)
    assert_matches_eager(lambda tensors: {"out": call(tensors["x"])}, {"x": values})


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.pad(x, (2,) * 4, "replicate"),
        lambda x: F.pad(x, (2,) * 4, "reflect"),
        lambda x: F.conv2d(x, x[:, :, :3, :3]),
        lambda x: F.conv1d(x[:, :, 0], x[:, :, 1, :3]),
        lambda x: F.max_pool1d(x.flatten(2), 2),
        lambda x: torch.max_pool1d(x.flatten(2), 2),
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.logsigmoid(x),
        lambda x: x // x[0, 0].T,
        lambda x: torch.ldexp(x, x.contiguous()),
        lambda x: torch.fft.fft2(torch.complex(x, x), dim=(0, -1)),
    ],
)
def test_results_of_channels_last_have_eagers_strides(call, opened):
    real = torch.randn(4, 6, 12, 12, generator=torch.Generator().manual_seed(0))
    expected, traced = (call(x.contiguous(memory_format=torch.channels_last)) for x in (real, opened(x=real)["x"]))
    assert traced.stride() == expected.stride()
    assert first_difference(rt.load({"sums": traced.sum(-1)})["sums"], expected.sum(-1)) is None


@pytest.mark.parametrize("call", [torch.sort, torch.frexp, lambda x: [x.argsort(0)], lambda x: [x.nan_to_num()]])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_dimensions_of_one_element_have_eagers_strides(call, order):
    both = torch.ones(4, 1, 6), rt.RegionTensor.leaf("x", (4, 1, 6), torch.float32)
    for step in 1, 2:
        expected, traced = ([each.stride() for each in call(x[..., ::step].permute(order))] for x in both)
        assert traced == expected
