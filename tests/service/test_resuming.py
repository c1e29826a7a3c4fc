"""Nothing is lost or repeated: across broken connections, restarts and saved states."""

import asyncio
import itertools
import math
import random
import time

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe._sources.service_client.connection import TIMING
from asyncpipe.service.settings import SETTINGS
from tests.service.harness import NEVER, Proxy, outcomes, read, until
from tests.support.helpers import settle

COUNT = 80


async def jitter(x):
    for _ in range(random.choice([0, 1, 3, 30])):
        await asyncio.sleep(0)
    return x


def tens(i):
    return ap.range(10 * i, 10 * i + 10).map(jitter, 2, sloppy=True)


SERVED = {
    "ordered": lambda: ap.range(COUNT).shuffle(8, seed=0).map(jitter, 4),
    "unseeded": lambda: ap.range(COUNT).shuffle(reshuffle_each_iteration=False).shuffle(8).map(jitter),
    "sloppy": lambda: ap.range(COUNT).map(jitter, 8, sloppy=True),
    "nested": lambda: ap.range(COUNT // 10).interleave(tens, 3, 1, 3, sloppy=True).shuffle(6).prefetch(5),
}
AFTER = {
    "nothing": lambda remote: remote,
    "shuffle": lambda remote: remote.shuffle(12, seed=1),
    "batches": lambda remote: remote.prefetch(20).batch(7, collate=list).shuffle(3, seed=1).unbatch(),
    "rounds": lambda remote: remote.repeat(2).filter(lambda x: True).shuffle(25, seed=2),
}


@pytest.fixture(autouse=True)
def _short_intervals(monkeypatch, failed_attempts):
    monkeypatch.setattr(SETTINGS, "interval_frames", 4)


@pytest.fixture
def one_run_per_frame(monkeypatch):
    """Otherwise a stall of the machine makes a resume token seem costly, and the next frame may be of any length."""
    monkeypatch.setattr(SETTINGS, "coalesce_above", math.inf)


async def outlast_idle_timeout():
    """Many short sleeps, since the client counts its own timer's ticks, and a stall delays those as it does these."""
    for _ in range(8):
        await asyncio.sleep(TIMING.idle_timeout / 6)


@pytest.mark.parametrize(
    ("served", "after"),
    [*itertools.product(["ordered", "sloppy"], AFTER), ("unseeded", "shuffle"), ("nested", "batches")],
)
async def test_a_chain_of_states_and_cuts_gives_each_element_once(serve, served, after):
    dice = random.Random(served + after)
    service = await serve(SERVED[served]().with_options(max_run_length=3))
    async with Proxy(service, lambda: dice.randrange(12_000)) as proxy:
        dataset = AFTER[after](ap.read_remote(proxy.url))
        got, state = [], None
        for limit in [0, 5, 0, 1, *(dice.randrange(25) for _ in range(4)), None]:
            more, state = await read(dataset, limit, state=state)
            got += more
        assert sorted(got) == sorted([*range(COUNT)] * (2 if after == "rounds" else 1))
        assert (await read(dataset, state=state))[0] == []
    if served == "ordered":
        assert got == (await read(AFTER[after](ap.read_remote(service.url))))[0]


async def test_the_state_at_every_position_resumes(serve):
    dataset = ap.read_remote((await serve(SERVED["sloppy"]().take(16))).url).shuffle(5, seed=0)
    async with dataset.open() as iterator:
        states, got = [iterator.save()], []
        async for element in iterator:
            got.append(element)
            states.append(iterator.save())
    for position, state in enumerate(states):
        whole = got[:position] + (await read(dataset, state=state))[0]
        assert len(whole) == len(set(whole)) == 16


async def test_failures_that_come_and_go_shift_nothing(serve):
    flaky = {3, 17, 18, 40}

    def check(x):
        if x in flaky:
            raise ValueError(x)
        return x % 5 != 0

    service = await serve(ap.range(100).filter(check).with_options(max_run_length=2))
    dataset = ap.read_remote(service.url).ignore_errors(ValueError).shuffle(10, seed=0)
    first, state = await read(dataset, 40)
    flaky.clear()
    rest, _ = await read(dataset, state=state)
    assert sorted(first + rest) == [x for x in range(100) if x % 5 and x not in (3, 17, 18)]


@pytest.mark.parametrize("operator", ["map", "filter"])
async def test_a_state_saved_at_an_error_tries_the_element_again(serve, operator):
    outage = [True]

    def work(x):
        if x == 4 and outage:
            raise OSError("outage")
        return x

    remote = ap.read_remote((await serve(getattr(ap.range(1, 9), operator)(work))).url)
    got, state = await read(remote, 4)
    assert type(got[3]) is OSError
    outage.clear()
    assert (await read(remote, state=state))[0] == [4, 5, 6, 7, 8]


async def test_a_refill_that_fails_leaves_the_state_good(serve):
    broken = set()

    def check(x):
        if x in broken:
            raise ValueError(x)
        return True

    dataset = ap.read_remote((await serve(ap.range(60).filter(check))).url).shuffle(20, seed=0)
    first, state = await read(dataset, 10)
    broken.add(25)
    (error,), state = await read(dataset, 1, state=state)
    assert type(error) is ValueError
    broken.clear()
    assert sorted(first + (await read(dataset, state=state))[0]) == list(range(60))


@pytest.mark.parametrize("served", ["ordered", "sloppy"])
async def test_a_client_reads_on_over_restarts(serve, failed_attempts, served):
    async def slowly(x):
        await asyncio.sleep(0.004)
        return x

    service = await serve(SERVED[served]().map(slowly))
    async with ap.read_remote(service.url, reconnect_timeout=NEVER).open() as iterator:
        got = await outcomes(iterator, 10)
        await service.stop()
        reading = asyncio.create_task(outcomes(iterator))
        await until(lambda: reading.done() or failed_attempts)
        await service.start()
        await until(lambda: reading.done() or service.is_busy())
        await service.restart()
        assert sorted(got + await reading) == list(range(COUNT))


@pytest.mark.parametrize("then", ["cut", "garble", "stall"])
async def test_large_arrays_over_a_bad_network(serve, monkeypatch, one_run_per_frame, then):
    if then == "stall":
        monkeypatch.setattr(TIMING, "idle_timeout", 0.1)
    service = await serve(ap.range(12).map(lambda i: np.full(100_000, i)))
    async with Proxy(service, lambda: 3_000_000, then) as proxy:
        got = await ap.read_remote(proxy.url, reconnect_timeout=NEVER).to_list()
    np.testing.assert_array_equal(got, [np.full(100_000, i) for i in range(12)])
    assert proxy.connections > 2


async def test_neither_an_idle_source_nor_a_paused_consumer_times_out(serve, monkeypatch):
    monkeypatch.setattr(SETTINGS, "heartbeat", 0.02)
    monkeypatch.setattr(TIMING, "idle_timeout", 1.0)

    async def source():  # It cannot be saved, so any reconnection would be an error.
        yield 0
        await outlast_idle_timeout()
        for i in range(1, 40):
            yield i, np.zeros(1 << 16)

    async with ap.read_remote((await serve(ap.from_iterable(source))).url).open() as iterator:
        assert (await outcomes(iterator, 2))[1][0] == 1
        await outlast_idle_timeout()
        assert [i for i, _ in await outcomes(iterator)] == list(range(2, 40))


async def test_a_consumer_that_holds_the_loop_does_not_time_out(serve, monkeypatch):
    monkeypatch.setattr(TIMING, "idle_timeout", 0.6)
    gate = asyncio.Event()

    async def source():
        yield 0
        await gate.wait()
        yield 1

    async with ap.read_remote((await serve(ap.from_iterable(source))).url).prefetch(2).open() as iterator:
        await anext(iterator)
        await settle()  # The prefetch is now waiting for the server.
        time.sleep(0.8)
        gate.set()
        assert await outcomes(iterator) == [1]


async def test_a_dataset_that_cannot_be_saved_streams_and_says_so(serve, one_run_per_frame):
    arrived = asyncio.Semaphore(0)

    async def elements():
        for number in range(300):
            if number == 5:  # A cut before anything has arrived leaves nothing to continue, and is simply retried.
                await arrived.acquire()
            yield bytes(100)

    service = await serve(ap.from_iterable(lambda: elements()))
    async with ap.read_remote(service.url).open() as iterator:
        assert len(await outcomes(iterator, 5)) == 5
        arrived.release()
        with pytest.raises(ap.CheckpointError, match="read_remote.*on the server.*from_iterable.*replayable"):
            iterator.save()
        assert len(await outcomes(iterator)) == 295
    async with Proxy(service, lambda: 5000) as proxy, ap.read_remote(proxy.url).open() as iterator:
        assert len(await outcomes(iterator, 5)) == 5
        arrived.release()
        *got, error = await outcomes(iterator)
    assert type(error) is ConnectionError and "cannot be continued" in str(error) and "replayable" in str(error)
    assert set(got) == {bytes(100)} and proxy.connections == 1


async def test_a_server_that_stays_away_is_one_error_and_the_state_goes_on(serve):
    service = await serve(ap.count().map(lambda i: (i, bytes(1 << 18))))
    remote = ap.read_remote(service.url, reconnect_timeout=0.1).map(lambda pair: pair[0])
    async with remote.open() as iterator:
        got = [await anext(iterator)]
        await service.stop()
        with pytest.raises(ConnectionError, match="gave up.*reconnect_timeout"):
            async for element in iterator:
                got.append(element)
        state = iterator.save()
        assert await outcomes(iterator) == []
    await service.start()
    assert got + (await read(remote, 3, state=state))[0] == list(range(len(got) + 3))


async def test_a_break_that_was_read_past_keeps_its_place(serve, one_run_per_frame):
    service = await serve(ap.range(1000).map(lambda i: (i, bytes(1000))).with_options(max_run_length=1))
    budgets = itertools.chain([20_000], itertools.repeat(1 << 60))
    async with Proxy(service, budgets.__next__) as proxy:
        remote = ap.read_remote(proxy.url, reconnect_timeout=0).map(lambda pair: pair[0])
        remote = remote.ignore_errors(ConnectionError, on_error=lambda *_: None)
        dataset = remote.concatenate(ap.range(-40, 0)).shuffle(30, seed=0)
        first, state = await read(dataset, 5)
        whole = sorted(first + (await read(dataset, state=state))[0])
    assert whole == list(range(-40, len(whole) - 40)) and 40 < len(whole) < 60


async def test_an_address_that_never_answered_is_given_up_sooner(serve, monkeypatch):
    monkeypatch.setattr(TIMING, "first_contact", 0.05)
    service = await serve(ap.range(1))
    await service.stop()
    with pytest.raises(ConnectionError, match=f"{service.url}.*Check the address"):
        await ap.read_remote(service.url, reconnect_timeout=NEVER).to_list()


async def test_a_state_is_small_and_restoring_does_not_start_over(serve, one_run_per_frame):
    calls = itertools.count()
    service = await serve(ap.range(10**6).filter(lambda x: next(calls) >= 0).with_options(max_run_length=50))
    dataset = ap.read_remote(service.url).shuffle(100, seed=0)
    _, state = await read(dataset, 40_000)
    assert len(state) < 1000
    service = await serve(ap.range(10**6).filter(lambda x: seen.append(x) is None))
    seen = []
    await read(ap.read_remote(service.url).shuffle(100, seed=0), 1, state=state)
    assert seen[0] > 10_000


async def test_a_costly_state_still_resumes(serve, monkeypatch):
    monkeypatch.setattr(SETTINGS, "coalesce_above", 0)
    monkeypatch.setattr(SETTINGS, "offload_above", 0)
    dataset = ap.read_remote((await serve(SERVED["nested"]())).url).shuffle(9, seed=0)
    first, state = await read(dataset, 50)
    assert sorted(first + (await read(dataset, state=state))[0]) == list(range(COUNT))


async def test_files_resume_and_a_changed_one_is_noticed(serve, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("".join(f"{name}{i}\n" for i in range(50)))
    remote = ap.read_remote((await serve(ap.read_text(tmp_path / "*.txt"))).url)
    first, state = await read(remote, 60)
    assert first + (await read(remote, state=state))[0] == [f"{name}{i}" for name in "ab" for i in range(50)]
    (tmp_path / "b.txt").write_text("other\n")
    (error,), _ = await read(remote, state=state)
    assert type(error) is ap.CheckpointError and "b.txt" in str(error)


async def test_a_state_does_not_fit_another_pipeline_or_shard(serve):
    service = await serve(ap.range(50))
    _, state = await read(ap.read_remote(service.url, shard=(2, 0)), 3)
    with pytest.raises(ap.CheckpointError, match="shard"):
        ap.read_remote(service.url, shard=(2, 1)).open(state=state)
    (error,), _ = await read(ap.read_remote((await serve(ap.range(60))).url, shard=(2, 0)), state=state)
    assert type(error) is ap.CheckpointError and "stop was 50 and is now 60" in str(error)


async def test_with_another_key_a_deterministic_dataset_resumes_and_a_sloppy_one_is_refused(serve, monkeypatch):
    services = [await serve(SERVED[name]()) for name in ("unseeded", "sloppy")]
    deterministic, sloppy = (ap.read_remote(service.url).shuffle(5, seed=0) for service in services)
    first, state = await read(deterministic, 50)
    _, sloppy_state = await read(sloppy, 50)
    monkeypatch.setenv("ASYNCPIPE_SERVICE_KEY", "another")
    for service, name in zip(services, ("unseeded", "sloppy"), strict=True):
        service.datasets = {"data": SERVED[name]()}
        await service.restart()
    assert sorted(first + (await read(deterministic, state=state))[0]) == list(range(COUNT))
    (error,), _ = await read(sloppy, state=sloppy_state)
    assert type(error) is ap.CheckpointError and "ASYNCPIPE_SERVICE_KEY" in str(error)


async def test_a_service_can_serve_another(serve):
    inner = await serve(SERVED["sloppy"]())
    dataset = ap.read_remote((await serve(ap.read_remote(inner.url).shuffle(4))).url).shuffle(4)
    first, state = await read(dataset, 50)
    assert sorted(first + (await read(dataset, state=state))[0]) == list(range(COUNT))
