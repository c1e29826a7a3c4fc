"""`group_by_window` and `bucket_by_sequence_length`: an open group for each key, which is complete at a count."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from asyncpipe import _checks as checks
from asyncpipe._ops.answers import as_key
from asyncpipe._ops.batch import Collation
from asyncpipe._ops.grouping.base import Grouping
from asyncpipe._ops.grouping.by_size import as_size, field_count_warning
from asyncpipe._ops.grouping.grouper import Grouper
from asyncpipe._ops.padded_batch import padded_collation


@dataclass(eq=False, repr=False)
class GroupByWindow(Grouping):
    """The immutable node of `group_by_window`. `fn` gives an element's key."""

    kind = "group_by_window"

    fn: Callable[[Any], Any]
    window_size: int

    def answer_function(self) -> Callable[[Any], Any]:
        return self.fn

    def grouper(self) -> Grouper:
        return _ByKey(as_key, lambda key: self.window_size)

    def arguments(self) -> dict[str, Any]:
        return {"window_size": self.window_size}

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn}


@dataclass(eq=False, repr=False)
class BucketByLength(Grouping):
    """The immutable node of `bucket_by_sequence_length`. `fn` gives an element's length, whose bucket is its key."""

    kind = "bucket_by_sequence_length"

    fn: Callable[[Any], Any]
    boundaries: list[int]
    batch_sizes: list[int]
    padding_values: Any

    def answer_function(self) -> Callable[[Any], Any]:
        return self.fn

    def grouper(self) -> Grouper:
        return _ByKey(lambda length: bisect_right(self.boundaries, as_size(length)), self.batch_sizes.__getitem__)

    def collation(self) -> Collation:
        return padded_collation(None, self.padding_values)

    def misuse_warning(self, element: Any) -> str | None:
        return field_count_warning(self.name, "length", element) if self.fn is len else None

    def arguments(self) -> dict[str, Any]:
        return {"bucket_boundaries": self.boundaries, "bucket_batch_sizes": self.batch_sizes}

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {**self.functions(), "padding_values": self.padding_values}


class _ByKey(Grouper):
    """Keeps an open group for each key, and completes it as soon as it is full. It is used on the loop."""

    def __init__(self, key_of: Callable[[Any], Any], size_of: Callable[[Any], int]) -> None:
        """`key_of` makes a key of an answer, or raises. `size_of` says how many members that key's groups have."""
        super().__init__()
        self._key_of = key_of
        self._size_of = size_of

    def validate(self, answer: Any) -> Any:
        return self._key_of(answer)

    def add(self, position: int, element: Any, key: Any, /) -> Iterable[list[Any]]:
        group = self.groups.get(key) or self.open_group(key)
        group.append(position, element, 1)
        return [self.finish_group(key)] if group.total == self._size_of(key) else ()

    def members_as_inputs(self, key: Any, start: int) -> list[tuple[Any, Any]]:
        return [(member, key) for member in self.groups[key].members[start:]]

    def flush(self) -> list[list[Any]]:
        """In the order of their keys, as in tf.data, or oldest first if the keys have no order."""
        try:
            keys = sorted(self.groups)
        except TypeError:
            keys = list(self.groups)
        return [self.finish_group(key) for key in keys]


def checked_buckets(bucket_boundaries: Any, bucket_batch_sizes: Any) -> tuple[list[int], list[int]]:
    """The user's two arguments as lists. It raises if they do not describe buckets."""
    boundaries = _checked_integers("bucket_boundaries", bucket_boundaries, minimum=0)
    sizes = _checked_integers("bucket_batch_sizes", bucket_batch_sizes, minimum=1)
    if any(before >= after for before, after in pairwise(boundaries)):
        raise ValueError(f"bucket_boundaries must rise, and {boundaries} does not")
    if len(sizes) != len(boundaries) + 1:
        raise ValueError(
            f"bucket_batch_sizes must have {len(boundaries) + 1} sizes, one more than bucket_boundaries has "
            f"boundaries, not {len(sizes)}"
        )
    return boundaries, sizes


def _checked_integers(name: str, values: Any, minimum: int) -> list[int]:
    if not isinstance(values, Iterable) or isinstance(values, (str, bytes)):
        raise TypeError(f"{name} must be a list of integers, not {type(values).__name__}")
    return [checks.integer(f"each of {name}", value, minimum) for value in values]
