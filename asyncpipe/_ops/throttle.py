"""`throttle`: a token bucket on the loop's clock."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import OneToOne
from asyncpipe._engine.port import PassThrough
from asyncpipe._engine.stage import Stage

_TIMER_GRAIN = 0.002  # so much of a timer's lateness is made up for, or no rate above a thousand could be reached


@dataclass(eq=False, repr=False)
class Throttle(OneToOne):
    kind = "throttle"
    excluded_from_state = selects = ignores_values = True

    rate: float
    burst: int

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _ThrottleStage(self, context, mark)


class _Bucket:
    def __init__(self, rate: float, burst: int) -> None:
        self._rate, self._burst = rate, burst
        self._tokens = float(burst)
        self._filled_at: float | None = None

    def available(self) -> int:
        self._fill(self._burst)
        return int(self._tokens)

    async def take(self, count: int) -> None:
        self._fill(self._burst)
        self._tokens -= count
        if self._tokens < 0:
            await asyncio.sleep(-self._tokens / self._rate)
            self._fill(max(self._burst - 1, self._rate * _TIMER_GRAIN))

    def _fill(self, brim: float) -> None:
        now = asyncio.get_running_loop().time()
        if self._filled_at is not None and self._tokens < brim:
            self._tokens = min(brim, self._tokens + (now - self._filled_at) * self._rate)
        self._filled_at = now


class _Buckets(WeakKeyDictionary[Throttle, _Bucket]):
    pass


class _ThrottleStage(PassThrough):
    """Only elements that are handed on wait: not those that are skipped or replayed, and not the end."""

    lazy = True

    def __init__(self, node: Throttle, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark)
        # Each round of a repeat opens a new stage, which must not start with a new burst.
        buckets = context.shared(_Buckets)
        self._bucket: _Bucket = buckets.setdefault(node, _Bucket(node.rate, node.burst))

    async def pull(self, n: int) -> list[Any]:
        if self.context.replaying:
            return await self.input.pull(n)
        if run := await self.input.pull(max(1, min(n, self._bucket.available()))):
            await self._bucket.take(len(run))
        return run

    async def gather(self, positions: Sequence[int]) -> list[Any] | None:
        return await self.input.gather(positions) if self.context.replaying else None

    def lend(self) -> None:
        """An element that was let through ahead of the consumer would arrive together with the next."""
