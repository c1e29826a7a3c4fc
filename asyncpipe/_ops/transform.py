"""`transform`: the user's own resumable operator, written as an object.

A *step* is one call of its `process` or its `flush`, with all the outputs of that call. A failed input is a step too,
with no call. The operator's state is known only between steps, so a mark is a snapshot from there and a count to skip.
"""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from asyncpipe._checkpoint.marks import Mark, Unsaveable, UserValue, state_mismatch, state_of
from asyncpipe._checkpoint.replay_log import LogCursor
from asyncpipe._checkpoint.schemas import Either, MarkOf, Schema, count, log_of, optional
from asyncpipe._checkpoint.snapshots import SnapshotThrottle
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.calls import Producer, input_location
from asyncpipe._engine.context import Context
from asyncpipe._engine.draining import Flushes
from asyncpipe._engine.failure_log import earlier_failure
from asyncpipe._engine.failures import Failure, as_run
from asyncpipe._engine.node import Unary
from asyncpipe._engine.pacing import CallTimer
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._util.tasks import is_async

_CHEAP_COPY_SECONDS = 1e-4  # A state that is copied this quickly is copied after every run of inputs.
_FLUSH = object()  # Stands among the inputs for a call of `flush`.
_BLOCKING_REMEDY = "do the slow part in a map with num_parallel_calls= or executor=, or make process async"

# In the log's entry for a failed step, these stand where there is no state. They are part of the state format.
_NOT_CALLED = None
_CALL_AGAIN = True

State = UserValue | Unsaveable


@dataclass(eq=False, repr=False)
class Transform(Unary):
    """The immutable node of `transform`."""

    kind = "transform"
    flushes = True

    factory: Callable[[], Any]

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _TransformStage(self, context, mark)

    def state_schema(self) -> Schema:
        """The input's mark, the steps taken, whether the last was a flush, the operator's state, and the log.

        The log has each failed step's number, how many outputs came before the failure, and the state that it left.
        """
        failed_step = count, count, Either(UserValue, _NOT_CALLED, _CALL_AGAIN)
        return MarkOf(self.input), count, bool, optional(UserValue), log_of(failed_step)

    def functions(self) -> dict[str, Any]:
        return {"factory": self.factory}

    def endless(self) -> bool:
        return False


class _Pause(NamedTuple):
    """An immutable note among the outputs that the runner stands between two steps, with what a snapshot needs."""

    steps: int
    state: State | None  # None if no snapshot is due.
    cursor: LogCursor
    inputs_left: int = 0


class _Abort(NamedTuple):
    """An immutable note among the outputs that the pass must end with this error."""

    error: BaseException


class _TransformStage(Stage):
    """Hands runs of inputs to a `_Runner`, and takes the marks. It runs on the loop."""

    def __init__(self, node: Transform, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, steps, has_flushed, state, cursor = state_of(mark, (None, 0, False, None, None))
        self._input = TrackedInput(Port(context, node.input, input_mark))
        self._flushes = Flushes(context)
        self._has_flushed: bool = has_flushed  # Since the last input.
        self._runner = _Runner(context, node.factory, steps, state, cursor, self._input.port)
        self._is_running = False  # Whether the runner has inputs.
        self._timer = context.shared(CallTimer)
        self._began = 0.0, 0  # When the runner got them, and how many.
        self._snapshot = self._mark_at(0 if mark is None else mark.base, _Pause(steps, state, self._runner.cursor))

    async def pull(self, n: int) -> list[Any]:
        while self._is_running or await self._start_run(n):
            outputs = await self._runner.take(n)
            if type(outputs[-1]) is _Abort:
                if len(outputs) == 1:
                    raise outputs.pop().error
                self._runner.put_back(outputs.pop())
            elif type(outputs[-1]) is _Pause:
                self._note_pause(outputs.pop(), self.position + len(outputs))
            if outputs:
                return as_run(outputs)
        return []

    async def replay(self, n: int) -> list[Any]:
        """The runner may go on after the call, to make the rest of `n`. That must not lie beyond the replay."""
        return await self.pull(1 if self.context.may_be_overrun else n)

    def mark(self) -> Mark:
        return self._snapshot.at(self.position)

    def close(self) -> None:
        self._runner.close()

    async def _start_run(self, n: int) -> bool:
        """Give the runner its next inputs or a flush, and say whether there was anything left."""
        tracked = self._input
        start = tracked.position
        tracked.forget_before(start)
        # One input may give all that is wanted.
        wanted = self._flushes.allow(start, 1 if self.context.exact else self._timer.stride)
        inputs = await tracked.pull(wanted) if wanted else []
        if not inputs and self._has_flushed:
            return self._flushes.go_on(start) and await self._start_run(n)
        self._has_flushed = not inputs
        self._runner.add(start, inputs or [_FLUSH])
        self._is_running = True
        self._began = perf_counter(), len(inputs)
        return True

    def _note_pause(self, pause: _Pause, position: int) -> None:
        if not pause.inputs_left:
            self._is_running = False
            started, length = self._began
            self._timer.learn(length, started)
        if pause.state is not None:
            self._snapshot = self._mark_at(position, pause)

    def _mark_at(self, position: int, pause: _Pause) -> Mark:
        input_mark = self._input.at(self._input.position - pause.inputs_left)
        return Mark(position, (input_mark, pause.steps, self._has_flushed, pause.state, pause.cursor))


class _Runner:
    """Makes the user's operator and takes its steps, in one task on the loop, and only as its outputs are taken.

    A step that fails may have changed the operator, and may not fail in a replay. So the log has the state that it
    left, which a replay loads after as many outputs as there were. That copy is also the next snapshot, so that no
    later mark keeps it in its log.
    """

    def __init__(
        self,
        context: Context,
        factory: Callable[[], Any],
        steps: int,
        state: UserValue | None,
        cursor: LogCursor | None,
        port: Port,
    ) -> None:
        self._context = context
        self._factory = factory
        self._steps = steps
        self._first_state = state
        self._log = context.replay_log(cursor)
        self._port = port
        self._producer = Producer(context, self._work)
        self._throttle = SnapshotThrottle(_CHEAP_COPY_SECONDS)
        self._operator: Any = None
        self._has_state = False
        self._inputs: deque[Any] = deque()
        self._input_position = 0
        self._outputs_given = 0  # In this step.
        self._blocking_since = 0.0
        self._returned: list[Any] = []

    @property
    def cursor(self) -> LogCursor:
        return self._log.cursor

    def add(self, position: int, inputs: list[Any]) -> None:
        """It has paused, or has yet to begin. The first of `inputs` is at `position`."""
        self._input_position = position
        self._inputs.extend(inputs)

    async def take(self, n: int) -> list[Any]:
        """From 1 to `n` outputs. The last may instead be a `_Pause` or an `_Abort`."""
        return [self._returned.pop()] if self._returned else await self._producer.take(n)

    def put_back(self, abort: _Abort) -> None:
        self._returned.append(abort)

    def close(self) -> None:
        self._inputs.clear()

    # The rest runs in the task.

    async def _work(self) -> None:
        context = self._context
        try:
            await self._producer.demanded()
            self._make_operator()
            while True:
                self._blocking_since = context.session.stopwatch()
                state = None
                while self._inputs and state is None:
                    state = await self._step(self._inputs.popleft())
                    self._steps += 1
                    self._input_position += 1
                context.warn_if_blocking(self._blocking_since, _BLOCKING_REMEDY)
                if state is None and self._has_state and self._throttle.is_due:
                    state = self._throttle.take(self._copy_state)
                self._producer.put_last(_Pause(self._steps, state, self._log.cursor, len(self._inputs)))
                await self._producer.demanded()
        except BaseException as error:
            self._producer.put(_Abort(context.as_failure(error, location=self._location()).release()))

    def _make_operator(self) -> None:
        name = self._context.name
        operator = self._operator = self._factory()
        if not callable(getattr(operator, "process", None)):
            raise TypeError(
                f"{name}: factory must return an object with process(), and {type(operator).__name__} has none"
            )
        self._has_state = hasattr(operator, "state_dict")
        if self._has_state != hasattr(operator, "load_state_dict"):
            raise TypeError(
                f"{name}: {type(operator).__name__} needs both state_dict() and load_state_dict(), or neither"
            )
        if self._has_state and (is_async(operator.state_dict) or is_async(operator.load_state_dict)):
            raise TypeError(f"{name}: state_dict() and load_state_dict() must be plain methods, and not async")
        if self._first_state is not None:
            self._load(self._first_state)

    async def _step(self, element: Any) -> State | None:
        """Returns the copy of the operator's state, if it has logged one."""
        self._outputs_given = 0
        entry = self._log.peek()
        _, stop, left = entry if entry is not None and entry[0] == self._steps else (None, None, None)
        failure = None
        if type(element) is Failure:
            failure = element
        elif stop is None or left is _CALL_AGAIN or (stop and left is not _NOT_CALLED):
            try:
                await self._call(element, stop)
            except BaseException as error:
                failure = self._context.as_failure(error, None if element is _FLUSH else element, self._location())
        # The replay may have ended within the step, and the entry is then gone.
        if stop is not None and self._log.peek() is entry and self._outputs_given == stop:
            self._log.advance()
            if isinstance(left, UserValue):
                self._load(left)
            await self._give(earlier_failure())
        elif failure is not None:
            self._context.fail_if_replaying(failure)
            state = self._throttle.take(self._copy_state) if self._has_state and failure is not element else None
            left = _NOT_CALLED if failure is element else _CALL_AGAIN if state is None else state
            self._log.write((self._steps, self._outputs_given, left))
            failure.uncertain = True
            await self._give(failure)
            return state
        elif stop is not None and self._log.peek() is entry:
            raise state_mismatch(self._context.name, "it now gives fewer elements for an input than it did")
        return None

    async def _call(self, element: Any, stop: int | None) -> None:
        """Give the outputs of one call. While the log says that it failed after `stop` of them, give no more."""
        if element is not _FLUSH:
            outputs = self._operator.process(element)
        else:
            outputs = self._operator.flush() if hasattr(self._operator, "flush") else None
        if type(outputs) is not list and inspect.isawaitable(outputs):
            self._context.warn_if_blocking(self._blocking_since, _BLOCKING_REMEDY)
            try:
                outputs = await outputs
            finally:
                self._blocking_since = self._context.session.stopwatch()
        if outputs is None:
            return
        if hasattr(type(outputs), "__aiter__"):
            await self._give_all_async(aiter(outputs), stop)
            return
        if type(outputs) is not list and (
            isinstance(outputs, str | bytes | Mapping) or not isinstance(outputs, Iterable)
        ):
            raise TypeError(
                f"{self._context.name}: {'flush' if element is _FLUSH else 'process'} must return or yield any number "
                f"of outputs, and returned one {type(outputs).__name__}; put that in a list"
            )
        iterator = iter(outputs[:] if type(outputs) is list else outputs)  # The operator may go on using its list.
        try:
            for output in iterator:
                if self._is_at(stop):
                    return
                await self._give(output)
        finally:
            if inspect.isgenerator(iterator):
                iterator.close()

    async def _give_all_async(self, iterator: Any, stop: int | None) -> None:
        try:
            async for output in iterator:
                self._blocking_since = self._context.session.stopwatch()
                if self._is_at(stop):
                    return
                await self._give(output)
        finally:
            self._blocking_since = self._context.session.stopwatch()
            if inspect.isasyncgen(iterator):
                await iterator.aclose()

    def _is_at(self, stop: int | None) -> bool:
        return self._outputs_given == stop and self._log.peek() is not None

    async def _give(self, output: Any) -> None:
        self._outputs_given += 1
        if not self._producer.put(output):
            self._context.warn_if_blocking(self._blocking_since, _BLOCKING_REMEDY)
            await self._producer.demanded()
            self._blocking_since = self._context.session.stopwatch()

    def _copy_state(self) -> State:
        """A state that cannot be copied is no error until somebody saves."""
        name = self._context.name
        try:
            return UserValue(copy.deepcopy(self._operator.state_dict()), name)
        except Exception as error:
            return Unsaveable(f"{name} cannot be saved: copying its state_dict() raised {error!r}")

    def _load(self, state: UserValue) -> None:
        if not self._has_state:
            raise state_mismatch(self._context.name, "it was saved through state_dict(), which its operator now lacks")
        self._operator.load_state_dict(copy.deepcopy(state.value))

    def _location(self) -> str:
        if self._input_position < self._port.position:
            return input_location(self._context, self._port, self._input_position)
        return self._context.location(self._input_position)
