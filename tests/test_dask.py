"""`map` and `interleave` on a local Dask cluster."""

import asyncio
import gc
import os
import signal
import time

import pytest

import asyncpipe as ap
from asyncpipe.dask import DaskExecutor
from tests.support.helpers import until
from tests.support.processes import first_time, kinds, outcomes, wait_until

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")

pytestmark = pytest.mark.keeps_resources

LOOPBACK = {
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "scheduler_port": 0,
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
    "worker_dashboard_address": None,
}


@pytest.fixture(scope="module")
def client():
    # By default, a cluster closes a nanny for good if that has no worker 15 seconds after one's death.
    # Where workers start slowly, as on a busy machine, a test would then wait for one forever.
    settings = {"distributed.scheduler.allowed-failures": 1, "distributed.deploy.lost-worker-timeout": "1h"}
    with (
        dask.config.set(settings),
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **LOOPBACK) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def executor(client):
    client.wait_for_workers(2)
    with DaskExecutor(client) as executor:
        yield executor


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_map_keeps_order_and_errors_and_sends_chunks(client, executor):
    class Own(Exception):
        pass

    def call(x):
        if x in (5, 4000):
            raise Own if x == 5 else StopIteration
        return x, distributed.get_worker().get_current_task()

    found = outcomes(ap.range(5000).map(call, executor=executor))
    assert (type(found.pop(4000)), type(found.pop(5))) == (RuntimeError, Own)
    values, tasks = zip(*found, strict=True)
    assert list(values) == [x for x in range(5000) if x not in (5, 4000)]
    assert len(set(tasks)) < 250
    assert executor.submit(pow, 2, exp=3).result() == 8


def test_states_move_between_the_cluster_and_this_process(executor):
    def build(executor):
        def inner(x):
            return ap.range(20).shuffle(5, seed=0).random_map(lambda i, rng: (x, i, rng.random()), seed=1)

        return ap.range(3).interleave(inner, 2, executor=executor).map(str, executor=executor)

    whole = outcomes(build(None))
    for first, second in ((executor, None), (None, executor)):
        with build(first).open(epoch=0) as iterator:
            before = [next(iterator) for _ in range(25)]
            state = iterator.save()
        assert before + outcomes(build(second), state=state) == whole


def test_an_input_stays_on_one_worker(executor):
    def inner(x):
        return ((x, os.getpid()) for _ in range(12))

    input_and_pid = set(ap.range(3).interleave(inner, 3, buffer_output_elements=2, executor=executor))
    assert len(input_and_pid) == 3 and os.getpid() not in dict(input_and_pid).values()


@pytest.mark.parametrize("kind", ["ours", "with other workers allowed", "the client's"])
def test_an_input_whose_worker_is_only_busy_is_not_lost(client, executor, kind):
    def inner(x):
        return ap.from_iterable(lambda: ((x, at) for at in range(8)))  # it cannot be started again

    if kind != "ours":
        anywhere = {"workers": list(client.nthreads()), "allow_other_workers": True}
        executor = client.get_executor(pure=False) if kind == "the client's" else DaskExecutor(client, **anywhere)
    found = []
    others = []  # tasks that keep one worker busy
    for element in ap.range(2).interleave(inner, 2, executor=executor, buffer_output_elements=1):
        found.append(element)
        if len(found) == 4:
            worker = min(client.nthreads())
            others = [client.submit(time.sleep, 0.6, workers=[worker], pure=False, priority=1) for _ in range(3)]
    client.gather(others)
    assert found == [(x, at) for at in range(8) for x in range(2)]


def test_a_timeout(executor, tmp_path):
    def call(x):
        if x == 1:
            wait_until((tmp_path / "released").exists)
        return x

    try:  # A worker's clock cannot be replaced, so the timeout must outlast a stall of the quick calls.
        assert kinds(outcomes(ap.range(3).map(call, executor=executor, timeout=3))) == [0, TimeoutError, 2]
    finally:
        (tmp_path / "released").touch()


def test_the_clients_own_executor_works_too(client):
    with client.get_executor() as executor:
        assert list(ap.range(6).map(lambda x: x % 2, executor=executor)) == [0, 1] * 3


def test_map_survives_the_loss_of_a_worker(executor, tmp_path):
    dataset = ap.range(300).map(lambda x: die() if x == 200 and first_time(tmp_path / "x") else x, executor=executor)
    assert list(dataset) == list(range(300))


def test_interleave_survives_the_loss_of_a_worker(executor, tmp_path):
    def inner(x):
        return ap.range(100 * x, 100 * x + 40).map(lambda i: die() if i == 30 and first_time(tmp_path / "x") else i)

    found = list(ap.range(2).interleave(inner, 2, executor=executor))
    assert (tmp_path / "x").exists()
    assert found == list(ap.range(2).interleave(inner, 2))


def test_bad_clients_and_shutting_down(client):
    with pytest.raises(TypeError, match="distributed.Client"):
        DaskExecutor("tcp://127.0.0.1:8786")
    with pytest.raises(TypeError, match="key"):
        DaskExecutor(client, key="mine")
    with DaskExecutor(client) as executor:
        pass
    with pytest.raises(ap.WorkerError, match="shut down"):
        list(ap.range(3).map(abs, executor=executor))
    assert client.submit(int).result() == 0


def test_closing_the_client_in_mid_pass_is_an_error(client):
    with distributed.Client(client.scheduler.address, set_as_default=False) as other:
        iterator = iter(ap.count().map(lambda x: time.sleep(0.01), executor=DaskExecutor(other)))
        next(iterator)
    with pytest.raises(ap.WorkerError):
        list(iterator)


def test_cancelling_a_task_leaves_the_clients_other_fetches_alone(client):
    """A client asks for all the results that are wanted at one moment in one request, which none may cancel."""

    async def main():
        async with distributed.Client(client.scheduler.address, asynchronous=True, set_as_default=False) as other:
            request_is_due, send = asyncio.Event(), asyncio.Event()
            gather_remote = other._gather_remote

            async def held_back(*args):
                request_is_due.set()
                await send.wait()
                return await gather_remote(*args)

            other._gather_remote = held_back
            abandoned = DaskExecutor(other).submit(int)
            await request_is_due.wait()
            assert abandoned.cancel()
            await until(lambda: not other.futures)  # The executor has then released its task.
            send.set()
            return await other.submit(pow, 2, 3)

    assert asyncio.run(main()) == 8


def test_a_pass_that_is_closed_leaves_no_task_and_logs_no_error(client, tmp_path):
    """This watches one new loop and not the log, since Dask leaves unread timeouts on the loops of closed clients."""

    def call(x):
        if x:
            (tmp_path / "started").touch()
            wait_until((tmp_path / "released").exists)

    async def main():
        errors = []
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: errors.append(context))
        async with distributed.Client(client.scheduler.address, asynchronous=True, set_as_default=False) as other:
            try:
                async with ap.count().map(call, executor=DaskExecutor(other)).open() as iterator:
                    await anext(iterator)
                    await until((tmp_path / "started").exists)
                await until(lambda: not other.futures)
            finally:
                (tmp_path / "released").touch()
            assert await other.submit(int) == 0
            gc.collect()  # A task's error that nobody has read is reported when the task is collected.
            assert errors == []

    asyncio.run(main())


def test_an_asynchronous_client(client):
    async def main():
        async with distributed.Client(client.scheduler.address, asynchronous=True, set_as_default=False) as other:
            return await ap.range(50).map(lambda x: -x, executor=DaskExecutor(other)).to_list()

    assert asyncio.run(main()) == [-x for x in range(50)]
