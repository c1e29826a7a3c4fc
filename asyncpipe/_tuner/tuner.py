"""The tuner's coroutine: it reads the clocks, shows the policy what it read, and keeps its own cost small."""

import asyncio
import concurrent.futures
import os
import sys
from collections.abc import Callable, Generator
from time import perf_counter, process_time, thread_time
from typing import Any

from asyncpipe._engine.session import Session, TimelineEntry
from asyncpipe._engine.stage_group import StageGroup
from asyncpipe._tuner.load import Counters
from asyncpipe._tuner.model_store import ModelStore
from asyncpipe._tuner.policy import Policy
from asyncpipe._util import threads
from asyncpipe._util.machine import usable_cores
from asyncpipe.autotune import Model

QUICK, SLOW = 0.0125, 0.125  # seconds between two looks: while settings are on their way, and once they rest
SHARE = 0.004  # of a core, for looking, and as much again for optimising
LOOKING, PLANNING = 0.02, 0.005  # CPU seconds that each may use before that share binds, so that a start is quick
TURN = 0.001  # seconds for which optimising holds the loop at once
_SAVE_EVERY = 10.0
_FEW_DESCRIPTORS = 8192

# CPU seconds in the worker processes of all the iterators that share the default budget.
_worker_cpu = [0.0]


class _Allowance:
    def __init__(self, advance: float, now: float) -> None:
        self._advance, self._left, self._at = advance, advance, now

    def spend(self, seconds: float, now: float) -> float:
        """How long to wait before spending more."""
        self._left, self._at = min(self._advance, self._left + SHARE * (now - self._at)) - seconds, now
        return max(0.0, -self._left / SHARE)


class Tuner:
    def __init__(
        self,
        consumer: StageGroup,
        session: Session,
        keeper: ModelStore | None,
        linger: Callable[[concurrent.futures.Future[Any]], None],
    ) -> None:
        self._consumer, self._session, self._keeper, self._linger = consumer, session, keeper, linger
        self._cpu_seen: dict[StageGroup, float] = {}
        self._meters = [metrics for child in consumer.children.values() for metrics in child.walk()]
        options, now = session.options, session.clock()
        self._policy: Policy | None = None
        if options.autotune:
            self._policy = Policy(consumer, self._vitals(), options.autotune, usable_cores(), options.cpu_budget)
        self._looking, self._planning = _Allowance(LOOKING, now), _Allowance(PLANNING, now)
        self._plan: Generator[None, None, None] | None = None
        self._next_save = self._next_count = now
        self._may_open = True

    @property
    def model(self) -> Model | None:
        return self._policy.model if self._policy else None

    async def run(self) -> None:
        """With `autotune=None` it only keeps the journal."""
        session, journal, pause = self._session, self._session.timeline, QUICK
        while True:
            started = thread_time()
            eager = self._look()
            cost = thread_time() - started
            journal.tuner_cpu += cost
            pause = QUICK if eager else min(2 * pause, SLOW)
            due = session.clock() + max(pause, self._looking.spend(cost, session.clock()))
            await self._optimise(due)
            pulse = session.activity.wait()
            await asyncio.sleep(due - session.clock())
            journal.loop_lag += 0.1 * (max(0.0, session.clock() - due) - journal.loop_lag)
            await pulse  # while nothing moves, there is no timer and so no cost

    def close(self) -> None:
        self._plan, self._linger = None, lambda cleanup: None

    def _look(self) -> bool:
        policy = self._policy
        if policy is None:
            self._meters = [metrics for child in self._consumer.children.values() for metrics in child.walk()]
        else:
            policy.step(self._vitals(), self._descriptors_to_spare())
            self._meters = policy.meters
        self._note()
        return policy is not None and policy.eager

    async def _optimise(self, until: float) -> None:
        """Work on the model for as long as the allowance lasts. What is left over waits for the next look."""
        policy, session = self._policy, self._session
        if policy is not None and self._plan is None and policy.plan_is_due:
            self._plan = policy.plan(session.budget.size())
        while self._plan is not None and not self._planning.spend(0.0, session.clock()):
            started, deadline = thread_time(), perf_counter() + TURN
            for _ in self._plan:
                if perf_counter() > deadline:
                    break
            else:
                self._plan = None
                self._save()
            cost = thread_time() - started
            session.timeline.tuner_cpu += cost
            self._planning.spend(cost, session.clock())
            if session.clock() >= until:
                return
            await asyncio.sleep(0)

    def _vitals(self) -> Counters:
        session, now = self._session, self._session.clock()
        for metrics in self._meters:
            if metrics.metrics.executor == "process":
                _worker_cpu[0] += metrics.metrics.cpu_time - self._cpu_seen.get(metrics, metrics.metrics.cpu_time)
            if metrics.metrics.cpu_time:
                self._cpu_seen[metrics] = metrics.metrics.cpu_time
        since = session.consumer.waiting_since
        waited = session.consumer.waited + (max(0.0, now - since) if since is not None else 0.0)
        return Counters(now, waited, session.consumer.delivered, *cpu_clocks(), _worker_cpu[0])

    def _note(self) -> None:
        session, journal = self._session, self._session.timeline
        time = session.clock() - (journal.began[2] if journal.began else 0.0)
        if journal.is_due(time):
            settings = {}
            for metrics in self._meters:
                settings.update(
                    {(metrics, name): limit.value for name, limit in metrics.settings.limits.items() if limit.tunable}
                )
                if metrics.metrics.buffer_usage is not None:
                    settings[metrics, "buffered"] = metrics.metrics.buffered or 0
            journal.add(TimelineEntry(time, session.consumer.delivered, settings))

    def _save(self) -> None:
        now, model = self._session.clock(), self.model
        if self._keeper is not None and model is not None and now >= self._next_save:
            began = self._session.timeline.began
            self._next_save = now + min(_SAVE_EVERY, now - began[2] if began else 0.0)
            self._linger(threads.submit(self._keeper.save, model, self._consumer.tuned_settings()))

    def _descriptors_to_spare(self) -> bool:
        """Whether calls that each hold a socket could be doubled."""
        now = self._session.clock()
        if now >= self._next_count:
            many = any(
                limit.value >= 32
                for metrics in self._meters
                for limit in metrics.settings.limits.values()
                if limit.tunable
            )
            self._next_count, self._may_open = now + 0.04, not many or descriptors_used() < 0.4
        return self._may_open


def cpu_clocks() -> tuple[float, float]:
    """Of the process, and of the loop's thread."""
    return process_time(), thread_time()


def descriptors_used() -> float:
    """As a share of the most that the process may have, where that is few enough to matter."""
    if sys.platform == "win32":
        return 0.0
    most = os.sysconf("SC_OPEN_MAX")
    try:
        return len(os.listdir("/dev/fd")) / most if 0 < most <= _FEW_DESCRIPTORS else 0.0
    except FileNotFoundError:
        return 0.0
    except OSError:  # there is none left even for this
        return 1.0
