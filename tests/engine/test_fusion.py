"""Cheap maps and filters share a loop. Nothing but the time may show it."""

import asyncio
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncpipe as ap
from asyncpipe._engine import fusion
from asyncpipe._engine.pacing import CallTimer
from tests.support import rewrites
from tests.support.helpers import Boom, fail_on, outcomes, state_after

COUNT = 120


def link(kind, odd_at, oddity, calls):
    """Elements are (position in the source, value), so that an oddity can be aimed at one."""

    def plain(element):
        position, value = element
        if oddity == "fails" and position in odd_at:
            raise Boom(position)
        return (
            (position, value + 1) if kind == "map" else (position + value) % 4 if kind == "truthy" else position % 5 > 0
        )

    async def later(element):
        await asyncio.sleep(0)
        return plain(element)

    def fn(element):
        element = (element, 0) if type(element) is int else element
        calls.append(element[0])
        return later(element) if oddity == "awaits" and element[0] in odd_at else plain(element)

    return fn


async def observed(links, longest, from_range):
    calls = [[] for _ in links]
    ds = ap.range(COUNT) if from_range else ap.from_items([(position, 0) for position in range(COUNT)])
    for number, (kind, odd_at, oddity) in enumerate(links):
        add = ds.map if kind == "map" else ds.filter
        ds = add(link(kind, odd_at, oddity, calls[number]), name=f"link {number}")
    ds = ds.with_options(max_run_length=longest)
    found, states = [], []
    async with ds.open() as it:
        while True:
            states.append(it.save())
            try:
                found.append(await anext(it))
            except Boom as error:
                found.append((error.args, error.__notes__))
            except StopAsyncIteration:
                break
    stats = [(stage.name, stage.elements, stage.errors, stage.bytes, stage.executor) for stage in it.stats()]
    calls = [list(made) for made in calls]
    return found, calls, stats, [await outcomes(ds, state=state) for state in states[::9]]


LINKS = st.tuples(
    st.sampled_from(["map", "map", "map", "filter", "truthy"]),
    st.sets(st.integers(0, COUNT), max_size=3),
    st.sampled_from(["fails", "fails", "awaits"]),
)


@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(links=st.lists(LINKS, min_size=1, max_size=11), longest=st.sampled_from([1, 7, None]), from_range=st.booleans())
def test_elements_errors_calls_statistics_and_states_are_the_same(links, longest, from_range):
    seen = []
    for mode in rewrites.MODES:
        with rewrites.applied(mode):
            seen.append(asyncio.run(observed(links, longest, from_range)))
    assert seen[0] == seen[1]


@pytest.fixture
def chains(monkeypatch):
    """The length of each fused chain."""
    lengths, run = [], fusion._run

    def counted(chain, *args, **kwargs):
        lengths.append(len(chain))
        return run(chain, *args, **kwargs)

    monkeypatch.setattr(fusion, "_run", counted)
    return lengths


async def test_cheap_functions_are_fused_unasked(chains):
    batches = await ap.range(300_000).map(abs).map(lambda x: x + 1).filter(lambda x: x % 2).batch(100).to_list()
    assert np.array_equal(np.concatenate(batches), np.arange(1, 300_001, 2))
    assert 3 in chains


async def test_dear_functions_are_not(chains):
    assert len(await ap.range(400).map(lambda x: time.sleep(1e-5)).map(id).to_list()) == 400
    assert chains == []


async def test_a_skip_does_not_leave_a_failure_for_the_next_element():
    with rewrites.applied("always"):
        for failing in range(12):
            ds = ap.range(40).map(abs).map(fail_on(failing)).window(3, 6)
            expected = [
                "error" if 0 <= failing - start < 3 else [*range(start, start + 3)] for start in range(0, 40, 6)
            ]
            assert await outcomes(ds) == expected
            first, state = await state_after(ds, 3)
            assert first + await outcomes(ds, state=state) == expected


async def test_nothing_is_computed_past_a_take():
    calls = []
    with rewrites.applied("always"):
        assert len(await ap.count().map(calls.append).map(id).filter(bool).take(1000).to_list()) == 1000
    assert len(calls) == 1000


async def test_a_call_that_blocks_is_warned_of_once(stopwatch):
    def stalls(x):
        if x in (5000, 9000):
            stopwatch.advance(0.12)
        return x

    with rewrites.applied("always"), pytest.warns(ap.PipelineWarning, match=r"map\(stalls\) held the event") as caught:
        await ap.range(10_000).map(abs).map(stalls).to_list()
    assert len(caught) == 1


async def test_the_time_goes_to_a_function_that_turns_dear():
    def turns_dear(x):
        if x >= 50_000:
            time.sleep(0.002)
        return x

    async with ap.range(50_300).map(abs).map(turns_dear).map(abs).open() as it:
        async for _ in it:
            pass
    _, before, dear, after = (stage.self_time for stage in it.stats())
    assert dear > 0.5
    assert dear > 3 * (before + after)


async def test_a_filter_that_turns_dear_and_rejects_all_lets_the_loop_turn():
    turns, seen = [0], set()

    def rejects(x):
        if x >= 50_000:
            time.sleep(0.001)
            seen.add(turns[0])

    async def count_turns():
        while True:
            turns[0] += 1
            await asyncio.sleep(0)

    counter = asyncio.create_task(count_turns())
    assert await ap.range(50_200).filter(rejects).to_list() == []
    counter.cancel()
    await asyncio.wait([counter])
    assert len(seen) > 100


async def test_a_map_is_credited_with_its_bytes_although_the_next_one_takes_them_out(chains, monkeypatch):
    monkeypatch.setattr(CallTimer, "may_fuse", lambda self: self.stride > 1)  # after its first run
    dataset = ap.range(5000).map(lambda _: {"raw": bytes(100)}).map(lambda element: element.clear())
    async with dataset.open() as iterator:
        assert len([None async for _ in iterator]) == 5000
    assert 2 in chains and iterator.stats()[1].bytes == 5000 * 100


@pytest.mark.parametrize("mode", rewrites.MODES)
async def test_an_answer_that_is_false_until_it_is_awaited_is_awaited(mode):
    class Pending(list):
        def __await__(self):
            return asyncio.sleep(0, True).__await__()

    with rewrites.applied(mode):
        kept = await ap.range(5000).map(abs).filter(lambda x: Pending() if x == 4000 else True).to_list()
    assert kept == list(range(5000))


async def test_the_loop_turns_while_a_fused_filter_rejects_a_whole_range():
    stop = asyncio.Event()
    deadline = time.monotonic() + 20
    asyncio.get_running_loop().call_later(0.05, stop.set)
    with rewrites.applied("always"):
        answers = ap.count().map(abs).filter(lambda _: stop.is_set() or time.monotonic() > deadline).take(1)
        assert await answers.map(lambda _: stop.is_set()).to_list() == [True]


@pytest.mark.parametrize("make", [bytes, lambda size: (np.zeros(size, np.uint8), "")], ids=["bytes", "tuples"])
async def test_a_fused_map_is_credited_with_elements_that_have_grown(make, chains, monkeypatch):
    monkeypatch.setattr(CallTimer, "may_fuse", lambda self: self.stride > 1)  # after its first run
    dataset = ap.range(2000).map(lambda x: make(1 if x < 1000 else 100)).map(len).with_options(max_run_length=50)
    async with dataset.open() as iterator:
        assert len([None async for _ in iterator]) == 2000
    assert 2 in chains
    assert iterator.stats()[1].bytes == pytest.approx(1000 * 1 + 1000 * 100, abs=50 * 100)
