"""`throttle`: a limit on the rate of elements, by a token bucket on the loop's clock."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Node, OneToOne, Unary
from asyncpipe._engine.port import PassThrough
from asyncpipe._engine.runs import AnyRun
from asyncpipe._engine.stage import Stage
from asyncpipe._executors.rate_limit import Bucket

# A timer that fires late by up to so many seconds is made up for. Timers are about a millisecond coarse, so no rate
# above a thousand a second could be reached otherwise.
_TIMER_LATENESS = 0.002


@dataclass(eq=False, repr=False)
class Throttle(OneToOne):
    """The immutable node of `throttle`. It leaves no trace in a state, so it may come and go on resuming."""

    kind = "throttle"
    excluded_from_state = True
    selects = True
    ignores_values = True
    limits_rate = True

    rate: float
    burst: int

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _ThrottleStage(self, context, mark)


class _TokenBucket:
    """Gains `rate` tokens a second and holds up to `burst`. It starts full, and is used on the loop.

    A taker that finds too few tokens runs into debt and sleeps until that is paid, so takers are served in order.
    """

    def __init__(self, rate: float, burst: int) -> None:
        self._rate = rate
        self._burst = burst
        self._tokens = float(burst)
        self._refilled_at: float | None = None

    def available(self) -> int:
        self._refill(self._burst)
        return int(self._tokens)

    async def take(self, count: int) -> None:
        self._refill(self._burst)
        self._tokens -= count
        if self._tokens < 0:
            await asyncio.sleep(-self._tokens / self._rate)
            # The element that has waited goes out only now, so it counts as one of the next burst.
            self._refill(max(self._burst - 1, self._rate * _TIMER_LATENESS))

    def _refill(self, most: float) -> None:
        now = asyncio.get_running_loop().time()
        if self._refilled_at is not None and self._tokens < most:
            self._tokens = min(most, self._tokens + (now - self._refilled_at) * self._rate)
        self._refilled_at = now


class _Buckets:
    """The token buckets of one stage group, one for each node. It is used on the loop.

    Each round of a `repeat` opens a new stage of the same node, which must not start with a new burst. Inner datasets
    are in one group too, but each that is built anew has a node, and so a rate, of its own.
    """

    def __init__(self) -> None:
        self._by_node: WeakKeyDictionary[Throttle, _TokenBucket] = WeakKeyDictionary()

    def of(self, node: Throttle) -> _TokenBucket:
        return self._by_node.setdefault(node, _TokenBucket(node.rate, node.burst))


class _CallBuckets:
    """The buckets by which the maps of one stage group pace their calls, one for each node. It is used on the loop."""

    def __init__(self) -> None:
        self._by_node: WeakKeyDictionary[Throttle, Bucket] = WeakKeyDictionary()

    def of(self, node: Throttle) -> Bucket:
        return self._by_node.setdefault(node, Bucket(node.rate, 1.0, node.burst, is_strict=False))


def throttles_before(node: Node, context: Context) -> list[tuple[str, Bucket]]:
    """For a parallel map whose input is `node`: the name and a bucket of each throttle that stands before it.

    Elements that have passed a throttle pile up in the map while its calls stall, so the map must pace them again.
    """
    found = []
    while isinstance(node, Unary) and (isinstance(node, OneToOne) or node.selects):
        if node.stores_elements or node.makes_parallel_calls():
            break
        if isinstance(node, Throttle):
            found.append((node.name, context.shared(_CallBuckets).of(node)))
        node = node.input
    return found


class _ThrottleStage(PassThrough[AnyRun]):
    """Takes a token for each element that it hands on. It runs on the loop.

    It reads first and waits afterwards, so the end of the data is never delayed. Neither are elements that are skipped
    or replayed.
    """

    lazy = True  # An element that is skipped costs no token.

    def __init__(self, node: Throttle, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark)
        self._bucket = context.shared(_Buckets).of(node)

    async def pull(self, n: int) -> AnyRun:
        run = await self.input.pull(max(1, min(n, self._bucket.available())))
        if run:
            await self._bucket.take(len(run))
        return run

    async def replay(self, n: int) -> AnyRun:
        return await self.input.pull(n)

    async def gather(self, positions: Sequence[int]) -> AnyRun | None:
        """Outside a replay the port must skip and pull, so that each element waits for its token."""
        return await self.input.gather(positions) if self.context.replaying else None

    def lend(self) -> None:
        """It declines, since an element that is fetched before the consumer asks would arrive with the next one."""
