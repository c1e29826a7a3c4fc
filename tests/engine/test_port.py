"""Every operator is an async iterator of runs. The cases are those of the stored samples, which cover each one."""

import asyncio
import contextlib
import time

import pytest

import asyncpipe as ap
from asyncpipe._checkpoint.encoding import copy_mark
from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.schemas import check_mark
from asyncpipe._engine.context import Environment, ReadMode
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.node import Node, drawn_seedings, options_of
from asyncpipe._engine.pipeline import Pipeline, ReadRequest
from asyncpipe._engine.randomness import Scope, derive
from asyncpipe._engine.session import Session
from asyncpipe._engine.stage import AGAIN, Stage
from asyncpipe._engine.stage_group import StageGroup, StageInfo
from asyncpipe._runtime.consumer import Consumer
from asyncpipe._runtime.iterators import AsyncIterator
from asyncpipe._runtime.saved import Checkpoint
from tests.formats.cases import STATES, read, recorded, site_in

SEED = 7


@pytest.fixture
async def site(tmp_path):
    async with site_in(tmp_path) as site:
        yield site


def opened(root, mark=None):
    """The stages of `root`, with no driver and no consumer."""
    session = Session(options_of(root), 0, SEED, dict.fromkeys(drawn_seedings(root), SEED))
    env = Environment(Scope(derive(0)), SEED)
    return contextlib.aclosing(Pipeline(root, mark, session, StageGroup(StageInfo("test")), env))


async def as_a_user_reads(root):
    start = Checkpoint(0, SEED, [SEED] * len(drawn_seedings(root)))
    async with contextlib.aclosing(AsyncIterator(Consumer(root, start, None))) as iterator:
        return await read(iterator)


def outcomes_in(run):
    assert type(run) is RunWithFailures or Failure not in map(type, run)
    return [repr(element.release()) if type(element) is Failure else element for element in run]


@pytest.mark.filterwarnings("ignore:.*cut .*gone.txt")  # One case drops a missing file.
@pytest.mark.parametrize("stride", [3, 1000])
@pytest.mark.parametrize("name", STATES)
async def test_async_for_over_a_port_gives_what_a_user_gets(name, stride, site):
    case = STATES[name]
    root = case.build(site)._node
    found = []
    async with opened(root) as pipeline:
        port = pipeline.port
        async for run in port.runs(stride):
            assert 1 <= len(run) <= stride
            found += outcomes_in(run)
            assert port.position == port.mark().position == len(found)
            if len(found) < 50:
                check_mark(root, copy_mark(port.mark()))
        assert [run async for run in port] == []
    assert found
    assert recorded(case, found) == recorded(case, await as_a_user_reads(case.build(site)._node))


async def test_a_pipeline_goes_on_from_the_mark_of_any_run():
    root = ap.range(40).shuffle(6, seed=0).filter(lambda x: x % 3).prefetch(2)._node
    async with opened(root) as pipeline:
        pipeline.request = ReadRequest(4)
        runs = [run async for run in pipeline]
    whole = [element for run in runs for element in run.elements]
    assert sorted(whole) == [x for x in range(40) if x % 3]
    for _, mark in runs:
        async with opened(root, copy_mark(mark)) as pipeline:
            assert [element async for run in pipeline for element in run.elements] == whole[mark.position :]


async def test_a_pipeline_skips_without_computing():
    calls = []
    async with opened(ap.range(10).map(lambda x: calls.append(x) or x)._node) as pipeline:
        pipeline.request = ReadRequest(7, ReadMode.REPLAY, skip=True)
        elements, mark = await anext(pipeline)
        pipeline.request = ReadRequest(100)
        rest = [element async for run in pipeline for element in run.elements]
    assert (elements, mark.position, rest, calls) == ([], 7, [7, 8, 9], [7, 8, 9])


class Spinning(Node):
    """A source that works until another task has had a turn, and says nothing of statistics or of yielding."""

    kind = "spinning"

    def __init__(self, stop):
        super().__init__(name="spinning")
        self.stop = stop

    def open(self, context, mark):
        return SpinningStage(context, self.stop)


class SpinningStage(Stage):
    def __init__(self, context, stop):
        super().__init__(context)
        self.stop = stop
        self.deadline = time.monotonic() + 20

    async def pull(self, n):
        if self.position:
            return []
        return [self.stop.is_set()] if self.stop.is_set() or time.monotonic() > self.deadline else AGAIN

    def mark(self):
        return Mark(self.position)


async def test_the_port_adds_yielding_and_statistics():
    stop = asyncio.Event()
    asyncio.get_running_loop().call_later(0.01, stop.set)
    async with ap.Dataset(Spinning(stop)).open() as iterator:
        assert [element async for element in iterator] == [True]
    assert [(stage.name, stage.elements) for stage in iterator.stats()] == [("spinning", 1)]


async def test_an_operator_without_a_schema_is_named_when_its_state_is_loaded():
    dataset = ap.Dataset(Spinning(asyncio.Event())).batch(2)
    async with dataset.open() as iterator:
        state = iterator.save()
    with pytest.raises(NotImplementedError, match="Spinning must declare state_schema"):
        dataset.open(state=state)


async def test_a_stage_that_gives_too_much_is_named():
    class Generous(SpinningStage):
        async def pull(self, n):
            return [0] * (n + 1)

    node = Spinning(None)
    node.open = lambda context, mark: Generous(context, None)
    with pytest.raises(AssertionError, match="spinning gave 2 elements when it was asked for 1"):
        await ap.Dataset(node).take(3).to_list()


class StoppingColumn:
    """A lazy column that lets `StopAsyncIteration` out, which then leaves its stage like any fault of the pass."""

    shape = (6,)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        raise StopAsyncIteration


async def forward(elements):
    async for element in elements:
        yield element


@pytest.mark.parametrize(
    "apply",
    [lambda ds: ds, lambda ds: ds.prefetch(2), lambda ds: ds.pipe(forward)],
    ids=["the driver", "a buffer", "pipe"],
)
async def test_stop_async_iteration_from_a_stage_is_an_error_and_not_the_end(apply):
    async with apply(ap.from_slices(StoppingColumn())).open() as iterator:
        with pytest.raises(RuntimeError, match="raised StopAsyncIteration") as caught:
            await anext(iterator, None)
    assert isinstance(caught.value.__cause__, StopAsyncIteration)


async def test_stop_async_iteration_during_a_skip_is_an_error_and_not_the_end():
    async with opened(ap.from_slices(StoppingColumn()).filter(bool)._node) as pipeline:
        pipeline.request = ReadRequest(3, skip=True)
        with pytest.raises(RuntimeError, match="raised StopAsyncIteration"):
            await anext(pipeline, None)


async def test_a_mark_beyond_a_readers_end_is_refused_and_does_not_pass_for_the_end():
    async with opened(ap.range(10).take(3)._node, Mark(5)) as pipeline:
        with pytest.raises(ap.CheckpointError, match=r"take\(3\): .*beyond this stage's end"):
            await anext(pipeline, None)
