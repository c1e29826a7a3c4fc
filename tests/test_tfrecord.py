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
from asyncpipe._elements.collate import collate
from asyncpipe._formats.tf_example_batch import parse_usual_examples
from asyncpipe.tfrecord import (
    Writer,
    _parse_one_by_one,
    encode_example,
    parse_example,
    parse_examples,
    parse_sequence_example,
)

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
    """A length-delimited protobuf field."""
    return bytes([number << 3 | 2]) + varint(len(data)) + data


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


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


def exactly(value):
    """A batch in a form that compares the order of keys, types, dtypes, shapes and bits."""
    if isinstance(value, dict):
        return [(name, exactly(feature)) for name, feature in value.items()]
    if isinstance(value, list):
        return [exactly(item) for item in value]
    if isinstance(value, np.ndarray):
        assert value.flags.writeable and value.flags.c_contiguous
        return value.dtype, value.shape, value.tobytes()
    assert type(value) is bytes
    return value


def batched(records):
    [batch] = ap.from_items(records).map(parse_example).batch(len(records))
    return batch


def example(*entries):
    """An Example with these pairs of a name and a Feature's bytes, in this order."""
    return field(1, b"".join(field(1, field(1, name) + field(2, feature)) for name, feature in entries))


def int_list(*values):
    return field(3, field(1, b"".join(varint(value % 2**64) for value in values)) if values else b"")


# Names that differ only in their length, in a zero byte or near their end.
NAMES = ["", "\0", "a", "a\0", "ab", "abc", "abcd", "é", "image/class/label", "image/class/lapel", "x" * 126, "x" * 127]


def random_feature(rng, kind, count, bits):
    if count == 0 and rng.random() < 0.3:
        return b""  # no kind
    if kind == "bytes":
        return field(1, b"".join(field(1, rng.randbytes(rng.choice([0, 3, 200]))) for _ in range(count)))
    if kind == "float":
        return field(2, field(1, rng.randbytes(4 * count)) if count else b"")
    return int_list(*(rng.getrandbits(rng.randint(1, bits)) for _ in range(count)))


def random_records(rng):
    """Examples with the same features, as protobuf's writers may encode them."""
    bits = rng.choice([7, 8, 15, 29, 57, 64, 64])
    counts = rng.choice([[[1]], [[3]], [[0], [1], [40], [0, 1], [1, 2, 3], [0, 40]]])
    names = rng.sample(NAMES, rng.randint(1, 6))
    features = [(name.encode(), rng.choice(["int", "int", "float", "bytes"]), rng.choice(counts)) for name in names]
    is_shuffled = rng.random() < 0.7
    records = []
    for _ in range(rng.choice([1, 2, 7])):
        if is_shuffled:
            rng.shuffle(features)
        records.append(example(*((name, random_feature(rng, kind, rng.choice(n), bits)) for name, kind, n in features)))
    return records


def test_usual_batches_are_parsed_in_step_and_as_single_records_are():
    rng = random.Random(0)
    for _ in range(300):
        records = random_records(rng)
        found = parse_usual_examples(records)
        assert found is not None
        assert exactly(found) == exactly(_parse_one_by_one(records))
        with contextlib.suppress(ValueError):  # `batch` refuses lengths that vary.
            assert exactly(found) == exactly(collate([parse_example(record) for record in records]))


def test_a_damaged_batch_is_parsed_in_step_only_to_the_same_result():
    rng = random.Random(1)
    accepted = 0
    for _ in range(250):
        records = random_records(rng)
        for _ in range(6):
            index = rng.randrange(len(records))
            damaged = bytearray(records[index])
            at = rng.randrange(rng.choice([min(16, len(damaged)), len(damaged)]))
            damaged[at] = rng.choice([0, 0x0A, 0x12, 0x1A, 0xFF, damaged[at] ^ 1, damaged[at] ^ 0x80])
            changed = [*records[:index], bytes(damaged), *records[index + 1 :]]
            if (found := parse_usual_examples(changed)) is not None:
                accepted += 1
                assert exactly(found) == exactly(_parse_one_by_one(changed))
    assert 150 < accepted < 1200


@pytest.mark.parametrize("name", [name for name in EXPECTED if EXPECTED[name]["kind"] == "example"])
def test_batches_of_what_tensorflow_wrote(name):
    for record in ap.read_tfrecord(RECORDS / name).take(12):
        assert exactly(parse_examples([record] * 3)) == exactly(batched([record] * 3))


def test_a_batch_of_each_kind_of_feature():
    images = [bytes([n]) * 3_000_000 for n in range(2)]
    first = {"id": -1, "image": images[0], "tags": [], "tokens": [300, 2**63 - 1], "x": [0.5, 1.5]}
    second = {"id": 7, "image": images[1], "tags": ["a", "b"], "tokens": [], "x": [2.5, 3.5]}
    records = [encode_example(first), encode_example(second)]
    expected = {
        "id": np.array([[-1], [7]]),
        "image": [[images[0]], [images[1]]],
        "tags": [[], [b"a", b"b"]],
        "tokens": [np.array([300, 2**63 - 1]), np.array([], np.int64)],
        "x": np.array([[0.5, 1.5], [2.5, 3.5]], np.float32),
    }
    found = parse_usual_examples(records)
    assert exactly(found) == exactly(expected)
    assert all(array.flags.owndata for array in [found["id"], found["x"], *found["tokens"]])
    assert exactly(parse_examples((bytearray(records[0]), memoryview(records[1])))) == exactly(expected)


@pytest.mark.parametrize(
    "record",
    [
        example((b"a", int_list(1)), (b"b", int_list(2))) + b"\x78\x05",
        example((b"a", int_list(1))) + example((b"b", int_list(2))),
        example((b"a", int_list(9)), (b"b", int_list(2)), (b"a", int_list(1))),
        example((b"a", field(3, b"\x08\x01")), (b"b", int_list(2))),
        example((b"a", int_list() + int_list(1)), (b"b", int_list(2))),
        example((b"a", field(2, field(1, bytes(4)))), (b"b", int_list(2))),
        example((b"a", field(1, field(1, b"text"))), (b"b", int_list(2))),
        field(1, b"".join(field(1, field(2, int_list(1)) + field(1, name)) for name in (b"a", b"b"))),
    ],
    ids=["unknown field", "merged", "repeated name", "unpacked", "two lists", "floats", "bytes", "value first"],
)
def test_an_unusual_record_gives_what_batch_gives(record):
    usual = example((b"b", int_list(3)), (b"a", int_list(4)))
    for records in ([record, usual], [usual, record], [record, record]):
        assert exactly(parse_examples(records)) == exactly(batched(records))


@pytest.mark.parametrize("features", [{}, {"x" * 128: 1}, {"x" * 300: 1}, {"x": []}])
def test_no_features_long_names_and_no_kind(features):
    records = [encode_example(features)] * 2
    assert exactly(parse_examples(records)) == exactly(batched(records))


def test_no_records_give_no_features():
    assert parse_examples([]) == {}


@pytest.mark.parametrize(
    ("other", "problem"),
    [
        ({"a": 1}, "'b' is in record 0 of the list and not in record 2"),
        ({"a": 1, "c": 1}, "'b' is in record 0 of the list and not in record 2"),
        ({"a": 1, "b": 1, "c": 1}, "'c' is in record 2 of the list and not in record 0"),
    ],
)
def test_records_with_different_features_are_refused(other, problem):
    with pytest.raises(ValueError, match=problem):
        parse_examples([encode_example(features) for features in ({"a": 1, "b": 2}, {"a": 3, "b": 4}, other)])


@pytest.mark.parametrize(
    "record",
    [
        example((b"a", int_list(1)))[:-1],
        example((b"\xff", int_list(1))),
        example((b"a", field(3, field(1, b"\x01\x80")))),
        example((b"a", field(3, field(1, b"\x80" * 10 + b"\x01")))),
        example((b"a", field(2, field(1, bytes(5))))),
        example((b"a", field(1, b"\x0a\x05abc"))),
        b"\x0a" + b"\xff" * 20,
    ],
)
def test_a_malformed_record_is_named_by_its_index(record):
    good = example((b"a", int_list(1)))
    for records, index in (([good, record, good], 1), ([record, record], 0)):
        with pytest.raises(ap.DataError, match=f"record {index} of the list is not a tf.train.Example"):
            parse_examples(records)


@pytest.mark.parametrize(
    ("records", "problem"),
    [(b"", "parse_example"), (None, "not NoneType"), ({}, "not dict"), ([b"", "text"], "record 1 .* not str")],
)
def test_what_is_no_list_of_bytes_is_refused(records, problem):
    with pytest.raises(TypeError, match=problem):
        parse_examples(records)
