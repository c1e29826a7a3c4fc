"""Corpora of several files whose records say where they belong, for the tests of indexes and of many ranks."""

import json
import random

import asyncpipe as ap
from tests.support.sample_files import COMPRESS, parquet, tar, tfrecords

FORMATS = ["text", "jsonl", "tfrecord", "fixed", "tar", "parquet"]
# Each format; then compressed files: one member, many frames of whole records, and many members that end anywhere.
LAYOUTS = [
    *((format, None) for format in FORMATS),
    ("jsonl", "gzip"),
    ("tfrecord", "zstd frames"),
    ("tar", "gzip members"),
]


def layout_id(layout):
    return " ".join(filter(None, layout))


def in_members(data, compression, member_bytes):
    return b"".join(COMPRESS[compression](data[at : at + member_bytes]) for at in range(0, len(data), member_bytes))


def encode(format, numbers, width=100, compression=None):
    """A file with a record of about `width` bytes for each number. It compresses to about half."""
    lines = [f"{number:09} {random.Random(number).randbytes(width).hex()}"[:width] for number in numbers]
    if format == "text":
        data = "".join(f"{line}\n" for line in lines).encode()
    elif format == "jsonl":
        data = "".join(json.dumps({"text": line}) + "\n" for line in lines).encode()
    elif format == "tfrecord":
        data = tfrecords([line.encode() for line in lines])
    elif format == "fixed":
        data = "".join(lines).encode()
    elif format == "tar":
        data = tar([(f"{line[:9]}.text", line.encode()) for line in lines])
    else:
        data = parquet([{"text": line} for line in lines], row_group_size=max(1, 40_000 // width))
    if compression is None:
        return data
    name, _, members = compression.partition(" ")
    if members == "frames":
        numbers = list(numbers)
        step = max(1, 40_000 // width)
        return b"".join(encode(format, numbers[at : at + step], width, name) for at in range(0, len(numbers), step))
    return in_members(data, name, 40_000 if members else len(data) + 1)


def reader(format, paths, width=100, **options):
    if format == "fixed":
        return ap.read_fixed_length(paths, width, **options)
    return getattr(ap, f"read_{format}")(paths, **options)


def number_of(record):
    return int((record["text"] if isinstance(record, dict) else record)[:9])


def numbers(dataset, **how):
    with dataset.open(**(how or {"epoch": 0})) as iterator:
        return list(map(number_of, iterator))


def contents(format, counts, width=100, compression=None):
    """The files by name, with so many records each. The records are numbered from 0 through all of them."""
    firsts = [sum(counts[:index]) for index in range(len(counts))]
    return {
        f"{index:04}.{format}": encode(format, range(first, first + count), width, compression)
        for index, (first, count) in enumerate(zip(firsts, counts, strict=True))
    }


def on_disk(folder, format, counts, width=100, compression=None):
    """The indexed reader of a new corpus in `folder`."""
    (folder / "data").mkdir(parents=True)
    for name, data in contents(format, counts, width, compression).items():
        (folder / "data" / name).write_bytes(data)
    return reader(format, folder / "data" / "*", width, index=folder / "index")


def on_server(server, folder, format, counts, width=100, compression=None):
    """The indexed reader of a new corpus on `server`, and the corpus's bytes. The index is built, in `folder`."""
    files = contents(format, counts, width, compression)
    dataset = reader(format, [server.add(name, data) for name, data in files.items()], width, index=folder / "index")
    assert len(dataset) == sum(counts)
    server.take_traffic()
    return dataset, sum(map(len, files.values()))
