"""Admission by bytes, so that `ram_budget` holds whatever the limits are and however the elements grow."""

import contextlib
import os
import threading
from collections import deque
from time import monotonic

from asyncpipe._util import threads
from asyncpipe._util.machine import MEMORY_AT_START, available_memory

_TRIFLE = 16 << 20  # below this, nobody asks the system how much memory there is
_FRESH = 10.0  # seconds for which its answer is trusted
_IN_TRANSIT = 2  # elements that are between two buffers, or in the consumer's hands


class MemoryBudget:
    """The bytes that buffers have claimed from one budget. Pipelines on several threads may share it."""

    def __init__(self, size: int | None) -> None:
        self.given = size is not None
        self.claimed = self.held = self.accounts = 0
        self.lock = threading.RLock()  # a finalizer may close a pipeline in the middle of another's entry
        self._size = size or MEMORY_AT_START // 2
        self._asked: float | None = None

    def size(self) -> int:
        if not self.given and (self._asked is None or monotonic() - self._asked > _FRESH):
            self._asked = monotonic()
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                threads.start(self._ask)  # the last answer serves meanwhile
        return self._size

    def _ask(self) -> None:
        self._size = (available_memory() + self.held) // 2


SHARED = MemoryBudget(None)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: MemoryBudget.__init__(SHARED, None))


class BufferUsage:
    """What the buffers at one place of a pipeline hold."""

    def __init__(self) -> None:
        self.bytes = 0
        self.expected: int | None = None  # of the next element: quick to rise and slow to fall
        self.squeezed = False  # the budget is what last bounded one of them


class Reservation:
    """One buffer's bytes. Without a ledger it only counts them."""

    def __init__(self, holdings: BufferUsage, ledger: MemoryBudget | None) -> None:
        self._holdings, self._ledger = holdings, ledger
        self._runs: deque[tuple[int, int]] = deque()  # how many elements, and the size of each
        self._claim = self._booked = 0
        self._enrolled = False
        self.held = self.bytes = 0

    def add(self, count: int, each: int) -> None:
        if not count:
            return
        holdings = self._holdings
        self._runs.append((count, each))
        self.held += count
        self.bytes += count * each
        holdings.bytes += count * each
        expected = holdings.expected or 0
        holdings.expected = each if each >= expected else each + int((expected - each) * 0.95 ** min(count, 512))
        if self.bytes > self._claim and self._ledger is not None:
            self._book(self._ledger, self.bytes)

    def remove(self, count: int) -> None:
        self.held -= count
        while count > 0 and self._runs:
            length, each = self._runs.popleft()
            if length > count:
                self._runs.appendleft((length - count, each))
                length = count
            count -= length
            self.bytes -= length * each
            self._holdings.bytes -= length * each

    def allow(self, wanted: int, pending: int = 0, least_size: int = 0) -> int:
        """How many of `wanted` elements it may have, counting the `pending` ones that are being made. At least one."""
        ledger, holdings = self._ledger, self._holdings
        if ledger is None:
            return wanted
        if holdings.expected is None and ledger.given:
            return 1
        each = max(holdings.expected or 0, least_size, 1)
        need = self.bytes + max(wanted - self.held, pending) * each
        with ledger.lock:
            others = ledger.claimed - self._claim
            free = ledger.size() - others - _IN_TRANSIT * each if ledger.given or others + need > _TRIFLE else need
            holdings.squeezed = need > free
            if need > free:
                wanted = max(1, min(wanted, self.held + (free - self.bytes) // each))
                # Claiming an even share, even if it cannot have it yet, makes the greedier buffers give way.
                fair = min(need, ledger.size() // (ledger.accounts + (not self._enrolled)))
                need = max(self.bytes + max(wanted - self.held, pending) * each, fair)
            self._book(ledger, need)
        return wanted

    def close(self) -> None:
        self.remove(self.held)
        ledger, self._ledger = self._ledger, None
        if ledger is not None and self._enrolled:
            with ledger.lock:
                self._book(ledger, 0)
                ledger.accounts -= 1

    def _book(self, ledger: MemoryBudget, claim: int) -> None:
        with ledger.lock:
            ledger.accounts += not self._enrolled
            ledger.claimed += claim - self._claim
            ledger.held += self.bytes - self._booked
            self._claim, self._booked, self._enrolled = claim, self.bytes, True
