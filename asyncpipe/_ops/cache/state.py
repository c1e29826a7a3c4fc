"""A cache's mark, and what a restored pass may do with the store that it finds.

By the time a state is restored, the store may be complete, partial, gone, or filled by another pass in another order.
So the mark does not say "read the store from here". It has four parts, in this order:

1. an *upstream mark*, from which the elements at the mark's position can be computed again;
2. a log of `(position, upstream mark)` for later positions, since each holds only the decisions up to the next;
3. the `CacheProgress`, by which the restored stage tells whether the store holds the sequence that it was giving;
4. the contents of a cache in memory, if the user asked for them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from asyncpipe._checkpoint.encoding import thaw
from asyncpipe._checkpoint.marks import Deferred, Mark, SaveOptions, Unsaveable
from asyncpipe._checkpoint.replay_log import LogCursor, LogUsage
from asyncpipe._checkpoint.schemas import Either, MarkOf, Schema, check_mark, count, log_of, optional
from asyncpipe._codec import codec
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Node, drawn_seedings
from asyncpipe._engine.port import ColumnPort
from asyncpipe._ops.cache.store import (
    CONTENTS_SCHEMA,
    SEEDS_SCHEMA,
    Contents,
    PassSeeds,
    SavedContents,
    SegmentMetadata,
    Store,
)
from asyncpipe.errors import CheckpointError

# A mark of the upstream: as it is, or encoded as a waypoint, or None for the very start. If the upstream cannot be
# saved, it is the reason instead, which is plain text when it comes from a state.
UpstreamMark = Mark | bytes | None | Unsaveable | str

_NOT_STORING = -1  # The `stopped_at` of a pass that bypasses the store.


def cache_schema(upstream: Node) -> Schema:
    """The schema of the state of a cache over `upstream`."""
    mark = Either(None, str, bytes, MarkOf(upstream))
    stopped_at = Either(None, _NOT_STORING, count)
    progress = optional(SEEDS_SCHEMA), bytes, str, bool, count, count, stopped_at, optional(bytes)
    return log_of((mark, log_of((count, mark)), progress, optional(CONTENTS_SCHEMA)))


class CacheProgress(NamedTuple):
    """Which sequence of elements a stage was giving, and how far it had got.

    It is immutable, and the order of the fields is part of the state format.
    """

    seeds: PassSeeds | None = None
    identity: bytes = b""  # That of the store.
    writer: str = ""  # Who stored the latest element, if anybody did.
    reproducible: bool = True  # As in `SegmentMetadata`.
    given: int = 0  # How many elements the stage has given or skipped.
    committed: int = 0  # How many of those were safely stored.
    stopped_at: int | None = None  # The position at which storing was given up, if it was.
    # The upstream's first waypoint. A store is filled again from this mark, and not from scratch, since restoring the
    # upstream checks that its files have kept their sizes.
    first_mark: bytes | None = None

    async def agrees_with(self, store: Store, upstream: Node) -> bool:
        """Whether the stored elements, as far as they go, are those that this pass gave."""
        if store.identity != self.identity or (store.complete and store.end < self.given):
            return False
        if not store.end:
            return True
        stored = await store.metadata(min(store.end, self.given) - 1)
        if stored is None or self.seeds is None:
            return False
        if stored.writer == self.writer:
            return True
        same_seeds = stored.seeds.relevant_to(upstream) == self.seeds.relevant_to(upstream)
        return self.reproducible and stored.reproducible and same_seeds

    def can_find_end(self, store: Store) -> bool:
        """Whether a replay finds the end after the last element that was given, without the upstream's saved logs."""
        return self.reproducible or (store.complete and store.end == self.given)

    def can_refill(self, store: Store, resumed_at: int) -> bool:
        """Whether the restored pass should compute and store the elements that `store` lacks, though it gave them.

        They must come out the same, and the cost must be only that of the elements which were never committed.
        """
        was_storing = self.stopped_at is None or resumed_at <= self.stopped_at
        return self.reproducible and was_storing and self.committed <= store.end


class LatestSeeds:
    """The seeds of one pass's latest round, for a later round that finds nothing stored. It is used on the loop."""

    def __init__(self) -> None:
        self.value: PassSeeds | None = None

    def set(self, seeds: PassSeeds | None) -> None:
        self.value = seeds


class ProgressTracker:
    """Holds a stage's latest progress. The stage updates it on the loop, and any thread may call `for_saving`.

    Every mark refers to the tracker and not to a copy, since `Mark.at` makes a mark stand for later positions too.

    Attributes:
        progress: The latest.
        saved: That of the state which is being replayed, until the replay is over.
        decisions: Whether the upstream has logged any, or had done so in the pass that this one carries on.
    """

    def __init__(self, progress: CacheProgress, latest_seeds: LatestSeeds) -> None:
        self.progress = progress
        # An upstream that has given nothing may still have decided something, on its way to the end.
        self.saved = progress if progress.given or not progress.reproducible else None
        self.decisions = LogUsage()
        self._latest_seeds = latest_seeds

    def for_saving(self) -> CacheProgress:
        progress = self.saved or self.progress
        if progress.reproducible and not self.decisions.value:
            return progress
        return progress._replace(reproducible=False, first_mark=None)

    def choose_seeds(self, upstream: Node, context: Context) -> PassSeeds:
        """The seeds with which to open the upstream. Once chosen, they stay."""
        seeds = self.progress.seeds or self._latest_seeds.value or PassSeeds.of(upstream, context)
        self._update(seeds=seeds)
        return seeds

    def begin_replay(self) -> None:
        self._latest_seeds.set(self.progress.seeds)

    def end_replay(self, position: int) -> None:
        self.saved = None
        self._update(given=position)

    def advance(self, position: int, committed: int) -> None:
        self.progress = self.progress._replace(given=position, committed=min(position, committed))

    def begin_reading(self, segment: SegmentMetadata, identity: bytes) -> None:
        """The next elements come from `segment`."""
        self._latest_seeds.set(segment.seeds)
        self._update(seeds=segment.seeds, identity=identity, writer=segment.writer, reproducible=segment.reproducible)
        if segment.positions[:1] == [0]:
            self.set_first_mark(segment.waypoints[0])

    def begin_writing(self, seeds: PassSeeds, identity: bytes, *, reproducible: bool) -> None:
        """The next elements are computed and stored. Call this before the upstream is opened."""
        self._latest_seeds.set(seeds)
        self._update(seeds=seeds, identity=identity, reproducible=reproducible, stopped_at=None)
        self.decisions = LogUsage(not reproducible)

    def end_writing(self, committed: int, stopped_at: int | None) -> None:
        self._update(committed=committed, stopped_at=stopped_at)

    def begin_bypass(self) -> None:
        self._update(writer="", stopped_at=_NOT_STORING)

    def set_writer(self, writer: str) -> None:
        self._update(writer=writer)

    def set_first_mark(self, mark: bytes | None) -> None:
        self._update(first_mark=mark)

    def _update(self, **changes: Any) -> None:
        self.progress = self.progress._replace(**changes)


class SavedState(NamedTuple):
    """The four immutable parts of a restored mark. The defaults are those of a new pass."""

    upstream_mark: UpstreamMark = None
    log: LogCursor | None = None
    progress: CacheProgress = CacheProgress()
    contents: SavedContents | None = None

    @staticmethod
    def of(mark: Mark | None) -> SavedState:
        if mark is None:
            return SavedState()
        entry, _ = mark.state.link
        upstream_mark, log, (seeds, *rest), contents = entry
        progress = CacheProgress(None if seeds is None else PassSeeds(*seeds), *rest)
        return SavedState(upstream_mark, log, progress, contents)


class CacheMarkState(Deferred):
    """A running cache's state in a mark, which any thread may save. Its progress and contents are read only then."""

    __slots__ = ("_contents", "_log", "_stage", "_tracker", "_upstream_mark")

    def __init__(
        self,
        stage: str,
        upstream_mark: UpstreamMark,
        log: LogCursor,
        tracker: ProgressTracker,
        contents: Callable[[], Contents | None],
    ) -> None:
        self._stage = stage
        self._upstream_mark = upstream_mark
        self._log = log
        self._tracker = tracker
        self._contents = contents

    def as_mark(self, position: int) -> Mark:
        """The state goes into the mark as the only entry of a log, which gives `take_over` something to change."""
        return Mark(position, LogCursor((self, LogCursor())))

    def take_over(self, restored: Mark) -> None:
        """Put this state into the mark that the stage was built from.

        Others may hold on to that mark and save it again. It must then carry the contents only if they are asked for.
        """
        restored.state.link = (self, LogCursor())

    def freeze(self, saving: SaveOptions) -> tuple[UpstreamMark, LogCursor, CacheProgress, SavedContents | None]:
        progress = self._tracker.for_saving()
        contents = self._contents() if saving.caches else None
        saved_contents = None if contents is None else contents.to_state(self._stage)
        if contents is not None and contents.complete and contents.metadata.unsaveable_reason is not None:
            # The upstream cannot be saved, but will never be needed. As plain text, the reason does not fail the save.
            return contents.metadata.unsaveable_reason, LogCursor(), progress, saved_contents
        mark = self._upstream_mark
        return Unsaveable(mark) if isinstance(mark, str) else mark, self._log, progress, saved_contents


class Upstream:
    """A cache's input, which is opened only when elements must be computed. It is used on the loop.

    Open or not, it has a mark from which the next element can be computed, and it logs each change of that mark.
    """

    def __init__(self, context: Context, node: Node, tracker: ProgressTracker, saved: SavedState) -> None:
        self.node = node
        self.port: ColumnPort | None = None
        self._context = context
        self._tracker = tracker
        self._mark = saved.upstream_mark  # It counts only while the port is closed.
        self._log = context.replay_log(saved.log)

    @property
    def cursor(self) -> LogCursor:
        return self._log.cursor

    def mark(self) -> UpstreamMark:
        return self._mark if self.port is None else self.port.mark()

    def open(self, mark: UpstreamMark, position: int) -> ColumnPort:
        """Open it at `position`, which is at or after `mark`, with the seeds of the elements before it."""
        context = self._context
        seeds = self._tracker.choose_seeds(self.node, context)
        context.session.drawn.update(zip(drawn_seedings(self.node), seeds.drawn, strict=False))
        scope = context.env.scope._replace(epoch=seeds.epoch, path=seeds.path)
        env = context.env._replace(scope=scope, seed=seeds.seed)
        self.port = ColumnPort(
            context, self.node, self._decode(mark, position), env=env, log_usage=self._tracker.decisions
        )
        self.log_mark(position, self.port.mark())
        return self.port

    def ensure_open(self, position: int) -> ColumnPort:
        return self.port or self.open(self._mark, position)

    async def aclose(self) -> None:
        port = self.port
        if port is not None:
            self.port = None
            await port.aclose()

    # The log.

    def log_mark(self, position: int, mark: UpstreamMark) -> None:
        """From `position` on, elements are computed from `mark`. A replay ignores this, and follows the saved log."""
        if self._tracker.saved is not None:
            return
        # An open port's mark is not kept, since it would keep all the later entries of the upstream's logs alive.
        self._mark = mark if self.port is None else None
        progress = self._tracker.progress
        depends_on_seeds = progress.seeds is not None and bool(progress.seeds.relevant_to(self.node))
        if progress.reproducible and not depends_on_seeds:
            self._log.insert((position, mark))  # A new stage would give the same elements, so this is no decision.
        else:
            self._log.write((position, mark))

    def next_logged_position(self) -> int | None:
        """In a replay, the position at which the next saved mark takes over, if there is one."""
        entry = None if self._tracker.saved is None else self._log.peek()
        return None if entry is None else entry[0]

    def follow_log(self, position: int) -> bool:
        """In a replay, move on to the saved mark that holds at `position`. Returns whether that is another one."""
        moved = False
        while (logged := self.next_logged_position()) is not None and logged <= position:
            _, self._mark = self._log.peek()
            self._log.advance()
            moved = True
        return moved

    def cut_log(self) -> None:
        self._log.cut()

    def _decode(self, mark: UpstreamMark, position: int) -> Mark | None:
        if isinstance(mark, Unsaveable):
            raise CheckpointError(mark.reason)
        if isinstance(mark, str):
            raise CheckpointError(mark)
        if mark is None:
            return None
        context = self._context
        try:
            if isinstance(mark, bytes):
                decoded: Mark = thaw(codec.decode(mark), context.session.options.allow_pickle)
                check_mark(self.node, decoded)
            else:
                decoded = mark
            if decoded.base > position:
                raise ValueError(f"it is past element {position}")
        except (codec.DecodeError, ValueError, TypeError, IndexError) as error:
            raise CheckpointError(f"{context.name}: the position of its input cannot be read: {error}") from error
        return decoded.at(position)
