"""One workload under both optimisers, beside the best setting of its grid."""

import asyncio
from statistics import median
from typing import NamedTuple

import asyncpipe as ap
from tuned.trial import Trial, read

OPTIMISERS = ("hill_climb", "gradient_descent")
AIM = 0.95


class Times(NamedTuple):
    """Seconds."""

    settling: float  # that the tuner gets, in each phase
    measured: float
    filling: float  # that a fixed setting gets
    glance: float  # at each setting of the grid
    rounds: int  # of which the median counts; the chart and the other columns show the last


class Outcome(NamedTuple):
    best: list[tuple[object, float]]  # for each phase: the setting, and elements a second
    trials: dict[str, Trial]
    shares: dict[str, list[float]]
    phase: float


async def contest(workload, times):
    phase = times.settling + times.measured
    async with workload.around() as tool:

        async def run(dataset, seconds, latencies):
            loop = asyncio.get_running_loop()
            changes = [
                loop.call_later(index * phase, setattr, tool, "latency", latency)
                for index, latency in enumerate(latencies)
                if latency is not None
            ]
            try:
                how = {"check": workload.check, "step": workload.step, "timed": workload.step is not None}
                return await read(dataset, seconds, **how)
            finally:
                for change in changes:
                    change.cancel()

        async def fixed(setting, latency, seconds):
            dataset = workload.build(setting, tool).with_options(autotune=None)
            return (await run(dataset, times.filling + seconds, [latency])).rate(times.filling)

        async def tuned(optimiser):
            dataset = workload.build(ap.AUTOTUNE, tool).with_options(autotune=optimiser)
            return await run(dataset, phase * len(workload.latencies), workload.latencies)

        winners = {}
        for latency in dict.fromkeys(workload.latencies):
            rates = {setting: await fixed(setting, latency, times.glance) for setting in workload.grid}
            winners[latency] = max(rates, key=rates.get)
        # The winner's first figure is the luckiest of several, so it is measured again, between the two tuned runs.
        rounds = []
        for _ in range(times.rounds):
            trials = {OPTIMISERS[0]: await tuned(OPTIMISERS[0])}
            again = {latency: await fixed(setting, latency, times.measured) for latency, setting in winners.items()}
            trials[OPTIMISERS[1]] = await tuned(OPTIMISERS[1])
            rounds.append((trials, again))

    def share(optimiser, index):
        start, latency = index * phase, workload.latencies[index]
        span = start + times.settling, start + phase
        return median(trials[optimiser].rate(*span) / again[latency] for trials, again in rounds)

    best = [(winners[latency], median(again[latency] for _, again in rounds)) for latency in workload.latencies]
    shares = {optimiser: [share(optimiser, index) for index in range(len(best))] for optimiser in OPTIMISERS}
    return Outcome(best, rounds[-1][0], shares, phase)


def rows(key, workload, outcome, times):
    best = " / ".join(f"{setting}: {rate:,.0f}" for setting, rate in outcome.best)
    for optimiser, trial in outcome.trials.items():
        seen, met = workload.also(trial, times.settling) if workload.also else ("", True)
        shares = outcome.shares[optimiser]
        yield {
            "workload": f"{key}. {workload.title}",
            "best fixed: elements a second": best,
            "optimiser": optimiser,
            f"share from {times.settling:g} s on": " / ".join(f"{share:.0%}" for share in shares),
            "also": seen,
            "aim": "met" if met and min(shares) >= AIM else "missed",
            "settled at": trial.settings(),
        }
