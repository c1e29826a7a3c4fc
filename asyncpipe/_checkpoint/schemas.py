"""The language in which an operator describes its state, and the check of a mark against that description.

Stages believe their marks, so a mark that comes from a state or a cache is checked first. A schema is one of:

- a type, which the value must have exactly;
- a constant, such as None or "failed";
- a tuple of schemas, for a plain tuple of that length;
- a predicate, such as `count`;
- an `Either`, a `Many`, a `MarkOf` or an `InnerMarkOf`.

>>> fits((count, optional(Many(list, str))), (3, ["a"])), fits((count, bool), (-1, True))
(True, False)
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.replay_log import InnerMark, LogCursor

Schema = Any

_MAX_COUNT = 1 << 62  # The sum of two counts still fits NumPy's int64.


class StateOwner(Protocol):
    """What the check needs of a node. `Node` documents these methods, which any thread may call."""

    @property
    def kind(self) -> str: ...

    def mark_owner(self) -> "StateOwner": ...

    def state_schema(self) -> Schema: ...

    def state_is_consistent(self, mark: Mark) -> bool: ...


class Either:
    """An immutable schema for a value that fits one of several."""

    def __init__(self, *choices: Schema) -> None:
        self.choices = choices


class Many(NamedTuple):
    """An immutable schema for any number of items of one schema, in a list, a tuple or a replay log."""

    container: type
    item: Schema


class MarkOf(NamedTuple):
    """An immutable schema for the mark of `node`, which is usually an operator's input."""

    node: StateOwner


class InnerMarkOf(NamedTuple):
    """An immutable schema for an entry of an `InnerMarkLog`."""

    start: Schema


class SchemaError(ValueError):
    """A mark does not fit its schema. The message names the kind of stage."""


def count(value: Any) -> bool:
    """The schema of a position or a number of elements."""
    return type(value) is int and 0 <= value < _MAX_COUNT


def count_below(limit: int) -> Callable[[Any], bool]:
    """The schema of an index into `limit` things."""
    return lambda value: count(value) and value < limit


def optional(schema: Schema) -> Either:
    return Either(None, schema)


def log_of(entry: Schema) -> Many:
    """The schema of a replay log's cursor."""
    return Many(LogCursor, entry)


POSITION_LOG = log_of(count)  # Such as that of a `FailureLog`.

# The signature of an inner dataset, and its mark. That mark is checked once the dataset's function has run again.
SIGNED_MARK = (Many(list, lambda entry: fits((str, dict), tuple(entry))), Mark)


def check_mark(node: StateOwner, mark: Any) -> None:
    """Raise a `SchemaError` unless `mark`, with all the marks inside it, is one that the stage of `node` could give."""
    pending: list[tuple[StateOwner, Mark]] = []
    if not _fits(MarkOf(node), mark, pending):
        raise SchemaError("its stages or their position cannot be read")
    for owner, inner in pending:  # The list grows as we go. Recursion would overflow on a long pipeline.
        if not count(inner.position) or not _fits(owner.state_schema(), inner.state, pending):
            raise SchemaError(f"the position of a {owner.kind} stage has the wrong shape")
        if not owner.state_is_consistent(inner):
            raise SchemaError(f"the numbers in the position of a {owner.kind} stage contradict each other")


def fits(schema: Schema, value: Any) -> bool:
    """Whether `value` fits `schema`. It does not look inside marks."""
    return _fits(schema, value, [])


def _fits(schema: Schema, value: Any, pending: list[tuple[StateOwner, Mark]]) -> bool:
    """Like `fits`, and adds the marks that it meets to `pending`."""
    match schema:
        case MarkOf(node):
            if type(value) is not Mark:
                return False
            pending.append((node.mark_owner(), value))
            return True
        case Many(container, item):
            parts: Any = value
            return type(value) is container and all(_fits(item, part, pending) for part in parts)
        case InnerMarkOf(start):
            return type(value) is InnerMark and count(value.key) and _fits(start, value.start, pending)
        case Either():
            return any(_fits(choice, value, pending) for choice in schema.choices)
        case tuple():
            if type(value) is not tuple or len(value) != len(schema):
                return False
            return all(_fits(field, part, pending) for field, part in zip(schema, value, strict=True))
        case type():
            return type(value) is schema
    if not callable(schema):
        return type(value) is type(schema) and bool(value == schema)
    try:
        return bool(schema(value))
    except (TypeError, ValueError, LookupError):
        return False
