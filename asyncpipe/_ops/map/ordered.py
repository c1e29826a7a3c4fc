"""`map`: its node, the stages that give the results in the order of the inputs, and the task that reads ahead."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.calls import Caller, MappedInput, input_location
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure, RunWithFailures, join_runs, same_run_type
from asyncpipe._engine.fusion import FusibleMap, fused_results
from asyncpipe._engine.limits import DEFAULT_MAXIMUM
from asyncpipe._engine.node import OneToOne
from asyncpipe._engine.port import Port
from asyncpipe._engine.speculation import AheadInput
from asyncpipe._engine.stage import Stage
from asyncpipe._engine.stage_group import BUFFER_SIZE
from asyncpipe._executors.switch import Settings
from asyncpipe._executors.work_queue import BatchLayout
from asyncpipe._ops.map.brief import BriefStage, is_brief
from asyncpipe._ops.map.window import ResultWindow

_MAX_QUEUED_BYTES = 128 << 20  # Of the calls that are queued only to keep the workers busy.
# The most calls to queue for each element that has been given, so that a peek computes little.
_QUEUE_GROWTH = 2
_BATCHED_QUEUE_GROWTH = 6
_MAX_WAITING_FOR_KEYS = 16_384
_PIECES = 8  # A replay gathers its inputs in about so many pieces, if they come from parallel calls.
_MAX_NARROW_GATHERS = 2  # A replay is read ahead of, once it has so often moved on too little to keep all calls busy.


@dataclass(eq=False, repr=False)
class Map(OneToOne):
    """The immutable node of an ordered `map`. Its input's mark is its own, so its settings may change on resuming."""

    kind = "map"
    maps = True

    fn: Callable[[Any], Any]
    settings: Settings

    def open(self, context: Context, mark: Mark | None) -> Stage:
        if not self.settings.needs_scheduler:
            return _InlineStage(self, context, mark)
        if mark is None and is_brief(self.input, self.fn, self.settings, context):
            return BriefStage(self, self.fn, self.settings.parallelism, context)
        if self.settings.executor == "auto":
            return _AutoStage(self, context, mark)
        return ScheduledStage(self, context, mark)

    def new_window(self, context: Context, port: Port) -> ResultWindow:
        return ResultWindow(context, port, self.input, self.fn, self.settings, self.moved_selections)

    def functions(self) -> dict[str, Any]:
        return {"fn": self.fn, **self.settings.functions()}

    def makes_parallel_calls(self) -> bool:
        return self.settings.parallelism is not None


class _MapStage(Stage):
    """The base for the stages below, which run on the loop. A result has the position and the origin of its input."""

    def __init__(self, node: Map, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._input = Port(context, node.input, mark)

    def reached(self) -> int:
        return self._input.position

    def input_needed(self, stop: int) -> int:
        return stop

    def origins(self, positions: Sequence[int], depth: int) -> Sequence[int]:
        return self._input.stage.origins(positions, depth)

    def locate(self, position: int) -> str | None:
        return self._input.stage.locate(position)


class _InlineStage(_MapStage, FusibleMap):
    """Calls the function on the loop, for one element after another, and only for those that are asked for."""

    lazy = True

    def __init__(self, node: Map, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark)
        self._settings = node.settings
        self._depth = node.moved_selections
        self.mapped = MappedInput(context, self._input, node.fn, self._depth)
        self._update_executor()

    async def pull(self, n: int) -> list[Any]:
        if results := await fused_results(self.mapped, n):
            return results
        inputs, results = await self.mapped.next(n)
        self._update_executor()
        if type(results) is RunWithFailures:
            for offset in _failed_calls(inputs, results):
                results[offset].argument = self._settings.element_of(inputs[offset])
        return results

    def mark(self) -> Mark:
        return self.mapped.mark()

    async def skip(self, n: int) -> int | None:
        return await self.mapped.skip(n)

    async def gather(self, positions: Sequence[int]) -> list[Any] | None:
        inputs = await self.mapped.gather_inputs(positions)
        if inputs is None:
            return None
        caller = self.mapped.caller
        results: list[Any] = []
        while (done := len(results)) < len(inputs):
            arguments = same_run_type(inputs, inputs[done : done + caller.timer.stride])
            results = join_runs(results, await caller.apply(positions[done], arguments))
        self._update_executor()
        if type(results) is RunWithFailures:
            for offset in _failed_calls(inputs, results):
                failure = results[offset]
                failure.argument = self._settings.element_of(inputs[offset])
                # The caller has assumed consecutive positions, which these need not be.
                failure.location = input_location(self.context, self._input, positions[offset], self._depth)
        return results

    def expect_gathers(self, positions: Sequence[int]) -> None:
        self._input.stage.expect_gathers(positions)

    def close(self) -> None:
        self.mapped.close()

    def _update_executor(self) -> None:
        self.executor = "coroutine" if self.mapped.caller.awaits else "inline"


def _failed_calls(inputs: list[Any], results: list[Any]) -> list[int]:
    """The offsets at which the function failed, as opposed to those whose input had failed already."""
    return [offset for offset, result in enumerate(results) if type(result) is Failure and result is not inputs[offset]]


class ScheduledStage(_MapStage):
    """Has its calls made through a `ResultWindow`, and takes the results out in order. It runs on the loop.

    Reading ahead starts at the first `pull` or `replay`, so whatever is skipped before that is not computed.
    With only retries or a timeout, it never starts. The mark is the input's mark at the oldest element in the window.
    """

    def __init__(self, node: Map, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark)
        self._tracked = AheadInput(self._input)
        self._window = node.new_window(context, self._input)
        self._expected: Sequence[int] = ()  # See `Stage.expect_gathers`.
        self._gathering: _Gathering | None = None
        self._read_ahead: ReadAhead | None = None
        if node.settings.parallelism is not None:
            self._read_ahead = ReadAhead(context, self._tracked, self._window, node.settings, self._may_read_ahead)

    @property
    def lazy(self) -> bool:
        return self._read_ahead is None or not self._read_ahead.started

    @property
    def gives_any_length(self) -> bool:  # type: ignore[override]
        return self._window.scheduler.batch_layout is not None and not self.lazy

    def expect_batches(self, size: int, start: int) -> None:
        self._window.scheduler.expect_batches(BatchLayout(size, phase=-start % size))

    async def pull(self, n: int) -> list[Any]:
        if self._read_ahead is None:
            return await self._compute_next(1)
        if not self._read_ahead.started:
            self._read_ahead.start()
        return await self._take_next(n)

    async def replay(self, n: int) -> list[Any]:
        if self._read_ahead is None or not self.context.may_speculate:
            return await self._compute_next(1 if self._read_ahead is None else n)
        return await self._replay_ahead(n)

    async def _replay_ahead(self, n: int) -> list[Any]:
        """`replay`, while the inputs are read as in a run."""
        speculator = self._tracked.speculate(self.position)
        speculator.need(self.position + n)
        run = await self.pull(n)
        speculator.use(self.position + len(run))
        return run

    def mark(self) -> Mark:
        return self._tracked.at(self.position)

    async def skip(self, n: int) -> int | None:
        return await self._tracked.skip(n) if self.lazy else None

    async def gather(self, positions: Sequence[int]) -> list[Any] | None:
        if self._gathering is None:
            expected, self._expected = self._expected, ()
            if list(expected[: len(positions)]) != list(positions):
                expected = positions
            span = expected[-1] + 1 - self.position
            if not self.lazy or (self._read_ahead is not None and not self._read_ahead.should_gather(span)):
                return None
            if not self.context.replaying:
                run = await self._tracked.gather(positions)
                return await self._window.compute(positions[: len(run)], run)
            self._gathering = _Gathering(self.context, self._tracked, self._window, expected)
        run = await self._gathering.take(positions)
        if self._gathering.is_done:
            self._gathering = None
        return run

    def expect_gathers(self, positions: Sequence[int]) -> None:
        self._expected = positions

    def close(self) -> None:
        self._window.close()
        if self._read_ahead is not None:
            self._read_ahead.close()

    async def _take_next(self, n: int) -> list[Any]:
        """Up to `n` of the next results, from a window that a task fills."""
        tracked = self._tracked
        tracked.forget_before(self.position)
        while not (positions := self._window.finished_from(self.position, n)):
            if tracked.ended and self.position >= tracked.position:
                return tracked.finish()
            if run := await self._wait(n):
                return run
        return self._window.take(positions)

    async def _compute_next(self, n: int) -> list[Any]:
        self._tracked.forget_before(self.position)
        run = await self._tracked.pull(n)
        return await self._window.compute(range(self.position, self.position + len(run)), run)

    # Subclasses override these two.

    def _may_read_ahead(self) -> bool:
        return True

    async def _wait(self, n: int) -> list[Any]:
        """Wait until the next result may be in the window, or else return up to `n` results that bypass the window."""
        await self._window.wait_for_results()
        return []


class _AutoStage(ScheduledStage):
    """The stage for `executor="auto"`, which calls the function itself while the tuner has placed it on the loop.

    Those calls are so cheap that the window and the queue would cost several times as much. So reading ahead pauses,
    and once the window is empty, `pull` reads the input itself. The two never read at the same time.
    """

    gives_any_length = False  # The results of its own calls are not in memory until it is pulled.

    def __init__(self, node: Map, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark)
        self._scheduler = self._window.scheduler
        self._caller = Caller(context, node.fn, context.location)
        self._is_reading = False

    def _may_read_ahead(self) -> bool:
        return not self._scheduler.is_inline and not self._is_reading

    async def _wait(self, n: int) -> list[Any]:
        assert self._read_ahead is not None  # An executor implies a parallelism.
        window_is_empty = self.position == self._tracked.position
        if self._scheduler.is_inline and window_is_empty and not self._read_ahead.is_reading:
            return await self._call_inline(n)
        self._window.wake_read_ahead()  # It may have paused, and the calls may have left the loop since.
        return await super()._wait(n)

    async def _call_inline(self, n: int) -> list[Any]:
        """Read up to `n` inputs, and return the results that need no scheduler. The other inputs go to the window."""
        self._is_reading = True
        run = await self._tracked.pull_ahead(min(n, self._caller.timer.stride))
        self._is_reading = False
        started = perf_counter()
        results: list[Any] = []
        unsettled: list[Any] = []  # Outcomes among which is a failure or an awaitable.
        if run and type(run) is not RunWithFailures:
            outcomes, all_plain = self._caller.attempt(run)
            if all_plain:
                results = outcomes
            else:
                unsettled = outcomes
        self._scheduler.count_outside_calls(len(results) + len(unsettled), perf_counter() - started, len(results))
        if len(results) < len(run):
            positions = range(self.position + len(results), self.position + len(run))
            self._window.submit(positions, same_run_type(run, run[len(results) :]), len(run), unsettled)
        return results


class _Gathering:
    """A task on the loop that gathers a replay's inputs into a map's window, and the wait for their results.

    It asks for a piece at a time, and tells its input of the rest. So parallel maps in a row all work at once.
    """

    def __init__(self, context: Context, tracked: AheadInput, window: ResultWindow, positions: Sequence[int]) -> None:
        self._window = window
        self._submitted = 0
        self._taken = 0
        self._is_reading = True
        self._errors: list[Exception] = []
        context.spawn(self._fill(tracked, positions))

    @property
    def is_done(self) -> bool:
        return not self._is_reading and self._taken == self._submitted

    async def take(self, positions: Sequence[int]) -> list[Any]:
        """The results at the next of its `positions`: all of them, unless the data ends."""
        window = self._window
        ready = 0
        while ready < len(positions) and (self._is_reading or self._taken + ready < self._submitted):
            if window.has_result(positions[ready]):
                ready += 1
            else:
                await window.wait_for_results()
        if self._errors:
            raise self._errors.pop()
        self._taken += ready
        return window.take(positions[:ready])

    async def _fill(self, tracked: AheadInput, positions: Sequence[int]) -> None:
        port = tracked.port
        port.stage.expect_gathers(positions)
        widest = port.context.widest_parallelism()
        length = max(len(positions) // _PIECES, widest) if widest else len(positions)
        try:
            for start in range(0, len(positions), length):
                piece = positions[start : start + length]
                run = await tracked.gather(piece)
                self._window.begin_computing(piece, run)
                self._submitted += len(run)
                if len(run) < len(piece):
                    break
        except Exception as error:
            self._errors.append(error)
        self._is_reading = False
        self._window.wake_reader()


class ReadAhead:
    """A task on the loop that pulls a map's input into its window, for as long as the window has room.

    The window may hold the elements of all the calls at once and the buffer size together, so a slow element bounds how
    many results wait behind it. The task ends with the input or the stage. The public fields are for reading.
    """

    def __init__(
        self,
        context: Context,
        tracked: AheadInput,
        window: ResultWindow,
        settings: Settings,
        may_read: Callable[[], bool] = lambda: True,
    ) -> None:
        """It pauses while `may_read` is false, and asks again after `ResultWindow.wake_read_ahead` or `take`."""
        self.started = False
        self.is_reading = False  # Whether a pull from the input is under way.
        self._context = context
        self._tracked = tracked
        self._window = window
        self._scheduler = window.scheduler
        self._may_read = may_read
        self._narrow_gathers = 0
        self._reach = 0
        self._group_size = settings.group_size
        first_size = self._scheduler.parallelism.value * self._group_size
        largest_size = DEFAULT_MAXIMUM * self._group_size
        self._buffer_size = context.limit(BUFFER_SIZE, settings.buffer_size, first_size, largest_size)
        if self._buffer_size.tunable:
            self._buffer_size.minimum = 0  # Where memory is short, it does most for a map as calls.

    def start(self) -> None:
        self.started = True
        self._tracked.port.begin_read_ahead()
        self._context.listen(self._buffer_size, self._window.wake_read_ahead)
        self._context.listen(self._scheduler.parallelism, self._window.wake_read_ahead)
        self._window.begin_read_ahead()
        self._context.spawn(self._fill())

    def close(self) -> None:
        self._may_read = lambda: False  # It refers to the stage.

    def should_gather(self, span: int) -> bool:
        """Whether to compute just what is asked for among the next `span` elements, or else all of them, ahead."""
        if self._context.may_speculate and span < self._scheduler.parallelism.value:
            self._narrow_gathers += 1
            return self._narrow_gathers <= _MAX_NARROW_GATHERS
        return True

    def reach(self, stop: int) -> None:
        """Read up to input position `stop`, even if the window has no room for it."""
        if stop > self._reach:
            self._reach = stop
            self._window.wake_read_ahead()

    def window_size(self) -> int:
        """How many elements the window may hold now."""
        buffer_size = self._buffer_size.value
        if self._buffer_size.tunable:
            buffer_size = max(buffer_size, min(self._queue_length(), self._buffer_size.most))
            # Elements that wait for their keys must not keep those with other keys from being read.
            buffer_size += min(self._scheduler.waiting_for_keys * self._group_size, _MAX_WAITING_FOR_KEYS)
        buffered_calls = math.ceil(buffer_size / self._group_size)
        return self._window.reserve((self._scheduler.parallelism.value + buffered_calls) * self._group_size)

    def _queue_length(self) -> int:
        """How far a tuned buffer is stretched so that workers with quick calls keep busy."""
        context = self._context
        layout = self._scheduler.batch_layout
        if layout is None:
            by_demand = _QUEUE_GROWTH * context.elements_given
        else:  # The first batch is sure to be needed.
            by_demand = _BATCHED_QUEUE_GROWTH * context.elements_given + layout.size
        by_bytes = _MAX_QUEUED_BYTES // max(context.element_bytes, self._tracked.port.element_bytes, 1)
        by_time = self._scheduler.calls_to_keep_busy() * self._group_size
        return min(by_time, by_demand, by_bytes, context.session.max_run_length)

    async def _fill(self) -> None:
        tracked = self._tracked
        window = self._window
        self._context.note_resumed()
        while not tracked.ended:
            size = self.window_size()
            room = max(window.room(size) if self._may_read() else 0, self._reach - tracked.position)
            if room <= 0:
                window.set_full(True)
                await window.wait_for_room()
                continue
            window.set_full(False)
            start = tracked.position
            self.is_reading = True
            run = await tracked.pull_ahead(room)
            self.is_reading = False
            window.submit(range(start, start + len(run)), run, size)
            del run  # Or the inputs would stay in memory while it waits.
        window.end_input()
