"""The dict that `Loader.state_dict` returns, for one rank or for all. docs/formats.md describes it.

It always has the same four keys, since `torch.distributed.checkpoint` loads only into a dict with the saved keys.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from asyncpipe._checkpoint.envelope import seal, unseal
from asyncpipe._checkpoint.schemas import Many, count, fits, optional
from asyncpipe._engine.node import Node
from asyncpipe._engine.session import warn_user
from asyncpipe._ops.partitions import Partitions
from asyncpipe._ops.resharding import resharded_parts
from asyncpipe._runtime.merging import merge
from asyncpipe._runtime.saved import reading
from asyncpipe.errors import CheckpointError
from asyncpipe.torch.epochs import Start
from asyncpipe.torch.group import from_all_ranks, process_group
from asyncpipe.torch.requests import NO_COPIES, CopyStates
from asyncpipe.torch.worker import CopyState

# These are all part of the state format.
_KEYS = {"epoch": (int,), "position": (bytes, type(None)), "after_end": (bool,), "seed": (int, type(None))}
_VERSION = 6  # The first that has the two kinds of position below.
_EXTENDED = "loader"
_GATHERED = "loaders"
_EXTENDED_SCHEMA = (
    optional(bytes),
    Many(list, (str, bytes)),
    Many(list, optional((bytes, bool))),
    count,
    bytes,
    bool,
    bool,
)

_RECORD_VERSION = 1


class LoaderState(NamedTuple):
    """All that one rank's loader needs to go on. It is immutable."""

    start: Start
    seed: int | None
    own: Mapping[str, bytes] = {}  # The states of the dataset and of the sampler, where `start.position` lacks them.
    copies: CopyStates = NO_COPIES
    has_set_epochs: bool = False  # Whether the loader had called a `set_epoch` for the pass. Release 0.1 never did.
    was_left: bool = False  # Between epochs: whether a stateful source had been left in the middle of the last one.

    def to_dict(self) -> dict[str, Any]:
        epoch, position, after_end = self.start
        by_worker, turn, origin = self.copies
        if self.own or any(by_worker) or self.has_set_epochs:
            copies = [None if state is None else (state.data, state.is_within) for state in by_worker]
            contents = position, list(self.own.items()), copies, turn, origin, self.has_set_epochs, self.was_left
            position = seal({_EXTENDED: contents}, _VERSION)
        return {"epoch": epoch, "position": position, "after_end": after_end, "seed": self.seed}


def gather(get_state: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """One state from those of all ranks. If one cannot be saved, all raise, so that none waits for the others."""
    if process_group().num_shards == 1:
        return get_state()
    own: dict[str, Any] | str
    try:
        own = get_state()
    except CheckpointError as error:
        own = str(error)
    states = from_all_ranks(own)
    for rank, state in enumerate(states):
        if isinstance(state, str):
            raise CheckpointError(f"rank {rank}: {state}")
    return combine(states)


def combine(states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The state that holds those of the ranks, which are in order."""
    return {**states[0], "position": seal({_GATHERED: [dict(state) for state in states]}, _VERSION)}


def parse(state: Any, *, is_replicated: bool) -> LoaderState:
    """This rank's part of `state`. Raises `CheckpointError`."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be the dict that Loader.state_dict() returned, not {type(state).__name__}")
    contents = _contents(state)
    if _GATHERED not in contents:
        return _parse_own(state)
    with reading():
        states = [_parse_own(own) for own in contents[_GATHERED]]
        size, rank = process_group()
        if len(states) == size or is_replicated:
            return states[rank % len(states)]
        return _for_other_ranks(states)


def to_record(fields: Mapping[str, Any]) -> dict[str, Any]:
    """What a trainer stores: a loader's state among other `fields`, and a version."""
    return {"version": _RECORD_VERSION, **fields}


def from_record(record: Mapping[str, Any], where: object) -> dict[str, Any]:
    """The inverse of `to_record`. Raises `CheckpointError`."""
    fields = dict(record)
    if (version := fields.pop("version")) > _RECORD_VERSION:
        raise CheckpointError(f"{where} is newer than this release: it has version {version}; upgrade asyncpipe")
    return fields


def for_partitions(root: Node, position: bytes) -> bytes:
    """Partitions are dealt out anew only from a merged state, which that of a job's only rank can become."""
    if isinstance(resharded_parts(root)[1], Partitions):
        with contextlib.suppress(CheckpointError):  # It is merged already, or one of several.
            return merge([position])
    return position


def _contents(state: Mapping[str, Any]) -> dict[str, Any]:
    """What the position holds, or nothing if it is an iterator's state."""
    for key, kinds in _KEYS.items():
        if key not in state or type(state[key]) not in kinds or (key == "epoch" and state[key] < 0):
            fault = f"its {key!r} is {state[key]!r:.60}" if key in state else f"it has no {key!r}"
            raise CheckpointError(f"the state is not what Loader.state_dict() returns: {fault}")
    contents = None if state["position"] is None else unseal(state["position"])
    return contents if isinstance(contents, dict) else {}


def _parse_own(state: Mapping[str, Any]) -> LoaderState:
    contents = _contents(state)
    start = Start(state["epoch"], state["position"], state["after_end"])
    if _EXTENDED not in contents:
        return LoaderState(start, state["seed"])
    if not fits(_EXTENDED_SCHEMA, contents[_EXTENDED]):
        raise CheckpointError("the state is damaged: its position is not what Loader.state_dict() writes")
    position, own, copies, turn, origin, *flags = contents[_EXTENDED]
    by_worker = tuple(None if copy is None else CopyState(copy[0], is_within=copy[1]) for copy in copies)
    return LoaderState(
        start._replace(position=position), state["seed"], dict(own), CopyStates(by_worker, turn, origin), *flags
    )


def _for_other_ranks(states: list[LoaderState]) -> LoaderState:
    first = states[0]
    problem = f"the state is from {len(states)} ranks, and cannot be divided among {process_group().num_shards}"
    if len({(state.start.epoch, state.start.position is None) for state in states}) > 1:
        raise CheckpointError(f"{problem}: some had reached the end of the epoch, and others had not")
    is_alike = all((state.own, state.copies) == (first.own, first.copies) for state in states)
    positions = [state.start.position for state in states if state.start.position is not None]
    if not positions:
        if is_alike:
            return first
        warn_user(f"{problem} exactly: its datasets or samplers had different states of their own, which are left out")
        return LoaderState(first.start, first.seed)
    remedy = "resume on the same ranks, or from the end of an epoch"
    if not is_alike:
        raise CheckpointError(f"{problem}, since its datasets had different states of their own; {remedy}")
    try:
        return first._replace(start=first.start._replace(position=merge(positions)))
    except CheckpointError as error:
        raise CheckpointError(f"{problem} ({error}); {remedy}") from None
