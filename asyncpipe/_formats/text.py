"""Lines of text, in any encoding: the format of `read_text`, and the line reader that JSON lines and CSV also use.

A line ends at LF, at CRLF and (unless that is turned off) at a lone CR. `str.splitlines` is never used, because it also
splits at form feeds, U+2028 and other characters that may occur inside a record.
"""

import codecs
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from asyncpipe._checkpoint.schemas import count
from asyncpipe._engine.failures import Failure, RunWithFailures, as_run
from asyncpipe._formats.base import Block, Cursor, Decoder, Extents, Format, IndexableFormat, LazyLines, Records
from asyncpipe._io.byte_reader import ByteReader
from asyncpipe.errors import DataError

# The little-endian mark of UTF-32 begins with that of UTF-16, so it must be tried first.
_BYTE_ORDER_MARKS = {
    "utf-8": codecs.BOM_UTF8,
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
}
# What these values of `encoding` mean for a file that has no byte-order mark.
_ENCODING_WITHOUT_BOM = {"auto": "utf-8", "utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
# Two or more Latin characters in each of the wide encodings.
_WIDE_LATIN_TEXT = {
    "utf-16-le": re.compile(rb"([^\0]\0){2,}"),
    "utf-16-be": re.compile(rb"(\0[^\0]){2,}"),
    "utf-32-le": re.compile(rb"([^\0]\0\0\0){2,}"),
    "utf-32-be": re.compile(rb"(\0\0\0[^\0]){2,}"),
}
_ZIP_SIGNATURE = b"PK\x03\x04"
# NumPy counts bytes ten times as fast as `bytes.count`, but it releases the GIL, and getting that back takes longer
# than counting a block that is smaller than this.
_MIN_BYTES_FOR_NUMPY = 1 << 16

# After many refusals in a row, a fast parser is tried on one block of so many.
_MAX_BLOCKS_BETWEEN_TRIES = 64

# A part of a line that is too long to keep in memory. `LineReader.raw_blocks` yields whole lines as `bytes` and such
# parts as `bytearray`, so the type tells them apart and neither has to be copied into a wrapper.
LineFragment = bytearray


def check_encoding(value: object, *, allow_bytes: bool = False) -> str:
    """Check a reader's `encoding` argument, and return its canonical name."""
    if not isinstance(value, str):
        raise TypeError(f"encoding must be a name such as 'auto' or 'cp1252', not {value!r}")
    if value == "auto" or (allow_bytes and value == "bytes"):
        return value
    try:
        "\n".encode(value)  # unlike `codecs.lookup`, this also refuses codecs that are not for text, such as "hex"
    except (LookupError, UnicodeError):
        raise ValueError(f"encoding must be 'auto' or a text encoding such as 'cp1252', not {value!r}") from None
    name = codecs.lookup(value).name
    if name == "iso2022_kr":
        raise ValueError(f"encoding {value!r} keeps a state from line to line; convert the files to UTF-8")
    return name


def is_encoding(name: Any) -> bool:
    """The schema of the encoding in a cursor. An unknown name raises, which a schema counts as a mismatch."""
    return bool(name == "bytes" or (codecs.lookup(name) and "\n".encode(name)))


# The offset and the number of the next line, the file's encoding, and whether the offset is inside a line that has
# already been reported as too long. This is part of the state format.
LINE_CURSOR_SCHEMA = (count, count, is_encoding, bool)


@dataclasses.dataclass(frozen=True)
class Text(IndexableFormat):
    """The format of `read_text`: each line is a record, without its line end. Immutable."""

    stored_name = "Text"
    stored_fields = ("encoding", "max_record_bytes", "newline")
    cursor_schema = LINE_CURSOR_SCHEMA
    block_bytes = 1 << 19
    parallel_divisor = 4

    encoding: str
    max_record_bytes: int
    newline: str | None = None

    def blocks(self, stream: ByteReader, cursor: Cursor | None) -> Iterator[Block]:
        reader = LineReader(stream, self.encoding, self.max_record_bytes, cursor, cr_ends_line=self.newline is None)
        for lines in reader.decoded_blocks():
            yield lines, reader.cursor

    def extents(self, stream: ByteReader) -> Iterator[Extents]:
        reader = LineReader(stream, self.encoding, self.max_record_bytes, None, cr_ends_line=self.newline is None)
        for raw in reader.raw_blocks():
            extents = reader.extents(raw)
            yield with_failures(extents, reader.decode(raw))

    def decoder(self) -> Decoder | None:
        return None if self.encoding == "bytes" else decode_utf8


def decode_utf8(lines: list[bytes]) -> list[str]:
    """A line that was in another encoding may have had a lone surrogate."""
    return list(map(bytes.decode, lines, itertools.repeat("utf-8"), itertools.repeat("surrogatepass")))


def with_failures(extents: Extents, outcomes: Records) -> Extents:
    """`extents`, with a `Failure` in place of each line that has one among the `outcomes`."""
    if len(outcomes) != len(extents.records):
        raise ValueError(f"index= cannot find the ends of lines in {extents.encoding}; convert the files to UTF-8")
    if type(outcomes) is not RunWithFailures:
        return extents
    pairs = zip(extents.records, outcomes, strict=True)
    return extents._replace(records=RunWithFailures(new if type(new) is Failure else old for old, new in pairs))


class LineReader:
    """Reads one stream in blocks of whole lines. It belongs to one read of a file, and blocks.

    It finds line ends in the undecoded bytes, so that its offsets are exact and a line that cannot be decoded does not
    affect its neighbours. It holds at most `max_bytes` of an unfinished line, plus one read.

    Attributes:
        encoding: The file's actual encoding, or "bytes".
        offset: The offset after the last block that was yielded.
        line_number: The number of the next line, from 1. `decode` advances it, and so must a parser that bypasses that.
    """

    def __init__(
        self, stream: ByteReader, encoding: str, max_bytes: int, cursor: Cursor | None, *, cr_ends_line: bool = True
    ) -> None:
        self._stream = stream
        self._cr_ends_line = cr_ends_line
        self.max_bytes = max_bytes
        if cursor is None:
            if encoding != "bytes":
                encoding = self._detect_encoding(encoding)
            cursor = (stream.offset, 1, encoding, False)
        self.offset: int = cursor[0]
        self.line_number: int = cursor[1]
        self.encoding: str = cursor[2]
        self._in_long_line: bool = cursor[3]
        stream.seek(self.offset)

        codec = "ascii" if self.encoding == "bytes" else self.encoding
        self._lf = "\n".encode(codec)
        self._cr = "\r".encode(codec)
        # The size of a code unit: 2 in UTF-16, 4 in UTF-32 and otherwise 1. The bytes of a line end count only at a
        # multiple of it, since elsewhere they are parts of two other characters.
        self._unit = len(self._lf)
        line_ends = (self._cr + self._lf, self._lf, self._cr) if cr_ends_line else (self._lf,)
        self._line_end = re.compile(b"|".join(map(re.escape, line_ends)))

    @property
    def cursor(self) -> Cursor:
        """The cursor after the last block that was decoded."""
        return self.offset, self.line_number, self.encoding, self._in_long_line

    def decoded_blocks(self) -> Iterator[Records]:
        """Yield blocks of lines without their ends. A line that is too long or cannot be decoded is a `Failure`."""
        for raw in self.raw_blocks():
            if lines := self.decode(raw):
                yield lines

    def decode(self, raw: bytes | LineFragment) -> Records:
        """The lines of the block that `raw_blocks` has just yielded, as `decoded_blocks` gives them. It counts them."""
        lines: Records
        if isinstance(raw, LineFragment):
            lines = [] if self._in_long_line else RunWithFailures([Failure(self.too_long_error(self.line_number))])
            self._in_long_line = True
        else:
            if self._in_long_line:
                end_of_long_line = len(self.split(raw)[0])
                raw = raw[end_of_long_line:]
            lines = self._decode_block(raw)
            self._in_long_line = False
        self.line_number += len(lines)
        return lines

    def extents(self, raw: bytes | LineFragment) -> Extents:
        """Those of the undecoded lines, without their ends, that `decode` is about to give for `raw`."""
        begin = self.offset - len(raw)
        if isinstance(raw, LineFragment):
            lines = [] if self._in_long_line else [b""]
            return Extents([begin] * len(lines), [0] * len(lines), lines, self.encoding)
        if self._lf == b"\n" and b"\r" not in raw:
            lines = raw.split(b"\n")
            if not lines[-1]:
                lines.pop()
            lengths = np.fromiter(map(len, lines), np.int64, len(lines))
            steps = lengths + 1
        else:
            with_ends = self.split(raw)
            lines = list(map(self._strip_end, with_ends))
            lengths = np.fromiter(map(len, lines), np.int64, len(lines))
            steps = np.fromiter(map(len, with_ends), np.int64, len(lines))
        starts = begin + np.cumsum(steps) - steps
        first = 1 if self._in_long_line else 0
        return Extents(starts[first:].tolist(), lengths[first:].tolist(), lines[first:], self.encoding)

    def suits_fast_parser(self, raw: bytes) -> bool:
        """True if the block that `raw_blocks` has just yielded is whole lines within the limit, in a UTF-8 file."""
        return self.encoding == "utf-8" and not self._in_long_line and len(raw) <= self.max_bytes

    def raw_blocks(self) -> Iterator[bytes | LineFragment]:
        """Yield undecoded blocks of whole lines, with their ends.

        Once an unfinished line is over the limit, it is yielded in fragments. The next ordinary block then begins with
        the last part of that line. A long line that arrives within one read is yielded like any other.
        """
        unit = self._unit
        in_long_line = self._in_long_line
        pending = bytearray()  # the bytes after the last line end
        while chunk := self._stream.read():
            if unit == 1 and not in_long_line and (end := self._end_of_last_line(chunk, 0)):
                # The usual case, which copies the chunk only once.
                raw = b"".join((pending, memoryview(chunk)[:end]))
                pending = bytearray(memoryview(chunk)[end:])
                self.offset += len(raw)
                yield raw
                del raw  # or the block would stay in memory while the next one is read
                chunk = b""
            # `pending` has been searched already, but it may end in a CR and a part of a code unit.
            search_start = max(0, len(pending) - 2 * unit)
            pending += chunk
            if end := self._end_of_last_line(pending, search_start):
                in_long_line = False
                yield self._remove_prefix(pending, end)
            if in_long_line or len(pending) > self.max_bytes + 2 * unit:
                in_long_line = True
                # The last whole code unit stays pending, because it may be the CR that ends the line.
                end = max(0, (len(pending) // unit - 1) * unit)
                fragment = pending
                pending = fragment[end:]
                del fragment[end:]
                self.offset += end
                yield fragment
        if pending:
            yield self._remove_prefix(pending, len(pending))

    def split(self, raw: bytes) -> list[bytes]:
        """The lines of `raw`, with their ends."""
        if self._lf == b"\n":
            return raw.splitlines(keepends=True) if self._cr_ends_line else io.BytesIO(raw).readlines()
        ends = [match.end() for match in self._line_end.finditer(raw) if match.start() % self._unit == 0]
        return [raw[start:end] for start, end in itertools.pairwise([0, *ends, len(raw)]) if start < end]

    def end_of_line_at(self, raw: bytes | bytearray, index: int) -> int:
        """The index after the first line end in `raw` from `index` on, or the length of `raw` if there is none."""
        ends = (match.end() for match in self._line_end.finditer(raw, index) if match.start() % self._unit == 0)
        return next(ends, len(raw))

    def within_limit(self, line: bytes | bytearray) -> bool:
        """True if `line`, not counting its end, has at most `max_bytes`."""
        tail = bytes(line[-2 * self._unit :])  # enough for a CRLF, without copying a long line
        end_length = len(tail) - len(self._strip_end(tail))
        return len(line) - end_length <= self.max_bytes

    def check_decodable(self, line: bytes, line_number: int) -> None:
        """Raise `DataError` if `line` is not valid in the file's encoding."""
        try:
            line.decode(self.encoding)
        except UnicodeError as error:
            raise self._decoding_error(line_number, error) from None

    def error_at(self, line_number: int, problem: str) -> DataError:
        return DataError(f"{self._stream.name}, line {line_number}: {problem}")

    def too_long_error(self, line_number: int, what: str = "line") -> DataError:
        problem = f"the {what} is longer than max_record_bytes ({self.max_bytes:,}); raise that limit"
        return self.error_at(line_number, problem)

    def _decoding_error(self, line_number: int, error: UnicodeError) -> DataError:
        invalid = error.object[error.start : error.end] if isinstance(error, UnicodeDecodeError) else b""
        example = "'cp1252' (Windows)" if self.encoding == "utf-8" else "'utf-8' or 'latin-1'"
        problem = f"{invalid!r} is not valid {self.encoding}; pass the file's encoding, such as encoding={example}"
        return self.error_at(line_number, problem)

    def _detect_encoding(self, requested: str) -> str:
        """Return the file's encoding, and skip its byte-order mark. A mark overrides the `requested` encoding."""
        stream = self._stream
        for name, mark in _BYTE_ORDER_MARKS.items():
            if stream.starts_with(mark):
                stream.skip(len(mark))
                return name
        # Much of a zip archive decodes without an error, and all of it does in an encoding such as Latin-1.
        if stream.starts_with(_ZIP_SIGNATURE):
            raise self.error_at(1, "this is a zip archive or a spreadsheet, not text; unpack it, or export it as CSV")
        # ASCII text in UTF-16 or UTF-32 is also valid UTF-8. Without this check it would be delivered with NULs
        # between its letters, and no error. Two bytes are looked at first, so that a slow stream is not kept waiting.
        if requested == "auto" and b"\0" in stream.peek(2):
            for name, pattern in _WIDE_LATIN_TEXT.items():
                if pattern.fullmatch(stream.peek(8)):
                    raise self.error_at(1, f"this looks like {name} with no byte-order mark; pass encoding={name!r}")
        return _ENCODING_WITHOUT_BOM.get(requested, requested)

    def _decode_block(self, raw: bytes) -> Records:
        # If the whole block is within the limit, so is each of its lines.
        if 0 < len(raw) <= self.max_bytes:
            try:
                return self._split_bytes(raw) if self.encoding == "bytes" else self._decode_at_once(raw)
            except UnicodeError:
                pass
        numbered = enumerate(self.split(raw), self.line_number)
        return as_run([self._decode_line(self._strip_end(line), number) for number, line in numbered])

    def _split_bytes(self, raw: bytes) -> Records:
        if b"\r" not in raw:
            return LazyLines(raw, count_lf(raw))
        if self._cr_ends_line:
            return raw.splitlines()
        return LazyLines(raw.replace(b"\r\n", b"\n"), count_lf(raw))

    def _decode_at_once(self, raw: bytes) -> Records:
        text = raw.decode(self.encoding)
        if "\r" in text:
            text = text.replace("\r\n", "\n")
            if self._cr_ends_line:
                text = text.replace("\r", "\n")
        elif self.encoding == "utf-8":
            # In UTF-8 the byte of LF is never part of another character, and counting bytes is faster.
            return LazyLines(text, count_lf(raw))
        return LazyLines(text, text.count("\n")) if text else []

    def _decode_line(self, line: bytes, line_number: int) -> str | bytes | Failure:
        if len(line) > self.max_bytes:
            return Failure(self.too_long_error(line_number))
        try:
            return line if self.encoding == "bytes" else line.decode(self.encoding)
        except UnicodeError as error:
            return Failure(self._decoding_error(line_number, error))

    def _strip_end(self, line: bytes) -> bytes:
        if len(line) % self._unit != 0:  # the file ends inside a code unit
            return line
        if not self._cr_ends_line and not line.endswith(self._lf):
            return line
        return line.removesuffix(self._lf).removesuffix(self._cr)

    def _remove_prefix(self, pending: bytearray, length: int) -> bytes:
        """Remove the first `length` bytes from `pending`, count them as read, and return them."""
        with memoryview(pending) as view:
            raw = bytes(view[:length])
        del pending[:length]
        self.offset += length
        return raw

    def _end_of_last_line(self, data: bytes | bytearray, start: int) -> int:
        """The index after the last line end in `data[start:]`, or 0. A final CR does not count, as an LF may follow."""
        stop = len(data) - len(data) % self._unit
        last = self._rfind_aligned(data, self._lf, start, stop)
        if self._cr_ends_line:
            last_cr = self._rfind_aligned(data, self._cr, max(start, last), max(0, stop - self._unit))
            last = max(last, last_cr)
        return 0 if last < 0 else last + self._unit

    def _rfind_aligned(self, data: bytes | bytearray, character: bytes, start: int, stop: int) -> int:
        """Like `bytes.rfind`, but only a match at the start of a code unit counts."""
        while True:
            index = data.rfind(character, start, stop)
            if index < 0 or index % self._unit == 0:
                return index
            stop = index + self._unit - 1


class BlockPacer:
    """Chooses how much of a stream to read at a time, for a format that has a fast parser and a careful one.

    Long blocks save trips to a thread, but the careful parser would hold the GIL too long for them. So reads are short
    until the format lengthens them, and again after the fast parser refuses a block. The fast parser then rests, twice
    as long each time, so that it costs little in a file that it keeps refusing. A pacer belongs to one read of a file.

    Attributes:
        short_bytes: The size of a block for the careful parser.
    """

    def __init__(self, stream: ByteReader, format: Format, short_bytes: int, max_record_bytes: int) -> None:
        if stream.block_bytes < format.block_bytes:  # other files are open too
            short_bytes //= format.parallel_divisor
        self.short_bytes = min(short_bytes, stream.block_bytes)
        # A block that is within the limit needs no check of its lines. It also has the rest of the read before it.
        self._long_bytes = min(stream.block_bytes, max_record_bytes // 2)
        self._stream = stream
        self._blocks_to_rest = 0
        self._next_rest = 1
        stream.block_bytes = self.short_bytes

    def should_try(self) -> bool:
        """Whether to give the next block to the fast parser. Ask once for each block."""
        if self._blocks_to_rest == 0:
            return True
        self._blocks_to_rest -= 1
        return False

    def lengthen(self, wanted_bytes: int) -> None:
        """Read this much at a time, as far as the stream's share of memory allows, and no less than a short block."""
        self._stream.block_bytes = max(self.short_bytes, min(wanted_bytes, self._long_bytes))

    def lengthen_to_at_least(self, wanted_bytes: int) -> None:
        self.lengthen(max(wanted_bytes, self._stream.block_bytes))

    def accepted(self) -> None:
        self._next_rest = max(1, self._next_rest // 2)

    def refused(self) -> None:
        self._stream.block_bytes = self.short_bytes
        self._blocks_to_rest = self._next_rest - 1
        self._next_rest = min(2 * self._next_rest, _MAX_BLOCKS_BETWEEN_TRIES)


def count_lf(raw: bytes) -> int:
    if len(raw) < _MIN_BYTES_FOR_NUMPY:
        return raw.count(b"\n")
    return int(np.count_nonzero(np.frombuffer(raw, np.uint8) == ord("\n")))
