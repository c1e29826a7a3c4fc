"""What the tests of sinks share: elements for each format, readers that are not ours, and a sink in memory."""

import bz2
import gzip
import io
import json
import lzma
import struct
import zlib
from pathlib import Path

import google_crc32c

from asyncpipe._io.compression import _zstd

DECOMPRESS = {
    None: bytes,
    "gzip": gzip.decompress,
    "zlib": zlib.decompress,
    "bzip2": bz2.decompress,
    "xz": lzma.decompress,
    "zstd": lambda data: _zstd().decompress(data),
}
ELEMENTS = {
    "jsonl": lambda n: {"id": n, "text": f"猫\u2028\n{n}" * (n % 7), "tags": [n / 4, None, {"a": True}]},
    "text": lambda n: f"é {n}\u2028\t" * (n % 5),
    "parquet": lambda n: {"id": n, "text": None if n % 3 else f"猫{n}", "box": {"x": [n / 2] * (n % 3)}},
    "tar": lambda n: {"__key__": f"{'long/' * (n % 3 * 20)}é{n}", "cls": b"%d" % n, "seg.png": bytes(n % 700)},
    "tfrecord": lambda n: b"%d" % n * (n % 9),
}
FORMATS = list(ELEMENTS)


def write(dataset, kind, folder, **options):
    return getattr(dataset, f"write_{kind}")(folder, **options)


def shown(folder, prefix=""):
    return sorted(path for path in Path(folder).glob(f"{prefix}*") if not path.name.startswith((".", "_")))


def lines_in(folder, prefix=""):
    return [json.loads(line) for path in shown(folder, prefix) for line in path.read_bytes().splitlines()]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def read_elsewhere(kind, data, compression=None):
    """The elements of one file, without asyncpipe."""
    if kind == "parquet":
        import pyarrow.parquet

        return pyarrow.parquet.read_table(io.BytesIO(data), page_checksum_verification=True).to_pylist()
    if kind == "tar":
        from webdataset import tariterators

        if compression in ("zlib", "zstd"):  # It undoes the others itself, as a stream.
            data = DECOMPRESS[compression](data)
        members = ({**member, "__url__": ""} for member in tariterators.tar_file_iterator(io.BytesIO(data)))
        samples = tariterators.group_by_keys(members)
        return [{key: value for key, value in sample.items() if key != "__url__"} for sample in samples]
    data = DECOMPRESS[compression](data)
    if kind == "tfrecord":
        return list(_records(io.BytesIO(data)))
    lines = [line.removesuffix("\n") for line in io.StringIO(data.decode(), newline=None)]
    return lines if kind == "text" else list(map(json.loads, lines))


def _records(file):
    def checked(data):
        crc = google_crc32c.value(data)
        assert struct.unpack("<I", file.read(4)) == (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32,)
        return data

    while head := file.read(8):
        yield checked(file.read(int.from_bytes(checked(head), "little")))


class Memory:
    """A sink with transactions. It raises `Crash` in place of commit number `crash_at`, or just after it."""

    def __init__(self):
        self.rows, self.pending, self.state = [], [], None
        self.commits, self.crash_at, self.crashes_after = 0, None, False

    def restore(self):
        self.pending = []
        return self.state

    def write(self, elements):
        assert type(elements) is list and elements
        self.pending += elements

    def commit(self, state):
        self.commits += 1
        if self.commits == self.crash_at and not self.crashes_after:
            raise Crash
        self.rows, self.pending, self.state = self.rows + self.pending, [], state
        if self.commits == self.crash_at:
            raise Crash


class Crash(Exception):
    pass
