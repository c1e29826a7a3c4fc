"""AUTOTUNE beside a grid of fixed settings, what tuning costs, and whether explain()'s advice comes true.

The grid runs first, so worker processes have started by the time that the tuner asks for them. A full run takes about
twenty minutes. Needs aiohttp, matplotlib, pillow and pytest.
"""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))  # The simulated machine is the tests'.

from harness.results import machine
from tuned import chart, competing, contest, costs, generated, planted
from tuned.workloads import WORKLOADS

PARTS = [*WORKLOADS, "memory", "cost", "advice", "generated", "competing"]
FULL, QUICK = contest.Times(2.0, 2.0, 0.5, 0.8, 3), contest.Times(0.2, 0.2, 0.1, 0.1, 1)


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {' '.join(PARTS)}; default: all")
    parser.add_argument("--quick", action="store_true", help="very short runs, to check that the parts work")
    parser.add_argument("--rounds", type=int, metavar="N", help=f"of which the median counts; default: {FULL.rounds}")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: bench/results; a temp folder with --quick")
    args = parser.parse_args()
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {' '.join(PARTS)}")
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    args.parts = args.parts or PARTS
    args.out = args.out or (Path(tempfile.mkdtemp()) if args.quick else Path(__file__).parent / "results")
    return args


def table(rows):
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


async def main(args):
    args.out.mkdir(parents=True, exist_ok=True)
    times, rows, outcomes = QUICK if args.quick else FULL, [], {}
    times = times._replace(rounds=args.rounds or times.rounds)
    for key, workload in WORKLOADS.items():
        if key in args.parts:
            print(title := f"{key}. {workload.title}", flush=True)
            outcomes[title] = await contest.contest(workload, times)
            rows += contest.rows(key, workload, outcomes[title], times)
    tables = [rows] if rows else []
    for part, found in {
        "memory": costs.memory_rows(0.5 if args.quick else 3.0),
        "cost": costs.cost_rows(*((100_000, 3) if args.quick else (3_000_000, 30))),
        "advice": planted.rows(0.3 if args.quick else 2.0),
        "generated": generated.rows(*((0.3, range(8)) if args.quick else (2.0,))),
    }.items():
        if part in args.parts:
            print(part, flush=True)
            tables.append([row async for row in found])
    if "competing" in args.parts:
        print("competing", flush=True)
        tables.append(await asyncio.to_thread(list, competing.rows(times)))
    caveat = " These runs were too short to mean anything." if args.quick else ""
    page = "\n".join(["# The autotuner\n", f"On {machine()}.{caveat}\n", *map(table, tables)])
    if outcomes:
        chart.draw(outcomes, args.out / "autotune.png")
        page += "\n![Throughput and settings over time](autotune.png)\n"
    (args.out / "autotune.md").write_text(page, encoding="utf-8")
    print(f"\n{page}\nWritten to {args.out}.")


if __name__ == "__main__":
    asyncio.run(main(arguments()))
