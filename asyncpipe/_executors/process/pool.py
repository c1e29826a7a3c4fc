"""The worker processes of one pass. The package's docstring describes the design."""

import asyncio
import concurrent.futures
import contextlib
import math
import select
import socket
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from asyncpipe._engine.failures import Failure
from asyncpipe._executors.process.function_payload import FunctionPayload
from asyncpipe._executors.process.launcher import Launcher
from asyncpipe._executors.process.registry import registry
from asyncpipe._executors.process.results import load_error, worker_failure
from asyncpipe._executors.process.sharing import Needs
from asyncpipe._executors.process.transport import Transport
from asyncpipe._executors.process.worker import ipc
from asyncpipe._executors.process.worker_process import WorkerProcess, describe_exit
from asyncpipe._executors.work_queue import Call, Chunker, WorkQueue
from asyncpipe._util import threads
from asyncpipe._util.tasks import call_unless_closed
from asyncpipe.errors import WorkerError

_CHUNK_SECONDS = 0.025  # of work in a chunk: long enough to hide the cost of sending it, short enough to feel prompt
_MAX_CHUNK_SECONDS = 0.1
_LOOKAHEAD_CHUNKS = 4  # for each worker: one running, one in its socket, one being read, and one to spare
_STALL_MARGIN_SECONDS = 0.03  # a worker has stalled once it has been silent for this long beyond its two chunks' time
_MAX_UNEXPLAINED_DEATHS = 3  # for each worker, with no result in between, before the pool gives up

_POLL_SECONDS = 0.01  # how soon a polling thread notices that it should stop, or watch for writing too
_CALLBACK_WAIT_SECONDS = 0.1  # how soon it notices that it should stop, if the loop never runs its callback


class ProcessPool:
    """`Workers` that make a queue's calls in worker processes, one call at a time in each.

    Until the pool closes, every call that it has taken is in exactly one place: in the chunker, with the transport,
    pending in a live or a dying worker, or in the queue's `done`. The pool runs on the queue's loop and never blocks
    it. Pickling large values and waiting for a process to end are done on threads, which the queue's owner waits for
    when it closes.
    """

    kind = "process"

    def __init__(
        self,
        queue: WorkQueue,
        needs: Needs | None = None,
        *,
        close_message: Any = None,
        close_timeout: float = 2.0,
        make_payload: Callable[[], FunctionPayload] | None = None,
    ) -> None:
        """On closing, each worker gets `close_message`, unless that is None, as the argument of one last call.

        `close_timeout` is the seconds allowed for that call. `make_payload` is for the `Launcher`.
        """
        self._queue = queue
        self._close_message = close_message
        self._close_timeout = close_timeout
        self._chunker = Chunker(queue)
        self._chunk_seconds = _CHUNK_SECONDS
        self._transport = Transport(queue, self._chunker, self._on_packed)
        self._launcher = Launcher(queue, needs or Needs(), self.wake, make_payload)
        self._workers: dict[WorkerProcess, _SocketWatcher] = {}
        # The workers that are being reaped, each with the number of the call for whose timeout it was killed, if any.
        self._dying: dict[WorkerProcess, int | None] = {}
        self._unexplained_deaths = 0  # since the last result; deaths that no call can be blamed for
        self._progress_timer: asyncio.TimerHandle | None = None
        self._closed = False

    @property
    def lookahead(self) -> float:
        return _LOOKAHEAD_CHUNKS * self._chunk_seconds

    @property
    def worker_count(self) -> int:
        """The most calls that can be running now. It is below the limit while other pools have the workers."""
        return len(self._workers)

    def wake(self) -> None:
        if self._closed:
            return
        while worker := self._launcher.take_worker():
            on_readable = partial(self._on_readable, worker)
            self._workers[worker] = _SocketWatcher(self._queue.loop, worker.socket, on_readable)
            self._watch_for_writing(worker)
            self._queue.notify()  # so that the stage sees the new `worker_count`
        self._release_workers()
        if self._chunker:
            self._feed()
        self._ask_for_workers()

    def retire(self) -> None:
        self._chunker.retire()
        self.wake()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._progress_timer is not None:
            self._progress_timer.cancel()
        workers = list(self._workers)
        for worker in workers:
            self._remove(worker)
        self._chunker.close()
        self._transport.close()

        has_close_message = self._close_message is not None
        unfinished = [worker for worker in workers if worker.is_busy or has_close_message]
        try:
            self._launcher.close()
            for worker in workers:
                if worker.pending:
                    worker.recall(keep_oldest=False)
                elif worker not in unfinished:
                    registry.release(worker)
            if unfinished:
                releasing = registry.run_on_thread(
                    registry.release_when_free, unfinished, self._close_message, self._close_timeout
                )
                self._queue.owner.wait_at_close(releasing, cut=has_close_message)
        except RuntimeError:  # no thread can be started, as when the interpreter is exiting
            for worker in unfinished:
                worker.kill()

    def _remove(self, worker: WorkerProcess) -> None:
        self._workers.pop(worker).stop()
        self._transport.packing_for.discard(worker)

    def _is_busy(self, worker: WorkerProcess) -> bool:
        return worker.is_busy or worker in self._transport.packing_for

    def _fail(self, error: BaseException) -> None:
        """Give up: no more calls can be made."""
        self._queue.fatal_error = error
        self._queue.notify()
        self.close()

    # Sending calls

    def _current_limit(self) -> int:
        return 0 if self._chunker.retired and not self._chunker else self._queue.limit.value

    def _release_workers(self) -> None:
        """Release the free workers that are beyond the limit or are wanted elsewhere."""
        limit = self._current_limit()
        wanted_elsewhere = self._launcher.wanted_elsewhere
        if len(self._workers) <= limit and not wanted_elsewhere:
            return
        for worker in list(self._workers):
            if not self._is_busy(worker) and (len(self._workers) > limit or worker in wanted_elsewhere):
                self._remove(worker)
                self._launcher.release(worker)
                self._queue.notify()

    def _ask_for_workers(self) -> None:
        """Ask for as many workers as would have a call, within the limit."""
        launcher = self._launcher
        busy = sum(map(self._is_busy, self._workers))
        wanted = min(self._current_limit(), busy + len(self._chunker))
        launcher.want(wanted)
        # A failure to launch ends the pass only when there is no worker left to carry on.
        if wanted and launcher.error is not None and not launcher.has_worker:
            self._fail(launcher.take_error())

    def _feed(self) -> None:
        """Give each worker a chunk to run, and then a second one to wait in its socket."""
        chunker = self._chunker
        self._chunk_seconds = self._choose_chunk_seconds()
        length = chunker.chunk_length(self._chunk_seconds)
        within_limit = list(self._workers)[: self._queue.limit.value]
        wanted_elsewhere = self._launcher.wanted_elsewhere
        ready = [
            worker
            for worker in within_limit
            if not worker.is_loading and not worker.is_recalling and worker not in wanted_elsewhere
        ]

        for worker in ready:
            # When calls are short, as at the end, they are shared out evenly so that all workers finish together. A
            # share is at least an eighth of a chunk, or messages would cost more than the calls in them.
            even_share = math.ceil(len(chunker) / len(within_limit))
            share = min(length, max(length // 8, even_share))
            # This repeats only if a chunk could not be pickled.
            while not self._is_busy(worker) and (calls := chunker.take(share)):
                self._send(worker, calls)

        # Nothing is sent ahead until the calls' duration is known, or while isolated calls need to run alone.
        if not chunker.has_timing or chunker.isolated:
            return
        # Only a whole chunk is worth sending ahead, and the last two for each worker are kept for sharing out evenly.
        minimum_waiting = 2 * len(within_limit) * length if self._queue.input_ended else length
        packing_for = self._transport.packing_for
        for worker in ready:
            wants_chunk = len(worker.pending) <= length and not worker.has_stalled and worker not in packing_for
            if wants_chunk and len(chunker) >= minimum_waiting and (calls := chunker.take(length)):
                self._send(worker, calls)

    def _choose_chunk_seconds(self) -> float:
        """How much work to put in a chunk.

        Sending a chunk costs the parent about 1 ms of CPU, which competes with the workers, so CPU-bound calls get
        longer chunks. That is done only if the results go into batches, where nobody waits for a single one, and a
        chunk is no longer than the pass so far, so that the first batches still come quickly.
        """
        queue = self._queue
        cpu_bound = queue.cpu_time >= queue.call_time / 2
        if queue.batch_layout is None or not cpu_bound:
            return _CHUNK_SECONDS
        seconds_so_far = queue.call_time / queue.limit.value
        return min(max(seconds_so_far, _CHUNK_SECONDS), _MAX_CHUNK_SECONDS)

    def _send(self, worker: WorkerProcess, calls: list[Call]) -> None:
        self._transport.send(worker, calls)
        self._watch_chunk(worker)

    def _on_packed(self, worker: WorkerProcess) -> None:
        if worker in self._workers:
            self._watch_chunk(worker)
        self.wake()

    def _watch_chunk(self, worker: WorkerProcess) -> None:
        self._watch_for_writing(worker)
        if self._progress_timer is None:
            delay = min(_CHUNK_SECONDS, self._queue.timeout or _CHUNK_SECONDS)
            self._progress_timer = self._queue.loop.call_later(delay, self._check_progress)

    def _watch_for_writing(self, worker: WorkerProcess) -> None:
        self._workers[worker].watch_writable(enabled=worker.has_unsent)

    # Receiving results

    def _on_readable(self, worker: WorkerProcess) -> None:
        """Called when the worker's socket can be read, or can take more of an unfinished message."""
        if worker not in self._workers:
            return
        try:
            self._handle_messages(worker)
        except EOFError:
            self._reap(worker, timed_out_call=None)
            return
        self._watch_for_writing(worker)
        if worker.load_error is not None:
            self._remove(worker)
            self._queue.owner.wait_at_close(registry.run_on_thread(registry.terminate, worker))
            self._fail(load_error(self._queue.name, worker.load_error))
        self.wake()

    def _handle_messages(self, worker: WorkerProcess) -> bool:
        """Handle the messages that have arrived, and return whether there were any. Raises `EOFError` on a death."""
        messages = worker.poll()
        for message in messages:
            if message[0] == ipc.RESULTS:
                _, outcomes, seconds, cpu_seconds, large_pickle = message
                if large_pickle:
                    tag, _, *rest = outcomes[-1]
                    outcomes[-1] = (tag, large_pickle, *rest)
                self._unexplained_deaths = 0
                self._transport.receive(worker, outcomes, seconds, cpu_seconds)
            elif message[0] == ipc.RECALLED:
                _, last_kept, _ = message
                self._chunker.put_back(self._transport.take_back(worker, after=last_kept))
        return bool(messages)

    # Stalls, timeouts and deaths

    def _check_progress(self) -> None:
        """Kill the workers whose calls have timed out, and recall calls from those that have stalled.

        This runs on a timer for as long as any call is pending.
        """
        queue = self._queue
        now = monotonic()
        delay = self._chunk_seconds
        busy = [worker for worker in self._workers if worker.pending]
        # With no free worker to take them, calls may as well wait behind one that takes no longer than calls do.
        all_busy = len(busy) == len(self._workers)
        usual_call_seconds = queue.call_time / queue.call_count if all_busy and queue.call_count else 0.0

        for worker in busy:
            number, started = worker.status()
            if queue.timeout is not None:
                in_call = number > 0
                if in_call and now - started >= queue.timeout:
                    self._reap(worker, timed_out_call=number)
                    continue
                delay = min(delay, started + queue.timeout - now if in_call else queue.timeout)

            allowed_silence = _STALL_MARGIN_SECONDS + 2 * self._chunk_seconds
            holds_unsent_outcomes = number > worker.oldest_number  # a recall makes it send them
            if not holds_unsent_outcomes:
                allowed_silence += 2 * usual_call_seconds
            if len(worker.pending) > 1 and not worker.has_stalled and now - worker.silent_since > allowed_silence:
                worker.recall(keep_oldest=True)
        self._progress_timer = queue.loop.call_later(delay, self._check_progress) if busy else None

    def _reap(self, worker: WorkerProcess, *, timed_out_call: int | None) -> None:
        """Make sure on a thread that the worker's process has gone, and then call `_on_exit`.

        Its calls cannot go to other workers any sooner, because it may still write to their shared memory.
        """
        self._remove(worker)
        if timed_out_call is not None:
            worker.kill()
            with contextlib.suppress(EOFError):
                while self._handle_messages(worker):  # keep the results that it had already sent
                    continue
        self._dying[worker] = timed_out_call

        def on_terminated(future: concurrent.futures.Future[int]) -> None:
            call_unless_closed(self._queue.loop, self._on_exit, worker, future.result())

        termination = registry.run_on_thread(registry.terminate, worker)
        termination.add_done_callback(on_terminated)
        self._queue.owner.wait_at_close(termination)

    def _on_exit(self, worker: WorkerProcess, exit_code: int) -> None:
        """Fail the call that the dead worker was making, and put its other pending calls back."""
        timed_out_call = self._dying.pop(worker)
        if self._closed:
            return
        self._launcher.forget(worker)
        queue = self._queue
        number = timed_out_call or worker.status().call_number
        was_unpickling = number < 0  # so any call of that chunk may be the cause
        offset = abs(number) - worker.oldest_number
        calls = self._transport.take_back(worker, after=0)

        if not 0 <= offset < len(calls):
            self._count_unexplained_death(worker, exit_code)
        elif timed_out_call is not None:
            index, _ = calls.pop(offset)
            self._chunker.post(index, Failure(queue.timeout_error()))
        elif not was_unpickling or len(calls) == 1:
            index, _ = calls.pop(offset)
            message = f"the worker process died on this element ({describe_exit(exit_code)})"
            self._chunker.post(index, worker_failure(queue.name, message))

        if not self._closed:
            self._chunker.put_back(calls, isolate=was_unpickling)
            self.wake()

    def _count_unexplained_death(self, worker: WorkerProcess, exit_code: int) -> None:
        """Give up if workers keep dying outside any call, since their replacements would die for ever too."""
        queue = self._queue
        self._unexplained_deaths += 1
        if self._unexplained_deaths >= _MAX_UNEXPLAINED_DEATHS * queue.limit.value:
            when = "while starting or loading the function" if worker.is_loading else "between calls"
            self._fail(WorkerError(f"{queue.name}: worker processes keep dying {when} ({describe_exit(exit_code)})"))


class _SocketWatcher:
    """Calls `callback` on the loop whenever a socket can be read or, if asked, written, and never after `stop`.

    It is used on the loop. If the loop cannot watch sockets, as the default one on Windows cannot, a thread polls.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, sock: socket.socket, callback: Callable[[], None]) -> None:
        self._loop = loop
        self._descriptor = sock.fileno()
        self._callback = callback
        self._watching_writable = False
        self._stopped = False
        self._callback_done: threading.Event | None = None  # None unless a thread polls
        try:
            loop.add_reader(self._descriptor, callback)
        except NotImplementedError:
            self._callback_done = threading.Event()
            threads.start(partial(self._poll, self._callback_done))

    def watch_writable(self, *, enabled: bool) -> None:
        if enabled == self._watching_writable or self._stopped:
            return
        self._watching_writable = enabled
        if self._callback_done is not None:
            return  # the polling thread reads the flag
        if enabled:
            self._loop.add_writer(self._descriptor, self._callback)
        else:
            self._loop.remove_writer(self._descriptor)

    def stop(self) -> None:
        """Stop watching. This must be called before the socket is closed."""
        self._stopped = True
        if self._callback_done is not None:
            self._callback_done.set()
        elif not self._loop.is_closed():
            self._loop.remove_reader(self._descriptor)
            if self._watching_writable:
                self._loop.remove_writer(self._descriptor)

    def _poll(self, callback_done: threading.Event) -> None:
        def run_callback() -> None:
            if not self._stopped:
                self._callback()
            callback_done.set()

        watched = [self._descriptor]
        with contextlib.suppress(OSError, RuntimeError):  # the socket, or the loop, has closed
            while not self._stopped:
                readable, writable, _ = select.select(
                    watched, watched if self._watching_writable else [], [], _POLL_SECONDS
                )
                if readable or writable:
                    # The socket stays ready until the callback has run, so polling before then would spin.
                    callback_done.clear()
                    self._loop.call_soon_threadsafe(run_callback)
                    while not callback_done.wait(_CALLBACK_WAIT_SECONDS) and not self._stopped:
                        continue
