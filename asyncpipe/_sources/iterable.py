"""`from_iterable`: any sync or async iterable, or a function that makes one."""

import copy
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any

from asyncpipe._checkpoint.marks import (
    Mark,
    Movable,
    RestoreFailed,
    Unsaveable,
    UserValue,
    Witness,
    state_mismatch,
    state_of,
)
from asyncpipe._checkpoint.replay_log import LogCursor
from asyncpipe._checkpoint.schemas import POSITION_LOG, Schema, count, fits, log_of, optional
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure
from asyncpipe._engine.node import Node
from asyncpipe._engine.stage import Stage
from asyncpipe._fingerprint.resolve import is_iterator
from asyncpipe._sources.feeds import AsyncFeed, Break, Breakable, InlineFeed, Steps, ThreadFeed
from asyncpipe._sources.history import History, digest
from asyncpipe._sources.rewinding import Starts, Turn, is_one_shot, may_rewind
from asyncpipe.errors import CheckpointError, PipelineError


def is_iterable(source: Any) -> bool:
    return any(hasattr(type(source), method) for method in ("__iter__", "__aiter__", "__getitem__"))


def _is_witness(value: Any) -> bool:
    schema = count, optional(bytes), optional(bytes), optional(UserValue)
    return type(value) is Witness and fits(schema, (value.position, value.state, value.element, value.start))


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


@dataclass(eq=False, repr=False)
class FromIterable(Node):
    kind = "from_iterable"
    reads_iterable = True

    source: Any
    replayable: bool
    executor: str | None
    passes: list[object] = field(default_factory=list)  # the first that has taken from a source that is an iterator
    starts: Starts = field(default_factory=Starts)  # if that iterator may rewind

    @property
    def owns(self) -> bool:
        """Whether what it reads was made for the pass."""
        return not is_iterable(self.source) or not is_iterator(self.source)

    @property
    def trusted(self) -> bool:
        """Whether the user has promised the same elements, so that a restore need not check them."""
        return self.replayable

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _IterableStage(self, context, mark)

    def state_schema(self) -> Schema:
        return optional(UserValue), POSITION_LOG, log_of(_is_witness), bool

    def is_replayable(self) -> bool:
        return self.replayable

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"contents" if is_iterable(self.source) else "fn": self.source}


class Returned(FromIterable):
    """What the function of a `flat_map` or an `interleave` returned. A restore calls the function again."""

    hidden = True
    owns = True
    trusted = False


class _State(Movable):
    """The snapshot, the tape of breaks, the tape with the witness or why it cannot be saved, and whether it broke."""

    history: History

    def moved(self, mark: Mark) -> Mark:
        base, snapshot = self.history.at(mark.position)
        if isinstance(snapshot, UserValue) and mark.base <= base <= mark.position and not self[3]:
            return Mark(base, (snapshot, *self[1:]), mark.position - base)
        return mark


class _WatchedSteps(Steps):
    """Takes each step in the pass's turn, if the iterator rewinds, and notes it, if the iterator has a state."""

    def __init__(self, history: History) -> None:
        self.turn: Turn | None = None
        self._history = history

    def of(self, iterator: Iterator[Any]) -> Iterable[Any]:
        if self.turn is None and self._history.keeper is None:
            return super().of(iterator)
        return map(self._next, repeat(iterator))

    def anext(self, iterator: AsyncIterator[Any]) -> Awaitable[Any]:
        return anext(iterator) if self.turn is None and self._history.keeper is None else self._anext(iterator)

    def rest(self) -> None:
        self._history.rested()

    def _next(self, iterator: Iterator[Any]) -> Any:
        element = next(iterator) if self.turn is None else self.turn.run(next, iterator)
        self._history.stepped()
        return element

    async def _anext(self, iterator: AsyncIterator[Any]) -> Any:
        element = await (anext(iterator) if self.turn is None else self.turn.arun(anext, iterator))
        self._history.stepped()
        return element


class _IterableStage(Stage):
    """Its mark is a recent `state_dict()` of the iterable, or else its start, and how many elements to skip from there.

    If a restore has read a source with a state again, the stage reads on to the saved witness before anything is handed
    on. That is as far as it had read ahead when it was saved.
    """

    def __init__(self, node: FromIterable, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        saved, cursor, verdict, broken = state_of(mark, (None, None, None, False))
        self._node = node
        self._first = self._taken = mark.base if mark else 0  # `_taken` is the position after what the feed has given
        self._output = Breakable(context, cursor, broken)
        # Whether it can be saved may show only when it is first read, after marks were taken; so it goes on a tape.
        self._verdict = context.replay_log(verdict, keep_ahead=True)
        self._verdict_cursor = self._verdict.cursor
        witness = self._verdict.peek()
        bare = mark is not None and mark.base == 0 and saved is None  # it was saved before the source was made
        self._saved: UserValue | None = witness.start if bare and witness else saved
        self._history = History(node.name, self._first, self._saved, None if node.trusted else witness, bare)
        if witness is not None:  # marks from before the restore are saved again, and need the later witnesses too
            self._verdict_cursor.link = self._history, LogCursor()
        self._steps = _WatchedSteps(self._history)
        self._feed: InlineFeed | AsyncFeed | ThreadFeed | None = None
        self._ahead: list[Any] = []  # read to reach the witness
        source = node.source
        plain = is_one_shot(source) or isinstance(source, (list, tuple, range, str, bytes, dict, set))
        if plain or inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            self._find_keeper(source)
        self.executor = node.executor

    async def pull(self, n: int) -> list[Any]:
        if not self.context.replaying:
            await self.confirm()
        return await self._output.pull(self, self.position, n)

    def mark(self) -> Mark:
        broken = self._output.broken
        self._history.given = self.position
        base, saved = (self.position, None) if broken else self._history.at(self.position)
        state = _State((saved, self._output.cursor, self._verdict_cursor, broken))
        state.history = self._history
        return Mark(base, state, self.position - base)

    async def confirm(self) -> None:
        history = self._history
        if history.expected is not None and self._taken == self._first:  # nothing was skipped or read again
            history.expected = None
        while history.expected is not None:
            run = await self._take(history.expected.position - self._taken)
            if type(run[-1]) is Break:
                raise RestoreFailed(run[-1].failure.release())
            self._ahead += run
            await self.context.session.slicer.maybe_yield()

    def close(self) -> None:
        self._ahead = []
        if self._feed is not None:
            self._feed.close()

    async def take(self, n: int) -> list[Any]:
        if not self._ahead:
            return await self._take(n)
        run, self._ahead = self._ahead[:n], self._ahead[n:]
        return run

    async def _take(self, n: int) -> list[Any]:
        if self._feed is None:
            self._claim()
            try:
                self._feed = await self._start()
            except CheckpointError:
                raise
            except BaseException as error:
                return [Break(self.context.as_failure(error))]
        run = await self._feed.take(n)
        count = len(run)
        if run and type(run[-1]) is Break:
            count -= 1
            failure: Failure = run[-1].failure
            if isinstance(failure.error, CheckpointError) and self._saved is not None and self._history.keeper is None:
                raise failure.release()
        if (turn := self._steps.turn) is not None and not self._node.owns and (count or not run):
            if self._taken == 0 and self._saved is None and not self._node.starts.is_fresh(run, turn.assigned):
                raise self._used_up()
            if not run:
                self._node.starts.finish()
        self._check(run, count)
        self._taken += count
        if count and self._history.keeper is not None and not self._node.trusted:
            self._history.witness(self._taken, run[count - 1])
            if self._verdict_cursor.link is None:
                self._verdict.write(self._history)
        return run

    def _check(self, run: list[Any], count: int) -> None:
        """Compare the source with the witness, if it is among the `count` elements of `run`."""
        witness = self._history.expected
        if witness is None or (run and witness.position > self._taken + count):
            return
        at = witness.position - self._taken - 1
        if at >= 0 and not (run and self._history.matches(witness, run[at])):
            raise state_mismatch(
                self._node.name,
                f"its elements {self._first} to {witness.position - 1} are no longer the same, so some would be lost "
                "or repeated. Start without the state; or, if only their values differ, read it with "
                "from_iterable(..., replayable=True)",
            )
        if at >= 0 and witness.element not in (None, digest(run[at])):
            self.context.session.warn(
                f"{self._node.name} has the state_dict() that was saved, but gives other elements than it did. If its "
                "rows have changed, some are lost or repeated; if they are only random, read it with "
                "from_iterable(..., replayable=True)"
            )
        self._history.expected = None

    def _claim(self) -> None:
        node = self._node
        if is_one_shot(node.source) and self._saved is None:
            token = object()
            node.passes.append(token)
            if node.passes[0] is not token:
                del node.passes[1:]
                raise self._used_up()

    def _used_up(self) -> PipelineError:
        return PipelineError(
            f"{self._node.name}: this iterator was used up by an earlier pass; to read it more than once, "
            "pass from_iterable a function that makes it, or cache() it"
        )

    async def _start(self) -> InlineFeed | AsyncFeed | ThreadFeed:
        node, context = self._node, self.context
        if node.executor == "thread":
            return ThreadFeed(context, lambda: self._iterator(self._iterable()), node.owns, self._steps)
        iterable = self._iterable()
        if not is_iterable(iterable) and inspect.isawaitable(iterable):
            iterable = await iterable
        if hasattr(type(iterable), "__aiter__"):
            return AsyncFeed(context, partial(self._async_iterator, iterable), node.owns, self._steps)
        return InlineFeed(context, self._iterator(iterable), node.owns, self._steps)

    def _iterable(self) -> Any:
        source = self._node.source
        return source if is_iterable(source) else source()

    def _iterator(self, iterable: Any) -> Any:
        if not is_iterable(iterable):
            raise TypeError(f"{self._node.name}: the function returned {type(iterable).__name__}, not an iterable")
        if not may_rewind(iterable):
            return self._begin(iter, iterable)
        self._steps.turn = turn = Turn(iterable, self._node.name)
        return turn.run(partial(self._begin, partial(turn.begin, iter)), iterable)

    async def _async_iterator(self, iterable: Any) -> Any:
        if not may_rewind(iterable):
            return self._begin(aiter, iterable)
        self._steps.turn = turn = Turn(iterable, self._node.name)

        async def begin(iterable: Any) -> Any:
            return self._begin(partial(turn.begin, aiter), iterable)

        return await turn.arun(begin, iterable)

    def _begin(self, begin: Callable[[Any], Any], iterable: Any) -> Any:
        if not _is_stateful(iterable):
            iterator = begin(iterable)
            self._load(iterator)
            return iterator
        self._load(iterable)
        if self._saved is None or not may_rewind(iterable):
            return begin(iterable)
        loaded = digest(iterable.state_dict())
        iterator = begin(iterable)
        if digest(iterable.state_dict()) not in (loaded, digest(self._saved.value)):  # that has rewound it
            self._load(iterable)
        return iterator

    def _load(self, keeper: Any) -> None:
        self._find_keeper(keeper)
        if self._saved is not None:
            if self._history.keeper is None:
                raise state_mismatch(
                    self._node.name, "it was saved through state_dict(), and now has no load_state_dict()"
                )
            keeper.load_state_dict(copy.deepcopy(self._saved.value))

    def _find_keeper(self, candidate: Any) -> None:
        if _is_stateful(candidate):
            self._history.keeper = candidate
        elif not self._node.replayable and not isinstance(next(iter(self._verdict_cursor), None), Unsaveable):
            reason = (
                f"{self._node.name} cannot be saved: pass replayable=True if it gives the same elements each time, "
                "or give the iterable state_dict() and load_state_dict()"
            )
            self._verdict.write(Unsaveable(reason))
