"""The process of one case: for each line on its input it takes a turn, and answers with a line of JSON."""

import contextlib
import gc
import json
import os
import sys
import traceback
from time import perf_counter

import psutil

from harness.spec import Workload


def foreign_cpu():
    """CPU seconds that the machine has spent outside this process tree."""
    me, own = psutil.Process(), 0.0
    for process in me, *me.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            own += sum(process.cpu_times()[:4])
    spent = psutil.cpu_times()
    return spent.user + spent.nice + spent.system + spent.steal - own


def spin(turns=100_000):
    """Nanoseconds for each turn of a fixed Python loop: how fast the machine is just now."""
    x, start = 0, perf_counter()
    for i in range(turns):
        x = (x * 31 + i) % 65_521
    return (perf_counter() - start) / turns * 1e9


def turn(workload, case, quick):
    before, start, speed = foreign_cpu(), perf_counter(), spin()
    figures = workload.measure(case.fn, quick, **case.kwargs)
    noise = max(0.0, (foreign_cpu() - before) / (perf_counter() - start))
    return figures | {"spin ns": speed, "noise": noise}


def main(key, name):
    # Libraries print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            workload = Workload.load(key)
            case = next(case for case in workload.cases if case.name == name)
            answer = {"figures": turn(workload, case, quick=line.strip() != "full")}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
        gc.collect()
        if line.strip() == "warm-up":
            gc.freeze()  # or a library with many modules pays for them in every full collection
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
