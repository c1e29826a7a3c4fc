"""Cores, a GIL, threads and worker processes for the virtual machine. The engine and the tuner are the real ones."""

import asyncio
import math
import random
from dataclasses import dataclass

import numpy as np

from asyncpipe._executors.switch import ExecutorSwitch
from tests.tuner.virtual import Machine

PROCESS_START_UP = 0.3
HAND_OVER = 40e-6  # The loop's seconds for each call that is made in parallel.
SWITCHING_COST = 0.002  # Each call that competes for a core or the GIL makes the others dearer by this share.


@dataclass
class Job:
    """A function for `map`. The times are the mean seconds of one call, and it gives an array of `size` bytes."""

    computer: "Computer"
    name: str = "job"
    wait: float = 0.0
    cpu: float = 0.0  # Computing without the GIL.
    gil: float = 0.0
    size: int = 0

    def __post_init__(self):
        self.__name__ = self.__qualname__ = self.name

    def __call__(self, x):
        """On the loop."""
        self.computer.compute(self.cpu + self.gil)
        self.computer.block(self.wait)
        return self.result(x)

    async def coroutine(self, x):
        await asyncio.sleep(self.wait * self.computer.jitter())
        self.computer.compute(self.cpu + self.gil + HAND_OVER)
        return self.result(x)

    def result(self, x):
        return np.empty(self.size, np.uint8) if self.size else x  # The pages are never touched.


class Computer(Machine):
    """A machine on which a map of a `Job` may run on threads or in processes. Each call's times scatter by `noise`."""

    def __init__(self, patch, cores=2, seed=0, noise=0.2):
        super().__init__(patch, cores)
        self.worker_cpu = 0.0
        self._random = random.Random(seed)
        self._noise = noise
        self._competing = 0
        real = ExecutorSwitch._new_workers

        def new_workers(switch, queue):
            if switch.executor in ("thread", "process"):
                return _Workers(self, queue, switch._context, switch.executor)
            return real(switch, queue)

        patch(ExecutorSwitch, "_new_workers", new_workers)

    def new_loop(self):
        self._free_cores = asyncio.Semaphore(self.cores)
        self._gil = asyncio.Lock()
        self._competing = 0
        return super().new_loop()

    def job(self, name="job", **costs):
        return Job(self, name, **costs)

    def jitter(self):
        return math.exp(self._random.gauss(-(self._noise**2) / 2, self._noise))

    def all_cpu(self):
        return self.cpu + self.thread_cpu + self.worker_cpu

    async def call(self, job, kind):
        """Spend one call's time. Returns its CPU seconds."""
        scale = self.jitter()
        await asyncio.sleep(job.wait * scale)
        if kind == "process":
            seconds = await self._use_core((job.cpu + job.gil) * scale)
            self.worker_cpu += seconds
            return seconds
        seconds = await self._use_core(job.cpu * scale)
        if job.gil:
            self._competing += 1
            async with self._gil:
                self._competing -= 1
                seconds += await self._use_core(job.gil * scale)
        self.thread_cpu += seconds
        return seconds

    async def _use_core(self, seconds):
        if not seconds:
            return 0.0
        self._competing += 1
        async with self._free_cores:
            self._competing -= 1
            seconds *= 1 + SWITCHING_COST * self._competing / self.cores
            await asyncio.sleep(seconds)
        return seconds


class _Workers:
    """`Workers` that are tasks, and pose as threads or as processes."""

    lookahead = 0.012

    def __init__(self, computer, queue, context, kind):
        self.kind = kind
        self._computer = computer
        self._queue = queue
        self._context = context
        self._active = 0
        self._started = 0
        self._retired = False

    def wake(self):
        queue = self._queue
        for _ in range(0 if self._retired else min(queue.limit.value - self._active, len(queue.todo))):
            self._active += 1
            is_new = self._active > self._started
            self._started += is_new
            self._context.spawn(self._work(PROCESS_START_UP if is_new and self.kind == "process" else 0.0))

    def retire(self):
        self._retired = True

    close = retire

    async def _work(self, start_up):
        queue, computer = self._queue, self._computer
        await asyncio.sleep(start_up)
        while queue.todo and self._active <= queue.limit.value and not self._retired:
            index, argument = queue.todo.popleft()
            began = computer.now
            seconds = await computer.call(queue.fn, self.kind)
            queue.cpu_time += seconds
            queue.call_time += computer.now - began
            queue.call_count += 1
            computer.compute(HAND_OVER)
            queue.done.append((index, queue.fn.result(argument)))
            queue.notify()
        self._active -= 1
