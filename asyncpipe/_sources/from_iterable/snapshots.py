"""Saving and restoring the position of a user's source.

A *snapshot* is a copy of the source's `state_dict()`. A mark is a snapshot and a count to skip from there, but skipping
by count goes wrong if rows have come or gone since the save, as they do in a query for the rows still to be done. There
are two defences:

- A snapshot is taken after every element while that is affordable, and a state starts from the latest one that it can.
  Usually nothing is left to skip.
- For what is still skipped or read again, the state has a `Witness` of the furthest position that had been read. The
  restored source must match it, or the restore is refused.
"""

import copy
import enum
from bisect import bisect_right
from dataclasses import dataclass
from operator import itemgetter
from time import perf_counter
from typing import Any

from asyncpipe._checkpoint.marks import Deferred, SaveOptions, Unsaveable, UserValue, Witness, state_mismatch
from asyncpipe._checkpoint.replay_log import LogCursor
from asyncpipe._checkpoint.schemas import count, fits, optional
from asyncpipe._checkpoint.snapshots import SnapshotThrottle
from asyncpipe._elements.sizes import size_of
from asyncpipe._engine.context import Context
from asyncpipe._fingerprint.digest import fingerprints

# `Unsaveable` if `state_dict()` raised. None stands for the start of a source that is stateless or not yet open.
Snapshot = UserValue | Unsaveable | None

_DIGEST_BYTES = 8  # Part of the state format.
_MIN_CAPACITY = 2  # Snapshots in a history, however large they are.
_POSITION = itemgetter(0)


@dataclass(frozen=True)
class SnapshotBudget:
    """The immutable limits on the time and the memory that one stage spends on snapshots and witnesses."""

    time_share: float = 0.05  # Of the time that passes, for the snapshots inside runs.
    max_credit: float = 0.05  # The seconds of that share that can be saved up.
    cheap_snapshot: float = 1e-4  # A snapshot of at most so many seconds is taken after every run in any case.
    cheap_digest: float = 0.01  # Likewise for the digest of a run's last element.
    max_snapshots: int = 8192  # A history's capacity. It may hold up to twice as many before it drops some.
    max_bytes: int = 16 << 20  # The capacity is lower if so many snapshots would be larger than this.


BUDGET = SnapshotBudget()


class Repeatability(enum.Enum):
    """Whether a source gives the same elements each time. This immutable fact decides how it is saved and restored."""

    UNKNOWN = enum.auto()  # It can be saved only if it is stateful, and a restore checks it.
    ASSUMED = enum.auto()  # It can always be saved, and a restore checks it if it is stateful.
    PROMISED = enum.auto()  # The user has said so. It can always be saved, and a restore checks nothing.


class SelfChecking:
    """The base of a stateful iterator of our own that checks its restores itself, so that it gets no witness."""

    warning = ""  # For the user, if its `load_state_dict` has found something amiss.


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_witness(value: Any) -> bool:
    """The schema of a witness in a saved state."""
    if type(value) is not Witness:
        return False
    schema = count, optional(bytes), optional(bytes), optional(UserValue)
    return fits(schema, (value.position, value.state, value.element, value.start))


def digest(value: Any) -> bytes:
    """A short hash that is the same in every process. It is empty for a value that is nested too deeply."""
    try:
        return fingerprints([value])[0].digest[:_DIGEST_BYTES]
    except RecursionError:
        return b""


class SnapshotHistory:
    """The recent snapshots of a source, by position. There is always at least one.

    They are added wherever the feed reads the source, and any thread may look them up. Marks refer to the history, so
    it refers to no stage.
    """

    def __init__(
        self, stage_name: str, position: int, snapshot: UserValue | None, *, required: int | None, keeps_start: bool
    ) -> None:
        """Begin with `snapshot`, at `position`. One is taken at the position `required`, whatever that costs."""
        self._stage_name = stage_name
        self._source: Any = None  # The stateful object, once one has been found.
        self._position = position  # That of the source, which may be ahead of the stage.
        self._oldest_needed = position
        self._required = required
        self._snapshots: list[tuple[int, Snapshot]] = [(position, snapshot)]
        self._capacity = _MIN_CAPACITY
        self._keeps_start = keeps_start
        self.start = snapshot if keeps_start else None  # The snapshot at position 0, if it is to be kept for good.
        self._budget = BUDGET
        self._throttle = SnapshotThrottle(BUDGET.cheap_snapshot)
        self._credit = BUDGET.max_credit  # The seconds that may be spent on snapshots inside runs.
        self._credited_at = perf_counter()

    @property
    def is_tracking(self) -> bool:
        return self._source is not None

    def track(self, source: Any) -> None:
        """Take snapshots of `source` from now on."""
        self._source = source

    def keep_from(self, position: int) -> None:
        """The stage stands at `position`, so the snapshot that serves there must stay, with all later ones."""
        self._oldest_needed = position

    def latest(self, position: int) -> tuple[int, Snapshot]:
        """The latest snapshot that is not past `position`, or else the oldest, with its own position."""
        snapshots = self._snapshots
        return snapshots[max(0, bisect_right(snapshots, position, key=_POSITION) - 1)]

    def exactly_at(self, position: int) -> UserValue | None:
        found_at, snapshot = self.latest(position)
        return snapshot if found_at == position and isinstance(snapshot, UserValue) else None

    def after_element(self) -> None:
        """The source has just given an element. Take a snapshot if there is credit for it."""
        if self._source is None:
            return
        self._position += 1
        now = perf_counter()
        budget = self._budget
        self._credit = min(budget.max_credit, self._credit + budget.time_share * (now - self._credited_at))
        self._credited_at = now
        if self._credit > 0 or self._position == self._required:
            self._add(self._copy())
            self._credit -= perf_counter() - now

    def between_runs(self) -> None:
        """The stage is about to be marked here. Take a snapshot even without credit, unless they are very costly."""
        position, snapshot = self._snapshots[-1]
        is_missing = position < self._position or snapshot is None
        if self._source is not None and is_missing and self._throttle.is_due:
            self._add(self._throttle.take(self._copy))

    def _copy(self) -> UserValue | Unsaveable:
        try:
            return UserValue(copy.deepcopy(self._source.state_dict()), self._stage_name)
        except Exception as error:  # A pass that is never saved must not fail because of this.
            return Unsaveable(f"{self._stage_name} cannot be saved: its state_dict() raised {error!r}")

    def _add(self, snapshot: UserValue | Unsaveable) -> None:
        self._snapshots.append((self._position, snapshot))
        if self._keeps_start and self._position == 0 and isinstance(snapshot, UserValue):
            self.start = snapshot
        if len(self._snapshots) > 2 * self._capacity:
            self._make_room(size_of(snapshot.value) if isinstance(snapshot, UserValue) else 0)

    def _make_room(self, snapshot_bytes: int) -> None:
        """Double the capacity if the budget allows, or else drop the oldest snapshots.

        It drops half a capacity's worth at once, so that the list is seldom copied.
        """
        affordable = min(self._budget.max_snapshots, self._budget.max_bytes // (snapshot_bytes + 1))
        self._capacity = max(_MIN_CAPACITY, min(2 * self._capacity, affordable))
        snapshots = self._snapshots
        surplus = len(snapshots) - (2 * self._capacity - self._capacity // 2)
        unneeded = bisect_right(snapshots, self._oldest_needed, key=_POSITION) - 1
        dropped = min(surplus, unneeded)
        if dropped > 0:
            self._snapshots = snapshots[dropped:]  # A new list, since another thread may be searching the old one.


class _LatestWitness(Deferred):
    """A log entry that is saved as the witness of the furthest position read so far, even through an older mark.

    The loop updates it, and any thread may save it.
    """

    def __init__(self, history: SnapshotHistory, restored: Witness | None) -> None:
        self._history = history
        self._restored = restored  # It stands until the first update.
        self._throttle = SnapshotThrottle(BUDGET.cheap_digest)
        # The position, the snapshot there and the digest of the element before it, which are replaced together.
        self._latest: tuple[int, UserValue | None, bytes | None] | None = None

    def update(self, position: int, element: Any) -> None:
        """`element` is the one before `position`. Later stages may change it, so its digest cannot wait for a save."""
        snapshot = self._history.exactly_at(position)
        element_digest = None
        if snapshot is None or self._throttle.is_due:
            element_digest = self._throttle.take(lambda: digest(element))
        self._latest = position, snapshot, element_digest

    def freeze(self, saving: SaveOptions) -> Witness | None:
        if self._latest is None:
            return self._restored
        position, snapshot, element_digest = self._latest
        if snapshot is None:  # A feed's thread may have taken it since.
            snapshot = self._history.exactly_at(position)
        state_digest = None if snapshot is None else digest(snapshot.value)
        return Witness(position, state_digest, element_digest, self._history.start)


class Checkpointer:
    """Loads one stage's snapshot, checks the source against the saved witness, and records the next witness.

    Its log holds the witness, or the reason why the source cannot be saved. That is a log only because both become
    known after the first marks have been taken. Nobody follows it: every mark holds the cursor at its start.

    It is used on the loop, except that `track` and `load_into` run where the source is opened, while the stage waits.

    Attributes:
        first_position: Where the source starts in this stage.
        restored: The snapshot to load, if any.
        expected: The saved witness, until the source has matched it.
    """

    def __init__(
        self,
        context: Context,
        repeatability: Repeatability,
        base: int | None,
        snapshot: UserValue | None,
        cursor: LogCursor | None,
    ) -> None:
        """`base`, `snapshot` and `cursor` come from the mark that the stage is restored from, or are all None."""
        self._context = context
        self._repeatability = repeatability
        self._log = context.replay_log(cursor, keep_ahead=True)
        self.cursor = self._log.cursor
        witness: Witness | None = self._log.peek()
        # A mark from before the source was opened has no snapshot, yet a source may draw its first state at random.
        # Later stages may keep such a restored mark and save it again, so the witnesses carry that first state for it.
        mark_lacks_start = base == 0 and snapshot is None
        self.first_position = base or 0
        self.restored = witness.start if mark_lacks_start and witness is not None else snapshot
        self.expected = None if repeatability is Repeatability.PROMISED else witness
        required = None if self.expected is None else self.expected.position
        self.history = SnapshotHistory(
            context.name, self.first_position, self.restored, required=required, keeps_start=mark_lacks_start
        )
        self._latest_witness = _LatestWitness(self.history, witness)
        if witness is not None:
            # Replace the saved witness, because those restored marks also need the later ones.
            self._log.insert(self._latest_witness)
            self._log.cut()

    # Opening the source.

    @property
    def has_unloaded_state(self) -> bool:
        """Whether there is a snapshot to load, and no stateful object has been found for it."""
        return self.restored is not None and not self.history.is_tracking

    def track(self, source: Any) -> None:
        """Take snapshots of `source` if it is stateful. If it is not and needs to be, make saving fail."""
        if isinstance(source, SelfChecking):
            self._repeatability = Repeatability.PROMISED
        if is_stateful(source):
            self.history.track(source)
        elif self._repeatability is Repeatability.UNKNOWN and Unsaveable not in map(type, self.cursor):
            reason = (
                f"{self._context.name} cannot be saved: pass replayable=True if it gives the same elements each time, "
                "or give the iterable state_dict() and load_state_dict()"
            )
            self._log.write(Unsaveable(reason))
            self._context.declare_live()

    def load_into(self, source: Any) -> None:
        """Track `source`, and give it the restored snapshot, if there is one."""
        self.track(source)
        if self.has_unloaded_state:
            difference = "it was saved through state_dict(), and now has no load_state_dict()"
            raise state_mismatch(self._context.name, difference)
        if self.restored is not None:
            source.load_state_dict(copy.deepcopy(self.restored.value))  # The source may go on to change its argument.
        if isinstance(source, SelfChecking) and source.warning:
            self._context.session.warn(source.warning)

    # Witnesses.

    def check_elements(self, position: int, elements: list[Any]) -> None:
        """The feed has given `elements`, from `position` on. Check the saved witness if it is due, and record one."""
        stop = position + len(elements)
        expected = self.expected
        if expected is not None:
            if expected.position > stop:
                return
            if expected.position > position:
                self._compare(expected, elements[expected.position - position - 1])
            self.expected = None
        if self.history.is_tracking and self._repeatability is not Repeatability.PROMISED:
            self._latest_witness.update(stop, elements[-1])
            if self.cursor.link is None:
                self._log.write(self._latest_witness)

    def check_end(self, position: int) -> None:
        """The feed has ended at `position`. Raise if the saved witness lies beyond that."""
        if self.expected is not None and self.expected.position > position:
            raise self._changed(self.expected)
        self.expected = None

    def waive_check(self) -> None:
        """The source need not match the saved witness."""
        self.expected = None

    def _compare(self, witness: Witness, element: Any) -> None:
        """Either the element or the snapshot must match. Elements may be random, and a state may hold a time."""
        if witness.element == digest(element):
            return
        snapshot = self.history.exactly_at(witness.position)
        if snapshot is None or witness.state != digest(snapshot.value):
            raise self._changed(witness)
        if witness.element is not None:
            # A state that only counts rows matches even if they are other rows.
            self._context.session.warn(
                f"{self._context.name} has the state_dict() that was saved, but gives other elements than it did. If "
                "its rows have changed, some are lost or repeated; if they are only random, read it with "
                "from_iterable(..., replayable=True)"
            )

    def _changed(self, witness: Witness) -> Exception:
        return state_mismatch(
            self._context.name,
            f"its elements {self.first_position} to {witness.position - 1} are no longer the same, so some would be "
            "lost or repeated. Start without the state; or, if only their values differ, read it with "
            "from_iterable(..., replayable=True)",
        )
