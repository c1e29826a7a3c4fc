"""What passes between an interleave and the worker that runs one of its inputs."""

from dataclasses import dataclass, field
from typing import Any

from asyncpipe._engine.randomness import Scope
from asyncpipe._engine.session import Options
from asyncpipe._engine.stage_group import GroupTotals
from asyncpipe._ops.interleave.lost import Signature
from asyncpipe._ops.interleave.workers.mark_sync import Update

StreamId = tuple[bytes, int]  # the interleave's pass, and a serial number within it


@dataclass(frozen=True)
class Opening:
    """All that an inner dataset gets from its place in the pipeline."""

    stage: str
    argument: Any
    options: Options
    epoch: int
    seed: int
    scope: Scope
    on_thread: bool  # whether a plain iterable is read on a thread of its own
    stepwise: bool
    folder: str | None  # where relative paths start. On a cluster, None: each machine has its own
    signature: Signature | None = None  # of the dataset that `start` is a mark of
    start: Update | None = None


@dataclass(frozen=True)
class Request:
    stream: StreamId
    after: bytes | None  # the last reply's token. A request that comes twice gets the same reply.
    seconds: float  # to work for
    opening: Opening | None = None
    count: int = 0  # none at all says that a replay is over
    skipping: bool = False
    replaying: bool = False
    exact: bool = False
    worker: str | None = None  # on a cluster, where the stream is
    apart_for: bytes | None = None  # if set, pickle each element apart, for this process: one of them could not be sent


@dataclass(frozen=True)
class Farewell:
    """Close all the streams of one pass."""

    owner: bytes


@dataclass
class Reply:
    process: bytes
    token: bytes | None = None  # None: this worker does not have the stream
    worker: str | None = None
    signature: Signature | None = None  # once it is open, unless it is a list or a failure
    listed: bool = False  # `elements` is all that the function returned
    failed: bool = False  # `elements` is the function's one failure
    elements: list[Any] = field(default_factory=list)
    skipped: int = 0
    update: Update | None = None  # the mark after those
    busy: bool = False  # a read is still under way
    ended: bool = False
    error: Any = None  # ends the pass, after the elements
    setback: bool = False  # whether that came as a `RestoreFailed`
    lazy: bool = False
    used: bool = False  # whether it has written to a tape
    warnings: list[str] = field(default_factory=list)
    figures: list[GroupTotals] = field(default_factory=list)
