"""`asyncpipe serve`. It imports aiohttp only when it runs, so that the other commands work without that extra."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import ipaddress
import os
import signal
import sys
from typing import TYPE_CHECKING

from asyncpipe.cli.targets import UsageError, load_dataset

if TYPE_CHECKING:
    from aiohttp.web import Application

SUMMARY = "Serve datasets over HTTP, for read_remote, with a status page and metrics."

_TOKEN_VARIABLE = "ASYNCPIPE_TOKEN"
_MAX_PORT = 65535
_BACKLOG = 1024  # All the ranks of a job may connect at the same moment.
_SHUTDOWN_SECONDS = 5.0  # With the default `close_timeout`, a pass closes sooner.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "targets",
        nargs="+",
        metavar="MODULE:DATASET",
        help="a dataset, or a function that returns one; served as /datasets/DATASET, or NAME=MODULE:DATASET",
    )
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8080, help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--token", help=f"ask every client for it; ${_TOKEN_VARIABLE} keeps it out of process lists")
    parser.add_argument("--max-streams", type=int, default=64, metavar="N", help="at once (default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    if not 0 <= arguments.port <= _MAX_PORT:
        raise UsageError(f"--port must be from 0 to {_MAX_PORT}, not {arguments.port}")
    try:
        from asyncpipe.service import make_app
    except ModuleNotFoundError as error:
        raise UsageError(str(error)) from None
    datasets = {name: load_dataset(target) for name, target in _targets_by_name(arguments.targets).items()}
    token = os.environ.get(_TOKEN_VARIABLE) if arguments.token is None else arguments.token
    try:
        app = make_app(datasets, token=token, max_streams=arguments.max_streams)
    except ValueError as error:
        raise UsageError(str(error)) from None
    with contextlib.suppress(KeyboardInterrupt):
        return asyncio.run(_serve(app, list(datasets), arguments.host, arguments.port, has_token=token is not None))
    return 0


def _targets_by_name(words: list[str]) -> dict[str, str]:
    """Each word is `NAME=MODULE:DATASET`, or `MODULE:DATASET`, which is named after its dataset."""
    targets: dict[str, str] = {}
    for word in words:
        if "=" in word:
            name, _, target = word.partition("=")
        else:
            _, _, name = word.rpartition(":")
            target = word
        if name in targets:
            raise UsageError(f"two datasets are called {name!r}; give one another name, as in NAME={target}")
        targets[name] = target
    return targets


async def _serve(app: Application, names: list[str], host: str, port: int, *, has_token: bool) -> int:
    """Serve until SIGINT or SIGTERM comes, and return the exit status."""
    from aiohttp import web

    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        with contextlib.suppress(NotImplementedError):  # On Windows, Ctrl-C cancels this task instead.
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    runner = web.AppRunner(app, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
        except OSError as error:
            reason = error.strerror or error
            print(f"asyncpipe serve: cannot listen: {reason}; choose another --port or --host", file=sys.stderr)
            return 1
        address, bound_port = runner.addresses[0][:2]
        if not has_token and not ipaddress.ip_address(address).is_loopback:
            print(f"asyncpipe serve: anyone who can reach this port can read; set {_TOKEN_VARIABLE}", file=sys.stderr)
        _print_urls(address, bound_port, names)
        await stopped.wait()
        return 0
    finally:
        await runner.cleanup()


def _print_urls(address: str, port: int, names: list[str]) -> None:
    base = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
    lines = [f"Status page: {base}/", *(f"Serving {base}/datasets/{name}" for name in names)]
    print("\n".join(lines), flush=True)  # A program that has started us may be waiting to read the port.
