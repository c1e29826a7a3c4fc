"""The pipelines of the frozen samples. A sample holds a case to what it was: add cases, and never change one."""

import asyncio
import contextlib
import dataclasses
import datetime
import decimal
import enum
import os
import shutil
import uuid
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import asyncpipe as ap
from asyncpipe._io.paths import File
from asyncpipe.image import list_folder
from tests.support.helpers import Boom, fail_on

HERE = Path(__file__).parent


class Site(NamedTuple):
    """What differs between the machine that wrote a sample and the one that opens it."""

    data: Path
    cache: Path
    url: str = "http://127.0.0.1:1/datasets/none"


class Case(NamedTuple):
    build: Callable[[Site], ap.Dataset[Any]]
    after: int = 5  # how many outcomes were read before the state was saved
    sloppy: bool = False  # the rest may come in any order and grouping
    caches: bool = False
    warm: bool = False  # a whole pass came before
    drains: bool = False  # the pass was then drained
    ranks: Callable[[Site], list[ap.Dataset[Any]]] | None = None  # their states were merged, and `build` opens that


class Point(NamedTuple):
    x: int
    y: int


@dataclasses.dataclass
class Labelled:
    label: str
    at: Point


class Pages:
    def __init__(self):
        self.page = 0

    def __iter__(self):
        while self.page < 12:
            self.page += 1
            yield self.page

    def state_dict(self):
        return {"page": self.page}

    def load_state_dict(self, state):
        if type(state) is not dict or type(state.get("page")) is not int:
            raise Boom("another state")
        self.page = state["page"]


class Side(enum.Enum):
    LEFT = "left"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


def after_number(after):
    return [(10 * n, n) for n in range(12) if after is None or 10 * n > after]


def after_uuid(after):
    pairs = [((uuid.UUID(int=n), Side.LEFT, Access.READ | Access.WRITE), n) for n in range(12)]
    return pairs[0 if after is None else [cursor for cursor, _ in pairs].index(after) + 1 :]


def pages_with_a_tensor(_):
    import torch  # It is slow to import, and the other cases do without it.

    class TensorPages(Pages):
        def state_dict(self):
            return torch.tensor([self.page], dtype=torch.bfloat16)

        def load_state_dict(self, state):
            if not torch.is_tensor(state) or state.shape != (1,) or state.dtype != torch.bfloat16:
                raise Boom("another state")
            self.page = int(state)

    return ap.from_iterable(TensorPages)


PLAIN = [None, True, -7, 2**70, 1.5, "é\ud800", b"\0", [1, [2]], (1, "a"), {"k": 1, 2: None}, {3}, frozenset({4}), 2j]
ARRAYS = [np.arange(6, dtype=np.int16).reshape(2, 3), np.arange(4200, dtype=np.float32), np.float32(0.5)]
EVERY_TYPE = [
    "the first is read before the state is saved",
    *PLAIN,
    *ARRAYS,
    np.array([(1, 2.5)], [("a", ">i4"), ("b", "<f8")]),
    np.array(["2024-02-29"], "M8[D]"),
    np.array(["a", "bc"]),
    np.str_("text"),
    np.bytes_(b"bytes"),
    bytearray(b"mutable"),
    decimal.Decimal("1.10"),
    datetime.date(2024, 2, 29),
    datetime.time(23, 59, 58, 7),
    datetime.datetime(2024, 2, 29, 12, tzinfo=datetime.timezone(datetime.timedelta(hours=2))),
    datetime.timedelta(1, 2, 3),
    Path("name"),
    PurePosixPath("a/b"),
    PureWindowsPath("c:/d"),
    Labelled("corner", Point(1, 2)),
]


async def late(x):
    for _ in range(x * 7 % 11):
        await asyncio.sleep(0)
    return x


async def all_late(group):
    await late(group[0])
    return group


def negated(group):
    return [-x for x in group]


async def with_a_pause():
    for x in range(30):
        if x == 2:
            await asyncio.sleep(0.02)
        yield x


def breaking():
    yield from range(3)
    raise Boom


async def doubled(elements):
    async for element in elements:
        yield element
        yield -element


def tens(x):
    return ap.range(10 * x, 10 * x + x % 4 + 2)


def ragged():
    return ap.range(30).map(lambda x: np.full(x * 5 % 7 + 1, x, np.int64))


def labelled():
    return ragged().take(14).map(lambda ids: {"ids": ids, "labels": -ids})


def letters():
    return ap.from_items("abcdefghijkl")


def with_a_rare_key(make):
    numbers = ap.range(1500).map(fail_on(2, 9, 1400)).ignore_errors().map(lambda x: (x == 5, make(x)))
    return numbers.group_by_window(lambda pair: pair[0], 10).with_options(max_run_length=8)


def long_chain():
    dataset = failing()
    for _ in range(80):
        dataset = dataset.filter(lambda x: x != 4)
    return dataset


def failing():
    return ap.range(24).map(fail_on(2, 9, 17))


def uneven(i):
    return [list(range(10 * i, 10 * i + i)), tens(i).shuffle(3), tens(i).map(fail_on(21)).ignore_errors()][i % 3]


def partitioned(ranks, rank):
    return ap.from_partitions(uneven, 9, shard=(ranks, rank)).batch(6 // ranks, collate=list)


def indexed(at, index=None):
    """A reader for each kind of entry."""
    index = index or at.cache
    return [
        ap.read_text([at.data / "part-*.txt", at.data / "wide.txt"], index=index),
        ap.read_jsonl([at.data / "members.jsonl.gz", at.data / "bad.jsonl"], index=index),
        ap.read_tfrecord(at.data / "long.tfrecord.gz", index=index),
        ap.read_fixed_length(at.data / "part-0.txt", 5, index=index),
        ap.read_tar(at.data / "long.tar.gz", index=index),
        ap.read_parquet(at.data / "rows.parquet", index=index),
    ]


def all_indexed(at, index=None):
    first, *others = indexed(at, index)
    return first.concatenate(*others)


@contextlib.contextmanager
def as_indexed(data):
    """The copy of the data in that folder passes for the very files that the stored index was built from."""
    for path in data.iterdir():
        os.utime(path, (1, 1))
    with mock.patch("asyncpipe._index.builder.folder_and_name", lambda path: ("data", os.path.basename(path))):
        yield


def block_shuffled(at):
    readers = "read_text+read_jsonl+read_tfrecord+read_fixed_length+read_tar+read_parquet"
    return all_indexed(at).block_shuffle(1 << 20, seed=0, lanes=24).ignore_errors(stage=readers)


SERVED = ap.range(40).shuffle(8, seed=3)


# A name starts with the source or the operator that it is for.
class Totals:
    """Gives the total so far, and fails after the output for 3."""

    total = 0

    def process(self, number):
        self.total += number
        yield self.total
        if number == 3:
            raise Boom(number)

    def flush(self):
        return [-self.total]

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def drained(_):
    """`unique` replays from the start, and so through the places where the stages before it were emptied."""
    groups = ap.range(40).shuffle(4, seed=0).transform(Totals).ignore_errors().batch(3, collate=tuple)
    return groups.unique()


STATES = {
    "using": Case(lambda _: ap.using(contextlib.nullcontext, lambda _: ap.range(20).filter(bool)).shuffle(4, seed=0)),
    "merge": Case(lambda _: ap.merge(ap.range(9), ap.range(20, 29).map(late, 2)).shuffle(4, seed=0), sloppy=True),
    "transform": Case(lambda _: ap.range(12).transform(Totals).ignore_errors().shuffle(4, seed=0)),
    "transform-drained": Case(drained, after=2, drains=True),
    "padded_batch-timeout": Case(lambda _: ap.range(30).map(lambda x: [x] * (x % 3)).padded_batch(3, timeout=600)),
    "group_by_window-timeout": Case(
        lambda _: ap.range(20).map(late).group_by_window(lambda x: x % 3, 4, timeout=1e-6).unbatch().shuffle(4, seed=0),
        sloppy=True,
    ),
    "range": Case(lambda _: ap.range(3, 40, 3)),
    "range-unread": Case(lambda _: ap.range(9).shuffle(3), after=0),
    "range-ended": Case(lambda _: ap.range(3), after=4),
    "count": Case(lambda _: ap.count(2**70, -2).take(9)),
    "from_items": Case(lambda _: letters()),
    "from_slices": Case(lambda _: ap.from_slices({"x": np.arange(18.0).reshape(9, 2)})),
    "from_iterable": Case(lambda _: ap.from_iterable(lambda: range(9), replayable=True)),
    "from_iterable-state-dict": Case(lambda _: ap.from_iterable(Pages).with_options(max_run_length=1)),
    "from_iterable-broken": Case(
        lambda _: ap.from_iterable(breaking, replayable=True).concatenate(letters()).shuffle(6, seed=0)
    ),
    "from_cursor": Case(lambda _: ap.from_cursor(after_number).map(late, 3, sloppy=True).prefetch(4), sloppy=True),
    "from_cursor-values": Case(lambda _: ap.from_cursor(after_number).filter(bool).shuffle(4, seed=0)),
    "from_cursor-uuid-enum": Case(lambda _: ap.from_cursor(after_uuid).shuffle(4, seed=0)),
    "from_iterable-tensor": Case(pages_with_a_tensor),
    "from_iterable-witness": Case(lambda _: ap.from_iterable(Pages).shuffle(4, seed=0)),
    "list_folder": Case(lambda at: list_folder(at.data / "images").map(itemgetter("label")), after=3),
    "list_files": Case(lambda at: ap.list_files(at.data / "part-*.txt").map(os.path.basename), after=1),
    "read_text": Case(lambda at: ap.read_text(at.data / "part-*.txt"), after=8),
    "read_text-between-files": Case(lambda at: ap.read_text(at.data / "part-*.txt"), after=6),
    "read_text-utf-16": Case(lambda at: ap.read_text(at.data / "wide.txt")),
    "read_text-gzip": Case(lambda at: ap.read_text(at.data / "long.txt.gz"), after=3995),
    "read_text-missing": Case(
        lambda at: ap.read_text([at.data / "gone.txt", at.data / "part-0.txt"]).ignore_errors().shuffle(3, seed=0), 2
    ),
    "read_text-newline": Case(lambda at: ap.read_text(at.data / "stray.tsv", newline="\n"), after=2),
    "read_csv-unquoted": Case(lambda at: ap.read_csv(at.data / "quotes.tsv", quote=None), after=1),
    "read_parquet-folder": Case(lambda at: ap.read_parquet(at.data / "table"), after=4),
    "read_jsonl": Case(lambda at: ap.read_jsonl(at.data / "long.jsonl.gz"), after=3995),
    "read_csv": Case(lambda at: ap.read_csv(at.data / "long.csv.gz", types={"id": int, "price": float}), after=3995),
    "read_tfrecord": Case(lambda at: ap.read_tfrecord(at.data / "long.tfrecord.gz"), after=3995),
    "read_fixed_length": Case(
        lambda at: ap.read_fixed_length(at.data / "long.bin.gz", 400, header_bytes=4, footer_bytes=3), after=3995
    ),
    "read_tar": Case(lambda at: ap.read_tar(at.data / "long.tar.gz"), after=1195),
    "read_parquet-arrays": Case(
        lambda at: ap.read_parquet(at.data / "rows.parquet", arrays=True).shuffle(7, seed=0).batch(4), after=3
    ),
    "read_parquet": Case(lambda at: ap.read_parquet(at.data / "rows.parquet", columns=["id"]), after=25),
    "read_text-indexed": Case(lambda at: indexed(at)[0].skip(2).shuffle(seed=0).shard(2, 1).take(9)),
    "read_parquet-indexed": Case(lambda at: indexed(at)[5].split(1, 1)[0]),
    "block_shuffle": Case(lambda at: block_shuffled(at).take(7050), after=7000),
    "block_shuffle-sharded": Case(lambda at: indexed(at)[1].block_shuffle(seed=1).shard(8, 3).take(420), after=400),
    "from_partitions": Case(lambda _: partitioned(2, 1).shuffle(2, seed=0), after=1),
    "merge_states": Case(lambda _: partitioned(2, 0), 2, ranks=lambda _: [partitioned(3, rank) for rank in range(3)]),
    "merge_states-own": Case(
        lambda _: ap.range(30).shard(2, 1).shuffle(4),
        ranks=lambda _: [ap.range(30).shard(2, rank).shuffle(4) for rank in range(2)],
    ),
    "read_remote": Case(lambda at: ap.read_remote(at.url, shard=(2, 1))),
    "choose_from_datasets": Case(
        lambda _: ap.choose_from_datasets([ap.range(1), letters()], [0, 1] * 9, stop_on_empty_dataset=False)
    ),
    "sample_from_datasets": Case(lambda _: ap.sample_from_datasets([ap.range(2), letters(), tens(3)], [5, 2, 1]), 8),
    "map": Case(lambda _: ap.range(12).map(late, 3)),
    "map-at-an-error": Case(lambda _: failing(), after=3),
    "map-sloppy": Case(lambda _: ap.range(40).map(late, 6, sloppy=True), 9, sloppy=True),
    "map-sloppy-shuffled": Case(lambda _: ap.range(60).map(late, 6, sloppy=True).shuffle(9).batch(3), sloppy=True),
    "random_map": Case(lambda _: ap.range(9).random_map(lambda x, rng: int(rng.bit_generator.random_raw()), seed=1)),
    "map_batches": Case(lambda _: failing().map_batches(negated, 4).shuffle(3, seed=0), after=6),
    "map_batches-sloppy": Case(lambda _: ap.range(40).map_batches(all_late, 3, 4, sloppy=True), 10, sloppy=True),
    "map_and_batch": Case(lambda _: ap.range(20).map_and_batch(late, 3, 2), after=2),
    "filter": Case(lambda _: failing().filter(lambda x: x % 3 != 1).shuffle(4, seed=0)),
    "scan": Case(lambda _: failing().scan({"sum": 0}, lambda s, x: ({"sum": s["sum"] + x}, s["sum"]))),
    "enumerate": Case(lambda _: letters().enumerate(10).shard(2, 1), after=2),
    "pipe": Case(lambda _: failing().pipe(doubled), after=8),
    "ignore_errors": Case(lambda _: failing().ignore_errors(Boom).shuffle(6, seed=0)),
    "ignore_errors-stage": Case(lambda _: failing().map(fail_on(12), name="last").ignore_errors(stage="last")),
    "assert_cardinality": Case(lambda _: letters().filter(bool).assert_cardinality(12).shuffle(3, seed=0)),
    "flat_map": Case(lambda _: ap.range(7).flat_map(lambda x: [x] * x)),
    "flat_map-failed": Case(lambda _: failing().take(8).flat_map(tens).shuffle(4, seed=0), after=7),
    "interleave": Case(lambda _: ap.range(7).interleave(lambda x: tens(x).shuffle(2, seed=0), 3, 2), after=9),
    "interleave-files": Case(
        lambda at: ap.list_files(at.data / "part-*.txt").interleave(ap.read_text, 2, 1, 2).shuffle(4, seed=0)
    ),
    "interleave-sloppy": Case(
        lambda _: ap.range(9).interleave(lambda x: tens(x).map(late, 2, sloppy=True), 3, sloppy=True).shuffle(8),
        sloppy=True,
    ),
    "parallel_interleave": Case(lambda _: ap.range(4).parallel_interleave(lambda x: tens(x).flat_map(tens), 2), 9),
    "zip": Case(lambda _: letters().zip(ap.count(), ap.range(20).shuffle(4, seed=0))),
    "concatenate": Case(lambda _: ap.range(3).concatenate(letters(), tens(2))),
    "batch": Case(lambda _: failing().batch(5), after=3),
    "batch-timeout": Case(
        lambda _: ap.from_iterable(with_a_pause, replayable=True).batch(4, timeout=0.002).shuffle(3), 2, sloppy=True
    ),
    "padded_batch": Case(lambda _: ragged().padded_batch(4, padding_values=-1)),
    "unbatch": Case(lambda _: ap.range(14).batch(4).unbatch()),
    "rebatch": Case(lambda _: ap.range(30).batch(7).rebatch(3)),
    "window": Case(lambda _: ap.range(24).window(3, shift=2, stride=2)),
    "group_by_window": Case(lambda _: failing().group_by_window(lambda x: x % 3, 3), after=4),
    "bucket_by_sequence_length": Case(lambda _: ragged().bucket_by_sequence_length([3, 6], [4, 3, 2])),
    "group_by_window-straggler-values": Case(lambda _: with_a_rare_key(int), after=148),
    "group_by_window-straggler-stretch": Case(lambda _: with_a_rare_key(lambda x: Point(x, -x)), after=148),
    "batch_by_size": Case(lambda _: ragged().batch_by_size(12)),
    "batch_by_size-pad": Case(lambda _: ragged().batch_by_size(12, collate="pad")),
    "pack": Case(lambda _: ragged().take(14).pack(6, num_bins=3)),
    "pack-dicts": Case(lambda _: labelled().pack(6, num_bins=3, padding_value={"labels": -100})),
    "pack-concatenate": Case(lambda _: ragged().take(14).pack(5, method="concatenate")),
    "pack-concatenate-dicts": Case(lambda _: labelled().pack(5, method="concatenate").shuffle(3, seed=0)),
    "filter-long-chain": Case(lambda _: long_chain(), after=4),
    "take": Case(lambda _: letters().take(9)),
    "take_while": Case(lambda _: ap.count().take_while(lambda x: x < 9).shuffle(7, seed=0)),
    "unique": Case(lambda _: ap.range(40).unique(lambda x: x * x % 23)),
    "skip": Case(lambda _: letters().skip(3)),
    "repeat": Case(lambda _: ap.range(4).shuffle(3, seed=0).repeat(3)),
    "repeat-sloppy": Case(lambda _: ap.range(5).map(late, 3, sloppy=True).repeat(4).shuffle(8), sloppy=True),
    "shuffle": Case(lambda _: ap.range(60).shuffle(8, seed=0), after=35),
    "shuffle-draining": Case(lambda _: letters().filter(bool).shuffle()),
    "shuffle-permutation": Case(lambda _: letters().shuffle(reshuffle_each_iteration=False).repeat(2)),
    "shard": Case(lambda _: ap.range(50).shard(4, 3, remainder="pad").batch(2), after=2),
    "shard-streaming": Case(lambda _: ap.range(50).filter(bool).shard(4, 0, remainder="drop")),
    "split": Case(lambda _: ap.range(40).split(0.6, 0.4, seed=5)[1]),
    "prefetch": Case(lambda _: letters().prefetch(3)),
    "throttle": Case(lambda _: letters().throttle(1e6)),
    "progress": Case(lambda _: letters().progress(disable=True)),
    "cache": Case(lambda _: ap.range(9).shuffle(3).cache().repeat(2), after=12),
    "cache-on-disk": Case(lambda at: ap.range(9).shuffle(3).map(late).cache(at.cache).repeat(2), after=12),
    "cache-complete-contents": Case(lambda _: ap.from_items(EVERY_TYPE).cache(), 1, caches=True, warm=True),
    "cache-partial-contents": Case(
        lambda _: ap.range(20).shuffle(4).cache().repeat(2).with_options(max_run_length=1), caches=True
    ),
}

# Each job stopped at element 25, with some files whole and some elements in its journal.
JOBS = {
    "jsonl": lambda n: n,
    "text": str,
    "parquet": lambda n: {"n": n, "late": None if n < 2 else "a"},
    "tar": lambda n: {"__key__": str(n), "n": b"%d" % n},
    "tfrecord": lambda n: b"%d" % n,
}


async def run_job(kind, folder, stop=None):
    """It writes the numbers below 40 in a shuffled order, and fails on the multiples of 6."""
    calls = []

    def make(pair):
        calls.append(pair[1])
        if pair[0] == stop:
            raise SystemExit
        return JOBS[kind](fail_on(*range(0, 40, 6))(pair[1]))

    write = getattr(ap.range(40).shuffle(5, seed=0).enumerate().map(make), f"write_{kind}")
    compression = "snappy" if kind == "parquet" else "gzip"
    with contextlib.suppress(SystemExit):
        await write(
            folder / "out",
            failures=folder / "failed",
            compression=compression,
            max_file_bytes=12_000 if kind == "tar" else 200,
        )
    return calls


# An object, and the pages of it that the stored copy has.
COPIED = File("s3://bucket/folder/object", 10_000, '"tag"'), bytes(n % 251 for n in range(10_000)), (0, 2)

# These have no Python function, whose bytecode would tie the cache to one version of Python. The shuffles have no
# seed, so only what is stored can give the expected order. `after` is where the writer stopped, if it did.
CACHES = {
    "complete": Case(lambda at: ap.from_items([*PLAIN, *ARRAYS]).shuffle(4).cache(at.cache, version=1), after=100),
    "partial": Case(lambda at: ap.range(40).shuffle(8).map(str).cache(at.cache).with_options(max_run_length=1), 15),
}


@contextlib.asynccontextmanager
async def site_in(folder):
    """A copy of the data in `folder`, and a server on the loopback interface."""
    from aiohttp import test_utils

    from asyncpipe.service import make_app

    shutil.copytree(HERE / "data", folder / "data")
    with mock.patch.dict(os.environ, ASYNCPIPE_SERVICE_KEY="recorded"):
        async with test_utils.TestServer(make_app({"numbers": SERVED}), host="127.0.0.1") as server:
            yield Site(folder / "data", folder / "cache", str(server.make_url("/datasets/numbers")))


def plain(value):
    """`value` as JSON that tells types apart, and that no version of Python or NumPy spells differently."""
    kind = type(value).__name__
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return list(map(plain, value))
    if isinstance(value, (np.ndarray, np.generic)):
        items = value.tolist() if value.size < 100 else [value.shape, float(value.sum())]
        return {f"{kind} {value.dtype}": plain(items)}
    if isinstance(value, (tuple, set, frozenset)):
        return {kind: list(map(plain, value))}
    if isinstance(value, dict) or dataclasses.is_dataclass(value):
        return {kind: [[key, plain(item)] for key, item in getattr(value, "__dict__", value).items()]}
    if isinstance(value, (bytes, bytearray)):
        return {kind: value.rstrip(b" ").decode("latin-1"), "length": len(value)}
    return {"Path" if isinstance(value, Path) else kind: str(value)}


def numbers_in(values):
    """For the rest of a sloppy pass, whose order and grouping are open."""
    return sorted(number for value in values for number in np.ravel(value).tolist())


async def read(iterator, count=None):
    """Up to `count` outcomes. The cases' own failures are among them, as text."""
    found = []
    while len(found) != count:
        try:
            found.append(await anext(iterator))
        except StopAsyncIteration:
            break
        except Boom as error:
            found.append(repr(error))
    return found


def recorded(case, values):
    return numbers_in(values) if case.sloppy else plain(values)
