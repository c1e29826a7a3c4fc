"""A private event loop on a daemon thread, for a plain `for` and for `background=True`."""

import _thread
import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import queue
import threading
from collections.abc import Callable
from time import monotonic

from asyncpipe._util.tasks import call_unless_closed

_POLL_SECONDS = 0.25  # On Windows, Ctrl-C does not interrupt a wait.

_live: "set[LoopThread]" = set()


def wait_briefly(signals: queue.SimpleQueue[None]) -> None:
    """Wait for an item, but return now and then so that a pending Ctrl-C is raised."""
    try:  # noqa: SIM105  # Ctrl-C would be raised inside `suppress`, and so be chained to `Empty`
        signals.get(timeout=_POLL_SECONDS)
    except queue.Empty:
        pass


class LoopThread:
    """A thread that makes a loop and runs it until `stop`, and that never holds up the interpreter's exit for long.

    Its methods work on any thread, and may be interrupted by Ctrl-C and called again. anyio's portal would not do: it
    waits on locks that are written in Python, which a Ctrl-C can leave broken.
    """

    def __init__(self, on_exit: Callable[[], None], exit_timeout: float) -> None:
        """If the interpreter exits first, `on_exit` is called, and must lead to `stop` within `exit_timeout`."""
        self.finished: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.on_exit: Callable[[], None] | None = on_exit
        self.exit_timeout = exit_timeout
        self._loop: asyncio.AbstractEventLoop | None = None
        self._error: Exception | None = None
        self._serving = False
        self._launched = threading.Lock()
        self._started: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="asyncpipe-loop", daemon=True)

    def start(self) -> asyncio.AbstractEventLoop:
        """The loop, once there is one. Calling it again starts no second thread."""
        # Ctrl-C inside `Thread.start` can leave its lock held or released twice, so a bare thread makes that call.
        _thread.start_new_thread(self._launch, ())
        while self._loop is None:
            if self._error is not None:
                raise self._error
            wait_briefly(self._started)
        return self._loop

    def stop(self) -> None:
        self.on_exit = None
        if self._loop is not None:
            call_unless_closed(self._loop, self._stop_serving)

    def join(self, seconds: float) -> None:
        if self._loop is not None and threading.current_thread() is not self._thread:
            self._thread.join(seconds)

    def _launch(self) -> None:
        if not self._launched.acquire(blocking=False):
            return
        try:
            self._thread.start()
        except RuntimeError as error:
            self._error = error
            self.finished.set_result(None)
            return
        # glibc gives a new thread the heap of the thread that ended last. If this one ended first, the next pass's
        # launcher would get the loop's heap, and that pass would have to fault in all its memory afresh.
        self._ended.get()

    def _stop_serving(self) -> None:
        if self._serving:  # Stopping it later would cut the runner's own clean-up short.
            asyncio.get_running_loop().stop()

    def _run(self) -> None:
        _live.add(self)
        try:
            with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
                self._serving = True
                self._loop = runner.get_loop()
                self._started.put(None)
                while self.on_exit is not None:
                    # A task that raises one of these also stops the loop. Whoever owns the task reports it.
                    with contextlib.suppress(KeyboardInterrupt, SystemExit):
                        self._loop.run_forever()
                self._serving = False
        except OSError as error:  # No descriptors are left for a loop.
            self._error = error
        finally:
            _live.discard(self)
            self.finished.set_result(None)
            self._ended.put(None)


@atexit.register
def _end_all() -> None:
    threads = list(_live)
    began = monotonic()
    for thread in threads:
        on_exit = thread.on_exit
        if on_exit is not None:
            on_exit()
    with contextlib.suppress(KeyboardInterrupt):
        for thread in threads:
            thread.join(max(0.0, began + thread.exit_timeout - monotonic()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_live.clear)
