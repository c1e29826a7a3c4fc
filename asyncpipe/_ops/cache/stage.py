"""The stage of a cache: it follows what is stored as far as that goes, then carries on upstream and stores the rest."""

from bisect import bisect_right
from time import perf_counter
from typing import Any

from asyncpipe._checkpoint.marks import Mark, Unsaveable, state_mismatch
from asyncpipe._checkpoint.replay_log import LogCursor
from asyncpipe._codec.codec import EncodeError
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.node import Node, drawn_seedings
from asyncpipe._engine.pacing import CallTimer
from asyncpipe._engine.port import Port
from asyncpipe._engine.randomness import Scope
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.cache.notes import Origin, Recording, UpstreamMark, thawed
from asyncpipe._ops.cache.store import Store
from asyncpipe._ops.cache.trace import CacheMarkState, Trace, Tracker, Visit
from asyncpipe.errors import CheckpointError, DataError


class Caching(Stage):
    """It follows the store, or fills it, or is astray: the store lacks its sequence, so it only hands upstream on.

    A way is an upstream mark from which the elements here can be computed again. The tape has legs: a position, and
    the way that holds from there on. A replay that is astray goes from leg to leg, as each has only its own decisions.
    """

    def __init__(self, context: Context, input: Node, store: Store, visit: Visit, mark: Mark | None) -> None:
        super().__init__(context)
        self._input, self._store, self._visit = input, store, visit
        self._at = mark.base if mark else 0
        self._resumed_at = mark.position if mark else 0
        self._way: UpstreamMark
        self._way, legs, trace, contents = mark.state.link[0] if mark else (None, None, Trace(), None)
        if contents is not None:
            store.load(contents)
        self._tape = context.replay_log(legs)
        self._tracker = Tracker(Trace.thawed(trace), store, context.name)
        if mark is not None:
            mark.state.link = CacheMarkState(self._way, self._tape.cursor, self._tracker), LogCursor()
        self._started = self._astray = False
        self._following = True
        self._checking = False  # an element could not be stored, so each further one is tried singly
        self._upstream: Port | None = None
        # A length that is only declared shows to be true when the end is asked for.
        declared = any(node.declares_length for node in input.walk())
        self._total = None if declared else input.cardinality()
        self._pace = context.shared(CallTimer)

    def mark(self) -> Mark:
        standing = CacheMarkState(self._current_way(), self._tape.cursor, self._tracker)
        return Mark(self._at, LogCursor((standing, LogCursor())))

    async def restore(self) -> None:
        await self._start()
        past, store, base = self._tracker.past, self._store, self._at
        if past is None:
            return
        self._visit.origin = past.origin
        self._follow_legs()
        if not await self._agrees(past) or (store.end < base and not self._can_refill(past)):
            self._go_astray()
        elif store.end < base:
            self._at = store.end
            await self._carry_on()
            while self._at < base:
                if not await self._compute(base - self._at):
                    raise state_mismatch(self.context.name, f"it had given {base} elements, and now ends before that")

    async def pull(self, n: int) -> list[Any]:
        if stored := min(n, await self._stored()):
            run = await self._store.read(self._at, stored)
            self._advance(len(run))
            return run
        return [] if self._following else await self._compute(n)

    async def skip(self, n: int) -> int | None:
        stored = min(n, await self._stored())
        if self._following:
            self._advance(stored)
            return stored
        if self._tracker.recording is not None:
            return None  # what is skipped must be stored all the same
        n, whole = self._within_leg(n)
        skipped = n if whole else await self._port().skip(n)
        await self._computed(skipped)
        return skipped

    @property
    def lazy(self) -> bool:
        return self._astray and (self._upstream is None or self._upstream.stage.lazy)

    def locate(self, position: int) -> str | None:
        return None if self._upstream is None else self._upstream.stage.locate(position)

    def expect_batches(self, size: int, start: int) -> None:
        self._store.fleeting = True

    def close(self) -> None:
        self._store.close(self._tracker.recording)

    async def _start(self) -> None:
        store = self._store
        self._started = True
        if self._tracker.past is None:
            self._tape.cut()
        await store.open()
        if store.end and not store.complete:
            last = await store.note(store.end - 1)
            if last is None or last.end is None:
                await store.reject(remove=False)

    async def _agrees(self, past: Trace) -> bool:
        """Whether what is stored begins as the saved pass did."""
        store = self._store
        if store.identity != past.identity or (store.complete and store.end < past.reach):
            return False
        if not store.end:
            return True
        note = await store.note(min(store.end, past.reach) - 1)
        if note is None or past.origin is None:
            return False
        alike = note.origin.effect(self._input) == past.origin.effect(self._input)
        return note.writer == past.writer or (past.settled and note.settled and alike)

    def _can_refill(self, past: Trace) -> bool:
        """Whether computing what the store lacks gives the same elements, and costs only what was not committed."""
        storing = past.stopped is None or self._resumed_at <= past.stopped
        return past.settled and storing and past.kept <= self._store.end

    def _go_astray(self) -> None:
        self._following, self._astray = False, True
        self._tracker.update(writer="", stopped=-1)

    async def _stored(self) -> int:
        """How many elements may now be read from the store. If none, and that is not the end, it stops following."""
        store, tracker = self._store, self._tracker
        if not self._started:
            await self._start()
        if tracker.past is not None and not self.context.replaying:
            tracker.past = None
            tracker.update(reach=self._at)
            self._add_leg(self._current_way())
        if not self._following:
            return 0
        if self._at < store.end:
            return await self._enter_leg()
        if tracker.past is not None and self._at < tracker.past.reach and not self._can_refill(tracker.past):
            self._go_astray()
        elif not store.complete:
            await self._carry_on()
        return 0

    async def _enter_leg(self) -> int:
        note = await self._store.note(self._at)
        if note is None:
            if isinstance(self._way, Unsaveable):
                raise DataError(
                    f"{self.context.name}: the cache was deleted while it was being read, and its input cannot carry "
                    "on from the middle; start the pass again"
                )
            self._go_astray()
            return 0
        index = bisect_right(note.positions, self._at)
        way: UpstreamMark = note.waypoints[index - 1] if index else self._way
        if note.refusal is not None and not isinstance(way, Unsaveable):
            way = Unsaveable(note.refusal)
        if way is not self._way or self._tracker.trace.writer != note.writer:
            self._adopt(note.origin, writer=note.writer, settled=note.settled)
            if note.positions[:1] == [0]:
                self._tracker.update(start=note.waypoints[0])
            self._add_leg(way)
        return (note.positions[index] if index < len(note.positions) else self._store.end) - self._at

    def _adopt(self, origin: Origin, **changes: Any) -> None:
        self._visit.origin = origin
        self._tracker.update(origin=origin, identity=self._store.identity, **changes)

    def _current_way(self) -> UpstreamMark:
        return self._way if self._upstream is None else self._upstream.mark()

    def _add_leg(self, way: UpstreamMark) -> None:
        trace = self._tracker.trace
        if self._tracker.past is not None:
            return
        # A live mark is not kept, for it would hold on to upstream's tapes.
        self._way = way if self._upstream is None else None
        if trace.settled and not (trace.origin and trace.origin.effect(self._input)):
            self._tape._insert((self._at, way))  # a fresh stage would give the same elements, so states may drop this
        else:
            self._tape.write((self._at, way))

    def _follow_legs(self) -> bool:
        moved = False
        while self._tracker.past is not None and (leg := self._tape.peek()) is not None and leg[0] <= self._at:
            self._tape.advance()
            self._way, moved = leg[1], True
        return moved

    def _within_leg(self, n: int) -> tuple[int, bool]:
        """`n`, cut at the end of the leg that is being replayed, and whether it reaches that end."""
        leg = self._tape.peek() if self._astray and self._tracker.past is not None else None
        return (leg[0] - self._at, True) if leg is not None and leg[0] <= self._at + n else (n, False)

    def _advance(self, count: int) -> bool:
        self._at += count
        self._tracker.update(reach=self._at, kept=min(self._at, self._store.durable))
        return self._follow_legs()

    async def _carry_on(self) -> None:
        """From the end of what is stored, with the epoch and seeds that it was stored with."""
        store, tracker = self._store, self._tracker
        note = await store.note(store.end - 1) if store.end else None
        if store.end and note is None:
            return self._go_astray()
        self._following = False
        await store.begin()
        origin = note.origin if note else self._origin()
        self._adopt(origin, settled=note is None or note.settled, stopped=None)
        tracker.unsettled.value |= not tracker.trace.settled
        try:
            port = self._open(note.end if note else tracker.trace.start)
            tracker.recording = Recording.start(origin, tracker.unsettled, self.context, port.mark())
            tracker.update(writer=tracker.recording.writer)
            self._add_leg(port.mark())
            if note is not None:
                await port.skip(0)
        except CheckpointError as error:
            if note is not None:
                await store.reject(remove=True)
                error.add_note(f"{self.context.name} could not carry on its unfinished pass; the next starts afresh")
            raise

    def _origin(self) -> Origin:
        return self._tracker.trace.origin or self._visit.origin or Origin.here(self._input, self.context)

    def _open(self, way: UpstreamMark) -> Port:
        context, origin = self.context, self._origin()
        self._tracker.update(origin=origin)
        context.session.drawn.update(zip(drawn_seedings(self._input), origin.drawn, strict=False))
        self._upstream = Port(
            context,
            self._input,
            thawed(way, self._input, self._at, context),
            env=context.env._replace(scope=Scope(origin.epoch, origin.path), seed=origin.seed),
            log_usage=self._tracker.unsettled,
        )
        return self._upstream

    def _port(self) -> Port:
        if self._upstream is not None:
            return self._upstream
        port = self._open(self._way)
        self._add_leg(port.mark())
        return port

    async def _compute(self, n: int) -> list[Any]:
        tracker = self._tracker
        if tracker.recording is not None and not self._store.wanted:
            await self._stop_storing(complete=False)
        n = min(n, self._pace.stride) if tracker.recording is not None else self._within_leg(n)[0]
        run = await self._port().pull(n)
        if self._checking:
            run = self._checked(run)
        if tracker.recording is not None and run:
            run = await self._record(run)
        await self._computed(len(run))
        if not run or self._at == self._total:  # a `take` may never ask for the end
            await self._stop_storing(complete=True)
        return run

    async def _computed(self, count: int) -> None:
        if self._advance(count) and self._astray and self._upstream is not None:
            upstream, self._upstream = self._upstream, None
            await upstream.aclose()

    async def _record(self, run: list[Any]) -> list[Any]:
        tracker, started = self._tracker, perf_counter()
        assert self._upstream is not None and tracker.recording is not None
        kinds = list(map(type, run)) if type(run) is RunWithFailures else []
        good = kinds.index(Failure) if Failure in kinds else len(run)
        try:
            copies = self._store.add(run[:good]) if good else []
        except EncodeError:
            if self._checking:
                raise
            self._checking = True
            return await self._record(self._checked(run))
        self._pace.learn(len(run), started)
        if good < len(run):
            tracker.recording = tracker.recording.to(tracker.recording.tail.at(self._at + good))
            await self._stop_storing(complete=False)
            return RunWithFailures(copies + run[good:])
        if not self._at:
            tracker.update(start=tracker.recording.frozen(tracker.recording.tail)[0])
        tracker.recording = tracker.recording.to(self._upstream.mark())
        tracker.recording = await self._store.keep(tracker.recording)
        return copies

    def _checked(self, run: list[Any]) -> list[Any]:
        checked = RunWithFailures(run)
        for offset, element in enumerate(run):
            try:
                if type(element) is not Failure:
                    self._store.check(element)
            except EncodeError as error:
                checked[offset] = Failure(error, element, self.context.location(self._at + offset))
        return checked

    async def _stop_storing(self, complete: bool) -> None:
        tracker = self._tracker
        if (recording := tracker.recording) is not None:
            await self._store.finish(recording, complete)
            tracker.recording = None
            tracker.update(kept=self._store.durable, stopped=None if complete else recording.tail.position)
