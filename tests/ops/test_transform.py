"""`transform`: the forms of a user's operator, its failures, and resuming without running it again."""

import asyncio
import itertools
import random

import pytest

import asyncpipe as ap
from asyncpipe._checkpoint.snapshots import SnapshotThrottle
from asyncpipe.testing import assert_resumable
from tests.support.helpers import ERROR, Boom, fail_on, outcomes, read, state_after


class Sums(ap.Operator):
    """Gives the sum so far, as often as the element's remainder by 3, and the negated sum at the end."""

    def __init__(self):
        self.total = 0

    def process(self, x):
        self.total += x
        return [self.total] * (x % 3) or None

    def flush(self):
        yield -self.total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Yielding(Sums):
    def process(self, x):
        yield from super().process(x) or ()


class Awaited(Sums):
    async def process(self, x):
        await asyncio.sleep(0)
        return super().process(x)

    async def flush(self):
        return super().flush()


class AsyncYielding(Sums):
    async def process(self, x):
        for output in super().process(x) or ():
            await asyncio.sleep(0)
            yield output


@pytest.mark.parametrize("kind", [Sums, Yielding, Awaited, AsyncYielding])
async def test_each_form_gives_its_outputs_and_resumes(kind):
    assert await ap.range(6).transform(kind).to_list() == [1, 3, 3, 10, 15, 15, -15]
    await assert_resumable(lambda: ap.range(12).transform(kind).shuffle(3, seed=0))


async def test_a_restore_does_not_begin_at_the_start():
    seen = []
    dataset = ap.range(100_000).map(lambda x: seen.append(x) or x).transform(Sums)
    _, state = await state_after(dataset, 90_000)
    seen.clear()
    async with dataset.open(state=state) as it:
        assert await anext(it) == sum(range(90_002))
    assert seen[0] > 45_000
    assert [(stage.name, stage.elements > 0) for stage in it.stats()][-1] == ("transform(Sums)", True)


async def test_an_operator_without_a_state_runs_again():
    class Numbered:
        def __init__(self):
            self.numbers = itertools.count()

        def process(self, x):
            return [(next(self.numbers), x)]

    await assert_resumable(lambda: ap.from_items("abcdef").transform(Numbered))


async def test_outputs_are_made_only_as_they_are_wanted():
    inputs, closed = [], []

    class Endless:
        def process(self, x):
            try:
                yield from itertools.count()
            finally:
                closed.append(x)

    assert await ap.count().map(lambda x: inputs.append(x) or x).transform(Endless).take(3).to_list() == [0, 1, 2]
    assert inputs == closed == [0]


def failing_at(bad):
    class Failing(Sums):
        def process(self, x):
            self.total += x
            yield self.total
            if x == bad:
                raise Boom(x)
            self.total += 100
            yield self.total

    return Failing


async def test_failures_keep_their_places():
    dataset = ap.range(4).map(fail_on(1)).transform(failing_at(2))
    assert await outcomes(dataset) == [0, 100, ERROR, 102, ERROR, 105, 205, -205]
    with pytest.raises(Boom) as raised:
        await ap.range(4).transform(failing_at(2), name="mine").to_list()
    assert raised.value.__notes__ == ["in the pipeline's stage mine, element 2"]


@pytest.mark.parametrize("given", range(1, 14))
async def test_a_failure_that_does_not_recur_leaves_the_state_that_it_left(given):
    def build(bad):
        return ap.range(8).transform(failing_at(bad)).ignore_errors().unique()

    whole = await outcomes(build(2))
    before, state = await state_after(build(2), given)
    assert before + await outcomes(build(None), state=state) == (whole if given > 5 else await outcomes(build(None)))


async def test_a_state_before_an_error_tries_the_element_again():
    async with ap.range(3).transform(failing_at(1)).open() as it:
        assert await read(it, 4) == [0, 100, 101, ERROR]
    assert await outcomes(ap.range(3).transform(failing_at(None)), state=it.save()) == [201, 203, 303, -303]


async def test_a_state_that_cannot_be_saved_is_an_error_only_on_saving():
    class Unsaveable(Sums):
        def state_dict(self):
            raise Boom

    async with ap.range(6).transform(Unsaveable).open() as it:
        assert len(await read(it)) == 7
    with pytest.raises(ap.CheckpointError, match="state_dict"):
        it.save()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({}, "with process"),
        ({"process": lambda self, x: "text"}, "returned one str"),
        ({"process": lambda self, x: {"x": x}}, "returned one dict"),
        ({"process": lambda self, x: x}, "returned one int"),
        ({"process": lambda self, x: [], "state_dict": dict}, "needs both"),
        ({"process": lambda self, x: [], "state_dict": dict, "load_state_dict": asyncio.sleep}, "not async"),
    ],
)
async def test_mistakes_are_named(members, message):
    with pytest.raises(TypeError, match=message):
        await ap.range(2).transform(type("Mine", (), members)).to_list()


def test_an_operator_in_place_of_its_factory_is_refused():
    with pytest.raises(TypeError, match="pass its class"):
        ap.range(2).transform(Sums())


class Picky(Sums):
    """Has a large state, and fails every third element after it has changed that."""

    def process(self, x):
        self.total += x
        if x % 3 == 0:
            raise Boom(x)
        return [self.total]

    def state_dict(self):
        return {"total": self.total, "ballast": random.Random(self.total).randbytes(10_000)}


async def test_a_state_holds_no_copy_of_the_operators_for_the_failures_before_it(monkeypatch):
    monkeypatch.setattr(SnapshotThrottle, "is_due", False)  # As with a state that is slow to copy.
    dataset = ap.range(200).transform(Picky).ignore_errors()
    whole = await outcomes(dataset)
    for given in 1, 50, 51, 133:
        before, state = await state_after(dataset, given)
        assert len(state) < 45_000 and before + await outcomes(dataset, state=state) == whole
