"""Cutting bytes into lines, in any encoding. Lines end at LF, CRLF or, if wanted, CR, and at nothing else."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from asyncpipe._checkpoint.schemas import count
from asyncpipe._engine.failures import Failure, RunWithFailures, as_run
from asyncpipe._formats.lazy_lines import LazyLines
from asyncpipe._formats.reader import Cursor, Records
from asyncpipe._io.stream import Stream
from asyncpipe.errors import DataError

_WORTH_NUMPY = 1 << 16  # bytes
_MARKS = {  # UTF-32's begins like UTF-16's, so it comes first
    "utf-8": codecs.BOM_UTF8,
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
}
_WITHOUT_MARK = {"auto": "utf-8", "utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
_UNMARKED = {
    "utf-16-le": re.compile(rb"([^\0]\0){2,}"),
    "utf-16-be": re.compile(rb"(\0[^\0]){2,}"),
    "utf-32-le": re.compile(rb"([^\0]\0\0\0){2,}"),
    "utf-32-be": re.compile(rb"(\0\0\0[^\0]){2,}"),
}


def _is_encoding(name: Any) -> bool:
    return bool(name == "bytes" or (codecs.lookup(name) and "\n".encode(name)))


LINE_CURSOR_SCHEMA = (count, count, _is_encoding, bool)


def encoding_name(value: object, *, allow_bytes: bool = False) -> str:
    """The checked form of an `encoding` argument."""
    if not isinstance(value, str):
        raise TypeError(f"encoding must be a name such as 'auto' or 'cp1252', not {value!r}")
    if value == "auto" or (allow_bytes and value == "bytes"):
        return value
    try:
        "\n".encode(value)
    except (LookupError, UnicodeError):
        raise ValueError(f"encoding must be 'auto' or a text encoding such as 'cp1252', not {value!r}") from None
    name = codecs.lookup(value).name
    if name == "iso2022_kr":
        raise ValueError(f"encoding {value!r} keeps a state from line to line; convert the files to UTF-8")
    return name


class Lines:
    """Reads whole lines. While `decoded` runs, `cursor` stands after the last block that it gave."""

    def __init__(
        self, stream: Stream, encoding: str, max_bytes: int, cursor: Cursor | None, cr_ends: bool = True
    ) -> None:
        self._stream = stream
        self._cr_ends = cr_ends
        self.max_bytes = max_bytes
        if cursor is None:
            encoding = encoding if encoding == "bytes" else self._read_mark(encoding)
            cursor = stream.offset, 1, encoding, False
        self.offset: int = cursor[0]
        self.number: int = cursor[1]  # of the next line
        self.encoding: str = cursor[2]
        self._refused: bool = cursor[3]  # inside a line that was refused for its length
        stream.seek(self.offset)
        self._lf, self._cr = (end.encode("ascii" if self.encoding == "bytes" else self.encoding) for end in "\n\r")
        self._unit = len(self._lf)
        ends = (self._cr + self._lf, self._lf, self._cr) if cr_ends else (self._lf,)
        self._end = re.compile(b"|".join(map(re.escape, ends)))

    @property
    def cursor(self) -> Cursor:
        return self.offset, self.number, self.encoding, self._refused

    def damage(self, number: int, problem: str) -> DataError:
        return DataError(f"{self._stream.name}, line {number}: {problem}")

    def too_long(self, number: int, what: str = "line") -> DataError:
        return self.damage(number, f"the {what} is longer than max_record_bytes ({self.max_bytes:,}); raise that limit")

    def verify(self, line: bytes, number: int) -> None:
        try:
            line.decode(self.encoding)
        except UnicodeError as error:
            raise self._undecodable(number, error) from None

    def _undecodable(self, number: int, error: UnicodeError) -> DataError:
        bad = error.object[error.start : error.end] if isinstance(error, UnicodeDecodeError) else b""
        example = "'cp1252' (Windows)" if self.encoding == "utf-8" else "'utf-8' or 'latin-1'"
        return self.damage(
            number, f"{bad!r} is not valid {self.encoding}; pass the file's encoding, such as encoding={example}"
        )

    def decoded(self) -> Iterator[Records]:
        """Blocks of lines without their ends. A line that is too long or cannot be decoded is a failure."""
        for raw in self.raw():
            if isinstance(raw, bytearray):
                lines: Records = [] if self._refused else RunWithFailures([Failure(self.too_long(self.number))])
                self._refused = True
            else:
                lines = self._decode(raw[len(self.split(raw)[0]) :] if self._refused else raw)
                self._refused = False
            if lines:
                self.number += len(lines)
                yield lines

    def raw(self) -> Iterator[bytes | bytearray]:
        """Blocks of whole lines, with their ends.

        A line that grows too long to keep comes in fragments, each a `bytearray`. The next block begins with its tail.
        """
        pending, unit, in_fragments = bytearray(), self._unit, self._refused
        while piece := self._stream.read():
            if unit == 1 and not in_fragments and (end := self._last_end(piece, 0)):  # the usual case, in one copy
                raw = b"".join((pending, memoryview(piece)[:end]))
                pending = bytearray(memoryview(piece)[end:])
                self.offset += len(raw)
                yield raw
                del raw
                piece = b""
            searched = max(0, len(pending) - 2 * unit)
            pending += piece
            if end := self._last_end(pending, searched):
                in_fragments = False
                yield self._cut(pending, end)
            if in_fragments or len(pending) > self.max_bytes + 2 * unit:
                in_fragments = True
                end = max(0, (len(pending) // unit - 1) * unit)  # the last character may be a CR
                fragment, pending = pending, pending[end:]
                del fragment[end:]
                self.offset += end
                yield fragment
        if pending:
            yield self._cut(pending, len(pending))

    def _cut(self, pending: bytearray, end: int) -> bytes:
        with memoryview(pending) as view:
            raw = bytes(view[:end])
        del pending[:end]
        self.offset += end
        return raw

    def split(self, raw: bytes) -> list[bytes]:
        """The lines of `raw`, with their ends."""
        if self._lf == b"\n":
            return raw.splitlines(keepends=True) if self._cr_ends else io.BytesIO(raw).readlines()
        ends = [0, *(end.end() for end in self._end.finditer(raw) if end.start() % self._unit == 0), len(raw)]
        return [raw[start:end] for start, end in itertools.pairwise(ends) if start < end]

    def fits(self, line: bytes | bytearray) -> bool:
        """True unless `line`, without its end, is over the limit."""
        tail = bytes(line[-2 * self._unit :])
        return len(line) - len(tail) + len(self._bare(tail)) <= self.max_bytes

    def _bare(self, line: bytes) -> bytes:
        if len(line) % self._unit or not (self._cr_ends or line.endswith(self._lf)):
            return line
        return line.removesuffix(self._lf).removesuffix(self._cr)

    def _decode(self, raw: bytes) -> Records:
        if 0 < len(raw) <= self.max_bytes:
            if self.encoding == "bytes":
                if b"\r" in raw and self._cr_ends:
                    return raw.splitlines()
                return LazyLines(raw.replace(b"\r\n", b"\n") if b"\r" in raw else raw, _count_lf(raw))
            try:
                text = raw.decode(self.encoding)
            except UnicodeError:
                pass
            else:
                if "\r" in text:
                    text = text.replace("\r\n", "\n")
                    text = text.replace("\r", "\n") if self._cr_ends else text
                elif self.encoding == "utf-8":
                    return LazyLines(text, _count_lf(raw))
                return LazyLines(text, text.count("\n")) if text else []
        numbered = enumerate(self.split(raw), self.number)
        return as_run([self._decode_line(self._bare(line), number) for number, line in numbered])

    def _decode_line(self, line: bytes, number: int) -> str | bytes | Failure:
        if len(line) > self.max_bytes:
            return Failure(self.too_long(number))
        try:
            return line if self.encoding == "bytes" else line.decode(self.encoding)
        except UnicodeError as error:
            return Failure(self._undecodable(number, error))

    def _last_end(self, data: bytes | bytearray, start: int) -> int:
        """Where the last whole line ends, or 0. A final CR waits, since an LF may follow."""
        stop = len(data) - len(data) % self._unit
        lf = self._find_last(data, self._lf, start, stop)
        cr = self._find_last(data, self._cr, max(start, lf), max(0, stop - self._unit)) if self._cr_ends else -1
        last = max(lf, cr)
        return 0 if last < 0 else last + self._unit

    def _find_last(self, data: bytes | bytearray, character: bytes, start: int, stop: int) -> int:
        while (at := data.rfind(character, start, stop)) > 0 and at % self._unit:
            stop = at + self._unit - 1
        return at

    def _read_mark(self, encoding: str) -> str:
        """The file's encoding. A byte-order mark, which is skipped, knows better than the argument."""
        stream = self._stream
        for name, mark in _MARKS.items():
            if stream.starts_with(mark):
                stream.skip(len(mark))
                return name
        if stream.starts_with(b"PK\x03\x04"):
            raise self.damage(1, "this is a zip archive or a spreadsheet, not text; unpack it, or export it as CSV")
        # Without a mark, Latin text in UTF-16 is also valid UTF-8, with a NUL beside every letter.
        if encoding == "auto" and b"\0" in stream.peek(2):
            for name, pattern in _UNMARKED.items():
                if pattern.fullmatch(stream.peek(8)):
                    raise self.damage(1, f"this looks like {name} with no byte-order mark; pass encoding={name!r}")
        return _WITHOUT_MARK.get(encoding, encoding)


def _count_lf(raw: bytes) -> int:
    """NumPy is ten times as fast as `bytes.count`, but gives up the GIL, which takes a while to win back."""
    if len(raw) < _WORTH_NUMPY:
        return raw.count(b"\n")
    return int(np.count_nonzero(np.frombuffer(raw, np.uint8) == ord("\n")))
