"""Run asyncpipe's cases on the working tree and on an earlier revision, in turns, to see whether speed has been lost.

Both sides run the working tree's workloads, which check every output. A cost is the median of the rounds' ratios, and
is below 1 where the working tree is better. Which side goes first changes from round to round.
"""

import argparse
import compileall
import contextlib
import io
import re
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from harness.spec import WORKLOADS, Workload, expanded, scratch
from harness.turns import ENVIRONMENT, Player, TurnFailed

ROOT = Path(__file__).resolve().parent.parent


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("revision", help="a commit or a tag")
    parser.add_argument("workloads", nargs="*", type=str.lower, help=f"of {' '.join(WORKLOADS)}; default: all")
    parser.add_argument("-k", default="", metavar="REGEX", help="only the cases whose configuration matches")
    parser.add_argument("--rounds", type=int, default=9, metavar="N", help="turns for each side; default: 9")
    args = parser.parse_args()
    args.workloads = expanded(args.workloads)
    if unknown := [key for key in args.workloads if key not in WORKLOADS]:
        parser.error(f"no workload is called {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def export(revision, folder):
    archive = subprocess.run(["git", "archive", revision, "asyncpipe"], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"git has no revision {revision!r} with the package in it")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")


def prepare(root):
    """Compile the package under `root`, and check that it is the one that a case's process will import."""
    compileall.compile_dir(root / "asyncpipe", quiet=1)
    command = [sys.executable, "-c", "import asyncpipe; print(asyncpipe.__file__)"]
    found = subprocess.run(command, cwd=ROOT / "bench", env={"PYTHONPATH": str(root)}, capture_output=True, text=True)
    if not Path(found.stdout.strip()).is_relative_to(root):
        sys.exit(f"the cases would not import asyncpipe from {root}: {found.stdout}{found.stderr}")


def metrics_of(workload, case):
    """For each figure that a target or a panel judges, whether more of it is better."""
    judged = [*workload.panels, *(target for target in workload.targets if case in (target.subject, target.over))]
    return {one.metric: one.more_is_better for one in judged}


def play(workload, case, environment, roots, rounds):
    """For each root, the figures of each round."""
    players = [Player(workload, case, environment | {"PYTHONPATH": str(root)}) for root in roots]
    figures = {player: [] for player in players}
    with contextlib.ExitStack() as stack:
        for player in players:
            stack.callback(player.close)
        for number in range(rounds):
            for player in players[::-1] if number % 2 else players:
                figures[player].append(player.turn(quick=False))
    return figures.values()


def rows(workload, case, earlier, present):
    for metric, more_is_better in metrics_of(workload, case).items():
        if not all(figures.get(metric) for figures in earlier + present):
            continue
        then = [figures[metric] for figures in earlier]
        now = [figures[metric] for figures in present]
        costs = [old / new if more_is_better else new / old for old, new in zip(then, now, strict=True)]
        medians = f"{statistics.median(then):,.4g} | {statistics.median(now):,.4g}"
        cost = f"{statistics.median(costs):.2f} ({min(costs):.2f} to {max(costs):.2f})"
        yield f"| {workload.label} | {case.config} | {metric} | {medians} | {cost} |"


def compare(workload, pattern, roots, rounds):
    """Print the rows of one workload, and return the cases that failed."""
    failed = []
    with workload.prepared(False) as extra, tempfile.TemporaryDirectory(dir=scratch()) as folder:
        environment = ENVIRONMENT | (extra or {}) | {"BENCH_FOLDER": folder}
        for case in workload.cases:
            if case.peer != "asyncpipe" or case.private or not re.search(pattern, case.config):
                continue
            try:
                for row in rows(workload, case, *play(workload, case, environment, roots, rounds)):
                    print(row, flush=True)
            except TurnFailed as failure:
                failed.append(f"{workload.label} {case.config}: {failure}")
    return failed


def main():
    args = arguments()
    failed = []
    with tempfile.TemporaryDirectory(dir=scratch()) as folder:
        export(args.revision, folder)
        roots = [Path(folder), ROOT]
        for root in roots:
            prepare(root)
        print(f"| Workload | Case | Figure | {args.revision} | Now | Cost |\n|---|---|---|---|---|---|")
        for key in args.workloads:
            failed += compare(Workload.load(key), args.k, roots, args.rounds)
    if failed:
        sys.exit("These cases failed:\n  " + "\n  ".join(failed))


if __name__ == "__main__":
    main()
