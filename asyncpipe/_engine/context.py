"""A stage's place in a running pipeline: its inputs, its task group, its tapes and its meter."""

from __future__ import annotations

import asyncio
import concurrent.futures
import warnings
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.replay_log import InnerMarkLog, LogCursor, LogUsage, ReplayLog
from asyncpipe._engine.failures import Failure, RunWithFailures, place_in
from asyncpipe._engine.limits import Limit
from asyncpipe._engine.metrics import StageMetrics
from asyncpipe._engine.node import Node
from asyncpipe._engine.port import Port
from asyncpipe._engine.randomness import Scope
from asyncpipe._engine.session import Session
from asyncpipe._util import threads
from asyncpipe.errors import PipelineWarning


class Context:
    """What a stage has of the engine. Closing it closes the stage, its tasks and all beneath it."""

    def __init__(
        self, session: Session, name: str, metrics: StageMetrics, scope: Scope, parent: Context | None
    ) -> None:
        self.session = session
        self.name = name
        self.metrics = metrics
        self.scope = scope
        self.parent = parent
        self.pass_seed: int = parent.pass_seed if parent else session.seed
        self.port: Port | None = None
        # The current call is for elements that were consumed before the state was saved. Follow the tapes, read no
        # more than the call needs, and start no work ahead. Once false after `restore`, it stays false.
        self.replaying = False
        self.exact = False  # read no more than the call needs: a replay, or a `take` downstream
        # The user's async code takes one step for each call, so that none is still under way when the call returns.
        self.stepwise: bool = parent is not None and parent.stepwise
        # If set, its input and all beneath give only the numbers of a source's rows. This finds the rows, for sizes.
        self.numbered: Callable[[Sequence[int]], list[Any]] | None = parent.numbered if parent else None
        self.copies: int = parent.copies if parent else 1  # of its inputs that interleaves may have open at once
        self.closed = False
        self.used: LogUsage | None = None
        self.stale_tapes: list[ReplayLog] = []
        self._children: dict[Context, None] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._lingering: dict[concurrent.futures.Future[Any], bool] = {}  # and whether it is cut short in the end
        self._listeners: list[tuple[Limit, Callable[[], None]]] = []

    def open(
        self,
        node: Node,
        mark: Mark | None,
        role: int = 0,
        *,
        scope: Scope | None = None,
        used: LogUsage | None = None,
        pass_seed: int | None = None,
    ) -> Port:
        """Open input number `role`, or an inner dataset. It closes with this stage, unless closed before."""
        while node.has_no_stage:
            node = node.inputs[0]
        child = Context(self.session, node.name, self.metrics.child(role, node), scope or self.scope, self)
        child.used = used
        if pass_seed is not None:
            child.pass_seed = pass_seed
        self._children[child] = None
        child.port = Port(node, child, mark)
        child.metrics.instances += 1
        return child.port

    def tape(self, cursor: LogCursor | None, *, cut: bool = True) -> ReplayLog:
        """A new tape, or a saved one. `cut=False` keeps what was decided ahead of the consumer, too."""
        tape = ReplayLog(cursor, self._note_use)
        if cut and cursor is not None:
            self.stale_tapes.append(tape)
        return tape

    def heads(self, cursor: LogCursor | None) -> InnerMarkLog:
        heads = InnerMarkLog(cursor, self._note_use)
        if cursor is not None:
            self.stale_tapes.append(heads)
        return heads

    def _note_use(self) -> None:
        context: Context | None = self
        while context is not None:
            if context.used is not None:
                context.used.value = True
            context = context.parent

    def place(self, position: int, file: str | None = None) -> str:
        """The note for an element that failed here."""
        return place_in(self.name, position, file)

    def passed_over(self, run: Sequence[Any], kept: Sequence[Any] = ()) -> None:
        """Of `run`, only `kept` goes on. An error counts as one element, but one that cut a source short hides many."""
        for element in run if type(run) is RunWithFailures and not self.replaying else ():
            cut = type(element) is Failure and (element.cut or element.masked_cut)
            if cut and not any(element is other for other in kept):
                self.session.warn(
                    f"{cut} was cut short by {element.error!r:.300}, and a skip, shard or split passed over that "
                    "error, so elements are missing, and ranks may disagree on their shares",
                    (self.metrics, "passed over"),
                )

    def caught(self, error: BaseException, argument: Any = None, place: str = "") -> Failure:
        """The failure for what user code raised on the loop. Re-raises what was aimed at our task instead."""
        if self._aimed_at_task(error):
            try:
                raise error
            finally:
                del error, argument  # the traceback holds this frame
        return Failure(error, argument, place)

    def _aimed_at_task(self, error: BaseException) -> bool:
        if (self.closed and not isinstance(error, Exception)) or isinstance(error, KeyboardInterrupt):
            return True
        if not isinstance(error, (asyncio.CancelledError, GeneratorExit)):
            return False
        try:
            task = asyncio.current_task()
        except RuntimeError:  # a coroutine is being collected after its loop closed
            return True
        return task is None or bool(task.cancelling())

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task that is cancelled and awaited when the stage closes."""
        task = start_task(work, self.name)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        if self.closed:
            task.cancel()
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        try:
            error = task.exception()
        except asyncio.CancelledError:  # taken from the task, or its traceback would hold the stage in a cycle
            error = None
        if self.closed:
            return
        if task.cancelled():
            error = RuntimeError(f"{self.name}: one of the stage's tasks was cancelled from outside")
        if error is not None:  # whoever waits for the task would wait for ever
            self.session.abort(error)

    def linger(self, cleanup: concurrent.futures.Future[Any], *, cut: bool = False) -> None:
        """Have closing wait, for `close_timeout` at most, until `cleanup` is done.

        With `cut`, the clean-up stops itself after that time, which warns. Its result is the seconds that it took.
        """
        self._lingering = {future: was for future, was in self._lingering.items() if was or not future.done()}
        self._lingering[cleanup] = cut

    def _is_cut(self) -> bool:
        """A clean-up elsewhere has a timer of its own, so it may be cut short and done before ours has fired."""
        return any(
            not future.done() or (future.exception() is None and future.result() >= self.session.options.close_timeout)
            for future, cut in self._lingering.items()
            if cut
        )

    def listen(self, limit: Limit, listener: Callable[[], None]) -> None:
        """Call `listener` whenever `limit` changes, until the stage closes."""
        limit.listeners.add(listener)
        self._listeners.append((limit, listener))

    def _subtree(self) -> Iterator[Context]:
        contexts = [self]
        for context in contexts:
            yield context
            contexts += context._children

    def close(self) -> None:
        """Stop this stage and all beneath it, without waiting. Works after the loop has closed too."""
        contexts = [context for context in self._subtree() if not context.closed]
        for context in contexts:
            context.closed = True
        for context in contexts:
            for limit, listener in context._listeners:
                limit.listeners.discard(listener)
            for task in list(context._tasks):
                stop_task(task)
            if context.port is not None:
                context.metrics.instances -= 1
                context.port.ended = True
                try:
                    context.port.stage.close()
                except Exception as error:
                    context.closing_failed(error)

    def closing_failed(self, error: Exception) -> None:
        self.session.warn(f"{self.name}: closing it raised {error!r}")

    def _cut_short(self, names: Collection[str]) -> None:
        if not names:
            return
        message = (
            f"closing cut the clean-up of {', '.join(names)} short after {self.session.options.close_timeout:g} "
            "seconds; to wait longer for `finally` blocks, use with_options(close_timeout=...)"
        )
        if self.session.abandoned:  # from a callback, so that a filter that raises does not stop the closing
            asyncio.get_running_loop().call_soon(warnings.warn, message, PipelineWarning)
        else:
            self.session.warn(message)

    async def aclose(self) -> None:
        self.close()
        contexts = list(self._subtree())
        tasks = {task: context.name for context in contexts for task in context._tasks if not task.done()}
        if tasks or any(context._lingering for context in contexts):
            names = []
            try:
                async with asyncio.timeout(self.session.options.close_timeout):
                    if tasks:
                        await asyncio.wait(tasks)
                    for future in [future for context in contexts for future in context._lingering]:
                        await threads.finished(future)
            except TimeoutError:
                names = [name for task, name in tasks.items() if task.cancel()]
            self._cut_short(dict.fromkeys(names + [context.name for context in contexts if context._is_cut()]))
        # Only now: had this wait been cancelled, whoever closes the parent would take it over.
        if self.parent is not None:
            self.parent._children.pop(self, None)
        for context in contexts:  # so that buffers are freed without the cycle collector
            context.port = None
            context._children.clear()
            context._listeners.clear()


def start_task(work: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
    task = asyncio.get_running_loop().create_task(work, name=f"asyncpipe {name}")
    task._log_destroy_pending = False  # type: ignore[attr-defined]  # a loop may be closed under a pipeline
    return task


def stop_task(task: asyncio.Task[None]) -> None:
    if task.get_loop().is_closed():
        try:
            task.get_coro().close()
        except (RuntimeError, ValueError):  # it awaits in a `finally` block, or is the one being collected
            return
    elif not task.cancelling():  # a second cancellation would abort the user's `finally` block
        task.cancel()
