"""Draws a pipeline from all the sources and operators. The same seed gives the same plan in any process."""

import functools
import random
from dataclasses import replace

import numpy as np

from tests.chaos import sources
from tests.chaos.grouping import GROUPING, each
from tests.chaos.serving import SERVING
from tests.support import pipelines
from tests.support.helpers import ERROR
from tests.support.pipelines import EXACT, LONGEST, SHUFFLED, SLOPPY, digest, draw, failing, with_tail

_SHARED_ROW = 4096  # numbers in an array that is large enough to go through shared memory


def add_cache(rnd, plan, depth):
    path = rnd.choice([None, rnd.new_folder("cache")])
    # Inner datasets share it, and it keeps the order of whichever of them came first.
    order = SLOPPY if depth and plan.order != EXACT else EXACT
    return plan.then(f"cache({'path' * bool(path)})", lambda ds, speed: ds.cache(path), plan.expected, order)


def add_unseeded_shuffle(rnd, plan, depth):
    size = rnd.choice([None, 3, 20])
    return plan.then(f"shuffle({size}, unseeded)", lambda ds, speed: ds.shuffle(size), plan.expected, SLOPPY)


def add_random_map(rnd, plan, depth):
    """Its values are thrown away. Those of `pipelines.add_random_map` count, but only a few stages can follow it."""
    fn, text = failing(rnd, lambda x: x + 1)
    sloppy = rnd.random() < 0.3

    def step(ds, speed):
        return ds.random_map(**speed.calls(lambda x, rng: fn(x) + int(rng.random())), seed=3, sloppy=sloppy)

    return plan.then(f"random_map({text}{', sloppy' * sloppy})", step, each(fn, plan.expected), SLOPPY * sloppy)


def add_map_batches(rnd, plan, depth):
    """Its function never fails, since that would make the outcomes depend on the groups. Their size is a speed."""
    sloppy = rnd.random() < 0.3

    def step(ds, speed):
        calls = speed.calls(lambda group: [x + 1 for x in group])
        return ds.map_batches(**calls, batch_size=speed.random.choice([1, 2, 3, 8, 100]), sloppy=sloppy)

    return plan.then(f"map_batches({'sloppy' * sloppy})", step, each(lambda x: x + 1, plan.expected), SLOPPY * sloppy)


def add_arrays(rnd, plan, depth):
    size, width, fused = rnd.randint(1, 4), rnd.choice([2, _SHARED_ROW]), rnd.random() < 0.5
    fn, text = failing(rnd, lambda x: x) if plan.order == EXACT else (int, "")
    if max((x for x in plan.expected if x != ERROR), default=0) >= 2**62:
        return plan

    def batches(ds, speed):
        calls = speed.calls(lambda x: np.full(width, fn(x)))
        if fused and calls["num_parallel_calls"]:
            return ds.map_and_batch(batch_size=size, **calls)
        return ds.map(**calls).batch(size)

    def members(batch):
        assert (batch == batch[:, :1]).all(), "a row was overwritten"
        return batch[:, 0].tolist()

    text, values = f"arrays({size}, {width}, {text})", each(fn, plan.expected)
    if plan.order != EXACT:
        flat = lambda ds, speed: batches(ds, speed).flat_map(members)  # noqa: E731
        return plan if ERROR in values else plan.then(text, flat, values)
    groups = [values[start : start + size] for start in range(0, len(values), size)]
    expected = [ERROR if ERROR in group else digest(group) for group in groups]
    return plan.then(text, lambda ds, speed: batches(ds, speed).map(members).map(digest), expected)


def add_assert_cardinality(rnd, plan, depth):
    count = len(plan.expected)
    return plan.then(f"assert_cardinality({count})", lambda ds, speed: ds.assert_cardinality(count), plan.expected)


def add_ignore_one_stage(rnd, plan, depth):
    """The failures that were there before stay."""
    fn, text = failing(rnd, lambda x: x + 1)
    expected = [y for x, y in zip(plan.expected, each(fn, plan.expected), strict=True) if x == ERROR or y != ERROR]
    name = f"stage {len(plan.text)}"

    def step(ds, speed):
        return ds.map(**speed.calls(fn), name=name).ignore_errors(stage=name)

    return plan.then(f"map({text}).ignore_errors(stage)", step, expected, shardable=False)


def add_fallback(rnd, plan, depth):
    """It replaces its own function's failures, and not those that were there before."""
    fn, text = failing(rnd, lambda x: x + 1)
    expected = [x if y == ERROR else y for x, y in zip(plan.expected, each(fn, plan.expected), strict=True)]
    sloppy = rnd.random() < 0.3

    def step(ds, speed):
        return ds.map(**speed.calls(fn), fallback=speed.function(lambda error, x: x), sloppy=sloppy)

    return plan.then(f"map({text}, fallback{', sloppy' * sloppy})", step, expected, SLOPPY * sloppy)


def _in_any_order(source, rnd):
    return replace(source(rnd), order=SLOPPY)


class Dice(random.Random):
    """What `draw` takes: the choices, and where their files go."""

    def __init__(self, seed, root, base_url):
        super().__init__(seed)
        self.root, self.base_url, self.folder = root, base_url, root / str(seed)
        self.longest = 400 if self.random() < 0.04 else LONGEST
        self.served = served_plans()
        self.sources = [pipelines.source] * 10 + [sources.files] * 6 + [sources.generated] * 3 + [sources.columns] * 3
        self.sources += [sources.indexed] * 5 + [sources.partitions] * 2 + [sources.cursored] * 4
        self.sources += [
            sources.sliced,
            sources.indexable,
            sources.endless,
            sources.stateful,
            sources.rewinding,
            sources.table,
            sources.image_folder,
            sources.served,
        ]
        self.operators = pipelines.ORDER_FREE * 2 + GROUPING + [add_cache] * 4
        self.operators += [add_unseeded_shuffle, add_random_map, add_arrays, add_arrays, pipelines.add_map]
        self.operators += [add_assert_cardinality, add_ignore_one_stage, add_map_batches, add_map_batches, add_fallback]
        self.operators += SERVING * 2
        # A drain may change groups and orders. With these sources, no stage is drawn whose outcomes depend on those.
        self.may_regroup = self.random() < 0.25
        if self.may_regroup:
            self.sources = [functools.partial(_in_any_order, source) for source in self.sources]
        self._folders = 0

    def new_folder(self, kind="files"):
        self._folders += 1
        return self.folder / f"{kind}-{self._folders}"

    def url_of(self, path):
        return f"{self.base_url}/files/{path.relative_to(self.root).as_posix()}"


@functools.cache
def served_plans():
    plans = (draw(random.Random(seed), steps=3, longest=20) for seed in range(30))
    return {str(number): plan for number, plan in enumerate(plans) if plan.expected}


def planned(seed, root, base_url):
    dice = Dice(seed, root, base_url)
    dice.folder.mkdir(exist_ok=True)
    while not (plan := draw(dice, steps=dice.randint(1, 5), longest=dice.longest)).expected and dice.random() < 0.9:
        pass
    if plan.order == SHUFFLED and dice.random() < 0.5:
        plan = with_tail(dice, plan)
    return dice, plan
