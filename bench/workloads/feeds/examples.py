"""Examples: a TFRecord file of `tf.Example`s with 100 numbers -> batches of 256 or 1,024

Each has 64 floats, 35 ids of one to three bytes, and a label, and is written by TensorFlow's own protobuf classes.
Both sides batch the records, and then parse each batch at once. Only tf.data is told the features.
"""

import numpy as np

from harness.spec import BEST_PEER, Target
from workloads.feeds import data, passes
from workloads.feeds.fingerprint import row_hashes
from workloads.feeds.passes import RATE, Feed, Passes

BATCH, LONG_BATCH, BLOCK, FLOATS, IDS = 256, 1024, 5_000, 64, 35


def block(rng):
    dense = rng.normal(size=(BLOCK, FLOATS)).astype(np.float32)
    return {"dense": dense, "ids": data.token_ids(rng, (BLOCK, IDS)), "label": rng.integers(1000, size=(BLOCK, 1))}


def write(path, blocks):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for columns in blocks:
            for dense, ids, label in zip(*(column.tolist() for column in columns.values()), strict=True):
                example = tf.train.Example()
                example.features.feature["dense"].float_list.value.extend(dense)
                example.features.feature["ids"].int64_list.value.extend(ids)
                example.features.feature["label"].int64_list.value.extend(label)
                writer.write(example.SerializeToString())


CORPUS = data.Corpus("examples.tfrecord", 10, block, row_hashes, write)
FEED, LONG_FEED = Feed(CORPUS, BATCH), Feed(CORPUS, LONG_BATCH)
measure, prepared = passes.measure, CORPUS.prepared


def asyncpipe_(corpus, size=BATCH):
    import asyncpipe as ap
    from asyncpipe import tfrecord

    return ap.read_tfrecord(corpus.path).batch(size, collate=list).map(tfrecord.parse_examples)


def tf_data(corpus, tuned, size=BATCH):
    import tensorflow as tf

    shapes = {"dense": ([FLOATS], tf.float32), "ids": ([IDS], tf.int64), "label": ([1], tf.int64)}
    features = {name: tf.io.FixedLenFeature(*shape) for name, shape in shapes.items()}
    ds = tf.data.TFRecordDataset(str(corpus.path), buffer_size=2**20).batch(size)
    ds = ds.map(lambda records: tf.io.parse_example(records, features), tf.data.AUTOTUNE if tuned else None)
    if tuned:
        return Passes(ds.prefetch(tf.data.AUTOTUNE).as_numpy_iterator)
    options = tf.data.Options()
    options.autotune.enabled = False
    options.threading.max_intra_op_parallelism = 1
    return Passes(ds.with_options(options).as_numpy_iterator)


CASES = [
    *FEED.ours("parse_examples", asyncpipe_),
    FEED.case("tf.data", "batch(256), then parse_example, on one thread", tf_data, tuned=False),
    FEED.case("tf.data", "batch(256), then parse_example, AUTOTUNE", tf_data, tuned=True),
    LONG := LONG_FEED.case("asyncpipe", "parse_examples of 1,024, for", asyncpipe_, size=LONG_BATCH),
    LONG_FEED.case("tf.data", "batch(1024), then parse_example, on one thread", tf_data, tuned=False, size=LONG_BATCH),
]
OURS = CASES[0]
TARGETS = [
    Target("Batches of 256, over tf.data: rate for each CPU second", OURS, RATE, "≥", 1, BEST_PEER, "(256)"),
    Target("Batches of 1,024, likewise", LONG, RATE, "≥", 1, BEST_PEER, "(1024)"),
]
