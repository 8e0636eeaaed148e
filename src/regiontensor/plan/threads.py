"""Threads that an interrupt cannot deadlock.

`concurrent.futures` takes its locks in Python code, where Ctrl-C can land and leave one taken for good.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Errand:
    """A call for another thread."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._error: BaseException | None = None
        self._pending = threading.Lock()
        self._pending.acquire()

    def run(self) -> None:
        try:
            self._function()
        except BaseException as error:
            self._error = error
        self._pending.release()

    def wait(self) -> None:
        with self._pending:
            pass

    def finish(self) -> None:
        """Wait, and raise what the call raised."""
        self.wait()
        if self._error is not None:
            raise self._error


class Team:
    """`size` threads that share errands. They start with the first one."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._errands: SimpleQueue[Errand | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._starting = threading.Lock()

    def submit(self, function: Callable[[], None]) -> Errand:
        with self._starting:
            while len(self._threads) < self.size:
                # A daemon, or else an interrupt that kept it from being closed would keep Python from exiting.
                thread = threading.Thread(target=self._serve, name="regiontensor", daemon=True)
                thread.start()
                self._threads.append(thread)
        self._errands.put(errand := Errand(function))
        return errand

    def close(self) -> None:
        """Returns when all errands are done and the threads are gone."""
        self._errands.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while errand := self._errands.get():
            errand.run()
        self._errands.put(None)  # for the next thread
