"""A private event loop on a daemon thread, for a plain `for` and for `background=True`."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable
from time import monotonic

from asyncpipe.engine.context import GRACE

_live: "set[LoopThread]" = set()


class LoopThread:
    def __init__(self, on_exit: Callable[[], None]) -> None:
        """`on_exit` is called if the interpreter ends first, and must lead to `stop`."""
        self.loop = asyncio.new_event_loop()
        self.gone: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.on_exit: Callable[[], None] | None = on_exit
        self._thread = threading.Thread(target=self._run, name="asyncpipe-loop", daemon=True)
        _live.add(self)
        self._thread.start()

    def stop(self) -> None:
        """On the loop."""
        self.on_exit = None
        self.loop.stop()

    def join(self, seconds: float) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join(seconds)

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
                while self.on_exit is not None:
                    # A task that raises one of these also stops the loop. Whoever owns the task reports it.
                    with contextlib.suppress(KeyboardInterrupt, SystemExit):
                        runner.get_loop().run_forever()
        finally:
            _live.discard(self)
            self.gone.set_result(None)


@atexit.register
def _end_all() -> None:
    threads, deadline = list(_live), monotonic() + GRACE
    for thread in threads:
        if (on_exit := thread.on_exit) is not None:
            on_exit()
    with contextlib.suppress(KeyboardInterrupt):
        for thread in threads:
            thread.join(max(0.0, deadline - monotonic()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_live.clear)
