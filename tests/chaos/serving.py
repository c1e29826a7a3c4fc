"""Steps of random pipelines for what a server uses: resources, merges, users' operators, keys and timed groups."""

import asyncio
import contextlib

import asyncpipe as ap
from tests.chaos.sources import FINISHED, STARTED
from tests.support.helpers import ERROR, Boom
from tests.support.pipelines import EXACT, SLOPPY, Speed, draw, failing


class Resource:
    """The lab notices one that is not left, and `use` refuses one that is."""

    is_open = False

    def __enter__(self):
        STARTED.append(None)
        self.is_open = True
        return self

    def __exit__(self, *exception):
        self.is_open = False
        FINISHED.append(None)

    def use(self, x):
        assert self.is_open, "a call has outlasted its resource"
        return x


@contextlib.asynccontextmanager
async def slow_resource():
    await asyncio.sleep(0)
    with Resource() as resource:
        yield resource
        await asyncio.sleep(0)


def add_using(rnd, plan, depth):
    def step(ds, speed):
        calls, seed = speed.random.choice([None, 1, 3]), speed.random.random()

        def inside(resource):
            return ds.map(Speed(seed).function(resource.use), calls)

        return ap.using(speed.random.choice([Resource, slow_resource]), inside)

    return plan.then("using()", step, plan.expected)


def add_merge(rnd, plan, depth):
    others = [draw(rnd, depth + 1, rnd.randint(0, 2), longest=15) for _ in range(rnd.randint(0, 2) if depth < 2 else 0)]
    expected = [x for part in (plan, *others) for x in part.expected]

    def step(ds, speed):
        return ap.merge(ds, *(other.build(speed) for other in others))

    return plan.then(f"merge([{'; '.join(other.text for other in others)}])", step, expected, SLOPPY, shardable=False)


class Summing:
    """Gives each element 0 to 2 times, with the sum so far. A failure comes after a change and an output."""

    def __init__(self, fn, sums, delay):
        self.fn, self.sums, self.delay = fn, sums, delay
        self.total, self.held = 0, []

    def process(self, x):
        self.total += x * self.sums
        for index in range(x % 3):
            self.held.append(x + self.total)
            yield from self.flush(keep=self.delay)
            if not index:
                self.fn(x)

    def flush(self, keep=0):
        while len(self.held) > keep:
            yield self.held.pop(0)


class SavedSumming(Summing):
    def state_dict(self):
        return {"total": self.total, "held": self.held}

    def load_state_dict(self, state):
        self.total, self.held = state["total"], state["held"]


class AsyncSumming(SavedSumming):
    async def process(self, x):
        await asyncio.sleep(0)
        for output in super().process(x):
            yield output
            if output % 2:
                await asyncio.sleep(0)


def transformed(values, operator):
    outputs = []
    for x in values:
        try:
            for output in [ERROR] if x == ERROR else operator.process(x):
                outputs.append(output)  # Those before a failure must stay.
        except Boom:
            outputs.append(ERROR)
    return outputs + list(operator.flush())


def add_transform(rnd, plan, depth):
    fn, text = failing(rnd, lambda x: x)
    arguments, has_state = (fn, plan.order == EXACT, rnd.choice([0, 0, 2])), rnd.random() < 0.8

    def step(ds, speed):
        kind = speed.random.choice([SavedSumming, AsyncSumming]) if has_state else Summing
        return ds.transform(lambda: kind(*arguments))

    expected = transformed(plan.expected, Summing(*arguments))
    return plan.then(f"transform({text}, {arguments[2]}, {has_state})", step, expected)


def add_keyed_map(rnd, plan, depth):
    sloppy, keys = rnd.random() < 0.5, rnd.randint(1, 3)

    def step(ds, speed):
        calls = speed.calls(lambda x: x) | {"key": lambda x: x % keys, "per_key": speed.random.randint(1, 2)}
        return ds.map(**calls, sloppy=sloppy)

    return plan.then(f"map(key % {keys}{', sloppy' * sloppy})", step, plan.expected, SLOPPY * sloppy)


def add_timed_groups(rnd, plan, depth):
    kind = rnd.choice(["by key", "by size", "buckets", "padded"])
    if kind == "padded" and ERROR in plan.expected:
        return plan

    def step(ds, speed):
        timeout, remainder = speed.random.choice([1e-9, 1e-4, 1e-3, 1]), speed.function(lambda x: x % 3)
        if kind == "by key":
            return ds.group_by_window(remainder, 3, timeout=timeout).unbatch()
        if kind == "by size":
            return ds.batch_by_size(4, size=remainder, timeout=timeout).unbatch()
        rows = ds.map(lambda x: [x % 2**31, x // 2**31 % 2**31, x // 2**62, *[0] * (x % 3)])
        if kind == "padded":
            rows = rows.padded_batch(3, timeout=timeout).unbatch()
        else:
            rows = rows.bucket_by_sequence_length([4], [2, 3], timeout=timeout).unbatch()
        return rows.map(lambda row: int(row[0]) + int(row[1]) * 2**31 + int(row[2]) * 2**62)

    return plan.then(f"timed_groups({kind})", step, plan.expected, SLOPPY, shardable=False)


SERVING = [add for name, add in list(globals().items()) if name.startswith("add_")]
