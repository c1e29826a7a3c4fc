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
from asyncpipe._executors.rate_limit import Bucket, take
from asyncpipe._util.tasks import loop_time

# Timers are about so many seconds coarse. A throttle makes up for two such ticks, or it could reach no rate above a
# thousand a second, and for no more, since that would pass its burst.
_TICK = 0.001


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


class _Buckets:
    """The token buckets of one stage group, one for each node. It is used on the loop.

    Each round of a `repeat` opens a new stage of the same node, which must not start with a new burst. Inner datasets
    are in one group too, but each that is built anew has a node, and so a rate, of its own. A throttle and the map
    after it are two groups, so each has its own bucket.
    """

    def __init__(self) -> None:
        self._by_node: WeakKeyDictionary[Throttle, Bucket] = WeakKeyDictionary()

    def of(self, node: Throttle) -> Bucket:
        return self._by_node.setdefault(node, Bucket(node.rate, 1.0, node.burst, is_strict=False, lateness=2 * _TICK))


def throttles_before(node: Node, context: Context) -> list[tuple[str, Bucket]]:
    """For a parallel map whose input is `node`: the name and a bucket of each throttle that stands before it.

    Elements that have passed a throttle pile up in the map while its calls stall, so the map must pace them again.
    """
    found = []
    while isinstance(node, Unary) and (isinstance(node, OneToOne) or node.selects):
        if node.stores_elements or node.makes_parallel_calls():
            break
        if isinstance(node, Throttle):
            found.append((node.name, context.shared(_Buckets).of(node)))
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
        bucket = self._bucket
        run = await self.input.pull(max(1, min(n, int(bucket.available(loop_time())))))
        try:
            while run and (shortage := take(self, [(bucket, len(run))], loop_time())):
                await asyncio.sleep(max(shortage.seconds, _TICK))
        finally:
            bucket.withdraw(self)
        return run

    def wake_threadsafe(self) -> None:
        """It is a `Taker`, but nothing is ever refunded to its bucket."""

    async def replay(self, n: int) -> AnyRun:
        return await self.input.pull(n)

    async def gather(self, positions: Sequence[int]) -> AnyRun | None:
        """Outside a replay the port must skip and pull, so that each element waits for its token."""
        return await self.input.gather(positions) if self.context.replaying else None

    def lend(self) -> None:
        """It declines, since an element that is fetched before the consumer asks would arrive with the next one."""
