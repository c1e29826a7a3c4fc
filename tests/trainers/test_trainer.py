import collections
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import DistributedSampler

import asyncpipe as ap
from asyncpipe.huggingface import Trainer, TrainerMixin
from asyncpipe.torch import Loader
from tests.trainers.data import SAMPLES, STEPS, Network, elastic_loader, make_loader, sample, weights, write_files
from tests.trainers.ranks import barrier, on_ranks, world


class Model(Network):
    """It logs each batch that it trains on, and each that it is evaluated on."""

    def __init__(self):
        super().__init__()
        self.events = []

    def forward(self, x, labels=None):
        self.events.append(x.tolist() if self.training else "evaluation")
        return {"loss": super().forward(x) if labels is None else labels.float().mean(), "logits": x}


class Saves(transformers.TrainerCallback):
    """Keeps every checkpoint, since one at an epoch's end replaces that of its last step."""

    def __init__(self):
        self.saved = []

    def on_epoch_end(self, args, state, control, **kwargs):
        control.should_save = True

    def on_save(self, args, state, control, model, **kwargs):
        path = f"{args.output_dir}/kept-{len(self.saved)}"
        barrier()
        if state.is_world_process_zero:
            shutil.copytree(f"{args.output_dir}/checkpoint-{state.global_step}", path)
        barrier()
        self.saved.append((path, len(model.events)))


def make_trainer(folder, cls=Trainer, callbacks=(), train_dataset=None, eval_dataset=None, **options):
    defaults = {"num_train_epochs": 3, "save_steps": 1, "learning_rate": 0.01, "optim": "adamw_torch"}
    arguments = transformers.TrainingArguments(
        str(folder), use_cpu=True, report_to="none", disable_tqdm=True, **defaults | options
    )
    torch.manual_seed(0)
    trainer = cls(Model(), arguments, train_dataset=train_dataset, eval_dataset=eval_dataset, callbacks=list(callbacks))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(make, folder, checkpoint=None, **options):
    torch.manual_seed(world()[1] + (1000 if checkpoint else 0))  # Whatever matters must come from the checkpoint.
    trainer = make_trainer(folder, train_dataset=make(), **options)
    trainer.train(checkpoint)
    return trainer


def labelled(number):
    return {"x": number, "labels": number}


def resume_everywhere(kind, pattern, folder, options):
    def make():
        return make_loader(kind, pattern)

    options = {"eval_dataset": [labelled(1), labelled(2)], **options}  # Its `DataLoader` draws from torch's generator.
    saves = Saves()
    whole = train(make, folder, callbacks=[saves], **options)
    for path, done in saves.saved:
        resumed = train(make, folder, path, save_strategy="no", **options)
        is_over = whole.state.global_step == step_of(path)
        assert resumed.model.events == ([] if is_over else whole.model.events[done:]), path
        assert weights(resumed.model) == weights(whole.model), path
        assert resumed.state.global_step == whole.state.global_step
    return whole.model.events


def step_of(path):
    return transformers.TrainerState.load_from_json(f"{path}/trainer_state.json").global_step


def trained(events):
    return [event for event in events if event != "evaluation"]


def numbers(batches):
    return [int(x) for batch in batches for x in batch]


BUSY = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "max_steps": 9}


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("kind", ["torch dataset", "sized", "unsized", "files"])
def test_every_checkpoint_resumes_to_the_same_batches_and_weights(kind, size, tmp_path):
    runs = on_ranks(size, resume_everywhere, kind, write_files(tmp_path, 2 * size, STEPS), tmp_path, BUSY)
    epochs = [[numbers(trained(events)[start : start + STEPS]) for events in runs] for start in (0, STEPS, 2 * STEPS)]
    assert [sorted(x for own in epoch for x in own) for epoch in epochs] == [list(range(size * 10))] * 3
    assert epochs[0] != epochs[1] != epochs[2] and runs[0].count("evaluation") == 3


@pytest.mark.parametrize(
    ("size", "kind", "options"),
    [
        (1, "sized", {"eval_strategy": "steps", "eval_steps": 2}),
        (1, "unsized", {"max_steps": 12}),
        (1, "workers", {"num_train_epochs": 2}),
        (1, "stateful stream", {"max_steps": 12}),
        (2, "random sampler", {"num_train_epochs": 2}),
    ],
    ids=str,
)
def test_other_loops_and_loaders_resume_too(size, kind, options, tmp_path):
    assert all(
        len(trained(events)) > STEPS for events in on_ranks(size, resume_everywhere, kind, None, tmp_path, options)
    )


def stop_and_go_on(folder):
    reads = collections.Counter()

    def read(number):
        reads[number] += 1
        return sample(number)

    def pipeline(size, rank):
        return ap.range(10).shuffle(seed=0).shard(size, rank).map(read).batch(2)

    class Own(TrainerMixin, transformers.Trainer):
        def get_train_dataloader(self):
            return pipeline

    whole = train(lambda: pipeline(1, 0), folder, save_strategy="no").model.events
    train(lambda: None, folder, cls=Own, max_steps=12, save_strategy="epoch")  # It saves as it stops, in epoch 2.
    reads.clear()
    assert train(lambda: pipeline, folder, True, save_strategy="no").model.events == whole[12:]
    assert reads == dict.fromkeys(numbers(whole[12:]), 1)

    record = Path(folder, "checkpoint-12/asyncpipe_loader.pt")
    torch.save(torch.load(record, weights_only=True) | {"version": 2}, record)
    with pytest.raises(ap.CheckpointError, match="newer"):
        train(lambda: pipeline, folder, True)
    assert train(lambda: pipeline, folder, True, ignore_data_skip=True, save_strategy="no").model.events == whole[10:13]
    record.unlink()
    with pytest.warns(ap.PipelineWarning, match="read again and skipped"):
        assert train(lambda: pipeline, folder, True).model.events == whole[12:]


def test_a_stopped_job_goes_on_without_reading_what_it_skips(tmp_path):
    on_ranks(1, stop_and_go_on, tmp_path)


def elastic_train(kind, pattern, batch, folder, step, options):
    checkpoint = step and f"{folder}/checkpoint-{step}"
    options = {"num_train_epochs": 2, "save_strategy": "no" if step else "steps", **options}
    return train(lambda: elastic_loader(kind, pattern, batch), folder, checkpoint, **options).model.events


@pytest.mark.parametrize(
    ("kind", "batch", "options"),
    [
        ("block_shuffle", 4, {}),
        ("block_shuffle", 6, {}),
        ("block_shuffle", 1, {"gradient_accumulation_steps": 5}),
        ("from_partitions", 4, {"max_steps": 12}),
    ],
    ids=str,
)
def test_two_ranks_resume_on_three(kind, batch, options, tmp_path):
    pattern = write_files(tmp_path, 12, 6)
    before = on_ranks(2, elastic_train, kind, pattern, 6, tmp_path, None, {"max_steps": 12})
    for step in (2, 6, 9):
        after = on_ranks(3, elastic_train, kind, pattern, batch, tmp_path, step, options)
        seen = [x for events in [*(run[:step] for run in before), *after] for x in numbers(events)]
        assert sorted(seen) == sorted([*range(72)] * 2)


def evaluations(folder, pattern):
    size, rank = world()
    samples = [labelled(number) for number in range(10)]
    datasets = {
        "padded": lambda size, rank: ap.from_items(samples).shard(size, rank, remainder="pad").batch(3),
        "uneven": ap.from_items(samples).shard(size, rank).batch(3),
        "unsized": ap.from_items(samples).filter(bool).shard(size, rank, remainder="pad").batch(2),
        "batches": ap.from_items(samples).batch(3).shard(size, rank, remainder="pad"),
        "torch dataset": Loader(samples, 3),
        "DistributedSampler": Loader(samples, 3, sampler=DistributedSampler(samples, size, rank, shuffle=False)),
        "files": ap.list_files(pattern)
        .shard(size, rank, remainder="keep")
        .flat_map(ap.read_jsonl)
        .map(labelled)
        .batch(2),
    }
    trainer = make_trainer(folder, eval_dataset=datasets)
    metrics = trainer.evaluate()
    outputs = {name: trainer.predict(dataset) for name, dataset in datasets.items()}
    return {name: (output.predictions.tolist(), metrics[f"eval_{name}_loss"]) for name, output in outputs.items()}


@pytest.mark.parametrize("size", [1, 2, 3])
def test_an_evaluation_counts_each_sample_once(size, tmp_path):
    for number, lines in enumerate(np.split(np.arange(10), [7, 8])):
        (tmp_path / f"{number}.jsonl").write_text("".join(f"{line}\n" for line in lines))
    for results in on_ranks(size, evaluations, tmp_path, f"{tmp_path}/*.jsonl"):
        for name, (predictions, loss) in results.items():
            assert (sorted(predictions) if name == "files" else predictions) == list(range(10)), name
            assert loss == pytest.approx(4.5), name


def refusals(folder):
    with pytest.raises(ValueError, match=r"\[3, 2\] batches.*remainder"):
        train(lambda: lambda size, rank: ap.range(5).shard(size, rank).map(sample).batch(1), folder)
    with pytest.raises(ap.PipelineWarning, match="nothing shards"):
        train(lambda: ap.range(5).map(sample).batch(1), folder)
    with pytest.raises(ap.PipelineWarning, match="does not divide Passes"):
        train(lambda: Loader(make_loader("stateful stream", None).dataset), folder, max_steps=2)


def test_ranks_that_would_hang_or_repeat_each_other_are_told(tmp_path):
    on_ranks(2, refusals, tmp_path)


def resume_sample(folder, write):
    def make():
        return make_loader("unsized", None)

    whole = train(make, folder, max_steps=12)
    record = f"{folder}/checkpoint-7/asyncpipe_loader.pt"
    shutil.copy(*((record, SAMPLES / "trainer.pt") if write else (SAMPLES / "trainer.pt", record)))
    assert train(make, folder, f"{folder}/checkpoint-7", max_steps=12).model.events == whole.model.events[7:]


def test_the_stored_sample_resumes(tmp_path):
    on_ranks(1, resume_sample, tmp_path, False)


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="TrainerMixin before"):
        type("Late", (transformers.Seq2SeqTrainer, TrainerMixin), {})
