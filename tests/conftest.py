"""Fixtures that many folders share: the log, local files, and a web server and an S3 server on 127.0.0.1."""

import asyncio
import concurrent.futures
import gc
import itertools
import logging
import random
import types

import fsspec.asyn
import pytest

from asyncpipe._io.byte_reader import LocalFile
from asyncpipe._io.remote.retry import TIMING
from tests.support.http_server import Server, s3_options, wait_for_clients_to_close


@pytest.fixture(scope="module")
def _no_earlier_garbage():
    gc.collect()


@pytest.fixture
def caplog(_no_earlier_garbage, caplog):
    """The log, without the errors of futures that other modules left unread, which asyncio logs at their collection."""
    return caplog


@pytest.fixture
def write(tmp_path):
    """`write(data, name=None)` writes bytes, or a str as UTF-8, to a new file, and returns its path."""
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
    read = LocalFile.read
    rng = random.Random(0)

    def trickle(most):
        monkeypatch.setattr(LocalFile, "read", lambda file, count: read(file, min(count, rng.randint(1, most))))

    return trickle


@pytest.fixture(scope="session", autouse=True)
def _io_loop():
    """Starts fsspec's loop and its executor, which last as long as the process, so that no test seems to leak them."""
    # Without this, the virtual clock's plugin makes a default loop inside the first synchronous test.
    asyncio.set_event_loop(None)
    executor = concurrent.futures.ThreadPoolExecutor(1)
    executor.submit(int).result()  # The first call starts the executor's thread.
    fsspec.asyn.get_loop().set_default_executor(executor)


@pytest.fixture
def remote(monkeypatch):
    """Shortens the waits of remote storage. After the test, it checks that every client closes itself."""
    monkeypatch.setattr(TIMING, "backoff", TIMING.backoff._replace(first=0.001))
    monkeypatch.setattr(TIMING, "client_linger", 0.05)
    yield
    wait_for_clients_to_close()


@pytest.fixture
def retry_pauses(remote, monkeypatch):
    """A list of the pauses before the retries of remote storage, which are recorded and not waited for."""
    backoff = TIMING.backoff
    pauses = []

    def record(failures, *, at_least):
        pauses.append(backoff.pause(failures, at_least=at_least))
        return 0

    monkeypatch.setattr(TIMING, "backoff", types.SimpleNamespace(pause=record))
    return pauses


@pytest.fixture
def server(remote):
    server = Server()
    yield server
    server.close()


@pytest.fixture(scope="module")
def _loopback_only():
    """Keeps an S3 client from asking a cloud's metadata address for its credentials or its region."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULTS_MODE", "legacy")
        patch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "5")  # Even short listings then have several pages.
        patch.setattr(logging.getLogger("werkzeug"), "disabled", True)
        yield


@pytest.fixture(scope="module")
def bucket(_loopback_only):
    """An S3 server with the bucket "data". Gives `put(key, data)`, which returns the URL, and the storage options.

    `put.client` is a boto3 client of that server.
    """
    # These are imported late, because they are slow to import.
    import boto3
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


@pytest.fixture
def user_cache(tmp_path_factory, monkeypatch):
    """An empty folder in place of the user's cache folder, for child processes too."""
    folder = tmp_path_factory.mktemp("user-cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder
