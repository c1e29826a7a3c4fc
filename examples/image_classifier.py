"""Train a small image classifier from a folder that has a subfolder for each class. Needs the extras image and torch.

    python examples/image_classifier.py [FOLDER] [--size 16] [--epochs 4] [--flip]

Without a folder, it writes one from scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin
and C. Kaynak, UCI Machine Learning Repository (1998), CC BY 4.0.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import asyncpipe as ap
from asyncpipe import image

BATCH_SIZE = 32


def write_digits(root: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (ink, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        folder = root / str(label)
        folder.mkdir(exist_ok=True)
        picture = Image.fromarray((255 - ink * 255 / 16).astype(np.uint8))
        picture.resize((48, 48), Image.BICUBIC).save(folder / f"{number}.jpg")


def make_model(classes: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(block(3, 16), block(16, 32), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(512, classes))


def to_input(images: np.ndarray) -> torch.Tensor:
    """A batch stays `uint8` until here, since floats are four times as much to move."""
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255 - 0.5


def train(root: Path, size: int, epochs: int, flip: bool) -> None:
    def augment(sample: dict, rng: np.random.Generator) -> tuple[np.ndarray, int]:
        data = Path(sample["path"]).read_bytes()
        return image.random_resized_crop(data, rng, size, scale=(0.6, 1.0), flip=flip), sample["label"]

    def crop(sample: dict) -> tuple[np.ndarray, int]:
        data = Path(sample["path"]).read_bytes()
        return image.center_crop(data, size, resize=size * 8 // 7), sample["label"]

    samples = image.list_folder(root)
    classes = 1 + max(sample["label"] for sample in samples)
    # Every fifth image of the sorted listing is held out, so each class is split in the same proportions.
    validation = samples.shard(5, 0).map(crop, ap.AUTOTUNE).batch(BATCH_SIZE)
    training = ap.from_items([sample for position, sample in enumerate(samples) if position % 5])
    batches = training.shuffle(seed=1).random_map(augment, ap.AUTOTUNE, seed=2).batch(BATCH_SIZE).prefetch()
    print(f"{len(training)} images to train on and {len(samples) - len(training)} to validate, in {classes} classes")

    torch.manual_seed(0)
    model = make_model(classes)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=epochs * len(batches))
    for epoch in range(epochs):
        model.train()
        with batches.open(epoch=epoch) as iterator:
            for images, labels in iterator:
                loss = nn.functional.cross_entropy(model(to_input(images)), torch.from_numpy(labels))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
        model.eval()
        with torch.no_grad():
            right = [model(to_input(images)).argmax(dim=1).numpy() == labels for images, labels in validation]
        print(f"epoch {epoch}: validation accuracy {np.concatenate(right).mean():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--size", type=int, default=16, help="the side of a crop, in pixels")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--flip", action="store_true", help="mirror half of the crops, which suits photographs")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # The model is too small to gain from more, and decoding can use the other cores.
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.folder is None:
            write_digits(Path(scratch))
        train(arguments.folder or Path(scratch), arguments.size, arguments.epochs, arguments.flip)
