"""The messages from a service to `read_remote`, one in each frame. docs/services.md describes the bytes.

A frame's first part is a header, and the other parts hold the elements. An exception travels as the names of its
classes and its text, never as a traceback or a pickle.
"""

import builtins
import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgpack

from asyncpipe._codec import codec, records
from asyncpipe._codec.codec import Buffer
from asyncpipe._codec.frames import FrameError
from asyncpipe.errors import PipelineError

VERSION = 1
CONTENT_TYPE = "application/vnd.asyncpipe.frames"
MAX_FRAME_BYTES = 1 << 32
MAX_SHARDS = 4096  # Sharding a stream holds one element for each shard, so a client must not ask for any number.
HEARTBEAT = 5.0  # The seconds after which an idle server sends a message with no elements.

# These strings are the wire format, and so is the order in which the `_encode` functions write keys and items. Neither
# follows from the names or the order of the classes' fields.
_KIND = "kind"  # The keys of a header.
_POSITION = "position"
_RESUME_TOKEN = "ticket"
_GROUPS = "groups"
_ERROR = "error"
_KIND_DATA = "data"  # The values of `_KIND`.
_KIND_END = "end"
_FAILED_LOCATION = "place"  # The keys of a failed element, after `_ERROR`.
_FAILED_UNCERTAIN = "uncertain"
_FAILED_COVERS = "covers"
_FAILED_TRUNCATION = "cut"
_ERROR_CLASSES = "classes"  # The keys of an error.
_ERROR_TEXT = "text"
_ERROR_ARGUMENTS = "arguments"

_MAX_ERROR_TEXT = 4096
_TRACEBACK = "Traceback (most recent call last)"


class Failed(NamedTuple):
    """An immutable record of an element that failed, which takes that element's position in a message."""

    error: BaseException
    location: str = ""  # The stage in which it failed, as text.
    uncertain: bool = False  # Had it succeeded, it might not have been exactly one element.
    covers: int = 1  # How many elements were lost with it.
    truncation: str = ""  # The name of the source that it ended early, if any.


class ResumeToken(NamedTuple):
    """An immutable record of what a server needs to send the same elements again, from `start` to the latest.

    The wire and its error messages call it a ticket.
    """

    start: int
    data: bytes | None  # It is opaque to the client, and None if the dataset cannot be saved.
    reason: str = ""  # Why the dataset cannot be saved.
    decisive: bool = False  # Earlier tokens would not give these elements in this order.


class Data(NamedTuple):
    """A message with consecutive elements, or with none as a heartbeat. Its receiver owns the list."""

    position: int  # That of the first element.
    elements: list[Any]
    resume_token: ResumeToken | None = None
    has_failures: bool = False  # Some of the elements are `Failed`.


class End(NamedTuple):
    """The immutable last message of a reply."""

    position: int
    error: BaseException | None = None  # What ended the whole pass early, as opposed to failing one element.


def checked_token(token: Any) -> str | None:
    """Return an access token if an HTTP header can carry it. The errors never show the value, since it is secret."""
    if token is None:
        return None
    if not isinstance(token, str):
        raise TypeError(f"token must be a str or None, not {type(token).__name__}")
    if not token or token != token.strip() or not token.isprintable():
        raise ValueError("token must not be empty, hold a line end or a control character, or start or end in a space")
    return token


def encode(message: Data | End, allow_pickle: bool = False) -> list[Buffer]:
    """The parts of the message's frame. An element that the codec cannot carry is sent as a failed one.

    >>> decode(encode(Data(7, ["a", (1, 2)]))).elements
    ['a', (1, 2)]
    """
    parts: list[Buffer] = []
    header: dict[str, Any]
    if isinstance(message, End):
        error = encode_error(message.error) if message.error else None
        header = {_KIND: _KIND_END, _POSITION: message.position, _ERROR: error}
    else:
        groups, parts = _encode_groups(message, allow_pickle=allow_pickle)
        token = None if message.resume_token is None else _encode_resume_token(message.resume_token)
        header = {_KIND: _KIND_DATA, _POSITION: message.position, _RESUME_TOKEN: token, _GROUPS: groups}
    return [msgpack.packb(header, unicode_errors="surrogatepass"), *parts]


def decode(parts: Sequence[Buffer], allow_pickle: bool = False) -> Data | End:
    """The message in an untrusted frame. An element that cannot be rebuilt becomes `Failed`. Raises `FrameError`."""
    try:
        header = codec.decode(parts[0])
        position = _checked_count(header[_POSITION])
        if header[_KIND] == _KIND_END:
            return End(position, None if header[_ERROR] is None else decode_error(header[_ERROR]))
        if header[_KIND] != _KIND_DATA:
            raise ValueError("its kind is unknown")
        elements, has_failures = _decode_groups(header[_GROUPS], parts[1:], allow_pickle=allow_pickle)
        token = None if header[_RESUME_TOKEN] is None else _decode_resume_token(*header[_RESUME_TOKEN])
        return Data(position, elements, token, has_failures)
    except (codec.DecodeError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise FrameError(f"a frame holds no message of version {VERSION} ({error!r:.200})") from None


def _encode_groups(message: Data, *, allow_pickle: bool) -> tuple[list[Any], list[Buffer]]:
    """The header's groups and their parts. A group is `[number of elements, number of parts]`, or a failed element."""
    if message.elements and not message.has_failures:
        shared_parts = _encode_together(message.elements)
        if shared_parts is not None:
            return [[len(message.elements), len(shared_parts)]], shared_parts
    groups: list[Any] = []
    parts: list[Buffer] = []
    for element in message.elements:
        if type(element) is Failed:
            groups.append(_encode_failed(element))
            continue
        try:
            element_parts = codec.encode_parts([element], allow_pickle=allow_pickle)
        except codec.EncodeError as error:
            # The user knows nothing of the list around the element, so take its index out of the message.
            text = str(error).replace(" in field [0];", ";").replace("field [0]", "field ")
            groups.append(_encode_failed(Failed(type(error)(text))))
        else:
            groups.append([1, len(element_parts)])
            parts += element_parts
    return groups, parts


def _encode_together(elements: list[Any]) -> list[Buffer] | None:
    """The parts of all the elements as one value. None if one of them might fail, and so take the others with it."""
    try:
        parts = codec.encode_parts(elements)
    except codec.EncodeError:
        return None
    if len(elements) > 1 and codec.may_need_classes(parts[0]):
        return None
    return parts


def _decode_groups(groups: list[Any], parts: Sequence[Buffer], *, allow_pickle: bool) -> tuple[list[Any], bool]:
    """The elements, and whether any of them is `Failed`."""
    elements: list[Any] = []
    has_failures = False
    used = 0
    for group in groups:
        if type(group) is dict:
            elements.append(_decode_failed(group))
            has_failures = True
            continue
        element_count, part_count = map(_checked_count, group)
        group_parts = parts[used : used + part_count]
        used += part_count
        try:
            values = codec.decode_parts(group_parts, allow_pickle=allow_pickle)
        except codec.DecodeError as error:
            if element_count != 1:  # A server sends alone whatever may fail to decode, so this is damage.
                raise
            values = [Failed(error.with_traceback(None))]
            has_failures = True
        if type(values) is not list or len(values) != element_count:
            raise ValueError("a group has not as many elements as it says")
        elements += values
    if used != len(parts):
        raise ValueError("its parts do not match its groups")
    return elements, has_failures


def _encode_failed(failed: Failed) -> dict[str, Any]:
    group = {
        _ERROR: encode_error(failed.error),
        _FAILED_LOCATION: failed.location,
        _FAILED_UNCERTAIN: failed.uncertain,
        _FAILED_COVERS: failed.covers,
    }
    if failed.truncation:  # This key is optional, and clients may ignore it.
        group[_FAILED_TRUNCATION] = failed.truncation
    return group


def _decode_failed(group: dict[str, Any]) -> Failed:
    return Failed(
        error=decode_error(group[_ERROR]),
        location=str(group[_FAILED_LOCATION]),
        uncertain=bool(group[_FAILED_UNCERTAIN]),
        covers=_checked_count(group[_FAILED_COVERS]),
        truncation=str(group.get(_FAILED_TRUNCATION, "")),
    )


def _encode_resume_token(token: ResumeToken) -> list[Any]:
    return [token.start, token.data, token.reason, token.decisive]


def _decode_resume_token(start: Any, data: Any, reason: Any, decisive: Any) -> ResumeToken:
    if data is not None and type(data) is not bytes:
        raise ValueError("a ticket is not bytes")
    return ResumeToken(start=_checked_count(start), data=data, reason=str(reason), decisive=bool(decisive))


def _checked_count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError("a number is not a count")
    return value


def error_text(error: BaseException) -> str:
    """The text of `error` as a client may see it: of bounded length, and without any traceback that it quotes."""
    try:
        text = str(error)
    except Exception:
        text = type(error).__name__
    return text.partition(_TRACEBACK)[0][:_MAX_ERROR_TEXT]


def encode_error(error: BaseException) -> dict[str, Any]:
    """`error` as plain values: its class with all the bases, its text, and its arguments if they are all plain."""
    arguments = list(error.args)
    if isinstance(error, OSError) and error.filename is not None:  # The constructor takes it, but `args` omits it.
        arguments.append(error.filename)
    classes = [cls for cls in type(error).__mro__ if issubclass(cls, BaseException)]
    return {
        _ERROR_CLASSES: [[str(cls.__module__), cls.__qualname__] for cls in classes],
        _ERROR_TEXT: error_text(error),
        _ERROR_ARGUMENTS: arguments if all(map(_is_plain_argument, arguments)) else None,
    }


def decode_error(description: dict[str, Any]) -> Exception:
    """An exception of the first described class that is imported here and can be made to give the same text.

    >>> decode_error(encode_error(KeyError("label")))
    KeyError('label')
    """
    classes = description[_ERROR_CLASSES]
    text = description[_ERROR_TEXT]
    arguments = description[_ERROR_ARGUMENTS]
    if type(text) is not str or not (arguments is None or type(arguments) is list):
        raise ValueError("an error's text or arguments have the wrong type")
    for module, name in classes:
        cls = _imported_exception_class(module, name)
        if cls is not None:
            attempts = [[text]] if arguments is None else [arguments, [text]]
            for attempt in attempts:
                error = _instantiate(cls, attempt, text)
                if error is not None:
                    return error
        # From here on a base class is used, so the text must say what the real class was.
        _, real_name = classes[0]
        text = f"{real_name}: {description[_ERROR_TEXT]}"
        arguments = None
    return PipelineError(text)


def _is_plain_argument(value: Any) -> bool:
    if type(value) in (str, bytes):
        return len(value) <= _MAX_ERROR_TEXT and _TRACEBACK not in repr(value)
    if type(value) is int:
        return value.bit_length() < 64  # msgpack cannot hold more.
    return value is None or type(value) in (bool, float)


def _imported_exception_class(module: str, name: str) -> type[Exception] | None:
    """The class, if it is safe to raise. A bare `Exception` is refused, since a `PipelineError` says more."""
    found = records.find_imported(module, name)
    if not isinstance(found, type) or not issubclass(found, Exception) or found is Exception:
        return None
    if hasattr(found, "__del__"):  # It would run on arguments that the data chose.
        return None
    return found


def _instantiate(cls: type[Exception], arguments: list[Any], text: str) -> Exception | None:
    """An instance whose text is `text`, or None. The data chose the class, so only a built-in constructor runs."""
    builtin_base: Any = next(base for base in cls.__mro__ if vars(builtins).get(base.__name__) is base)
    with contextlib.suppress(Exception):
        error: Exception = builtin_base.__new__(cls, *arguments)
        builtin_base.__init__(error, *arguments)
        if isinstance(error, Exception) and error_text(error) == text:
            return error
    return None
