"""One input of an interleave, from the outer element to its last inner one."""

from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._checkpoint.signature import SignedMark
from asyncpipe._engine.buffers import Capacity, TrackedInput
from asyncpipe._engine.failures import RunWithFailures, join_runs, same_run_type
from asyncpipe._engine.node import Node
from asyncpipe._util.tasks import Wakeup

FAILED = "failed"  # in a state, an input that was one failed element


class Slot:
    opened = ended = reading = failed = False
    enrolled = False  # it has had a turn, so it is part of what a restore must repeat
    head = 0  # the next element of `queue`
    origin: Mark | None = None  # the outer input's mark at its element
    saved: Any = None  # where a restore is to open it
    start: tuple[Any, LogUsage] | None = None  # for the tape of heads, when it is enrolled
    begun: Any = None  # what the function returned, still to be awaited
    error: Exception | None = None  # ends the pass, once its turn has come
    node: Node | None = None
    tracked: TrackedInput | None = None
    # Only while it is read in parallel:
    capacity: Capacity | None = None
    arrived: Wakeup
    freed: Wakeup

    def __init__(self, position: int, argument: Any) -> None:
        self.position = position
        self.argument = argument
        self.queue: list[Any] = []  # may be the user's own list, and is then never changed

    @property
    def available(self) -> int:
        return len(self.queue) - self.head

    @property
    def ready(self) -> bool:
        return self.ended or len(self.queue) > self.head

    def add(self, run: list[Any]) -> None:
        self._compact()
        self.queue = join_runs(self.queue, run)
        if self.capacity is not None:
            self.capacity.add(len(run))

    def settle(self) -> None:
        """After its turns: make room for what was taken."""
        if self.tracked is not None:
            if 2 * self.head >= len(self.queue):
                self._compact()
            if self.capacity is not None:
                self.capacity.remove(self.capacity.held - self.available)
                if self.capacity.has_room():
                    self.freed.set()

    def state(self) -> Any:
        if not self.opened:
            return self.saved
        if not self.enrolled:
            return None
        if self.failed:
            return FAILED
        if self.tracked is None or self.node is None:
            return self.head, len(self.queue)
        return SignedMark(self.node, self.tracked.at(self.tracked.position - self.available))

    def _compact(self) -> None:
        if self.head:
            rest = self.queue[self.head :]
            self.queue, self.head = same_run_type(self.queue, rest) if rest else [], 0

    @property
    def flawed(self) -> bool:
        return type(self.queue) is RunWithFailures
