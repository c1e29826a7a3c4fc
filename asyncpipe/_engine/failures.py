"""Failed elements. They travel inside runs as values, so that an error keeps its element's place."""

import asyncio
import copy
from collections.abc import Iterable
from typing import Any

# Raised as they are, these would end the consumer's loop or look like a cancellation of its task.
_SIGNALS = (StopIteration, StopAsyncIteration, asyncio.CancelledError, GeneratorExit)
_IN_STAGE, _ELEMENT = "in the pipeline's stage ", ", element "


def place_in(stage: str, position: int, file: str | None = None) -> str:
    """The note for an element that failed in `stage`."""
    return f"{_IN_STAGE}{stage}{_ELEMENT}{position}" + (f", from {file}" if file else "")


class Failure:
    """Stands in a run for an element that could not be made."""

    __slots__ = ("argument", "covers", "cut", "error", "masked_cut", "opener", "place", "uncertain")

    def __init__(self, error: BaseException, argument: Any = None, place: str = "") -> None:
        if isinstance(error, _SIGNALS):
            cause, error = error, RuntimeError(f"the function raised {type(error).__name__}")
            error.__cause__ = cause
        self.error: BaseException | None = error
        self.argument = argument  # what the failing function was given
        self.place = place  # the stage, the position and the file; becomes the exception's note
        # True if a success would not have been exactly one element: a broken file, a failed predicate. No stage lets
        # later elements overtake such a failure, or a state that stands before it could not try it again.
        self.uncertain = False
        self.covers = 1  # how many elements fail with this one: a whole batch, say
        self.cut = ""  # the file or the iterable that it has ended early, if any
        self.masked_cut = ""  # likewise, of another failure that it speaks for
        self.opener = ""  # the stage whose inner dataset it comes from

    @property
    def stage(self) -> str:
        """The name of the stage that failed. An inner dataset's failure counts as that of the stage that opened it."""
        return self.opener or self.place.removeprefix(_IN_STAGE).partition(_ELEMENT)[0]

    def cuts(self, source: str) -> "Failure":
        """Declare that `source` ends here, though it had more to give."""
        self.cut, self.uncertain = source, True
        return self

    def speak_for(self, others: Iterable["Failure"]) -> None:
        """Only this error will be raised for a group, so it keeps what must not be lost of the others."""
        for other in others:
            if other is not self:
                self.uncertain |= other.uncertain
                self.masked_cut = self.masked_cut or other.cut or other.masked_cut

    def release(self) -> BaseException:
        """Hand the exception over for good. Once raised it holds the consumer's frames, so we must not hold it."""
        error = self.error
        assert error is not None, "a failure is delivered once"
        if self.place:
            stage = self.place.partition(_ELEMENT)[0]
            notes = getattr(error, "__notes__", None)
            if isinstance(notes, list):  # a function may raise one exception object again and again
                notes[:] = [note for note in notes if not str(note).startswith(f"{stage}{_ELEMENT}")]
            try:
                error.add_note(self.place)
            except (AttributeError, TypeError):  # a frozen dataclass refuses attributes
                vars(error)["__notes__"] = [self.place]
        self.error = self.argument = None  # last, so that an interrupt leaves it to be raised by the next read
        return error

    @property
    def traits(self) -> tuple[Any, ...]:
        """All but the error and the argument, as plain values."""
        return self.place, self.uncertain, self.covers, self.cut, self.masked_cut, self.opener

    @traits.setter
    def traits(self, traits: tuple[Any, ...]) -> None:
        self.place, self.uncertain, self.covers, self.cut, self.masked_cut, self.opener = traits

    def twin(self) -> "Failure":
        """A separate failure with an equal exception, for an element that is delivered more than once."""
        assert self.error is not None
        try:
            error = copy.copy(self.error).with_traceback(self.error.__traceback__)
        except Exception:
            error = self.error
        twin = Failure(error, self.argument)
        twin.traits = self.traits
        return twin


class RunWithFailures(list[Any]):
    """A run that may hold failures. A plain list never does, so the usual path checks nothing per element."""

    __slots__ = ()


def same_run_type(source: object, items: list[Any]) -> list[Any]:
    """`items`, flagged if `source`, from which they were taken, is."""
    return RunWithFailures(items) if type(source) is RunWithFailures else items


def as_run(items: list[Any]) -> list[Any]:
    """`items`, flagged if one of them is a failure."""
    return RunWithFailures(items) if Failure in map(type, items) else items


def join_runs(head: list[Any], tail: list[Any]) -> list[Any]:
    """Both runs as one. `head` may be extended in place."""
    if not head:
        return tail
    if type(tail) is RunWithFailures and type(head) is not RunWithFailures:
        head = RunWithFailures(head)
    head += tail
    return head


def group_failure(group: Iterable[Any], *, covers: bool = True) -> Failure | None:
    """The failure of a whole batch, window or tuple, if it holds any: the first, speaking for all."""
    members = list(group)
    failures = [member for member in members if type(member) is Failure]
    if not failures:
        return None
    first = failures[0]
    first.speak_for(failures)
    if covers:
        first.covers = max(first.covers, len(members))
    return first
