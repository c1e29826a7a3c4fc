"""`Trainer` and `TrainerMixin`.

`transformers.Trainer` works out from the step count where to resume, and reads the batches that it skips. Here a
checkpoint has a *record* of the epoch and of the loader's state instead. That takes some private methods of the class,
which the tests check against the versions that the manual names.
"""

import copy
import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from asyncpipe._engine.session import warn_user
from asyncpipe._util.extras import require
from asyncpipe.huggingface.evaluation import EvaluationLoader
from asyncpipe.huggingface.prepared import PreparedLoader
from asyncpipe.huggingface.shares import divide
from asyncpipe.torch import states
from asyncpipe.torch.arguments import is_pipeline
from asyncpipe.torch.epochs import Bookmark
from asyncpipe.torch.group import describe_uneven_epochs, from_all_ranks
from asyncpipe.torch.loader import Loader
from asyncpipe.torch.tensors import torch

transformers = require("transformers", "asyncpipe.huggingface.Trainer")
if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise ImportError(f"asyncpipe.huggingface.Trainer needs a newer transformers than {transformers.__version__}")

_FILE = "asyncpipe_loader.pt"  # In a checkpoint's folder.


class _Record(NamedTuple):
    """Where training stood. It is immutable, and is stored as a dict with these names."""

    epoch: int
    batches: int  # Trained in that epoch. With 0, the epoch has not begun.
    steps: int  # Of the optimizer, in all epochs.
    length: int | None  # The loader's.
    loader: dict[str, Any]  # The gathered state.


class _Progress(transformers.TrainerCallback):  # type: ignore[misc, name-defined]
    """Knows where the loader stood after the last step, or before the next epoch. It runs on the training thread."""

    def __init__(self) -> None:
        self.loader: Loader[Any] | None = None  # None if the Trainer has been given another kind.
        self.resumed: _Record | None = None
        self.epoch = 0
        self.batches = 0
        self._substeps = 0
        self._bookmark: Bookmark | None = None  # None between epochs.

    def start(self, epoch: int, batches: int) -> None:
        self.epoch = epoch
        self.batches = batches
        self._note_place()

    def record(self, steps: int) -> _Record:
        loader = self.loader
        assert loader is not None
        length = loader._reader.length()

        def own_state() -> dict[str, Any]:
            if self._bookmark is not None and self.batches != length:
                return loader._reader.state_at(self._bookmark)
            # A resumed run would not read a pass that has nothing left, and so not restore what that holds.
            return loader._reader.state_after_pass() | {"after_end": bool(self.batches)}

        return _Record(self.epoch, self.batches, steps, length, states.gather(own_state))

    def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
        self._substeps += 1

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.batches += self._substeps + 1
        self._substeps = 0
        self._note_place()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loader = self.loader
        if loader is None:
            return
        is_finished = loader._reader.epochs.open is None or loader._reader.batches_left() == 0
        if is_finished or not control.should_training_stop:  # Otherwise a longer run would have gone on with it.
            self.epoch += 1
            self.batches = self._substeps = 0
            self._bookmark = None

    def _note_place(self) -> None:
        if self.loader is not None:
            self._bookmark = self.loader._reader.epochs.bookmark()


class TrainerMixin:
    """Gives a subclass of `transformers.Trainer` what `Trainer` has. Name it first among the bases.

    >>> import transformers
    >>> class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    ...     pass
    """

    _progress: _Progress | None = None  # During `train`.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"{cls.__name__} must name TrainerMixin before the Trainer among its bases")

    def _validate_args(self: Any) -> None:
        given = self.train_dataset
        self.train_dataset = _as_loader(given)  # A function has no length, though its pipeline may.
        try:
            super()._validate_args()  # type: ignore[misc]
        finally:
            self.train_dataset = given

    def _get_dataloader(self: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        loader = _as_loader(dataset)
        if not isinstance(loader, Loader):
            return super()._get_dataloader(dataset, *args, **kwargs)  # type: ignore[misc]
        if loader is not dataset:
            loader.pin_memory = self.args.dataloader_pin_memory
        return loader

    def num_examples(self: Any, dataloader: Any) -> Any:
        """Over a pipeline it goes by `per_device_train_batch_size`, since only reading would tell."""
        if isinstance(dataloader, Loader) and is_pipeline(dataloader.dataset):
            return len(dataloader) * self.args.per_device_train_batch_size * self.args.world_size
        return super().num_examples(dataloader)  # type: ignore[misc]

    # Training.

    def _inner_training_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        progress = _Progress()
        get_loader = self.get_train_dataloader  # A subclass may have its own.
        checkpoint = kwargs.get("resume_from_checkpoint")

        def get_train_dataloader() -> Any:
            loader = _as_loader(get_loader())
            if isinstance(loader, Loader):
                self._set_up(loader, progress, checkpoint)
            return loader

        own = vars(self).get("get_train_dataloader")
        self._progress = progress
        self.get_train_dataloader = get_train_dataloader
        self.callback_handler.callbacks.insert(0, progress)  # First, since another callback may save.
        try:
            return super()._inner_training_loop(*args, **kwargs)  # type: ignore[misc]
        finally:
            self.callback_handler.callbacks.remove(progress)
            self._progress = None
            del self.get_train_dataloader
            if own is not None:
                self.get_train_dataloader = own

    def _set_up(self: Any, loader: Loader[Any], progress: _Progress, checkpoint: str | None) -> None:
        if progress.loader is not None:  # A callback is asking for a loader of its own.
            return
        divide(self.accelerator, loader)
        if loader._device is None and self.accelerator.device.type == "cuda":
            loader._device = self.accelerator.device  # The copy then runs beside the step before.
        if problem := describe_uneven_epochs(loader._reader.length()):
            raise ValueError(problem)
        progress.loader = loader
        if checkpoint is not None and not self.args.ignore_data_skip:
            progress.resumed = _resume(loader, checkpoint, self.args.gradient_accumulation_steps)

    def set_initial_training_values(self: Any, args: Any, dataloader: Any) -> Any:
        """On other ranks or with another batch size, the rest of the epochs takes another number of steps."""
        epochs, steps_per_epoch, *rest, max_steps = super().set_initial_training_values(args, dataloader)  # type: ignore[misc]
        record = self._progress and self._progress.resumed
        if record and record.length is not None:
            behind = record.epoch * steps_per_epoch + math.ceil(record.batches / args.gradient_accumulation_steps)
            if args.max_steps > 0:
                epochs = math.ceil((max_steps + behind - record.steps) / steps_per_epoch)
            else:
                max_steps += record.steps - behind
        return epochs, steps_per_epoch, *rest, max_steps

    def _init_training_state(self: Any, max_steps: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        epoch, batches = super()._init_training_state(max_steps, *args, **kwargs)  # type: ignore[misc]
        if (record := self._progress.resumed) is not None:
            # The base class would take one step more.
            epoch, batches = (sys.maxsize, 0) if record.steps >= max_steps else (record.epoch, record.batches)
        self._progress.start(epoch, batches)
        return epoch, batches

    def _run_epoch(self: Any, **kwargs: Any) -> Any:
        progress = self._progress
        if progress.resumed is not None and kwargs["epoch"] == kwargs["epochs_trained"]:
            self._load_rng_state(kwargs["resume_from_checkpoint"])  # The base class does so only if a step is left.
        return super()._run_epoch(**kwargs)  # type: ignore[misc]

    def get_resumed_dataloader(self: Any, dataloader: Any, num_batches: int) -> Any:
        """A loader has been given its state already, unless the checkpoint had none."""
        if self._progress is None or not isinstance(dataloader, Loader):
            return super().get_resumed_dataloader(dataloader, num_batches)  # type: ignore[misc]
        return dataloader if self._progress.resumed is not None else _Skipping(dataloader, num_batches)

    def _save_checkpoint(self: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
        progress = self._progress
        if progress is not None and progress.loader is not None and not self.args.save_only_model:
            record = progress.record(self.state.global_step)
            if self.args.should_save:  # First, so that a folder that has the Trainer's state has this too.
                name = f"{transformers.trainer_utils.PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
                folder = os.path.join(self._get_output_dir(trial=trial), name)
                os.makedirs(folder, exist_ok=True)
                torch.save(states.to_record(record._asdict()), os.path.join(folder, _FILE))
        return super()._save_checkpoint(model, trial, *args, **kwargs)  # type: ignore[misc]

    # Evaluation.

    def evaluation_loop(self: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Each sample counts once, whatever padding the ranks have, and however many steps each takes."""
        loader = _as_loader(dataloader)
        if not isinstance(loader, Loader):
            return super().evaluation_loop(dataloader, *args, **kwargs)  # type: ignore[misc]
        if self._progress is not None and loader is self._progress.loader:
            loader = copy.copy(loader)  # Its pass for training goes on afterwards.
        loader.set_epoch(0)  # Every evaluation sees the same data, in a resumed run too.
        batches = EvaluationLoader(self.accelerator, loader)

        def gather(value: Any) -> Any:
            if torch.is_tensor(value) and value.shape == (self.args.eval_batch_size,) != (batches.batch_rows,):
                value = value[:1].repeat(batches.batch_rows)  # It is the loss, once for each row that `args` promises.
            return batches.gather(value, self.args.eval_use_gather_object)

        original = self.gather_function
        self.gather_function = gather
        try:
            output = super().evaluation_loop(batches, *args, **kwargs)  # type: ignore[misc]
        finally:
            self.gather_function = original
        return output._replace(num_samples=sum(from_all_ranks(batches.samples)))


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc, name-defined]
    """A `transformers.Trainer` that reads pipelines and `Loader`s, and resumes them exactly from their states.

    `train_dataset` and `eval_dataset` may be a pipeline of batches, a function `(num_shards, index)` that makes one, or
    a `Loader`, as may what `get_train_dataloader` returns. Their batches go to the model as they are, without
    `data_collator`. Any other dataset is treated as in the base class.

    >>> import torch, transformers
    >>> class Model(torch.nn.Linear):
    ...     def forward(self, x):
    ...         return {"loss": super().forward(x).mean()}
    >>> batches = ap.from_slices({"x": np.ones((8, 1), np.float32)}).batch(4)
    >>> options = transformers.TrainingArguments(folder, use_cpu=True, report_to="none", num_train_epochs=2)
    >>> trainer = Trainer(Model(1, 1), options, train_dataset=batches)
    >>> trainer.remove_callback(transformers.ProgressCallback)
    >>> trainer.train().global_step
    4
    """


@dataclass(frozen=True)
class _Skipping:
    """An immutable stand-in for a loader in the first epoch after a checkpoint that has no record."""

    loader: Loader[Any]
    skipped: int

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return islice(self.loader, self.skipped, None)


def _as_loader(value: Any) -> Any:
    if isinstance(value, PreparedLoader):
        return value._loader
    return Loader(value) if is_pipeline(value) else value


def _resume(loader: Loader[Any], checkpoint: str, accumulated: int) -> _Record | None:
    """Give the loader its state. The record's `batches` then counts in this job's batches."""
    path = os.path.join(checkpoint, _FILE)
    if not os.path.exists(path):
        warn_user(f"{checkpoint} has no {_FILE}, so batches are read again and skipped, which may not resume exactly")
        return None
    record = _Record(**states.from_record(torch.load(path, weights_only=True), path))
    loader.load_state_dict(record.loader)
    length = loader._reader.length()
    if length is None or not record.batches:
        return record._replace(length=length)
    loader.set_epoch(record.epoch)
    batches = iter(loader)  # A pass that is dropped unread costs nothing.
    left = loader._reader.batches_left() or 0
    del batches
    done = max(length - left, 0)
    # The base class counts whole steps from here, and must have room for all that is left.
    return record._replace(batches=done - done % accumulated if left else done, length=length)
