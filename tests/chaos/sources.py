"""The sources of random pipelines, beyond the simplest. Files are written into the case's folder as they are drawn."""

import asyncio
import contextlib
import json
from functools import partial
from operator import itemgetter

import numpy as np

import asyncpipe as ap
from tests.support.helpers import ERROR, Boom
from tests.support.pipelines import EXACT, SHUFFLED, SLOPPY, Plan, draw, interleaved

STARTED, FINISHED = [], []  # one entry for each generator of ours that has begun, and that has run its `finally`


def numbers(rnd):
    start = rnd.randrange(20)
    return list(range(start, start + rnd.choice([0, 1, 2, 5, 5, 9, 14, 23, rnd.longest])))


def sliced(rnd):
    values = numbers(rnd)
    columns = {"x": np.array(values, int), "y": np.zeros((len(values), 2))}
    return Plan(f"from_slices{values}", lambda _: ap.from_slices(columns).map(lambda row: int(row["x"])), values)


class Indexable:
    """A run that holds the value `bad` fails as a whole."""

    def __init__(self, values, bad):
        self.values, self.bad = values, bad

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        if self.values[index] == self.bad:
            raise Boom(index)
        return self.values[index]

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def indexable(rnd):
    values, bad = numbers(rnd), rnd.choice([None, rnd.randrange(30)])
    expected = [ERROR if value == bad else value for value in values]
    return Plan(f"getitems({values}, fails at {bad})", lambda _: ap.from_items(Indexable(values, bad)), expected)


def endless(rnd):
    start, count, period = rnd.randrange(9), rnd.randrange(20), rnd.choice([0, 1, 4])
    if period:
        values = [start + position % period for position in range(count)]
        text = f"range({start}, +{period}).repeat().take({count})"
        return Plan(text, lambda speed: speed.buffered(ap.range(start, start + period).repeat()).take(count), values)
    values = list(range(start, start + count))
    return Plan(f"count({start}).take({count})", lambda speed: speed.buffered(ap.count(start)).take(count), values)


def generated(rnd):
    """A generator that has to be closed, and that may break after its last element."""
    values, breaks = numbers(rnd), rnd.random() < 0.4
    text = f"generator{values}{' breaks' * breaks}"
    return Plan(text, lambda speed: _generated(speed, values, breaks), values + [ERROR] * breaks)


def _generated(speed, values, breaks):
    def plain():
        STARTED.append(None)
        try:
            yield from values
            if breaks:
                raise Boom
        finally:
            FINISHED.append(None)

    fetch = speed.function(int)

    async def asynchronous():
        STARTED.append(None)
        try:
            for value in values:
                yield await found if hasattr(found := fetch(value), "__await__") else found
            if breaks:
                raise Boom
        finally:
            FINISHED.append(None)

    source, executor = speed.random.choice([(plain, None), (plain, "thread"), (asynchronous, None)])
    return ap.from_iterable(source, replayable=True, executor=executor)


def cursored(rnd):
    """Its cursors are the positions. It may break after its last element."""
    values, breaks = numbers(rnd), rnd.random() < 0.3

    def plain(after):
        STARTED.append(None)
        try:
            yield from list(enumerate(values))[0 if after is None else after + 1 :]
            if breaks:
                raise Boom
        finally:
            FINISHED.append(None)

    async def asynchronous(after):
        with contextlib.closing(plain(after)) as pairs:
            for pair in pairs:
                await asyncio.sleep(0)
                yield pair

    def build(speed):
        return ap.from_cursor(speed.random.choice([plain, asynchronous]), on_commit=speed.random.choice([None, int]))

    return Plan(f"from_cursor{values}{' breaks' * breaks}", build, values + [ERROR] * breaks)


class Stateful:
    def __init__(self, values):
        self.values, self.position = values, 0

    def __iter__(self):
        while self.position < len(self.values):
            self.position += 1
            yield self.values[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def stateful(rnd):
    values = numbers(rnd)

    def build(speed):
        return ap.from_iterable(lambda: Stateful(values), executor=speed.random.choice([None, "thread"]))

    return Plan(f"stateful{values}", build, values)


class Rewinding(Stateful):
    def __iter__(self):
        self.position = 0
        return self

    def __next__(self):
        if self.position == len(self.values):
            raise StopIteration
        self.position += 1
        return self.values[self.position - 1]


def rewinding(rnd):
    values = numbers(rnd)

    def build(speed):
        return ap.from_iterable(lambda: Rewinding(values), executor=speed.random.choice([None, "thread"]))

    return Plan(f"rewinding{values}", build, values)


def table(rnd):
    """A Parquet folder, whose partition column is the hundreds of each value."""
    folder, parts = rnd.new_folder(), [numbers(rnd)[:9] or [7] for _ in range(rnd.randint(1, 3))]
    for index, values in enumerate(parts):
        if not (path := folder / f"part={index}" / "0.parquet").exists():
            path.parent.mkdir(parents=True)
            path.write_bytes(_encoded("parquet", values, None))
    expected = [100 * index + value for index, values in enumerate(parts) for value in values]
    return Plan(f"table({parts})", lambda _: ap.read_parquet(folder).map(lambda r: 100 * r["part"] + r["x"]), expected)


def columns(rnd):
    """Parquet files whose rows stay in columns up to a batch, and again from an `unbatch` to another."""
    folder, parts = rnd.new_folder(), [numbers(rnd) or [7] for _ in range(rnd.randint(1, 3))]
    for index, values in enumerate(parts):
        if not (path := folder / f"{index}.parquet").exists():
            folder.mkdir(exist_ok=True)
            path.write_bytes(_encoded("parquet", values, None))
    cycle, shards, size, buffer = (
        rnd.randint(1, 3),
        rnd.randint(1, 3),
        rnd.choice([1, 5, 64]),
        rnd.choice([1, 1, 3, 20]),
    )
    read, caches = partial(ap.read_parquet, arrays=rnd.random() < 0.5), rnd.random() < 0.3

    def build(speed):
        rows = ap.list_files(folder / "*").interleave(read, cycle, **speed.readers(cycle)).shard(shards, 0)
        rows = speed.buffered(rows.cache() if caches else rows).shuffle(buffer, seed=0, reshuffle_each_iteration=False)
        return rows.batch(size).unbatch().batch(3).flat_map(lambda batch: batch["x"].tolist())

    text = f"columns({parts}, {cycle}).shard({shards}){'.cache()' * caches}.shuffle({buffer}).batch({size})"
    return Plan(text, build, interleaved(parts, cycle, 1)[::shards], EXACT if buffer == 1 else SHUFFLED)


def image_folder(rnd):
    folder, counts = rnd.new_folder(), [rnd.randint(1, 4) for _ in range(rnd.randint(1, 3))]
    labels = [label for label, count in enumerate(counts) for _ in range(count)]
    for index, label in enumerate(labels):
        if not (path := folder / str(label) / f"{index:02}.jpg").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    def build(_):
        from asyncpipe import image  # slow to import

        return image.list_folder(folder).map(itemgetter("label"))

    return Plan(f"list_folder({counts})", build, labels)


READERS = {
    "lf": (lambda paths: ap.read_text(paths, newline="\n"), int),
    "tsv": (lambda paths: ap.read_csv(paths, types={"x": int}, quote=None), itemgetter("x")),
    "text": (ap.read_text, int),
    "jsonl": (ap.read_jsonl, itemgetter("x")),
    "csv": (lambda paths: ap.read_csv(paths, types={"x": int}), itemgetter("x")),
    "tfrecord": (ap.read_tfrecord, int),
    "fixed": (partial(ap.read_fixed_length, record_bytes=4, header_bytes=2), int),
    "tar": (ap.read_tar, lambda sample: int(sample["x"])),
    "parquet": (ap.read_parquet, itemgetter("x")),
}


def _encoded(kind, values, compression):
    """An ERROR among `values` is a bad line, or, at the end of a binary file, a record that is cut short."""
    from tests.support import sample_files as samples  # slow to import, and resuming writes nothing

    good = [value for value in values if value != ERROR]
    if kind == "text":
        data = "".join(f"{value}\n" for value in values).encode()
    elif kind == "lf":
        data = "".join(f"\r{value}\r\n" for value in values).encode()
    elif kind == "tsv":
        data = "".join(f'{value}\t"word\n' for value in ["x", *values]).encode()
    elif kind == "jsonl":
        data = "".join("{bad\n" if value == ERROR else json.dumps({"x": value}) + "\n" for value in values).encode()
    elif kind == "csv":
        data = "".join(f"{value},word\r\n" for value in ["x", *values]).encode()
    elif kind == "tfrecord":
        data = samples.tfrecords([b"%d" % value for value in good]) + samples.tfrecords([b"1"])[:-2] * (good != values)
    elif kind == "fixed":
        data = b"##" + b"".join(b"%4d" % value for value in good) + b"1" * (good != values)
    elif kind == "tar":
        data = samples.tar([(f"{at}.x", b"%d" % value) for at, value in enumerate(values)])
    else:
        data = samples.parquet([{"x": value} for value in values], row_group_size=3)
    return samples.COMPRESS[compression](data) if compression else data


def _written(rnd, kind, remote):
    """Writes some files. Returns their values, the paths to read, their compression, and a description."""
    folder = rnd.new_folder()
    compression = None if kind in ("parquet", "fixed") else rnd.choice([None, None, "gzip", "zstd", "bzip2", "xz"])
    parts, names = [], []
    for index in range(rnd.randint(1, 3)):
        values = [100 * index + value for value in numbers(rnd)[: rnd.choice([3, rnd.longest])]]
        values = values or [7] * (kind == "parquet")
        if rnd.random() < 0.25 and kind in ("jsonl", "csv", "tfrecord", "fixed"):
            values.insert(rnd.randint(0, len(values)) if kind in ("jsonl", "csv") else len(values), ERROR)
        parts.append(values)
        if not (path := folder / f"{index}.{kind}").exists():
            folder.mkdir(exist_ok=True)
            path.write_bytes(_encoded(kind, values, compression))
        names.append(rnd.url_of(path) if remote else str(path))
    paths = names if remote else rnd.choice([names, str(folder / "*")])
    return parts, paths, compression, f"{kind}({parts}, {compression}{', remote' * remote})"


def _downloading(speed, dataset, folder):
    if speed.random.random() < 0.5:
        return dataset
    return dataset.with_options(download_dir=folder, download_budget=speed.random.choice([None, 5000]))


def files(rnd):
    kind, remote, copies = rnd.choice(list(READERS)), rnd.random() < 0.1, rnd.new_folder()
    parts, paths, _, text = _written(rnd, kind, remote)
    read, parse = READERS[kind]
    if rnd.random() < 0.5:
        return Plan(text, lambda speed: _downloading(speed, read(paths), copies).map(parse), interleaved(parts, 1, 1))
    cycle, sloppy = rnd.randint(1, 3), rnd.random() < 0.3

    def build(speed):
        readers = speed.readers(cycle, may_leave=not remote)
        return ap.list_files(paths).interleave(read, cycle, sloppy=sloppy, **readers).map(parse)

    text = f"interleaved {text}, {cycle}{', sloppy' * sloppy}"
    return Plan(text, build, interleaved(parts, cycle, 1), SLOPPY if sloppy else EXACT, not sloppy)


def indexed(rnd):
    """One or two indexed readers, which later steps may shard, slice and shuffle, perhaps under a `block_shuffle`."""
    kind, remote = rnd.choice(["text", "jsonl", "tfrecord", "fixed", "tar", "parquet"]), rnd.random() < 0.15
    written = [_written(rnd, kind, remote) for _ in range(rnd.choice([1, 1, 2]))]
    (read, parse), index, copies = READERS[kind], rnd.new_folder(), rnd.new_folder()
    lanes = rnd.choice([None, None, 1, 12])
    # A later `shuffle()` would be refused where records cannot be read singly. Any other stage hides the index.
    hides = kind == "parquet" or any(compression for _, _, compression, _ in written)
    start = rnd.choice([0, 0, 2])

    def build(speed):
        first, *others = (read(paths, index=index) for _, paths, _, _ in written)
        records = _downloading(speed, first.concatenate(*others) if others else first, copies)
        records = records.block_shuffle(1, seed=0, lanes=lanes) if lanes else records.skip(start)
        return (records.repeat(1) if hides else records).map(parse)

    values = [value for parts, _, _, _ in written for part in parts for value in part]
    text = f"indexed {' and '.join(text for *_, text in written)}"
    if lanes:
        return Plan(f"{text}.block_shuffle({lanes})", build, values, SHUFFLED)
    return Plan(f"{text}.skip({start})", build, values[start:])


def partitions(rnd):
    shards = rnd.randint(1, 3)
    plans = [draw(rnd, steps=rnd.randint(0, 2), longest=9, depth=1) for _ in range(rnd.randint(shards, 5))]
    rank = rnd.randrange(shards)
    own = plans[rank::shards]

    def build(speed):
        seed, readers = speed.random.random(), speed.readers(len(own))
        inner_speed = speed.inner(readers)
        options = {name: readers[name] for name in ("num_parallel_calls", "executor") if name in readers}
        partition = speed.function(lambda i: plans[i].build(inner_speed(seed + i)))
        return ap.from_partitions(partition, len(plans), shard=(shards, rank), **options)

    expected = interleaved([plan.expected for plan in own], len(own), 1)
    text = f"from_partitions({[plan.text for plan in plans]}, {shards}, {rank})"
    return Plan(text, build, expected, max(plan.order for plan in own), all(plan.shardable for plan in own))


def served(rnd):
    name = rnd.choice(list(rnd.served))
    url, plan = f"{rnd.base_url}/service/datasets/{name}", rnd.served[name]
    return Plan(f"read_remote({plan.text})", lambda _: ap.read_remote(url), plan.expected, plan.order, False)
