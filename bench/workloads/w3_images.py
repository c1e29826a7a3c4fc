"""W3 JPEG decoding: 2,000 files of 500 x 375 -> decode -> resize to 224 x 224 -> batch(32)

Pillow with its bilinear resize, unless the row says native; the files are in the page cache. "images/s" includes the
start of workers, and "steady" begins at the first batch. "% useful" is the share of all cores' time that was spent
inside the mapped function. The serial floor reads a quarter of the files.
"""

import contextlib

import numpy as np
from PIL import Image

from harness.spec import BEST_PEER, Panel, Target, case
from workloads import loaders, photos, useful
from workloads.common import Pass, check, check_equal
from workloads.loaders import CORES

ROUNDS = 3
N, QUICK_N, BATCH, SIDE = 2_000, 96, 32, 224


@useful.metered
def load(i):
    return decode(i)


def decode(i):
    with Image.open(photos.path(i)) as image:
        return np.asarray(image.resize((SIDE, SIDE), Image.BILINEAR))


def digest(batch):
    check(batch.shape[1:] == (SIDE, SIDE, 3) and batch.dtype == np.uint8, f"a batch of {batch.shape} {batch.dtype}")
    return batch[:, ::32, ::32].sum(axis=(1, 2, 3))


def digests_path(quick):
    return photos.FOLDER / f"digests-{QUICK_N if quick else N}.npy"


@contextlib.contextmanager
def prepared(quick):
    for small in {True, quick}:
        n = QUICK_N if small else N
        photos.write(n)
        if not digests_path(small).exists():
            np.save(digests_path(small), Pass(loaders.serial(decode, n, BATCH), digest).joined())
    yield


def measure(fn, quick, n=N, unordered=False, native=False, **kwargs):
    n = QUICK_N if quick else n
    useful.reset()
    done = Pass(fn(load, n, BATCH, **kwargs), digest)
    got, expected = done.joined(), np.load(digests_path(quick))[:n]
    if native:  # another decoder and filter give slightly other pixels
        check(len(got) == n and np.abs(got / expected - 1).mean() < 0.03, "the images are not those of the files")
    else:
        check_equal(*((np.sort(got), np.sort(expected)) if unordered else (got, expected)))
    share = {} if native else useful.columns(n, done.rate)
    return {"images/s": done.rate, "steady": done.steady_rate, **share, "ms to first batch": done.first_ms}


def tf_native(_, n, size):
    import tensorflow as tf

    def op(path):
        image = tf.io.decode_jpeg(tf.io.read_file(path), channels=3)
        return tf.cast(tf.image.resize(image, (SIDE, SIDE)), tf.uint8)

    ds = tf.data.Dataset.from_tensor_slices([photos.path(i) for i in range(n)])
    return loaders.tf_batches(ds.map(op, num_parallel_calls=tf.data.AUTOTUNE).batch(size).prefetch(tf.data.AUTOTUNE))


CASES = [
    SERIAL := case("floor", "serial", loaders.serial, n=N // 4),
    THREADS := case("asyncpipe", "threads, AUTOTUNE", loaders.asyncpipe_, executor="thread"),
    PROCESSES := case("asyncpipe", "warm processes, AUTOTUNE", loaders.asyncpipe_, executor="process"),
    case("torchdata", f"{CORES} threads, a task for each batch", loaders.nodes),
    case("DataLoader", f"{CORES} workers", loaders.dataloader),
    case("SPDL", f"{CORES} threads, a task for each batch, unordered", loaders.spdl_, unordered=True),
    case("Grain", f"{CORES + 1} threads", loaders.grain_, threads=CORES + 1),
    case("tf.data", "Pillow, AUTOTUNE", loaders.tf_python),
    case("tf.data", "native, no antialiasing, AUTOTUNE", tf_native, native=True).but(aside=True),
    case("ThreadPoolExecutor", "a task for each batch", loaders.standard_pool, threads=True).but(aside=True),
]
TARGETS = [
    Target("JPEG decoding in threads: the cores' time", THREADS, "% useful", "≥", 96),
    Target("Rate, over the best peer that uses Pillow", THREADS, "images/s", ">", 1, over=BEST_PEER),
    Target("Rate, over serial", THREADS, "images/s", "≥", 1.7, over=SERIAL),
    Target("In warm processes: the cores' time", PROCESSES, "% useful", "≥", 96),
    Target("Their rate, over the best peer that uses Pillow", PROCESSES, "images/s", ">", 1, over=BEST_PEER),
]
PANELS = [Panel("W3 JPEG decoding, Pillow", "images/s")]
