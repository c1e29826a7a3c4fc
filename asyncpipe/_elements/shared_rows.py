"""Batches that worker processes have built in place, row by row, so that stacking them copies nothing."""

import ctypes
import sys
import weakref
from typing import Any

import numpy as np

# By address. A block is given out once: rows that come by again are views of a batch that somebody owns.
_unclaimed: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def offer(block: Any) -> None:
    """Announce a byte array whose rows are about to be written."""
    _unclaimed[_address(block)] = block


def assembled(rows: list[Any]) -> Any:
    """The batch of `rows`, arrays or tensors, if they already lie one after another at the start of a block."""
    if not _unclaimed or (head := _layout(first := rows[0])) is None:
        return None
    start, size = head[0], first.nbytes
    block = _unclaimed.get(start)
    if block is None or not 0 < size * len(rows) <= len(block):
        return None
    _, kind, shape, dtype = head
    if list(map(_layout, rows)) != [(at, kind, shape, dtype) for at in range(start, start + size * len(rows), size)]:
        return None
    if _unclaimed.pop(start, None) is None:
        return None
    data = block[: size * len(rows)]
    if type(first) is not np.ndarray:
        data = sys.modules["torch"].from_numpy(data)
    return data.view(first.dtype).reshape(len(rows), *first.shape)


def _layout(row: Any) -> tuple[Any, ...] | None:
    kind = type(row)
    if kind is np.ndarray:
        return None if row.base is None or not row.flags.c_contiguous else (_address(row), kind, row.shape, row.dtype)
    if kind.__name__ == "Tensor" and kind.__module__ == "torch" and not row.is_sparse and not row.requires_grad:
        return (row.data_ptr(), kind, row.shape, row.dtype) if row.is_contiguous() else None
    return None


def _address(array: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # three times as quick
    except (TypeError, ValueError):  # it is read-only or empty, or its dtype has no buffer format
        return int(array.ctypes.data)
