"""Train a network on two ranks, kill the job in mid-epoch, and resume it. Needs torch and scikit-learn.

    python examples/distributed_training.py [FOLDER]

Resumed on two ranks, the job ends with the weights of an uninterrupted one, bit for bit. Resumed on three, it still
sees each image once an epoch, in the same global batches, so the weights differ by rounding only.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, UCI Machine
Learning Repository (1998), CC BY 4.0.
"""

import argparse
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

import asyncpipe as ap
from asyncpipe.torch import Loader

TRAIN_IMAGES = 1500  # the rest are for the test
GLOBAL_BATCH = 48  # over all ranks
EPOCHS = 5
SAVE_EVERY = 10  # steps
KILL_AT = 77  # the last checkpoint is then in the middle of the third epoch

digits = load_digits()
order = np.random.default_rng(0).permutation(len(digits.target))
IMAGES, LABELS = (digits.images[order, None] / 8 - 1).astype(np.float32), digits.target[order]


def augment(index: int, rng: np.random.Generator) -> dict:
    noise = rng.normal(0, 0.1, IMAGES[index].shape).astype(np.float32)
    return {"index": index, "image": IMAGES[index] + noise, "label": LABELS[index]}


def make_loader(ranks: int, rank: int) -> Loader:
    # Only a map and one batch follow the shard, so any rank's state resumes the job on any number of ranks.
    return Loader(
        ap.range(TRAIN_IMAGES)
        .shuffle(seed=0)
        .shard(ranks, rank, remainder="drop")
        .random_map(augment, seed=0)
        .batch(GLOBAL_BATCH // ranks)
    )


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.Tanh(), nn.Conv2d(16, 16, 3), nn.Tanh(), nn.Flatten(), nn.Linear(576, 10)
    )


def train(ranks: int, rank: int, path: Path, after_step) -> None:
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": make_loader(ranks, rank)}
    step = 0
    seen = torch.zeros(EPOCHS, TRAIN_IMAGES, dtype=torch.int32)  # only to show that no image is lost or repeated
    if path.exists():
        checkpoint = torch.load(path, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        step = checkpoint["step"]
        if rank == 0:
            seen = checkpoint["seen"]

    def save() -> None:
        dist.all_reduce(total := seen.clone())
        if rank == 0:
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**states, "step": step, "seen": total}, draft := path.with_suffix(".draft"))
            draft.replace(path)  # a kill leaves the old checkpoint or the new one, never half of one

    loader, parallel_model = parts["loader"], nn.parallel.DistributedDataParallel(model)
    for epoch in range(loader.epoch, EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel_model(batch["image"]), batch["label"]).backward()
            optimizer.step()
            seen[epoch] += batch["index"].bincount(minlength=TRAIN_IMAGES)
            step += 1
            if step % SAVE_EVERY == 0:
                save()
            after_step(step)
    save()


def run_rank(ranks: int, rank: int, path: Path, store: Path, kill_at: int | None, together) -> None:
    def after_step(step: int) -> None:
        if step == kill_at:
            together.wait()  # as if the machine had lost power
            os.kill(os.getpid(), signal.SIGKILL)

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=2), world_size=ranks, rank=rank)
    train(ranks, rank, path, after_step)
    dist.barrier()
    dist.destroy_process_group()


def launch(ranks: int, path: Path, kill_at: int | None = None) -> None:
    """Stands in for torchrun. This process has computed nothing with torch yet, so on Linux it can fork."""
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    together = context.Barrier(ranks)
    torch.optim.SGD([torch.empty(0)])  # the first optimizer spends seconds on imports, which forked ranks then skip
    with tempfile.TemporaryDirectory() as scratch:
        shared = path, Path(scratch, "store"), kill_at, together
        processes = [context.Process(target=run_rank, args=(ranks, rank, *shared)) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    codes = [process.exitcode for process in processes]
    if codes != [0 if kill_at is None else -signal.SIGKILL] * ranks:
        sys.exit(f"the ranks ended with the codes {codes}")


def report(path: Path, reference: Path) -> None:
    checkpoint, weights = torch.load(path, weights_only=True), torch.load(reference, weights_only=True)["model"]
    model = make_model()
    model.load_state_dict(checkpoint["model"])
    guesses = model(torch.from_numpy(IMAGES[TRAIN_IMAGES:])).argmax(1).numpy()
    difference = max(float((weights[name] - weight).abs().max()) for name, weight in checkpoint["model"].items())
    print(
        f"{path.stem}: each image once an epoch: {bool((checkpoint['seen'] == 1).all())}; "
        f"largest difference in a weight {difference:.2g}; "
        f"test accuracy {(guesses == LABELS[TRAIN_IMAGES:]).mean():.3f}"
    )


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    whole, killed = folder / "uninterrupted.pt", folder / "killed.pt"
    resumed = {ranks: folder / f"resumed-on-{ranks}.pt" for ranks in (2, 3)}
    print("training on 2 ranks", flush=True)
    launch(2, whole)
    print(f"training on 2 ranks again, until a SIGKILL at step {KILL_AT}", flush=True)
    launch(2, killed, KILL_AT)
    for ranks, path in resumed.items():
        print(f"resuming that on {ranks} ranks", flush=True)
        shutil.copy(killed, path)
        launch(ranks, path)
    for path in (whole, *resumed.values()):
        report(path, whole)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", type=Path, help="a new or empty folder to keep the checkpoints in")
    kept = parser.parse_args().folder
    if kept is not None and kept.exists() and (kept.is_file() or any(kept.iterdir())):
        parser.error(f"{kept} is not an empty folder")
    with tempfile.TemporaryDirectory() as scratch:
        main(kept or Path(scratch))
