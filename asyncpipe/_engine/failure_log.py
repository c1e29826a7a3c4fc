"""Keeps positions still when an element fails before a save and not after the restore, or the other way round."""

from typing import Any

from asyncpipe._checkpoint.replay_log import LogCursor
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe.errors import PipelineError


def earlier_failure() -> Failure:
    """Stands, in a replay, for a failure that was read past before the state was saved."""
    failure = Failure(PipelineError("this element failed before the state was saved"))
    failure.uncertain = True
    return failure


class FailureLog:
    """The replay log of a stage in which a failure changes the count or what follows, as in `filter` and `scan`.

    It logs the positions that failed. In a replay those fail again, and a failure anywhere else gives the restore up.
    It is used on the loop, and its schema is `POSITION_LOG`.
    """

    def __init__(self, context: Context, cursor: LogCursor | None) -> None:
        self._context = context
        self._log = context.replay_log(cursor)

    @property
    def cursor(self) -> LogCursor:
        return self._log.cursor

    def upcoming(self) -> int | None:
        """The next position that must fail again."""
        position: int | None = self._log.peek()
        return position

    def screen(self, start: int, run: list[Any]) -> list[Any]:
        """`run`, whose first position is `start`, as the stage must treat it. Screen each position once, in order."""
        if type(run) is not RunWithFailures and self._log.peek() is None:
            return run
        screened = RunWithFailures(run)
        for offset, element in enumerate(run):
            failed = type(element) is Failure
            if self._log.decide(start + offset, happens=failed):
                if self._context.replaying:
                    screened[offset] = earlier_failure()
                else:
                    element.uncertain = True
            elif failed:
                self._context.fail_if_replaying(element)
        return screened
