"""Write the samples that are missing: `python -m tests.formats.write`. One that exists is never overwritten.

Run it after adding a case, or after raising a format's version, which gives that format a new folder.
"""

import asyncio
import gzip
import json
import shutil
import tempfile
from pathlib import Path

import msgpack

import asyncpipe as ap
from asyncpipe._index import layout
from asyncpipe._index.folder import BESIDE_DATA
from asyncpipe._io.remote import downloads
from asyncpipe._ops.cache import folder
from asyncpipe._sinks import record
from tests.formats.cases import (
    CACHES,
    COPIED,
    HERE,
    JOBS,
    STATES,
    Site,
    all_indexed,
    as_indexed,
    read,
    recorded,
    run_job,
    site_in,
)
from tests.support.sample_files import parquet, tar, tfrecords


def data_files():
    """A long file has several blocks, so that a state holds a cursor within it."""
    rows, padding = range(4000), " " * 390
    long = {
        "txt": lambda: "".join(f"{n % 50}{padding if n < 3990 else ''}\n" for n in rows).encode(),
        "jsonl": lambda: "".join(f'{{"id": {n % 50}}}{padding}\n' for n in rows).encode(),
        "csv": lambda: (
            "Price list\n\nid;price;note\n" + "".join(f"{n % 50};1,5;{padding if n < 3990 else 'x'}\n" for n in rows)
        ).encode(),
        "tfrecord": lambda: tfrecords([f"{n % 50}{padding}".encode() for n in rows]),
        "bin": lambda: b"head" + b"".join(b"%-400d" % (n % 50) for n in rows) + b"end",
        "tar": lambda: tar((f"{n % 7}.cls", b"%d" % (n % 7)) for n in range(1200)),
    }
    return {
        **{f"part-{n}.txt": lambda n=n: "".join(f"{n}.{line}\n" for line in range(6)).encode() for n in range(3)},
        **{f"long.{suffix}.gz": lambda make=make: gzip.compress(make(), mtime=0) for suffix, make in long.items()},
        "wide.txt": lambda: "\r\n".join(f"猫{n}" for n in range(9)).encode("utf-16"),
        "stray.tsv": lambda: b"a\rb\nc\r\nd\re\nf\n",
        "quotes.tsv": lambda: b'id\ttext\n1\t"open\n2\tshut"\n3\t"Hi," she said\n',
        **{f"table/day={n}/0.parquet": lambda: parquet([{"id": n} for n in range(3)]) for n in range(3)},
        **{f"images/{n % 3}/{n}.png": bytes for n in range(6)},
        "members.jsonl.gz": lambda: b"".join(
            gzip.compress(long["jsonl"]()[at : at + 100_000], mtime=0) for at in range(0, 1_700_000, 100_000)
        ),
        "bad.jsonl": lambda: b"1\n\n{\n2\n",
        "rows.parquet": lambda: parquet([{"id": n, "other": -n} for n in range(36)], row_group_size=10),
    }


def create(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(data)


def as_json(values):
    return ("[\n" + ",\n".join(map(json.dumps, values)) + "\n]\n").encode()


async def state_and_rest(dataset, case):
    async with dataset.open(epoch=3) as iterator:
        before = await read(iterator, case.after)
        if case.drains:
            iterator.drain()
            await read(iterator)
        await asyncio.sleep(0.01)  # lets buffers fill
        saved = iterator.save(caches=case.caches)
        failed = before[-1:] if before and str(before[-1]).startswith("Boom") else []  # a state stands before it
        if case.drains:
            async with dataset.open(state=saved) as later:
                return saved, await read(later)
        return saved, failed + await read(iterator)


async def write_state(case, site, root, name):
    """A state goes to the folder of its version, which is the lowest that can hold it."""
    dataset = case.build(site)
    if case.warm:
        await dataset.to_list()
    if case.ranks is None:
        saved, rest = await state_and_rest(dataset, case)
    else:
        saved = ap.merge_states([(await state_and_rest(rank, case))[0] for rank in case.ranks(site)])
        async with dataset.open(state=saved) as iterator:
            rest = await read(iterator)
    if (path := root / f"states-v{msgpack.unpackb(saved)[1]}" / f"{name}.state").exists():
        return None
    create(path, saved)
    create(path.with_suffix(".json"), as_json(recorded(case, rest)))
    return path


async def write_cache(case, site, root, name):
    if (path := root / f"caches-v{folder.VERSION}" / name).exists():
        return None
    async with case.build(site).open(epoch=3) as iterator:
        for _ in range(0, case.after, 5):
            await read(iterator, 5)
            await asyncio.sleep(0.03)  # so that there are several segments
    shutil.copytree(site.cache, path)
    create(path.with_suffix(".json"), as_json(recorded(case, await case.build(site).to_list())))
    return path


async def write_job(root, kind):
    if (path := root / f"jobs-v{record.VERSION}" / kind).exists():
        return None
    await run_job(kind, path, stop=25)
    shutil.rmtree(path / "out" / BESIDE_DATA, ignore_errors=True)
    return path


def write_index(root):
    if (path := root / f"index-v{layout.VERSION}").exists():
        return None
    with tempfile.TemporaryDirectory() as scratch:
        data = shutil.copytree(HERE / "data", Path(scratch, "data"))
        with as_indexed(data):
            len(all_indexed(Site(data, path)))
    for lock in path.glob("*.lock"):
        lock.unlink()
    return path


def write_copy(root):
    file, data, pages = COPIED
    copy = downloads.Copy(root / f"downloads-v{downloads.VERSION}", file)
    if copy.path.parent.exists():
        return None
    copy.path.parent.mkdir()
    copy.create(copy.full_length, "gzip")
    for page in pages:
        copy.write(page, data[page * downloads.PAGE_BYTES :][: downloads.PAGE_BYTES])
    return copy.path


async def write_missing(root):
    """The paths that were written."""
    written = []
    for name, make in data_files().items():
        if not (path := HERE / "data" / name).exists():
            create(path, make())
            written.append(path)
    for write, cases in (write_state, STATES), (write_cache, CACHES):
        for name, case in cases.items():
            with tempfile.TemporaryDirectory() as scratch:
                async with site_in(Path(scratch)) as site:
                    written += filter(None, [await write(case, site, root, name)])
    written += filter(None, [await write_job(root, kind) for kind in JOBS])
    return written + list(filter(None, [write_index(root), write_copy(root)]))


if __name__ == "__main__":
    if not (paths := asyncio.run(write_missing(HERE))):
        raise SystemExit("every sample exists, and none is overwritten; add a case, or raise the format's version")
    print(*(path.relative_to(HERE) for path in paths), sep="\n")
