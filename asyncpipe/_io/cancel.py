"""Stopping a thread that reads. A thread cannot be cancelled, so whatever may take long watches a `CancelToken`."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class ReadCancelled(Exception):
    """Unwinds a read whose result nobody waits for."""


class CancelToken:
    """Set from any thread, once; watched by one."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self._wake: Callable[[], object] | None = None

    def set(self) -> None:
        self._event.set()
        if wake := self._wake:
            wake()

    def check(self) -> None:
        if self._event.is_set():
            raise ReadCancelled

    def sleep(self, seconds: float) -> None:
        self._event.wait(seconds)
        self.check()

    @contextlib.contextmanager
    def waking(self, wake: Callable[[], object]) -> Iterator[None]:
        """Have `wake` called if the halt comes before the block ends."""
        self._wake = wake
        try:
            if self._event.is_set():
                wake()
            yield
        finally:
            self._wake = None
