"""Running the contenders of one case in fresh processes, and checking that their results are equal."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack

from benchmarks.cache import set_cached
from benchmarks.cases import CASES, FLOOR, HUGE, OURS, UNCHECKED
from benchmarks.cases.common import output_of
from benchmarks.measure import READY, size_to_warm, stored_bytes, warm_memory
from benchmarks.report import Figures

_SIDE_BY_SIDE = 2
"""Processes that import and set up at the same time. Then they wait, and each runs alone."""

_CHEAP_SECONDS = 0.3
_ATTEMPTS = 3


class _Process:
    def __init__(self, stack, name, who, path, words):
        self._name, self._who, self._path = name, who, path
        self._errors = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
        environment["THP_MEM_ALLOC_ENABLE"] = str(int(who.endswith(HUGE)))
        command = [sys.executable, "-m", "benchmarks.measure", name, who, path, *words]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = stack.enter_context(subprocess.Popen(command, text=True, env=environment, **pipes))
        stack.callback(self._process.kill)

    def wait_until_ready(self):
        if f"{READY}\n" not in self._process.stdout:
            self._fail()

    def run(self):
        output = output_of(self._path)
        try:
            printed, _ = self._process.communicate("\n")
        finally:
            shutil.rmtree(output)
        if self._process.returncode:
            self._fail()
        return json.loads(printed.splitlines()[-1])

    def _fail(self):
        self._errors.seek(0)
        sys.exit(f"{self._who} failed in {self._name}:\n{self._errors.read()}")


def _in_turn(name, path, runs):
    """The figures of each of `runs`, which are a contender and the words for `benchmarks.measure`."""
    figures = []
    for first in range(0, len(runs), _SIDE_BY_SIDE):
        with ExitStack() as stack:
            processes = [_Process(stack, name, who, path, words) for who, words in runs[first : first + _SIDE_BY_SIDE]]
            with warm_memory(size_to_warm(path)):  # held meanwhile, or each run would take seconds to warm it again
                for process in processes:
                    process.wait_until_ready()
            figures += [process.run() for process in processes]
    return figures


def _timed(name, path, runs):
    """`_in_turn`, repeating any cached run from under which the system took more than a little of the cache."""
    figures = _in_turn(name, path, runs)
    little = max(stored_bytes(path) // 1000, 1 << 18)
    for attempt in range(1, _ATTEMPTS + 1):
        spoilt = [index for index, (_, words) in enumerate(runs) if "cold" not in words]
        spoilt = [index for index in spoilt if figures[index]["disk"] > little]
        for index in spoilt:
            outcome = "repeated" if attempt < _ATTEMPTS else "kept"
            print(
                f"{name}: {runs[index][0]} read {figures[index]['disk']:,} bytes from disk: {outcome}", file=sys.stderr
            )
        if attempt < _ATTEMPTS:
            for index, again in zip(spoilt, _in_turn(name, path, [runs[index] for index in spoilt])):
                figures[index] = again
    return figures


def run_case(name, path, contenders, rounds, count):
    """With `count`, a cached case is also run once from a cold cache: only then are the bytes of a mapping counted."""
    cold = CASES[name].cold
    to_count = [who for who in contenders if who != FLOOR] if count and not cold else []
    counted = dict(zip(to_count, _in_turn(name, path, [(who, ["cold", "check", "untimed"]) for who in to_count])))
    set_cached(path.iterdir(), False)  # how a file entered the cache sets the size of its pages there
    timings = {who: [] for who in contenders}

    def median(who, figure):
        return statistics.median(each[figure] or 0 for each in timings[who])

    def take_turns(players, rounds):
        runs = [
            (who, ["cold"] * cold + ["check"] * (not turn and not timings[who]))
            for turn in range(rounds)
            for who in players
        ]
        for (who, _), figures in zip(runs, _timed(name, path, runs)):
            timings[who].append(figures)

    take_turns(contenders, rounds)
    checked = [*counted.items(), *[(who, each[0]) for who, each in timings.items()]]
    digests = [(who, figures.get("digest")) for who, figures in checked if who not in UNCHECKED]
    if len({digest for _, digest in digests}) > 1 or (digests[0][1] is None and name != "import"):
        sys.exit(f"The results of {name} differ: {digests}")
    # Short times are the noisiest, and the cheapest to take again.
    cheap = [who for who in contenders if median(who, "seconds") < _CHEAP_SECONDS]
    if OURS in cheap and set(cheap) - {OURS, FLOOR}:
        take_turns(cheap, rounds - 1)
    counted = {who: each[0] for who, each in timings.items()} if cold else counted
    return {
        who: Figures(median(who, "seconds"), median(who, "memory"), counted.get(who, {}).get("read"))
        for who in contenders
    }
