"""Reductions that are computed slice by slice give eager's bits, and a shard reads only its own slices."""

import os
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import regiontensor as rt
from regiontensor.planning.destinations import FileRange, Fresh
from regiontensor.runtime.plan import Plan
from regiontensor.testing import first_difference, shard_boxes
from regiontensor.trace.wrapping import value_of

QUANTISERS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "quantisers.py"))
REDUCTIONS = [
    *(torch.amax, torch.amin, torch.any, torch.all, torch.sum, partial(torch.sum, dtype=torch.int8)),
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


EDGES = torch.tensor([-2.0, -0.0, 0.0, 1.0, 2.5])
SELECTIONS = [
    lambda x, y, dim: x.sort(dim),
    lambda x, y, dim: x.sort(dim=dim, descending=True, stable=True),
    lambda x, y, dim: x.topk(-(-x.shape[dim] // 2), dim),
    lambda x, y, dim: x.topk(1, dim, False, False),
    lambda x, y, dim: x.gather(dim, y.argsort(dim)),
    lambda x, y, dim: x.gather(dim, y.argmax(dim, True)[:1]),
    lambda x, y, dim: x.gather(dim, torch.zeros_like(y, dtype=torch.int64).repeat_interleave(2, dim)),
    lambda x, y, dim: EDGES.gather(0, (x > 0).long().flatten()),
    lambda x, y, dim: torch.bucketize(x.contiguous(), EDGES, right=bool(dim)),
    lambda x, y, dim: torch.bucketize(x.contiguous(), EDGES.flip(0), out_int32=True),
    lambda x, y, dim: torch.bucketize(x.contiguous(), y.flatten()[:3].contiguous()),
    lambda x, y, dim: torch.searchsorted(y.contiguous(), x[..., :5].contiguous(), side="right"),
    lambda x, y, dim: torch.searchsorted(y.sort().values.contiguous(), x.contiguous()),
    lambda x, y, dim: torch.frexp(x + 0.0),
    lambda x, y, dim: torch.maximum(x, y),
    lambda x, y, dim: x.clone().clamp_(max=y.amin(dim, True)),
    lambda x, y, dim: torch.minimum(x.amin(dim), torch.zeros(())),
    lambda x, y, dim: torch.clamp(x, -y[..., :1], y.flip(0)),
    lambda x, y, dim: torch.clamp(x, torch.tensor(-1.0), torch.tensor(2.0)),
]
EXAMPLES = settings(max_examples=int(os.environ.get("REGIONTENSOR_EXAMPLES", 300)))


def check_shards(data, directory, function):
    """`function` takes two operands with many ties, and gives a tensor or several."""

    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    shape, values = (draw(1, 2, 5), draw(1, 3, 40), draw(1, 7, 32, 70, 300)), torch.tensor(draw(*VALUES))
    dtype = draw(torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int8)
    picks = torch.randint(len(values), (2, *shape), generator=torch.Generator().manual_seed(draw(*range(9))))
    tensors = dict(zip("xy", (values if dtype.is_floating_point else values.nan_to_num(7, 9)).to(dtype)[picks].clone()))
    before, magnitudes = draw(*BEFORE), draw(False, True)

    def convert(x, y):
        operands = [each.char() if each.dtype == torch.bool else each for each in (before(x, y), before(y, x))]
        results = function(*[each.abs() if magnitudes else each for each in operands])
        return [results] if isinstance(results, torch.Tensor) else results

    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path := directory / "operands.safetensors")
    leaves = {name: rt.RegionTensor.leaf(name, shape, dtype) for name in tensors}
    expected = convert(**tensors)
    boxes = [data.draw(shard_boxes(tensor.shape)) for tensor in expected]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("regiontensor.planning.narrowing.LONGEST_SLICE", draw(1 << 16, 50))
        shards = {str(n): tensor[boxes[n]] for n, tensor in enumerate(convert(**rt.open_checkpoint(path)))}
        loaded = rt.load(shards, buffer_size=draw(None, 20_000))
        rt.save_checkpoint(shards, directory / "saved", overwrite=True, sync=False, buffer_size=draw(None, 20_000))
        saved = load_file(directory / "saved" / "model.safetensors")
        for n, (tensor, lazy) in enumerate(zip(expected, convert(**leaves))):
            assert first_difference(loaded[str(n)], tensor[boxes[n]]) is None
            assert first_difference(saved[str(n)], tensor[boxes[n]]) is None
            assert first_difference(lazy.materialize(tensors), tensor) is None


@EXAMPLES
@given(st.data(), st.sampled_from(REDUCTIONS), st.sampled_from([-1, 0, 1, None, (0, -1), (1, 0)]), st.booleans())
def test_reductions_on_random_shards(tmp_path_factory, data, reduce, dim, keepdim):
    dim = dim[1] if isinstance(dim, tuple) and reduce not in REDUCTIONS[:6] else dim

    def function(x, y):
        results = reduce(x) if dim is None else reduce(x, dim=dim, keepdim=keepdim)
        results = list(results) if isinstance(results, tuple) else [results]
        return [*results, x * results[0]] if keepdim or dim is None else results

    check_shards(data, tmp_path_factory.getbasetemp(), function)


@EXAMPLES
@given(st.data(), st.sampled_from(SELECTIONS), st.sampled_from([-1, 0, 1]))
def test_selections_on_random_shards(tmp_path_factory, data, select, dim):
    check_shards(data, tmp_path_factory.getbasetemp(), lambda x, y: select(x, y, dim))


@pytest.fixture(scope="module")
def weight(tmp_path_factory):
    path = tmp_path_factory.mktemp("weight") / "model.safetensors"
    real = torch.randn(2000, 2048, generator=torch.Generator().manual_seed(0)).bfloat16()
    real[128:256, :128] = 0
    save_file({"w": real}, path)
    return real, rt.open_checkpoint(path)["w"]


@pytest.mark.parametrize("name", ["fp8_by_tensor", "fp8_by_row", "fp8_by_block", "int4_by_group", "mxfp4", "nvfp4"])
def test_a_quantiser_gives_eagers_bits(weight, name, tmp_path):
    expected, traced = map(QUANTISERS[name], weight)
    rt.save_checkpoint(traced, tmp_path)
    for results in rt.load(traced), load_file(tmp_path / "model.safetensors"):
        assert all(first_difference(results[key], tensor) is None for key, tensor in expected.items())


@pytest.mark.parametrize("name", ["fp8_by_row", "fp8_by_block", "int4_by_group", "mxfp4"])
def test_a_shard_reads_its_rows_once_for_codes_and_scales(weight, name):
    traced = QUANTISERS[name](weight[1])
    shard = {key: tensor[256:768] if len(tensor) == 2000 else tensor[2:6] for key, tensor in traced.items()}
    plan = rt.RemapLoadPlanner(shard, allow_deferred=False).plan()
    assert plan.bytes_read == 512 * 2048 * 2


@pytest.mark.parametrize("name", ["fp8_by_row", "fp8_by_block", "int4_by_group", "mxfp4"])
@pytest.mark.parametrize("buffer_size", [None, 4 << 20])
def test_a_save_reads_once_for_codes_and_scales(weight, name, buffer_size):
    traced = QUANTISERS[name](weight[1])
    outputs = [(key, value_of(tensor), FileRange(key, 0)) for key, tensor in traced.items()]
    assert Plan(outputs, buffer_size=buffer_size).bytes_read == weight[0].nbytes


@pytest.mark.parametrize("function", SELECTIONS[:7] + SELECTIONS[8:10] + SELECTIONS[11:])
def test_a_shard_of_a_selection_reads_its_rows(weight, function):
    result = function(weight[1], weight[1] * 2, -1)
    result = result if isinstance(result, torch.Tensor) else result[1]
    rows = 2 if function is SELECTIONS[17] else 1  # its bounds come from the other end
    assert rt.RemapLoadPlanner({"shard": result[:100]}).plan().bytes_read <= 1.05 * rows * 100 * 2048 * 2


@pytest.mark.parametrize("zeros", [[0.0, -0.0], [-0.0, 0.0], [-0.0, 0.0, -1.0], [1.0, -1.0]])
@pytest.mark.parametrize("reduce", [torch.max, torch.amin, lambda x: x.aminmax()[1]])
def test_the_sign_of_a_zero_that_is_the_largest_of_a_whole_tensor(zeros, reduce):
    real = torch.tensor(zeros).repeat(100_001)
    traced = reduce(rt.RegionTensor.leaf("x", real.shape, real.dtype))
    assert rt.RemapLoadPlanner({"x": traced}).plan().deferred[0].nbytes < 1000
    assert first_difference(traced.materialize({"x": real}), reduce(real)) is None


def test_a_zero_minimum_of_what_has_slices_itself(weight):
    def convert(w):
        magnitudes = w.cumsum(1).abs()
        return (magnitudes.amax(1, keepdim=True) - magnitudes).min()

    assert first_difference(convert(weight[1]).materialize(), convert(weight[0])) is None


def test_a_chain_of_zero_minima_reloads_each_once(monkeypatch):
    def convert(w):
        for _ in range(8):
            w = w - w.min()
        return w

    ran, execute, real = [], Plan.execute, torch.randn(300, 300)
    monkeypatch.setattr(Plan, "execute", lambda plan: ran.append(plan) or execute(plan))
    traced = convert(rt.RegionTensor.leaf("w", real.shape, real.dtype))
    assert first_difference(traced.materialize({"w": real}), convert(real)) is None and len(ran) == 8


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_zero_minimum_through_a_storage_reader(tmp_path):
    import torch.distributed.checkpoint as dcp

    real, state = torch.randn(400, 400).relu(), {"w": torch.empty(400, 400)}
    dcp.save({"w": real}, checkpoint_id=tmp_path, no_dist=True)
    w = rt.RegionTensor.leaf("w", real.shape, real.dtype)
    dcp.load(state, storage_reader=dcp.FileSystemReader(tmp_path), planner=rt.RemapLoadPlanner({"w": w - w.min()}))
    assert first_difference(state["w"], real - real.min()) is None


def test_scales_of_rows_and_of_columns_are_not_computed_for_each_tile(weight):
    expected, traced = (w / w.abs().amax(1, keepdim=True) / w.abs().amax(0) for w in weight)
    assert rt.RemapLoadPlanner({"w": traced}).plan().bytes_read <= 2 * weight[0].nbytes
    assert first_difference(traced.materialize(), expected) is None


@pytest.mark.parametrize("buffer_size", [None, 1 << 20])
def test_transposed_codes_do_not_read_their_rows_for_each_tile_or_window(buffer_size, tmp_path):
    def convert(w):
        return (w / w.abs().amax(1, keepdim=True)).T

    traced = convert(w := rt.RegionTensor.leaf("w", (4096, 28672), torch.bfloat16))
    assert Plan([("w", value_of(traced), Fresh())], buffer_size=buffer_size).bytes_read == w.nbytes
    plan = Plan([("w", value_of(traced), FileRange(None, 0))], buffer_size=buffer_size)
    assert plan.bytes_read <= 2.5 * w.nbytes and plan.deferred[0].nbytes < 100_000

    save_file({"w": (real := torch.randn(300, 1000))}, path := tmp_path / "w.safetensors")
    rt.save_checkpoint({"w": convert(rt.open_checkpoint(path)["w"])}, tmp_path / "out", buffer_size=buffer_size)
    assert first_difference(load_file(tmp_path / "out" / "model.safetensors")["w"], convert(real)) is None


def test_reads_that_coincide_in_a_part_of_a_block():
    def convert(w):
        groups = torch.nn.functional.pad(w, (0, 30)).unflatten(1, (-1, 32))
        w = (groups - groups.abs().amax(-1, True) + groups.amin(-1, True)).flatten(1).T
        w = w.clamp(-w.flip(1), w[:1])
        return torch.maximum(w, w.flip(0))

    traced, real = convert(rt.RegionTensor.leaf("w", (50, 130), torch.float32)), torch.randn(50, 130)
    assert first_difference(traced.materialize({"w": real}), convert(real)) is None


def test_a_sum_of_many_maxima_of_many_tensors():
    def convert(tensors):
        return sum(sum(tensors[n : n + 15]).abs().amax(1) for n in range(20))

    reals = {str(n): torch.randn(4, 8) for n in range(35)}
    traced = convert([rt.RegionTensor.leaf(name, (4, 8), torch.float32) for name in reals])
    assert first_difference(traced.materialize(reals), convert([*reals.values()])) is None


def test_a_maximum_over_a_whole_tensor_streams(weight):
    codes = QUANTISERS["fp8_by_tensor"](weight[1])["codes"]
    plan = Plan([("codes", value_of(codes), FileRange(None, 0))])
    assert plan.bytes_read == 2 * weight[0].nbytes and [each.nbytes < 1000 for each in plan.deferred] == [True]


@pytest.mark.parametrize("rearrange", [torch.t, lambda w: w.T.contiguous(), lambda w: torch.cat([w, w.flip(0)], 1)])
def test_a_maximum_streams_in_the_order_of_the_file(weight, rearrange):
    large = rearrange(rt.RegionTensor.leaf("w", (14336, 8192), torch.bfloat16))
    plan = rt.RemapLoadPlanner({"w": large.abs().max()}).plan()
    assert plan.read_count < 1000 and [each.nbytes < 10_000 for each in plan.deferred] == [True]
    expected, traced = ((rearrange(w) > 1).sum() for w in weight)
    assert traced.item() == expected


@pytest.mark.parametrize("reduce", [lambda w: w.sum(1), lambda w: w.amax(0), lambda w: w.abs().argmax(0)])
def test_what_depends_on_the_order_stays_whole(weight, reduce):
    [deferred] = rt.RemapLoadPlanner({"w": reduce(weight[1])}).plan().deferred
    assert deferred.nbytes >= weight[0].nbytes


def test_many_readers_do_not_each_compute_the_result_again(weight):
    scale = weight[1].abs().amax(1)
    plan = rt.RemapLoadPlanner({str(n): scale * n for n in range(100)}).plan()
    assert len(plan.deferred) == 1 and plan.bytes_read <= 9 * weight[0].nbytes


def test_unwritten_elements_are_refused_though_a_reduction_hides_them(weight):
    with pytest.raises(rt.UnsupportedRegionOp, match="never written"):
        torch.cat([weight[1], weight[1].new_empty(2000, 1)], 1).abs().amax(1).materialize()


@pytest.mark.parametrize("name", ["fp8_by_tensor", "fp8_by_block", "int4_by_group", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("cores", [2, 64])
def test_the_default_budget_lets_most_cores_quantise(name, cores):
    traced = QUANTISERS[name](rt.RegionTensor.leaf("w", (8192, 8192), torch.bfloat16))
    plan = rt.RemapLoadPlanner(traced, threads=cores, buffer_size=max(128, 32 * cores) << 20).plan()
    assert plan._limits().threads_for(plan._totals.needs) >= min(cores, 32)
