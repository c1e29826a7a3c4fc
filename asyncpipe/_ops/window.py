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

_MEMBERS_PER_RUN = 1 << 16  # about a time slice of copying


@dataclass(eq=False, repr=False)
class Window(Unary):
    """The node of `window`. Its length is known if its input's is."""

    kind = "window"

    size: int
    shift: int
    stride: int
    drop_remainder: bool

    @property
    def span(self) -> int:
        """How many inputs a whole window stretches over."""
        return (self.size - 1) * self.stride + 1

    def windows_in(self, count: int, *, whole: bool) -> int:
        return max(0, (count - (self.span if whole else 1)) // self.shift + 1)

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _WindowStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"size": self.size, "shift": self.shift, "stride": self.stride, "drop_remainder": self.drop_remainder}

    def state_schema(self) -> Schema:
        return MarkOf(self.input), count, bool, POSITION_LOG

    def cardinality(self) -> Cardinality:
        count = self.input.cardinality()
        return count if count is None or count == math.inf else self.windows_in(int(count), whole=self.drop_remainder)

    def rows(self) -> int | None:
        return self.size if self.drop_remainder else None


class _WindowStage(Stage):
    """Its state is the input's mark at the next window, and how far the earlier windows reached into that one.

    An uncertain failure fails every window that stretches over it. Those windows go on the tape, and a replay passes
    them without reading, so that the failed element is tried again if a later window needs it.
    """

    def __init__(self, node: Window, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, self._reached, self._done, cursor = state_of(mark, (None, 0, False, None))
        self._node = node
        self._tracked = TrackedInput(Port(context, node.input, input_mark))
        self._failed = context.replay_log(cursor)
        self._held: list[Any] = []  # the inputs from the next window's start on

    @property
    def lazy(self) -> bool:
        return self._node.shift >= self._node.span and self._tracked.port.stage.lazy

    async def restore(self) -> None:
        if not self._done and self._tracked.position < self._reached:
            if self._reached - self._tracked.position > self._node.span:
                raise state_mismatch(self.context.name, "it holds more elements than a window spans")
            self._held = await self._tracked.refetch(range(self._tracked.position, self._reached), self._reached)

    async def pull(self, n: int) -> list[Any]:
        if self._done:
            return []
        node = self._node
        if n := self._before_failure(min(n, _MEMBERS_PER_RUN // node.size + 1)):
            start = self.position * node.shift
            await self._read(start, start + node.span, start + (n - 1) * node.shift + node.span)
            windows = self._windows(n) or self._remainder()
        else:
            self._failed.advance()
            windows = RunWithFailures([earlier_failure()])
        self._drop(len(windows), given=node.span)
        self._input_mark(self.position + len(windows))
        return windows

    def mark(self) -> Mark:
        return Mark(self.position, (self._input_mark(self.position), self._reached, self._done, self._failed.cursor))

    async def skip(self, n: int) -> int | None:
        if self._done or not (n := self._before_failure(n)):
            return None
        node = self._node
        start = (self.position + n) * node.shift
        stop = start - node.shift + node.span
        self._drop(n, given=0)
        await self._read(min(start, stop), stop, stop)
        count = max(0, min(n, node.windows_in(self._tracked.position, whole=node.drop_remainder) - self.position))
        self._done = count < n
        self._reach(self.position + count - 1)
        return count

    def close(self) -> None:
        self._held = []

    def _drop(self, windows: int, given: int) -> None:
        """Move on by so many windows. The first `given` inputs of each have gone to the reader."""
        held, shift = self._held, self._node.shift
        if type(held) is RunWithFailures:
            for first in range(0, min(len(held), windows * shift), shift):
                self.context.passed_over(RunWithFailures(held[first + given : first + shift]))
            self._held = as_run(held[windows * shift :])
        else:
            del held[: windows * shift]

    def _before_failure(self, n: int) -> int:
        upcoming: int | None = self._failed.peek()
        return n if upcoming is None else min(n, upcoming - self.position)

    def _input_mark(self, position: int) -> Mark:
        return self._tracked.at(min(position * self._node.shift, self._tracked.position))

    def _reach(self, position: int) -> None:
        self._reached = min(position * self._node.shift + self._node.span, self._tracked.position)

    async def _read(self, start: int, needed: int, wanted: int) -> None:
        """Skip to the input position `start`, and read until `needed`, but never past `wanted`."""
        tracked = self._tracked
        if tracked.position < start:
            await tracked.skip(start - tracked.position)
        while tracked.position < needed and not tracked.ended:
            self._held = join_runs(self._held, await tracked.pull(wanted - tracked.position))

    def _windows(self, n: int) -> list[Any]:
        node, held = self._node, self._held
        count = min(n, node.windows_in(len(held), whole=node.drop_remainder or not self._tracked.ended))
        firsts, span, stride = range(0, count * node.shift, node.shift), node.span, node.stride
        if type(held) is RunWithFailures:
            return RunWithFailures(
                self._checked(position, first) for position, first in enumerate(firsts, self.position)
            )
        if count:
            self._reach(self.position + count - 1)
        return [held[first : first + span : stride] for first in firsts]

    def _checked(self, position: int, first: int) -> Any:
        """The window, or its failure. A twin stays behind for the later windows that hold the same element."""
        node, held = self._node, self._held
        stretch = held[first : first + node.span]
        failed = [offset for offset, element in enumerate(stretch) if type(element) is Failure]
        uncertain = any(stretch[offset].uncertain for offset in failed)
        if uncertain:
            self._note(position)
        else:
            self._reach(position)
            failed = [offset for offset in failed if offset % node.stride == 0]
        window = stretch[:: node.stride]
        if not failed:
            return window
        failure = stretch[failed[0]]
        held[first + failed[0]] = failure.duplicate()
        failure.absorb(stretch[offset] for offset in failed)
        failure.covers = max(failure.covers, len(window))
        return failure

    def _remainder(self) -> list[Any]:
        """A failure after the last whole window is never dropped: it may be why the input ended."""
        overlap = max(0, self._node.span - self._node.shift) if self.position else 0
        failure = None if self.context.replaying else group_failure(self._held[overlap:])
        if failure is None:
            return []
        failure.uncertain = True
        self._note(self.position)
        return RunWithFailures([failure])

    def _note(self, position: int) -> None:
        if not self.context.replaying:
            self._failed.write(position)
