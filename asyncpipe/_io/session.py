"""What this package knows of the pass that it reads files for."""

from collections.abc import Callable
from typing import Protocol

from asyncpipe._engine.session import Options


class SessionLike(Protocol):
    """What reading files needs from the engine's `Session`, which stands for one pass. Any thread may use it."""

    @property
    def folder(self) -> str:
        """The working folder at the start of the pass."""

    @property
    def options(self) -> Options: ...

    def warn(self, message: str, /) -> None:
        """Queue a warning for the consumer."""

    def on_end(self, callback: Callable[[], object], /) -> None:
        """Call `callback` when the pass ends, or now if it has ended."""
