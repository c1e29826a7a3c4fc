"""Write the samples that are missing: `python -m tests.formats.write`. One that exists is never overwritten.

Run it after adding a case, or after raising a format's version, which gives that format a new folder.
"""

import asyncio
import gzip
import json
import shutil
import tempfile
from pathlib import Path

from asyncpipe.storage import folder, state
from tests.formats.cases import CACHES, HERE, STATES, read, recorded, site_in
from tests.sources.files.samples import parquet, tar, tfrecords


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
        "rows.parquet": lambda: parquet([{"id": n, "other": -n} for n in range(36)], row_group_size=10),
    }


def create(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(data)


def as_json(values):
    return ("[\n" + ",\n".join(map(json.dumps, values)) + "\n]\n").encode()


async def write_state(case, site, path):
    dataset = case.build(site)
    if case.warm:
        await dataset.to_list()
    async with dataset.open(epoch=3) as iterator:
        before = await read(iterator, case.after)
        await asyncio.sleep(0.01)  # lets buffers fill
        saved = iterator.save(caches=case.caches)
        failed = before[-1:] if before and str(before[-1]).startswith("Boom") else []  # a state stands before it
        rest = failed + await read(iterator)
    create(path, saved)
    create(path.with_suffix(".json"), as_json(recorded(case, rest)))


async def write_cache(case, site, path):
    async with case.build(site).open(epoch=3) as iterator:
        for _ in range(0, case.after, 5):
            await read(iterator, 5)
            await asyncio.sleep(0.03)  # so that there are several segments
    shutil.copytree(site.cache, path)
    create(path.with_suffix(".json"), as_json(recorded(case, await case.build(site).to_list())))


async def write_missing(root):
    """The paths that were written."""
    written = []
    for name, make in data_files().items():
        if not (path := HERE / "data" / name).exists():
            create(path, make())
            written.append(path)
    jobs = [(write_state, case, root / f"states-v{state.VERSION}" / f"{name}.state") for name, case in STATES.items()]
    jobs += [(write_cache, case, root / f"caches-v{folder.VERSION}" / name) for name, case in CACHES.items()]
    for write, case, path in jobs:
        if not path.exists():
            with tempfile.TemporaryDirectory() as scratch:
                async with site_in(Path(scratch)) as site:
                    await write(case, site, path)
            written.append(path)
    return written


if __name__ == "__main__":
    if not (paths := asyncio.run(write_missing(HERE))):
        raise SystemExit("every sample exists, and none is overwritten; add a case, or raise the format's version")
    print(*(path.relative_to(HERE) for path in paths), sep="\n")
