"""`batch_by_size`: consecutive elements, as many as fit a total."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from asyncpipe._ops.batch import Collation
from asyncpipe._ops.grouping.base import Grouping
from asyncpipe._ops.grouping.grouper import Grouper
from asyncpipe._ops.padded_batch import padded_collation


@dataclass(eq=False, repr=False)
class BatchBySize(Grouping):
    """The immutable node of `batch_by_size`. `fn` gives an element's size."""

    kind = "batch_by_size"

    fn: Callable[[Any], Any]
    max_size: float
    collate: Callable[[list[Any]], Any] | Literal["pad"] | None

    def answer_function(self) -> Callable[[Any], Any]:
        return self.fn

    def grouper(self) -> Grouper:
        return _BySize(self.max_size)

    def collation(self) -> Collation | None:
        if isinstance(self.collate, str):
            return padded_collation(None, None)
        return None if self.collate is list else Collation.from_argument(self.collate)

    def misuse_warning(self, element: Any) -> str | None:
        return field_count_warning(self.name, "size", element) if self.fn is len else None

    def arguments(self) -> dict[str, Any]:
        return {"max_size": self.max_size}

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn, "collate": None if isinstance(self.collate, str) else self.collate}

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"fn": self.fn, "collate": self.collate}


class _BySize(Grouper):
    """Keeps one open group, and completes it when the next element does not fit. It is used on the loop.

    An element that exceeds the total by itself is thus a group of its own.
    """

    def __init__(self, max_size: float) -> None:
        super().__init__()
        self._max_size = max_size

    def validate(self, answer: Any) -> Any:
        return as_size(answer)

    def add(self, position: int, element: Any, size: Any, /) -> Iterable[list[Any]]:
        group = self.groups.get(None)
        if group is not None and group.total + size <= self._max_size:
            group.append(position, element, size)
            return ()
        complete = self.flush()
        self.open_group(None).append(position, element, size)
        return complete


def as_size(size: Any) -> Any:
    """`size` as a Python number of at least 0. A sum of NumPy's small integers would overflow."""
    if type(size) is not int:
        if getattr(size, "ndim", None) == 0:
            size = size.item()
        if not isinstance(size, numbers.Real):
            raise TypeError(f"an element's size or length must be a number, not {type(size).__name__} ({size!r:.60})")
    if not size >= 0:  # This also refuses NaN.
        raise ValueError(f"an element's size or length must be at least 0, not {size}")
    return size


def field_count_warning(stage: str, argument: str, element: Any) -> str | None:
    """For a stage whose `argument` is `len`: a warning if `element` is a record, whose length counts its fields."""
    if isinstance(element, Mapping):
        keys = list(element)
    elif isinstance(element, tuple) and (hasattr(element, "_fields") or any(map(_is_sequence, element))):
        keys = list(range(len(element)))
    else:
        return None
    first_key = keys[0] if keys else 0
    suggested_key = next((key for key in keys if _is_sequence(element[key])), first_key)
    return (
        f"{stage} measures each {type(element).__name__} by its number of fields, since {argument} is len; "
        f"say what to measure, as in {argument}=lambda element: len(element[{suggested_key!r}])"
    )


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) or getattr(value, "ndim", 0) > 0
