"""Runs of elements that are kept as columns, so that no Python object is made for a row that only goes into a batch.

A `Table` has the data. A `ColumnRun` has the numbers of some rows of some tables, so slicing, joining and reordering
runs moves only those numbers. `rows` and `stack` give just what the same elements would have given in a list.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncpipe._elements import indexing
from asyncpipe._elements.collate import collate
from asyncpipe._elements.indexing import Index
from asyncpipe._elements.table import Table, object_column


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

    @staticmethod
    def across(tables: tuple[Table, ...], index: Index) -> ColumnRun:
        """The run with these attributes."""
        run = object.__new__(ColumnRun)
        run.tables = tables
        run.index = index
        return run

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, span: slice) -> ColumnRun:
        return ColumnRun.across(self.tables, self.index[span])

    def row_numbers(self) -> Any:
        """`index` as an array."""
        return indexing.as_array(self.index)

    def take(self, places: Any) -> ColumnRun:
        """The elements at `places`, which is a rising range, a list or an array."""
        if type(places) is range:
            return self[indexing.selector(places)]
        return ColumnRun.across(self.tables, self.row_numbers()[places])

    @staticmethod
    def concatenate(runs: Sequence[ColumnRun]) -> ColumnRun:
        """One run of all the elements, which refers only to tables that have some of them. No run may be empty."""
        starts: dict[Table, int] = {}
        total = 0
        pieces = []
        for run in runs:
            parts = run._parts()
            for table, _, _ in parts:
                if table not in starts:
                    starts[table] = total
                    total += table.count
            if len(parts) == 1:
                index = indexing.shifted(parts[0].rows, starts[parts[0].table])
            else:
                index = np.empty(len(run), np.intp)
                for table, rows, places in parts:
                    index[indexing.selector(places)] = indexing.as_array(rows) + starts[table]
            pieces.append(index)
        return ColumnRun.across(tuple(starts), indexing.chained(pieces))

    @property
    def layout(self) -> Hashable | None:
        """That of its tables, or None if they differ."""
        return _common_layout(self.tables)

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
            elements[indexing.selector(places)] = object_column(table.rows(rows))
        return list(elements.tolist())

    def stack(self) -> Any:
        """The same as `collate(self.rows())`."""
        run = self.merged()
        return run.tables[0].stack(run.index) if len(run.tables) == 1 else collate(run.rows())

    def merged(self) -> ColumnRun:
        """The same elements in one table, if they can be. They are copied if they are in several."""
        if len(self.tables) == 1:
            return self
        parts = self._parts()
        if len(parts) == 1:
            return ColumnRun(parts[0].table, parts[0].rows)
        return self if _common_layout([part.table for part in parts]) is None else _copied(parts, len(self))

    def detached(self) -> ColumnRun:
        """For a few rows out of many: the same elements, which keep no others in memory if they can be copied."""
        if not self or all(table.layout is None for table in self.tables):
            return self
        parts = self._parts()
        runs = [ColumnRun(table, rows) for table, rows, _ in parts]
        joined = ColumnRun.concatenate([run if run.layout is None else run.copy() for run in runs])
        if len(parts) == 1:
            return joined
        return joined.take(np.argsort(np.concatenate([indexing.as_array(part.places) for part in parts])))

    def copy(self) -> ColumnRun:
        """The same elements in a new table. It needs a `layout`."""
        if len(self.tables) == 1:
            return ColumnRun(self.tables[0].copy(self.index))
        return _copied(self._parts(), len(self))

    def overwrite(self, source: ColumnRun) -> None:
        """For rows of blank tables, to which no other run refers: copy as many elements of that `layout` there."""
        for target, rows, places in self._parts():
            for table, source_rows, source_places in source.take(places)._parts():
                target.write(indexing.as_array(rows)[indexing.selector(source_places)], table, source_rows)

    def release(self) -> None:
        """For rows of blank tables, to which no other run refers: let go of their objects."""
        if self.tables[0].has_objects:
            for table, rows, _ in self._parts():
                table.release(rows)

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
                parts.append(_Part(table, indexing.compact(index[places] - start), indexing.compact(places)))
        return parts

    def _parts_of_range(self, starts: list[int]) -> list[_Part]:
        bounds = [bisect_left(self.index, start) for start in starts]
        return [
            _Part(table, indexing.shifted(self.index[first:stop], -start), range(first, stop))
            for table, start, first, stop in zip(self.tables, starts, bounds, bounds[1:], strict=False)
            if first < stop
        ]


def _common_layout(tables: Sequence[Table]) -> Hashable | None:
    layout = tables[0].layout
    return layout if all(table.layout == layout for table in tables[1:]) else None


def _copied(parts: list[_Part], count: int) -> ColumnRun:
    table = parts[0].table.blank(count)
    for source, rows, places in parts:
        table.write(places, source, rows)
    return ColumnRun(table)
