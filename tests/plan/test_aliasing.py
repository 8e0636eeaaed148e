"""Deferred calls take earlier results and new tensors as they are, and the bits stay eager's."""

import pytest
import torch

import regiontensor as rt
from regiontensor.testing import assert_matches_eager

GENERATOR = torch.Generator().manual_seed(0)
SHAPES = {"w": (900, 900), "a": (4, 900), "b": (900, 4)}
TENSORS = {name: torch.randn(shape, generator=GENERATOR) for name, shape in SHAPES.items()}


def plan_of(convert):
    leaves = {name: rt.RegionTensor.leaf(name, tensor.shape, tensor.dtype) for name, tensor in TENSORS.items()}
    return rt.RemapLoadPlanner({"out": convert(**leaves)}).plan()


def check(convert):
    def as_dict(tensors):
        results = convert(**tensors)
        return dict(zip("xy", results if isinstance(results, tuple) else [results]))

    assert_matches_eager(as_dict, TENSORS, threads=3)


@pytest.mark.parametrize(
    "convert",
    [
        lambda w, a, b: b @ a,
        lambda w, a, b: w + (b @ a) * 2,
        lambda w, a, b: (w * 3 + 1) * (b @ a),
        lambda w, a, b: ((product := b @ a) * w + w) * product,
        lambda w, a, b: (w * 3).view(torch.int32).bitwise_xor((b @ a).view(torch.int32)).view(torch.float32),
    ],
)
def test_a_result_is_written_into_its_destination(convert):
    check(convert)
    with torch.inference_mode():
        check(convert)
    assert plan_of(convert).deferred[0].nbytes == 2 * TENSORS["a"].nbytes


@pytest.mark.parametrize(
    "convert",
    [
        lambda w, a, b: (b @ a).T + w,
        lambda w, a, b: (product := b @ a) + product.flip(0),
        lambda w, a, b: (product := b @ a) / product.abs().amax(1, True),
        lambda w, a, b: (product := b @ a) / product.sum(),
        lambda w, a, b: ((product := b @ a) + w, product * 2),
        lambda w, a, b: (b @ a).half(),
        lambda w, a, b: ((product := (b @ a).sigmoid()) * 1, product.clone().sigmoid_()),
        lambda w, a, b: (b @ a)[1:].sum(0),
        lambda w, a, b: (w * 1)[3:].sigmoid_().sum(0),
    ],
)
def test_a_result_with_other_uses_is_not_overwritten(convert):
    check(convert)


def test_a_result_is_the_operand_of_the_next_call():
    plan = plan_of(lambda w, a, b: (b @ a).T.softmax(1).sum(0))
    assert [sum(batch.nbytes for batch in node.batches) for node in plan._schedule.nodes if node.call][-1] == 0
