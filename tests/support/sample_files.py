"""Sample files in every format, and helpers that read a dataset and keep its errors as values."""

import bz2
import contextlib
import csv
import gzip
import io
import json
import lzma
import random
import struct
import sys
import tarfile
import tracemalloc
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import google_crc32c
import pyarrow
import pyarrow.parquet

import asyncpipe as ap

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESS = {
    "gzip": lambda data: gzip.compress(data, mtime=0),
    "zlib": zlib.compress,
    "zstd": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
    "bzip2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
}


def drain(iterator) -> list[Any]:
    """The elements, with each error in the position of the element that failed."""
    found = []
    while len(found) < 1_000_000:
        try:
            found.append(next(iterator))
        except StopIteration:
            return found
        except (ap.DataError, OSError) as error:
            found.append(error.with_traceback(None))
    raise AssertionError("it does not end")


def outcomes(dataset, state=None) -> list[Any]:
    """The elements and errors of one pass, from `state` if it is given."""
    with dataset.open(state=state, epoch=None if state else 0) as iterator:
        return drain(iterator)


def with_error_messages(found: list[Any]) -> list[Any]:
    """`found` with each error replaced by its class name and message, so that two passes can be compared."""
    return [f"{type(item).__name__}: {item}" if isinstance(item, Exception) else item for item in found]


def with_error_types(found: list[Any]) -> list[Any]:
    """`found` with each error replaced by its class."""
    return [type(item) if isinstance(item, Exception) else item for item in found]


def state_after(dataset, count: int) -> bytes:
    """The state after `count` elements or errors."""
    with dataset.open() as iterator:
        for _ in range(count):
            try:
                next(iterator)
            except (ap.DataError, OSError):
                continue
        return iterator.save()


@contextlib.contextmanager
def peak_memory():
    """Gives a function that tells, after the block, the most bytes that Python had allocated in it at once."""
    peaks = []
    tracemalloc.start()
    try:
        yield peaks.pop
        peaks.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


def tfrecords(records) -> bytes:
    """A TFRecord file, written without the package's own writer."""

    def checksum(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)

    lengths = [struct.pack("<Q", len(record)) for record in records]
    return b"".join(n + checksum(n) + record + checksum(record) for n, record in zip(lengths, records, strict=True))


def tar(members, format=tarfile.USTAR_FORMAT) -> bytes:
    """An archive of `members`: pairs of a name or a `TarInfo`, and the data."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for name, data in members:
            info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def parquet(rows, **options) -> bytes:
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer, **options)
    return buffer.getvalue()


class Sample(NamedTuple):
    """A reader, the bytes of a file, and the records that the reader must find in them."""

    read: Callable[..., Any]
    data: bytes
    records: list[Any]


def sample(kind: str, count: int, seed: int = 0) -> Sample:
    """A file with `count` random records. `kind` is one of `KINDS`."""
    rng = random.Random(seed)
    words = ["".join(rng.choices('ab é猫𝄞,;"', k=rng.randrange(1, 30))) + str(at) for at in range(count)]
    rows = [{"id": at, "word": word} for at, word in enumerate(words)]
    blobs = [rng.randbytes(rng.randrange(60)) for _ in words]
    if kind == "text":
        return Sample(ap.read_text, "".join(word + rng.choice(["\n", "\r\n", "\r"]) for word in words).encode(), words)
    if kind == "utf-16":
        return Sample(ap.read_text, "\r\n".join(words).encode("utf-16"), words)
    if kind == "jsonl":
        return Sample(ap.read_jsonl, "".join(json.dumps(row) + "\n" * rng.randint(1, 2) for row in rows).encode(), rows)
    if kind == "csv":
        rows = [{**row, "word": row["word"].replace("b", "\r\n")} for row in rows]
        text = io.StringIO()
        csv.writer(text).writerows([("id", "word"), *(row.values() for row in rows)])
        return Sample(
            lambda *args, **more: ap.read_csv(*args, types={"id": int}, **more), text.getvalue().encode(), rows
        )
    if kind == "tfrecord":
        return Sample(ap.read_tfrecord, tfrecords(blobs), blobs)
    if kind == "fixed":
        blobs = [rng.randbytes(7) for _ in words]
        return Sample(
            lambda *args, **more: ap.read_fixed_length(*args, 7, header_bytes=4, footer_bytes=3, **more),
            b"head" + b"".join(blobs) + b"end",
            blobs,
        )
    if kind == "tar":
        samples = [{"__key__": f"a/{at}", "bin": blob, "cls": b"%d" % at} for at, blob in enumerate(blobs)]
        members = [(f"{item['__key__']}.{field}", item[field]) for item in samples for field in ("bin", "cls")]
        return Sample(ap.read_tar, tar(members), samples)
    assert kind == "parquet"
    return Sample(ap.read_parquet, parquet(rows, row_group_size=count // 3 + 1, write_page_checksum=True), rows)


# The kinds that are read from front to back, and so may be compressed.
STREAMED = ["text", "utf-16", "jsonl", "csv", "tfrecord", "fixed", "tar"]
KINDS = [*STREAMED, "parquet"]
