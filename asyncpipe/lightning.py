"""Exact resumes in Lightning's `Trainer`.

Lightning's own restart depends on the hook in which the checkpoint was written, and several of its ways lose batches.
So a checkpoint gets a *record* of where training stood, and on loading, the loop's counters are rewritten to one of two
forms that Lightning continues correctly: within an epoch after a finished batch, or before an epoch. That takes some
private attributes of its loops, which the tests check against the versions that the manual names.
"""

import sys
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from asyncpipe._engine.session import warn_user
from asyncpipe._sources.from_iterable.snapshots import is_stateful
from asyncpipe._util.extras import require
from asyncpipe.errors import CheckpointError
from asyncpipe.torch import generators, states
from asyncpipe.torch.group import describe_uneven_epochs, from_all_ranks, process_group
from asyncpipe.torch.loader import Loader
from asyncpipe.torch.own_state import decode, encode
from asyncpipe.torch.reader import Reader
from asyncpipe.torch.tensors import torch

__all__ = ["ExactResume"]

# Lightning is published under two names. Each takes a callback of the other, but has classes of its own.
_OLD_NAME = "pytorch_lightning"
_USES_OLD_NAME = (_OLD_NAME in sys.modules and "lightning" not in sys.modules) or (
    find_spec("lightning") is None and find_spec(_OLD_NAME) is not None
)
_Callback = require(_OLD_NAME if _USES_OLD_NAME else "lightning.pytorch", "asyncpipe.lightning").Callback

_KEY = "asyncpipe"  # Of the record in a checkpoint.


class _Record(NamedTuple):
    """Where training stood. It is immutable, and is stored as a dict with these names."""

    epoch: int
    batches: int  # Trained in that epoch. With 0, the epoch has not begun.
    total_batches: int
    is_last_batch: bool
    may_validate: bool  # Whether the validation that may follow the last of those batches is yet to come.
    in_epoch_end: bool  # Whether it was written in `on_train_epoch_end`, after which a scheduler may step.
    logged_steps: int
    reloaded_at: int  # The epoch in which the loaders were last asked for.
    loaders: dict[int, dict[str, Any]]  # Gathered states, by their places among the loaders that have states.
    cycled: list[bool]  # If shorter loaders start again until the longest ends, which of them have.
    generators: list[bytes]  # For each rank.
    gradients: dict[str, Any]  # The mean over the ranks of those that were being accumulated.
    metrics: dict[str, Any]

    @property
    def is_within_pass(self) -> bool:
        """Whether the loaders had begun that epoch, and had more to give in it."""
        return bool(self.batches) and not self.is_last_batch


class _Reading(NamedTuple):
    """How far Lightning has read its training loaders. It is immutable."""

    loaders: dict[int, Loader[Any]]  # Ours, by their places among those whose states Lightning saves.
    untrained: int  # The batches that it has read beyond the last finished step.
    outlasts_some: bool  # Whether it goes on after the shorter ones have ended.
    cycled: list[bool]

    @classmethod
    def of(cls, trainer: Any) -> "_Reading | None":
        """None outside a fit."""
        fit = trainer.fit_loop
        combined, fetcher = fit._combined_loader, fit._data_fetcher
        if combined is None or fetcher is None:
            return None
        stateful = [each for each in combined.flattened if is_stateful(each)]
        untrained = 0
        if hasattr(fetcher, "batches"):  # Or else the module takes the iterator, and reads what it likes.
            untrained = max(len(fetcher.batches), fetcher.fetched - fit.epoch_loop.batch_progress.current.processed)
        loaders = {place: loader for place, loader in enumerate(stateful) if isinstance(loader, Loader)}
        return cls(loaders, untrained, combined._mode == "max_size", list(getattr(combined._iterator, "_consumed", [])))

    def states(self, trained: int | None) -> dict[int, dict[str, Any]]:
        """Those of all ranks after so many batches of the epoch, or with None, before the next epoch."""
        return {
            place: states.gather(partial(self._state, loader._reader, trained))
            for place, loader in self.loaders.items()
        }

    def _state(self, reader: Reader, trained: int | None) -> dict[str, Any]:
        if trained is None:
            return reader.state_after_pass()
        back = self.untrained
        if self.outlasts_some and (latest := reader.epochs.latest) is not None:
            back = min(back, max(latest.consumer.place().mark.position - trained, 0))
        return reader.state_at(reader.epochs.bookmark(back, sees_end=False))


class ExactResume(_Callback):  # type: ignore[misc, valid-type]
    """A callback with which a fit over `Loader`s resumes from any checkpoint to the batches of an uninterrupted one.

    Give it to the fit that writes the checkpoint, and to the one that resumes. It also restores the global random
    generators and any accumulated gradients, and runs a validation that was still due.

    >>> import lightning
    >>> trainer = lightning.Trainer(callbacks=[ExactResume()], accelerator="cpu", logger=False)
    """

    _resumes_loaders = True  # A loader looks for this, and warns if no callback has it.

    def __init__(self) -> None:
        self._loaded: _Record | None = None  # From loading a checkpoint until training starts.
        self._resumed: _Record | None = None  # From then until the first batch.
        self._ended: _Reading | None = None  # As the fit ended, after which Lightning lets go of its loaders.
        self._may_be_alone = False  # Whether this rank has failed, while the others may not have.

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        reading = _Reading.of(trainer) or self._ended
        if reading is not None and reading.loaders and not self._may_be_alone:
            checkpoint[_KEY] = states.to_record(self._record(trainer, pl_module, reading)._asdict())

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._loaded = None
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        loop = checkpoint["loops"]["fit_loop"]
        if _KEY not in checkpoint:
            if loop["state_dict"].get("combined_loader"):
                warn_user(
                    "this checkpoint was written without ExactResume, or after an error on one of several ranks, so "
                    "the fit may not resume exactly"
                )
            return
        self._loaded = _Record(**states.from_record(checkpoint[_KEY], "the checkpoint"))
        checkpoint["loops"] = {**checkpoint["loops"], "fit_loop": _rewritten(loop, self._loaded)}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        record, self._loaded = self._loaded, None
        self._ended = None
        self._may_be_alone = False
        if problem := describe_uneven_epochs(trainer.num_training_batches):
            warn_user(problem)
        if record is None:
            return
        fit = trainer.fit_loop
        fit._last_train_dl_reload_epoch = record.reloaded_at
        trainer.callback_metrics.update(record.metrics)  # For whatever monitors one before it is logged again.
        self._resumed = record
        if not record.is_within_pass:
            _load_for_next_pass(trainer, record)
        _set_gradients(pl_module, record.gradients)
        if record.batches:
            _continue_epoch(trainer, record)
        else:
            _begin_epoch(trainer, record)
        size, rank = process_group()
        if size == len(record.generators):
            generators.set_all(decode(record.generators[rank]))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        record, self._resumed = self._resumed, None
        if record is None:
            return
        trainer.fit_loop.epoch_loop._batches_that_stepped = record.logged_steps  # Its restart may have miscounted.
        for callback in trainer.callbacks:
            # This one acts only as an epoch starts, and without it a validation may have dropped the gradients.
            if isinstance(callback, _package_of(trainer).callbacks.GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer, pl_module)
                _set_gradients(pl_module, record.gradients)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._ended = _Reading.of(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Lightning stops all ranks together for SIGTERM. After any other error, gathering could wait for ever."""
        self._ended = _Reading.of(trainer) or self._ended
        is_sigterm = isinstance(exception, _package_of(trainer).utilities.exceptions.SIGTERMException)
        self._may_be_alone = trainer.world_size > 1 and not is_sigterm

    def _record(self, trainer: Any, pl_module: Any, reading: _Reading) -> _Record:
        """It goes by Lightning's counters, and not by hooks of its own, which may run after the one that saves."""
        fit = trainer.fit_loop
        loop = fit.epoch_loop
        epochs, progress = fit.epoch_progress.current, loop.batch_progress
        epoch, batches = epochs.processed, progress.current.processed
        is_last = batches == progress.current.ready and loop._num_ready_batches_reached()
        if epochs.started == epochs.processed:
            is_stopped = trainer.should_stop or trainer.global_step >= trainer.max_steps >= 0
            if is_stopped and batches and not is_last and epochs.ready == epochs.started:
                epoch -= 1  # Lightning counts an epoch as done if the fit stops within it.
            else:
                batches, is_last = 0, False
        in_batch_end = progress.current.completed < progress.current.processed
        validation = loop.val_loop.batch_progress
        has_validated = validation.is_last_batch and validation.current.completed == validation.current.ready
        is_accumulating = loop._should_accumulate()
        is_uncounted = bool(batches) and (in_batch_end or trainer.validating) and not is_accumulating
        is_reading = not is_last and bool(batches or not epoch)  # Lightning begins the first pass before any hook.
        logged_steps = (
            loop._batches_that_stepped + is_uncounted if self._resumed is None else self._resumed.logged_steps
        )
        metrics = dict(trainer.callback_metrics)
        if is_last:  # Those of the whole epoch cannot be worked out after a resume.
            metrics |= loop._results.metrics(on_step=False)["callback"]
        needs_gradients = is_reading and batches % trainer.accumulate_grad_batches != 0
        return _Record(
            epoch,
            batches,
            progress.total.processed,
            is_last,
            may_validate=in_batch_end or (trainer.validating and not has_validated),
            in_epoch_end=not batches and epochs.completed < epochs.processed,
            logged_steps=logged_steps,
            reloaded_at=int(max(fit._last_train_dl_reload_epoch, 0)),
            loaders=reading.states(batches if is_reading else None),
            cycled=reading.cycled,
            generators=from_all_ranks(encode(generators.get_all())),
            gradients=_mean_gradients(trainer, pl_module) if needs_gradients else {},
            metrics={name: value.detach().cpu() for name, value in metrics.items() if torch.is_tensor(value)},
        )


def _package_of(trainer: Any) -> Any:
    is_old = any(cls.__module__.startswith(f"{_OLD_NAME}.") for cls in type(trainer).__mro__)
    return sys.modules[_OLD_NAME if is_old else "lightning.pytorch"]


def _mean_gradients(trainer: Any, pl_module: Any) -> dict[str, Any]:
    """Ranks add up their gradients only for a step. Each that starts from the mean comes to the same sum."""
    strategies = _package_of(trainer).strategies
    if not isinstance(trainer.strategy, strategies.SingleDeviceStrategy | strategies.DDPStrategy):
        warn_user(
            f"with {type(trainer.strategy).__name__}, a checkpoint between two optimizer steps lacks the gradients"
        )
        return {}
    parameters = dict(pl_module.named_parameters())
    names = from_all_ranks([name for name, parameter in parameters.items() if parameter.grad is not None])
    gradients = {}
    for name in sorted(set().union(*names)):
        parameter = parameters[name]
        own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.detach().clone()
        gradients[name] = trainer.strategy.reduce(own, reduce_op="mean").cpu()
    return gradients


def _set_gradients(pl_module: Any, gradients: dict[str, Any]) -> None:
    for name, gradient in gradients.items():
        parameter = pl_module.get_parameter(name)
        parameter.grad = gradient.to(parameter.device, copy=True)


def _counters(finished: int, begun: int | None = None) -> dict[str, int]:
    begun = finished if begun is None else begun
    return {"ready": begun, "started": begun, "processed": finished, "completed": finished}


def _rewritten(loop: dict[str, Any], record: _Record) -> dict[str, Any]:
    """The fit loop's saved state, in one of the two forms."""
    epochs = _counters(record.epoch, record.epoch + bool(record.batches))
    validated = loop["epoch_loop.val_loop.batch_progress"]["total"]["completed"]
    own = dict(loop["state_dict"])
    saved = own.pop("combined_loader", [])
    if record.is_within_pass:  # Lightning loads these just before it begins the pass.
        everyones = dict(enumerate(saved)) | record.loaders
        own["combined_loader"] = [everyones[place] for place in sorted(everyones)]
    return {
        **loop,
        "state_dict": own,
        "epoch_progress": {"total": epochs, "current": epochs},
        "epoch_loop.batch_progress": {
            "total": _counters(record.total_batches),
            "current": _counters(record.batches),
            "is_last_batch": record.is_last_batch,
        },
        "epoch_loop.val_loop.batch_progress": {
            "total": _counters(validated),
            "current": _counters(0),
            "is_last_batch": False,
        },
    }


def _load_for_next_pass(trainer: Any, record: _Record) -> None:
    """Lightning has begun a pass already, which is given up."""
    reading = _Reading.of(trainer)
    loaders = {} if reading is None else reading.loaders
    if loaders.keys() != record.loaders.keys():
        raise CheckpointError(
            f"the checkpoint has the states of {len(record.loaders)} Loaders, and this fit has {len(loaders)}"
        )
    for place, loader in loaders.items():
        loader._reader.close_pass()
        loader.load_state_dict(record.loaders[place])
    fetcher = trainer.fit_loop._data_fetcher
    fetcher.reset()
    fetcher.done = True


def _continue_epoch(trainer: Any, record: _Record) -> None:
    fit = trainer.fit_loop
    loop = fit.epoch_loop
    fit._restarting = False  # Or a scheduler that monitors a metric would miss this epoch's end.
    if record.may_validate:  # Only from this stage does Lightning run a validation that is due, and not skip it.
        stages = _package_of(trainer).loops.evaluation_loop.RestartStage
        loop.val_loop._restart_stage = stages.RESTARTED_MID_EVALUATION
    if not record.is_within_pass:
        return
    combined = fit._combined_loader
    for place, has_cycled in enumerate(record.cycled):
        combined._iterator._consumed[place] |= has_cycled
    if not all(map(is_stateful, combined.flattened)):
        warn_user("a training loader of this fit has no state, so it starts its epoch again while the others go on")
    elif len(combined.flattened) == 1 and (left := combined.flattened[0]._reader.batches_left()) is not None:
        # On other ranks, another number of batches may be left.
        loop.batch_progress.current.load_state_dict(_counters(max(len(combined.flattened[0]) - left, 0)))


def _begin_epoch(trainer: Any, record: _Record) -> None:
    """From here on Lightning runs as it does between any two epochs."""
    fit = trainer.fit_loop
    if record.in_epoch_end:  # Lightning steps these schedulers after that hook, and before it counts the epoch.
        fit.epoch_progress.current.completed -= 1
        fit.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        fit.epoch_progress.current.completed += 1
    fit._restarting = False
    fit._resuming_from_checkpoint = False
    fit.epoch_loop.restarting = False
    if not record.epoch:  # It begins a pass for every epoch but the first.
        iter(fit._data_fetcher)
