"""Random pipelines with caches in them, restored at every position while the caches come and go."""

import random
import shutil

import pytest

from tests.ops.cache.support import small_caches
from tests.support.helpers import ERROR, outcomes, read, settle
from tests.support.pipelines import ORDER_FREE, Speed, draw
from tests.support.properties import check_same

SEEDS = range(12)


@pytest.fixture(autouse=True)
def _small_caches():
    with small_caches():
        yield


def planned(seed, folder):
    rnd = random.Random(seed)

    def add_cache(rnd, plan, depth):
        path = rnd.choice([None, folder / str(rnd.random()), folder / str(rnd.random())])
        return plan.then(f"cache({'path' if path else ''})", lambda ds, speed: ds.cache(path), plan.expected)

    while True:
        plan = draw(rnd, steps=rnd.randint(2, 6), longest=24, operators=ORDER_FREE + [add_cache] * 6)
        if "cache" in plan.text and len(plan.expected) > 2:
            return rnd, plan


def built(plan, rnd):
    speed = Speed(rnd.random())
    return speed.finish(plan.build(speed))


async def disturb(plan, rnd, folder):
    """Leave the caches as they are, or delete them, or some of their files, or have another pass write them."""
    action = rnd.choice(["keep", "keep", "delete", "thin", "rewrite", "begin"])
    if action == "thin":
        for path in sorted(folder.rglob("*.segment")):
            if rnd.random() < 0.3:
                path.unlink()
    elif action != "keep":
        shutil.rmtree(folder, ignore_errors=True)
    if action in ("rewrite", "begin"):
        async with built(plan, rnd).open(epoch=0) as iterator:
            await read(iterator, None if action == "rewrite" else rnd.randrange(len(plan.expected)))


@pytest.mark.parametrize("seed", SEEDS)
async def test_every_state_resumes(seed, tmp_path):
    rnd, plan = planned(seed, folder := tmp_path / "caches")
    dataset = built(plan, rnd)
    if rnd.random() < 0.5:
        async with dataset.open(epoch=0) as iterator:
            await read(iterator, rnd.choice([None, rnd.randrange(len(plan.expected))]))
    whole = []
    async with dataset.open(epoch=0) as iterator:
        states = [(0, iterator.save())]
        while step := await read(iterator, 1):
            whole += step
            await settle(rnd.choice([0, 0, 3, 30]))
            states.append((len(whole) - (step == [ERROR]), iterator.save(caches=rnd.random() < 0.5)))
        states.append((len(whole), iterator.save(caches=True)))
    plan.check(whole)
    for position, state in states:
        await disturb(plan, rnd, folder)
        rest = await outcomes(rnd.choice([dataset, built(plan, rnd)]), state=state)
        check_same(plan, whole[:position] + rest, whole, f"the state at {position}")
    check_same(plan, await outcomes(built(plan, rnd)), whole, "a last pass")


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_chain_of_states_is_one_pass(seed, tmp_path):
    rnd, plan = planned(seed, folder := tmp_path / "caches")
    whole, found, state = await outcomes(built(plan, rnd)), [], None
    while True:
        await disturb(plan, rnd, folder)
        count = rnd.choice([0, 1, 2, 5])
        async with built(plan, rnd).open(state=state, epoch=0) as iterator:
            part = await read(iterator, count)
            while part[-1:] == [ERROR] and len(part) == count:
                part += await read(iterator, 1)
                count += 1
            await settle(rnd.choice([0, 3, 30]))
            state = iterator.save(caches=rnd.random() < 0.5)
        found += part
        if len(part) < count or len(found) > len(whole):
            return check_same(plan, found, whole, "a chain")
