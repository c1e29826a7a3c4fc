"""The manual's recipes, with real servers on 127.0.0.1 and real kills."""

import contextlib
import glob
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time

import psycopg
import pytest
import redis

from tests.support.processes import ROOT

pytestmark = [pytest.mark.keeps_resources, pytest.mark.timeout(400)]

KILLS = 6


def program(name):
    path = os.pathsep.join([os.environ["PATH"], *glob.glob("/usr/lib/postgresql/*/bin")])
    if not (found := shutil.which(name, path=path)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed; see tests/install-databases")
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def running(command, stop=signal.SIGKILL, **options):
    """Gives a function that waits for a condition, and fails if the process ends first."""

    def wait_for(condition):
        while not condition():
            assert process.poll() is None, f"{command} has ended"
            time.sleep(0.01)

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as process:
        try:
            yield wait_for
        finally:
            process.send_signal(stop)


def succeeds(attempt, error):
    with contextlib.suppress(error):
        attempt()
        return True


@pytest.fixture
def postgres():
    """A URL, and a connection to it. The database has the manual's tables."""
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()  # It refuses to run as root.
    url = f"postgresql://test@127.0.0.1:{port}/postgres"
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        make = [program("initdb"), "--no-sync", "--auth=trust", "--encoding=UTF8", "--no-locale", "-U", "test", folder]
        subprocess.run(make, check=True, stdout=subprocess.DEVNULL, user=user, cwd=folder)
        serve = [program("postgres"), "-D", folder, "-h", "127.0.0.1", "-p", str(port), "-k", folder, "-F"]
        with running(serve, signal.SIGQUIT, user=user, cwd=folder) as wait_for:
            wait_for(lambda: succeeds(lambda: psycopg.connect(url).close(), psycopg.OperationalError))
            with psycopg.connect(url, autocommit=True) as db:
                db.execute(re.search("```sql(.*?)```", (ROOT / "docs" / "databases.md").read_text(), re.DOTALL)[1])
                yield url, db


@pytest.fixture
def redis_server(tmp_path):
    port = free_port()
    url = f"redis://127.0.0.1:{port}"
    serve = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with running(serve, cwd=tmp_path) as wait_for, redis.from_url(url, decode_responses=True) as client:
        wait_for(lambda: succeeds(client.ping, redis.ConnectionError))
        yield url, client


def recipe(*arguments):
    return [sys.executable, "-m", "tests.sinks.recipes", *arguments]


def results(db):
    return db.execute("select id, text from results order by id").fetchall()


def test_rows_that_leave_their_query_reach_another_table_exactly_once(postgres):
    url, db = postgres
    db.execute("insert into tasks select 3 * n, 'task ' || 3 * n from generate_series(1, 9000) n")
    for _ in range(KILLS):
        before = len(results(db))
        with running(recipe("tasks", url), cwd=ROOT) as wait_for:
            wait_for(lambda before=before: len(results(db)) > before)
            time.sleep(random.uniform(0, 0.6))
    db.execute("delete from tasks where done")
    assert 0 < len(results(db)) < 9000
    for _ in range(2):
        subprocess.run(recipe("tasks", url), cwd=ROOT, check=True)
        assert results(db) == [(n, f"TASK {n}") for n in range(3, 27_001, 3)]
    assert db.execute("select id from tasks where not done").fetchall() == []


def test_a_stream_is_acknowledged_only_after_the_commit_and_nothing_is_lost(postgres, redis_server):
    (postgres_url, db), (redis_url, client) = postgres, redis_server
    client.xgroup_create("events", "group", mkstream=True)
    sent = []

    def send(count):
        for number in range(len(sent) + 1, len(sent) + 1 + count):
            sent.append(client.xadd("events", {"id": number, "text": f"event {number}"}, id=f"{number}-0"))

    def acknowledged():
        """Their count. Each must have been committed before."""
        with client.pipeline() as both:
            (group,), pending = both.xinfo_groups("events").xpending_range("events", "group", "-", "+", 9999).execute()
        delivered = range(1, int(group["last-delivered-id"].partition("-")[0]) + 1)
        numbers = set(delivered) - {int(entry["message_id"].partition("-")[0]) for entry in pending}
        assert numbers <= {number for number, _ in results(db)}
        return len(numbers)

    command = recipe("stream", postgres_url, redis_url)
    left_pending = 0
    for _ in range(KILLS):
        send(600)
        before = acknowledged()
        with running(command, cwd=ROOT) as wait_for:
            wait_for(lambda before=before: acknowledged() > before)
            time.sleep(random.uniform(0, 0.3))
        left_pending += client.xpending("events", "group")["pending"]
    assert left_pending > 0
    with running(command, cwd=ROOT) as wait_for:
        wait_for(lambda: acknowledged() == len(sent))
        send(5)  # These come to a job that is waiting.
        wait_for(lambda: acknowledged() == len(sent))
    assert results(db) == [(n, f"EVENT {n}") for n in range(1, len(sent) + 1)]
