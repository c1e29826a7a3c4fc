"""The worker processes of one pass: keeps them fed, and deals with those that stall or die. It runs on the loop."""

import asyncio
import concurrent.futures
import contextlib
from functools import partial
from time import monotonic
from typing import Any

from asyncpipe._engine.failures import Failure
from asyncpipe._executors.chunker import Chunker
from asyncpipe._executors.process import idle_workers
from asyncpipe._executors.process.child import Child, cause_of_death
from asyncpipe._executors.process.launcher import Launcher
from asyncpipe._executors.process.results import problem
from asyncpipe._executors.process.transport import Transport
from asyncpipe._executors.process.watch import Watch
from asyncpipe._executors.process.worker.channel import RECALLED, RESULTS
from asyncpipe._executors.work_queue import WorkQueue
from asyncpipe.errors import WorkerError

_CHUNK_SECONDS = 0.025
_LONG_CHUNK_SECONDS = 0.1
_STALL = 0.03  # of silence beyond two chunks' time, after which a worker's other calls should no longer wait for it
_BLAMELESS_DEATHS = 3  # in a row and for each worker, before giving up


class ProcessPool:
    kind = "process"

    def __init__(self, board: WorkQueue, *, close_message: Any = None, close_timeout: float = 2.0) -> None:
        """On closing, each worker gets `close_message`, unless that is None, as the argument of one last call.

        `close_timeout` is the seconds allowed for that call.
        """
        self._board = board
        self._backlog = Chunker(board, _CHUNK_SECONDS)
        self._courier = Transport(board, self._backlog)
        self._hiring = Launcher(board, self.wake)
        self._watches: dict[Child, Watch] = {}
        self._dying: dict[Child, int | None] = {}  # the call for whose timeout it was killed
        self._blameless = 0
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False
        self.farewell = close_message  # if set, each worker gets it as the argument of a last call, on closing
        self.patience = close_timeout  # seconds for that call, or for a worker that is still loading its function

    @property
    def lookahead(self) -> float:
        return 4 * self._backlog.seconds

    def wake(self) -> None:
        if self._closed:
            return
        while self._hiring.arrivals:
            child = self._hiring.arrivals.popleft()
            self._watches[child] = Watch(self._board.loop, child.channel.socket, partial(self._hear, child))
            self._watches[child].write(bool(child.channel.unsent))
        if len(self._watches) != self._board.limit.value or self._backlog.retired:
            self._resize()
        if self._backlog:
            self._feed()

    def retire(self) -> None:
        self._backlog.retired = True
        self.wake()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._timer is not None:
            self._timer.cancel()
        children = list(self._watches)
        for child in children:
            self._watches.pop(child).stop()
        self._backlog.clear()
        self._courier.close()
        busy = [child for child in children if child.pending or child.recalling or self.farewell is not None]
        try:
            self._hiring.close()
            for child in children:
                if child.pending:
                    child.recall(spare_one=False)
                elif child not in busy:
                    idle_workers.keep(child)
            if busy:
                recovery = idle_workers.errand(idle_workers.recover, busy, self.farewell, self.patience)
                self._board.owner.linger(recovery, cut=self.farewell is not None)
        except RuntimeError:  # no thread can be started, as when the interpreter is exiting
            for child in busy:
                child.kill()

    def _resize(self) -> None:
        backlog, hiring, watches = self._backlog, self._hiring, self._watches
        limit = 0 if backlog.retired and not backlog else self._board.limit.value
        for child in [child for child in watches if not child.pending and not child.recalling]:
            if len(watches) > limit:
                watches.pop(child).stop()
                idle_workers.keep(child)
        calls = len(backlog) + sum(len(child.pending) for child in watches)
        if (missing := min(limit, calls) - len(watches) - len(self._dying)) > 0:
            hiring.hire(missing)
            if hiring.error is not None and not (watches or self._dying or hiring.arrivals):
                error, hiring.error = hiring.error, None
                self._break(error)

    def _feed(self) -> None:
        self._backlog.seconds = self._chunk_seconds()
        backlog, length = self._backlog, self._backlog.chunk_length()
        team = list(self._watches)[: self._board.limit.value]
        ready = [child for child in team if not child.unanswered and not child.recalling]
        for child in ready:
            # Short of work, as at the end, each takes its share of what is left, so that all finish together.
            share = min(length, max(length // 8, -(-len(backlog) // len(team))))
            while not child.pending and (calls := backlog.take(share)):
                self._send(child, calls)
        # The next chunk waits in the worker's socket. Only a whole one is worth sending ahead.
        least = length * (2 * len(team) if self._board.input_ended else 1)
        for child in ready if backlog.measured and not backlog.suspects else ():
            queues = len(child.pending) <= length and least <= len(backlog) and not child.stalled
            if queues and (calls := backlog.take(length)):
                self._send(child, calls)

    def _chunk_seconds(self) -> float:
        """Each chunk costs the loop most of a millisecond, which calls that compute would have had.

        Their chunks grow as the pass lasts, if the results go into batches, where nobody waits for a single one.
        """
        board = self._board
        if board.batch_layout is None or board.cpu_time < board.call_time / 2:
            return _CHUNK_SECONDS
        return min(max(board.call_time / board.limit.value, _CHUNK_SECONDS), _LONG_CHUNK_SECONDS)

    def _send(self, child: Child, calls: list[tuple[int, Any]]) -> None:
        self._courier.send(child, calls)
        self._watches[child].write(bool(child.channel.unsent))
        if self._timer is None:
            self._timer = self._board.loop.call_later(min(_CHUNK_SECONDS, self._board.timeout or 1.0), self._inspect)

    def _hear(self, child: Child) -> None:
        if child not in self._watches:
            return
        try:
            self._read(child)
        except EOFError:
            self._bury(child, None)
            return
        self._watches[child].write(bool(child.channel.unsent))
        if child.refusal is not None:
            self._watches.pop(child).stop()
            self._board.owner.linger(idle_workers.errand(idle_workers.end, child))
            reason = f"{self._board.name}: the function cannot be loaded in a worker process:\n{child.refusal}"
            self._break(WorkerError(reason))
        self.wake()

    def _read(self, child: Child) -> bool:
        messages = child.messages()
        for message in messages:
            if message[0] == RESULTS:
                self._blameless = 0
                self._courier.receive(child, *message[1:])
            elif message[0] == RECALLED:
                self._backlog.put_back(self._courier.take_back(child, message[1]))
        return bool(messages)

    def _inspect(self) -> None:
        board, now, pause = self._board, monotonic(), self._backlog.seconds
        busy = [child for child in self._watches if child.pending]
        usual = board.call_time / board.call_count if board.call_count and len(busy) == len(self._watches) else 0.0
        for child in busy:
            number, since = child.running()
            if board.timeout is not None:
                if number > 0 and now - since >= board.timeout:
                    self._bury(child, number)
                    continue
                pause = min(pause, since + board.timeout - now if number > 0 else board.timeout)
            # Queued calls may as well stay while everyone is busy and this is how long calls take.
            patience = _STALL + 2 * (self._backlog.seconds + (0.0 if number > child.oldest else usual))
            if len(child.pending) > 1 and not child.stalled and now - child.heard > patience:
                child.recall(spare_one=True)
        self._timer = board.loop.call_later(pause, self._inspect) if busy else None

    def _bury(self, child: Child, overdue: int | None) -> None:
        """Its calls go to others only once it has gone, for until then it may write to their shared memory."""
        self._watches.pop(child).stop()
        if overdue is not None:
            child.kill()
            with contextlib.suppress(EOFError):
                while self._read(child):
                    continue
        self._dying[child] = overdue

        def gone(ending: concurrent.futures.Future[int]) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._board.loop.call_soon_threadsafe(self._mourn, child, ending.result())

        ending = idle_workers.errand(idle_workers.end, child)
        ending.add_done_callback(gone)
        self._board.owner.linger(ending)

    def _mourn(self, child: Child, code: int) -> None:
        overdue = self._dying.pop(child)
        if self._closed:
            return
        board, number = self._board, overdue or child.running()[0]
        position = abs(number) - child.oldest
        calls = self._courier.take_back(child, 0)
        if not 0 <= position < len(calls):
            self._blameless += 1
            if self._blameless >= _BLAMELESS_DEATHS * board.limit.value:
                when = "while starting or loading the function" if child.unanswered else "between calls"
                self._break(WorkerError(f"{board.name}: worker processes keep dying {when} ({cause_of_death(code)})"))
        elif overdue:
            self._backlog.post(calls.pop(position)[0], Failure(board.timeout_error()))
        elif number > 0 or len(calls) == 1:
            death = problem(board.name, f"the worker process died on this element ({cause_of_death(code)})")
            self._backlog.post(calls.pop(position)[0], death)
        if not self._closed:
            self._backlog.put_back(calls, suspect=number < 0)
            self.wake()

    def _break(self, error: BaseException) -> None:
        self._board.fatal_error = error
        self._board.notify()
        self.close()
