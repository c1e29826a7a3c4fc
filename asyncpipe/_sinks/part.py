"""A part of a job: the elements and the failures that will be published together, as one file each."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.runs import AnyRun, as_rows
from asyncpipe._sinks.drafts import Draft
from asyncpipe._sinks.formats.base import Block, OutputFormat, Unlike, Unwritable
from asyncpipe._sinks.formats.lines import JsonLinesOutput, failure_line
from asyncpipe._sinks.job import Written
from asyncpipe._sinks.journal import FAILURES, OUTPUT, Journal
from asyncpipe._sinks.record import Progress
from asyncpipe.errors import DataError

_FIRST_STEP = 16


class Part:
    """Encodes elements into its drafts and its journal, until one of its files would grow too large.

    An element is taken whole or not at all. Its methods block, and it belongs to the job's thread. The public fields
    are for reading.
    """

    def __init__(
        self,
        format: OutputFormat,
        path: Path,
        progress: Progress,
        journal: Journal | None,
        *,
        max_bytes: int,
        takes_failures: bool,
        is_settled: bool,
        warn: Callable[..., None],
    ) -> None:
        """The names of its drafts begin with `path`. It goes on from `progress`, which `journal` has led to.

        `warn` is `Session.warn`.
        """
        self.progress = progress
        self.is_full = False
        self._format = format
        self._formats = {OUTPUT: format, FAILURES: JsonLinesOutput(None)}
        self.drafts = {
            kind: Draft(Path(f"{path}-{kind}.draft"), each, syncs=journal is not None)
            for kind, each in self._formats.items()
        }
        self._journal = journal
        self._max_bytes = max_bytes
        self._takes_failures = takes_failures
        self._is_settled = is_settled
        self._warn = warn
        self._step = _FIRST_STEP  # How many elements to encode at once.

    @property
    def is_empty(self) -> bool:
        return not (self.progress.open_bytes or self.progress.open_failure_bytes)

    def restore(self) -> None:
        """Write the drafts again from the journal."""
        layout = self._format.resumed_layout(self.progress.layout)
        if self._journal is not None:
            for kind, data in self._journal.entries():
                self.drafts[kind].add(self._formats[kind].load(data, layout))
            self._journal.prepare()
        self.progress = replace(self.progress, layout=layout)

    def write(self, run: AnyRun, position: int) -> Written:
        done = 0
        while done < len(run) and not self.is_full:
            stop = self._end_of_step(run, done)
            if stop == done:
                assert isinstance(run, list)
                done += self._add_failure(run[done])
                continue
            try:
                done += self._add_elements(run[done:stop])
            except Unwritable as problem:
                name = self._format.name
                error = DataError(f"{name}: element {position + done} cannot be written: {problem}")
                if not self._takes_failures:
                    return Written(done, error)
                if isinstance(problem, Unlike):
                    self._warn(
                        f"{error}. Until then, all rows that differ from the first ones go to failures=", "unlike"
                    )
                (element,) = as_rows(run[done:stop])
                done += self._add_line(failure_line(error, name, position + done, element))
        return Written(done)

    def commit(self, state: bytes | None) -> None:
        """To the journal."""
        assert self._journal is not None
        self._journal.commit(replace(self.progress, state=state))

    def close(self) -> None:
        """Drop what has not been committed."""
        with contextlib.ExitStack() as closing:
            for draft in self.drafts.values():
                closing.callback(draft.drop)
            if self._journal is not None:
                closing.callback(self._journal.close)

    def _end_of_step(self, run: AnyRun, start: int) -> int:
        stop = min(len(run), start + self._step)
        if type(run) is RunWithFailures:
            return next((offset for offset in range(start, stop) if type(run[offset]) is Failure), stop)
        return stop

    def _add_elements(self, elements: AnyRun) -> int:
        """Take all or none. If several are refused, the next step is shorter, until the cause stands alone."""
        progress = self.progress
        count = len(elements)
        try:
            block = self._format.encode(elements, progress.layout, is_settled=self._is_settled)
        except Unwritable:
            if count == 1:
                raise
            self._step = count // 2
            return 0
        if progress.open_bytes + block.size + len(self._format.ending) > self._max_bytes:
            if count > 1:
                self._step = count // 2
                return 0
            if progress.open_bytes:
                self.is_full = True
                return 0
        self._add(OUTPUT, block)
        open_bytes = progress.open_bytes + max(block.size, 1)
        self.progress = replace(
            progress, elements=progress.elements + count, layout=block.layout, open_bytes=open_bytes
        )
        self._step = max(1, min(max(self._step, 2 * count), self._format.block_bytes * count // max(block.size, 1)))
        return count

    def _add_failure(self, failure: Failure) -> int:
        assert failure.error is not None
        count = self._add_line(failure_line(failure.error, *failure.place, failure.argument))
        if count:  # The error's traceback may hold the run, a cycle that would keep that in memory.
            failure.error = failure.argument = None
        return count

    def _add_line(self, line: bytes) -> int:
        progress = self.progress
        open_bytes = progress.open_failure_bytes + len(line)
        if progress.open_failure_bytes and open_bytes > self._max_bytes:
            self.is_full = True
            return 0
        self._add(FAILURES, Block(line, len(line)))
        self.progress = replace(progress, failures=progress.failures + 1, open_failure_bytes=open_bytes)
        return 1

    def _add(self, kind: int, block: Block) -> None:
        self.drafts[kind].add(block)
        if self._journal is not None:
            self._journal.add(kind, self._formats[kind].dump(block))
