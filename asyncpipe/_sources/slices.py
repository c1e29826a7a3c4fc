"""`from_slices`: the rows of arrays that the program holds."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._elements.columns import ColumnRun
from asyncpipe._elements.structure import Rows, fields_of
from asyncpipe._elements.table import Table, table_of
from asyncpipe._engine.context import Context
from asyncpipe._engine.runs import AnyRun, ColumnUse, suits_columns
from asyncpipe._engine.stage import Stage, existing_positions
from asyncpipe._sources.indexed import Indexed, IndexedStage


@dataclass(eq=False, repr=False)
class Slices(Indexed):
    """The immutable node of `from_slices`: the rows of `structure`, which is an array, or a dict or tuple of them."""

    kind = "from_slices"

    structure: Any
    slices: Rows

    def length(self) -> int:
        return self.slices.count

    def at(self, positions: Sequence[int]) -> list[Any]:
        return self.slices.at(positions)

    def open(self, context: Context, mark: Mark | None) -> Stage:
        if context.column_use is ColumnUse.STACKED and suits_columns(self.length()) and self.table is not None:
            return _TableStage(context, self.table)
        return IndexedStage(self, context)

    @functools.cached_property
    def table(self) -> Table | None:
        """Every round of a `repeat` has the same one, so a `shuffle` after that need only refer to it."""
        return table_of(self.slices)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "table"}

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"contents": self.structure}

    def rows(self) -> int | None:
        """An element's rows lie along the second axis of the columns, so all of those must agree on its length."""
        fields = fields_of(self.structure)
        columns = list(fields.values()) if fields else [self.structure]
        shapes: list[Sequence[int]] = [getattr(column, "shape", ()) for column in columns]
        widths = {shape[1] if len(shape) > 1 else None for shape in shapes}
        return widths.pop() if len(widths) == 1 else None


class _TableStage(Stage):
    """Gives its elements as columns, which it never reads. Its position is all its state, and it runs on the loop."""

    def __init__(self, context: Context, table: Table) -> None:
        super().__init__(context)
        self._table = table

    async def pull(self, n: int) -> AnyRun:
        return ColumnRun(self._table)[self.position : self.position + n]

    def mark(self) -> Mark:
        return Mark(self.position)

    async def skip(self, n: int) -> int:
        return max(0, min(n, self._table.count - self.position))

    async def gather(self, positions: Sequence[int]) -> AnyRun:
        positions = existing_positions(self._table.count, positions)
        return ColumnRun(self._table, np.fromiter(positions, np.intp, len(positions)))

    async def size(self) -> int:
        return self._table.count
