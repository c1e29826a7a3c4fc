"""TFRecord files and `tf.train.Example` records, without TensorFlow. `asyncpipe.read_tfrecord` reads the files.

>>> from asyncpipe import tfrecord
>>> with tfrecord.Writer(folder / "train.tfrecord") as writer:
...     writer.write(tfrecord.encode_example({"label": 7}))
>>> list(ap.read_tfrecord(folder / "train.tfrecord").map(tfrecord.parse_example))
[{'label': array([7])}]
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from asyncpipe import _checks as checks
from asyncpipe._elements.collate import stack
from asyncpipe._formats import tf_example
from asyncpipe._formats.tf_example_batch import parse_usual_examples
from asyncpipe._formats.tfrecord import frame_record
from asyncpipe._io.compression import COMPRESSIONS, normalize_compression
from asyncpipe._io.paths import is_url, redact
from asyncpipe.errors import DataError

__all__ = ["Writer", "encode_example", "parse_example", "parse_examples", "parse_sequence_example"]


def parse_example(record: bytes) -> dict[str, Any]:
    """The features of a `tf.train.Example`: each an `int64` array, a `float32` array or a list of `bytes`.

    A feature with no kind set is an empty list. A record that is no Example raises `DataError`.

    >>> parse_example(encode_example({"id": [1, 2], "name": "Ann", "score": 0.5}))
    {'id': array([1, 2]), 'name': [b'Ann'], 'score': array([0.5], dtype=float32)}
    """
    try:
        return tf_example.parse_features(_as_bytes(record))
    except tf_example.MalformedMessage as error:
        raise _malformed_error("Example", error) from None


def parse_examples(records: Iterable[bytes]) -> dict[str, Any]:
    """Many Examples as one batch. `batch(n).map(parse_examples)` is a much faster `map(parse_example).batch(n)`.

    Numbers come as an array with a row for each record, or as a list of arrays if their count varies. Bytes come as a
    list of lists. Every record must have the same features, as for `batch`, and no records give an empty dict. A record
    that is no Example raises a `DataError` with its index.

    >>> parse_examples([encode_example({"id": 1, "tokens": [5, 6]}), encode_example({"id": 2, "tokens": [7]})])
    {'id': array([[1],
           [2]]), 'tokens': [array([5, 6]), array([7])]}
    """
    records = _as_list_of_bytes(records)
    if not records:
        return {}
    return parse_usual_examples(records) or _parse_one_by_one(records)


def parse_sequence_example(record: bytes) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """The context and the feature lists of a `tf.train.SequenceExample`, with features as `parse_example` gives them.

    >>> parse_sequence_example(bytes.fromhex("12 10 0a0e 0a0178 1209 0a07 1a05 0a03 010203"))
    ({}, {'x': [array([1, 2, 3])]})
    """
    record = _as_bytes(record)
    try:
        return tf_example.parse_features(record), tf_example.parse_feature_lists(record)
    except tf_example.MalformedMessage as error:
        raise _malformed_error("SequenceExample", error) from None


def encode_example(features: Mapping[str, Any]) -> bytes:
    """A `tf.train.Example`; the inverse of `parse_example`.

    A feature is one value, a list or an array, which is flattened. Integers and bools are stored as `int64`, floats as
    `float32`, and `str` as UTF-8. An empty list has no kind; an empty array keeps its own.

    >>> parse_example(encode_example({"pixels": np.eye(2, dtype=np.uint8)}))
    {'pixels': array([1, 0, 0, 1])}
    """
    if not isinstance(features, Mapping):
        raise TypeError(f"features must be a dict from name to values, not {type(features).__name__}")
    return tf_example.encode_features(features)


class Writer:
    """Writes a local TFRecord file, which is complete once the writer is closed.

    Its methods block, and only one thread may use it at a time.

    `compression` is `None`, `"gzip"` or `"zlib"` for files that TensorFlow reads, or `"zstd"`, `"bzip2"` or `"xz"`.

    >>> with Writer(folder / "a.tfrecord.gz", compression="gzip") as writer:
    ...     writer.write(b"one")
    >>> list(ap.read_tfrecord(folder / "a.tfrecord.gz"))
    [b'one']
    """

    def __init__(self, path: str | os.PathLike[str], *, compression: str | None = None) -> None:
        compression = normalize_compression(compression, auto=False)
        path = checks.path("path", path)
        if is_url(path):
            raise ValueError(f"path must be local, not {redact(path)!r}; write the file, then upload it")
        self._compressor = COMPRESSIONS[compression].compressor() if compression else None
        self._file = open(os.path.expanduser(path), "wb")  # noqa: SIM115

    def write(self, record: bytes) -> None:
        """Append one record."""
        if self._file.closed:
            raise ValueError("the Writer is closed")
        if not isinstance(record, bytes | bytearray | memoryview):
            raise TypeError(f"record must be bytes, not {type(record).__name__}; encode_example makes them of a dict")
        data = frame_record(bytes(record))
        self._file.write(self._compressor.compress(data) if self._compressor else data)

    def close(self) -> None:
        """Finish the file. Closing again does nothing."""
        if not self._file.closed:
            with self._file:
                if self._compressor:
                    self._file.write(self._compressor.flush())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _parse_one_by_one(records: list[bytes]) -> dict[str, Any]:
    """The result of `parse_examples` for any records, however they are encoded."""
    examples = []
    for index, record in enumerate(records):
        try:
            examples.append(tf_example.parse_features(record))
        except tf_example.MalformedMessage as error:
            raise _malformed_error("Example", error, f"record {index} of the list") from None
    names = examples[0].keys()
    for index, example in enumerate(examples):
        if example.keys() != names:
            name = min(example.keys() ^ names)
            present, absent = (0, index) if name in names else (index, 0)
            raise ValueError(
                f"the feature {name!r} is in record {present} of the list and not in record {absent}; "
                "use map(parse_example), and give it a default or drop it before batch"
            )
    return {name: _stack_feature(name, [example[name] for example in examples]) for name in names}


def _stack_feature(name: str, column: list[Any]) -> Any:
    """What `batch` makes of one feature of each record, or a list of arrays where their lengths keep it from that."""
    has_bytes = any(values for values in column if isinstance(values, list))
    if has_bytes or len(set(map(len, column))) == 1:
        return stack(column, (name,))
    # Any list here is a feature with no kind, which is how `encode_example` writes an empty list.
    dtype = next(values.dtype for values in column if len(values))
    return [np.empty(0, dtype) if isinstance(values, list) else values for values in column]


def _as_bytes(record: object) -> bytes:
    if not isinstance(record, bytes | bytearray | memoryview):
        raise TypeError(
            f"record must be bytes, not {type(record).__name__}; "
            "parse single records, before batch, or a batch of Examples with parse_examples"
        )
    return bytes(record)


def _as_list_of_bytes(records: object) -> list[bytes]:
    if isinstance(records, bytes | bytearray | memoryview | str | Mapping) or not isinstance(records, Iterable):
        raise TypeError(
            f"records must be a list of bytes, not {type(records).__name__}; "
            "batch the records first, or parse single ones with parse_example"
        )
    items = list(records)
    if set(map(type, items)) == {bytes}:
        return items
    for index, item in enumerate(items):
        if not isinstance(item, bytes | bytearray | memoryview):
            raise TypeError(f"record {index} of the list must be bytes, not {type(item).__name__}")
    return list(map(bytes, items))


def _malformed_error(message_type: str, error: Exception, subject: str = "the record") -> DataError:
    return DataError(f"{subject} is not a tf.train.{message_type}: {error}; check what wrote the file")
