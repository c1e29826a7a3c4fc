"""The framing of TFRecord files. tests/test_tfrecord.py covers the writer and Examples."""

import pytest

import asyncpipe as ap
from tests.support.sample_files import COMPRESS, outcomes, tfrecords, with_error_types


def flipped(data, at):
    """`data` with one bit changed. In these tests a record takes 18 bytes: 12 of header, 2 of payload, 4 of footer."""
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def test_a_damaged_payload_is_one_error(write):
    path = write(flipped(tfrecords([b"aa", b"bb", b"cc"]), 18 + 12))
    found = outcomes(ap.read_tfrecord(path))
    assert with_error_types(found) == [b"aa", ap.DataError, b"cc"]
    assert f"{path}, byte 18: " in str(found[1])


def test_damaged_payloads_among_many_lengths_are_named_by_their_offsets(write):
    records = [bytes([n % 256]) * (n % 50) for n in range(5000)]
    data = tfrecords(records)
    offsets = {index: len(tfrecords(records[:index])) for index in (0, 7, 8, 2047, 2048, 4999)}
    for offset in offsets.values():
        data = flipped(data, offset + 12)
    found = outcomes(ap.read_tfrecord(write(data)))
    assert with_error_types(found) == [ap.DataError if n in offsets else record for n, record in enumerate(records)]
    assert all(f"byte {offset}: " in str(found[index]) for index, offset in offsets.items())


@pytest.mark.parametrize("damage", [lambda data: flipped(data, 18), lambda data: data[:20], lambda data: data[:35]])
def test_broken_framing_ends_that_file_only(write, damage):
    paths = [write(damage(tfrecords([b"aa", b"bb", b"cc"]))), write(tfrecords([b"dd"]))]
    found = outcomes(ap.read_tfrecord(paths))
    assert with_error_types(found) == [b"aa", ap.DataError, b"dd"]
    assert f"{paths[0]}, byte 18: " in str(found[1])


@pytest.mark.parametrize("length", [0x088B1F, 0x9C78, 0x0178])
def test_a_length_that_looks_like_a_compression_signature(write, length):
    assert list(ap.read_tfrecord(write(tfrecords([bytes(length)])))) == [bytes(length)]


@pytest.mark.parametrize("compress", [bytes, COMPRESS["gzip"]])
def test_long_records_are_refused_one_by_one(write, compress):
    records = ap.read_tfrecord(write(compress(tfrecords([b"1234", b"12345", b"1"]))), max_record_bytes=4)
    assert with_error_types(outcomes(records)) == [b"1234", ap.DataError, b"1"]


@pytest.mark.parametrize("compress", [bytes, COMPRESS["gzip"]])
def test_a_huge_length_is_one_error_that_names_the_limit(write, compress):
    # A payload is followed by its checksum, so a length as a payload has the same bytes as a valid header.
    huge_header = tfrecords([(1 << 40).to_bytes(8, "little")])[12:]
    found = outcomes(ap.read_tfrecord(write(compress(tfrecords([b"a"]) + huge_header + b"little"))))
    assert with_error_types(found) == [b"a", ap.DataError]
    assert "max_record_bytes" in str(found[1])
