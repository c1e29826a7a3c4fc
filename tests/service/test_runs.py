"""`ServedRuns`, read directly as an async iterator."""

import asyncio
import contextlib
import itertools
import random

import pytest

import asyncpipe as ap
from asyncpipe._checkpoint.marks import SaveOptions
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._codec import codec
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._runtime import checkpoint
from asyncpipe._runtime.consumer import first_checkpoint
from asyncpipe._runtime.tuning import Tuning
from asyncpipe.service.runs import ServedRuns
from tests.service.harness import read, until
from tests.support.helpers import Boom, fail_on, settle


def opened(dataset, start=None, **options):
    return contextlib.aclosing(ServedRuns(dataset._node, start or first_checkpoint(dataset._node, 0), **options))


async def runs_of(dataset, start=None, **options):
    async with opened(dataset, start, **options) as runs:
        return [run async for run in runs]


def elements_in(runs):
    return [element for run in runs for element in run.elements]


def through_a_state(dataset, start, mark):
    state = checkpoint.dump(dataset._node, start._replace(mark=mark), SaveOptions())
    return checkpoint.load(dataset._node, state, allow_pickle=False)


async def jitter(x):
    await settle(random.choice([0, 1, 3, 30]))
    return x


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("position", [0, 1, 199_990, 200_000])
async def test_one_empty_run_gives_the_first_mark_and_each_later_mark_follows_its_run(position, background):
    dataset = ap.range(200_000).with_options(background=background)
    runs = await runs_of(dataset, position=position)
    assert [bool(run.elements) for run in runs] == [False] + [True] * (len(runs) - 1)
    assert elements_in(runs) == list(range(position, 200_000))
    ends = itertools.accumulate(len(run.elements) for run in runs)
    assert [run.mark.position for run in runs] == [position + end for end in ends]


async def test_a_position_past_the_end_is_one_error():
    async with opened(ap.range(3), position=4) as runs:
        with pytest.raises(ap.CheckpointError, match=r"range\(0, 3\).*ends before element 4"):
            await anext(runs)
        assert [run async for run in runs] == []


async def test_a_pass_that_fails_before_its_first_run_is_one_error(monkeypatch):
    async def fail(*arguments, **options):
        raise Boom

    monkeypatch.setattr(Tuning, "begin", fail)
    async with opened(ap.range(3)) as runs:
        with pytest.raises(Boom):
            await anext(runs)
        assert [run async for run in runs] == []


async def test_a_replay_computes_only_what_is_asked_for_and_then_closes():
    calls = []
    dataset = ap.count().map(lambda x: calls.append(x) or x).prefetch(50)
    async with opened(dataset, position=10, until=40) as runs:
        assert elements_in([run async for run in runs]) == list(range(10, 40))
        assert not [task for task in asyncio.all_tasks() if task.get_name().startswith("asyncpipe")]
    assert calls == list(range(10, 40))


async def test_failed_elements_stay_values_in_their_places():
    runs = await runs_of(ap.range(6).map(fail_on(2)))
    got = [type(element.error) if type(element) is Failure else element for element in elements_in(runs)]
    assert got == [0, 1, Boom, 3, 4, 5]
    assert all(type(run.elements) is RunWithFailures for run in runs if Failure in map(type, run.elements))


async def test_every_mark_replays_the_rest_of_a_sloppy_pass_in_the_same_order():
    dataset = ap.range(40).map(jitter, 8, sloppy=True).shuffle(4).with_options(max_run_length=3)
    start = first_checkpoint(dataset._node, 2)
    usage = LogUsage()
    runs = await runs_of(dataset, start, log_usage=usage)
    assert usage.value
    whole = elements_in(runs)
    for run in runs[:-1]:
        for position in (run.mark.position, 39):
            again = await runs_of(dataset, through_a_state(dataset, start, run.mark), position=position, until=40)
            assert elements_in(again) == whole[position:]


async def test_a_pass_without_decisions_says_so():
    usage = LogUsage()
    await runs_of(ap.range(40).shuffle(4).map(jitter, 8), log_usage=usage)
    assert not usage.value


async def test_the_epoch_and_the_round_choose_the_order():
    dataset = ap.range(30).shuffle(seed=1)
    first = elements_in(await runs_of(dataset, first_checkpoint(dataset._node, 5)))
    assert first == (await read(dataset, epoch=5))[0]
    rounds = [elements_in(await runs_of(dataset, round=key)) for key in (7, 7, 8)]
    assert first != rounds[0] == rounds[1] != rounds[2]


@pytest.mark.parametrize("options", [{}, {"position": 5}, {"position": 5, "until": 15}])
async def test_a_cancelled_read_loses_nothing(options):
    async def slowly(x):
        await settle(5)
        return True

    got = []
    cancellations = 0
    dice = random.Random(0)
    async with opened(ap.range(20).filter(slowly), **options) as runs:
        while True:
            reading = asyncio.ensure_future(anext(runs, None))
            await settle(dice.randrange(8))
            reading.cancel()
            await asyncio.wait([reading])
            if reading.cancelled():
                cancellations += 1
            elif reading.result() is None:
                break
            else:
                got += reading.result().elements
    assert got == list(range(options.get("position", 0), options.get("until", 20)))
    assert cancellations > 3


async def test_runs_of_large_elements_grow_only_with_what_has_been_read():
    size = 1 << 16
    runs = await runs_of(ap.range(2000).map(lambda _, element=bytes(size): element))
    for run in runs:
        read_before = run.mark.position - len(run.elements)
        assert len(run.elements) <= 5 + read_before // 32


async def test_nothing_is_read_between_runs_and_closing_ends_the_source():
    made = []
    closed = []

    async def source():
        try:
            for number in itertools.count():
                made.append(number)
                yield number
        finally:
            closed.append(True)

    async with opened(ap.from_iterable(source).with_options(max_run_length=1)) as runs:
        await anext(runs)
        await settle()
        assert made == []
        assert (await anext(runs)).elements == [0]
        assert [stage.elements for stage in runs.stats()] == [1]
    await until(lambda: closed)
    assert [run async for run in runs] == []


async def test_a_state_for_a_client_holds_no_element_from_before_the_last_stage(monkeypatch):
    encoded, encode = [], codec.encode
    monkeypatch.setattr(codec, "encode", lambda value, **how: encoded.append(repr(value)) or encode(value, **how))
    rows = ap.range(20_000).map(lambda x: "secret" if x == 7 else "")
    dataset = rows.group_by_window(len, 4).map(len)
    served = elements_in(await runs_of(dataset))
    assert not any("secret" in each for each in encoded)
    assert await dataset.to_list() == served
    assert any("secret" in each for each in encoded)  # A user's own state does hold it.
