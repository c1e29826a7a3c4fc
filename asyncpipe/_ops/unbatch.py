"""`unbatch`: a `flat_map` over the rows of each element."""

from dataclasses import dataclass
from typing import Any

from asyncpipe._elements.structure import Rows
from asyncpipe._engine.node import Cardinality, DatasetBase
from asyncpipe._ops.interleave.node import Interleave
from asyncpipe._sources.indexed import Slices

_AT_ONCE = 4096


def rows_of(batch: Any) -> Any:
    if type(batch) is list:
        return batch
    rows = Rows(batch)
    return rows.at(range(rows.count)) if rows.count <= _AT_ONCE else DatasetBase(_Rows(batch, rows, name="unbatch"))


class _Rows(Slices):
    hidden = True


@dataclass(eq=False, repr=False)
class Unbatch(Interleave):
    kind = "unbatch"
    opens_datasets = False

    def cardinality(self) -> Cardinality:
        batches, rows = self.input.cardinality(), self.input.rows()
        if batches == 0 or rows == 0:
            return 0
        return None if batches is None or rows is None else batches * rows

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {}
