"""Calls an interleave's function, and reads what it returns into a slot."""

import asyncio
import contextvars
import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from asyncpipe._checkpoint.marks import RestoreFailed, state_mismatch
from asyncpipe._checkpoint.replay_log import InnerMarkLog, LogUsage
from asyncpipe._checkpoint.signature import SignedMark, check_state
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.calls import discard, is_async
from asyncpipe._engine.context import Access, Context, Environment
from asyncpipe._engine.failure_log import earlier_failure
from asyncpipe._engine.failures import Failure, RunWithFailures
from asyncpipe._engine.node import DatasetBase, Node
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage_group import INNER
from asyncpipe._ops.interleave.lost import Losable, lost_at
from asyncpipe._ops.interleave.returned import classify
from asyncpipe._ops.interleave.settings import Settings
from asyncpipe._ops.interleave.slot import FAILED, Slot
from asyncpipe._util import threads
from asyncpipe.errors import CheckpointError

# Most functions only build a dataset. Calling one at a time, for as long as they are that quick, keeps
# the inputs starting in their order.
_PATIENCE = 0.005


class Opener:
    """Opens the input of each slot. If the function fails, its error takes the place of that input."""

    def __init__(
        self,
        context: Context,
        fn: Callable[[Any], Any],
        heads: InnerMarkLog,
        parallel: bool,
        salt: tuple[int, ...],
        settings: Settings,
    ) -> None:
        self._context, self._fn, self._heads, self._parallel, self._salt = context, fn, heads, parallel, salt
        executor = settings.executor
        limited = isinstance(settings.parallelism, int) and settings.parallelism < settings.cycle_length
        env = context.env
        self._env = env._replace(stepwise=env.stepwise or limited, max_open=env.max_open * settings.cycle_length)
        self._on_thread = parallel and executor != "inline"
        self._inline = not self._on_thread or is_async(fn)
        self._remote: Callable[[Any, Environment, Any], Awaitable[list[Any] | Node | Failure]] | None = None
        if settings and executor is not None and executor not in ("inline", "auto"):
            from asyncpipe._ops.interleave.workers import proxy as standin  # slow to import
            from asyncpipe._ops.interleave.workers import worker_group as venue

            self._remote = partial(standin.open_remotely, venue.WorkerGroup(context, fn, executor, settings.processes))
            self._inline = False
        self._patient = True
        self._turn = asyncio.Lock()
        self.lazy: bool | None = None  # whether skipping in an inner dataset spares calls; None until one is seen

    def open_now(self, slot: Slot) -> bool:
        """Open `slot` if that needs no waiting."""
        if slot.begun is not None:
            return False
        if type(slot.argument) is not Failure and not self._inline:
            return False
        if self._context.replaying and slot.saved is None:
            self._look_up(slot)
        if slot.saved == FAILED or type(slot.argument) is Failure:
            self._fail(slot, slot.argument if slot.saved != FAILED else earlier_failure())
            return True
        started = self._context.session.stopwatch()
        try:
            result = self._fn(slot.argument)
        except BaseException as error:
            result = self._context.as_failure(error, slot.argument)
        remedy = "use interleave with num_parallel_calls=, or make the function async"
        self._context.warn_if_blocking(started, remedy)
        if hasattr(type(result), "__await__"):
            slot.begun = result
            return False
        self._adopt(slot, result)
        return True

    async def fill(self, slot: Slot, n: int, *, skipping: bool = False) -> None:
        """Open `slot` if need be, and queue up to `n` more elements, or placeholders for skipped ones."""
        slot.reading = True
        try:
            if not slot.opened and not self.open_now(slot):
                await self._open(slot)
            if slot.tracked is not None and not slot.ended:
                await self._read(slot, slot.tracked, n, skipping)
        except Exception as error:
            slot.error, slot.ended = error, True
        finally:
            slot.reading = False

    def enrol(self, slot: Slot) -> None:
        slot.enrolled = True
        if slot.start is not None:
            self._heads.add_start(slot.position, *slot.start)
            slot.start = None

    def _look_up(self, slot: Slot) -> None:
        slot.saved = self._heads.saved_start(slot.position)

    async def _open(self, slot: Slot) -> None:
        if slot.begun is None and self._context.replaying and slot.saved is None:
            self._look_up(slot)
        if slot.saved == FAILED:
            return self._fail(slot, earlier_failure())
        if self._remote is not None:
            return self._seat(slot, await self._remote(slot.argument, self._scope(slot), slot.saved))
        result, slot.begun = slot.begun, None
        try:
            if result is None:
                result = await self._call_on_thread(slot.argument)
            if hasattr(type(result), "__await__"):
                result = await result
        except BaseException as error:
            result = self._context.as_failure(error, slot.argument)
        if self._context.closed:  # the function swallowed its cancellation
            raise asyncio.CancelledError
        self._adopt(slot, result)

    async def _call_on_thread(self, argument: Any) -> Any:
        def call() -> Any:
            try:
                return self._fn(argument)
            except BaseException as error:
                return Failure(error, argument)

        future = None
        try:
            async with self._turn:
                future = threads.submit(contextvars.copy_context().run, call)
                self._context.wait_at_close(future)
                self._patient = self._patient and await threads.soon(future, _PATIENCE)
            await threads.finished(future)
        except asyncio.CancelledError:
            if future is not None:
                future.add_done_callback(lambda done: discard(done.result()))
            raise
        result = future.result()
        is_async_iterable = hasattr(type(result), "__aiter__") and not isinstance(result, DatasetBase)
        if hasattr(type(result), "__await__") or is_async_iterable:
            self._inline = True
        return result

    def _adopt(self, slot: Slot, result: Any) -> None:
        self._seat(slot, classify(result, slot.argument, self._context.name, self._on_thread))

    def _seat(self, slot: Slot, inner: list[Any] | Node | Failure) -> None:
        if isinstance(inner, Failure):
            self._fail(slot, inner)
        elif isinstance(inner, Node):
            self._adopt_node(slot, inner)
        else:
            self._adopt_list(slot, inner)

    def _scope(self, slot: Slot) -> Environment:
        return self._env._replace(scope=self._env.scope.inner(slot.position, *self._salt))

    def _adopt_list(self, slot: Slot, elements: list[Any]) -> None:
        if slot.saved is not None:
            slot.head, length = slot.saved
            if length != len(elements):
                raise self._other_shape(slot)
        slot.queue, slot.opened, slot.ended, slot.argument = elements, True, True, None
        self.lazy = self.lazy or False

    def _adopt_node(self, slot: Slot, node: Node) -> None:
        context, used = self._context, LogUsage()
        signature, mark = slot.saved or ([], None)
        if not isinstance(signature, list):
            raise self._other_shape(slot)
        if self._remote is not None or lost_at(signature) is not None:
            node = Losable(node, signature, name=context.name)
        if slot.saved is not None and self._remote is None:
            check_state(signature, mark, node)
        access = Access.AHEAD if self._parallel else Access.ON_DEMAND
        port = Port(context, node, mark, INNER, access=access, env=self._scope(slot), log_usage=used)
        slot.node, slot.tracked, slot.opened = node, TrackedInput(port), True
        if mark is None:
            slot.start = SignedMark(node, port.mark()), used
        self.lazy = self.lazy or port.stage.lazy

    def _other_shape(self, slot: Slot) -> CheckpointError:
        return state_mismatch(
            self._context.name, f"the function now returns something else for element {slot.position}"
        )

    def _fail(self, slot: Slot, failure: Failure) -> None:
        """Make `slot` an input of one failed element."""
        if not failure.location:
            named = isinstance(slot.argument, (str, os.PathLike)) and "://" not in str(slot.argument)
            failure.location = self._context.location(slot.position, str(slot.argument)[:200] if named else None)
        if slot.saved != FAILED:
            if self._context.replaying or slot.saved is not None:
                raise RestoreFailed(failure.release())
            slot.start = FAILED, LogUsage(True)
        failure.uncertain = slot.opened = slot.ended = slot.failed = True
        slot.queue, slot.argument, slot.tracked = RunWithFailures([failure]), None, None

    async def _read(self, slot: Slot, tracked: TrackedInput, n: int, skipping: bool) -> None:
        try:
            run = [None] * await tracked.skip(n) if skipping and tracked.port.stage.lazy else await tracked.pull(n)
        except (CheckpointError, RestoreFailed):
            raise
        except Exception as error:
            if slot.enrolled or tracked.position:
                raise
            # It could not even start: no file matched, say.
            self._fail(slot, Failure(error, slot.argument).truncates(f"an input of {self._context.name}"))
            return await tracked.port.aclose()
        if type(run) is RunWithFailures:
            for element in run:
                if type(element) is Failure:
                    element.opener = self._context.name
        if run:
            slot.add(run)
        else:
            await tracked.port.aclose()
            slot.ended, slot.argument = True, None
