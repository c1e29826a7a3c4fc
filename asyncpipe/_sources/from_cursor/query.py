"""One call of the function of `from_cursor`, and finding the elements of a saved log in what it gives."""

import contextlib
import copy
import inspect
import operator
from collections import deque
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from asyncpipe._checkpoint.marks import RestoreFailed
from asyncpipe._codec import codec
from asyncpipe._engine.context import Context
from asyncpipe._engine.draining import must_stop, stop_if_due
from asyncpipe._sources.from_iterable.feeds import AsyncFeed, Feed, InlineFeed, OpenIterator, Truncation

Pair = tuple[Any, Any]  # A cursor and an element.

_IMMUTABLE = frozenset({int, str, bytes, float, type(None)})
_READ_LENGTH = 64
_MOST_STRANGERS = 1000  # If cursors have no order, so many unknown ones in a row show that the logged ones are past.


class _CheckedPairs(OpenIterator):
    """Gives each pair with a cursor that nobody will change, and raises at one that a restore could not go on from."""

    def __init__(self, iterator: Any, after: Any) -> None:
        super().__init__(iterator, owned=True)
        self._last = after
        self._has_begun = after is not None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Pair:
        return self._checked(next(self._iterator))

    async def next_async(self) -> Pair:
        return self._checked(await anext(self._iterator))

    def _checked(self, pair: Any) -> Pair:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"fn must give (cursor, element) pairs, and gave {pair!r:.100}")
        cursor, element = pair
        if self._has_begun and self._last is None:
            raise ValueError("fn gave an element after the cursor None, which stands for the start or the end")
        if self._has_begun and cursor == self._last:
            raise ValueError(
                f"fn gave the cursor {cursor!r:.100} twice in a row, so a restore would lose or repeat elements; give "
                "each its own, such as (page, index), and begin strictly after `after`"
            )
        self._has_begun = True
        self._last = cursor if type(cursor) in _IMMUTABLE else copy.deepcopy(cursor)
        return self._last, element


class Query:
    """The pairs of one call of `fn`, which is made at the first read. It is used on the loop.

    It has a context of its own, so that it can be closed before its stage is.
    """

    def __init__(self, stage: Context, fn: Callable[[Any], Any], after: Any) -> None:
        self._context = stage.part()
        self._fn = fn
        self._after = after
        self._feed: Feed | None = None

    async def take(self, n: int) -> list[Any]:
        """As `Feed.take`."""
        if self._feed is None:
            stop_if_due(self._context)
            try:
                self._feed = await self._open()
            except BaseException as error:
                return [Truncation(self._context.as_failure(error))]
        return await self._feed.take(n)

    def begin_drain(self) -> None:
        if self._feed is not None and must_stop(self._context):
            self._feed.begin_drain()

    def close(self) -> None:
        if self._feed is not None:
            self._feed.close()

    async def aclose(self) -> None:
        self.close()
        await self._context.aclose()

    async def _open(self) -> Feed:
        pairs = self._fn(copy.deepcopy(self._after))
        if not hasattr(type(pairs), "__aiter__") and inspect.isawaitable(pairs):
            pairs = await pairs
        if not hasattr(type(pairs), "__aiter__"):
            return InlineFeed(self._context, _CheckedPairs(iter(pairs), self._after), "make fn an async generator")

        async def open_iterator() -> OpenIterator:
            return _CheckedPairs(aiter(pairs), self._after)

        return AsyncFeed(self._context, open_iterator)


class Finder:
    """Looks for logged elements, in their order, in a query that begins before the first. It is used on the loop.

    Any of them may have left the source, and new rows may lie between them.
    """

    def __init__(self, query: Query, after: Any, cursors: list[Any], start: int, allow_pickle: bool) -> None:
        """`cursors` are those of the logged elements from position `start` on, which follow the cursor `after`."""
        self.query = query
        self._allow_pickle = allow_pickle
        self._positions = {self._key(cursor): position for position, cursor in enumerate(cursors, start)}
        self._last = cursors[-1]
        self._is_after = _order_of(cursors if after is None else [after, *cursors])
        self._pairs: deque[Any] = deque()
        self._is_past = False  # Whether the query has gone beyond all the logged elements.

    async def find(self, position: int) -> Pair | None:
        """The pair of the element at `position`, unless that has left."""
        strangers = 0
        while not self._is_past:
            if not self._pairs:
                self._pairs += await self.query.take(_READ_LENGTH)
                self._is_past = not self._pairs
                continue
            pair = self._pairs[0]
            if type(pair) is Truncation:
                raise RestoreFailed(pair.failure.release())
            found = self._positions.get(self._key(pair[0]))
            if found is not None and found > position:
                break
            self._pairs.popleft()
            if found == position:
                return tuple(pair)
            strangers = strangers + 1 if found is None else 0
            if found is None:
                self._is_past = strangers > _MOST_STRANGERS if self._is_after is None else self._lies_beyond(pair[0])
        return None

    def _lies_beyond(self, cursor: Any) -> bool:
        assert self._is_after is not None
        return cursor is None or bool(self._is_after(cursor, self._last))

    def _key(self, cursor: Any) -> Any:
        try:
            hash(cursor)
        except TypeError:
            return (codec.encode(cursor, allow_pickle=self._allow_pickle),)
        return cursor


def _order_of(cursors: list[Any]) -> Callable[[Any, Any], Any] | None:
    """The comparison by which each cursor follows the one before, if there is one."""
    with contextlib.suppress(TypeError):
        for is_after in operator.gt, operator.lt:
            if len(cursors) > 1 and all(is_after(later, earlier) for earlier, later in pairwise(cursors)):
                return is_after
    return None
