"""`write_jsonl` and its kin: their arguments, and the sink that keeps a job's files off the loop."""

import concurrent.futures
import math
from collections.abc import Callable
from typing import Any, TypeVar

from asyncpipe import _checks as checks
from asyncpipe._engine.node import Node, options_of
from asyncpipe._engine.runs import AnyRun
from asyncpipe._engine.session import Session
from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._io.paths import is_url
from asyncpipe._io.storage import Storage
from asyncpipe._sinks.formats.base import OutputFormat
from asyncpipe._sinks.job import Job, Written
from asyncpipe._sinks.output import Output, Settings
from asyncpipe._sinks.places import checked_path
from asyncpipe._sinks.summary import WriteSummary
from asyncpipe._util import threads

T = TypeVar("T")

_COMMIT_SECONDS = 0.75  # So that each commit is over within a second of the one before.


async def write_files(
    root: Node,
    format: OutputFormat,
    folder: Any,
    prefix: Any,
    max_file_bytes: Any,
    failures: Any,
    overwrite: Any,
    storage_options: Any,
) -> WriteSummary:
    settings = Settings(
        folder=checked_path("folder", checks.path("folder", folder)),
        prefix=_checked_prefix(prefix),
        format=format,
        max_file_bytes=checks.integer("max_file_bytes", max_file_bytes, 1),
        failures=None if failures is None else checked_path("failures", checks.path("failures", failures)),
        overwrite=checks.flag("overwrite", overwrite),
        storage_options=checks.storage_options(storage_options),
    )
    if settings.failures == settings.folder:
        raise ValueError("failures must be another folder than the output's, since its files have the same names")
    return await _FileSink(root, settings).run()


def _checked_prefix(prefix: Any) -> str:
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a str, not {type(prefix).__name__}")
    if not prefix or prefix.startswith((".", "_")) or not set(prefix).isdisjoint("/\\\0"):
        raise ValueError(f'prefix must be a name with no slash, and no "." or "_" at its start, not {prefix!r}')
    return prefix


class _FileSink:
    """A `Sink` that has an `Output` do everything on one thread. It serves one run of a job, on the caller's loop."""

    def __init__(self, root: Node, settings: Settings) -> None:
        self.name = settings.format.name
        self.commit_interval = math.inf if is_url(settings.folder) else _COMMIT_SECONDS
        self.takes_columns = settings.format.takes_columns
        self.takes_failures = settings.failures is not None
        self._root = root
        self._session = Session(options_of(root), 0, 0, {})  # It outlasts the pass's own.
        self._cancel_token = CancelToken()
        self._output = Output(root, settings, Storage(self._session, settings.storage_options, self._cancel_token))
        self._thread = threads.SerialThread()
        self._pending: concurrent.futures.Future[Any] | None = None

    async def run(self) -> WriteSummary:
        try:
            state = await self._call(self._output.open)
            if self._output.is_finished and state is None:
                await self.commit(state, is_last=True, is_finished=True)
            else:
                await Job(self._root, self, state).run()
        finally:
            await self._close()
        self._session.issue_warnings()
        return self._output.summary

    async def write(self, run: AnyRun, position: int) -> Written:
        written = await self._call(self._output.write, run, position)
        self._session.issue_warnings()  # Not only at the end, which may be days away.
        return written

    async def commit(self, state: bytes | None, *, is_last: bool = False, is_finished: bool = False) -> None:
        await self._call(self._output.commit, state, is_last, is_finished)

    async def _call(self, method: Callable[..., T], *arguments: Any) -> T:
        future = self._thread.submit(method, *arguments)
        self._pending = future
        await threads.finished(future)
        self._pending = None
        return future.result()

    async def _close(self) -> None:
        is_interrupted = self._pending is not None
        self._pending = None
        closing = self._thread.submit(self._output.close)
        closing.add_done_callback(lambda _: self._session.end())
        del self._thread
        try:
            if not is_interrupted:
                await threads.finished(closing)
        finally:  # A call that outlasts this wait goes on by itself, and the prefix stays taken until it has ended.
            self._cancel_token.set()
            await threads.finished(closing, self._session.options.close_timeout)
