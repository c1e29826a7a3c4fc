"""Files that are truncated or corrupted at random, with fixed seeds."""

import random

import pytest

import asyncpipe as ap
from tests.support.sample_files import (
    COMPRESS,
    KINDS,
    STREAMED,
    outcomes,
    sample,
    with_error_messages,
    with_error_types,
)

ROUNDS = 25


def corrupted(data, rng):
    """`data` with one bit flipped, or with a few bytes replaced by a different number of bytes."""
    data = bytearray(data)
    at = rng.randrange(len(data))
    if rng.random() < 0.6:
        data[at] ^= 1 << rng.randrange(8)
    else:
        data[at : at + rng.randrange(9)] = rng.randbytes(rng.randrange(9))
    return bytes(data)


def records_and_errors(found):
    """The records and the errors among `found`. Every error must be a `DataError`."""
    errors = [item for item in found if isinstance(item, Exception)]
    assert all(isinstance(error, ap.DataError) for error in errors)
    return [item for item in found if not isinstance(item, Exception)], errors


@pytest.mark.parametrize("kind", STREAMED)
def test_the_position_of_an_error_does_not_depend_on_the_sizes_of_reads(write, trickle, kind):
    rng = random.Random(kind)
    read, data, _ = sample(kind, 12)
    for _ in range(ROUNDS):
        compress = rng.choice([bytes, bytes, bytes, bytes, *COMPRESS.values()])
        damaged = corrupted(compress(data), rng) if rng.random() < 0.6 else compress(corrupted(data, rng))
        dataset = read(write(damaged), max_record_bytes=rng.choice([40, 1 << 20]))
        trickle(1 << 20)
        whole = outcomes(dataset)
        records_and_errors(whole)
        trickle(rng.choice([3, 50, 700]))
        assert with_error_types(outcomes(dataset)) == with_error_types(whole), with_error_messages(whole)


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_file_gives_its_first_records_and_an_error(write, kind):
    rng = random.Random(kind)
    read, data, records = sample(kind, 20)
    for _ in range(ROUNDS):
        packed = data if kind == "parquet" else rng.choice(list(COMPRESS.values()))(data)
        found = outcomes(read(write(packed[: rng.randrange(12, len(packed))])))
        good, errors = records_and_errors(found)
        assert good == records[: len(good)]
        assert len(errors) == 1
        assert errors == found[-1:]


@pytest.mark.parametrize("compression", [None, *COMPRESS])
def test_no_wrong_record_passes_the_tfrecord_checksums(write, compression):
    rng = random.Random(compression or 0)
    read, data, records = sample("tfrecord", 20)
    for _ in range(ROUNDS):
        good, errors = records_and_errors(outcomes(read(write(corrupted(COMPRESS.get(compression, bytes)(data), rng)))))
        remaining = iter(records)
        assert all(record in remaining for record in good)
        assert errors or good == records


@pytest.mark.parametrize("compression", COMPRESS)
def test_corruption_under_a_compressors_checksum_is_never_silent(write, compression):
    rng = random.Random(compression)
    read, data, records = sample("text", 40)
    packed = COMPRESS[compression](data)
    for _ in range(ROUNDS):
        good, errors = records_and_errors(outcomes(read(write(corrupted(packed, rng)), compression=compression)))
        assert errors or good == records


def test_a_truncated_tar_gives_whole_samples_only(write):
    read, data, records = sample("tar", 3)
    for length in range(256, 3 * 2048 + 512, 256):
        good, errors = records_and_errors(outcomes(read(write(data[:length]))))
        assert good == records[: len(good)]
        assert len(errors) == 1


def test_corrupted_parquet_raises_only_data_errors(write):
    rng = random.Random(0)
    read, data, records = sample("parquet", 60)
    results = [records_and_errors(outcomes(read(write(corrupted(data, rng))))) for _ in range(4 * ROUNDS)]
    assert sum(bool(errors) for _, errors in results) > ROUNDS
    # Its footer has no checksum, so a name may change; the pages that hold the values have one.
    words = {record["word"] for record in records}
    assert all(row.get("word", records[0]["word"]) in words for good, _ in results for row in good)


@pytest.mark.parametrize("read", [ap.read_tar, ap.read_tfrecord, ap.read_parquet])
def test_a_file_of_another_format(write, read):
    path = write("some text\n" * 200)
    (error,) = outcomes(read(path))
    assert isinstance(error, ap.DataError)
    assert str(path) in str(error)
