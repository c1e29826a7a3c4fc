"""`prepare`: a loader that tells Accelerate what its own loaders tell it."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from asyncpipe._engine.session import warn_user
from asyncpipe._runtime.consumer import Consumer
from asyncpipe.errors import CheckpointError
from asyncpipe.huggingface.shares import Rows, divide, gather_rows, rows_of
from asyncpipe.torch import states
from asyncpipe.torch.arguments import NoSampler, is_pipeline
from asyncpipe.torch.group import process_group
from asyncpipe.torch.loader import Loader
from asyncpipe.torch.tensors import torch

_END: Any = object()
_FILE = "asyncpipe_loader_{number}_{rank}.pt"


def prepare(accelerator: Any, loader: Loader[Any]) -> "PreparedLoader":
    """In place of `accelerator.prepare(loader)`. All ranks must call it, for their loaders in the same order.

    Batches arrive on the accelerator's device, `accumulate` steps at an epoch's last batch, `gather_for_metrics` drops
    padding, and `save_state` and `load_state` include the loader. A pipeline shards itself, and a map-style dataset is
    divided among the ranks. What it returns has the loader's methods and attributes.

    >>> from accelerate import Accelerator
    >>> from asyncpipe.torch import Loader
    >>> accelerator = Accelerator(cpu=True)
    >>> loader = prepare(accelerator, Loader(lambda ranks, rank: ap.range(3).shard(ranks, rank).batch(2)))
    >>> [accelerator.gather_for_metrics(batch) for batch in loader]
    [tensor([0, 1]), tensor([2])]
    """
    if isinstance(loader, PreparedLoader):
        return loader
    if not isinstance(loader, Loader):
        raise TypeError(f"loader must be an asyncpipe.torch.Loader, not {type(loader).__name__}")
    if accelerator.split_batches and not is_pipeline(loader.dataset):
        raise ValueError("prepare does not take split_batches=True; divide batch_size by the number of processes")
    prepared = PreparedLoader(accelerator, loader)
    number = vars(accelerator).get("_asyncpipe_loaders", 0)
    accelerator._asyncpipe_loaders = number + 1
    if not number:
        accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator, accelerator.gather_for_metrics)
    # Each rank has a file, as for Accelerate's random states, since many scripts save on the main process alone.
    accelerator.register_save_state_pre_hook(partial(_save, prepared, number))
    accelerator.register_load_state_pre_hook(partial(_load, prepared, number))
    return prepared


class PreparedLoader:
    """A `Loader` that knows its last batch in advance, and is Accelerate's active loader during a pass.

    Without a length it reads one batch ahead, which its state leaves out. It is used on the training thread.
    """

    remainder = -1  # Accelerate's own way to drop padding is off.

    def __init__(self, accelerator: Any, loader: Loader[Any]) -> None:
        divide(accelerator, loader)
        if loader._device is None and accelerator.device_placement:
            loader._device = accelerator.device
        self.end_of_dataloader = False
        self._accelerator = accelerator
        self._loader = loader
        self._rows = partial(Rows, 0, 0, False)  # Of the batch that was given last.
        self._undelivered = 0

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":  # It is being unpickled.
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        gradient_state = self._accelerator.gradient_state
        self.end_of_dataloader = False
        gradient_state._add_dataloader(self)
        try:
            with contextlib.closing(iter(self._loader)) as batches:
                yield from self._marked(batches, batches._consumer)
        finally:
            gradient_state._remove_dataloader(self)

    @property
    def sampler(self) -> Any:
        """A loader that was built from the real one, as by `skip_first_batches`, would give each rank all the data."""
        return self._loader.sampler if self._loader._reader.share is None else NoSampler()

    @property
    def epoch(self) -> int:
        epochs = self._loader._reader.epochs
        return epochs.latest.start.epoch if self._is_read and epochs.latest else epochs.current

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)
        if not self._is_read:
            self._undelivered = 0

    def state_dict(self) -> dict[str, Any]:
        return self._loader._reader.state_at(
            self._loader._reader.epochs.bookmark(self._undelivered, sees_end=not self._is_read)
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)
        self._undelivered = 0

    def gather(self, value: Any, use_gather_object: bool = False) -> Any:
        """`gather_for_metrics`, for results of the batch that was given last."""
        return gather_rows(self._accelerator, value, self._rows(), as_objects=use_gather_object)

    @property
    def _is_read(self) -> bool:
        return self in self._accelerator.gradient_state.dataloader_references

    def _marked(self, batches: Iterator[Any], consumer: Consumer) -> Iterator[Any]:
        """The batches. Before each, `end_of_dataloader` says whether it is the last."""
        self._undelivered = 0
        left = self._loader._reader.batches_left()
        batch = next(batches, _END)
        while batch is not _END:
            if left is None:
                self._undelivered = 1  # If the next read raises, `batch` is not given.
                following = next(batches, _END)
                self._undelivered = int(following is not _END)
                is_last = following is _END
            else:
                left -= 1
                is_last = not left
            self.end_of_dataloader = is_last
            self._rows = partial(rows_of, batch, self._loader, consumer, is_last=is_last)
            yield batch
            batch = following if left is None else next(batches, _END)


def _gather_for_metrics(accelerator: Any, original: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    active = accelerator.gradient_state.active_dataloader
    return (active.gather if isinstance(active, PreparedLoader) else original)(input_data, use_gather_object)


def _save(loader: PreparedLoader, number: int, models: Any, weights: Any, folder: str) -> None:
    size, rank = process_group()
    torch.save(
        states.to_record({"ranks": size, "state": loader.state_dict()}),
        Path(folder, _FILE.format(number=number, rank=rank)),
    )


def _load(loader: PreparedLoader, number: int, models: Any, folder: str) -> None:
    """Ranks on different machines may each find only some of the files."""
    size, own_rank = process_group()
    found = {
        int(path.stem.rpartition("_")[2]): states.from_record(torch.load(path, weights_only=True), path)
        for path in Path(folder).glob(_FILE.format(number=number, rank="*"))
    }
    if not found:
        warn_user(f"{folder} has no state for this loader, which goes on from where it stands")
        return
    first = found[min(found)]
    ranks = range(first["ranks"])
    if len(ranks) == size and own_rank in found:
        loader.load_state_dict(found[own_rank]["state"])
    elif all(rank in found for rank in ranks):
        loader.load_state_dict(states.combine([found[rank]["state"] for rank in ranks]))
    else:  # Only the main process has saved. The loader refuses its state if that cannot stand for the others'.
        try:
            loader.load_state_dict(first["state"])
        except CheckpointError as error:
            raise CheckpointError(f"{folder} lacks this rank's loader; call save_state on all ranks: {error}") from None
