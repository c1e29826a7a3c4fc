"""`Loader`: its signature and its documentation."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from asyncpipe import _checks as checks
from asyncpipe._engine.limits import Autotune
from asyncpipe._fingerprint.stable_names import HasIdentityState
from asyncpipe._runtime.consumer import Consumer
from asyncpipe._runtime.iterators import AsyncIterator, Iterator
from asyncpipe.torch import arguments, fits
from asyncpipe.torch.arguments import UNSET, Implied, NoSampler, is_pipeline, makes_pipeline
from asyncpipe.torch.generators import draw_seed
from asyncpipe.torch.reader import Reader, Settings
from asyncpipe.torch.tensors import torch
from asyncpipe.torch.transfer import checked_device

# isort: split
from torch.utils.data import DataLoader  # Last, since `tensors` says how to install torch if it is missing.

T_co = TypeVar("T_co", covariant=True)


class _SizedIterator(Iterator[T_co]):
    """A pass over a torch dataset. Like a `DataLoader`'s, it has the length of its loader."""

    def __init__(self, loader: "Loader[T_co]", consumer: Consumer) -> None:
        super().__init__(consumer)
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True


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
        batch_size: int | None = UNSET,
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
        for name in ("shuffle", "pin_memory", "drop_last", "persistent_workers"):  # A `DataLoader` takes 0 and 1.
            given[name] = bool(given[name]) if type(given[name]) is int else given[name]
        checks.flag("persistent_workers", given["persistent_workers"])
        checked_device(device)
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
        self._held_reader = Reader()
        self._implied: Implied | None = None  # None for a pipeline.
        if is_pipeline(dataset):
            super().__init__(dataset, **arguments.for_pipeline(self, given))
            self.collate_fn = None
            self._is_accelerate_prepared = True  # So `Accelerator.prepare` returns it as it is.
            if isinstance(sampler, NoSampler) and (original := sampler.loader()):  # Lightning's `predict` rebuilds it.
                self._held_reader = copy.copy(original._reader)
        else:
            passed, self._implied = arguments.for_torch_dataset(given)
            super().__init__(dataset, **passed)
            self._held_reader.seed = draw_seed(generator) if shuffle else None
        self.pin_memory = checks.flag("pin_memory", given["pin_memory"])
        self.pin_memory_device = pin_memory_device
        checks.seconds("timeout", timeout, zero=True)
        self.timeout = timeout
        self.in_order = in_order
        self._device = device
        self.split_iterable = split_iterable
        self.replicated = checks.flag("replicated", replicated)
        self._own_names = frozenset({"_own_names", *vars(self)} - earlier_names)
        if (recipe := self._reader.recipe) is not None:
            recipe.start_workers()

    @property
    def _reader(self) -> Reader:
        """It is given the attributes as they are now. As on a `DataLoader`, most of them may be assigned."""
        reader = self._held_reader
        source = self.dataset if self._implied is None else arguments.recipe_of(self, self._implied, reader.share)
        reader.configure(Settings(source, self._device, self.pin_memory, self.timeout, self.generator, self.replicated))
        return reader

    def check_worker_number_rationality(self) -> None:
        """Does nothing. A `DataLoader` warns here of more workers than cores, which suit a dataset that waits."""

    def __repr__(self) -> str:
        return f"Loader({self._reader.pipeline()!r}, epoch={self.epoch})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_held_reader": self._reader}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy, such as one sent to a spawned rank, starts where this loader's next pass would."""
        self.__dict__.update(state, _held_reader=copy.copy(state["_held_reader"]))

    def _identity_state(self) -> dict[str, Any]:
        reader = self._reader
        recipe = reader.recipe
        released = {
            "dataset": self.dataset,
            "sampler": recipe and recipe.sampler,
            "batch_sampler": recipe and recipe.batch_sampler,
            "_recipe": recipe,
            "_seed": reader.seed if recipe and recipe.shuffle else None,
            "_ahead": reader.feeder.buffer_size,
            "batch_size": self.batch_size,
            "_device": self._device,
            "_pin_memory": self.pin_memory,
            "_built": None,
            "_epochs": reader.epochs,
        }
        state: dict[str, Any] = {}
        for name, value in vars(self).items():  # Those of a subclass keep their places before and after.
            state |= released if name in self._own_names else {name: value}
        return state

    def __iter__(self) -> Iterator[T_co]:
        reader = self._reader
        fits.before_pass(reader, is_made_for_rank=makes_pipeline(self.dataset) and not self.replicated)
        return reader.begin(Iterator if self._implied is None else partial(_SizedIterator, self))

    def __aiter__(self) -> AsyncIterator[T_co]:
        return self._reader.begin(AsyncIterator)

    def __len__(self) -> int:
        """The batches in a whole epoch. `TypeError` if only reading would tell."""
        count = self._reader.cardinality()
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
        return self._held_reader.epochs.current

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, and count on from there. Naming a loaded state's epoch keeps its position.

        >>> loader = Loader(ap.range(100).shuffle(seed=0))
        >>> first = list(loader)
        >>> loader.set_epoch(0)
        >>> list(loader) == first
        True
        """
        self._reader.choose_epoch(checks.integer("epoch", epoch, 0))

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
        return fits.state_for_caller(self._reader)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from `state`. One that does not fit raises `CheckpointError` and changes nothing.

        `state` is from `state_dict`, or from `gather_state`.
        """
        self._reader.load(state)
