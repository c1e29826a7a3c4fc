"""What a cache's stage asks of a store, and the metadata that a store keeps beside the elements.

Elements are stored in *segments*: consecutive elements that one pass wrote. A folder has a file for each, and a cache
in memory is a single one.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncpipe._checkpoint.encoding import freeze
from asyncpipe._checkpoint.marks import Mark, SaveOptions, UserValue
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._checkpoint.schemas import Many, count, fits, optional
from asyncpipe._codec import codec
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Node, drawn_seedings
from asyncpipe._engine.runs import AnyRun
from asyncpipe._ops.cache.elements import StoredElements
from asyncpipe.errors import CheckpointError

SEEDS_SCHEMA = int, int, int, Many(tuple, int)
_METADATA_SCHEMA = SEEDS_SCHEMA, str, bool, Many(list, count), Many(list, bytes), optional(bytes), optional(str)


@dataclass
class Sizes:
    """How long segments and the gaps between waypoints are. Any thread reads `SIZES`; only tests change it."""

    # The number of elements between two waypoints. It bounds what a mark keeps alive.
    waypoint_spacing: int = 65536
    # The same, once the upstream has logged a decision. It bounds the decisions that a state must carry.
    waypoint_spacing_with_decisions: int = 1024
    # Large waypoints lie further apart, so that they add no more than this to each element.
    waypoint_bytes_per_element: int = 2

    # A segment is committed when it has so many bytes, or so many waypoints.
    segment_bytes: int = 1 << 28
    segment_waypoints: int = 256
    # It is also committed after a share of the time that the pass has been writing, within these bounds. So a kill
    # loses little of the work, and yet a long pass makes few files.
    segment_time_share: float = 0.2
    min_segment_seconds: float = 0.02
    max_segment_seconds: float = 10.0


SIZES = Sizes()


class PassSeeds(NamedTuple):
    """The immutable scope and seeds with which a pass opened the upstream. Whoever carries it on must use the same.

    The order of the fields is part of the state format and of the cache's format.
    """

    epoch: int  # This and `path` are the fields of a `Scope`.
    path: int
    seed: int
    drawn: tuple[int, ...]  # One for each of the upstream's `drawn_seedings`.

    @staticmethod
    def of(upstream: Node, context: Context) -> PassSeeds:
        """Those of the current pass.

        The scope is that of the first round of any `repeat` downstream, so it does not matter which round finds the
        cache empty. The search for it stops at the edge of an inner dataset, and at another cache, which sets its own.
        """
        env = context.env
        scope = env.scope
        for reader in context.ancestors():
            if reader.env.scope.path != env.scope.path or reader.info.stores_elements:
                break
            scope = reader.env.scope
        drawn = tuple(context.session.drawn.get(seeding, env.seed) for seeding in drawn_seedings(upstream))
        return PassSeeds(scope.epoch, scope.path, env.seed, drawn)

    def relevant_to(self, upstream: Node) -> tuple[Any, ...]:
        """The fields on which the elements of `upstream` may depend."""
        nodes = list(upstream.walk())
        if any(node.opens_datasets or (node.random and node.nondeterminism_reason()) for node in nodes):
            return self
        if any(node.random for node in nodes):
            return self.epoch, self.path
        return ()


class SegmentMetadata(NamedTuple):
    """The immutable description of a segment. The order of the fields is part of the state and cache formats.

    Attributes:
        seeds: Those of the pass that stored the cache's first element.
        writer: A random name of the stage that wrote the segment.
        reproducible: Whether no timing or failure had decided anything upstream by the segment's end. If so, every pass
            with these seeds gives the same elements.
        positions: Where the waypoints lie, in rising order.
        waypoints: The upstream's encoded marks at `positions`. Each holds the decisions that were made up to the next.
        end_mark: The upstream's encoded mark after the segment.
        unsaveable_reason: Why the upstream cannot be saved, if it cannot. There are then no marks.
    """

    seeds: PassSeeds
    writer: str
    reproducible: bool
    positions: list[int]
    waypoints: list[bytes]
    end_mark: bytes | None
    unsaveable_reason: str | None

    def encode(self) -> bytes:
        return codec.encode([list(self.seeds), *self[1:]])

    @staticmethod
    def decode(data: bytes) -> SegmentMetadata:
        """Raises `codec.DecodeError`, `TypeError` or `ValueError` if `data` is damaged."""
        seeds, *rest = codec.decode(data)
        metadata = SegmentMetadata(PassSeeds(*seeds), *rest)
        if not fits(_METADATA_SCHEMA, (tuple(seeds), *rest)) or len(metadata.positions) != len(metadata.waypoints):
            raise ValueError("a cache's note has the wrong shape")
        if metadata.positions != sorted(metadata.positions):
            raise ValueError("a cache's waypoints are out of order")
        return metadata


class _Waypoint(NamedTuple):
    """An immutable link in a list of encoded waypoints, which starts with the newest."""

    position: int
    mark: bytes
    previous: _Waypoint | None


class Recording(NamedTuple):
    """The metadata of the segment that is being written. It is immutable, since any thread may be saving it."""

    seeds: PassSeeds
    writer: str
    decisions: LogUsage  # Whether the upstream has logged any.
    saving: SaveOptions
    # The newest waypoint. It is encoded only at the next one, when its logs hold the decisions between the two.
    pending: Mark
    end: Mark  # The upstream's mark after the last stored element.
    waypoints: _Waypoint | None = None
    waypoint_count: int = 0
    waypoint_bytes: int = 0  # The size of a recent waypoint without its decisions.
    unsaveable_reason: str | None = None

    @staticmethod
    def start(seeds: PassSeeds, decisions: LogUsage, mark: Mark, *, allow_pickle: bool) -> Recording:
        """For a new writer, whose upstream stands at `mark`."""
        writer = os.urandom(8).hex()
        return Recording(seeds, writer, decisions, SaveOptions(allow_pickle=allow_pickle), pending=mark, end=mark)

    def extended_to(self, end: Mark) -> Recording:
        """The recording once the elements before `end` have been stored."""
        extended = self._replace(end=end)
        spacing = SIZES.waypoint_spacing_with_decisions if self.decisions.value else SIZES.waypoint_spacing
        spacing = max(spacing, self.waypoint_bytes // SIZES.waypoint_bytes_per_element)
        return extended._with_waypoint() if end.position - self.pending.position >= spacing else extended

    def metadata(self) -> SegmentMetadata:
        """That of a segment which ends here."""
        finished = self._with_waypoint()
        end_mark, reason = finished.encode_mark(finished.end)
        positions = []
        marks = []
        waypoint = finished.waypoints if reason is None else None
        while waypoint is not None:
            positions.append(waypoint.position)
            marks.append(waypoint.mark)
            waypoint = waypoint.previous
        reproducible = reason is None and not self.decisions.value
        return SegmentMetadata(self.seeds, self.writer, reproducible, positions[::-1], marks[::-1], end_mark, reason)

    def next_segment(self, committed: SegmentMetadata) -> Recording:
        """The recording once its segment has been committed."""
        reason = committed.unsaveable_reason
        return self._replace(pending=self.end, waypoints=None, waypoint_count=0, unsaveable_reason=reason)

    def encode_mark(self, mark: Mark) -> tuple[bytes | None, str | None]:
        """The bytes of `mark` and None, or else None and the reason why the upstream cannot be saved."""
        if self.unsaveable_reason is not None:
            return None, self.unsaveable_reason
        try:
            return codec.encode(freeze(mark, self.saving)), None
        except CheckpointError as error:
            return None, str(error)

    def _with_waypoint(self) -> Recording:
        """Encode the pending waypoint, and begin the next at the end."""
        encoded, reason = self.encode_mark(self.pending)
        waypoints = self.waypoints if encoded is None else _Waypoint(self.pending.position, encoded, self.waypoints)
        # Decisions take the same room however far apart the waypoints lie, so they must not widen the spacing. The mark
        # at the end has none after it yet, so that is the one to measure.
        bare, _ = self.encode_mark(self.end)
        return self._replace(
            pending=self.end,
            waypoints=waypoints,
            waypoint_count=self.waypoint_count + 1,
            waypoint_bytes=len(bare or b""),
            unsaveable_reason=reason,
        )


class Contents(NamedTuple):
    """The elements of a cache in memory, which `save(caches=True)` puts in the state. Nobody changes them."""

    elements: StoredElements
    metadata: SegmentMetadata
    complete: bool

    def to_state(self, stage: str) -> SavedContents:
        return UserValue(self.elements.rows(), stage), self.metadata.encode(), self.complete

    @staticmethod
    def from_state(saved: SavedContents) -> Contents:
        elements, metadata, complete = saved
        try:
            if type(elements.value) is not list:
                raise TypeError("they are not a list")
            contents = Contents(StoredElements(elements.value), SegmentMetadata.decode(metadata), complete)
        except (codec.DecodeError, TypeError, ValueError) as error:
            raise CheckpointError(f"the state is damaged: a cache's contents cannot be read: {error}") from None
        return contents


SavedContents = tuple[UserValue, bytes, bool]
CONTENTS_SCHEMA = UserValue, bytes, bool


class Store:
    """One stage's view of the stored elements. The stage reads them up to `end`, and may then append to them.

    What other passes store after `open` does not show. It is used on the loop, one call at a time, except `contents`.
    """

    end = 0  # How many elements `open` found.
    complete = False  # Whether those are a whole pass.
    committed = 0  # How many elements would outlive the process.
    identity = b""  # That of the upstream whose elements it holds.
    accepting = True  # False once appending is pointless, since another writer has finished or the folder is gone.

    async def open(self) -> None:
        """Find out what is stored."""
        raise NotImplementedError

    def close(self, recording: Recording | None) -> None:
        """Let go of everything, without blocking. `recording` describes what has been appended but not committed."""

    # Reading.

    async def metadata(self, position: int) -> SegmentMetadata | None:
        """That of the segment which holds `position`, or None if the segment has been deleted."""
        raise NotImplementedError

    async def read(self, position: int, n: int) -> AnyRun:
        """From 1 to `n` elements of the segment whose metadata was last asked for. The caller may edit them."""
        raise NotImplementedError

    def expect_batches(self) -> None:
        """The arrays that are read will be copied into batches at once."""

    async def abandon(self, *, remove: bool) -> None:
        """Ignore the unfinished pass that `open` found. With `remove`, later passes do not find it either."""
        raise NotImplementedError

    # Writing.

    async def start_writing(self) -> None:
        """Prepare to append after `end`."""
        raise NotImplementedError

    def append(self, run: AnyRun) -> AnyRun:
        """Store `run`, and give the elements to hand on. If it raises `EncodeError`, it has stored none of them."""
        raise NotImplementedError

    def check(self, element: Any) -> None:
        """Raise `EncodeError` if `append` would."""
        raise NotImplementedError

    async def commit_if_due(self, recording: Recording) -> Recording:
        """Commit what has been appended, if it is time. Gives the recording to go on with."""
        return recording

    async def finish(self, recording: Recording, *, complete: bool) -> None:
        """Stop appending. If the pass is `complete`, publish it."""
        raise NotImplementedError

    # For `save(caches=True)`. A store whose elements outlive the process ignores these.

    def contents(self, recording: Recording | None) -> Contents | None:
        """What a state should carry. Any thread may call this, also after `close`."""
        return None

    def load(self, saved: SavedContents) -> None:
        """Take over what a state carried. This is called before `open`."""
