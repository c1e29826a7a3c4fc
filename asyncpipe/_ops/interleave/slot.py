"""One input of an interleave: the `Slot` that holds it, and the `Opener` that gets it from the user's function."""

import asyncio
import contextvars
import enum
import functools
import inspect
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from asyncpipe._checkpoint.marks import Mark, RestoreFailed, state_mismatch
from asyncpipe._checkpoint.replay_log import InnerMarkLog, LogUsage
from asyncpipe._checkpoint.schemas import SIGNED_MARK, Either, count
from asyncpipe._checkpoint.signature import Signature, SignedMark, check_state
from asyncpipe._elements.columns import ColumnRun
from asyncpipe._engine.calls import discard, note_missing_loop
from asyncpipe._engine.context import Access, Context, Environment
from asyncpipe._engine.draining import Drained
from asyncpipe._engine.failure_log import earlier_failure
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.node import DatasetBase, Node
from asyncpipe._engine.port import ColumnPort
from asyncpipe._engine.runs import AnyRun, cut, join
from asyncpipe._engine.speculation import AheadInput, Speculator
from asyncpipe._engine.stage_group import INNER
from asyncpipe._ops.interleave.lost import Losable, loss_position
from asyncpipe._sources.from_iterable.opening import is_iterable
from asyncpipe._sources.from_iterable.stage import Returned
from asyncpipe._util import threads
from asyncpipe._util.tasks import is_async
from asyncpipe.errors import CheckpointError

# What a mark holds of a slot, which is part of the state format: None before the input's first turn, `SAVED_FAILURE`
# for an input of one error, the position and the length for a list, and the signature and the mark for a dataset.
SAVED_FAILURE = "failed"
SLOT_SCHEMA = Either(None, SAVED_FAILURE, (count, count), SIGNED_MARK)

Input = list[Any] | ColumnRun | Node | Failure  # The forms in which a slot holds what the function returned.

_LONGEST_LISTED_RANGE = 4096
_QUICK_CALL_SECONDS = 0.005
_SIZE_SAMPLE = 32
_LONGEST_PATH = 200  # In an error's note.
_BLOCKING_REMEDY = "give num_parallel_calls= to interleave or from_partitions, or make the function async"

_loaded_readers: set[str] = set()  # Those that have imported what they need, and so no longer block when called.


def _own_reader(fn: Any) -> str | None:
    """The name of `fn`, if it is a reader of ours such as `read_text`, which only builds a dataset."""
    inner = fn.func if type(fn) is functools.partial else fn
    return inner.__name__ if inspect.isfunction(inner) and inner.__module__ == "asyncpipe.readers" else None


def is_saved_dataset(saved: Any) -> bool:
    """Whether what a mark holds of a slot is a signature and a mark. A signature is the only list among the shapes."""
    return saved is not None and isinstance(saved[0], list)


def as_input(result: Any, argument: Any, stage: str, *, use_threads: bool) -> Input:
    """What the function returned for `argument`, as an `Input`. `use_threads` is as in `InputPlan`."""
    if type(result) is list or type(result) is Failure or type(result) is ColumnRun:
        return result
    if type(result) is tuple or (type(result) is range and not result[_LONGEST_LISTED_RANGE:]):
        return list(result)
    if isinstance(result, DatasetBase):
        return result._node
    if is_iterable(result):
        may_block = not hasattr(type(result), "__aiter__") and type(result) is not range
        return Returned(result, True, "thread" if use_threads and may_block else None, name=stage)
    error = TypeError(f"{stage}: fn must return a dataset or an iterable, not {type(result).__name__}")
    return Failure(error, argument)


def _local_path(argument: Any) -> str | None:
    """The outer element for an error's note, if it looks like a path. A URL is left out, since it may hold a secret."""
    if not isinstance(argument, (str, os.PathLike)) or "://" in str(argument):
        return None
    return str(argument)[:_LONGEST_PATH]


class InputPlan(NamedTuple):
    """How one interleave opens its inputs. It is immutable."""

    env: Environment
    salt: tuple[int, ...]  # With an input's position, this sets its random values apart from all others.
    access: Access
    use_threads: bool  # Whether plain functions and plain iterables, which may block, run on threads.
    # For `from_partitions`, by position: the partition's number, and the seed that stands in for the pass's.
    numbers: Sequence[int] | None = None
    seeds: Sequence[int] | None = None

    def env_at(self, position: int) -> Environment:
        """The environment of the input that the outer element at `position` gives."""
        if self.numbers is None:
            return self.env._replace(scope=self.env.scope.inner(position, *self.salt))
        seed = self.env.seed if self.seeds is None else self.seeds[position]
        return self.env._replace(scope=self.env.scope.partition(self.numbers[position]), seed=seed)


class Opener:
    """Calls the user's function and opens the datasets that it returns, for all the slots of one stage.

    It is used on the loop. The function runs there too if the interleave is sequential or the function is async, and
    otherwise on a thread. A call that raises gives a `Failure`.
    """

    executor_name: str | None = None  # For the statistics.
    logs_lists = False  # Whether the log of inner marks also has the inputs that are lists.

    def __init__(self, context: Context, fn: Callable[[Any], Any], inner_marks: InnerMarkLog, plan: InputPlan) -> None:
        self.context = context
        self.inner_marks = inner_marks
        self._never_blocks = _own_reader(fn) in _loaded_readers
        self.calls_inline = not plan.use_threads or is_async(fn) or self._never_blocks
        self.calls_wait = is_async(fn)  # Whether opening an input is known to take time off the loop.
        self._fn = fn
        self._plan = plan
        self._call_lock = asyncio.Lock()
        self._calls_are_quick = True
        self._has_seen_input = False
        self._has_seen_lazy_input = False
        # Inputs are opened ahead of their first turns, and so not in the log's order.
        self._saved_starts = {entry.key: entry.start for entry in inner_marks.cursor}

    def saved_start(self, position: int) -> Any:
        """In a replay, what the state's log holds of the input at `position`, if anything."""
        return self._saved_starts.pop(position, None)

    @property
    def inputs_may_be_lazy(self) -> bool:
        """Whether skipping within the inputs may spare calls, going by those seen so far. See `Stage.lazy`."""
        return self._has_seen_lazy_input or not self._has_seen_input

    def call_inline(self, argument: Any) -> Any:
        """If it `calls_inline`: an `Input`, or else an awaitable for `finish_call`."""
        context = self.context
        started = context.session.stopwatch()
        try:
            result = self._fn(argument)
        except BaseException as error:
            result = context.as_failure(error, argument)
        if not self._never_blocks:  # Or a collection of garbage would be blamed on it.
            context.warn_if_blocking(started, _BLOCKING_REMEDY)
        if type(result) is list:  # The usual result in a `flat_map`, where each further call would show.
            self._has_seen_input = True
            return result
        return result if hasattr(type(result), "__await__") else self._as_input(result, argument)

    async def call(self, position: int, argument: Any, saved: Any) -> Input:
        """Call the function off the loop, for the slot at `position`, of which a state holds `saved`."""
        return await self.finish_call(self._call_on_thread(argument), argument)

    async def finish_call(self, call: Awaitable[Any], argument: Any) -> Input:
        try:
            result = await call
        except BaseException as error:
            result = self.context.as_failure(error, argument)
        if self.context.closed:  # The function swallowed its cancellation.
            raise asyncio.CancelledError
        return self._as_input(result, argument)

    def prepare(self, node: Node, signature: Signature, mark: Mark | None) -> Node:
        """The node to open for `node`. Raises a `CheckpointError` if it cannot be opened at a saved `mark`."""
        if mark is not None:
            if loss_position(signature) is not None:
                node = Losable(node, signature, name=self.context.name)
            check_state(signature, mark, node)
        return node

    def open_dataset(self, position: int, node: Node, mark: Mark | None, usage: LogUsage) -> ColumnPort:
        plan = self._plan
        port = ColumnPort(
            self.context, node, mark, INNER, access=plan.access, env=plan.env_at(position), log_usage=usage
        )
        self._has_seen_input = True
        self._has_seen_lazy_input = self._has_seen_lazy_input or port.stage.lazy
        return port

    def close(self) -> None:
        """Let go of any workers. Like `Stage.close`, it must not block or need a loop."""

    def _as_input(self, result: Any, argument: Any) -> Input:
        inner = as_input(result, argument, self.context.name, use_threads=self._plan.use_threads)
        if isinstance(inner, (list, ColumnRun)):
            self._has_seen_input = True
        return inner

    async def _call_on_thread(self, argument: Any) -> Any:
        def call() -> Any:
            try:
                return self._fn(argument)
            except BaseException as error:
                note_missing_loop(error)
                return Failure(error, argument)

        future = None
        try:
            # Most functions only build a dataset. For as long as the calls are that quick, each waits for the one
            # before, so that the inputs start in their order.
            async with self._call_lock:
                future = threads.submit(contextvars.copy_context().run, call)
                self.context.wait_at_close(future)
                if self._calls_are_quick:
                    self._calls_are_quick = await threads.soon(future, _QUICK_CALL_SECONDS)
            await threads.finished(future)
        except asyncio.CancelledError:
            if future is not None:
                future.add_done_callback(lambda done: discard(done.result()))
            raise
        result = future.result()
        if isinstance(result, DatasetBase) and (reader := _own_reader(self._fn)):
            _loaded_readers.add(reader)
        is_awaitable = hasattr(type(result), "__await__")
        if is_awaitable or (hasattr(type(result), "__aiter__") and not isinstance(result, DatasetBase)):
            self.calls_inline = True  # The function has turned out to be async.
        return await result if is_awaitable else result


class SlotState(enum.Enum):
    """How far a slot has got. Its queue may still hold elements in any of the last four states."""

    UNOPENED = enum.auto()  # The function has not been called.
    OPENING = enum.auto()  # It has been called, and its result is not there yet.
    OPEN = enum.auto()  # It returned a dataset, which may have more to give.
    ENDED = enum.auto()  # It returned a list, or its dataset has been read to the end.
    FAILED = enum.auto()  # The input is one error: that of the outer element, the call, or the dataset's start.
    BROKEN = enum.auto()  # The input raised an exception that ends the pass, once the queue is empty.


ENDED_STATES = SlotState.ENDED, SlotState.FAILED, SlotState.BROKEN


class Slot:
    """One input, from its outer element to its last inner one, with a queue of what has been read and not yet taken.

    A filler calls `fill`, and the cycle calls `take`. Both run on the loop, and `take` may be called while a `fill` is
    waiting, but only one `fill` may be under way. Nobody but the slot changes its fields.
    """

    # The defaults are on the class because a `flat_map` makes a slot for every outer element.
    state = SlotState.UNOPENED
    outer_mark: Mark | None = None  # The outer input's mark at its element, once it is in the cycle.
    has_had_turn = False  # Until then it has not affected the order, so a restore may open it afresh.
    _has_left = False
    _head = 0  # The index in the queue of the next element to be taken.
    _saved: Any = None  # What a state holds of it, as in `SLOT_SCHEMA`.
    _log_entry: tuple[Any, LogUsage] | None = None  # Goes into the log of inner marks at its first turn.
    _pending_call: Awaitable[Any] | None = None
    _node: Node | None = None
    _dataset: AheadInput[AnyRun] | None = None
    _speculator: Speculator | None = None
    _error: Exception | None = None

    def __init__(self, opener: Opener, position: int, argument: Any) -> None:
        self.position = position  # Of its element in the outer input.
        self._opener = opener
        self._argument = argument
        self._queue: AnyRun = []  # This may be the user's own list, which is never changed.

    @property
    def ended(self) -> bool:
        """Whether nothing more will come into the queue."""
        return self.state in ENDED_STATES

    @property
    def available(self) -> int:
        return len(self._queue) - self._head

    @property
    def ready(self) -> bool:
        """Whether its turn would need no waiting."""
        return len(self._queue) > self._head or (self.state in ENDED_STATES and not self.is_drained)

    @property
    def is_drained(self) -> bool:
        """Whether a drain has stopped its input, and it has given all that it had."""
        return type(self._error) is Drained and not self.available

    # For the cycle.

    def enter_cycle(self, outer_mark: Mark) -> None:
        self.outer_mark = outer_mark
        # The error of a failed outer element must be ready at once, so that no other input overtakes it.
        if type(self._argument) is Failure and self.state is SlotState.UNOPENED:
            self.open_now()

    def restore(self, outer_mark: Mark | None, saved: Any) -> None:
        """Put it back in the cycle as `snapshot` left it. The function is called only when its elements are needed."""
        self.outer_mark = outer_mark
        self._saved = saved
        self.has_had_turn = saved is not None
        if saved == SAVED_FAILURE:
            self.state = SlotState.FAILED

    def open_now(self) -> None:
        """It is unopened. Open it, as far as that needs no waiting."""
        opener = self._opener
        has_failed = type(self._argument) is Failure
        if not (has_failed or opener.calls_inline) or self._fails_as_saved():
            return
        result = self._argument if has_failed else opener.call_inline(self._argument)
        if hasattr(type(result), "__await__"):
            self._pending_call = result
            self.state = SlotState.OPENING
        else:
            self._hold(result)

    def take(self, n: int) -> AnyRun:
        """Up to `n` elements from the queue, as a run."""
        queue = self._queue
        head = self._head
        run = queue[head : head + n]
        if run:
            self._head = head + len(run)
            if not self.has_had_turn:
                self._begin_first_turn()
        return cut(queue, head, head + n) if type(queue) is RunWithFailures else run

    def compact(self) -> None:
        """Free the elements that were taken, if they are half of the queue. Freeing fewer would copy too often."""
        if self._dataset is not None and 2 * self._head >= len(self._queue):
            self._drop_taken()

    def leave_cycle(self) -> None:
        """Its turn has come, and it has ended and is empty. If it is broken, this raises."""
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # The traceback holds this slot.
        self._has_left = True
        if not self.has_had_turn:
            self._begin_first_turn()

    def snapshot(self) -> Any:
        """Where it stands, as in `SLOT_SCHEMA`."""
        if not self.has_had_turn:
            return None
        if self._dataset is not None:
            assert self._node is not None
            return SignedMark(self._node, self._dataset.at(self._next_position()))
        if self.state is SlotState.ENDED:
            return self._head, len(self._queue)
        return SAVED_FAILURE if self.state is SlotState.FAILED else self._saved

    # For the fillers.

    async def fill(self, n: int, *, skipping: bool = False) -> int:
        """Open it if need be, read up to `n` elements from its dataset into the queue, and say how many.

        With `skipping`, the queue may get None in place of each element. An exception breaks the slot, so that it is
        raised in the slot's turn.
        """
        try:
            if self.state is not SlotState.OPEN:
                await (self._open() if self._speculator is None else self._open_ahead(self._speculator))
            if self.state is SlotState.OPEN:
                return await self._read(n, skipping)
        except Exception as error:
            self._error = error
            self.state = SlotState.BROKEN
        return 0

    def speculate(self) -> None:
        """From now on it is filled ahead of a replay, which must call `need` and `note_taken`."""
        self._speculator = Speculator(self._opener.context, self._next_position(), self.position)
        if self._dataset is not None:
            self._dataset.speculator = self._speculator

    def need(self, count: int) -> None:
        """The replay is waiting for it, and will take `count` elements."""
        if self._speculator is not None:
            self._speculator.need(self._next_position() + count)

    def note_taken(self) -> None:
        """The replay has taken some elements, or has met the end."""
        if self._speculator is None:
            return
        self._speculator.use(self._next_position())
        if self._has_left:
            self._speculator.finish()

    def newest(self) -> AnyRun:
        """The last few elements that came in, by which to judge their size."""
        return self._queue[-_SIZE_SAMPLE:]

    def close(self) -> None:
        """Let go of its elements. Its dataset closes with the stage."""
        discard(self._pending_call)
        self._queue = []
        self._argument = None

    # Opening.

    async def _open(self) -> None:
        if self.state is SlotState.UNOPENED:
            self.open_now()
        if (call := self._pending_call) is not None:
            self._pending_call = None
            self._hold(await self._opener.finish_call(call, self._argument))
        elif self.state is SlotState.UNOPENED and not self._fails_as_saved():
            self.state = SlotState.OPENING
            self._hold(await self._opener.call(self.position, self._argument, self._saved))

    async def _open_ahead(self, speculator: Speculator) -> None:
        start = self._next_position()
        await speculator.allow(start, 1)
        with speculator.reading(start, 1) as is_speculative:
            await self._open()
        if is_speculative and self._saved == SAVED_FAILURE:
            speculator.doubt(start + 1)

    def _next_position(self) -> int:
        """The position in the input of the next element to be taken."""
        if self._dataset is not None:
            return self._dataset.position - self.available
        if is_saved_dataset(self._saved) and isinstance(mark := self._saved[1], Mark):
            return mark.position
        return self._head

    def _fails_as_saved(self) -> bool:
        """In a replay, look the input up in the log. If it had failed, fail it again without a call, and say so."""
        if self._saved is None:
            if not self._opener.context.replaying:
                return False
            self._saved = self._opener.saved_start(self.position)
            if is_saved_dataset(self._saved) and self._next_position():
                raise state_mismatch(self._opener.context.name, f"its input {self.position} begins past its start")
            if self._saved is not None:
                self._log_entry = self._saved, LogUsage(True)
        if self._saved != SAVED_FAILURE:
            return False
        self._hold_failure(earlier_failure())
        return True

    def _hold(self, inner: Input) -> None:
        if isinstance(inner, (list, ColumnRun)):
            if self._saved is not None:
                self._resume_list(len(inner))
            elif self._opener.logs_lists:
                self._log_entry = (0, len(inner)), LogUsage()
            self._queue = inner
            self._argument = None
            self.state = SlotState.ENDED
        elif isinstance(inner, Failure):
            self._hold_failure(inner)
        else:
            self._hold_dataset(inner)

    def _resume_list(self, length: int) -> None:
        head, saved_length = self._saved
        if saved_length != length:
            raise self._other_input()
        self._head = head

    def _hold_dataset(self, node: Node) -> None:
        signature, mark = self._saved or ([], None)
        if not isinstance(signature, list):
            raise self._other_input()
        usage = LogUsage()
        node = self._opener.prepare(node, signature, mark)
        port = self._opener.open_dataset(self.position, node, mark, usage)
        port.context.awaits_turn = not self.has_had_turn
        self._node = node
        self._dataset = AheadInput(port, self._speculator)
        self.state = SlotState.OPEN
        if mark is None:
            self._log_entry = SignedMark(node, port.mark()), usage

    def _hold_failure(self, failure: Failure) -> None:
        context = self._opener.context
        if not failure.location:
            failure.location = context.location(self.position, _local_path(self._argument))
        if self._saved != SAVED_FAILURE:
            if context.replaying or self._saved is not None:  # It opened before the save, so positions would shift.
                raise RestoreFailed(failure.release())
            self._log_entry = SAVED_FAILURE, LogUsage(True)
        failure.uncertain = True
        self._queue = RunWithFailures([failure])
        self._argument = None
        self._dataset = None
        self.state = SlotState.FAILED

    def _other_input(self) -> CheckpointError:
        difference = f"the function now returns something else for element {self.position}"
        return state_mismatch(self._opener.context.name, difference)

    def _begin_first_turn(self) -> None:
        self.has_had_turn = True
        if self._dataset is not None:
            self._dataset.port.context.awaits_turn = False
        if self._log_entry is not None:
            inner_marks = self._opener.inner_marks
            if inner_marks.saved_start(self.position) is None:  # Otherwise the log has its entry already.
                inner_marks.add_start(self.position, *self._log_entry)
            self._log_entry = None

    # Reading.

    async def _read(self, n: int, skipping: bool) -> int:
        dataset = self._dataset
        assert dataset is not None
        stage = self._opener.context.name
        run: AnyRun
        try:
            run = [None] * await dataset.skip(n) if skipping and dataset.port.stage.lazy else await dataset.pull(n)
        except (CheckpointError, RestoreFailed, Drained):
            raise
        except Exception as error:
            if self.has_had_turn or dataset.position:
                raise
            # The dataset could not even start, as when no file matches. That counts as a failed call.
            self._hold_failure(Failure(error, self._argument).truncates(f"an input of {stage}"))
            await dataset.port.aclose()
            return 0
        if not run:
            await dataset.port.aclose()
            self._argument = None
            self.state = SlotState.ENDED
            return 0
        if type(run) is RunWithFailures:
            for element in run:
                if type(element) is Failure:
                    element.opener = stage
        self._drop_taken()
        self._queue = join(self._queue, run)
        return len(run)

    def _drop_taken(self) -> None:
        if self._head:
            self._queue = cut(self._queue, self._head) or []
            self._head = 0
