"""Where a `shuffle` keeps elements that came as columns, so that its buffer need only hold a number for each."""

import itertools
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncpipe._elements.columns import ColumnRun
from asyncpipe._elements.table import Table
from asyncpipe._engine.failures import as_run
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
    - From 0, in the *store*: a table of the pool's own. A reader's rows are copied there, since the few that stay long
      would otherwise keep all their blocks in memory.
    - From `_FIRST_OBJECT_TICKET`, in a dict. That is for failures and other rows that fit neither place.

    Once the last element has left the user's table or the store, the next run chooses another table or layout.
    """

    def __init__(self, expected: int) -> None:
        """It will hold about `expected` elements."""
        self._expected = expected
        self._borrowed: Table | None = None
        self._borrowed_count = 0
        self._store: Table | None = None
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
            if (store := self._store_for(run)) is not None:
                self._free_count -= len(run)
                rows = self._free[self._free_count : self._free_count + len(run)]
                run.copy_to(store, rows)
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

    def _store_for(self, run: ColumnRun) -> Table | None:
        """The store, with room for `run`, or None if the rows do not fit its layout."""
        layout = run.layout
        store = self._store
        if layout is None:
            return None
        if store is None or store.layout != layout:
            if store is not None and self._free_count < store.count:
                return None
            table = run.tables[0]
            count = min(self._expected, _MAX_FIRST_BYTES // (table.array_bytes + _REFERENCE_BYTES * len(table.columns)))
            self._free_count = 0
            return self._replace_store(table.blank(count + len(run)), 0)
        if self._free_count >= len(run):
            return store
        # Once it has its expected size, only the runs can have grown longer.
        count = min(2 * store.count, self._expected) if store.count < self._expected else store.count + len(run)
        larger = store.blank(count + len(run))
        larger.write(range(store.count), store, range(store.count))
        return self._replace_store(larger, store.count)

    def _replace_store(self, store: Table, first_new: int) -> Table:
        """The rows from `first_new` on are free. They are used last and in order, so pages are touched only at need."""
        free = np.empty(store.count, np.intp)
        new_count = store.count - first_new
        free[:new_count] = np.arange(store.count - 1, first_new - 1, -1)
        free[new_count : new_count + self._free_count] = self._free[: self._free_count]
        self._free = free
        self._free_count += new_count
        self._store = store
        return store

    def _pop_borrowed(self, tickets: Any) -> AnyRun:
        assert self._borrowed is not None
        run = ColumnRun(self._borrowed, ~tickets)
        self._borrowed_count -= len(run)
        if not self._borrowed_count:
            self._borrowed = None
        return run

    def _pop_stored(self, tickets: Any) -> AnyRun:
        assert self._store is not None
        run = ColumnRun(self._store, tickets).copy()
        self._store.release(tickets)
        self._free[self._free_count : self._free_count + len(run)] = np.sort(tickets)  # They fill quicker in order.
        self._free_count += len(run)
        return run

    def _pop_objects(self, tickets: Any) -> AnyRun:
        return as_run(list(map(self._objects.pop, tickets.tolist())))
