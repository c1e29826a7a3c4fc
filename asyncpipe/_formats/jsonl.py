"""JSON lines: one JSON value on each line."""

import dataclasses
import itertools
import json
from collections.abc import Iterator
from typing import Any

from asyncpipe._engine.failures import Failure, RunWithFailures, as_run
from asyncpipe._formats.base import Block, Cursor, Format, LazyLines
from asyncpipe._formats.text import LINE_CURSOR_SCHEMA, LineReader
from asyncpipe._io.byte_reader import ByteReader

# Python's parser is recursive, and the depth at which it gives up differs between versions. A lower limit of our own
# makes the same lines fail everywhere.
_MAX_NESTING = 500

_NOT_QUOTE_OR_BRACKET = bytes(set(range(256)) - set(b'"[]{}'))
# An opening bracket becomes the signed byte 1, and a closing one -1.
_BRACKET_TO_STEP = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")

# Returns a value and the index after it. It costs half as much as `json.loads`, which also looks for spaces around it.
_raw_decode = json.JSONDecoder().raw_decode


@dataclasses.dataclass(frozen=True)
class JsonLines(Format):
    """The format of `read_jsonl`: each line that is not blank is a record. Immutable."""

    stored_name = "JsonLines"
    stored_fields = ("encoding", "max_record_bytes")
    cursor_schema = LINE_CURSOR_SCHEMA
    block_bytes = 1 << 17

    encoding: str
    max_record_bytes: int

    def blocks(self, stream: ByteReader, cursor: Cursor | None) -> Iterator[Block]:
        reader = LineReader(stream, self.encoding, self.max_record_bytes, cursor)
        for lines in reader.decoded_blocks():
            if isinstance(lines, LazyLines):
                lines = lines.split()
            values = _parse_at_once(lines)
            if values is None:
                values = as_run(list(_parse_one_by_one(lines, reader)))
            yield values, reader.cursor


def _parse_at_once(lines: list[str]) -> list[Any] | None:
    """The fast path: the values, or None unless each line is exactly one valid value with no spaces around it."""
    if type(lines) is RunWithFailures:
        return None
    if max(map(len, lines)) > _MAX_NESTING and any(map(_is_too_deep, lines)):
        return None
    try:
        values, ends = zip(*map(_raw_decode, lines), strict=True)
    except (ValueError, RecursionError):
        return None
    # The totals are equal only if every value extends to the end of its line.
    return list(values) if sum(ends) == sum(map(len, lines)) else None


def _parse_one_by_one(lines: list[Any], reader: LineReader) -> Iterator[Any]:
    """The slow path: yield a value or a `Failure` for each line that is not blank. `reader` has just read `lines`."""
    for number, line in enumerate(lines, reader.line_number - len(lines)):
        if type(line) is Failure:
            yield line
            continue
        # Files that were concatenated have a byte-order mark wherever one of them began.
        line = line.removeprefix("\ufeff")
        if not line or line.isspace():
            continue
        try:
            if _is_too_deep(line):
                raise RecursionError
            value = json.loads(line)
        except RecursionError:
            value = Failure(reader.error_at(number, f"the value is nested more than {_MAX_NESTING} deep; flatten it"))
        except json.JSONDecodeError as error:
            problem = f"not valid JSON ({error.msg}: column {error.colno}); each line must hold one whole value"
            value = Failure(reader.error_at(number, problem))
        except ValueError as error:  # an integer with more digits than Python converts
            value = Failure(reader.error_at(number, str(error)))
        yield value


def _is_too_deep(line: str) -> bool:
    """True if the brackets outside strings nest deeper than the limit. It has no Python loop, as lines may be long."""
    if len(line) <= _MAX_NESTING:
        return False
    if line.find("[") < 0 and line.find("{", 1) < 0:  # a flat object, which is found faster than brackets are counted
        return False
    if line.count("[") + line.count("{") <= _MAX_NESTING:
        return False
    # Without the escaped backslashes and quotes, each remaining quote opens or closes a string.
    unescaped = line.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = unescaped.translate(_BRACKET_TO_STEP, _NOT_QUOTE_OR_BRACKET)
    # Most strings are empty by now, and removing them first leaves far less to split.
    outside_strings = structure.replace(b'""', b"").split(b'"')[::2]
    depths = itertools.accumulate(memoryview(b"".join(outside_strings)).cast("b"))
    return any(map(_MAX_NESTING.__lt__, depths))
