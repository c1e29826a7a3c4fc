"""Train a small next-token model on the source code of Python's standard library.

python quickstart.py            # stop it with Ctrl-C at any time
python quickstart.py --resume   # and go on to exactly the loss of an uninterrupted run
"""

import argparse
import asyncio
import glob
import os
import re
import sysconfig
import zlib
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the model is too small to gain from threads

import numpy as np
from tqdm import tqdm

import asyncpipe as ap

VOCABULARY = 512
WIDTH = 32
CONTEXT = 2  # tokens that the model sees


def tokenize(line: bytes) -> list[int]:
    """Words and signs, hashed into a small vocabulary."""
    return [zlib.crc32(token) % VOCABULARY for token in re.findall(rb"\w+|\S", line)]


def read_lines(path: str) -> ap.Dataset[bytes]:
    return ap.read_text(path, encoding="bytes")


def windows(lines: list[list[int]]) -> np.ndarray:
    """A row for each token of the lines: the tokens before it, then itself."""
    tokens = np.array([token for line in lines for token in [0] * CONTEXT + line])
    rows = np.lib.stride_tricks.sliding_window_view(tokens, CONTEXT + 1)
    return rows[rows[:, -1] > 0]


def make_batches(folder: Path, steps: int) -> ap.Dataset[np.ndarray]:
    library = glob.escape(sysconfig.get_path("stdlib"))
    return (
        ap.list_files(f"{library}/*.py")
        .interleave(read_lines, cycle_length=8, num_parallel_calls=ap.AUTOTUNE)
        .map(tokenize, executor="process")
        .filter(len)
        .cache(folder / "tokens")
        .shuffle(10_000, seed=0)
        .repeat()
        .batch(64, collate=windows)
        .take(steps)
        .prefetch()
        .progress(total=steps, unit="step")
    )


def new_model() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        "embeddings": rng.normal(0, 0.3, (CONTEXT, VOCABULARY, WIDTH)).astype(np.float32),
        "output": np.zeros((WIDTH, VOCABULARY), np.float32),
    }


def train_step(model: dict[str, np.ndarray], rows: np.ndarray, rate: float = 1.0) -> float:
    places, context, target = np.arange(CONTEXT), rows[:, :-1], rows[:, -1]
    hidden = np.tanh(model["embeddings"][places, context].sum(axis=1))
    logits = hidden @ model["output"]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    odds /= odds.sum(axis=1, keepdims=True)
    loss = -np.log(odds[np.arange(len(rows)), target]).mean()
    odds[np.arange(len(rows)), target] -= 1
    odds *= rate / len(rows)
    back = (odds @ model["output"].T) * (1 - hidden**2)
    model["output"] -= hidden.T @ odds
    np.subtract.at(model["embeddings"], (places, context), 10 * back[:, None])
    return float(loss)


def save(path: Path, model: dict[str, np.ndarray], losses: list[float], state: bytes) -> None:
    """The model and the data's position go into one file, which is replaced whole."""
    np.savez(draft := path.with_suffix(".new.npz"), losses=losses, state=np.frombuffer(state, np.uint8), **model)
    draft.replace(path)


def show(stages: list[ap.StageStats]) -> None:
    print(f"\n{'stage':<26}{'elements':>10}{'own time':>10}{'parallel':>10}  executor")
    for stage in stages:
        figures = f"{stage.elements:>10,}{stage.self_time:>9.2f}s{stage.parallelism or '':>10}"
        print(f"{stage.name[:25]:<26}{figures}  {stage.executor or ''}".rstrip())


async def main(folder: Path, steps: int, resume: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint, model, losses, state = folder / "checkpoint.npz", new_model(), [], None
    if resume and checkpoint.exists():
        with np.load(checkpoint) as saved:
            model, losses = {name: saved[name] for name in model}, saved["losses"].tolist()
            state = saved["state"].tobytes()
        print(f"resuming after step {len(losses)}")

    async with make_batches(folder, steps).open(state=state) as batches:
        try:
            async for rows in batches:
                losses.append(train_step(model, rows))
                if len(losses) == 1 or len(losses) % (steps // 10 or 1) == 0:
                    tqdm.write(f"step {len(losses):>5}  loss {np.mean(losses[-100:]):.3f}")
        finally:  # Ctrl-C arrives as a cancellation of the read, so never in the middle of a step
            save(checkpoint, model, losses, batches.save())
    show(batches.stats())
    print(f"\nfinal loss {np.mean(losses[-100:]):.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--folder", type=Path, default=Path("quickstart-output"), help="for the cache and checkpoint")
    arguments = parser.parse_args()
    try:
        asyncio.run(main(arguments.folder, arguments.steps, arguments.resume))
    except KeyboardInterrupt:
        raise SystemExit("\nstopped; go on with --resume") from None
