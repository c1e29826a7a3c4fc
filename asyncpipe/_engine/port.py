"""The wrapper through which a stage is read. It counts, times, restores lazily and keeps the loop alive."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from asyncpipe._checkpoint.marks import Mark, changed
from asyncpipe._elements.sizes import has_fixed_size, size_of
from asyncpipe._engine.failures import join_runs, same_run_type
from asyncpipe._engine.node import Node

if TYPE_CHECKING:
    from asyncpipe._engine.context import Context

_SHORT_GAP = 256  # reading through so many plain elements is quicker than a call to skip them


class Port:
    """An async iterator of runs."""

    def __init__(self, node: Node, context: Context, mark: Mark | None) -> None:
        assert context.parent is not None
        self.context = context
        self._reader = context.parent
        self.ended = False
        self.bounded = False  # set by a reader that may stop early and wants nothing computed beyond that
        self.buffered = False  # set by a reader that works ahead anyway
        self.takes_ranges = False  # set by a reader that only slices its runs and loops over them
        self.stage = node.open(context, mark)
        # A transparent stage has handed its mark on, and it is restored further up.
        self._pending = None if node.transparent else mark
        if mark is not None:
            self.stage.position = mark.position if node.transparent else mark.base

    @property
    def position(self) -> int:
        """Of the next element."""
        return self.stage.position if self._pending is None else self._pending.position

    def mark(self) -> Mark:
        return self.stage.mark() if self._pending is None else self._pending

    def __aiter__(self) -> Port:
        return self

    async def __anext__(self) -> list[Any]:
        if run := await self.pull(self.context.session.max_run_length):
            return run
        raise StopAsyncIteration

    async def aclose(self) -> None:
        await self.context.aclose()

    async def pull(self, n: int) -> list[Any]:
        """From 1 to `n` elements, or none at the end."""
        started = perf_counter()
        if self._pending is not None:
            await self._restore(self._pending)
        self._enter()
        run = await self._pull(n)
        await self._leave(started, run)
        return run

    async def skip(self, n: int) -> int:
        """Move past `n` elements, and say how many there were."""
        started = perf_counter()
        if self._pending is not None:
            await self._restore(self._pending)
        self._enter()
        skipped = await self._skip(n)
        await self._leave(started, [])
        return skipped

    async def gather(self, positions: Sequence[int]) -> list[Any]:
        """The elements at rising `positions`: all of them, unless the data ends. It then stands after the last."""
        started = perf_counter()
        if self._pending is not None:
            await self._restore(self._pending)
        self._enter()
        run = [] if self.ended or not positions else await self.stage.gather(positions)
        if run is None:
            run = await self._gather(positions)
        elif run:
            self.stage.position = positions[len(run) - 1] + 1
        await self._leave(started, run)
        return run

    async def recall(self, positions: Sequence[int], stop: int) -> list[Any]:
        """For `restore`: the elements that a stage held, of all that it had read before position `stop`."""
        run = await self.gather(positions)
        if len(run) == len(positions) and stop > self.position:
            await self.skip(stop - self.position)
        if len(run) < len(positions) or self.position != stop:
            raise self._too_short(stop)
        return run

    async def size(self) -> int:
        """The number of elements, for a node with random access."""
        if self._pending is not None:
            await self._restore(self._pending)
        return await self.stage.size()

    async def confirm(self) -> None:
        """A replay is over. Have this stage and all beneath it check what they gave for it."""
        for context in list(self.context._subtree()):
            if context.port is not None and not context.closed:
                await context.port.stage.confirm()

    def bypass(self, n: int) -> int:
        """The reader is about to do this stage's work for it. How many of `n` elements a run may have."""
        self._enter()
        return min(n, self.context.metrics.run_length)

    def bypassed(self, count: int, sample: Any, started: float, ended: float) -> None:
        """Count that work as a `pull` would have."""
        metrics, session = self.context.metrics, self.context.session
        if count:
            self.stage.position += count
            # The next function has had the sample by now, and may have changed it in place.
            size = size_of(sample) if has_fixed_size(sample) else metrics.element_bytes
            metrics.count_alike(count, size, session.max_run_length)
        self._note_time(started, ended, count)
        self._reader.metrics.wait_time += ended - started

    def _enter(self) -> None:
        context, reader = self.context, self._reader
        context.replaying = reader.replaying
        context.exact = reader.replaying or self.bounded or (reader.exact and not self.buffered)
        while context.stale_tapes and not reader.replaying:
            context.stale_tapes.pop().cut()

    async def _leave(self, started: float, run: list[Any]) -> None:
        metrics, session = self.context.metrics, self.context.session
        if run and self._reader.numbered is None:
            metrics.count(run, session.max_run_length)
        elif run:
            metrics.count_alike(len(run), size_of(self._last_of(run)), session.max_run_length)
        now = perf_counter()
        self._note_time(started, now, len(run))
        if now > session.next_yield:
            await session.maybe_yield()
            now = perf_counter()
        self._reader.metrics.wait_time += now - started

    def _last_of(self, run: list[Any]) -> Any:
        rows_at = self._reader.numbered
        return run[-1] if rows_at is None else rows_at(run[-1:])[0]

    def _note_time(self, started: float, ended: float, count: int) -> None:
        metrics, spans = self.context.metrics, self.context.session.journal.spans
        metrics.total_time += ended - started
        if spans is not None:
            spans.append((metrics, started, ended, count))

    async def _restore(self, mark: Mark) -> None:
        self.context.replaying = self.context.exact = True
        await self.stage.restore()
        if await self._skip(mark.skip) < mark.skip and not self.context.closed:
            raise self._too_short(mark.position)
        if not self._reader.replaying:
            await self.confirm()
        self._pending = None

    def _too_short(self, expected: int) -> Exception:
        return changed(self.context.name, f"it had given {expected} elements, and now ends before that")

    async def _pull(self, n: int) -> list[Any]:
        if self.ended:
            return []
        run = await self.stage.pull(n if self.stage.gives_any_length else min(n, self.context.metrics.run_length))
        self.stage.position += len(run)
        if not run:
            self.ended = True
            self.context.metrics.endings += 1
        return run

    async def _skip(self, n: int) -> int:
        context, left = self.context, n
        while left and not self.ended:
            moved = await self.stage.skip(left)
            if moved is None:
                run = await self._sift(left)
                context.passed_over(run)
                moved = len(run)
                del run
            elif moved:
                self.stage.position += moved
            else:
                self.ended = True
            left -= moved
            await context.session.maybe_yield()
        return n - left

    async def _sift(self, n: int) -> list[Any]:
        """A run that is not handed on, and so not counted; it still teaches how long runs may be."""
        run = await self._pull(n)
        if run:
            self.context.metrics.size_up(self._last_of(run), len(run), self.context.session.max_run_length)
        return run

    async def _gather(self, positions: Sequence[int]) -> list[Any]:
        found: list[Any] = []
        while (index := len(found)) < len(positions) and not self.ended:
            start = self.stage.position
            gap, lazy = positions[index] - start, self.stage.lazy
            if gap > (0 if lazy else _SHORT_GAP):
                await self._skip(gap)
                continue
            wanted = positions[-1] + 1 - start
            if lazy:
                wanted, longest = 1, min(len(positions) - index, self.context.metrics.run_length)
                while wanted < longest and positions[index + wanted] == start + wanted:
                    wanted += 1
            run = await self._sift(wanted)
            inside = positions[index : bisect_left(positions, start + len(run), index)]
            kept = same_run_type(run, [run[position - start] for position in inside])
            self.context.passed_over(run, kept)
            found = join_runs(found, kept)
            await self.context.session.maybe_yield()
        return found
