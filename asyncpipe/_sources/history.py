"""The recent positions of a source with `state_dict()`, whose rows may change between a save and a restore.

A mark is a snapshot and a count to skip from there, and skipping by count is wrong if rows have come or gone since. So
a snapshot is taken after every element while that is affordable, and a state starts from the latest that it can. For
what is still skipped or read again, the state has a `Witness`, which the restored source must match.
"""

import copy
from bisect import bisect_right
from operator import itemgetter
from time import perf_counter
from typing import Any

from asyncpipe._checkpoint.marks import Deferred, SaveOptions, Unsaveable, UserValue, Witness
from asyncpipe._checkpoint.snapshots import SnapshotThrottle
from asyncpipe._elements.sizes import size_of
from asyncpipe._fingerprint.digest import fingerprints

Snapshot = UserValue | Unsaveable | None  # None at the start, before the source has been made

_CHEAP_COPY, _CHEAP_DIGEST = 1e-4, 0.01  # seconds for one that is still made after every run
_SHARE, _MOST_CREDIT = 0.05, 0.05  # of the time for copies within a run, and the seconds of it that can be saved up
_MOST_SNAPSHOTS, _MOST_BYTES = 8192, 16 << 20


class History(Deferred):
    """Snapshots are added on the thread that reads the source, and looked up on any. It freezes to the last witness."""

    def __init__(self, stage: str, position: int, saved: Snapshot, witness: Witness | None, bare: bool) -> None:
        """If `bare`, later stages may hold a restored mark that has no snapshot, so each witness brings the first."""
        self.keeper: Any = None  # whatever has `state_dict()`
        self.given = position  # by the stage, which may be behind the source
        self.expected = witness  # of the state that the stage was built from, until the source has matched it
        self._first_witness = witness
        self._stage, self._position = stage, position
        self._snapshots: list[tuple[int, Snapshot]] = [(position, saved)]
        self._bare, self._start = bare, saved if bare and isinstance(saved, UserValue) else None
        self._most = 2
        self._last: tuple[int, Snapshot, bytes | None] | None = None  # the last element that the stage gave
        self._copies, self._digests = SnapshotThrottle(_CHEAP_COPY), SnapshotThrottle(_CHEAP_DIGEST)
        self._credit, self._credited_at = _MOST_CREDIT, perf_counter()

    def at(self, position: int) -> tuple[int, Snapshot]:
        """The latest snapshot that is not past `position`, or else the oldest."""
        snapshots = self._snapshots
        return snapshots[max(0, bisect_right(snapshots, position, key=itemgetter(0)) - 1)]

    def stepped(self) -> None:
        """The source has just given an element."""
        if self.keeper is None:
            return
        self._position += 1
        now = perf_counter()
        self._credit = min(_MOST_CREDIT, self._credit + _SHARE * (now - self._credited_at))
        self._credited_at = now
        if self._credit > 0 or (self.expected is not None and self.expected.position == self._position):
            self._add(self._copy())
            self._credit -= perf_counter() - now

    def rested(self) -> None:
        """The source has begun, or has finished a run."""
        position, snapshot = self._snapshots[-1]
        if self.keeper is not None and (position < self._position or snapshot is None) and self._copies.is_due:
            self._add(self._copies.take(self._copy))

    def witness(self, position: int, element: Any) -> None:
        """The stage is about to give `element`, after which it stands at `position`."""
        snapshot = self._exactly_at(position)
        needed = snapshot is None or self._digests.is_due
        self._last = position, snapshot, self._digests.take(lambda: digest(element)) if needed else None

    def matches(self, witness: Witness, element: Any) -> bool:
        """One of the two is enough: elements may be random, and a state may hold a time."""
        snapshot = self._exactly_at(witness.position)
        if witness.state is not None and snapshot is not None and witness.state == digest(snapshot.value):
            return True
        return witness.element == digest(element)

    def freeze(self, saving: SaveOptions) -> Witness | None:
        if self.expected is not None or self._last is None:
            return self.expected or self._first_witness
        position, snapshot, element = self._last
        snapshot = snapshot or self._exactly_at(position)
        return Witness(
            position, digest(snapshot.value) if isinstance(snapshot, UserValue) else None, element, self._start
        )

    def _exactly_at(self, position: int) -> UserValue | None:
        at, snapshot = self.at(position)
        return snapshot if at == position and isinstance(snapshot, UserValue) else None

    def _copy(self) -> UserValue | Unsaveable:
        try:
            return UserValue(copy.deepcopy(self.keeper.state_dict()), self._stage)
        except Exception as error:
            return Unsaveable(f"{self._stage} cannot be saved: its state_dict() raised {error!r}")

    def _add(self, snapshot: UserValue | Unsaveable) -> None:
        snapshots = self._snapshots
        snapshots.append((self._position, snapshot))
        if self._bare and self._position == 0 and isinstance(snapshot, UserValue):
            self._start = snapshot
        if len(snapshots) > 2 * self._most:
            size = size_of(snapshot.value) if isinstance(snapshot, UserValue) else 0
            self._most = max(2, min(2 * self._most, _MOST_SNAPSHOTS, _MOST_BYTES // (size + 1)))
            in_use = bisect_right(snapshots, self.given, key=itemgetter(0)) - 1
            if (old := min(in_use, len(snapshots) - 2 * self._most + self._most // 2)) > 0:
                self._snapshots = snapshots[old:]  # a new list, since another thread may be searching this one


def digest(value: Any) -> bytes:
    try:
        return fingerprints([value])[0].digest[:8]
    except RecursionError:
        return b""
