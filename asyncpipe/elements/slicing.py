"""Batches made straight from the columns of `from_slices`, given only the numbers of their rows."""

import contextlib
from typing import Any

import numpy as np

from asyncpipe import recycling
from asyncpipe.elements.collate import Path, collate, stack
from asyncpipe.elements.structure import Rows, is_tensor


def in_memory(rows: Rows) -> bool:
    """Whether a row can be had at any time without running the user's code."""
    return all(type(column) in (list, np.ndarray, np.memmap) or is_tensor(column) for column in rows.columns())


def batch_of(rows: Rows, numbers: list[int]) -> Any:
    """Equal to `collate(rows.at(numbers))`."""
    index = stack(numbers)

    def picked(column: Any, path: Path) -> Any:
        if isinstance(column, np.ndarray) and column.dtype.kind in "biufc" and column.dtype.isnative:
            if not column.flags.c_contiguous or not column.flags.aligned:  # `take` would first copy all of it
                return np.ascontiguousarray(np.asarray(column)[index])
            batch = recycling.empty((len(index), *column.shape[1:]), column.dtype)
            return np.asarray(column).take(index, 0, batch, "clip")  # the one mode that needs no buffer
        if is_tensor(column):
            with contextlib.suppress(RuntimeError):  # not every layout and dtype can be indexed so
                return column[index].contiguous()
        return collate([column[number] for number in numbers], None, path)

    return rows.mapped(picked)
