"""The pipeline that a torch dataset and a `DataLoader`'s arguments stand for."""

from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any

from asyncpipe import _checks as checks
from asyncpipe import constructors
from asyncpipe._engine.limits import Autotune
from asyncpipe.dataset import Dataset
from asyncpipe.torch.tensors import torch


@dataclass(frozen=True, eq=False)
class Recipe:
    """A torch dataset with checked arguments. It is immutable, and builds a pipeline with a `DataLoader`'s batches.

    The names and the order of its fields are part of the identity of a cache over a loader.
    """

    dataset: Any
    batch_size: int | None
    shuffle: bool
    sampler: Any
    batch_sampler: Any
    num_workers: int | Autotune
    collate_fn: Callable[[Any], Any] | None
    drop_last: bool

    def __post_init__(self) -> None:
        kind = type(self.dataset)
        indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not issubclass(kind, (str, bytes))
        if not (indexed or self.is_iterable_dataset):
            raise TypeError(
                "dataset must be an asyncpipe Dataset, an IterableDataset, or have __len__ and __getitem__, "
                f"and {kind.__name__} is none of those; wrap an iterable in asyncpipe.from_iterable"
            )
        checks.optional_integer("batch_size", self.batch_size, 1)
        checks.flag("drop_last", self.drop_last)
        checks.tunable("num_workers", self.num_workers, 0)
        if self.collate_fn is not None:
            checks.function("collate_fn", self.collate_fn)
        orders = ["shuffle"] if checks.flag("shuffle", self.shuffle) else []
        for name in ("sampler", "batch_sampler"):
            if (sampler := getattr(self, name)) is not None:
                if not hasattr(type(sampler), "__iter__"):
                    raise TypeError(f"{name} must be iterable, not {type(sampler).__name__}")
                orders.append(name)
        if len(orders) > 1:
            raise ValueError(f"{orders[0]} and {orders[1]} both decide the order; pass only one of them")
        if orders and self.is_iterable_dataset:
            raise ValueError(
                f"{orders[0]} needs indices, and an IterableDataset has none; "
                "use asyncpipe.from_iterable(dataset).shuffle(buffer_size)"
            )
        if self.batch_sampler is not None and (self.batch_size != 1 or self.drop_last):
            raise ValueError("batch_sampler decides the batches; leave out batch_size and drop_last")
        if self.batch_size is None and self.drop_last:
            raise ValueError("drop_last needs a batch_size")

    @property
    def is_iterable_dataset(self) -> bool:
        return isinstance(self.dataset, torch.utils.data.IterableDataset)

    def build(self, seed: int | None) -> Dataset[Any]:
        """As in a `DataLoader`, a worker makes whole batches, so only those cross between processes."""
        source = self._source()
        if source is None:
            keys: Dataset[Any] = constructors.range(len(self.dataset))
        elif type(source) in (list, tuple, range):
            keys = constructors.from_items(source)
        else:
            keys = constructors.from_iterable(source, executor="thread", name=type(source).__name__)
        if self.shuffle:
            keys = keys.shuffle(seed=seed)
        if self.batch_size is not None and self.batch_sampler is None:
            keys = keys.batch(self.batch_size, drop_remainder=self.drop_last, collate=list)
        batched = self.batch_size is not None
        data = torch.utils.data
        collate = self.collate_fn or (data.default_collate if batched else data.default_convert)
        if self.is_iterable_dataset:
            batches = keys.map(collate, 1, executor="thread", name="collate")
        else:
            fetch = _fetcher(self.dataset, collate, batched)
            executor: Any = "process" if self.num_workers else "thread"
            batches = keys.map(fetch, self.num_workers or 1, executor=executor, name=f"fetch({self._name})")
        return batches.with_options(background=True)

    def index_count(self) -> int | None:
        """The dataset's length, if `build` depends on it. It may change between passes."""
        return len(self.dataset) if self._source() is None else None

    def length(self) -> int | None:
        source = self._source()
        source = self.dataset if source is None else source
        if not isinstance(source, Sized):
            return None
        size = self.batch_size or 1
        return len(source) // size if self.drop_last else -(-len(source) // size)

    def why_unsaveable(self) -> str | None:
        """What to tell the user if a pass cannot be saved."""
        if (source := self._source()) is None:
            return None
        remedy = (
            "Loader(asyncpipe.from_iterable(dataset, replayable=True).batch(...)) if it is the same each time"
            if self.is_iterable_dataset
            else "shuffle=True, or asyncpipe's shuffle and shard, in its place"
        )
        return (
            f"a pass over {type(source).__name__} cannot be saved before its end, since it may not give the same "
            f"elements again: give it a working state_dict() and load_state_dict(), or use {remedy}"
        )

    @property
    def _name(self) -> str:
        return type(self.dataset).__name__

    def _source(self) -> Any:
        """The iterable that decides the order, if there is one."""
        if self.is_iterable_dataset:
            return self.dataset
        return self.batch_sampler if self.sampler is None else self.sampler


def _fetcher(dataset: Any, collate: Callable[[Any], Any], batched: bool) -> Callable[[Any], Any]:
    """A closure, so that it is sent by value and a worker process need not import asyncpipe."""

    def fetch(keys: Any) -> Any:
        if not batched:
            return collate(dataset[keys])
        at_once = getattr(dataset, "__getitems__", None)
        return collate(at_once(keys) if at_once else [dataset[key] for key in keys])

    return fetch
