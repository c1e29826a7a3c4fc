"""Train a classifier of handwritten digits from TFRecord shards, without TensorFlow. Needs scikit-learn.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, UCI Machine
Learning Repository (1998), CC BY 4.0.
"""

import asyncio
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import asyncpipe as ap
from asyncpipe import tfrecord

SHARDS = 4
TEST_IMAGES = 360
EPOCHS = 10
LEARNING_RATE = 1.0


def write_shards(folder: Path) -> None:
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    parts = {f"train-{shard}": order[TEST_IMAGES + shard :: SHARDS] for shard in range(SHARDS)}
    for name, rows in {**parts, "test": order[:TEST_IMAGES]}.items():
        with tfrecord.Writer(folder / f"{name}.tfrecord.gz", compression="gzip") as writer:
            for row in rows:
                pixels = images[row].astype(np.uint8)
                writer.write(tfrecord.encode_example({"pixels": pixels, "label": labels[row]}))


def decode(records: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    batch = tfrecord.parse_examples(records)  # each feature has a row for each record
    return batch["pixels"] / 16 - 0.5, batch["label"][:, 0]


async def train(folder: Path) -> None:
    batches = (
        ap.list_files(folder / "train-*.tfrecord.gz")
        .shuffle(seed=0)
        .interleave(ap.read_tfrecord, cycle_length=SHARDS, num_parallel_calls=ap.AUTOTUNE)
        .shuffle(500, seed=0)
        .batch(32)
        .map(decode)
        .prefetch()
    )
    test = ap.read_tfrecord(folder / "test.tfrecord.gz").batch(128).map(decode)

    weights = np.zeros((64, 10))  # softmax regression
    for epoch in range(EPOCHS):
        async with batches.open(epoch=epoch) as iterator:
            async for images, labels in iterator:
                scores = images @ weights
                odds = np.exp(scores - scores.max(axis=1, keepdims=True))
                error = odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels]
                weights -= LEARNING_RATE / (1 + epoch / 4) * images.T @ error / len(labels)
        right = [(images @ weights).argmax(axis=1) == labels async for images, labels in test]
        print(f"epoch {epoch}: test accuracy {np.concatenate(right).mean():.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_shards(Path(scratch))
        asyncio.run(train(Path(scratch)))
