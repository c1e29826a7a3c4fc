"""The end of a stage that may stop before its inputs do."""

from asyncpipe._checkpoint.replay_log import LogCursor
from asyncpipe._checkpoint.schemas import POSITION_LOG
from asyncpipe._engine.context import Context

ENDING_SCHEMA = POSITION_LOG, bool


class Ending:
    """Its position goes on a tape, so that a replay does not read the inputs further than the past did."""

    def __init__(self, context: Context, state: tuple[LogCursor, bool] | None) -> None:
        cursor, self.reached = state or (None, False)
        self._tape = context.replay_log(cursor)

    @property
    def state(self) -> tuple[LogCursor, bool]:
        return self._tape.cursor, self.reached

    def allow(self, position: int, n: int) -> int:
        """How many of the `n` elements from `position` on may exist."""
        end: int | None = self._tape.peek()
        if end == position:
            self.reach(position)
        return 0 if self.reached else n if end is None else min(n, end - position)

    def reach(self, position: int) -> None:
        self.reached = True
        if self._tape.peek() is None:
            self._tape.write(position)
        else:
            self._tape.advance()
