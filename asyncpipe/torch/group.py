"""The default process group of `torch.distributed`, which need not exist."""

from typing import Any

from asyncpipe._engine.node import ShardId
from asyncpipe.torch.tensors import torch


def process_group() -> ShardId:
    """Its size and this process's rank. Without one, this is the only rank."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return ShardId(torch.distributed.get_world_size(), torch.distributed.get_rank())
    return ShardId(1, 0)


def from_all_ranks(value: Any) -> list[Any]:
    """Each rank's `value`, in order. All ranks must call it."""
    values = [value] * process_group().num_shards
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def describe_uneven_epochs(length: float | None) -> str | None:
    """What to tell the user, unless all ranks have that many batches. All ranks must call it."""
    lengths = from_all_ranks(length)
    if len(set(lengths)) == 1:
        return None
    return (
        f"the ranks have {lengths} batches in an epoch, so some would wait in vain for the others; "
        'shard with remainder="pad" or "drop"'
    )
