"""`shuffle` through a buffer: its failures and its checkpoints."""

import pytest

import asyncpipe as ap
from asyncpipe._checkpoint.encoding import freeze, thaw
from asyncpipe._checkpoint.envelope import seal, unseal
from asyncpipe._checkpoint.marks import Mark, SaveOptions
from asyncpipe.testing import assert_resumable
from tests.ops.helpers import recorded
from tests.support.helpers import ERROR, fail_on, outcomes, read, state_after


def with_uncertain_failures(count, *failing):
    """A predicate that fails leaves it open whether there would have been an element."""
    return ap.range(count).filter(lambda x: fail_on(*failing)(x) >= 0)


@pytest.mark.parametrize("size", [1, 2, 5, 30, 99, None])
async def test_it_resumes_while_filling_exchanging_and_flushing(size):
    await assert_resumable(lambda: ap.from_iterable(range(30), replayable=True).shuffle(size, seed=0))


async def test_an_ordinary_failure_is_shuffled_like_any_element():
    order = await outcomes(ap.range(20).shuffle(8, seed=0))
    assert await outcomes(ap.range(20).map(fail_on(3)).shuffle(8, seed=0)) == [ERROR if x == 3 else x for x in order]


async def test_an_uncertain_failure_bypasses_the_buffer_and_takes_no_step():
    order = await outcomes(ap.from_items([x for x in range(20) if x not in (3, 12)]).shuffle(8, seed=0))
    assert await outcomes(with_uncertain_failures(20, 3, 12).shuffle(8, seed=0)) == [
        ERROR,
        *order[:4],
        ERROR,
        *order[4:],
    ]


async def test_a_restore_finds_its_elements_among_the_bypasses():
    dataset = with_uncertain_failures(60, 3, 12, 13, 40).shuffle(8, seed=0)
    whole = await outcomes(dataset)
    for count in range(1, len(whole)):
        if whole[count - 1] != ERROR:  # After an error, a state stands before that element.
            _, state = await state_after(dataset, count)
            assert await outcomes(dataset, state=state) == whole[count:]


async def test_a_restore_computes_about_one_buffer_however_long_the_pass_was():
    def make(calls):
        return recorded(ap.count(), calls).shuffle(50, seed=0).with_options(max_run_length=1)

    async with make([]).open() as iterator:
        await read(iterator, 2000)
        state = iterator.save()
        expected = await read(iterator, 1)
    calls = []
    assert (await state_after(make(calls), 1, state=state))[0] == expected
    assert 50 <= len(calls) < 60


async def test_the_statistics_show_what_the_buffer_holds():
    async with ap.count().shuffle(10, seed=0).open() as iterator:
        await anext(iterator)
        stats = iterator.stats()[-1]
        assert (stats.buffer_size, stats.buffered) == (10, 9)
    assert iterator.stats()[-1].buffered == 0


@pytest.mark.parametrize(("more_steps", "more_inputs"), [(1 << 40, 0), (0, 1 << 40)])
async def test_counts_that_contradict_each_other_are_refused(more_steps, more_inputs):
    dataset = ap.range(99).shuffle(8, seed=0)
    *contents, frozen = unseal((await state_after(dataset, 20))[1])
    base, (anchor, steps, consumed, flushed), skip = thaw(frozen, False)
    mark = Mark(base, (anchor, steps + more_steps, consumed + more_inputs, flushed), skip)
    with pytest.raises(ap.CheckpointError, match="shuffle stage contradict"):
        await outcomes(dataset, state=seal([*contents, freeze(mark, SaveOptions())]))


@pytest.mark.parametrize(("count", "size", "left_at_the_end"), [(20, 8, 7), (5, 8, 5)])
async def test_a_state_that_has_flushed_more_than_the_buffer_held_is_refused(count, size, left_at_the_end):
    dataset = ap.range(count).shuffle(size, seed=0).with_options(max_run_length=1)
    *contents, frozen = unseal((await state_after(dataset, count))[1])
    base, (anchor, steps, consumed, flushed), skip = thaw(frozen, False)
    assert flushed == left_at_the_end
    assert await outcomes(dataset, state=seal([*contents, frozen])) == []
    mark = Mark(base, (anchor, steps, consumed, flushed + 1), skip)
    with pytest.raises(ap.CheckpointError, match="shuffle stage contradict"):
        await outcomes(dataset, state=seal([*contents, freeze(mark, SaveOptions())]))
