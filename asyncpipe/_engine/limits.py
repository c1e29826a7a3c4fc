"""What bounds a stage that works ahead: limits on counts, which the tuner may change, and a budget of bytes."""

import contextlib
import enum
import math
import os
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Final, NamedTuple

from asyncpipe._util import threads
from asyncpipe._util.machine import MEMORY_AT_START, available_memory, local_ranks

DEFAULT_MAXIMUM = 1 << 16  # Of a limit.

_NEGLIGIBLE_BYTES = 16 << 20  # While all claims together are below this, nobody asks the system for its free memory.
_REFRESH_SECONDS = 10.0  # For how long the system's answer is trusted.
IN_TRANSIT = 2  # Elements that no buffer counts, because they are between two buffers or with the consumer.
_DECAY = 0.95  # How much of an overestimate of the element size is left after each smaller element.
_MAX_DECAY_STEPS = 512  # After so many steps nothing is left.
_AVERAGED_ELEMENTS = 4096


class Autotune(enum.Enum):
    """The type of `AUTOTUNE`, which leaves a parallelism or a buffer size to asyncpipe.

    >>> list(ap.range(3).prefetch(ap.AUTOTUNE))
    [0, 1, 2]
    """

    AUTOTUNE = "AUTOTUNE"

    def __repr__(self) -> str:
        return "AUTOTUNE"

    __str__ = __repr__


AUTOTUNE: Final = Autotune.AUTOTUNE


class CallKnowledge(NamedTuple):
    """What the tuner has found out about the calls under one limit, by changing it. It is immutable."""

    latency: float = 0.0  # Of a call that queues for nothing, or 0 if that is not known.
    knee: float = math.inf  # With more calls at once than this, each only takes longer.
    ceiling: float = math.inf  # With more than this, more of them fail.


class Limit:
    """A parallelism or a buffer size, which stays between its minimum and its maximum.

    Raising it wakes its users at once, and lowering it revokes nothing. It is changed on the pipeline's loop only, and
    any thread may read `value`.
    """

    __slots__ = ("knowledge", "listeners", "maximum", "minimum", "most", "reason", "tunable", "value")

    def __init__(self, value: int, *, tunable: bool = False, minimum: int = 1, maximum: int = DEFAULT_MAXIMUM) -> None:
        self.value = value
        self.tunable = tunable  # False for a value that the user fixed.
        self.minimum = minimum
        self.maximum = maximum
        self.reason = ""  # Why the tuner chose the value.
        self.knowledge = CallKnowledge()
        self.most = DEFAULT_MAXIMUM  # A buffer's part of the memory budget. Its stage may stretch it up to here.
        self.listeners: set[Callable[[], None]] = set()

    def resize(self, value: int) -> None:
        value = max(self.minimum, min(value, self.maximum))
        if value != self.value:
            self.value = value
            for listener in list(self.listeners):
                listener()

    def restart(self, value: int, maximum: int) -> None:
        """Start again from `value` under another maximum, because the calls have moved to another executor."""
        self.maximum = maximum
        self.knowledge = CallKnowledge()
        self.resize(value)


class Placement:
    """The executor that the tuner has chosen for a map with `executor="auto"`. It is changed on the pipeline's loop."""

    def __init__(self, executor: str, barred: set[str]) -> None:
        self.executor = executor
        self.barred = barred  # The executors that the function or its elements cannot go to.
        self.reason = ""
        self.listeners: set[Callable[[], None]] = set()

    def move(self, executor: str, reason: str) -> None:
        self.reason = reason
        if executor != self.executor:
            self.executor = executor
            for listener in list(self.listeners):
                listener()


class MemoryBudget:
    """A `ram_budget`, and how much of it buffers have claimed.

    Admission goes by bytes, so the budget holds whatever the limits are and however the elements grow. Pipelines on
    several threads may share one, and their `Reservation`s change it only while they hold `lock`.
    """

    def __init__(self, size: int | None) -> None:
        """Without a size, it is half of the memory that is free or in buffers, divided among the host's ranks."""
        self.is_explicit = size is not None
        self.claimed = 0  # Bytes that buffers hold or may soon hold.
        self.held = 0
        self.reservations = 0
        self.lock = threading.RLock()  # A finalizer may close one pipeline while its thread books for another.
        self._size = size or MEMORY_AT_START // 2 // local_ranks()
        self._refreshed_at: float | None = None

    def size(self) -> int:
        """The budget in bytes. It never blocks: a thread asks the system, and the last answer serves meanwhile."""
        if not self.is_explicit and (self._refreshed_at is None or monotonic() - self._refreshed_at > _REFRESH_SECONDS):
            self._refreshed_at = monotonic()
            with contextlib.suppress(RuntimeError):  # The interpreter is exiting, and starts no more threads.
                threads.start(self._refresh)
        return self._size

    def _refresh(self) -> None:
        self._size = (available_memory() // local_ranks() + self.held) // 2


DEFAULT_BUDGET = MemoryBudget(None)  # Shared by all the pipelines of this process that have no `ram_budget`.

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: MemoryBudget.__init__(DEFAULT_BUDGET, None))


class BufferUsage:
    """What all the buffers of one `StageGroup` hold. Their `Reservation`s update it on the loop."""

    def __init__(self) -> None:
        self.bytes = 0
        self.expected_size: int | None = None  # Of the next element. It rises at once, and falls slowly.
        self.budget_binds = False  # Whether it was the budget, and not the limit, that last bounded a buffer.
        self._mean_size = 0.0  # It bounds the fall, for streams in which only some elements are large.
        self._counted = 0

    def add(self, count: int, size: int) -> None:
        self.bytes += count * size
        overestimate = max(0, (self.expected_size or 0) - size)
        self._counted = min(self._counted + count, _AVERAGED_ELEMENTS)
        self._mean_size += (size - self._mean_size) * min(1, count / self._counted)
        recent = size + int(overestimate * _DECAY ** min(count, _MAX_DECAY_STEPS))
        self.expected_size = max(recent, int(self._mean_size))


class Reservation:
    """One buffer's elements and bytes, and its claim on a budget. It is used on the pipeline's loop.

    Without a budget it only counts. With one, it always allows one element, so that a pipeline cannot stall.
    """

    def __init__(self, usage: BufferUsage, budget: MemoryBudget | None) -> None:
        self.held = 0
        self.bytes = 0
        self._usage = usage
        self._budget = budget
        self._runs: deque[tuple[int, int]] = deque()  # For each run, its length and the size of one element.
        self._claim = 0
        self._booked_bytes = 0  # What the budget last heard of `bytes`.
        self._registered = False

    def add(self, count: int, size: int) -> None:
        """`count` elements of `size` bytes each have come in."""
        if not count:
            return
        self._runs.append((count, size))
        self.held += count
        self.bytes += count * size
        self._usage.add(count, size)
        if self.bytes > self._claim and self._budget is not None:
            self._book(self._budget, self.bytes)

    def remove(self, count: int) -> None:
        """The oldest `count` elements have left."""
        self.held -= count
        while count > 0 and self._runs:
            length, size = self._runs.popleft()
            if length > count:
                self._runs.appendleft((length - count, size))
                length = count
            count -= length
            self.bytes -= length * size
            self._usage.bytes -= length * size

    def allow(self, wanted: int, pending: int = 0, least_size: int = 0) -> int:
        """How many of `wanted` elements it may have in all, with the `pending` ones that are being made."""
        budget = self._budget
        usage = self._usage
        if budget is None:
            return wanted
        if usage.expected_size is None and budget.is_explicit:
            return 1  # The first element shows how large they are.
        size = max(usage.expected_size or 0, least_size, 1)
        needed = self.bytes + max(wanted - self.held, pending) * size
        with budget.lock:
            others = budget.claimed - self._claim
            if budget.is_explicit or others + needed > _NEGLIGIBLE_BYTES:
                free = budget.size() - others - IN_TRANSIT * size
            else:
                free = needed
            usage.budget_binds = needed > free
            if needed > free:
                wanted = max(1, min(wanted, self.held + (free - self.bytes) // size))
                # Claiming an even share, even if it is not free yet, makes the greedier buffers give way.
                sharers = budget.reservations if self._registered else budget.reservations + 1
                even_share = min(needed, budget.size() // sharers)
                needed = max(self.bytes + max(wanted - self.held, pending) * size, even_share)
            self._book(budget, needed)
        return wanted

    def close(self) -> None:
        """Give the whole claim back."""
        self.remove(self.held)
        budget = self._budget
        self._budget = None
        if budget is not None and self._registered:
            with budget.lock:
                self._book(budget, 0)
                budget.reservations -= 1

    def _book(self, budget: MemoryBudget, claim: int) -> None:
        with budget.lock:
            if not self._registered:
                self._registered = True
                budget.reservations += 1
            budget.claimed += claim - self._claim
            budget.held += self.bytes - self._booked_bytes
            self._claim = claim
            self._booked_bytes = self.bytes
