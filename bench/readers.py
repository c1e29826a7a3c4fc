"""Each reader beside its floor or its fastest peer, remote files under latency, and growth with ten times the data.

    python bench/readers.py [--scale 1] [--turns 5] [--only formats interleave remote growth peers]

The contenders of a row take turns on the same files, and each one's elements are first checked against the peer's. A
rate is from the median turn. Every turn opens the files anew, so starting and closing a pass are counted.
JSON lines, and the formats that are read into NumPy batches, are measured by `bench/run.py feeds`.
"""

import argparse
import asyncio
import csv
import gzip
import importlib.util
import io
import itertools
import multiprocessing
import os
import platform
import random
import statistics
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import asyncpipe as ap
from asyncpipe import tfrecord

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "near", "café", "river", "morning"]
BATCH = 256
LATENCY = 0.05
SPAWN = multiprocessing.get_context("spawn")


def sentences(count: int) -> Iterator[str]:
    rng = random.Random(0)
    stock = [" ".join(rng.choices(WORDS, k=rng.randint(4, 24))) for _ in range(1000)]
    return (f"{number} {stock[number % 1000]}" for number in range(count))


def rows(count: int) -> Iterator[dict[str, Any]]:
    for number, text in enumerate(sentences(count)):
        yield {"id": number, "score": number / 7, "label": WORDS[number % len(WORDS)], "text": text}


def write_text(path: Path, count: int) -> None:
    path.write_text("".join(line + "\n" for line in sentences(count)), "utf-8")


def write_gzip(path: Path, count: int) -> None:
    path.write_bytes(gzip.compress("".join(line + "\n" for line in sentences(count)).encode(), 1))


def write_csv(path: Path, count: int) -> None:
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "score", "label", "text"), *(row.values() for row in rows(count))])


def write_parquet(path: Path, count: int) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows(count))), path, row_group_size=10_000)


def write_tfrecord(path: Path, count: int) -> None:
    with tfrecord.Writer(path) as writer:
        for line in sentences(count):
            writer.write(line.encode())


def write_large_tfrecord(path: Path, count: int) -> None:
    image = random.Random(0).randbytes(100_000)
    with tfrecord.Writer(path) as writer:
        for number in range(count):
            writer.write(image[number % 1000 :])


def write_tar(path: Path, count: int) -> None:
    image = random.Random(0).randbytes(10_000)
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for number in range(count):
            for extension, data in (("jpg", image[number % 1000 :]), ("cls", b"%d" % number)):
                member = tarfile.TarInfo(f"{number:08}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def plain_text(path: Path, opener: Callable[..., Any] = open) -> Iterator[str]:
    with opener(path, "rt", encoding="utf-8") as file:
        for line in file:
            yield line[:-1]


def plain_gzip(path: Path) -> Iterator[str]:
    return plain_text(path, gzip.open)


def plain_csv(path: Path) -> Iterator[Any]:
    with open(path, encoding="utf-8", newline="") as file:
        yield from csv.DictReader(file)


def arrow_rows(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(4096):
            yield from batch.to_pylist()


def tf_records(path: Path) -> Iterable[bytes]:
    import tensorflow as tf

    return tf.data.TFRecordDataset(str(path)).as_numpy_iterator()


def tf_batched_records(path: Path) -> Iterable[bytes]:
    import tensorflow as tf

    return itertools.chain.from_iterable(tf.data.TFRecordDataset(str(path)).batch(BATCH).as_numpy_iterator())


def webdataset_samples(path: Path) -> Iterator[Any]:
    import webdataset

    for sample in webdataset.WebDataset(str(path), shardshuffle=False):
        yield {"__key__": sample["__key__"], "jpg": sample["jpg"], "cls": sample["cls"]}


class Case(NamedTuple):
    name: str
    count: int
    write: Callable[[Path, int], None]
    read: Callable[[Path], ap.Dataset]
    peer_name: str
    peer: Callable[[Path], Iterable[Any]]
    target: float
    needs: str | None = None


FORMATS = [
    Case("text", 1_000_000, write_text, ap.read_text, "a generator over open()", plain_text, 0.9),
    Case("text, gzip", 500_000, write_gzip, ap.read_text, "a generator over gzip.open()", plain_gzip, 0.9),
    Case("CSV", 100_000, write_csv, ap.read_csv, "csv.DictReader", plain_csv, 0.9),
    Case("Parquet", 150_000, write_parquet, ap.read_parquet, "pyarrow's to_pylist", arrow_rows, 0.9, "pyarrow"),
]
TFRECORD = Case("TFRecord, 90 B", 20_000, write_tfrecord, ap.read_tfrecord, "tf.data", tf_records, 1, "tensorflow")
TAR = Case("tar, 10 kB", 4000, write_tar, ap.read_tar, "webdataset", webdataset_samples, 1, "webdataset")
PEERS = [
    TFRECORD,
    TFRECORD._replace(count=200_000, peer_name=f"tf.data, in batches of {BATCH}", peer=tf_batched_records),
    TFRECORD._replace(name="TFRecord, 100 kB", count=2000, write=write_large_tfrecord),
    TAR,
]


def installed(module: str | None, purpose: str) -> bool:
    if not (found := module is None or importlib.util.find_spec(module) is not None):
        print(f"Skipped {purpose}: {module} is not installed.\n")
    return found


def table(title: str, header: list[str], lines: list[list[str]]) -> None:
    if lines:
        print(f"## {title}\n")
        for cells in (header, ["---"] * len(header), *lines):
            print(f"| {' | '.join(cells)} |")
        print(flush=True)


def consume(elements: Iterable[Any]) -> None:
    for _ in elements:
        pass


def consume_async(dataset: ap.Dataset) -> None:
    async def main() -> None:
        async for _ in dataset:
            pass

    asyncio.run(main())


def check(name: str, found: Iterable[Any], expected: Iterable[Any]) -> None:
    if not all(one == other for one, other in zip(found, expected, strict=True)):
        raise AssertionError(f"{name}: the elements differ")


def in_turns(contenders: list[Callable[[], object]], turns: int) -> list[float]:
    """Each one's median time."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(turns):
        for contender, taken in zip(contenders, times, strict=True):
            started = time.perf_counter()
            contender()
            taken.append(time.perf_counter() - started)
    return list(map(statistics.median, times))


def race(case: Case, path: Path, count: int, turns: int) -> list[str]:
    case.write(path, count)
    dataset = case.read(path)
    batches = dataset.batch(BATCH, collate=list)
    check(case.name, dataset, case.peer(path))
    check(case.name, itertools.chain.from_iterable(asyncio.run(batches.to_list())), dataset)
    contenders = [lambda: consume(case.peer(path)), lambda: consume(dataset)]
    peer, *ours = in_turns([*contenders, lambda: consume_async(dataset), lambda: consume_async(batches)], turns)
    ratios = [f"{peer / seconds:.2f}" for seconds in ours]
    return [case.name, case.peer_name, f"{count / peer:,.0f}", *ratios, f"{case.target:.2f}"]


def races(title: str, cases: list[Case], folder: Path, scale: float, turns: int) -> None:
    cases = [case for case in cases if installed(case.needs, f"{case.name} beside {case.peer_name}")]
    lines = [race(case, folder / "data", max(1, int(case.count * scale)), turns) for case in cases]
    header = ["Format", "Peer", "Peer's elements/s", "`for`", "`async for`", f"`async for` over `batch({BATCH})`"]
    table(f"{title}: our rate as a share of the peer's", [*header, "Target"], lines)


def formats(folder: Path, scale: float, turns: int) -> None:
    races("Beside the standard library and pyarrow", FORMATS, folder, scale, turns)


def peers(folder: Path, scale: float, turns: int) -> None:
    races("Beside tf.data and webdataset", PEERS, folder, scale, turns)
    if installed("tensorflow", "TensorFlow reading what Writer wrote"):
        lines = [[str(kind), read_by_tensorflow(folder / "written", kind)] for kind in (None, "gzip", "zlib")]
        table("TensorFlow reads what `Writer` wrote", ["Compression", "Result"], lines)


def read_by_tensorflow(path: Path, compression: str | None) -> str:
    import tensorflow as tf

    written = [
        {"ids": [at, -at, 2**62, *range(at)], "scores": [at / 4], "words": [text.encode(), b""]}
        for at, text in enumerate(sentences(200))
    ]
    with tfrecord.Writer(path, compression=compression) as writer:
        for features in written:
            writer.write(tfrecord.encode_example(features))
    kinds = {"ids": tf.int64, "scores": tf.float32, "words": tf.string}
    schema = {name: tf.io.VarLenFeature(kind) for name, kind in kinds.items()}
    records = tf.data.TFRecordDataset(str(path), (compression or "").upper())
    examples = (tf.io.parse_single_example(record, schema) for record in records)
    check("Writer", ({name: example[name].values.numpy().tolist() for name in kinds} for example in examples), written)
    return f"{len(written)} Examples, all equal"


def round_robin(paths: list[Path], cycle_length: int) -> Iterator[list[bytes]]:
    def lines(path: Path) -> Iterator[bytes]:
        with open(path, "rb") as file:
            for line in file:
                yield line[:-1]

    def interleaved() -> Iterator[bytes]:
        waiting = map(lines, paths)
        slots = list(itertools.islice(waiting, cycle_length))
        while slots:
            for index, slot in enumerate(slots):
                if (line := next(slot, None)) is None:
                    slots[index] = next(waiting, None)
                else:
                    yield line
            if None in slots:
                slots = [slot for slot in slots if slot]

    elements = interleaved()
    while batch := list(itertools.islice(elements, BATCH)):
        yield batch


def interleave(folder: Path, scale: float, turns: int) -> None:
    paths, count = [folder / f"{number:02}.txt" for number in range(64)], max(1, int(20_000 * scale))
    for number, path in enumerate(paths):
        path.write_text("".join(f"file {number:02} line {line:05} some short text\n" for line in range(count)))
    lines = []
    for calls in (None, ap.AUTOTUNE):
        files = ap.list_files(paths).interleave(lambda path: ap.read_text(path, encoding="bytes"), 8, 1, calls)
        batches = files.batch(BATCH)
        check("interleave", batches, round_robin(paths, 8))
        contenders = [
            lambda: consume(round_robin(paths, 8)),
            partial(consume, batches),
            partial(consume_async, batches),
        ]
        floor, *ours = in_turns(contenders, turns)
        ratios = [f"{floor / seconds:.2f}" for seconds in ours]
        lines.append(["None" if calls is None else "AUTOTUNE", f"{64 * count / floor:,.0f}", *ratios, "1.00"])
    header = ["num_parallel_calls", "Generator's lines/s", "`for`", "`async for`", "Target"]
    table(f"64 files, 8 at a time, in batches of {BATCH}: as a share of a round-robin generator's rate", header, lines)


def serve(count: int, pipe: Any) -> None:
    from aiohttp import web

    bodies = {str(name): "".join(f"{name} {line}\n" for line in sentences(count)).encode() for name in range(16)}

    async def answer(request: web.Request) -> web.Response:
        await asyncio.sleep(LATENCY)
        return web.Response(body=bodies[request.match_info["name"]])

    async def main() -> None:
        app = web.Application()
        app.router.add_get("/{name}", answer)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        pipe.send(runner.addresses[0][1])
        await asyncio.Event().wait()

    asyncio.run(main())


def remote(folder: Path, scale: float, turns: int) -> None:
    if not (installed("aiohttp", "remote files") and installed("fsspec", "remote files")):
        return
    count, (receiver, sender) = max(1, int(200 * scale)), SPAWN.Pipe(duplex=False)
    server = SPAWN.Process(target=serve, args=(count, sender), daemon=True)
    server.start()
    sender.close()
    try:
        port = receiver.recv()
        urls = ap.from_items([f"http://127.0.0.1:{port}/{name}" for name in range(16)])
        serial, together = urls.flat_map(ap.read_text), urls.interleave(ap.read_text, 16, 1, ap.AUTOTUNE)
        check("one at a time", serial, (f"{name} {line}" for name in range(16) for line in sentences(count)))
        check("interleaved", together, (f"{name} {line}" for line in sentences(count) for name in range(16)))
        slow, fast = in_turns([partial(consume_async, serial), partial(consume_async, together)], turns)
    finally:
        server.terminate()
        server.join()
    header = ["One at a time", "Interleaved", "Times faster", "Target"]
    line = [f"{slow * 1e3:.0f} ms", f"{fast * 1e3:.0f} ms", f"{slow / fast:.1f}", "10"]
    table(f"16 files of {count} lines over HTTP, with {LATENCY * 1e3:.0f} ms of latency", header, [line])


def passes(read: Callable[[Path], ap.Dataset], sizes: list[tuple[Path, int]], turns: int) -> list[tuple[float, int]]:
    """In a process of its own: for each file, the median time of a pass, and the most memory held until then."""
    process, peak, done, results = psutil.Process(), [0], threading.Event(), []

    def watch() -> None:
        while not done.wait(0.005):
            peak[0] = max(peak[0], process.memory_info().rss)

    for path, count in sizes:
        (seconds,) = in_turns([partial(consume_async, read(path))], turns)
        done.clear()
        watcher = threading.Thread(target=watch)
        watcher.start()
        found = sum(1 for _ in read(path))
        done.set()
        watcher.join()
        if found != count:
            raise AssertionError(f"{path.name}: {found} elements instead of {count}")
        results.append((seconds, max(peak[0], process.memory_info().rss)))
    return results


def growth(folder: Path, scale: float, turns: int) -> None:
    cases = [case for case in FORMATS if installed(case.needs, f"the growth of {case.name}")]
    lines = []
    for case in [*cases, PEERS[1], TAR]:
        count = max(1, int(case.count * scale / 2))
        sizes = [(folder / "small", count), (folder / "large", 10 * count)]
        for path, length in sizes:
            case.write(path, length)
        with ProcessPoolExecutor(1, SPAWN) as child:
            (quick, little), (long, much) = child.submit(passes, case.read, sizes, min(turns, 3)).result()
        megabytes = [f"{size / 1e6:.0f} MB" for size in (sizes[1][0].stat().st_size, little, much)]
        lines.append([case.name, megabytes[0], f"{long / quick:.1f}", *megabytes[1:]])
    header = ["Format", "Large file", "Its time / the small one's", "Peak memory, small", "Peak memory, large"]
    table("Ten times the data: the time should be ten times, and the memory the same", header, lines)


def main() -> None:
    # TensorFlow comes last: once imported, its threads and objects slow whatever shares the process.
    parts = {part.__name__: part for part in (formats, interleave, remote, growth, peers)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of elements")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {platform.system()} {platform.machine()}\n")
    for name, part in parts.items():
        if name in arguments.only:
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder), arguments.scale, arguments.turns)


if __name__ == "__main__":
    main()
