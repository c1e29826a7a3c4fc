"""Real pipelines and the real tuner on a machine whose clocks are all virtual, so that load cannot change a result."""

import asyncio
import importlib
import re
import selectors
import time
from pathlib import Path
from types import SimpleNamespace

import asyncpipe
from asyncpipe._tuner.tuner import descriptors_used
from asyncpipe._util import threads
from asyncpipe._util.machine import usable_cores

_READING_SECONDS = 1e-8  # A look at the clock takes this long, so that no span of time is empty.

# The functions through which asyncpipe sees the real machine.
_REAL = (time.perf_counter, time.process_time, time.thread_time, usable_cores, descriptors_used)


def _find_uses():
    """Each module of a private package that calls one of `_REAL`, with the function's name.

    They are found by their source, so that the search covers modules that are imported late, and survives any move.
    """
    package = Path(asyncpipe.__file__).parent
    uses = []
    for path in sorted(package.glob("_*/**/*.py")):
        if "process" in path.relative_to(package).parts:  # Worker processes cannot run on a virtual clock.
            continue
        source = path.read_text(encoding="utf-8")
        for function in _REAL:
            name = function.__name__
            if re.search(rf"\b{name}\(", source):
                module_name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
                module = importlib.import_module(module_name.removesuffix(".__init__"))
                assert getattr(module, name, None) is function, f"{module_name} must import {name} by that name"
                uses.append((module, name))
    assert {name for _, name in uses} == {function.__name__ for function in _REAL}
    return uses


_USES = _find_uses()


class Machine:
    """A machine whose clock jumps to the next timer. It has no threads, and code takes no time unless it says so."""

    def __init__(self, patch, cores=2):
        """`patch(module, name, value)` is called for everything that must be replaced."""
        self.now = 0.0
        self.cores = cores
        self.cpu = 0.0  # The loop's.
        self.thread_cpu = 0.0
        self.descriptors_used = lambda: 0.0
        fakes = {
            "perf_counter": self.clock,
            "process_time": lambda: self.cpu + self.thread_cpu,
            "thread_time": lambda: self.cpu,
            "usable_cores": lambda: cores,
            "descriptors_used": lambda: self.descriptors_used(),
        }
        for module, name in _USES:
            patch(module, name, fakes[name])
        # The clock would jump past every timeout while a real thread reads or writes a file, so such jobs run at once.
        patch(threads, "start", lambda job: job())

    def clock(self):
        self.now += _READING_SECONDS
        return self.now

    def block(self, seconds):
        """As `time.sleep` on the loop."""
        self.now += seconds

    def compute(self, seconds):
        self.now += seconds
        self.cpu += seconds

    def new_loop(self):
        return _Loop(self)

    def run(self, coroutine):
        with asyncio.Runner(loop_factory=self.new_loop) as runner:
            return runner.run(coroutine)

    async def read(self, it, seconds, step=None):
        """Read for `seconds`, with `await step()` after each element, and say what came and how fast."""
        began = self.now
        waited = 0.0
        elements = []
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
                seen.stats = it.stats()
                seen.report = it.explain()
                return seen

        return self.run(main())


class Server:
    """Serves `slots` calls at a time and queues the rest; with more than `refuses_above` it fails them."""

    def __init__(self, latency, slots=1 << 30, refuses_above=1 << 30):
        self.latency = latency
        self.in_flight = 0
        self.most = 0
        self.calls = 0
        self._slots = asyncio.Semaphore(slots)
        self._refuses_above = refuses_above

    async def fetch(self, x):
        self.calls += 1
        if self.in_flight >= self._refuses_above:
            await asyncio.sleep(self.latency / 10)
            raise ConnectionError(x)
        self.in_flight += 1
        self.most = max(self.most, self.in_flight)
        try:
            async with self._slots:
                jitter = self.calls * 0.618 % 1  # The golden ratio spreads these evenly, and the same in every run.
                await asyncio.sleep(self.latency * (0.9 + 0.2 * jitter))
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
    """Moves the machine's clock instead of waiting."""

    def __init__(self, machine):
        super().__init__()
        self._machine = machine

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting, and there is no timer that could wake one"
        self._machine.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    """An event loop on the machine's clock."""

    def __init__(self, machine):
        super().__init__(_Selector(machine))
        self._machine = machine

    def time(self):
        return self._machine.now
