"""The two things that a loader can read, a pipeline and a torch dataset."""

import concurrent.futures
import os
from collections.abc import Callable, Mapping
from typing import Any

from asyncpipe._engine.node import ShardId
from asyncpipe._engine.randomness import derive
from asyncpipe._engine.session import warn_user
from asyncpipe._sources.from_iterable.snapshots import digest, is_stateful
from asyncpipe._util.threads import SerialThread
from asyncpipe.dataset import Dataset
from asyncpipe.errors import CheckpointError
from asyncpipe.torch import set_epoch
from asyncpipe.torch.epochs import Bookmark, Start
from asyncpipe.torch.generators import SeedDraw
from asyncpipe.torch.group import process_group
from asyncpipe.torch.own_state import decode, forget_loaded, hugging_face_streams, load_own, save_own
from asyncpipe.torch.recipe import Recipe, Setup, thread_for
from asyncpipe.torch.requests import NO_COPIES, CopyStates
from asyncpipe.torch.states import LoaderState
from asyncpipe.torch.tensors import torch
from asyncpipe.torch.timeout import LoaderTimeout


class PipelineFeeder:
    """Gives a loader its pipeline, or the one that a function makes for this rank. It runs on the training thread."""

    works_ahead = True
    buffer_size: int | None = None

    def __init__(self, source: Dataset[Any] | Callable[[int, int], Dataset[Any]]) -> None:
        self._source = source
        self._made: dict[ShardId, Dataset[Any]] = {}  # A loader may be older than the process group.

    def pipeline(self, state: LoaderState | None = None) -> Dataset[Any]:
        if isinstance(self._source, Dataset):
            return self._source
        group = process_group()
        if group not in self._made:
            made = self._source(*group)
            if not isinstance(made, Dataset):
                raise TypeError(
                    f"the function given as dataset must return an asyncpipe Dataset, not {type(made).__name__}"
                )
            self._made = {group: made}
        return self._made[group]

    def length(self) -> int | float | None:
        return self.pipeline().cardinality()

    @property
    def varies_by_epoch(self) -> bool:
        return any(node.random or node.opens_datasets for node in self.pipeline()._node.walk())

    @property
    def is_sharded(self) -> bool:
        shards = [node.shard_id() for node in self.pipeline()._node.walk()]
        return any(shard is not None and shard.num_shards > 1 for shard in shards)

    def fitted(self, state: LoaderState) -> LoaderState:
        if state.own or state.copies.by_worker:
            raise CheckpointError("the state does not fit: it is from a torch dataset, and this loader has a pipeline")
        return state


class TorchFeeder:
    """Gives a loader the pipeline for a torch dataset, and makes the other calls of that dataset and of its sampler.

    It is used on the training thread. A dataset that this process reads is called on the one thread that reads it.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.works_ahead = recipe.works_ahead
        self.buffer_size = recipe.buffer_size
        self.draws = bool(recipe.worker_count)  # Whether it needs a seed for random draws in workers.
        self._process = os.getpid()
        self._thread: SerialThread | None = None if recipe.worker_count else thread_for(recipe.dataset)
        self.timeout: float | None = None  # For the calls that wait for that thread.
        self._last_draw = SeedDraw()
        self._copy = recipe.new_copy()
        self._built: tuple[Setup, Dataset[Any]] | None = None
        self._has_warned = False
        for target in recipe.epoch_takers:
            set_epoch.watch(target)

    def serves(self, recipe: Recipe) -> bool:
        """A fork leaves the dataset's thread behind."""
        return self.recipe.is_same_as(recipe) and self._process == os.getpid()

    def pipeline(self, state: LoaderState) -> Dataset[Any]:
        """One serves for as long as it can, so that an epoch inherits the tuner's settings."""
        draws = derive(state.seed or 0, process_group().rank) if self.draws else 0
        seed = state.seed if self.recipe.shuffle else None
        setup = Setup(self._index_count(), seed, draws, state.copies, state.start.position is None)
        if self._built is None or self._built[0] != setup:
            self._built = setup, self.recipe.build(setup, self._copy, self._last_draw)
        return self._built[1]

    def length(self) -> int | None:
        if self.recipe.is_iterable_dataset and hasattr(type(self.recipe.dataset), "__len__"):
            return self._call(self.recipe.length, None)  # type: ignore[no-any-return]
        return self.recipe.length(self._index_count())

    @property
    def varies_by_epoch(self) -> bool:
        recipe = self.recipe
        return recipe.shuffle or self.draws or self.sets_epochs or bool(recipe.state_keepers(within_pass=False))

    @property
    def sets_epochs(self) -> bool:
        return any(map(set_epoch.follows_loader, self.recipe.epoch_takers))

    @property
    def keeps_place(self) -> bool:
        """Whether the source's own state, taken after a pass that was left, may stand in the middle of that."""
        recipe = self.recipe
        is_carried = not (recipe.is_iterable_dataset and recipe.worker_count) or recipe.keeps_copies
        return is_stateful(recipe.source) and is_carried and not hugging_face_streams(recipe.source)

    def set_epoch(self, epoch: int) -> None:
        set_epoch.pass_on(epoch, self.recipe.epoch_takers, self._call_on)

    def forget_loaded(self) -> None:
        self._call(forget_loaded, self.recipe.dataset)

    def draw_seed(self, generator: Any) -> int:
        return self._last_draw.draw(generator or torch.default_generator)

    def copies_for(self, start: Start, copies: CopyStates) -> CopyStates:
        """The states that the workers start a pass from. A new epoch keeps them unless the original has changed."""
        if start.position is not None or not self.draws:
            return copies
        origin = digest(self._own_states(within_pass=True))
        if not (self.recipe.keeps_copies and copies.origin == origin):
            return CopyStates(origin=origin)
        return copies.for_next_pass()

    def state(self, bookmark: Bookmark, seed: int | None) -> LoaderState:
        copies = bookmark.copies
        try:
            start = bookmark.saved_start()
        except CheckpointError as error:
            raise CheckpointError(self.recipe.why_unsaveable(str(error))) from error
        if start.position is None:
            copies = self.copies_for(start, copies)
        elif problems := [state.problem for state in copies.by_worker if state is not None and state.data is None]:
            if self.recipe.is_iterable_dataset:
                raise CheckpointError(self.recipe.why_unsaveable(problems[0]))
            self._warn_once(problems[0])
            copies = NO_COPIES
        return LoaderState(start, seed, self._own_states(within_pass=start.position is not None), copies)

    def fitted(self, state: LoaderState) -> LoaderState:
        """`state`, for this number of workers. Raises `CheckpointError` if it does not fit, and changes nothing."""
        name = self.recipe.name
        if "dataset" in state.own and "dataset" not in self.recipe.state_keepers(within_pass=False):
            raise CheckpointError(
                f"the state does not fit: it has a dataset's own, and {name} has no load_state_dict()"
            )
        copies = state.copies
        if not copies.by_worker or len(copies.by_worker) == self.recipe.worker_count:
            return state
        if all(copy is None or copy.data == state.own.get("dataset") for copy in copies.by_worker):
            return state._replace(copies=NO_COPIES)
        raise CheckpointError(
            f"the state does not fit: it has the states of {len(copies.by_worker)} workers' copies of {name}, and this "
            f"loader has {self.recipe.worker_count} workers"
        )

    def load_own(self, own: Mapping[str, bytes]) -> None:
        keepers = self.recipe.state_keepers(within_pass=False)
        for name, state in {name: decode(own[name]) for name in own if name in keepers}.items():
            self._call_on(keepers[name], load_own, keepers[name], state)

    def _own_states(self, *, within_pass: bool) -> dict[str, bytes]:
        states = {}
        for name, keeper in self.recipe.state_keepers(within_pass=within_pass).items():
            try:
                states[name] = self._call_on(keeper, save_own, keeper)
            except CheckpointError as error:
                self._warn_once(str(error))
        return states

    def _warn_once(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn_user(f"the loader's state leaves out that of its dataset or sampler: {problem}")

    def _index_count(self) -> int | None:
        """The dataset's length, if the pipeline depends on it. It may change between passes."""
        return self._call(len, self.recipe.dataset) if self.recipe.source is None else None

    def _call(self, fn: Callable[..., Any], *args: Any) -> Any:
        if self._thread is None or self._thread.is_current:
            return fn(*args)
        future = self._thread.submit(fn, *args)
        if not concurrent.futures.wait([future], self.timeout).done:
            raise LoaderTimeout(
                f"Loader timed out after {self.timeout:g} seconds: {self.recipe.name} is still in a call"
            )
        return future.result()

    def _call_on(self, target: Any, fn: Callable[..., Any], *args: Any) -> Any:
        """For a call that concerns `target`, which is the dataset or a sampler."""
        return self._call(fn, *args) if target is self.recipe.dataset else fn(*args)
