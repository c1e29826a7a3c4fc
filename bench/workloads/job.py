"""Job: tar shards over HTTP -> shuffle -> decode -> random crop and flip -> batch(32) -> a training step

W3's 2,000 JPEGs in 20 shards, from a server on 127.0.0.1 that waits 50 ms before each answer. The shuffle holds 256
samples, before decoding where the library allows that. The step trains a linear classifier in NumPy. Every turn is the
first pass of a new process; imports are off the clock, and the start of workers is on it. Memory is the peak
proportional set size of the process and its workers, libraries included, sampled five times a second. Every image must
arrive once, with the right pixels.

In the "Pillow" rows all decode with one function, and give the very same pixels. In the "native" rows each library is
at its best: ours with `asyncpipe.image`, tf.data with the decoder that reads only the box, SPDL with its own decoder
(which needs FFmpeg's shared libraries) or with OpenCV, and DataLoader with OpenCV. They crop the same boxes, and each
image must be close to Pillow's. None antialiases at these sizes.
"""

import contextlib
import functools
import io
import os
import random
import tarfile
import urllib.request
from pathlib import Path

import numpy as np
from PIL import Image

from harness.spec import BEST_PEER, Panel, Target, case, scratch
from workloads import crops, photos
from workloads.common import Pass, batched, check, check_equal, cpu_seconds, import_grain, spdl_items
from workloads.loaders import CORES

ROUNDS, WATCH_MEMORY = 3, True
BATCH, SIDE, WINDOW, CYCLE, CLASSES, LATENCY_S = 32, 224, 256, 4, 9, 0.05


def layout(quick):
    """The number of shards, the samples in each, and their folder."""
    shards, each = (2 * CORES, 24) if quick else (20, 100)
    return shards, each, scratch(f"shards-{shards}x{each}")


def augment(sample):
    """Its randomness is keyed by the sample, so that every library must give the same pixels."""
    number = int(sample["cls"])
    rng = random.Random(number)
    with Image.open(io.BytesIO(sample["jpg"])) as image:
        side = rng.randint(image.height // 2, image.height)
        x, y = rng.randint(0, image.width - side), rng.randint(0, image.height - side)
        crop = image.resize((SIDE, SIDE), Image.BILINEAR, (x, y, x + side, y + side))
    return np.asarray(crop.transpose(Image.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else crop), number


def references_path(folder):
    return folder / "crops.npz"


def augment_by_asyncpipe(sample):
    number = int(sample["cls"])
    return crops.by_asyncpipe(sample["jpg"], number), number


def augment_in_box(crop, boxes, sample):
    number = int(sample["cls"])
    return crop(sample["jpg"], boxes[number]), number


def digest(images):
    return images[:, ::32, ::32].sum(axis=(1, 2, 3), dtype=np.int64)


def write_shards(shards, each, folder):
    photos.write(shards * each)
    digests = []
    for shard in range(shards):
        with tarfile.open(folder / f"{shard:03}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for i in range(shard * each, (shard + 1) * each):
                sample = {"cls": b"%d" % i, "jpg": Path(photos.path(i)).read_bytes()}
                digests.append(digest(augment(sample)[0][None])[0])
                for extension, data in sample.items():
                    member = tarfile.TarInfo(f"{i:06}.{extension}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    np.save(folder / "digests.npy", digests)


@contextlib.contextmanager
def prepared(quick):
    from workloads.shard_server import serving

    shards, each, folder = layout(quick)
    if not (folder / "digests.npy").exists():
        write_shards(shards, each, folder)
    # The boxes come from our own code, so they are found again when that draws others.
    if not crops.references_hold(references_path(folder)):
        crops.write_references(shards * each, references_path(folder))
    with serving(folder, LATENCY_S) as url:
        yield {"BENCH_SHARDS": url, "OPENBLAS_NUM_THREADS": "1"}  # idle BLAS threads spin


def measure(fn, quick, native=False, **kwargs):
    def step(batch):
        images, numbers = map(np.asarray, batch)
        check(images.shape[1:] == (SIDE, SIDE, 3) and images.dtype == np.uint8, "the images have the wrong form")
        x = images[:, ::8, ::8].reshape(len(images), -1).astype(np.float32) / 255 - 0.5
        logits = x @ weights
        p = np.exp(logits - logits.max(axis=1, keepdims=True))
        p /= p.sum(axis=1, keepdims=True)
        p[np.arange(len(x)), numbers % CLASSES] -= 1
        weights[:] -= 0.01 / len(x) * (x.T @ p)
        if native:
            sampled.append(crops.samples(images))
        return np.column_stack([numbers, digest(images)])

    shards, each, folder = layout(quick)
    urls = [f"{os.environ['BENCH_SHARDS']}/{shard:03}.tar" for shard in range(shards)]
    random.Random(0).shuffle(urls)
    weights = np.zeros(((SIDE // 8) ** 2 * 3, CLASSES), np.float32)
    sampled, references = [], np.load(references_path(folder))
    if native:
        kwargs["boxes"] = references["boxes"].tolist()
    batches = fn(urls, **kwargs)
    cpu = cpu_seconds()
    done = Pass(batches, step)
    cpu = cpu_seconds() - cpu
    numbers, digests = done.joined().T
    check_equal(np.sort(numbers), np.arange(shards * each))
    if native:
        crops.check_pixels(np.concatenate(sampled), references["thumbnails"][numbers])
    else:
        check_equal(digests, np.load(folder / "digests.npy")[numbers])
    rates = {"images/s": done.rate, "images/CPU s": len(numbers) / cpu, "steady": done.steady_rate}
    return {**rates, "ms to first batch": done.first_ms}


def asyncpipe_(urls, executor, augment=augment):
    import fsspec.implementations.http  # noqa: F401  (imported on first use otherwise, which is on the clock)

    import asyncpipe as ap

    samples = ap.from_items(urls).interleave(ap.read_tar, CYCLE, num_parallel_calls=ap.AUTOTUNE).shuffle(WINDOW, seed=0)
    return samples.map(augment, ap.AUTOTUNE, executor=executor).batch(BATCH).prefetch()


def dataloader(urls, workers, augment=augment):
    import webdataset as wds
    from torch.utils.data import DataLoader

    def batches():
        share = WINDOW // workers
        samples = wds.WebDataset(urls, shardshuffle=False, empty_check=False).shuffle(share, initial=share)
        yield from DataLoader(samples.map(augment).batched(BATCH), batch_size=None, num_workers=workers)

    return batches()


def download(url):
    """For Grain and SPDL, which have no reader of remote tar files."""
    with urllib.request.urlopen(url) as response:
        return response.read()


def samples_of(members):
    return [{name[-3:]: data for name, data in pair} for pair in batched(members, 2)]


def untar(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return samples_of((member.name, tar.extractfile(member).read()) for member in tar)


def grain_(urls, workers=0):
    """Its iterators map in one thread, so without workers each shard's thread decodes, before the shuffle."""
    grain = import_grain()

    def shard(url):
        samples = grain.MapDataset.source(untar(download(url)))
        return (samples if workers else samples.map(augment)).to_iter_dataset(grain.ReadOptions(0, 0))

    def batches():
        ds = grain.experimental.InterleaveIterDataset(
            grain.MapDataset.source(urls).map(shard),
            cycle_length=CORES + 1,
            num_make_iter_threads=CYCLE,
            make_iter_buffer_size=CYCLE,
            iter_buffer_size=BATCH,
        )
        ds = grain.experimental.WindowShuffleIterDataset(ds, window_size=WINDOW // (workers or 1), seed=0)
        if workers:
            options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=2)
            ds = ds.map(augment).batch(BATCH).mp_prefetch(options)
        else:
            ds = grain.experimental.ThreadPrefetchIterDataset(ds.batch(BATCH), prefetch_buffer_size=4)
        with contextlib.closing(iter(ds)) as iterator:
            yield from iterator

    return batches()


def shuffled(items):
    buffer, rng = [], random.Random(0)
    for item in items:
        buffer.append(item)
        if len(buffer) == WINDOW:
            yield buffer.pop(rng.randrange(WINDOW))
    rng.shuffle(buffer)
    yield from buffer


def spdl_(urls, augment=augment):
    """It has no shuffle, so one pipeline downloads, a generator shuffles, and another decodes a batch in each task."""
    from spdl.io import iter_tarfile
    from spdl.pipeline import PipelineBuilder

    def fetch(url):
        return samples_of(iter_tarfile(io.BytesIO(download(url))))

    def decode(samples):
        return tuple(map(np.array, zip(*map(augment, samples), strict=True)))

    shards = spdl_items(PipelineBuilder().add_source(urls).pipe(fetch, concurrency=CYCLE), threads=CYCLE + 1, sink=2)
    groups = batched(shuffled(sample for shard in shards for sample in shard), BATCH)
    return spdl_items(PipelineBuilder().add_source(groups).pipe(decode, concurrency=CORES), threads=CORES + 2, sink=3)


def native_asyncpipe(urls, boxes):
    augment_by_asyncpipe(first_sample())  # imports the decoder, off the clock
    return asyncpipe_(urls, "thread", augment_by_asyncpipe)


def native_peer(urls, boxes, library, crop, **kwargs):
    if crop is crops.by_opencv:
        import cv2

        cv2.setNumThreads(0)  # The library's own threads or workers fill the cores.
    augment = functools.partial(augment_in_box, crop, boxes)
    augment(first_sample())  # imports the decoder, off the clock
    return library(urls, augment=augment, **kwargs)


def first_sample():
    return {"cls": b"0", "jpg": Path(photos.path(0)).read_bytes()}


def tf_data(urls, boxes):
    """It has no reader of tar files, so a Python function fetches each shard and splits it with SPDL's parser."""
    import tensorflow as tf
    from spdl.io import iter_tarfile

    def fetch(url):
        samples = samples_of(iter_tarfile(io.BytesIO(download(url.decode()))))
        return np.array([sample["jpg"] for sample in samples], object), np.array([int(s["cls"]) for s in samples])

    def shard(url):
        return tuple(tf.ensure_shape(part, [None]) for part in tf.numpy_function(fetch, [url], (tf.string, tf.int64)))

    def decode(data, number):
        return crops.by_tensorflow(data, tf.gather(table, number)), number

    def batches():
        yield from ds

    table = tf.constant(boxes)
    ds = tf.data.Dataset.from_tensor_slices(urls).map(shard, CYCLE, deterministic=False).unbatch().shuffle(WINDOW)
    ds = ds.map(decode, tf.data.AUTOTUNE, deterministic=False).batch(BATCH).prefetch(tf.data.AUTOTUNE)
    return batches()


def pillow(peer, config, fn, **kwargs):
    return case(peer, f"Pillow, {config}", fn, **kwargs).but(cold=True)


def native(peer, config, fn, **kwargs):
    return case(peer, f"native, {config}", fn, native=True, **kwargs).but(cold=True)


CASES = [
    OURS := pillow("asyncpipe", "threads, AUTOTUNE", asyncpipe_, executor="thread"),
    pillow("asyncpipe", "processes, AUTOTUNE", asyncpipe_, executor="process").but(most_rounds=2),
    pillow("SPDL", f"{CORES} threads, a task for each batch", spdl_),
    pillow("DataLoader", f"webdataset, {2 * CORES} workers", dataloader, workers=2 * CORES),
    pillow("DataLoader", f"webdataset, {CORES} workers", dataloader, workers=CORES).but(most_rounds=2),
    pillow("Grain", f"{CORES + 1} threads", grain_),
    pillow("Grain", f"{CORES} workers", grain_, workers=CORES).but(most_rounds=2),
    NATIVE := native("asyncpipe", "asyncpipe.image", native_asyncpipe),
    native("tf.data", "decode_and_crop_jpeg, AUTOTUNE", tf_data),
    native("SPDL", "OpenCV, a task for each batch", native_peer, library=spdl_, crop=crops.by_opencv),
    native("SPDL", "spdl.io, a task for each batch", native_peer, library=spdl_, crop=crops.by_spdl),
    native(
        "DataLoader", "OpenCV, webdataset", native_peer, library=dataloader, crop=crops.by_opencv, workers=2 * CORES
    ),
]
TARGETS = [
    Target("Tar shards to a training step, all using Pillow: rate", OURS, "images/s", "≥", 1, BEST_PEER, "Pillow"),
    Target("Its rate for each CPU second", OURS, "images/CPU s", "≥", None, BEST_PEER, "Pillow"),
    Target("Its start", OURS, "ms to first batch", "≤", None, among="Pillow"),
    Target("Its memory", OURS, "peak MB", "≤", None, among="Pillow"),
    Target("Each library at its best: rate", NATIVE, "images/s", "≥", 1.2, BEST_PEER, "native"),
    Target("Its rate for each CPU second", NATIVE, "images/CPU s", "≥", None, BEST_PEER, "native"),
]
PANELS = [
    Panel("Images from tar shards, with Pillow", "images/s", among="Pillow"),
    Panel("Images from tar shards", "images/s", among="native", job=NATIVE),
]
