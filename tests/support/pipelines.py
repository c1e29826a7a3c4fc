"""Random pipelines, each with what plain lists say that it gives.

A plan fixes what decides the data. Each `build` draws new speed settings and new delays.
"""

import asyncio
import random
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, replace

import asyncpipe as ap
from tests.support.helpers import ERROR, Boom

LONGEST = 60
EXACT, SHUFFLED, SLOPPY = range(3)  # the order is `expected`; is the same in each run; depends on timing
FAILURES = Boom, ap.DataError  # what a plan's ERROR stands for


@dataclass(frozen=True)
class Plan:
    text: str
    build: Callable  # of a Speed
    expected: list
    order: int = EXACT
    shardable: bool = True
    known: bool = True  # whether `expected` has the right values, and not only the right length

    def then(self, text, step, expected, order=EXACT, **changes):
        def build(speed):
            return speed.buffered(step(self.build(speed), speed))

        changes["shardable"] = self.shardable and order != SLOPPY and changes.get("shardable", True)
        order = max(order, self.order)
        return replace(self, text=f"{self.text}.{text}", build=build, expected=expected, order=order, **changes)

    def check(self, found):
        assert len(found) == len(self.expected), self.text
        if self.known:
            same = found == self.expected if self.order == EXACT else Counter(found) == Counter(self.expected)
            assert same, f"{self.text}\n{found}\n{self.expected}"


class Speed:
    """Draws what must not change the data."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def inner(self, readers):
        """What makes, from a seed, the speed of an inner dataset that is read with the settings `readers`."""
        return Speed

    def finish(self, dataset):
        return dataset.with_options(max_run_length=self.random.choice([1, 2, 5, None, None]))

    def buffered(self, dataset):
        return dataset.prefetch(self.random.choice([1, 3, ap.AUTOTUNE])) if self.random.random() < 0.15 else dataset

    def function(self, fn):
        """`fn`, or a coroutine function that takes a varying time."""
        delays = random.Random(self.random.random())

        async def jittered(*args):
            for _ in range(delays.choice([0, 0, 1, 2, 5, 20])):
                await asyncio.sleep(0)
            return fn(*args)

        return self.random.choice([fn, jittered, jittered, lambda *args: jittered(*args)])

    def calls(self, fn):
        """The arguments of a map."""
        choice = self.random.choice
        settings = {"num_parallel_calls": choice([None, 1, 2, 4, 9, ap.AUTOTUNE])}
        if settings["num_parallel_calls"] is not None:
            settings["buffer_size"] = choice([None, None, 0, 3])
        if self.random.random() < 0.15:

            def blocking(*args):
                time.sleep(random.choice([0, 0, 0.0003]))
                return fn(*args)

            return {"fn": blocking, "executor": "thread", **settings}
        return {"fn": self.function(fn), **settings}

    def readers(self, cycle_length):
        choice = self.random.choice
        calls = choice([None, None, 1, cycle_length, self.random.randint(1, cycle_length), ap.AUTOTUNE])
        buffers = {"buffer_output_elements": choice([None, 1, 3]), "prefetch_input_elements": choice([None, 0, 2])}
        return {"num_parallel_calls": calls, **(buffers if calls else {})}


def attempt(fn, value):
    try:
        return ERROR if value == ERROR else fn(value)
    except Boom:
        return ERROR


def failing(rnd, fn):
    """`fn`, now and then made to fail for some values."""
    modulus, rest = rnd.choice([(0, 0), (0, 0), (7, 3), (4, 1)])

    def call(x):
        if modulus and x % modulus == rest:
            raise Boom(x)
        return fn(x)

    return call, f"fails at {rest} mod {modulus}" if modulus else ""


def digest(values):
    return sum((index + 1) * int(value) for index, value in enumerate(values)) % 10007


def interleaved(inputs, cycle_length, block_length):
    waiting, slots, out = deque(map(deque, inputs)), [None] * cycle_length, []
    while waiting or any(slot is not None for slot in slots):
        for place in range(cycle_length):
            if slots[place] is None and waiting:
                slots[place] = waiting.popleft()
            for _ in range(block_length):
                if not slots[place]:
                    slots[place] = None
                    break
                out.append(slots[place].popleft())
    return out


def source(rnd):
    values = list(range(start := rnd.randrange(20), start + rnd.choice([0, 1, 2, 5, 9, 14, 23])))

    async def generate():
        for value in values:
            if value % 3:
                await asyncio.sleep(0)
            yield value

    makers = {
        "range": lambda speed: ap.range(start, start + len(values)),
        "from_items": lambda speed: ap.from_items(values),
        "from_slices": lambda speed: ap.from_slices(values),
        "from_iterable(async)": lambda speed: ap.from_iterable(generate, replayable=True),
        "from_iterable": lambda speed: ap.from_iterable(
            lambda: iter(values), replayable=True, executor=speed.random.choice([None, None, "thread"])
        ),
    }
    kind = rnd.choice(list(makers))
    return Plan(f"{kind}[{start}, {len(values)}]", makers[kind], values)


def add_map(rnd, plan, depth, sloppy=False):
    fn, text = failing(rnd, lambda x: 3 * x + 1)

    def step(ds, speed):
        return ds.map(**speed.calls(fn), sloppy=sloppy)

    expected = [attempt(fn, x) for x in plan.expected]
    return plan.then(f"map({text}{', sloppy' * sloppy})", step, expected, SLOPPY * sloppy)


def add_sloppy_map(rnd, plan, depth):
    return add_map(rnd, plan, depth, sloppy=True)


def add_filter(rnd, plan, depth):
    fn, text = failing(rnd, lambda x: x % 3 > 0)
    answers = [(x, attempt(fn, x)) for x in plan.expected]
    expected = [ERROR if answer == ERROR else x for x, answer in answers if answer]
    return plan.then(f"filter({text})", lambda ds, speed: ds.filter(speed.function(fn)), expected)


def add_chain(rnd, plan, depth):
    """Plain functions in a row, which all run on the loop."""
    for _ in range(rnd.randint(1, 3)):
        fn, text = failing(rnd, lambda x: x + 2)
        expected = [attempt(fn, x) for x in plan.expected]
        plan = plan.then(f"map({text}, plain)", lambda ds, speed, fn=fn: ds.map(fn), expected)
    return add_filter(rnd, plan, depth) if rnd.random() < 0.7 else plan


def add_interleave(rnd, plan, depth):
    cycle, block, sloppy = rnd.randint(1, 4), rnd.randint(1, 3), rnd.random() < 0.3
    inner = [draw(rnd, depth + 1, rnd.randint(0, 2), longest=6) for _ in range(rnd.randint(1, 2))] if depth < 2 else []
    listed = len(inner)
    fn, text = failing(rnd, lambda x: x % (listed + 1))
    kind = rnd.choice([list, iter, tuple])

    def values(x):
        return inner[fn(x)].expected if fn(x) < listed else list(range(x % 4))

    def step(ds, speed):
        flat = (cycle, block, sloppy) == (1, 1, False)
        seed, readers = speed.random.random(), {} if flat else speed.readers(cycle)
        inner_speed = speed.inner(readers)

        def opened(x):
            if (index := fn(x)) == listed:
                return kind([1000 * x + y for y in range(x % 4)])
            return inner[index].build(inner_speed(seed + x)).map(lambda y: 1000 * x + y)

        if flat:
            return ds.flat_map(speed.function(opened))
        return ds.interleave(speed.function(opened), cycle, block, sloppy=sloppy, **readers)

    inputs = [attempt(lambda x: [attempt((1000 * x).__add__, y) for y in values(x)], x) for x in plan.expected]
    expected = interleaved([[ERROR] if part == ERROR else part for part in inputs], cycle, block)
    order = max([SLOPPY * sloppy, *(part.order for part in inner)])
    text = f"interleave([{'; '.join(part.text for part in inner)}] {text}, {cycle}, {block}{', sloppy' * sloppy})"
    return plan.then(text, step, expected, order, shardable=all(part.shardable for part in inner))


def add_shuffle(rnd, plan, depth):
    size, seed = rnd.choice([None, 1, 2, 5, 100]), rnd.randrange(5)
    return plan.then(f"shuffle({size})", lambda ds, speed: ds.shuffle(size, seed=seed), plan.expected, SHUFFLED)


def add_repeat(rnd, plan, depth):
    count = rnd.randint(0, 3)
    return plan.then(f"repeat({count})", lambda ds, speed: ds.repeat(count), plan.expected * count)


def add_ignore_errors(rnd, plan, depth):
    expected = [x for x in plan.expected if x != ERROR]
    return plan.then("ignore_errors()", lambda ds, speed: ds.ignore_errors(*FAILURES), expected, shardable=False)


def add_regrouping(rnd, plan, depth):
    size = rnd.randint(1, 4)
    if ERROR not in plan.expected:
        return plan.then(
            f"batch({size}).unbatch()", lambda ds, _: ds.batch(size, collate=list).unbatch(), plan.expected
        )
    return plan


def add_pipe(rnd, plan, depth):
    async def doubled(elements):
        async for element in elements:
            yield 2 * element
            if element % 2:
                yield 2 * element + 1

    expected = [y for x in plan.expected for y in ([ERROR] if x == ERROR else [2 * x, 2 * x + 1][: 1 + x % 2])]
    return plan.then("pipe()", lambda ds, speed: ds.pipe(doubled), expected)


def add_concatenate(rnd, plan, depth):
    other = draw(rnd, depth + 1, rnd.randint(0, 2))
    step, expected = lambda ds, speed: ds.concatenate(other.build(speed)), plan.expected + other.expected
    return plan.then(f"concatenate({other.text})", step, expected, other.order, shardable=other.shardable)


def add_batch(rnd, plan, depth):
    size, drop = rnd.randint(1, 4), rnd.random() < 0.4
    groups = [plan.expected[start : start + size] for start in range(0, len(plan.expected), size)]
    expected = [ERROR if ERROR in g else digest(g) for g in groups if len(g) == size or not drop or ERROR in g]
    return plan.then(f"batch({size}, {drop})", lambda ds, _: ds.batch(size, drop_remainder=drop).map(digest), expected)


def add_take(rnd, plan, depth):
    count = rnd.randrange(len(plan.expected) + 2)
    return plan.then(f"take({count})", lambda ds, speed: ds.take(count), plan.expected[:count])


def add_skip(rnd, plan, depth):
    count = rnd.randrange(len(plan.expected) // 2 + 2)
    return plan.then(f"skip({count})", lambda ds, speed: ds.skip(count), plan.expected[count:])


def add_shard(rnd, plan, depth):
    if not plan.shardable:
        return plan
    index, remainder = rnd.randrange(count := rnd.randint(1, 4)), rnd.choice(["keep", "drop", "pad"])
    rounds = [plan.expected[start : start + count] for start in range(0, len(plan.expected), count)]
    needed = {"keep": index + 1, "drop": count, "pad": 1}[remainder]
    expected = [part[index if index < len(part) else 0] for part in rounds if len(part) >= needed]
    text = f"shard({count}, {index}, {remainder})"
    return plan.then(text, lambda ds, speed: ds.shard(count, index, remainder=remainder), expected)


def add_enumerate(rnd, plan, depth):
    expected = [ERROR if x == ERROR else digest(pair) for pair in enumerate(plan.expected, 5) for x in pair[1:]]
    return plan.then("enumerate(5)", lambda ds, speed: ds.enumerate(5).map(digest), expected)


def add_zip(rnd, plan, depth):
    other = draw(rnd, depth + 1, rnd.randint(0, 2))
    if other.order != EXACT:
        return plan
    expected = [ERROR if ERROR in pair else digest(pair) for pair in zip(plan.expected, other.expected, strict=False)]
    step = lambda ds, speed: ds.zip(other.build(speed)).map(digest)  # noqa: E731
    return plan.then(f"zip({other.text})", step, expected, shardable=other.shardable)


def add_random_map(rnd, plan, depth):
    def step(ds, speed):
        return ds.random_map(**speed.calls(lambda x, rng: x + int(rng.integers(1000))), seed=1)

    return plan.then("random_map()", step, plan.expected, SHUFFLED, known=False)


# These treat each element alike wherever it stands, so their result is known whatever the order before them.
ORDER_FREE = [add_map, add_sloppy_map, add_filter, add_interleave, add_interleave, add_shuffle, add_shuffle]
ORDER_FREE += [add_repeat, add_ignore_errors, add_regrouping, add_pipe, add_concatenate, add_chain]
BY_POSITION = [add_batch, add_take, add_skip, add_shard, add_enumerate, add_zip]


def draw(rnd, depth=0, steps=None, longest=LONGEST, operators=None):
    """`rnd` may bring its own `sources` and `operators`, which then hold for the datasets within, too."""
    sources, operators = getattr(rnd, "sources", [source]), operators or getattr(rnd, "operators", ORDER_FREE)
    while len((plan := rnd.choice(sources)(rnd)).expected) > longest:
        pass
    for _ in range(rnd.randint(1, 6) if steps is None else steps):
        choices = operators + BY_POSITION if plan.order == EXACT else operators
        if depth >= 2:
            choices = [add for add in choices if add not in (add_concatenate, add_zip)]
        longer = rnd.choice(choices)(rnd, plan, depth)
        plan = longer if len(longer.expected) <= longest else plan
    return plan


def with_tail(rnd, plan):
    """Add stages that count positions after a shuffle. Then only the length is known, and that all runs agree."""
    if plan.order != SHUFFLED or ERROR in plan.expected:
        return plan
    for _ in range(rnd.randint(1, 3)):
        plan = rnd.choice([add_batch, add_take, add_skip, add_shard, add_enumerate, add_random_map])(rnd, plan, 0)
    return replace(plan, known=False)
