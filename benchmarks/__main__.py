"""Run each contender of each case in turn, in fresh processes, and check that their results are equal."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.cases import CASES, FLOOR, HUGE, OURS, UNCHECKED
from benchmarks.cases.common import output_of
from benchmarks.checkpoints import build


def set_cached(path, cached):
    for file in path.iterdir():
        with file.open("rb", buffering=0) as stream:
            if cached:
                buffer = bytearray(8 << 20)
                while stream.readinto(buffer):
                    pass
            else:
                os.fsync(stream.fileno())
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_once(name, contender, path, cold, check=False):
    set_cached(path, not cold)
    command = [sys.executable, "-m", "benchmarks.measure", name, contender, path, *["check"] * check]
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    environment["THP_MEM_ALLOC_ENABLE"] = str(int(contender.endswith(HUGE)))
    try:
        finished = subprocess.run(command, capture_output=True, text=True, env=environment)
    finally:
        shutil.rmtree(output_of(path), ignore_errors=True)
    if finished.returncode:
        sys.exit(f"{contender} failed in {name}:\n{finished.stderr}")
    return json.loads(finished.stdout.splitlines()[-1])


def run_case(name, path, contenders, runs, check):
    # Only from a cold cache does the system count the bytes that a mapping reads, so that run comes first.
    cold = CASES[name].cold
    counted = {who: run_once(name, who, path, True, True) for who in contenders if check and not cold and who != FLOOR}
    # How a file entered the cache sets the size of its pages there, and pages that were read once are the first to go.
    for cached in False, True, True:
        set_cached(path, cached)
    rounds = [{who: run_once(name, who, path, cold, not run) for who in contenders} for run in range(runs)]
    counted = rounds[0] if cold else counted
    digests = [(who, each[who].get("digest")) for each in (counted, rounds[0]) for who in each if who not in UNCHECKED]
    if len({digest for _, digest in digests}) > 1 or (digests[0][1] is None and name != "import"):
        sys.exit(f"The results of {name} differ: {digests}")
    return {
        who: report.Figures(
            statistics.median(each[who]["seconds"] for each in rounds),
            statistics.median(each[who]["memory"] or 0 for each in rounds),
            counted.get(who, {}).get("read"),
        )
        for who in contenders
    }


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of: {', '.join(CASES)}")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path("build/benchmarks"), help="holds 12 GB of checkpoints")
    parser.add_argument("--quick", action="store_true", help="only regiontensor and the first peer")
    parser.add_argument("--chart", type=Path, help="write a chart to this SVG file")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(unknown)}")

    print(report.HEADER)
    results = {}
    for name in options.cases or CASES:
        case = CASES[name]
        contenders = list(case.contenders)[: 2 if options.quick else None]
        assert contenders[0] == OURS
        path = build(case.checkpoint, options.data.absolute())
        results[case.title] = run_case(name, path, contenders, options.runs, not options.quick)
        print(report.rows(case.title, results[case.title]), flush=True)
    if options.chart:
        options.chart.write_text(report.chart(results))


main()
