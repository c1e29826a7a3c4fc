"""The nodes and the stage of `from_iterable`."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from asyncpipe._checkpoint.marks import Mark, Movable, RestoreFailed, UserValue, state_of
from asyncpipe._checkpoint.schemas import POSITION_LOG, Schema, log_of, optional
from asyncpipe._engine.context import Context
from asyncpipe._engine.draining import must_stop, stop_if_due
from asyncpipe._engine.node import Node
from asyncpipe._engine.stage import AGAIN, MaybeAgain, Stage
from asyncpipe._fingerprint.resolve import is_iterator
from asyncpipe._sources.from_iterable.feeds import Feed, Truncation, TruncationLog, is_truncated
from asyncpipe._sources.from_iterable.opening import EarlierPasses, Opener, is_iterable
from asyncpipe._sources.from_iterable.snapshots import Checkpointer, Repeatability, SnapshotHistory, is_witness
from asyncpipe._util.threads import SerialThread
from asyncpipe.errors import CheckpointError


@dataclass(eq=False, repr=False)
class FromIterable(Node):
    """The node of `from_iterable`. Its `source` is an iterable, or a function that makes one for each pass.

    It is immutable but for `earlier_passes`: if the source is itself an iterator, every pass changes that anyway.
    """

    kind = "from_iterable"
    reads_iterable = True
    stops_itself = True

    source: Any
    replayable: bool
    executor: str | None  # "thread" reads it on a thread of its own. With "inline" or None, the loop reads it.
    earlier_passes: EarlierPasses = field(default_factory=EarlierPasses)
    thread: SerialThread | None = None  # With "thread", the one that all passes use.
    get_iterator: Callable[[Any], Any] | None = None  # In place of `iter`, for a loader's sync source.

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _FromIterableStage(self, context, mark)

    def state_schema(self) -> Schema:
        """A snapshot, the `TruncationLog`, the `Checkpointer`'s log, and whether an error has ended the iterator."""
        return optional(UserValue), POSITION_LOG, log_of(is_witness), bool

    def fingerprint_inputs(self) -> dict[str, Any]:
        key = "contents" if is_iterable(self.source) else "fn"
        return {key: self.source}

    def is_replayable(self) -> bool:
        return self.replayable

    def repeatability(self) -> Repeatability:
        return Repeatability.PROMISED if self.replayable else Repeatability.UNKNOWN

    def owns_iterator(self) -> bool:
        """Whether each pass has an iterator that was made for it, as opposed to one that the user still holds."""
        return not (is_iterable(self.source) and is_iterator(self.source))


class Returned(FromIterable):
    """The node of an iterable that the function of a `flat_map` or an `interleave` returned.

    One pass reads it once, on that pass's loop. A restore calls the function again, and gets a new node.
    """

    hidden = True
    outlasts_drain = True

    def repeatability(self) -> Repeatability:
        return Repeatability.ASSUMED

    def owns_iterator(self) -> bool:
        return True


class _FromIterableStage(Stage):
    """Opens the source when it is first read, and takes its elements from a feed. It runs on the loop.

    Its mark is a recent snapshot of the source, or else the start, and how many elements to skip from there.

    If a restore has read elements of a stateful source again, the stage reads on to the saved witness before anything
    reaches the consumer. That is as far as it had read when the state was saved. It holds those elements meanwhile.
    """

    def __init__(self, node: FromIterable, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        snapshot, truncation_cursor, witness_cursor, truncated = state_of(mark, (None, None, None, False))
        self.executor = node.executor
        self._truncations = TruncationLog(context, truncation_cursor, truncated=truncated)
        self._checkpointer = Checkpointer(
            context, node.repeatability(), None if mark is None else mark.base, snapshot, witness_cursor
        )
        self._opener = Opener(
            context,
            node.source,
            node.earlier_passes,
            self._checkpointer,
            owned=node.owns_iterator(),
            get_iterator=node.get_iterator or iter,
        )
        self._thread = node.thread
        self._feed: Feed | None = None
        self._feed_position = self._checkpointer.first_position  # Of the next element that the feed will give.
        self._held: list[Any] = []  # What was read to reach the witness. It lies before `_feed_position`.
        self._reading = asyncio.Lock()  # `confirm` may come during a speculative read.

    async def pull(self, n: int) -> list[Any]:
        if self._checkpointer.expected is not None:  # The source must be checked before any new element is given.
            await self.confirm()
            return AGAIN
        return await self._truncations.read(self._take, self.position, n)

    async def replay(self, n: int) -> list[Any]:
        async with self._reading:
            return await self._truncations.read(self._take, self.position, n)

    async def confirm(self) -> MaybeAgain:
        if self._checkpointer.expected is None:
            return None
        async with self._reading:
            return await self._read_to_witness()

    async def _read_to_witness(self) -> MaybeAgain:
        checkpointer = self._checkpointer
        if self._feed_position == checkpointer.first_position:  # Nothing was skipped by count, so nothing can be lost.
            checkpointer.waive_check()
        if checkpointer.expected is None:
            return None
        run = await self._read_feed(checkpointer.expected.position - self._feed_position)
        if is_truncated(run):
            raise RestoreFailed(run[-1].failure.release())
        self._held += run
        return AGAIN

    def mark(self) -> Mark:
        history = self._checkpointer.history
        history.keep_from(self.position)
        truncated = self._truncations.truncated
        # Nothing follows a truncation, so a restore from here need not open the source.
        base, snapshot = (self.position, None) if truncated else history.latest(self.position)
        state = _State.of(history, (snapshot, self._truncations.cursor, self._checkpointer.cursor, truncated))
        return Mark(base, state, self.position - base)

    def begin_drain(self) -> None:
        if self._feed is not None and must_stop(self.context):
            self._feed.begin_drain()

    def close(self) -> None:
        self._held = []
        if self._feed is not None:
            self._feed.close()

    async def _take(self, n: int) -> list[Any]:
        """Like `Feed.take`, beginning with the elements that are held."""
        if not self._held:
            return await self._read_feed(n)
        run = self._held[:n]
        self._held = self._held[n:]
        return run

    async def _read_feed(self, n: int) -> list[Any]:
        """Like `Feed.take`, with the checks of what it gives."""
        if self._feed is None:
            stop_if_due(self.context)
            self._opener.claim()
            try:
                self._feed = await self._opener.open_feed(self.executor, self._thread)
            except CheckpointError:
                raise
            except BaseException as error:
                return [Truncation(self.context.as_failure(error))]
        run = await self._feed.take(n)
        elements = run
        if is_truncated(run):
            elements = run[:-1]
            failure = run[-1].failure
            # A feed that opens the source in its own task or thread reports a refused state like any other error.
            if isinstance(failure.error, CheckpointError) and self._checkpointer.has_unloaded_state:
                raise failure.release()
        if elements:
            self._opener.check_elements(self._feed_position, elements)
            self._checkpointer.check_elements(self._feed_position, elements)
            self._feed_position += len(elements)
        elif not run:
            self._opener.check_end(self._feed_position)
            self._checkpointer.check_end(self._feed_position)
        return run


class _State(Movable):
    """The immutable state in the stage's marks, which any thread may save.

    A buffer downstream makes its marks by adding to the `skip` of an older one. Saving then moves such a mark to the
    latest snapshot that is not past it, since skipping by count goes wrong if the source's rows have changed.
    """

    _history: SnapshotHistory

    @classmethod
    def of(cls, history: SnapshotHistory, fields: tuple[Any, ...]) -> "_State":
        state = cls(fields)
        state._history = history
        return state

    def moved(self, mark: Mark) -> Mark:
        _, truncation_cursor, witness_cursor, truncated = self
        base, snapshot = self._history.latest(mark.position)
        if truncated or not isinstance(snapshot, UserValue) or not mark.base <= base <= mark.position:
            return mark
        return Mark(base, (snapshot, truncation_cursor, witness_cursor, truncated), mark.position - base)
