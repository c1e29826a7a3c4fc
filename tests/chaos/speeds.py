"""Everything that must leave the data alone: all the executors, options, retries, and workers that die."""

import io
import os
import random
import time
from functools import partial

import asyncpipe as ap
from tests.support.pipelines import Speed
from tests.support.processes import first_time

MOST_PROCESSES = 2  # for one stage, since each takes long to start


class Hiccup(Exception):
    """A failure that goes away when the call is made again."""


def number(argument):
    """That of an element, or of a group of `map_batches`."""
    return argument[0] if isinstance(argument, list) else argument


class Wild(Speed):
    def __init__(self, seed, folder, executors=(), deadly=False):
        """`executors` are drawn from besides the usual ones. With `deadly`, a call in a process may end it, once."""
        super().__init__(seed)
        self.folder, self.executors, self.deadly = folder, list(executors), deadly

    def inner(self, readers):
        here = readers.get("executor") in (None, "inline", "auto")
        return partial(Wild, folder=self.folder, executors=[one for one in self.executors if here and one != "process"])

    def finish(self, dataset):
        choice = self.random.choice
        if self.random.random() < 0.02:
            dataset = dataset.progress(file=io.StringIO())
        options = {
            "autotune": choice(["hill_climb", "hill_climb", "gradient_descent", None]),
            "ram_budget": choice([None, None, None, 1, 100_000]),
            "background": self.random.random() < 0.1,
            "cpu_budget": choice([1, MOST_PROCESSES]),
        }
        if self.random.random() < 0.04:
            options |= {"model_dir": self.folder / "model", "trace": self.folder / "trace.json"}
        return super().finish(dataset).with_options(**options)

    def calls(self, fn):
        calls, chance = super().calls(fn), self.random.random()
        if chance < 0.6 and self.executors:
            executor = self.random.choice(self.executors)
            calls |= {"fn": self._slowed(fn), "executor": executor}
            if executor in ("process", "auto"):
                calls["num_parallel_calls"] = self.random.choice([1, MOST_PROCESSES, ap.AUTOTUNE])
                calls["retries"] = ap.Retry(4, on=ap.WorkerError, backoff=0)
            if executor == "process" and self.deadly:
                calls["fn"] = self._fatal(fn)
        elif chance > 0.92:
            delay = self.random.choice([None, lambda _: 1e-4])
            calls |= {"fn": self._flaky(calls["fn"]), "retries": ap.Retry(1, on=Hiccup, backoff=1e-5, delay=delay)}
        elif chance > 0.87:
            calls["timeout"] = 600
        if self.random.random() < 0.1:
            calls["limits"] = [ap.RateLimit(20_000, burst=2)]
        if self.random.random() < 0.1:
            calls |= {"key": lambda x: number(x) % 3, "per_key": self.random.randint(1, 2)}
        return calls

    def readers(self, cycle_length, may_leave=True):
        readers = super().readers(cycle_length)
        if self.random.random() < 0.5 and self.executors and may_leave:
            readers["executor"] = self.random.choice(self.executors)
            if readers["executor"] == "process" and readers["num_parallel_calls"] not in (1, ap.AUTOTUNE):
                readers["num_parallel_calls"] = min(cycle_length, MOST_PROCESSES)
        elif self.random.random() < 0.1:
            readers["executor"] = self.random.choice(["inline", "thread"])
        return readers

    def _slowed(self, fn):
        def slowed(*args):
            time.sleep(random.choice([0, 0, 0.0003]))
            return fn(*args)

        return slowed

    def _flaky(self, fn):
        seen = set()

        def flaky(x, *rng):
            if number(x) % 3 == 0 and number(x) not in seen:
                seen.add(number(x))
                raise Hiccup(x)
            return fn(x, *rng)

        return flaky

    def _fatal(self, fn):
        flag, rest = self.folder / "died", self.random.randrange(3)

        def fatal(x, *rng):
            if number(x) % 3 == rest and first_time(flag):
                os._exit(1)
            return fn(x, *rng)

        return fatal
