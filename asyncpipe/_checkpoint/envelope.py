"""The envelope of a saved state: a msgpack array of a name, a version, a checksum and the deflated contents."""

import zlib
from typing import Any

import msgpack
import xxhash

from asyncpipe._codec import codec
from asyncpipe.errors import CheckpointError

VERSION = 8  # the newest. A state has the lowest that can hold it, so that earlier releases open what they can
_NAME = "asyncpipe"
_OPENING = b"\x94" + msgpack.packb(_NAME)
# Only a cache's contents make a state this large, and deflating those is slow for little gain. Part of the format: so
# no state inflates to more than this or its own size.
_LARGE = 1 << 20


def seal(contents: Any, version: int = 1) -> bytes:
    plain = codec.encode(contents)
    body = zlib.compress(plain, 6 if len(plain) < _LARGE else 0)
    return bytes(msgpack.packb([_NAME, version, xxhash.xxh3_64_intdigest(body, version), body]))


def unseal(state: bytes, max_bytes: int | None = None) -> Any:
    """The contents. `max_bytes` bounds their inflated size, for a state that is not trusted."""
    if not state.startswith(_OPENING):
        if _OPENING.startswith(state):
            raise CheckpointError("the state is truncated" if state else "the state is truncated: it is empty")
        raise CheckpointError("the state is damaged, or is not what an asyncpipe iterator's save() returned")
    version, checksum, body = _fields(state)
    if checksum != xxhash.xxh3_64_intdigest(body, version):
        raise CheckpointError("the state is damaged: it does not match its checksum")
    if version > VERSION:
        raise CheckpointError(
            f"the state is newer than this release: its format has version {version}, not {VERSION}; upgrade asyncpipe"
        )
    try:
        return codec.decode(_inflated(body, max_bytes))
    except (zlib.error, codec.DecodeError) as error:
        raise CheckpointError(f"the state is damaged: {error}") from None


def _inflated(body: bytes, max_bytes: int | None) -> bytes:
    inflater = zlib.decompressobj()
    largest = max(_LARGE, len(body))
    plain = inflater.decompress(body, min(largest, max_bytes or largest) + 1)
    if max_bytes and len(plain) > max_bytes:
        raise CheckpointError(f"the state holds more than {max_bytes} bytes")
    if len(plain) > largest:
        raise CheckpointError(f"the state is damaged: it inflates to more than {largest} bytes, as no saved one does")
    if not inflater.eof or inflater.unused_data:
        raise CheckpointError("the state is damaged: its contents do not end where its header says")
    return plain


def _fields(state: bytes) -> tuple[int, int, bytes]:
    unpacker = msgpack.Unpacker(max_buffer_size=len(state), max_array_len=4, max_map_len=0)
    unpacker.feed(state)
    try:
        _, version, checksum, body = unpacker.unpack()
    except msgpack.OutOfData:
        raise CheckpointError(f"the state is truncated or damaged: it ends early, after {len(state)} bytes") from None
    except (ValueError, msgpack.UnpackException):
        raise CheckpointError("the state is truncated or damaged: its header cannot be read") from None
    if (type(version), type(checksum), type(body)) != (int, int, bytes) or version < 1:
        raise CheckpointError("the state is damaged: its header cannot be read")
    if unpacker.tell() < len(state):
        raise CheckpointError("the state is damaged: other bytes follow its end")
    return version, checksum, body
