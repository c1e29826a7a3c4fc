"""Generated pipelines with a planted bottleneck: does explain() name it and its remedy, and does the gain come true?"""

import random
import re
from typing import NamedTuple

import asyncpipe as ap
from tests.tuner.contests import Stage
from tuned import calls
from tuned.trial import read

COUNT = 60
TOLERANCE = 0.25


class Map(NamedTuple):
    stage: Stage
    calls: object = None


class Kind(NamedTuple):
    """A sort of bottleneck. `plant` makes it from the seconds that an element should take, and a `Random`."""

    title: str
    plant: object
    bound: str
    advice: str  # a pattern; its group, if it has one, is the number of calls to use
    executor: str | None = None  # where the advice puts the calls, if it moves them


def _fixed(executor, cost):
    def plant(seconds, draws):
        count = draws.randint(1, 4)
        return Map(Stage("planted", executor, **{cost: seconds * count}), count)

    return plant


KINDS = [
    Kind("awaits one at a time", lambda s, _: Map(Stage("planted", "coroutine", wait=s)), "waiting", r"calls=(\d+)"),
    Kind("too few coroutines", _fixed("coroutine", "wait"), "fixed setting", r"calls to (\d+)"),
    Kind("too few waiting threads", _fixed("thread", "wait"), "fixed setting", r"calls to (\d+)"),
    Kind(
        "blocks the loop",
        lambda s, _: Map(Stage("planted", "inline", wait=s)),
        "blocked loop",
        r"calls=(\d+)",
        "thread",
    ),
    Kind("pure Python on the loop", lambda s, _: Map(Stage("planted", "inline", gil=s)), "gil", '"process"', "process"),
    Kind(
        "pure Python in threads",
        lambda s, draws: Map(Stage("planted", "thread", gil=s), draws.choice([2, 4, ap.AUTOTUNE, ap.AUTOTUNE])),
        "gil",
        '"process"',
        "process",
    ),
    Kind(
        "one computing thread",
        lambda s, _: Map(Stage("planted", "thread", cpu=s), 1),
        "fixed setting",
        r"calls to (\d+)",
    ),
    Kind(
        "every core computes",
        lambda s, _: Map(Stage("planted", "thread", cpu=2 * s), ap.AUTOTUNE),
        "cores",
        "more cores",
    ),
]


def _bystander(name, seconds, draws):
    """A map that could go at least three times as fast as the planted one."""
    share = draws.uniform(0.1, 0.3)
    count = draws.choice([8, 16, 32])
    return draws.choice(
        [
            Map(Stage(name, "coroutine", wait=draws.uniform(0.005, 0.04)), ap.AUTOTUNE),
            Map(Stage(name, "thread", wait=draws.uniform(0.005, 0.04)), ap.AUTOTUNE),
            Map(Stage(name, "coroutine", wait=share * seconds * count), count),
            Map(Stage(name, "thread", cpu=share * seconds / 2), ap.AUTOTUNE),
            Map(Stage(name, "inline", gil=share * seconds / 4)),
        ]
    )


def _build(maps, batch_size, prefetch):
    dataset = ap.count()
    for stage, count in maps:
        executor = stage.executor if stage.executor in ("thread", "process") else None
        dataset = dataset.map(calls.function_of(stage), count, executor=executor, name=stage.name)
    dataset = dataset.batch(batch_size, collate=list)
    return dataset.prefetch() if prefetch else dataset


async def _case(seed, seconds):
    """Returns the kind, whether the report was right, and the predicted and the realised gain."""
    draws = random.Random(seed)
    kind = KINDS[seed % len(KINDS)]
    element_seconds = draws.uniform(0.003, 0.01)
    maps = [_bystander(f"other {index}", element_seconds, draws) for index in range(draws.randint(1, 4))]
    place = draws.randint(0, len(maps))
    maps.insert(place, kind.plant(element_seconds, draws))
    ending = draws.choice([1, 4]), draws.random() < 0.5

    before = await read(_build(maps, *ending), seconds, check=calls.check_numbers)
    report = before.report
    advised = re.search(kind.advice, report.advice[1] if len(report.advice) > 1 else "")
    if (report.bottleneck, report.bound) != ("planted", kind.bound) or not advised:
        print(f"  pipeline {seed}, {kind.title}: {report.bottleneck} ({report.bound}); {report.advice}")
        return kind, False, None, None
    if kind.bound == "cores":
        return kind, True, None, None
    stage = maps[place].stage
    count = int(advised[1]) if advised.groups() else ap.AUTOTUNE
    maps[place] = Map(stage._replace(executor=kind.executor or stage.executor), count)
    after = await read(_build(maps, *ending), seconds, check=calls.check_numbers)
    realised = after.rate(seconds / 2) / before.rate(seconds / 3)
    print(f"  pipeline {seed}, {kind.title}: predicted {report.gain:.2f}, realised {realised:.2f}", flush=True)
    return kind, True, report.gain, realised


async def rows(seconds, seeds=range(COUNT)):
    cases = [await _case(seed, seconds) for seed in seeds]
    for title in [*(kind.title for kind in KINDS), "all"]:
        chosen = [case for case in cases if title in ("all", case[0].title)]
        errors = [abs(gain / realised - 1) for _, _, gain, realised in chosen if gain]
        yield {
            "planted": title,
            "stage and remedy named": f"{sum(named for _, named, _, _ in chosen)} of {len(chosen)}",
            f"gain within {TOLERANCE:.0%}": f"{sum(error <= TOLERANCE for error in errors)} of {len(errors)}",
        }
