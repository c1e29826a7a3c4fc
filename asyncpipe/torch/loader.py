"""`Loader`: its signature, documentation and argument checks."""

import copy
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from asyncpipe import _checks as checks
from asyncpipe._engine.limits import Autotune
from asyncpipe._runtime.consumer import Consumer
from asyncpipe._runtime.iterators import AsyncIterator, Iterator
from asyncpipe.dataset import Dataset
from asyncpipe.errors import CheckpointError
from asyncpipe.torch.epochs import Epochs, Start
from asyncpipe.torch.recipe import Recipe
from asyncpipe.torch.tensors import torch
from asyncpipe.torch.transfer import Transfer, checked_device

_Batches = TypeVar("_Batches", Iterator[Any], AsyncIterator[Any])


class _Unset:
    """The immutable default of `batch_size`, which is an error to pass for a pipeline."""

    def __repr__(self) -> str:
        return "<1 for a torch dataset>"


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
    "generator": ".shuffle(seed=...)",
    "prefetch_factor": ".prefetch(size)",
}
# The keys of `state_dict()` and their types. They are part of the state format.
_STATE = {"epoch": (int,), "position": (bytes, type(None)), "after_end": (bool,), "seed": (int, type(None))}


class _Built(NamedTuple):
    """An immutable record of a loader's pipeline, and of what it was built for."""

    basis: tuple[Any, ...]  # The device, the seed and the dataset's length.
    transfer: Transfer
    pipeline: Dataset[Any]


class Loader:
    """Stands in for a `torch.utils.data.DataLoader`. Each `for` or `async for` over it is the next epoch.

    It works ahead of the step, and NumPy arrays arrive as tensors over the same memory.

    Args:
        dataset: An asyncpipe `Dataset`, whose elements are the batches; or a torch dataset, map-style or iterable.
        device: Deliver tensors there. For CUDA, the copy runs on a side stream while the step before computes.
        pin_memory: Put tensors in page-locked memory first, in the background. Without CUDA it has no effect.
        batch_size, shuffle, sampler, batch_sampler, collate_fn, drop_last, generator: For a torch dataset, as in a
            `DataLoader`. The seed of `shuffle` is drawn from torch's generator now, and kept in the state.
        num_workers: For a map-style dataset: processes, or `AUTOTUNE`. With 0, batches are made on one thread.
        prefetch_factor: Finished batches that may wait, for each worker. By default that is tuned.
        persistent_workers: Has no effect, since workers always stay for the next epoch.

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
        *,
        device: Any = None,
        pin_memory: bool = False,
        shuffle: bool | None = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | Autotune = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        generator: Any = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        # The names and the order of these attributes are part of the identity of a cache over a loader.
        self.dataset = dataset
        self.sampler = sampler
        self.batch_sampler = batch_sampler
        self._recipe: Recipe | None = None
        self._seed: int | None = None
        self._ahead: int | None = None  # How many batches may wait, unless that is tuned.
        checks.flag("persistent_workers", persistent_workers)
        if isinstance(dataset, Dataset):
            given = locals()
            for name, instead in _INSTEAD.items():
                if not any(given[name] is nothing for nothing in (_UNSET, None, False, 0)):
                    raise TypeError(f"{name} is for a torch dataset; in a pipeline, write {instead}")
        else:
            size = 1 if batch_size is _UNSET else batch_size
            shuffle = False if shuffle is None else shuffle
            workers = 0 if num_workers is None else num_workers
            self._recipe = Recipe(dataset, size, shuffle, sampler, batch_sampler, workers, collate_fn, drop_last)
            if factor := checks.optional_integer("prefetch_factor", prefetch_factor, 1):
                self._ahead = factor * (1 if isinstance(workers, Autotune) else workers or 1)
            if generator is not None and not isinstance(generator, torch.Generator):
                raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
            if shuffle:
                drawing_device = "cpu" if generator is None else generator.device
                self._seed = int(torch.randint(2**62, (), generator=generator, device=drawing_device))
        self.batch_size = self._recipe.batch_size if self._recipe and batch_sampler is None else None
        self._device = device
        self._pin_memory = checks.flag("pin_memory", pin_memory)
        checked_device(device)
        self._built: _Built | None = None
        self._epochs = Epochs(Start(0))

    def __repr__(self) -> str:
        return f"Loader({self._pipeline(self._seed)!r}, epoch={self.epoch})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as one sent to a spawned rank, starts where this loader's next pass would."""
        return {**vars(self), "_built": None, "_epochs": copy.copy(self._epochs)}

    def __iter__(self) -> Iterator[Any]:
        return self._begin(Iterator)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._begin(AsyncIterator)

    def __len__(self) -> int:
        """The batches in a whole epoch. `TypeError` if only reading would tell."""
        count = self.dataset.cardinality() if self._recipe is None else self._recipe.length()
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

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands: after the last batch delivered, or, once a pass has ended, before the next epoch.

        It holds plain values only, so `torch.load(weights_only=True)` takes it.

        >>> loader, restarted = Loader(ap.range(4)), Loader(ap.range(4))
        >>> for number in loader:
        ...     if number == 1:
        ...         break
        >>> restarted.load_state_dict(loader.state_dict())
        >>> list(restarted), list(restarted)
        ([2, 3], [0, 1, 2, 3])
        """
        try:
            start = self._epochs.save()
        except CheckpointError as error:
            if self._recipe is None or (reason := self._recipe.why_unsaveable()) is None:
                raise
            raise CheckpointError(reason) from error
        return {"epoch": start.epoch, "position": start.position, "after_end": start.after_end, "seed": self._seed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from `state`. One that does not fit raises `CheckpointError` and changes nothing."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be the dict that Loader.state_dict() returned, not {type(state).__name__}")
        for key, kinds in _STATE.items():
            if key not in state or type(state[key]) not in kinds or (key == "epoch" and state[key] < 0):
                fault = f"its {key!r} is {state[key]!r:.60}" if key in state else f"it has no {key!r}"
                raise CheckpointError(f"the state is not what Loader.state_dict() returns: {fault}")
        start = Start(state["epoch"], state["position"], state["after_end"])
        seed = self._seed if self._seed is None or state["seed"] is None else state["seed"]
        if start.position is not None:
            Consumer(self._pipeline(seed)._node, start.position, start.epoch).close()
        self._seed = seed
        self._epochs = Epochs(start)

    def _pipeline(self, seed: int | None) -> Dataset[Any]:
        return self.dataset if self._recipe is None else self._recipe.build(seed)

    def _begin(self, kind: type[_Batches]) -> _Batches:
        # One pipeline serves for as long as it can, so that an epoch inherits the tuner's settings, the workers'
        # copies of the dataset and the side stream's memory.
        device = checked_device(self._device)
        basis = device, self._seed, None if self._recipe is None else self._recipe.index_count()
        if self._built is None or self._built.basis != basis:
            transfer = Transfer(device, self._pin_memory, convert=self._recipe is None)
            self._built = _Built(basis, transfer, transfer.after(self._pipeline(self._seed), self._ahead))
        current = self._epochs.begin(self._built.pipeline._node)
        current.consumer.hand_over = None if device is None else self._built.transfer.hand_over
        iterator = kind(current.consumer)
        weakref.finalize(iterator, self._epochs.drop, current).atexit = False
        return iterator
