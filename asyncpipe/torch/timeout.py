"""A loader's `timeout`."""

from time import perf_counter

from asyncpipe._executors.process.sharing import dispatcher


class LoaderTimeout(TimeoutError, RuntimeError):
    """No batch came in time. It is also what a `DataLoader` raises. Nothing is lost, and the read may be repeated."""


class Timeout:
    """Bounds each wait of one pass's consumer, on whose thread it is used.

    A `DataLoader` forks its workers at once. Ours take seconds to import torch, and that does not count.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._excused_until = 0.0

    def check(self, began: float) -> None:
        now = perf_counter()
        if dispatcher.is_getting_workers():
            self._excused_until = now
        if now - max(began, self._excused_until) > self._seconds:
            raise LoaderTimeout(f"Loader timed out after {self._seconds:g} seconds of waiting for a batch")
