"""Getting a pass's iterator from the user's source.

Most sources make a new iterator for every pass. One that is itself an iterator has a single position, which all the
passes share, and is of one of two kinds:

- A *one-shot* iterator, such as a generator, is used up by the first pass.
- A *rewinding* iterator starts again whenever a loop over it begins: its `__iter__` resets it and returns it.

A later pass must get either all the elements or an error, and never silently just the rest.
"""

import asyncio
import enum
import inspect
import operator
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from asyncpipe._engine.context import Context
from asyncpipe._fingerprint import bytecode
from asyncpipe._fingerprint.resolve import is_iterator
from asyncpipe._sources.from_iterable.feeds import AsyncFeed, Feed, InlineFeed, OpenIterator, ThreadFeed
from asyncpipe._sources.from_iterable.snapshots import Checkpointer, SnapshotHistory, digest, is_stateful
from asyncpipe._util.threads import SerialThread
from asyncpipe.errors import PipelineError

_LOCK_POLL_SECONDS = 0.001
_BUILTIN_ITERABLES = (list, tuple, range, str, bytes, dict, set)


def is_iterable(value: Any) -> bool:
    """Whether a `for` or an `async for` loop takes `value`."""
    return any(hasattr(type(value), method) for method in ("__iter__", "__aiter__", "__getitem__"))


def refuse_queue(source: Any) -> None:
    """A queue's `get` would pass for a function that makes the iterable, and its first element for that iterable."""
    if is_iterable(source):
        return
    is_method = getattr(source, "__name__", None) in ("get", "get_nowait", "receive", "receive_nowait")
    owner = type(getattr(source, "__self__", None) if is_method else source)
    if hasattr(owner, "get_nowait") or hasattr(owner, "receive_nowait"):
        raise _takes_one_element("source")


def _takes_one_element(what: str) -> TypeError:
    return TypeError(
        f"{what} gives one element at a time, and no iterable; read a queue or an anyio stream with "
        "asyncpipe.from_queue, and anything else with an async generator that yields each element"
    )


def is_one_shot(value: Any) -> bool:
    """Whether reading `value` certainly uses it up."""
    return is_iterator(value) and not _may_rewind(value)


def _may_rewind(value: Any) -> bool:
    """Whether `value` is an iterator whose `__iter__` or `__aiter__` does more than return it."""
    begin = getattr(type(value), "__aiter__", None) or getattr(type(value), "__iter__", None)
    if not is_iterator(value) or not inspect.isfunction(begin):
        return False
    accesses = bytecode.accesses_of(begin.__code__)
    return bool(accesses.writes or accesses.calls or any(len(path) > 1 for path in accesses.reads))


class _Progress(enum.Enum):
    """How far the latest pass that got any element has read an iterator."""

    UNREAD = enum.auto()
    PARTLY_READ = enum.auto()
    READ_TO_END = enum.auto()


class EarlierPasses:
    """What the passes so far have done to a source that is itself an iterator. They use it from their own loops.

    An `__iter__` that does some work may rewind, or may only delegate to a stream, and its code does not show which.
    So a new pass is judged by how it begins. It holds no lock, because it is pickled with its node.
    """

    def __init__(self) -> None:
        self._claims_left = [True]  # Popping is atomic, so of two passes that begin together only one gets this.
        self._progress = _Progress.UNREAD
        self._first_digest = b""  # Of the latest pass's first element.

    def claim(self) -> bool:
        """For a one-shot iterator: whether this is the first pass to ask for it."""
        try:
            return self._claims_left.pop()
        except IndexError:
            return False

    @property
    def got_elements(self) -> bool:
        return self._progress is not _Progress.UNREAD

    def begin(self, first_element: Any, *, was_reset: bool) -> bool:
        """Whether a pass that begins with `first_element` is at the start.

        It is not if it follows an unfinished pass that began otherwise, unless `__iter__` has visibly reset something.
        """
        first_digest = digest(first_element)
        if self._progress is _Progress.PARTLY_READ and first_digest != self._first_digest and not was_reset:
            return False
        self._first_digest = first_digest
        self._progress = _Progress.PARTLY_READ
        return True

    def end(self) -> None:
        """A pass has reached the end."""
        if self._progress is _Progress.PARTLY_READ:
            self._progress = _Progress.READ_TO_END


class Opener:
    """Opens the source for one stage, at the snapshot that the stage was restored from, if any.

    Its public methods are called on the loop. The source is opened where its feed reads it, which may be a thread.
    """

    def __init__(
        self,
        context: Context,
        source: Any,
        earlier_passes: EarlierPasses,
        checkpointer: Checkpointer,
        *,
        owned: bool,
        get_iterator: Callable[[Any], Any],
    ) -> None:
        """`owned` says that the iterator is made for this pass, so that no other pass can have read it."""
        self._get_iterator = get_iterator
        self._context = context
        self._source = source
        self._earlier_passes = earlier_passes
        self._checkpointer = checkpointer
        self._owned = owned
        self._lease: _Lease | None = None  # If the iterator may rewind.
        is_generator_function = inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source)
        if is_generator_function or is_one_shot(source) or isinstance(source, _BUILTIN_ITERABLES):
            # Opening these brings no other object that could be stateful, so a save can be refused even before that.
            checkpointer.track(source)

    def claim(self) -> None:
        """Raise if the source is a one-shot iterator that another pass has had. A snapshot would put it back."""
        if is_one_shot(self._source) and self._checkpointer.restored is None and not self._earlier_passes.claim():
            raise self._used_up()

    async def open_feed(self, executor: str | None, thread: SerialThread | None) -> Feed:
        """An error of the source may be raised here, or may come from the feed's first `take`."""
        if executor == "thread":
            return ThreadFeed(self._context, lambda: self._open_sync(self._make_iterable()), thread)
        iterable = self._make_iterable()
        if not is_iterable(iterable) and inspect.isawaitable(iterable):
            if inspect.iscoroutine(iterable) and iterable.cr_code is asyncio.Queue.get.__code__:
                iterable.close()
                raise _takes_one_element(f"{self._context.name}: Queue.get")
            iterable = await iterable
            if isinstance(iterable, str | bytes):
                self._context.warn(
                    f"{self._context.name} reads the {type(iterable).__name__} that its function returned piece by "
                    "piece; if that is a message, write an async generator that yields each message",
                    "message",
                )
        if hasattr(type(iterable), "__aiter__"):
            return AsyncFeed(self._context, partial(self._open_async, iterable))
        return InlineFeed(self._context, self._open_sync(iterable))

    def check_elements(self, position: int, elements: list[Any]) -> None:
        """The feed has given `elements`, from `position` on. Raise if they show that the iterator has not rewound."""
        if self._lease is None or self._owned or not self._is_first_read(position):
            return
        if not self._earlier_passes.begin(elements[0], was_reset=self._lease.was_reset):
            raise self._used_up()

    def check_end(self, position: int) -> None:
        """The feed has ended at `position`. Raise if that shows that the iterator has not rewound."""
        if self._lease is None or self._owned:
            return
        if self._is_first_read(position) and self._earlier_passes.got_elements:
            raise self._used_up()
        self._earlier_passes.end()

    def _is_first_read(self, position: int) -> bool:
        return position == 0 and self._checkpointer.restored is None

    def _used_up(self) -> PipelineError:
        return PipelineError(
            f"{self._context.name}: this iterator was used up by an earlier pass; to read it more than once, "
            "pass from_iterable a function that makes it, or cache() it"
        )

    # The rest runs where the feed reads.

    def _make_iterable(self) -> Any:
        return self._source if is_iterable(self._source) else self._source()

    def _open_sync(self, iterable: Any) -> OpenIterator:
        if not is_iterable(iterable):
            raise TypeError(f"{self._context.name}: the function returned {type(iterable).__name__}, not an iterable")
        if not _may_rewind(iterable):
            return self._wrap(self._begin(self._get_iterator, iterable))
        self._lease = _Lease(iterable, self._context.name)
        return self._wrap(self._lease.call(partial(self._begin, self._get_iterator), iterable))

    async def _open_async(self, iterable: Any) -> OpenIterator:
        if not _may_rewind(iterable):
            return self._wrap(self._begin(aiter, iterable))

        async def begin(iterable: Any) -> Any:
            return self._begin(aiter, iterable)

        self._lease = _Lease(iterable, self._context.name)
        return self._wrap(await self._lease.call_async(begin, iterable))

    def _begin(self, get_iterator: Callable[[Any], Any], iterable: Any) -> Any:
        """Call `get_iterator`, which is `iter` or `aiter`, and load the snapshot into the iterable or its iterator."""
        checkpointer = self._checkpointer
        if self._lease is not None:
            get_iterator = partial(self._lease.rewind, get_iterator)
        if not is_stateful(iterable):
            iterator = get_iterator(iterable)
            checkpointer.load_into(iterator)
            return iterator
        checkpointer.load_into(iterable)
        if checkpointer.restored is None or self._lease is None:
            return get_iterator(iterable)
        # An `__iter__` may go on from the state that was loaded, or may rewind it. In that case, load it again.
        loaded = digest(iterable.state_dict())
        iterator = get_iterator(iterable)
        if digest(iterable.state_dict()) not in (loaded, digest(checkpointer.restored.value)):
            checkpointer.load_into(iterable)
        return iterator

    def _wrap(self, iterator: Any) -> OpenIterator:
        history = self._checkpointer.history
        if self._lease is None and not history.is_tracking:
            return OpenIterator(iterator, owned=self._owned)
        return _WatchedIterator(iterator, history, self._lease, owned=self._owned)


class _WatchedIterator(OpenIterator):
    """An iterator that is stateful or may rewind. It is used wherever its feed reads it.

    It takes each step under the pass's lease, if there is one, and tells the history, which may take a snapshot.
    """

    def __init__(self, iterator: Any, history: SnapshotHistory, lease: "_Lease | None", *, owned: bool) -> None:
        super().__init__(iterator, owned=owned)
        self._history = history
        self._lease = lease

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        iterator = self._iterator
        element = next(iterator) if self._lease is None else self._lease.call(next, iterator)
        self._history.after_element()
        return element

    async def next_async(self) -> Any:
        iterator = self._iterator
        element = await (anext(iterator) if self._lease is None else self._lease.call_async(anext, iterator))
        self._history.after_element()
        return element

    def between_runs(self) -> None:
        self._history.between_runs()


class _SharedPosition:
    """The lock of one rewinding iterator, and which pass may read it. Any thread may use it."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator  # Kept alive, so that no other object gets its id while this is in `_positions`.
        self.lock = threading.Lock()  # Held while the iterator's code runs.
        self.holder = object()

    def take_over(self) -> object:
        """Make a new token the `holder`, and return it."""
        token = object()
        self.holder = token
        return token


# By the iterator's id, since an iterator need not be hashable, and several nodes may have the same one.
_positions: weakref.WeakValueDictionary[int, _SharedPosition] = weakref.WeakValueDictionary()


class _Lease:
    """One pass's right to read a rewinding iterator. It is used wherever the pass's feed reads.

    The iterator has one position, so only the pass that began last may read it. An earlier one may still be reading
    ahead: it finishes its step before the rewind, and gets an error if it reads again.
    """

    def __init__(self, iterator: Any, stage_name: str) -> None:
        self._shared = _positions.setdefault(id(iterator), _SharedPosition(iterator))
        self._token = self._shared.take_over()
        self._stage_name = stage_name
        self.was_reset = False  # Whether `rewind` has seen an attribute of the iterator change.

    def call(self, step: Callable[[Any], Any], iterator: Any) -> Any:
        """Call `step(iterator)` under the lock, unless a later pass has taken over."""
        with self._shared.lock:
            self._check_held()
            return step(iterator)

    async def call_async(self, step: Callable[[Any], Awaitable[Any]], iterator: Any) -> Any:
        # The other pass may run on another loop, so an asyncio lock would not do, or on this one, so we must not block.
        while not self._shared.lock.acquire(blocking=False):
            await asyncio.sleep(_LOCK_POLL_SECONDS)
        try:
            self._check_held()
            return await step(iterator)
        finally:
            self._shared.lock.release()

    def rewind(self, get_iterator: Callable[[Any], Any], iterator: Any) -> Any:
        """Call `get_iterator`, which is `iter` or `aiter`. This must happen inside `call` or `call_async`."""
        before = _attribute_values(iterator)
        begun = get_iterator(iterator)
        after = _attribute_values(iterator)
        self.was_reset = len(before) != len(after) or not all(map(operator.is_, before, after))
        return begun

    def _check_held(self) -> None:
        if self._shared.holder is not self._token:
            raise PipelineError(
                f"{self._stage_name}: another pass has rewound this iterator; to read it twice at once, "
                "pass a function that makes a new one each time"
            )


def _attribute_values(value: Any) -> list[Any]:
    state: Any = object.__getstate__(value)  # A dict or None, or a pair of those if the object has slots.
    parts = state if type(state) is tuple else [state]
    return [attribute for part in parts if part for attribute in part.values()]
