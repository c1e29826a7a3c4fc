"""`Reader`: what a loader does, apart from being a `DataLoader`."""

import copy
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from asyncpipe._engine.node import ShardId
from asyncpipe._engine.session import warn_user
from asyncpipe._ops.resharding import elements_left
from asyncpipe._runtime.consumer import Consumer
from asyncpipe._runtime.iterators import AsyncIterator, Iterator
from asyncpipe.dataset import Dataset
from asyncpipe.torch import set_epoch, states
from asyncpipe.torch.epochs import Bookmark, Epochs, Start
from asyncpipe.torch.feeders import PipelineFeeder, TorchFeeder
from asyncpipe.torch.generators import draw_seed
from asyncpipe.torch.group import process_group
from asyncpipe.torch.recipe import Recipe
from asyncpipe.torch.states import LoaderState
from asyncpipe.torch.timeout import Timeout
from asyncpipe.torch.transfer import Transfer, checked_device

_Batches = TypeVar("_Batches", Iterator[Any], AsyncIterator[Any])


class Settings(NamedTuple):
    """A loader's attributes at one moment. It is immutable."""

    source: Any  # A `Recipe`, a pipeline, or a function that makes one.
    device: Any
    pin_memory: bool
    timeout: float
    generator: Any
    replicated: bool


class _Built(NamedTuple):
    """An immutable record of the stages that a loader has put after a pipeline."""

    basis: tuple[Any, ...]  # The pipeline, the device, and whether to pin.
    transfer: Transfer
    pipeline: Dataset[Any]


class Reader:
    """Begins a loader's passes, and saves and loads where it stands. It is used on the training thread.

    The package's trainers use it too. Its loader calls `configure` before each use.
    """

    def __init__(self) -> None:
        self.epochs = Epochs(Start(0))
        self.seed: int | None = None  # Of `shuffle`, and of the dataset's draws in workers.
        self.share: ShardId | None = None  # For the next `Recipe`.
        self._feeder: PipelineFeeder | TorchFeeder | None = None
        self._built: _Built | None = None
        self._cardinality: tuple[Start, int | float | None] | None = None  # With the `following` of its pass.
        self._warned: set[str] = set()
        self._sets_epochs = True  # False in a resumed pass that had begun without.
        self._has_resumed = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts where the next pass would, and goes on setting the epochs that this sets."""
        takers = [] if self.recipe is None else self.recipe.epoch_takers
        followers = list(filter(set_epoch.follows_loader, takers))
        return {
            "epochs": copy.copy(self.epochs),
            "seed": self.seed,
            "share": self.share,
            "_sets_epochs": self._sets_epochs,
            "followers": followers,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Reader.__init__(self)
        vars(self).update(state)
        for follower in vars(self).pop("followers"):
            set_epoch.watch(follower)
            set_epoch.leave_to_loader(follower)

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        source = settings.source
        if not isinstance(source, Recipe):
            self._feeder = self._feeder or PipelineFeeder(source)
        elif not (isinstance(self._feeder, TorchFeeder) and self._feeder.serves(source)):
            self._feeder = TorchFeeder(source)
        if isinstance(self._feeder, TorchFeeder):
            self._feeder.timeout = settings.timeout or None

    @property
    def feeder(self) -> PipelineFeeder | TorchFeeder:
        assert self._feeder is not None
        return self._feeder

    @property
    def recipe(self) -> Recipe | None:
        """None for a pipeline."""
        return self._feeder.recipe if isinstance(self._feeder, TorchFeeder) else None

    def pipeline(self) -> Dataset[Any]:
        return self.feeder.pipeline(LoaderState(self.epochs.upcoming, self.seed, copies=self.epochs.copies))

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn_user(message)

    # Lengths.

    def cardinality(self) -> int | float | None:
        """It is kept for a pass: a loop may ask at every step, and asking a dataset means waiting for its thread."""
        current = self.epochs.open
        if current is None:
            return self.feeder.length()
        if self._cardinality is None or self._cardinality[0] is not current.following:
            self._cardinality = current.following, self.feeder.length()
        return self._cardinality[1]

    def length(self) -> int | None:
        count = self.cardinality()
        return None if count is None or count == math.inf else int(count)

    def batches_left(self) -> int | None:
        """How many batches the pass under way has yet to give, if there is a length."""
        if (length := self.length()) is None:
            return None
        if (current := self.epochs.open) is None:
            return 0
        return elements_left(current.consumer.root, current.consumer.place().mark, length)

    # Passes.

    def choose_epoch(self, epoch: int) -> None:
        self.epochs.choose(epoch)
        start = self.epochs.upcoming
        if self.epochs.open is None and start.position is None and isinstance(self.feeder, TorchFeeder):
            self.feeder.set_epoch(start.epoch)

    def begin(self, kind: Callable[[Consumer], _Batches]) -> _Batches:
        feeder, epochs, settings = self.feeder, self.epochs, self._settings
        state = LoaderState(epochs.upcoming, self.seed)
        if isinstance(feeder, PipelineFeeder):
            self._warn_if_unsharded(feeder)
        else:
            state = self._begin_torch_dataset(feeder)
        # The same stages serve for as long as they can, so that an epoch inherits the side stream's memory.
        basis = feeder.pipeline(state)._node, checked_device(settings.device), settings.pin_memory
        if self._built is None or self._built.basis != basis:
            transfer = Transfer(*basis[1:], convert=self.recipe is None)
            pipeline = transfer.after(Dataset(basis[0]), feeder.buffer_size, works_ahead=feeder.works_ahead)
            self._built = _Built(basis, transfer, pipeline)
        current = epochs.begin(self._built.pipeline._node, state.copies, self._built.transfer.hand_over)
        current.consumer.check_wait = Timeout(settings.timeout).check if settings.timeout else None
        iterator = kind(current.consumer)
        weakref.finalize(iterator, epochs.drop, current).atexit = False
        return iterator

    def close_pass(self, *, sees_end: bool = False) -> None:
        """Wait until the latest pass calls the dataset no more. `sees_end` first lets the source run to its end."""
        if self.epochs.latest is not None:
            iterator: Iterator[Any] = Iterator(self.epochs.latest.consumer)
            if sees_end:
                next(iterator, None)
            iterator.close()

    def _begin_torch_dataset(self, feeder: TorchFeeder) -> LoaderState:
        start = self.epochs.upcoming
        if start.position is not None:
            self._has_resumed = True
            if self._sets_epochs:
                feeder.set_epoch(start.epoch)
        elif not self.epochs.is_next_empty:
            self._sets_epochs = True
            feeder.set_epoch(start.epoch)
            if self._has_resumed:
                self._has_resumed = False
                feeder.forget_loaded()
            if feeder.draws and not feeder.recipe.shuffle:
                # Every epoch draws, as in a `DataLoader`, so that the generator moves on alike in a resumed job.
                drawn = feeder.draw_seed(self._settings.generator)
                self.seed = drawn if self.seed is None else self.seed
        return LoaderState(start, self.seed, copies=feeder.copies_for(start, self.epochs.copies))

    def _warn_if_unsharded(self, feeder: PipelineFeeder) -> None:
        size = process_group().num_shards
        if size > 1 and not self._settings.replicated and not feeder.is_sharded:
            self.warn_once(
                "shard",
                f"nothing shards this Loader's pipeline, so all {size} ranks may get the same batches; add "
                ".shard(ranks, rank) to it, or pass replicated=True if it is meant as it is",
            )

    # States.

    def state_at(self, bookmark: Bookmark) -> dict[str, Any]:
        feeder = self.feeder
        if isinstance(feeder, PipelineFeeder):
            return LoaderState(bookmark.saved_start(), None).to_dict()
        if self.seed is None and feeder.draws:
            self.seed = draw_seed(self._settings.generator)
        state = feeder.state(bookmark, self.seed)
        if state.start.position is not None:
            return state._replace(has_set_epochs=self._sets_epochs and feeder.sets_epochs).to_dict()
        latest = self.epochs.latest
        was_left = latest is not None and latest.consumer.begun and not latest.consumer.done
        return state._replace(was_left=was_left and feeder.keeps_place).to_dict()

    def state_after_pass(self) -> dict[str, Any]:
        """The state before the next pass, for a trainer that will read no more of the one under way."""
        if self.recipe is not None and self.recipe.state_keepers(within_pass=False):
            self.close_pass(sees_end=self.batches_left() == 0)
        return self.state_at(self.epochs.next_pass())

    def load(self, saved: Mapping[str, Any]) -> None:
        """Nothing changes until the state has been seen to fit."""
        feeder = self.feeder
        state = feeder.fitted(states.parse(saved, is_replicated=self._settings.replicated))
        if state.seed is None or self.recipe is None:
            state = state._replace(seed=self.seed)
        start = state.start
        if start.position is not None:
            root = feeder.pipeline(state)._node
            start = start._replace(position=states.for_partitions(root, start.position))
            Consumer(root, start.position, start.epoch).close()
        if state.was_left:
            warn_user(
                "the state was saved after an epoch that was left early, and the dataset or sampler is given the state "
                "that it had then. If it would have started again instead of going on, the next epoch is too short"
            )
        if state.own and isinstance(feeder, TorchFeeder):
            self.close_pass()
            feeder.load_own(state.own)
        self.seed = state.seed
        self._sets_epochs = state.has_set_epochs
        self.epochs = Epochs(start, state.copies)
