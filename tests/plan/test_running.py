"""What a plan promises about coverage, reads, memory and threads."""

import math
import os
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from stored import assert_same, entry, write_raw

import regiontensor as rt
from regiontensor.planning.destinations import FileRange, Fresh
from regiontensor.planning.overlaps import depths
from regiontensor.regions.blocks import Block, Contents, run
from regiontensor.regions.layout import row_major
from regiontensor.regions.sources import InMemory, Source
from regiontensor.regions.values import Value
from regiontensor.runtime import buffers
from regiontensor.runtime.kernels import Kernel
from regiontensor.runtime.plan import Plan
from regiontensor.runtime.worker import Worker
from regiontensor.trace.wrapping import value_of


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
    half = Block(run(4, 2), (Source("w", (8,), torch.float32, InMemory(torch.zeros(8))),))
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


@pytest.mark.parametrize("buffer_size, most", [(1 << 20, 0), (16 << 20, 7)])
def test_deferred_results_are_held_only_within_the_budget(stored, buffer_size, most):
    made, alive = [], []

    @torch.library.custom_op(f"regiontensor_tests::noted{most}", mutates_args=())
    def noted(tensor: torch.Tensor) -> torch.Tensor:
        alive.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref(result := tensor + 1))
        return result

    noted.register_fake(torch.empty_like)
    noted(torch.ones(1))  # torch's first call of a custom operator leaves a cycle that holds its result
    made.clear(), alive.clear()
    loaded = rt.load({name: noted(tensor) * 2 for name, tensor in stored.items()}, buffer_size=buffer_size)
    assert len(alive) == 12 and max(alive) <= most and loaded["w5"].unique().tolist() == [12.0]


def test_calls_overlap_each_other_and_the_other_work(stored):
    """Each waits for the other two, so none would end if they ran in turn."""
    meeting, met = threading.Barrier(3, timeout=60), []

    @torch.library.custom_op("regiontensor_tests::meet", mutates_args=())
    def meet(tensor: torch.Tensor) -> torch.Tensor:
        meeting.wait()
        return tensor + 1

    def run(worker, job, needs, run=Worker.run):
        if not met and any(tile.program.dtype == torch.float16 for task in job.tasks for tile in task.tiles):
            met.append(meeting.wait())
        run(worker, job, needs)

    meet.register_fake(torch.empty_like)
    converted = {"a": meet(stored["w1"]), "b": meet(stored["w2"]), "c": stored["w3"][:8].half()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Worker, "run", run)
        loaded = rt.load(converted, threads=4)
    assert [tensor.unique().item() for tensor in loaded.values()] == [2, 3, 3]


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
        rt.save_checkpoint(converted, tmp_path / str(count), buffer_size=1 << 20)
        rt.load(converted, buffer_size=1 << 20)
        return [plan.peak_memory for plan in plans[-2:]]

    assert peak(12) == peak(2)


def test_tiles_of_one_shape_share_their_kernel_and_their_task(tmp_path, monkeypatch):
    made, make = [], Kernel.__init__
    monkeypatch.setattr(Kernel, "__init__", lambda *given: made.append(given[1]) or make(*given))
    monkeypatch.setattr(Worker, "_bind", lambda *given, bind=Worker._bind: made.append(None) or bind(*given))
    assert not rt.load({"w": sparse(tmp_path, 1 << 13, 1 << 13).half()}, threads=1)["w"].any()
    assert len([tile for tile in made if tile]) == 1 and len(made) <= 16  # of 128 tiles


@pytest.mark.parametrize("cores", [1, 2, 16, 64])
@pytest.mark.parametrize("convert", [torch.t, torch.Tensor.half])
def test_a_save_uses_every_core(cores, convert, tmp_path, monkeypatch):
    meeting, threads = threading.Barrier(cores, timeout=60), set()

    def run(*_):
        if threading.get_ident() not in threads:
            threads.add(threading.get_ident())
            meeting.wait()

    monkeypatch.setattr("regiontensor.runtime.plan.core_count", lambda: cores)
    monkeypatch.setattr("regiontensor.runtime.plan.memory_size", lambda: cores << 31)
    monkeypatch.setattr("regiontensor.io.local.LocalFile.concurrency", lambda *_: 0)
    monkeypatch.setattr(Worker, "run", run)
    weight = sparse(tmp_path, 1 << 15, 1 << 14)
    Plan([("w", value_of(convert(weight)), FileRange(None, 0))]).execute()
    assert len(threads) == cores


def test_the_default_budget_fits_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("regiontensor.runtime.plan.core_count", lambda: 64)
    monkeypatch.setattr("regiontensor.runtime.plan.memory_size", lambda: 200 << 20)
    assert rt.RemapLoadPlanner({"w": sparse(tmp_path, 1 << 15, 1 << 14).half()}).plan().peak_memory <= 50 << 20


def test_planning_makes_no_tiles(tmp_path, monkeypatch):
    weight = sparse(tmp_path, 1 << 20, 1 << 18)
    monkeypatch.delattr("regiontensor.planning.tasks.cut")
    monkeypatch.delattr("regiontensor.planning.windows._job")
    for destination in Fresh(), FileRange(None, 0):
        assert Plan([("w", value_of(weight.T.float()), destination)]).bytes_needed == weight.nbytes


def test_equal_tensors_are_counted_once_and_add_up(tmp_path):
    weight = sparse(tmp_path, 6, 2048, 2048)
    plan = rt.RemapLoadPlanner({str(n): weight[n, :, : 512 * (1 + n % 2)].T.double() for n in range(6)}).plan()
    assert (plan.read_count, plan.bytes_read) == (len(plan.reads), sum(read.length for read in plan.reads))
    assert plan.bytes_read == plan.bytes_needed


def test_an_absurd_budget_is_refused(stored):
    with pytest.raises(ValueError, match=r"buffer_size=1 would cut .* It counts bytes"):
        rt.load(stored, buffer_size=1)


def test_a_wide_transposition_is_saved_by_boxes(tmp_path):
    """Whole rows would take 7 elements from each row of the source."""
    weight = torch.arange(9001 * 301, dtype=torch.int32).view(9001, 301)
    save_file({"w": weight}, tmp_path / "in.safetensors")
    value = value_of(rt.open_checkpoint(tmp_path / "in.safetensors")["w"].T)
    plan = Plan([("w", value, FileRange(None, 0))], buffer_size=1 << 20)
    assert plan.bytes_read / plan.read_count >= 200 and plan.peak_memory <= 1 << 20
    rt.save_checkpoint(
        {"w": rt.open_checkpoint(tmp_path / "in.safetensors")["w"].T}, tmp_path / "out", buffer_size=1 << 20
    )
    assert torch.equal(load_file(tmp_path / "out" / "model.safetensors")["w"], weight.T)


def test_only_destinations_that_share_a_byte_wait_for_each_other(stored):
    whole, weight = torch.zeros(512, 256), torch.cat([stored[f"w{n}"] for n in range(12)], 1)
    columns = {n: whole[:, n] for n in range(256)}
    assert depths(columns) == {}
    assert depths(columns | {256: whole[3, 5:7], 257: whole[:, 6].view(torch.int32)}) == {256: 1, 257: 2}
    target = {str(n): column for n, column in columns.items()} | {"row": whole[3]}
    rt.load_into(target, {str(n): weight[:, 24 * n] for n in range(256)} | {"row": -stored["w1"][0, :256]}, threads=4)
    assert torch.equal(whole, (torch.arange(256) * 24 // 512).float().repeat(512, 1).index_fill(0, torch.tensor(3), -1))


def test_a_deferred_call_leaves_the_default_dtype_alone(stored, monkeypatch):
    def convert(w):
        integers, out = w.int(), w.clone()
        return {"exp": integers.exp(), "sum": w.sum(0), "count": integers.sum(0), "out": torch.cos(integers, out=out)}

    torch.set_default_dtype(torch.bfloat16)
    try:
        traced, expected = convert(stored["w3"]), convert(stored["w3"].materialize())
    finally:
        torch.set_default_dtype(torch.float32)
    monkeypatch.delattr(torch, "set_default_dtype")
    assert_same(rt.load(traced), expected)


AFTER_A_FORK = """
import os, signal, sys, torch, regiontensor as rt
torch.set_num_threads(2)
w = rt.open_checkpoint(sys.argv[1])["w1"]
converted = {"product": w @ w, "sum": w.sum(), "half": torch.cat([w] * 8).half()}
expected = rt.load(converted)
(expected["product"] @ expected["product"]).exp()
if not (child := os.fork()):
    signal.alarm(60)
    for threads in None, 1:
        loaded = rt.load(converted, threads=threads)
        assert all((loaded[name].numpy() == expected[name].numpy()).all() for name in loaded)
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""

CTRL_C = """
import faulthandler, random, signal, sys, threading, torch, regiontensor as rt
faulthandler.dump_traceback_later(120, exit=True)
tensors = rt.open_checkpoint(sys.argv[1])
target = {name: torch.empty(512, 512) for name in tensors}
plan = rt.RemapLoadPlanner({n: t * 2 + t[0].sum() for n, t in tensors.items()}, threads=4).plan(target)
plan.execute()
signal.signal(signal.SIGALRM, signal.default_int_handler)
chance, interrupts = random.Random(0), 0
while interrupts < 300:
    try:
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 5e-3))
        plan.execute()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        interrupts += 1
        target["w1"].fill_(-1)
        for thread in threading.enumerate()[1:]:
            thread.is_alive() and thread.join()
        assert (target["w1"] == -1).all(), "a thread wrote after the load had raised"
assert plan.execute()["w1"].unique().tolist() == [514]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends signals")
@pytest.mark.parametrize("program", [AFTER_A_FORK, CTRL_C], ids=["after a fork", "Ctrl-C"])
def test_no_hang(stored, tmp_path, program):
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, timeout=300)


def test_nodes_reuse_the_buffers_of_earlier_ones(stored, monkeypatch):
    made, make = [], buffers.new_bytes
    monkeypatch.setattr(buffers, "new_bytes", lambda *given: made.extend(given[1:2]) or make(*given))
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


def test_a_small_output_does_not_hold_all_the_results_that_it_reads(stored):
    last_rows = torch.stack([tensor.cumsum(0)[-1] for tensor in stored.values()])
    assert Plan([("rows", value_of(last_rows), FileRange(None, 0))], buffer_size=4 << 20).peak_memory <= 4 << 20
