"""`asyncpipe profile`."""

import argparse
import asyncio
import contextlib
import json
import math
import sys
from pathlib import Path
from typing import Any

from asyncpipe._report.report import Report
from asyncpipe._runtime.iterators import AsyncIterator
from asyncpipe._util.units import printable
from asyncpipe.cli.targets import load_dataset
from asyncpipe.dataset import Dataset

SUMMARY = "Run a dataset for a while, and say what limits its speed."

_STDOUT = "-"
_INTERRUPTED = 130  # The exit status that shells use for Ctrl-C.
_MAX_FAILURES = 100  # After so many in a row, there is nothing to measure.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="MODULE:DATASET", help="a dataset, or a function that returns one, as in train:batches")
    add("--seconds", type=_seconds, default=5.0, help="how long to run, unless the data ends first (default: 5)")
    add("--step", type=_seconds, metavar="SECONDS", help="wait this long after each element, as a training step would")
    add("--html", type=_output_path, metavar="FILE", help="also write the report as a web page")
    add(
        "--json",
        type=_output_path,
        metavar="FILE",
        nargs="?",
        const=_STDOUT,
        help="write it as JSON; with no FILE, print only that",
    )
    add("--trace", type=_output_path, metavar="FILE", help="also write a trace that Perfetto opens")


def run(arguments: argparse.Namespace) -> int:
    prints_json = arguments.json == _STDOUT
    measurement = _Measurement(arguments.seconds, arguments.step)
    # What the user's code prints must not end up inside the JSON.
    with contextlib.redirect_stdout(sys.stderr if prints_json else sys.stdout):
        dataset = load_dataset(arguments.target)
        if arguments.trace:
            dataset = dataset.with_options(trace=arguments.trace)
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(measurement.take(dataset))
    report = measurement.report
    if report is None:
        return _INTERRUPTED
    as_json = json.dumps(report.to_dict(), indent=1)
    print(as_json if prints_json else _encodable(str(report)))
    if not _write_file(arguments.html, report.to_html()) or not _write_file(arguments.json, as_json + "\n"):
        return 1
    if measurement.first_error is not None:
        _print_error(measurement.first_error)
        return 1
    return 0


class _Measurement:
    """Reads a dataset for a while, on the main thread's loop.

    The results are attributes and not return values, because Ctrl-C makes `asyncio.run` raise, and the user should
    still get the report on what was read until then.
    """

    def __init__(self, seconds: float, step: float | None) -> None:
        self.report: Report | None = None
        self.first_error: Exception | None = None
        self._seconds = seconds
        self._step = step

    async def take(self, dataset: Dataset[Any]) -> None:
        async with dataset.open() as iterator:
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._seconds):
                        await self._consume(iterator)
            finally:
                self.report = iterator.explain()  # Now, because closing empties the buffers.

    async def _consume(self, iterator: AsyncIterator[Any]) -> None:
        failures = 0  # In a row.
        while failures < _MAX_FAILURES:
            try:
                await anext(iterator)
            except StopAsyncIteration:
                return
            except Exception as error:
                failures += 1
                if self.first_error is None:
                    self.first_error = error
            else:
                failures = 0
            if self._step is not None:
                await asyncio.sleep(self._step)


def _write_file(path: str | None, text: str) -> bool:
    """Write `text` if `path` names a file. If that fails, say why and return False."""
    if path is None or path == _STDOUT:
        return True
    try:
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        print(f"asyncpipe profile: cannot write {path}: {error.strerror}", file=sys.stderr)
        return False
    return True


def _print_error(error: Exception) -> None:
    lines = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])]
    print("asyncpipe profile: reading failed, first with", *map(printable, lines), sep="\n  ", file=sys.stderr)


def _encodable(text: str) -> str:
    """`text` with an escape for each character that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _output_path(text: str) -> str:
    """Refuses a path that cannot be written now, so that the user does not learn of it only after the measurement."""
    path = Path(text).expanduser()
    if text != _STDOUT and (path.is_dir() or not path.parent.is_dir()):
        problem = "is a folder" if path.is_dir() else "is in a folder that does not exist"
        raise argparse.ArgumentTypeError(f"{text!r} {problem}; give the name of a file to write")
    return str(path)
