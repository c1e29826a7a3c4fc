"""W8 checkpoint: range(6400) -> map(150 kB array) -> shuffle(1000) -> batch(32) -> prefetch(4)

Saved after half of the batches, then restored into a newly built pipeline, which must give the same rest in the same
order. Saving is timed up to the state's bytes; tf.data can only write a file. Restoring is timed up to the first batch,
and "map calls" are those made by then, where they can be counted. An "index shuffle" permutes all indices before the
map, which needs random access.
"""

import pickle
import random
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np

from harness.spec import BEST_PEER, Panel, Target, case, scratch
from workloads.common import check_equal, import_grain, now
from workloads.loaders import Indexed

ROUNDS = 3
N, WINDOW, BATCH, LENGTH = 6_400, 1_000, 32, 37_500
calls = 0


def make(i):
    global calls
    calls += 1
    return np.full(LENGTH, i, np.int32)


def ids(batches):
    return [i for batch in batches for i in np.asarray(batch)[:, -1].tolist()]


def measure(fn, quick, **kwargs):
    """`fn` returns `start(path=None)`, which gives an iterator, and `save(iterator, path)`, which may give bytes."""
    n, window = (N // 20, WINDOW // 20) if quick else (N, WINDOW)
    start, save = fn(n, window, **kwargs)
    with tempfile.TemporaryDirectory(dir=scratch()) as folder:
        path, iterator = Path(folder) / "state", start()
        head = ids(islice(iterator, n // BATCH // 2))
        time.sleep(0.1)  # lets the buffers fill, as they would before a slow consumer
        began = now()
        state = save(iterator, path)
        save_s = now() - began
        if state is not None:
            path.write_bytes(state)
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        tail = ids(iterator)
        check_equal(sorted(head + tail), range(n))
        began, before = now(), calls
        iterator = start(path)
        first = next(iterator)
        restore_s, made = now() - began, calls - before
        check_equal(ids([first]) + ids(iterator), tail)
    return {"ms to restore": restore_s * 1e3, "ms to save": save_s * 1e3, "bytes": size, "map calls": made or None}


def asyncpipe_(n, window, index=False):
    import asyncpipe as ap

    def start(path=None):
        ds = ap.range(n).shuffle(seed=0).map(make) if index else ap.range(n).map(make).shuffle(window, seed=0)
        with ds.batch(BATCH).prefetch(4).open(state=path and path.read_bytes()) as it:
            opened[:] = [it]
            yield from it

    opened = []
    return start, lambda iterator, path: opened[0].save()


def tf_data(n, window):
    import tensorflow as tf

    def start(path=None):
        options = tf.data.Options()
        options.experimental_symbolic_checkpoint = True
        ds = tf.data.Dataset.range(n).map(lambda i: tf.fill([LENGTH], tf.cast(i, tf.int32))).shuffle(window, seed=0)
        iterator = iter(ds.batch(BATCH).prefetch(4).with_options(options))
        if path:
            tf.train.Checkpoint(iterator=iterator).read(str(path)).assert_consumed()
        return iterator

    def save(iterator, path):
        tf.train.Checkpoint(iterator=iterator).write(str(path))

    return start, save


def grain_(n, window, index=False):
    grain = import_grain()

    def start(path=None):
        ds = grain.MapDataset.range(n)
        ds = (ds.shuffle(seed=0) if index else ds).map(make).to_iter_dataset(grain.ReadOptions(0, 0))
        if not index:
            ds = grain.experimental.WindowShuffleIterDataset(ds, window_size=window, seed=0)
        iterator = iter(grain.experimental.ThreadPrefetchIterDataset(ds.batch(BATCH), prefetch_buffer_size=4))
        if path:
            iterator.set_state(pickle.loads(path.read_bytes()))
        return iterator

    return start, lambda iterator, path: pickle.dumps(iterator.get_state())


def stateful(n, window, index=False):
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Shuffled(torch.utils.data.IterableDataset):  # torchdata has no shuffle buffer
        def __iter__(self):
            buffer, rng = [], random.Random(0)
            for i in range(n):
                buffer.append(make(i))
                if len(buffer) == window:
                    yield buffer.pop(rng.randrange(window))
            while buffer:
                yield buffer.pop(rng.randrange(len(buffer)))

    def start(path=None):
        if index:
            loader = StatefulDataLoader(Indexed(make, n), BATCH, shuffle=True)
        else:
            loader = StatefulDataLoader(Shuffled(), BATCH, num_workers=1, prefetch_factor=4)
        if path:
            loader.load_state_dict(pickle.loads(path.read_bytes()))
        return iter(loader)

    return start, lambda iterator, path: pickle.dumps(iterator.state_dict())


CASES = [
    OURS := case("asyncpipe", "shuffle buffer", asyncpipe_),
    case("Grain", "window shuffle", grain_),
    case("tf.data", "shuffle buffer, symbolic checkpoint", tf_data).but(most_rounds=2),
    case("torchdata", "StatefulDataLoader, shuffle buffer, replayed", stateful).but(most_rounds=2),
    case("asyncpipe", "index shuffle", asyncpipe_, index=True).but(aside=True, most_rounds=2),
    case("Grain", "index shuffle", grain_, index=True).but(aside=True, most_rounds=2),
    case("torchdata", "StatefulDataLoader, index shuffle", stateful, index=True).but(aside=True, most_rounds=2),
]
TARGETS = [
    Target("Checkpoint of a shuffle buffer: size", OURS, "bytes", "<", 1_000),
    Target("Saving it", OURS, "ms to save", "<", 1),
    Target("Restoring it, up to the first batch", OURS, "map calls", "≤", 1_300),
    Target("Its time, over the best peer", OURS, "ms to restore", "≤", None, BEST_PEER),
]
PANELS = [Panel("Resuming a shuffled epoch", "ms to restore", more_is_better=False, job=OURS)]
