"""Keeps a second writer out of a remote folder. A lock on the disk does that for one machine, and this for all."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._io.paths import digest_of_names
from asyncpipe._sinks.places import Place
from asyncpipe._util import threads


@dataclass
class Timing:
    """The seconds of a lease. Any thread reads the one instance, `TIMING`; only tests change it."""

    beat: float = 3.0  # Between two renewals.
    patience: float = 10.0  # A lease that stays the same for so long is a dead writer's.


TIMING = Timing()


class Lease:
    """An object that a live writer keeps changing. It holds the writer's machine, the writer, and a count.

    A writer that finds another machine's lease watches it, and takes it over unless it changes. One that has lost its
    lease, as after a long pause, learns that before its next commit. The methods block, and belong to one thread.
    """

    def __init__(self, place: Place, name: str, lock: Path, refusal: Callable[[], Exception]) -> None:
        """The caller holds `lock`, so a lease that was taken under that same lock is over."""
        self._place = place
        self._name = name
        self._refusal = refusal
        self._machine = digest_of_names(socket.gethostname(), str(lock), str(lock.parent.stat().st_ino)).encode()
        self._owner = b"%b %b " % (self._machine, os.urandom(8).hex().encode())
        self._count = 0
        self._released = threading.Event()
        self._renewing: Callable[[], object] | None = None  # It waits for the thread that renews it.

    def wait_until_free(self, cancel_token: CancelToken) -> None:
        """Raise if another writer is alive. It changes nothing."""
        first = self._place.read(self._name)
        deadline = monotonic() + TIMING.patience
        while first is not None and not first.startswith(self._machine) and monotonic() < deadline:
            cancel_token.sleep(TIMING.beat / 4)
            latest = self._place.read(self._name)
            if latest is None:
                return
            if latest != first:
                raise self._refusal()

    def take(self) -> None:
        self._renew()
        self._renewing = threads.submit(self._keep).result

    def check(self) -> None:
        if not self._is_ours():
            raise self._refusal()

    def release(self) -> None:
        if self._renewing is not None:
            self._released.set()
            self._renewing()
            with contextlib.suppress(Exception):  # The next writer then takes it over.
                if self._is_ours():
                    self._place.remove(self._name)

    def _is_ours(self) -> bool:
        return (self._place.read(self._name) or b"").startswith(self._owner)

    def _renew(self) -> None:
        self._count += 1
        self._place.write(self._name, b"%b%d" % (self._owner, self._count))

    def _keep(self) -> None:
        while not self._released.wait(TIMING.beat):
            with contextlib.suppress(Exception):  # If the storage stays away, the next commit says so.
                if not self._is_ours():
                    return
                self._renew()
