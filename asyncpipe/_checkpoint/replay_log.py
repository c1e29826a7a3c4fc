"""Tapes: decisions that could come out differently another time, kept so that a restore can follow them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any


class LogCursor:
    """A place on a tape. Links point forward only, so whatever no mark can reach frees itself."""

    __slots__ = ("link",)

    def __init__(self, link: "tuple[Any, LogCursor] | None" = None) -> None:
        self.link = link  # one attribute, so that saving on another thread never sees half a change

    @classmethod
    def over(cls, entries: Iterable[Any]) -> "LogCursor":
        cursor = cls()
        for entry in reversed(list(entries)):
            cursor = cls((entry, cursor))
        return cursor

    def __iter__(self) -> Iterator[Any]:
        link = self.link
        while link is not None:
            yield link[0]
            link = link[1].link


class ReplayLog:
    """Follow it while the stage replays, and write to it after that. Put `cursor` in the stage's mark.

    A saved tape also holds what the stage had decided ahead of the consumer. That part is cut off when the replay
    ends, so those elements are tried afresh.
    """

    __slots__ = ("_on_write", "cursor")

    def __init__(self, cursor: LogCursor | None, on_write: Callable[[], None]) -> None:
        self.cursor = LogCursor() if cursor is None else cursor
        self._on_write = on_write

    def peek(self) -> Any:
        """The next entry, or None."""
        link = self.cursor.link
        return None if link is None else link[0]

    def advance(self) -> None:
        assert self.cursor.link is not None
        self.cursor = self.cursor.link[1]

    def write(self, entry: Any) -> None:
        self.insert(entry)
        self._on_write()

    def insert(self, entry: Any) -> None:
        after = LogCursor(self.cursor.link)
        self.cursor.link = (entry, after)
        self.cursor = after

    def take(self, n: int) -> list[Any]:
        """Follow up to `n` values of the next entry, which is a list, splitting it so that the rest can be cut."""
        assert self.cursor.link is not None
        values, after = self.cursor.link
        if len(values) > n:
            self.cursor.link = (values[:n], LogCursor((values[n:], after)))
        self.advance()
        return list(values[:n])

    def cut(self) -> None:
        self.cursor.link = None


class LogUsage:
    """Whether anything was written to a tape inside one inner dataset."""

    __slots__ = ("value",)

    def __init__(self, value: bool = False) -> None:
        self.value = value


class InnerMark:
    """A tape entry with the first mark of an inner dataset or a round.

    A mark from before that dataset was opened reaches its tapes only this way. Saving leaves out the heads whose
    tapes stayed empty, which is nearly all.
    """

    __slots__ = ("key", "start", "used")

    def __init__(self, key: int, start: Any, used: LogUsage) -> None:
        self.key = key
        self.start = start
        self.used = used


class InnerMarkLog(ReplayLog):
    """The tape of a stage that opens other datasets as it goes."""

    __slots__ = ()

    def recorded(self, key: int) -> Any:
        """In a replay, the first mark that dataset number `key` was saved with, if any."""
        head = self.peek()
        if head is None or head.key != key:
            return None
        self.advance()
        return head.start

    def record(self, key: int, start: Any, used: LogUsage) -> None:
        (self.write if used.value else self.insert)(InnerMark(key, start, used))
