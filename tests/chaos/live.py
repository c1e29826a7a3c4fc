"""Sources that hand their messages over for good: a queue that is drained, and cursors that are acknowledged."""

import asyncio
import queue
from collections import Counter

import asyncpipe as ap
from tests.chaos import grouping, serving
from tests.chaos.jobs import OwnSink, run_upset
from tests.support import pipelines
from tests.support.helpers import settle
from tests.support.pipelines import SLOPPY, Plan

_END = object()


def _add_map(rnd, plan, depth):
    sloppy = rnd.random() < 0.5
    return plan.then(f"map({sloppy=})", lambda ds, speed: ds.map(**speed.calls(int), sloppy=sloppy), plan.expected)


def _add_interleave(rnd, plan, depth):
    cycle, sloppy = rnd.randint(1, 3), rnd.random() < 0.5

    def step(ds, speed):
        return ds.interleave(speed.function(lambda x: [x]), cycle, sloppy=sloppy, **speed.readers(cycle))

    return plan.then(f"interleave({cycle}, {sloppy=})", step, plan.expected)


# Each gives the very elements that it takes, in some order.
_STEPS = [_add_map, _add_map, _add_interleave, pipelines.add_shuffle, pipelines.add_regrouping]
_STEPS += [grouping.add_timed_batch, serving.add_using, serving.add_keyed_map, serving.add_timed_groups]


def _with_steps(dice, text, build, parts):
    plan = Plan(f"{text}({parts})", build, [x for part in parts for x in part], SLOPPY)
    for _ in range(dice.randint(0, 3)):
        plan = dice.choice(_STEPS)(dice, plan, 0)
    return plan


def _parts(dice):
    return [list(range(100 * part, 100 * part + dice.choice([0, 1, 3, 9, 30]))) for part in range(dice.randint(1, 4))]


def check_queues(dice, built):
    """After a drain at any moment, each message has been delivered once or is still in its queue."""
    parts = _parts(dice)
    queues = [dice.choice([asyncio.Queue, asyncio.Queue, queue.Queue])() for _ in parts]

    def build(_):
        first, *others = (ap.from_queue(each, sentinel=_END) for each in queues)
        return ap.merge(first, *others) if others else first

    async def produce(part, target):
        for message in [*part, _END]:
            await settle(dice.choice([0, 0, 0, 1, 10]))
            target.put_nowait(message)

    async def drain_after(iterator, turns):
        await settle(turns)
        iterator.drain()

    async def consume(dataset, turns):
        async with dataset.open(epoch=0) as iterator, asyncio.TaskGroup() as tasks:
            for part, target in zip(parts, queues, strict=True):
                tasks.create_task(produce(part, target))
            if turns is not None:
                tasks.create_task(drain_after(iterator, turns))
            return [message async for message in iterator]

    plan, turns = _with_steps(dice, "queues", build, parts), dice.choice([None, dice.randrange(150)])
    delivered = asyncio.run(consume(built(plan), turns))
    left = [message for each in queues for _ in range(each.qsize()) if (message := each.get_nowait()) is not _END]
    assert Counter(delivered + left) == Counter(plan.expected), f"{plan.text}: {delivered}, and {left} are left"
    assert turns is not None or not left, plan.text


def check_acknowledgements(dice, built):
    """`on_commit` hears only of rows that the sink has committed, also where they then leave their source."""
    parts, target, too_early = _parts(dice), OwnSink(dice), []
    tables = [list(part) for part in parts]
    joining, cycle, block = (
        dice.choice(["concatenate", "merge", "interleave", "sample"]),
        dice.randint(1, 3),
        dice.randint(1, 4),
    )

    def source(table, turns):
        async def rows(after):
            for row in [row for row in table if after is None or row > after]:
                await settle(turns)
                yield row, row

        def acknowledge(cursor):
            too_early.extend(row for row in table if row <= cursor and row not in target.sink.rows)
            table[:] = [row for row in table if row > cursor]

        return ap.from_cursor(rows, on_commit=acknowledge)

    def build(speed):
        sources = [source(table, speed.random.choice([0, 0, 1, 20])) for table in tables]
        if joining == "interleave":
            readers = pipelines.Speed.readers(speed, cycle)  # `on_commit` is not called from another executor.
            return ap.range(len(sources)).interleave(sources.__getitem__, cycle, block, **readers)
        if joining == "sample":
            return ap.sample_from_datasets(sources, seed=0)
        return ap.merge(*sources) if joining == "merge" else ap.from_items([]).concatenate(*sources)

    plan = _with_steps(dice, f"{joining} of cursors", build, parts)
    try:
        run_upset(dice, target, lambda: built(plan))
    except Exception as error:
        error.add_note(plan.text)
        raise
    assert not too_early, f"{plan.text}: {too_early} were acknowledged before their commit"
    plan.check(target.sink.rows)
