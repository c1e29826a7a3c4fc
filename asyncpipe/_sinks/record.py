"""What a job stores of itself, as bytes. The order of the fields is part of the format."""

from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from asyncpipe._codec import frames
from asyncpipe.errors import DataError

T = TypeVar("T")

VERSION = 1

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Token = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
_Name = Annotated[str, msgspec.Meta(pattern=r"\A[^/\\]+\Z")]


class Progress(msgspec.Struct, array_like=True, frozen=True):
    """The immutable account of one commit."""

    state: bytes | None = None  # None at the start, and if the pipeline cannot be saved.
    elements: _Count = 0
    failures: _Count = 0
    layout: bytes = b""  # What the format must remember: a Parquet schema, or the last key of a tar.
    # Of the files that are not yet whole, before compression.
    open_bytes: _Count = 0
    open_failure_bytes: _Count = 0

    @property
    def position(self) -> int:
        return self.elements + self.failures


class Removal(msgspec.Struct, array_like=True, frozen=True):
    """The immutable list of some files of an overwritten job."""

    place: str | None  # As `Record.failures_place`, or None for the job's own folder.
    job: _Token
    names: tuple[_Name, ...]


class Record(msgspec.Struct, array_like=True, frozen=True):
    """The immutable account of a job, as of its last whole file."""

    job: _Token
    writer: _Token  # The run that staged the last files.
    extension: _Name
    signature: bytes  # The pipeline's, as a value.
    inputs: tuple[_Count, bytes] | None = None  # The summary of the files that the pipeline reads.
    failures_place: str | None = None  # A path from the job's folder if both are local, and else a whole one.
    progress: Progress = Progress()
    part: _Count = 0  # How many times it has published. The present journal has this number.
    sizes: tuple[_Count, ...] = ()  # Of the output's files.
    failure_sizes: tuple[_Count, ...] = ()
    is_finished: bool = False
    removals: tuple[Removal, ...] = ()  # Those that may not be done yet.


class Stored(NamedTuple):
    """The immutable name of a stored thing, for errors, and the remedy if it is damaged."""

    name: str
    remedy: str

    def damaged(self, cause: object) -> DataError:
        return DataError(f"{self.name} is damaged ({str(cause)[:200]}); {self.remedy}")


def encode(value: Any) -> bytes:
    return b"".join(frames.pack([msgspec.msgpack.encode(VERSION), msgspec.msgpack.encode(value)]))


def decode(data: bytes, shape: type[T], stored: Stored) -> T:
    """Raises `DataError`."""
    try:
        head, body = frames.split(memoryview(data))
        version = msgspec.msgpack.decode(head, type=int)
        if version <= VERSION:
            return msgspec.msgpack.decode(body, type=shape)
    except (frames.FrameError, msgspec.DecodeError, ValueError, RecursionError) as error:
        raise stored.damaged(error) from None
    raise DataError(
        f"{stored.name} is newer than this release: its format has version {version}, not {VERSION}; upgrade asyncpipe"
    )
