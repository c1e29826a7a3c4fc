"""How a queue notifies its stage, and how its calls are grouped into chunks."""

from asyncpipe._engine.limits import Limit
from asyncpipe._executors.work_queue import BatchLayout, Chunker, WorkQueue
from tests.support.helpers import settle
from tests.support.processes import NullOwner


def queue_of(count, on_results=lambda: None, **settings):
    queue = WorkQueue("map", abs, Limit(1), None, NullOwner(), on_results, **settings)
    queue.todo.extend((index, None) for index in range(count))
    return queue


def indexes(calls):
    return [index for index, _ in calls]


async def test_notifications_are_merged_until_the_stage_is_called():
    notified = []
    queue = queue_of(0, lambda: notified.append(True))
    for expected in (1, 2):
        queue.notify()
        queue.notify_threadsafe()
        await settle()
        assert len(notified) == expected


async def test_a_chunk_is_bounded_by_time_window_and_size():
    queue = queue_of(0)
    queue.window_size = 3000
    chunker = Chunker(queue)
    assert chunker.chunk_length(100) == 1
    chunker.record_timing(4, seconds=2.0, cpu_seconds=0.0)
    assert chunker.chunk_length(100) == 200
    queue.window_size = 30
    assert chunker.chunk_length(100) == 10
    chunker.record_size(1, 64 << 20)
    assert chunker.chunk_length(100) == 1


async def test_calls_that_are_put_back_go_first_and_isolated_ones_go_alone():
    chunker = Chunker(queue_of(8))
    first = chunker.take(2)
    second = chunker.take(2)
    chunker.put_back(second, isolate=True)
    chunker.put_back(first)
    assert [indexes(chunker.take(5)) for _ in range(5)] == [[0, 1], [2], [3], [4, 5, 6, 7], []]


async def test_a_retired_chunker_gives_only_the_calls_that_were_put_back():
    chunker = Chunker(queue_of(8))
    chunker.put_back(chunker.take(2))
    chunker.retire()
    assert len(chunker) == 2
    assert indexes(chunker.take(5)) == [0, 1]


async def test_a_chunk_ends_with_its_batch_until_the_first_batch_is_finished():
    chunker = Chunker(queue_of(20, batch_layout=BatchLayout(size=4, phase=1)))
    assert indexes(chunker.take(6)) == [0, 1, 2]
    chunker.record_timing(4, seconds=1.0, cpu_seconds=0.0)
    assert indexes(chunker.take(6)) == [3, 4, 5, 6, 7, 8]
