"""`Dataset.write`: a job whose sink is the user's."""

import inspect
from typing import Any

from asyncpipe import _checks as checks
from asyncpipe._engine.node import Node, options_of
from asyncpipe._engine.runs import AnyRun, as_rows
from asyncpipe._engine.session import warn_user
from asyncpipe._sinks.job import Job, Written
from asyncpipe._sinks.summary import WriteSummary
from asyncpipe._util import clock

_METHODS = "write", "commit", "restore"
_BLOCKING_SECONDS = 0.1


async def write_to(root: Node, target: Any, commit_interval: Any) -> WriteSummary:
    if missing := [name for name in _METHODS if not callable(getattr(target, name, None))]:
        raise TypeError(
            f"sink must have write(elements), commit(state) and restore(), and {type(target).__name__} has no "
            f"{missing[0]}; to write files, use write_jsonl or one of its kin"
        )
    sink = _UserSink(target, checks.seconds("commit_interval", commit_interval, zero=True))
    sink.shares_loop = not options_of(root).background
    state = await sink.call("restore")
    job = Job(root, sink, None if state is None else checks.data("the result of the sink's restore()", state))
    sink.was_finished = job.is_done
    await job.run()
    return WriteSummary(job.position, 0, 0, 0)


class _UserSink:
    """A `Sink` that calls the user's object. Plain methods run on the loop, as a connection may be bound to it."""

    name = "write"
    takes_columns = False
    takes_failures = False

    def __init__(self, target: Any, commit_interval: float) -> None:
        self.commit_interval = commit_interval
        self.shares_loop = True  # Whether the pipeline stands still during a plain method.
        self.was_finished = False
        self._target = target
        self._has_uncommitted = False
        self._has_warned = False

    async def write(self, run: AnyRun, position: int) -> Written:
        count = len(run)
        await self.call("write", as_rows(run))
        self._has_uncommitted = True
        return Written(count)

    async def commit(self, state: bytes | None, *, is_last: bool = False, is_finished: bool = False) -> None:
        if self._has_uncommitted or not is_last or (is_finished and not self.was_finished):
            self._has_uncommitted = False
            await self.call("commit", state)

    async def call(self, method: str, *arguments: Any) -> Any:
        started = clock.stopwatch()
        result = getattr(self._target, method)(*arguments)
        seconds = clock.stopwatch() - started
        if seconds > _BLOCKING_SECONDS and self.shares_loop and not self._has_warned and method != "restore":
            self._has_warned = True
            warn_user(
                f"the sink's {method} held the event loop for {seconds * 1e3:.0f} ms; make it async, or give the "
                "pipeline a loop of its own with with_options(background=True)"
            )
        return await result if inspect.isawaitable(result) else result
