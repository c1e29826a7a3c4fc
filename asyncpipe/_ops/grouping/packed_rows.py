"""The rows that `pack` gives, made from *pieces*: the parts of sequences that are each one segment of a row."""

import functools
from operator import attrgetter
from typing import Any

import numpy as np

from asyncpipe._elements.padding import full_of_padding
from asyncpipe._ops.grouping.sequences import POSITIONS, SEGMENT_IDS

Columns = dict[Any, list[Any]]  # For each key of a row, the arrays that follow each other in it. None is empty.

_DTYPE = attrgetter("dtype")


class RowBuilder:
    """Makes rows of one length, which share no memory with the sequences. It is used on the loop, by one stage.

    A field's dtype depends only on its own row: it holds the row's pieces and the padding, even if there is none.
    """

    def __init__(self, length: int, padding_value: Any) -> None:
        """`padding_value` is a number, or a dict of them in which a missing key has 0."""
        self._length = length
        self._padding_value = padding_value
        self._paddings: dict[tuple[Any, ...], Any] = {}  # By a key and the dtypes of its pieces.

    def row(self, pieces: Columns) -> dict[Any, Any]:
        """One row of all the `pieces`, and then padding."""
        sizes = list(map(len, next(iter(pieces.values()))))
        filled = sum(sizes)
        row = {}
        for key, arrays in pieces.items():
            padding = self._padding(key, arrays)
            field = np.empty(self._length, padding.dtype)
            np.concatenate(arrays, out=field[:filled])
            field[filled:] = padding
            row[key] = field
        ids = np.arange(1, len(sizes) + 2, dtype=np.int32)
        ids[-1] = 0
        row[SEGMENT_IDS] = ids.repeat([*sizes, self._length - filled])
        counting = self._counting
        positions = np.zeros(self._length, np.int32)
        np.concatenate([counting[:size] for size in sizes], out=positions[:filled])
        row[POSITIONS] = positions
        return row

    def blocks(self, columns: Columns, ends: Any) -> dict[Any, Any] | None:
        """Many full rows at once, as a 2-D array for each key. It is None if a field's dtypes differ.

        The arrays in `columns` are joined, and cut into rows. `ends` has the running total of their lengths.
        """
        blocks = {}
        for key, arrays in columns.items():
            try:
                joined = np.concatenate(arrays, dtype=arrays[0].dtype, casting="no")
            except TypeError:
                return None
            blocks[key] = joined.astype(self._padding(key, arrays[:1]).dtype, copy=False).reshape(-1, self._length)

        # A segment begins wherever an array or a row does.
        bounds = np.concatenate([ends, np.arange(0, ends[-1], self._length)])
        bounds.sort()
        sizes = bounds[1:] - bounds[:-1]
        exists = sizes > 0
        sizes = sizes[exists]
        starts = (bounds[:-1][exists] % self._length).astype(np.int32)  # Each within its row.
        numbers = np.arange(len(starts), dtype=np.int32)
        first_in_row = np.maximum.accumulate(numbers * (starts == 0))
        blocks[SEGMENT_IDS] = (numbers - first_in_row + 1).repeat(sizes).reshape(-1, self._length)
        positions = starts.repeat(sizes).reshape(-1, self._length)
        blocks[POSITIONS] = np.subtract(self._counting, positions, out=positions)
        return blocks

    @functools.cached_property
    def _counting(self) -> Any:
        return np.arange(self._length, dtype=np.int32)

    def _padding(self, key: Any, arrays: list[Any]) -> Any:
        """An array of one padding value, in the dtype of a row's field that has these `arrays`."""
        case = key, frozenset(map(_DTYPE, arrays))
        if case not in self._paddings:
            value = self._padding_value
            self._paddings[case] = full_of_padding([1], arrays, value.get(key) if type(value) is dict else value)
        return self._paddings[case]


def rows_of(blocks: dict[Any, Any]) -> list[dict[Any, Any]]:
    """The single rows of `blocks`. They are copies, so that none keeps the others in memory."""
    rows: list[dict[Any, Any]] = [{} for _ in range(len(blocks[POSITIONS]))]
    for key, block in blocks.items():
        for row, field in zip(rows, map(np.ndarray.copy, block), strict=True):
            row[key] = field
    return rows
