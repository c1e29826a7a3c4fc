"""One leg of a pass: open a dataset at a state, read some of it while meddling, save, and leave in some way."""

import asyncio
import contextlib
import gc
import random
import sysconfig
import weakref
from typing import NamedTuple

from tests.chaos.speeds import MOST_PROCESSES
from tests.support.helpers import ERROR, settle
from tests.support.pipelines import FAILURES
from tests.support.processes import busy_workers

END, CANCELLED = object(), object()


class Leg(NamedTuple):
    outcomes: list
    state: bytes
    ended: bool


class Consumer:
    def __init__(self, seed, *, may_move_to=("inline", "thread"), kills=False, may_drain=False):
        self.random = random.Random(seed)
        self.places, self.kills = may_move_to, kills
        self.meddling = self.random.choice([0, 0.1, 0.5])
        self.cancelling = self.random.choice([0, 0.2, 0.7])
        self.may_drain, self.drains_at = may_drain, None
        self.outcomes, self.ended, self.state = [], False, None

    def run(self, dataset, state, count):
        """Read `count` outcomes or one more, or all if it is None."""
        self.count = count
        if count is not None and self.may_drain and self.random.random() < 0.7:  # It may stop in the middle, too.
            self.drains_at, self.count = count, self.random.choice([None, None, count + self.random.randint(0, 4)])
        opening = dataset.open(state=state, epoch=0)
        if (chance := self.random.random()) < 0.15:
            self._read_plainly(opening)
        elif chance < 0.3 and state is not None:
            asyncio.run(self._read_a_branch(dataset, state))
        else:
            complaints = []
            with asyncio.Runner() as runner:
                runner.get_loop().set_exception_handler(lambda loop, context: complaints.append(context))
                survivor = runner.run(self._read(opening))
            if survivor is not None:  # it has outlived its loop
                self.state = self._save(survivor)
                del survivor
            assert not complaints, complaints
        return Leg(self.outcomes, self.state, self.ended)

    def _wants_more(self):
        return not self.ended and (self.count is None or len(self.outcomes) < self.count)

    def _note(self, outcome):
        if outcome is END:
            self.ended = True
        elif outcome is not CANCELLED:
            self.outcomes.append(outcome)

    def _save(self, iterator):
        return iterator.save(caches=self.random.random() < 0.3)

    def _read_plainly(self, opening):
        iterator = iter(opening)
        while self._wants_more():
            self._meddle(iterator)
            try:
                self._note(next(iterator, END))
            except FAILURES:
                self._note(ERROR)
        if self.random.random() < 0.6:
            iterator.close()
        self.state = self._save(iterator)

    async def _read(self, opening):
        iterator = aiter(opening)
        while self._wants_more():
            self._meddle(iterator)
            self._note(await (self._impatiently if self.random.random() < self.cancelling else _next)(iterator))
            await settle(self.random.choice([0, 0, 0, 3]))
        # After an error, only the read that follows could tell whether the state still stands before it.
        if self.outcomes[-1:] != [ERROR] and not self.ended and self.random.random() < 0.4:
            self._note(await self._impatiently(iterator))
        await settle(self.random.choice([0, 0, 3, 30]))
        self.state = self._save(iterator)
        ending = self.random.choice(["close", "close", "cancel the close", "drop", "outlive the loop"])
        if ending == "outlive the loop":
            return iterator
        if ending == "drop":
            iterator = weakref.ref(iterator)
            await settle(2)
            if sysconfig.get_config_var("Py_GIL_DISABLED"):
                gc.collect()  # or an error made by a thread that now sleeps is not freed until it wakes
            assert iterator() is None, "something keeps the dropped iterator alive"
            while _tasks():
                await asyncio.wait(_tasks())
            return None
        if ending == "cancel the close":
            await _cancelled(iterator.aclose(), self.random.choice([1, 2, 4]))
        await iterator.aclose()
        assert not _tasks(), "closing left tasks behind"
        assert await _next(iterator) is END
        if self.random.random() < 0.5:
            self.state = self._save(iterator)
        return None

    async def _read_a_branch(self, dataset, state):
        """The outcomes are those of one branch of a `tee`. Two others must get the same, as far as they read."""

        async def follow(branch, seen, most):
            while len(seen) < most and (outcome := await self._impatiently(branch)) is not END:
                seen += [] if outcome is CANCELLED else [outcome]
            await branch.aclose()

        others = [[], []]
        async with dataset.tee(3, buffer_size=self.random.choice([1, 2, 7, 1024]), state=state) as (own, *rest):
            lengths = self.random.randint(0, 9), 10_000
            tasks = [asyncio.create_task(follow(*each)) for each in zip(rest, others, lengths, strict=True)]
            while self._wants_more():
                self._meddle(own)
                self._note(await (self._impatiently if self.random.random() < self.cancelling else _next)(own))
                await settle(self.random.choice([0, 0, 3, 30]))
            self.state = self._save(own)
        await asyncio.gather(*tasks)
        assert not _tasks(), "closing left tasks behind"
        for seen in others:
            assert seen[: len(self.outcomes)] == self.outcomes[: len(seen)], "the branches differ"

    async def _impatiently(self, iterator):
        if self.random.random() < 0.7:
            return await _cancelled(_next(iterator), self.random.choice([1, 1, 2, 3, 5, 12]))
        try:
            async with asyncio.timeout(self.random.choice([0, 1e-4])):
                return await _next(iterator)
        except TimeoutError:
            return CANCELLED

    def _meddle(self, iterator):
        if self.drains_at is not None and len(self.outcomes) >= self.drains_at:
            iterator.drain()
        if self.kills and self.random.random() < 0.3 and (busy := busy_workers()):
            self.kills = False
            self.random.choice(busy).kill()
        if self.random.random() >= self.meddling:
            return
        driver = iterator._consumer.driver
        if driver.loop is not None:
            with contextlib.suppress(RuntimeError):  # a private loop ends with the data
                driver.loop.call_soon_threadsafe(_move_limits, driver.group, self.random.random(), self.places)
        if self.random.random() < 0.1:
            self.random.choice([iterator.stats, iterator.explain, iterator.save])()


def _move_limits(root, seed, places):
    """As a tuner gone mad would."""
    rnd = random.Random(seed)
    for group in list(root.walk()):
        placement = group.settings.placement
        if placement is not None and (place := rnd.choice(places)) not in placement.barred:
            placement.move(place, "at random")
        for name, limit in group.settings.limits.items():
            if rnd.random() < 0.5:
                value = rnd.choice([0, 1, 2, 3, 8, 40])
                costly = name == "parallelism" and (group.metrics.executor == "process" or placement is not None)
                limit.resize(min(value, MOST_PROCESSES) if costly else value)


def _tasks():
    return [task for task in asyncio.all_tasks() if task.get_name().startswith("asyncpipe")]


async def _next(iterator):
    try:
        return await anext(iterator, END)
    except FAILURES:
        return ERROR


async def _cancelled(work, turns):
    task = asyncio.ensure_future(work)
    await settle(turns)
    task.cancel()
    try:
        return await task
    except asyncio.CancelledError:
        return CANCELLED
