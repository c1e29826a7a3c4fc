"""The resume tokens that a client keeps, so that it can have the same elements sent again.

To go on after the last element, the newest token would do. But a later stage, such as a shuffle, restores from an older
mark, and needs all the elements since then exactly as they came. One token gives those only as far as it holds the
server's decisions. So the client's replay log lists every later token that has decisions of its own.
"""

from typing import Any

from asyncpipe._checkpoint.marks import Deferred, SaveOptions
from asyncpipe._checkpoint.replay_log import LogCursor
from asyncpipe._checkpoint.schemas import Either, count, log_of, optional
from asyncpipe._codec.wire import ResumeToken
from asyncpipe._engine.context import Context
from asyncpipe.errors import CheckpointError

# The two ways in which a pass ends. These strings are part of the state format.
ENDED = "ended"  # The data did.
BROKE = "broke"  # With an error that the reader got as its last element.

_SAVED_INTERVAL = (count, bytes, count)  # What `Interval.freeze` gives.
INTERVAL_SCHEMA = optional(_SAVED_INTERVAL)
LOG_SCHEMA = log_of((count, Either(_SAVED_INTERVAL, ENDED, BROKE)))


class _Progress:
    """The position up to which one connection has brought elements. The loop moves it, and any thread may read it."""

    __slots__ = ("position",)

    def __init__(self, position: int) -> None:
        self.position = position

    def advance_to(self, position: int) -> None:
        self.position = position


class Interval(Deferred):
    """The elements that one resume token gives again: from its start up to `stop`, or to the log's next interval.

    The server renews the token as the interval grows. Marks share this object, so even an old mark is saved with the
    newest token. The loop changes it, while any thread may be saving it.
    """

    __slots__ = ("_progress", "_stage_name", "token")

    def __init__(self, stage_name: str, token: ResumeToken, progress: _Progress) -> None:
        self.token = token
        self._stage_name = stage_name
        self._progress = progress

    @property
    def stop(self) -> int:
        """How far the connection that brought the token has come. A token is good until a decisive one follows."""
        return self._progress.position

    def renew(self, token: ResumeToken) -> None:
        self.token = token

    def freeze(self, saving: SaveOptions) -> tuple[int, bytes, int]:
        # The loop renews the token before it moves `stop`. Read in this order, the token therefore covers `stop`.
        stop = self.stop
        token = self.token
        if token.data is None:
            raise CheckpointError(f"{self._stage_name}: on the server, {token.reason}")
        return token.start, token.data, stop


class ResumeLog:
    """The interval that a stage is in, and the replay log of what came after. It is used on the pipeline's loop.

    An entry of the log is a position with the `Interval` that starts there, or with `ENDED` or `BROKE`. There are
    entries to follow only during a replay.
    """

    def __init__(self, context: Context, saved_interval: Any, cursor: LogCursor | None) -> None:
        self._stage_name = context.name
        self._log = context.replay_log(cursor)
        self.interval = None if saved_interval is None else self._restored(saved_interval)
        self._progress: _Progress | None = None  # Of the open connection, once that has brought a token.
        self._interval_is_logged = False

    @property
    def cursor(self) -> LogCursor:
        return self._log.cursor

    @property
    def token(self) -> ResumeToken | None:
        """The token to reconnect with, or None if none has come yet."""
        return None if self.interval is None else self.interval.token

    @property
    def is_recording(self) -> bool:
        """Whether the open connection has brought a token. Only one that is no replay does so."""
        return self._progress is not None

    # Following a saved log.

    def follow_intervals(self, position: int) -> bool:
        """Move on to the logged interval that `position` is in, and say whether that is another than before."""
        moved = False
        while (entry := self._log.peek()) is not None:
            start, event = entry
            if start > position or event in (ENDED, BROKE):
                break
            self._log.advance()
            self.interval = self._restored(event)
            moved = True
        return moved

    def follow_ending(self, position: int) -> str | None:
        """`ENDED` or `BROKE`, if the log has that at `position`. Call `follow_intervals` first."""
        entry: tuple[int, str] | None = self._log.peek()
        if entry is None:
            return None
        ending_position, ending = entry
        if ending_position != position:
            return None
        self._log.advance()
        return ending

    def replay_stop(self, position: int) -> int | None:
        """Up to where the interval's token gives the elements from `position` on, or None if it gives none of them."""
        if self.interval is None or self.is_recording:
            return None
        stop = self.interval.stop
        if (entry := self._log.peek()) is not None:
            next_position, _ = entry
            stop = min(stop, next_position)
        return stop if stop > position else None

    def _restored(self, saved: Any) -> Interval:
        """An interval from a mark, which holds the object itself unless it has been through a state."""
        if isinstance(saved, Interval):
            return saved
        start, data, stop = saved
        return Interval(self._stage_name, ResumeToken(start, data), _Progress(stop))

    # Recording.

    def record_token(self, token: ResumeToken, position: int) -> None:
        """`token` has come with the elements from `position` on. Call `record_progress` afterwards."""
        # An earlier connection's token may hold decisions about elements that never arrived, and this connection's
        # server decides those afresh. So a connection's first token is always decisive.
        decisive = token.decisive or self._progress is None
        if self._progress is not None and self.interval is not None and token.start == self.interval.token.start:
            self.interval.renew(token)
        else:
            if self._progress is None:
                self._progress = _Progress(position)
            self.interval = Interval(self._stage_name, token, self._progress)
            self._interval_is_logged = False
        if decisive and not self._interval_is_logged:
            self._log.write((token.start, self.interval))
            self._interval_is_logged = True

    def record_progress(self, position: int) -> None:
        """The open connection has brought the elements before `position`."""
        if self._progress is not None:
            self._progress.advance_to(position)

    def record_disconnect(self) -> None:
        """The connection has gone, so its intervals grow no more."""
        self._progress = None

    def record_ending(self, position: int, ending: str) -> None:
        self._log.write((position, ending))
