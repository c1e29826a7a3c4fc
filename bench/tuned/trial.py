"""Reads one pipeline for a while, checks every element, and keeps its progress and its report."""

import gc
from dataclasses import dataclass
from time import perf_counter

import numpy as np

import asyncpipe as ap

SAMPLE = 0.01  # seconds between two readings of the progress


class WrongOutput(Exception):
    pass


@dataclass
class Trial:
    samples: np.ndarray  # rows of seconds, elements and seconds waited
    report: ap.Report
    stats: list[ap.StageStats]

    def _per_second(self, column, start, stop):
        first, last = np.interp([start, stop], self.samples[:, 0], self.samples[:, column])
        return (last - first) / (stop - start)

    def rate(self, start, stop=None):
        return self._per_second(1, start, stop or self.samples[-1, 0])

    def waiting(self, start):
        return self._per_second(2, start, self.samples[-1, 0])

    def settings(self):
        """The tuned ones, as they were at the end."""
        return "; ".join(
            f"{stage['name']}: {', '.join(tuned)}"
            for stage in self.report.to_dict()["stages"]
            if (tuned := [f"{s['name']}={s['value']}" for s in stage["settings"] if s["reason"] != "fixed"])
        )


def numbered(element, position):
    """How many elements this is, given that each should be its own position."""
    if element != position:
        raise WrongOutput(f"element {position} is {element!r}")
    return 1


async def read(dataset, seconds, *, check=numbered, step=None, timed=False):
    """The consumer awaits `step()` after each element. `timed` also takes the time of each read."""
    gc.collect()
    samples, count, waited = [(0.0, 0, 0.0)], 0, 0.0
    async with dataset.open() as it:
        began = asked = perf_counter()
        due = began + SAMPLE
        async for element in it:
            count += check(element, count)
            now = perf_counter()
            if timed:
                waited += now - asked
            if now >= due:
                samples.append((now - began, count, waited))
                due = now + SAMPLE
                if now - began >= seconds:
                    break
            if step is not None:
                await step()
                asked = perf_counter()
        return Trial(np.array(samples), it.explain(), it.stats())
