"""`Loader`: its signature, documentation and argument checks."""

import copy
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

from asyncpipe import _checks as checks
from asyncpipe._engine.limits import AUTOTUNE, Autotune
from asyncpipe._engine.node import ShardId
from asyncpipe._engine.session import warn_user
from asyncpipe._fingerprint.stable_names import HasIdentityState
from asyncpipe._ops.resharding import elements_left
from asyncpipe._runtime.consumer import Consumer
from asyncpipe._runtime.iterators import AsyncIterator, Iterator
from asyncpipe.dataset import Dataset
from asyncpipe.errors import CheckpointError
from asyncpipe.torch import fits, set_epoch, states
from asyncpipe.torch.epochs import Bookmark, Epochs, Start
from asyncpipe.torch.feeders import PipelineFeeder, TorchFeeder, draw_seed
from asyncpipe.torch.group import process_group
from asyncpipe.torch.recipe import Recipe, core_count, is_torch_dataset
from asyncpipe.torch.states import LoaderState
from asyncpipe.torch.tensors import torch
from asyncpipe.torch.timeout import Timeout
from asyncpipe.torch.transfer import Transfer, checked_device

# isort: split
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

T_co = TypeVar("T_co", covariant=True)
_Batches = TypeVar("_Batches", Iterator[Any], AsyncIterator[Any])


class _Unset:
    """The immutable default of `batch_size`, which is an error to pass for a pipeline."""

    def __repr__(self) -> str:
        return "<1 for a torch dataset>"


class _Tuned(int):
    """The immutable value of an attribute that is tuned. Frameworks take it for a number, and may pass it back."""


class _NoSampler(DistributedSampler, BatchSampler):  # type: ignore[misc]
    """The `sampler` of a pipeline's loader, which keeps frameworks from rebuilding that into something else.

    Lightning leaves a loader with a `DistributedSampler` as it is, and Accelerate reads a `BatchSampler` in what it
    builds, which then raises.
    """

    def __init__(self, loader: "Loader[Any] | None" = None) -> None:
        self.loader = (lambda: None) if loader is None else weakref.ref(loader)

    def __reduce__(self) -> tuple[Any, ...]:
        return _NoSampler, ()

    def __bool__(self) -> bool:
        return False

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "a Loader over a pipeline has no sampler, and cannot be rebuilt into another DataLoader; to skip batches, "
            "resume it with load_state_dict(), asyncpipe.huggingface.prepare or asyncpipe.huggingface.Trainer"
        )

    __len__ = __iter__


_UNSET: Any = _Unset()
# For each argument of a `DataLoader`, what does its job in a pipeline.
_INSTEAD = {
    "batch_size": ".batch(size)",
    "shuffle": ".shuffle(seed=...)",
    "sampler": ".shuffle(seed=...) and .shard(ranks, rank)",
    "batch_sampler": ".batch(size) or .bucket_by_sequence_length(...)",
    "num_workers": '.map(fn, executor="process")',
    "collate_fn": ".batch(size, collate=fn)",
    "drop_last": ".batch(size, drop_remainder=True)",
    "worker_init_fn": "a function that sets itself up on first use",
    "generator": ".shuffle(seed=...)",
    "prefetch_factor": ".prefetch(size)",
    "split_iterable": '.interleave(fn, cycle_length, executor="process")',
}


class _Built(NamedTuple):
    """An immutable record of the stages that a loader has put after a pipeline."""

    basis: tuple[Any, ...]  # The pipeline, the device, and whether to pin.
    transfer: Transfer
    pipeline: Dataset[Any]


def is_pipeline(value: Any) -> bool:
    """Whether it is one, or a function that makes one."""
    return isinstance(value, Dataset) or (callable(value) and not is_torch_dataset(value))


class Loader(DataLoader[T_co], HasIdentityState):  # type: ignore[misc]
    """A `torch.utils.data.DataLoader` that can be saved and resumed. Each `for` or `async for` is the next epoch.

    It works ahead of the step, and NumPy arrays arrive as tensors over the same memory.

    Args:
        dataset: An asyncpipe `Dataset`, whose elements are the batches; a function `(num_shards, index)` that makes
            one, and gets the process group's size and rank; or a torch dataset, map-style or iterable.
        batch_size, shuffle, sampler, batch_sampler, collate_fn, drop_last, worker_init_fn, generator, in_order: For a
            torch dataset, as in a `DataLoader`. The seed of `shuffle` is drawn now, and kept in the state.
        num_workers: For a torch dataset: processes, or `AUTOTUNE`. With 0, the dataset is called on one thread.
        pin_memory: Put tensors in page-locked memory first, in the background. Without CUDA it has no effect.
        timeout: If above 0, the seconds to wait for a batch before raising. The start of workers does not count.
        prefetch_factor: Finished batches that may wait, for each worker. By default that is tuned.
        persistent_workers: The processes always stay. This keeps their copies of the dataset for the next epoch even
            with `worker_init_fn` or `split_iterable`.
        multiprocessing_context, pin_memory_device: Have no effect.
        device: Deliver tensors there. For CUDA, the copy runs on a side stream while the step before computes.
        split_iterable: Have each worker run a copy of an `IterableDataset`, which must divide itself among them by
            `get_worker_info()`. Without it the dataset is read once, in this process.
        replicated: Says that all ranks of a process group are meant to read what they are given, undivided.

    >>> loader = Loader(ap.range(5).batch(2))
    >>> len(loader), list(loader)
    (3, [tensor([0, 1]), tensor([2, 3]), tensor([4])])
    >>> list(Loader([(0.5, "a"), (1.5, "b")], batch_size=2))
    [[tensor([0.5000, 1.5000], dtype=torch.float64), ('a', 'b')]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = _UNSET,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | Autotune = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: Any = None,
        split_iterable: bool = False,
        replicated: bool = False,
    ) -> None:
        given = dict(locals())
        earlier_names = set(vars(self))
        checks.flag("persistent_workers", persistent_workers)
        checked_device(device)
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
        self._feeder: PipelineFeeder | TorchFeeder | None = None
        self._is_pipeline = is_pipeline(dataset)
        self._defaults: tuple[Any, Any] = None, None  # The sampler and the batch sampler, if they were made here.
        self._seed: int | None = None  # Of `shuffle`, and of the dataset's draws in workers.
        self._share: ShardId | None = None
        self._built: _Built | None = None
        self._length: tuple[object, int | float | None] | None = None  # With the pass for which it holds.
        self._warned: set[str] = set()
        self._epochs = Epochs(Start(0))
        if self._is_pipeline:
            self._init_for_pipeline(given)
        else:
            self._init_for_torch_dataset(given)
        self.pin_memory = checks.flag("pin_memory", pin_memory)
        self.pin_memory_device = pin_memory_device
        checks.seconds("timeout", timeout, zero=True)
        self.timeout = timeout
        self.in_order = in_order
        self.device = device
        self.split_iterable = split_iterable
        self.replicated = checks.flag("replicated", replicated)
        self._own_names = frozenset({"_own_names", *vars(self)} - earlier_names)
        if isinstance(feeder := self._feed(), TorchFeeder):
            feeder.recipe.start_workers()

    def _init_for_pipeline(self, given: dict[str, Any]) -> None:
        if isinstance(given["sampler"], _NoSampler):  # Lightning builds every loader again for `predict`.
            if (original := given["sampler"].loader()) is not None:
                self._epochs = copy.copy(original._epochs)
        else:
            for name, instead in _INSTEAD.items():
                if not any(given[name] is nothing for nothing in (_UNSET, None, False, 0)):
                    raise TypeError(f"{name} is for a torch dataset; in a pipeline, write {instead}")
        if given["in_order"] is not True:
            raise TypeError("in_order is for a torch dataset; in a pipeline, write .map(fn, sloppy=True)")
        if not isinstance(given["dataset"], Dataset):
            checks.arity("dataset", given["dataset"], "num_shards", "index")
        super().__init__(given["dataset"], batch_size=None, sampler=_NoSampler(self))
        self.collate_fn: Any = None
        self._is_accelerate_prepared = True  # So `Accelerator.prepare` returns it as it is.

    def _init_for_torch_dataset(self, given: dict[str, Any]) -> None:
        dataset = given["dataset"]
        names = "sampler", "batch_sampler", "collate_fn", "drop_last", "worker_init_fn"
        common = {name: given[name] for name in names}
        size = 1 if given["batch_size"] is _UNSET else given["batch_size"]
        factor = given["prefetch_factor"]
        recipe = Recipe(
            dataset,
            size,
            False if given["shuffle"] is None else given["shuffle"],
            num_workers=0 if given["num_workers"] is None else given["num_workers"],
            in_order=given["in_order"],
            split_iterable=given["split_iterable"],
            prefetch_factor=factor,
            **common,
        )
        workers = _Tuned(core_count()) if recipe.num_workers is AUTOTUNE else recipe.num_workers
        own_sampler = None
        if recipe.shuffle:
            self._seed = draw_seed(given["generator"])
            own_sampler = RandomSampler(range(1), generator=given["generator"])  # It would refuse an empty dataset.
            own_sampler.data_source = dataset
        elif recipe.source is None:
            own_sampler = SequentialSampler(dataset)
        # A `DataLoader` refuses these three without workers, and a framework may build one from the attributes.
        for_workers = {
            "prefetch_factor": _Tuned(2) if factor is None else factor,
            "persistent_workers": given["persistent_workers"],
            "multiprocessing_context": given["multiprocessing_context"],
        }
        if own_sampler is not None:
            common["sampler"] = own_sampler
        super().__init__(
            dataset,
            None if size is None else int(size),
            num_workers=workers,
            generator=given["generator"],
            **common,
            **(for_workers if workers else {}),
        )
        self._defaults = own_sampler, self.batch_sampler if given["batch_sampler"] is None else None
        self._prefetch_without_workers = None if workers else factor
        if workers and not recipe.worker_count:
            warn_user(
                f"this Loader reads {recipe.name} once, in this process, and starts no worker. If it divides itself "
                "among workers by get_worker_info(), pass split_iterable=True; otherwise leave out num_workers"
            )

    def check_worker_number_rationality(self) -> None:
        """Does nothing. A `DataLoader` warns here of more workers than cores, which suit a dataset that waits."""

    def __repr__(self) -> str:
        return f"Loader({self._pipeline(self._upcoming())!r}, epoch={self.epoch})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as one sent to a spawned rank, starts where this loader's next pass would."""
        feeder = self._feed()
        takers = feeder.recipe.epoch_takers if isinstance(feeder, TorchFeeder) else []
        fresh = {"_feeder": None, "_built": None, "_length": None, "_warned": set(self._warned)}
        followers = list(filter(set_epoch.follows_loader, takers))
        return {**vars(self), **fresh, "_epochs": copy.copy(self._epochs), "_followers": followers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        for follower in self.__dict__.pop("_followers"):
            set_epoch.watch(follower)
            set_epoch.leave_to_loader(follower)
        self._feed()

    def _identity_state(self) -> dict[str, Any]:
        feeder = self._feed()
        recipe = feeder.recipe if isinstance(feeder, TorchFeeder) else None
        released = {
            "dataset": self.dataset,
            "sampler": recipe and recipe.sampler,
            "batch_sampler": recipe and recipe.batch_sampler,
            "_recipe": recipe,
            "_seed": self._seed if recipe and recipe.shuffle else None,
            "_ahead": feeder.buffer_size,
            "batch_size": self.batch_size,
            "_device": self.device,
            "_pin_memory": self.pin_memory,
            "_built": None,
            "_epochs": self._epochs,
        }
        state: dict[str, Any] = {}
        for name, value in vars(self).items():  # Those of a subclass keep their places before and after.
            state |= released if name in self._own_names else {name: value}
        return state

    def __iter__(self) -> Iterator[T_co]:
        if (loop := fits.calling_loop("setup_data")) is not None and loop.is_resuming:
            self._warn_if_inexact(loop, "this fit does not resume exactly")
        return self._begin(Iterator)

    def __aiter__(self) -> AsyncIterator[T_co]:
        return self._begin(AsyncIterator)

    def __len__(self) -> int:
        """The batches in a whole epoch. `TypeError` if only reading would tell."""
        count = self._count()
        if count is None or count == math.inf:
            reason = "it is endless" if count else "only reading would tell how many batches there are"
            raise TypeError(
                f"this Loader has no len(): {reason}; assert_cardinality(count) or .repeat().take(steps) gives one"
            )
        return int(count)

    def __bool__(self) -> bool:
        return True  # Otherwise `if loader:` would ask for the length.

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next pass.

        >>> loader = Loader(ap.range(2))
        >>> [loader.epoch for _ in loader], loader.epoch
        ([0, 0], 1)
        """
        return self._epochs.current

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, and count on from there. Naming a loaded state's epoch keeps its position.

        >>> loader = Loader(ap.range(100).shuffle(seed=0))
        >>> first = list(loader)
        >>> loader.set_epoch(0)
        >>> list(loader) == first
        True
        """
        self._epochs.choose(checks.integer("epoch", epoch, 0))
        if self._epochs.open is None:
            self._feed().set_epoch(self._epochs.upcoming.epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands: after the last batch delivered, or, once a pass has ended, before the next epoch.

        It holds plain values only, so `torch.load(weights_only=True)` takes it. It never communicates with other ranks.

        >>> loader, restarted = Loader(ap.range(4)), Loader(ap.range(4))
        >>> for number in loader:
        ...     if number == 1:
        ...         break
        >>> restarted.load_state_dict(loader.state_dict())
        >>> list(restarted), list(restarted)
        ([2, 3], [0, 1, 2, 3])
        """
        bookmark = self._epochs.bookmark()
        if (loop := fits.calling_loop("on_save_checkpoint")) is None:
            return self._state_at(bookmark)
        # Lightning saves every loader that has this method, and must go on where a `DataLoader` would let it.
        try:
            state = self._state_at(bookmark)
        except CheckpointError as error:
            if not fits.has_exact_resume(loop):
                self._warn_once("fit", f"a fit from this checkpoint would not resume exactly: {error}")
            return LoaderState(Start(bookmark.start.epoch), self._seed).to_dict()
        self._warn_if_inexact(loop, "a fit from this checkpoint would not resume exactly")
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from `state`. One that does not fit raises `CheckpointError` and changes nothing.

        `state` is from `state_dict`, or from `gather_state`.
        """
        feeder = self._feed()
        loaded = states.parse(state, is_replicated=self.replicated)
        if loaded.seed is None or self._is_pipeline:
            loaded = loaded._replace(seed=self._seed)
        loaded = self._checked(feeder.fitted(loaded))
        if loaded.own and isinstance(feeder, TorchFeeder):
            self._close_pass()
            feeder.load_own(loaded.own)
        self._seed = loaded.seed
        self._epochs = Epochs(loaded.start, loaded.copies)

    # For the package's trainers.

    def _state_at(self, bookmark: Bookmark) -> dict[str, Any]:
        feeder = self._feed()
        if self._seed is None and isinstance(feeder, TorchFeeder) and feeder.draws:
            self._seed = feeder.draw_seed(self.generator)
        return feeder.state(bookmark, self._seed).to_dict()

    def _state_after_pass(self) -> dict[str, Any]:
        """The state before the next pass, for a trainer that will read no more of the one under way."""
        feeder = self._feed()
        if isinstance(feeder, TorchFeeder) and feeder.recipe.state_keepers(within_pass=False):
            self._close_pass(sees_end=self._batches_left() == 0)
        return self._state_at(self._epochs.next_pass())

    def _close_pass(self, *, sees_end: bool = False) -> None:
        """Wait until the latest pass calls the dataset no more. `sees_end` first lets the source run to its end."""
        if self._epochs.latest is not None:
            iterator: Iterator[Any] = Iterator(self._epochs.latest.consumer)
            if sees_end:
                next(iterator, None)
            iterator.close()

    def _batches_left(self) -> int | None:
        """How many batches the pass under way has yet to give, if the loader has a length."""
        count = self._count()
        if count is None or count == math.inf:
            return None
        if (current := self._epochs.open) is None:
            return 0
        return elements_left(current.consumer.root, current.consumer.place().mark, int(count))

    # The rest serves the methods above.

    def _feed(self) -> PipelineFeeder | TorchFeeder:
        """The feeder for the attributes as they are now. As on a `DataLoader`, most of them may be assigned."""
        if self._is_pipeline:
            self._feeder = self._feeder or PipelineFeeder(self.dataset)
            return self._feeder
        recipe = self._recipe()
        if not (isinstance(self._feeder, TorchFeeder) and self._feeder.serves(recipe)):
            self._feeder = TorchFeeder(recipe)
        return self._feeder

    def _recipe(self) -> Recipe:
        own_sampler, own_batch_sampler = self._defaults
        batches = self.batch_sampler
        if batches is None:
            size, sampler, drop_last = None, self.sampler, False
        elif batches is own_batch_sampler:
            size, sampler, drop_last, batches = batches.batch_size, batches.sampler, batches.drop_last, None
        else:
            size, sampler, drop_last = 1, None, False
        is_ours = sampler is own_sampler or isinstance(self.dataset, torch.utils.data.IterableDataset)
        data = torch.utils.data
        is_default = self.collate_fn is (data.default_convert if size is None else data.default_collate)
        factor = self.prefetch_factor or self._prefetch_without_workers
        return Recipe(
            self.dataset,
            size,
            is_ours and isinstance(sampler, RandomSampler),
            None if is_ours else sampler,
            batches,
            AUTOTUNE if isinstance(self.num_workers, _Tuned) else self.num_workers,
            None if is_default else self.collate_fn,
            drop_last,
            self.worker_init_fn,
            self.in_order,
            self.split_iterable,
            self._share,
            self.persistent_workers,
            None if isinstance(factor, _Tuned) else factor,
        )

    def _count(self) -> int | float | None:
        """A loop may ask at every step, and asking a dataset means waiting for its thread."""
        current = self._epochs.open
        if current is None:
            return self._feed().length()
        if self._length is None or self._length[0] is not current.following:
            self._length = current.following, self._feed().length()
        return self._length[1]

    def _upcoming(self) -> LoaderState:
        return LoaderState(self._epochs.upcoming, self._seed, copies=self._epochs.copies)

    def _pipeline(self, state: LoaderState) -> Dataset[Any]:
        return self._feed().pipeline(state)

    def _checked(self, state: LoaderState) -> LoaderState:
        """`state`, once its position has been seen to fit."""
        epoch, position, _ = state.start
        if position is None:
            return state
        root = self._pipeline(state)._node
        position = states.for_partitions(root, position)
        Consumer(root, position, epoch).close()
        return state._replace(start=state.start._replace(position=position))

    def _begin(self, kind: type[_Batches]) -> _Batches:
        feeder = self._feed()
        epochs = self._epochs
        if isinstance(feeder, PipelineFeeder):
            self._warn_if_unsharded(feeder)
        elif not epochs.is_next_empty:
            feeder.set_epoch(epochs.upcoming.epoch)
            if feeder.draws and not feeder.recipe.shuffle and epochs.upcoming.position is None:
                # Every epoch draws, as in a `DataLoader`, so that the generator moves on alike in a resumed job.
                drawn = feeder.draw_seed(self.generator)
                self._seed = drawn if self._seed is None else self._seed
        state = self._upcoming()._replace(copies=feeder.copies_for(epochs.upcoming, epochs.copies))
        # The same stages serve for as long as they can, so that an epoch inherits the side stream's memory.
        basis = feeder.pipeline(state)._node, checked_device(self.device), self.pin_memory
        if self._built is None or self._built.basis != basis:
            transfer = Transfer(*basis[1:], convert=self._is_pipeline)
            pipeline = transfer.after(Dataset(basis[0]), feeder.buffer_size, works_ahead=feeder.works_ahead)
            self._built = _Built(basis, transfer, pipeline)
        current = epochs.begin(self._built.pipeline._node, state.copies, self._built.transfer.hand_over)
        current.consumer.check_wait = Timeout(self.timeout).check if self.timeout else None
        iterator = kind(current.consumer)
        weakref.finalize(iterator, epochs.drop, current).atexit = False
        return iterator

    def _warn_if_unsharded(self, feeder: PipelineFeeder) -> None:
        size = process_group().num_shards
        if size > 1 and not self.replicated and not feeder.is_sharded:
            self._warn_once(
                "shard",
                f"nothing shards this Loader's pipeline, so all {size} ranks may get the same batches; add "
                ".shard(ranks, rank) to it, or pass replicated=True if it is meant as it is",
            )

    def _warn_if_inexact(self, loop: Any, what: str) -> None:
        if not fits.has_exact_resume(loop):
            count = self._count()
            is_sized = count is not None and count != math.inf
            if reason := fits.why_inexact(loop, is_sized, self._feed().varies_by_epoch):
                self._warn_once("fit", f"{what}, since Lightning {reason}; {fits.REMEDY}")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn_user(message)
