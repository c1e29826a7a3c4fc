"""`pack`: several short sequences in each row of a fixed length. `joining` has the other method than first fit."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.schemas import Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.batch import Collation
from asyncpipe._ops.grouping.base import Grouping
from asyncpipe._ops.grouping.grouper import Grouper
from asyncpipe._ops.grouping.joining import JoiningStage, joining_schema
from asyncpipe._ops.grouping.packed_rows import RowBuilder
from asyncpipe._ops.grouping.sequences import (
    Layout,
    as_sequence,
    columns_of,
    is_saved_keys,
    keys_of,
    length_of,
    piece_of,
)

FIRST_FIT = "first_fit"


@dataclass(eq=False, repr=False)
class Pack(Grouping):
    """The immutable node of `pack`. In first fit, an answer is its element as a sequence, and a group holds pieces."""

    kind = "pack"

    length: int
    num_bins: int
    padding_value: Any  # A number, or a plain dict of them.
    method: str

    def answer_function(self) -> Callable[[Any], Any]:
        padding_value = self.padding_value
        return lambda element: as_sequence(element, padding_value, np.asarray)

    def grouper(self) -> Grouper:
        return _FirstFit(self.length, self.num_bins, Layout(self.name))

    def collation(self) -> Collation:
        return Collation.from_argument(partial(_row, RowBuilder(self.length, self.padding_value)))

    def summary_schema(self) -> Schema:
        return is_saved_keys

    def open(self, context: Context, mark: Mark | None) -> Stage:
        if self.method == FIRST_FIT:
            return super().open(context, mark)
        return JoiningStage(self.input, self.length, self.padding_value, context, mark)

    def state_schema(self) -> Schema:
        return super().state_schema() if self.method == FIRST_FIT else joining_schema(self.input)

    def state_is_consistent(self, mark: Mark) -> bool:
        return self.method != FIRST_FIT or super().state_is_consistent(mark)

    def arguments(self) -> dict[str, Any]:
        """The default method is left out, as it is in the states and caches from before there was a choice."""
        arguments = {"length": self.length, "num_bins": self.num_bins}
        return arguments if self.method == FIRST_FIT else {**arguments, "method": self.method}

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"padding_value": self.padding_value}

    def rows(self) -> int:
        return self.length


def _row(builder: RowBuilder, pieces: list[Any]) -> dict[Any, Any]:
    return builder.row(columns_of(pieces, keys_of(pieces[0])))


class _FirstFit(Grouper):
    """Puts each piece in the oldest bin that has room. It is used on the loop.

    A bin is an open group. It is complete when it is full, or when it is the oldest and a piece needs a bin too many.
    """

    splits_elements = True

    def __init__(self, length: int, num_bins: int, layout: Layout) -> None:
        super().__init__()
        self._length = length
        self._num_bins = num_bins
        self._layout = layout

    @property
    def is_settled(self) -> bool:
        return self._layout.is_settled

    def summary(self) -> Any:
        return self._layout.saved

    def restore_summary(self, summary: Any) -> None:
        self._layout.restore(summary)

    def validate(self, answer: Any) -> Any:
        return self._layout.checked(answer)

    def add(self, position: int, element: Any, sequence: Any, /) -> Iterator[list[Any]]:
        if not self._layout.is_settled:
            self._layout.settle(sequence)
        length = self._length
        bins = self.groups
        total = length_of(sequence)
        for start in range(0, total, length):
            size = min(length, total - start)
            key = self._first_with_room(size)
            if key is None:
                if len(bins) == self._num_bins:
                    yield self.finish_group(next(iter(bins)))
                key = position  # No open bin has this key, since the element's earlier pieces each filled theirs.
                self.open_group(key)
            bins[key].append(position, piece_of(sequence, start, start + size), size)
            if bins[key].total == length:
                yield self.finish_group(key)

    def add_again(self, position: int, element: Any, sequence: Any, /) -> Iterable[list[Any]]:
        """Only the last piece can have been held, since a piece of the full length completes its bin."""
        total = length_of(sequence)
        return self.add(position, element, piece_of(sequence, total - total % self._length))

    def members_as_inputs(self, key: Any, start: int) -> list[tuple[Any, Any]]:
        return [(None, piece) for piece in self.groups[key].members[start:]]

    def _first_with_room(self, size: int) -> Any:
        """The key of the oldest bin that has room for `size` more, or None."""
        most_filled = self._length - size
        for key, group in self.groups.items():
            if group.total <= most_filled:
                return key
        return None
