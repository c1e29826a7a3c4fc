"""`unbatch`: a `flat_map` over the rows of each element."""

from dataclasses import dataclass, replace
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._elements.columns import ColumnRun
from asyncpipe._elements.structure import Rows, is_tensor
from asyncpipe._elements.table import table_of
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, DatasetBase
from asyncpipe._engine.runs import ColumnUse, suits_columns
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.interleave.node import Interleave
from asyncpipe._sources.slices import Slices

_LONGEST_LISTED_BATCH = 4096  # Making all the rows of a longer one at once would hold the loop.
_TABLE_COST = 4  # A run that needs a table of its own must be so many times as long as others, to pay for that.


def rows_of(batch: Any) -> Any:
    """The function of an `Unbatch`. It returns a list, or a dataset that makes the rows a run at a time."""
    return batch if type(batch) is list else _as_input(Rows(batch))


def _columns_of(batch: Any) -> Any:
    """Like `rows_of`, for rows that will be stacked again. A `ColumnRun` stands where that gives a list."""
    if type(batch) is list:
        return batch
    rows = Rows(batch)
    table = table_of(rows) if suits_columns(rows.count // _TABLE_COST) and rows.count <= _LONGEST_LISTED_BATCH else None
    if table is not None and table.layout is not None:
        return ColumnRun(table).copy()  # As with rows, the batch's memory may be used again before they are stacked.
    if table is not None and all(is_tensor(column) or getattr(column, "ndim", 1) > 1 for column in table.columns):
        return ColumnRun(table)  # Its rows would be views too.
    return _as_input(rows)


def _as_input(rows: Rows) -> Any:
    if rows.count <= _LONGEST_LISTED_BATCH:
        return rows.at(range(rows.count))
    return DatasetBase(_RowsOfBatch(rows.structure(), rows, name="unbatch"))


class _RowsOfBatch(Slices):
    """The immutable node of one long batch's rows."""

    hidden = True
    outlasts_drain = True


@dataclass(eq=False, repr=False)
class Unbatch(Interleave):
    """The immutable node of `unbatch`. Its function is our own, so it is neither random nor part of an identity."""

    kind = "unbatch"
    opens_datasets = False

    def open(self, context: Context, mark: Mark | None) -> Stage:
        is_stacked = context.column_use is ColumnUse.STACKED
        return Interleave.open(replace(self, fn=_columns_of) if is_stacked else self, context, mark)

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {}

    def cardinality(self) -> Cardinality:
        batches = self.input.cardinality()
        rows = self.input.rows()
        if batches == 0 or rows == 0:
            return 0
        return None if batches is None or rows is None else batches * rows
