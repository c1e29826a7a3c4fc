"""Stages that compete for cores and memory, here and on 64 simulated cores: the tuner beside a grid search."""

import asyncio
from statistics import median

import pytest

from tests.tuner.computer import Computer
from tests.tuner.contests import contests, simulated, turn_model_off
from tuned import calls
from tuned.contest import AIM, OPTIMISERS
from tuned.trial import read
from tuned.workloads import CORES

SIMULATED_CORES = 64
TUNERS = {**{name: (name, True) for name in OPTIMISERS}, "model off": (OPTIMISERS[0], False)}


def _real(contest, fixed, autotune, settling, seconds, _patches, _seed):
    dataset = contest.build(calls.function_of, fixed).with_options(autotune=autotune)
    return asyncio.run(read(dataset, settling + seconds)).rate(settling)


def _simulated(contest, fixed, autotune, settling, seconds, patches, seed):
    computer = Computer(patches.setattr, SIMULATED_CORES, seed)
    dataset = contest.build(simulated(computer), fixed).with_options(autotune=autotune)
    return computer.measure(dataset, settling, seconds).rate


def _row(name, contest, cores, run, times):
    def rate(fixed, autotune=None, model=True, spans=(times.settling, times.measured), seed=0):
        with pytest.MonkeyPatch.context() as patches:
            if not model:
                turn_model_off(patches.setattr)
            return run(contest, fixed, autotune, *spans, patches, seed)

    winner = contest.best_fixed(lambda fixed: rate(fixed, spans=(times.filling, times.glance)), cores)
    # The winner's first figure is the luckiest of many, so it is measured again in each round.
    rounds = [
        {"fixed": rate(winner, spans=(2 * times.filling, times.measured), seed=seed)}
        | {title: rate(None, *how, seed=seed) for title, how in TUNERS.items()}
        for seed in range(times.rounds)
    ]
    shares = {title: median(each[title] / each["fixed"] for each in rounds) for title in TUNERS}
    return {
        "pipeline": name,
        "cores": f"{cores}{', simulated' if run is _simulated else ''}",
        "best fixed: elements a second": f"{winner}: {median(each['fixed'] for each in rounds):,.0f}",
        **{title: f"{share:.0%}" for title, share in shares.items()},
        "aim": "met" if min(shares[title] for title in OPTIMISERS) >= AIM else "missed",
    }


def rows(times):
    """Each run has a loop of its own, so call this where none is running."""
    for cores, run in (CORES, _real), (SIMULATED_CORES, _simulated):
        for name, contest in contests(cores / 2).items():
            print(f"  {name}, on {cores} cores", flush=True)
            yield _row(name, contest, cores, run, times)
