"""The node and the stage of `cache`. The stage serves what is stored, and then computes and stores the rest."""

import enum
import weakref
from bisect import bisect_right
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

from asyncpipe._checkpoint.marks import Mark, Unsaveable, state_mismatch
from asyncpipe._checkpoint.schemas import Schema
from asyncpipe._codec.codec import EncodeError
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures, describe_location
from asyncpipe._engine.node import Cardinality, Node, Unary
from asyncpipe._engine.pacing import CallTimer
from asyncpipe._engine.port import ColumnPort
from asyncpipe._engine.runs import AnyRun, as_rows
from asyncpipe._engine.session import Session
from asyncpipe._engine.speculation import Overrun
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.cache.disk import DiskStore
from asyncpipe._ops.cache.folder import CacheLocation
from asyncpipe._ops.cache.identity import Identifier
from asyncpipe._ops.cache.memory import MemorySlot, MemoryStore
from asyncpipe._ops.cache.state import CacheMarkState, LatestSeeds, ProgressTracker, SavedState, Upstream, cache_schema
from asyncpipe._ops.cache.store import Contents, Recording, Store
from asyncpipe.errors import CheckpointError, DataError


class _Shared:
    """What the stages of one cache node share, on whichever threads they run. A pickled copy starts empty."""

    def __init__(self) -> None:
        self._slot = MemorySlot()
        self._identifier: Identifier | None = None
        # What the rounds of each running pass share.
        self._passes: weakref.WeakKeyDictionary[Session, tuple[MemorySlot | CacheLocation, LatestSeeds]]
        self._passes = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shared, ()

    def open_store(self, node: "Cache", context: Context) -> tuple[Store, LatestSeeds]:
        if context.session not in self._passes:
            self._passes[context.session] = (self._new_location(node), LatestSeeds())
        location, latest_seeds = self._passes[context.session]
        if isinstance(location, CacheLocation):
            return DiskStore(context, location), latest_seeds
        return MemoryStore(self._slot, location), latest_seeds

    def _new_location(self, node: "Cache") -> MemorySlot | CacheLocation:
        if node.path is None:
            return MemorySlot()
        if self._identifier is None:
            self._identifier = Identifier(node.input, node.version)
        return CacheLocation(node.path, self._identifier)


@dataclass(eq=False, repr=False)
class Cache(Unary):
    """The node of `cache`. It is immutable, except for `shared`, which holds the elements of a cache in memory."""

    kind = "cache"
    selects = True
    stores_elements = True
    needs_whole_input = True

    path: Path | None
    version: Any
    shared: _Shared = field(default_factory=_Shared)

    def open(self, context: Context, mark: Mark | None) -> Stage:
        store, latest_seeds = self.shared.open_store(self, context)
        return _CacheStage(self.input, context, mark, store, latest_seeds)

    def state_schema(self) -> Schema:
        return cache_schema(self.input)

    def state_is_consistent(self, mark: Mark) -> bool:
        return mark.state.link is not None  # The state is the entry of a log, and the schema allows an empty one.

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"version": self.version}

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()


class Mode(enum.Enum):
    """Where a cache's next element comes from. Every stage begins in READ, and leaves it at most once."""

    READ = enum.auto()  # It is served from the store.
    # It is computed and appended to the store. Storing stops at a failed element, or when it has become pointless.
    WRITE = enum.auto()
    # It is computed and not stored, because the store does not hold the elements that this pass has given so far. That
    # happens to a restored pass, and to one whose files are deleted while it reads them.
    BYPASS = enum.auto()


class _CacheStage(Stage):
    """Chooses the mode, and serves the stored elements. It runs on the loop.

    Whatever happens to the store, the elements that one pass gives, over any number of restores, are one sequence that
    the upstream could have given.
    """

    def __init__(
        self, upstream: Node, context: Context, mark: Mark | None, store: Store, latest_seeds: LatestSeeds
    ) -> None:
        super().__init__(context)
        saved = SavedState.of(mark)
        if saved.contents is not None:
            store.load(saved.contents)
        self._store = store
        self._mode: Mode | None = None  # None until the store has been opened.
        self._next = 0 if mark is None else mark.base  # The same as `position`, except while `restore` refills.
        self._resumed_at = 0 if mark is None else mark.position
        self._tracker = ProgressTracker(saved.progress, latest_seeds)
        self._upstream = Upstream(context, upstream, self._tracker, saved)
        self._recorder = _Recorder(context.name, store, self._tracker, context.shared(CallTimer))
        # A `take` of all the elements never asks for the end, so the cache is complete once it has its length. A
        # length that is only declared does not count, since it proves true only when the end is asked for.
        self._length = None if any(node.declares_length for node in upstream.walk()) else upstream.cardinality()
        if mark is not None:
            self._mark_state().take_over(mark)

    async def pull(self, n: int) -> AnyRun:
        readable = await self._prepare()
        if (saved := self._tracker.saved) is not None and self._next < saved.given:
            n = min(n, saved.given - self._next)
        if self._mode is not Mode.READ:
            return await self._compute(n)
        if not readable:
            return []
        run = await self._store.read(self._next, min(n, readable))
        self._advance(len(run))
        return run

    async def skip(self, n: int) -> int | None:
        readable = await self._prepare()
        if self._mode is Mode.BYPASS:
            return await self._skip_in_bypass(n)
        if self._mode is Mode.READ:
            skipped = min(n, readable)
        elif self._recorder.is_storing:
            return None  # Skipped elements must be stored too, so the port has to pull them.
        else:
            skipped = await self._upstream.ensure_open(self._next).skip(n)
        self._advance(skipped)
        return skipped

    async def restore(self) -> None:
        await self._open_store()
        saved = self._tracker.saved
        if saved is None:
            return
        self._tracker.begin_replay()
        self._upstream.follow_log(self._next)
        if saved.given and not await saved.agrees_with(self._store, self._upstream.node):
            self._begin_bypass()
        elif self._store.end < self._next:
            if saved.can_refill(self._store, self._resumed_at):
                await self._refill()
            else:
                self._begin_bypass()

    def mark(self) -> Mark:
        return self._mark_state().as_mark(self._next)

    def close(self) -> None:
        self._recorder.close()

    @property
    def lazy(self) -> bool:
        port = self._upstream.port
        return self._mode is Mode.BYPASS and (port is None or port.stage.lazy)

    def locate(self, position: int) -> str | None:
        port = self._upstream.port
        return None if port is None else port.stage.locate(position)

    def expect_batches(self, size: int, start: int) -> None:
        self._store.expect_batches()

    def _mark_state(self) -> CacheMarkState:
        upstream = self._upstream
        return CacheMarkState(
            self.context.name, upstream.mark(), upstream.cursor, self._tracker, self._recorder.contents
        )

    def _advance(self, count: int) -> bool:
        """Move past `count` elements. Returns whether a replay has thereby reached another saved upstream mark."""
        self._next += count
        self._tracker.advance(self._next, self._store.committed)
        return self._tracker.saved is not None and self._upstream.follow_log(self._next)

    # Choosing the mode.

    async def _open_store(self) -> None:
        store = self._store
        self._mode = Mode.READ
        if self._tracker.saved is None:
            self._upstream.cut_log()
        await store.open()
        if store.end and not store.complete:
            last = await store.metadata(store.end - 1)
            if last is None or last.end_mark is None:  # Nothing could follow these elements, so start from scratch.
                await store.abandon(remove=False)

    async def _prepare(self) -> int:
        """Settle the mode for the next element, and say how many elements may now be read from the store.

        If that is none and the mode is still READ, the data has ended.
        """
        if self._mode is None:
            await self._open_store()
        saved = self._tracker.saved
        # A speculative read may go on to elements that the saved pass never gave, which are new to the log.
        if saved and (not self.context.replaying or (self._next >= saved.given and self.context.may_be_overrun)):
            self._tracker.end_replay(self._next)
            self._upstream.log_mark(self._next, self._upstream.mark())
        if self._mode is not Mode.READ:
            return 0
        store = self._store
        saved = self._tracker.saved
        if saved is not None and self._next >= saved.given and not saved.can_find_end(store):
            self._begin_bypass()
        elif self._next < store.end:
            return await self._prepare_to_read()
        elif saved is not None and self._next < saved.given and not saved.can_refill(store, self._resumed_at):
            self._begin_bypass()
        elif not store.complete:
            await self._begin_writing()
        return 0

    async def _prepare_to_read(self) -> int:
        """Make the latest waypoint the upstream's mark, and say how many elements lie before the next one."""
        store = self._store
        previous = self._upstream.mark()
        segment = await store.metadata(self._next)
        if segment is None:
            if isinstance(previous, Unsaveable):
                raise DataError(
                    f"{self.context.name}: the cache was deleted while it was being read, and its input cannot carry "
                    "on from the middle; start the pass again"
                )
            self._begin_bypass()
            return 0
        passed = bisect_right(segment.positions, self._next)
        mark = segment.waypoints[passed - 1] if passed else previous
        if segment.unsaveable_reason is not None and not isinstance(mark, Unsaveable):
            mark = Unsaveable(segment.unsaveable_reason)
        if mark is not previous or segment.writer != self._tracker.progress.writer:
            self._tracker.begin_reading(segment, store.identity)
            self._upstream.log_mark(self._next, mark)
        stop = segment.positions[passed] if passed < len(segment.positions) else store.end
        return stop - self._next

    async def _begin_writing(self) -> None:
        """Open the upstream where the stored elements end, with the seeds that they were made with."""
        store = self._store
        tracker = self._tracker
        last = await store.metadata(store.end - 1) if store.end else None
        if store.end and last is None:
            self._begin_bypass()
            return
        self._mode = Mode.WRITE
        await store.start_writing()
        seeds = tracker.choose_seeds(self._upstream.node, self.context) if last is None else last.seeds
        tracker.begin_writing(seeds, store.identity, reproducible=last is None or last.reproducible)
        try:
            port = self._upstream.open(tracker.progress.first_mark if last is None else last.end_mark, self._next)
            allow_pickle = self.context.session.options.allow_pickle
            self._recorder.start(Recording.start(seeds, tracker.decisions, port.mark(), allow_pickle=allow_pickle))
            if last is not None:
                await port.skip(0)  # Restoring is lazy, and its error must be raised here.
        except CheckpointError as error:
            if last is not None:
                await store.abandon(remove=True)
                error.add_note(f"{self.context.name} could not carry on its unfinished pass; the next starts afresh")
            raise

    def _begin_bypass(self) -> None:
        self._mode = Mode.BYPASS
        self._tracker.begin_bypass()

    # Computing.

    async def _refill(self) -> None:
        """Compute and store the elements between the end of the store and the restored position."""
        position = self._next
        self._next = self._store.end
        await self._begin_writing()
        while self._next < position:
            if not await self._compute(position - self._next):
                raise state_mismatch(self.context.name, f"it had given {position} elements, and now ends before that")

    async def _compute(self, n: int) -> AnyRun:
        port = self._upstream.ensure_open(self._next)
        if self._mode is Mode.BYPASS:
            stop = self._upstream.next_logged_position()
            run = await port.pull(n if stop is None else min(n, stop - self._next))
            await self._advance_in_bypass(len(run))
            return run
        run = await self._recorder.pull(port, self._next, n)
        self._advance(len(run))
        if not run or self._next == self._length:
            await self._recorder.finish(complete=True)
        return run

    async def _skip_in_bypass(self, n: int) -> int:
        stop = self._upstream.next_logged_position()
        if stop is not None and stop <= self._next + n:
            skipped = stop - self._next  # The upstream will be opened at that mark, so it need not get there itself.
        else:
            skipped = await self._upstream.ensure_open(self._next).skip(n)
        await self._advance_in_bypass(skipped)
        return skipped

    async def _advance_in_bypass(self, count: int) -> None:
        """Each saved mark holds only the decisions up to the next, so a replay opens the upstream anew at each."""
        if self._advance(count):
            await self._upstream.aclose()


class _Recorder:
    """Does the work of WRITE: it pulls from the upstream, and appends to the store up to the first failed element.

    It is used on the loop, except `contents`. Marks keep it alive, so it holds neither the context nor the port.
    """

    def __init__(self, stage: str, store: Store, tracker: ProgressTracker, timer: CallTimer) -> None:
        self._stage = stage
        self._store = store
        self._tracker = tracker
        self._timer = timer  # Encoding runs on the loop, so a run must be short enough to encode in one time slice.
        self._recording: Recording | None = None
        self._checks_each = False  # Set once an element could not be stored, since there may be more like it.

    @property
    def is_storing(self) -> bool:
        return self._recording is not None

    def contents(self) -> Contents | None:
        return self._store.contents(self._recording)

    def start(self, recording: Recording) -> None:
        self._recording = recording
        self._tracker.set_writer(recording.writer)

    async def pull(self, port: ColumnPort, position: int, n: int) -> AnyRun:
        """The upstream's next run, which begins at `position`. An element that cannot be stored becomes a failure."""
        if not self._store.accepting:
            await self.finish(complete=False)
        doubts = port.doubts
        run = await port.pull(n if self._recording is None else min(n, self._timer.stride))
        if self._recording is not None and port.doubts > doubts and port.context.may_be_overrun:
            raise Overrun  # What is stored cannot be taken back.
        if self._checks_each:
            run = self._fail_unstorable(run, position)
        if self._recording is None or not run:
            return run
        return await self._record(self._recording, run, position, port)

    async def finish(self, *, complete: bool) -> None:
        """Stop storing, unless it has stopped already."""
        recording = self._recording
        if recording is not None:
            await self._store.finish(recording, complete=complete)
            self._recording = None
            self._tracker.end_writing(self._store.committed, stopped_at=None if complete else recording.end.position)

    def close(self) -> None:
        self._store.close(self._recording)

    async def _record(self, recording: Recording, run: AnyRun, position: int, port: ColumnPort) -> AnyRun:
        started = perf_counter()
        good = _count_before_failure(run)
        try:
            stored = self._store.append(run[:good]) if good else []
        except EncodeError:
            if self._checks_each:
                raise
            self._checks_each = True
            return await self._record(recording, self._fail_unstorable(run, position), position, port)
        self._timer.learn(len(run), started)
        if good < len(run):
            self._recording = recording.extended_to(recording.end.at(position + good))
            await self.finish(complete=False)
            return RunWithFailures(as_rows(stored) + as_rows(run[good:]))
        if position == 0:
            first_mark, _ = recording.encode_mark(recording.end)
            self._tracker.set_first_mark(first_mark)
        # The recording is brought up to date before the wait, since the stage may be saved or closed during it.
        self._recording = recording.extended_to(port.mark())
        self._recording = await self._store.commit_if_due(self._recording)
        return stored

    def _fail_unstorable(self, run: AnyRun, position: int) -> AnyRun:
        checked = RunWithFailures(as_rows(run))
        for offset, element in enumerate(checked):
            try:
                if type(element) is not Failure:
                    self._store.check(element)
            except EncodeError as error:
                checked[offset] = Failure(error, element, describe_location(self._stage, position + offset))
        return checked


def _count_before_failure(run: AnyRun) -> int:
    types = list(map(type, run)) if type(run) is RunWithFailures else []
    return types.index(Failure) if Failure in types else len(run)
