"""`group_by_window` and `bucket_by_sequence_length`: an open group for each key, complete at a count."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from asyncpipe import _checks as checks
from asyncpipe._ops.answers import as_key
from asyncpipe._ops.batch import Batch
from asyncpipe._ops.grouping.by_size import as_size, counts_fields
from asyncpipe._ops.grouping.grouper import Grouper
from asyncpipe._ops.grouping.stage import Grouping
from asyncpipe._ops.padded_batch import PaddedBatch


@dataclass(eq=False, repr=False)
class GroupByWindow(Grouping):
    kind = "group_by_window"

    fn: Callable[[Any], Any]
    window_size: int

    def grouper(self) -> Grouper:
        return _ByKey(as_key, lambda key: self.window_size)

    def question(self) -> Callable[[Any], Any]:
        return self.fn

    def arguments(self) -> dict[str, Any]:
        return {"window_size": self.window_size}


@dataclass(eq=False, repr=False)
class BucketByLength(Grouping):
    kind = "bucket_by_sequence_length"

    fn: Callable[[Any], Any]
    boundaries: list[int]
    batch_sizes: list[int]
    padding_values: Any

    def grouper(self) -> Grouper:
        return _ByKey(lambda length: bisect_right(self.boundaries, as_size(length)), self.batch_sizes.__getitem__)

    def question(self) -> Callable[[Any], Any]:
        return self.fn

    def misuse(self, element: Any) -> str | None:
        return counts_fields(self.name, "length", self.fn, element)

    def collation(self) -> Batch:
        return PaddedBatch(self.input, 1, False, None, None, self.padding_values, name=self.name)

    def arguments(self) -> dict[str, Any]:
        return {"bucket_boundaries": self.boundaries, "bucket_batch_sizes": self.batch_sizes}

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"fn": self.fn, "padding_values": self.padding_values}


def checked_buckets(bucket_boundaries: Any, bucket_batch_sizes: Any) -> tuple[list[int], list[int]]:
    boundaries = _integers("bucket_boundaries", bucket_boundaries, 0)
    sizes = _integers("bucket_batch_sizes", bucket_batch_sizes, 1)
    if any(before >= after for before, after in pairwise(boundaries)):
        raise ValueError(f"bucket_boundaries must rise, and {boundaries} does not")
    if len(sizes) != len(boundaries) + 1:
        raise ValueError(
            f"bucket_batch_sizes must have {len(boundaries) + 1} sizes, one more than bucket_boundaries has "
            f"boundaries, not {len(sizes)}"
        )
    return boundaries, sizes


def _integers(name: str, values: Any, minimum: int) -> list[int]:
    if not isinstance(values, Iterable) or isinstance(values, (str, bytes)):
        raise TypeError(f"{name} must be a list of integers, not {type(values).__name__}")
    return [checks.integer(f"each of {name}", value, minimum) for value in values]


class _ByKey(Grouper):
    def __init__(self, key_of: Callable[[Any], Any], size_of: Callable[[Any], int]) -> None:
        super().__init__()
        self._key_of, self._size_of = key_of, size_of

    def vet(self, answer: Any) -> Any:
        return self._key_of(answer)

    def add(self, position: int, element: Any, answer: Any) -> Iterable[list[Any]]:
        group = self.groups.get(answer) or self.begin(answer)
        group.append(position, element, 1)
        return [self.finish(answer)] if group.total == self._size_of(answer) else ()

    def flush(self) -> list[list[Any]]:
        """In order of their keys, as in tf.data; or of their age, if the keys have no order."""
        try:
            keys = sorted(self.groups)
        except TypeError:
            keys = list(self.groups)
        return [self.finish(key) for key in keys]
