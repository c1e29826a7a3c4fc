"""The elements of a cache in memory, and the copying that keeps an edit downstream from reaching what is stored."""

import copy
import datetime
import decimal
import gc
import itertools
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

import numpy as np

from asyncpipe._codec.codec import EncodeError
from asyncpipe._elements.columns import ColumnRun
from asyncpipe._elements.structure import is_tensor
from asyncpipe._engine.runs import AnyRun, as_rows, suits_columns
from asyncpipe._util import recycling

_TIMES = (datetime.date, datetime.time, datetime.datetime, datetime.timedelta)
# A `np.void` is a row of a structured array, and can be written through.
_IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes, decimal.Decimal, *_TIMES, *np.sctypeDict.values()} - {np.void}
)


class StoredElements:
    """Elements that nobody else refers to, in lists and runs of columns.

    One stage appends to it on the loop. Any thread may read the elements that have been appended.
    """

    def __init__(self, rows: list[Any] | None = None) -> None:
        """It takes `rows` over, and does not copy them."""
        self._runs: list[AnyRun] = [rows] if rows else []
        self._starts = [0] if rows else []
        self._count = len(rows or ())

    def __len__(self) -> int:
        return self._count

    def append(self, run: AnyRun) -> None:
        """Store copies of the elements. If it raises `EncodeError`, it has stored none of them."""
        stored: AnyRun
        if not isinstance(run, list) and suits_columns(len(run)) and _can_share(run):
            stored = run.copy()
        else:
            stored = copy_run(as_rows(run))
        if self._runs and isinstance(last := self._runs[-1], list) and isinstance(stored, list):
            last += stored
        else:
            self._runs.append(stored)
            self._starts.append(self._count)
        self._count += len(run)

    def read(self, position: int, n: int) -> AnyRun:
        """From 1 to `n` elements, which the caller may edit. Columns need no copy, since their rows are new."""
        index = bisect_right(self._starts, position) - 1
        offset = position - self._starts[index]
        run = self._runs[index][offset : offset + n]
        return copy_run(run) if isinstance(run, list) else run

    def head(self, count: int) -> "StoredElements":
        """The first `count` elements. Appending to either does not change the other."""
        head = StoredElements()
        for start, run in zip(self._starts, self._runs, strict=False):
            if start < count:
                head._runs.append(run[: count - start])
                head._starts.append(start)
        head._count = min(count, self._count)
        return head

    def rows(self) -> list[Any]:
        """All the elements, which must not be edited."""
        return list(itertools.chain.from_iterable(map(as_rows, self._runs)))


def _can_share(run: ColumnRun) -> bool:
    """Whether a copy of the columns would give rows through which it cannot be changed."""
    return run.layout is not None and _are_immutable(map(type, itertools.chain.from_iterable(run.objects())))


def _are_immutable(classes: Iterable[type]) -> bool:
    """pandas' times count too. They are recognized without importing it."""
    return all(issubclass(cls, _TIMES) and cls.__module__.startswith("pandas") for cls in set(classes) - _IMMUTABLE)


def copy_run(run: list[Any]) -> list[Any]:
    """A deep copy of each element. Raises `EncodeError` if one cannot be copied."""
    try:
        return _copy_each(run)
    except RecursionError:  # `deepcopy` is slow, but copes with cycles.
        return [_deepcopy(element) for element in run]


def _copy_each(items: Any) -> list[Any]:
    types = set(map(type, items))
    if _are_immutable(types):
        return list(items)
    # For flat containers of one type, a shallow copy will do. The collector lists their members with no Python loop.
    if len(types) == 1 and types < {dict, list, tuple} and _are_immutable(map(type, gc.get_referents(*items))):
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
