"""Iterators that start again whenever a loop over them begins: `__iter__` rewinds the object and returns it."""

import asyncio
import inspect
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from asyncpipe.errors import PipelineError
from asyncpipe.storage import bytecode
from asyncpipe.storage.reach import is_iterator

_POLL_SECONDS = 0.001


def may_rewind(value: Any) -> bool:
    """Whether `value` is an iterator whose `__iter__` or `__aiter__` does more than return it."""
    begin = getattr(type(value), "__aiter__", None) or getattr(type(value), "__iter__", None)
    if not is_iterator(value) or not inspect.isfunction(begin):
        return False
    uses = bytecode.uses(begin.__code__)
    return bool(uses.writes or uses.calls or any(len(path) > 1 for path in uses.reads))


def is_one_shot(value: Any) -> bool:
    """Whether reading `value` uses it up."""
    return is_iterator(value) and not may_rewind(value)


class _Shared:
    """What the passes over one iterator share. The lock is held while the iterator runs."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator  # so that its id is not used again
        self.lock = threading.Lock()
        self.latest = object()


_shared: weakref.WeakValueDictionary[int, _Shared] = weakref.WeakValueDictionary()


class Turn:
    """One pass's use of such an iterator, on any thread.

    The iterator has one position, so only the pass that began last may read it. An earlier one, which may still be
    reading ahead, finishes its step before the rewind, and gets an error if it reads again.
    """

    def __init__(self, iterator: Any, stage: str) -> None:
        self._shared = _shared.setdefault(id(iterator), _Shared(iterator))
        self._shared.latest = self._token = object()
        self._stage = stage

    def run(self, step: Callable[[Any], Any], iterator: Iterator[Any]) -> Any:
        with self._shared.lock:
            self._check()
            return step(iterator)

    async def arun(self, step: Callable[[Any], Any], iterator: AsyncIterator[Any]) -> Any:
        while not self._shared.lock.acquire(blocking=False):
            await asyncio.sleep(_POLL_SECONDS)
        try:
            self._check()
            return await step(iterator)
        finally:
            self._shared.lock.release()

    def _check(self) -> None:
        if self._shared.latest is not self._token:
            raise PipelineError(
                f"{self._stage}: another pass has rewound this iterator; to read it twice at once, "
                "pass a function that makes a new one each time"
            )
