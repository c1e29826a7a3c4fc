"""The file sinks beside plain writers, their memory, and whether TensorFlow reads their records.

    python bench/writing.py [speed] [memory] [tensorflow]

Each turn writes to a new folder, and its output is read back. A peer's file is flushed to the disk at its end, as ours
are; the column "Peer not flushed" is the ratio without that.
"""

import argparse
import asyncio
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import asyncpipe as ap
from asyncpipe import tfrecord

PARTS = "speed", "memory", "tensorflow"
RANDOM = np.random.default_rng(0)
WORDS = ["".join(RANDOM.choice(list("abcdefghijklmnopqrstuvwxyz"), RANDOM.integers(2, 9))) for _ in range(5000)]


def text(words):
    return " ".join(map(WORDS.__getitem__, RANDOM.integers(len(WORDS), size=words).tolist()))


def json_case(make, count):
    made = [make(n) for n in range(2000)]
    rows = [{"id": n, **made[n % len(made)]} for n in range(count)]

    def loop(path):
        with open(path, "w", encoding="utf-8") as file:
            for row in rows:
                file.write(json.dumps(row) + "\n")

    def check(paths):
        expected = iter(rows)
        for path in paths:
            with open(path, "rb") as file:
                assert all(json.loads(line) == next(expected) for line in file)
        assert next(expected, None) is None

    return ap.from_items(rows).write_jsonl, {"a loop over json.dumps": loop}, check


def arrow_table(columns):
    def array(column):
        if isinstance(column, list) or column.ndim == 1:
            return pa.array(column)
        return pa.ListArray.from_arrays(np.arange(len(column) + 1, dtype=np.int32) * column.shape[1], column.ravel())

    return pa.table({name: array(column) for name, column in columns.items()})


def parquet_case(make, compression, *, from_file=None):
    columns = make()
    table = arrow_table(columns)
    source, load = ap.from_slices(columns), partial(arrow_table, columns)
    if from_file is not None:
        pq.write_table(table, from_file)
        source, load = ap.read_parquet(from_file, arrays=True), partial(pq.read_table, from_file)

    def peer(path, **options):
        pq.write_table(load(), path, compression=compression or "none", **options)

    def check(paths):
        assert pa.concat_tables(map(pq.read_table, paths)).cast(table.schema) == table

    peers = {"pyarrow": peer, "pyarrow without dictionaries": partial(peer, use_dictionary=False)}
    return partial(source.write_parquet, compression=compression), peers, check


def numbers(count=6_000_000):
    floats = {f"x{n}": RANDOM.random(count, np.float32) for n in range(8)}
    return {"id": np.arange(count), "label": RANDOM.integers(100, size=count, dtype=np.int32), **floats}


def embeddings(count=200_000):
    return {"id": np.arange(count), "vector": RANDOM.random((count, 384), np.float32)}


def sentences(count=1_500_000):
    made = [text(20) for _ in range(5000)]
    return {"id": np.arange(count), "text": [f"{n} {made[n % len(made)]}" for n in range(count)]}


def speed(scratch, rounds):
    cases = {
        "JSON, short rows": lambda: json_case(lambda n: {"text": text(8), "score": n / 7, "ok": None}, 1_000_000),
        "JSON, documents of 3 kB": lambda: json_case(lambda n: {"text": text(500)}, 100_000),
        "JSON, lists of 256 tokens": lambda: json_case(lambda n: {"ids": list(range(n, n + 256))}, 100_000),
        "Parquet, ten columns of numbers": lambda: parquet_case(numbers, None),
        "The same with zstd": lambda: parquet_case(numbers, "zstd"),
        "The same from a file, with Snappy": lambda: parquet_case(numbers, "snappy", from_file=scratch / "in"),
        "Parquet, embeddings": lambda: parquet_case(embeddings, "snappy"),
        "Parquet, text": lambda: parquet_case(sentences, "snappy"),
    }
    print("| Data | Peer | Rate, over the peer's | Range over rounds | Peer not flushed |\n|---|---|---:|---:|---:|")
    for name, prepare in cases.items():
        write, peers, check = prepare()
        ratios = {peer: [] for peer in peers}
        for round_number in range(rounds):
            started = time.perf_counter()
            asyncio.run(write(scratch / "out"))
            ours = time.perf_counter() - started
            if round_number == 0:
                check(sorted(scratch.glob("out/part-*")))
            shutil.rmtree(scratch / "out")
            for peer, run in peers.items():
                started = time.perf_counter()
                run(scratch / "peer")
                written = time.perf_counter() - started
                with open(scratch / "peer", "rb") as file:
                    os.fsync(file.fileno())
                ratios[peer].append(((time.perf_counter() - started) / ours, written / ours))
                if round_number == 0:
                    check([scratch / "peer"])
                os.unlink(scratch / "peer")
        for peer, pairs in ratios.items():
            flushed, unflushed = zip(*pairs, strict=True)
            cells = f"{statistics.median(flushed):.2f} | {min(flushed):.2f} to {max(flushed):.2f}"
            print(f"| {name} | {peer} | {cells} | {statistics.median(unflushed):.2f} |", flush=True)


def peak_memory(kind, megabytes, folder):
    """Runs in a process of its own."""
    block = {"id": np.arange(1000), "vector": RANDOM.random((1000, 250), np.float32)}
    line = text(166)
    if kind == "parquet":
        job = ap.range(megabytes).map(lambda _: block).unbatch().write_parquet(folder)
    else:
        job = ap.range(1000 * megabytes).map(lambda n: {"id": n, "text": line}).write_jsonl(folder)
    assert asyncio.run(job).elements == 1000 * megabytes
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) >> 10


def memory(scratch):
    sizes = 300, 3000
    print(f"\n| Peak memory | {' | '.join(f'{size:,} MB written' for size in sizes)} |\n|---|---:|---:|")
    for kind in "jsonl", "parquet":
        peaks = []
        for size in sizes:
            peaks.append(
                int(subprocess.check_output([sys.executable, __file__, "--peak", kind, str(size), scratch / "m"]))
            )
            shutil.rmtree(scratch / "m")
        print(f"| write_{kind} | {' | '.join(f'{peak} MiB' for peak in peaks)} |")


def tensorflow(scratch):
    import tensorflow as tf

    records = [tfrecord.encode_example({"id": n, "text": text(200)}) for n in range(5000)]
    for compression in None, "gzip", "zlib":
        folder = scratch / f"records-{compression}"
        asyncio.run(ap.from_items(records).write_tfrecord(folder, compression=compression, max_file_bytes=3 << 20))
        paths = sorted(map(str, folder.glob("part-*")))
        read = list(tf.data.TFRecordDataset(paths, (compression or "").upper()).as_numpy_iterator())
        assert read == records
        assert tf.train.Example.FromString(read[7]).features.feature["id"].int64_list.value == [7]
        print(f"TensorFlow reads {len(read):,} records back equal from {len(paths)} files, with {compression=}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {' '.join(PARTS)}; default: all")
    parser.add_argument("--rounds", type=int, default=5, help="the median is shown (default: %(default)s)")
    parser.add_argument("--peak", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peak:
        kind, megabytes, folder = arguments.peak
        print(peak_memory(kind, int(megabytes), folder))
        return
    if unknown := set(arguments.parts).difference(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    runs = {"speed": partial(speed, rounds=arguments.rounds), "memory": memory, "tensorflow": tensorflow}
    with tempfile.TemporaryDirectory() as scratch:
        for part in arguments.parts or PARTS:
            runs[part](Path(scratch))


if __name__ == "__main__":
    main()
