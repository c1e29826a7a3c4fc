"""Loaders under Hugging Face's Accelerate and `Trainer`."""

from typing import TYPE_CHECKING, Any

from asyncpipe.huggingface.prepared import prepare

if TYPE_CHECKING:
    from asyncpipe.huggingface.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin", "prepare"]


def __getattr__(name: str) -> Any:
    """`prepare` needs only Accelerate, and transformers takes seconds to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from asyncpipe.huggingface import trainer

    return getattr(trainer, name)
