"""Text and JSON lines."""

import codecs
import contextlib
import gc
import json
import math
from collections.abc import Iterator
from typing import Any

import msgspec.json

from asyncpipe._codec.json_form import json_form
from asyncpipe._engine.runs import AnyRun, as_rows
from asyncpipe._formats.base import Extents, Format
from asyncpipe._formats.jsonl import MAX_NESTING, JsonLines, is_too_deep
from asyncpipe._formats.text import Text
from asyncpipe._io.byte_reader import ByteReader
from asyncpipe._sinks.formats.base import MAX_RECORD_BYTES, Block, StreamFormat, Unwritable, kind_of
from asyncpipe._sinks.formats.json_values import Leniency, converted, short_repr

_CONTAINERS = frozenset({dict, list, tuple})
_PLAIN = frozenset({type(None), bool, int, float, str, *_CONTAINERS})
_MARKS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE

_encode_plain_lines = msgspec.json.Encoder().encode_lines
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=json_form).encode


class TextOutput(StreamFormat):
    """The immutable format of `write_text`."""

    name = "write_text"
    plain_extension = ".txt"

    def encode(self, elements: AnyRun, layout: bytes, *, is_settled: bool) -> Block:
        lines = as_rows(elements)
        try:
            data = b"\n".join([*lines, b""]) if isinstance(lines[0], bytes) else "\n".join([*lines, ""]).encode()
        except TypeError:
            raise Unwritable(f"it is {kind_of(lines[0])}, and a line must be a str or bytes; use write_jsonl") from None
        except UnicodeEncodeError as error:
            raise Unwritable(f"UTF-8 cannot hold its character {error.object[error.start]!r}") from None
        if data.count(b"\n") != len(lines) or b"\r" in data:
            raise Unwritable("it has a line end, so it would read back as several elements; use write_jsonl")
        if data.startswith(_MARKS) or any(b"\n" + mark in data for mark in _MARKS):
            raise Unwritable("it begins with U+FEFF, which readers take for a byte-order mark; strip that")
        return Block(data, len(data))

    def reader(self) -> tuple[Format, str | None]:
        return Text("auto", MAX_RECORD_BYTES), "auto"


class _WrittenJsonLines(JsonLines):
    """The immutable format by which a job indexes its own file. Each line is known to be a value, so none is parsed."""

    def extents(self, stream: ByteReader) -> Iterator[Extents]:
        return Text(self.encoding, self.max_record_bytes).extents(stream)


class JsonLinesOutput(StreamFormat):
    """The immutable format of `write_jsonl`, and of failures. msgspec encodes plain values, and `json` all others."""

    name = "write_jsonl"
    plain_extension = ".jsonl"

    def encode(self, elements: AnyRun, layout: bytes, *, is_settled: bool) -> Block:
        values = as_rows(elements)
        try:
            data = _encode_plain_lines(values)  # First, since it finds the cycles that `_are_plain` would follow.
            is_right = _are_plain(values, has_nulls=b"null" in data)
        except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError):
            is_right = False
        if not is_right:
            data = b"".join(map(_line, values))
        return Block(data, len(data))

    def reader(self) -> tuple[Format, str | None]:
        return _WrittenJsonLines("auto", MAX_RECORD_BYTES), "auto"


def failure_line(error: BaseException, stage: str, position: int | None, argument: Any) -> bytes:
    """The line for a failed element. Whatever has no JSON form in its input is given as its `repr`."""
    message = f"<{type(error).__name__} has no text>"
    with contextlib.suppress(Exception):
        message = str(error)
    fields = {"error": type(error).__name__, "message": message, "stage": stage, "position": position}
    try:
        return _line({**fields, "input": converted(argument, Leniency.REPR)})
    except (Unwritable, RecursionError):
        return _line({**fields, "input": short_repr(argument)})


def _are_plain(level: list[Any], *, has_nulls: bool) -> bool:
    """Whether msgspec has written what `json` would. It has other forms of some types, and writes a NaN as null."""
    for _ in range(MAX_NESTING):  # Going level by level keeps the loops in C.
        classes = set(map(type, level))
        if not classes <= _PLAIN:
            return False
        if has_nulls and float in classes and not math.isfinite(sum(filter(float.__instancecheck__, level))):
            return False
        if classes.isdisjoint(_CONTAINERS):
            return True
        level = gc.get_referents(*level)  # It has a dict's keys too, unless they are all strings.
    return False


def _line(value: Any) -> bytes:
    try:
        try:
            text = _encode(value)
        except (TypeError, ValueError):
            text = _encode(converted(value, Leniency.NONE))
    except (RecursionError, ValueError) as error:
        raise Unwritable(f"it contains itself, is nested too deeply or has too long a number ({error})") from None
    if is_too_deep(text):
        raise Unwritable(f"it is nested more than {MAX_NESTING} deep; flatten it")
    return text.encode(errors="backslashreplace") + b"\n"  # That spells a lone surrogate as JSON does.
