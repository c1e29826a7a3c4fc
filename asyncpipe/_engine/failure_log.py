"""Keeps positions still when an element fails in one run and not in the next."""

from typing import Any

from asyncpipe._checkpoint.marks import RestoreFailed
from asyncpipe._checkpoint.replay_log import LogCursor
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe.errors import PipelineError


def earlier_failure() -> Failure:
    """Takes the place, in a replay, of a failure that was read past before the state was saved."""
    failure = Failure(PipelineError("this element failed before the state was saved"))
    failure.uncertain = True
    return failure


class FailureLog:
    """Which positions failed, for a stage where a failure changes the count or what follows (`filter`, `scan`).

    In a replay the positions that failed before fail again, and any other failure is a `RestoreFailed`.
    """

    def __init__(self, context: Context, cursor: LogCursor | None) -> None:
        self._context = context
        self._tape = context.tape(cursor)

    @property
    def cursor(self) -> LogCursor:
        return self._tape.cursor

    def upcoming(self) -> int | None:
        """The next position that must fail again."""
        position: int | None = self._tape.peek()
        return position

    def screen(self, start: int, run: list[Any]) -> list[Any]:
        """`run`, whose first position is `start`, as the stage must treat it. Screen each position once, in order."""
        if type(run) is not RunWithFailures and self._tape.cursor.link is None:
            return run
        screened = RunWithFailures(run)
        for offset, element in enumerate(run):
            if self._tape.peek() == start + offset:
                self._tape.advance()
                screened[offset] = earlier_failure()
            elif type(element) is Failure:
                if self._context.replaying:
                    raise RestoreFailed(element.release())
                element.uncertain = True
                self._tape.write(start + offset)
        return screened
