"""`pack`: several short sequences in each row of a fixed length."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncpipe._elements.padding import full_of_padding
from asyncpipe._ops.batch import Batch
from asyncpipe._ops.grouping.grouper import Grouper
from asyncpipe._ops.grouping.stage import Grouping


@dataclass(eq=False, repr=False)
class Pack(Grouping):
    kind = "pack"

    length: int
    num_bins: int
    padding_value: Any

    def grouper(self) -> Grouper:
        return _FirstFit(self.length, self.num_bins)

    def collation(self) -> Batch:
        return Batch(self.input, 1, False, self._row, name=self.name)

    def arguments(self) -> dict[str, Any]:
        return {"length": self.length, "num_bins": self.num_bins}

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"padding_value": self.padding_value}

    def rows(self) -> int:
        return self.length

    def _row(self, pieces: list[Any]) -> dict[str, Any]:
        values = full_of_padding([self.length], pieces, self.padding_value)
        segment_ids, positions = np.zeros(self.length, np.int32), np.zeros(self.length, np.int32)
        start = 0
        for segment, piece in enumerate(pieces, 1):
            stop = start + len(piece)
            values[start:stop] = piece
            segment_ids[start:stop] = segment
            positions[start:stop] = np.arange(len(piece))
            start = stop
        return {"values": values, "segment_ids": segment_ids, "positions": positions}


class _FirstFit(Grouper):
    """A bin is given when it is full, or when it is the oldest and its place is needed."""

    splits = True

    def __init__(self, length: int, num_bins: int) -> None:
        super().__init__()
        self._length, self._num_bins = length, num_bins

    def measure(self, element: Any) -> Any:
        try:
            array = np.asarray(element)
        except ValueError:  # ragged
            array = np.empty((), object)
        if array.ndim != 1 or array.dtype.kind not in "biufc":
            shape = f" of shape {array.shape} and dtype {array.dtype}" if array.ndim else ""
            raise ValueError(
                f"pack takes 1-D arrays or lists of numbers, not {type(element).__name__}{shape}; make them so in a map"
            )
        return array

    def add(self, position: int, element: Any, answer: Any) -> Iterator[list[Any]]:
        length, bins = self._length, self.groups
        for start in range(0, len(answer), length):
            piece = answer[start : start + length]
            room = length - len(piece)
            key = next((key for key, group in bins.items() if group.total <= room), None)
            if key is None:
                if len(bins) == self._num_bins:
                    yield self.finish(next(iter(bins)))
                self.begin(key := position)
            bins[key].append(position, piece, len(piece))
            if bins[key].total == length:
                yield self.finish(key)

    def add_again(self, position: int, element: Any, answer: Any) -> Iterable[list[Any]]:
        return self.add(position, element, answer[len(answer) - len(answer) % self._length :])
