"""Serve datasets over HTTP, for read_remote, with a status page and metrics."""

import argparse
import asyncio
import contextlib
import ipaddress
import os
import signal
import sys
from typing import Any

from asyncpipe.cli.targets import TargetError, load

_TOKEN_VARIABLE = "ASYNCPIPE_TOKEN"
_SHUTDOWN_SECONDS = 5.0  # a pipeline takes less than this to close


def configure(parser: argparse.ArgumentParser) -> None:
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
    if not 0 <= arguments.port < 1 << 16:
        raise TargetError(f"--port must be from 0 to 65535, not {arguments.port}")
    try:
        from asyncpipe.service import make_app
    except ModuleNotFoundError as error:
        raise TargetError(str(error)) from None
    datasets = {name: load(target) for name, target in _named(arguments.targets).items()}
    token = os.environ.get(_TOKEN_VARIABLE) if arguments.token is None else arguments.token
    try:
        app = make_app(datasets, token=token, max_streams=arguments.max_streams)
    except ValueError as error:
        raise TargetError(str(error)) from None
    with contextlib.suppress(KeyboardInterrupt):
        return asyncio.run(_serve(app, list(datasets), arguments.host, arguments.port, token is not None))
    return 0


def _named(targets: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for given in targets:
        name, _, target = given.partition("=") if "=" in given else (given.rpartition(":")[2], "", given)
        if name in named:
            raise TargetError(f"two datasets are called {name!r}; give one another name, as in NAME={target}")
        named[name] = target
    return named


async def _serve(app: Any, names: list[str], host: str, port: int, guarded: bool) -> int:
    from aiohttp import web

    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        with contextlib.suppress(NotImplementedError):  # on Windows, Ctrl-C cancels this task instead
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    runner = web.AppRunner(app, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=1024).start()
        except OSError as error:
            reason = error.strerror or error
            print(f"asyncpipe serve: cannot listen: {reason}; choose another --port or --host", file=sys.stderr)
            return 1
        address, port = runner.addresses[0][:2]
        if not guarded and not ipaddress.ip_address(address).is_loopback:
            print(f"asyncpipe serve: anyone who can reach this port can read; set {_TOKEN_VARIABLE}", file=sys.stderr)
        base = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        print(f"Status page: {base}/", *(f"Serving {base}/datasets/{name}" for name in names), sep="\n", flush=True)
        await stopped.wait()
        return 0
    finally:
        await runner.cleanup()
