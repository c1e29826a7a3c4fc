"""Batches made straight from the columns of `from_slices`, given only the numbers of their rows."""

import contextlib
import sys
from typing import Any

import numpy as np

from asyncpipe._elements.collate import Path, collate, stack
from asyncpipe._elements.structure import Rows, is_tensor
from asyncpipe._util import recycling


def in_memory(rows: Rows) -> bool:
    """Whether a row can be had at any time without running the user's code."""
    plain = list, np.ndarray, np.memmap, getattr(sys.modules.get("torch"), "Tensor", None)
    return all(type(column) in plain for column in rows.columns())


def batch_of(rows: Rows, numbers: list[int]) -> Any:
    """Equal to `collate(rows.at(numbers))`."""
    index = stack(numbers)

    def picked(column: Any, path: Path) -> Any:
        if isinstance(column, np.ndarray) and _survives_stacking(column.dtype):
            if not column.flags.c_contiguous or not column.flags.aligned:  # `take` would first copy all of it
                return np.ascontiguousarray(np.asarray(column)[index])
            batch = recycling.empty((len(index), *column.shape[1:]), column.dtype)
            return np.asarray(column).take(index, 0, batch, "clip")  # the one mode that needs no buffer
        if is_tensor(column):
            with contextlib.suppress(RuntimeError):  # not every layout and dtype can be indexed so
                if column.is_contiguous():  # stacking keeps a layout such as channels last
                    return column[index]
        return collate([column[number] for number in numbers], None, path)

    return rows.mapped(picked)


def _survives_stacking(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.isnative and dtype.metadata is None
