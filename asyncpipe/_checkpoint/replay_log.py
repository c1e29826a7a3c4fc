"""Replay logs: the decisions of a stage that could come out differently another time.

Which call finished first, where a timeout cut a batch and which element failed all depend on more than the input. A
stage writes such decisions to its log, and puts the log's cursor in its mark. Saving stores the entries from that
cursor on, and the restored stage follows them instead of deciding again.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol


class LogCursor:
    """A point in a replay log. Iterating over it gives the entries from there on.

    Links point forward only, so entries that no mark can reach are freed. The loop appends to the log while any thread
    may be saving it, which is safe because an entry and its successor are set in one assignment.
    """

    __slots__ = ("link",)

    def __init__(self, link: "tuple[Any, LogCursor] | None" = None) -> None:
        self.link = link

    @classmethod
    def over(cls, entries: Iterable[Any]) -> "LogCursor":
        """A cursor before `entries`."""
        cursor = cls()
        for entry in reversed(list(entries)):
            cursor = cls((entry, cursor))
        return cursor

    def __iter__(self) -> Iterator[Any]:
        link = self.link
        while link is not None:
            entry, following = link
            yield entry
            link = following.link


class LogOwner(Protocol):
    """What a log needs of its stage's context. It is called on the loop."""

    @property
    def replaying(self) -> bool: ...

    def note_decision(self) -> None:
        """An entry has been written."""


class ReplayLog:
    """One stage's log, and its position in it. It is used on the loop only. Get one from `Context.replay_log`.

    A saved log also holds what the stage had decided ahead of the consumer. The context cuts that part off when the
    replay ends, so those elements are tried afresh. Outside a replay, there is then never an entry to follow.

    Most stages need only `decide` or `record`, which do the right thing both in a replay and outside one.
    """

    __slots__ = ("_owner", "cursor")

    def __init__(self, cursor: LogCursor | None, owner: LogOwner) -> None:
        self.cursor = LogCursor() if cursor is None else cursor
        self._owner = owner

    def decide(self, event: Any, *, happens: bool) -> bool:
        """Whether `event` happens. A replay answers from the log. Otherwise `happens` is the answer, and is logged."""
        if self._owner.replaying:
            return self.follow(event)
        if happens:
            self.write(event)
        return happens

    def record(self, event: Any) -> None:
        """`event` has happened: move past its entry if the log has one, or else write it."""
        if self.cursor.link is None:
            self.write(event)
        else:
            self.advance()

    def follow(self, event: Any) -> bool:
        """Move past the next entry if it equals `event`, and say whether it did."""
        link = self.cursor.link
        if link is None or link[0] != event:
            return False
        self.cursor = link[1]
        return True

    def peek(self) -> Any:
        """The next entry, or None."""
        link = self.cursor.link
        return None if link is None else link[0]

    def advance(self) -> None:
        """Move past the next entry."""
        assert self.cursor.link is not None
        self.cursor = self.cursor.link[1]

    def take(self, n: int) -> list[Any]:
        """Follow up to `n` values of the next entry, which is a list. The entry is split, so the rest can be cut."""
        assert self.cursor.link is not None
        values = self.cursor.link[0]
        if len(values) > n:
            self.split(values[:n], values[n:])
        self.advance()
        return list(values[:n])

    def split(self, first: Any, rest: Any) -> None:
        """Replace the next entry with two that together say the same."""
        assert self.cursor.link is not None
        self.cursor.link = (first, LogCursor((rest, self.cursor.link[1])))

    def write(self, entry: Any) -> None:
        """Log a decision at the cursor, and move past it."""
        self.insert(entry)
        self._owner.note_decision()

    def cut(self) -> None:
        """Drop the entries that have not been followed."""
        self.cursor.link = None

    def insert(self, entry: Any) -> None:
        """Like `write`, for an entry that is no decision. A state leaves out an inner dataset that logs only such."""
        following = LogCursor(self.cursor.link)
        self.cursor.link = (entry, following)
        self.cursor = following


class LogUsage:
    """Whether any stage inside one inner dataset or round has logged a decision.

    The loop sets `value`, and never clears it. Any thread may read it.
    """

    __slots__ = ("value",)

    def __init__(self, value: bool = False) -> None:
        self.value = value


class InnerMark:
    """A log entry with the first mark of an inner dataset or a round. It never changes, though its `usage` may.

    A mark from before that dataset was opened can reach the dataset's logs only through this entry. Saving leaves the
    entry out if those logs stayed empty, as nearly all do.
    """

    __slots__ = ("key", "start", "usage")

    def __init__(self, key: int, start: Any, usage: LogUsage) -> None:
        self.key = key
        self.start = start
        self.usage = usage


class InnerMarkLog(ReplayLog):
    """The log of a stage that opens other datasets as it goes, with an `InnerMark` for each. It is used on the loop."""

    __slots__ = ()

    def saved_start(self, key: int) -> Any:
        """In a replay, the first mark that dataset number `key` was saved with, if any."""
        entry = self.peek()
        if entry is None or entry.key != key:
            return None
        self.advance()
        return entry.start

    def add_start(self, key: int, start: Any, usage: LogUsage) -> None:
        """Log the first mark of dataset number `key`. That is no decision unless the dataset has made one."""
        entry = InnerMark(key, start, usage)
        if usage.value:
            self.write(entry)
        else:
            self.insert(entry)
