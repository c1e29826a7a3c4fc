"""Marks as plain data for the codec, and back."""

from typing import Any

from asyncpipe._checkpoint.marks import Deferred, Mark, Movable, SaveOptions, UserValue, Witness
from asyncpipe._checkpoint.replay_log import InnerMark, LogCursor, LogUsage
from asyncpipe._codec import codec
from asyncpipe.errors import CheckpointError

# Part of the state format.
_MARK, _TUPLE, _LIST, _TAPE, _HEAD, _STORED, _WITNESS = range(7)


def freeze(value: Any, saving: SaveOptions) -> Any:
    """Every container becomes a list that starts with a tag. Works on any thread."""
    if isinstance(value, Deferred):
        return freeze(value.freeze(saving), saving)
    if isinstance(value, Witness):
        saving.versions.add(2)
        return [_WITNESS, value.position, value.state, value.element, freeze(value.start, saving)]
    if isinstance(value, Mark):
        value = value.state.moved(value) if isinstance(value.state, Movable) else value
        return [_MARK, value.base, freeze(value.state, saving), value.skip]
    if isinstance(value, UserValue):
        try:
            return [_STORED, bytes(codec.encode(value.value, allow_pickle=saving.allow_pickle))]
        except Exception as error:
            raise CheckpointError(f"{value.stage}: its state cannot be saved: {error}") from error
    if isinstance(value, tuple):
        return [_TUPLE, *[freeze(part, saving) for part in value]]
    if isinstance(value, list):
        return [_LIST, *value]
    if isinstance(value, LogCursor):
        return [_TAPE, *[freeze(entry, saving) for entry in value if type(entry) is not InnerMark or entry.used.value]]
    if isinstance(value, InnerMark):
        return [_HEAD, value.key, freeze(value.start, saving)]
    return value


def thaw(value: Any, allow_pickle: bool) -> Any:
    if not isinstance(value, list):
        return value
    tag, *parts = value
    if tag == _LIST:
        return parts
    if tag == _STORED:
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
    if tag == _TAPE:
        return LogCursor.over(parts)
    if tag == _HEAD:
        return InnerMark(parts[0], parts[1], LogUsage(True))
    raise ValueError(f"unknown tag {tag!r}")
