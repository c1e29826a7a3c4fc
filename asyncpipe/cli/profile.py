"""Run a dataset for a while, and say what limits its speed."""

import argparse
import asyncio
import contextlib
import json
import math
import sys
from pathlib import Path
from typing import Any

from asyncpipe._report.report import Report
from asyncpipe._util.units import printable
from asyncpipe.cli.targets import load
from asyncpipe.dataset import Dataset

_PATIENCE = 100  # failures in a row, after which there is nothing to measure


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="MODULE:DATASET", help="a dataset, or a function that returns one, as in train:batches")
    add("--seconds", type=_seconds, default=5.0, help="how long to run, unless the data ends first (default: 5)")
    add("--step", type=_seconds, metavar="SECONDS", help="wait this long after each element, as a training step would")
    add("--html", type=_output, metavar="FILE", help="also write the report as a web page")
    add(
        "--json",
        type=_output,
        metavar="FILE",
        nargs="?",
        const="-",
        help="write it as JSON; with no FILE, print only that",
    )
    add("--trace", type=_output, metavar="FILE", help="also write a trace that Perfetto opens")


def run(arguments: argparse.Namespace) -> int:
    errors: list[Exception] = []
    reports: list[Report] = []
    # What the user's code prints must not end up inside JSON.
    with contextlib.redirect_stdout(sys.stderr if arguments.json == "-" else sys.stdout):
        dataset = load(arguments.target)
        if arguments.trace:
            dataset = dataset.with_options(trace=arguments.trace)
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(_read(dataset, arguments.seconds, arguments.step, reports, errors))
    if not reports:
        return 130
    (report,) = reports
    as_json = json.dumps(report.to_dict(), indent=1)
    print(as_json if arguments.json == "-" else _encodable(str(report)))
    for path, text in ((arguments.html, report.to_html()), (arguments.json, as_json + "\n")):
        if path not in (None, "-"):
            try:
                Path(path).write_text(text, encoding="utf-8")
            except OSError as error:
                print(f"asyncpipe profile: cannot write {path}: {error.strerror}", file=sys.stderr)
                return 1
    if errors:
        lines = [f"{type(errors[0]).__name__}: {errors[0]}", *getattr(errors[0], "__notes__", [])]
        print("asyncpipe profile: reading failed, first with", *map(printable, lines), sep="\n  ", file=sys.stderr)
    return 1 if errors else 0


async def _read(
    dataset: Dataset[Any], seconds: float, step: float | None, reports: list[Report], errors: list[Exception]
) -> None:
    """Adds the report to `reports`, also after Ctrl-C, and the first error to `errors`."""
    async with dataset.open() as it:
        failures = 0
        try:
            with contextlib.suppress(TimeoutError, StopAsyncIteration):
                async with asyncio.timeout(seconds):
                    while failures < _PATIENCE:
                        try:
                            await anext(it)
                            failures = 0
                        except StopAsyncIteration:
                            raise
                        except Exception as error:
                            errors[:], failures = errors or [error], failures + 1
                        if step:
                            await asyncio.sleep(step)
        finally:
            reports.append(it.explain())  # before closing empties the buffers


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _output(text: str) -> str:
    """Refused now, rather than after the run."""
    path = Path(text).expanduser()
    if text != "-" and (path.is_dir() or not path.parent.is_dir()):
        why = "is a folder" if path.is_dir() else "is in a folder that does not exist"
        raise argparse.ArgumentTypeError(f"{text!r} {why}; give the name of a file to write")
    return str(path)
