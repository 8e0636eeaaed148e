"""What a plan promises about coverage, reads, memory and threads."""

import math
import os
import threading
import weakref

import pytest
import torch
from safetensors.torch import save_file
from stored import entry, write_raw

import regiontensor as rt
from regiontensor.plan.buffers import Buffer
from regiontensor.plan.destinations import Fresh
from regiontensor.plan.plan import Plan
from regiontensor.plan.worker import Worker
from regiontensor.regions.blocks import Block, Contents, run
from regiontensor.regions.layout import row_major
from regiontensor.regions.sources import Source
from regiontensor.regions.values import Value


def sparse(directory, *shape):
    size = 2 * math.prod(shape)
    path = write_raw(directory / "model.safetensors", {"w": entry("BF16", shape, 0, size)})
    os.truncate(path, path.stat().st_size + size)
    return rt.open_checkpoint(path)["w"]


@pytest.fixture
def stored(tmp_path):
    tensors = {f"w{index}": torch.full((512, 512), float(index)) for index in range(12)}
    save_file(tensors, tmp_path / "model.safetensors")
    return rt.open_checkpoint(tmp_path)


def test_blocks_that_overlap_are_refused_though_their_sizes_add_up():
    half = Block(run(4, 2), (Source("w", (8,), torch.float32, torch.zeros(8)),))
    value = Value(row_major((8,), torch.float32), Contents([half, half], 8, torch.float32))
    with pytest.raises(AssertionError, match="overlap"):
        Plan([("w", value, Fresh())])


def test_neighbours_share_a_read_and_shared_bytes_are_read_once(stored):
    assert rt.RemapLoadPlanner({"both": torch.cat([stored["w3"], stored["w2"]])}).plan().read_count == 1
    twice = rt.RemapLoadPlanner({"one": stored["w2"], "other": stored["w2"]}).plan()
    assert twice.bytes_read == twice.bytes_needed == 512 * 512 * 4


@pytest.mark.parametrize("convert", [torch.t, torch.Tensor.float, lambda w: w[:, ::2] * w[:, 1::2]])
def test_buffers_do_not_grow_with_a_tensor(convert, tmp_path):
    plan = rt.RemapLoadPlanner({"w": convert(sparse(tmp_path, 1 << 15, 1 << 14))}, buffer_size=16 << 20).plan()
    assert max(read.length for read in plan.reads) <= 16 << 20
    assert 0 < plan.peak_memory <= 16 << 20 and plan.bytes_read < 1.01 * 2**30


def test_a_deferred_result_is_freed_before_the_next_is_made(stored):
    made, alive = [], []

    @torch.library.custom_op("regiontensor_tests::noted", mutates_args=())
    def noted(tensor: torch.Tensor) -> torch.Tensor:
        alive.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref(result := tensor + 1))
        return result

    noted.register_fake(torch.empty_like)
    noted(torch.ones(1))  # torch's first call of a custom operator leaves a cycle that holds its result
    made.clear(), alive.clear()
    loaded = rt.load({name: noted(tensor) * 2 for name, tensor in stored.items()})
    assert alive == [0] * 12 and loaded["w5"].unique().tolist() == [12.0]


def test_progress_rises_to_the_size_of_the_results(stored):
    calls = []
    converted = {name: tensor.half() for name, tensor in stored.items()} | {"sum": stored["w1"].sum(0)}
    loaded = rt.load(converted, threads=3, progress=lambda *call: calls.append(call))
    total = sum(tensor.nbytes for tensor in loaded.values())
    assert len(calls) > 1 and calls == sorted(calls) and calls[-1] == (total, total)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_interrupted_load_leaves_no_thread_and_torch_as_it_was(stored, error):
    def interrupt(*_):
        raise error

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with pytest.raises(error):
            rt.load({name: tensor.half() for name, tensor in stored.items()}, threads=4, progress=interrupt)
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("regiontensor")]
        assert torch.get_num_threads() == 3 and torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    finally:
        torch.set_num_threads(before)


def test_a_plan_can_run_twice_and_its_results_are_apart(stored):
    plan = rt.RemapLoadPlanner({"w": stored["w1"], "product": stored["w1"] @ stored["w2"]}).plan()
    first, second = plan.execute(), plan.execute()
    for tensor in first.values():
        tensor.zero_()
    assert second["w"].unique().tolist() == [1.0] and second["product"].unique().tolist() == [1024.0]


@pytest.mark.parametrize("last", [torch.neg, torch.sigmoid])
def test_outputs_that_share_a_deferred_result_run_together(last, stored, tmp_path, monkeypatch):
    plans = []
    monkeypatch.setattr(Plan, "execute", lambda plan, progress: plans.append(plan))

    def peak(count):
        products = {name: stored[name] @ stored[name] for name in list(stored)[:count]}
        converted = {f"{name}.scale": product.amax(1) for name, product in products.items()}
        converted |= {name: last(product).half() for name, product in products.items()}
        rt.save_checkpoint(converted, tmp_path / str(count))
        rt.load(converted)
        return [plan.peak_memory for plan in plans[-2:]]

    assert peak(12) == peak(2)


def test_threads_that_wait_for_reads_leave_computing_to_a_few(stored, monkeypatch):
    computing, compute = set(), Worker.compute
    monkeypatch.setattr(Worker, "compute", lambda *given: computing.add(threading.get_ident()) or compute(*given))
    monkeypatch.setattr("regiontensor.plan.pool.core_count", lambda: 1)
    loaded = rt.load({name: tensor * 2 + 1 for name, tensor in stored.items()}, threads=8, buffer_size=32 << 20)
    assert len(computing) == 1 and loaded["w3"].unique().tolist() == [7.0]


def test_stages_reuse_the_buffers_of_earlier_ones(stored, monkeypatch):
    made, make = [], Buffer.__init__
    monkeypatch.setattr(Buffer, "__init__", lambda *given: made.append(given[1]) or make(*given))
    weights = torch.cat([stored[f"w{index}"] for index in range(12)])
    converted = {str(index): weights * 2 + weights[index].sum() for index in range(30)}
    assert rt.load(converted, threads=8)["3"][-1, -1] == 22
    assert len(made) < 8 * 8


def test_flipped_reads_count_towards_the_budget(stored):
    plain, flipped = (rt.RemapLoadPlanner({"w": x * 2}).plan() for x in (stored["w0"], stored["w0"].flip(1)))
    assert flipped.peak_memory > 2 * plain.peak_memory


def test_interleaved_outputs_share_their_reads(tmp_path):
    weight = sparse(tmp_path, 8, 2048, 2048)
    for parts in weight.view(-1, 64).unbind(1), (weight[..., ::2].mT, weight[..., 1::2].mT):
        assert rt.RemapLoadPlanner(dict(zip(map(str, range(64)), parts))).plan().bytes_read < 1.05 * weight.nbytes


def test_kernel_copies_where_pages_line_up(stored, tmp_path, monkeypatch):
    if not hasattr(os, "copy_file_range"):
        pytest.skip("needs Linux")
    rt.save_checkpoint(stored, tmp_path / "first")
    sent, copy = [], os.copy_file_range
    monkeypatch.setattr(os, "copy_file_range", lambda *given: sent.append(copy(*given)) or sent[-1])
    rt.save_checkpoint(rt.open_checkpoint(tmp_path / "first"), tmp_path / "second")
    first, second = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("first", "second"))
    assert first == second and sum(sent) == 12 << 20
