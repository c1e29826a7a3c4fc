"""`Loader` beside `DataLoader`: the rate over a Hugging Face `Dataset`, and the wait for the first batch from workers.

    python bench/loader.py

The rates are without workers and with no step, so working ahead gains nothing. Each first batch has a new process.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from asyncpipe.torch import Loader

ROWS = 20_000
BATCH = 32
WORKERS = 2
LOADERS = {"DataLoader": DataLoader, "Loader": Loader}


def stack(rows):
    return {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}


def epoch_seconds(cls, dataset, **options) -> float:
    started = time.perf_counter()
    labels = [batch["label"] for batch in cls(dataset, BATCH, **options)]
    seconds = time.perf_counter() - started
    if torch.cat(labels).sort().values.tolist() != list(range(ROWS)):
        raise AssertionError(f"{cls.__name__} gave the wrong rows")
    return seconds


def rates(rounds: int) -> None:
    import datasets

    ids = np.random.default_rng(0).integers(0, 30_000, (ROWS, 64))
    table = datasets.Dataset.from_dict({"ids": ids.tolist(), "label": range(ROWS)})
    cases = {
        'with_format("torch")': (table.with_format("torch"), None),
        "no format": (table, None),
        "a collate_fn": (table, stack),
    }
    print("| Dataset | Order | Rate, over DataLoader's | Range over rounds |\n|---|---|---:|---:|")
    for name, (dataset, collate_fn) in cases.items():
        for shuffle in (False, True):
            ratios = []
            for _ in range(rounds):
                theirs, ours = (
                    epoch_seconds(cls, dataset, shuffle=shuffle, collate_fn=collate_fn) for cls in LOADERS.values()
                )
                ratios.append(theirs / ours)
            order = "shuffled" if shuffle else "in order"
            print(f"| {name} | {order} | {statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |")


def first_batch(name: str, setup_seconds: float) -> float:
    loader = LOADERS[name](TensorDataset(torch.arange(1000)), BATCH, num_workers=WORKERS)
    time.sleep(setup_seconds)  # As a program builds its model.
    started = time.perf_counter()
    (batch,) = next(iter(loader))
    seconds = time.perf_counter() - started
    if batch.tolist() != list(range(BATCH)):
        raise AssertionError(f"{name} gave the wrong batch")
    return seconds


def first_batches(rounds: int) -> None:
    print(f"\n| First batch from {WORKERS} workers | {' | '.join(LOADERS)} |\n|---|---:|---:|")
    for setup_seconds in (0, 5):
        seconds = {name: [] for name in LOADERS}
        for _ in range(rounds):
            for name in LOADERS:
                command = [sys.executable, __file__, "--first-batch", name, str(setup_seconds)]
                seconds[name].append(float(subprocess.check_output(command)))
        cells = " | ".join(f"{statistics.median(own):.2f} s" for own in seconds.values())
        print(f"| {setup_seconds} s after the loader was built | {cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5, help="the median is shown (default: %(default)s)")
    parser.add_argument("--first-batch", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.first_batch:
        print(first_batch(arguments.first_batch[0], float(arguments.first_batch[1])))
        return
    rates(arguments.rounds)
    first_batches(arguments.rounds)


if __name__ == "__main__":
    main()
