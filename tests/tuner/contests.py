"""Pipelines whose stages compete for cores and memory, a search for their best fixed settings, and the tuner without
its model. The tests run them on the virtual machine, and the benchmark also on the real one.
"""

import math
from typing import NamedTuple

import asyncpipe as ap
from asyncpipe._engine.stage_group import BUFFER_SIZE
from asyncpipe._tuner import policy
from asyncpipe._tuner.planner import Target

MB = 1_000_000


class Stage(NamedTuple):
    """A map. The times are the seconds of one call, as in `Job`."""

    name: str
    executor: str
    wait: float = 0.0
    cpu: float = 0.0
    gil: float = 0.0
    size: int = 0

    @property
    def seconds(self):
        return self.wait + self.cpu + self.gil


class Contest(NamedTuple):
    stages: list[Stage]
    ram_budget: int

    def build(self, function_of, calls=None):
        """Tuned, or with so many `calls` for each stage."""
        dataset = ap.count()
        for index, stage in enumerate(self.stages):
            how = {"name": stage.name, "executor": None if stage.executor == "coroutine" else stage.executor}
            if calls is None:
                dataset = dataset.map(function_of(stage), ap.AUTOTUNE, **how)
            else:
                # The memory that the calls leave goes to the buffers, up to twice the calls.
                buffer_size = int(calls[index] * min(2, self.room / self.bytes_held(calls) - 1))
                dataset = dataset.map(function_of(stage), calls[index], buffer_size=buffer_size, **how)
        return dataset.with_options(ram_budget=self.ram_budget)

    @property
    def room(self):
        """The bytes for calls and buffers. As under the tuner, two elements between the stages must fit as well."""
        return self.ram_budget - 2 * max(stage.size for stage in self.stages)

    def bytes_held(self, calls):
        """A call holds its argument, and then its result."""
        sizes = [stage.size for stage in self.stages]
        return max(1, sum(count * size for count, size in zip(calls, map(max, [0, *sizes], sizes), strict=True)))

    def best_fixed(self, rate_of, cores):
        """Search the settings that fit the budget: all stages in step by Little's law, and then each by itself."""
        most = cores / sum(stage.cpu + stage.gil for stage in self.stages)
        most = min(most, self.room / self.bytes_held([stage.seconds for stage in self.stages]))
        rates = {}

        def best_of(grid):
            untried = [calls for calls in sorted(set(grid) - set(rates)) if self.bytes_held(calls) <= self.room]
            rates.update({calls: rate_of(calls) for calls in untried})
            return max(rates, key=rates.get)

        paces = (0.6, 0.7, 0.8, 0.9, 1, 1.2, 1.5, 2, 3)
        best = best_of(tuple(max(1, round(pace * most * stage.seconds)) for stage in self.stages) for pace in paces)
        for index in range(len(best)):
            values = max(1, math.floor(0.8 * best[index])), math.ceil(1.25 * best[index]), 2 * best[index]
            best = best_of((*best[:index], value, *best[index + 1 :]) for value in values)
        return best


def contests(scale):
    """With a `scale` of 1 they suit two cores. A larger one makes the computing and the budgets that much larger."""
    ms = scale / 1000
    return {
        "four stages, short of cores": Contest(
            [
                Stage("fetch", "coroutine", wait=0.04),
                Stage("decode", "thread", cpu=2 * ms),
                Stage("tokenise", "process", gil=ms),
                Stage("look up", "thread", wait=0.02, cpu=0.5 * ms),
            ],
            1000 * MB,
        ),
        "four stages, short of memory": Contest(
            [
                Stage("list", "coroutine", wait=0.01, size=MB // 4),
                Stage("fetch", "coroutine", wait=0.1, size=MB // 4),
                Stage("decode", "thread", cpu=ms, size=MB),
                Stage("upload", "coroutine", wait=0.01),
            ],
            round(20 * math.sqrt(scale)) * MB,
        ),
        "five stages, short of both": Contest(
            [
                Stage("fetch", "coroutine", wait=0.06, size=MB // 4),
                Stage("decode", "thread", cpu=2 * ms, size=MB),
                Stage("augment", "thread", cpu=ms, size=MB),
                Stage("label", "coroutine", wait=0.02, size=MB // 4),
                Stage("store", "thread", wait=0.03, cpu=0.5 * ms),
            ],
            (30 + 2 * scale) * MB,
        ),
    }


def simulated(computer):
    """The `function_of` for `Contest.build` on a `Computer`."""

    def function_of(stage):
        job = computer.job(stage.name, wait=stage.wait, cpu=stage.cpu, gil=stage.gil, size=stage.size)
        return job.coroutine if stage.executor == "coroutine" else job

    return function_of


def turn_model_off(patch):
    """Leave only feedback: each limit on calls that is in use rises until it meets a knee or runs out of memory."""

    def make_plan(pipeline, algorithm):
        yield
        limits = [each for group in pipeline.description.stages for each in group.settings.limits.items()]
        return {limit: Target(1 if name == BUFFER_SIZE else limit.maximum, "") for name, limit in limits}

    patch(policy, "make_plan", make_plan)
