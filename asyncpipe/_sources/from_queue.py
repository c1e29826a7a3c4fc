"""`from_queue`: a live source over a queue of asyncio, of threads or of anyio."""

import asyncio
import queue
from dataclasses import dataclass
from typing import Any

import anyio

from asyncpipe._checkpoint.marks import Mark, Unsaveable
from asyncpipe._checkpoint.schemas import Either, Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.draining import Drained
from asyncpipe._engine.node import Node
from asyncpipe._engine.stage import Stage

_EMPTY = asyncio.QueueEmpty, queue.Empty, anyio.WouldBlock
# Queues can be shut down from Python 3.13 on.
_SHUT_DOWN = getattr(asyncio, "QueueShutDown", anyio.EndOfStream), getattr(queue, "ShutDown", anyio.EndOfStream)
_ENDED = anyio.EndOfStream, anyio.ClosedResourceError, *_SHUT_DOWN

_POLL_SECONDS = 0.0005, 0.01  # The first pause, and the longest.


def checked_queue(value: Any) -> Any:
    if (not hasattr(value, "get_nowait") and not hasattr(value, "receive")) or isinstance(value, type):
        raise TypeError(
            f"queue must be an asyncio.Queue, a queue.Queue or an anyio receive stream, not {type(value).__name__}"
        )
    return value


@dataclass(eq=False, repr=False)
class FromQueue(Node):
    """The immutable node of `from_queue`. Every pass takes elements out of the user's one `queue`."""

    kind = "from_queue"
    reads_iterable = True
    stops_itself = True

    queue: Any
    sentinels: tuple[Any, ...]  # One, or none.

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _FromQueueStage(self, context)

    def state_schema(self) -> Schema:
        return Either()

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"sentinels": self.sentinels}

    def is_replayable(self) -> bool:
        return False


class _FromQueueStage(Stage):
    """Takes only as many elements as it is asked for, and holds none. It runs on the loop.

    It waits in the queue's own way only if that is async and belongs to the user's loop. Otherwise it polls: a thread
    that blocked in `get` could not be stopped, and would take an element after the pass had ended.
    """

    def __init__(self, node: FromQueue, context: Context) -> None:
        super().__init__(context)
        source = node.queue
        self._sentinels = node.sentinels
        self._get_nowait = getattr(source, "get_nowait", None) or getattr(source, "receive_nowait", None)
        self._get = source.get if isinstance(source, asyncio.Queue) else getattr(source, "receive", None)
        self._unsaveable = Unsaveable(f"{context.name} cannot be saved, since a queue cannot be read again")
        self._waiting: anyio.CancelScope | None = None
        self._ended = False
        context.declare_live()

    async def pull(self, n: int) -> list[Any]:
        run: list[Any] = []
        pause, longest_pause = _POLL_SECONDS
        while not run and not self._ended:
            if self.context.session.is_draining:
                raise Drained
            try:
                self._take_ready(run, n)
                if run or self._ended:
                    break
                if self._get is None or (self.context.session.has_own_loop and self._get_nowait is not None):
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, longest_pause)
                    continue
                # Unlike asyncio, anyio never cancels a task that has just been handed an element.
                with anyio.CancelScope() as self._waiting:
                    self._add(run, await self._get())
                self._take_ready(run, n)
            except _ENDED:
                self._ended = True
        return run

    def mark(self) -> Mark:
        return Mark(self.position, self._unsaveable)

    def begin_drain(self) -> None:
        if self._waiting is not None:
            self._waiting.cancel()

    def _take_ready(self, run: list[Any], n: int) -> None:
        try:
            while (
                self._get_nowait is not None and len(run) < n and not (self._ended or self.context.session.is_draining)
            ):
                self._add(run, self._get_nowait())
        except _EMPTY:
            return

    def _add(self, run: list[Any], element: Any) -> None:
        if self._sentinels and _is_same(element, *self._sentinels):
            self._ended = True
        else:
            run.append(element)


def _is_same(element: Any, sentinel: Any) -> bool:
    """Equality serves for a sentinel that has come from another process."""
    try:
        return element is sentinel or (type(element) is type(sentinel) and bool(element == sentinel))
    except Exception:  # They hold arrays.
        return False
