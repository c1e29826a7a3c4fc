"""A job: it reads a pass run by run, hands the runs to a sink, and has the sink commit them with the pass's state."""

import asyncio
import contextlib
import inspect
import math
from typing import Any, NamedTuple, Protocol

from asyncpipe._checkpoint.acknowledging import Acknowledger, Acknowledgers, Reached
from asyncpipe._checkpoint.envelope import unseal
from asyncpipe._checkpoint.marks import SaveOptions
from asyncpipe._checkpoint.signature import check_signature
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.node import Node
from asyncpipe._engine.pacing import MAX_COLUMN_RUN_LENGTH
from asyncpipe._engine.pipeline import ReadRequest
from asyncpipe._engine.runs import AnyRun, cut
from asyncpipe._engine.session import Session
from asyncpipe._runtime.consumer import Consumer
from asyncpipe._runtime.driver import PassSetup
from asyncpipe._runtime.iterators import RunIterator
from asyncpipe.errors import CheckpointError

_SHORTEST_REQUEST = 64  # Runs grow from this length for as long as the sink writes one well within its interval.
_GROWTH = 4


class Written(NamedTuple):
    """The immutable answer of a sink that was given a run. It needs a commit before it can take any more of that."""

    taken: int
    error: BaseException | None = None  # Why it will not take the next element at all.


class Sink(Protocol):
    """What a job asks of its target. It is called on the job's loop, one method at a time."""

    name: str
    commit_interval: float  # The most seconds between two commits, if there is something to commit.
    takes_columns: bool
    takes_failures: bool

    async def write(self, run: AnyRun, position: int) -> Written:
        """Take elements, of which the first has that position. If this raises, nothing more is committed."""

    async def commit(self, state: bytes | None, *, is_last: bool = False, is_finished: bool = False) -> None:
        """Store what it has taken, together with `state`, which is None if the pass cannot be saved.

        With `is_last` this run of the job is over, and with `is_finished` the job itself.
        """


class Job:
    """One run of a job. It is used on the caller's loop, and the sink is called in the caller's task.

    The state of each commit stands just after the last element that the sink has taken.
    """

    def __init__(self, root: Node, sink: Sink, state: bytes | None) -> None:
        """Raises `CheckpointError` unless `state` fits `root`. Nothing is read yet."""
        setup = PassSetup(takes_columns=sink.takes_columns, commits=True)
        self._consumer = Consumer(root, state, 0 if state is None else None, setup)
        self._runs = RunIterator(self._consumer)
        if state is not None:  # An iterator may go on under another shard, but then what it has written would not fit.
            contents = unseal(state)
            check_signature(contents[0] if isinstance(contents, list) else [], root)
        self._sink = sink
        self._longest = self.session.options.max_run_length or MAX_COLUMN_RUN_LENGTH
        self._runs.request = ReadRequest(min(_SHORTEST_REQUEST, self._longest))
        self._loop = asyncio.get_running_loop()
        self._committed_at = self._loop.time()
        self._has_uncommitted = False

    @property
    def session(self) -> Session:
        return self._consumer.session

    @property
    def position(self) -> int:
        return self._consumer.place().mark.position

    @property
    def is_done(self) -> bool:
        return self._consumer.done

    @property
    def _acknowledgers(self) -> Acknowledgers:
        assert self.session.acknowledgers is not None
        return self.session.acknowledgers

    async def run(self) -> None:
        """Write the rest of the pass. After an element's error or a cancellation, what came before is committed."""
        async with contextlib.aclosing(self._runs):
            if not self.is_done:
                await self._acknowledge({each: each.start for each in self._acknowledgers.members})
            while run := await self._next_run():
                await self._write(run)
                del run
            await self._commit(is_last=True)
        self.session.issue_warnings()

    async def _next_run(self) -> AnyRun:
        """It commits whenever that is due meanwhile. The run is empty at the end."""
        while True:
            due = self._committed_at + self._sink.commit_interval if self._has_uncommitted else math.inf
            if due <= self._loop.time():
                await self._commit()
                continue
            timeout = asyncio.timeout_at(None if due == math.inf else due)
            try:
                async with timeout:
                    return (await anext(self._runs)).elements
            except StopAsyncIteration:
                return []
            except asyncio.CancelledError:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self.session.options.close_timeout):
                        await self._stop()
                raise
            except Exception as error:
                if not (isinstance(error, TimeoutError) and timeout.expired()):
                    await self._stop()
                    raise
            await self._commit()

    async def _write(self, run: AnyRun) -> None:
        started = self._loop.time()
        if self._longest > 1:
            self._consumer.ask_ahead(self._runs.request)
        first = self.position - len(run)
        done = 0
        while done < len(run):
            stop = self._end_of_stretch(run, done)
            if stop == done:
                assert isinstance(run, list)
                count, error = (1, None) if run[done].is_gap else (0, run[done].release())
            else:
                count, error = await self._sink.write(self._stretch(run, done, stop), first + done)
            done += count
            self._has_uncommitted |= count > 0
            if error is not None:
                await self._stop(len(run) - done)
                raise error
            if done < stop:
                await self._commit(len(run) - done)
        self._adapt_request(len(run), self._loop.time() - started)

    def _end_of_stretch(self, run: AnyRun, start: int) -> int:
        """The offset of the next failure that the sink is not to get."""
        if type(run) is RunWithFailures:
            for offset in range(start, len(run)):
                if type(run[offset]) is Failure and not self._is_for_sink(run[offset]):
                    return offset
        return len(run)

    def _stretch(self, run: AnyRun, start: int, stop: int) -> AnyRun:
        return cut(run, start, stop) if self._sink.takes_failures else run[start:stop]

    def _is_for_sink(self, failure: Failure) -> bool:
        has_lost_more = failure.truncation or failure.masked_truncation
        if not self._sink.takes_failures or has_lost_more or failure.is_gap or not isinstance(failure.error, Exception):
            return False
        if failure.covers > 1:
            self.session.warn(
                f"{self._sink.name} wrote one failure for {failure.covers} elements that failed together, and it names "
                "only one input; to keep them apart, use map_batches in the place of batch, map and unbatch",
                "failed together",
            )
        return True

    def _adapt_request(self, length: int, seconds: float) -> None:
        wanted = self._runs.request.length
        budget = min(self._sink.commit_interval, 1.0) / 2
        if seconds > budget:
            wanted = max(length // 2, _SHORTEST_REQUEST)
        elif seconds * _GROWTH < budget:
            wanted = max(wanted, _GROWTH * length)
        self._runs.request = ReadRequest(min(wanted, self._longest))

    async def _stop(self, left: int = 0) -> None:
        """The run is about to end early."""
        await self._commit(left, is_last=True)
        self.session.issue_warnings()

    async def _commit(self, left: int = 0, *, is_last: bool = False) -> None:
        """Commit all but the last `left` elements of the present run."""
        self._committed_at = self._loop.time()
        place = self._consumer.place_in_run(left)
        attempt = self._acknowledgers
        acknowledgers = attempt.members if place.done or place.mark.position > attempt.opened_at else {}
        begun = [each for each in list(acknowledgers) if not each.is_early()]
        ends = {each: each.end for each in begun if each.end is not None}
        closed = [each for each in begun if each.is_closed]
        saving = SaveOptions(allow_pickle=self.session.options.allow_pickle)
        try:
            state = place.dump(saving)
        except CheckpointError as error:
            state = None
            self.session.warn(
                f"{self._sink.name}: if this job is interrupted, it cannot be continued: {error}", "cannot be continued"
            )
        await self._sink.commit(state, is_last=is_last, is_finished=place.done)
        self._has_uncommitted = False
        if state is not None:
            marked: dict[Any, Reached] = saving.cursors
            await self._acknowledge(marked | ends if place.done else ends | marked)
            for each in closed:
                if each not in marked:
                    del acknowledgers[each]

    async def _acknowledge(self, safe: dict[Acknowledger, Reached]) -> None:
        for acknowledger, (position, cursor) in safe.items():
            if position > acknowledger.told:
                acknowledger.told = position
                if inspect.isawaitable(result := acknowledger.on_commit(cursor)):
                    await result
