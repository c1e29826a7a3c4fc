"""Shards whose records are sorted by class, in several formats. They are written on first use, and kept."""

import functools
import gzip
import io
import json
import tarfile

import numpy as np

from harness.spec import data_scale, scratch

CLASSES = 100
FILES = 64
FEATURES = 256  # of float32, so a record has 1 kB
RECORDS = int(3000 * data_scale()) * FILES
PHOTOS = int(64 * data_scale()) * FILES
PHOTO_BYTES = 100_000
BATCH = 256
ROOT = scratch(f"shards-{RECORDS}")
# The suffix of each corpus's files.
CORPORA = {
    "tar": "tar",
    "photos": "tar",
    "tfrecord": "tfrecord",
    "jsonl": "jsonl",
    "gzip": "jsonl.gz",
    "parquet": "parquet",
}


def labels_of(numbers):
    return np.asarray(numbers) * CLASSES // RECORDS


def features_for(labels, seed):
    """Each class has its own mean. The noise is such that a linear model gets about two in three right."""
    means = np.random.default_rng(0).normal(0, 0.2, (CLASSES, FEATURES))
    return (means[labels] + np.random.default_rng(seed).normal(0, 1, (len(labels), FEATURES))).astype(np.float32)


@functools.cache
def all_features():
    return features_for(labels_of(np.arange(RECORDS)), 1)


def count_of(corpus):
    return PHOTOS if corpus == "photos" else RECORDS


def names_of(corpus):
    return [f"{corpus}/{number:02}.{CORPORA[corpus]}" for number in range(FILES)]


def bytes_of(corpus):
    return sum((ROOT / name).stat().st_size for name in names_of(corpus))


def write_missing():
    for corpus in CORPORA:
        (ROOT / corpus).mkdir(exist_ok=True)
        each = count_of(corpus) // FILES
        for number, name in enumerate(names_of(corpus)):
            if not (ROOT / name).exists():
                (ROOT / "partial").write_bytes(_encoded(corpus, range(number * each, (number + 1) * each)))
                (ROOT / "partial").rename(ROOT / name)


def _encoded(corpus, numbers):
    rng = np.random.default_rng(numbers.start)
    if corpus == "photos":
        return _tar(numbers, (rng.bytes(PHOTO_BYTES) for _ in numbers))
    if corpus in ("jsonl", "gzip"):
        words = np.array([f"{word:x}" * (1 + word % 2) for word in range(1, 4000)])
        texts = (" ".join(words[rng.zipf(1.2, 250) % len(words)]) for _ in numbers)
        lines = "".join(json.dumps({"id": n, "text": text}) + "\n" for n, text in zip(numbers, texts, strict=True))
        return gzip.compress(lines.encode(), 6) if corpus == "gzip" else lines.encode()
    payloads = [row.tobytes() for row in all_features()[numbers.start : numbers.stop]]
    if corpus == "tar":
        return _tar(numbers, payloads)
    if corpus == "tfrecord":
        from asyncpipe._formats.tfrecord import frame_record

        return b"".join(frame_record(b"%08d" % n + payload) for n, payload in zip(numbers, payloads, strict=True))
    import pyarrow.parquet

    buffer = io.BytesIO()
    table = pyarrow.table({"id": list(numbers), "bin": payloads})
    pyarrow.parquet.write_table(table, buffer, row_group_size=250, write_statistics=["id"], use_dictionary=False)
    return buffer.getvalue()


def _tar(numbers, payloads):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for number, payload in zip(numbers, payloads, strict=True):
            for extension, contents in ("bin", payload), ("cls", b"%d" % labels_of(number)):
                member = tarfile.TarInfo(f"{number:08}.{extension}")
                member.size = len(contents)
                archive.addfile(member, io.BytesIO(contents))
    return buffer.getvalue()
