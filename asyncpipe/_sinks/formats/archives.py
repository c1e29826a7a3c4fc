"""Tar archives in the WebDataset convention, and TFRecord files."""

import tarfile
from collections.abc import Iterator, Mapping
from typing import Any

from asyncpipe._engine.runs import AnyRun, as_rows
from asyncpipe._formats.base import Format
from asyncpipe._formats.tar import Tar, split_name
from asyncpipe._formats.tar_headers import END_MARK, padded
from asyncpipe._formats.tfrecord import TFRecord, frame_record
from asyncpipe._sinks.formats.base import MAX_RECORD_BYTES, Block, StreamFormat, Unwritable, kind_of

_BYTES = (bytes, bytearray, memoryview)
_KEY = "__key__"
_NO_MEMBERS = {_KEY, "__url__", "__local_path__"}  # WebDataset adds the last two, to say where a sample was read.


class TFRecordOutput(StreamFormat):
    """The immutable format of `write_tfrecord`."""

    name = "write_tfrecord"
    plain_extension = ".tfrecord"

    def encode(self, elements: AnyRun, layout: bytes, *, is_settled: bool) -> Block:
        records = as_rows(elements)
        for record in records:
            if not isinstance(record, _BYTES):
                raise Unwritable(
                    f"it is {kind_of(record)}, and a record must be bytes; asyncpipe.tfrecord.encode_example makes "
                    "them of a dict"
                )
        data = b"".join(map(frame_record, map(bytes, records)))
        return Block(data, len(data))

    def reader(self) -> tuple[Format, str | None]:
        return TFRecord(MAX_RECORD_BYTES), "auto"


class TarOutput(StreamFormat):
    """The immutable format of `write_tar`. Its layout is the last key, with which the next sample would merge."""

    name = "write_tar"
    plain_extension = ".tar"
    ending = 2 * END_MARK
    has_members = False  # `tarfile` as a stream, and so WebDataset, would silently stop after the first.

    def encode(self, elements: AnyRun, layout: bytes, *, is_settled: bool) -> Block:
        pieces: list[bytes] = []
        for sample in as_rows(elements):
            key = _checked_key(sample)
            if _encoded(key, _KEY, "surrogateescape") == layout:
                raise Unwritable(f'field "{_KEY}" is {key!r}, as in the sample before, so the two would merge')
            layout = _encoded(key, _KEY, "surrogateescape")
            pieces += _members(key, sample)
        data = b"".join(pieces)
        return Block(data, len(data), layout)

    def reader(self) -> tuple[Format, str | None]:
        return Tar(MAX_RECORD_BYTES), "auto"


def _checked_key(sample: Any) -> str:
    if not isinstance(sample, Mapping):
        raise Unwritable(f'it is {kind_of(sample)}, and a sample must be a dict such as {{"{_KEY}": "a", "txt": b""}}')
    key = sample.get(_KEY)
    if not isinstance(key, str):
        raise Unwritable(f'field "{_KEY}" must be a str that names the sample, and is {kind_of(key)}')
    parts = key.split("/")
    has_drive = key[1:2] == ":" and key[:1].isalpha()
    if "" in parts or ".." in parts or "\\" in key or "\0" in key or has_drive:
        raise Unwritable(
            f'field "{_KEY}" is {key!r:.200}, which is no name inside an archive; it must be a relative path with no '
            'empty part, "..", backslash or NUL'
        )
    if split_name(f"{key}.x") != (key, "x"):
        raise Unwritable(
            f'field "{_KEY}" is {key!r:.200}, which would not read back; its last part must have no dot, and its '
            'first must not begin and end with "__"'
        )
    if sample.keys() <= _NO_MEMBERS:
        raise Unwritable(f'it has no field but "{_KEY}", so it would not be in the archive at all')
    return key


def _members(key: str, sample: Mapping[Any, Any]) -> Iterator[bytes]:
    for field, value in sample.items():
        if field in _NO_MEMBERS:
            continue
        is_name = isinstance(field, str) and field and not field.startswith("__") and set(field).isdisjoint("\\\0")
        if not is_name or split_name(f"{key}.{field}") != (key, field):
            raise Unwritable(
                f'field "{field}" would not read back as an extension; it must be a str in lower case, with no slash '
                'and no "__" at its start'
            )
        if not isinstance(value, (str, *_BYTES)):
            raise Unwritable(f'field "{field}" is {kind_of(value)}, and a member must be bytes or a str; encode it')
        data = _encoded(value, field, "strict") if isinstance(value, str) else bytes(value)
        _encoded(field, field, "surrogateescape")
        header = tarfile.TarInfo(f"{key}.{field}")
        header.size = len(data)
        yield header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
        yield data
        yield bytes(padded(len(data)) - len(data))


def _encoded(text: str, field: str, errors: str) -> bytes:
    try:
        return text.encode(errors=errors)
    except UnicodeEncodeError as error:
        raise Unwritable(f"field {field!a} has the character {text[error.start]!r}, which UTF-8 cannot hold") from None
