"""Runs of elements that are kept as columns, so that no Python object is made for a row that only goes into a batch.

A `Table` has the data. A `ColumnRun` has the numbers of some rows of some tables, so slicing, joining and reordering
runs moves only those numbers. `rows` and `stack` give just what the same elements would have given in a list.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
from bisect import bisect_left
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncpipe._elements.collate import NUMERIC_KINDS, collate
from asyncpipe._elements.sizes import SCALAR_BYTES
from asyncpipe._elements.structure import FieldPath, Rows, fields_of, is_jax_array, is_tensor, rebuild_like
from asyncpipe._util import recycling

Index = Any  # Row numbers: a rising `range`, or a 1-D array of integers.

_MAX_COPIED_ROW_BYTES = 1024  # A longer row of the user's is cheaper to refer to than to copy.
_OBJECTS_PER_SLICE = 16_384
_BYTES_PER_SLICE = 2 << 20
_FEW_ROWS = 16  # For fewer, Python is quicker than a call of NumPy.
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
        self._is_flat_dict = self._classes == [dict]
        self.as_python = [len(path) == 1 and path[0] in python_keys for path in self.paths]
        self.key = tuple(self.paths), tuple(self._classes), tuple(self.as_python)

    def build(self, leaves: Sequence[Any]) -> Any:
        """The structure with one of `leaves` in the place of each column."""
        if self._is_flat_dict:
            return dict(zip(self._skeleton, leaves, strict=True))
        return _filled(self._skeleton, iter(leaves))

    def build_rows(self, columns: list[list[Any]]) -> list[Any]:
        if self._is_flat_dict:
            return list(map(dict, map(zip, itertools.repeat(list(self._skeleton)), zip(*columns, strict=True))))
        return Rows(self.build(columns)).at(range(len(columns[0])))

    def _without_data(self, value: Any, path: FieldPath) -> Any:
        fields = None if type(value) is np.ndarray else fields_of(value)
        if fields is None:
            self.paths.append(path)
            return None
        self._classes.append(dict if isinstance(value, Mapping) else type(value))
        return rebuild_like(value, list(fields), [self._without_data(fields[key], (*path, key)) for key in fields])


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
    >>> ColumnRun(table)[1:].stack()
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
        """A table of the same layout with room for `count` rows, which `ColumnRun.copy_to` fills."""
        blank = object.__new__(Table)
        blank.count = count
        blank.columns = [_empty((count, *shape), dtype) for dtype, shape in map(_cell_format, self.columns)]
        blank.is_borrowed = False
        blank._form = self._form
        blank.layout = self.layout
        blank.array_bytes = self.array_bytes
        blank.has_objects = self.has_objects
        return blank

    def release(self, index: Index) -> None:
        """Let go of the objects in some rows of a blank table, to which no run refers."""
        for column in filter(_holds_objects, self.columns) if self.has_objects else ():
            column[index] = None

    def rows(self, index: Index) -> list[Any]:
        columns = []
        for column, as_python in zip(self.columns, self._form.as_python, strict=True):
            if as_python or _holds_objects(column):
                values = _select(column, index).tolist()
            elif self.is_borrowed:
                values = list(map(column.__getitem__, _listed(index)))
            else:
                selected = _select(column, index)
                values = list(selected if selected.ndim == 1 else map(np.ndarray.copy, selected))
            columns.append(values)
        return self._form.build_rows(columns)

    def objects(self, index: Index) -> list[tuple[Any, ...]]:
        """For each row, what the columns of objects hold. It is empty if there are no such columns."""
        columns = [_select(column, index).tolist() for column in self.columns if _holds_objects(column)]
        return list(zip(*columns, strict=True))

    def stack(self, index: Index) -> Any:
        """The same as `collate(self.rows(index))`."""
        selector = _selector(index)
        is_large = len(index) * self.array_bytes >= recycling.MIN_BYTES
        batches = []
        with np.errstate(invalid="ignore"):  # NumPy would warn when it widens a signalling NaN.
            for column, dtype, path in self._stacking:
                if dtype is None:
                    batches.append(_stack_values(column, index, path))
                elif is_large:
                    batches.append(_select_into(column, index, recycling.empty((len(index), *column.shape[1:]), dtype)))
                else:
                    batches.append(column[selector].astype(dtype, "C"))
        return self._form.build(batches)

    @functools.cached_property
    def _stacking(self) -> list[tuple[Any, np.dtype[Any] | None, FieldPath]]:
        """Each column, the dtype of its batches if that does not depend on the values, and its path."""
        dtypes = map(_stacked_dtype, self.columns, self._form.as_python)
        return list(zip(self.columns, dtypes, self._form.paths, strict=True))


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


def _empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    return recycling.empty(shape, dtype) if dtype.kind in NUMERIC_KINDS else np.empty(shape, dtype)


def _listed(index: Index) -> Sequence[int]:
    return index if type(index) is range else index.tolist()


def _selector(index: Index) -> Any:
    return slice(index.start, index.stop, index.step) if type(index) is range else index


def _select(column: Any, index: Index) -> Any:
    """Some rows of a list or an array, as an array, which may be a view."""
    if type(column) is list:
        return np.fromiter(map(column.__getitem__, _listed(index)), object, len(index))
    if type(index) is not range and _can_take(column):
        return column.take(index, 0)  # It is quicker than indexing.
    return column[_selector(index)]


def _select_into(column: Any, index: Index, target: Any) -> Any:
    """Copy some rows of a list or an array to the contiguous `target`, and return that."""
    if type(index) is not range and type(column) is not list and column.dtype == target.dtype and _can_take(column):
        return column.take(index, 0, target, "clip")  # The default mode would copy through a buffer.
    target[...] = _select(column, index)
    return target


def _can_take(column: Any) -> bool:
    """False if `take` would first copy the whole column."""
    return bool(column.flags.c_contiguous and column.flags.aligned)


def _stacked_dtype(column: Any, as_python: bool) -> np.dtype[Any] | None:
    if type(column) is not np.ndarray:
        return None
    dtype = column.dtype
    if as_python:
        return _STACKED_DTYPES.get(dtype.kind)
    return dtype if dtype.kind in NUMERIC_KINDS and dtype.isnative and dtype.metadata is None else None


def _stack_values(column: Any, index: Index, path: FieldPath) -> Any:
    if _holds_objects(column):
        return collate(_select(column, index).tolist(), None, path)
    if is_tensor(column):
        with contextlib.suppress(RuntimeError):  # Some layouts and dtypes cannot be indexed by an array.
            if column.is_contiguous():  # For another layout, such as channels last, the strides could differ.
                return column[_as_array(index)]
    return collate([column[row] for row in _listed(index)], None, path)


def _as_array(index: Index) -> Any:
    return np.arange(index.start, index.stop, index.step) if type(index) is range else index


def _shifted(index: Index, offset: int) -> Index:
    return range(index.start + offset, index.stop + offset, index.step) if type(index) is range else index + offset


def _chained(indexes: list[Index]) -> Index:
    """One index after another, as a range if each is one and begins where the one before ends."""
    if len(indexes) == 1:
        return indexes[0]
    count = sum(map(len, indexes))
    are_slices = all(type(index) is range and index.step == 1 for index in indexes)
    if are_slices and all(first.stop == second.start for first, second in itertools.pairwise(indexes)):
        return range(indexes[0].start, indexes[-1].stop)
    if count < _FEW_ROWS * len(indexes):
        return np.fromiter(itertools.chain.from_iterable(indexes), np.intp, count)
    return np.concatenate(list(map(_as_array, indexes)))


def _compact(index: Any) -> Index:
    """An array of row numbers as a range if it is one, since slices are far quicker than arrays of indexes."""
    first, last = int(index[0]), int(index[-1])
    step = int(index[1]) - first if len(index) > 1 else 1
    if step > 0 and last == first + step * (len(index) - 1) and (index[1:] - index[:-1] == step).all():
        return range(first, last + 1, step)
    return index


class _Part(NamedTuple):
    """An immutable description of the elements that a run has from one table."""

    table: Table
    rows: Index  # In the table.
    places: Index  # In the run.


class ColumnRun:
    """A run whose elements are rows of tables. It holds no failure, and never changes, so any thread may use it.

    It can be measured with `len` and sliced like a list. It cannot be iterated, so that no rows are made by accident.

    Attributes:
        tables: Those that its rows may be in.
        index: The numbers of its rows, counting through one table after another.
    """

    __slots__ = ("index", "tables")
    __iter__ = None

    def __init__(self, table: Table, index: Index | None = None) -> None:
        """The rows of `table` with the numbers in `index`, or all."""
        self.tables: tuple[Table, ...] = (table,)
        self.index = range(table.count) if index is None else index

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, span: slice) -> ColumnRun:
        return _run_of(self.tables, self.index[span])

    def row_numbers(self) -> Any:
        """`index` as an array."""
        return _as_array(self.index)

    def take(self, places: Any) -> ColumnRun:
        """The elements at `places`, which is a rising range, a list or an array."""
        if type(places) is range:
            return self[_selector(places)]
        return _run_of(self.tables, self.row_numbers()[places])

    @staticmethod
    def concatenate(runs: Sequence[ColumnRun]) -> ColumnRun:
        """One run of all the elements, which refers only to tables that have some of them. No run may be empty."""
        starts: dict[Table, int] = {}
        total = 0
        indexes = []
        for run in runs:
            parts = run._parts()
            for table, _, _ in parts:
                if table not in starts:
                    starts[table] = total
                    total += table.count
            if len(parts) == 1:
                index = _shifted(parts[0].rows, starts[parts[0].table])
            else:
                index = np.empty(len(run), np.intp)
                for table, rows, places in parts:
                    index[_selector(places)] = _as_array(rows) + starts[table]
            indexes.append(index)
        return _run_of(tuple(starts), _chained(indexes))

    @property
    def layout(self) -> Hashable | None:
        """That of its tables, or None if they differ."""
        layout = self.tables[0].layout
        return layout if all(table.layout == layout for table in self.tables[1:]) else None

    @property
    def rows_per_slice(self) -> int:
        return min(table.rows_per_slice for table in self.tables)

    @property
    def array_bytes(self) -> int:
        """The mean size of an element, without `objects`."""
        return sum(table.array_bytes for table in self.tables) // len(self.tables)

    def objects(self) -> list[tuple[Any, ...]]:
        """For each element that has some, and in any order, its values from columns of objects."""
        if not any(table.has_objects for table in self.tables):
            return []
        return [values for table, rows, _ in self._parts() for values in table.objects(rows)]

    def rows(self) -> list[Any]:
        """The elements, as an ordinary run."""
        if len(self.tables) == 1:
            return self.tables[0].rows(self.index)
        elements = np.empty(len(self), object)
        for table, rows, places in self._parts():
            elements[_selector(places)] = np.fromiter(table.rows(rows), object, len(rows))
        return list(elements.tolist())

    def stack(self) -> Any:
        """The same as `collate(self.rows())`."""
        run = self.merged()
        return run.tables[0].stack(run.index) if len(run.tables) == 1 else collate(run.rows())

    def merged(self) -> ColumnRun:
        """The same elements in one table, if they can be. They are copied if they are in several."""
        if len(self.tables) == 1:
            return self
        run = ColumnRun.concatenate([self])
        return run if len(run.tables) == 1 or run.layout is None else run.copy()

    def detached(self) -> ColumnRun:
        """For a run of a few rows out of many: the same elements, which keep no other rows of ours in memory."""
        if not self or all(table.is_borrowed for table in self.tables):
            return self
        parts = self._parts()
        runs = [ColumnRun(table, rows) for table, rows, _ in parts]
        joined = ColumnRun.concatenate([run if run.tables[0].is_borrowed else run.copy() for run in runs])
        if len(parts) == 1:
            return joined
        return joined.take(np.argsort(np.concatenate([_as_array(part.places) for part in parts])))

    def copy(self) -> ColumnRun:
        """The same elements in a new table. It needs a `layout`."""
        table = self.tables[0].blank(len(self))
        self.copy_to(table, range(len(self)))
        return ColumnRun(table)

    def copy_to(self, target: Table, index: Index) -> None:
        """Write the elements to some rows of a blank table of their `layout`."""
        for table, rows, places in self._parts():
            selector = _selector(index[_selector(places)] if type(places) is range else _as_array(index)[places])
            for column, target_column in zip(table.columns, target.columns, strict=True):
                if type(selector) is slice and selector.step == 1:
                    _select_into(column, rows, target_column[selector])
                else:
                    target_column[selector] = _select(column, rows)

    def _parts(self) -> list[_Part]:
        if len(self.tables) == 1:
            return [_Part(self.tables[0], self.index, range(len(self)))]
        if not self:
            return []
        starts = list(itertools.accumulate((table.count for table in self.tables), initial=0))
        if type(self.index) is range:
            return self._parts_of_range(starts)
        index = self.index
        owners = np.searchsorted(starts, index, "right") - 1
        # NumPy sorts the smallest integers in linear time.
        order = np.argsort(owners.astype(np.min_scalar_type(len(self.tables))), kind="stable")
        stops = np.cumsum(np.bincount(owners, minlength=len(self.tables))).tolist()
        parts = []
        for table, start, first, stop in zip(self.tables, starts, [0, *stops], stops, strict=False):
            if first < stop:
                places = order[first:stop]
                parts.append(_Part(table, _compact(index[places] - start), _compact(places)))
        return parts

    def _parts_of_range(self, starts: list[int]) -> list[_Part]:
        bounds = [bisect_left(self.index, start) for start in starts]
        return [
            _Part(table, _shifted(self.index[first:stop], -start), range(first, stop))
            for table, start, first, stop in zip(self.tables, starts, bounds, bounds[1:], strict=False)
            if first < stop
        ]


def _run_of(tables: tuple[Table, ...], index: Index) -> ColumnRun:
    run = object.__new__(ColumnRun)
    run.tables = tables
    run.index = index
    return run
