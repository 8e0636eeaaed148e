"""A call that repeats an earlier one on other sources gives eager's result too."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from trace_programs import DTYPES, STORED, Program
from trace_templates import EVERYTHING, VIEWS

import regiontensor as rt
from regiontensor.testing import assert_matches_eager, random_tensor
from regiontensor.trace import replay


class Reopened:
    """Each tensor taken from it has a source of its own."""

    def __init__(self, path):
        self.path = path

    def __getitem__(self, name):
        return rt.open_checkpoint(self.path)[name]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Two of what `stored` gives, with other values."""
    generator, pairs = np.random.default_rng(1), []
    for _ in range(2):
        tensors = {str(dtype): random_tensor([STORED], dtype, generator) for dtype in DTYPES}
        save_file(tensors, path := tmp_path_factory.mktemp("twin") / "model.safetensors")
        pairs.append((tensors, Reopened(path)))
    return pairs


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(replay, "_OUTCOMES", {})


def weights(count, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return {f"w{index}": (9 * torch.randn(4, 6, generator=generator)).to(dtype) for index in range(count)}


@pytest.mark.parametrize("template", EVERYTHING)
def test_each_operation_matches_eager_the_second_time(twins, template):
    for seed, view in enumerate(["{x}", *random.Random(template).sample(VIEWS, 3)]):
        for stored in twins:
            program = Program(stored)
            program.step(view, seed)
            program.step(template, seed)
        program.check(seed)


def test_a_repeated_call_reaches_no_rule(monkeypatch):
    def dequantised(name):
        weight = rt.RegionTensor.leaf(name, (4, 6), torch.float8_e4m3fn)
        scale = rt.RegionTensor.leaf(f"{name}.scale", (2, 3), torch.float32)
        return (weight.float() * scale.repeat_interleave(2, 0).repeat_interleave(2, dim=1)).bfloat16()

    dequantised("first")
    monkeypatch.setattr(rt.RegionTensor, "_dispatch", None)
    assert dequantised("second").sources() == {"second", "second.scale"}


def test_a_repeated_quantiser_reaches_no_rule_after_its_reduction(monkeypatch):
    for name in "first", "second":
        weight = torch.nn.functional.pad(rt.RegionTensor.leaf(name, (4, 6), torch.bfloat16), (0, 2))
        largest = weight.abs().amax(1, keepdim=True)
        if name == "second":
            monkeypatch.setattr(rt.RegionTensor, "_dispatch", None)
        codes = (weight / largest + largest).char()
    assert codes.sources() == {"second"}


@pytest.mark.parametrize("order", [1, -1])
def test_one_source_twice_is_not_taken_for_two(order):
    def convert(tensors):
        pairs = [("w0", "w0"), ("w0", "w1"), ("w1", "w0"), ("w1", "w1")][::order]
        return {a + b: tensors[a].half() - tensors[b] * 2 for a, b in pairs}

    assert_matches_eager(convert, weights(2))


def test_equal_numbers_of_other_kinds_are_kept_apart():
    def convert(tensors):
        return {repr(number): tensors["w0"] * number for number in (1, 1.0, True, 0, 0.0, -0.0, False)}

    assert_matches_eager(convert, weights(1, torch.int8))
    assert_matches_eager(convert, {"w0": weights(1)["w0"] > 0})


def test_a_repeated_result_shares_nothing():
    def convert(tensors):
        first, second, third = (tensors["w0"].clone() for _ in range(3))
        second[1:].mul_(2)
        tensors["w0"].zero_()
        return {"first": first + 1, "second": second + 1, "third": third + 1, "w0": tensors["w0"] + 1}

    assert_matches_eager(convert, weights(1))


def test_counts_are_read_each_time():
    def convert(tensors):
        return {name: tensors["w0"].repeat_interleave(tensors[name], 0, output_size=6) for name in "ab"}

    assert_matches_eager(convert, {**weights(1), "a": torch.tensor([1, 2, 3, 0]), "b": torch.tensor([0, 3, 2, 1])})


@pytest.mark.parametrize(
    "call",
    [
        lambda x, number: x.clamp(0, number),
        lambda x, number: x.clamp(number * 2, 100),
        lambda x, number: torch.rsub(x, 1, number),
        lambda x, number: x.roll(number),
    ],
)
def test_a_tensor_that_stands_for_a_number_is_read_each_time(call):
    def convert(tensors):
        return {name: call(tensors["w0"], tensors[name]) for name in "ab"}

    assert_matches_eager(convert, {**weights(1, torch.int32), "a": torch.tensor(2), "b": torch.tensor(5)})


def test_modes_and_flags_are_followed():
    def leaf(dtype=torch.float32):
        return rt.RegionTensor.leaf("w", (4, 6), dtype)

    assert not (leaf() * 2).requires_grad
    assert (leaf().requires_grad_() * 2).requires_grad
    with torch.inference_mode():
        assert (leaf() * 2).is_inference()
    assert not (leaf() * 2).is_inference()
    assert (leaf(torch.int8) / 2).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert (leaf(torch.int8) / 2).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_nothing_remembered_keeps_a_file(opened):
    tensor = opened(**weights(1))["w0"].half() * 2
    file = weakref.ref(tensor._storage.contents.blocks[0].sources[0].origin.file)
    del tensor
    gc.collect()
    assert file() is None
