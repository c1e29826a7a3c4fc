"""What must hold of every pipeline. `tests.chaos` asks the same under far worse conditions."""

import asyncio
import random
import warnings
from collections import Counter

import asyncpipe as ap
from tests.support.helpers import ERROR, outcomes, read, settle
from tests.support.pipelines import SLOPPY, Speed, draw, with_tail

EXPECTED_WARNINGS = (
    ".*(dropped .* together|cut .* short|was cut short|no steps|ranks cannot divide|directly follow block_shuffle)"
)


def planned(seed):
    rnd = random.Random(seed)
    plan = draw(rnd)
    return rnd, with_tail(rnd, plan) if rnd.random() < 0.5 else plan


def built(plan, rnd, **how):
    speed = Speed(rnd.random(), **how)
    return speed.finish(plan.build(speed))


def check_same(plan, found, whole, what):
    same = Counter(found) == Counter(whole) if plan.order == SLOPPY else found == whole
    assert same, f"{what} of {plan.text}\n{found}\n{whole}"


async def matches_the_reference(rnd, plan):
    dataset = built(plan, rnd)
    whole = await outcomes(dataset)
    plan.check(whole)
    assert dataset.cardinality() in (None, len(whole)) or ERROR in whole, plan.text
    for _ in range(2):
        check_same(plan, await outcomes(built(plan, rnd)), whole, "another run")


async def resumes_at_every_position(rnd, plan):
    whole = []
    async with built(plan, rnd).open(epoch=0) as iterator:
        states = [(0, iterator.save())]
        while step := await read(iterator, 1):
            whole += step
            await settle(rnd.choice([0, 0, 3, 30]))
            states.append((len(whole) - (step == [ERROR]), iterator.save()))
        states.append((len(whole), iterator.save()))
    plan.check(whole)
    for position, state in states:
        rest = await outcomes(built(plan, rnd), state=state)
        check_same(plan, whole[:position] + rest, whole, f"the state at {position}")


async def resumes_in_a_chain(rnd, plan):
    whole, found, state = await outcomes(built(plan, rnd)), [], None
    while True:
        count = rnd.choice([0, 1, 1, 2, 5])
        async with built(plan, rnd).open(state=state, epoch=0) as iterator:
            part = await read(iterator, count)
            while part[-1:] == [ERROR] and len(part) == count and rnd.random() < 0.7:  # or it would never get past
                part += await read(iterator, 1)
                count += 1
            await settle(rnd.choice([0, 3, 30]))
            state = iterator.save()
        if len(part) < count:
            return check_same(plan, found + part, whole, "a chain")
        found += part[:-1] if part[-1:] == [ERROR] else part
        assert len(found) <= len(whole), plan.text


PROPERTIES = [matches_the_reference, resumes_at_every_position, resumes_in_a_chain]


async def _try(check, rnd, plan):
    async with asyncio.timeout(30):
        await check(rnd, plan)


def run(check, seed, planned=planned):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", EXPECTED_WARNINGS, ap.PipelineWarning)
        asyncio.run(_try(check, *planned(seed)))
