"""The manual's recipes run as they stand, but for their sizes. Each is killed, and resumes on other ranks too."""

import gzip
import importlib
import io
import json
import os
import re
import shutil
import sys
import tarfile
import warnings

import cv2
import lightning
import numpy as np
import pytest
import torch
import transformers

from tests.support.http_server import Server
from tests.trainers.data import weights
from tests.trainers.ranks import kill_job, on_ranks, world
from tests.trainers.test_manual import BY_TITLE


def run_recipe(title, folder, arguments, **constants):
    """Returns the script's names."""
    (script,) = re.findall(r"^```python\n(.*?)^```", BY_TITLE[f"Recipe: {title}"], re.DOTALL | re.MULTILINE)
    for name, value in constants.items():
        script, count = re.subn(rf"^{name} = \d+", f"{name} = {value}", script, flags=re.MULTILINE)
        assert count == 1, name
    warnings.filterwarnings("ignore", ".* held the event loop")  # A busy machine may stall any call.
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    os.environ.update(CUDA_VISIBLE_DEVICES="", no_proxy="127.0.0.1")
    sys.argv = ["recipe.py", *map(str, arguments)]
    names = {"__name__": "__main__"}
    exec(compile(script, title, "exec"), names)
    return names


def global_batches(runs):
    return [sorted(row for batch in step for row in batch) for step in zip(*runs, strict=True)]


def shard_of(numbers):
    """A sample's number is its label and the shade of its red. Its green rises to the right, which shows the crop."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for number in numbers:
            pixels = np.zeros((48, 64, 3), np.uint8) + np.uint8([99, 0, 10 + 4 * number])
            pixels[..., 1] = 100 + np.arange(64)
            jpeg = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 100])[1].tobytes()
            for suffix, data in ("cls", b"%d" % number), ("jpg", jpeg), ("rest", bytes(20_000)):  # Enough for 24 lanes.
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


@pytest.fixture
def photos():
    shards = {f"train-{shard}": shard_of(range(12 * shard, 12 * shard + 12)) for shard in range(4)}
    server = Server()
    for name, data in (shards | {"val-0": shard_of(range(48, 54))}).items():
        server.add(f"photos/{name}.tar", data)
    yield f"{server.url}/photos"
    server.close()


def train_on_images(url, folder, kill_at=None):
    seen = []

    def note(module, batch, *_):
        images, labels = batch
        if module.global_step == kill_at:
            kill_job()
        assert torch.equal(((images[..., 0].float().mean((1, 2)) - 10) / 4).round().long(), labels)
        if not module.trainer.sanity_checking:
            seen.append(list(zip(labels.tolist(), images[..., 1].sum((1, 2)).tolist(), strict=True)))

    lightning.LightningModule.on_train_batch_start = lightning.LightningModule.on_validation_batch_start = note
    sizes = {"CLASSES": 54, "BATCH": 12, "EPOCHS": 2, "SAVE_STEPS": 3}
    names = run_recipe("images from remote shards", folder, [url, world()[0]], **sizes)
    return seen, weights(names["trainer"].model)


def test_images_from_remote_shards(photos, tmp_path):
    runs, (trained, _) = zip(*on_ranks(2, train_on_images, photos, tmp_path / "whole"), strict=True)
    whole = global_batches(runs)
    for epoch in whole[:5], whole[5:]:  # Four steps and a validation.
        assert sorted(label for batch in epoch[:4] for label, _ in batch) == list(range(48))
        assert [label for label, _ in epoch[4]] == list(range(48, 54))
    assert whole[:4] != whole[5:9] and whole[4] == whole[9]

    assert on_ranks(2, train_on_images, photos, tmp_path / "two", 5) is None
    shutil.copytree(tmp_path / "two", tmp_path / "three")
    assert on_ranks(2, train_on_images, photos, tmp_path / "two") == [(run[3:], trained) for run in runs]
    assert global_batches(run for run, _ in on_ranks(3, train_on_images, photos, tmp_path / "three")) == whole[3:]


def train_on_text(pattern, folder, kill_at=None):
    seen, step = [], transformers.Trainer.training_step

    def note(trainer, model, inputs, *args):
        if len(seen) == kill_at:
            kill_job()
        fields = [inputs[name].tolist() for name in ("input_ids", "position_ids", "labels")]
        seen.append(list(zip(*fields, strict=True)))
        return step(trainer, model, inputs, *args)

    transformers.Trainer.training_step = note
    sizes = {"PARTITIONS": 6, "ROWS": 12, "LENGTH": 48, "STEPS": 8, "SAVE_STEPS": 3}
    model = run_recipe("a language model from JSON lines", folder, [pattern], **sizes)["model"]
    packed = model(torch.tensor([[5, 6, 7, 8]]), position_ids=torch.tensor([[0, 1, 0, 1]])).logits
    assert torch.allclose(packed[:, 2:], model(torch.tensor([[7, 8]])).logits, atol=1e-5), "it sees other documents"
    return seen, weights(model)


def test_a_language_model_from_json_lines(tmp_path):
    zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    texts = [f"<{number}>" + "é text" * (number % 7) for number in range(1800)]
    for number in range(12):
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts[number::12]).encode()
        suffix, module = [("gz", gzip), ("zst", zstd)][number // 6]
        (tmp_path / f"{number:02}.jsonl.{suffix}").write_bytes(module.compress(lines))
    pattern = tmp_path / "*.jsonl.*"

    ((run, trained),) = on_ranks(1, train_on_text, pattern, tmp_path / "whole")
    numbers = []
    for partition in range(6):
        rows = [row for batch in run for row in batch[partition::6]]
        tokens = [token for row, _, _ in rows for token in row]
        *documents, _ = bytes(0 if token == 1 else token - 3 for token in tokens).split(b"\0")
        own = [texts.index(document.decode()) for document in documents]
        assert {number % 12 for number in own} == {partition, partition + 6}
        numbers += own
    assert len(numbers) == len(set(numbers)) > 100 and all(len(texts[number]) >= 20 for number in numbers)
    for tokens, positions, labels in (row for batch in run for row in batch):
        starts = [token == 1 for token in tokens[:-1]]
        assert [position == 0 for position in positions[1:]] == starts
        assert labels[1:] == [-100 if is_start else token for token, is_start in zip(tokens[1:], starts, strict=True)]

    assert on_ranks(2, train_on_text, pattern, tmp_path / "killed", 5) is None
    (tmp_path / "killed/model/checkpoint-6").mkdir()  # As if the kill had come while it was saved.
    runs, resumed = zip(*on_ranks(3, train_on_text, pattern, tmp_path / "killed"), strict=True)
    assert global_batches(runs) == global_batches([run])[3:]
    assert resumed[0] == pytest.approx(trained, abs=1e-4)
