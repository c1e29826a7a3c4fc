"""Files cut and corrupted at random."""

import random

import pytest

import asyncpipe as ap
from tests.support.sample_files import COMPRESS, KINDS, STREAMED, outcomes, sample, told

ROUNDS = 25


def corrupted(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    if rng.random() < 0.6:
        data[at] ^= 1 << rng.randrange(8)
    else:
        data[at : at + rng.randrange(9)] = rng.randbytes(rng.randrange(9))
    return bytes(data)


def split(found):
    errors = [item for item in found if isinstance(item, Exception)]
    assert all(isinstance(error, ap.DataError) for error in errors)
    return [item for item in found if not isinstance(item, Exception)], errors


@pytest.mark.parametrize("kind", STREAMED)
def test_damage_falls_in_one_place_however_the_reads_fall(write, trickle, kind):
    rng = random.Random(kind)
    read, data, _ = sample(kind, 12)
    for _ in range(ROUNDS):
        pack = rng.choice([bytes, bytes, bytes, bytes, *COMPRESS.values()])
        damaged = corrupted(pack(data), rng) if rng.random() < 0.6 else pack(corrupted(data, rng))
        dataset = read(write(damaged), max_record_bytes=rng.choice([40, 1 << 20]))
        trickle(1 << 20)
        whole = outcomes(dataset)
        split(whole)
        trickle(rng.choice([3, 50, 700]))
        assert [type(item) if isinstance(item, Exception) else item for item in outcomes(dataset)] == [
            type(item) if isinstance(item, Exception) else item for item in whole
        ], told(whole)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_file_gives_its_first_records_and_an_error(write, kind):
    rng = random.Random(kind)
    read, data, records = sample(kind, 20)
    for _ in range(ROUNDS):
        packed = data if kind == "parquet" else rng.choice(list(COMPRESS.values()))(data)
        found = outcomes(read(write(packed[: rng.randrange(12, len(packed))])))
        good, errors = split(found)
        assert good == records[: len(good)]
        assert errors == found[-1:] != []


@pytest.mark.parametrize("compression", [None, *COMPRESS])
def test_no_wrong_record_passes_the_tfrecord_checksums(write, compression):
    rng = random.Random(compression or 0)
    read, data, records = sample("tfrecord", 20)
    for _ in range(ROUNDS):
        good, errors = split(outcomes(read(write(corrupted(COMPRESS.get(compression, bytes)(data), rng)))))
        remaining = iter(records)
        assert all(record in remaining for record in good)
        assert errors or good == records


@pytest.mark.parametrize("compression", COMPRESS)
def test_corruption_under_a_compressors_checksum_is_never_silent(write, compression):
    rng = random.Random(compression)
    read, data, records = sample("text", 40)
    packed = COMPRESS[compression](data)
    for _ in range(ROUNDS):
        good, errors = split(outcomes(read(write(corrupted(packed, rng)), compression=compression)))
        assert errors or good == records


def test_a_cut_tar_gives_whole_samples_only(write):
    read, data, records = sample("tar", 3)
    for length in range(256, 3 * 2048 + 512, 256):
        good, errors = split(outcomes(read(write(data[:length]))))
        assert good == records[: len(good)]
        assert len(errors) == 1


def test_corrupted_parquet_raises_only_data_errors(write):
    rng = random.Random(0)
    read, data, records = sample("parquet", 60)
    results = [split(outcomes(read(write(corrupted(data, rng))))) for _ in range(4 * ROUNDS)]
    assert sum(bool(errors) for _, errors in results) > ROUNDS
    # Its footer has no checksum, so a name may change; the pages that hold the values have one.
    words = {record["word"] for record in records}
    assert all(row.get("word", records[0]["word"]) in words for good, _ in results for row in good)
