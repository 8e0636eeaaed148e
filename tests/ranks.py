"""A gloo world on loopback that starts once and runs many cases, since each process costs seconds to start.

    with World(2) as world:
        assert world.run(case, "argument") == [result_of_rank_0, result_of_rank_1]

A case is a function at the top level of any test file. Its arguments and its result must be picklable.
"""

import functools
import importlib.util
import inspect
import multiprocessing
import os
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

PATIENCE = 120
"""Seconds after which a rank counts as hung."""


class World:
    def __init__(self, size):
        self.size = size
        self._directory = tempfile.TemporaryDirectory()
        # A fork server imports torch once for all ranks and all worlds.
        context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"])
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            store = os.path.join(self._directory.name, "store")
            process = context.Process(target=_serve, args=(rank, size, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, case, *arguments):
        """What `case` returns on each rank. Fails with their tracebacks if any rank raises."""
        outcomes = self._call(case, arguments)
        failures = [f"rank {rank}: {value}" for rank, (returned, value) in enumerate(outcomes) if not returned]
        assert not failures, "\n".join(failures)
        return [value for _, value in outcomes]

    def errors(self, case, *arguments):
        """The traceback that `case` ends with on each rank: "died" if its process did, and None if it returned."""
        return [None if returned else value for returned, value in self._call(case, arguments)]

    def _call(self, case, arguments):
        for pipe in self._pipes:
            pipe.send((inspect.getfile(case), case.__name__, arguments))
        outcomes = []
        for rank, pipe in enumerate(self._pipes):
            if not pipe.poll(PATIENCE):
                self.close()
                raise AssertionError(f"rank {rank} hangs in {case.__name__}; earlier ranks gave {outcomes}")
            try:
                outcomes.append(pipe.recv())
            except EOFError:
                outcomes.append((False, "died"))
        return outcomes

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._directory.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@functools.cache
def _module(path):
    """Pytest imports test files under names that another process cannot import."""
    name = "_".join(["ranked", *Path(path).with_suffix("").parts[-2:]])
    specification = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def _serve(rank, size, store, pipe):
    torch.set_num_threads(1)
    if sys.platform != "win32":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    # Longer than our patience, so that a hang fails the test and does not pass for an error on every rank.
    timeout = timedelta(seconds=2 * PATIENCE)
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size, timeout=timeout)
    while True:
        try:
            path, name, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((True, getattr(_module(path), name)(*arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
