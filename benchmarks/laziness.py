"""Code whose history grows faster than its values, against eager: `python -m benchmarks.laziness [CASE...]`.

Each run has a process of its own, from a file in the page cache to tensors in memory. Eager reads the file
with `rt.load`. The time is the best of three, in CPU seconds of all threads.
"""

import multiprocessing
import sys
import tempfile
import time
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file

import regiontensor as rt
from benchmarks.measure import counter
from regiontensor.units import size_text


def error_feedback(w):
    for i in range(w.shape[1] - 1):
        w[:, i + 1 :] += (w[:, i] - w[:, i].round())[:, None] * 0.01
    return w


def zero_rows(w):
    w[torch.randperm(len(w))[:1000]] = 0
    return w


def zero_mask(w):
    w[torch.rand(w.shape) < 0.01] = 0
    return w


def butterfly(w):
    for level in range(10):
        first, second = w.view(len(w), -1, 2, 1 << level).unbind(2)
        w = torch.stack([first + second, first - second], 2).view(w.shape)
    return w


def resume(exp_avg, exp_avg_sq):
    parameter = torch.nn.Parameter(torch.zeros(exp_avg.shape))
    parameter.grad = torch.randn(exp_avg.shape)
    optimizer = torch.optim.AdamW([parameter])
    state = {0: {"step": torch.tensor(9.0), "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq.abs()}}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    for _ in range(200):
        optimizer.step()
    return parameter.detach()


def three_looks(w):
    largest = w.abs().max()
    assert largest > 0 and largest.isfinite()
    return w / largest.item()


def items(w):
    largest = w.amax(1)
    return torch.tensor([largest[row].item() for row in range(400)])


def elect(base, deltas):
    deltas = torch.stack(deltas)
    agrees = deltas.sign() == deltas.sum(0).sign()
    return base + (deltas * agrees).sum(0) / agrees.sum(0).clamp(min=1)


def ties(base, *models):
    deltas = [model - base for model in models]
    return elect(base, [d * (d.abs() >= d.abs().flatten().kthvalue(d.numel() // 2).values) for d in deltas])


def dare(base, *models):
    return base + sum((model - base) * torch.bernoulli(torch.full_like(base, 0.5)) / 0.5 for model in models)


CASES = {
    "Error feedback, 64 x 128": (error_feedback, 1, (64, 128)),
    "Error feedback, 4,096 x 1,024": (error_feedback, 1, (4096, 1024)),
    "Zeroing 1,000 rows of 32,000 x 512": (zero_rows, 1, (32000, 512)),
    "Zeroing 1% of 512 x 512": (zero_mask, 1, (512, 512)),
    "Butterfly, 64 x 1,024": (butterfly, 1, (64, 1024)),
    "Butterfly, 4,096 x 1,024": (butterfly, 1, (4096, 1024)),
    "200 steps of AdamW, 512 x 512": (resume, 2, (512, 512)),
    "Three looks at a maximum, 4,096 x 4,096": (three_looks, 1, (4096, 4096)),
    "400 items of one amax, 4,096 x 4,096": (items, 1, (4096, 4096)),
    "TIES of three models, 2,048 x 2,048": (ties, 4, (2048, 2048)),
    "DARE of three models, 2,048 x 2,048": (dare, 4, (2048, 2048)),
}


def run(convert, path, lazy):
    torch.manual_seed(0)
    tensors = rt.open_checkpoint(path)
    result = convert(*(tensors if lazy else rt.load(tensors)).values())
    return result.materialize() if isinstance(result, rt.RegionTensor) else result


def measure(convert, path, lazy):
    """The time, the peak memory and a digest of the result."""
    torch.optim.SGD([torch.zeros(1)]).step()  # its imports
    (rt.open_checkpoint(path)["0"][:8, :8] * 2).sum().item()  # and ours
    Path("/proc/self/clear_refs").write_text("5")
    resident, start = counter("/proc/self/status", "VmRSS"), time.process_time()
    result = run(convert, path, lazy)
    return (
        time.process_time() - start,
        1024 * (counter("/proc/self/status", "VmHWM") - resident),
        zlib.crc32(result.contiguous().numpy()),
    )


def main(cases, words):
    print("| Case | Time | Eager | Times eager | Peak memory | Eager |\n|---|--:|--:|--:|--:|--:|")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["regiontensor", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as directory, context.Pool(1, maxtasksperchild=1) as pool:
        for title, (convert, count, shape) in cases.items():
            if not words or any(word.lower() in title.lower() for word in words):
                path = Path(directory) / "model.safetensors"
                save_file({str(index): torch.randn(shape) for index in range(count)}, path)
                ours, eager = (
                    min(pool.apply(measure, (convert, path, lazy)) for _ in range(3)) for lazy in (True, False)
                )
                assert ours[2] == eager[2], title
                times = f"{ours[0] * 1e3:,.0f} ms | {eager[0] * 1e3:,.0f} ms | {ours[0] / eager[0]:.1f}"
                print(f"| {title} | {times} | {size_text(ours[1])} | {size_text(eager[1])} |", flush=True)


if __name__ == "__main__":
    main(CASES, sys.argv[1:])
