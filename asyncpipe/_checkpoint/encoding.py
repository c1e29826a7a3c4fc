"""Marks as plain data for the codec, and back."""

from typing import Any

from asyncpipe._checkpoint.marks import Deferred, Mark, Movable, SaveOptions, UserValue, Witness
from asyncpipe._checkpoint.replay_log import InnerMark, LogCursor, LogUsage
from asyncpipe._codec import codec
from asyncpipe.errors import CheckpointError

# Every container becomes a list that starts with one of these tags. They are part of the state format.
_MARK = 0
_TUPLE = 1
_LIST = 2
_LOG = 3
_INNER_MARK = 4
_USER_VALUE = 5
_WITNESS = 6

_WITNESS_VERSION = 2  # The first version of the state format that has witnesses.


def freeze(value: Any, saving: SaveOptions) -> Any:
    """A mark, or a part of one, as plain data. It works on any thread."""
    if isinstance(value, Deferred):
        return freeze(value.freeze(saving), saving)
    if isinstance(value, Witness):
        saving.versions.add(_WITNESS_VERSION)
        return [_WITNESS, value.position, value.state, value.element, freeze(value.start, saving)]
    if isinstance(value, Mark):
        if isinstance(value.state, Movable):
            value = value.state.moved(value)
        return [_MARK, value.base, freeze(value.state, saving), value.skip]
    if isinstance(value, UserValue):
        try:
            return [_USER_VALUE, bytes(codec.encode(value.value, allow_pickle=saving.allow_pickle))]
        except Exception as error:
            raise CheckpointError(f"{value.stage}: its state cannot be saved: {error}") from error
    if isinstance(value, tuple):
        return [_TUPLE, *[freeze(part, saving) for part in value]]
    if isinstance(value, list):
        return [_LIST, *value]
    if isinstance(value, LogCursor):
        return [_LOG, *[freeze(entry, saving) for entry in value if type(entry) is not InnerMark or entry.usage.value]]
    if isinstance(value, InnerMark):
        return [_INNER_MARK, value.key, freeze(value.start, saving)]
    return value


def thaw(value: Any, allow_pickle: bool) -> Any:
    """The inverse of `freeze`. The result is not to be trusted until it has been checked against its schema."""
    if not isinstance(value, list):
        return value
    tag, *parts = value
    if tag == _LIST:
        return parts
    if tag == _USER_VALUE:
        return UserValue(codec.decode(parts[0], allow_pickle=allow_pickle))
    parts = [thaw(part, allow_pickle) for part in parts]
    if tag == _MARK:
        base, state, skip = parts
        if type(base) is not int or type(skip) is not int or base < 0 or skip < 0:
            raise ValueError("a position is not a count")
        return Mark(base, state, skip)
    if tag == _WITNESS:
        return Witness(*parts)
    if tag == _TUPLE:
        return tuple(parts)
    if tag == _LOG:
        return LogCursor.over(parts)
    if tag == _INNER_MARK:
        return InnerMark(parts[0], parts[1], LogUsage(True))
    raise ValueError(f"unknown tag {tag!r}")


def copy_mark(mark: Mark) -> Mark:
    """`mark` with replay logs of its own, so that stages can be built from it a second time."""
    copy: Mark = thaw(freeze(mark, SaveOptions(allow_pickle=True)), allow_pickle=True)
    return copy
