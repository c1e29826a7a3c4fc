"""Settings that can be changed while a pipeline runs."""

import enum
from collections.abc import Callable
from typing import Final


class Autotune(enum.Enum):
    """The type of `AUTOTUNE`, which leaves a parallelism or a buffer size to asyncpipe.

    >>> list(ap.range(3).prefetch(ap.AUTOTUNE))
    [0, 1, 2]
    """

    AUTOTUNE = "AUTOTUNE"

    def __repr__(self) -> str:
        return "AUTOTUNE"

    __str__ = __repr__


AUTOTUNE: Final = Autotune.AUTOTUNE


class Limit:
    """A parallelism or a buffer size. Raising it wakes its users at once; lowering it revokes nothing."""

    __slots__ = ("listeners", "maximum", "minimum", "reason", "tunable", "value")

    def __init__(self, value: int, *, tunable: bool = False, minimum: int = 1, maximum: int = 1 << 16) -> None:
        self.value = value
        self.tunable = tunable  # False for a value that the user fixed
        self.minimum = minimum
        self.maximum = maximum
        self.reason = ""  # the tuner's, for the value
        self.listeners: set[Callable[[], None]] = set()

    def resize(self, value: int) -> None:
        """Call it on the pipeline's loop."""
        value = max(self.minimum, min(value, self.maximum))
        if value != self.value:
            self.value = value
            for listener in list(self.listeners):
                listener()


class Placement:
    """Where the calls of a map with `executor="auto"` run."""

    def __init__(self, place: str, barred: set[str]) -> None:
        self.place = place
        self.barred = barred  # places that the function or its elements cannot go to
        self.reason = ""
        self.listeners: set[Callable[[], None]] = set()

    def move(self, place: str, reason: str) -> None:
        """Call it on the pipeline's loop."""
        self.reason = reason
        if place != self.place:
            self.place = place
            for listener in list(self.listeners):
                listener()
