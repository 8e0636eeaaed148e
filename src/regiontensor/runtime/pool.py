"""Running a plan's graph on threads, within a budget of memory."""

import _thread
import heapq
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from regiontensor.compat import torch_threads, without_overrides
from regiontensor.io.rate_limits import interrupt_waits
from regiontensor.planning.batches import Job, Needs, jobs
from regiontensor.planning.destinations import Memory
from regiontensor.planning.schedule import Node
from regiontensor.regions.deferred import Call
from regiontensor.runtime.buffers import temporary
from regiontensor.runtime.calls import run_call
from regiontensor.runtime.worker import Worker

_CALLS_AT_ONCE = 2
"""Each runs on as many threads as in eager, since their number can change how a sum is rounded."""

_JOBS_A_THREAD, _SMALLEST_JOB, _LARGEST_JOB = 8, 4 << 20, 64 << 20

Results = dict[Any, list[torch.Tensor]]


class Limits(NamedTuple):
    threads: int
    buffers: int
    """Bytes for the buffers of all threads."""

    deferred: int
    """Bytes for the operands and results of deferred calls. One that needs more runs when nothing else does."""

    def threads_for(self, needs: Needs) -> int:
        """How many can have the buffers that they need. One always may."""
        return max(min(self.threads, self.buffers // max(sum(needs), 1)), 1)


class Pool:
    """One run. A node starts when all that it waits for is done, and a deferred call only as memory allows.

    Args:
        tensors: The destinations.
        results: What live sources lend. The results of calls join them.
        gpus: Those that are read or written. Every thread uses the streams that are current now.
        finished: Called with the bytes that a job has put into destinations, from one thread at a time.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        tensors: dict[Memory, torch.Tensor],
        results: Results,
        limits: Limits,
        gpus: Sequence[torch.device],
        finished: Callable[[int], None] | None,
    ) -> None:
        self.tensors, self.results, self._limits, self._finished = tensors, results, limits, finished
        self._streams = [torch.accelerator.current_stream(device) for device in gpus]
        self._torch_threads = torch.get_num_threads()
        self._workers: dict[int, Worker] = {}
        self._lock = threading.RLock()
        """Guards all that follows."""
        self._changed = threading.Condition(self._lock)
        self._uses = Counter([call for node in nodes for call in node.needs])
        self._blockers = {node: len(node.needs) + len(node.after) for node in nodes}
        self._followers: defaultdict[Node | Call, list[tuple[int, Node]]] = defaultdict(list)
        self._unadmitted: list[tuple[int, Node]] = []
        self._held = 0
        self._unfinished: dict[Node, int] = {}
        """The jobs of each node that has started and is not done."""
        self._running: list[tuple[tuple[int, int], Node, Iterator[Job]]] = []
        self._next: tuple[Node, Job] | None = None
        self._calls: deque[Node] = deque()
        self._needs, self._allowed = Needs(), limits.threads
        self._idle, self._is_busy = 0, False
        self._error: BaseException | None = None
        for index, node in enumerate(nodes):
            for awaited in *node.needs, *node.after:
                self._followers[awaited].append((index, node))
            if not self._blockers[node]:
                self._release(index, node)

    def supply(self, call: Call, result: torch.Tensor) -> None:
        """Between runs, give the result of a call that has no function."""
        if self._uses[call]:
            self.results[call] = [result]
        self._announce(call)

    def run(self) -> None:
        """Does all that can be done. Returns, or raises the first failure, only when no thread is writing any more."""
        if self._is_busy:
            raise RuntimeError("The load cannot go on, since an earlier part of it failed.")
        self._admit()
        self._is_busy, self._stopped = True, False
        self._threads: list[threading.Thread] = []
        # A call needs a new thread: in a forked child, the OpenMP threads of the one that forked are gone.
        if not self._unfinished or (self._limits.threads == 1 and not self._limits.deferred):
            self._work(0)
        else:
            self._run_threads()
        self._is_busy = False

    def _run_threads(self) -> None:
        # This thread only waits, so Ctrl-C cannot land in the middle of a step, or leave a lock taken.
        first_ended, began = threading.Lock(), []
        first_ended.acquire()

        def first() -> None:
            began.append(True)
            try:
                self._serve(0)
                for thread in self._threads:  # each was started, if it could be, by one that came before it
                    if thread.ident:
                        thread.join()
            finally:
                first_ended.release()

        def launch() -> None:
            try:
                thread.start()
            except RuntimeError as error:
                self._error = error
                first_ended.release()

        thread = threading.Thread(target=first, name="regiontensor")
        try:
            _thread.start_new_thread(launch, ())  # `Thread.start` has locks of its own that an interrupt can corrupt
            with first_ended:
                pass
        except KeyboardInterrupt:
            interrupt_waits()
            raise
        finally:
            self._stopped = True
            if began:  # otherwise it finds the pool stopped before it writes
                with first_ended:
                    thread.join()
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def _serve(self, number: int) -> None:
        try:
            for stream in self._streams:
                torch.accelerator.set_stream(stream)
            self._work(number)
        except BaseException as error:
            self._error, self._stopped = self._error or error, True
        finally:
            with self._lock:
                self._changed.notify_all()

    def _work(self, number: int) -> None:
        worker = self._workers.setdefault(number, Worker(self.tensors, self.results, bool(self._streams)))
        with without_overrides(), torch.inference_mode(), torch.autocast("cpu", enabled=False), torch_threads(1):
            while taken := self._take(number):
                node, job, recruit = taken
                if recruit:
                    recruit.start()  # this waits, so the lock is not held
                if job is None:
                    assert node.call is not None
                    with torch_threads(self._torch_threads):
                        self.results[node.call] = self._run_call(node.call, node)
                    with self._lock:
                        self._finish(node)
                else:
                    worker.run(job, self._needs)
                    with self._lock:
                        if self._finished is not None and node.call is None:
                            self._finished(job.nbytes)
                        self._count_down(node)

    def _run_call(self, call: Call, node: Node) -> list[torch.Tensor]:
        operands = [self.tensors.pop(at) if isinstance(at, Memory) else at.lend(self.results) for at in node.arguments]
        return run_call(call, operands, None if node.place is None else self.tensors[node.place])

    def _take(self, number: int) -> tuple[Node, Job | None, threading.Thread | None] | None:
        """A job or a call for the thread with this number, and a thread for it to start. None when it is to end."""
        with self._lock:
            while not self._stopped:
                self._make_next()
                if number >= self._allowed or not self._unfinished:
                    break
                taken: tuple[Node, Job | None] | None
                if self._calls and number < _CALLS_AT_ONCE:
                    taken = self._calls.popleft(), None
                else:
                    taken, self._next = self._next, None
                if taken:
                    self._make_next()
                    return taken[0], taken[1], self._recruit() if self._next or self._calls else None
                self._idle += 1
                self._changed.wait()
                self._idle -= 1
        return None

    def _recruit(self) -> threading.Thread | None:
        if self._idle:
            self._changed.notify_all()
        elif (number := 1 + len(self._threads)) < self._allowed:
            self._threads.append(threading.Thread(target=self._serve, args=[number], name="regiontensor"))
            return self._threads[-1]
        return None

    def _make_next(self) -> None:
        while self._next is None and self._running:
            _, node, made = self._running[0]
            if (job := next(made, None)) is None:
                heapq.heappop(self._running)
                self._count_down(node)
            else:
                self._next = node, job
                self._unfinished[node] += 1
                if (needs := self._needs.including(job)) != self._needs:
                    self._needs, self._allowed = needs, self._limits.threads_for(needs)

    def _release(self, index: int, node: Node) -> None:
        if node.call:
            heapq.heappush(self._unadmitted, (index, node))
        else:
            self._start(index, node)

    def _admit(self) -> None:
        while self._unadmitted and (call := self._unadmitted[0][1].call):
            if self._unfinished and self._held + call.nbytes > self._limits.deferred:
                return
            self._held += call.nbytes
            self._start(*heapq.heappop(self._unadmitted))

    def _start(self, index: int, node: Node) -> None:
        with without_overrides(), torch.inference_mode(False):  # a call may write to its operands
            self.tensors |= {each: temporary(each.bounds.layout) for each in node.arguments if isinstance(each, Memory)}
        self._unfinished[node] = 1  # until all its jobs are made
        size = sum([batch.nbytes for batch in node.batches]) // (_JOBS_A_THREAD * self._limits.threads)
        # Calls come first, so that other work overlaps them, and then what lets go of their results.
        rank = 0 if node.call else 1 if node.needs else 2
        made = jobs(node.batches, min(max(size, _SMALLEST_JOB), _LARGEST_JOB))
        heapq.heappush(self._running, ((rank, index), node, made))

    def _count_down(self, node: Node) -> None:
        self._unfinished[node] -= 1
        if not self._unfinished[node]:
            if node.call:
                self._calls.append(node)
                self._changed.notify_all()
            else:
                self._finish(node)

    def _finish(self, node: Node) -> None:
        del self._unfinished[node]
        if node.call:
            self._held -= node.call.nbytes - node.call.result_bytes
        for call in node.needs:
            self._uses[call] -= 1
            if not self._uses[call]:
                del self.results[call]
                self._held -= call.result_bytes if call.function else 0
        self._announce(node.call or node)
        self._admit()
        self._changed.notify_all()

    def _announce(self, done: Node | Call) -> None:
        for index, node in self._followers.pop(done, ()):
            self._blockers[node] -= 1
            if not self._blockers[node]:
                self._release(index, node)
