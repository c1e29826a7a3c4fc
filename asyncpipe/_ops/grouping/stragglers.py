"""Keeps a state small when a group stays open for long, as that of a rare key does.

A restore reads the input again from the oldest element that was held, so a state needs every decision that the input
has logged since then. A *straggler* is an element that has been held for too long for that. The stage seals it, in one
of two ways, and its mark of the input moves on:

- as its *value*, if that is small and plain. A restore only decodes it;
- or else as a position in a *stretch*: the input's mark, saved as it is at that moment, so that its logs grow no more.
  A restore opens the input once more for each stretch.

Either is bytes from then on, so nothing that happens to the element later can change a state.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncpipe._checkpoint.encoding import Sealed, freeze, thaw
from asyncpipe._checkpoint.envelope import seal, unseal
from asyncpipe._checkpoint.marks import Mark, SaveOptions
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._checkpoint.schemas import Either, Many, check_mark, count
from asyncpipe._checkpoint.signature import damaged_state
from asyncpipe._codec import codec
from asyncpipe._elements.sizes import size_of
from asyncpipe._engine.node import Node
from asyncpipe._engine.session import Session
from asyncpipe._ops.grouping.grouper import Grouper
from asyncpipe._ops.shuffle import Shuffle
from asyncpipe._sources.from_iterable.opening import is_iterable
from asyncpipe._sources.from_iterable.snapshots import is_stateful
from asyncpipe._sources.from_iterable.stage import FromIterable
from asyncpipe.errors import CheckpointError

# These strings are part of the state format.
VALUES = "values"
STRETCH = "stretch"

RECORDS_SCHEMA = Many(tuple, (Either(VALUES, STRETCH), Many(list, count), Sealed))

_UNKNOWN_LENGTH = 1 << 16  # Stands for the buffer of a shuffle that takes a whole input of unknown length.


@dataclass(frozen=True)
class Thresholds:
    """The immutable limits that say what a straggler is, and which values a state may hold.

    An *age* is the number of inputs that have been read since an element.
    """

    min_age: int = 1024
    # A straggler's age is also so many times the number of elements held. At most one input in so many can then be one.
    age_ratio: int = 16
    stretch_growth: int = 4  # A stretch that would save little must be so many times as long as the one before.
    max_plain_bytes: int = 256 << 10  # Of one record of values, before it is compressed.
    max_record_bytes: int = 16 << 10  # Afterwards.
    max_total_bytes: int = 128 << 10
    max_records: int = 256


THRESHOLDS = Thresholds()


class Record(NamedTuple):
    """Some stragglers, with what a restore needs to get them back. Nobody changes it."""

    kind: str
    positions: list[int]  # In the input, and rising.
    sealed: Sealed  # An element and its answer for each position, or the input's mark at or before the first.

    def values(self) -> list[tuple[int, Any, Any]]:
        """New copies of the elements, each between its position and its answer."""
        try:
            pairs = zip(self.positions, codec.decode(unseal(self.sealed.data)), strict=True)
            return [(position, element, answer) for position, (element, answer) in pairs]
        except (codec.DecodeError, TypeError, ValueError) as error:
            raise damaged_state(error) from error

    def mark(self, node: Node, allow_pickle: bool) -> Mark:
        """A new copy of the mark of `node`, whose stages may use up its logs."""
        try:
            mark: Mark = thaw(unseal(self.sealed.data), allow_pickle)
            check_mark(node, mark)
        except codec.DecodeError as error:
            raise CheckpointError(f"a value in the state cannot be read: {error}") from error
        except (LookupError, TypeError, ValueError) as error:
            raise damaged_state(error) from error
        return mark


class _Unsealed(NamedTuple):
    """The members of one open group that no record has, which are its last. It lives within one snapshot."""

    position: int  # Of the first.
    key: Any
    start: int  # Its index in the group.


class Stragglers:
    """Finds and seals the stragglers of one stage's grouper. It is used on the loop.

    An element that can be sealed in neither way stays as it is, so sealing never makes a save fail.
    """

    def __init__(self, grouper: Grouper, input: Node, saved: tuple[Any, ...], *, session: Session) -> None:
        self.records = tuple(Record(*record) for record in saved)
        self.input_decisions = LogUsage()  # For the input's port.
        self._grouper = grouper
        self._input = input
        self._session = session
        self._next_attempt = 0  # The input position from which on sealing is worth another try.
        self._last_stretch = range(0)

    def update(self, held: list[int], input_mark: Mark) -> tuple[list[int], Mark]:
        """Seal what is too old. Returns the other `held` positions, and the input's mark at the first of those.

        `input_mark` is at the next input. It takes time for each element held.
        """
        groups = self._grouper.groups
        max_age = max(THRESHOLDS.min_age, THRESHOLDS.age_ratio * len(held))
        if not held:
            self.records = ()
            return held, input_mark
        if not self.records and input_mark.position - held[0] <= max_age:
            return held, next(iter(groups.values())).input_mark.at(held[0])
        self._forget_given(set(held))
        # A source learns from its marks in a state which elements are still held, and a sealed mark cannot tell it.
        acknowledgers = self._session.acknowledgers
        if input_mark.position >= self._next_attempt and not (acknowledgers and acknowledgers.members):
            self._seal_older_than(max_age, input_mark.position)
        sealed = self._sealed_positions()
        for group in groups.values():
            if group.positions[-1] in sealed:  # Its old mark would keep all the later entries of the logs alive.
                group.input_mark = input_mark
        oldest = min(self._unsealed(sealed), default=None)
        if oldest is not None:
            input_mark = self._mark_at(oldest)
        return [position for position in held if position not in sealed], input_mark

    def _forget_given(self, held: set[int]) -> None:
        records = [
            record if held.issuperset(record.positions) else record._replace(positions=_among(record.positions, held))
            for record in self.records
        ]
        self.records = tuple(record for record in records if record.positions)

    def _sealed_positions(self) -> set[int]:
        return {position for record in self.records for position in record.positions}

    def _unsealed(self, sealed: set[int]) -> Iterator[_Unsealed]:
        for key, group in self._grouper.groups.items():
            if group.positions[-1] not in sealed:
                start = next(index for index, position in enumerate(group.positions) if position not in sealed)
                yield _Unsealed(group.positions[start], key, start)

    def _positions(self, members: _Unsealed) -> list[int]:
        return self._grouper.groups[members.key].positions[members.start :]

    def _mark_at(self, members: _Unsealed) -> Mark:
        return self._grouper.groups[members.key].input_mark.at(members.position)

    def _seal_older_than(self, max_age: int, now: int) -> None:
        unsealed = sorted(self._unsealed(self._sealed_positions()))
        for index, members in enumerate(unsealed):
            age = now - members.position
            if age <= max_age:
                return
            if not self._seal_values(members):
                is_due = self._stretch_is_due(members.position, age, max_age)
                if not is_due or not self._seal_stretch(unsealed[index:], now):
                    self._next_attempt = now + age // 4  # A try may cost time for each input since.
                return

    # Values.

    def _seal_values(self, members: _Unsealed) -> bool:
        """Named tuples, dataclasses and pickles do not count as plain, since a restore may not find their classes."""
        if self._session.options.hides_elements:
            return False
        sizes = [len(record.sealed.data) for record in self.records if record.kind == VALUES]
        pairs = self._grouper.members_as_inputs(members.key, members.start)
        if pairs is None or len(sizes) >= THRESHOLDS.max_records or size_of(pairs) > THRESHOLDS.max_plain_bytes:
            return False
        try:
            plain = codec.encode(pairs)
            if codec.decode(codec.encode(members.key)) != members.key:  # A NaN finds its group only by identity.
                return False
        except Exception:  # Not only the codec's errors, since a key's own code has run.
            return False
        if len(plain) > THRESHOLDS.max_plain_bytes or codec.may_need_classes(plain):
            return False
        data = seal(plain)
        if len(data) > min(THRESHOLDS.max_record_bytes, THRESHOLDS.max_total_bytes - sum(sizes)):
            return False
        self.records += (Record(VALUES, self._positions(members), Sealed(data)),)
        return True

    # Stretches.

    def _stretch_is_due(self, position: int, age: int, max_age: int) -> bool:
        """Each stretch costs a restore of the input, which must be less than what reading on to its end costs.

        One saves little if it closely follows the last, or if the input logs nothing. Such stretches grow, so that
        there are few of them.
        """
        if any(map(_has_one_position, self._input.walk())):
            return False
        shortest = max(max_age, THRESHOLDS.age_ratio * _shuffled_count(self._input))
        last = self._last_stretch
        saves_little = position - last.stop < shortest or not self.input_decisions.value
        if saves_little and any(record.kind == STRETCH for record in self.records):
            shortest = max(shortest, THRESHOLDS.stretch_growth * len(last))
        return age > shortest

    def _seal_stretch(self, unsealed: list[_Unsealed], now: int) -> bool:
        """The mark of the oldest serves for all the others too, at no cost."""
        saving = SaveOptions(allow_pickle=self._session.options.allow_pickle)
        try:
            frozen = freeze(self._mark_at(unsealed[0]), saving)
        except CheckpointError:
            return False
        positions = sorted(position for members in unsealed for position in self._positions(members))
        self.records += (Record(STRETCH, positions, Sealed(seal(frozen, max(saving.versions)))),)
        self._last_stretch = range(positions[0], now)
        return True


def _among(positions: list[int], held: set[int]) -> list[int]:
    return [position for position in positions if position in held]


def _has_one_position(node: Node) -> bool:
    """Whether it reads a user's object that keeps its own position, which a stretch would move under the input."""
    if not isinstance(node, FromIterable) or not is_iterable(node.source):
        return False
    return is_stateful(node.source) or not node.owns_iterator()


def _shuffled_count(root: Node) -> int:
    """How many elements the shuffles in `root` hold, all of which a restore computes again."""
    total = 0
    for node in root.walk():
        if isinstance(node, Shuffle):
            length = node.cardinality()
            total += node.buffer_size or (length if isinstance(length, int) else _UNKNOWN_LENGTH)
    return total
