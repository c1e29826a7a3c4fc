"""What a saved state says about a cache, so that it resumes whether the store is by then complete, partial or gone."""

from typing import Any, NamedTuple

from asyncpipe._checkpoint.marks import Deferred, SaveOptions, Unsaveable
from asyncpipe._checkpoint.replay_log import LogCursor, LogUsage
from asyncpipe._ops.cache.notes import Origin, Recording, SegmentMetadata, UpstreamMark
from asyncpipe._ops.cache.store import Store


class Visit:
    """What the rounds of one pipeline share."""

    origin: Origin | None = None  # of the latest, for those that find nothing stored


class Trace(NamedTuple):
    """Which sequence of elements a stage was giving, and how far it had got. Part of the state format."""

    origin: Origin | None = None
    identity: bytes = b""
    writer: str = ""  # who stored the latest element, if anyone did
    settled: bool = True
    reach: int = 0
    kept: int = 0  # how many elements were safely stored
    stopped: int | None = None  # where storing was given up
    start: bytes | None = None  # upstream's first mark; filling the store again from it checks the files' sizes

    @staticmethod
    def thawed(fields: Any) -> "Trace":
        origin, *rest = fields
        return Trace(origin and Origin(*origin), *rest)


class Tracker:
    """The latest trace of a stage. Every mark refers to it, because a mark speaks for later positions too."""

    def __init__(self, trace: Trace, store: Store, stage: str) -> None:
        self.trace = trace
        self.past = trace if trace.reach else None  # the restored trace, which holds until the replay is over
        self.unsettled = LogUsage()
        self.recording: Recording | None = None
        self._store = store
        self._stage = stage

    def update(self, **changes: Any) -> None:
        self.trace = self.trace._replace(**changes)

    def freeze(self, saving: SaveOptions) -> tuple[Trace, Any]:
        trace = self.past or self.trace
        if not trace.settled or self.unsettled.value:
            trace = trace._replace(settled=False, start=None)
        return trace, self._store.contents(self.recording, self._stage) if saving.caches else None


class CacheMarkState(Deferred):
    """A cache's part of a mark: a way to resume upstream, the ways for later positions, and the trace.

    It is saved as the one entry of a tape, which a restored stage overwrites. So the mark that the stage was built
    from, which others may hold on to, is saved as any later one is: with the cache's contents only if asked.
    """

    __slots__ = ("legs", "tracker", "way")

    def __init__(self, way: UpstreamMark, legs: LogCursor, tracker: Tracker) -> None:
        self.way = way
        self.legs = legs
        self.tracker = tracker

    def freeze(self, saving: SaveOptions) -> Any:
        trace, contents = self.tracker.freeze(saving)
        if (
            contents is not None
            and contents[2]
            and (refusal := SegmentMetadata.decode(contents[1]).refusal) is not None
        ):
            return refusal, LogCursor(), trace, contents  # upstream cannot be saved, and will never be needed
        return Unsaveable(self.way) if isinstance(self.way, str) else self.way, self.legs, trace, contents
