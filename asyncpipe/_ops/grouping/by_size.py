"""`batch_by_size`: consecutive elements, as many as fit a total."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from asyncpipe._ops.batch import Batch
from asyncpipe._ops.grouping.grouper import Grouper
from asyncpipe._ops.grouping.stage import Grouping


@dataclass(eq=False, repr=False)
class BatchBySize(Grouping):
    kind = "batch_by_size"

    fn: Callable[[Any], Any]
    max_size: float
    collate: Callable[[list[Any]], Any] | None

    def grouper(self) -> Grouper:
        return _BySize(self.max_size)

    def question(self) -> Callable[[Any], Any]:
        return self.fn

    def misuse(self, element: Any) -> str | None:
        return counts_fields(self.name, "size", self.fn, element)

    def collation(self) -> Batch | None:
        return None if self.collate is list else Batch(self.input, 1, False, self.collate, name=self.name)

    def arguments(self) -> dict[str, Any]:
        return {"max_size": self.max_size}

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"fn": self.fn, "collate": self.collate}


def counts_fields(stage: str, argument: str, fn: Any, element: Any) -> str | None:
    """A warning if `fn` is `len`, and `element` a record whose length is only its number of fields."""
    if fn is not len:
        return None
    if isinstance(element, Mapping):
        keys = list(element)
    elif isinstance(element, tuple) and (hasattr(element, "_fields") or any(map(_is_sequence, element))):
        keys = list(range(len(element)))
    else:
        return None
    key = next((key for key in keys if _is_sequence(element[key])), keys[0] if keys else 0)
    return (
        f"{stage} measures each {type(element).__name__} by its number of fields, since {argument} is len; "
        f"say what to measure, as in {argument}=lambda element: len(element[{key!r}])"
    )


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) or getattr(value, "ndim", 0) > 0


def as_size(size: Any) -> Any:
    if type(size) is not int:
        size = size.item() if getattr(size, "ndim", None) == 0 else size  # a sum of NumPy's small integers overflows
        if not isinstance(size, numbers.Real):
            raise TypeError(f"an element's size or length must be a number, not {type(size).__name__} ({size!r:.60})")
    if not size >= 0:
        raise ValueError(f"an element's size or length must be at least 0, not {size}")
    return size


class _BySize(Grouper):
    """An element that exceeds the total by itself is a batch of its own."""

    def __init__(self, max_size: float) -> None:
        super().__init__()
        self._max_size = max_size

    def vet(self, answer: Any) -> Any:
        return as_size(answer)

    def add(self, position: int, element: Any, answer: Any) -> Iterable[list[Any]]:
        group = self.groups.get(None)
        if group is not None and group.total + answer <= self._max_size:
            group.append(position, element, answer)
            return ()
        complete = self.flush()
        self.begin(None).append(position, element, answer)
        return complete
