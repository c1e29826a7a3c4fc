"""The pipeline that a torch dataset and a `DataLoader`'s arguments stand for."""

import dataclasses
import functools
import math
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asyncpipe import _checks as checks
from asyncpipe import constructors
from asyncpipe._engine.limits import AUTOTUNE, Autotune
from asyncpipe._engine.node import Node, ShardId
from asyncpipe._executors.process.numbered import Numbered
from asyncpipe._executors.process.registry import registry
from asyncpipe._executors.serial import OnThread
from asyncpipe._executors.switch import Settings
from asyncpipe._fingerprint.stable_names import HasIdentityState
from asyncpipe._ops.map.ordered import Map
from asyncpipe._ops.map.sloppy import SloppyMap
from asyncpipe._sources.from_iterable.opening import is_one_shot
from asyncpipe._sources.from_iterable.snapshots import is_stateful
from asyncpipe._sources.from_iterable.stage import FromIterable
from asyncpipe._util.machine import default_cpu_budget
from asyncpipe._util.origins import Origin, origin_of
from asyncpipe._util.threads import SerialThread
from asyncpipe.dataset import Dataset
from asyncpipe.torch import generators, sources, worker
from asyncpipe.torch.fetch import fetch
from asyncpipe.torch.requests import CopyStates, Requests, Streams
from asyncpipe.torch.tensors import torch

_SEQUENCES = (list, tuple, range)
_NOT_IN_IDENTITY = "persistent_workers", "prefetch_factor"
_STREAM_AHEAD = 2  # Batches for each worker of a split dataset, unless `prefetch_factor` says otherwise.


class _DatasetThread(SerialThread):
    """The thread on which all loaders of this process call one dataset. It stays for as long as one of them does."""

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self._dataset = dataset  # Kept alive, so that no other object gets its id meanwhile.


_threads: weakref.WeakValueDictionary[tuple[int, int], _DatasetThread] = weakref.WeakValueDictionary()


def thread_for(dataset: Any) -> SerialThread:
    while isinstance(dataset, torch.utils.data.Subset):  # The parts of a `random_split` share what they hold.
        dataset = dataset.dataset
    return _threads.setdefault((os.getpid(), id(dataset)), _DatasetThread(dataset))


def is_torch_dataset(value: Any) -> bool:
    """Whether it is map-style or iterable."""
    return hasattr(type(value), "__getitem__") and not isinstance(value, (str, bytes))


def core_count() -> int:
    """How many workers stand for `AUTOTUNE` where their number must be fixed."""
    return max(1, math.floor(default_cpu_budget()))


@dataclass(frozen=True, eq=False)
class Recipe(HasIdentityState):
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
    worker_init_fn: Callable[[int], Any] | None = None
    in_order: bool = True
    split_iterable: bool = False
    share: ShardId | None = None  # Which of the batches this rank takes, if a trainer has had the loader divide them.
    persistent_workers: bool = False
    prefetch_factor: int | None = None

    def __post_init__(self) -> None:
        kind = type(self.dataset)
        has_keys = hasattr(kind, "__len__") or self.source is not None
        if not (is_torch_dataset(self.dataset) and has_keys):
            raise TypeError(
                "dataset must be an asyncpipe Dataset, a function that makes one, an IterableDataset, or have __len__ "
                f"and __getitem__, and {kind.__name__} is none of those; wrap an iterable in asyncpipe.from_iterable"
            )
        checks.optional_integer("batch_size", self.batch_size, 1)
        checks.optional_integer("prefetch_factor", self.prefetch_factor, 1)
        checks.tunable("num_workers", self.num_workers, 0)
        for name in ("drop_last", "in_order", "split_iterable", "persistent_workers"):
            checks.flag(name, getattr(self, name))
        for name in ("collate_fn", "worker_init_fn"):
            if getattr(self, name) is not None:
                checks.function(name, getattr(self, name))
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

    def _identity_state(self) -> dict[str, Any]:
        defaults = {field.name: field.default for field in dataclasses.fields(self)}  # The released ones have none.
        counted = {name: value for name, value in vars(self).items() if name not in _NOT_IN_IDENTITY}
        return {name: value for name, value in counted.items() if value is not defaults[name]}

    def is_same_as(self, other: "Recipe") -> bool:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return all(ours is theirs or (type(ours) is type(theirs) is int and ours == theirs) for ours, theirs in pairs)

    # What follows from the arguments.

    @property
    def name(self) -> str:
        return type(self.dataset).__name__

    @property
    def is_iterable_dataset(self) -> bool:
        return isinstance(self.dataset, torch.utils.data.IterableDataset)

    @property
    def source(self) -> Any:
        """The iterable that decides the order, if there is one."""
        if self.is_iterable_dataset:
            return self.dataset
        return self.batch_sampler if self.sampler is None else self.sampler

    @property
    def worker_count(self) -> int:
        """How many processes call the dataset, at first if that is tuned."""
        if self.is_iterable_dataset and not self.split_iterable:
            return 0
        return core_count() if isinstance(self.num_workers, Autotune) else int(self.num_workers)

    @property
    def buffer_size(self) -> int | None:
        """How many finished batches may wait, unless that is tuned."""
        workers = 1 if isinstance(self.num_workers, Autotune) else self.num_workers or 1
        return self.prefetch_factor and self.prefetch_factor * workers

    @property
    def keeps_copies(self) -> bool:
        """Whether a worker goes on with its copy of the dataset in the next epoch."""
        return self.persistent_workers or not (self.is_iterable_dataset or self.worker_init_fn)

    @property
    def works_ahead(self) -> bool:
        """A map-style dataset in this process is read on demand if it has a state, which is then never ahead."""
        return bool(self.worker_count) or self.is_iterable_dataset or not is_stateful(self.dataset)

    @property
    def epoch_takers(self) -> list[Any]:
        """All that may have a `set_epoch`."""
        found = self.dataset, self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None)
        return [target for target in found if target is not None]

    def state_keepers(self, *, within_pass: bool) -> dict[str, Any]:
        """What in this process has a state that the pass's position lacks, by names that are in the state format."""
        keepers = {}
        is_read_here = self.is_iterable_dataset and not self.worker_count
        if is_stateful(self.dataset) and not (within_pass and is_read_here):
            keepers["dataset"] = self.dataset
        sampler = None if self.is_iterable_dataset else self.source
        if not within_pass and (is_stateful(sampler) or generators.own_generators(sampler)):
            keepers["sampler"] = sampler
        return keepers

    def length(self, index_count: int | None) -> int | None:
        """The number of batches, given the dataset's length if there is no `source`."""
        count = index_count if self.source is None else sources.length_of(self.source)
        if count is None:
            return None
        for size in (self.batch_size or 1, self.share.num_shards if self.share else 1):
            count = count // size if self.drop_last else -(-count // size)
        return count

    def why_unsaveable(self, reason: str) -> str:
        """What to tell the user if a pass cannot be saved for that `reason`."""
        source = self.dataset if self.source is None else self.source
        if "no state_dict()" not in reason and "pass replayable=True" not in reason:
            return f"a pass over {type(source).__name__} cannot be saved before its end: {reason.partition('; ')[0]}"
        return (
            f"a pass over {self.name} cannot be saved before its end, since it may not give the same elements again: "
            "give it a working state_dict() and load_state_dict(), or use "
            "Loader(asyncpipe.from_iterable(dataset, replayable=True).batch(...)) if it is the same each time"
        )

    # The pipeline.

    def start_workers(self) -> None:
        """Have the workers import torch and the dataset's library while the program sets the rest up."""
        if self.worker_count:
            library = type(self.dataset).__module__
            modules = ["asyncpipe.torch", *([library] if origin_of(library) is Origin.INSTALLED else [])]
            registry.start_early(min(self.worker_count, core_count()), modules)

    def new_copy(self) -> worker.MapCopy | worker.StreamCopy:
        """The function that the workers call. They know it again by its identity."""
        common = self.dataset, self._collate, self.worker_init_fn, self.worker_count, self.keeps_copies
        if self.is_iterable_dataset:
            return worker.StreamCopy(*common, batch_size=self.batch_size, drop_last=self.drop_last)
        return worker.MapCopy(*common, batched=self.batch_size is not None)

    def build(
        self, setup: "Setup", copy: worker.MapCopy | worker.StreamCopy, seed_draw: generators.SeedDraw
    ) -> Dataset[Any]:
        """As in a `DataLoader`, a worker makes whole batches, so only those cross between processes."""
        name = f"fetch({self.name})"
        if isinstance(copy, worker.StreamCopy) and self.worker_count:
            ahead = self.prefetch_factor or _STREAM_AHEAD
            workers = self._workers(setup, in_turn=True), self.worker_count, ahead, self.in_order
            streams = Streams(copy, *workers, setup.draws, setup.copies, name=name)
            return Dataset(streams).with_options(background=True)
        keys = self._keys(setup, seed_draw)
        if isinstance(copy, worker.StreamCopy):
            batches = keys.map(self._collate, 1, executor="thread", name="collate")
        else:
            batches = Dataset(self._fetched(keys._node, setup, copy, name))
        return batches.with_options(background=True)

    @property
    def _collate(self) -> Any:
        data = torch.utils.data
        return self.collate_fn or (data.default_convert if self.batch_size is None else data.default_collate)

    def _keys(self, setup: "Setup", seed_draw: generators.SeedDraw) -> Dataset[Any]:
        """For each batch, its keys, or the samples themselves if the dataset is iterable."""
        source = self.source
        if source is None:
            assert setup.index_count is not None
            keys: Dataset[Any] = constructors.range(setup.index_count)
        elif type(source) in _SEQUENCES:
            keys = constructors.from_items(source)
        else:
            name = type(source).__name__
            source = sources.resumable(source)
            node = FromIterable(source, False, "thread", name=name)
            if self.is_iterable_dataset:
                node = dataclasses.replace(node, earlier_passes=sources.AnyPasses(), thread=thread_for(self.dataset))
            if is_stateful(source) and setup.is_new_epoch:
                node = dataclasses.replace(node, get_iterator=sources.again_if_empty)
            elif not is_stateful(source) and not self.is_iterable_dataset:
                begin = functools.partial(sources.open_sampler, seed_draw)
                node = dataclasses.replace(node, get_iterator=begin, replayable=is_one_shot(source))
            keys = Dataset(node)
        if self.shuffle:
            keys = keys.shuffle(seed=setup.seed)
        if self.batch_size is not None and self.batch_sampler is None:
            keys = keys.batch(self.batch_size, drop_remainder=self.drop_last, collate=list)
        return keys.shard(*self.share, remainder="drop" if self.drop_last else "pad") if self.share else keys

    def _fetched(self, keys: Node, setup: "Setup", copy: worker.MapCopy, name: str) -> Node:
        in_order = self.in_order or is_stateful(self.dataset)  # A copy's state belongs to the batches in their turn.
        kind = Map if in_order else SloppyMap
        if not self.worker_count:
            fn = functools.partial(fetch, self.dataset, self._collate, self.batch_size is not None)
            settings = Settings(1 if self.works_ahead else None, OnThread(thread_for(self.dataset)))
            return kind(keys, fn, settings, name=name)
        requests = Requests(keys, setup.draws, self.worker_count, setup.copies, name=name)
        if self.num_workers is AUTOTUNE and not self._has_own_workers:
            return kind(requests, copy.fetch_anywhere, Settings(AUTOTUNE, "process"), name=name)
        return kind(requests, copy, Settings(self.worker_count, self._workers(setup, in_turn=in_order)), name=name)

    @property
    def _has_own_workers(self) -> bool:
        """Whether the workers' copies come to differ, so that each must stay where it is."""
        return self.is_iterable_dataset or self.worker_init_fn is not None or is_stateful(self.dataset)

    def _workers(self, setup: "Setup", *, in_turn: bool) -> Numbered:
        # A copy that stayed has read ahead, so a stateful one serves again only if it is given a state.
        is_sound = not is_stateful(self.dataset) or all(map(setup.copies.of, range(self.worker_count)))
        return Numbered(self.worker_count, in_turn, self._has_own_workers, self.keeps_copies and is_sound)


@dataclass(frozen=True)
class Setup:
    """All that a pass's pipeline depends on besides its recipe. It is immutable."""

    index_count: int | None  # The dataset's length, if there is no `source`.
    seed: int | None  # For `shuffle`.
    draws: int  # The seed of the dataset's own draws in the workers.
    copies: CopyStates
    is_new_epoch: bool  # Or else the pass resumes one.
