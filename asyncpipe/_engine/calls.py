"""Calls a user's function, plain or async, on the pipeline's loop, one element after another."""

import asyncio
import contextvars
import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Sequence
from functools import partial
from time import perf_counter
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures, as_run, same_run_type
from asyncpipe._engine.pacing import SLICE, CallTimer
from asyncpipe._engine.port import Port
from asyncpipe._util.tasks import Wakeup, is_async

INLINE_REMEDY = "do the slow part in a map with num_parallel_calls= or executor=, or make the function async"
_NO_LOOP_TEXTS = "no current event loop", "no running event loop"
_NO_LOOP_REMEDY = (
    "a plain function is called off the event loop here, so it cannot use asyncio.gather, create_task or shield; "
    "make it an `async def` that awaits them"
)


class WithVariables:
    """A user's awaitable that first sets context variables in the task that awaits it. It is used once, on the loop."""

    def __init__(self, awaitable: Awaitable[Any], variables: contextvars.Context) -> None:
        self.awaitable = awaitable
        self._variables = variables

    def __await__(self) -> Generator[Any, Any, Any]:
        for variable, value in self._variables.items():
            variable.set(value)
        return self.awaitable.__await__()


def discard(awaitable: Any) -> None:
    """Drop an awaitable that will never be awaited, without Python's warning."""
    if isinstance(awaitable, WithVariables):
        awaitable = awaitable.awaitable
    if inspect.iscoroutine(awaitable):
        awaitable.close()


def note_missing_loop(error: BaseException | None) -> None:
    """For the error of a plain function that was called off the loop. If it looked for one, say what to write."""
    if type(error) is RuntimeError and any(text in str(error) for text in _NO_LOOP_TEXTS):
        error.add_note(_NO_LOOP_REMEDY)


def input_location(context: Context, port: Port, position: int, depth: int = 0) -> str:
    """The note for a failure on the input at `position`, which has come through `depth` moved selections."""
    return context.location(port.stage.origins([position], depth)[0], port.stage.locate(position))


class Producer:
    """Runs a user's async code on demand, in a task of its own on the pipeline's loop.

    One task drives the code from start to close, as the timeouts and task groups in it need. The separate task also
    lets a run be cut short when a step suspends: the reader takes what is ready, and the task pauses after that step.

    `work` awaits `demanded`, takes a step and calls `put`, again and again. The reader calls `take`.
    """

    def __init__(self, context: Context, work: Callable[[], Awaitable[None]]) -> None:
        self._context = context
        self._work = [work]  # It refers to its owner, so it is not kept once it has begun.
        self._task: asyncio.Task[None] | None = None
        self._is_stepping = False
        self._was_interrupted = False
        self._ready: list[Any] = []
        self._wanted = 0
        self._deadline = 0.0
        self._ended = False
        self._demand = Wakeup()
        self._supply = Wakeup()

    async def take(self, n: int) -> list[Any]:
        """From 1 to `n` results, or none once `work` has returned."""
        if not self._ready and not self._ended:
            self._wanted = 1 if self._context.env.stepwise else n
            self._deadline = 0.0
            self._demand.set()
            if self._task is None and self._work:
                self._task = self._context.spawn(self._run())
            await asyncio.sleep(0)  # The task now runs until it suspends.
            self._wanted = 0 if self._ready else 1
            while not self._ready and not self._ended:
                await self._supply.wait()
                self._context.note_resumed()
        run = self._ready[:n]
        self._ready = self._ready[n:]
        return run

    async def demanded(self) -> None:
        """Wait until another result is wanted."""
        while self._wanted <= 0 or self._context.closed:
            if self._context.closed:  # The user's code swallowed the cancellation.
                raise asyncio.CancelledError
            self._is_stepping = False
            await self._demand.wait()
        self._is_stepping = True
        self._deadline = perf_counter() + SLICE

    def put(self, result: Any) -> bool:
        """Hand over a result, and say whether to go straight on to the next."""
        if not self._ready:
            self._supply.set()
            # Before Python 3.13, a `TaskGroup` that has failed leaves its task looking cancelled.
            if self._task is not None and self._task.cancelling() and not self._context.closed:
                self._task.uncancel()
        self._ready.append(result)
        self._wanted = self._wanted - 1 if perf_counter() < self._deadline else 0
        return self._wanted > 0 and not self._context.closed

    def put_last(self, result: Any) -> None:
        """Hand over a result, after which there is nothing to do until the next `take`."""
        self.put(result)
        self._wanted = 0

    @property
    def is_busy(self) -> bool:
        """Whether it has a result that has not been taken, or a step under way."""
        return bool(self._ready) or self._is_stepping

    def interrupt(self) -> bool:
        """Cancel the step that is under way, and say if there was one. `take` then gives what is ready, and ends."""
        if not self._is_stepping or self._task is None:
            return False
        self._was_interrupted = True
        return self._task.cancel()

    async def _run(self) -> None:
        try:
            await self._work.pop()()
        except asyncio.CancelledError:
            if self._context.closed or not self._was_interrupted:
                self._ready = []
                raise
        finally:
            self._task = None
        self._is_stepping = False
        self._ended = True
        self._supply.set()


class Caller:
    """Turns arguments into results, in order and a time slice at a time. It is used on the loop.

    An argument that is a `Failure` is its own result, and a call that raises gives a `Failure`. The function is called
    in a tight loop until it first returns an awaitable, and from then on by a `Producer`.
    """

    def __init__(
        self, context: Context, fn: Callable[[Any], Any], location: Callable[[int], str], *, builtin: bool = False
    ) -> None:
        """`location` gives the note for the argument at a position.

        A `builtin` function is ours: nobody is warned if it is slow, and its results are never awaited.
        """
        self.timer = context.shared(CallTimer)
        self._context = context
        self.fn = fn
        self._location = location
        self._builtin = builtin
        self._producer = Producer(context, self._await_calls) if is_async(fn) else None
        self._queue: deque[Any] = deque()  # The arguments that the producer has yet to start on.
        self._outstanding = 0  # The arguments that were queued, and whose results have not been returned.
        # The outcome of the next argument's call, if that was made already: a `Failure` or an awaitable.
        self._next_outcome: list[Any] = []

    @property
    def awaits(self) -> bool:
        """Whether the function has proved to be async."""
        return self._producer is not None

    @property
    def is_idle(self) -> bool:
        """Whether the next argument's call certainly has not begun."""
        return self._producer is None and not self._next_outcome

    async def apply(self, start: int, arguments: list[Any]) -> list[Any]:
        """The results for as many of the first `arguments` as one run has time for: at least one.

        `start` is the position of the first. The next call must begin with the arguments that were left over.
        """
        started = perf_counter()
        slicer = self._context.session.slicer
        if started > slicer.deadline:
            await slicer.maybe_yield()
            started = perf_counter()
        if self._producer is not None:
            results = []
        elif self._next_outcome:
            results = as_run([self._next_outcome.pop()])
        else:
            results = self._call_plainly(arguments, started)
        if not results:
            assert self._producer is not None
            self._queue.extend(arguments[self._outstanding :])
            results = as_run(await self._producer.take(len(arguments)))
            self._outstanding = max(self._outstanding, len(arguments)) - len(results)
        self.timer.learn(len(results), started)
        if type(results) is RunWithFailures:
            for offset, result in enumerate(results):
                if type(result) is Failure and not result.location:
                    result.location = self._location(start + offset)
        return results

    def attempt(self, arguments: list[Any]) -> tuple[list[Any], bool]:
        """For a stage that deals with failures and awaitables itself: outcomes, and whether all are plain results."""
        started = perf_counter()
        outcomes = self._call_plainly(arguments, started)
        self.timer.learn(len(outcomes), started)
        self._producer = None
        if self._next_outcome:
            return [*outcomes, self._next_outcome.pop()], False
        if type(outcomes) is RunWithFailures:
            return list(outcomes), False
        return outcomes, True

    def resume_with(self, outcome: Any) -> None:
        """The next argument's call was made elsewhere, and gave this `Failure` or awaitable."""
        self._next_outcome.append(outcome)
        if type(outcome) is not Failure:  # A plain function has turned out to be async.
            self._producer = Producer(self._context, self._await_calls)

    def close(self) -> None:
        self._queue.clear()
        while self._next_outcome:
            discard(self._next_outcome.pop())

    def _call_plainly(self, arguments: list[Any], started: float) -> list[Any]:
        """Call the function until the arguments or the time slice run out, or it returns an awaitable."""
        has_failures = type(arguments) is RunWithFailures
        fn = self._call_unless_failed if has_failures else self.fn
        results: list[Any] = []
        blocking_since = self._context.session.stopwatch()
        deadline = started + SLICE
        while True:
            try:
                self._extend(results, fn, arguments, deadline)
                break
            except BaseException as error:
                if len(results) == len(arguments) or self._next_outcome:
                    raise  # It comes from a signal handler, after the last call, so it is no element's error.
                results.append(self._context.as_failure(error, arguments[len(results)]))
                has_failures = True
                if perf_counter() >= deadline:
                    break
        if not self._builtin:
            self._context.warn_if_blocking(blocking_since, INLINE_REMEDY)
        return RunWithFailures(results) if has_failures else results

    def _extend(self, results: list[Any], fn: Callable[[Any], Any], arguments: list[Any], deadline: float) -> None:
        """The hot loop of every inline function. Each operation in it shows in the time of a cheap chain."""
        type_of = type  # A local is quicker than a builtin.
        plain = None  # The last result's type, which is known not to be awaitable.
        step = self.timer.untimed_calls
        for first in range(len(results), len(arguments), step):
            for argument in arguments[first : first + step]:
                result = fn(argument)
                if type_of(result) is not plain:
                    plain = type_of(result)
                    if hasattr(plain, "__await__") and not self._builtin:
                        self.resume_with(result)
                        return
                results.append(result)
            if perf_counter() >= deadline:
                return

    def _call_unless_failed(self, argument: Any) -> Any:
        return argument if type(argument) is Failure else self.fn(argument)

    async def _await_calls(self) -> None:
        producer = self._producer
        assert producer is not None
        going_on = False
        while True:
            if not going_on:
                await producer.demanded()
            argument = self._queue.popleft()
            try:
                result = self._next_outcome.pop() if self._next_outcome else self._call_unless_failed(argument)
                if hasattr(type(result), "__await__"):
                    result = await result
            except BaseException as error:
                result = self._context.as_failure(error, argument)
            going_on = producer.put(result)


class MappedInput:
    """An input with a user's function applied to it: what most stages that call a function are built on.

    It holds the inputs that the last time slice did not reach, and its `mark` stands before them. It is used on the
    loop, by the stage that owns it, which must close it.
    """

    def __init__(
        self, context: Context, port: Port, fn: Callable[[Any], Any], depth: int = 0, *, builtin: bool = False
    ) -> None:
        """`depth` is the node's `moved_selections`, if it is one-to-one. `builtin` is as for `Caller`."""
        self.context = context
        self.tracked = TrackedInput(port)
        self.position = port.position  # Of the next input whose result has not been given.
        self.held: list[Any] = []
        self.caller = Caller(context, fn, partial(input_location, context, port, depth=depth), builtin=builtin)

    async def next(self, n: int) -> tuple[list[Any], list[Any]]:
        """From 1 to `n` inputs and their results, or none at the end."""
        inputs = await self.peek(n)
        if not inputs:
            return [], []
        results = await self.caller.apply(self.position, inputs)
        self.advance(len(results))
        if len(results) < len(inputs):
            inputs = same_run_type(inputs, inputs[: len(results)])
        return inputs, results

    async def skip(self, n: int) -> int | None:
        """Pass over inputs without calling the function. Returns None if the next call may have begun."""
        if not self.held:
            skipped = await self.tracked.skip(n)
        elif self.caller.is_idle:
            skipped = min(n, len(self.held))
        else:
            return None
        self.advance(skipped)
        return skipped

    async def gather_inputs(self, positions: Sequence[int]) -> list[Any] | None:
        """The inputs at the rising `positions`, without calling the function. Returns None if it holds inputs."""
        if self.held:
            return None
        inputs = await self.tracked.gather(positions)
        self.position = self.tracked.port.position
        return inputs

    def mark(self) -> Mark:
        return self.tracked.at(self.position)

    def close(self) -> None:
        self.held = []
        self.caller.close()

    # `fusion` uses these three to make the calls itself.

    async def peek(self, n: int) -> list[Any]:
        """Up to `n` of the next inputs, which stay in `held`."""
        self.tracked.forget_before(self.position)
        if self.held:
            await self.context.session.slicer.maybe_yield()
        else:
            self.held = await self.tracked.pull(min(n, self.caller.timer.stride))
        held = self.held
        return held if len(held) <= n else same_run_type(held, held[:n])

    def resume_with(self, argument: Any, outcome: Any) -> None:
        """The call for the next input, which is `argument`, has given this `Failure` or awaitable."""
        self.held = self.held or [argument]
        self.caller.resume_with(outcome)

    def advance(self, count: int) -> None:
        """The results of so many more inputs have been given."""
        self.position += count
        self.held = same_run_type(self.held, self.held[count:]) if count < len(self.held) else []
