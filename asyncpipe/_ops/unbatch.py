"""`unbatch`: a `flat_map` over the rows of each element."""

from dataclasses import dataclass
from typing import Any

from asyncpipe._elements.structure import Rows
from asyncpipe._engine.node import Cardinality, DatasetBase
from asyncpipe._ops.interleave.node import Interleave
from asyncpipe._sources.slices import Slices

_LONGEST_LISTED_BATCH = 4096  # Making all the rows of a longer one at once would hold the loop.


def rows_of(batch: Any) -> Any:
    """The function of an `Unbatch`. It returns a list, or a dataset that makes the rows a run at a time."""
    if type(batch) is list:
        return batch
    rows = Rows(batch)
    if rows.count <= _LONGEST_LISTED_BATCH:
        return rows.at(range(rows.count))
    return DatasetBase(_RowsOfBatch(batch, rows, name="unbatch"))


class _RowsOfBatch(Slices):
    """The immutable node of one long batch's rows."""

    hidden = True


@dataclass(eq=False, repr=False)
class Unbatch(Interleave):
    """The immutable node of `unbatch`. Its function is our own, so it is neither random nor part of an identity."""

    kind = "unbatch"
    opens_datasets = False

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {}

    def cardinality(self) -> Cardinality:
        batches = self.input.cardinality()
        rows = self.input.rows()
        if batches == 0 or rows == 0:
            return 0
        return None if batches is None or rows is None else batches * rows
