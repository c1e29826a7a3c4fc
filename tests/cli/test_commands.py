"""`asyncpipe serve`, and Ctrl-C in `asyncpipe profile`. The tests of the reports cover what that prints."""

import asyncio
import contextlib
import json
import signal
import socket
import sys

import pytest

import asyncpipe as ap
from asyncpipe.cli import main
from tests.service.harness import NEVER, fetch, outcomes

MODULE = """
import asyncio, random, sys
import asyncpipe as ap
from asyncpipe._util import clock

clock.stopwatch = lambda: 0.0  # Or a stall of the machine would bring a warning that the loop was held.

async def slow(x):
    await asyncio.sleep(random.random() / 100)
    return x, bytes(200_000)

numbers = ap.range(200).map(slow, 8, sloppy=True).with_options(close_timeout=3600)

def letters():
    return ap.from_items("abc")

async def stall_at_three(x):
    if x == 3:
        print("stalled", file=sys.stderr, flush=True)
        await asyncio.Event().wait()
    return x

def stalling():
    return ap.count().map(stall_at_three).with_options(max_run_length=1, close_timeout=3600)
"""

# `python -m asyncpipe`, with SIGINT as in a terminal. A shell starts background jobs with that signal ignored, and
# children inherit this.
LAUNCHER = """
import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("asyncpipe", run_name="__main__")
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("ASYNCPIPE_SERVICE_KEY", raising=False)
    monkeypatch.delenv("ASYNCPIPE_TOKEN", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    path = tmp_path / "served_by_command.py"
    path.write_text(MODULE)
    yield path
    sys.modules.pop(path.stem, None)


@contextlib.asynccontextmanager
async def command(*arguments):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", LAUNCHER, *arguments, stdout=pipe, stderr=pipe)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


@contextlib.asynccontextmanager
async def server(*arguments):
    """The process of `asyncpipe serve`, once it listens, and its status page's URL."""
    async with command("serve", *arguments) as process:
        yield process, (await process.stdout.readline()).decode().split()[-1]


async def test_a_client_outlives_a_killed_server_and_signals_end_it_cleanly(module, monkeypatch):
    monkeypatch.setenv("ASYNCPIPE_TOKEN", "sesame")
    targets = [f"{module}:numbers", f"abc={module}:letters"]
    async with server(*targets, "--port", "0") as (first, base):
        assert base.startswith("http://127.0.0.1:")
        assert (await fetch(base))[0] == 401
        assert await ap.read_remote(f"{base}datasets/abc", token="sesame").to_list() == ["a", "b", "c"]
        remote = ap.read_remote(f"{base}datasets/numbers", token="sesame", reconnect_timeout=NEVER)
        async with remote.map(lambda pair: pair[0]).open() as iterator:
            got = await outcomes(iterator, 20)
            first.kill()
            await first.wait()
            for number in (signal.SIGINT, signal.SIGTERM):
                async with server(*targets, "--port", base.rstrip("/").rpartition(":")[2]) as (later, _):
                    got += await outcomes(iterator, 70 if number == signal.SIGINT else None)
                    later.send_signal(number)
                    output, errors = await later.communicate()
                    assert (later.returncode, errors) == (0, b"")
                    assert b"/datasets/abc" in output and b"sesame" not in output
    assert sorted(got) == list(range(200))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["{}:numbers", "{}:numbers"], "two datasets are called 'numbers'"),
        (["{}:number"], "its datasets are: numbers"),
        (["a/b={}:numbers"], "cannot be one part"),
        (["{}:numbers", "--max-streams", "0"], "max_streams must be at least 1"),
        (["{}:numbers", "--port", "70000"], "--port must be"),
        (["{}:numbers", "--token", ""], "token must not be empty"),
    ],
)
def test_mistakes_are_explained(module, capsys, arguments, reason):
    with pytest.raises(SystemExit) as exit:
        main(["serve", *(argument.format(module) for argument in arguments)])
    assert exit.value.code == 2 and reason in capsys.readouterr().err


def test_a_port_in_use_is_explained(module, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", f"{module}:numbers", "--port", str(taken.getsockname()[1])]) == 1
    assert "choose another --port" in capsys.readouterr().err


async def test_ctrl_c_ends_a_profile_early_with_its_report(module):
    async with command("profile", f"{module}:stalling", "--seconds", str(NEVER), "--json") as process:
        assert await process.stderr.readline() == b"stalled\n"
        process.send_signal(signal.SIGINT)
        output, errors = await process.communicate()
    assert (process.returncode, errors) == (0, b"")
    assert json.loads(output)["elements"] == 3
