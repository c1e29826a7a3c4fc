"""Iterators that start again whenever a loop over them begins: `__iter__` rewinds the object and returns it."""

import asyncio
import inspect
import operator
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from asyncpipe._fingerprint import bytecode
from asyncpipe._fingerprint.resolve import is_iterator
from asyncpipe._sources.history import digest
from asyncpipe.errors import PipelineError

_POLL_SECONDS = 0.001


def may_rewind(value: Any) -> bool:
    """Whether `value` is an iterator whose `__iter__` or `__aiter__` does more than return it."""
    begin = getattr(type(value), "__aiter__", None) or getattr(type(value), "__iter__", None)
    if not is_iterator(value) or not inspect.isfunction(begin):
        return False
    uses = bytecode.accesses_of(begin.__code__)
    return bool(uses.writes or uses.calls or any(len(path) > 1 for path in uses.reads))


def is_one_shot(value: Any) -> bool:
    """Whether reading `value` uses it up."""
    return is_iterator(value) and not may_rewind(value)


class Starts:
    """How the passes over one iterator began. That tells an `__iter__` that rewinds from one that merely delegates."""

    def __init__(self) -> None:
        self._gave = False
        self._unfinished: bytes | None = None  # the digest of the last pass's first element, until that pass has ended

    def is_fresh(self, first_run: list[Any], assigned: bool) -> bool:
        """Whether a new pass is at the start. `assigned` says that `__iter__` has changed one of the attributes."""
        if not first_run:
            return not self._gave
        first = digest(first_run[0])
        if self._unfinished not in (None, first) and not assigned:
            return False
        self._gave, self._unfinished = True, first
        return True

    def finish(self) -> None:
        self._unfinished = None


def _attributes(value: Any) -> list[Any]:
    state: Any = object.__getstate__(value)  # a dict, or a pair of them if it has slots
    return [item for part in (state if type(state) is tuple else [state]) if part for item in part.values()]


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
        self.assigned = False  # beginning has changed an attribute of the iterator

    def begin(self, start: Callable[[Any], Any], iterator: Any) -> Any:
        """Call `start`, which is `iter` or `aiter`. The lock must be held."""
        before = _attributes(iterator)
        started = start(iterator)
        after = _attributes(iterator)
        self.assigned = len(before) != len(after) or not all(map(operator.is_, before, after))
        return started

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
