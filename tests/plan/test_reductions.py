"""Reductions that are computed slice by slice give eager's bits, and a shard reads only its own slices."""

import os
import runpy
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import regiontensor as rt
from regiontensor.planning.destinations import FileRange
from regiontensor.runtime.plan import Plan
from regiontensor.testing import first_difference, shard_boxes
from regiontensor.trace.wrapping import value_of

QUANTISERS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "quantisers.py"))
REDUCTIONS = [
    *(torch.amax, torch.amin, torch.any, torch.all, torch.sum),
    *(torch.max, torch.min, torch.aminmax, torch.argmax, torch.argmin),
]
VALUES = [
    [0.0, -0.0],
    [0.0, -0.0, -1.0],
    [0.0, -0.0, 1.0],
    [-2.0, 2.0, 1.0],
    [0.0, 3.0, -3.0, float("inf"), float("nan")],
]
"""Few, so that most slices have ties."""

BEFORE = [
    lambda x, y: x,
    lambda x, y: x.float(),
    lambda x, y: x.transpose(0, -1),
    lambda x, y: x.transpose(0, -1).contiguous(),
    lambda x, y: x.flip(-1),
    lambda x, y: x[..., ::2],
    lambda x, y: x.flatten(1)[:, 1:] if x[0].numel() > 1 else x,
    lambda x, y: x[:1].expand(x.shape),
    lambda x, y: x[torch.arange(len(x)) * 7 % len(x)],
    lambda x, y: x * y[..., :1],
    lambda x, y: x > y,
    lambda x, y: torch.cat([x, y], -1),
    lambda x, y: torch.cat([x, y]),
    lambda x, y: torch.stack([x, y], -1).flatten(-2),
    lambda x, y: torch.nn.functional.pad(x, (0, 3, 1, 2), value=1),
    lambda x, y: x * y.amax(-1, keepdim=True),
    lambda x, y: x.cumsum(0),
]


@settings(max_examples=int(os.environ.get("REGIONTENSOR_EXAMPLES", 400)))
@given(st.data())
def test_against_eager_on_random_shards(tmp_path_factory, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    shape, values = (draw(1, 2, 5), draw(1, 3, 40), draw(1, 7, 32, 70, 300)), torch.tensor(draw(*VALUES))
    dtype = draw(torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int8)
    picks = torch.randint(len(values), (2, *shape), generator=torch.Generator().manual_seed(draw(*range(9))))
    tensors = dict(zip("xy", (values if dtype.is_floating_point else values.nan_to_num(7, 9)).to(dtype)[picks].clone()))
    before, magnitudes, reduce, keepdim = draw(*BEFORE), draw(False, True), draw(*REDUCTIONS), draw(False, True)
    dim = draw(-1, 0, 1, None, *[(0, -1), (1, -1)] * (reduce in REDUCTIONS[:5]))

    def convert(x, y):
        operand = before(x, y)
        operand = operand.abs() if magnitudes and operand.dtype != torch.bool else operand
        operand = operand.char() if operand.dtype == torch.bool and "arg" in reduce.__name__ else operand
        own = dim if operand.ndim == 3 or not isinstance(dim, tuple) else (0, 1)
        results = reduce(operand) if dim is None else reduce(operand, dim=own, keepdim=keepdim)
        results = list(results) if isinstance(results, tuple) else [results]
        return [*results, operand * results[0]] if keepdim or dim is None else results

    path = tmp_path_factory.getbasetemp() / "reduced.safetensors"
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    leaves = {name: rt.RegionTensor.leaf(name, shape, dtype) for name in tensors}
    expected = convert(**tensors)
    boxes = [data.draw(shard_boxes(tensor.shape)) for tensor in expected]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("regiontensor.planning.narrowing.LONGEST_SLICE", draw(1 << 16, 50))
        shards = {str(n): tensor[boxes[n]] for n, tensor in enumerate(convert(**rt.open_checkpoint(path)))}
        loaded = rt.load(shards, buffer_size=draw(None, 20_000))
        for n, (tensor, lazy) in enumerate(zip(expected, convert(**leaves))):
            assert first_difference(loaded[str(n)], tensor[boxes[n]]) is None
            assert first_difference(lazy.materialize(tensors), tensor) is None


@pytest.fixture(scope="module")
def weight(tmp_path_factory):
    path = tmp_path_factory.mktemp("weight") / "model.safetensors"
    real = torch.randn(2000, 2048, generator=torch.Generator().manual_seed(0)).bfloat16()
    real[128:256, :128] = 0
    save_file({"w": real}, path)
    return real, rt.open_checkpoint(path)["w"]


@pytest.mark.parametrize("name", ["fp8_by_tensor", "fp8_by_row", "fp8_by_block", "int4_by_group"])
def test_a_quantiser_gives_eagers_bits(weight, name, tmp_path):
    expected, traced = map(QUANTISERS[name], weight)
    rt.save_checkpoint(traced, tmp_path)
    for results in rt.load(traced), load_file(tmp_path / "model.safetensors"):
        assert not any(first_difference(results[key], tensor) for key, tensor in expected.items())


@pytest.mark.parametrize("name", ["fp8_by_row", "fp8_by_block", "int4_by_group"])
def test_a_shard_reads_its_rows_once_for_codes_and_scales(weight, name):
    traced = QUANTISERS[name](weight[1])
    shard = {key: tensor[256:768] if len(tensor) == 2000 else tensor[2:6] for key, tensor in traced.items()}
    plan = rt.RemapLoadPlanner(shard, allow_deferred=False).plan()
    assert plan.bytes_read == 512 * 2048 * 2


def test_a_maximum_over_a_whole_tensor_streams(weight):
    codes = QUANTISERS["fp8_by_tensor"](weight[1])["codes"]
    plan = Plan([("codes", value_of(codes), FileRange(None, 0))])
    assert plan.bytes_read == 2 * weight[0].nbytes and [each.nbytes < 1000 for each in plan.deferred] == [True]


@pytest.mark.parametrize(
    "reduce", [lambda w: w.sum(1), lambda w: w.amax(0), lambda w: w.max(), lambda w: w.abs().argmax(0)]
)
def test_what_depends_on_the_order_stays_whole(weight, reduce):
    [deferred] = rt.RemapLoadPlanner({"w": reduce(weight[1])}).plan().deferred
    assert deferred.nbytes > weight[0].nbytes


def test_many_readers_do_not_each_compute_the_result_again(weight):
    scale = weight[1].abs().amax(1)
    plan = rt.RemapLoadPlanner({str(n): scale * n for n in range(100)}).plan()
    assert len(plan.deferred) == 1 and plan.bytes_read <= 9 * weight[0].nbytes


def test_unwritten_elements_are_refused_though_a_reduction_hides_them(weight):
    with pytest.raises(rt.UnsupportedRegionOp, match="never written"):
        torch.cat([weight[1], weight[1].new_empty(2000, 1)], 1).abs().amax(1).materialize()
