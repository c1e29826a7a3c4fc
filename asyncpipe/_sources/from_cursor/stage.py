"""The node and the stage of `from_cursor`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.acknowledging import Acknowledger
from asyncpipe._checkpoint.marks import Mark, UserValue, state_of
from asyncpipe._checkpoint.schemas import Schema
from asyncpipe._codec import codec
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import earlier_failure
from asyncpipe._engine.failures import Failure, RunWithFailures, Vanished, as_run
from asyncpipe._engine.node import Node
from asyncpipe._engine.stage import Stage
from asyncpipe._sources.from_cursor import log
from asyncpipe._sources.from_cursor.log import BROKE, ENDED, CursorState, LoggedRun
from asyncpipe._sources.from_cursor.query import Finder, Query
from asyncpipe._sources.from_iterable.feeds import is_truncated


@dataclass(eq=False, repr=False)
class FromCursor(Node):
    """The immutable node of `from_cursor`."""

    kind = "from_cursor"
    reads_iterable = True
    stops_itself = True

    fn: Callable[[Any], Any]
    on_commit: Callable[[Any], object] | None

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _FromCursorStage(self, context, mark)

    def state_schema(self) -> Schema:
        return log.SCHEMA

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def is_replayable(self) -> bool:
        return False


class _FromCursorStage(Stage):
    """Reads a query, and logs the cursors of what it gives. It runs on the loop.

    A replay follows the log. It has at most one query open: the one that finds logged elements is closed before the one
    for new elements begins.
    """

    def __init__(self, node: FromCursor, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        after, saved_log, self._has_broken = state_of(mark, (UserValue(None), None, False))
        self._fn = node.fn
        self._after = after.value  # The cursor of the last element.
        readers = [reader.info for reader in context.ancestors() if reader.parent is not None]
        self._logs_values = not (context.session.options.hides_elements or all(each.skips_by_count for each in readers))
        self._is_read_to_end = all(each.reads_to_end for each in readers)
        self._acknowledger: Acknowledger | None = None
        if node.on_commit is not None and context.session.acknowledgers is not None:
            if any(each.stores_elements for each in readers):  # It keeps marks to itself, so they cannot report.
                context.session.warn(f"{context.name}: on_commit is never called before a cache; leave the cache out")
            else:
                start = 0 if mark is None else mark.base, self._after
                chain = context, *context.ancestors()
                self._acknowledger = Acknowledger(node.on_commit, start, lambda: any(c.awaits_turn for c in chain))
                context.session.acknowledgers.members[self._acknowledger] = None
        self._log = context.replay_log(
            None if saved_log is None else log.prepare_restored(saved_log, self._acknowledger)
        )
        if self._acknowledger is not None and self._is_read_to_end and ENDED in self._log.cursor:
            cursors = [self._after, *log.logged_cursors(self._log.cursor)]
            self._acknowledger.end = self._acknowledger.start[0] + len(cursors) - 1, cursors[-1]
        self._query: Query | None = None
        self._finder: Finder | None = None

    @property
    def lazy(self) -> bool:
        return self.context.replaying

    async def pull(self, n: int) -> list[Any]:
        if self._has_broken:
            return []
        if (finder := self._finder) is not None:
            self._finder = None
            await finder.query.aclose()
        if self._query is None and self._after is None and self.position:
            return self._end()
        self._query = self._query or Query(self.context, self._fn, self._after)
        pairs = await self._query.take(n)
        if not pairs:
            return self._end()
        failure: Failure | None = pairs.pop().failure if is_truncated(pairs) else None
        run = [element for _, element in pairs]
        if pairs:
            cursors = [cursor for cursor, _ in pairs]
            values = list(map(log.encoded, run)) if self._logs_values else [None] * len(run)
            self._log.write((UserValue(cursors, self.context.name), values))
            self._after = cursors[-1]
        if failure is None:
            return run
        failure.location = self.context.location(self.position + len(run))
        self.context.fail_if_replaying(failure)
        self._log.write(BROKE)
        self._has_broken = True
        return RunWithFailures([*run, failure.truncates(self.context.name)])

    async def replay(self, n: int) -> list[Any]:
        entry = self._log.peek()
        if entry is None:
            return await self.pull(n)
        if entry == ENDED:  # Rows that have come since must not take the place of the end in a short batch.
            self.context.note_doubt()
            self._log.advance()
            return self._end(is_logged=True)
        if entry == BROKE:
            self._log.advance()
            self._has_broken = True
            return RunWithFailures([earlier_failure()])
        if self._finder is None and None in entry[1][:n]:
            cursors = list(log.logged_cursors(self._log.cursor))
            query = Query(self.context, self._fn, self._after)
            self._finder = Finder(query, self._after, cursors, self.position, self.context.session.options.allow_pickle)
        logged, values = self._follow_log(entry, n)
        places = enumerate(zip(logged.value, values, strict=True), self.position)
        return as_run([await self._find_again(position, cursor, value) for position, (cursor, value) in places])

    async def skip(self, n: int) -> int | None:
        entry = self._log.peek()
        if not self.context.replaying or type(entry) is not tuple:
            return None
        return len(self._follow_log(entry, n)[1])

    def mark(self) -> Mark:
        reached = self.position, self._after
        state = CursorState.of(reached, self._log.cursor, self._has_broken, self.context.name, self._acknowledger)
        return Mark(self.position, state)

    def begin_drain(self) -> None:
        if self._query is not None:
            self._query.begin_drain()

    def close(self) -> None:
        if self._acknowledger is not None:
            self._acknowledger.is_closed = True
        if self._query is not None:
            self._query.close()
        if self._finder is not None:
            self._finder.query.close()

    def _end(self, *, is_logged: bool = False) -> list[Any]:
        if not is_logged:
            self._log.write(ENDED)
        if self._acknowledger is not None and self._is_read_to_end:
            self._acknowledger.end = self.position, self._after
        return []

    def _follow_log(self, entry: LoggedRun, n: int) -> LoggedRun:
        """Move past up to `n` elements of the next entry, and return that part of it."""
        if len(entry[1]) > n:
            rest = log.cut_run(entry, n)
            entry = log.cut_run(entry, 0, n)
            self._log.split(entry, rest)
        self._log.advance()
        self._after = entry[0].value[-1]
        return entry

    async def _find_again(self, position: int, cursor: Any, value: bytes | None) -> Any:
        if value is not None:
            return codec.decode(value)
        assert self._finder is not None
        if pair := await self._finder.find(position):
            return pair[1]
        self.context.note_doubt()
        error = Vanished(
            f"the element with the cursor {cursor!r:.100} has left the source, and the restore needs it again; let "
            "rows leave only once on_commit has passed them, or give elements that a state can hold"
        )
        return Failure(error, None, self.context.location(position))
