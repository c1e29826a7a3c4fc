"""A user's program that runs under any release: `program.py write`, and later `program.py check`, in one folder.

It imports only public names, and the sample pipelines that came with the release. `write` stores everything that the
release can store, with what it expects from each. `check` opens them, and prints what differs as JSON.
"""

import argparse
import asyncio
import collections
import dataclasses
import functools
import importlib
import inspect
import json
import os
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import torch

import asyncpipe as ap
from asyncpipe import AUTOTUNE, DataError, Retry, read_text, tfrecord
from asyncpipe.autotune import Model
from asyncpipe.tfrecord import parse_example
from asyncpipe.torch import Loader
from tests.formats.cases import STATES, Case, Site, plain, read, recorded, site_in

MODULES = ["", ".autotune", ".dask", ".service", ".testing", ".tfrecord", ".torch"]
EXPECTED = Path("expected.json")

SCALE, SETTINGS, RETRY = 3, argparse.Namespace(shift=2, unread=object()), Retry(2, on=DataError)
LOG, COUNTS, BY_PARITY, LOCK = [], collections.Counter(), {}, threading.Lock()
calls, model = 0, None


def helper(x):
    return x * SCALE + SETTINGS.shift


def augment(x, rng):
    return np.float32(helper(x) + rng.random())


async def augment_later(x, rng):
    return augment(x, rng)


def note(log, x):
    log.append(x)


def counted(x):
    global calls
    with LOCK:
        calls += 1
    note(LOG, x)
    COUNTS["seen"] += 1
    COUNTS[x] = COUNTS.get(x, 0) + 1
    BY_PARITY.setdefault(x % 2, []).append(x)
    return helper(x)


def with_a_model(x):
    global model
    if model is None:
        model = np.arange(4, dtype=np.int16)
    return model * x


def opened(path):
    return read_text(path).map(str.upper, AUTOTUNE, retries=RETRY)


@dataclasses.dataclass
class Tokenizer:
    vocabulary: dict
    calls: int = 0
    table: object = None

    def __call__(self, x):
        self.calls += 1
        if self.table is None:
            self.table = sorted(self.vocabulary)
        return self.encode(x)

    def encode(self, x):
        return np.array([self.vocabulary["a"], x], np.uint8)


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return {"x": np.float32(index**2), "id": index}


class Pages(torch.utils.data.IterableDataset):
    """It also serves as a sampler."""

    page = 0

    def __iter__(self):
        while self.page < 9:
            self.page += 1
            yield self.page
        self.page = 0

    def state_dict(self):
        return {"page": self.page}

    def load_state_dict(self, state):
        self.page = state["page"]


class OwnLoader(Loader):
    def __init__(self):
        self.before = 1
        super().__init__(
            range(9), None, sampler=[3, 1, 4, 1, 5, 8], collate_fn=helper, num_workers=1, prefetch_factor=2
        )
        self.after = 2


def shuffled_loader():
    return Loader(range(9), None, shuffle=True, generator=torch.Generator().manual_seed(1))


READERS = {
    "text": (ap.read_text, "part-*.txt"),
    "jsonl": (ap.read_jsonl, "long.jsonl.gz"),
    "csv": (ap.read_csv, "long.csv.gz"),
    "tfrecord": (ap.read_tfrecord, "long.tfrecord.gz"),
    "fixed": (functools.partial(ap.read_fixed_length, record_bytes=400, header_bytes=4, footer_bytes=3), "long.bin.gz"),
    "tar": (ap.read_tar, "long.tar.gz"),
    "parquet": (ap.read_parquet, "rows.parquet"),
}


def interleaved(reader, pattern):
    return lambda at: ap.list_files(at.data / pattern).interleave(reader, 2).take(30).shuffle(8, seed=1)


def numbers(step):
    return lambda _: step(ap.range(20).shuffle(seed=2))


OWN = {
    **{f"interleaved {name}": interleaved(*reader) for name, reader in READERS.items()},
    "a function that opens files": interleaved(opened, "part-*.txt"),
    "a relative pattern": lambda _: ap.read_text("data/part-{0..1}*"),
    "file URLs": lambda at: ap.read_text(f"file://{at.data}/part-*.txt"),
    "listed URLs": lambda at: ap.list_files(f"file://{at.data}/**/part-?.txt").flat_map(ap.read_text),
    "paths in a list": lambda at: ap.from_items(sorted(at.data.glob("part-*"))).flat_map(ap.read_text),
    "parse_example": lambda _: ap.read_tfrecord("examples.tfrecord").map(parse_example).batch(2),
    "parse_example in a function": lambda _: ap.read_tfrecord("examples.tfrecord").map(lambda r: parse_example(r)),
    "a source as a function": lambda _: ap.range(6).flat_map(ap.range),
    "a method of a dataset": lambda _: ap.range(6).flat_map(ap.count().take),
    "random_map": numbers(lambda ds: ds.random_map(augment, seed=0).batch(2)),
    "random_map of a coroutine": numbers(lambda ds: ds.random_map(augment_later, 2, seed=0)),
    "a function": numbers(lambda ds: ds.map(helper)),
    "a partial": numbers(lambda ds: ds.map(functools.partial(np.full, 2, dtype=np.int8))),
    "a function that counts": numbers(lambda ds: ds.map(counted)),
    "a function that loads a model": numbers(lambda ds: ds.map(with_a_model)),
    "a callable object": numbers(lambda ds: ds.map(Tokenizer({"a": 1}))),
    "a bound method": numbers(lambda ds: ds.map(Tokenizer({"a": 2}).encode)),
    "a loader as a source": lambda _: ap.from_iterable(Loader(ap.range(9), device=None), replayable=True),
    "a shuffled loader as a source": lambda _: ap.from_iterable(shuffled_loader(), replayable=True),
    "a subclass of Loader as a source": lambda _: ap.from_iterable(OwnLoader(), replayable=True),
}
CASES = STATES | {name: Case(build) for name, build in OWN.items()}
# A server has another address each time, and an unseeded stage another order.
UNCACHED = {"read_remote"}
UNSEEDED = {"range-unread", "sample_from_datasets", "shuffle-draining", "shuffle-permutation"}
UNSEEDED |= {name for name in STATES if name.startswith("cache")}
LOADERS = {
    "a torch dataset": lambda: Loader(Squares(), batch_size=3, shuffle=True),
    "workers": lambda: Loader(Squares(), batch_size=3, shuffle=True, num_workers=1),
    "a stream": lambda: Loader(Pages(), batch_size=2, collate_fn=lambda pages: {"id": torch.tensor(pages)}),
    "a sampler": lambda: Loader(Squares(), batch_size=2, sampler=Pages()),
    "a pipeline": lambda: Loader(ap.range(14).shuffle(seed=0).random_map(augment, seed=0).batch(3)),
}


def tuned():
    async def wait(x):
        await asyncio.sleep(0.001)
        return x

    return ap.range(300).map(wait, AUTOTUNE).with_options(model_dir="models")


def public_names():
    modules = [importlib.import_module(f"asyncpipe{suffix}") for suffix in MODULES]
    names = [[module.__name__, name] for module in modules for name in module.__all__]
    return names + [["asyncpipe", "Dataset", name] for name in vars(ap.Dataset) if not name.startswith("_")]


def using(module, *attributes):
    """A pipeline that calls nothing, and whose identity holds one public object."""
    value = functools.reduce(getattr, attributes, importlib.import_module(module))
    return ap.range(0).map(functools.partial(value) if inspect.isfunction(value) else lambda _: value)


def cached(case, site, folder):
    """Failures would keep a pass from being published."""
    return case.build(site).ignore_errors(on_error=lambda *_: None).cache(folder)


async def whole(dataset, **how):
    async with dataset.open(**how) as iterator:
        return await read(iterator), iterator.stats()


def tensors(batches):
    def describe_chain(value):
        return {key: describe_chain(item) for key, item in value.items()} if isinstance(value, dict) else value.numpy()

    return plain([describe_chain(batch) for batch in batches])


async def write(site):
    with tfrecord.Writer("examples.tfrecord") as writer:
        for n in range(15):
            writer.write(tfrecord.encode_example({"id": n, "score": [n / 2, 1.0], "name": str(n)}))
    expected = {"names": public_names()}
    for name, case in CASES.items():
        expected[name] = found = {}
        async with case.build(site).open(epoch=3) as iterator:
            before = await read(iterator, case.after)
            found["state"] = iterator.save(caches=case.caches).hex()
            rest = await read(iterator)
        failed = [outcome for outcome in before[-1:] if str(outcome).startswith("Boom")]  # a state stands before it
        found["rest"], found["order"] = recorded(case, failed + rest), recorded(case, before + rest)
        if name not in UNCACHED:
            found["cache"] = plain((await whole(cached(case, site, f"caches/{name}")))[0])
        if name in OWN:
            await whole(cached(case, site, f"partial/{name}").take(4))
    for path in expected["names"]:
        await using(*path).cache("public").to_list()
    for name, make in LOADERS.items():
        loader = make()
        list(loader)
        batches = iter(loader)
        next(batches)
        torch.save(loader.state_dict(), f"{name}.pt")
        expected[name + " in a loader"] = tensors([*batches, *loader])
    await tuned().to_list()
    EXPECTED.write_text(json.dumps(expected))


async def check(site):
    expected = json.loads(EXPECTED.read_text())
    problems = {kind: [] for kind in ("states", "orders", "caches", "partial caches", "names", "loaders", "models")}

    def expect(kind, name, holds):
        if not holds:
            problems[kind].append(name)

    # Before anything else has called the functions, as in a job that starts with its cache.
    for name, case in CASES.items():
        if name not in UNCACHED:
            values, stats = await whole(cached(case, site, f"caches/{name}"))
            expect("caches", name, plain(values) == expected[name]["cache"] and len(stats) == 1)
    for name in OWN:
        values, stats = await whole(cached(CASES[name], site, f"partial/{name}"))
        carried_on = len(os.listdir(f"partial/{name}")) == 1 and stats[-2].elements <= len(values) - 4
        expect("partial caches", name, plain(values) == expected[name]["cache"] and carried_on)
    for name, case in CASES.items():
        values, _ = await whole(case.build(site), state=bytes.fromhex(expected[name]["state"]))
        expect("states", name, recorded(case, values) == expected[name]["rest"])
        if name not in UNSEEDED:
            values, _ = await whole(case.build(site), epoch=3)
            expect("orders", name, recorded(case, values) == expected[name]["order"])
    for path in expected["names"]:
        folders = len(os.listdir("public"))
        await using(*path).cache("public").to_list()
        expect("names", ".".join(path), len(os.listdir("public")) == folders)
    for name, make in LOADERS.items():
        loader = make()
        loader.load_state_dict(torch.load(f"{name}.pt", weights_only=True))
        expect("loaders", name, tensors([*loader, *loader]) == expected[name + " in a loader"])
    (path,) = Path("models").iterdir()
    learnt = Model.load(path).notes["settings"]
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        await tuned().to_list()
    complaints = [warning for warning in warned if "tuner" in str(warning.message)]
    expect("models", path.name, learnt and not complaints and list(Path("models").iterdir()) == [path])
    print(json.dumps({"package": ap.__file__, "cases": len(CASES), "problems": problems}))


async def main(command):
    here = Path.cwd()
    async with site_in(here / command) as served:
        if command == "write":
            served.data.rename("data")
        await {"write": write, "check": check}[command](Site(here / "data", here / "cache", served.url))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
