"""`from_slices`: the rows of arrays that the program holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._elements.structure import Rows, fields_of
from asyncpipe._engine.context import Context
from asyncpipe._engine.stage import Stage
from asyncpipe._sources.indexed import Indexed, IndexedStage, Range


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
        if context.env.find_rows is not None:
            # A `batch` downstream indexes whole columns at once, so it needs only the numbers of the rows.
            return IndexedStage(Range(0, self.length(), 1, name=self.name), context)
        return IndexedStage(self, context)

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"contents": self.structure}

    def sliced(self) -> Rows | None:
        return self.slices if self.slices.is_in_memory() else None

    def rows(self) -> int | None:
        """An element's rows lie along the second axis of the columns, so all of those must agree on its length."""
        fields = fields_of(self.structure)
        columns = list(fields.values()) if fields else [self.structure]
        shapes: list[Sequence[int]] = [getattr(column, "shape", ()) for column in columns]
        widths = {shape[1] if len(shape) > 1 else None for shape in shapes}
        return widths.pop() if len(widths) == 1 else None
