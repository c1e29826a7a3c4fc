"""Fine-tunes a small pretrained model with Hugging Face's `Trainer`, is killed, and resumes to the same weights.

    pip install ".[huggingface]"
    python examples/fine_tune.py output

The model learns to tell the comments of Python's standard library from its code. It is downloaded on first use.
This script starts itself three times: for a whole run, for one that is killed, and to resume that.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
STEPS = 30
SAVE_STEPS = 10
KILLED_AT = 17


def write_data(folder: Path) -> None:
    """A file of JSON lines for each of twelve modules, with as many comments as lines of code."""
    folder.mkdir(parents=True, exist_ok=True)
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"), key=lambda path: path.stat().st_size)[-12:]
    for number, module in enumerate(modules):
        lines = [line.strip() for line in module.read_text(encoding="utf-8").splitlines() if len(line.split()) > 3]
        comments = [line.lstrip("# ") for line in lines if line.startswith("#")]
        code = [line for line in lines if " = " in line and "#" not in line]
        rows = [
            {"text": text, "label": label}
            for pair in zip(code, comments, strict=False)
            for label, text in enumerate(pair)
        ]
        name = "test.jsonl" if number == 0 else f"train-{number:02}.jsonl"
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def train(data: Path, output: Path, kill_at: int | None) -> None:
    import numpy as np
    import transformers

    import asyncpipe as ap
    from asyncpipe.huggingface import Trainer

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2)

    def collate(rows):
        tokens = tokenizer([row["text"] for row in rows], padding=True, truncation=True, return_tensors="pt")
        return {**tokens, "labels": np.array([row["label"] for row in rows])}

    def train_batches(num_shards, index):
        files = ap.list_files(data / "train-*.jsonl").shuffle(seed=0).shard(num_shards, index).repeat()
        return files.interleave(ap.read_jsonl, 4).shuffle(500, seed=0).batch(16, collate=collate)

    def test_batches(num_shards, index):
        return ap.read_jsonl(data / "test.jsonl").shard(num_shards, index).batch(64, collate=collate)

    class Kill(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == kill_at:
                print(f"killed at step {kill_at}", flush=True)
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    trainer = Trainer(
        model,
        transformers.TrainingArguments(
            output,
            max_steps=STEPS,
            save_steps=SAVE_STEPS,
            save_total_limit=1,
            learning_rate=2e-4,
            report_to="none",
            disable_tqdm=True,
        ),
        train_dataset=train_batches,
        eval_dataset=test_batches,
        compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()},
        callbacks=[Kill()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    checkpoint = transformers.trainer_utils.get_last_checkpoint(output) if output.exists() else None
    if checkpoint:
        print(f"resuming from {Path(checkpoint).name}", flush=True)
    trainer.train(resume_from_checkpoint=checkpoint)
    print(f"{output.name}: accuracy {trainer.evaluate()['eval_accuracy']:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="for the data and the checkpoints")
    parser.add_argument("--run", help="do only the run of this name, and resume it if it has a checkpoint")
    parser.add_argument("--kill-at", type=int, help="the step at which that run is killed")
    arguments = parser.parse_args()
    folder = arguments.folder
    if not (folder / "data").exists():
        write_data(folder / "data")
    if arguments.run:
        train(folder / "data", folder / arguments.run, arguments.kill_at)
        return

    command = [sys.executable, __file__, folder, "--run"]
    subprocess.run([*command, "whole"], check=True)
    subprocess.run([*command, "resumed", "--kill-at", str(KILLED_AT)])
    subprocess.run([*command, "resumed"], check=True)
    whole, resumed = (folder / name / f"checkpoint-{STEPS}" / "model.safetensors" for name in ("whole", "resumed"))
    print("the weights are", "the same" if whole.read_bytes() == resumed.read_bytes() else "different")


if __name__ == "__main__":
    main()
