"""What a loader does when Lightning calls it: it takes the fit's epoch, and warns if a resume would not be exact.

Lightning says nothing to a loader but `iter` and `state_dict`, so its loop is looked for among their callers.
"""

import sys
from typing import Any

from asyncpipe.errors import CheckpointError
from asyncpipe.torch.arguments import SHARED_MODEL_PROBLEM
from asyncpipe.torch.epochs import Start
from asyncpipe.torch.group import process_group
from asyncpipe.torch.reader import Reader
from asyncpipe.torch.states import LoaderState

_MAX_DEPTH = 13  # Of the frames between here and the loop.
_SAVING = "a fit from this checkpoint would not resume exactly"


def before_pass(reader: Reader, *, is_made_for_rank: bool) -> None:
    """A loader that was made for a later epoch of a fit must not start with the order of epoch 0."""
    if (loop := _calling_loop("setup_data")) is None:
        return
    shares = loop.trainer.distributed_sampler_kwargs
    if is_made_for_rank and shares and shares["num_replicas"] < process_group().num_shards:
        reader.warn_once("model", SHARED_MODEL_PROBLEM)
    if reader.epochs.is_untouched:
        reader.epochs.choose(loop.epoch_progress.current.processed)
    if getattr(loop, "is_resuming", loop.restarting):
        _warn_if_inexact(reader, loop, "this fit does not resume exactly")


def state_for_caller(reader: Reader) -> dict[str, Any]:
    """Lightning saves every loader that can be, and must go on where a `DataLoader` would let it."""
    bookmark = reader.epochs.bookmark()
    loop = _calling_loop("on_save_checkpoint")
    try:
        state = reader.state_at(bookmark)
    except CheckpointError as error:
        if loop is None:
            raise
        if not _has_exact_resume(loop):
            reader.warn_once("fit", f"{_SAVING}: {error}")
        return LoaderState(Start(bookmark.start.epoch), reader.seed).to_dict()
    if loop is not None:
        _warn_if_inexact(reader, loop, _SAVING)
    return state


def _calling_loop(method: str) -> Any:
    """Lightning's fit loop, if that method of it is what calls the loader. Else None."""
    frame: Any = sys._getframe()
    for _ in range(_MAX_DEPTH):
        if (frame := frame.f_back) is None:
            return None
        if frame.f_code.co_qualname == f"_FitLoop.{method}":
            return frame.f_locals["self"]
    return None


def _has_exact_resume(loop: Any) -> bool:
    return any(getattr(callback, "_resumes_loaders", False) for callback in loop.trainer.callbacks)


def _warn_if_inexact(reader: Reader, loop: Any, what: str) -> None:
    if not _has_exact_resume(loop) and (fault := _fault(reader, loop)):
        remedy = "give the Trainer callbacks=[asyncpipe.lightning.ExactResume()]"
        reader.warn_once("fit", f"{what}, since Lightning {fault}; {remedy}")


def _fault(reader: Reader, loop: Any) -> str | None:
    """What Lightning would do wrong in resuming from where `loop` stands, or None."""
    epochs = loop.epoch_progress.current
    is_sized = reader.length() is not None
    if epochs.ready > epochs.started and (epochs.processed or not is_sized):
        return "loses batches after a checkpoint from on_train_epoch_start"
    if epochs.processed == epochs.started:
        if epochs.processed and loop.max_steps != -1:
            return "may skip an epoch if it has max_steps"
        is_needed = epochs.processed and reader.feeder.varies_by_epoch
        return "does not load a loader's state at an epoch's end" if is_needed else None
    if not is_sized:
        return "loses the batch that it had read ahead"
    if loop.epoch_loop.batch_progress.is_last_batch:
        return "skips the epoch that follows a checkpoint on a last batch"
    return "keeps only the state of rank 0" if loop.trainer.world_size > 1 else None
