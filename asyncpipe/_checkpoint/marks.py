"""Marks: immutable values that say where a stage stands. They are encoded only when a state is saved."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncpipe.errors import CheckpointError


class Mark(NamedTuple):
    """Build the stage from `state`, at which it had given `base` elements, then skip `skip` more.

    `state` is made of None, bools, numbers, str, bytes, lists of those, tuples, marks, tape cursors and `Deferred`s.
    """

    base: int
    state: Any = None
    skip: int = 0

    @property
    def position(self) -> int:
        return self.base + self.skip

    def at(self, position: int) -> "Mark":
        """The mark of a later position. This is all that a first-in, first-out buffer needs to be resumable."""
        return self if position == self.base + self.skip else Mark(self.base, self.state, position - self.base)


def state_of(mark: Mark | None, first: Any) -> Any:
    """The state that a stage is built from: the mark's, or else `first`."""
    return first if mark is None else mark.state


@dataclass(frozen=True)
class SaveOptions:
    """What a state is being saved with."""

    caches: bool = False
    allow_pickle: bool = False
    versions: set[int] = field(default_factory=lambda: {1})  # of the state format, that its parts need


class Deferred:
    """A part of a mark that is worked out only on saving. A restored stage gets what `freeze` returned."""

    __slots__ = ()

    def freeze(self, saving: SaveOptions) -> Any:
        raise NotImplementedError


class Movable(tuple[Any, ...]):
    """A mark's state whose stage may since have learnt a later one, which leaves less to skip."""

    def moved(self, mark: Mark) -> Mark:
        """A mark of the same position as `mark`, whose state this is. Works on any thread."""
        raise NotImplementedError


@dataclass(frozen=True)
class Witness:
    """Digests of a source's `state_dict()` at `position`, and of the element before. Either may be missing."""

    position: int
    state: bytes | None
    element: bytes | None
    start: "UserValue | None" = None  # its `state_dict()` at position 0, for a mark that was taken before there was one


class Unsaveable(Deferred):
    """Makes saving fail, with a reason."""

    __slots__ = ("reason",)

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def freeze(self, saving: SaveOptions) -> Any:
        raise CheckpointError(self.reason)


class UserValue(NamedTuple):
    """A user's value inside a mark. It goes through the codec, and comes back as a `UserValue`. Never mutate it."""

    value: Any
    stage: str = ""  # for the error, if the codec cannot carry it


class RestoreFailed(Exception):
    """An element that a restore depends on has failed. Going on would shift positions, so the restore is given up."""

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self.errors = [error]  # popped by the driver, so that we do not hold a delivered exception


def changed(stage: str, difference: str) -> CheckpointError:
    return CheckpointError(f"{stage}: the state does not fit this pipeline: {difference}")
