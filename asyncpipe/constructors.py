"""The sources that read no file, and `merge_states`: their signatures, docstrings and argument checks."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Set, Sized
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, overload

from asyncpipe import _checks as checks
from asyncpipe._elements.structure import Rows
from asyncpipe._engine.node import Node, ShardId, seeding_after
from asyncpipe._util.tasks import is_async
from asyncpipe.dataset import Dataset, ExecutorChoice, Opener, Tunable, nodes_of
from asyncpipe.errors import CheckpointError

R = TypeVar("R")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Pairs: TypeAlias = Iterable[tuple[Any, T]] | AsyncIterable[tuple[Any, T]]


class _Indexable(Protocol[T_co]):
    """What `from_items` needs of a sequence. It is called on the loop."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> T_co: ...


class _Queue(Protocol[T_co]):
    """A queue of asyncio or of threads, to a type checker."""

    def get_nowait(self) -> T_co: ...


class _ReceiveStream(Protocol[T_co]):
    """A receive stream of anyio, to a type checker."""

    async def receive(self) -> T_co: ...


class _NoSentinel:
    """The immutable default of `from_queue`'s sentinel, since None may be one."""

    def __repr__(self) -> str:
        return "<none>"


_NO_SENTINEL = _NoSentinel()


@overload
def range(stop: int) -> Dataset[int]: ...
@overload
def range(start: int, stop: int, step: int = 1) -> Dataset[int]: ...
def range(start: int | None = None, stop: int | None = None, step: int = 1) -> Dataset[int]:  # type: ignore[misc]
    """Python ints, as from the built-in `range`.

    >>> list(ap.range(3)), list(ap.range(10, 0, -4))
    ([0, 1, 2], [10, 6, 2])
    """
    from asyncpipe._sources.indexed import Range

    if start is None or stop is None:
        stop = start if stop is None else stop
        start = 0
    start = checks.integer("start", start)
    stop = checks.integer("stop", stop)
    step = checks.integer("step", step)
    if not step:
        raise ValueError("step must not be 0")
    name = f"range({start}, {stop})" if step == 1 else f"range({start}, {stop}, {step})"
    return Dataset(Range(start, stop, step, name=name))


def count(start: int = 0, step: int = 1) -> Dataset[int]:
    """Python ints without end.

    >>> list(ap.count(10, 5).take(3))
    [10, 15, 20]
    """
    from asyncpipe._sources.indexed import Range

    return Dataset(Range(checks.integer("start", start), None, checks.integer("step", step), name="count"))


def from_items(sequence: _Indexable[T]) -> Dataset[T]:
    """`sequence[i]` for each `i`, of anything with `__len__` and a cheap `__getitem__`. It is not copied.

    For a slow `__getitem__`, use `range(len(sequence)).map(sequence.__getitem__, ...)`, which can run in parallel.

    If it has `__getitems__(indices)`, as a Hugging Face dataset does, many elements at a time are fetched through that.
    It must give a list of the values that `__getitem__` gives. A Hugging Face dataset with a format or a transform may
    not, so that is read row by row.

    >>> list(ap.from_items(["a", None, "c"]))
    ['a', None, 'c']
    """
    from asyncpipe._sources.indexed import Items

    kind = type(sequence)
    if not hasattr(kind, "__len__") or not hasattr(kind, "__getitem__"):
        raise TypeError(f"sequence must have __len__ and __getitem__, and {kind.__name__} has not; use from_iterable")
    if isinstance(sequence, Mapping) and sequence and 0 not in sequence:
        raise TypeError(f"sequence is a {kind.__name__} with no key 0; for the rows of its values, use from_slices")
    is_pandas = hasattr(kind, "iloc") and hasattr(kind, "reset_index")
    if hasattr(kind, "to_pydict") or (is_pandas and hasattr(kind, "columns")):
        columns = "dict(frame)" if is_pandas else "table.to_pydict()"
        raise TypeError(f"the items of a {kind.__name__} are its columns; for its rows, use from_slices({columns})")
    return Dataset(Items(_by_position(sequence) if is_pandas else sequence, name="from_items"))


def _by_position(series: Any) -> Any:
    """The brackets of a pandas Series look up labels, which a shuffled or filtered one has in another order."""
    numbered = series.reset_index(drop=True)
    return series if series.index.dtype.kind in "iu" and series.index.equals(numbered.index) else numbered


def from_slices(structure: Any) -> Dataset[Any]:
    """The rows of an array, or of a dict or tuple of arrays of one length. The arrays are not copied.

    >>> list(ap.from_slices({"x": np.eye(2), "y": ["a", "b"]}))
    [{'x': array([1., 0.]), 'y': 'a'}, {'x': array([0., 1.]), 'y': 'b'}]
    """
    from asyncpipe._sources.slices import Slices

    try:
        rows = Rows(structure)
    except (TypeError, ValueError) as error:
        raise type(error)(f"structure cannot be sliced: {error}") from None
    return Dataset(Slices(structure, rows, name="from_slices"))


def from_iterable(
    source: Iterable[T]
    | AsyncIterable[T]
    | Callable[[], Iterable[T] | AsyncIterable[T] | Awaitable[Iterable[T] | AsyncIterable[T]]],
    *,
    replayable: bool = False,
    executor: Literal["inline", "thread"] | None = None,
    name: str | None = None,
) -> Dataset[T]:
    """The elements of a sync or async iterable. If it raises, your loop gets that error, and the dataset ends.

    Args:
        source: The iterable, or a function of no arguments that makes one for each pass. It is read as by a `for`
            loop. A generator object can be read only once, so a second pass over one raises.
        replayable: Promises the same elements each time, so that a pass can be saved. An iterable with
            `state_dict()` and `load_state_dict()` can be saved without it; a resume that must skip over its
            elements then checks that they are still the same.
        executor: With `"thread"`, a blocking iterable is made, read and closed on one thread.
        name: For statistics and errors.

    >>> async def ticks():
    ...     yield "tick"
    ...     yield "tock"
    >>> list(ap.from_iterable(ticks))
    ['tick', 'tock']
    """
    from asyncpipe._sources.from_iterable.opening import is_iterable, refuse_queue
    from asyncpipe._sources.from_iterable.stage import FromIterable

    refuse_queue(source)
    if is_iterable(source):
        name = checks.named(name, "from_iterable")
        asynchronous = hasattr(type(source), "__aiter__") and not hasattr(type(source), "__iter__")
    elif callable(source):
        name = checks.stage_name(name, "from_iterable", source)
        asynchronous = is_async(source) or inspect.isasyncgenfunction(source)
    else:
        raise TypeError(f"source must be an iterable or a function that returns one, not {type(source).__name__}")
    if checks.choice("executor", executor, ("inline", "thread", None)) == "thread" and asynchronous:
        raise TypeError('executor="thread" is for a blocking iterable, and source is async; leave executor out')
    return Dataset(FromIterable(source, checks.flag("replayable", replayable), executor, name=name))


def from_queue(queue: _Queue[T] | _ReceiveStream[T], *, sentinel: object = _NO_SENTINEL) -> Dataset[T]:
    """The elements of an `asyncio.Queue`, a `queue.Queue` or an anyio receive stream, as they come.

    It ends at the sentinel, or when the queue is shut down or the stream closed. It cannot be saved. Closing a pass
    drops the elements that were taken and not yet delivered, so stop with the iterator's `drain()`. It never calls
    `task_done`, and never closes the stream.

    Args:
        queue: Several passes may read one queue, and each element then goes to one of them.
        sentinel: The element that ends the pass which takes it. By default there is none, so None is an element too.

    >>> import queue
    >>> jobs = queue.Queue()
    >>> for job in "a", "b", None:
    ...     jobs.put(job)
    >>> list(ap.from_queue(jobs, sentinel=None))
    ['a', 'b']
    """
    from asyncpipe._sources.from_queue import FromQueue, checked_queue

    return Dataset(FromQueue(checked_queue(queue), () if sentinel is _NO_SENTINEL else (sentinel,), name="from_queue"))


@overload
def using(
    resource: Callable[[], AbstractAsyncContextManager[R] | Awaitable[AbstractAsyncContextManager[R]]],
    fn: Callable[[R], Dataset[T] | Awaitable[Dataset[T]]],
) -> Dataset[T]: ...
@overload
def using(
    resource: Callable[[], AbstractContextManager[R]], fn: Callable[[R], Dataset[T] | Awaitable[Dataset[T]]]
) -> Dataset[T]: ...
def using(resource: Callable[[], Any], fn: Callable[[Any], Any]) -> Dataset[Any]:
    """A dataset that owns a resource, such as a session or a pool.

    Each pass enters the resource on the pipeline's loop when it first needs an element. It leaves it once the dataset
    has ended or the pass is closed, after the dataset's last call has ended. So use it only in the stages that `fn`
    adds. Its `__exit__` is never told of an error, and an error in entering or leaving it ends the pass.

    Args:
        resource: A function of no arguments that returns a sync or async context manager.
        fn: Gets the context manager's value, and returns the dataset. It may be async.

    >>> import sqlite3
    >>> from contextlib import closing
    >>> def squares(db):
    ...     return ap.range(3).map(lambda x: db.execute("select ? * ?", (x, x)).fetchone()[0])
    >>> list(ap.using(lambda: closing(sqlite3.connect(":memory:")), squares))
    [0, 1, 4]
    """
    from asyncpipe._ops.using import Using

    if not isinstance(resource, type) and (hasattr(resource, "__aenter__") or hasattr(resource, "__enter__")):
        raise TypeError(
            f"resource must be a function that makes a context manager for each pass, not a {type(resource).__name__}; "
            "pass its class, or a lambda"
        )
    checks.arity("resource", checks.function("resource", resource))
    checks.arity("fn", checks.function("fn", fn), "value")
    return Dataset(Using(resource, fn, name=checks.stage_name(None, "using", resource)))


def merge(*datasets: Dataset[T]) -> Dataset[T]:
    """The elements of all the datasets, as they come. Each keeps its own order, and none starves the others.

    >>> sorted(ap.merge(ap.range(2), ap.range(10, 12)))
    [0, 1, 10, 11]
    """
    from asyncpipe._ops.merge import Merge

    if len(datasets) == 1 and isinstance(datasets[0], list | tuple):
        raise TypeError("merge takes the datasets one by one; for a list of them, write merge(*datasets)")
    return Dataset(Merge(_parts(datasets), name="merge"))


def from_cursor(
    fn: Callable[[Any], Pairs[T] | Awaitable[Pairs[T]]], *, on_commit: Callable[[Any], object] | None = None
) -> Dataset[T]:
    """A source that may change between runs, such as a keyset query, a paged API or a log.

    A *cursor* says where an element is in the source, as its primary key does. A resume calls `fn` with a cursor and
    never skips by count, so rows may have left the query meanwhile. If the iterable raises, your loop gets that error,
    and the dataset ends.

    Args:
        fn: `fn(after)` returns a sync or async iterable of `(cursor, element)` pairs: all at first, when `after` is
            None, and otherwise those that follow the element with that cursor. Each element needs a cursor of its own,
            which a state can hold. Only the last one's may be None.
        on_commit: After each commit of `write` or its kin it is called, or awaited, with the cursor up to which all is
            safe. That is when to acknowledge messages. A resumed job first repeats the last such call.

    >>> rows = {10: "a", 20: "b", 30: "c"}
    >>> letters = ap.from_cursor(lambda after: [pair for pair in rows.items() if after is None or pair[0] > after])
    >>> with letters.open() as it:
    ...     first, state = next(it), it.save()
    >>> del rows[10]
    >>> list(letters.open(state=state))
    ['b', 'c']
    """
    from asyncpipe._sources.from_cursor.stage import FromCursor

    name = checks.stage_name(None, "from_cursor", checks.arity("fn", fn, "after"))
    if on_commit is not None:
        checks.arity("on_commit", checks.function("on_commit", on_commit), "cursor")
    return Dataset(FromCursor(fn, on_commit, name=name))


def choose_from_datasets(
    datasets: Iterable[Dataset[T]], choices: Dataset[int] | Iterable[int], *, stop_on_empty_dataset: bool = True
) -> Dataset[T]:
    """For each index in `choices`, the next element of that dataset.

    Args:
        datasets: To choose from.
        choices: A dataset or a sequence of indexes.
        stop_on_empty_dataset: End when the chosen dataset has run out. Otherwise that choice is passed over.

    >>> list(ap.choose_from_datasets([ap.from_items("ab"), ap.range(9)], [0, 1, 1, 0]))
    ['a', 0, 1, 'b']
    """
    from asyncpipe._ops.mixing.choose import Choose, as_choice
    from asyncpipe._sources.indexed import Items

    parts = _parts(datasets)
    stops = checks.flag("stop_on_empty_dataset", stop_on_empty_dataset)
    if not isinstance(choices, Dataset):
        if not isinstance(choices, Sized) or isinstance(choices, (str, Mapping, Set)):
            raise TypeError(f"choices must be a dataset or a sequence, not {type(choices).__name__}")
        choices = Dataset(Items([as_choice(choice, len(parts)) for choice in choices], name="choices"))
    return Dataset(Choose(parts, stops, choices._node, name="choose_from_datasets"))


def sample_from_datasets(
    datasets: Iterable[Dataset[T]],
    weights: Iterable[float] | None = None,
    *,
    seed: int | None = None,
    stop_on_empty_dataset: bool = False,
) -> Dataset[T]:
    """A mixture: each element is the next one of a dataset drawn at random.

    Args:
        datasets: To draw from. Each keeps its own order.
        weights: In any unit; equal by default. A dataset of weight 0 is not read. They may differ on resume.
        seed: Gives the same mixture on every machine and in every release. Without one, each pass draws its own.
        stop_on_empty_dataset: End when the drawn dataset has run out. Otherwise the others share its weight.

    >>> sorted(ap.sample_from_datasets([ap.range(3), ap.range(10, 12)], [3, 1], seed=0))
    [0, 1, 2, 10, 11]
    """
    from asyncpipe._ops.mixing.sample import Sample, checked_weights

    parts = _parts(datasets)
    stops = checks.flag("stop_on_empty_dataset", stop_on_empty_dataset)
    shares = [1.0] * len(parts) if weights is None else checked_weights(weights)
    if len(shares) != len(parts):
        raise ValueError(f"weights must have one number for each of the {len(parts)} datasets, not {len(shares)}")
    seeding = seeding_after(*parts, seed=checks.optional_integer("seed", seed))
    return Dataset(Sample(parts, stops, shares, seeding, name="sample_from_datasets"))


def from_partitions(
    fn: Opener[int, T],
    num_partitions: int,
    *,
    shard: tuple[int, int] | None = None,
    num_parallel_calls: Tunable = None,
    executor: ExecutorChoice = None,
) -> Dataset[T]:
    """A fixed number of pipelines, the *partitions*, dealt out among any number of processes, the *ranks*.

    A rank gets one element from each of its partitions in turn, passing over those that have ended. Use it for a feed
    that filters, mixes or packs, and must resume on another number of ranks: see `merge_states`.

    A partition's elements and random values depend on its number, and never on its rank. So each partition shuffles
    differently, with two exceptions that keep them from overlapping: a shuffle with `reshuffle_each_iteration=False`,
    and one before a `shard` or a `split`, as in `shuffle(seed=0).shard(num_partitions, i)`.

    Args:
        fn: Returns the whole pipeline of partition `i`.
        num_partitions: It is fixed for the job. Choose a multiple of every number of ranks that you may use.
        shard: `(num_shards, index)`. Only the partitions whose number modulo `num_shards` is `index` are opened.
        num_parallel_calls: How many partitions are read at once, or `AUTOTUNE`. The order stays the same.
        executor: Run each partition as a whole on `"thread"`, `"process"` or your executor, as for `interleave`.

    >>> list(ap.from_partitions(lambda i: ap.range(10 * i, 10 * i + i), 4, shard=(2, 1)))
    [10, 30, 31, 32]
    """
    from asyncpipe._ops.interleave.node import checked_settings
    from asyncpipe._ops.partitions import MAX_PARTITIONS, Partitions, cycle_length

    name = checks.stage_name(None, "from_partitions", checks.arity("fn", checks.function("fn", fn), "i"))
    num_partitions = checks.integer("num_partitions", num_partitions, 1)
    if num_partitions > MAX_PARTITIONS:
        raise ValueError(
            f"num_partitions must be at most {MAX_PARTITIONS:,}, not {num_partitions:,}; put several files in each"
        )
    own = ShardId(*checks.shard(shard) or (1, 0))
    slots = cycle_length(num_partitions, own)
    parallelism = checks.tunable("num_parallel_calls", num_parallel_calls, 1)
    if isinstance(parallelism, int):  # One program serves any number of ranks, so a rank may have fewer partitions.
        parallelism = min(parallelism, slots)
    settings = checked_settings(slots, 1, parallelism, False, None, None, executor=executor)
    return Dataset(Partitions(fn, num_partitions, own, settings, name=name))


def merge_states(states: Iterable[bytes]) -> bytes:
    """Join the states that all the ranks of a job have saved, in any order, into one for `open(state=...)` on each.

    It opens on any number of ranks, and with any batch size, if `from_partitions` or `shard` is followed only by one
    `batch` and by stages that give one element for each, such as `map`. For any other pipeline it gives each rank its
    own state back, on the same number of ranks. A missing, repeated or foreign state is a `CheckpointError`.

    >>> def letters(ranks, rank):
    ...     return ap.from_partitions(lambda i: ap.from_items(["abc", "xyz"][i]), 2, shard=(ranks, rank))
    >>> states = []
    >>> for rank in (0, 1):
    ...     with letters(2, rank).open() as it:
    ...         _ = next(it)
    ...         states.append(it.save())
    >>> list(letters(1, 0).open(state=ap.merge_states(states)))
    ['b', 'y', 'c', 'z']
    """
    from asyncpipe._runtime.merging import merge

    if isinstance(states, bytes | bytearray | str | Mapping) or not isinstance(states, Iterable):
        raise TypeError(f"states must be a list with each rank's state, not {type(states).__name__}")
    saved = list(states)
    if any(state is None for state in saved):
        raise CheckpointError("a state is missing: one of them is None")
    return merge([checks.data("each state", state) for state in saved])


def _parts(datasets: Any) -> tuple[Node, ...]:
    if isinstance(datasets, Dataset) or not isinstance(datasets, Iterable):
        raise TypeError(f"datasets must be a list of datasets, not {type(datasets).__name__}")
    if not (parts := tuple(nodes_of("datasets", datasets))):
        raise ValueError("datasets must not be empty")
    return parts
