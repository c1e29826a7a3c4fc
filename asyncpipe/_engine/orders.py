"""Reading an index in another order.

`gather` asks for one run's positions and waits for them, which suits only data in memory. Over `index=`, the source can
read any order well if it knows it ahead: it joins neighbours, and has many requests in flight.

`shard`, `shuffle()`, `block_shuffle`, `take` and `skip` only choose and order positions. So the last of them in a chain
tells its input the order that it wants, each passes that on in its input's positions, and from then on they all just
hand on the source's runs. An order that is a `range` stays one through a shard, which is how `block_shuffle` knows the
lanes that a rank needs.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from asyncpipe._engine.runs import AnyRun
from asyncpipe._engine.stage import Stage

if TYPE_CHECKING:
    from numpy.typing import NDArray

_FIRST_BATCH = 1024
_LONGEST_BATCH = 65_536
_DISCARDED_AT_ONCE = 4096


class Scattered(NamedTuple):
    """An order of any positions. Its batches are not empty, and are worked out once, on the source's threads."""

    batches: Iterator[NDArray[np.int64]]
    is_rising: bool


class Schedule(Protocol):
    """An order that knows best how to read itself. Only the source follows one."""

    def runs(self, stage: str, cancel_token: Any, max_ahead: int) -> Generator[AnyRun, None, None]:
        """Yield the elements, with about `max_ahead` bytes loaded ahead. It blocks. `stage` is the source's name."""


Order: TypeAlias = range | Scattered


class IndexView(NamedTuple):
    """What a stage over an index knows once that is open. Immutable."""

    size: int
    short_gap: int  # Reading through so many of its elements costs no more than starting again after them.
    catalog: Any  # The source's `Catalog`.


def batches_of(order: Order) -> Iterator[NDArray[np.int64]]:
    if not isinstance(order, range):
        yield from order.batches
        return
    length = _FIRST_BATCH
    while order:
        batch = order[:length]
        yield np.arange(batch.start, batch.stop, batch.step)
        order = order[length:]
        length = min(2 * length, _LONGEST_BATCH)


def mapped(order: Order, fn: Callable[[NDArray[np.int64]], NDArray[np.int64]], *, keeps_order: bool) -> Scattered:
    """`order`, with `fn` applied to its positions."""
    is_rising = keeps_order and (isinstance(order, range) or order.is_rising)
    return Scattered(map(fn, batches_of(order)), is_rising)


class FollowingStage(Stage):
    """The base for the stage of a node that is `indexed`. It runs on the loop.

    Until its reader gives it an order, it gives itself one: its own positions from where it stands. Its position is
    then all its state, so skipping and restoring read nothing.
    """

    _view: IndexView | None = None
    _position_when_led: int | None = None  # Once its reader leads it, its own position means nothing.
    _next: int | None = None  # The position at which its own order stands.
    _has_led_itself = False

    async def open_view(self) -> IndexView:
        """Called once, before the other two."""
        raise NotImplementedError

    async def begin(self, order: Order) -> None:
        """Drop the order that it had, and take this one."""
        raise NotImplementedError

    async def read(self, n: int) -> AnyRun:
        """From 1 to `n` elements of the order, or none at its end."""
        raise NotImplementedError

    @property
    def mark_position(self) -> int:
        return self.position if self._position_when_led is None else self._position_when_led

    async def index_view(self) -> IndexView:
        if self._view is None:
            self._view = await self.open_view()
        return self._view

    async def follow(self, order: Order) -> None:
        await self.index_view()
        self._position_when_led = self.mark_position
        await self.begin(order)

    async def pull(self, n: int) -> AnyRun:
        if self._position_when_led is not None:
            return await self.read(n)
        size = (await self.index_view()).size
        if self.position >= size:
            return []
        run = await self.read(n) if self._next == self.position else []
        if not run:
            await self.begin(range(self.position, min(size, self._first_stop() or size)))
            run = await self.read(n)
            assert run, f"{self.context.name} ends before its index does"
        self._next = self.position + len(run)
        return run

    async def skip(self, n: int) -> int:
        view = await self.index_view()
        left = max(0, view.size - self.position)
        if self._next == self.position and n <= view.short_gap and n < left:
            return len(await self.pull(min(n, _DISCARDED_AT_ONCE)))
        return min(n, left)

    def _first_stop(self) -> int | None:
        """Under a `take`, where the first order may end. A new order costs a new start, so later ones have no bound."""
        stop = self.context.needed_until() if self.context.exact and not self._has_led_itself else 0
        self._has_led_itself = True
        return stop if stop > self.position else None
