"""Two jobs on the source code of Python's standard library.

The first sends each line to a slow service and writes the answers. It is killed halfway, and run again. The second
trains a small next-token model on those answers.

python quickstart.py            # stop it with Ctrl-C at any time
python quickstart.py --resume   # and go on to exactly the loss of an uninterrupted run
"""

import argparse
import asyncio
import glob
import multiprocessing
import os
import re
import signal
import sysconfig
import time
import zlib
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the model is too small to gain from threads

import numpy as np
from tqdm import tqdm

import asyncpipe as ap

LINES = 80_000
LATENCY = 0.1  # seconds that the service takes
VOCABULARY = 512
WIDTH = 32
CONTEXT = 2  # tokens that the model sees


class Service:
    """Stands for a web API. It hashes a line's words and signs into a small vocabulary, and counts its calls."""

    def __init__(self, on_halfway=lambda: None):
        self.on_halfway = on_halfway
        self.calls = self.waiting = self.most_waiting = 0

    async def tokenize(self, numbered: tuple[int, bytes]) -> dict:
        number, line = numbered
        if number == LINES // 2:
            self.on_halfway()
        self.calls += 1
        self.waiting += 1
        self.most_waiting = max(self.most_waiting, self.waiting)
        await asyncio.sleep(LATENCY)
        self.waiting -= 1
        return {"line": number, "tokens": [zlib.crc32(word) % VOCABULARY for word in re.findall(rb"\w+|\S", line)]}


async def write_tokens(folder: Path, service: Service, overwrite: bool = False) -> ap.WriteSummary:
    library = glob.escape(sysconfig.get_path("stdlib"))
    lines = ap.read_text([f"{library}/*.py", f"{library}/asyncio/*.py"], encoding="bytes").filter(bytes.strip)
    answers = lines.take(LINES).enumerate().map(service.tokenize, ap.AUTOTUNE)
    return await answers.write_jsonl(folder / "answers", overwrite=overwrite)


def make_batches(folder: Path, steps: int) -> ap.Dataset[np.ndarray]:
    return (
        ap.read_jsonl(glob.escape(str(folder)) + "/answers/*.jsonl", index=True)  # the job has written the index too
        .block_shuffle(seed=0)
        .repeat()
        .map(lambda answer: answer["tokens"], name="tokens")
        .batch(64, collate=windows)
        .take(steps)
        .prefetch()
        .progress(total=steps, unit="step")
        .with_options(background=True)  # a training step blocks this loop, so the pipeline gets one of its own
    )


def windows(lines: list[list[int]]) -> np.ndarray:
    """A row for each token of the lines: the tokens before it, then itself."""
    tokens = np.array([token for line in lines for token in [0] * CONTEXT + line])
    rows = np.lib.stride_tricks.sliding_window_view(tokens, CONTEXT + 1)
    return rows[rows[:, -1] > 0]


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


def run_to_be_killed(folder: Path, halfway) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    asyncio.run(write_tokens(folder, Service(halfway.set), overwrite=True))


async def kill_halfway(folder: Path) -> None:
    processes = multiprocessing.get_context("spawn")
    halfway = processes.Event()
    job = processes.Process(target=run_to_be_killed, args=(folder, halfway))
    job.start()
    try:
        while job.is_alive() and not halfway.is_set():
            await asyncio.sleep(0.01)
    finally:
        job.kill()
        job.join()


async def prepare(folder: Path, resume: bool) -> None:
    started = time.monotonic()
    if not resume:
        hours = LINES * LATENCY / 3600
        print(f"1. A job makes {LINES:,} calls of {LATENCY} s. One at a time, that takes {hours:.1f} hours.")
        await kill_halfway(folder)
        print(f"   We have killed it at line {LINES // 2:,}, and now run it again.")
    summary = await write_tokens(folder, service := Service())
    seconds = time.monotonic() - started
    numbers = [answer["line"] for answer in ap.read_jsonl(glob.escape(str(folder)) + "/answers/*.jsonl")]
    assert numbers == list(range(summary.elements))
    if service.calls:
        print(f"   That needed {service.calls:,} calls, and AUTOTUNE made up to {service.most_waiting:,} at once.")
        print(f"   After {seconds:.0f} s in all, each of the {summary.elements:,} answers is on disk once, in order.")
        print("\n2. A model trains on them, shuffled. Stop it with Ctrl-C if you like, and go on with --resume.")


async def train(folder: Path, steps: int, checkpoint: Path) -> None:
    model, losses, state = new_model(), [], None
    if checkpoint.exists():
        with np.load(checkpoint) as saved:
            model, losses = {name: saved[name] for name in model}, saved["losses"].tolist()
            state = saved["state"].tobytes()
        print(f"resuming after step {len(losses)}")

    async with make_batches(folder, steps).open(state=state) as batches:
        try:
            async for rows in batches:
                losses.append(train_step(model, rows))
                if len(losses) == 1 or len(losses) % (steps // 10 or 1) == 0:
                    position = f"the place in the data is a state of {len(batches.save())} bytes"
                    tqdm.write(f"   step {len(losses):>5}  loss {np.mean(losses[-100:]):.3f}  {position}")
        finally:  # Ctrl-C arrives as a cancellation of the read, so never in the middle of a step
            save(checkpoint, model, losses, batches.save())
    print(f"\n3. explain() says where the time went.\n\n{batches.explain()}")
    print(f"\nfinal loss {np.mean(losses[-100:]):.6f}")


async def main(folder: Path, steps: int, resume: bool) -> None:
    checkpoint = folder / "checkpoint.npz"
    if not resume:
        checkpoint.unlink(missing_ok=True)
    await prepare(folder, resume)
    await train(folder, steps, checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--folder", type=Path, default=Path("quickstart-output"), help="for the answers and checkpoint")
    arguments = parser.parse_args()
    try:
        asyncio.run(main(arguments.folder, arguments.steps, arguments.resume))
    except KeyboardInterrupt:
        raise SystemExit("\nstopped; go on with --resume") from None
