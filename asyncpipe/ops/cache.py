"""cache: follow what is stored as far as it goes, then carry on upstream and store the rest."""

from __future__ import annotations

import weakref
from bisect import bisect_right
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from asyncpipe.engine.context import Context
from asyncpipe.engine.failure import Failure, Flawed
from asyncpipe.engine.keys import Scope
from asyncpipe.engine.mark import Deferred, Mark, Saving, Unsaveable, state_of
from asyncpipe.engine.node import Cardinality, Unary
from asyncpipe.engine.port import Port
from asyncpipe.engine.seeding import drawn_seedings
from asyncpipe.engine.session import Session
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.tape import Used
from asyncpipe.errors import CheckpointError, DataError
from asyncpipe.ops.cache_disk import DiskStore, Site
from asyncpipe.ops.cache_identity import Identifier
from asyncpipe.ops.cache_notes import Note, Origin, Recording, Way, thawed
from asyncpipe.ops.cache_store import MemoryStore, Shelf, Store
from asyncpipe.sources.files.halt import Halt
from asyncpipe.storage.codec import EncodeError


class _Visit:
    """What the rounds of one pipeline share."""

    origin: Origin | None = None  # of a round that reached the end, for later ones that find nothing stored
    site: Site | None = None


class _Shared(Shelf):
    """What a cache node remembers between passes. A copy sent to another process starts afresh."""

    def __init__(self) -> None:
        self.visits: weakref.WeakKeyDictionary[Session, _Visit] = weakref.WeakKeyDictionary()
        self.identifier: Identifier | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shared, ()


@dataclass(eq=False, repr=False)
class Cache(Unary):
    kind = "cache"

    path: Path | None
    version: Any
    shared: _Shared = field(default_factory=_Shared)

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _Caching(self, context, mark)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    def ingredients(self) -> dict[str, Any]:
        return {"version": self.version}


class _Trace(NamedTuple):
    """Which sequence of elements a stage was giving, and how far it had got. It tells a restore if a store fits."""

    origin: Origin | None
    writer: str = ""
    settled: bool = True
    reach: int = 0
    kept: int | None = 0  # how many of them were safely stored; None if storing was given up
    start: Way = None  # upstream's first mark, from which a memory cache is filled again
    contents: Any = None


class _Tracker(Deferred):
    """Stands in every mark of a stage for its latest trace, because a mark speaks for later positions too."""

    def __init__(self, trace: _Trace, store: Store, stage: str) -> None:
        self.trace = trace
        self.unsettled = Used()
        self.recording: Recording | None = None
        self._store = store if isinstance(store, MemoryStore) else None
        self._stage = stage

    def freeze(self, saving: Saving) -> Any:
        trace = self.trace
        contents = self._store.contents(self.recording, self._stage) if self._store and saving.caches else None
        settled = trace.settled and not self.unsettled.value
        return trace._replace(settled=settled, start=trace.start if settled else None, contents=contents)


class _Caching(Stage):
    """Its mark has a way to resume upstream, should the store be gone, and a trace, to see if the store still fits.

    Its tape has legs: a position, and the way that holds from there on. The first leg after a restore has the new
    trace too, for the sake of the restored mark.
    """

    def __init__(self, node: Cache, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._node = node
        self._visit = node.shared.visits.setdefault(context.session, _Visit())
        self._at = mark.base if mark else 0
        self._way: Way
        self._way, trace, cursor = state_of(mark, (None, None, None))
        self._tape = context.tape(cursor)
        traces = [found for found in (trace, *(leg[2] for leg in self._tape.cursor)) if found is not None]
        saved = _restored(traces[-1]) if traces else _Trace(self._visit.origin)
        self._past = saved if saved.reach else None  # set until the replay is over
        self._store: Store = (
            MemoryStore(node.shared, saved.contents) if node.path is None else DiskStore(context, self._site)
        )
        self._tracker = _Tracker(saved._replace(contents=None), self._store, context.name)
        self._announced = mark is None
        self._started = False
        self._following = True  # reading the store
        self._astray = False  # the store does not have this sequence
        self._checking = False  # an element could not be stored, so each further one is tried singly
        self._flawless = True
        self._upstream: Port | None = None
        self._total = node.cardinality()

    def _site(self, halt: Halt) -> Site:
        node, shared = self._node, self._node.shared
        assert node.path is not None
        if self._visit.site is None:
            shared.identifier = shared.identifier or Identifier(node.input, node.version)
            self._visit.site = Site(node.path, shared.identifier, halt)
        return self._visit.site

    def mark(self) -> Mark:
        live = self._upstream is not None and (self._past is None or self._astray)
        way = self._upstream.mark() if self._upstream is not None and live else self._way
        trace = self._tracker if self._past is None else self._past._replace(contents=None)
        return Mark(self._at, (way, trace, self._tape.cursor))

    async def restore(self) -> None:
        await self._start()
        past, store, base = self._past, self._store, self._at
        if past is None:
            return
        self._follow_legs()
        if not await self._store_fits(past):
            self._following, self._astray = False, True
            self._update(writer="", kept=None)
        elif store.end < base:
            self._at = store.end
            await self._carry_on()
            while self._at < base and await self._compute(base - self._at):
                pass
            if self._at < base:
                raise CheckpointError(f"{self.context.name}: it had given {base} elements, and now ends before that")

    async def _store_fits(self, past: _Trace) -> bool:
        store = self._store
        if store.end < past.reach and (
            store.complete or not past.settled or past.kept is None or past.kept > store.end
        ):
            return False
        if not store.end:
            return True
        note = await store.note(min(store.end, past.reach) - 1)
        assert past.origin is not None
        upstream = self._node.input
        return note is not None and (
            note.writer == past.writer
            or (past.settled and note.settled and note.origin.effect(upstream) == past.origin.effect(upstream))
        )

    async def _start(self) -> None:
        store = self._store
        self._started = True
        if self._past is None:
            self._tape.cut()
        await store.open()
        if store.end and not store.complete:
            last = await store.note(store.end - 1)
            if last is None or last.end is None:
                await store.reject(remove=False)

    async def _prepare(self) -> None:
        if not self._started:
            await self._start()
        if self._past is not None and not self.context.replaying:
            self._past = None
            self._leg(self._way if self._upstream is None else self._upstream.mark())

    def _leg(self, way: Way) -> None:
        """Note that `way` holds from here on."""
        if self._past is not None:
            return
        self._way, trace = way, self._tracker.trace
        leg = self._at, way, None if self._announced else self._tracker
        self._announced = True
        if trace.settled and not (trace.origin and trace.origin.effect(self._node.input)):
            self._tape.insert(leg)  # a fresh stage would give the same elements, so states need not keep this
        else:
            self._tape.write(leg)

    def _follow_legs(self) -> bool:
        moved = False
        while self._past is not None and (leg := self._tape.peek()) is not None and leg[0] <= self._at:
            self._tape.advance()
            self._way, moved = leg[1], True
        return moved

    def _update(self, **changes: Any) -> None:
        self._tracker.trace = self._tracker.trace._replace(**changes)

    async def pull(self, n: int) -> list[Any]:
        await self._prepare()
        store = self._store
        if self._following and self._at < store.end and (stop := await self._enter(self._at)):
            run = await store.read(self._at, min(n, stop - self._at))
            self._moved(len(run))
            return run
        if self._following and store.complete:
            self._visit.origin = self._tracker.trace.origin
            return []
        if self._following:
            await self._carry_on()
        return await self._compute(n)

    async def skip(self, n: int) -> int | None:
        await self._prepare()
        if self._following and self._at < self._store.end:
            n = min(n, self._store.end - self._at)
            if await self._enter(self._at + n - 1):
                self._moved(n)
                return n
        if self._following or self._tracker.recording is not None:
            return None  # what is skipped must be stored all the same
        if self._astray and self._past is not None and (leg := self._tape.peek()) and leg[0] <= self._at + n:
            n = leg[0] - self._at
        else:
            n = await self._port().skip(n)
        await self._computed(n)
        return n

    @property
    def lazy(self) -> bool:
        return self._astray and self._upstream is not None and self._upstream.stage.lazy

    def locate(self, position: int) -> str | None:
        return self._upstream and self._upstream.stage.locate(position)

    async def _enter(self, position: int) -> int | None:
        """Get ready to read the stored element at `position`. Gives where its leg ends, or None if it has vanished."""
        note = await self._store.note(position)
        if note is None:
            self._following, self._astray = False, True
            self._update(writer="", kept=None)
            if isinstance(self._way, Unsaveable):
                raise DataError(
                    f"{self.context.name}: the cache was deleted while it was being read, and its input cannot carry "
                    "on from the middle; start the pass again"
                )
            return None
        index = bisect_right(note.positions, position)
        way: Way = note.waypoints[index - 1] if index else self._way
        if note.refusal is not None and not isinstance(way, Unsaveable):
            way = Unsaveable(note.refusal)
        trace = self._tracker.trace
        if way is not self._way or trace.writer != note.writer:
            start = way if self._node.path is None else None
            self._update(origin=note.origin, writer=note.writer, settled=note.settled, start=start)
            self._leg(way)
        return note.positions[index] if index < len(note.positions) else self._store.end

    def _moved(self, count: int) -> None:
        self._at += count
        self._update(reach=self._at, kept=min(self._at, self._store.durable))
        self._follow_legs()

    async def _carry_on(self) -> None:
        """From the end of what is stored, with the epoch and seeds that it was stored with."""
        store, tracker = self._store, self._tracker
        note: Note | None = await store.note(store.end - 1) if store.end else None
        self._following = False
        if store.end and note is None:
            self._astray = True
            self._update(writer="", kept=None)
            return
        origin = note.origin if note else tracker.trace.origin or Origin.here(self._node.input, self.context)
        self._update(origin=origin, settled=note is None or note.settled)
        await store.begin()
        port = self._open(note.end if note else tracker.trace.start)
        tracker.unsettled.value |= not tracker.trace.settled
        tracker.recording = Recording.start(origin, tracker.unsettled, self.context, port.mark())
        start = port.mark() if self._node.path is None and not note else tracker.trace.start
        self._update(writer=tracker.recording.writer, start=start)
        self._leg(port.mark())
        if note is not None:
            try:
                await port.skip(0)
            except CheckpointError as error:
                await store.reject(remove=True)
                error.add_note(f"{self.context.name} could not carry on its unfinished pass; the next starts afresh")
                raise

    def _open(self, way: Way) -> Port:
        context, node = self.context, self._node.input
        origin = self._tracker.trace.origin or Origin.here(node, context)
        self._update(origin=origin)
        context.session.drawn.update(zip(drawn_seedings(node), origin.drawn, strict=False))
        mark = thawed(way, context)
        self._upstream = context.open(
            node,
            mark and mark.at(self._at),
            scope=Scope(origin.epoch, origin.path),
            used=self._tracker.unsettled,
            pass_seed=origin.seed,
        )
        return self._upstream

    def _port(self) -> Port:
        if self._upstream is not None:
            return self._upstream
        port = self._open(self._way)
        self._leg(port.mark())
        return port

    async def _compute(self, n: int) -> list[Any]:
        tracker = self._tracker
        if tracker.recording is not None and not await self._store.ready():
            await self._stop_storing(complete=False)
        if self._astray and self._past is not None and (leg := self._tape.peek()):
            n = min(n, leg[0] - self._at)
        run = await self._port().pull(n)
        if tracker.recording is not None or self._checking:
            run = await self._record(run)
        self._flawless &= type(run) is not Flawed or Failure not in map(type, run)
        await self._computed(len(run))
        if self._flawless and (not run or self._at == self._total):  # a `take` may never ask for the end
            self._visit.origin = tracker.trace.origin
            await self._stop_storing(complete=True)
        return run

    async def _computed(self, count: int) -> None:
        self._at += count
        self._update(reach=self._at, kept=self._store.durable if self._tracker.recording else None)
        if self._follow_legs() and self._astray and self._upstream is not None:
            upstream, self._upstream = self._upstream, None
            await upstream.aclose()

    async def _record(self, run: list[Any]) -> list[Any]:
        store, tracker = self._store, self._tracker
        if self._checking:
            run = self._checked(run)
        if tracker.recording is None or not run:
            return run
        assert self._upstream is not None
        kinds = list(map(type, run)) if type(run) is Flawed else []
        good = kinds.index(Failure) if Failure in kinds else len(run)
        try:
            copies = await store.add(run[:good]) if good else []
        except EncodeError:
            if self._checking:
                raise
            self._checking = True
            return await self._record(run)
        if good == len(run):
            tracker.recording = tracker.recording.to(self._upstream.mark())
            tracker.recording = await store.keep(tracker.recording)
            return copies
        tracker.recording = tracker.recording.to(tracker.recording.tail.at(self._at + good))
        await self._stop_storing(complete=False)
        return Flawed(copies + run[good:])

    def _checked(self, run: list[Any]) -> list[Any]:
        checked = Flawed(run)
        for offset, element in enumerate(run):
            try:
                if type(element) is not Failure:
                    self._store.check(element)
            except EncodeError as error:
                checked[offset] = Failure(error, element, self.context.place(self._at + offset))
        return checked

    async def _stop_storing(self, complete: bool) -> None:
        if (recording := self._tracker.recording) is not None:
            await self._store.finish(recording, complete)
            self._tracker.recording = None
            self._update(kept=self._store.durable if complete else None)

    def close(self) -> None:
        self._store.close(self._tracker.recording)


def _restored(trace: Any) -> _Trace:
    if isinstance(trace, _Tracker):  # a mark that was never saved
        return _restored(trace.freeze(Saving()))
    origin, *rest = trace
    return _Trace(origin and Origin(*origin), *rest)
