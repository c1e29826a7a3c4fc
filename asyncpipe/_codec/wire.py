"""The messages from a service to `read_remote`, one in each frame. docs/services.md describes the bytes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgpack

from asyncpipe._codec import codec, wire_errors
from asyncpipe._codec.codec import Buffer
from asyncpipe._codec.frames import FrameError

VERSION = 1
CONTENT_TYPE = "application/vnd.asyncpipe.frames"
MAX_FRAME_BYTES = 1 << 32
MAX_SHARDS = 4096  # a shard of a stream holds one element for each
HEARTBEAT = 5.0  # seconds after which an idle server sends a message with no elements
# The codec's tags of a record and of a pickle: values that the reader may be unable to rebuild.
_DOUBTFUL = tuple(msgpack.packb(msgpack.ExtType(code, b"")) for code in (6, 7))


class Failed(NamedTuple):
    """An element that failed, in its place among the others."""

    error: BaseException
    place: str = ""
    uncertain: bool = False
    covers: int = 1
    cut: str = ""  # the source that it has ended early. Only sent if there is one, and clients may ignore it


class Ticket(NamedTuple):
    """What a server needs to give the elements from position `start` on again, as far as it has sent them."""

    start: int
    data: bytes | None  # None if the dataset cannot be saved
    reason: str = ""  # why it cannot
    decisive: bool = False  # earlier tickets would not give these elements in this order


class Data(NamedTuple):
    position: int  # of the first element
    elements: list[Any]
    ticket: Ticket | None = None
    flawed: bool = False  # whether some elements are `Failed`


class End(NamedTuple):
    position: int
    error: BaseException | None = None  # of the pass, not of an element


def checked_token(token: Any) -> str | None:
    """A token that a header can carry. Unlike other checks, this one never shows the value."""
    if token is not None and not isinstance(token, str):
        raise TypeError(f"token must be a str or None, not {type(token).__name__}")
    if token is not None and not (token and token == token.strip() and token.isprintable()):
        raise ValueError("token must not be empty, hold a line end or a control character, or start or end in a space")
    return token


def encode(message: Data | End, allow_pickle: bool = False) -> list[Buffer]:
    """The parts of the message's frame. An element that the codec cannot carry goes as a failed one.

    >>> decode(encode(Data(7, ["a", (1, 2)]))).elements
    ['a', (1, 2)]
    """
    parts: list[Buffer] = []
    header: dict[str, Any] = {"kind": "end" if isinstance(message, End) else "data", "position": message.position}
    if isinstance(message, End):
        header["error"] = message.error and wire_errors.describe(message.error)
    else:
        header["ticket"] = message.ticket
        header["groups"] = groups = []
        if message.elements and not message.flawed and (parts := _together(message.elements)):
            groups.append([len(message.elements), len(parts)])
        else:
            groups += (_apart(element, parts, allow_pickle) for element in message.elements)
    return [msgpack.packb(header, unicode_errors="surrogatepass"), *parts]


def decode(parts: Sequence[Buffer], allow_pickle: bool = False) -> Data | End:
    """The message in a frame, which need not be trusted. An element that cannot be rebuilt becomes a failed one."""
    try:
        header = codec.decode(parts[0])
        position = _count(header["position"])
        if header["kind"] == "end":
            return End(position, None if header["error"] is None else wire_errors.rebuild(header["error"]))
        if header["kind"] != "data":
            raise ValueError("its kind is unknown")
        elements, flawed = _elements(header["groups"], parts, allow_pickle)
        return Data(position, elements, None if header["ticket"] is None else _ticket(*header["ticket"]), flawed)
    except (codec.DecodeError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise FrameError(f"a frame holds no message of version {VERSION} ({error!r:.200})") from None


def _together(elements: list[Any]) -> list[Buffer]:
    """All as one value, or nothing if one of them could fail on the way and take the others with it."""
    try:
        parts = codec.encode_parts(elements)
    except codec.EncodeError:
        return []
    document = bytes(parts[0])
    return [] if len(elements) > 1 and any(tag in document for tag in _DOUBTFUL) else parts


def _apart(element: Any, parts: list[Buffer], allow_pickle: bool) -> Any:
    if type(element) is not Failed:
        try:
            own = codec.encode_parts([element], allow_pickle=allow_pickle)
        except codec.EncodeError as error:
            element = Failed(type(error)(str(error).replace(" in field [0];", ";").replace("field [0]", "field ")))
        else:
            parts += own
            return [1, len(own)]
    fields = {name: value for name, value in element._asdict().items() if name != "cut" or value}
    return {**fields, "error": wire_errors.describe(element.error)}


def _elements(groups: list[Any], parts: Sequence[Buffer], allow_pickle: bool) -> tuple[list[Any], bool]:
    elements: list[Any] = []
    flawed, used = False, 1
    for group in groups:
        if type(group) is dict:
            error, cut = wire_errors.rebuild(group["error"]), str(group.get("cut", ""))
            values = [Failed(error, str(group["place"]), bool(group["uncertain"]), _count(group["covers"]), cut)]
            flawed = True
        else:
            count, length = map(_count, group)
            own, used = parts[used : used + length], used + length
            try:
                values = codec.decode_parts(own, allow_pickle=allow_pickle)
            except codec.DecodeError as error:
                if count != 1:
                    raise
                values, flawed = [Failed(error.with_traceback(None))], True
            if type(values) is not list or len(values) != count:
                raise ValueError("a group has not as many elements as it says")
        elements += values
    if used != len(parts):
        raise ValueError("its parts do not match its groups")
    return elements, flawed


def _ticket(start: Any, data: Any, reason: Any, decisive: Any) -> Ticket:
    if not (data is None or type(data) is bytes):
        raise ValueError("a ticket is not bytes")
    return Ticket(_count(start), data, str(reason), bool(decisive))


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError("a number is not a count")
    return value
