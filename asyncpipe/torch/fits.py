"""Tells when Lightning saves or resumes a loader without `ExactResume`, and so would not give the same batches.

Lightning says nothing to a loader but `iter` and `state_dict`, so its loop is looked for among their callers.
"""

import sys
from typing import Any

_MAX_DEPTH = 12  # Of the frames between the loader and the loop.
REMEDY = "give the Trainer callbacks=[asyncpipe.lightning.ExactResume()]"


def calling_loop(method: str) -> Any:
    """Lightning's fit loop, if that method of it is what calls the loader. Else None."""
    frame: Any = sys._getframe()
    for _ in range(_MAX_DEPTH):
        if (frame := frame.f_back) is None:
            return None
        if frame.f_code.co_qualname == f"_FitLoop.{method}":
            return frame.f_locals["self"]
    return None


def has_exact_resume(loop: Any) -> bool:
    return any(getattr(callback, "_resumes_loaders", False) for callback in loop.trainer.callbacks)


def why_inexact(loop: Any, is_sized: bool, varies_by_epoch: bool) -> str | None:
    """What Lightning would do wrong in resuming from where `loop` stands, or None."""
    epochs = loop.epoch_progress.current
    batches = loop.epoch_loop.batch_progress
    if epochs.ready > epochs.started and (epochs.processed or not is_sized):
        return "loses batches after a checkpoint from on_train_epoch_start"
    if epochs.processed == epochs.started:
        if epochs.processed and loop.max_steps != -1:
            return "may skip an epoch if it has max_steps"
        return "begins again with the order of epoch 0" if epochs.processed and varies_by_epoch else None
    if not is_sized:
        return "loses the batch that it had read ahead"
    if batches.is_last_batch:
        return "skips the epoch that follows a checkpoint on a last batch"
    return "keeps only the state of rank 0" if loop.trainer.world_size > 1 else None
