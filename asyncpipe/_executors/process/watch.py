"""Calls back on the loop when a socket can be read or, if asked, written."""

import asyncio
import contextlib
import select
import socket
import threading
from collections.abc import Callable

from asyncpipe._util import threads


class Watch:
    def __init__(self, loop: asyncio.AbstractEventLoop, connection: socket.socket, ready: Callable[[], None]) -> None:
        self._loop, self._descriptor, self._ready = loop, connection.fileno(), ready
        self._writing = self._stopped = False
        self._handled: threading.Event | None = None
        try:
            loop.add_reader(self._descriptor, ready)
        except NotImplementedError:  # the default loop on Windows
            self._handled = handled = threading.Event()
            threads.start(lambda: self._poll(handled))

    def write(self, wanted: bool) -> None:
        if wanted == self._writing or self._stopped:
            return
        self._writing = wanted
        if self._handled is None and wanted:
            self._loop.add_writer(self._descriptor, self._ready)
        elif self._handled is None:
            self._loop.remove_writer(self._descriptor)

    def stop(self) -> None:
        """Call it before closing the socket."""
        self._stopped = True
        if self._handled is not None:
            self._handled.set()
        elif not self._loop.is_closed():
            self._loop.remove_reader(self._descriptor)
            if self._writing:
                self._loop.remove_writer(self._descriptor)

    def _poll(self, handled: threading.Event) -> None:
        def handle() -> None:
            if not self._stopped:
                self._ready()
            handled.set()

        with contextlib.suppress(OSError, RuntimeError):  # the socket, or the loop, has closed
            while not self._stopped:
                watched = [self._descriptor]
                if any(select.select(watched, watched if self._writing else [], [], 0.01)):
                    handled.clear()
                    self._loop.call_soon_threadsafe(handle)
                    while not handled.wait(0.1) and not self._stopped:
                        continue
