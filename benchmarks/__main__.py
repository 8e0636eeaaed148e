"""Run each contender of each case in turn, in fresh processes, and print the results as a Markdown table."""

import argparse
import compileall
import json
from pathlib import Path

import torch

import regiontensor
from benchmarks import report
from benchmarks.cases import CASES, OURS
from benchmarks.checkpoints import build
from benchmarks.runs import run_case


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of: {', '.join(CASES)}")
    parser.add_argument("--runs", type=int, default=3, help="N of each contender, and 2N - 1 of those under 0.3 s")
    parser.add_argument("--data", type=Path, default=Path("build/benchmarks"), help="holds 15 GB of checkpoints")
    parser.add_argument("--quick", action="store_true", help="only regiontensor and the first peer")
    parser.add_argument("--chart", type=Path, help="write a chart to this SVG file")
    parser.add_argument("--keep", type=Path, help="keep figures in this JSON file, and report those it has as well")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(unknown)}")

    # Peers were compiled when pip installed them. A checkout may never be, if Python is told to write no bytecode.
    for file in regiontensor.__file__, __file__:
        compileall.compile_dir(Path(file).parent, quiet=1)
    kept = json.loads(options.keep.read_text()) if options.keep and options.keep.exists() else {}
    wanted = options.cases or [name for name, case in CASES.items() if torch.cuda.is_available() or not case.gpu]
    results = {}
    print(report.HEADER)
    for name, case in CASES.items():
        if name in wanted:
            contenders = list(case.contenders)[: 2 if options.quick else None]
            assert contenders[0] == OURS
            path = build(case.checkpoint, options.data.absolute())
            kept[name] = run_case(name, path, contenders, options.runs, not options.quick)
            if options.keep:
                options.keep.write_text(json.dumps(kept))
        if name in kept:
            results[case.title] = {who: report.Figures(*figures) for who, figures in kept[name].items()}
            print(report.rows(case.title, results[case.title]), flush=True)
    if options.chart:
        options.chart.write_text(report.chart(results))


main()
