"""Running jobs on threads."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from regiontensor.internals import use_one_torch_thread
from regiontensor.plan.windows import DeviceRange
from regiontensor.plan.worker import Job, Worker
from regiontensor.regions.deferred import Call
from regiontensor.storage.system import core_count

_WORTH_THREADS = 2 << 20
_SAMPLES = 8
_DEVICE_THREADS = 4


def run_jobs(
    jobs: Sequence[Job],
    results: Mapping[Call, list[torch.Tensor]],
    finished: Callable[[int], None] | None,
    threads: int | None,
    buffer_size: int,
) -> None:
    """Returns, or raises the first failure, only when no thread is writing any more."""
    scratch = max([task.scratch for job in jobs for task in job.tasks], default=0)
    staging = max([job.nbytes for job in jobs if job.destination], default=0)
    devices = {job.destination.memory.device for job in jobs if isinstance(job.destination, DeviceRange)}
    gpus = [device for device in devices if device.type == "cuda"]
    for device in gpus:
        # Our streams must not overtake work that is queued on the destinations.
        torch.cuda.synchronize(device)
    threads = threads or max(_useful_threads(jobs), _DEVICE_THREADS if gpus else 1)
    threads = min(threads, len(jobs), max(buffer_size // max(scratch + staging, 1), 1))
    remaining, lock, stopped = iter(jobs), threading.Lock(), threading.Event()

    def work() -> None:
        worker = Worker(results, scratch, staging, bool(gpus))
        try:
            with torch.inference_mode():
                while not stopped.is_set():
                    with lock:
                        job = next(remaining, None)
                    if job is None:
                        return
                    worker.run(job)
                    if finished is not None:
                        with lock:
                            finished(job.nbytes)
        except BaseException:
            stopped.set()
            raise

    if threads <= 1:
        return work()
    with ThreadPoolExecutor(threads, "regiontensor", use_one_torch_thread) as pool:
        try:
            for future in [pool.submit(work) for _ in range(threads)]:
                future.result()
        finally:
            stopped.set()


def _useful_threads(jobs: Sequence[Job]) -> int:
    """One for each core, or more where reads wait for a disk or a network."""
    if len(jobs) < 2:
        return 1
    sampled = jobs[:: max(len(jobs) // _SAMPLES, 1)]
    transfers = [task.transfers[0] for job in sampled for task in job.tasks[:1] if task.transfers]
    if sum([job.nbytes for job in jobs]) < _WORTH_THREADS and not any(transfer.file.remote for transfer in transfers):
        return 1
    return max([core_count(), *[transfer.file.concurrency(transfer.position) for transfer in transfers]])
