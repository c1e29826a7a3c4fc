"""`pack`: several short sequences in each row of a fixed length."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncpipe._elements.collate import NUMERIC_KINDS
from asyncpipe._elements.padding import full_of_padding
from asyncpipe._ops.batch import Collation
from asyncpipe._ops.grouping.base import Grouping
from asyncpipe._ops.grouping.grouper import Grouper


@dataclass(eq=False, repr=False)
class Pack(Grouping):
    """The immutable node of `pack`. An answer is its element as an array, and a group holds pieces of those."""

    kind = "pack"

    length: int
    num_bins: int
    padding_value: Any

    def answer_function(self) -> Callable[[Any], Any]:
        return _as_sequence

    def grouper(self) -> Grouper:
        return _FirstFit(self.length, self.num_bins)

    def collation(self) -> Collation:
        return Collation.from_argument(self._row)

    def arguments(self) -> dict[str, Any]:
        return {"length": self.length, "num_bins": self.num_bins}

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"padding_value": self.padding_value}

    def rows(self) -> int:
        return self.length

    def _row(self, pieces: list[Any]) -> dict[str, Any]:
        values = full_of_padding([self.length], pieces, self.padding_value)
        segment_ids = np.zeros(self.length, np.int32)
        positions = np.zeros(self.length, np.int32)
        start = 0
        for segment, piece in enumerate(pieces, 1):
            stop = start + len(piece)
            values[start:stop] = piece
            segment_ids[start:stop] = segment
            positions[start:stop] = np.arange(len(piece))
            start = stop
        return {"values": values, "segment_ids": segment_ids, "positions": positions}


class _FirstFit(Grouper):
    """Puts each piece in the oldest bin that has room. It is used on the loop.

    A bin is an open group. It is complete when it is full, or when it is the oldest and a piece needs a bin too many.
    """

    splits_elements = True

    def __init__(self, length: int, num_bins: int) -> None:
        super().__init__()
        self._length = length
        self._num_bins = num_bins

    def add(self, position: int, element: Any, sequence: Any, /) -> Iterator[list[Any]]:
        length = self._length
        bins = self.groups
        for start in range(0, len(sequence), length):
            piece = sequence[start : start + length]
            most_filled = length - len(piece)
            key = next((key for key, group in bins.items() if group.total <= most_filled), None)
            if key is None:
                if len(bins) == self._num_bins:
                    yield self.finish_group(next(iter(bins)))
                key = position  # No open bin has this key, since the element's earlier pieces each filled theirs.
                self.open_group(key)
            bins[key].append(position, piece, len(piece))
            if bins[key].total == length:
                yield self.finish_group(key)

    def add_again(self, position: int, element: Any, sequence: Any, /) -> Iterable[list[Any]]:
        """Only the last piece can have been held, since a piece of the full length completes its bin."""
        last_start = len(sequence) - len(sequence) % self._length
        return self.add(position, element, sequence[last_start:])

    def members_as_inputs(self, key: Any, start: int) -> list[tuple[Any, Any]]:
        return [(None, piece) for piece in self.groups[key].members[start:]]


def _as_sequence(element: Any) -> Any:
    try:
        array = np.asarray(element)
    except ValueError:  # It is ragged, so it is refused below like any other object.
        array = np.empty((), object)
    if array.ndim != 1 or array.dtype.kind not in NUMERIC_KINDS:
        shape = f" of shape {array.shape} and dtype {array.dtype}" if array.ndim else ""
        raise ValueError(
            f"pack takes 1-D arrays or lists of numbers, not {type(element).__name__}{shape}; make them so in a map"
        )
    return array
