"""JSON lines: one JSON value on each line.

Python's `json` module defines the values and the errors. msgspec parses a block first, from its bytes. It is stricter:
it refuses NaN, numbers beyond a float's range, lone surrogates and blank lines, and such a block goes to `json`.
"""

import contextlib
import dataclasses
import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from asyncpipe._engine.failures import Failure, RunWithFailures, as_run
from asyncpipe._formats.base import Block, Cursor, Decoder, Extents, IndexableFormat, LazyLines, Records
from asyncpipe._formats.text import LINE_CURSOR_SCHEMA, BlockPacer, LineReader, decode_utf8, with_failures
from asyncpipe._io.byte_reader import ByteReader

# Python's parser is recursive, and the depth at which it gives up differs between versions. A lower limit of our own
# makes the same lines fail everywhere.
MAX_NESTING = 500
# msgspec is given values up to this depth. Each further level doubles the time that it takes to make the decoder.
_MAX_FAST_NESTING = 8

# `json` parses this much in 1 or 2 ms. msgspec makes about so many values in that time, however long their strings are.
_SHORT_BLOCK_BYTES = 1 << 17
_VALUES_PER_BLOCK = 1 << 14
_SAMPLE_BYTES = 1 << 12

# msgspec misreads a float whose exponent makes up for about 10,000 digits. Such a run covers a whole stretch of these.
_DIGIT_STRETCH_BYTES = 4096
_DIGIT_STRETCH = re.compile(rb"[0-9]{%d}" % _DIGIT_STRETCH_BYTES)

_NOT_QUOTE_OR_BRACKET = bytes(set(range(256)) - set(b'"[]{}'))
# An opening bracket becomes the signed byte 1, and a closing one -1.
_BRACKET_TO_STEP = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")

# Returns a value and the index after it. It costs half as much as `json.loads`, which also looks for spaces around it.
_raw_decode = json.JSONDecoder().raw_decode


@dataclasses.dataclass(frozen=True)
class JsonLines(IndexableFormat):
    """The format of `read_jsonl`: each line that is not blank is a record. Immutable."""

    stored_name = "JsonLines"
    stored_fields = ("encoding", "max_record_bytes")
    cursor_schema = LINE_CURSOR_SCHEMA
    block_bytes = 1 << 20

    encoding: str
    max_record_bytes: int

    def blocks(self, stream: ByteReader, cursor: Cursor | None) -> Iterator[Block]:
        reader = LineReader(stream, self.encoding, self.max_record_bytes, cursor)
        pacer = BlockPacer(stream, self, _SHORT_BLOCK_BYTES, self.max_record_bytes)
        for raw in reader.raw_blocks():
            values = None
            if isinstance(raw, bytes) and reader.suits_fast_parser(raw) and pacer.should_try():
                values = _parse_with_msgspec(raw)
                if values is None:
                    pacer.refused()
                else:
                    reader.line_number += len(values)
                    pacer.accepted()
                    pacer.lengthen(_VALUES_PER_BLOCK * _bytes_per_value(raw))
            if values is None:
                values = _parse_with_json(reader.decode(raw), reader)
            del raw  # or the bytes would stay in memory as long as the values
            yield values, reader.cursor

    def extents(self, stream: ByteReader) -> Iterator[Extents]:
        reader = LineReader(stream, self.encoding, self.max_record_bytes, None)
        for raw in reader.raw_blocks():
            extents = reader.extents(raw)
            if isinstance(raw, bytes) and reader.suits_fast_parser(raw) and _parse_with_msgspec(raw) is not None:
                reader.line_number += len(extents.records)
                yield extents
                continue
            lines = _as_list(reader.decode(raw))
            starts, lengths, records, encoding = with_failures(extents, lines)
            kept = [type(line) is Failure or not _is_blank(line) for line in lines]
            starts, lengths, records = (list(itertools.compress(part, kept)) for part in (starts, lengths, records))
            yield with_failures(Extents(starts, lengths, records, encoding), _parse_with_json(lines, reader))

    def decoder(self) -> Decoder:
        return _parse_valid_lines


def _parse_valid_lines(lines: list[bytes]) -> list[Any]:
    """The values of lines that are known to have one each."""
    import msgspec

    long_lines = (line for line in lines if len(line) >= _DIGIT_STRETCH_BYTES)
    if max(map(len, lines), default=0) < _DIGIT_STRETCH_BYTES or not any(map(_has_digit_stretch, long_lines)):
        with contextlib.suppress(msgspec.DecodeError, ValueError):
            return list(map(_fast_decoder(), lines))
    return [json.loads(line.removeprefix("\ufeff")) for line in decode_utf8(lines)]


@functools.cache
def _fast_decoder() -> Callable[[bytes], Any]:
    """A function that parses one value. Its type limits the nesting, which saves a pass over the bytes to check it."""
    import msgspec.json

    scalar: Any = str | int | float | bool | None
    value = scalar
    for _ in range(_MAX_FAST_NESTING):
        value = scalar | list[value] | dict[str, value]  # type: ignore[valid-type]
    return msgspec.json.Decoder(value).decode


def _parse_with_msgspec(raw: bytes) -> list[Any] | None:
    """One value for each line of `raw`, or None if any line is refused."""
    import msgspec

    if b"\r" in raw and not _has_only_crlf(raw):  # a lone CR ends a line, but msgspec would take it for a space
        return None
    if _has_digit_stretch(raw):
        return None
    try:
        # `decode_lines` would accept two values on a line, or one value on two. `BytesIO` finds line ends several times
        # as fast as `bytes.split`.
        return list(map(_fast_decoder(), io.BytesIO(raw)))
    except (msgspec.DecodeError, ValueError):
        return None


def _has_digit_stretch(raw: bytes) -> bool:
    return any(map(_DIGIT_STRETCH.match, itertools.repeat(raw), range(0, len(raw), _DIGIT_STRETCH_BYTES)))


def _has_only_crlf(raw: bytes) -> bool:
    """True if each line ends in CRLF, and has no other CR."""
    lengths = list(map(bytes.find, io.BytesIO(raw), itertools.repeat(b"\r")))
    return raw.endswith(b"\n") and sum(lengths) + 2 * len(lengths) == len(raw)


def _bytes_per_value(raw: bytes) -> int:
    """An estimate from the start of `raw`. A comma or a line end follows nearly every value."""
    sample = raw[:_SAMPLE_BYTES]
    return len(sample) // (1 + sample.count(b",") + sample.count(b"\n"))


def _parse_with_json(lines: Records, reader: LineReader) -> list[Any]:
    """A value or a `Failure` for each line that is not blank. `reader` has just decoded `lines`."""
    lines = _as_list(lines)
    if not lines:
        return []
    return _parse_at_once(lines) or as_run(list(_parse_one_by_one(lines, reader)))


def _as_list(lines: Records) -> list[Any]:
    if isinstance(lines, LazyLines):
        return lines.split()
    assert isinstance(lines, list)
    return lines


def _is_blank(line: str) -> bool:
    line = line.removeprefix("\ufeff")
    return not line or line.isspace()


def _parse_at_once(lines: list[str]) -> list[Any] | None:
    """The values, or None unless each line is exactly one valid value with no spaces around it."""
    if type(lines) is RunWithFailures:
        return None
    if max(map(len, lines)) > MAX_NESTING and any(map(is_too_deep, lines)):
        return None
    try:
        values, ends = zip(*map(_raw_decode, lines), strict=True)
    except (ValueError, RecursionError):
        return None
    # The totals are equal only if every value extends to the end of its line.
    return list(values) if sum(ends) == sum(map(len, lines)) else None


def _parse_one_by_one(lines: list[Any], reader: LineReader) -> Iterator[Any]:
    """Yield a value or a `Failure` for each line that is not blank. `reader` has just read `lines`."""
    for number, line in enumerate(lines, reader.line_number - len(lines)):
        if type(line) is Failure:
            yield line
            continue
        if _is_blank(line):
            continue
        # Files that were concatenated have a byte-order mark wherever one of them began.
        line = line.removeprefix("\ufeff")
        try:
            if is_too_deep(line):
                raise RecursionError
            value = json.loads(line)
        except RecursionError:
            value = Failure(reader.error_at(number, f"the value is nested more than {MAX_NESTING} deep; flatten it"))
        except json.JSONDecodeError as error:
            problem = f"not valid JSON ({error.msg}: column {error.colno}); each line must hold one whole value"
            value = Failure(reader.error_at(number, problem))
        except ValueError as error:  # an integer with more digits than Python converts
            value = Failure(reader.error_at(number, str(error)))
        yield value


def is_too_deep(line: str) -> bool:
    """True if the brackets outside strings nest deeper than the limit. A long line is scanned in parts, in C."""
    if len(line) <= MAX_NESTING:
        return False
    if line.find("[") < 0 and line.find("{", 1) < 0:  # a flat object, which is found faster than brackets are counted
        return False
    if line.count("[") + line.count("{") <= MAX_NESTING:
        return False
    # Without the escaped backslashes and quotes, each remaining quote opens or closes a string.
    unescaped = line.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    depth = 0
    quotes = 0
    for start in range(0, len(unescaped), _SHORT_BLOCK_BYTES):
        structure = unescaped[start : start + _SHORT_BLOCK_BYTES].translate(_BRACKET_TO_STEP, _NOT_QUOTE_OR_BRACKET)
        # Most strings are empty by now, and removing them first leaves far less to split.
        outside_strings = structure.replace(b'""', b"").split(b'"')[quotes % 2 :: 2]
        depths = list(itertools.accumulate(memoryview(b"".join(outside_strings)).cast("b"), initial=depth))
        if max(depths) > MAX_NESTING:
            return True
        depth = depths[-1]
        quotes += structure.count(b'"')
    return False
