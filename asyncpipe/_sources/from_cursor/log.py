"""The marks of `from_cursor`, and the log that they lead to.

A mark's state is the cursor of the element before, the log's cursor, and whether the source has broken. An entry of the
log is one of:

- a *run*: a `UserValue` with a list of cursors, and a list with each element's encoded value or None;
- `BROKE`, which takes one position, or `ENDED`, which takes none;
- None, which says nothing.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from asyncpipe._checkpoint.acknowledging import Acknowledger, Reached
from asyncpipe._checkpoint.marks import Deferred, Mark, Movable, SaveOptions, UserValue
from asyncpipe._checkpoint.replay_log import LogCursor
from asyncpipe._checkpoint.schemas import Either, log_of
from asyncpipe._codec import codec

BROKE = "broke"
ENDED = "ended"

_LONGEST_RUN = 256  # Of a restored log, whose runs a replay may cut again and again.
_MAX_VALUE_BYTES = 1 << 20
_MAX_SAVED_BYTES = 8 << 20  # Of all the values in a state.

LoggedRun = tuple[UserValue, list[bytes | None]]


def _is_run(entry: Any) -> bool:
    cursors, values = entry
    if type(cursors) is not UserValue or type(cursors.value) is not list or type(values) is not list:
        return False
    return 0 < len(values) == len(cursors.value) and set(map(type, values)) <= {bytes, type(None)}


SCHEMA = UserValue, log_of(Either(None, BROKE, ENDED, _is_run)), bool


def encoded(element: Any) -> bytes | None:
    """An element's value for the log, unless it is large or cannot be stored."""
    try:
        data = codec.encode(element)
    except codec.EncodeError:
        return None
    return data if len(data) <= _MAX_VALUE_BYTES else None


def cut_run(run: LoggedRun, start: int, stop: int | None = None) -> LoggedRun:
    cursors, values = run
    return cursors._replace(value=cursors.value[start:stop]), values[start:stop]


def logged_cursors(entries: Iterable[Any]) -> Iterator[Any]:
    return (cursor for entry in entries if type(entry) is tuple for cursor in entry[0].value)


class _Report(Deferred):
    """An immutable part of a mark that tells an `Acknowledger` when it is saved. It is saved as `value`."""

    __slots__ = ("_acknowledger", "_reached", "_value")

    def __init__(self, acknowledger: Acknowledger, reached: Reached, value: Any) -> None:
        self._acknowledger = acknowledger
        self._reached = reached
        self._value = value

    def freeze(self, saving: SaveOptions) -> Any:
        self._acknowledger.note_mark(saving, self._reached)
        return self._value


def prepare_restored(log: LogCursor, acknowledger: Acknowledger | None) -> LogCursor:
    """Make a saved log ready in place, since readers keep the mark that has it. Returns where its entries begin."""
    entries: list[Any] = []
    for entry in log:
        if type(entry) is tuple:
            entries += [cut_run(entry, start, start + _LONGEST_RUN) for start in range(0, len(entry[1]), _LONGEST_RUN)]
        elif type(entry) is str:
            entries.append(entry)
    first = LogCursor.over(entries)
    log.link = None if acknowledger is None else _Report(acknowledger, acknowledger.start, None), first
    return first


class CursorState(Movable):
    """The immutable state in the stage's marks. Saving moves a mark past the elements that it would only skip."""

    _after: Any
    _stage: str
    _acknowledger: Acknowledger | None

    @classmethod
    def of(
        cls, reached: Reached, log: LogCursor, has_broken: bool, stage: str, acknowledger: Acknowledger | None
    ) -> "CursorState":
        after = UserValue(reached[1], stage)
        state = cls((after if acknowledger is None else _Report(acknowledger, reached, after), log, has_broken))
        state._after = reached[1]
        state._stage = stage
        state._acknowledger = acknowledger
        return state

    def moved(self, mark: Mark) -> Mark:
        _, log, has_broken = self
        cursors: list[Any] = []
        values: list[bytes | None] = []
        ending = []
        for entry in log:
            if type(entry) is tuple:
                cursors += entry[0].value
                values += entry[1]
            elif type(entry) is str:
                ending = [entry]
        passed = min(mark.skip, len(cursors))
        after = cursors[passed - 1] if passed else self._after
        if mark.skip > passed:
            has_broken = True
            ending = []
        rest = UserValue(cursors[passed:], self._stage), list(_within_budget(values[passed:]))
        entries = [rest, *ending] if passed < len(cursors) else ending
        state = self.of((mark.position, after), LogCursor.over(entries), has_broken, self._stage, self._acknowledger)
        return Mark(mark.position, tuple(state))


def _within_budget(values: list[bytes | None]) -> Iterator[bytes | None]:
    total = 0
    for value in values:
        total += len(value or b"")
        yield value if total <= _MAX_SAVED_BYTES else None
