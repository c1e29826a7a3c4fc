"""What a state holds of an interleave's inputs, and what a restore makes of it."""

import contextlib

import pytest

import asyncpipe as ap
from asyncpipe._checkpoint.encoding import copy_mark
from asyncpipe._checkpoint.marks import Mark, SaveOptions
from asyncpipe._engine.context import Environment, ReadMode
from asyncpipe._engine.pipeline import Pipeline, ReadRequest
from asyncpipe._engine.randomness import Scope
from asyncpipe._engine.session import Options, Session
from asyncpipe._engine.stage_group import StageGroup, StageInfo
from asyncpipe._runtime import checkpoint
from tests.support.helpers import fail_on


def opened(dataset, mark=None):
    """The dataset's stages, with no driver and no consumer."""
    session = Session(Options(), 0, 0, {})
    pipeline = Pipeline(dataset._node, mark, session, StageGroup(StageInfo("test")), Environment(Scope(0), 0))
    return contextlib.aclosing(pipeline)


def evens(executor=None):
    return ap.range(1).interleave(lambda _: ap.range(20).filter(lambda x: x % 2 == 0), 1, executor=executor)


def damaged(damage):
    """A state of `evens`, in which `damage` has replaced the signature and the mark of the one input."""
    dataset = evens().with_options(max_run_length=1)
    with dataset.open() as iterator:
        assert [next(iterator) for _ in range(3)] == [0, 2, 4]
        saved = checkpoint.load(dataset._node, iterator.save(), allow_pickle=False)
    outer, (*counters, [(index, position, signed)]), *logs = saved.mark.state
    mark = saved.mark._replace(state=(outer, (*counters, ((index, position, damage(*signed)),)), *logs))
    return checkpoint.dump(dataset._node, saved._replace(mark=mark), SaveOptions())


@pytest.mark.parametrize("executor", [None, "thread", "process"])
def test_a_damaged_mark_of_an_inner_dataset_is_refused(executor):
    intact = damaged(lambda signature, mark: (signature, mark))
    assert list(evens(executor).open(state=intact)) == list(range(6, 20, 2))
    state = damaged(lambda signature, mark: (signature, Mark(mark.base, "not a filter's state")))
    with pytest.raises(ap.CheckpointError, match="damaged.*filter"):
        list(evens(executor).open(state=state))


@pytest.mark.parametrize("executor", [None, "thread"])
@pytest.mark.parametrize("arguments", [{}, {"at": -1}, {"at": "3"}])
def test_a_damaged_record_of_a_loss_is_refused(executor, arguments):
    state = damaged(lambda signature, mark: ([*signature, ["lost", arguments]], mark))
    with pytest.raises(ap.CheckpointError, match="lost"):
        list(evens(executor).open(state=state))


async def test_a_mark_taken_in_a_replay_keeps_the_log_of_an_input_that_was_just_opened():
    def build(*failing):
        def inner(x):
            return ap.range(10, 13).map(fail_on(*failing)).ignore_errors() if x else [0, 1, 2]

        return ap.range(2).interleave(inner, 2, 3)

    async def replay(mark, count):
        """The next `count` elements with nothing failing, and a saved copy of the mark after each run."""
        elements = []
        marks = {}
        async with opened(build(), copy_mark(mark)) as pipeline:
            while len(elements) < count:
                pipeline.request = ReadRequest(count - len(elements), ReadMode.REPLAY)
                run = await anext(pipeline)
                elements += run.elements
                marks[run.mark.position] = copy_mark(run.mark)
        return elements, marks

    async with opened(build(10)) as pipeline:
        outer, _, *logs = pipeline.mark().state
        assert [element async for run in pipeline for element in run.elements] == [0, 1, 2, 11, 12]
    # Both inputs are in the cycle and neither has had a turn, as when a sloppy interleave has jumped past them.
    turns = 2, 0, 0, 2, ((0, 0, None), (1, 1, None))
    elements, marks = await replay(Mark(0, (outer, turns, *logs)), 5)
    assert elements == [0, 1, 2, 11, 12]
    elements, _ = await replay(marks[3], 2)
    assert elements == [11, 12]
