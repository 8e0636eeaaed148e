"""Running jobs on threads."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from regiontensor.internals import one_torch_thread, rest_torch_threads
from regiontensor.plan.buffers import Temporaries
from regiontensor.plan.tasks import Tile
from regiontensor.plan.threads import Team
from regiontensor.plan.windows import DeviceRange
from regiontensor.plan.worker import Job, Worker
from regiontensor.regions.deferred import Call
from regiontensor.storage.rate_limits import interrupt_waits
from regiontensor.storage.system import core_count, reuse_temporaries

_WORTH_THREADS = 2 << 20
_SAMPLES = 8
_DEVICE_THREADS = 4


class Pool:
    """The threads and buffers of one run of a plan. `results` holds those of the deferred calls that jobs read."""

    def __init__(self, results: Mapping[Call, list[torch.Tensor]], threads: int | None, buffer_size: int) -> None:
        self._results, self._threads, self._buffer_size = results, threads, buffer_size
        self._temporaries = Temporaries()
        self._workers = [Worker(results, self._temporaries)]
        self._helpers: list[Team] = []
        """A thread for each worker but the first. Temporaries stay with a thread, so stages use the same few."""
        self._computers = Team(0)
        reuse_temporaries()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is KeyboardInterrupt:
            interrupt_waits()
        for team in *self._helpers, self._computers:
            team.close()

    def run(self, jobs: Sequence[Job], finished: Callable[[int], None] | None) -> None:
        """Returns, or raises the first failure, only when no thread is writing any more.

        An interrupt may leave an errand running, which leaving the pool waits for.
        """
        if not jobs:
            return
        scratch = max([task.scratch for job in jobs for task in job.tasks])
        staging = max([job.nbytes for job in jobs if job.destination], default=0)
        devices = {job.destination.memory.device for job in jobs if isinstance(job.destination, DeviceRange)}
        gpus = [device for device in devices if device.type == "cuda"]
        for device in gpus:
            # Our streams must not overtake work that is queued on the destinations.
            torch.cuda.synchronize(device)
        threads = self._threads or max(_useful_threads(jobs), _DEVICE_THREADS if gpus else 1)
        working = max([task.working for job in jobs for task in job.tasks])
        # Counting the cores for the first time takes a tenth of a small load.
        computing = min(core_count(), self._fitting(2 * working)) if threads > 1 else 1
        threads = min(threads, len(jobs), self._fitting(scratch + staging, computing * working))
        self._staff(threads, scratch + staging, computing * working)
        remaining, lock, stopped = iter(jobs), threading.Lock(), False
        compute = self._handing_over(computing) if working and threads > computing else Worker.compute

        def work(worker: Worker) -> None:
            nonlocal stopped
            try:
                worker.reserve(scratch, staging, bool(gpus))
                with _as_a_worker():
                    while not stopped:
                        with lock:
                            job = next(remaining, None)
                        if job is None:
                            return
                        worker.run(job, compute)
                        if finished is not None:
                            with lock:
                                finished(job.nbytes)
            finally:
                stopped = True

        if threads > 1:
            rest_torch_threads()
        others = []
        try:
            for helper, worker in zip(self._helpers, self._workers[1:threads]):
                others.append(helper.submit(partial(work, worker)))
            work(self._workers[0])
        except KeyboardInterrupt:
            interrupt_waits()
            raise
        finally:
            stopped = True
            for other in others:
                other.wait()
        for other in others:
            other.finish()

    def _staff(self, threads: int, each: int, taken: int) -> None:
        """Have workers for `threads`, which need `each` bytes. Others stay for later stages, if their buffers fit."""
        while len(self._workers) < threads:
            self._workers.append(Worker(self._results, self._temporaries))
            self._helpers.append(Team(1))
        held = taken + sum([max(worker.size, each * (index < threads)) for index, worker in enumerate(self._workers)])
        while held > self._buffer_size and len(self._workers) > threads:
            held -= self._workers.pop().size
            self._helpers.pop().close()

    def _handing_over(self, computing: int) -> Callable[[Worker, list[Tile]], None]:
        """Temporaries stay with the thread that made them, so threads that are there to wait for reads make none."""
        if computing != self._computers.size:
            self._computers.close()
            self._computers = Team(computing)
        return lambda worker, tiles: self._computers.submit(partial(_as_a_worker()(worker.compute), tiles)).finish()

    def _fitting(self, size: int, taken: int = 0) -> int:
        """How many threads can each have `size` bytes. One always may."""
        return max((self._buffer_size - taken) // max(size, 1), 1)


@contextmanager
def _as_a_worker() -> Iterator[None]:
    with torch.inference_mode(), torch.autocast("cpu", enabled=False), one_torch_thread():
        yield


def _useful_threads(jobs: Sequence[Job]) -> int:
    """One for each core, or more where reads wait for a disk or a network."""
    if len(jobs) < 2:
        return 1
    sampled = jobs[:: max(len(jobs) // _SAMPLES, 1)]
    transfers = [task.transfers[0] for job in sampled for task in job.tasks[:1] if task.transfers]
    if sum([job.nbytes for job in jobs]) < _WORTH_THREADS and not any(transfer.file.remote for transfer in transfers):
        return 1
    return max([core_count(), *[transfer.file.concurrency(transfer.position) for transfer in transfers]])
