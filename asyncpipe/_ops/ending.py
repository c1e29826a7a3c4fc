"""The end of a stage that may stop before its inputs do, such as `take_while` or a mixture."""

from asyncpipe._checkpoint.replay_log import LogCursor
from asyncpipe._checkpoint.schemas import POSITION_LOG
from asyncpipe._engine.context import Context

ENDING_SCHEMA = POSITION_LOG, bool  # Of `Ending.state`.


class Ending:
    """Whether a stage has ended, with a replay log of the position where it did. It is used on the loop.

    The stage finds its end by reading an input that it does not hand on. With the log, a replay stops at the same
    position without that read, so it never takes the inputs further than they went before the save.
    """

    def __init__(self, context: Context, state: tuple[LogCursor, bool] | None) -> None:
        cursor, reached = state or (None, False)
        self._log = context.replay_log(cursor)
        self._reached = reached

    @property
    def state(self) -> tuple[LogCursor, bool]:
        """Its part of the stage's mark."""
        return self._log.cursor, self._reached

    def allow(self, position: int, n: int) -> int:
        """How many of the `n` elements from `position` on may exist."""
        if self._log.follow(position):
            self._reached = True
        if self._reached:
            return 0
        end: int | None = self._log.peek()
        return n if end is None else min(n, end - position)

    def reach(self, position: int) -> None:
        """The stage has found that it has no element at `position`."""
        self._reached = True
        self._log.record(position)
