"""`block_shuffle` as an operator: its node and its stage."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import MarkOf, Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.orders import FollowingStage, IndexView, Order, mapped
from asyncpipe._engine.port import ColumnPort
from asyncpipe._engine.runs import AnyRun
from asyncpipe._index.catalog import Catalog
from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._ops.block_shuffle.lanes import LaneSchedule
from asyncpipe._ops.block_shuffle.order import BlockOrder
from asyncpipe._ops.shuffle import ShuffleBase
from asyncpipe._util import threads


@dataclass(eq=False, repr=False)
class BlockShuffle(ShuffleBase):
    """The immutable node of `block_shuffle`. Its input is the indexed source, upstream of any one-to-one nodes."""

    kind = "block_shuffle"
    keeps_index = True
    reads_in_lanes = True

    buffer_bytes: int
    lanes: int | None

    def open(self, context: Context, mark: Mark | None) -> FollowingStage:
        return _BlockShuffleStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        arguments = super().arguments()
        del arguments["buffer_size"]
        return arguments | {"buffer_bytes": self.buffer_bytes, "lanes": self.lanes}

    def state_schema(self) -> Schema:
        return MarkOf(self.input)


class _BlockShuffleStage(FollowingStage):
    """Works out the order on a thread, and has the source read it in lanes. It runs on the loop."""

    def __init__(self, node: BlockShuffle, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._node = node
        self._input = ColumnPort(context, node.input, state_of(mark, None))
        self._key = context.random_key(node.seeding)
        self._cancel_token = CancelToken()
        self._making: Future[BlockOrder] | None = None
        self._order: BlockOrder | None = None  # There is none without records.

    def mark(self) -> Mark:
        return Mark(self.mark_position, self._input.mark())

    def close(self) -> None:
        self._cancel_token.set()
        if self._making is not None:
            self.context.wait_at_close(self._making)

    async def open_view(self) -> IndexView:
        view = await self._input.index_view()
        if not view.size:
            return view
        catalog: Catalog = view.catalog
        settings = self._key, self._node.buffer_bytes, self._node.lanes, self._cancel_token
        self._making = threads.submit(BlockOrder, catalog.spans, catalog.reader_bytes, *settings)
        await threads.finished(self._making)
        order = self._order = self._making.result()
        restart_bytes = order.lanes * max(order.window_bytes, catalog.longest_span_weight)
        return view._replace(short_gap=restart_bytes // 2 // catalog.mean_weight)

    async def begin(self, order: Order) -> None:
        if self._order is None:
            await self._input.follow(range(0))
        elif isinstance(order, range):
            catalog = (await self.index_view()).catalog
            self._warn_of_shared_lanes(catalog, self._order.lanes, order.step)
            await self._input.follow(LaneSchedule(catalog, self._order, order))
        else:
            await self._input.follow(mapped(order, self._order.records_at, keeps_order=False))

    async def read(self, n: int) -> AnyRun:
        return await self._input.pull(n)

    def origins(self, positions: Sequence[int], depth: int) -> Sequence[int]:
        if not depth or not positions:
            return positions
        return self._input.stage.origins(self._input_positions(positions), depth - 1)

    def locate(self, position: int) -> str | None:
        if self._order is None or not 0 <= position < self._order.size:
            return None
        return self._input.stage.locate(*self._input_positions([position]))

    def _input_positions(self, positions: Sequence[int]) -> list[int]:
        assert self._order is not None
        return list(self._order.records_at(np.array(positions, np.int64)).tolist())

    def _warn_of_shared_lanes(self, catalog: Catalog, lanes: int, ranks: int) -> None:
        if lanes % ranks == 0:
            return
        better = max(1, lanes // ranks) * ranks
        remedy = f"To avoid the traffic, start the job with lanes={better}, or another multiple of {ranks}"
        if catalog.longest_span_weight * better > catalog.spans.weights.sum():
            remedy += ", and write the data as more files, compressed members or row groups than that"
        self.context.warn(
            f"{self._node.name} has {lanes} lane{'s' * (lanes > 1)}, which {ranks} ranks cannot divide, so together "
            f"they fetch up to {ranks // math.gcd(lanes, ranks)} times the data. The elements are right. {remedy}",
            "shared lanes",
        )
