"""The tuner of one pass, which reads the clocks for its `Policy` and keeps its own cost small."""

import asyncio
import concurrent.futures
import os
import sys
from collections.abc import Callable, Generator
from time import perf_counter, process_time, thread_time
from typing import Any

from asyncpipe._engine.session import Session, TimelineEntry
from asyncpipe._engine.stage_group import StageGroup
from asyncpipe._tuner.model_store import ModelStore
from asyncpipe._tuner.modelling import Budgets, budgets_of
from asyncpipe._tuner.policy import Policy
from asyncpipe._tuner.totals import Counters
from asyncpipe._util import threads
from asyncpipe._util.machine import usable_cores
from asyncpipe.autotune import Model

# The seconds between two steps: the shortest while settings are on the move, and up to the longest once they rest.
SHORTEST_PAUSE = 0.0125
LONGEST_PAUSE = 0.125
# A pause is cut by a share that steps round by the golden ratio. Timers at a steady period could keep step with
# a consumer that blocks the loop, and never be late.
_JITTER = 0.4
_GOLDEN_RATIO = 0.618

# The tuner's own cost. Steps and plans each get a share of a core, and some CPU seconds in advance for a quick start.
_CPU_SHARE = 0.004
_STEPPING_ADVANCE = 0.03
_PLANNING_ADVANCE = 0.06
_PLANNING_TURN = 0.001  # The seconds for which a plan holds the loop at once.

_IDLE_SECONDS = 1.0  # A pass that has not moved for so long uses no cores.
_LONGEST_SAVE_INTERVAL = 10.0
_FEW_DESCRIPTORS = 8192  # A process that may have more is not watched.


class Tuner:
    """The coroutine that tunes one pass and records its timeline. It is made and run on the pipeline's loop.

    It uses under 1% of a core, holds the loop for about a millisecond at a time, and sets no timer while no stage
    moves. With `autotune=None` it only records the timeline.
    """

    def __init__(
        self,
        consumer: StageGroup,
        session: Session,
        store: ModelStore | None,
        wait_at_close: Callable[[concurrent.futures.Future[Any]], None],
    ) -> None:
        """`consumer` is the root of the groups. `wait_at_close` is given each save that is started on a thread."""
        self._consumer = consumer
        self._session = session
        self._store = store
        self._wait_at_close = wait_at_close
        self._first_counters = self._read_counters()
        self._policy: Policy | None = None
        if algorithm := session.options.autotune:
            self._policy = Policy(
                consumer,
                self._first_counters,
                algorithm,
                usable_cores(),
                descriptors_used,
                own_loop=session.has_own_loop,
            )
        self._plan: Generator[None, None, None] | None = None  # The one that is under way.
        now = session.clock()
        self._stepping = _CpuAllowance(_STEPPING_ADVANCE, now)
        self._planning = _CpuAllowance(_PLANNING_ADVANCE, now)
        self._next_save = now

    @property
    def model(self) -> Model | None:
        """The model of the last complete plan."""
        return self._policy.pipeline.model if self._policy and self._policy.pipeline else None

    async def run(self) -> None:
        """Step and plan until cancelled."""
        session = self._session
        timeline = session.timeline
        pause = SHORTEST_PAUSE
        while True:
            started = thread_time()
            self._step()
            cost = thread_time() - started
            timeline.tuner_cpu += cost
            rested_at = session.clock() + self._stepping.spend(cost, session.clock())
            await self._work_on_plan(max(rested_at, session.clock() + pause))
            self._record_settings()
            pause = next_pause(pause, eager=self._policy is not None and self._policy.eager)
            jitter = _JITTER * (timeline.timers * _GOLDEN_RATIO % 1)
            due = max(rested_at, session.clock() + pause * (1 - jitter))
            activity = session.activity.wait()
            await asyncio.sleep(due - session.clock())
            timeline.timers += 1
            timeline.lateness += max(0.0, session.clock() - due)
            await activity  # While no stage moves, there is no timer and so no cost.

    def close(self) -> None:
        """Let go of the plan and of the stages' context. `model` keeps working."""
        self._plan = None
        self._wait_at_close = lambda save: None
        _CORE_SHARES.leave(self._consumer)

    def _step(self) -> None:
        timeline = self._session.timeline
        counters = self._read_counters()
        span = counters.since(self._first_counters)
        if span.process_cpu > 0:
            timeline.loop_share = min(1.0, span.loop_cpu / span.process_cpu)
        policy = self._policy
        if policy is not None:
            policy.step(counters)
            if policy.pipeline is not None:
                _CORE_SHARES.note(self._consumer, policy.pipeline.description.load.cores)

    async def _work_on_plan(self, until: float) -> None:
        """Plan if one is due and the allowance lasts. What is left of a long plan waits until after the next step."""
        session = self._session
        policy = self._policy
        if policy is not None and self._plan is None and policy.plan_is_due:
            if self._planning.is_available(session.clock()):
                self._plan = policy.plan(self._budgets())
            else:
                policy.follow_plan()
        while self._plan is not None:
            started = thread_time()
            deadline = perf_counter() + _PLANNING_TURN
            for _ in self._plan:
                if perf_counter() > deadline:
                    break
            else:
                self._plan = None
                self._save_if_due()
            cost = thread_time() - started
            session.timeline.tuner_cpu += cost
            self._planning.spend(cost, session.clock())
            if self._plan is None or session.clock() >= until:
                return
            await asyncio.sleep(0)

    def _budgets(self) -> Budgets:
        budgets = budgets_of(self._session)
        if self._session.options.cpu_budget is not None:  # That one is the pass's own.
            return budgets
        cores = _CORE_SHARES.share(self._consumer, budgets.cores)
        return (
            budgets._replace(cores=cores) if budgets.is_strict else budgets._replace(cores=cores, machine_cores=cores)
        )

    def _read_counters(self) -> Counters:
        consumer = self._session.consumer
        now = self._session.clock()
        timeline = self._session.timeline
        process = process_time(), thread_time(), timeline.timers, timeline.lateness
        return Counters(now, consumer.waited_until(now), consumer.delivered, *process)

    def _elapsed(self) -> float:
        """The seconds since the pass began."""
        began = self._session.timeline.began
        return self._session.clock() - began.loop if began else 0.0

    def _record_settings(self) -> None:
        timeline = self._session.timeline
        elapsed = self._elapsed()
        if not timeline.is_due(elapsed):
            return
        settings = {}
        for group in (group for last in self._consumer.inputs() for group in last.walk()):
            for name, limit in group.settings.limits.items():
                if limit.tunable:
                    settings[group, name] = limit.value
            if group.metrics.buffer_usage is not None:
                settings[group, "buffered"] = group.metrics.buffered or 0
        timeline.add(TimelineEntry(elapsed, self._session.consumer.delivered, settings))

    def _save_if_due(self) -> None:
        """Save at doubling intervals, so that even a run that is killed early leaves a model."""
        now = self._session.clock()
        model = self.model
        if self._store is not None and model is not None and now >= self._next_save:
            self._next_save = now + min(self._elapsed(), _LONGEST_SAVE_INTERVAL)
            self._wait_at_close(threads.submit(self._store.save, model, self._consumer.tuned_settings()))


class _CoreShares:
    """Divides the default CPU budget among the passes of this process. Any thread may use it.

    A pass may have what the others leave, and at least an even share.
    """

    def __init__(self) -> None:
        self._used: dict[object, tuple[float, float]] = {}  # For each pass, its cores and when it was last at work.

    def note(self, owner: object, cores: float) -> None:
        self._used[owner] = cores, perf_counter()

    def leave(self, owner: object) -> None:
        self._used.pop(owner, None)

    def share(self, owner: object, cores: float) -> float:
        """The part of `cores` that `owner` may use."""
        idle_before = perf_counter() - _IDLE_SECONDS
        others = [used for each, (used, at) in list(self._used.items()) if each is not owner and at > idle_before]
        return max(cores - sum(others), cores / (1 + len(others)))


_CORE_SHARES = _CoreShares()


class _CpuAllowance:
    """A token bucket of CPU seconds, which holds up to `advance` and refills at `_CPU_SHARE`. Used on the loop."""

    def __init__(self, advance: float, now: float) -> None:
        self._advance = advance
        self._left = advance
        self._refilled_at = now
        self._last_cost = 0.0

    def spend(self, seconds: float, now: float) -> float:
        """Returns how long to wait before spending more.

        A lone dear turn is mostly the garbage collector's, or that of a stage whose limit was raised. Paying for it
        would keep the tuner away for seconds, so a cost counts only as far as the one before was as high.
        """
        if seconds:
            seconds, self._last_cost = min(seconds, 2 * self._last_cost), seconds
        refill = _CPU_SHARE * (now - self._refilled_at)
        self._left = min(self._advance, self._left + refill) - seconds
        self._refilled_at = now
        return max(0.0, -self._left / _CPU_SHARE)

    def is_available(self, now: float) -> bool:
        return self.spend(0.0, now) == 0


def next_pause(pause: float, *, eager: bool) -> float:
    """The seconds until the next step, if the last one came after `pause`."""
    return SHORTEST_PAUSE if eager else min(2 * pause, LONGEST_PAUSE)


def descriptors_used() -> float:
    """The open file descriptors as a share of the most that the process may have, or 0 if it may have plenty."""
    if sys.platform == "win32":
        return 0.0
    most = os.sysconf("SC_OPEN_MAX")
    try:
        return len(os.listdir("/dev/fd")) / most if 0 < most <= _FEW_DESCRIPTORS else 0.0
    except FileNotFoundError:
        return 0.0
    except OSError:  # There is none left even for the listing.
        return 1.0
