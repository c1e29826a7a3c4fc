"""What a loader's worker process does with its copy of a torch dataset."""

import contextlib
import contextvars
import random
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from asyncpipe._engine.randomness import derive
from asyncpipe._sources.from_iterable.snapshots import is_stateful
from asyncpipe.errors import CheckpointError, WorkerError
from asyncpipe.torch.fetch import collate, fetch, torch_worker
from asyncpipe.torch.own_state import decode, encode, forget_loaded, load_own, save_own
from asyncpipe.torch.sources import items_of, resumable
from asyncpipe.torch.tensors import torch

_INITIAL_SEED = slice(8)  # Where the state of a generator of torch has what `initial_seed` returns.


class CopyState(NamedTuple):
    """The immutable state of one worker's copy of the dataset."""

    data: bytes | None  # None if it cannot be saved.
    problem: str = ""  # Why not.
    is_within: bool = True  # Whether it is from the current pass, or else from an earlier one.


class Request(NamedTuple):
    """An immutable order for one batch."""

    keys: Any
    position: int  # Of the batch, in the pass over a map-style dataset or in this worker's part of the pass.
    seed: int  # The loader's, set apart for the rank.
    epoch: int
    is_first: bool  # Whether it is this worker's first in the pass.
    state: CopyState | None  # To go on from, if it is the first.


class Reply(NamedTuple):
    """An immutable batch, with the state that the worker's copy had after it."""

    batch: Any
    worker: int
    workers: int
    state: CopyState


class StreamLost(WorkerError):
    """A worker has died, and the one that replaces it cannot go on with its part of an iterable dataset."""


class _Copy:
    """The base of the functions that workers call. Each worker has its own, and uses it on one thread.

    As in a `DataLoader`, the global generators are seeded before `worker_init_fn` runs, which is once for each copy.
    """

    def __init__(
        self, dataset: Any, collate_fn: Callable[[Any], Any], init: Callable[[int], Any] | None, count: int, stays: bool
    ) -> None:
        """There are `count` workers. `stays` says that a copy serves more than one epoch."""
        self.dataset = dataset
        self._collate_fn = collate_fn
        self._init = init
        self._count = count
        self._stays = stays
        self._info: Any = None
        self._draws: tuple[int, ...] = ()  # One from each global generator, as `worker_init_fn` has left it.
        self._initial_seed = 0
        self._variables: contextvars.Context | None = None

    def __call__(self, call: tuple[int, Request]) -> Any:
        """Unlike a map's calls, these share their context variables, so that `np.seterr` in `worker_init_fn` lasts."""
        if self._variables is None:
            self._variables = contextvars.copy_context()
        return self._variables.run(self._answer, call)

    def _answer(self, call: tuple[int, Request]) -> Any:
        raise NotImplementedError

    @contextlib.contextmanager
    def _as_worker(self, number: int, request: Request) -> Iterator[None]:
        """The process also serves other stages, which must not take it for a `DataLoader`'s worker."""
        is_new = self._info is None
        if is_new or (request.is_first and self._init is None):
            # With a seed for each epoch, what `worker_init_fn` does to a copy that stays would depend on the resumes.
            epoch = -1 if self._stays and self._init is not None else request.epoch
            seed = derive(request.seed, epoch) // 4 + number
            self._info = torch_worker.WorkerInfo(id=number, num_workers=self._count, seed=seed, dataset=self.dataset)
            self._initial_seed = seed
        torch_worker._worker_info = self._info
        try:
            if is_new and self._init is not None:
                self._initialize(number, self._init)
            yield
        finally:
            torch_worker._worker_info = None

    def _initialize(self, number: int, init: Callable[[int], Any]) -> None:
        info, self._info = self._info, None  # If it fails, no later call may go on without it.
        _seed_generators(info.seed, info.seed, info.seed, info.seed)
        init(number)
        self._draws = random.getrandbits(63), int(np.random.randint(2**31)), int(torch.randint(2**62, (), device="cpu"))
        self._initial_seed = torch.initial_seed()
        self._info = info

    def _seed(self, request: Request, *place: int) -> None:
        """Make the draws that follow depend on `place`, and on the seeds that `worker_init_fn` has set."""
        python, numpy, own = (derive(base, request.epoch, *place) for base in self._draws or [request.seed] * 3)
        _seed_generators(python, numpy, own, self._initial_seed if self._info else own // 4)


class MapCopy(_Copy):
    """Makes batches of a map-style dataset. Their random draws depend on their positions, and not on earlier ones."""

    def __init__(self, *common: Any, batched: bool) -> None:
        super().__init__(*common)
        self._batched = batched

    def _answer(self, call: tuple[int, Request]) -> Any:
        number, request = call
        with self._as_worker(number, request):
            if request.state is not None and request.state.data is not None:
                self.dataset.load_state_dict(decode(request.state.data))
            batch = self.fetch_anywhere(request)
        if not is_stateful(self.dataset):
            return batch
        return Reply(batch, number, self._count, _state_of(lambda: save_own(self.dataset)))

    def fetch_anywhere(self, request: Request) -> Any:
        """Called by itself, it serves a worker that has no number."""
        self._seed(request, request.position)
        return fetch(self.dataset, self._collate_fn, self._batched, request.keys)


class StreamCopy(_Copy):
    """Reads an iterable dataset, one batch for each call, and returns None once it has ended."""

    def __init__(self, *common: Any, batch_size: int | None, drop_last: bool) -> None:
        super().__init__(*common)
        self.batch_size = batch_size
        self.drop_last = drop_last
        self._source: Any = None  # What is read in place of the dataset.
        self._iterator: Any = None
        self._has_ended = True
        self._has_resumed = False
        self._next_position: int | None = None

    def _answer(self, call: tuple[int, Request]) -> Reply | None:
        number, request = call
        if not request.is_first and request.position != self._next_position:
            raise StreamLost(f"worker {number} was lost, and with it the rest of its part of the dataset")
        self._next_position = request.position + 1
        if request.is_first:
            self._has_ended = True  # Unless it can be opened.
        elif self._has_ended:
            return None
        with self._as_worker(number, request):
            samples = self._begin(number, request) if request.is_first else self._take()
            if not samples:
                return None
            state = _state_of(self._save)
            return Reply(
                collate(self._collate_fn, samples[0] if self.batch_size is None else samples),
                number,
                self._count,
                state,
            )

    def _begin(self, number: int, request: Request) -> list[Any]:
        self._seed(request, number)
        self._source = resumable(self.dataset)
        state = request.state
        if state is not None and state.data is not None and state.is_within:
            self._resume(*decode(state.data))
            return self._take()
        if self._has_resumed:
            forget_loaded(self.dataset)
        # A copy that has stayed goes on by itself, and a new one from where the last epoch had left the old one.
        own = decode(state.data)[0] if state is not None and state.data is not None and self._iterator is None else None
        if own is not None:
            load_own(self.dataset, decode(own))
        self._open()
        if not (samples := self._take()) and own is not None:  # That was the very end of the last epoch.
            self._open()
            return self._take()
        return samples

    def _resume(self, own: bytes | None, iterators: bytes | None, has_ended: bool) -> None:
        self._has_resumed = True
        if own is not None:
            self.dataset.load_state_dict(decode(own))
        if has_ended:
            return
        self._open()
        if own is not None and self._iterator is self.dataset:  # Its `__iter__` may have rewound it.
            self.dataset.load_state_dict(decode(own))
        if iterators is not None:
            self._iterator.load_state_dict(decode(iterators))

    def _open(self) -> None:
        self._iterator = iter(self._source)
        self._has_ended = False

    def _take(self) -> list[Any]:
        """The samples of the next batch, or none."""
        if self._has_ended:
            return []
        size = self.batch_size or 1
        samples = list(islice(items_of(self._iterator), size))
        self._has_ended = len(samples) < size
        return [] if self._has_ended and self.drop_last else samples

    def _save(self) -> bytes:
        """The order of its parts is part of the state format."""
        own = save_own(self.dataset) if is_stateful(self._source) else None
        has_other = self._iterator is not self.dataset and is_stateful(self._iterator)
        if own is None and not has_other:
            raise CheckpointError("it has no state_dict() and load_state_dict()")
        return encode((own, save_own(self._iterator) if has_other else None, self._has_ended))


def _state_of(save: Callable[[], bytes]) -> CopyState:
    try:
        return CopyState(save())
    except CheckpointError as error:  # A pass that is never saved must not fail because of this.
        return CopyState(None, str(error))


def _seed_generators(python: int, numpy: int, own: int, initial_seed: int) -> None:
    """`torch.initial_seed()` then returns `initial_seed`, since datasets take that for the seed of their worker."""
    random.seed(python)
    np.random.seed(derive(numpy, 1) % 2**32)  # All three are Mersenne Twisters, which must not run in step.
    state = torch.default_generator.manual_seed(derive(own, 2) // 2).get_state()
    state.numpy()[_INITIAL_SEED].view(np.uint64)[0] = initial_seed
    torch.default_generator.set_state(state)
