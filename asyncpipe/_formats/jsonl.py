"""JSON lines: one value a line."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator
from typing import Any

from asyncpipe._engine.failures import Failure, RunWithFailures, as_run
from asyncpipe._formats.lines import LINE_CURSOR_SCHEMA, Lines
from asyncpipe._formats.reader import Block, Cursor, Format, as_list
from asyncpipe._io.stream import Stream

MAX_NESTING = 500  # the parser recurses, and the depth at which it gives up differs between Pythons

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_parse = json.JSONDecoder().raw_decode  # half the cost of `json.loads`, which also looks for spaces around the value


@dataclasses.dataclass(frozen=True)
class JsonLines(Format):
    stored_name = "JsonLines"
    stored_fields = ("encoding", "max_record_bytes")
    cursor_schema = LINE_CURSOR_SCHEMA

    encoding: str
    max_record_bytes: int

    block_bytes = 1 << 17

    def blocks(self, stream: Stream, cursor: Cursor | None) -> Iterator[Block]:
        lines = Lines(stream, self.encoding, self.max_record_bytes, cursor)
        for block in map(as_list, lines.decoded()):
            values = _all_at_once(block)
            if values is None:
                values = as_run(list(_one_by_one(block, lines)))
            yield values, lines.cursor


def _all_at_once(block: list[str]) -> list[Any] | None:
    """The values, if each line is exactly one."""
    if type(block) is RunWithFailures or (max(map(len, block)) > MAX_NESTING and any(map(_too_deep, block))):
        return None
    with contextlib.suppress(ValueError, RecursionError):
        values, ends = zip(*map(_parse, block), strict=True)
        if sum(ends) == sum(map(len, block)):
            return list(values)
    return None


def _one_by_one(block: list[Any], lines: Lines) -> Iterator[Any]:
    for number, line in enumerate(block, lines.number - len(block)):
        if type(line) is Failure:
            yield line
            continue
        # Files that were joined have a byte-order mark wherever one of them began.
        line = line.removeprefix("\ufeff")
        if not line or line.isspace():
            continue
        try:
            if _too_deep(line):
                raise RecursionError
            value = json.loads(line)
        except RecursionError:
            value = Failure(lines.damage(number, f"the value is nested more than {MAX_NESTING} deep; flatten it"))
        except json.JSONDecodeError as error:
            problem = f"not valid JSON ({error.msg}: column {error.colno}); each line must hold one whole value"
            value = Failure(lines.damage(number, problem))
        except ValueError as error:
            value = Failure(lines.damage(number, str(error)))
        yield value


def _too_deep(line: str) -> bool:
    if len(line) <= MAX_NESTING or (line.find("[") < 0 and line.find("{", 1) < 0):
        return False
    if line.count("[") + line.count("{") <= MAX_NESTING:
        return False
    unescaped = line.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    steps = memoryview(b"".join(marks.split(b'"')[::2])).cast("b")
    return any(map(MAX_NESTING.__lt__, itertools.accumulate(steps)))
