"""Counts a loader's passes, and knows where the next one starts."""

from dataclasses import dataclass
from typing import NamedTuple

from asyncpipe._engine.node import Node
from asyncpipe._runtime.reader import Reader


class Start(NamedTuple):
    epoch: int
    position: bytes | None = None  # within the epoch
    after_end: bool = False  # it was saved when the epoch before had been read to its end


@dataclass(eq=False)
class Pass:
    reader: Reader
    start: Start
    following: Start


class Epochs:
    """It holds a pass's reader and never its iterator, so a `break` closes the pipeline and leaves the position."""

    def __init__(self, start: Start) -> None:
        self._next = start
        self._latest: Pass | None = None
        self._chosen = False  # the next epoch, since the latest pass began
        self._spent = False  # the epoch that was chosen is the one that had ended when the state was saved

    @property
    def current(self) -> int:
        latest = self._latest
        return latest.start.epoch if latest is not None and not latest.reader.ended else self._next.epoch

    def detached(self) -> "Epochs":
        twin = Epochs(self._next)
        twin._spent = self._spent
        return twin

    def choose(self, epoch: int) -> None:
        """A loop that names its epochs may name the one that a loaded state is from. That must not restart it."""
        self._chosen = True
        self._spent = self._next.after_end and epoch == self._next.epoch - 1
        if not self._spent:
            self._next = self._next._replace() if epoch == self._next.epoch else Start(epoch)

    def begin(self, root: Node) -> Pass:
        start = self._next
        if self._spent:
            reader = Reader(root, None, start.epoch - 1)
            reader.close()
            self._latest, self._spent = None, False
            return Pass(reader, start, start)
        self._latest = Pass(Reader(root, start.position, start.epoch), start, Start(start.epoch + 1))
        self._next, self._chosen = self._latest.following, False
        return self._latest

    def drop(self, dropped: Pass) -> None:
        """Its iterator is gone. Frameworks call `iter` just to see that they can, and that costs no epoch."""
        dropped.reader.close()
        if not dropped.reader.begun and self._next is dropped.following:
            self._next, self._latest = dropped.start, None

    def save(self) -> Start:
        latest = self._latest
        if latest is None or (latest.reader.ended and self._chosen):
            return self._next
        if latest.reader.done:
            return self._next._replace(after_end=True)
        if not latest.reader.begun:
            return latest.start
        return Start(latest.start.epoch, latest.reader.save(caches=False))
