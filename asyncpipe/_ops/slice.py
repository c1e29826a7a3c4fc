"""`take` and `skip` over an index. They keep its random access, so a `shard` or a `shuffle()` may follow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import MarkOf, Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.orders import FollowingStage, IndexView, Order, mapped
from asyncpipe._engine.port import ColumnPort
from asyncpipe._engine.runs import AnyRun


@dataclass(eq=False, repr=False)
class Slice(Unary):
    """The immutable node that keeps the positions from `start` on, `count` of them at most.

    It is moved upstream of one-to-one nodes.
    """

    kind = "slice"
    selects = True
    ignores_values = True
    keeps_index = True

    start: int
    count: int | None

    @property
    def stops_early(self) -> bool:  # type: ignore[override]
        return self.count is not None

    def open(self, context: Context, mark: Mark | None) -> FollowingStage:
        return _SliceStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"the count to skip": self.start, "the count to take": self.count}

    def state_schema(self) -> Schema:
        return MarkOf(self.input)

    def cardinality(self) -> Cardinality:
        available = self.input.cardinality()
        return None if available is None else self.length_of(int(available))

    def length_of(self, available: int) -> int:
        rest = max(0, available - self.start)
        return rest if self.count is None else min(rest, self.count)


class _SliceStage(FollowingStage):
    """Shifts the order that it follows. It runs on the loop."""

    def __init__(self, node: Slice, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._node = node
        self._input = ColumnPort(context, node.input, state_of(mark, None))

    def mark(self) -> Mark:
        return Mark(self.mark_position, self._input.mark())

    async def open_view(self) -> IndexView:
        view = await self._input.index_view()
        return view._replace(size=self._node.length_of(view.size))

    async def begin(self, order: Order) -> None:
        start = self._node.start
        if isinstance(order, range):
            await self._input.follow(range(start + order.start, start + order.stop, order.step))
        else:
            await self._input.follow(mapped(order, lambda positions: positions + start, keeps_order=True))

    async def read(self, n: int) -> AnyRun:
        return await self._input.pull(n)

    def origins(self, positions: Sequence[int], depth: int) -> Sequence[int]:
        if not depth:
            return positions
        return self._input.stage.origins([position + self._node.start for position in positions], depth - 1)

    def locate(self, position: int) -> str | None:
        return self._input.stage.locate(position + self._node.start)
