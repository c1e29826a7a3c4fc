"""`asyncpipe index`: builds the indexes of a dataset's readers, or of some files, ahead of a job."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from asyncpipe import readers
from asyncpipe._engine.node import options_of
from asyncpipe._engine.session import Session
from asyncpipe._io.paths import redact
from asyncpipe._util.units import show_bytes
from asyncpipe.cli.targets import UsageError, load_dataset
from asyncpipe.dataset import Dataset
from asyncpipe.errors import PipelineError

SUMMARY = "Build the index of some files ahead of time, for a reader with index=."

_READERS: dict[str, Callable[..., Dataset[Any]]] = {
    "text": readers.read_text,
    "jsonl": readers.read_jsonl,
    "tfrecord": readers.read_tfrecord,
    "tar": readers.read_tar,
    "parquet": readers.read_parquet,
}
_FORMATS = {  # By suffix.
    **dict.fromkeys(["txt", "text", "log"], "text"),
    **dict.fromkeys(["jsonl", "ndjson", "json"], "jsonl"),
    **dict.fromkeys(["tfrecord", "tfrecords", "tfrec"], "tfrecord"),
    **dict.fromkeys(["tar", "tgz", "tzst", "tbz", "txz"], "tar"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
}
_DATASET = re.compile(r"[^*?{]+:[A-Za-z_][\w.]*")  # A URL has slashes after its colon, and so has a drive.
_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "targets",
        nargs="+",
        metavar="TARGET",
        help="paths, URLs or patterns, which are read with the reader's defaults; or MODULE:DATASET, for the readers "
        "with index= in a dataset, with the arguments that they have there",
    )
    parser.add_argument("--format", choices=_READERS, help="of the files; by default their suffix says")
    parser.add_argument("--index", metavar="FOLDER", help="as the reader's index=; by default the user's cache folder")
    parser.add_argument("--storage-options", type=_json, metavar="JSON", help="as the reader's storage_options=")


def run(arguments: argparse.Namespace) -> int:
    try:
        unreadable = sum(map(_build, _datasets(arguments)))
    except (OSError, ValueError, ImportError, PipelineError) as error:
        print(f"asyncpipe index: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("asyncpipe index: stopped; run it again to go on", file=sys.stderr)
        return _INTERRUPTED
    return 1 if unreadable else 0


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not JSON ({error})") from None


def _datasets(arguments: argparse.Namespace) -> list[Dataset[Any]]:
    targets: list[str] = arguments.targets
    if not all(_DATASET.fullmatch(target) and not os.path.exists(target) for target in targets):
        read = _READERS[arguments.format or _format_of(targets)]
        try:
            return [read(targets, index=arguments.index or True, storage_options=arguments.storage_options)]
        except TypeError as error:
            raise UsageError(str(error)) from None
    if arguments.format or arguments.index or arguments.storage_options:
        raise UsageError("--format, --index and --storage-options are for files; a dataset's readers have their own")
    return [load_dataset(target) for target in targets]


def _format_of(patterns: list[str]) -> str:
    formats = set(map(_last_format, patterns))
    if len(formats) > 1 or (format := formats.pop()) is None:
        raise UsageError("the names do not show one format for all the files; pass --format")
    return format


def _last_format(pattern: str) -> str | None:
    """That of the last telling suffix, so that `a.json.tar.gz` and `a.tfrecord-00001` are understood."""
    name = re.split(r"[/\\]", redact(pattern))[-1]
    suffixes = re.findall(r"\.([a-z]+)", name.lower())
    return next((_FORMATS[suffix] for suffix in reversed(suffixes) if suffix in _FORMATS), None)


def _build(dataset: Dataset[Any]) -> int:
    """Returns how many files could not be read to their ends."""
    from asyncpipe._sources.read_indexed import ReadIndexed

    sources = [node for node in dict.fromkeys(dataset._node.walk()) if isinstance(node, ReadIndexed)]
    if not sources:
        raise UsageError(f"{dataset!r} has no reader with index=; one inside a function is found only when that runs")
    session = Session(options_of(dataset._node), 0, 0, {})
    unreadable = 0
    try:
        for source in sources:
            catalog = source.open_catalog(session)
            size = show_bytes(sum(file.entry.size for file in catalog.files))
            files = f"{len(catalog.files):,} file{'s' * (len(catalog.files) != 1)}"
            print(f"{source.name}: {catalog.size:,} records in {files} ({size})")
            unreadable += sum(file.entry.error is not None for file in catalog.files)
            for file in catalog.files:
                for problem in filter(None, [file.entry.error, *file.entry.warnings]):
                    session.warn(file.name + problem)
    finally:
        session.end()
        for warning in session.warnings:
            print(f"asyncpipe index: {warning}", file=sys.stderr)
    return unreadable
