"""One case: a pipeline is read in a chain of legs, and together they must be one pass."""

import contextlib
import gc
import logging
import os
import pickle
import re
import shutil
import subprocess
import sys
import warnings
from unittest import mock

import asyncpipe as ap
from asyncpipe._engine import pacing
from tests.chaos.consumer import Consumer
from tests.chaos.jobs import check_job
from tests.chaos.live import check_acknowledgements, check_queues
from tests.chaos.plans import planned
from tests.chaos.speeds import Wild
from tests.ops.grouping.support import early_stragglers
from tests.support.helpers import ERROR
from tests.support.pipelines import SHUFFLED
from tests.support.processes import ROOT
from tests.support.properties import EXPECTED_WARNINGS, check_same

# The share of cases that get each of these. They are the slow ones.
RARE = {"process": 0.05, "deaths": 0.012, "auto": 0.04, "thread pool": 0.08, "process pool": 0.02, "new process": 0.004}
RARE |= {"job": 0.15, "queues": 0.1, "cursors": 0.1, "large elements": 0.2}
REGROUPING = "batch|arrays|shuffle|group|buckets|pack|interleave|transform|columns|table|served|image"


class Case:
    def __init__(self, lab, seed, forced=()):
        """`forced` names entries of `RARE` that this case gets for certain."""
        self.lab, self.where = lab, (seed, lab.root, lab.base_url)
        self.dice, self.plan = planned(*self.where)
        self.rare = {name for name, share in RARE.items() if self.dice.random() < share}.union(forced)
        executors = {"process": "process", "deaths": "process", "auto": "auto"}
        executors |= {"thread pool": lab.threads, "process pool": lab.processes}
        self.executors = [executor for name, executor in executors.items() if name in self.rare]

    def __str__(self):
        return f"{self.plan.text} with {sorted(self.rare)}"

    @property
    def _may_drain(self):
        return self.dice.may_regroup or not re.search(REGROUPING, self.plan.text)

    def run(self):
        try:
            with _silence_expected(elsewhere=bool(self.rare & {"process", "deaths", "process pool"})):
                with early_stragglers(self.where[0]), self._element_sizes():
                    self._check_chain()
                    if "job" in self.rare:
                        check_job(self.dice, self.plan, self._built)
                    if "queues" in self.rare:
                        check_queues(self.dice, self._built)
                    if "cursors" in self.rare:
                        check_acknowledgements(self.dice, self._built)
                self.lab.check_nothing_is_left()
        finally:
            shutil.rmtree(self.dice.folder, ignore_errors=True)

    def _element_sizes(self):
        """With a small bound on a run's bytes, small elements shorten the runs as large ones would."""
        most = self.dice.choice([1, 100]) if "large elements" in self.rare else pacing.MAX_RUN_BYTES
        return mock.patch.object(pacing, "MAX_RUN_BYTES", most)

    def _check_chain(self):
        plan, dice = self.plan, self.dice
        whole = self._leg(None, None).outcomes if plan.order == SHUFFLED or dice.random() < 0.1 else None
        found, state, dataset = [], None, None
        counts = [dice.choice([0, 1, 2, dice.randint(0, len(plan.expected))]) for _ in range(dice.randint(0, 3))]
        for count in [*counts, None]:
            if "new process" in self.rare and state is not None:
                self.rare.remove("new process")
                leg = self._leg_elsewhere(state, count)
            else:
                dataset = dataset if dice.random() < 0.2 and dataset is not None else self._built()
                leg = self._leg(state, count, dataset)
            stands_before_error = leg.outcomes[-1:] == [ERROR] and not leg.ended
            found, state = found + leg.outcomes[: -1 if stands_before_error else None], leg.state
            self._disturb_caches()
        plan.check(found)
        if whole is not None:
            check_same(plan, found, whole, "a chain")

    def _built(self, plan=None):
        speed = Wild(self.dice.random(), self.dice.folder, self.executors, "deaths" in self.rare)
        return speed.finish((plan or self.plan).build(speed))

    def _leg(self, state, count, dataset=None):
        places = ["inline", "thread", "process"]
        consumer = Consumer(
            self.dice.random(),
            may_move_to=places,
            kills="deaths" in self.rare,
            may_drain=count is not None and self._may_drain,
        )
        return consumer.run(self._built() if dataset is None else dataset, state, count)

    def _leg_elsewhere(self, state, count):
        child = subprocess.run(
            [sys.executable, "-W", "error", "-m", "tests.chaos.resume"],
            input=pickle.dumps((self.where, self.dice.random(), state, count, EXPECTED_WARNINGS)),
            env={**os.environ, "PYTHONHASHSEED": str(self.dice.randrange(1000))},
            cwd=ROOT,
            capture_output=True,
            timeout=100,
        )
        assert (child.returncode, child.stderr) == (0, b""), child.stderr.decode()
        return pickle.loads(child.stdout)

    def _disturb_caches(self):
        action, caches = self.dice.choice(["keep", "keep", "delete", "thin"]), list(self.dice.folder.glob("cache-*"))
        if action == "keep" or not caches:
            return
        self.lab.check_nothing_is_left()  # an iterator that was dropped may still be writing
        for cache in caches:
            if action == "delete":
                shutil.rmtree(cache)
            for segment in sorted(cache.rglob("*.segment"))[1::2]:
                segment.unlink()


@contextlib.contextmanager
def _silence_expected(elsewhere):
    """Fails on any warning, log record or exception that nobody could catch. The cycle collector cannot help out."""
    said = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(handler.format(record))
    logging.root.addHandler(handler)
    gc.disable()
    try:
        with (
            warnings.catch_warnings(record=True) as warned,
            mock.patch("sys.unraisablehook", lambda event: said.append(f"{event.exc_value!r} in {event.object!r}")),
            mock.patch("threading.excepthook", lambda event: said.append(repr(event.exc_value))),
        ):
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", EXPECTED_WARNINGS, ap.PipelineWarning)
            if elsewhere:  # `small_caches` does not reach a worker, which rightly sees each build's functions as new
                warnings.filterwarnings("ignore", "cache: building the cache anew", ap.PipelineWarning)
            yield
            gc.collect(0)  # all that the case has made, so that what was never closed or awaited says so now
    finally:
        gc.enable()
        logging.root.removeHandler(handler)
    assert not said + [repr(warning.message) for warning in warned], said + [str(warning) for warning in warned]
