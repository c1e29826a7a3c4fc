"""Columns of equal length, from which rows and batches are made. `columns.py` has the runs that refer to them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from asyncpipe._elements import indexing
from asyncpipe._elements.collate import NUMERIC_KINDS, collate
from asyncpipe._elements.indexing import Index
from asyncpipe._elements.sizes import SCALAR_BYTES
from asyncpipe._elements.structure import FieldPath, Rows, fields_of, is_jax_array, is_tensor, rebuild_like
from asyncpipe._util import recycling

_MAX_COPIED_ROW_BYTES = 1024  # A longer row of the user's is cheaper to refer to than to copy.
_OBJECTS_PER_SLICE = 16_384
_BYTES_PER_SLICE = 2 << 20
_STACKED_DTYPES = {"b": np.dtype(bool), "i": np.dtype(np.int64), "u": np.dtype(np.int64), "f": np.dtype(np.float64)}


class _Form:
    """The structure of a table's rows, without any data. It is immutable, and tables of the same rows share it.

    Attributes:
        paths: Those of the columns, in order.
        as_python: For each column, whether a row has Python's numbers and lists in place of NumPy's.
        key: It is equal for forms that build the same rows.
    """

    def __init__(self, structure: Any, python_keys: Collection[Any]) -> None:
        self.paths: list[FieldPath] = []
        self._classes: list[type] = []
        self._skeleton = self._without_data(structure, ())
        self.is_flat_dict = self._classes == [dict]
        self.as_python = [len(path) == 1 and path[0] in python_keys for path in self.paths]
        self.key = tuple(self.paths), tuple(self._classes), tuple(self.as_python)

    def build(self, leaves: Sequence[Any]) -> Any:
        """The structure with one of `leaves` in the place of each column."""
        if self.is_flat_dict:
            return dict(zip(self._skeleton, leaves, strict=True))
        return _filled(self._skeleton, iter(leaves))

    def build_rows(self, columns: list[list[Any]]) -> list[Any]:
        if self.is_flat_dict:
            return dict_rows(self._skeleton, columns)
        return Rows(self.build(columns)).at(range(len(columns[0])))

    def _without_data(self, value: Any, path: FieldPath) -> Any:
        fields = None if type(value) is np.ndarray else fields_of(value)
        if fields is None:
            self.paths.append(path)
            return None
        self._classes.append(dict if isinstance(value, Mapping) else type(value))
        return rebuild_like(value, list(fields), [self._without_data(fields[key], (*path, key)) for key in fields])


def dict_rows(keys: Iterable[Any], columns: Sequence[list[Any]]) -> list[Any]:
    """A dict for each row of one or more columns. Filling copies of a blank row is faster than `dict(zip())`."""
    blank = dict.fromkeys(keys)
    rows = list(map(dict.copy, itertools.repeat(blank, len(columns[0]))))
    for key, column in zip(blank, columns, strict=True):
        for row, value in zip(rows, column, strict=True):
            row[key] = value
    return rows


def object_column(values: Sequence[Any]) -> Any:
    """An array of the very same objects. `np.array` would look inside those that are sequences."""
    return np.fromiter(values, object, len(values))


def _filled(skeleton: Any, leaves: Iterator[Any]) -> Any:
    fields = fields_of(skeleton)
    if fields is None:
        return next(leaves)
    return rebuild_like(skeleton, list(fields), [_filled(field, leaves) for field in fields.values()])


class Table:
    """Equally long columns, which are arrays, tensors or lists. Any thread may read it.

    The rows that runs refer to never change. Batches never share memory with the columns, and nor do rows unless the
    table is borrowed. What a column of objects holds is given as it is.

    >>> table = Table({"x": np.arange(3, dtype=np.int8), "y": np.ones(3, np.float32)}, python_keys={"x"})
    >>> table.stack(range(1, 3))
    {'x': array([1, 2]), 'y': array([1., 1.], dtype=float32)}

    Attributes:
        count: The number of rows.
        columns: All the columns, however deeply they are nested.
        is_borrowed: Whether the columns are the user's own, so that a row is a view of them.
    """

    def __init__(self, structure: Any, python_keys: Collection[Any] = (), *, is_borrowed: bool = False) -> None:
        """`structure` is one column, a structure of columns, or the `Rows` of either.

        Under `python_keys` a row has Python's numbers and lists. Such a column has objects, or else bools, floats, or
        integers that fit 64 signed bits.
        """
        rows = structure if isinstance(structure, Rows) else Rows(structure)
        self.count = rows.count
        self.columns = [
            column if type(column) is list or is_tensor(column) else np.asarray(column) for column in rows.columns()
        ]
        self.is_borrowed = is_borrowed
        self._form = _Form(rows.structure(), python_keys)

    @functools.cached_property
    def layout(self) -> Hashable | None:
        """It is equal for tables whose rows can be copied into one, and None if this one's rows should not be."""
        if any(map(is_tensor, self.columns)) or (self.is_borrowed and self.array_bytes > _MAX_COPIED_ROW_BYTES):
            return None
        formats = tuple(map(_cell_format, self.columns))
        # A row of records, or an array of objects, could not be handed out without sharing something.
        is_plain = all(
            dtype.kind != "V" and not dtype.metadata and not (shape and dtype.hasobject) for dtype, shape in formats
        )
        return (self._form.key, formats) if is_plain else None

    @functools.cached_property
    def array_bytes(self) -> int:
        """The size of one row, without what the columns of objects hold."""
        total = 0
        for column, as_python in zip(self.columns, self._form.as_python, strict=True):
            if not _holds_objects(column):
                total += math.prod(column.shape[1:]) * (SCALAR_BYTES if as_python else _item_bytes(column))
        return total

    @functools.cached_property
    def rows_per_slice(self) -> int:
        """How many rows can be made in about a time slice."""
        pairs = zip(self.columns, self._form.as_python, strict=True)
        objects = sum(math.prod(column.shape[1:]) if as_python else 1 for column, as_python in pairs)
        return max(1, min(_OBJECTS_PER_SLICE // (objects + 1), _BYTES_PER_SLICE // (self.array_bytes + 1)))

    @functools.cached_property
    def has_objects(self) -> bool:
        return any(map(_holds_objects, self.columns))

    def blank(self, count: int) -> Table:
        """A table of the same layout with room for `count` rows, which `write` fills."""
        formats = map(_cell_format, self.columns)
        return self._with_columns([np.empty((count, *shape), dtype) for dtype, shape in formats])

    def copy(self, index: Index) -> Table:
        """A new table of some rows. This one needs a `layout`."""
        return self._with_columns([indexing.copy(column, index) for column in self.columns])

    def write(self, index: Index, source: Table, source_index: Index) -> None:
        """Copy rows of a table with the same `layout` to rows of this one, which was blank."""
        where = indexing.selector(index)
        for column, source_column in zip(self.columns, source.columns, strict=True):
            column[where] = indexing.select(source_column, source_index)

    def _with_columns(self, columns: list[Any]) -> Table:
        table = object.__new__(Table)
        table.count = len(columns[0])
        table.columns = columns
        table.is_borrowed = False
        table._form = self._form
        # These depend only on the layout, and would take longer to work out again than a short table takes to fill.
        table.layout = self.layout
        table.array_bytes = self.array_bytes
        table.has_objects = self.has_objects
        table._stacking = self._stacking
        return table

    def release(self, index: Index) -> None:
        """Let go of the objects in some rows of a blank table, to which no run refers."""
        for column in filter(_holds_objects, self.columns):
            column[indexing.selector(index)] = None

    def rows(self, index: Index) -> list[Any]:
        columns = []
        for column, as_python in zip(self.columns, self._form.as_python, strict=True):
            if as_python or _holds_objects(column):
                values = indexing.select(column, index).tolist()
            elif self.is_borrowed:
                values = list(map(column.__getitem__, indexing.as_list(index)))
            else:
                selected = indexing.select(column, index)
                values = list(selected if selected.ndim == 1 else map(np.ndarray.copy, selected))
            columns.append(values)
        return self._form.build_rows(columns)

    def named_columns(self, index: Index) -> dict[Any, Any] | None:
        """If its rows are flat dicts of plain columns: by key, an array of their numbers or a list of their values."""
        if not self._form.is_flat_dict or any(map(is_tensor, self.columns)):
            return None
        columns = {}
        for column, (dtype, _, (key,)) in zip(self.columns, self._stacking, strict=True):
            values = indexing.select(column, index)
            if dtype is not None:
                columns[key] = values.astype(dtype, copy=False)
            else:
                columns[key] = values.tolist() if _holds_objects(column) else list(values)
        return columns

    def objects(self, index: Index) -> list[tuple[Any, ...]]:
        """For each row, what the columns of objects hold. It is empty if there are no such columns."""
        columns = [indexing.select(column, index).tolist() for column in self.columns if _holds_objects(column)]
        return list(zip(*columns, strict=True))

    def stack(self, index: Index) -> Any:
        """The same as `collate(self.rows(index))`."""
        where = indexing.selector(index)
        count = len(index)
        batches = []
        with np.errstate(invalid="ignore"):  # NumPy would warn when it widens a signalling NaN.
            for column, (dtype, row_bytes, path) in zip(self.columns, self._stacking, strict=True):
                if dtype is None:
                    batches.append(_stack_values(column, index, path))
                elif count * row_bytes < recycling.MIN_BYTES:
                    batches.append(column[where].astype(dtype, "C"))
                else:
                    batch = recycling.empty((count, *column.shape[1:]), dtype)
                    batches.append(indexing.select_into(column, index, batch))
        return self._form.build(batches)

    @functools.cached_property
    def _stacking(self) -> list[tuple[np.dtype[Any] | None, int, FieldPath]]:
        """For each column: its batches' dtype and bytes for a row, unless those depend on the values; and its path."""
        plans = []
        for column, as_python, path in zip(self.columns, self._form.as_python, self._form.paths, strict=True):
            dtype = _stacked_dtype(column, as_python)
            plans.append((dtype, 0 if dtype is None else dtype.itemsize * math.prod(column.shape[1:]), path))
        return plans


def table_of(rows: Rows) -> Table | None:
    """A borrowed table of the user's columns, or None if reading a row of them could run the user's code."""
    return Table(rows, is_borrowed=True) if all(map(_is_plain, rows.columns())) else None


def _is_plain(column: Any) -> bool:
    if type(column) in (list, np.ndarray, np.memmap, getattr(sys.modules.get("torch"), "Tensor", None)):
        return True
    return is_jax_array(column) and column.dtype.kind in NUMERIC_KINDS


def _holds_objects(column: Any) -> bool:
    return type(column) is list or (type(column) is np.ndarray and column.dtype == object and column.ndim == 1)


def _item_bytes(column: Any) -> int:
    return int(column.element_size() if is_tensor(column) else column.itemsize)


def _cell_format(column: Any) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The dtype and the shape of one row of a list or an array."""
    return (np.dtype(object), ()) if type(column) is list else (column.dtype, column.shape[1:])


def _stacked_dtype(column: Any, as_python: bool) -> np.dtype[Any] | None:
    if type(column) is not np.ndarray:
        return None
    dtype = column.dtype
    if as_python:
        return _STACKED_DTYPES.get(dtype.kind)
    return dtype if dtype.kind in NUMERIC_KINDS and dtype.isnative and dtype.metadata is None else None


def _stack_values(column: Any, index: Index, path: FieldPath) -> Any:
    if _holds_objects(column):
        return collate(indexing.select(column, index).tolist(), None, path)
    if is_tensor(column):
        with contextlib.suppress(RuntimeError):  # Some layouts and dtypes cannot be indexed by an array.
            if column.is_contiguous():  # For another layout, such as channels last, the strides could differ.
                return column[indexing.as_array(index)]
    return collate([column[row] for row in indexing.as_list(index)], None, path)
