"""`rebatch`: batches of another size, joined from slices without taking the rows apart."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncpipe._elements.collate import collate, stack
from asyncpipe._elements.structure import FieldPath, Rows, is_tensor
from asyncpipe._ops.batch import Collation
from asyncpipe._ops.grouping.base import Grouping
from asyncpipe._ops.grouping.grouper import Grouper


@dataclass(eq=False, repr=False)
class Rebatch(Grouping):
    """The immutable node of `rebatch`. An element is an old batch, and its answer is its number of rows."""

    kind = "rebatch"

    batch_size: int
    drop_remainder: bool

    def answer_function(self) -> Callable[[Any], Any]:
        return _count_rows

    def grouper(self) -> Grouper:
        return _ByRows(self.batch_size, self.drop_remainder)

    def collation(self) -> Collation:
        return Collation(_join_slices, builtin=True)

    def arguments(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "drop_remainder": self.drop_remainder}

    def rows(self) -> int | None:
        return self.batch_size if self.drop_remainder else None


class _ByRows(Grouper):
    """Keeps one open group, whose members are each an old batch and a range of its rows. It is used on the loop.

    `offset` is the row of the first member at which the group begins.
    """

    splits_elements = True

    def __init__(self, size: int, drop_remainder: bool) -> None:
        super().__init__()
        self._size = size
        self._drop_remainder = drop_remainder

    def add(self, position: int, batch: Any, row_count: int, /, start: int = 0) -> Iterator[list[Any]]:
        while start < row_count:
            group = self.groups.get(None)
            if group is None:
                group = self.open_group(None)
                self.offset = start
            stop = min(row_count, start + self._size - group.total)
            group.append(position, (batch, range(start, stop)), stop - start)
            if group.total == self._size:
                yield self.finish_group(None)
            start = stop

    def add_again(self, position: int, batch: Any, row_count: int, /) -> Iterable[list[Any]]:
        return self.add(position, batch, row_count, start=0 if self.groups else self.offset)

    def flush(self) -> list[list[Any]]:
        remainder = super().flush()
        return [] if self._drop_remainder else remainder

    def flush_early(self) -> list[list[Any]]:
        return super().flush()


def _count_rows(batch: Any) -> int:
    return Rows(batch).count


def _join_slices(members: list[tuple[Any, range]]) -> Any:
    batches = [batch for batch, _ in members]
    ranges = [rows for _, rows in members]
    return collate(batches, lambda column, path: _join_column(column, ranges, path))


def _join_column(column: list[Any], ranges: list[range], path: FieldPath) -> Any:
    """One field of the new batch, from that field of each old one. Only unlike fields are taken apart into rows."""
    pairs = list(zip(column, ranges, strict=True))
    all_arrays = all(type(leaf) is np.ndarray for leaf in column)
    if (all_arrays or all(map(is_tensor, column))) and len({(leaf.dtype, leaf.shape[1:]) for leaf in column}) == 1:
        slices = [leaf[rows.start : rows.stop] for leaf, rows in pairs]
        return np.concatenate(slices) if all_arrays else sys.modules["torch"].cat(slices)
    values = [value for leaf, rows in pairs for value in Rows(leaf).at(rows)]
    return values if all(isinstance(leaf, list) for leaf in column) else stack(values, path)
