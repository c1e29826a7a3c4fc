"""Failed elements. They travel inside runs as values, so that an error keeps its element's position."""

import asyncio
import copy
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

from asyncpipe.errors import DataError

T = TypeVar("T")

# Raised as they are, these would end the consumer's loop or look like a cancellation of its task.
_CONTROL_FLOW = (StopIteration, StopAsyncIteration, asyncio.CancelledError, GeneratorExit)
_IN_STAGE = "in the pipeline's stage "
_ELEMENT = ", element "


def describe_location(stage: str, position: int, file: str | None = None) -> str:
    """The note for an element that failed in `stage`."""
    return f"{_IN_STAGE}{stage}{_ELEMENT}{position}" + (f", from {file}" if file else "")


class Vanished(DataError):
    """An element that a restore had to read again has left its source. By itself it is dropped, and not raised."""


class Failure:
    """Stands in a run for an element that could not be made.

    It belongs to whichever stage or thread holds the run, and its error is raised at most once.

    Attributes:
        error: The exception, or None once it has been released.
        argument: What the failing function was given.
        location: The stage, the position and the file. It becomes the exception's note.
        uncertain: Whether another try might give more or fewer than one element, as with a broken file or a failed
            predicate. Later elements must not overtake such a failure, so that a restore can try it again.
        covers: How many elements fail with this one: a whole batch, say.
        truncation: The file or the iterable that it has ended early, if any.
        masked_truncation: The same, of another failure in its batch.
        opener: The stage whose inner dataset it comes from, if any.
        is_misuse: Whether the error is not the call's, but that of a function among the map's other arguments.
    """

    __slots__ = (
        "argument",
        "covers",
        "error",
        "is_misuse",
        "location",
        "masked_truncation",
        "opener",
        "truncation",
        "uncertain",
    )

    def __init__(self, error: BaseException, argument: Any = None, location: str = "") -> None:
        if isinstance(error, _CONTROL_FLOW):
            cause = error
            error = RuntimeError(f"the function raised {type(cause).__name__}")
            error.__cause__ = cause
        self.error: BaseException | None = error
        self.argument = argument
        self.location = location
        self.uncertain = False
        self.covers = 1
        self.truncation = ""
        self.masked_truncation = ""
        self.opener = ""
        self.is_misuse = False

    @property
    def stage(self) -> str:
        """The name of the stage that failed. An inner dataset's failure counts as that of the stage that opened it."""
        return self.opener or self.place[0]

    @property
    def place(self) -> tuple[str, int | None]:
        """The stage and the position that its note names."""
        stage, _, rest = self.location.removeprefix(_IN_STAGE).partition(_ELEMENT)
        number = rest.partition(",")[0]
        return stage, int(number) if number.isdecimal() else None

    @property
    def is_gap(self) -> bool:
        """Whether it stands for nothing but one element that has vanished."""
        return type(self.error) is Vanished and self.covers == 1

    def truncates(self, source: str) -> "Failure":
        """Declare that `source` ends here, though it had more to give. Returns this failure."""
        self.truncation = source
        self.uncertain = True
        return self

    def absorb(self, others: Iterable["Failure"]) -> None:
        """Only this error will be raised for a group, so it takes over what must not be lost of the others."""
        if type(self.error) is Vanished:
            self.error = DataError(*self.error.args)
        for other in others:
            if other is not self:
                self.uncertain |= other.uncertain
                self.masked_truncation = self.masked_truncation or other.truncation or other.masked_truncation

    def release(self) -> BaseException:
        """Give up the exception, with its note. Once raised it holds the consumer's frames, so we must not keep it."""
        error = self.error
        assert error is not None, "a failure is delivered once"
        if self.location:
            stage = self.location.partition(_ELEMENT)[0]
            notes = getattr(error, "__notes__", None)
            if isinstance(notes, list):  # A function may raise one exception object again and again.
                notes[:] = [note for note in notes if not str(note).startswith(f"{stage}{_ELEMENT}")]
            try:
                error.add_note(self.location)
            except (AttributeError, TypeError):  # A frozen dataclass refuses new attributes.
                vars(error)["__notes__"] = [self.location]
        self.argument = None
        self.error = None  # Last, so that after a Ctrl-C in this method the next read still raises the error.
        return error

    @property
    def details(self) -> tuple[Any, ...]:
        """All but the error and the argument, as plain values that can be sent to another process."""
        return self.location, self.uncertain, self.covers, self.truncation, self.masked_truncation, self.opener

    @details.setter
    def details(self, details: tuple[Any, ...]) -> None:
        self.location, self.uncertain, self.covers, self.truncation, self.masked_truncation, self.opener = details

    def duplicate(self) -> "Failure":
        """A separate failure with an equal exception, for an element that is delivered more than once."""
        assert self.error is not None
        try:
            error = copy.copy(self.error).with_traceback(self.error.__traceback__)
            error.args = self.error.args  # Copying calls the class with them, and that may build others from them.
            error.__cause__ = self.error.__cause__
        except Exception:
            error = self.error
        copied = Failure(error, self.argument)
        copied.details = self.details
        return copied


async def not_the_end(read: Awaitable[T]) -> T:
    """Await a stage's `read` inside an `__anext__`, where a `StopAsyncIteration` from it would pass for the end."""
    try:
        return await read
    except StopAsyncIteration as error:
        raise Failure(error).release() from error


class RunWithFailures(list[Any]):
    """A run that may hold failures. A plain list never does, so the usual path checks nothing for each element.

    Like any run, it belongs to whoever it was returned to. A slice of it is a plain list, so use `same_run_type`.
    """

    __slots__ = ()


def same_run_type(source: object, items: list[Any]) -> list[Any]:
    """`items`, which were taken from the run `source`, as a run that may hold failures if that one may."""
    return RunWithFailures(items) if type(source) is RunWithFailures else items


def as_run(items: list[Any]) -> list[Any]:
    """`items` as a run of the right type. It looks at every one."""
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
    """The failure of a whole batch, window or tuple, if it holds any: the first, which then stands for all.

    With `covers`, the group's other members count as lost with it.
    """
    members = list(group)
    failures = [member for member in members if type(member) is Failure]
    if not failures:
        return None
    first = failures[0]
    first.absorb(failures)
    if covers:
        first.covers = max(first.covers, len(members))
    return first
