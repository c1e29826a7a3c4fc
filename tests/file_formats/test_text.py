"""Lines of text: encodings, line ends, and lines that are too long or cannot be decoded."""

import codecs
import os
import threading

import pytest

import asyncpipe as ap
from tests.support.sample_files import (
    outcomes,
    state_after,
    with_error_types,
)

# Characters at which `str.splitlines` would split, and some whose UTF-16 bytes include those of CR and LF.
LINES = ["naïve 猫 𝄞", "", "a\u2028b\x0cc\x85d\x0be\x1cf", " \u0a0d\u0d0a\u0a00\u0100\u0a41 ", "last"]


BYTE_ORDER_MARKS = {
    "utf-8": codecs.BOM_UTF8,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
}


@pytest.mark.parametrize("max_read_bytes", [1, 1 << 20])
@pytest.mark.parametrize("encoding", BYTE_ORDER_MARKS)
def test_byte_order_marks_and_line_ends(write, trickle, encoding, max_read_bytes):
    trickle(max_read_bytes)
    for end in ("\n", "\r\n", "\r"):
        for last in ("", end):
            data = (end.join(LINES) + last).encode(encoding)
            assert list(ap.read_text(write(BYTE_ORDER_MARKS[encoding] + data))) == LINES
            assert list(ap.read_text(write(data), encoding=encoding)) == LINES


@pytest.mark.parametrize(
    ("data", "expected"), [(b"", []), (codecs.BOM_UTF8, []), (b"\n", [""]), (b"\r", [""]), (b"\n\r\r\n", ["", "", ""])]
)
def test_files_without_any_text(write, data, expected):
    assert list(ap.read_text(write(data))) == expected


def test_bytes_are_left_as_they_are(write):
    assert list(ap.read_text(write(b"\xff\x0b\r\n\x00\rz"), encoding="bytes")) == [b"\xff\x0b", b"\x00", b"z"]


@pytest.mark.parametrize("encoding", ["cp1252", "cp037"])
def test_named_encodings(write, encoding):
    assert list(ap.read_text(write("café\r\nthé\n".encode(encoding)), encoding=encoding)) == ["café", "thé"]


def test_an_undecodable_line_is_one_error_that_suggests_the_encoding(write):
    path = write("tea\ncafé\nmilk\n".encode("cp1252"))
    found = outcomes(ap.read_text(path))
    assert with_error_types(found) == ["tea", ap.DataError, "milk"]
    assert f"{path}, line 2" in str(found[1])
    assert "encoding='cp1252'" in str(found[1])
    assert f"element 1, from {path}" in found[1].__notes__[0]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_text_without_a_mark_is_not_misread(write, encoding):
    (error,) = outcomes(ap.read_text(write("one\ntwo\n".encode(encoding))))
    assert f"encoding={encoding!r}" in str(error)


@pytest.mark.parametrize("max_read_bytes", [1, 7, 1 << 20])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_long_lines_are_refused_one_by_one(write, trickle, encoding, max_read_bytes):
    trickle(max_read_bytes)
    limit = len(("x" * 5).encode(encoding))
    path = write(("12345\r\n123456\r\n" + "y" * 90 + "\rok\n" + "z" * 50).encode(encoding))
    found = outcomes(ap.read_text(path, encoding=encoding, max_record_bytes=limit))
    assert with_error_types(found) == ["12345", ap.DataError, ap.DataError, "ok", ap.DataError]
    assert "line 5: the line is longer than max_record_bytes" in str(found[-1])


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_line_is_delivered_as_soon_as_it_arrives(tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    seen = threading.Event()

    def feed():
        with open(path, "wb", buffering=0) as pipe:
            pipe.write(b"a\n")
            pipe.write(b"in time\n" if seen.wait(20) else b"too late\n")

    feeder = threading.Thread(target=feed)
    feeder.start()
    with ap.read_text(path).open() as lines:
        assert next(lines) == "a"
        seen.set()
        assert list(lines) == ["in time"]
    feeder.join()


def test_a_file_that_shrinks_is_not_a_short_read(write):
    path = write(("a line of text" * 100 + "\n") * 1000)
    with ap.read_text(path).with_options(max_run_length=1).open() as lines:
        next(lines)
        os.truncate(path, 300_000)
        with pytest.raises(ap.DataError, match="shrank"):
            list(lines)


@pytest.mark.parametrize("max_read_bytes", [1, 3, 1 << 20])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252", "bytes"])
def test_newline_keeps_a_stray_cr_in_its_line(write, trickle, encoding, max_read_bytes):
    trickle(max_read_bytes)
    lines = ["un\r deux", "\rtrois", "", "quatre\r", "x" * 50 + "\r" + "y", "fin\r"]
    text = f"un\r deux\n\rtrois\r\n\nquatre\r\r\n{lines[4]}\nfin\r"
    path = write(text.encode(encoding.replace("bytes", "ascii")))
    lines = [line.encode() for line in lines] if encoding == "bytes" else lines
    dataset = ap.read_text(path, encoding=encoding, newline="\n")
    assert list(dataset) == lines
    assert outcomes(dataset, state_after(dataset, 2)) == lines[2:]
    short = ap.read_text(path, encoding=encoding, newline="\n", max_record_bytes=40)
    assert with_error_types(outcomes(short)) == [*lines[:4], ap.DataError, lines[5]]


def test_newline_is_checked_and_belongs_to_a_state(write):
    path = write("a\rb\nc\n")
    with pytest.raises(ValueError, match="newline"):
        ap.read_text(path, newline="\r\n")
    with pytest.raises(ap.CheckpointError, match="newline"):
        ap.read_text(path, newline="\n").open(state=state_after(ap.read_text(path), 1))
