"""Chooses between the event loop, threads and processes, for a map with `executor="auto"`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from asyncpipe._engine.limits import Placement
from asyncpipe._engine.stage_group import StageGroup
from asyncpipe._tuner.modelling import PipelineModel

# What a measurement must cover. Trivial calls are many, and so show what they are before the time is up.
_MEASURING_SECONDS = 0.1
_LEAST_CALLS = 4
_LEAST_TRIVIAL_CALLS = 16

# The seconds of one call.
_TRIVIAL_CALL = 40e-6  # It costs less than handing it to a thread does.
_LONG_CALL = 500e-6  # It should not be made on the loop.
_BLOCKING_CALL = 20 * _LONG_CALL  # Even a busy machine does not explain this.

_WAITING_CPU_SHARE = 0.1  # Calls that compute for a smaller share of their time mostly wait.
_LEAST_PREDICTED_SPEEDUP = 1.2
_BOTTLENECK_STARVED = 0.1  # Threads are too slow if their reader waits for this share of the time.

# The trial of processes.
_START_UP_SECONDS = 0.5  # After their first result. This time is not held against them.
_TRIAL_SECONDS = 0.5
_LEAST_SPEEDUP = 1.1
_STILL_STARVED = 0.5  # Unless their reader waits for this share of the time, it is the reader that sets their rate.
_FIRST_RETRY_DELAY = 10.0
_RETRY_BACKOFF = 4


class CallTotals(NamedTuple):
    """An immutable reading of a stage's running totals at `time`. Its calls are timed where they run."""

    time: float
    calls: int = 0
    call_time: float = 0.0
    cpu_time: float = 0.0
    starved: float = 0.0  # The seconds for which its reader has waited.

    def since(self, earlier: CallTotals) -> CallTotals:
        return CallTotals._make(now - then for now, then in zip(self, earlier, strict=True))


@dataclass
class _ProcessTrial:
    """A move to processes that has not been judged yet. It belongs to one `ExecutorChooser`."""

    thread_rate: float  # The calls that threads finished in a second.
    calls_in_threads: int  # The most that threads may still finish.
    warm_at: float | None = None  # When the workers will be up to speed. It is known once they have given a result.


class ExecutorChooser:
    """Moves one map to the executor that suits its calls. It is stepped on the pipeline's loop.

    Trivial calls go inline, others go to processes if the model predicts a gain, and the rest go to threads. A move to
    processes is a trial: if they prove no faster, the map goes back to threads, and the next trial is put off for
    longer each time. An executor that the map has barred is never chosen.
    """

    def __init__(self, group: StageGroup, placement: Placement, opened_at: float) -> None:
        self._group = group
        self._placement = placement
        self._executor = placement.executor  # As this chooser left it.
        self._start = CallTotals(opened_at)  # Of the measurement.
        self._was_long = False  # Whether the last measurement found inline calls too long.
        self._trial: _ProcessTrial | None = None
        self._next_trial = opened_at
        self._retry_delay = _FIRST_RETRY_DELAY

    def step(self, totals: CallTotals, pipeline: PipelineModel | None) -> None:
        """`pipeline` is the model of the last plan."""
        if self._placement.executor != self._executor:  # The map has moved by itself, or for a warm start.
            self._executor = self._placement.executor
            self._start = totals
            self._trial = None
        if self._trial is not None:
            self._judge_trial(self._trial, totals)
            return
        span = totals.since(self._start)
        if not _is_conclusive(span):
            return
        self._start = totals
        seconds_each = span.call_time / span.calls
        barred = self._placement.barred
        if self._executor == "inline":
            self._check_inline(seconds_each)
        elif seconds_each < _TRIVIAL_CALL and "inline" not in barred:
            self._move("inline", "its calls cost less than handing them over would")
        elif self._executor == "process":
            if span.cpu_time < _WAITING_CPU_SHARE * span.call_time:
                self._move("thread", "its calls mostly wait")
        elif "process" not in barred and totals.time >= self._next_trial and pipeline is not None:
            if reason := self._reason_to_stay_in_threads(span, pipeline):
                self._placement.move(self._executor, reason)
            else:
                # Each thread may have a call under way, and a result that is not counted yet.
                running = sum(probe.running for probe in self._group.metrics.utilization().probes)
                self._move("process", "its calls hold the GIL")
                self._trial = _ProcessTrial(span.calls / span.time, 2 * running)

    def _reason_to_stay_in_threads(self, span: CallTotals, pipeline: PipelineModel) -> str | None:
        description = pipeline.description
        if span.starved / span.time < _BOTTLENECK_STARVED or self._group not in description.stages:
            return "threads keep up with its reader"
        if not pipeline.budgets.has_second_core:
            return "there is only one core to use"
        cost = description.stages[self._group].cost
        if not cost.gil:
            return (
                "its calls mostly wait" if cost.cpu < _WAITING_CPU_SHARE * cost.time else "the GIL is not in full use"
            )
        moved = PipelineModel(description.in_processes(self._group), pipeline.budgets)
        if pipeline.time() >= _LEAST_PREDICTED_SPEEDUP * moved.best_time():
            return None
        if 2 * description.sending_time(self._group) > cost.cpu:
            return "sending its elements would cost as much as its calls"
        return "processes would gain little"

    def _check_inline(self, seconds_each: float) -> None:
        """One slow measurement may be the machine's doing, so it takes two in a row, or a very slow one."""
        was_long = self._was_long
        self._was_long = seconds_each > _LONG_CALL
        if (was_long and self._was_long) or seconds_each > _BLOCKING_CALL:
            self._move("thread", "its calls have become too long for the event loop")

    def _judge_trial(self, trial: _ProcessTrial, totals: CallTotals) -> None:
        span = totals.since(self._start)
        if trial.warm_at is None:
            if span.calls > trial.calls_in_threads:  # So at least one result has come from a process.
                trial.warm_at = totals.time + _START_UP_SECONDS
        elif self._start.time < trial.warm_at:
            self._start = totals
        elif span.time >= _TRIAL_SECONDS and span.calls >= _LEAST_CALLS:
            self._start = totals
            self._trial = None
            no_faster = span.calls / span.time < _LEAST_SPEEDUP * trial.thread_rate
            if no_faster and span.starved / span.time > _STILL_STARVED:
                self._move("thread", "processes were tried, and were no faster")
                self._next_trial = totals.time + self._retry_delay
                self._retry_delay *= _RETRY_BACKOFF

    def _move(self, executor: str, reason: str) -> None:
        self._executor = executor
        self._was_long = False
        self._placement.move(executor, reason)


def _is_conclusive(span: CallTotals) -> bool:
    if span.time >= _MEASURING_SECONDS:
        return span.calls >= _LEAST_CALLS
    return span.calls >= _LEAST_TRIVIAL_CALLS and span.call_time <= _TRIVIAL_CALL * span.calls
