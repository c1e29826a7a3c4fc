"""The store of a cache in memory, and the copying that keeps an edit downstream from reaching what is stored."""

import copy
import gc
from time import perf_counter
from typing import Any

import numpy as np

from asyncpipe._codec.codec import EncodeError
from asyncpipe._elements.structure import is_tensor
from asyncpipe._engine.pacing import CallTimer
from asyncpipe._ops.cache.store import Contents, Recording, SavedContents, SegmentMetadata, Store
from asyncpipe._util import recycling

# A `np.void` is a row of a structured array, and can be written through.
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, *np.sctypeDict.values()} - {np.void})


class MemorySlot:
    """Holds a complete pass for later ones. Any thread may use it; of two that fill it at once, either may win."""

    def __init__(self) -> None:
        self.contents: Contents | None = None

    def fill(self, contents: Contents) -> None:
        self.contents = contents

    def fill_if_empty(self, contents: Contents) -> None:
        if self.contents is None:
            self.contents = contents


class MemoryStore(Store):
    """Keeps copies of the elements in a list, and gives out copies of those. It is used on the loop, like any store.

    Only a complete pass is shared with others. An unfinished one stays after `close`, since a state may still be saved
    with it, and is freed with the stage's last mark.
    """

    def __init__(self, published: MemorySlot, restored: MemorySlot) -> None:
        """`published` belongs to the node, and `restored` to this pass.

        Contents from a state go into both. The pass's later rounds then read those, whatever others have published.
        """
        self._published = published
        self._restored = restored
        self._contents: Contents | None = None
        self._appended: list[Any] = []  # Begins with the elements that were found.
        self._timer = CallTimer()  # Copying runs on the loop, so a run must fit a time slice.

    async def open(self) -> None:
        self._contents = self._restored.contents or self._published.contents or self._contents
        if self._contents is not None:
            self.end = len(self._contents.elements)
            self.complete = self._contents.complete

    async def metadata(self, position: int) -> SegmentMetadata | None:
        return None if self._contents is None else self._contents.metadata

    async def read(self, position: int, n: int) -> list[Any]:
        assert self._contents is not None
        started = perf_counter()
        run = copy_run(self._contents.elements[position : position + min(n, self._timer.stride)])
        self._timer.learn(len(run), started)
        return run

    async def abandon(self, *, remove: bool) -> None:
        self._contents = None
        self.end = 0

    async def start_writing(self) -> None:
        self._appended = [] if self._contents is None else list(self._contents.elements)

    def append(self, run: list[Any]) -> list[Any]:
        self._appended += copy_run(run)
        return run

    def check(self, element: Any) -> None:
        copy_run([element])

    async def finish(self, recording: Recording, *, complete: bool) -> None:
        self._contents = Contents(self._appended, self._whole_metadata(recording), complete)
        if complete:
            self._published.fill_if_empty(self._contents)

    def contents(self, recording: Recording | None) -> Contents | None:
        own = self._contents
        if recording is None or (own is not None and own.complete):
            return own or self._restored.contents or self._published.contents
        return Contents(self._appended[: recording.end.position], self._whole_metadata(recording), complete=False)

    def load(self, saved: SavedContents) -> None:
        self._contents = Contents.from_state(saved)
        if self._contents.complete:
            self._restored.fill(self._contents)
            self._published.fill_if_empty(self._contents)

    def _whole_metadata(self, recording: Recording) -> SegmentMetadata:
        """All the elements are one segment, so a pass that carries another on takes over that one's waypoints."""
        new = recording.metadata()
        if self._contents is None or new.unsaveable_reason is not None:
            return new
        old = self._contents.metadata
        if old.writer == new.writer:
            return new
        return new._replace(positions=old.positions + new.positions, waypoints=old.waypoints + new.waypoints)


def copy_run(run: list[Any]) -> list[Any]:
    """A deep copy of each element. Raises `EncodeError` if one cannot be copied."""
    try:
        return _copy_each(run)
    except RecursionError:  # `deepcopy` is slow, but copes with cycles.
        return [_deepcopy(element) for element in run]


def _copy_each(items: Any) -> list[Any]:
    types = set(map(type, items))
    if types <= _IMMUTABLE:
        return list(items)
    # For flat containers of one type, a shallow copy will do. The collector lists their members with no Python loop.
    if len(types) == 1 and types < {dict, list, tuple} and set(map(type, gc.get_referents(*items))) <= _IMMUTABLE:
        cls: Any = types.pop()
        return list(items if cls is tuple else map(cls.copy, items))
    return [_copy(item) for item in items]


def _copy(value: Any) -> Any:
    cls = type(value)
    if cls in _IMMUTABLE:
        return value
    if cls in (np.ndarray, np.memmap) and not value.dtype.hasobject:
        if value.nbytes < recycling.MIN_BYTES or not value.flags.c_contiguous:
            return np.array(value)
        array = recycling.empty(value.shape, value.dtype)
        array[...] = value
        return array
    if cls is dict:
        return {key: _copy(item) for key, item in value.items()}
    if cls is list or cls is tuple:
        return cls(_copy_each(value))
    if is_tensor(value):  # `deepcopy` would copy the whole tensor that a row belongs to.
        return value.detach().clone().requires_grad_(value.requires_grad)
    if isinstance(value, tuple) and hasattr(cls, "_make") and not hasattr(value, "__dict__"):  # A plain named tuple.
        return tuple.__new__(cls, _copy_each(value))
    return _deepcopy(value)


def _deepcopy(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception as error:
        raise EncodeError(
            f"cannot store a value of type {type(value).__qualname__}, because it cannot be copied ({error}); "
            "convert it to plain values or arrays before the cache"
        ) from error
