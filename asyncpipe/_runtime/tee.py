"""`tee`: several iterators over one pass. They share a chain of the runs that the slowest has yet to finish."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from asyncpipe import _checks as checks
from asyncpipe._engine.context import Access
from asyncpipe._engine.failures import Failure
from asyncpipe._engine.node import Node
from asyncpipe._engine.pacing import SLICE, Stride
from asyncpipe._engine.pipeline import ReadRequest
from asyncpipe._engine.session import warn_user
from asyncpipe._runtime.consumer import Consumer, Place
from asyncpipe._runtime.driver import PassSetup
from asyncpipe._runtime.iterators import AsyncIterator, RunIterator
from asyncpipe._util.tasks import call_unless_closed, is_aimed_at_task, start_task
from asyncpipe.errors import PipelineError

T_co = TypeVar("T_co", covariant=True)

_STUCK_SECONDS = 10.0  # A branch that waits so long for one that has never been read warns.
_WITHOUT_A_LOOP = "in plain code, use itertools.tee(dataset)"


def open_branches(
    root: Node, count: int, buffer_size: int, state: bytes | None
) -> contextlib.AbstractAsyncContextManager[tuple[AsyncIterator[Any], ...]]:
    return _Tee(
        lambda: Consumer(root, state, 0 if state is None else None, PassSetup(Access.ON_DEMAND)), count, buffer_size
    )


class _Tee:
    """What `Dataset.tee` returns. It serves one block at a time, on that block's loop."""

    def __init__(self, begin: Callable[[], Consumer], count: int, buffer_size: int) -> None:
        self._begin = begin
        self._count = count
        self._buffer_size = buffer_size
        self._shared: _SharedPass | None = None

    async def __aenter__(self) -> tuple[AsyncIterator[Any], ...]:
        if self._shared is not None:
            raise PipelineError("this tee is open already; call tee() again for another pass")
        self._shared = _SharedPass(self._begin(), self._buffer_size)
        return self._shared.branches(self._count)  # Nothing here holds them, so dropping one closes it.

    async def __aexit__(self, *exception: object) -> None:
        shared, self._shared = self._shared, None
        assert shared is not None
        await shared.aclose()

    if not TYPE_CHECKING:  # Or a type checker would accept these mistakes.

        def _refuse(self, *exception):
            raise TypeError(f"tee needs `async with dataset.tee() as (left, right):`; {_WITHOUT_A_LOOP}")

        __enter__ = __exit__ = __iter__ = _refuse


class _Link:
    """A run of the pass, or an error of the whole pass. Only `next` changes, once, on the loop."""

    __slots__ = ("after", "before", "elements", "next")

    def __init__(self, elements: list[Any], before: Place, after: Place) -> None:
        self.elements = elements
        self.before = before
        self.after = after
        self.next: _Link | None = None


class _Spot(NamedTuple):
    """Where a branch stands. It is immutable, so any thread may save it."""

    link: _Link
    given: int  # How many of the link's elements lie before it.
    has_raised: bool = False  # Whether the next of them is a failure whose error the branch has raised.

    @property
    def position(self) -> int:
        return min(self.link.before.mark.position + self.given + self.has_raised, self.link.after.mark.position)

    def place(self) -> Place:
        before = self.link.before
        if self.given == len(self.link.elements):
            return self.link.after
        return before._replace(mark=before.mark.at(before.mark.position + self.given))


class _Cursor:
    """The part of a branch that its pass refers to. It is changed on the loop."""

    def __init__(self, spot: _Spot) -> None:
        self.spot = spot
        self.is_open = True
        self.has_begun = False


class _SharedPass:
    """Has a task add a run to the chain whenever a branch is at its end. It is used on the loop that entered `tee`.

    No run takes the chain more than `buffer_size` elements beyond an open branch. It holds only the newest link.
    """

    def __init__(self, consumer: Consumer, buffer_size: int) -> None:
        self.consumer = consumer
        self._runs = RunIterator(consumer)
        self._buffer_size = buffer_size
        self._loop = asyncio.get_running_loop()
        self._newest = _Link([], consumer.place(), consumer.place())
        self._cursors: list[_Cursor] = []
        self._stride = Stride()
        self._extending: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()  # The chain has grown, or a branch has closed.
        self._moved = asyncio.Event()  # A branch has moved on, or has closed.
        self._has_ended = False

    def branches(self, count: int) -> tuple[AsyncIterator[Any], ...]:
        self._cursors = [_Cursor(_Spot(self._newest, 0)) for _ in range(count)]
        return tuple(_Branch(self, cursor) for cursor in self._cursors)

    def note_moved(self) -> None:
        self._moved.set()

    async def next_link(self, link: _Link, cursor: _Cursor) -> _Link | None:
        """The link after `link`, or None at the end or if the branch closes. Cancelling this loses nothing."""
        while link.next is None and cursor.is_open and not self._has_ended:
            if self._extending is None or self._extending.done():
                self._extending = start_task(self._extend(), "tee")
            self._changed.clear()
            await self._changed.wait()
        return link.next

    def close_branch(self, cursor: _Cursor) -> None:
        """It works on any thread. Once all are closed, so is the pass."""
        place = cursor.spot.place()
        cursor.is_open = False
        cursor.spot = _Spot(_Link([], place, place), 0)  # It must not keep the chain alive.
        call_unless_closed(self._loop, self._moved.set)
        call_unless_closed(self._loop, self._changed.set)
        if not self.is_read:
            self.consumer.driver.stop()

    @property
    def is_read(self) -> bool:
        return any(cursor.is_open for cursor in self._cursors)

    async def aclose(self) -> None:
        for cursor in self._cursors:
            self.close_branch(cursor)
        if self._extending is not None:
            self._extending.cancel()
        await self._runs.aclose()
        if self._extending is not None and not self._extending.done():
            await asyncio.wait([self._extending])

    async def _extend(self) -> None:
        before = self._newest.after
        room = await self._wait_for_room()
        self._runs.request = ReadRequest(self._stride.adapt(len(self._newest.elements), room))
        try:
            elements = (await anext(self._runs)).elements
            before = self.consumer.place_in_run(len(elements))
        except StopAsyncIteration:
            elements = []
            self._has_ended = True
        except BaseException as error:
            if is_aimed_at_task(error):
                raise
            elements = [Failure(error)]
        self._newest.next = _Link(elements, before, self.consumer.place())
        self._newest = self._newest.next
        self._changed.set()

    async def _wait_for_room(self) -> int:
        """How many more elements may be read, once that is at least one."""
        position = self._newest.after.mark.position
        while True:
            lead = max((position - each.spot.position for each in self._cursors if each.is_open), default=0)
            if lead < self._buffer_size:
                return min(self._buffer_size - lead, self.consumer.session.max_run_length)
            self._moved.clear()
            if all(each.has_begun or not each.is_open for each in self._cursors):
                await self._moved.wait()
                continue
            timer = self._loop.call_later(_STUCK_SECONDS, self._warn_of_unread_branch)
            try:
                await self._moved.wait()
            finally:
                timer.cancel()

    def _warn_of_unread_branch(self) -> None:
        warn_user(
            f"a branch of tee is buffer_size={self._buffer_size} elements ahead, and waits for one that has never been "
            "read; read the branches in tasks of their own, or close those that you do not need with aclose()"
        )


class _Branch(AsyncIterator[T_co]):
    """One of the iterators of `tee`. Saving and closing are its own, and the rest is the whole pass's."""

    def __init__(self, shared: _SharedPass, cursor: _Cursor) -> None:
        self._consumer = shared.consumer
        self._shared = shared
        self._cursor = cursor
        weakref.finalize(self, shared.close_branch, cursor)

    async def __anext__(self) -> T_co:
        cursor = self._cursor
        shared = self._shared
        cursor.has_begun = True
        try:
            if perf_counter() > self._next_yield:
                await asyncio.sleep(0)
                self._next_yield = perf_counter() + SLICE
            element: T_co = await _next_element(shared, cursor)
            return element
        except BaseException:
            del self  # The traceback holds this frame, and must not keep the iterator alive.
            raise

    if not TYPE_CHECKING:

        def _refuse(self):
            raise TypeError(f"a branch of tee is read with `async for` or `await anext(branch)`; {_WITHOUT_A_LOOP}")

        __iter__ = __next__ = _refuse

    def save(self, *, caches: bool = False) -> bytes:
        return self._cursor.spot.place().save(checks.flag("caches", caches))

    async def aclose(self) -> None:
        self._shared.close_branch(self._cursor)
        if not self._shared.is_read:
            await self._shared.aclose()


async def _next_element(shared: _SharedPass, cursor: _Cursor) -> Any:
    while cursor.is_open:
        spot = cursor.spot
        link, given, has_raised = spot
        if has_raised:  # Only now, so that until this read a state stood before the failure.
            cursor.spot = _Spot(link, given + 1)
        elif given == len(link.elements):
            following = await shared.next_link(link, cursor)
            if following is None:
                break
            if cursor.spot is spot:  # Unless another task has read or closed this branch meanwhile.
                cursor.spot = _Spot(following, 0)
        else:
            element = link.elements[given]
            shared.note_moved()
            if type(element) is not Failure:
                cursor.spot = _Spot(link, given + 1)
                return element
            cursor.spot = _Spot(link, given, has_raised=True)
            if not element.is_gap:
                raise element.duplicate().release()
    raise StopAsyncIteration
