"""`Batcher`: concurrent calls, gathered into batches for a model. A pipeline of one map makes the calls."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import inspect
import itertools
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Mapping, MutableSequence, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Generic, Self, overload

from asyncpipe import _checks as checks
from asyncpipe._checkpoint.marks import Mark, Unsaveable
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure
from asyncpipe._engine.node import Node
from asyncpipe._engine.session import Options
from asyncpipe._engine.stage import Stage
from asyncpipe._runtime.consumer import Consumer
from asyncpipe._runtime.iterators import RunIterator, shielded
from asyncpipe._util.tasks import Wakeup, is_async, start_task
from asyncpipe.constructors import from_iterable
from asyncpipe.dataset import Dataset, ExecutorChoice, Tunable
from asyncpipe.errors import PipelineError, WorkerError

if TYPE_CHECKING:  # With a default, a lambda needs no annotation.
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)
    U = TypeVar("U", default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T")
    U = TypeVar("U")

_Numbered = tuple[int, Any]  # A batch's number, with its elements or with what the function made of them.


class Batcher(Generic[T, U]):
    """Gathers concurrent calls into batches: `await batcher(x)` returns x's result from `fn(list)`.

    Enter it with `async with`, and call it on that loop. A failed call of `fn` is raised to the callers of that batch
    only, and a cancelled caller harms nobody. Leaving the block answers all who are waiting.

    Args:
        fn: A plain or async function that returns one result for each element, in order: a list or an array, or a
            dict, named tuple or dataclass of such columns, which gives each caller one of that kind.
        batch_size: The most elements in one call.
        timeout: The most seconds for which a caller waits for others. While `fn` is busy, the next batch keeps filling.
        num_parallel_calls: The most calls of `fn` at once, or `AUTOTUNE`.
        executor: As for `map`. By default a plain function runs on a thread.
        max_waiting: While so many callers are waiting for a place in a batch, another raises `asyncio.QueueFull`.

    >>> async def main():
    ...     async with ap.Batcher(lambda numbers: [f"{x} of {len(numbers)}" for x in numbers], 2) as batcher:
    ...         return await asyncio.gather(batcher(1), batcher(2), batcher(3))
    >>> asyncio.run(main())
    ['1 of 2', '2 of 2', '3 of 1']
    """

    @overload
    def __init__(
        self,
        fn: Callable[[list[T]], Sequence[U] | Awaitable[Sequence[U]]],
        batch_size: int,
        *,
        timeout: float = 0.005,
        num_parallel_calls: Tunable = 1,
        executor: ExecutorChoice = None,
        max_waiting: int = 10_000,
    ) -> None: ...
    @overload
    def __init__(
        self: Batcher[T, dict[Any, Any]],
        fn: Callable[[list[T]], Mapping[Any, Any] | Awaitable[Mapping[Any, Any]]],
        batch_size: int,
        *,
        timeout: float = 0.005,
        num_parallel_calls: Tunable = 1,
        executor: ExecutorChoice = None,
        max_waiting: int = 10_000,
    ) -> None: ...
    @overload
    def __init__(
        self: Batcher[T, Any],
        fn: Callable[[list[T]], object],
        batch_size: int,
        *,
        timeout: float = 0.005,
        num_parallel_calls: Tunable = 1,
        executor: ExecutorChoice = None,
        max_waiting: int = 10_000,
    ) -> None: ...
    def __init__(
        self,
        fn: Callable[[list[T]], Any],
        batch_size: int,
        *,
        timeout: float = 0.005,
        num_parallel_calls: Tunable = 1,
        executor: ExecutorChoice = None,
        max_waiting: int = 10_000,
    ) -> None:
        self._name = checks.stage_name(None, "Batcher", checks.arity("fn", fn, "elements"))
        self._fn = _numbered(fn)
        self._batch_size = checks.integer("batch_size", batch_size, 1)
        self._timeout = checks.seconds("timeout", timeout, zero=True)
        self._num_parallel_calls = checks.tunable("num_parallel_calls", num_parallel_calls, 1) or 1
        self._executor = executor
        self._max_waiting = checks.integer("max_waiting", max_waiting, 1)
        self._calls_of(from_iterable(()))  # So that a bad executor is refused now.
        self._callers: _Callers | None = None
        self._task: asyncio.Task[None] | None = None

    async def __call__(self, element: T, /) -> U:
        """The result for `element`."""
        callers = self._callers
        if callers is not None and callers.error is not None:
            raise PipelineError(f"{self._name} has stopped: {callers.error!r}") from callers.error
        if callers is None or callers.is_closing:
            raise PipelineError(f"{self._name} is not open; call it inside its `async with` block")
        if callers.loop is not asyncio.get_running_loop():
            raise PipelineError(f"{self._name} was entered on another event loop, and must be called on that")
        if len(callers.waiting) >= self._max_waiting:
            raise asyncio.QueueFull(f"{self._name} has its max_waiting={self._max_waiting} callers waiting")
        answer = callers.add(element)
        try:
            result: U = await answer
            return result
        except BaseException:
            callers.waiting.pop(answer, None)
            del answer  # A traceback holds this frame, and the future holds its error.
            raise

    async def __aenter__(self) -> Self:
        if self._callers is not None:
            raise PipelineError(f"{self._name} is open already")
        callers = _Callers(self._name, self._batch_size, self._timeout)
        runs = RunIterator(Consumer(self._calls_of(Dataset(_Batches(callers, name=self._name)))._node, None, None))
        self._task = start_task(callers.answer_from(runs), self._name)
        self._callers = callers
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        callers, task = self._callers, self._task
        assert callers is not None and task is not None
        callers.close()
        try:
            if kind is None or not issubclass(kind, asyncio.CancelledError):
                await callers.wait_for_answers()
        finally:
            with shielded():
                try:
                    await callers.wait_for_answers(Options.close_timeout)  # Any are left only after a cancellation.
                finally:
                    self._callers = self._task = None
                    callers.fail_all()
                    task.cancel()
                    await asyncio.wait([task])

    def _calls_of(self, batches: Dataset[_Numbered]) -> Dataset[Any]:
        """With no buffer and no long runs, a batch is formed only when its call can start, and fills until then."""
        calls = batches.map(
            self._fn, self._num_parallel_calls, sloppy=True, executor=self._executor, buffer_size=0, name=self._name
        )
        return calls.with_options(max_run_length=1)


def _numbered(fn: Callable[[Any], Any]) -> Callable[[_Numbered], Any]:
    """`fn` for a batch with its number. It is a closure, so that a worker process need not import asyncpipe."""

    def copied(result: Any) -> Any:
        """A model may reuse its output, and its next call may begin before the callers have seen their rows."""
        kind = type(result)
        if hasattr(kind, "__torch_function__"):
            return result.clone()
        if isinstance(result, Mapping):
            return {key: copied(column) for key, column in result.items()}
        if isinstance(result, tuple) and hasattr(kind, "_fields"):
            return tuple.__new__(kind, map(copied, result))
        if hasattr(kind, "__dataclass_fields__"):
            twin = copy.copy(result)
            for field in fields(result):
                object.__setattr__(twin, field.name, copied(getattr(result, field.name)))
            return twin
        return copy.copy(result) if isinstance(result, MutableSequence) or hasattr(kind, "__array__") else result

    async def finish(number: int, result: Awaitable[Any]) -> _Numbered:
        return number, copied(await result)

    def call(batch: _Numbered) -> Any:
        result = fn(batch[1])
        return finish(batch[0], result) if inspect.isawaitable(result) else (batch[0], copied(result))

    async def call_async(batch: _Numbered) -> _Numbered:
        return batch[0], copied(await fn(batch[1]))

    return call_async if is_async(fn) else call


class _Callers:
    """Those who wait for an open `Batcher`, on its loop. Each is a future, which gets an answer however this ends."""

    def __init__(self, name: str, batch_size: int, timeout: float) -> None:
        self.loop = asyncio.get_running_loop()
        self.is_closing = False
        self.error: BaseException | None = None  # What has ended the pipeline, if anything.
        # Those who are in no batch yet, each with its element and the time at which it has waited enough.
        self.waiting: OrderedDict[asyncio.Future[Any], tuple[Any, float]] = OrderedDict()
        self._name = name
        self._batch_size = batch_size
        self._timeout = timeout
        self._batches: dict[int, list[asyncio.Future[Any]]] = {}  # The others, by their batch's number.
        self._changed = Wakeup()

    def add(self, element: Any) -> asyncio.Future[Any]:
        answer = self.loop.create_future()
        self.waiting[answer] = element, self.loop.time() + self._timeout
        if len(self.waiting) in (1, self._batch_size):  # The first starts the clock, and the last fills the batch.
            self._changed.set()
        return answer

    def close(self) -> None:
        self.is_closing = True
        self._changed.set()

    async def next_batch(self, number: int) -> list[Any]:
        """The elements of the next batch, as soon as it is due, or none at the end."""
        return self._take_batch(number) if await self._wait_for_batch() else []

    async def answer_from(self, runs: RunIterator) -> None:
        try:
            async with contextlib.aclosing(runs):
                async for run in runs:
                    self._answer(run.elements.pop())
        except Exception as error:
            self.fail_all(error)
        finally:
            self.fail_all()

    async def wait_for_answers(self, timeout: float | None = None) -> None:
        """It does not wait for a batch whose callers have all gone."""
        if answers := self._unanswered():
            await asyncio.wait(answers, timeout=timeout)

    def fail_all(self, error: BaseException | None = None) -> None:
        self.is_closing = True
        self.error = self.error or error
        _fail(self._unanswered(), error or PipelineError(f"{self._name} was closed before it could answer"))

    def _unanswered(self) -> list[asyncio.Future[Any]]:
        return [answer for answer in itertools.chain(self.waiting, *self._batches.values()) if not answer.done()]

    def _take_batch(self, number: int) -> list[Any]:
        answers = self._batches[number] = []
        elements = []
        while self.waiting and len(answers) < self._batch_size:
            answer, (element, _) = self.waiting.popitem(last=False)
            if not answer.done():
                answers.append(answer)
                elements.append(element)
        return elements

    def _count_waiting(self) -> int:
        """A caller that was cancelled leaves only at its next turn, so this first drops those at the front."""
        while self.waiting and next(iter(self.waiting)).done():
            self.waiting.popitem(last=False)
        return len(self.waiting)

    async def _wait_for_batch(self) -> bool:
        """Wait until a batch is due, and say whether there is one. It then has at least one caller."""
        while self._count_waiting() < self._batch_size and not self.is_closing:
            if not self.waiting:
                await self._changed.wait()
                continue
            _, deadline = next(iter(self.waiting.values()))
            if deadline <= self.loop.time():
                break
            timer = self.loop.call_at(deadline, self._changed.set)
            try:
                await self._changed.wait()
            finally:
                timer.cancel()
        return bool(self.waiting)

    def _answer(self, outcome: _Numbered | Failure) -> None:
        from asyncpipe._ops.map.results import is_columns, single_results  # Operators are imported on first use.

        if isinstance(outcome, Failure):
            number, _ = outcome.argument
            _fail(self._batches.pop(number), _without_number(outcome.release()))
            return
        number, returned = outcome
        answers = self._batches.pop(number)
        try:
            if type(returned) is tuple and returned and is_columns(returned, len(answers)):
                raise TypeError("fn has returned a tuple that may be of columns or of results; return a list or a dict")
            results = single_results(returned, len(answers))
        except Exception as error:
            error.add_note(f"in {self._name}")
            _fail(answers, error)
            return
        for answer, result in zip(answers, results, strict=True):
            if not answer.done():
                answer.set_result(result)


@dataclass(eq=False, repr=False)
class _Batches(Node):
    """The immutable source of the callers' batches. Unlike `from_iterable`, it has no task to hand them over."""

    kind = "batcher"

    callers: _Callers

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _BatchesStage(context, self.callers)


class _BatchesStage(Stage):
    """Forms one numbered batch each time that it is read, and holds none."""

    gives_any_length = True

    def __init__(self, context: Context, callers: _Callers) -> None:
        super().__init__(context)
        self._callers = callers
        self._unsaveable = Unsaveable(f"{context.name} cannot be saved")
        context.declare_live()

    async def pull(self, n: int) -> list[_Numbered]:
        elements = await self._callers.next_batch(self.position)
        return [(self.position, elements)] if elements else []

    def mark(self) -> Mark:
        return Mark(self.position, self._unsaveable)


def _without_number(error: BaseException) -> BaseException:
    """A map names the type of what it cannot pickle. Here that is a `_Numbered`, which the user has never seen."""
    if type(error) is WorkerError:
        text = str(error).replace("the element, of type tuple,", "an element of the batch")
        error.args = (text.replace("the result, of type tuple,", "the result"),)
    return error


def _fail(answers: Iterable[asyncio.Future[Any]], error: BaseException) -> None:
    for answer in answers:
        if not answer.done():
            answer.set_exception(error)
