"""Exact resumes in Lightning's `Trainer`.

Lightning's own restart depends on the hook in which the checkpoint was written, and several of its ways lose batches.
So a checkpoint gets a *record* of where training stood, and on loading, the loop's counters are rewritten to one of two
forms that Lightning continues correctly: within an epoch after a finished batch, or before an epoch. That takes some
private attributes of its loops, which the tests check against the versions that the manual names.
"""

import sys
from typing import Any, NamedTuple

from asyncpipe._engine.session import warn_user
from asyncpipe._util.extras import require
from asyncpipe.errors import CheckpointError
from asyncpipe.torch import generators, states
from asyncpipe.torch.group import from_all_ranks, process_group
from asyncpipe.torch.loader import Loader
from asyncpipe.torch.own_state import decode, encode
from asyncpipe.torch.tensors import torch

__all__ = ["ExactResume"]

# Lightning is published under two names, and each refuses the other's callbacks.
_USES_OLD_NAME = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
_pl = require("pytorch_lightning" if _USES_OLD_NAME else "lightning.pytorch", "asyncpipe.lightning")

_KEY = "asyncpipe"  # Of the record in a checkpoint.
_VERSION = 1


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
    generators: list[bytes]  # For each rank.
    gradients: dict[str, Any]  # The mean over the ranks of those that were being accumulated.
    metrics: dict[str, Any]

    @property
    def is_within_pass(self) -> bool:
        """Whether the loaders had begun that epoch, and had more to give in it."""
        return bool(self.batches) and not self.is_last_batch


class ExactResume(_pl.Callback):  # type: ignore[misc, name-defined]
    """A callback with which a fit over `Loader`s resumes from any checkpoint to the batches of an uninterrupted one.

    Give it to the fit that writes the checkpoint, and to the one that resumes. It also restores the global random
    generators and any accumulated gradients, and runs a validation that was still due.

    >>> import lightning
    >>> trainer = lightning.Trainer(callbacks=[ExactResume()], accelerator="cpu", logger=False)
    """

    _resumes_loaders = True  # A loader looks for this, and warns if no callback has it.

    def __init__(self) -> None:
        self._loaded: _Record | None = None  # From loading a checkpoint until training starts.
        self._logged_steps: int | None = None  # To be put in place at the first batch.
        self._untrained = 0  # What `_untrained_batches` was as the fit ended.

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if _loaders(trainer):
            checkpoint[_KEY] = {"version": _VERSION, **self._record(trainer, pl_module)._asdict()}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._loaded = None
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        loop = checkpoint["loops"]["fit_loop"]
        if _KEY not in checkpoint:
            if loop["state_dict"].get("combined_loader"):
                warn_user("this checkpoint was written without ExactResume, so the fit may not resume exactly")
            return
        fields = dict(checkpoint[_KEY])
        if (version := fields.pop("version")) > _VERSION:
            raise CheckpointError(
                f"the checkpoint is newer than this release: it has version {version}; upgrade asyncpipe"
            )
        self._loaded = _Record(**fields)
        checkpoint["loops"] = {**checkpoint["loops"], "fit_loop": _rewritten(loop, self._loaded)}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        record, self._loaded = self._loaded, None
        if record is None:
            return
        fit = trainer.fit_loop
        fit._last_train_dl_reload_epoch = record.reloaded_at
        trainer.callback_metrics.update(record.metrics)  # For whatever monitors one before it is logged again.
        self._logged_steps = record.logged_steps
        if not record.is_within_pass:
            _load_for_next_pass(trainer, record)
        for name, gradient in record.gradients.items():
            parameter = pl_module.get_parameter(name)
            parameter.grad = gradient.to(parameter.device, copy=True)
        if record.batches:
            _continue_epoch(trainer, record)
        else:
            _begin_epoch(trainer, record)
        size, rank = process_group()
        if size == len(record.generators):
            generators.set_all(decode(record.generators[rank]))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._logged_steps is not None:  # Lightning's restart may have counted a step too many or too few.
            trainer.fit_loop.epoch_loop._batches_that_stepped = self._logged_steps
            self._logged_steps = None

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._untrained = self._untrained_batches(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._untrained = self._untrained_batches(trainer)

    def _untrained_batches(self, trainer: Any) -> int:
        """How many batches the loaders have given beyond the last finished step."""
        fetcher = trainer.fit_loop._data_fetcher
        if fetcher is None:
            return self._untrained
        if not hasattr(fetcher, "batches"):  # The module takes the iterator, and reads what it likes.
            return 0
        trained: int = trainer.fit_loop.epoch_loop.batch_progress.current.processed
        return max(len(fetcher.batches), int(fetcher.fetched) - trained)

    def _record(self, trainer: Any, pl_module: Any) -> _Record:
        """It goes by Lightning's counters, and not by hooks of its own, which may run after the one that saves."""
        fit = trainer.fit_loop
        loop = fit.epoch_loop
        epochs, progress = fit.epoch_progress.current, loop.batch_progress
        epoch, batches = epochs.processed, progress.current.processed
        is_last = batches == progress.current.ready and loop._num_ready_batches_reached()
        if epochs.started == epochs.processed:
            if is_last or not batches or epochs.ready > epochs.started:
                batches, is_last = 0, False
            else:  # The fit was stopped within the epoch, which Lightning then counts as done.
                epoch -= 1
        in_batch_end = progress.current.completed < progress.current.processed
        validation = loop.val_loop.batch_progress
        has_validated = validation.is_last_batch and validation.current.completed == validation.current.ready
        is_accumulating = loop._should_accumulate()
        is_uncounted = bool(batches) and (in_batch_end or trainer.validating) and not is_accumulating
        is_reading = not is_last and bool(batches or not epoch)  # Lightning begins the first pass before any hook.
        back = self._untrained_batches(trainer) if is_reading else None
        needs_gradients = is_reading and batches % trainer.accumulate_grad_batches != 0
        return _Record(
            epoch,
            batches,
            progress.total.processed,
            is_last,
            may_validate=in_batch_end or (trainer.validating and not has_validated),
            in_epoch_end=not batches and epochs.completed < epochs.processed,
            logged_steps=loop._batches_that_stepped + is_uncounted
            if self._logged_steps is None
            else self._logged_steps,
            reloaded_at=int(max(fit._last_train_dl_reload_epoch, 0)),
            loaders={place: _gathered(loader, back) for place, loader in _loaders(trainer).items()},
            generators=from_all_ranks(encode(generators.get_all())),
            gradients=_mean_gradients(trainer, pl_module) if needs_gradients else {},
            metrics={
                name: value.detach().cpu() for name, value in trainer.callback_metrics.items() if torch.is_tensor(value)
            },
        )


def _loaders(trainer: Any) -> dict[int, Loader[Any]]:
    """The training loaders that are ours, by their places among those whose states Lightning saves."""
    combined = trainer.fit_loop._combined_loader
    everything = [] if combined is None else combined.flattened
    stateful = [each for each in everything if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")]
    return {place: loader for place, loader in enumerate(stateful) if isinstance(loader, Loader)}


def _gathered(loader: Loader[Any], back: int | None) -> dict[str, Any]:
    """The state of all ranks as of `back` batches ago, or with None, for the next epoch."""
    if back is None:
        return states.gather(loader._reader.state_after_pass)
    return states.gather(lambda: loader._reader.state_at(loader._reader.epochs.bookmark(back)))


def _mean_gradients(trainer: Any, pl_module: Any) -> dict[str, Any]:
    """Ranks add up their gradients only for a step. Each that starts from the mean comes to the same sum."""
    if not isinstance(trainer.strategy, _pl.strategies.SingleDeviceStrategy | _pl.strategies.DDPStrategy):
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
        own["combined_loader"] = [record.loaders.get(place, state) for place, state in enumerate(saved)]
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
    loaders = _loaders(trainer)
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
        loop.val_loop._restart_stage = _pl.loops.evaluation_loop.RestartStage.RESTARTED_MID_EVALUATION
    if record.is_within_pass and len(fit._combined_loader.flattened) == 1:
        (loader,) = _loaders(trainer).values()
        if (
            left := loader._reader.batches_left()
        ) is not None:  # On other ranks, another number of batches may be left.
            loop.batch_progress.current.load_state_dict(_counters(max(len(loader) - left, 0)))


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
