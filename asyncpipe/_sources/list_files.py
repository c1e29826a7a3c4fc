"""`list_files`: the paths that match some patterns."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_mismatch, state_of
from asyncpipe._checkpoint.schemas import Schema, log_of, optional
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import earlier_failure
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.node import FileSet, Node
from asyncpipe._engine.stage import Stage
from asyncpipe._formats.scan import DeferredSummary, is_summary
from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._io.storage import Storage, list_existing
from asyncpipe._util import threads

_LISTING_FAILED = True  # The one entry that the stage's log can have. It is part of the state format.


@dataclass(eq=False, repr=False)
class ListFiles(Node):
    """The immutable node of `list_files`. Every pass lists the files anew.

    The patterns are not among its `arguments`, so that a user may move the data between a save and a restore.
    """

    kind = "list_files"
    random_access = True

    patterns: tuple[str, ...]
    storage_options: Mapping[str, Any]

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _ListFilesStage(self, context, mark)

    def state_schema(self) -> Schema:
        """The summary of the listing, the log that says if listing fails, and whether that error has been given."""
        return optional(is_summary), log_of(_LISTING_FAILED), bool

    def file_sets(self) -> list[FileSet]:
        return [FileSet(self.patterns, self.storage_options)]

    def gives_paths(self) -> bool:
        return True


class _ListFilesStage(Stage):
    """Lists all the files on a thread when it is first read, and then gives their paths on the loop.

    A restore lists them again, and is refused unless they agree with the summary in the state.

    If listing fails, `pull` gives the error as the stage's only element. `skip`, `gather` and `size` raise it instead,
    since a shard that passed over that element would look like one that merely has no files.
    """

    def __init__(self, node: ListFiles, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        summary, cursor, failed = state_of(mark, (None, None, False))
        self._node = node
        self._summary = DeferredSummary(summary)
        self._log = context.replay_log(cursor)
        self._failed: bool = failed
        self._paths: list[str] | None = None
        self._cancel_token = CancelToken()
        self._listing: Future[list[str]] | None = None  # While a thread is at work on it.

    async def pull(self, n: int) -> list[Any]:
        if self._log.follow(_LISTING_FAILED):
            self._failed = True
            return RunWithFailures([earlier_failure()])
        try:
            paths = await self._all_paths()
        except (OSError, ValueError) as error:
            self._failed = True
            self._log.write(_LISTING_FAILED)
            failure = Failure(error.with_traceback(None), None, self.context.location(0))
            return RunWithFailures([failure.truncates(self.context.name)])
        return paths[self.position : self.position + n]

    def mark(self) -> Mark:
        return Mark(self.position, (self._summary, self._log.cursor, self._failed))

    def close(self) -> None:
        self._cancel_token.set()
        if self._listing is not None:
            self.context.wait_at_close(self._listing)

    async def skip(self, n: int) -> int | None:
        if self._log.peek() is not None:  # The next element is the logged failure, which only `pull` can give.
            return None
        return min(n, max(0, await self.size() - self.position))

    async def gather(self, positions: Sequence[int]) -> list[Any]:
        paths = await self._all_paths()
        return [paths[position] for position in positions if position < len(paths)]

    async def size(self) -> int:
        return len(await self._all_paths())

    async def _all_paths(self) -> list[str]:
        if self._failed:
            return []
        if self._paths is None:
            self._paths = await self._list_on_thread()
        return self._paths

    async def _list_on_thread(self) -> list[str]:
        storage = Storage(self.context.session, self._node.storage_options, self._cancel_token)
        self._listing = threads.submit(self._list, storage)
        await threads.finished(self._listing)
        try:
            return self._listing.result()
        except FileNotFoundError as error:
            if self._summary.value is None:
                raise
            raise state_mismatch(self.context.name, f"no file matches {error.filename!r} any more") from None
        except OSError as error:
            self.context.fail_if_replaying(Failure(error))
            raise
        finally:
            self._listing = None  # It holds the error, which will hold the consumer's frames once that has raised it.

    def _list(self, storage: Storage) -> list[str]:
        """This blocks, so it runs on a thread."""
        files = list_existing(self._node.patterns, storage)
        self._summary.confirm(self._node.name, files, storage.cancel_token)
        return [file.path for file in files]
