"""A user's service and its client, which run under any release: `asyncpipe serve service.py:...`, `service.py URL`."""

import asyncio
import json
import sys

import numpy as np

import asyncpipe as ap


async def late(x):
    await asyncio.sleep(x % 3 / 1000)
    return x


def row(x):
    if x == 7:
        raise KeyError(x)
    return {"id": x, "pixels": np.full((2, 3), x, np.uint8), "pair": (x, "a")}


def breaking():
    yield from range(3)
    raise ConnectionResetError("gone")


rows = ap.range(30).shuffle(seed=0).map(row)
sloppy = ap.range(60).map(late, 8, sloppy=True)
broken = ap.from_iterable(breaking, replayable=True)


def drain(iterator, count=None):
    found = []
    while len(found) != count:
        try:
            found.append(repr(next(iterator)))
        except StopIteration:
            break
        except (KeyError, ConnectionResetError) as error:
            found.append(repr(error))
    return found


def resumed(dataset):
    with dataset.open(epoch=1) as iterator:
        first, state = drain(iterator, 3), iterator.save()
    with dataset.open(state=state) as iterator:
        return first + drain(iterator)


if __name__ == "__main__":
    base = sys.argv[1]
    pairs = {
        "rows": (ap.read_remote(f"{base}rows"), rows),
        "a shard": (ap.read_remote(f"{base}rows", shard=(3, 1)), rows.shard(3, 1)),
        "sloppy": (ap.read_remote(f"{base}sloppy").shuffle(9), sloppy),
        "broken": (ap.read_remote(f"{base}broken"), broken),
    }
    print(json.dumps({name: [resumed(dataset) for dataset in pair] for name, pair in pairs.items()}))
