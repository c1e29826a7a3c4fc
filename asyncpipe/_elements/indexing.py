"""Row numbers, and taking those rows from a column. Evenly spaced numbers stay a range, to allow slicing."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

Index = Any  # Row numbers: a rising `range`, or a 1-D array of integers.

_FEW_ROWS = 16  # For fewer, Python is quicker than a call of NumPy.


def as_list(index: Index) -> Sequence[int]:
    """The numbers as Python's integers."""
    return index if type(index) is range else index.tolist()


def as_array(index: Index) -> Any:
    return np.arange(index.start, index.stop, index.step) if type(index) is range else index


def selector(index: Index) -> Any:
    """What to put in brackets after an array."""
    return slice(index.start, index.stop, index.step) if type(index) is range else index


def shifted(index: Index, offset: int) -> Index:
    return range(index.start + offset, index.stop + offset, index.step) if type(index) is range else index + offset


def chained(indexes: list[Index]) -> Index:
    """One index after another, as a range if each is one and begins where the one before ends."""
    if len(indexes) == 1:
        return indexes[0]
    count = sum(map(len, indexes))
    are_slices = all(type(index) is range and index.step == 1 for index in indexes)
    if are_slices and all(first.stop == second.start for first, second in itertools.pairwise(indexes)):
        return range(indexes[0].start, indexes[-1].stop)
    if count < _FEW_ROWS * len(indexes):
        return np.fromiter(itertools.chain.from_iterable(indexes), np.intp, count)
    return np.concatenate(list(map(as_array, indexes)))


def compact(index: Any) -> Index:
    """An array of row numbers that is not empty, as a range if it is one."""
    first, last = int(index[0]), int(index[-1])
    step = int(index[1]) - first if len(index) > 1 else 1
    if step > 0 and last == first + step * (len(index) - 1) and (index[1:] - index[:-1] == step).all():
        return range(first, last + 1, step)
    return index


def select(column: Any, index: Index) -> Any:
    """Some rows of a list or an array, as an array, which may be a view."""
    if type(column) is list:
        return np.fromiter(map(column.__getitem__, as_list(index)), object, len(index))
    if type(index) is not range and _can_take(column):
        return column.take(index, 0)  # It is quicker than indexing.
    return column[selector(index)]


def copy(column: Any, index: Index) -> Any:
    """Like `select`, but never a view."""
    selected = select(column, index)
    return selected.copy() if type(index) is range and type(column) is not list else selected


def select_into(column: Any, index: Index, target: Any) -> Any:
    """Copy some rows of a list or an array to the contiguous `target`, and return that."""
    if type(index) is not range and type(column) is not list and column.dtype == target.dtype and _can_take(column):
        return column.take(index, 0, target, "clip")  # The default mode would copy through a buffer.
    target[...] = select(column, index)
    return target


def _can_take(column: Any) -> bool:
    """False if `take` would first copy the whole column."""
    return bool(column.flags.c_contiguous and column.flags.aligned)
