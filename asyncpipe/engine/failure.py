"""Failed elements. They travel inside runs as values, so that an error keeps its element's place."""

import asyncio
import copy
from collections.abc import Iterable
from typing import Any

# Raised as they are, these would end the consumer's loop or look like a cancellation of its task.
_SIGNALS = (StopIteration, StopAsyncIteration, asyncio.CancelledError, GeneratorExit)


class Failure:
    """Stands in a run for an element that could not be made."""

    __slots__ = ("argument", "covers", "error", "place", "uncertain")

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

    def release(self) -> BaseException:
        """Hand the exception over for good. Once raised it holds the consumer's frames, so we must not hold it."""
        error, self.error, self.argument = self.error, None, None
        assert error is not None, "a failure is delivered once"
        if self.place:
            stage = self.place.partition(", element ")[0]
            notes = getattr(error, "__notes__", None)
            if isinstance(notes, list):  # a function may raise one exception object again and again
                notes[:] = [note for note in notes if not str(note).startswith(f"{stage}, element ")]
            try:
                error.add_note(self.place)
            except (AttributeError, TypeError):  # a frozen dataclass refuses attributes
                vars(error)["__notes__"] = [self.place]
        return error

    def twin(self) -> "Failure":
        """A separate failure with an equal exception, for an element that is delivered more than once."""
        assert self.error is not None
        try:
            error = copy.copy(self.error).with_traceback(self.error.__traceback__)
        except Exception:
            error = self.error
        twin = Failure(error, self.argument, self.place)
        twin.uncertain, twin.covers = self.uncertain, self.covers
        return twin


class Flawed(list[Any]):
    """A run that may hold failures. A plain list never does, so the usual path checks nothing per element."""

    __slots__ = ()


def like(source: object, items: list[Any]) -> list[Any]:
    """`items`, flagged if `source`, from which they were taken, is."""
    return Flawed(items) if type(source) is Flawed else items


def flagged(items: list[Any]) -> list[Any]:
    """`items`, flagged if one of them is a failure."""
    return Flawed(items) if Failure in map(type, items) else items


def joined(head: list[Any], tail: list[Any]) -> list[Any]:
    """Both runs as one. `head` may be extended in place."""
    if not head:
        return tail
    if type(tail) is Flawed and type(head) is not Flawed:
        head = Flawed(head)
    head += tail
    return head


def spoiled(group: Iterable[Any], *, covers: bool = True) -> Failure | None:
    """The failure of a whole batch, window or tuple, if it holds any: the first, speaking for all."""
    members = list(group)
    failures = [member for member in members if type(member) is Failure]
    if not failures:
        return None
    first = failures[0]
    first.uncertain = any(failure.uncertain for failure in failures)
    if covers:
        first.covers = max(first.covers, len(members))
    return first
