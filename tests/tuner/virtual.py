"""Real pipelines and the real tuner on a machine whose clocks are all virtual, so that load cannot change a result."""

import asyncio
import importlib
import pkgutil
import selectors
import sys
import time
from types import SimpleNamespace

import asyncpipe

# Imported late otherwise, and so with the real clocks.
for found in pkgutil.walk_packages(asyncpipe.__path__, "asyncpipe."):
    if found.name.split(".")[1] in ("ops", "report", "tuning"):
        importlib.import_module(found.name)

CORES = 2
_READING = 1e-8  # that a look at the clock takes, so that no span is empty


class Machine:
    def __init__(self, monkeypatch):
        self.now = self.cpu = 0.0
        fakes = {
            "perf_counter": self.clock,
            "process_time": lambda: self.cpu,
            "thread_time": lambda: self.cpu,
            "usable_cores": lambda: CORES,
            "descriptors_used": lambda: 0.0,
        }
        for name, module in list(sys.modules.items()):
            if name.startswith("asyncpipe."):
                for function in fakes.keys() & vars(module).keys():
                    monkeypatch.setattr(module, function, fakes[function])

    def clock(self):
        self.now += _READING
        return self.now

    def block(self, seconds):
        """As `time.sleep` on the loop."""
        self.now += seconds

    def compute(self, seconds):
        self.now += seconds
        self.cpu += seconds

    def run(self, coroutine):
        with asyncio.Runner(loop_factory=lambda: _Loop(self)) as runner:
            return runner.run(coroutine)

    async def read(self, it, seconds, step=None):
        """Elements a second, and the share of the time that was spent waiting for them."""
        began, waited, elements = self.now, 0.0, []
        while (asked := self.now) < began + seconds:
            elements.append(await anext(it))
            waited += self.now - asked
            if step is not None:
                await step()
        seconds = self.now - began
        return SimpleNamespace(rate=len(elements) / seconds, waiting=waited / seconds, elements=elements)

    def measure(self, dataset, settling=2.0, seconds=1.0, step=None):
        """As `read`, once the tuner has had time, with the statistics and the report from the end."""

        async def main():
            async with dataset.open() as it:
                first = await self.read(it, settling, step)
                seen = await self.read(it, seconds, step)
                seen.elements[:0] = first.elements
                seen.stats, seen.report = it.stats(), it.explain()
                return seen

        return self.run(main())


class Server:
    """Serves `slots` calls at a time and queues the rest; with more than `refuses_above` it fails them."""

    def __init__(self, latency, slots=1 << 30, refuses_above=1 << 30):
        self.latency, self._slots, self._refuses_above = latency, asyncio.Semaphore(slots), refuses_above
        self.in_flight = self.most = self.calls = self.refused = 0

    async def fetch(self, x):
        self.calls += 1
        if self.in_flight >= self._refuses_above:
            self.refused += 1
            await asyncio.sleep(self.latency / 10)
            raise ConnectionError(x)
        self.in_flight += 1
        self.most = max(self.most, self.in_flight)
        try:
            async with self._slots:
                await asyncio.sleep(self.latency * (0.9 + 0.2 * (self.calls * 0.618 % 1)))
        finally:
            self.in_flight -= 1
        return x


def pause(seconds):
    return lambda: asyncio.sleep(seconds)


def settings(report, stage=-1):
    return {each["name"]: SimpleNamespace(**each) for each in report.to_dict()["stages"][stage]["settings"]}


def history(report, ending):
    (points,) = [each["points"] for each in report.to_dict()["history"] if each["name"].endswith(ending)]
    return points


class _Selector(selectors.SelectSelector):
    def __init__(self, machine):
        super().__init__()
        self._machine, self._next_poll = machine, 0.0

    def select(self, timeout=None):
        if timeout is None:  # only another thread can wake the loop
            return super().select()
        self._machine.now += timeout
        if time.monotonic() < self._next_poll:
            return []
        self._next_poll = time.monotonic() + 0.001
        return super().select(0)


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, machine):
        super().__init__(_Selector(machine))
        self._machine = machine

    def time(self):
        return self._machine.now
