"""`asyncpipe serve`, as a process of its own."""

import asyncio
import contextlib
import signal
import socket
import sys

import pytest

import asyncpipe as ap
from asyncpipe.cli import main
from tests.service.harness import fetch, outcomes

MODULE = """
import asyncio, random
import asyncpipe as ap

async def slow(x):
    await asyncio.sleep(random.random() / 100)
    return x, bytes(200_000)

numbers = ap.range(200).map(slow, 8, sloppy=True)

def letters():
    return ap.from_items("abc")
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (path := tmp_path / "served_by_command.py").write_text(MODULE)
    yield path
    sys.modules.pop(path.stem, None)


@contextlib.asynccontextmanager
async def command(*arguments):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "asyncpipe", "serve", *arguments, stdout=pipe, stderr=pipe
    )
    try:
        yield process, (await process.stdout.readline()).decode().split()[-1]
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def test_a_client_outlives_a_killed_server_and_signals_end_it_cleanly(module, monkeypatch):
    monkeypatch.setenv("ASYNCPIPE_TOKEN", "sesame")
    targets = [f"{module}:numbers", f"abc={module}:letters"]
    async with command(*targets, "--port", "0") as (first, base):
        assert base.startswith("http://127.0.0.1:")
        assert (await fetch(base))[0] == 401
        assert await ap.read_remote(f"{base}datasets/abc", token="sesame").to_list() == ["a", "b", "c"]
        remote = ap.read_remote(f"{base}datasets/numbers", token="sesame", reconnect_timeout=100)
        async with remote.map(lambda pair: pair[0]).open() as iterator:
            got = await outcomes(iterator, 20)
            first.kill()
            await first.wait()
            for number in (signal.SIGINT, signal.SIGTERM):
                async with command(*targets, "--port", base.rstrip("/").rpartition(":")[2]) as (later, _):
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
