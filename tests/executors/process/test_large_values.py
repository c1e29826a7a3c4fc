"""Large arguments and results arrive whole, and neither the loop nor any one call of C code handles all of one."""

import asyncio
import multiprocessing
import os
import pickle
import socket
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe._engine.limits import Limit
from asyncpipe._executors.process import large_pickles, shared_memory
from asyncpipe._executors.process.arguments import ArgumentPickler, LargeArgumentPickler, TooLarge
from asyncpipe._executors.process.lazy_pool import LazyProcessPool
from asyncpipe._executors.process.shared_memory import Arena
from asyncpipe._executors.process.worker import ipc
from asyncpipe._executors.process.worker.ipc import STEP_BYTES, SharedMemory
from asyncpipe._executors.work_queue import WorkQueue
from tests.support.helpers import until
from tests.support.processes import NullOwner, first_time, kinds, outcomes, process_map, wait_until

SIZE = 12 << 20


class Witness:
    """Records the threads of the test's process on which it is pickled and unpickled."""

    threads = []  # noqa: RUF012

    def __reduce__(self):
        self.threads.append(threading.get_ident())
        return _new_witness, ()


def _new_witness():
    Witness.threads.append(threading.get_ident())
    return Witness()


@pytest.fixture(params=["shared memory", "none"])
def _either_way(request, monkeypatch):
    if request.param == "none":
        monkeypatch.setattr(shared_memory, "available_memory", lambda: 0)


def large_values():
    numbers = np.arange(SIZE // 8)
    grid = numbers.reshape(1024, -1)
    text = "ab" * (SIZE // 2)
    return [
        numbers.tobytes(),
        bytearray(numbers),
        text,
        {"text": text + "é", "again": text, "rest": [text[:99], None]},
        [bytes([k % 251]) * 999 for k in range(SIZE // 999)],
        *(numbers, grid.T, grid[::-1, ::2], numbers.view("M8[s]"), np.frombuffer(numbers.tobytes(), "u2")),
    ]


@pytest.mark.usefixtures("_either_way")
def test_values_of_all_kinds_go_both_ways():
    values = large_values()
    for sent, back in zip(values, process_map(values, lambda value: value), strict=True):
        assert type(back) is type(sent)
        if isinstance(sent, np.ndarray):
            assert back.dtype == sent.dtype and back.flags.writeable and np.array_equal(back, sent)
        else:
            assert back == sent


@pytest.mark.usefixtures("_either_way")
async def test_no_large_argument_is_pickled_on_the_loop():
    Witness.threads.clear()
    values = [(value, Witness()) for value in large_values() if not isinstance(value, np.ndarray) or value.flags.forc]
    assert await process_map(values, len, 1).to_list() == [2] * len(values)
    assert len(Witness.threads) >= len(values) and threading.get_ident() not in Witness.threads


async def test_one_long_string_among_many_short_ones_is_not_pickled_on_the_loop(monkeypatch):
    sizes = []
    pack = ArgumentPickler.pack

    def record(pickler, arguments, arena):
        if type(pickler) is ArgumentPickler:
            sizes.append(sum(map(len, arguments)))
        return pack(pickler, arguments, arena)

    monkeypatch.setattr(ArgumentPickler, "pack", record)
    texts = ["x" * (SIZE if i % 7001 == 7000 else 1) for i in range(30_000)]
    assert await process_map(texts, len, 1).to_list() == list(map(len, texts))
    assert max(sizes) < SIZE


@pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")
@pytest.mark.parametrize("way", ["map", "error", "interleave", "own executor"])
async def test_no_large_result_is_unpickled_on_the_loop(way):
    def make(_):
        if way == "error":
            raise ValueError(bytes(SIZE), Witness())
        return bytes(SIZE), Witness()

    Witness.threads.clear()
    errors = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        if way == "interleave":
            dataset = ap.range(1).interleave(lambda _: ap.range(2).map(make), 1, executor="process")
        else:
            dataset = ap.range(2).map(make, 1, executor=pool if way == "own executor" else "process")
        found = await dataset.ignore_errors(on_error=lambda error, _: errors.append(error.args)).to_list()
    assert [len(data) for data, _ in found + errors] == [SIZE] * 2
    assert len(Witness.threads) == 2 and threading.get_ident() not in Witness.threads


async def test_large_blocks_are_not_committed_on_the_loop(monkeypatch):
    threads = []
    commit = SharedMemory.commit
    monkeypatch.setattr(SharedMemory, "commit", lambda *args: threads.append(threading.get_ident()) or commit(*args))
    arrays = await process_map(4, lambda x: np.full(SIZE, x, np.uint8), 1).to_list()
    assert [(array.min(), array.max()) for array in arrays] == [(x, x) for x in range(4)]
    assert threads and threading.get_ident() not in threads


def test_a_large_block_is_discarded_on_a_thread_and_only_then_used_again(monkeypatch):
    arena = Arena(16 << 20, spare_bytes=0)
    may_finish = threading.Event()
    monkeypatch.setattr(arena.memory, "discard", lambda offset, size: may_finish.wait(30))
    assert arena.commit(arena.lease(SIZE).block, SIZE)
    assert arena.lease(16 << 20) is None
    may_finish.set()
    wait_until(lambda: arena.lease(16 << 20))
    arena.close()


def test_large_values_keep_their_places_among_failures_and_deaths(tmp_path):
    def call(pair):
        x, data = pair
        if x == 2 or (x == 5 and first_time(tmp_path / "died")):
            os._exit(1)
        return x, data[: SIZE // (1 + x % 2 * 999)]

    items = [(x, threading.Lock() if x == 7 else bytes([x]) * SIZE) for x in range(10)]
    items[8] = (8, [bytes(SIZE), threading.Lock()])
    found = kinds(outcomes(process_map(items, call, retries=ap.Retry(1, backoff=0))))
    assert found == [ap.WorkerError if x in (2, 7, 8) else call(items[x]) for x in range(10)]


@pytest.mark.parametrize("widest", ["a", "\xff", "\u0100", "\ud800", "\ud83d\ude00", "\uffff", "\U0001f600"])
@pytest.mark.parametrize("place", [0, STEP_BYTES - 1, 2 * STEP_BYTES + 5])
def test_a_long_string_is_rebuilt_exactly(widest, place):
    text = "x" * place + widest + "y" * (2 * STEP_BYTES + 5 - place)
    value = [text, 1, text, "X" * 70_000, b"X" * 70_000, text[1:]]
    back = large_pickles.loads_in_steps(pickle.dumps(value, 5), ())
    assert back == value and back[0] is back[2]
    assert (hash(back[0]), back[0].isascii()) == (hash(text), text.isascii())


def longest_step(fn):
    """The most CPU time that passes, on this thread, between two moments at which Python could hand the GIL over."""
    stamps = []
    sys.setprofile(lambda *_: stamps.append(time.thread_time()))
    try:
        result = fn()
    finally:
        sys.setprofile(None)
    del result
    return max(np.diff(stamps)) / (stamps[-1] - stamps[0])


@pytest.mark.parametrize("make", [lambda: "é" * (48 << 20), lambda: [os.urandom(999) for _ in range(50_000)]])
def test_no_step_takes_most_of_the_work(make):
    value = make()
    data = pickle.dumps(value, 5)
    assert min(longest_step(lambda: large_pickles.loads_in_steps(data, ())) for _ in range(3)) < 0.5
    assert min(longest_step(lambda: LargeArgumentPickler().pack([value], None)) for _ in range(3)) < 0.5


def test_long_buffers_are_not_copied_and_the_bound_is_kept():
    data = bytes(SIZE)
    array = np.zeros(SIZE // 8, "M8[s]")
    parts = ArgumentPickler().pack([data, array], None).parts
    assert any(part is data for part in parts) and any(np.shares_memory(np.frombuffer(p, "u1"), array) for p in parts)
    bounded = ArgumentPickler(SIZE // 2)
    with pytest.raises(TooLarge):
        bounded.pack([data], None)
    assert pickle.loads(b"".join(bounded.pack([1], None).parts)) == [1]


def test_a_socket_that_never_blocks_is_still_used_in_turns(monkeypatch):
    monkeypatch.setattr(ipc, "_TURN_BYTES", 1000)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        theirs.setblocking(False)
        sender, receiver = ipc.Channel(ours), ipc.Channel(theirs)
        data = os.urandom(100_000)
        sender.send("long", attachment=[data[:7], data[7:]])
        turns = 0
        while sender.has_unsent:
            assert receiver.receive() is None
            sender.flush()
            turns += 1
        assert turns == 100 and receiver.receive() == ("long", data)


async def test_a_pool_that_is_closed_while_its_code_is_imported_takes_no_call(monkeypatch):
    monkeypatch.setattr(LazyProcessPool, "_is_imported", False)
    queues = [WorkQueue("m", abs, Limit(1), None, NullOwner(), lambda: None) for _ in range(2)]
    closed, used = (LazyProcessPool(queue, None) for queue in queues)
    for queue in queues:
        queue.todo.append((0, -1))
    closed.close()
    await until(lambda: queues[1].done)
    await asyncio.sleep(0)
    used.close()
    assert [(list(queue.todo), list(queue.done)) for queue in queues] == [([(0, -1)], []), ([], [(0, 1)])]
