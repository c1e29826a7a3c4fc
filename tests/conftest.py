import asyncio
import concurrent.futures
import itertools
import logging
import random

import fsspec.asyn
import pytest

from asyncpipe._io.byte_reader import LocalFile
from asyncpipe._io.remote.client import open_client_count, run_on_io_loop
from asyncpipe._io.remote.retry import TIMING
from tests.support.helpers import until
from tests.support.http_server import Server, s3_options


@pytest.fixture
def write(tmp_path):
    """Writes bytes, or a str as UTF-8, to a new file."""
    numbers = itertools.count()

    def write(data, name=None):
        path = tmp_path / (name or f"file{next(numbers)}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return write


@pytest.fixture
def trickle(monkeypatch):
    """After `trickle(n)`, each read of a local file gives from 1 to `n` bytes, as a slow stream would."""
    read, rng = LocalFile.read, random.Random(0)

    def trickle(most):
        monkeypatch.setattr(LocalFile, "read", lambda file, count: read(file, min(count, rng.randint(1, most))))

    return trickle


@pytest.fixture
def server(remote):
    server = Server()
    yield server
    server.close()


@pytest.fixture(scope="session", autouse=True)
def _io_loop():
    """fsspec's loop and its executor last as long as the process. Started here, they are taken for no test's leak."""
    asyncio.set_event_loop(None)  # or the virtual clock's plugin makes a default loop inside the first plain test
    executor = concurrent.futures.ThreadPoolExecutor(1)
    executor.submit(int).result()
    fsspec.asyn.get_loop().set_default_executor(executor)


@pytest.fixture
def remote(monkeypatch):
    """Shortens the pauses between attempts, and ends by waiting until the clients have closed themselves."""
    monkeypatch.setattr(TIMING, "backoff", TIMING.backoff._replace(first=0.001))
    monkeypatch.setattr(TIMING, "client_linger", 0.05)
    yield

    async def settle():
        await until(lambda: open_client_count() == 0, 20)  # an iterator that was dropped ends its pass a moment later
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)

    run_on_io_loop(settle()).result(40)
    assert open_client_count() == 0


@pytest.fixture(scope="module")
def _loopback_only():
    """Without these, a client may ask a cloud's metadata address for credentials or its region."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULTS_MODE", "legacy")
        patch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "5")  # so that listings have pages
        patch.setattr(logging.getLogger("werkzeug"), "disabled", True)
        yield


@pytest.fixture(scope="module")
def bucket(_loopback_only):
    import boto3  # slow to import
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    moto.start()
    endpoint = "http://{}:{}".format(*moto.get_host_and_port())
    s3 = boto3.client("s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="a", aws_secret_access_key="b")
    s3.create_bucket(Bucket="data")

    def put(key, data):
        s3.put_object(Bucket="data", Key=key, Body=data)
        return f"s3://data/{key}"

    put.client = s3
    yield put, s3_options(endpoint)
    s3.close()
    moto.stop()
