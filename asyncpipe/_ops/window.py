"""`window`: lists of elements that may overlap or leave gaps."""

import math
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_mismatch, state_of
from asyncpipe._checkpoint.schemas import POSITION_LOG, MarkOf, Schema, count
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import earlier_failure
from asyncpipe._engine.failures import Failure, RunWithFailures, as_run, group_failure, join_runs
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage

_MEMBERS_PER_RUN = 1 << 16  # Copying so many references takes about a time slice.


@dataclass(eq=False, repr=False)
class Window(Unary):
    """The immutable node of `window`.

    Window number `i` spans the inputs from position `i * shift` on, and every `stride`-th of those is a member.
    """

    kind = "window"

    size: int
    shift: int
    stride: int
    drop_remainder: bool

    @property
    def span(self) -> int:
        """How many inputs a whole window spans."""
        return (self.size - 1) * self.stride + 1

    def windows_in(self, inputs: int, *, whole: bool) -> int:
        """How many windows begin among so many inputs or, with `whole`, also end there."""
        shortest = self.span if whole else 1
        return max(0, (inputs - shortest) // self.shift + 1)

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _WindowStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"size": self.size, "shift": self.shift, "stride": self.stride, "drop_remainder": self.drop_remainder}

    def state_schema(self) -> Schema:
        """The input's mark at the next window, where the last one ended, whether a skip met the end, and the log."""
        return MarkOf(self.input), count, bool, POSITION_LOG

    def cardinality(self) -> Cardinality:
        available = self.input.cardinality()
        if available is None or available == math.inf:
            return available
        return self.windows_in(int(available), whole=self.drop_remainder)

    def rows(self) -> int | None:
        return self.size if self.drop_remainder else None


class _WindowStage(Stage):
    """Holds the inputs from the next window's start on, and skips those between windows. It runs on the loop.

    The reader has already seen the inputs that the next window shares with earlier ones. So `restore` fetches those in
    a replay, which makes them the same elements even after a sloppy stage.

    A failed member fails its window. An uncertain failure may stand for more or less than one element, so it fails
    every window that spans it, as a member or not. Those windows are logged, and a replay passes them without reading,
    so that the failed element is tried again if a later window needs it.
    """

    def __init__(self, node: Window, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, seen_until, ended, cursor = state_of(mark, (None, 0, False, None))
        self._node = node
        self.leaves_gaps = node.shift > node.span
        self._input = TrackedInput(Port(context, node.input, input_mark))
        self._failed_windows = context.replay_log(cursor)
        self._seen_until: int = seen_until  # The input position after the last window that was not logged.
        self._ended: bool = ended  # A skip has passed the last window, so `_held` may not begin at a window's start.
        self._held: list[Any] = []

    @property
    def lazy(self) -> bool:
        return self._node.shift >= self._node.span and self._input.port.stage.lazy

    async def restore(self) -> None:
        start = self._input.position
        if self._ended or self._seen_until <= start:
            return
        if self._seen_until - start > self._node.span:
            raise state_mismatch(self.context.name, "it holds more elements than a window spans")
        self._held = await self._input.refetch(range(start, self._seen_until), self._seen_until)

    async def pull(self, n: int) -> list[Any]:
        if self._ended:
            return []
        node = self._node
        windows: list[Any]
        if self._failed_windows.follow(self.position):
            windows = RunWithFailures([earlier_failure()])
        else:
            n = self._before_logged_failure(min(n, _MEMBERS_PER_RUN // node.size + 1))
            start = self.position * node.shift
            await self._read(start, needed=start + node.span, wanted=start + (n - 1) * node.shift + node.span)
            windows = self._windows(n) or self._failed_remainder()
        self._drop(len(windows), given=node.span)
        self._input.forget_before(self._start_of(self.position + len(windows)))
        return windows

    def mark(self) -> Mark:
        input_mark = self._input.at(self._start_of(self.position))
        return Mark(self.position, (input_mark, self._seen_until, self._ended, self._failed_windows.cursor))

    async def skip(self, n: int) -> int | None:
        n = self._before_logged_failure(n)
        if self._ended or not n:
            return None
        node = self._node
        next_start = (self.position + n) * node.shift
        last_stop = next_start - node.shift + node.span
        self._drop(n, given=0)
        # Going to the end of the last skipped window shows whether it exists. Only its overlap with the next is read.
        await self._read(min(next_start, last_stop), needed=last_stop, wanted=last_stop)
        existing = node.windows_in(self._input.position, whole=node.drop_remainder)
        skipped = max(0, min(n, existing - self.position))
        self._ended = skipped < n
        self._count_as_seen(self.position + skipped - 1)
        return skipped

    def close(self) -> None:
        self._held = []

    def _start_of(self, position: int) -> int:
        """The input position where window `position` begins, or the input's own if that has not come so far."""
        return min(position * self._node.shift, self._input.position)

    def _count_as_seen(self, position: int) -> None:
        """The reader has had the inputs up to the end of window `position`."""
        self._seen_until = min(position * self._node.shift + self._node.span, self._input.position)

    def _before_logged_failure(self, n: int) -> int:
        """How many of the next `n` windows come before one that must fail again."""
        upcoming: int | None = self._failed_windows.peek()
        return n if upcoming is None else min(n, upcoming - self.position)

    async def _read(self, start: int, *, needed: int, wanted: int) -> None:
        """Skip to the input position `start`, and read until `needed`, but never past `wanted`."""
        tracked = self._input
        if tracked.position < start:
            await tracked.skip(start - tracked.position)
        while tracked.position < needed and not tracked.ended:
            self._held = join_runs(self._held, await tracked.pull(wanted - tracked.position))

    def _drop(self, windows: int, *, given: int) -> None:
        """Move on by so many windows. The first `given` inputs of each went to the reader, and the rest did not."""
        held = self._held
        shift = self._node.shift
        if type(held) is not RunWithFailures:
            del held[: windows * shift]
            return
        for first in range(0, min(len(held), windows * shift), shift):
            self.context.passed_over(RunWithFailures(held[first + given : first + shift]))
        self._held = as_run(held[windows * shift :])

    def _windows(self, n: int) -> list[Any]:
        """Up to `n` windows of the inputs that are held."""
        node = self._node
        held = self._held
        drops = node.drop_remainder
        if drops and self.context.is_cut_off and self._input.position > self._seen_until:
            drops, n = False, 1  # A drain loses no element, so one short window takes those that have been in none.
        ready = min(n, node.windows_in(len(held), whole=drops or not self._input.ended))
        firsts = range(0, ready * node.shift, node.shift)
        if type(held) is RunWithFailures:
            numbered = enumerate(firsts, self.position)
            return RunWithFailures(self._window_or_failure(position, first) for position, first in numbered)
        if ready:
            self._count_as_seen(self.position + ready - 1)
        span = node.span
        stride = node.stride
        return [held[first : first + span : stride] for first in firsts]

    def _window_or_failure(self, position: int, first: int) -> Any:
        """Window `position`, which begins at index `first` of the held inputs."""
        node = self._node
        spanned = self._held[first : first + node.span]
        window = spanned[:: node.stride]
        failed = [offset for offset, element in enumerate(spanned) if type(element) is Failure]
        if any(spanned[offset].uncertain for offset in failed):
            self._failed_windows.decide(position, happens=True)
        else:
            self._count_as_seen(position)
            failed = [offset for offset in failed if offset % node.stride == 0]
        if not failed:
            return window
        failure = spanned[failed[0]]
        # A failure is raised only once, so a duplicate stays behind for the later windows that hold this element.
        self._held[first + failed[0]] = failure.duplicate()
        failure.absorb(spanned[offset] for offset in failed)
        failure.covers = max(failure.covers, len(window))
        return failure

    def _failed_remainder(self) -> list[Any]:
        """At the end, a failure among the inputs that no window has spanned. It may be why the input ended."""
        overlap = max(0, self._node.span - self._node.shift) if self.position else 0
        failure = group_failure(self._held[overlap:])
        if failure is not None:
            self.context.note_doubt()
        if failure is None or not self._failed_windows.decide(self.position, happens=True):
            return []
        failure.uncertain = True
        return RunWithFailures([failure])
