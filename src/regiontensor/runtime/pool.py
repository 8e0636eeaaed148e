"""Running a plan's graph on threads, within a budget of memory."""

import _thread
import heapq
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from regiontensor.compat import torch_threads
from regiontensor.io.rate_limits import interrupt_waits
from regiontensor.planning.batches import Job, Needs
from regiontensor.planning.buffers import TemporariesPool
from regiontensor.planning.schedule import Node
from regiontensor.regions.deferred import Call
from regiontensor.runtime.calls import allocate_operands, run_call
from regiontensor.runtime.worker import Worker

_CALLS_AT_ONCE = 2
"""Each runs on as many threads as in eager, since their number can change how a sum is rounded."""


class Limits(NamedTuple):
    threads: int
    cores: int
    buffers: int
    """Bytes for the buffers of all threads."""

    deferred: int
    """Bytes for the operands and results of deferred calls. One that needs more runs when all before it is done."""

    def threads_for(self, needs: Needs) -> int:
        """How many can have the buffers that they need. One always may."""
        each = needs.scratch + needs.staging + needs.hoarded
        computing = self.buffers // max(each + needs.working, 1)
        waiting = (self.buffers - self.cores * needs.working) // max(each, 1)
        return max(min(self.threads, computing if computing < self.cores else waiting), 1)

    def size_of_buffers(self, needs: Needs, threads: int) -> int:
        return threads * (needs.scratch + needs.staging + needs.hoarded) + min(threads, self.cores) * needs.working


class Pool:
    """One run. Nodes are admitted in their order as memory allows, and run when those that they wait for are done.

    Args:
        finished: Called with the bytes that a job has put into destinations, from one thread at a time.
        pinned: Whether the staging buffers are for a GPU.
    """

    def __init__(
        self, nodes: Sequence[Node], limits: Limits, finished: Callable[[int], None] | None, pinned: bool
    ) -> None:
        self._limits, self._finished, self._pinned = limits, finished, pinned
        self._results: dict[Call, list[torch.Tensor]] = {}
        self._temporaries = TemporariesPool(limits.cores)
        self._torch_threads = torch.get_num_threads()
        self._changed = threading.Condition()
        """Guards all that follows."""
        self._unadmitted = deque(enumerate(nodes))
        self._held = 0
        self._uses = Counter([call for node in nodes for call in node.needs])
        self._awaited: dict[Node, int] = {}
        """For each admitted node that is not done: the nodes that it waits for, and later its unfinished jobs."""
        self._waiting: dict[Node, list[tuple[int, Node]]] = {}
        self._running: list[tuple[tuple[int, int], Node, Iterator[Job]]] = []
        self._next: tuple[Node, Job] | None = None
        self._calls: deque[Node] = deque()
        self._needs, self._allowed = Needs(), limits.threads
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._stopped = False
        self._error: BaseException | None = None

    def run(self) -> None:
        """Returns, or raises the first failure, only when no thread is writing any more."""
        self._admit()
        # A call needs a new thread: in a forked child, the OpenMP threads of the one that forked are gone.
        if self._limits.threads == 1 and not self._uses:
            self._work(0)
            return
        # This thread only waits, so Ctrl-C cannot land in the middle of a step, or leave a lock taken.
        first_ended, began = threading.Lock(), []
        first_ended.acquire()

        def first() -> None:
            began.append(True)
            try:
                self._serve(0)
                for thread in self._threads:  # the list grows only while one in it is alive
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
            self._work(number)
        except BaseException as error:
            self._error, self._stopped = self._error or error, True
        finally:
            with self._changed:
                self._changed.notify_all()

    def _work(self, number: int) -> None:
        worker = Worker(self._results, self._temporaries, self._pinned)
        with torch.inference_mode(), torch.autocast("cpu", enabled=False), torch_threads(1):
            while taken := self._take(number):
                node, job = taken
                if job is None:
                    assert node.call is not None
                    with torch_threads(self._torch_threads):
                        self._results[node.call] = run_call(node.call, [each.release() for each in node.arguments])
                    with self._changed:
                        self._finish(node)
                else:
                    worker.run(job, self._needs)
                    with self._changed:
                        if self._finished is not None and node.call is None:
                            self._finished(job.nbytes)
                        self._count_down(node)

    def _take(self, number: int) -> tuple[Node, Job | None] | None:
        """A job or a call for the thread with this number. None when it is to end."""
        with self._changed:
            while not self._stopped:
                self._make_next()
                if number >= self._allowed or not self._awaited:
                    break
                taken: tuple[Node, Job | None] | None
                if self._calls and number < _CALLS_AT_ONCE:
                    taken = self._calls.popleft(), None
                else:
                    taken, self._next = self._next, None
                if taken:
                    self._make_next()
                    if self._next or self._calls:
                        self._recruit()
                    return taken
                self._idle += 1
                self._changed.wait()
                self._idle -= 1
        return None

    def _recruit(self) -> None:
        if self._idle:
            self._changed.notify_all()
        elif (number := 1 + len(self._threads)) < self._allowed:
            thread = threading.Thread(target=self._serve, args=[number], name="regiontensor")
            thread.start()
            self._threads.append(thread)

    def _make_next(self) -> None:
        while self._next is None and self._running:
            _, node, jobs = self._running[0]
            if (job := next(jobs, None)) is None:
                heapq.heappop(self._running)
                self._count_down(node)
            else:
                self._next = node, job
                self._awaited[node] += 1
                if (needs := self._needs.including(job)) != self._needs:
                    self._needs, self._allowed = needs, self._limits.threads_for(needs)

    def _admit(self) -> None:
        while self._unadmitted:
            index, node = self._unadmitted[0]
            size = node.call.nbytes if node.call else 0
            if size and self._awaited and self._held + size > self._limits.deferred:
                return
            self._unadmitted.popleft()
            self._held += size
            earlier = [each for each in node.after if each in self._awaited]
            self._awaited[node] = len(earlier)
            for each in earlier:
                self._waiting.setdefault(each, []).append((index, node))
            if not earlier:
                self._start(index, node)

    def _start(self, index: int, node: Node) -> None:
        allocate_operands(node.arguments)
        self._awaited[node] = 1  # until all its jobs are made
        # Calls come first, so that other work overlaps them, and then what lets go of their results.
        rank = 0 if node.call else 1 if node.needs else 2
        heapq.heappush(self._running, ((rank, index), node, (job for each in node.batches for job in each.make())))

    def _count_down(self, node: Node) -> None:
        self._awaited[node] -= 1
        if not self._awaited[node]:
            if node.call:
                self._calls.append(node)
                self._changed.notify_all()
            else:
                self._finish(node)

    def _finish(self, node: Node) -> None:
        del self._awaited[node]
        if node.call:
            self._held -= node.call.nbytes - node.call.result_bytes
        for call in node.needs:
            self._uses[call] -= 1
            if not self._uses[call]:
                del self._results[call]
                self._held -= call.result_bytes
        for index, waiting in self._waiting.pop(node, ()):
            self._awaited[waiting] -= 1
            if not self._awaited[waiting]:
                self._start(index, waiting)
        self._admit()
        self._changed.notify_all()
