import collections
import functools
import warnings
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler

import asyncpipe as ap
from asyncpipe.lightning import ExactResume
from asyncpipe.torch import Loader
from tests.trainers.data import SAMPLES, STEPS, Network, elastic_loader, make_loader, sample, weights, write_files
from tests.trainers.ranks import on_ranks, world


class Module(lightning.LightningModule):
    """It logs each batch that it trains on, and each validation."""

    def __init__(self, make):
        super().__init__()
        self.network = Network()
        self.make = make
        self.events = []

    def train_dataloader(self):
        return self.make()

    def val_dataloader(self):
        return DataLoader([sample(1)] * 6)  # Each pass draws from torch's generator.

    def training_step(self, batch, index):
        batch = batch if isinstance(batch, list) else [batch]
        x = torch.cat([part["x"].float() for part in batch if part is not None])
        self.events.append((self.current_epoch, index, x.tolist()))
        self.log("level", 1.0)
        return self.network(x)

    def validation_step(self, batch, index):
        if index == 1 and not self.trainer.sanity_checking:
            self.events.append("validation")

    def predict_step(self, batch):
        return batch["x"].tolist()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01, momentum=0.5)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "level"}}


class SaveEverywhere(lightning.Callback):
    """Saves in every hook in which a checkpoint may be written, and notes how many events came before."""

    def __init__(self, folder):
        self.folder = folder
        self.saved = []

    def save(self, trainer, module, *_):
        if not trainer.sanity_checking:
            path = f"{self.folder}/{len(self.saved)}.ckpt"
            trainer.save_checkpoint(path)
            self.saved.append((path, len(module.events)))

    on_train_epoch_start = on_train_batch_end = on_validation_end = on_train_epoch_end = save


def make_trainer(*callbacks, **options):
    size, _ = world()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    defaults = {"max_epochs": 3, "limit_val_batches": 0, "enable_checkpointing": saves, **quiet}
    defaults["strategy"] = "ddp" if size > 1 else "auto"
    return lightning.Trainer(accelerator="cpu", devices=size, callbacks=list(callbacks), **defaults | options)


def fit(make, *callbacks, checkpoint=None, cls=Module, **options):
    torch.manual_seed(world()[1] + (1000 if checkpoint else 0))  # Whatever matters must come from the checkpoint.
    module = cls(make)
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(module, ckpt_path=checkpoint)
    return module


def resume_everywhere(kind, pattern, folder, options):
    def make():
        if isinstance(kind, str):
            return make_loader(kind, pattern)
        mode, *kinds = kind
        return CombinedLoader([make_loader(each, pattern) for each in kinds], mode)

    saver = SaveEverywhere(folder)
    whole = fit(make, saver, ExactResume(), **options)
    assert fit(make, **options).events == whole.events, "saving has changed the run"
    for path, done in saver.saved:
        resumed = fit(make, ExactResume(), checkpoint=path, **options)
        assert resumed.events == whole.events[done:], path
        assert weights(resumed) == pytest.approx(weights(whole), abs=0 if world()[0] == 1 else 1e-6), path
        assert resumed.trainer.global_step == whole.trainer.global_step
        stepped = [module.trainer.fit_loop.epoch_loop._batches_that_stepped for module in (resumed, whole)]
        assert stepped[0] == stepped[1] or all(event == "validation" for event in resumed.events), path
    return whole.events


def numbers(events, epoch):
    return [int(x) for event in events if event != "validation" and event[0] == epoch for x in event[2]]


BUSY = {"accumulate_grad_batches": 2, "limit_val_batches": 2, "val_check_interval": 3}


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("kind", ["torch dataset", "sized", "unsized", "files"])
def test_every_checkpoint_resumes_to_the_same_batches_and_weights(kind, size, tmp_path):
    pattern = write_files(tmp_path, 2 * size, STEPS)
    runs = on_ranks(size, resume_everywhere, kind, pattern, tmp_path, BUSY)
    for epoch in range(3):
        assert sorted(x for events in runs for x in numbers(events, epoch)) == list(range(size * 10))
    assert len({tuple(numbers(runs[0], epoch)) for epoch in range(3)}) == 3
    assert runs[0].count("validation") == 3


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("sized", {"limit_val_batches": 2}),
        ("unsized", {"limit_val_batches": 2}),
        ("sized", {"max_steps": 12}),
        ("unsized", {"max_steps": 12, "limit_train_batches": 4}),
        ("sized", {"limit_train_batches": 3}),
        ("sized", {"reload_dataloaders_every_n_epochs": 2}),
        ("random sampler", {}),
        ("workers", {"max_epochs": 2}),
        ("stateful stream", {}),
        (("max_size_cycle", "sized", "files"), {}),
        (("max_size_cycle", "sized", "short unsized"), {}),
        (("max_size_cycle", "unsized", "short"), {}),
        (("max_size", "sized", "short"), {}),
        (("max_size", "unsized", "short unsized"), {}),
        (("min_size", "sized", "short unsized"), {}),
    ],
    ids=str,
)
def test_other_loops_and_loaders_resume_too(kind, options, tmp_path):
    (events,) = on_ranks(1, resume_everywhere, kind, write_files(tmp_path, 2, STEPS), tmp_path, options)
    assert numbers(events, 1)


def stop_and_go_on(kind, folder):
    def make():
        return make_loader(kind, None)

    whole = fit(make).events
    for steps in (3, 5, 7):
        saver = ModelCheckpoint(f"{folder}/{steps}")  # It saves as the fit stops, in `on_train_epoch_end`.
        stopped = fit(make, saver, ExactResume(), max_steps=steps)
        stopped.trainer.save_checkpoint(f"{folder}/after.ckpt")
        stopped.trainer.predict(stopped, make())
        stopped.trainer.save_checkpoint(f"{folder}/later.ckpt")
        for path in (saver.best_model_path, f"{folder}/after.ckpt", f"{folder}/later.ckpt"):
            assert fit(make, ExactResume(), checkpoint=path).events == whole[steps:]

    class Failing(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 7:
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(make, Failing(), ModelCheckpoint(f"{folder}/failed", "{step}", save_on_exception=True), ExactResume())
    assert fit(make, ExactResume(), checkpoint=f"{folder}/failed/step=7.ckpt").events == whole[7:]


@pytest.mark.parametrize("kind", ["sized", "unsized"])
def test_a_fit_that_was_stopped_or_has_failed_goes_on_within_its_epoch(kind, tmp_path):
    on_ranks(1, stop_and_go_on, kind, tmp_path)


class Unusual(Module):
    """It reads the iterator itself, and its scheduler goes by a mean over the epoch."""

    def training_step(self, dataloader_iter):
        batch, _, _ = next(dataloader_iter)
        self.events.append(batch["x"].tolist())
        self.log("level", 1.0, on_step=False, on_epoch=True, batch_size=1)
        return self.network(batch["x"])


def unusual_fits(folder):
    for kind in ("sized", "unsized"):
        make = functools.partial(make_loader, kind, None)
        saver = SaveEverywhere(folder)
        whole = fit(make, saver, ExactResume(), cls=Unusual)
        for path, done in saver.saved:
            if kind == "sized" or done != STEPS:  # There, Lightning itself ends the epoch with nothing logged.
                assert fit(make, ExactResume(), checkpoint=path, cls=Unusual).events == whole.events[done:]

    def scheduled(*callbacks, checkpoint=None):
        scheduler = lightning.pytorch.callbacks.GradientAccumulationScheduler({0: 2})
        return fit(lambda: make_loader("sized", None), ExactResume(), scheduler, *callbacks, checkpoint=checkpoint)

    saver = SaveEverywhere(folder)
    assert weights(scheduled(saver)) == weights(scheduled(checkpoint=saver.saved[2][0]))

    for kind in ("sized", "unsized"):
        events = fit(lambda kind=kind: make_loader(kind, None), reload_dataloaders_every_n_epochs=1).events
        assert len({tuple(numbers(events, epoch)) for epoch in range(3)}) == 3
    with pytest.raises(TypeError, match="overfit"):
        fit(lambda: make_loader("sized", None), overfit_batches=1)


def test_unusual_modules_and_settings(tmp_path):
    on_ranks(1, unusual_fits, tmp_path)


def save_alone():
    """After an error on rank 0, the other takes no part in building the checkpoint."""
    callback = ExactResume()
    module = fit(lambda: make_loader("sized", None), callback, max_epochs=1)
    checkpoint = {}
    if world()[1] == 0:
        callback.on_exception(module.trainer, module, ZeroDivisionError())
        callback.on_save_checkpoint(module.trainer, module, checkpoint)
    return checkpoint


def test_a_rank_that_has_failed_does_not_wait_for_the_others():
    assert on_ranks(2, save_alone) == [{}, {}]


def elastic_fit(kind, pattern, batch, folder, step):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    callbacks = [ExactResume()] if step else [ExactResume(), saver]
    checkpoint = step and f"{folder}/step={step}.ckpt"
    return fit(lambda: elastic_loader(kind, pattern, batch), *callbacks, checkpoint=checkpoint, max_epochs=2).events


@pytest.mark.parametrize(
    ("kind", "batch"), [("block_shuffle", 4), ("block_shuffle", 6), ("block_shuffle", 1), ("from_partitions", 4)]
)
def test_two_ranks_resume_on_three(kind, batch, tmp_path):
    pattern = write_files(tmp_path, 12, 6)
    before = on_ranks(2, elastic_fit, kind, pattern, 6, tmp_path, None)
    for step in (2, 6, 9):
        after = on_ranks(3, elastic_fit, kind, pattern, batch, tmp_path, step)
        for epoch in range(2):
            seen = [x for events in [*(run[:step] for run in before), *after] for x in numbers(events, epoch)]
            assert sorted(seen) == list(range(72))


def shares(shuffle, in_hook):
    found = []
    for cls in (DataLoader, Loader):
        lightning.seed_everything(3)
        data = [sample(number) for number in range(11)]
        module = Module(lambda cls=cls, data=data: cls(data, 2, shuffle=shuffle))
        trainer = make_trainer(max_epochs=2)
        trainer.fit(module, None if in_hook else module.make())
        assert type(trainer.train_dataloader) is cls
        found.append((module.events, trainer.predict(module, cls(data, 2))))
    pipeline = Loader(lambda size, rank: ap.range(4).shard(size, rank).map(sample).batch(2))
    return *found, trainer.predict(module, pipeline)


@pytest.mark.parametrize(("shuffle", "in_hook"), [(True, True), (False, False)])
def test_ranks_get_the_shares_that_a_dataloader_gives_them(shuffle, in_hook):
    (theirs, ours, predicted), (other_theirs, other_ours, other_predicted) = on_ranks(2, shares, shuffle, in_hook)
    assert (ours, other_ours) == (theirs, other_theirs) and ours != other_ours
    assert (predicted, other_predicted) == ([[0, 2]], [[1, 3]])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(sample, range(10))


def warned(fn):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ap.PipelineWarning)
        result = fn()
    return result, [str(warning.message) for warning in caught if warning.category is ap.PipelineWarning]


def without_the_callback(kind, folder):
    """Counts the resumes by whether they were exact, and whether they warned."""

    def make():
        samples = [sample(number) for number in range(10)]
        if kind == "DistributedSampler":
            return Loader(samples, 2, sampler=DistributedSampler(samples, 1, 0))
        return Loader(Stream(), 2) if kind == "stream" else make_loader(kind, None)

    saver = SaveEverywhere(folder)
    whole, first_messages = warned(lambda: fit(make, saver).events)
    outcomes = collections.Counter()
    for path, done in saver.saved:
        events, messages = warned(lambda path=path: fit(make, checkpoint=path).events)
        outcomes[events == whole[done:], bool(messages)] += 1
    return first_messages, outcomes


@pytest.mark.parametrize("kind", ["torch dataset", "sized", "unsized", "DistributedSampler", "stream"])
def test_without_the_callback_a_fit_that_is_not_exact_warns(kind, tmp_path):
    ((messages, outcomes),) = on_ranks(1, without_the_callback, kind, tmp_path)
    assert len(messages) == 1 and ("state_dict()" if kind == "stream" else "ExactResume") in messages[0]
    assert outcomes[False, True] and not outcomes[False, False]
    if kind not in ("unsized", "stream"):  # Within an epoch, Lightning resumes these by itself.
        assert outcomes[True, False] >= 12


def refusals(folder):
    fit(lambda: Loader([sample(1), sample(2)]), ModelCheckpoint(folder))  # Nothing varies, so nothing is to be said.
    with pytest.raises(ap.CheckpointError, match="Stream cannot be saved"):
        fit(lambda: Loader(Stream(), 2), ExactResume(), ModelCheckpoint(folder, every_n_train_steps=1))
    saver = ModelCheckpoint(f"{folder}/newer")
    fit(lambda: make_loader("sized", None), ExactResume(), saver, max_epochs=1)
    checkpoint = torch.load(saver.best_model_path, weights_only=True)
    checkpoint["asyncpipe"]["version"] += 1
    torch.save(checkpoint, saver.best_model_path)
    with pytest.raises(ap.CheckpointError, match="newer"):
        fit(lambda: make_loader("sized", None), ExactResume(), checkpoint=saver.best_model_path)
    del checkpoint["asyncpipe"]
    torch.save(checkpoint, saver.best_model_path)
    with pytest.raises(ap.PipelineWarning, match="written without ExactResume"):
        fit(lambda: make_loader("sized", None), ExactResume(), checkpoint=saver.best_model_path)


def test_what_cannot_be_resumed_is_named(tmp_path):
    on_ranks(1, refusals, tmp_path)


def unsharded():
    def messages(**options):
        return warned(lambda: fit(lambda: Loader(ap.range(4).map(sample).batch(2), **options)))[1]

    return messages(), messages(replicated=True)


def test_a_pipeline_that_nothing_shards_warns_once():
    for (message,), none in on_ranks(2, unsharded):
        assert "nothing shards" in message and none == []


class OneModel(lightning.pytorch.strategies.DDPStrategy):
    """Like `ModelParallelStrategy`, it says that all the ranks need the same batches."""

    distributed_sampler_kwargs = {"num_replicas": 1, "rank": 0}  # noqa: RUF012


def ranks_out_of_step():
    with pytest.raises(ap.PipelineWarning, match=r"\[3, 2\] batches.*remainder"):
        fit(lambda: Loader(lambda *shard: ap.range(5).shard(*shard).map(sample).batch(1)), ExactResume())
    with pytest.warns(ap.PipelineWarning, match="ranks that share a model"):
        fit(lambda: make_loader("sized", None), strategy=OneModel())


def test_ranks_that_would_hang_or_need_the_same_batches_are_told():
    on_ranks(2, ranks_out_of_step)


def under_the_other_name(folder):
    """`ExactResume` has been imported already, for `lightning`."""
    import pytorch_lightning

    methods = {name: vars(Module)[name] for name in ("training_step", "validation_step", "configure_optimizers")}
    cls = type("OldModule", (pytorch_lightning.LightningModule,), methods)

    def run(*callbacks, checkpoint=None):
        torch.manual_seed(0)
        module = cls()
        module.network, module.events = Network(), []
        trainer = pytorch_lightning.Trainer(
            accelerator="cpu", max_epochs=1, logger=False, callbacks=[ExactResume(), *callbacks], **BUSY
        )
        trainer.fit(module, make_loader("sized", None), DataLoader([sample(1)] * 2), ckpt_path=checkpoint)
        return module

    whole = run(pytorch_lightning.callbacks.LambdaCallback(on_train_batch_end=(saver := SaveEverywhere(folder)).save))
    for path, done in saver.saved:
        resumed = run(checkpoint=path)
        assert (resumed.events, weights(resumed)) == (whole.events[done:], weights(whole))


def test_it_serves_lightning_under_its_other_name_whichever_is_imported_first(tmp_path):
    on_ranks(1, under_the_other_name, tmp_path)


def resume_sample(write):
    def make():
        return make_loader("unsized", None)

    saver = SaveEverywhere(Path.cwd())
    whole = fit(make, saver, ExactResume(), **BUSY)
    path, done = saver.saved[10]
    if write:
        Path(path).replace(SAMPLES / "lightning.ckpt")
    resumed = fit(make, ExactResume(), checkpoint=SAMPLES / "lightning.ckpt", **BUSY)
    assert resumed.events == whole.events[done:] and weights(resumed) == pytest.approx(weights(whole))


def test_the_stored_sample_resumes():
    on_ranks(1, resume_sample, False)
