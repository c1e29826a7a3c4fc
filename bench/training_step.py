"""How much of its time a training step that blocks waits for data. The target is under 1%.

    python bench/training_step.py

Each batch is 32 images of 3 x 224 x 224 bytes, and each image takes a wait of 2 ms, as from storage, and a flip. The
step sleeps, as a thread does while a GPU computes. The first steps, in which the pipeline starts, are shown apart.
"""

import argparse
import asyncio
import os
import platform
import statistics
import time
from collections.abc import AsyncIterable, Iterable

import numpy as np

import asyncpipe as ap
from asyncpipe.torch import Loader

BATCH = 32
FETCH_SECONDS = 0.002
WARM_UP = 10  # steps
TARGET = 0.01
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 224, 224), np.uint8)


async def fetch(index: int) -> int:
    await asyncio.sleep(FETCH_SECONDS)
    return index


def decode(index: int) -> tuple[np.ndarray, int]:
    return PIXELS[:, ::-1].copy(), index


def pipeline(steps: int) -> ap.Dataset:
    return ap.range(steps * BATCH).map(fetch, ap.AUTOTUNE).map(decode, ap.AUTOTUNE).batch(BATCH).prefetch()


class Trainer:
    """A wait is all the time from the end of one step to the start of the next."""

    def __init__(self, step_seconds: float) -> None:
        self.waits: list[float] = []
        self.steps: list[float] = []
        self._step_seconds = step_seconds
        self._idle_since = time.perf_counter()

    def step(self, images, labels) -> None:
        started = time.perf_counter()
        if tuple(images.shape) != (BATCH, *PIXELS.shape) or int(labels[0]) != len(self.steps) * BATCH:
            raise AssertionError(f"step {len(self.steps)} got the wrong batch")
        time.sleep(self._step_seconds)
        self.waits.append(started - self._idle_since)
        self._idle_since = time.perf_counter()
        self.steps.append(self._idle_since - started)

    def share(self) -> float:
        waited = sum(self.waits[WARM_UP:])
        return waited / (waited + sum(self.steps[WARM_UP:]))


def plain(batches: Iterable, trainer: Trainer) -> None:
    for images, labels in batches:
        trainer.step(images, labels)


async def awaited(batches: AsyncIterable, trainer: Trainer) -> None:
    async for images, labels in batches:
        trainer.step(images, labels)


LOOPS = {
    "`for`": plain,
    "`for` over a `Loader`": lambda batches, trainer: plain(Loader(batches), trainer),
    "`async for`, `background=True`": lambda batches, trainer: asyncio.run(
        awaited(batches.with_options(background=True), trainer)
    ),
    "`async for` on the loop that the step blocks": lambda batches, trainer: asyncio.run(awaited(batches, trainer)),
}
CONTRAST = list(LOOPS)[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=200, help="timed steps in a run (default: %(default)s)")
    parser.add_argument("--step-ms", type=float, default=30, help="how long a step blocks (default: %(default)s)")
    parser.add_argument("--runs", type=int, default=3, help="of each loop; the median is shown (default: %(default)s)")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.step_ms, arguments.runs) <= 0:
        parser.error("--steps, --step-ms and --runs must be above 0")

    runs: dict[str, list[Trainer]] = {name: [] for name in LOOPS}
    for _ in range(arguments.runs):
        for name, loop in LOOPS.items():
            runs[name].append(trainer := Trainer(arguments.step_ms / 1000))
            loop(pipeline(WARM_UP + arguments.steps), trainer)
            if len(trainer.steps) != WARM_UP + arguments.steps:
                raise AssertionError(f"{name} took {len(trainer.steps)} steps")

    print(
        f"{arguments.steps} steps of {arguments.step_ms:g} ms, the median of {arguments.runs} runs; "
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n"
    )
    print(f"| Loop | Time waiting | Range over runs | Longest wait | Wait in the first {WARM_UP} steps | Under 1% |")
    print("|---|---:|---:|---:|---:|---|")
    for name, trainers in runs.items():
        shares = [trainer.share() for trainer in trainers]
        share = statistics.median(shares)
        longest = statistics.median(max(trainer.waits[WARM_UP:]) for trainer in trainers)
        start = statistics.median(sum(trainer.waits[:WARM_UP]) for trainer in trainers)
        verdict = "for contrast" if name == CONTRAST else "yes" if share < TARGET else "no"
        print(
            f"| {name} | {share:.2%} | {min(shares):.2%} to {max(shares):.2%} "
            f"| {longest * 1000:.2f} ms | {start * 1000:.0f} ms | {verdict} |"
        )


if __name__ == "__main__":
    main()
