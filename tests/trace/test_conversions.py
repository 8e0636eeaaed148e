"""Conversions that people write: how many blocks they take, what they read, and that nothing blows up."""

import pickle
import subprocess
import sys
import weakref

import einops
import numpy as np
import pytest
import torch

import regiontensor as rt
from regiontensor.regions import blocks
from regiontensor.testing import assert_matches_eager, first_difference, random_tensor

HEADS, GROUPS, HEAD, HIDDEN, INNER = 64, 8, 128, 8192, 28672


def leaf(name, *shape, dtype=torch.bfloat16):
    return rt.RegionTensor.leaf(name, shape, dtype)


def real(*shape, dtype=torch.float32, seed=0):
    return random_tensor(shape, dtype, np.random.default_rng(seed))


def plan_of(tensor):
    return rt.RemapLoadPlanner({"out": tensor}).plan()


def assert_blocks_match(convert, **tensors):
    """`convert` takes the tensors by name, and gives eager's bits with nothing deferred."""

    def checked(given):
        result = convert(**given)
        if any(isinstance(tensor, rt.RegionTensor) for tensor in given.values()):
            assert isinstance(result, rt.RegionTensor) and not plan_of(result).deferred
        return {"out": result}

    assert_matches_eager(checked, tensors)


def rotary(q):
    return q.view(HEADS, 2, HEAD // 2, HIDDEN).transpose(1, 2).reshape(q.shape)


def fused_by_group():
    parts = leaf("q", HEADS * HEAD, HIDDEN), leaf("k", GROUPS * HEAD, HIDDEN), leaf("v", GROUPS * HEAD, HIDDEN)
    return torch.cat([part.view(GROUPS, -1, HIDDEN) for part in parts], 1).view(-1, HIDDEN)


def interleaved(dimension):
    return torch.stack([leaf(name, INNER, HIDDEN) for name in ("gate", "up")], dimension + 1).flatten(
        dimension, dimension + 1
    )


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda: rotary(leaf("q", HIDDEN, HIDDEN)), 1),
        (lambda: rotary(leaf("q", HIDDEN, HIDDEN)).view(HEADS, -1, 2, HIDDEN).transpose(1, 2).reshape(HIDDEN, -1), 1),
        (fused_by_group, 3),
        (lambda: interleaved(0), 2),
        (lambda: interleaved(1), 2),
        (lambda: leaf("embedding", 128256, HIDDEN).flatten(), 1),
    ],
    ids=["rotary", "rotary and back", "qkv", "rows interleaved", "elements interleaved", "flatten"],
)
def test_llama_70b(make, count):
    tensor = make()
    assert len(tensor.blocks) == count
    for shard in *tensor.chunk(8)[::3], tensor.chunk(7)[2]:
        plan = plan_of(shard)
        assert plan.bytes_needed == shard.nbytes and plan.bytes_read <= 1.05 * shard.nbytes


def test_a_plain_box_in_coordinates():
    (block,) = (leaf("w", 6, 10)[2:5, 1::3].T * 2).blocks
    assert (block.offsets, block.lengths, block.source, block.base) == ((0, 0), (3, 3), "w", (2, 1))
    assert (block.steps, block.post) == (((0, 3), (1, 0)), ("mul(2)",))


def dequantised(weight, scale):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None).convert({"weight": [weight], "weight_scale_inv": [scale]})["weight"]


@pytest.mark.parametrize(
    ("weight", "scale"),
    [
        (torch.float8_e4m3fn, torch.float32),
        (torch.float8_e4m3fn, torch.bfloat16),
        (torch.float8_e4m3fn, torch.uint8),
        (torch.int8, torch.float8_e8m0fnu),
    ],
    ids=str,
)
def test_transformers_fp8(weight, scale):
    assert_blocks_match(dequantised, weight=real(256, 384, dtype=weight), scale=real(2, 3, dtype=scale))


def test_an_fp8_shard_reads_only_its_own_weights_and_scales():
    whole = dequantised(leaf("w", 4096, 7168, dtype=torch.float8_e4m3fn), leaf("s", 32, 56, dtype=torch.float32))
    assert len(whole.blocks) == 1
    own = {"w": range(512 * 7168, 1024 * 7168), "s": range(4 * 56 * 4, 8 * 56 * 4)}
    plan = plan_of(whole[512:1024])
    assert all(
        read.position in own[read.file] and read.position + read.length - 1 in own[read.file] for read in plan.reads
    )
    assert plan.bytes_needed == sum(map(len, own.values())) and plan.bytes_read <= 1.001 * plan.bytes_needed


@pytest.mark.parametrize("rows_per_chunk", [1 << 25, 7])
def test_transformers_mxfp4(rows_per_chunk):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def convert(packed, scales):
        return convert_moe_packed_tensors(packed, scales, rows_per_chunk=rows_per_chunk)

    def lazily(packed, scales):
        if not isinstance(packed, rt.RegionTensor):
            return convert(packed, scales)
        with rt.tracing():
            return convert(packed, scales)

    tensors = {"packed": real(2, 6, 3, 16, dtype=torch.uint8), "scales": real(2, 6, 3, dtype=torch.uint8)}
    assert_blocks_match(lazily, **tensors)
    assert_matches_eager(lambda given: {"out": convert(**given)}, tensors)


def nibbles(packed, scale):
    return (((packed.unsqueeze(-1) >> torch.arange(0, 32, 4)) & 15).flatten(-2) - 8).half() * scale


def ragged(weight, scale):
    return (weight.float() * scale.repeat_interleave(8, 0).repeat_interleave(8, 1)[:21, :19]).bfloat16()


def by_dimensions(w):
    from functorch.dim import dims

    head, half, pair, column = dims(sizes=[2, 2, None, None])
    return w[(head, half, pair), column].order((head, pair, half), column)


def test_int4_and_ragged_fp8():
    assert_blocks_match(nibbles, packed=real(6, 4, dtype=torch.int32), scale=real(6, 1, dtype=torch.float16))
    assert_blocks_match(ragged, weight=real(21, 19, dtype=torch.float8_e4m3fn), scale=real(3, 3))


@pytest.mark.parametrize(
    "convert",
    [
        lambda w: einops.rearrange(w, "(h two d) c -> (h d two) c", h=2, two=2),
        lambda w: einops.rearrange([w, w * 2], "n r c -> (r n) c"),
        lambda w: einops.repeat(w, "(h d) c -> (h n d) c", h=3, n=2),
        lambda w: einops.pack([w, w[0]], "* c")[0],
        by_dimensions,
    ],
)
def test_einops_and_first_class_dimensions(convert):
    assert_blocks_match(convert, w=real(12, 5))


@pytest.mark.parametrize(
    "convert",
    [
        lambda w: w.conj(),
        lambda w: w.conj().imag.flip(0),
        lambda w: torch.view_as_real(w.mH.resolve_conj()),
        lambda w: torch.cat([w.conj(), w]).real,
        lambda w: (w.conj().imag.copy_(w.real.clone()), w)[1],
    ],
)
def test_conjugate_and_negative_views(convert):
    assert_blocks_match(convert, w=real(3, 4, dtype=torch.complex64))


def test_a_long_chain():
    def convert(w):
        for index in range(5000):
            w = (w * 1.0001).T if index % 2 else (w + 0.001).view(w.shape)
            w = w - 0.0001
        return pickle.loads(pickle.dumps(w))

    tensor = real(3, 3)
    assert (
        first_difference(convert(leaf("w", 3, 3, dtype=torch.float32)).materialize({"w": tensor}), convert(tensor))
        is None
    )


def test_a_long_chain_of_deferred_operations():
    traced, expected = leaf("w", 5, dtype=torch.float32), (tensor := real(5))
    for _ in range(1500):
        traced, expected = traced.sin(), expected.sin()
    assert first_difference(pickle.loads(pickle.dumps(traced)).materialize({"w": tensor}), expected) is None


@pytest.mark.parametrize("step", [lambda x: x + x, lambda x: x + x.T], ids=["itself", "its transpose"])
def test_doubling(step):
    def convert(w):
        for _ in range(30):
            w = step(w)
        return w

    assert_blocks_match(convert, w=real(4, 4))
    assert len(convert(leaf("w", 4, 4)).blocks[0].post) <= 60


def test_a_permutation_of_150_000_rows(opened):
    tensor, order = (
        real(150_000, 16, dtype=torch.bfloat16),
        torch.from_numpy(np.random.default_rng(0).permutation(150_000)),
    )
    permuted = opened(w=tensor)["w"][order]
    assert "1 block " in repr(permuted)
    plan = plan_of(permuted[1000:2000])
    assert not plan.deferred and plan.bytes_read == 1000 * 16 * 2
    assert first_difference(permuted.materialize(), tensor[order]) is None


@pytest.mark.parametrize(
    "convert",
    [
        lambda w, order: w[order].T.contiguous(),
        lambda w, order: (w * 2)[order, 3:].flip(0),
        lambda w, order: torch.cat([w[:100], w[100:].neg()])[order],
        lambda w, order: w[order][order] + w,
        lambda w, order: w.T[:, order],
        lambda w, order: torch.zeros_like(w).index_put_((order,), w),
    ],
)
def test_irregular_rows(convert):
    order = torch.from_numpy(np.random.default_rng(0).permutation(300))
    assert_blocks_match(lambda w: convert(w, order), w=real(300, 20))


def test_past_the_block_cap_it_is_deferred(opened):
    order = torch.from_numpy(np.random.default_rng(0).permutation(90_000))
    shuffled = opened(w=real(90_000))["w"][order]
    assert [deferred.operation for deferred in plan_of(shuffled).deferred] == ["index"]
    assert first_difference(shuffled.materialize(), real(90_000)[order]) is None


def test_pruning_by_an_irregular_real_mask_reads_nothing():
    mask, tensor = torch.from_numpy(np.random.default_rng(0).random(20_000) < 0.5), real(8, 20_000)
    pruned = leaf("w", 8, 20_000, dtype=torch.float32)[:, mask]
    assert [deferred.operation for deferred in plan_of(pruned).deferred] == ["index"]
    assert first_difference(pruned.materialize({"w": tensor}), tensor[:, mask]) is None


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.__setitem__(w.abs() < 2, 0),
        lambda w: w.__setitem__(w[:, 0] > 0, w[1, 1]),
        lambda w: w.__setitem__(torch.arange(6) > 3, w[1, 1]),
        lambda w: w.__setitem__((slice(None), w[0] > 0), 1.5),
        lambda w: w.__setitem__(slice(None), w[3]),
        lambda w: torch._foreach_add_([w[:2], w[1:3]], 1),
    ],
)
def test_writes_that_stay_blocks(write):
    assert_blocks_match(lambda w: (write(w), w)[1], w=real(6, 5))
    write(tensor := leaf("w", 6, 5))  # it has no file, so reading at once would raise
    assert tensor.sources() == {"w"}


def test_any_bytes_can_be_written_into_a_boolean_storage():
    assert_blocks_match(lambda w: w.view(torch.int32).bitwise_right_shift_(1), w=real(4, 8, dtype=torch.bool))


def test_filling_by_columns_looks_at_few_blocks(monkeypatch):
    pairs, subtract = [], blocks.subtract
    monkeypatch.setattr(blocks, "subtract", lambda *pair: pairs.append(pair) or subtract(*pair))
    source = leaf("w", 300, 5, dtype=torch.float32)
    out = source.new_zeros(5, 300)
    for column in range(300):
        out[:, column] = source[column]
    assert len(pairs) < 2 * 300
    assert first_difference(out.materialize({"w": real(300, 5)}), real(300, 5).T) is None


def test_a_deferred_operation_is_named_and_can_be_refused():
    merged = leaf("w", 64, 32) + 0.5 * (leaf("b", 64, 4) @ leaf("a", 4, 32))
    line = f"{__file__}:{sys._getframe().f_lineno - 1}"
    plan = plan_of(merged)
    assert plan.deferred == [("mm", line, 2 * (64 * 4 + 4 * 32))]  # the product lands in the result
    assert f"mm at {line}" in plan.explain() and merged.sources() == {"w", "a", "b"}
    with pytest.raises(rt.UnsupportedRegionOp, match=f"mm at {line}"):
        rt.RemapLoadPlanner({"out": merged}, allow_deferred=False).plan()


def test_deferred_results_are_made_once_and_freed_after_their_last_use(opened):
    results, alive = [], []

    @torch.library.custom_op("regiontensor_tests::watched", mutates_args=())
    def watched(tensor: torch.Tensor) -> torch.Tensor:
        alive.append(sum(result() is not None for result in results))
        result = tensor * 2
        results.append(weakref.ref(result.untyped_storage()))
        return result

    watched.register_fake(torch.empty_like)
    w = opened(w=real(4, 6))["w"]
    halves = {f"{row}.{half}": part for row in range(4) for half, part in enumerate(watched(w[row]).chunk(2))}
    assert not alive
    assert (
        first_difference(torch.cat(list(rt.load(halves, buffer_size=128).values())), real(4, 6).flatten() * 2) is None
    )
    assert alive == [0, 0, 0, 0]


def test_tracing_imports_neither_dtensor_nor_the_compiler(tmp_path):
    script = """
import sys, torch, regiontensor as rt
rt.save_checkpoint({"w": torch.ones(4, 4)}, sys.argv[1])
w = rt.open_checkpoint(sys.argv[1])["w"]
with rt.tracing():
    out = torch.empty(4, 4)
out[:2], out[2:] = w.view(-1, 4).T[1:3].roll(1), 0
torch.ldexp(out, w.int(), out=out)
results = [out, torch.cat([w, torch.ones(4, 4)]).half() * 2, torch.stack([w, w])[[1, 0]], w.repeat(2, 1), w + w @ w]
results += [torch.arange(4.0)[w.long()], torch.nn.functional.pad(w, (1, 1)), w.sum(0), w.clone().t_()]
results += [w * w[0, 0].item()]
rt.load(dict(zip("abcdefghijk", results)))
print([name for name in ("torch.distributed.tensor", "torch._dynamo", "sympy") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "[]\n"


@pytest.mark.parametrize("product", [torch.matmul, lambda a, b: b @ a, lambda a, b: a.__rmatmul__(b)])
def test_a_batch_of_one_times_a_larger_batch(product):
    generator = torch.Generator().manual_seed(0)
    for size in 5, 7, 65:
        tensors = {
            name: torch.randn(batch, size, size, generator=generator) for name, batch in {"a": 1, "b": 5}.items()
        }
        assert_matches_eager(lambda tensors: {"product": product(tensors["a"], tensors["b"])}, tensors)


def test_a_computed_scalar_meets_a_tile_of_one_element():
    tensors = {"a": torch.tensor([3.0]), "b": torch.tensor([1.0, 2.0])}
    assert_matches_eager(lambda tensors: {"sum": (tensors["a"] * 2)[0] + tensors["b"]}, tensors)


@pytest.mark.parametrize("shuffle", [torch.pixel_shuffle, torch.pixel_unshuffle])
def test_pixel_shuffles_keep_channels_last(shuffle):
    real = torch.arange(192.0).view(3, 2, 8, 4)
    traced, expected = (
        shuffle(x.permute(0, 3, 1, 2), 2) for x in (rt.RegionTensor.leaf("x", real.shape, real.dtype), real)
    )
    assert traced.stride() == expected.stride() and torch.equal(traced.materialize({"x": real}), expected)


def test_shuffled_rows_times_a_stored_scalar():
    order = torch.randperm(300, generator=torch.Generator().manual_seed(0))
    tensors = {"weight": torch.arange(6000.0).view(300, 20), "scale": torch.tensor(0.3), "row": torch.arange(20.0)}
    assert_matches_eager(lambda t: {"out": (t["weight"] * t["scale"] + t["row"])[order]}, tensors)


def test_a_fourier_transform_keeps_the_stride_of_a_dimension_of_one():
    def convert(tensors):
        result = torch.fft.irfft(torch.fft.rfft(tensors["x"].permute(1, 0, 2)))
        return {"result": result, "strides": torch.tensor(result.stride())}

    assert_matches_eager(convert, {"x": torch.arange(36.0).view(1, 4, 9)})
