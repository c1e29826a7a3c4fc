"""`from_queue`, and `from_iterable` when it is given a queue's `get`."""

import asyncio
import math
import queue
import threading

import anyio
import numpy as np
import pytest

import asyncpipe as ap
from tests.support.helpers import read, settle


@pytest.fixture(params=["asyncio", "threads", "anyio"])
def channel(request):
    """What to read, how to put an element in, and how many are in it."""
    if request.param == "anyio":
        send, receive = anyio.create_memory_object_stream(math.inf)
        with send, receive:
            yield receive, send.send_nowait, lambda: send.statistics().current_buffer_used
    else:
        made = asyncio.Queue() if request.param == "asyncio" else queue.Queue()
        yield made, made.put_nowait, made.qsize


async def test_it_gives_elements_as_they_come_and_ends_at_the_sentinel(channel):
    source, put, size = channel
    async with ap.from_queue(source, sentinel="stop").open() as it:
        for element in None, np.zeros(2), "go":
            reading = asyncio.ensure_future(anext(it))
            await settle()
            put(element)
            assert await reading is element
        for element in 1, "".join("stop"), 2:
            put(element)
        assert (await read(it), size()) == ([1], 1)


async def test_it_takes_nothing_beyond_a_take_or_after_closing(channel):
    source, put, size = channel
    for element in range(50):
        put(element)
    assert (await ap.from_queue(source).take(50 - 7).to_list(), size()) == (list(range(43)), 7)
    async with ap.from_queue(source).prefetch(20).open() as it:
        assert await read(it, 7) == list(range(43, 50))
    put("late")
    await asyncio.sleep(0.03)
    assert size() == 1


@pytest.mark.parametrize("turns", range(4))
async def test_an_element_that_comes_with_a_drain_is_delivered_or_stays(channel, turns):
    source, put, size = channel
    async with ap.from_queue(source).batch(5, collate=list).open() as it:
        reading = asyncio.ensure_future(read(it))
        await settle()
        if turns % 2:
            it.drain()
        await settle(turns // 2)
        put("last")
        it.drain()
        assert (await reading, size()) in [([["last"]], 0), ([], 1)]


async def test_a_closed_stream_ends_it():
    send, receive = anyio.create_memory_object_stream(5)
    with receive:
        with send:
            send.send_nowait(1)
            reading = asyncio.ensure_future(ap.from_queue(receive).to_list())
            await settle()
        assert await reading == [1]


@pytest.mark.skipif(not hasattr(queue, "ShutDown"), reason="queues can be shut down from Python 3.13 on")
@pytest.mark.parametrize("kind", [asyncio.Queue, queue.Queue])
async def test_a_queue_that_is_shut_down_ends_it(kind):
    source = kind()
    source.put_nowait(1)
    reading = asyncio.ensure_future(ap.from_queue(source).to_list())
    await settle()
    source.shutdown()
    assert await reading == [1]


@pytest.mark.parametrize("kind", [asyncio.Queue, queue.Queue])
def test_a_plain_loop_reads_what_another_thread_puts(kind):
    source = kind()
    for _ in range(2):
        putter = threading.Timer(0.02, lambda: [source.put_nowait(element) for element in (1, 2, None)])
        putter.start()
        assert list(ap.from_queue(source, sentinel=None)) == [1, 2]
        putter.join()


def test_it_cannot_be_saved():
    with ap.from_queue(queue.Queue()).batch(2).open() as it, pytest.raises(ap.CheckpointError, match="from_queue"):
        it.save()


@pytest.mark.parametrize("value", [[1], asyncio.Queue, None])
def test_it_refuses_what_is_no_queue(value):
    with pytest.raises(TypeError, match="queue must be"):
        ap.from_queue(value)


def test_from_iterable_refuses_a_queue_and_its_methods():
    send, receive = anyio.create_memory_object_stream()
    with send, receive:
        for source in (
            asyncio.Queue().get,
            queue.Queue().get,
            queue.SimpleQueue().get_nowait,
            queue.Queue(),
            receive.receive,
        ):
            with pytest.raises(TypeError, match="from_queue"):
                ap.from_iterable(source)


async def test_a_function_that_awaits_a_queue_takes_nothing():
    messages = asyncio.Queue()
    messages.put_nowait("hello")
    with pytest.raises(TypeError, match="from_queue"):
        await ap.from_iterable(lambda: messages.get()).to_list()
    assert messages.qsize() == 1


async def test_a_coroutine_that_returns_one_message_warns():
    async def recv():
        return "hi"

    with pytest.warns(ap.PipelineWarning, match="async generator"):
        assert await ap.from_iterable(recv).to_list() == ["h", "i"]


@pytest.mark.parametrize(
    ("element", "make_sentinel"), [(np.int64(1), lambda: np.int64(-1)), ((np.ones(2), 1), lambda: (None, None))]
)
def test_sentinels_and_elements_of_numpy(element, make_sentinel):
    source = queue.Queue()
    source.put(element), source.put(make_sentinel())
    (found,) = ap.from_queue(source, sentinel=make_sentinel())
    assert found is element
