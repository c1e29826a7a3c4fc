"""`using`: a dataset that is made from a resource, which each pass enters and leaves."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._checkpoint.schemas import SIGNED_MARK, InnerMarkOf, Schema, log_of, optional
from asyncpipe._checkpoint.signature import SignedMark, check_state
from asyncpipe._engine.context import Context
from asyncpipe._engine.draining import Drained, must_stop
from asyncpipe._engine.failures import Failure
from asyncpipe._engine.node import DatasetBase, Node
from asyncpipe._engine.port import ColumnPort
from asyncpipe._engine.runs import AnyRun
from asyncpipe._engine.stage import Stage
from asyncpipe._engine.stage_group import INNER
from asyncpipe._ops.shard import Shard, refuse_nondeterminism
from asyncpipe._ops.split import Split
from asyncpipe._util.tasks import Wakeup, stop_task

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class Using(Node):
    """The immutable node of `using`. Its inner dataset draws the random values that it would draw in its place."""

    kind = "using"
    opens_datasets = True
    reads_iterable = True  # It may, and that is known only once the function has run.
    skips_by_count = True
    reads_to_end = True

    resource: Callable[[], Any]
    fn: Callable[[Any], Any]

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _UsingStage(self, context, mark)

    def state_schema(self) -> Schema:
        """The inner dataset's mark, once that is open, and a log with its first mark."""
        return optional(SIGNED_MARK), log_of(InnerMarkOf(SIGNED_MARK))

    def functions(self) -> dict[str, Any]:
        return {"resource": self.resource, "fn": self.fn}

    def is_replayable(self) -> bool:
        return False


class _UsingStage(Stage):
    """Gives the inner dataset's elements. It runs on the loop.

    One task, the *holder*, enters the resource at the first read and leaves it, as the task groups and timeouts in a
    resource need. It leaves it when the dataset has ended or the stage closes, and only after the dataset's tasks,
    threads and reads have all ended.
    """

    def __init__(self, node: Using, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._saved, cursor = state_of(mark, (None, None))
        self._node = node
        self._starts = context.inner_mark_log(cursor)
        self._input: ColumnPort | None = None
        self._holder: asyncio.Task[None] | None = None
        self._errors: list[BaseException] = []  # The holder's, until it is raised.
        self._is_reading = False
        self._is_given_up = False  # Whether a drain has cancelled the entering.
        self._has_ended = False  # Whether the dataset has.
        self._has_left = False  # Whether the holder is done.
        self._for_reader = Wakeup()
        self._for_holder = Wakeup()

    @property
    def lazy(self) -> bool:
        return self._input is None or self._input.stage.lazy

    async def pull(self, n: int) -> AnyRun:
        run = await self._read(lambda port: port.pull(n))
        if not run:
            await self._leave()
        return run

    async def skip(self, n: int) -> int:
        skipped = await self._read(lambda port: port.skip(n))
        if n and not skipped:
            await self._leave()
        return skipped

    async def gather(self, positions: Sequence[int]) -> AnyRun:
        return await self._read(lambda port: port.gather(positions))

    def mark(self) -> Mark:
        if self._input is not None and not self._input.context.closed:
            self._saved = SignedMark(self._input.node, self._input.mark())
        return Mark(self.position, (self._saved, self._starts.cursor))

    def begin_drain(self) -> None:
        """Until the dataset is open it has taken nothing, and entering may wait without end."""
        if self._holder is not None and self._input is None and not self._has_left and must_stop(self.context):
            self._errors.append(Drained())
            self._is_given_up = True
            self._for_reader.set()
            stop_task(self._holder)

    def close(self) -> None:
        if (holder := self._holder) is None:
            return
        if self._input is None or holder.get_loop().is_closed():
            stop_task(holder)
        else:
            self._for_holder.set()

    def reached(self) -> int:
        return self.position if self._input is None else self._input.position

    def input_needed(self, stop: int) -> int:
        return stop

    def locate(self, position: int) -> str | None:
        return None if self._input is None else self._input.stage.locate(position)

    async def _read(self, read: Callable[[ColumnPort], Awaitable[T]]) -> T:
        if self._holder is None:
            self._holder = self.context.spawn_outlasting(self._hold())
        while self._input is None:
            self._raise_error()
            await self._for_reader.wait()
        self._is_reading = True
        try:
            return await read(self._input)
        finally:
            self._is_reading = False
            self._for_holder.set()

    async def _leave(self) -> None:
        """The dataset has ended. An error in leaving the resource takes the place of that end."""
        self.mark()
        self._has_ended = True
        self._for_holder.set()
        while not self._has_left:
            await self._for_reader.wait()
        self._raise_error()

    def _raise_error(self) -> None:
        if self._errors:
            raise self._errors.pop()

    # The rest runs in the holder.

    async def _hold(self) -> None:
        context = self.context
        try:
            async with contextlib.AsyncExitStack() as stack:
                await self._use(await _enter(stack, self._node.resource(), context.name))
            if not (self._has_ended or self._is_given_up or context.closed):
                raise RuntimeError(f"{context.name}: the resource has swallowed an error, or has cancelled its block")
        except BaseException as error:
            # Raised during a drain, an error in leaving would cost the later stages what they hold.
            if isinstance(error, Exception) and (context.closed or (self._has_ended and context.session.is_draining)):
                context.closing_failed(error)
                return
            if self._is_given_up and isinstance(error, asyncio.CancelledError):
                return
            if context.closed or isinstance(error, KeyboardInterrupt):
                raise
            self._errors.append(Failure(error, location=context.location(self.position)).release())
            if self._input is not None and not self._has_ended:  # The reader may be waiting for the closed dataset.
                context.session.abort(self._errors[0])
        finally:
            self._has_left = True
            self._for_reader.set()

    async def _use(self, value: Any) -> None:
        dataset = self._node.fn(value)
        if inspect.isawaitable(dataset):
            dataset = await dataset
        if not isinstance(dataset, DatasetBase):
            raise TypeError(
                f"{self.context.name}: fn must return a dataset, not {type(dataset).__name__}; "
                "wrap an iterable in asyncpipe.from_iterable"
            )
        if self.context.closed or self._is_given_up:  # The user's code swallowed the cancellation.
            return
        port = self._input = self._open(dataset._node)
        self._for_reader.set()
        try:
            while not self._has_ended and not self.context.closed:
                await self._for_holder.wait()
        except asyncio.CancelledError:  # The loop is ending, or a task in the resource's task group has failed.
            await self._close_input(port)
            if not self.context.closed:
                raise
        else:
            await self._close_input(port)

    def _open(self, node: Node) -> ColumnPort:
        context = self.context
        for reader in context.ancestors():
            if reader.owner is not None and isinstance(reader.owner.node, Shard | Split):
                refuse_nondeterminism(reader.name, node)
        usage = LogUsage()
        saved = self._saved or self._starts.saved_start(0)
        if saved is not None:
            signature, mark = saved
            check_state(signature, mark, node)
            return ColumnPort(context, node, mark, INNER)
        port = ColumnPort(context, node, None, INNER, log_usage=usage)
        self._starts.add_start(0, SignedMark(node, port.mark()), usage)
        return port

    async def _close_input(self, port: ColumnPort) -> None:
        """A user's code may also be running in the reader's task, which closing has cancelled."""
        deadline = asyncio.get_running_loop().time() + self.context.session.options.close_timeout
        await port.aclose()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while self._is_reading and self.context.closed:
                    await self._for_holder.wait()


async def _enter(stack: contextlib.AsyncExitStack, manager: Any, stage: str) -> Any:
    if not hasattr(type(manager), "__aenter__") and inspect.isawaitable(manager):
        manager = await manager
    if hasattr(type(manager), "__aenter__"):
        return await stack.enter_async_context(manager)
    if hasattr(type(manager), "__enter__"):
        return stack.enter_context(manager)
    raise TypeError(
        f"{stage}: resource must return a context manager, not {type(manager).__name__}; "
        "contextlib.closing and contextlib.aclosing make one of an object that has only close or aclose"
    )
