"""When a map's calls may start: under its limits, in the order of their keys, and at the pace that a server asks."""

import asyncio
import contextlib
import inspect
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import Failure
from asyncpipe._engine.limits import Limit
from asyncpipe._engine.metrics import KEYS, SERVER
from asyncpipe._executors import rate_limit
from asyncpipe._executors.pace import Attempt, Pace
from asyncpipe._executors.rate_limit import Bucket, RateLimit
from asyncpipe._executors.work_queue import Call
from asyncpipe._util.tasks import Wakeup, call_unless_closed

_KINDS = "a RateLimit, an asyncio.Semaphore or an anyio.CapacityLimiter"


def checked_limits(limits: Any) -> tuple[Any, ...]:
    """The argument `limits`, each once."""
    items = list(limits) if isinstance(limits, Iterable) else [limits]
    for item in items:
        is_semaphore = inspect.iscoroutinefunction(getattr(item, "acquire", None)) and hasattr(item, "release")
        if not isinstance(item, RateLimit) and not is_semaphore:
            raise TypeError(f"each of limits must be {_KINDS}, not {type(item).__module__}.{type(item).__name__}")
    return tuple(dict.fromkeys(items))


class Rules(NamedTuple):
    """The immutable arguments of a map that say when its calls may start."""

    limits: tuple[Any, ...] = ()
    key: Callable[[Any], Hashable] | None = None
    per_key: int = 1


class _Ticket(NamedTuple):
    """An immutable record of a call that has yet to start."""

    call: Call
    costs: list[tuple[Bucket, float]]
    is_retry: bool = False


class _Keys:
    """Lets `per_key` calls hold each key, and keeps the others in line. It is used on the loop."""

    def __init__(self, per_key: int) -> None:
        self.waiting_count = 0
        self._per_key = per_key
        self._keys: dict[int, Hashable] = {}  # By position.
        self._holders: dict[Hashable, int] = {}
        self._lines: dict[Hashable, deque[_Ticket]] = {}

    def enter(self, key: Hashable, ticket: _Ticket) -> bool:
        """Returns whether the call holds its key now."""
        holders = self._holders.get(key, 0)
        self._keys[ticket.call[0]] = key
        if holders < self._per_key:
            self._holders[key] = holders + 1
            return True
        self._lines.setdefault(key, deque()).append(ticket)
        self.waiting_count += 1
        return False

    def leave(self, position: int) -> _Ticket | None:
        """Returns the call that takes over the key, if any."""
        if position not in self._keys:
            return None
        key = self._keys.pop(position)
        if line := self._lines.get(key):
            self.waiting_count -= 1
            if len(line) == 1:
                del self._lines[key]
            return line.popleft()
        self._holders[key] -= 1
        if not self._holders[key]:
            del self._holders[key]
        return None


class Gate:
    """Holds a stage's calls back, and lets each go at the moment when it may start and a worker is free for it.

    So what a limit counts is the start of a call, and waiting for one is no part of the call's time. Each attempt takes
    its limits anew, while a key is held from the first attempt to the final outcome. It is used on the loop.
    """

    def __init__(
        self,
        context: Context,
        rules: Rules,
        parallelism: Limit,
        throttles: list[tuple[str, Bucket]],
        *,
        elements_of: Callable[[Any], list[Any]],
        start: Callable[[Call], None],
    ) -> None:
        """`throttles` count only first attempts. `elements_of` takes a call's argument, and `start` gets each call."""
        self._context = context
        self._metrics = context.group.metrics
        self._rules = rules
        self._parallelism = parallelism
        self._throttles = throttles
        self._elements_of = elements_of
        self._start = start
        self._pace = context.shared(Pace)
        self._loop = asyncio.get_running_loop()
        self._rate_limits = [limit for limit in rules.limits if isinstance(limit, RateLimit)]
        # All stages take semaphores in one order, so that two of them cannot each hold what the other waits for.
        self._semaphores = sorted((limit for limit in rules.limits if not isinstance(limit, RateLimit)), key=id)
        self._names: dict[Any, str] = {bucket: name for name, bucket in throttles}
        for index, limit in enumerate(rules.limits):
            if isinstance(limit, RateLimit):
                self._names[rate_limit.bucket_of(limit)] = f"limits[{index}], {limit!r}"
            else:
                self._names[limit] = f"limits[{index}], its {type(limit).__name__}"

        self.room: int | None = None  # The most calls that memory allows at once, while it is short.
        self._keys = _Keys(rules.per_key)
        self._ready: deque[_Ticket] = deque()  # Those that hold their keys.
        self._costs: dict[int, list[tuple[Bucket, float]]] = {}  # Of the calls that have no final outcome, by position.
        self._running: dict[int, Attempt | None] = {}  # The attempts under way.
        self._permits: dict[int, list[Callable[[], None]]] = {}  # What releases the semaphores of each of those.
        self._changed = Wakeup()
        self._waiting: tuple[str, float] | None = None  # For which limit, and since when.
        context.listen(parallelism, self._changed.set)
        context.spawn(self._run())

    @property
    def held_count(self) -> int:
        return len(self._ready) + self._keys.waiting_count

    @property
    def waiting_for_keys(self) -> int:
        return self._keys.waiting_count

    @property
    def is_limited(self) -> bool:
        """Whether a limit or the server, and not the stage's own settings, holds the next call back."""
        return self._waiting is not None and self._waiting[0] != KEYS  # Further elements may have other keys.

    def has_started(self, position: int) -> bool:
        return position in self._running

    def add(self, call: Call) -> Failure | None:
        """Take in a new call. If the user's `cost` or `key` raises, that failure is returned instead."""
        position, argument = call
        try:
            elements = self._elements_of(argument)
            costs = [(rate_limit.bucket_of(limit), rate_limit.cost_of(limit, elements)) for limit in self._rate_limits]
            ticket = _Ticket(call, costs + [(bucket, len(elements)) for _, bucket in self._throttles])
            is_ready = self._rules.key is None or self._keys.enter(self._rules.key(argument), ticket)
        except BaseException as error:
            return self._context.as_failure(error, argument)
        self._costs[position] = costs
        if is_ready:
            self._ready.append(ticket)
        self._changed.set()
        return None

    def add_running(self, positions: Iterable[int]) -> None:
        """These calls had started before there was a gate."""
        self._running.update(dict.fromkeys(positions))

    def add_retry(self, call: Call) -> None:
        """It goes before all first attempts, as the reader may be waiting for it."""
        place = next((index for index, ticket in enumerate(self._ready) if not ticket.is_retry), len(self._ready))
        self._ready.insert(place, _Ticket(call, self._costs.get(call[0], []), is_retry=True))
        self._changed.set()

    def end_attempt(self, position: int) -> Attempt | None:
        """Returns what `Pace.start` gave for it."""
        _release(self._permits.pop(position, []))
        self._changed.set()
        return self._running.pop(position, None)

    def end_call(self, position: int) -> None:
        """The call has its final outcome."""
        self._costs.pop(position, None)
        if ticket := self._keys.leave(position):
            self._ready.append(ticket)

    def keep_within(self, room: int | None) -> None:
        self.room = room
        self._changed.set()

    def wake_threadsafe(self) -> None:
        call_unless_closed(self._loop, self._changed.set)

    def close(self) -> None:
        self._note_wait(None)
        self._ready.clear()
        self._keys = _Keys(1)
        for bucket in self._names:
            if isinstance(bucket, Bucket):
                bucket.withdraw(self)
        while self._permits:
            with contextlib.suppress(RuntimeError):  # The loop of a task that waits for it has closed.
                _release(self._permits.popitem()[1])

    async def _run(self) -> None:
        permits: list[Callable[[], None]] = []
        try:
            while True:
                # Semaphores are taken last, and kept only for a call that then starts, since others may want them.
                needs_permits = len(permits) < len(self._semaphores)
                seconds = self._time_to_wait(only_ask=needs_permits)
                if seconds:
                    _release(permits)
                    await self._wait(seconds)
                elif needs_permits:
                    await self._acquire(self._semaphores[len(permits)], permits)
                else:
                    self._start_next(permits)
                    permits = []
        finally:
            with contextlib.suppress(RuntimeError):
                _release(permits)

    def _time_to_wait(self, *, only_ask: bool) -> float:
        """The seconds until the next call may start. If there are none, its costs are taken, unless `only_ask`."""
        most = self._parallelism.value if self.room is None else min(self._parallelism.value, self.room)
        if not self._ready or len(self._running) >= most:
            self._note_wait(KEYS if self._keys.waiting_count and len(self._running) < most else None)
            return math.inf
        now = self._loop.time()
        pace = self._pace
        if pace.due > now + 1e-9:
            self._note_wait(SERVER)
            return pace.due - now
        if shortage := rate_limit.take(self, self._ready[0].costs, now, only_ask=only_ask):
            self._note_wait(self._names[shortage.bucket])
            return shortage.seconds
        return 0.0

    async def _wait(self, seconds: float) -> None:
        timer = None if seconds == math.inf else self._loop.call_later(seconds, self._changed.set)
        try:
            await self._changed.wait()
        finally:
            if timer is not None:
                timer.cancel()

    async def _acquire(self, semaphore: Any, permits: list[Callable[[], None]]) -> None:
        self._note_wait(self._names[semaphore])
        if hasattr(semaphore, "acquire_on_behalf_of"):  # A `CapacityLimiter` gives one task no more than one token.
            from anyio import WouldBlock

            borrower = object()
            try:  # Cancelled just as it gets a free token, anyio 4.12's method that waits would lose that token.
                semaphore.acquire_on_behalf_of_nowait(borrower)
            except WouldBlock:
                await semaphore.acquire_on_behalf_of(borrower)
            permits.append(lambda: semaphore.release_on_behalf_of(borrower))
        else:
            await semaphore.acquire()
            permits.append(semaphore.release)

    def _start_next(self, permits: list[Callable[[], None]]) -> None:
        call = self._ready.popleft().call
        self._running[call[0]] = self._pace.start(self._loop.time())
        self._permits[call[0]] = permits
        self._start(call)

    def _note_wait(self, name: str | None) -> None:
        """From now on the next call waits for the limit of this name, or for none."""
        now = self._loop.time()
        if self._waiting is not None:
            name_before, since = self._waiting
            self._metrics.limit_waits[name_before] = self._metrics.limit_waits.get(name_before, 0.0) + now - since
            self._metrics.learnt_rate = self._pace.estimate
        self._waiting = None if name is None else (name, now)


def _release(permits: list[Callable[[], None]]) -> None:
    while permits:
        permits.pop()()
