"""Marks as plain data for the codec, and back."""

from dataclasses import dataclass
from functools import partial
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
_SEALED = 7
_PIECES = 8
_PIECE = 9

_WITNESS_VERSION = 2  # The first version of the state format that has witnesses.
_SEALED_VERSION = 3  # Likewise, for sealed parts.
_PIECES_VERSION = 4  # Likewise, for marks in pieces.
_TENSOR_VERSION = 6  # Likewise, for tensors that are not pickled.
_UUID_VERSION = 7  # Likewise, for UUIDs and enum members.

_MAX_DEPTH = 128  # A mark that lies within more containers than this begins a new piece.


@dataclass(frozen=True)
class Sealed:
    """An immutable part of a mark that was encoded when it was made. `data` is an envelope, as that of a state is."""

    data: bytes


def freeze(value: Any, saving: SaveOptions) -> Any:
    """A mark, or a part of one, as plain data. It works on any thread.

    The mark of a long chain lies too deep for Python's stack and for msgpack. It becomes a list of *pieces*, of which
    the first is the whole, and each may refer to later ones.
    """
    pieces = [value]
    for index, piece in enumerate(pieces):  # The list grows as we go.
        pieces[index] = _freeze(piece, saving, pieces, 0)
    if len(pieces) == 1:
        return pieces[0]
    saving.versions.add(_PIECES_VERSION)
    return [_PIECES, *pieces]


def _freeze(value: Any, saving: SaveOptions, pieces: list[Any], depth: int) -> Any:
    if isinstance(value, Deferred):
        return _freeze(value.freeze(saving), saving, pieces, depth + 1)
    if isinstance(value, Witness):
        saving.versions.add(_WITNESS_VERSION)
        return [_WITNESS, value.position, value.state, value.element, _freeze(value.start, saving, pieces, depth + 1)]
    if isinstance(value, Sealed):
        saving.versions.add(_SEALED_VERSION)
        return [_SEALED, value.data]
    if isinstance(value, Mark):
        if depth > _MAX_DEPTH:
            pieces.append(value)
            return [_PIECE, len(pieces) - 1]
        if isinstance(value.state, Movable):
            value = value.state.moved(value)
        return [_MARK, value.base, _freeze(value.state, saving, pieces, depth + 1), value.skip]
    if isinstance(value, UserValue):
        try:
            on_tensor = None if saving.allow_pickle else partial(saving.versions.add, _TENSOR_VERSION)
            on_uuid = partial(saving.versions.add, _UUID_VERSION)
            data = codec.encode(
                value.value, allow_pickle=saving.allow_pickle, on_tensor=on_tensor, on_uuid_or_enum=on_uuid
            )
            return [_USER_VALUE, bytes(data)]
        except Exception as error:
            raise CheckpointError(f"{value.stage}: its state cannot be saved: {error}") from error
    if isinstance(value, tuple):
        return [_TUPLE, *[_freeze(part, saving, pieces, depth + 1) for part in value]]
    if isinstance(value, list):
        return [_LIST, *value]
    if isinstance(value, LogCursor):
        entries = [entry for entry in value if type(entry) is not InnerMark or entry.usage.value]
        return [_LOG, *[_freeze(entry, saving, pieces, depth + 1) for entry in entries]]
    if isinstance(value, InnerMark):
        return [_INNER_MARK, value.key, _freeze(value.start, saving, pieces, depth + 1)]
    return value


def thaw(value: Any, allow_pickle: bool) -> Any:
    """The inverse of `freeze`. The result is not to be trusted until it has been checked against its schema."""
    pieces: dict[int, Any] = {}  # Those that are done, and that no other has referred to yet.
    if not isinstance(value, list) or value[:1] != [_PIECES]:
        return _thaw(value, allow_pickle, pieces)
    _, whole, *later = value
    for index in range(len(later), 0, -1):
        pieces[index] = _thaw(later[index - 1], allow_pickle, pieces)
    return _thaw(whole, allow_pickle, pieces)


def _thaw(value: Any, allow_pickle: bool, pieces: dict[int, Any]) -> Any:
    if not isinstance(value, list):
        return value
    tag, *parts = value
    if tag == _LIST:
        return parts
    if tag == _PIECE:
        (index,) = parts
        if type(index) is not int or index not in pieces:
            raise ValueError("a piece is missing")
        return pieces.pop(index)
    if tag == _USER_VALUE:
        return UserValue(codec.decode(parts[0], allow_pickle=allow_pickle))
    parts = [_thaw(part, allow_pickle, pieces) for part in parts]
    if tag == _MARK:
        base, state, skip = parts
        if type(base) is not int or type(skip) is not int or base < 0 or skip < 0:
            raise ValueError("a position is not a count")
        return Mark(base, state, skip)
    if tag == _WITNESS:
        return Witness(*parts)
    if tag == _SEALED:
        (data,) = parts
        if type(data) is not bytes:
            raise ValueError("a sealed part is not bytes")
        return Sealed(data)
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
