"""`asyncpipe.tfrecord`, checked against files that TensorFlow wrote."""

import base64
import contextlib
import gzip
import hashlib
import json
import random
import zlib
from pathlib import Path

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.tfrecord import Writer, encode_example, parse_example, parse_sequence_example

RECORDS = Path(__file__).parent / "file_formats" / "records"
EXPECTED = json.loads((RECORDS / "expected.json").read_text(encoding="utf-8"))


def comparable_parsed(feature):
    """A parsed feature in a form that compares exactly, NaNs included."""
    if isinstance(feature, list):
        return [base64.b64encode(item).decode() for item in feature]
    assert feature.flags.writeable
    return {f"{'int64' if feature.dtype == np.int64 else 'float'}_list": feature.tobytes()}


def comparable_expected(recorded):
    """A feature of expected.json in the same form."""
    for kind, dtype in (("int64_list", np.int64), ("float_list", np.float32)):
        if kind in recorded:
            return {kind: np.array(recorded[kind], dtype).tobytes()}
    return recorded.get("bytes_list", [])


def assert_same(features, recorded):
    assert {name: comparable_parsed(feature) for name, feature in features.items()} == {
        name: comparable_expected(feature) for name, feature in recorded.items()
    }


@pytest.mark.parametrize("name", EXPECTED)
def test_what_tensorflow_wrote(name):
    kind = EXPECTED[name]["kind"]
    expected = EXPECTED[name]["records"]
    records = list(ap.read_tfrecord(RECORDS / name))
    assert records == list(ap.read_tfrecord(RECORDS / name, compression=EXPECTED[name]["compression"]))
    assert [hashlib.sha256(record).hexdigest() for record in records] == [entry["sha256"] for entry in expected]
    for record, entry in zip(records, expected, strict=True):
        if kind == "example":
            assert_same(parse_example(record), entry["features"])
            assert_same(parse_example(encode_example(parse_example(record))), entry["features"])
        elif kind == "sequence_example":
            context, lists = parse_sequence_example(record)
            assert_same(context, entry["context"])
            assert lists.keys() == entry["feature_lists"].keys()
            for key, features in lists.items():
                assert_same(dict(enumerate(features)), dict(enumerate(entry["feature_lists"][key])))


@pytest.mark.parametrize(
    ("compression", "unpack"), [(None, bytes), ("gzip", gzip.decompress), ("ZLIB", zlib.decompress)]
)
def test_the_writer_writes_tensorflows_bytes(tmp_path, compression, unpack):
    with Writer(tmp_path / "out", compression=compression) as writer:
        for record in ap.read_tfrecord(RECORDS / "plain.tfrecord"):
            writer.write(record)
    assert unpack((tmp_path / "out").read_bytes()) == (RECORDS / "plain.tfrecord").read_bytes()


@pytest.mark.parametrize("compression", ["zstd", "bzip2", "xz"])
def test_other_compressions(tmp_path, compression):
    with Writer(tmp_path / "out", compression=compression) as writer:
        writer.write(memoryview(b"abc"))
    assert list(ap.read_tfrecord(tmp_path / "out", compression=compression)) == [b"abc"]


def test_the_writer_refuses_mistakes(tmp_path):
    with pytest.raises(ValueError, match="compression"):
        Writer(tmp_path / "out", compression="auto")
    with Writer(tmp_path / "out") as writer, pytest.raises(TypeError, match="encode_example"):
        writer.write({"a": 1})
    writer.close()
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"")


@pytest.mark.parametrize("count", [1, 5, 47, 48, 1000])
def test_integers_of_every_width(count):
    rng = random.Random(count)
    values = [
        rng.choice([0, 127, 128, -1, 2**63 - 1, -(2**63), rng.getrandbits(rng.randrange(64))]) for _ in range(count)
    ]
    assert parse_example(encode_example({"x": values}))["x"].tolist() == values


def test_what_may_be_encoded():
    given = {
        "s": "é",
        "ss": np.array(["a", "b"]),
        "t": True,
        "m": [1, 2.5],
        "e": [],
        "f": np.zeros(0),
        "n": np.int8(-3),
    }
    parsed = parse_example(encode_example(given))
    assert {name: (list(value), getattr(value, "dtype", list)) for name, value in parsed.items()} == {
        "s": (["é".encode()], list),
        "ss": ([b"a", b"b"], list),
        "t": ([1], np.int64),
        "m": ([1, 2.5], np.float32),
        "e": ([], list),
        "f": ([], np.float32),
        "n": ([-3], np.int64),
    }


@pytest.mark.parametrize("value", [None, 2**63, [-1, 2**63], 2**70, [1, "a"], [[1], [2, 3]], {"a": 1}, 1j])
def test_a_value_that_cannot_be_encoded_names_its_feature(value):
    with pytest.raises((TypeError, ValueError), match="'bad'"):
        encode_example({"bad": value})


def field(number, data):
    """A length-delimited protobuf field of fewer than 128 bytes."""
    return bytes([number << 3 | 2, len(data)]) + data


def test_unpacked_numbers_and_unknown_fields():
    def entry(name, feature):
        return field(1, field(2, feature) + field(1, name))

    ints = field(3, b"\x08\x01" + field(1, b"\x02\x03") + b"\x08\xac\x02")
    floats = field(2, b"\x0d" + np.float32(0.5).tobytes())
    parsed = parse_example(b"\x78\x05" + field(1, entry(b"i", ints)) + field(1, entry(b"f", ints + floats)))
    assert {name: value.tolist() for name, value in parsed.items()} == {"i": [1, 2, 3, 300], "f": [0.5]}


def test_a_damaged_example_raises_only_data_errors():
    record = encode_example({"a": list(range(-3, 200, 7)), "b": [0.5], "c": [b"xyz"]})
    for length in range(1, len(record)):
        with pytest.raises(ap.DataError, match="not a tf.train.Example"):
            parse_example(record[:length])
    rng = random.Random(0)
    for _ in range(3000):
        damaged = bytearray(record)
        damaged[rng.randrange(len(record))] = rng.randrange(256)
        with contextlib.suppress(ap.DataError):
            assert all(isinstance(value, list | np.ndarray) for value in parse_example(damaged).values())
