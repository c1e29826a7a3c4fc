"""`rebatch`: batches of another size, joined from slices without taking the rows apart."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncpipe._elements.collate import collate, stack
from asyncpipe._elements.structure import Rows, is_tensor
from asyncpipe._fingerprint.bytecode import Path
from asyncpipe._ops.batch import Batch
from asyncpipe._ops.grouping.grouper import Grouper
from asyncpipe._ops.grouping.stage import Grouping


@dataclass(eq=False, repr=False)
class Rebatch(Grouping):
    kind = "rebatch"

    batch_size: int
    drop_remainder: bool

    def grouper(self) -> Grouper:
        return _ByRows(self.batch_size, self.drop_remainder)

    def collation(self) -> Batch:
        return _Joining(self.input, 1, False, None, name=self.name)

    def arguments(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "drop_remainder": self.drop_remainder}

    def rows(self) -> int | None:
        return self.batch_size if self.drop_remainder else None


class _ByRows(Grouper):
    """A member is an old batch and the range of its rows that the new one takes."""

    splits = True

    def __init__(self, size: int, drop_remainder: bool) -> None:
        super().__init__()
        self._size, self._drop_remainder = size, drop_remainder

    def measure(self, element: Any) -> int:
        return Rows(element).count

    def add(self, position: int, element: Any, answer: Any, start: int = 0) -> Iterator[list[Any]]:
        while start < answer:
            if (group := self.groups.get(None)) is None:
                group, self.offset = self.begin(None), start
            stop = min(answer, start + self._size - group.total)
            group.append(position, (element, range(start, stop)), stop - start)
            if group.total == self._size:
                yield self.finish(None)
            start = stop

    def add_again(self, position: int, element: Any, answer: Any) -> Iterable[list[Any]]:
        return self.add(position, element, answer, 0 if self.groups else self.offset)

    def flush(self) -> list[list[Any]]:
        rest = super().flush()
        return [] if self._drop_remainder else rest


class _Joining(Batch):
    def stack(self, elements: list[Any]) -> Any:
        ranges = [rows for _, rows in elements]
        return collate([batch for batch, _ in elements], lambda column, path: _join(column, ranges, path))


def _join(column: list[Any], ranges: list[range], path: Path) -> Any:
    pairs = list(zip(column, ranges, strict=True))
    arrays = all(type(leaf) is np.ndarray for leaf in column)
    if (arrays or all(map(is_tensor, column))) and len({(leaf.dtype, leaf.shape[1:]) for leaf in column}) == 1:
        slices = [leaf[rows.start : rows.stop] for leaf, rows in pairs]
        return np.concatenate(slices) if arrays else sys.modules["torch"].cat(slices)
    members = [member for leaf, rows in pairs for member in Rows(leaf).at(rows)]
    return members if all(isinstance(leaf, list) for leaf in column) else stack(members, path)
