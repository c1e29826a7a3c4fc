"""Where a `shuffle` keeps elements that came as columns, so that its buffer need only hold a number for each."""

import itertools
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncpipe._elements.columns import ColumnRun
from asyncpipe._elements.table import Table
from asyncpipe._engine.failures import as_run
from asyncpipe._engine.pacing import MAX_RUN_BYTES, MAX_RUN_LENGTH
from asyncpipe._engine.runs import AnyRun, as_rows, join_all

_FIRST_OBJECT_TICKET = 1 << 62
_MAX_FIRST_BYTES = 64 << 20  # Beyond this the store grows as it fills, since the input may be far shorter.
_REFERENCE_BYTES = 8


def as_tickets(numbers: Any) -> "array[int]":
    """Python's own kind of array grows and is indexed like a list, and NumPy can still work on it in place."""
    return array("q", numbers.astype(np.int64, copy=False).tobytes())


class RowPool:
    """Takes elements in exchange for *tickets*, and gives each back once. It is used on the loop.

    A ticket is an integer, whose range says where its element is:

    - Below 0, in one of the user's tables, to which the pool only refers.
    - From 0, in the *store*: tables of the pool's own. A reader's rows are copied there, since the few that stay long
      would otherwise keep all their blocks in memory.
    - From `_FIRST_OBJECT_TICKET`, in a dict. That is for failures and other rows that fit neither place.

    Once the last element has left the user's table or the store, the next run chooses another table or layout.
    """

    def __init__(self, expected: int) -> None:
        """It will hold about `expected` elements."""
        self._expected = expected
        self._borrowed: Table | None = None
        self._borrowed_count = 0
        self._store: tuple[Table, ...] = ()
        self._free = np.empty(0, np.intp)  # Its first `_free_count` entries are rows of the store, used from the end.
        self._free_count = 0
        self._objects: dict[int, Any] = {}
        self._object_tickets = itertools.count(_FIRST_OBJECT_TICKET)

    def put(self, run: AnyRun) -> "array[int]":
        """A ticket for each element."""
        if run and not isinstance(run, list):
            if len(run.tables) == 1 and self._refers_to(run.tables[0]):
                self._borrowed_count += len(run)
                return as_tickets(~run.row_numbers())
            if self._make_room(run):
                self._free_count -= len(run)
                rows = self._free[self._free_count : self._free_count + len(run)]
                ColumnRun.across(self._store, rows).overwrite(run)
                return as_tickets(rows)
        tickets = array("q", itertools.islice(self._object_tickets, len(run)))
        self._objects.update(zip(tickets, as_rows(run), strict=True))
        return tickets

    def pop(self, tickets: Sequence[int]) -> AnyRun:
        """The elements of some tickets, in that order. They are columns unless some were kept as rows."""
        numbers = np.array(tickets, np.int64)
        if self._borrowed is None and not self._objects:
            return self._pop_stored(numbers)
        is_borrowed = numbers < 0
        is_object = numbers >= _FIRST_OBJECT_TICKET
        runs = []
        places = []
        for selected, pop in (
            (is_borrowed, self._pop_borrowed),
            (~(is_borrowed | is_object), self._pop_stored),
            (is_object, self._pop_objects),
        ):
            if (found := np.flatnonzero(selected)).size:
                runs.append(pop(numbers[found]))
                places.append(found)
        run = join_all(runs)
        if len(runs) <= 1:
            return run
        order = np.argsort(np.concatenate(places))
        return as_run([run[place] for place in order.tolist()]) if isinstance(run, list) else run.take(order)

    def _refers_to(self, table: Table) -> bool:
        if self._borrowed is None and table.is_borrowed:
            self._borrowed = table
        return table is self._borrowed

    def _make_room(self, run: ColumnRun) -> bool:
        """Give the store room for `run`, or say that its rows do not fit the store's layout."""
        layout = run.layout
        size = len(self._free)
        if layout is None or (self._free_count < size and self._store[0].layout != layout):
            return False
        table = run.tables[0]
        if not self._store or self._store[0].layout != layout:
            self._store = ()
            self._free = self._free[:0]
            self._free_count = 0
            row_bytes = table.array_bytes + _REFERENCE_BYTES * len(table.columns)
            room_for_runs = min(MAX_RUN_LENGTH, MAX_RUN_BYTES // row_bytes)
            self._grow(table.blank(min(self._expected, _MAX_FIRST_BYTES // row_bytes) + max(len(run), room_for_runs)))
        elif self._free_count < len(run):
            # It doubles up to its expected size. After that, only the runs can have grown longer.
            self._grow(table.blank(max(min(size, self._expected - size), len(run)) + len(run)))
        return True

    def _grow(self, table: Table) -> None:
        """Add a blank table, which copies no rows. Its rows are used last, so its pages are touched only at need."""
        size = len(self._free)
        free = np.empty(size + table.count, np.intp)
        free[: table.count] = np.arange(size + table.count - 1, size - 1, -1)
        free[table.count : table.count + self._free_count] = self._free[: self._free_count]
        self._free = free
        self._free_count += table.count
        self._store += (table,)

    def _pop_borrowed(self, tickets: Any) -> AnyRun:
        assert self._borrowed is not None
        run = ColumnRun(self._borrowed, ~tickets)
        self._borrowed_count -= len(run)
        if not self._borrowed_count:
            self._borrowed = None
        return run

    def _pop_stored(self, tickets: Any) -> AnyRun:
        stored = ColumnRun.across(self._store, tickets)
        run = stored.copy()
        stored.release()
        self._free[self._free_count : self._free_count + len(run)] = np.sort(tickets)  # They fill quicker in order.
        self._free_count += len(run)
        return run

    def _pop_objects(self, tickets: Any) -> AnyRun:
        return as_run(list(map(self._objects.pop, tickets.tolist())))
