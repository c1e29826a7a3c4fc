"""A state that is adapted to another number of ranks before it has been checked."""

import pytest

import asyncpipe as ap
from asyncpipe._checkpoint.encoding import freeze
from asyncpipe._checkpoint.envelope import seal, unseal
from asyncpipe._checkpoint.marks import Mark, SaveOptions
from tests.support.helpers import outcomes, state_after

START = Mark(0)
SHARD_MARKS = [
    Mark(1),
    Mark(1, (START,)),
    Mark(1, (START, "0")),
    Mark(1, (START, [0])),
    Mark(1, (START, 0.5)),
    Mark(1, (None, 0)),
    Mark(1, (Mark(0, "a state"), 0)),
    Mark(1, (START, -(1 << 60))),
    Mark(1 << 62, (START, 0)),
]
SOUND = Mark(1, (START, 0))
BATCH_MARKS = [
    Mark(1),
    Mark(1, (SOUND, 0)),
    Mark(1, (None, 0, None)),
    Mark(1, (SOUND, -1, None)),
    Mark(1, (SOUND, [0], None)),
    Mark(1, (SOUND, 0, "a log")),
    Mark(1, (SOUND, 0, None), 1 << 61),
    *(Mark(1, (mark, 0, None)) for mark in SHARD_MARKS),
]


def rank(num_shards, batched):
    shard = ap.range(12).shard(num_shards, 0)
    return shard.batch(2, collate=list) if batched else shard


async def altered_state(dataset, mark=None, **arguments):
    """A state of `dataset` with a good checksum, but with another mark or other arguments of its last stage."""
    _, state = await state_after(dataset, 1)
    signature, *middle, frozen = unseal(state)
    signature[-1][1].update(arguments)
    return seal([signature, *middle, frozen if mark is None else freeze(mark, SaveOptions())])


async def test_a_sound_mark_is_adapted():
    state = await altered_state(rank(2, batched=False), SOUND)
    assert await outcomes(rank(3, batched=False), state=state) == [2, 5, 8, 11]
    state = await altered_state(rank(2, batched=True), Mark(1, (SOUND, 0, None)))
    assert await outcomes(rank(3, batched=True), state=state) == [[2, 5], [8, 11]]


@pytest.mark.parametrize("num_shards", [2, 3])
@pytest.mark.parametrize(
    ("batched", "mark"), [*((False, mark) for mark in SHARD_MARKS), *((True, mark) for mark in BATCH_MARKS)]
)
async def test_a_damaged_mark_is_refused(num_shards, batched, mark):
    state = await altered_state(rank(2, batched), mark)
    with pytest.raises(ap.CheckpointError):
        await outcomes(rank(num_shards, batched), state=state)


@pytest.mark.parametrize("number", [0, -1, 1.5, "2", [2], None, 1 << 62])
@pytest.mark.parametrize(("batched", "key"), [(False, "num_shards"), (True, "batch_size")])
async def test_a_damaged_size_is_refused(batched, key, number):
    state = await altered_state(rank(2, batched), **{key: number})
    with pytest.raises(ap.CheckpointError, match="damaged.*not a count"):
        await outcomes(rank(3, batched), state=state)


async def test_another_difference_is_still_named():
    _, state = await state_after(rank(2, batched=False), 1)
    with pytest.raises(ap.CheckpointError, match="remainder was 'keep' and is now 'drop'"):
        await outcomes(ap.range(12).shard(3, 0, remainder="drop"), state=state)


async def test_the_ranks_may_grow_and_shrink_again():
    """Growing makes the shard's offset negative, which is no damage."""
    first, state = await state_after(ap.range(12).shard(1, 0), 5)
    second, state = await state_after(ap.range(12).shard(4, 0), 1, state=state)
    assert (first, second) == ([0, 1, 2, 3, 4], [5])
    assert await outcomes(ap.range(12).shard(1, 0), state=state) == [9, 10, 11]
