import argparse
import asyncio
import gc
import signal
import sys
import time
import traceback

from tests import chaos
from tests.chaos.case import RARE, Case
from tests.chaos.lab import Lab


class Hang(KeyboardInterrupt):
    """Nothing takes this for an element's failure."""


def print_tasks():
    """Where each task of every loop waits."""
    for task in [found for found in gc.get_objects() if type(found) is asyncio.Task and not found.done()]:
        places, step = [], task.get_coro()
        while frame := getattr(step, "cr_frame", None):
            places.append(f"{frame.f_code.co_qualname}:{frame.f_lineno}")
            step = step.cr_await
        print(f"    {task.get_name()}: {' > '.join(places)}")


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=chaos.__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--force", action="append", default=[], choices=RARE, help="give this to every case")
    parser.add_argument("--times", type=int, default=1, help="run each case so often: timing differs between runs")
    parser.add_argument("--patience", type=int, default=60, help="seconds after which a case counts as hung")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    options = parser.parse_args()

    def give_up(*_):
        if options.verbose:
            print_tasks()
        raise Hang

    alarm = getattr(signal, "alarm", lambda seconds: None)
    if hasattr(signal, "SIGALRM"):
        signal.signal(signal.SIGALRM, give_up)
    seeds = [seed for seed in range(options.first, options.last) for _ in range(options.times)]
    failed, seconds = [], []
    with Lab() as lab:
        for seed in seeds:
            started, case = time.perf_counter(), Case(lab, seed, options.force)
            text = str(case)
            alarm(options.patience)
            try:
                case.run()
            except (Exception, Hang) as error:
                failed.append(seed)
                print(f"{seed}: {text}\n    {error!r:.1500} {getattr(error, '__notes__', '')}", flush=True)
                if options.verbose:
                    traceback.print_exc()
            alarm(0)
            if failed[-1:] == [seed]:
                lab.forgive()
            seconds.append(time.perf_counter() - started)
    median = sorted(seconds)[len(seconds) // 2] if seconds else 0
    print(f"{len(seeds)} cases in {sum(seconds):.0f} s (median {1000 * median:.0f} ms); failed: {failed or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
