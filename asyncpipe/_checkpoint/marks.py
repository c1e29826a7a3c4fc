"""Marks: immutable values that say where a stage stands.

Stages take a mark for every run, so a mark is cheap: it shares its unchanged parts with the one before, and it is
encoded only when a state is saved.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncpipe.errors import CheckpointError


class Mark(NamedTuple):
    """Where a stage stands: build it from `state`, at which it had given `base` elements, and then skip `skip` more.

    It is immutable, so any thread may hold or save it. `state` is made of None, bools, numbers, str, bytes, lists of
    those, plain tuples, marks, `LogCursor`s, `UserValue`s and `Deferred`s.
    """

    base: int
    state: Any = None
    skip: int = 0

    @property
    def position(self) -> int:
        """The position of the next element."""
        return self.base + self.skip

    def at(self, position: int) -> "Mark":
        """The mark of a later position. This is all that a first-in, first-out buffer needs to be resumable."""
        if position == self.base + self.skip:
            return self
        return Mark(self.base, self.state, position - self.base)


def state_of(mark: Mark | None, first: Any) -> Any:
    """The state that a stage is built from: the mark's, or `first` at the start of a pass."""
    return first if mark is None else mark.state


@dataclass(frozen=True)
class SaveOptions:
    """The arguments of one call of `save`, and what it finds out on the way. It belongs to the thread that saves."""

    caches: bool = False
    allow_pickle: bool = False
    # The versions of the state format that the parts encoded so far need. The state gets the highest.
    versions: set[int] = field(default_factory=lambda: {1})
    # For each `Acknowledger` whose source has marks in the state: the position and the cursor of the earliest.
    cursors: dict[object, tuple[int, Any]] = field(default_factory=dict)


class Deferred:
    """A part of a mark that is worked out only on saving, which may happen on any thread.

    A restored stage gets what `freeze` returned in its place.
    """

    __slots__ = ()

    def freeze(self, saving: SaveOptions) -> Any:
        raise NotImplementedError


class Unsaveable(Deferred):
    """An immutable part of a mark that makes saving fail with a `CheckpointError`, which gives the reason."""

    __slots__ = ("reason",)

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def freeze(self, saving: SaveOptions) -> Any:
        raise CheckpointError(self.reason)


class Movable(tuple[Any, ...]):
    """A mark's state that saving may replace with a later snapshot of its stage, so that a restore skips less."""

    def moved(self, mark: Mark) -> Mark:
        """A mark of the same position as `mark`, whose state this is. It must work on any thread."""
        raise NotImplementedError


class UserValue(NamedTuple):
    """A user's value inside a mark, which nobody may mutate. It is saved through the codec, and comes back wrapped."""

    value: Any
    stage: str = ""  # Named in the error, if the codec cannot carry the value.


@dataclass(frozen=True)
class Witness:
    """An immutable record by which a restore checks that a source still gives what it gave.

    It holds digests of the source's `state_dict()` at `position`, and of the element before. Either may be missing.
    """

    position: int
    state: bytes | None
    element: bytes | None
    start: UserValue | None = None  # The `state_dict()` at position 0, for a mark taken before the source existed.


class RestoreFailed(Exception):
    """An element that succeeded before the save has failed in the replay.

    Going on would shift the positions of later elements, so the stage raises this and the driver starts over.
    """

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self._errors = [error]

    def take_error(self) -> BaseException:
        """Give up the element's exception. Once raised it holds the consumer's frames, so we must not keep it."""
        return self._errors.pop()


def state_mismatch(stage: str, difference: str) -> CheckpointError:
    """The error for a state that was saved from another pipeline, or from other data."""
    return CheckpointError(f"{stage}: the state does not fit this pipeline: {difference}")
