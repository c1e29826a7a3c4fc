"""What a cache keeps beside the elements, so that a pass can be carried on, and a state can outlive the cache."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from asyncpipe._checkpoint.encoding import freeze, thaw
from asyncpipe._checkpoint.marks import Mark, SaveOptions, Unsaveable
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._checkpoint.schemas import Many, check_mark, count, fits, optional
from asyncpipe._codec import codec
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Node, drawn_seedings
from asyncpipe.errors import CheckpointError

# Elements between waypoints. The first bounds the tape that a state must carry, and the second what a mark keeps alive.
_UNSETTLED_SPACING, _SETTLED_SPACING = 1024, 65536
_BYTES_PER_ELEMENT = 2  # that waypoints may add: large ones lie further apart
ORIGIN = int, int, int, Many(tuple, int)

# An upstream mark: live, frozen to bytes, the reason why there can be none (as text, if it comes from a state), or None
# for the very start.
UpstreamMark = Mark | bytes | Unsaveable | str | None


class Origin(NamedTuple):
    """The epoch and seeds that a pass began with."""

    epoch: int
    path: int
    seed: int
    drawn: tuple[int, ...]

    @staticmethod
    def here(upstream: Node, context: Context) -> Origin:
        """With the scope of the first round, so that it does not matter which round finds the cache empty."""
        first = context
        for reader in context.ancestors():
            if reader.env.scope.path != context.env.scope.path or reader.info.stores_elements:
                break
            first = reader
        drawn = [context.session.drawn.get(seeding, context.env.seed) for seeding in drawn_seedings(upstream)]
        return Origin(*first.env.scope, context.env.seed, tuple(drawn))

    def effect(self, upstream: Node) -> tuple[Any, ...]:
        """The parts that `upstream` may depend on."""
        nodes = list(upstream.walk())
        if any(node.opens_datasets or (node.random and node.nondeterminism_reason()) for node in nodes):
            return self
        return (self.epoch, self.path) if any(node.random for node in nodes) else ()


class SegmentMetadata(NamedTuple):
    """Describes a stretch of stored elements."""

    origin: Origin
    writer: str
    settled: bool  # no timing or failure has decided anything so far: each pass from `origin` gives these elements
    positions: list[int]
    waypoints: list[bytes]  # upstream marks at `positions`, each with the decisions made up to the next
    end: bytes | None  # the upstream mark after the stretch
    refusal: str | None  # why there are no marks

    def encode(self) -> bytes:
        return codec.encode([list(self.origin), *self[1:]])

    @staticmethod
    def decode(data: bytes) -> SegmentMetadata:
        """Raises `codec.DecodeError`, `TypeError` or `ValueError`."""
        origin, *rest = codec.decode(data)
        note = SegmentMetadata(Origin(*origin), *rest)
        shape = ORIGIN, str, bool, Many(list, count), Many(list, bytes), optional(bytes), optional(str)
        if not fits(shape, (tuple(origin), *rest)) or len(note.positions) != len(note.waypoints):
            raise ValueError("a cache's note has the wrong shape")
        if note.positions != sorted(note.positions):
            raise ValueError("a cache's waypoints are out of order")
        return note


def thawed(way: UpstreamMark, upstream: Node, position: int, context: Context) -> Mark | None:
    """The mark of `upstream` at `position`."""
    if isinstance(way, Unsaveable | str):
        raise CheckpointError(way if isinstance(way, str) else way.reason)
    if way is None:
        return None
    try:
        if isinstance(way, bytes):
            mark: Mark = thaw(codec.decode(way), context.session.options.allow_pickle)
            check_mark(upstream, mark)
        else:
            mark = way
        if mark.base > position:
            raise ValueError(f"it is past element {position}")
    except (codec.DecodeError, ValueError, TypeError, IndexError) as error:
        raise CheckpointError(f"{context.name}: the position of its input cannot be read: {error}") from error
    return mark.at(position)


class Recording(NamedTuple):
    """The note of the stretch that is being stored. Immutable, because saving may read it from another thread."""

    origin: Origin
    writer: str
    unsettled: LogUsage
    saving: SaveOptions
    passed: Any  # the finished waypoints as a linked list, newest first: (position, bytes, rest)
    pending: Mark  # a waypoint is frozen only at the next, when its tapes hold the decisions between them
    tail: Mark
    waypoints: int = 0
    weight: int = 0  # the bytes of a recent one, without its decisions
    refusal: str | None = None

    @staticmethod
    def start(origin: Origin, unsettled: LogUsage, context: Context, mark: Mark) -> Recording:
        saving = SaveOptions(allow_pickle=context.session.options.allow_pickle)
        return Recording(origin, os.urandom(8).hex(), unsettled, saving, None, mark, mark)

    def to(self, tail: Mark) -> Recording:
        """After more elements were stored."""
        moved = self._replace(tail=tail)
        spacing = _UNSETTLED_SPACING if self.unsettled.value else _SETTLED_SPACING
        spacing = max(spacing, self.weight // _BYTES_PER_ELEMENT)
        return moved._past_waypoint() if tail.position - self.pending.position >= spacing else moved

    def note(self) -> SegmentMetadata:
        done = self._past_waypoint()
        end, refusal = done.frozen(done.tail)
        positions, waypoints, passed = [], [], done.passed
        while passed is not None and refusal is None:
            position, data, passed = passed
            positions.append(position)
            waypoints.append(data)
        settled = refusal is None and not self.unsettled.value
        return SegmentMetadata(self.origin, self.writer, settled, positions[::-1], waypoints[::-1], end, refusal)

    def after(self, note: SegmentMetadata) -> Recording:
        """For the next stretch."""
        return self._replace(passed=None, waypoints=0, pending=self.tail, refusal=note.refusal)

    def _past_waypoint(self) -> Recording:
        data, refusal = self.frozen(self.pending)
        passed = self.passed if data is None else (self.pending.position, data, self.passed)
        # The decisions between two waypoints cost the same however far apart those lie, and the tail has none yet.
        weight = len(self.frozen(self.tail)[0] or b"")
        return self._replace(
            passed=passed, waypoints=self.waypoints + 1, weight=weight, pending=self.tail, refusal=refusal
        )

    def frozen(self, mark: Mark) -> tuple[bytes | None, str | None]:
        """The bytes of `mark`, or else the reason why there are none."""
        if self.refusal is not None:
            return None, self.refusal
        try:
            return codec.encode(freeze(mark, self.saving)), None
        except CheckpointError as error:
            return None, str(error)
