"""Counts a loader's passes, and knows where the next one starts."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncpipe._engine.node import Node
from asyncpipe._runtime.consumer import Consumer


class Start(NamedTuple):
    """Where a pass starts. It is immutable, and its fields are part of the identity of a cache over a loader."""

    epoch: int
    position: bytes | None = None  # A saved state within the epoch.
    after_end: bool = False  # It was saved when the epoch before had been read to its end.


@dataclass(frozen=True, eq=False)
class Pass:
    """An immutable record of one pass: its consumer, its start, and the start that it gave to the next pass."""

    consumer: Consumer
    start: Start
    following: Start


class _Choice(enum.Enum):
    """What `set_epoch` has chosen since the latest pass began."""

    NOTHING = enum.auto()
    AN_EPOCH = enum.auto()
    THE_ENDED_EPOCH = enum.auto()  # The one that had ended when the state was saved, so the next pass is empty.


class Epochs:
    """A loader's position over its passes, which loses and repeats no epoch. It is used on the training thread.

    It holds a pass's consumer and never its iterator, so a `break` closes the pipeline and leaves the position.
    """

    def __init__(self, start: Start) -> None:
        self._next = start
        self._latest: Pass | None = None
        self._choice = _Choice.NOTHING

    def __getstate__(self) -> dict[str, Any]:
        """A copy knows the next pass, and nothing of the latest.

        The keys and their order are part of the identity of a cache over a loader.
        """
        is_spent = self._choice is _Choice.THE_ENDED_EPOCH
        return {"_next": self._next, "_latest": None, "_chosen": False, "_spent": is_spent}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._next = state["_next"]
        self._latest = None
        self._choice = _Choice.THE_ENDED_EPOCH if state["_spent"] else _Choice.NOTHING

    @property
    def current(self) -> int:
        """The epoch of the pass under way, or else of the next one."""
        latest = self._latest
        return latest.start.epoch if latest is not None and not latest.consumer.ended else self._next.epoch

    def choose(self, epoch: int) -> None:
        """A loop that names its epochs may name the one that a loaded state is from. That must not restart it."""
        if self._next.after_end and epoch == self._next.epoch - 1:
            self._choice = _Choice.THE_ENDED_EPOCH
            return
        self._choice = _Choice.AN_EPOCH
        # A new object in either case, since `drop` tells by identity that the next start has been chosen.
        self._next = self._next._replace() if epoch == self._next.epoch else Start(epoch)

    def begin(self, root: Node) -> Pass:
        start = self._next
        if self._choice is _Choice.THE_ENDED_EPOCH:
            consumer = Consumer(root, None, start.epoch - 1)
            consumer.close()
            self._latest = None
            self._choice = _Choice.NOTHING
            return Pass(consumer, start, start)
        self._latest = Pass(Consumer(root, start.position, start.epoch), start, Start(start.epoch + 1))
        self._next = self._latest.following
        self._choice = _Choice.NOTHING
        return self._latest

    def drop(self, dropped: Pass) -> None:
        """The pass's iterator is gone. Frameworks call `iter` just to see that they can, and that costs no epoch."""
        dropped.consumer.close()
        if not dropped.consumer.begun and self._next is dropped.following:
            self._next = dropped.start
            self._latest = None

    def save(self) -> Start:
        """Where a restarted loader must start."""
        latest = self._latest
        if latest is None or (latest.consumer.ended and self._choice is not _Choice.NOTHING):
            return self._next
        if latest.consumer.done:
            return self._next._replace(after_end=True)
        if not latest.consumer.begun:
            return latest.start
        return Start(latest.start.epoch, latest.consumer.save(caches=False))
