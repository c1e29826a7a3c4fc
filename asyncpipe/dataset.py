"""`Dataset`: each operator's signature, documentation and argument checks. The algorithms are in `_ops`.

Each method imports its operator, so that a program loads only those that it uses.
"""

from __future__ import annotations

import math
from collections.abc import AsyncIterable, Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from collections.abc import AsyncIterator as AsyncIteratorLike
from concurrent.futures import Executor
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeAlias, TypeGuard, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from asyncpipe import _checks as checks
from asyncpipe._engine.limits import AUTOTUNE, Autotune
from asyncpipe._engine.node import (
    DatasetBase,
    Node,
    WithOptions,
    beneath_one_to_one,
    cardinality_with_indexes,
    describe_chain,
    seeding_after,
    select,
)
from asyncpipe._executors.rate_limit import RateLimit
from asyncpipe._executors.retry import Retry
from asyncpipe._ops.operator import Operator
from asyncpipe._runtime import folds
from asyncpipe._runtime.consumer import Consumer
from asyncpipe._runtime.iterators import AsyncIterator, Iterator, Opening
from asyncpipe._sinks.summary import WriteSummary
from asyncpipe._util import extras

if TYPE_CHECKING:
    from typing_extensions import TypeIs

    from asyncpipe._ops.grouping.base import Grouping

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
V = TypeVar("V")

Tunable: TypeAlias = int | Autotune | None
ExecutorChoice: TypeAlias = Literal["inline", "thread", "process", "auto"] | Executor | None
Inner: TypeAlias = "Dataset[U] | Iterable[U] | AsyncIterable[U]"
Opener: TypeAlias = "Callable[[V], Inner[U] | Awaitable[Inner[U]]]"
Size: TypeAlias = Callable[[V], float | Awaitable[float]]
Folder: TypeAlias = str | PathLike[str]

_LEN: Callable[[Any], int] = len
_MAX_LANES = 1 << 16


class _Array(Protocol):
    """An array or a tensor of any library, to a type checker."""

    def __array__(self) -> Any: ...


class _Semaphore(Protocol):
    """A semaphore of asyncio or anyio, to a type checker."""

    async def acquire(self) -> Any: ...
    def release(self) -> None: ...


Limits: TypeAlias = Iterable[RateLimit | _Semaphore]


class _Sink(Protocol[U]):
    """A user's target for `Dataset.write`, to a type checker."""

    def write(self, elements: list[U], /) -> object: ...
    def commit(self, state: Any, /) -> object: ...
    def restore(self) -> Any: ...


class _Unchanged:
    """The immutable default of an option that `with_options` leaves as it is."""

    def __repr__(self) -> str:
        return "<unchanged>"


_UNCHANGED: Any = _Unchanged()


class Dataset(DatasetBase, Generic[T_co], metaclass=checks.DatasetType):
    """A description of a stream of elements. Start from a source such as `range` or `read_text`.

    Building one does no work. Each method returns a new dataset with one more *stage*, and the whole chain is a
    *pipeline*. Each `async for` or `for` over it is a *pass* of its own, from the start.

    If an element cannot be made, your loop gets the error when that element's turn comes. If you catch it and read on,
    the pass goes on with the next. Where a method takes `name=`, that is the stage's name in statistics and errors.

    >>> evens = ap.range(10).filter(lambda x: x % 2 == 0).batch(2, collate=list)
    >>> list(evens)
    [[0, 2], [4, 6], [8]]
    >>> evens
    Dataset(range(0, 10).filter(<lambda>).batch(2))
    """

    __slots__ = ()

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise TypeError("a Dataset is made by a source: use asyncpipe.from_items, from_slices or from_iterable")
        super().__init__(node)

    def __repr__(self) -> str:
        return f"Dataset({describe_chain(self._node)})"

    if not TYPE_CHECKING:  # Otherwise a type checker would accept every name.

        def __getattr__(self, name: str) -> Any:
            raise checks.missing_attribute(self, name, checks.DATASET_HINTS)

    # Running

    def __aiter__(self) -> AsyncIterator[T_co]:
        return AsyncIterator(Consumer(self._node, None, None))

    def __iter__(self) -> Iterator[T_co]:
        return Iterator(Consumer(self._node, None, None))

    def open(self, *, state: bytes | None = None, epoch: int | None = None) -> Opening[T_co]:
        """Start a pass that is closed on leaving the `async with` or `with` block.

        Args:
            state: What `save()` returned, on an equal pipeline in any process. The pass goes on from there.
            epoch: The number of this pass. With the same seed, each epoch has other shuffles and random values. It is 0
                unless given here or by the state.

        >>> with ap.range(100).open() as it:
        ...     next(it), next(it)
        (0, 1)
        """
        node = self._node
        saved = None if state is None else checks.data("state", state)
        epoch = checks.optional_integer("epoch", epoch, 0)
        return Opening(lambda: Consumer(node, saved, epoch))

    def tee(
        self, count: int = 2, *, buffer_size: int = 1024, state: bytes | None = None
    ) -> AbstractAsyncContextManager[tuple[AsyncIterator[T_co], ...]]:
        """For `async with`: `count` iterators over one pass, which computes each element once.

        All these *branches* get the same objects, so none may change them, and each gets every error. A branch's
        `save()` gives a state of this dataset, from which that branch alone goes on. A branch that you close with
        `aclose()` no longer holds the others up.

        Args:
            count: The number of branches.
            buffer_size: The most elements by which the fastest branch leads the slowest. It then waits, so read each
                branch in a task of its own.
            state: As for `open`. All the branches start from there.

        >>> async def main():
        ...     async with ap.range(3).tee() as (left, right):
        ...         return await anext(left), [x async for x in right], await anext(left)
        >>> asyncio.run(main())
        (0, [0, 1, 2], 1)
        """
        from asyncpipe._runtime.tee import open_branches

        count = checks.integer("count", count, 1)
        buffer_size = checks.integer("buffer_size", buffer_size, 1)
        return open_branches(self._node, count, buffer_size, None if state is None else checks.data("state", state))

    async def to_list(self) -> list[T_co]:
        """All the elements, in a list. The first error is raised, and a dataset that is known to be endless is refused.

        >>> asyncio.run(ap.range(3).to_list())
        [0, 1, 2]
        """
        return await folds.to_list(self._node)

    @overload
    async def reduce(
        self, initial_state: U, fn: Callable[[U, T_co], Awaitable[U]], *, name: str | None = None
    ) -> U: ...
    @overload
    async def reduce(self, initial_state: U, fn: Callable[[U, T_co], U], *, name: str | None = None) -> U: ...
    async def reduce(self, initial_state: Any, fn: Callable[[Any, Any], Any], *, name: str | None = None) -> Any:
        """Combine the elements into one value: `fn(state, element)`, which may be async, returns the next state.

        >>> asyncio.run(ap.range(5).reduce(0, lambda total, x: total + x))
        10
        """
        return await folds.reduce(self._node, initial_state, fn, checks.stage_name(name, "reduce", fn))

    def cardinality(self) -> int | float | None:
        """The number of elements, `math.inf`, or None if only reading would tell.

        Over a reader with `index=` it blocks: it lists the files, and indexes those that are new.

        >>> ap.range(10).batch(4).cardinality(), ap.count().cardinality(), ap.range(10).filter(bool).cardinality()
        (3, inf, None)
        """
        return cardinality_with_indexes(self._node, warns=True)

    def __len__(self) -> int:
        """The number of elements. It raises `TypeError` if it is endless, or if only reading would tell.

        >>> len(ap.range(10).batch(4))
        3
        """
        count = self.cardinality()
        if count == math.inf:
            raise TypeError("this dataset has no len(): it is endless; bound it with take")
        if count is None:
            raise TypeError(
                "this dataset has no len(): only reading would tell, as after a filter, a split, or a reader with no "
                "index=; if you know the number of elements, declare it with assert_cardinality(count)"
            )
        return int(count)

    def __bool__(self) -> bool:
        return True  # Otherwise `if dataset:` would ask for the length.

    def peek(self, count: int = 3) -> list[T_co]:
        """The first `count` elements of a pass of their own. It blocks, as a plain `for` does, and works in a notebook.

        >>> ap.count().map(str).peek()
        ['0', '1', '2']
        """
        with self.take(checks.integer("count", count, 0)).open() as elements:
            return list(elements)

    def assert_cardinality(self, count: int | float) -> Dataset[T_co]:
        """Declare the number of elements, or `math.inf`, so that `len` and `cardinality` know it.

        If the data ends sooner or goes on, a `DataError` ends the pass at that place. A failed element counts as one.

        >>> len(ap.range(10).filter(lambda x: x % 2).assert_cardinality(5).batch(2))
        3
        """
        from asyncpipe._ops.assert_cardinality import AssertCardinality

        endless = isinstance(count, float) and count == math.inf
        count = math.inf if endless else checks.integer("count", count, 0, "an integer or math.inf")
        return Dataset(AssertCardinality(self._node, count, name=f"assert_cardinality({count})"))

    def with_options(
        self,
        *,
        autotune: Literal["hill_climb", "gradient_descent"] | None = _UNCHANGED,
        cpu_budget: float | None = _UNCHANGED,
        ram_budget: int | None = _UNCHANGED,
        background: bool = _UNCHANGED,
        max_run_length: int | None = _UNCHANGED,
        allow_pickle: bool = _UNCHANGED,
        model_dir: str | PathLike[str] | None = _UNCHANGED,
        trace: str | PathLike[str] | None = _UNCHANGED,
        close_timeout: float = _UNCHANGED,
        download_dir: str | PathLike[str] | None = _UNCHANGED,
        download_budget: int | None = _UNCHANGED,
    ) -> Dataset[T_co]:
        """Set options of the whole pipeline, wherever this stands. A later call overrides only what it names.

        It is ignored inside a function that you give to `interleave`, `flat_map`, `from_partitions` or `using`. The
        datasets of those get the options of the outer pipeline.

        Args:
            autotune: How the tuner searches for the values of `AUTOTUNE`: `"hill_climb"`, the default, or
                `"gradient_descent"`. With None there is no tuning, and `AUTOTUNE` means a fixed, sensible value.
            cpu_budget: Cores that the tuner may plan for; by default, those that this process may use.
            ram_budget: Bytes in all tuned buffers; by default, half of the available memory.
            background: Run the pipeline on an event loop and a thread of its own, as a plain `for` does. Use it if the
                body of your `async for` blocks.
            max_run_length: The most elements that move between two stages at once. With 1, only `prefetch` and
                parallel stages work ahead of your loop.
            allow_pickle: Let states, caches and services carry any object. Only for data that you trust.
            model_dir: Keep the tuner's model in this folder, and start from it next time.
            trace: A file for a timeline of the pass, which Perfetto and Chrome can show.
            close_timeout: Seconds that closing waits for `finally` blocks, 3 by default. Cutting one short warns.
            download_dir: Keep what is fetched of remote files in this folder, so that later epochs and runs only ask
                whether a file has changed. Processes may share it.
            download_budget: The most bytes in that folder; by default, half of the disk's free space.

        >>> list(ap.range(3).with_options(max_run_length=1))
        [0, 1, 2]
        """
        named = {key: value for key, value in locals().items() if key != "self" and value is not _UNCHANGED}
        return Dataset(WithOptions(self._node, checks.options(named), name="with_options"))

    # Transforming

    @overload
    def map(
        self,
        fn: Callable[[T_co], Awaitable[U]],
        num_parallel_calls: Tunable = None,
        *,
        sloppy: bool = False,
        executor: ExecutorChoice = None,
        buffer_size: Tunable = None,
        retries: int | Retry = 0,
        timeout: float | None = None,
        limits: Limits = (),
        fallback: Callable[[Exception, Any], Any] | None = None,
        key: Callable[[Any], Hashable] | None = None,
        per_key: int = 1,
        name: str | None = None,
    ) -> Dataset[U]: ...
    @overload
    def map(
        self,
        fn: Callable[[T_co], U],
        num_parallel_calls: Tunable = None,
        *,
        sloppy: bool = False,
        executor: ExecutorChoice = None,
        buffer_size: Tunable = None,
        retries: int | Retry = 0,
        timeout: float | None = None,
        limits: Limits = (),
        fallback: Callable[[Exception, Any], Any] | None = None,
        key: Callable[[Any], Hashable] | None = None,
        per_key: int = 1,
        name: str | None = None,
    ) -> Dataset[U]: ...
    def map(
        self,
        fn: Callable[[Any], Any],
        num_parallel_calls: Tunable = None,
        *,
        sloppy: bool = False,
        executor: ExecutorChoice = None,
        buffer_size: Tunable = None,
        retries: int | Retry = 0,
        timeout: float | None = None,
        limits: Limits = (),
        fallback: Callable[[Exception, Any], Any] | None = None,
        key: Callable[[Any], Hashable] | None = None,
        per_key: int = 1,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Replace each element with `fn(element)`.

        An async function runs on the pipeline's event loop. So does a plain one, which must then be quick. It runs in
        threads if there is a `num_parallel_calls` or a `timeout`. The results keep the order of the elements.

        Args:
            fn: A plain or async function of one element.
            num_parallel_calls: The most calls at once, or `AUTOTUNE` to have that chosen. By default there is one at a
                time, or `AUTOTUNE` with an executor.
            sloppy: Give each result as soon as it is ready, and not in the order of the elements.
            executor: Where a plain function runs: `"inline"` on the loop, `"thread"`, `"process"`, or any
                `concurrent.futures.Executor`. `"auto"` promises that `fn` has no side effects, and lets the tuner
                choose among the first three. With `limits` or `key` it means threads.
            buffer_size: With parallel calls, the most results that wait for their turn, besides the calls under way.
            retries: Further attempts at an element that fails: a number, or a `Retry`.
            timeout: Seconds for one attempt, after which it fails with `TimeoutError`.
            limits: `RateLimit`s, or semaphores of asyncio or anyio, which each attempt takes when it starts. Waiting
                for them counts toward neither `timeout` nor the call's time.
            fallback: After the last attempt, `fallback(error, element)`, which may be async, gives the result instead,
                or raises.
            key: A plain function of the element. Calls with an equal key start in order, and at most `per_key` of
                them are under way, retries included. Those that wait do not count toward `num_parallel_calls`.
            per_key: See `key`.
            name: For statistics and errors; by default like `map(decode)`.

        >>> async def double(x):
        ...     await asyncio.sleep(0.001)
        ...     return 2 * x
        >>> list(ap.range(4).map(double, num_parallel_calls=ap.AUTOTUNE))
        [0, 2, 4, 6]
        """
        from asyncpipe._executors.switch import checked_settings, with_service_settings
        from asyncpipe._ops.map.ordered import Map
        from asyncpipe._ops.map.sloppy import SloppyMap

        name = checks.stage_name(name, "map", fn)
        checks.arity("fn", fn, "element")
        settings = checked_settings(fn, num_parallel_calls, executor, buffer_size, retries, timeout)
        settings = with_service_settings(settings, limits, fallback, key, per_key)
        kind = SloppyMap if checks.flag("sloppy", sloppy) else Map
        return Dataset(kind(self._node, fn, settings, name=name))

    @overload
    def random_map(
        self,
        fn: Callable[[T_co, np.random.Generator], Awaitable[U]],
        num_parallel_calls: Tunable = None,
        *,
        seed: int | None = None,
        sloppy: bool = False,
        executor: ExecutorChoice = None,
        buffer_size: Tunable = None,
        retries: int | Retry = 0,
        timeout: float | None = None,
        limits: Limits = (),
        fallback: Callable[[Exception, Any], Any] | None = None,
        key: Callable[[Any], Hashable] | None = None,
        per_key: int = 1,
        name: str | None = None,
    ) -> Dataset[U]: ...
    @overload
    def random_map(
        self,
        fn: Callable[[T_co, np.random.Generator], U],
        num_parallel_calls: Tunable = None,
        *,
        seed: int | None = None,
        sloppy: bool = False,
        executor: ExecutorChoice = None,
        buffer_size: Tunable = None,
        retries: int | Retry = 0,
        timeout: float | None = None,
        limits: Limits = (),
        fallback: Callable[[Exception, Any], Any] | None = None,
        key: Callable[[Any], Hashable] | None = None,
        per_key: int = 1,
        name: str | None = None,
    ) -> Dataset[U]: ...
    def random_map(
        self,
        fn: Callable[[Any, np.random.Generator], Any],
        num_parallel_calls: Tunable = None,
        *,
        seed: int | None = None,
        sloppy: bool = False,
        executor: ExecutorChoice = None,
        buffer_size: Tunable = None,
        retries: int | Retry = 0,
        timeout: float | None = None,
        limits: Limits = (),
        fallback: Callable[[Exception, Any], Any] | None = None,
        key: Callable[[Any], Hashable] | None = None,
        per_key: int = 1,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Like `map`, but `fn(element, rng)` also gets a NumPy generator of the element's own.

        Its values depend only on `seed`, the epoch and the element's position, never on parallelism or a resume.
        Without a seed, each pass draws its own. The other arguments are those of `map`.

        >>> noisy = ap.range(3).random_map(lambda x, rng: x + rng.random(), seed=0)
        >>> list(noisy.open(epoch=0)) == list(noisy.open(epoch=0)) != list(noisy.open(epoch=1))
        True
        """
        from asyncpipe._executors.switch import checked_settings, with_service_settings
        from asyncpipe._ops.map.keyed import Keyed, with_generator
        from asyncpipe._ops.map.ordered import Map
        from asyncpipe._ops.map.sloppy import SloppyMap

        name = checks.stage_name(name, "random_map", fn)
        checks.arity("fn", fn, "element", "rng")
        settings = checked_settings(fn, num_parallel_calls, executor, buffer_size, retries, timeout)
        settings = with_service_settings(settings, limits, fallback, key, per_key)
        keyed = Keyed.over(self._node, checks.optional_integer("seed", seed), name)
        kind = SloppyMap if checks.flag("sloppy", sloppy) else Map
        return Dataset(kind(keyed, with_generator(fn), replace(settings, keyed=True), name=name))

    @overload
    def map_batches(
        self,
        fn: Callable[[list[T_co]], Sequence[U] | Awaitable[Sequence[U]]],
        batch_size: int,
        num_parallel_calls: Tunable = None,
        *,
        sloppy: bool = False,
        executor: ExecutorChoice = None,
        buffer_size: Tunable = None,
        retries: int | Retry = 0,
        timeout: float | None = None,
        limits: Limits = (),
        fallback: Callable[[Exception, Any], Any] | None = None,
        key: Callable[[list[Any]], Hashable] | None = None,
        per_key: int = 1,
        name: str | None = None,
    ) -> Dataset[U]: ...
    @overload
    def map_batches(
        self,
        fn: Callable[[list[T_co]], Mapping[U, Any] | Awaitable[Mapping[U, Any]]],
        batch_size: int,
        num_parallel_calls: Tunable = None,
        *,
        sloppy: bool = False,
        executor: ExecutorChoice = None,
        buffer_size: Tunable = None,
        retries: int | Retry = 0,
        timeout: float | None = None,
        limits: Limits = (),
        fallback: Callable[[Exception, Any], Any] | None = None,
        key: Callable[[list[Any]], Hashable] | None = None,
        per_key: int = 1,
        name: str | None = None,
    ) -> Dataset[dict[U, Any]]: ...
    @overload
    def map_batches(
        self,
        fn: Callable[[list[T_co]], _Array | Awaitable[_Array]],
        batch_size: int,
        num_parallel_calls: Tunable = None,
        *,
        sloppy: bool = False,
        executor: ExecutorChoice = None,
        buffer_size: Tunable = None,
        retries: int | Retry = 0,
        timeout: float | None = None,
        limits: Limits = (),
        fallback: Callable[[Exception, Any], Any] | None = None,
        key: Callable[[list[Any]], Hashable] | None = None,
        per_key: int = 1,
        name: str | None = None,
    ) -> Dataset[Any]: ...
    @overload
    def map_batches(
        self,
        fn: Callable[[V], Sequence[U] | Awaitable[Sequence[U]]],
        batch_size: int,
        num_parallel_calls: Tunable = None,
        *,
        collate: Callable[[list[T_co]], V] | None,
        sloppy: bool = False,
        executor: ExecutorChoice = None,
        buffer_size: Tunable = None,
        retries: int | Retry = 0,
        timeout: float | None = None,
        limits: Limits = (),
        fallback: Callable[[Exception, Any], Any] | None = None,
        key: Callable[[list[Any]], Hashable] | None = None,
        per_key: int = 1,
        name: str | None = None,
    ) -> Dataset[U]: ...
    @overload
    def map_batches(
        self,
        fn: Callable[[V], object],
        batch_size: int,
        num_parallel_calls: Tunable = None,
        *,
        collate: Callable[[list[T_co]], V] | None,
        sloppy: bool = False,
        executor: ExecutorChoice = None,
        buffer_size: Tunable = None,
        retries: int | Retry = 0,
        timeout: float | None = None,
        limits: Limits = (),
        fallback: Callable[[Exception, Any], Any] | None = None,
        key: Callable[[list[Any]], Hashable] | None = None,
        per_key: int = 1,
        name: str | None = None,
    ) -> Dataset[Any]: ...
    def map_batches(
        self,
        fn: Callable[[Any], Any],
        batch_size: int,
        num_parallel_calls: Tunable = None,
        *,
        collate: Callable[[list[Any]], Any] | None = list,
        sloppy: bool = False,
        executor: ExecutorChoice = None,
        buffer_size: Tunable = None,
        retries: int | Retry = 0,
        timeout: float | None = None,
        limits: Limits = (),
        fallback: Callable[[Exception, Any], Any] | None = None,
        key: Callable[[list[Any]], Hashable] | None = None,
        per_key: int = 1,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Like `map`, but one call of `fn` computes up to `batch_size` elements, as a tokenizer or a model prefers.

        The dataset's elements are the single results, so its length, `shard` and a resume work as after `map`. A result
        must not depend on which elements share its call. A call that fails, or returns a wrong count, fails each of
        its elements. If the input's length is unknown and it keeps your loop waiting for half a second, `fn` is called
        with the elements that there are.

        The other arguments are those of `map`. `buffer_size` counts elements, `key` gets the list, and `fallback` gets
        each element. To a `RateLimit` a call costs 1, or the sum of that limit's `cost` over the elements.

        Args:
            fn: A plain or async function that returns one result for each element, in order: a list, a tuple, an array
                or a tensor, or a dict of such columns, which gives a dict for each element.
            batch_size: The most elements in one call. It may change on resuming.
            collate: A plain function that makes the argument of `fn` from the list of elements, where `fn` runs. With
                None, they are stacked as by `batch`, and `fn` may also return a tuple of columns.

        >>> list(ap.range(5).map_batches(lambda numbers: {"square": (numbers**2).tolist()}, 3, collate=None).skip(3))
        [{'square': 9}, {'square': 16}]
        """
        from asyncpipe._executors.switch import checked_settings, with_service_settings
        from asyncpipe._ops.map.batches import MapBatches, SloppyMapBatches, reading_ahead
        from asyncpipe._util.tasks import is_async

        name = checks.stage_name(name, "map_batches", fn)
        checks.arity("fn", fn, "elements")
        if collate is not None and is_async(checks.arity("collate", checks.function("collate", collate), "elements")):
            raise TypeError("collate must be a plain function; do what has to be awaited in fn")
        settings = checked_settings(fn, num_parallel_calls, executor, buffer_size, retries, timeout)
        settings = with_service_settings(settings, limits, fallback, key, per_key)
        settings = replace(settings, group_size=checks.integer("batch_size", batch_size, 1))
        if checks.flag("sloppy", sloppy):
            return Dataset(SloppyMapBatches(self._node, fn, reading_ahead(settings), collate, name=name))
        return Dataset(MapBatches(self._node, fn, settings, collate, name=name))

    def map_and_batch(
        self,
        fn: Callable[[T_co], Any],
        batch_size: int,
        num_parallel_calls: Tunable = AUTOTUNE,
        *,
        drop_remainder: bool = False,
        sloppy: bool = False,
        executor: ExecutorChoice = None,
        buffer_size: Tunable = None,
        retries: int | Retry = 0,
        timeout: float | None = None,
        limits: Limits = (),
        fallback: Callable[[Exception, T_co], Any] | None = None,
        key: Callable[[T_co], Hashable] | None = None,
        per_key: int = 1,
        name: str | None = None,
    ) -> Dataset[Any]:
        """`map` followed by `batch`, with `AUTOTUNE` by default. Writing the two calls is just as fast.

        >>> list(ap.range(4).map_and_batch(lambda x: x * x, 2))
        [array([0, 1]), array([4, 9])]
        """
        mapped = self.map(
            fn,
            num_parallel_calls,
            sloppy=sloppy,
            executor=executor,
            buffer_size=buffer_size,
            retries=retries,
            timeout=timeout,
            limits=limits,
            fallback=fallback,
            key=key,
            per_key=per_key,
            name=checks.stage_name(name, "map_and_batch", fn),
        )
        return mapped.batch(batch_size, drop_remainder=drop_remainder)

    @overload
    def filter(self, fn: Callable[[T_co], TypeGuard[U]], *, name: str | None = None) -> Dataset[U]: ...
    @overload
    def filter(self, fn: Callable[[T_co], TypeIs[U]], *, name: str | None = None) -> Dataset[U]: ...
    @overload
    def filter(self, fn: Callable[[T_co], object], *, name: str | None = None) -> Dataset[T_co]: ...
    def filter(self, fn: Callable[[Any], object], *, name: str | None = None) -> Dataset[Any]:
        """Keep the elements for which `fn`, which may be async, is true.

        >>> list(ap.range(5).filter(lambda x: x % 2))
        [1, 3]
        """
        from asyncpipe._ops.filter import Filter

        checks.arity("fn", fn, "element")
        return Dataset(Filter(self._node, fn, name=checks.stage_name(name, "filter", fn)))

    @overload
    def scan(
        self, initial_state: V, fn: Callable[[V, T_co], Awaitable[tuple[V, U]]], *, name: str | None = None
    ) -> Dataset[U]: ...
    @overload
    def scan(
        self, initial_state: V, fn: Callable[[V, T_co], tuple[V, U]], *, name: str | None = None
    ) -> Dataset[U]: ...
    def scan(self, initial_state: Any, fn: Callable[[Any, Any], Any], *, name: str | None = None) -> Dataset[Any]:
        """A map with a state: `fn(state, element)`, which may be async, returns the next state and the output.

        Each pass starts from its own copy of `initial_state`. If `fn` raises, the state is not replaced, so do not
        change it in place before anything that may fail.

        >>> list(ap.range(5).scan(0, lambda total, x: (total + x, total + x)))
        [0, 1, 3, 6, 10]
        """
        from asyncpipe._ops.scan import Scan, checked_state

        name = checks.stage_name(name, "scan", checks.arity("fn", fn, "state", "element"))
        return Dataset(Scan(self._node, checked_state(initial_state), fn, name=name))

    def enumerate(self, start: int = 0) -> Dataset[tuple[int, T_co]]:
        """Pair each element with its number.

        >>> list(ap.from_items("ab").enumerate(1))
        [(1, 'a'), (2, 'b')]
        """
        from asyncpipe._ops.enumerate import Enumerate

        return Dataset(Enumerate(self._node, checks.integer("start", start), name="enumerate"))

    def pipe(self, fn: Callable[[AsyncIteratorLike[T_co]], AsyncIterable[U]], *, name: str | None = None) -> Dataset[U]:
        """Your own operator: an async generator function from an async iterator to elements.

        The function never sees a failed element, whose error goes straight on to the next stage. A resume runs it
        again from its start, which `transform` avoids.

        >>> async def twice(elements):
        ...     async for element in elements:
        ...         yield element
        ...         yield element
        >>> list(ap.range(2).pipe(twice))
        [0, 0, 1, 1]
        """
        from asyncpipe._ops.pipe import Pipe

        name = checks.stage_name(name, "pipe", fn)
        return Dataset(Pipe(self._node, checks.async_generator_function("fn", fn), name=name))

    def transform(self, factory: Callable[[], Operator[T_co, U]], *, name: str | None = None) -> Dataset[U]:
        """Your own resumable operator: `factory`, usually a class, makes an `Operator` for each pass.

        The operator never sees a failed element, whose error goes straight on to the next stage.

        >>> class Twice:
        ...     def process(self, element):
        ...         return [element, element]
        >>> list(ap.range(2).transform(Twice))
        [0, 0, 1, 1]
        """
        from asyncpipe._ops.transform import Transform

        if not isinstance(factory, type) and hasattr(factory, "process"):
            raise TypeError(
                f"factory must make an operator for each pass, and this {type(factory).__name__} is one; "
                "pass its class, or a lambda"
            )
        return Dataset(
            Transform(self._node, factory, name=checks.stage_name(name, "transform", checks.arity("factory", factory)))
        )

    def apply(self, fn: Callable[[Dataset[T_co]], U]) -> U:
        """`fn(self)`, to keep a reusable part of a pipeline in the chain.

        >>> list(ap.range(9).apply(lambda numbers: numbers.skip(1).take(2)))
        [1, 2]
        """
        return checks.function("fn", fn)(self)

    def ignore_errors(
        self,
        *types: type[BaseException],
        max_errors: int | None = None,
        on_error: Callable[[BaseException, Any], object] | None = None,
        stage: str | None = None,
        name: str | None = None,
    ) -> Dataset[T_co]:
        """Drop the elements that failed, and count them in this stage's statistics.

        Without `stage` or `on_error`, dropping an error that cut a file or an iterable short warns, once.

        Args:
            *types: The errors to drop; by default, any `Exception`.
            max_errors: The most to drop. Later errors are raised.
            on_error: Called, or awaited, with each error and the failing function's argument (or None).
            stage: Drop only the failures of the stage with this name, such as `"map(decode)"`. Those of an inner
                dataset count as its `interleave`'s or `flat_map`'s.
            name: For statistics and errors.

        >>> list(ap.from_items(["1", "x", "3"]).map(int).ignore_errors(ValueError))
        [1, 3]
        """
        from asyncpipe._ops.ignore_errors import IgnoreErrors, checked_stage

        types = checks.exception_types("types", types) or (Exception,)
        max_errors = checks.optional_integer("max_errors", max_errors, 0)
        on_error = None if on_error is None else checks.function("on_error", on_error)
        stage = checked_stage(stage, self._node)
        name = checks.named(name, "ignore_errors")
        return Dataset(IgnoreErrors(self._node, types, max_errors, on_error, stage, name=name))

    # Combining

    def flat_map(self, fn: Opener[T_co, U], *, name: str | None = None) -> Dataset[U]:
        """Replace each element with all of `fn(element)`: a dataset or a sync or async iterable. `fn` may be async.

        >>> list(ap.range(4).flat_map(range))
        [0, 0, 1, 0, 1, 2]
        """
        from asyncpipe._ops.interleave.node import FlatMap, Settings

        return Dataset(FlatMap(self._node, fn, Settings(), name=checks.stage_name(name, "flat_map", fn)))

    def interleave(
        self,
        fn: Opener[T_co, U],
        cycle_length: int,
        block_length: int = 1,
        num_parallel_calls: Tunable = None,
        *,
        sloppy: bool = False,
        buffer_output_elements: Tunable = None,
        prefetch_input_elements: Tunable = None,
        executor: ExecutorChoice = None,
        name: str | None = None,
    ) -> Dataset[U]:
        """Turn each element into an *input* with `fn`, such as a path into its lines, and read several in turn.

        Args:
            fn: Returns a dataset, a sync or async iterable, or an awaitable of one.
            cycle_length: How many inputs take turns. One that is exhausted is replaced at its next turn.
            block_length: The elements that each gives in a turn.
            num_parallel_calls: How many inputs are read at once, up to `cycle_length`, or `AUTOTUNE`. The order stays
                the same. By default they are read one at a time, unless there is `sloppy` or an executor.
            sloppy: When the input whose turn it is has nothing ready, take from one that has.
            buffer_output_elements: When inputs are read at once, the most elements that wait in each one's queue.
            prefetch_input_elements: Likewise, how many further inputs are opened and started before their turn.
            executor: Run each input as a whole on `"thread"`, `"process"` or your own executor. If an input keeps
                killing its worker, it gives one error and ends. `"auto"` only tunes how many inputs are read at once.
            name: For statistics and errors.

        >>> list(ap.from_items(["abc", "12", "XYZ"]).interleave(list, cycle_length=2))
        ['a', '1', 'b', '2', 'c', 'X', 'Y', 'Z']
        """
        from asyncpipe._ops.interleave.node import Interleave, checked_settings

        name = checks.stage_name(name, "interleave", fn)
        buffers = buffer_output_elements, prefetch_input_elements
        settings = checked_settings(cycle_length, block_length, num_parallel_calls, sloppy, *buffers, executor=executor)
        return Dataset(Interleave(self._node, fn, settings, name=name))

    def parallel_interleave(
        self,
        fn: Opener[T_co, U],
        cycle_length: int,
        block_length: int = 1,
        *,
        sloppy: bool = False,
        buffer_output_elements: Tunable = None,
        prefetch_input_elements: Tunable = None,
        executor: ExecutorChoice = None,
        name: str | None = None,
    ) -> Dataset[U]:
        """`interleave` with all the `cycle_length` inputs read at once.

        >>> list(ap.from_items(["ab", "12"]).parallel_interleave(list, cycle_length=2))
        ['a', '1', 'b', '2']
        """
        from asyncpipe._ops.interleave.node import Interleave, checked_settings

        name = checks.stage_name(name, "parallel_interleave", fn)
        buffers = buffer_output_elements, prefetch_input_elements
        settings = checked_settings(
            cycle_length, block_length, None, sloppy, *buffers, every_slot=True, executor=executor
        )
        return Dataset(Interleave(self._node, fn, settings, name=name))

    @overload
    def zip(self, other: Dataset[U], /) -> Dataset[tuple[T_co, U]]: ...
    @overload
    def zip(self, other: Dataset[U], third: Dataset[V], /) -> Dataset[tuple[T_co, U, V]]: ...
    @overload
    def zip(self, *others: Dataset[Any]) -> Dataset[tuple[Any, ...]]: ...
    def zip(self, *others: Dataset[Any]) -> Dataset[tuple[Any, ...]]:
        """Tuples of one element from each dataset, as long as the shortest lasts.

        >>> list(ap.count().zip(ap.from_items("ab")))
        [(0, 'a'), (1, 'b')]
        """
        from asyncpipe._ops.zip import Zip

        return Dataset(Zip((self._node, *nodes_of("others", others)), name="zip"))

    def concatenate(self, *others: Dataset[U]) -> Dataset[T_co | U]:
        """This dataset, and then each of the others.

        >>> list(ap.range(2).concatenate(ap.from_items("ab")))
        [0, 1, 'a', 'b']
        """
        from asyncpipe._ops.concatenate import Concatenate

        parts = nodes_of("others", others)
        if beneath_one_to_one(self._node).has_index:
            from asyncpipe._sources.read_indexed import concatenated

            if (source := concatenated([self._node, *parts])) is not None:
                return Dataset(source)
        return Dataset(Concatenate.of(self._node, parts))

    # Batching

    @overload
    def batch(
        self,
        batch_size: int,
        *,
        drop_remainder: bool = False,
        collate: type[list[Any]],
        timeout: float | None = None,
        name: str | None = None,
    ) -> Dataset[list[T_co]]: ...
    @overload
    def batch(
        self,
        batch_size: int,
        *,
        drop_remainder: bool = False,
        collate: Callable[[list[T_co]], Awaitable[U]],
        timeout: float | None = None,
        name: str | None = None,
    ) -> Dataset[U]: ...
    @overload
    def batch(
        self,
        batch_size: int,
        *,
        drop_remainder: bool = False,
        collate: Callable[[list[T_co]], U],
        timeout: float | None = None,
        name: str | None = None,
    ) -> Dataset[U]: ...
    @overload
    def batch(
        self,
        batch_size: int,
        *,
        drop_remainder: bool = False,
        collate: None = None,
        timeout: float | None = None,
        name: str | None = None,
    ) -> Dataset[Any]: ...
    def batch(
        self,
        batch_size: int,
        *,
        drop_remainder: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        timeout: float | None = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Combine every `batch_size` elements into one. A batch that holds a failed element fails as a whole.

        Numbers, arrays and lists of numbers are stacked into an array, and tensors into a tensor. Dicts, tuples and
        dataclasses are batched field by field. Anything else stays a list.

        Args:
            batch_size: Elements in each batch.
            drop_remainder: Leave out a short last batch.
            collate: Your own function from the list of elements to the batch. With `list`, batches are plain lists.
            timeout: The most seconds to wait, from a batch's first element, for it to fill. It is then given short,
                whatever `drop_remainder` says.
            name: For statistics and errors.

        >>> list(ap.from_items([{"x": 1, "id": "a"}, {"x": 2, "id": "b"}]).batch(2))
        [{'x': array([1, 2]), 'id': ['a', 'b']}]
        """
        from asyncpipe._ops.batch import Batch
        from asyncpipe._ops.timed_batch import TimedBatch

        size = checks.integer("batch_size", batch_size, 1)
        collate = None if collate is None else checks.function("collate", collate)
        drop_remainder = checks.flag("drop_remainder", drop_remainder)
        name = checks.named(name, f"batch({size})")
        if timeout is None:
            return Dataset(Batch(self._node, size, drop_remainder, collate, name=name))
        seconds = checks.seconds("timeout", timeout)
        return Dataset(TimedBatch(self._node, size, drop_remainder, collate, seconds, name=name))

    def padded_batch(
        self,
        batch_size: int,
        *,
        padded_shapes: Any = None,
        padding_values: Any = 0,
        drop_remainder: bool = False,
        timeout: float | None = None,
    ) -> Dataset[Any]:
        """Like `batch`, but arrays, tensors and lists of numbers are first padded at their ends to one shape.

        Args:
            batch_size: Elements in each batch.
            padded_shapes: A length or a shape, where None or -1 is the longest in the batch; for dicts, tuples and
                dataclasses, one for each field. An element that exceeds it fails its batch.
            padding_values: One value for all fields, or one for each. A dict may leave fields out, here and in
                `padded_shapes`.
            drop_remainder: Leave out a short last batch.
            timeout: As for `batch`.

        >>> [batch.tolist() for batch in ap.from_items([[1], [2, 3], [4]]).padded_batch(2, padding_values=-1)]
        [[[1, -1], [2, 3]], [[4]]]
        """
        from asyncpipe._elements import padding
        from asyncpipe._ops.padded_batch import PaddedBatch, TimedPaddedBatch

        size = checks.integer("batch_size", batch_size, 1)
        drop = checks.flag("drop_remainder", drop_remainder)
        shapes = padding.checked_shapes(padded_shapes)
        values = padding.checked_values(padding_values)
        name = f"padded_batch({size})"
        if timeout is None:
            return Dataset(PaddedBatch(self._node, size, drop, None, shapes, values, name=name))
        seconds = checks.seconds("timeout", timeout)
        return Dataset(TimedPaddedBatch(self._node, size, drop, None, seconds, shapes, values, name=name))

    @overload
    def unbatch(self: Dataset[list[U]]) -> Dataset[U]: ...
    @overload
    def unbatch(self) -> Dataset[Any]: ...
    def unbatch(self) -> Dataset[Any]:
        """Split each element, an array or a list or a structure of those, into its rows.

        >>> list(ap.from_items([{"x": [1, 2]}]).unbatch())
        [{'x': 1}, {'x': 2}]
        """
        from asyncpipe._ops.interleave.node import Settings
        from asyncpipe._ops.unbatch import Unbatch, rows_of

        return Dataset(Unbatch(self._node, rows_of, Settings(), name="unbatch"))

    def rebatch(self, batch_size: int, *, drop_remainder: bool = False) -> Dataset[Any]:
        """Cut batches into batches of another size, with the same rows. Arrays stay arrays, and lists stay lists.

        >>> list(ap.range(5).batch(2).rebatch(3))
        [array([0, 1, 2]), array([3, 4])]
        """
        from asyncpipe._ops.grouping.rebatch import Rebatch

        size = checks.integer("batch_size", batch_size, 1)
        drop = checks.flag("drop_remainder", drop_remainder)
        return Dataset(Rebatch(self._node, size, drop, name=f"rebatch({size})"))

    def window(
        self, size: int, shift: int | None = None, stride: int = 1, *, drop_remainder: bool = False
    ) -> Dataset[list[T_co]]:
        """Lists of elements, which may overlap. Each window that holds a failed element fails as a whole.

        Args:
            size: Elements in each window.
            shift: From the start of one window to that of the next; by default, `size`.
            stride: From one element of a window to the next.
            drop_remainder: Leave out the short windows at the end.

        >>> list(ap.range(4).window(2, shift=1, drop_remainder=True))
        [[0, 1], [1, 2], [2, 3]]
        """
        from asyncpipe._ops.window import Window

        size = checks.integer("size", size, 1)
        stride = checks.integer("stride", stride, 1)
        shift = checks.optional_integer("shift", shift, 1) or size
        drop = checks.flag("drop_remainder", drop_remainder)
        return Dataset(Window(self._node, size, shift, stride, drop, name=f"window({size})"))

    # Grouping. These pass a failed element on at once, and the groups that are open stay open.

    def group_by_window(
        self, key: Callable[[T_co], object], window_size: int, *, timeout: float | None = None, name: str | None = None
    ) -> Dataset[list[T_co]]:
        """Gather the elements that have an equal key into lists, and give each list as soon as it is full.

        The short lists come at the end, in the order of their keys.

        Args:
            key: Gives an element's key. It may be async.
            window_size: Elements in a full list.
            timeout: The most seconds to wait, from a list's first element, for it to fill.
            name: For statistics and errors.

        >>> list(ap.range(7).group_by_window(lambda x: x % 2, 3))
        [[0, 2, 4], [1, 3, 5], [6]]
        """
        from asyncpipe._ops.grouping.by_key import GroupByWindow

        name = checks.stage_name(name, "group_by_window", checks.function("key", key))
        return _timed(GroupByWindow(self._node, key, checks.integer("window_size", window_size, 1), name=name), timeout)

    def bucket_by_sequence_length(
        self,
        bucket_boundaries: Iterable[int],
        bucket_batch_sizes: Iterable[int],
        *,
        length: Callable[[T_co], int | Awaitable[int]] = _LEN,
        padding_values: Any = 0,
        timeout: float | None = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Sort elements into buckets by length, and give padded batches from each, so that little is padding.

        Args:
            bucket_boundaries: The rising lengths at which the second and later buckets begin.
            bucket_batch_sizes: One for each bucket, so one more than there are boundaries.
            length: Gives an element's length. It may be async.
            padding_values: As for `padded_batch`.
            timeout: As for `batch`, in each bucket.
            name: For statistics and errors.

        >>> sentences = ap.from_items([[1], [2, 2, 2], [3, 3], [4, 4, 4, 4]])
        >>> [batch.tolist() for batch in sentences.bucket_by_sequence_length([3], [2, 1])]
        [[[2, 2, 2]], [[1, 0], [3, 3]], [[4, 4, 4, 4]]]
        """
        from asyncpipe._elements import padding
        from asyncpipe._ops.grouping.by_key import BucketByLength, checked_buckets

        name = checks.stage_name(name, "bucket_by_sequence_length", checks.function("length", length))
        boundaries, sizes = checked_buckets(bucket_boundaries, bucket_batch_sizes)
        values = padding.checked_values(padding_values)
        return _timed(BucketByLength(self._node, length, boundaries, sizes, values, name=name), timeout)

    @overload
    def batch_by_size(
        self,
        max_size: float,
        *,
        size: Size[T_co] = _LEN,
        collate: type[list[Any]] = list,
        timeout: float | None = None,
        name: str | None = None,
    ) -> Dataset[list[T_co]]: ...
    @overload
    def batch_by_size(
        self,
        max_size: float,
        *,
        size: Size[T_co] = _LEN,
        collate: Callable[[list[T_co]], Awaitable[U]],
        timeout: float | None = None,
        name: str | None = None,
    ) -> Dataset[U]: ...
    @overload
    def batch_by_size(
        self,
        max_size: float,
        *,
        size: Size[T_co] = _LEN,
        collate: Callable[[list[T_co]], U],
        timeout: float | None = None,
        name: str | None = None,
    ) -> Dataset[U]: ...
    @overload
    def batch_by_size(
        self,
        max_size: float,
        *,
        size: Size[T_co] = _LEN,
        collate: Literal["pad"] | None,
        timeout: float | None = None,
        name: str | None = None,
    ) -> Dataset[Any]: ...
    def batch_by_size(
        self,
        max_size: float,
        *,
        size: Size[Any] = len,
        collate: Callable[[list[Any]], Any] | Literal["pad"] | None = list,
        timeout: float | None = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Batches of consecutive elements, up to a total of tokens or bytes.

        Args:
            max_size: The most that a batch's sizes add up to. An element that exceeds it is a batch by itself.
            size: Gives an element's size. It may be async.
            collate: Makes the batch from the list of elements. With None, they are stacked as by `batch`, and with
                `"pad"` as by `padded_batch`, with zeros.
            timeout: As for `batch`.
            name: For statistics and errors.

        >>> list(ap.from_items(["ab", "c", "def", "g"]).batch_by_size(4))
        [['ab', 'c'], ['def', 'g']]
        """
        from asyncpipe._ops.grouping.by_size import BatchBySize

        name = checks.stage_name(name, "batch_by_size", checks.function("size", size))
        if isinstance(collate, str):
            checks.choice("collate", collate, ("pad",))
        elif collate is not None:
            checks.function("collate", collate)
        return _timed(BatchBySize(self._node, size, checks.positive("max_size", max_size), collate, name=name), timeout)

    def pack(
        self,
        length: int,
        *,
        num_bins: int = 1,
        padding_value: float | Mapping[Any, float] = 0,
        method: Literal["first_fit", "concatenate"] = "first_fit",
    ) -> Dataset[dict[str, NDArray[Any]]]:
        """Fill rows of one length with several sequences each, as for training a language model.

        An element is a 1-D array or a list of numbers, or a dict of equally long ones. The first settles which, and a
        later one that differs fails. A row is a dict of arrays: `"values"` or the elements' own keys,
        `"segment_ids"` (from 1, and 0 for padding) and `"positions"` (from 0 in each segment).

        Args:
            length: Of each row.
            num_bins: For `"first_fit"`, the rows that are open at once. A sequence goes to the first with room; if
                none has any, the oldest is given. More bins leave less padding, and change the order more.
            padding_value: Fills the rest of a row. It is one number, or a dict of them, in which a missing key has 0.
            method: `"first_fit"` cuts only a sequence that is longer than a row. `"concatenate"` joins the sequences
                end to end and cuts every `length`, so only the last row is padded.

        >>> (row,) = ap.from_items([[7, 8], [9]]).pack(4)
        >>> {field: array.tolist() for field, array in row.items()}
        {'values': [7, 8, 9, 0], 'segment_ids': [1, 1, 2, 0], 'positions': [0, 1, 0, 0]}
        >>> [row["values"].tolist() for row in ap.from_items([[1, 2], [3, 4]]).pack(3, method="concatenate")]
        [[1, 2, 3], [4, 0, 0]]
        """
        from asyncpipe._elements import padding
        from asyncpipe._ops.grouping.pack import Pack

        length = checks.integer("length", length, 1)
        bins = checks.integer("num_bins", num_bins, 1)
        checks.choice("method", method, ("first_fit", "concatenate"))
        if method == "concatenate" and bins != 1:
            raise ValueError('num_bins is for method="first_fit"; "concatenate" fills one row after another')
        value = padding.checked_numbers("padding_value", padding_value)
        return Dataset(Pack(self._node, length, bins, value, method, name=f"pack({length})"))

    # Selecting and ordering

    def take(self, count: int | None) -> Dataset[T_co]:
        """The first `count` elements; -1 or None is all.

        Nothing beyond them is computed, except by a stage with a buffer, such as `prefetch` or a parallel `map`.

        >>> list(ap.count().take(3))
        [0, 1, 2]
        """
        from asyncpipe._ops.take import Take

        count = checks.amount("count", count)
        if count and beneath_one_to_one(self._node).indexed:
            return Dataset(_sliced(self._node, 0, count, f"take({count})"))
        return Dataset(self._node if count is None else Take(self._node, count, name=f"take({count})"))

    def take_while(self, fn: Callable[[T_co], object], *, name: str | None = None) -> Dataset[T_co]:
        """The elements before the first for which `fn`, which may be async, is false. An error does not end it.

        >>> list(ap.count().take_while(lambda x: x * x < 10))
        [0, 1, 2, 3]
        """
        from asyncpipe._ops.take_while import TakeWhile

        return Dataset(TakeWhile(self._node, fn, name=checks.stage_name(name, "take_while", fn)))

    def unique(self, key: Callable[[T_co], object] | None = None, *, name: str | None = None) -> Dataset[T_co]:
        """Leave out each element that equals an earlier one, or whose `key`, which may be async, does.

        All keys are kept in memory, and a resume reads the input from its start to find them again.

        >>> list(ap.from_items("abAcB").unique(str.lower))
        ['a', 'b', 'c']
        """
        from asyncpipe._ops.unique import Unique

        if key is None:
            return Dataset(Unique(self._node, None, name=checks.named(name, "unique")))
        return Dataset(Unique(self._node, key, name=checks.stage_name(name, "unique", checks.function("key", key))))

    def skip(self, count: int | None) -> Dataset[T_co]:
        """All but the first `count` elements; -1 or None skips all. The maps just before it are not called for those.

        >>> list(ap.range(5).skip(3))
        [3, 4]
        """
        from asyncpipe._ops.skip import Skip
        from asyncpipe._ops.take import Take

        count = checks.amount("count", count)
        if count is None:
            return Dataset(Take(self._node, 0, name="skip(-1)"))
        if beneath_one_to_one(self._node).indexed:
            return Dataset(_sliced(self._node, count, None, f"skip({count})"))
        return Dataset(Skip(self._node, count, name=f"skip({count})"))

    def repeat(self, count: int | None = None) -> Dataset[T_co]:
        """The elements `count` times; -1 or None is for ever.

        Each round runs the earlier stages again, with new shuffles and random values. An empty round is the last.

        >>> list(ap.range(2).repeat(2))
        [0, 1, 0, 1]
        """
        from asyncpipe._ops.repeat import Repeat
        from asyncpipe._ops.take import Take

        count = checks.amount("count", count)
        name = f"repeat({'' if count is None else count})"
        return Dataset(Take(self._node, 0, name=name) if count == 0 else Repeat(self._node, count, name=name))

    def shuffle(
        self, buffer_size: int | None = None, *, seed: int | None = None, reshuffle_each_iteration: bool = True
    ) -> Dataset[T_co]:
        """Put the elements in a random order.

        Args:
            buffer_size: Hold so many elements, give one of them at random, and put the next in its place. A larger
                buffer mixes better. Without a size, any order is possible. That needs next to no memory after `range`,
                `from_items`, `from_slices`, `list_files`, a reader with `index=`, and maps of those. Any other input is
                read whole first. An index of compressed files or Parquet needs `block_shuffle` instead.
            seed: Gives the same order on every machine and in every release. Without one, each pass draws its own.
            reshuffle_each_iteration: Whether each epoch, and each round of `repeat`, has another order. If so, `take`
                and `skip` after it do not make a train and a test set: use `split`.

        >>> sorted(ap.range(5).shuffle(seed=0))
        [0, 1, 2, 3, 4]
        """
        from asyncpipe._ops.permute import Permute
        from asyncpipe._ops.shuffle import Shuffle

        size = checks.optional_integer("buffer_size", buffer_size, 1)
        seed = checks.optional_integer("seed", seed)
        each_epoch = checks.flag("reshuffle_each_iteration", reshuffle_each_iteration)
        seeding = seeding_after(self._node, seed=seed, each_epoch=each_epoch)
        name = f"shuffle({size or ''})"
        if size is None and self._node.endless():
            raise ValueError("shuffle cannot permute an endless input; give it a buffer_size, or shuffle before repeat")
        base = beneath_one_to_one(self._node)
        if size is None and base.indexed:
            from asyncpipe._sources.read_indexed import check_seekable

            check_seekable(base)
        if size is None and (base.random_access or base.indexed):
            return Dataset(select(self._node, lambda input: Permute(input, None, seeding, name=name)))
        return Dataset(Shuffle(self._node, size, seeding, name=name))

    def block_shuffle(
        self,
        buffer_bytes: int = 512 * 2**20,
        *,
        seed: int | None = None,
        lanes: int | None = None,
        reshuffle_each_iteration: bool = True,
    ) -> Dataset[T_co]:
        """Mix the records of a reader with `index=` nearly as well as `shuffle()`, and read long ranges, each once.

        The input may also be a concatenation of such readers. The order depends only on these arguments, the epoch and
        the files' contents. Put `shard` straight after it: any rank's state then resumes any number of ranks.

        Args:
            buffer_bytes: About how much of the files all ranks hold together. More makes the ranges longer.
            seed: Gives the same order on every machine and in every release. Without one, each pass draws its own.
            lanes: The number of places that consecutive elements come from. If the number of ranks divides it, each
                fetches only its own part. By default it is the most of 1, 2, 4, 8, 24, 48, 96 and 192 that the files
                allow.
            reshuffle_each_iteration: As for `shuffle`.

        >>> _ = (folder / "a.txt").write_text("a\\nb\\nc\\nd\\n")
        >>> lines = ap.read_text(folder / "a.txt", index=folder / "index").block_shuffle(seed=0, lanes=2)
        >>> sorted([*lines.shard(2, 0), *lines.shard(2, 1)])
        ['a', 'b', 'c', 'd']
        """
        from asyncpipe._ops.block_shuffle.node import BlockShuffle

        buffer_bytes = checks.integer("buffer_bytes", buffer_bytes, 1)
        lanes = checks.optional_integer("lanes", lanes, 1)
        if lanes is not None and lanes > _MAX_LANES:
            raise ValueError(f"lanes must be at most {_MAX_LANES:,}, not {lanes:,}")
        each_epoch = checks.flag("reshuffle_each_iteration", reshuffle_each_iteration)
        seeding = seeding_after(self._node, seed=checks.optional_integer("seed", seed), each_epoch=each_epoch)
        base = beneath_one_to_one(self._node)
        if not base.has_index:
            raise ValueError(
                f"block_shuffle must follow a reader with index=, or a concatenation of them, and not {base.name}; "
                "pass index=True to the reader, and put other stages after block_shuffle"
            )
        return Dataset(
            select(
                self._node, lambda input: BlockShuffle(input, None, seeding, buffer_bytes, lanes, name="block_shuffle")
            )
        )

    def shard(
        self, num_shards: int, index: int, *, remainder: Literal["keep", "drop", "pad"] = "keep"
    ) -> Dataset[T_co]:
        """One process's share: the elements whose position modulo `num_shards` is `index`.

        The maps just before it are not called for the other elements. It is refused after a stage whose order could
        differ between processes, such as a `shuffle` without a seed.

        Args:
            num_shards: The number of processes, or *ranks*, that share the data.
            index: This one's number, from 0.
            remainder: What to do with the last elements if there are not enough for all ranks. `"keep"` gives them to
                the first ranks. `"drop"` leaves them out, and `"pad"` gives the other ranks a repeat, so that all take
                the same number of steps.

        >>> [list(ap.range(5).shard(2, rank, remainder="pad")) for rank in range(2)]
        [[0, 2, 4], [1, 3, 4]]
        """
        from asyncpipe._ops.shard import Shard, refuse_nondeterminism

        count = checks.integer("num_shards", num_shards, 1)
        own = checks.integer("index", index, 0)
        if own >= count:
            raise ValueError(f"index must be below num_shards ({count}), not {own}")
        checks.choice("remainder", remainder, ("keep", "drop", "pad"))
        refuse_nondeterminism("shard", self._node)
        name = f"shard({count}, {own})"
        return Dataset(select(self._node, lambda input: Shard(input, count, own, remainder, name=name)))

    def split(self, *weights: float, seed: int = 0) -> tuple[Dataset[T_co], ...]:
        """Divide the elements at random among datasets, one for each weight, as for a train and a test set.

        Each element is in exactly one part. A hash of `seed` and its position decides, so the parts are the same in
        every epoch, and their sizes are near the weights but not exact. The maps just before it are called only for
        the part that is read. It is refused after a stage whose order changes, so shuffle afterwards.

        >>> train, test = ap.range(100).split(0.8, 0.2)
        >>> sorted([*train, *test]) == list(range(100))
        True
        """
        from asyncpipe._ops.mixing.sample import checked_weights
        from asyncpipe._ops.split import Split, intervals, refuse_reordering
        from asyncpipe._ops.take import Take

        edges = intervals(checked_weights(weights))
        seed = checks.integer("seed", seed)
        refuse_reordering(self._node)

        def part(index: int, low: float, high: float) -> Node:
            name = f"split({', '.join(map(str, weights))})[{index}]"
            if low == high:
                return Take(self._node, 0, name=name)
            return select(self._node, lambda input: Split(input, low, high, seed, name=name))

        return tuple(Dataset(part(index, low, high)) for index, (low, high) in enumerate(edges))

    # Buffering and watching

    def prefetch(self, buffer_size: int | Autotune = AUTOTUNE) -> Dataset[T_co]:
        """Keep up to `buffer_size` elements ready, so that the next ones are made while your loop is busy.

        >>> list(ap.range(3).prefetch())
        [0, 1, 2]
        """
        from asyncpipe._ops.prefetch import Prefetch

        size = checks.tunable("buffer_size", buffer_size, 0)
        if size == 0:
            return Dataset(self._node)
        return Dataset(Prefetch(self._node, size or AUTOTUNE, name=f"prefetch({size if type(size) is int else ''})"))

    def throttle(self, rate: float, *, burst: int = 1) -> Dataset[T_co]:
        """Let at most `rate` elements a second through; at the start or after a pause, up to `burst` at once.

        Before a parallel map it bounds when the calls start. To count retries too, use `map(limits=...)`.

        >>> list(ap.range(3).throttle(1000))
        [0, 1, 2]
        """
        from asyncpipe._ops.throttle import Throttle

        per_second = checks.positive("rate", rate)
        burst = checks.integer("burst", burst, 1)
        return Dataset(Throttle(self._node, per_second, burst, name=f"throttle({rate})"))

    def cache(self, path: str | PathLike[str] | None = None, *, version: object = None) -> Dataset[T_co]:
        """Store the first complete pass, so that later ones run nothing before this stage.

        Args:
            path: A folder, where the cache outlives the process and an interrupted pass is carried on. Without one,
                it is kept in memory, with this dataset.
            version: Change it to have a cache on disk rebuilt. Changed stages, functions and files are noticed
                without it.

        >>> calls = []
        >>> squares = ap.range(3).map(lambda x: calls.append(x) or x * x).cache()
        >>> list(squares), list(squares), calls
        ([0, 1, 4], [0, 1, 4], [0, 1, 2])
        """
        from asyncpipe._ops.cache.stage import Cache

        folder = None if path is None else Path(checks.local_path("path", path))
        return Dataset(Cache(self._node, folder, version, name="cache"))

    def progress(self, **tqdm_options: Any) -> Dataset[T_co]:
        """Show a tqdm bar, with the total if it is known, and the right count after a resume.

        >>> list(ap.range(3).progress(desc="numbers", disable=True))
        [0, 1, 2]
        """
        from asyncpipe._ops.progress import Progress, check_bar_options

        check_bar_options(tqdm_options)
        return Dataset(Progress(self._node, tqdm_options, name="progress"))

    # Writing

    async def write_jsonl(
        self,
        folder: Folder,
        *,
        prefix: str = "part",
        compression: str | None = None,
        max_file_bytes: int = 256 * 2**20,
        failures: Folder | None = None,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> WriteSummary:
        """Write one line of JSON for each element, exactly once: after a kill, run it again and it goes on.

        Only whole files appear in the folder, named `PREFIX-NNNNN.jsonl`. Running a finished job again computes
        nothing. A failed element raises, and the next run tries it again.

        Arrays become lists, and bytes become base64 text. Times, decimals, paths and UUIDs become text. Dataclasses,
        enum members and pydantic models are taken too. NaN and infinities are not.

        Args:
            folder: A path or an fsspec URL. On a local disk the job commits every second, and else with each file.
            prefix: Writers may share a folder, each with a prefix of its own.
            compression: `"gzip"`, `"zstd"`, `"bzip2"`, `"xz"` or `"zlib"`.
            max_file_bytes: A file ends before it would hold more, counted before compression.
            failures: A folder to which failed elements go as JSON lines, and so do those that the format cannot hold.
                A source that breaks still raises.
            overwrite: Remove what this prefix has written, and start again.
            storage_options: As for `list_files`.

        >>> summary = asyncio.run(ap.range(3).map(lambda x: {"id": x}).write_jsonl(folder))
        >>> list(ap.read_jsonl(folder / "*.jsonl"))
        [{'id': 0}, {'id': 1}, {'id': 2}]
        """
        from asyncpipe._sinks.file_sink import write_files
        from asyncpipe._sinks.formats.lines import JsonLinesOutput

        arguments = folder, prefix, max_file_bytes, failures, overwrite, storage_options
        return await write_files(self._node, JsonLinesOutput(compression), *arguments)

    async def write_text(
        self,
        folder: Folder,
        *,
        prefix: str = "part",
        compression: str | None = None,
        max_file_bytes: int = 256 * 2**20,
        failures: Folder | None = None,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> WriteSummary:
        """Write each element, a `str` or `bytes` with no line end in it, as a line. The rest is as for `write_jsonl`.

        >>> summary = asyncio.run(ap.from_items(["roses", "violets"]).write_text(folder))
        >>> (folder / "part-00000.txt").read_text().splitlines()
        ['roses', 'violets']
        """
        from asyncpipe._sinks.file_sink import write_files
        from asyncpipe._sinks.formats.lines import TextOutput

        arguments = folder, prefix, max_file_bytes, failures, overwrite, storage_options
        return await write_files(self._node, TextOutput(compression), *arguments)

    async def write_parquet(
        self,
        folder: Folder,
        *,
        prefix: str = "part",
        compression: str | None = None,
        max_file_bytes: int = 256 * 2**20,
        failures: Folder | None = None,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        schema: Any = None,
    ) -> WriteSummary:
        """Write each element, a dict, as a row. Needs pyarrow. The rest is as for `write_jsonl`.

        Args:
            compression: `"snappy"`, `"zstd"`, `"gzip"`, `"brotli"` or `"lz4"`, inside the files.
            schema: A `pyarrow.Schema`. A field that a row lacks is then null. Without one, all rows need the same
                fields, and the first file's rows settle the types.

        >>> summary = asyncio.run(ap.from_slices({"x": np.arange(2), "y": ["a", None]}).write_parquet(folder))
        >>> list(ap.read_parquet(folder))
        [{'x': 0, 'y': 'a'}, {'x': 1, 'y': None}]
        """
        extras.require("pyarrow.parquet", "write_parquet")
        from asyncpipe._sinks.file_sink import write_files
        from asyncpipe._sinks.formats.parquet import ParquetOutput

        arguments = folder, prefix, max_file_bytes, failures, overwrite, storage_options
        return await write_files(self._node, ParquetOutput(compression, schema), *arguments)

    async def write_tar(
        self,
        folder: Folder,
        *,
        prefix: str = "part",
        compression: str | None = None,
        max_file_bytes: int = 256 * 2**20,
        failures: Folder | None = None,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> WriteSummary:
        """Write each element as a WebDataset sample. The rest is as for `write_jsonl`.

        A sample is a dict with its `"__key__"`, and each member's bytes or text under its extension in lower case. A
        key must be a relative path with no `..`, and no dot in its last part.

        >>> summary = asyncio.run(ap.from_items([{"__key__": "train/cat", "cls": "3"}]).write_tar(folder))
        >>> list(ap.read_tar(folder / "*.tar"))
        [{'__key__': 'train/cat', 'cls': b'3'}]
        """
        from asyncpipe._sinks.file_sink import write_files
        from asyncpipe._sinks.formats.archives import TarOutput

        arguments = folder, prefix, max_file_bytes, failures, overwrite, storage_options
        return await write_files(self._node, TarOutput(compression), *arguments)

    async def write_tfrecord(
        self,
        folder: Folder,
        *,
        prefix: str = "part",
        compression: str | None = None,
        max_file_bytes: int = 256 * 2**20,
        failures: Folder | None = None,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> WriteSummary:
        """Write each element, which is `bytes`, as a record. The rest is as for `write_jsonl`.

        >>> summary = asyncio.run(ap.from_items([b"one", b"two"]).write_tfrecord(folder, compression="gzip"))
        >>> list(ap.read_tfrecord(folder / "*.tfrecord.gz"))
        [b'one', b'two']
        """
        from asyncpipe._sinks.file_sink import write_files
        from asyncpipe._sinks.formats.archives import TFRecordOutput

        arguments = folder, prefix, max_file_bytes, failures, overwrite, storage_options
        return await write_files(self._node, TFRecordOutput(compression), *arguments)

    async def write(self, sink: _Sink[T_co], *, commit_interval: float = 1.0) -> WriteSummary:
        """Write to a target of your own, such as a database, and go on from its last commit.

        If the sink stores each state in the same transaction as its rows, every element is written exactly once.

        Args:
            sink: It has `write(elements)` for a list, `commit(state)`, and `restore()`, which returns the last state
                that was committed, or None. Each may be async. A state is bytes, or None if saving fails.
            commit_interval: The most seconds for which written elements stay without a commit.

        >>> class Memory:
        ...     rows, pending, state = [], [], None
        ...     def write(self, elements): self.pending = self.pending + elements
        ...     def commit(self, state): self.rows, self.pending, self.state = self.rows + self.pending, [], state
        ...     def restore(self): return self.state
        >>> sink = Memory()
        >>> [asyncio.run(ap.range(3).write(sink)).elements for run in range(2)], sink.rows
        ([3, 3], [0, 1, 2])
        """
        from asyncpipe._sinks.user_sink import write_to

        return await write_to(self._node, sink, commit_interval)


def _timed(grouping: Grouping, timeout: float | None) -> Dataset[Any]:
    if timeout is None:
        return Dataset(grouping)
    from asyncpipe._ops.grouping.timed import TimedGrouping

    return Dataset(TimedGrouping(grouping.input, grouping, checks.seconds("timeout", timeout), name=grouping.name))


def _sliced(node: Node, start: int, count: int | None, name: str) -> Node:
    from asyncpipe._ops.slice import Slice

    return select(node, lambda input: Slice(input, start, count, name=name))


def nodes_of(name: str, datasets: Iterable[Any]) -> list[Node]:
    nodes = []
    for dataset in datasets:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"{name} must be datasets, not {type(dataset).__name__}; wrap it in asyncpipe.from_items")
        nodes.append(dataset._node)
    return nodes
