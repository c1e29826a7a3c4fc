"""`from_iterable`: any sync or async iterable, or a function that makes one."""

import copy
import inspect
from dataclasses import dataclass, field
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.failure import Failure
from asyncpipe.engine.mark import Mark, Stored, Unsaveable, changed, state_of
from asyncpipe.engine.node import Node
from asyncpipe.engine.ration import Ration
from asyncpipe.engine.stage import Stage
from asyncpipe.errors import CheckpointError, PipelineError
from asyncpipe.sources.feeds import AsyncFeed, Break, Breakable, InlineFeed, ThreadFeed

_CHEAP_SNAPSHOT = 1e-4


def is_iterable(source: Any) -> bool:
    return any(hasattr(type(source), method) for method in ("__iter__", "__aiter__", "__getitem__"))


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


@dataclass(eq=False, repr=False)
class FromIterable(Node):
    kind = "from_iterable"

    source: Any
    replayable: bool
    executor: str | None
    passes: list[object] = field(default_factory=list)  # the stage that has taken a one-shot iterator

    @property
    def owns(self) -> bool:
        """Whether what it reads was made for the pass."""
        return not is_iterable(self.source) or not self.one_shot

    @property
    def one_shot(self) -> bool:
        return hasattr(type(self.source), "__next__") or hasattr(type(self.source), "__anext__")

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _IterableStage(self, context, mark)

    def ingredients(self) -> dict[str, Any]:
        return {"contents" if is_iterable(self.source) else "fn": self.source}


class Returned(FromIterable):
    """What the function of a `flat_map` or an `interleave` returned. A restore calls the function again."""

    hidden = True
    owns = True


class _IterableStage(Stage):
    """Its mark is the iterable's last `state_dict()`, or else its start, and how many elements to skip from there."""

    def __init__(self, node: FromIterable, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        saved, cursor, verdict, broken = state_of(mark, (None, None, None, False))
        self._node = node
        self._first = mark.base if mark else 0
        self._saved: Stored | None = saved
        self._snapshots: list[tuple[int, Any]] = [(self._first, saved)]  # appended to on the feed's thread
        self._ration = Ration(_CHEAP_SNAPSHOT)
        self._keeper: Any = None  # whatever has `state_dict()`
        self._output = Breakable(context, cursor, broken)
        # Whether it can be saved may show only when it is first read, after marks were taken; so it goes on a tape.
        self._verdict = context.tape(verdict, cut=False)
        self._verdict_cursor = self._verdict.cursor
        self._feed: InlineFeed | AsyncFeed | ThreadFeed | None = None
        source = node.source
        plain = node.one_shot or isinstance(source, (list, tuple, range, str, bytes, dict, set))
        if plain or inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            self._find_keeper(source)
        context.meter.executor = node.executor or context.meter.executor

    async def pull(self, n: int) -> list[Any]:
        return await self._output.pull(self, self.position, n)

    def mark(self) -> Mark:
        snapshots = self._snapshots
        while len(snapshots) > 1 and snapshots[1][0] <= self.position:
            del snapshots[0]
        base, saved = (self.position, None) if self._output.broken else snapshots[0]
        return Mark(base, (saved, self._output.cursor, self._verdict_cursor, self._output.broken), self.position - base)

    def close(self) -> None:
        if self._feed is not None:
            self._feed.close()

    async def take(self, n: int) -> list[Any]:
        if self._feed is None:
            self._claim()
            try:
                self._feed = await self._start()
            except CheckpointError:
                raise
            except BaseException as error:
                return [Break(self.context.caught(error))]
        run = await self._feed.take(n)
        if run and type(run[-1]) is Break:
            failure: Failure = run[-1].failure
            if isinstance(failure.error, CheckpointError) and self._saved is not None and self._keeper is None:
                raise failure.release()
        return run

    def _claim(self) -> None:
        node = self._node
        if node.one_shot and self._saved is None:
            token = object()
            node.passes.append(token)
            if node.passes[0] is not token:
                del node.passes[1:]
                raise PipelineError(
                    f"{node.name}: this iterator was used up by an earlier pass; to read it more than once, "
                    "pass from_iterable a function that makes it, or cache() it"
                )

    async def _start(self) -> InlineFeed | AsyncFeed | ThreadFeed:
        node, context = self._node, self.context
        if node.executor == "thread":
            return ThreadFeed(context, lambda: self._iterator(self._iterable(), iter), node.owns, self._snapshot)
        iterable = self._iterable()
        if not is_iterable(iterable) and inspect.isawaitable(iterable):
            iterable = await iterable
        if hasattr(type(iterable), "__aiter__"):
            return AsyncFeed(context, lambda: self._iterator(iterable, aiter), node.owns, self._snapshot)
        feed = InlineFeed(context, self._iterator(iterable, iter), node.owns, self._snapshot)
        self._snapshot(0)
        return feed

    def _iterable(self) -> Any:
        source = self._node.source
        return source if is_iterable(source) else source()

    def _iterator(self, iterable: Any, begin: Any) -> Any:
        if not is_iterable(iterable):
            raise TypeError(f"{self._node.name}: the function returned {type(iterable).__name__}, not an iterable")
        if _is_stateful(iterable):
            self._load(iterable)
            return begin(iterable)
        iterator = begin(iterable)
        self._load(iterator)
        return iterator

    def _load(self, keeper: Any) -> None:
        self._find_keeper(keeper)
        if self._saved is not None:
            if self._keeper is None:
                raise changed(self._node.name, "it was saved through state_dict(), and now has no load_state_dict()")
            keeper.load_state_dict(copy.deepcopy(self._saved.value))

    def _find_keeper(self, candidate: Any) -> None:
        if _is_stateful(candidate):
            self._keeper = candidate
        elif not self._node.replayable and self._verdict_cursor.link is None:
            reason = (
                f"{self._node.name} cannot be saved: pass replayable=True if it gives the same elements each time, "
                "or give the iterable state_dict() and load_state_dict()"
            )
            self._verdict.write(Unsaveable(reason))

    def _snapshot(self, count: int) -> None:
        if self._keeper is not None and self._ration.allows:
            self._snapshots.append((self._first + count, self._ration.spend(self._copy)))

    def _copy(self) -> Stored | Unsaveable:
        try:
            return Stored(copy.deepcopy(self._keeper.state_dict()), self._node.name)
        except Exception as error:
            return Unsaveable(f"{self._node.name} cannot be saved: its state_dict() raised {error!r}")
