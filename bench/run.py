"""Run asyncpipe, its peers and hand-written floors in turns, and report on each target."""

import argparse
import os
import re
import sys
import time
from pathlib import Path

from harness import chart, report
from harness.results import Store
from harness.spec import JOBS, WORKLOADS, Workload, expanded, scratch
from harness.turns import take_turns


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    names = f"of {' '.join(WORKLOADS)}, or feeds for parquet to lm, or jobs for those of the manual; default: all"
    parser.add_argument("workloads", nargs="*", type=str.lower, help=names)
    parser.add_argument("-k", default="", metavar="REGEX", help='only the cases whose "peer | configuration" matches')
    parser.add_argument("--rounds", type=int, metavar="N", help="turns for each case; default: the workload's own")
    parser.add_argument("--scale", type=float, default=1.0, metavar="X", help="multiplies the size of the feeds' data")
    parser.add_argument("--quick", action="store_true", help="tiny sizes and one round, to check that the cases work")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: bench/results; a temp folder with --quick")
    parser.add_argument("--report", action="store_true", help="run nothing; write the report from the stored results")
    args = parser.parse_args()
    args.workloads = expanded(args.workloads)
    if unknown := [key for key in args.workloads if key not in WORKLOADS]:
        parser.error(f"no workload is called {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not args.scale > 0:
        parser.error("--scale must be above 0")
    os.environ["BENCH_SCALE"] = str(args.scale)
    try:
        args.k = re.compile(args.k)
    except re.error as error:
        parser.error(f"-k is not a regular expression: {error}")
    args.workloads = [Workload.load(key) for key in args.workloads]
    if not any(args.k.search(case.name) for workload in args.workloads for case in workload.cases):
        parser.error(f"no case of the chosen workloads matches -k {args.k.pattern!r}")
    args.out = args.out or (scratch("quick") if args.quick else Path(__file__).parent / "results")
    return args


def main():
    args = arguments()
    store, broken, began = Store(args.out), [], time.monotonic()
    for workload in [] if args.report else args.workloads:
        cases = [case for case in workload.cases if args.k.search(case.name)]
        if not cases:
            continue
        start = time.monotonic()
        outcomes = take_turns(workload, cases, args.rounds or (1 if args.quick else workload.rounds), args.quick)
        store.add(workload, outcomes, args.quick, time.monotonic() - start)
        print(report.details(store.results(workload), only=outcomes), end="\n\n", flush=True)
        broken += [f"{workload.label} {c.name}" for c in cases if "error" in outcomes[c.name] and not c.is_peer]

    everything = [store.results(Workload.load(key)) for key in WORKLOADS]
    everything = [results for results in everything if results.runs]
    if not everything:
        sys.exit(f"{args.out} holds no results; run a workload first")
    (args.out / "results.md").write_text(report.page(everything), encoding="utf-8")
    chart.draw(everything, args.out / "chart.png")
    chart.draw_jobs([store.results(Workload.load(key)) for key in JOBS], args.out / "jobs.png")
    print(report.targets([store.results(workload) for workload in args.workloads]))
    print(f"\nWrote results.md, chart.png and jobs.png to {args.out}, after {time.monotonic() - began:.0f} s.")
    if broken:
        sys.exit("These cases failed:\n  " + "\n  ".join(broken))


if __name__ == "__main__":
    main()
