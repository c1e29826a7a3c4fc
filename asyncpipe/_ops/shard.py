"""`shard`: one rank's share of the elements.

The input is dealt out in *rows* of `num_shards` consecutive elements, and a rank takes the one at its index from each.
If the last row is incomplete, `remainder` decides: "keep" gives it to the ranks that it reaches, "drop" gives it to
none, and "pad" gives its first element to the ranks that it does not reach.

A shard is moved upstream of one-to-one nodes, which then compute only this rank's elements. `resharding.py` adapts a
saved state to another number of ranks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import MarkOf, Schema
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, Node, ShardId, Unary
from asyncpipe._engine.orders import FollowingStage, IndexView, Order, mapped
from asyncpipe._engine.port import ColumnPort
from asyncpipe._engine.runs import AnyRun, ColumnUse, cut, join, pick
from asyncpipe._engine.stage import Stage

# With a shard's node, the subject of a warning that a rank gets nothing. `repeat` uses it too, so only one is issued.
EMPTY_SHARE = "empty share"


def refuse_nondeterminism(operator: str, input: Node) -> None:
    """For an operator that divides elements by position: raise unless every process sees `input` in the same order."""
    for node in input.walk():
        if reason := node.nondeterminism_reason():
            raise ValueError(
                f"{operator} cannot follow {node.name}: {reason}. The parts could overlap or miss elements; "
                f"put {operator} before that stage"
            )


@dataclass(eq=False, repr=False)
class Shard(Unary):
    """The immutable node of `shard`."""

    kind = "shard"
    selects = True
    ignores_values = True
    depends_on_positions = True
    keeps_index = True

    num_shards: int
    index: int
    remainder: str

    def open(self, context: Context, mark: Mark | None) -> Stage:
        if self.indexed:
            return _IndexedShardStage(self, context, mark)
        if self.random_access:
            return _RandomAccessShardStage(self, context, mark)
        return _SequentialShardStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"num_shards": self.num_shards, "index": self.index, "remainder": self.remainder}

    def state_schema(self) -> Schema:
        """The input's mark, and the offset that `_ShardStage` describes."""
        return MarkOf(self.input), int

    def state_is_consistent(self, mark: Mark) -> bool:
        """The offset may be negative, but the next row cannot start before the input does, or before it stands."""
        input_mark, offset = mark.state
        earliest = 0 if self.random_access or self.indexed else input_mark.position
        return bool(offset + mark.base * self.num_shards >= earliest)

    def shard_id(self) -> ShardId:
        return ShardId(self.num_shards, self.index)

    def cardinality(self) -> Cardinality:
        available = self.input.cardinality()
        if available is None or available == math.inf:
            return available
        return self.share_of(int(available))

    @property
    def random_access(self) -> bool:
        node = self.input
        while isinstance(node, Shard):
            node = node.input
        return node.random_access

    @property
    def shortest_row(self) -> int:
        """How many elements a row needs for this rank to get one."""
        if self.remainder == "keep":
            return self.index + 1
        return self.num_shards if self.remainder == "drop" else 1

    def share_of(self, inputs: int) -> int:
        """How many elements this rank gets if there are so many `inputs` from the start of a row on."""
        rows, rest = divmod(max(inputs, 0), self.num_shards)
        return rows + 1 if rest >= self.shortest_row else rows


class _ShardStage(Stage):
    """What the three stages of `shard` share. They run on the loop.

    The element at `position` comes from the row that starts at `offset + position * num_shards` in the input. The
    offset is 0 unless the job was resumed on another number of ranks, so that the earlier rows had another length.
    """

    leaves_gaps = True

    def __init__(self, node: Shard, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, offset = state_of(mark, (None, 0))
        self._node = node
        self._port = ColumnPort(context, node.input, input_mark, env=context.env.divided())
        self._offset: int = offset
        self._input_end: int | float = math.inf  # Once the end is found, a position at which there is no more input.

    def origins(self, positions: Sequence[int], depth: int) -> Sequence[int]:
        if not depth:
            return positions
        return self._port.stage.origins(self._input_positions(positions), depth - 1)

    def locate(self, position: int) -> str | None:
        (input_position,) = self._input_positions([position])
        return self._port.stage.locate(input_position)

    def _row_start(self, position: int) -> int:
        return self._offset + position * self._node.num_shards

    def _input_positions(self, positions: Sequence[int]) -> list[int]:
        index = self._node.index
        num_shards = self._node.num_shards
        first = self._offset + index
        found = [first + position * num_shards for position in positions]
        if found and max(found) >= self._input_end:  # That element is padding, which repeats the first of its row.
            return [own if own < self._input_end else own - index for own in found]
        return found

    def _size_from(self, input_size: int) -> int:
        self._input_end = input_size
        size = self.position + self._node.share_of(input_size - self._row_start(self.position))
        if not size:
            self._warn_if_no_file()
        elif self._row_start(size - 1) + self._node.index >= input_size:
            self._note_padding(size - 1)
        return size

    def _note_padding(self, position: int) -> None:
        self.context.session.padding[self._node] = position

    def _warn_if_no_file(self) -> None:
        """The input has ended before this rank got anything. That is likely a mistake if the elements are files."""
        if self._input_end and self._shards_files():
            self.context.session.warn(
                f"{self._node.name} gives this rank no file, since there are only {self._input_end}, so it takes no "
                'steps; write more files, shard the records instead, or pass remainder="pad"',
                (self._node, EMPTY_SHARE),
            )

    def _shards_files(self) -> bool:
        """Whether the inputs name files that are yet to be opened: a listing, or paths that a later stage opens."""
        upstream = list(self._node.input.walk())
        if any(node.opens_datasets for node in upstream):
            return False
        # Strings in memory may be anything, so they count only if a later stage opens a dataset for each.
        opened_later = any(reader.info.opens_datasets for reader in self.context.ancestors())
        return any(node.gives_paths() and (opened_later or node.file_sets()) for node in upstream)


class _RandomAccessShardStage(_ShardStage):
    """Asks an input with random access for just this rank's elements. It runs on the loop."""

    lazy = True  # Skipping costs nothing.
    _input_size: int | None = None

    async def pull(self, n: int) -> AnyRun:
        return await self.gather(range(self.position, min(self.position + n, await self.size())))

    def mark(self) -> Mark:
        return Mark(self.position, (self._port.mark(), self._offset))

    async def skip(self, n: int) -> int:
        return min(n, await self.size() - self.position)

    async def gather(self, positions: Sequence[int]) -> AnyRun:
        size = await self.size()
        return await self._port.gather(self._input_positions([position for position in positions if position < size]))

    async def size(self) -> int:
        if self._input_size is None:
            self._input_size = await self._port.size()
        return self._size_from(self._input_size)


class _IndexedShardStage(FollowingStage, _ShardStage):
    """Has an index read just this rank's elements. It runs on the loop."""

    _padding: int | None = None  # The input position that comes after the input's order, if any.

    def mark(self) -> Mark:
        return Mark(self.mark_position, (self._port.mark(), self._offset))

    async def open_view(self) -> IndexView:
        view = await self._port.index_view()
        return view._replace(size=self._size_from(view.size), short_gap=view.short_gap // self._node.num_shards)

    async def begin(self, order: Order) -> None:
        num_shards = self._node.num_shards
        index = self._node.index
        first = self._offset + index
        self._padding = None
        if isinstance(order, range):  # It stays one, which is what `block_shuffle` reads well.
            own = range(first + order.start * num_shards, first + order.stop * num_shards, order.step * num_shards)
            if own and own[-1] >= self._input_end:
                self._padding = own[-1] - index
                own = own[:-1]
            await self._port.follow(own)
        else:
            await self._port.follow(mapped(order, self._input_array, keeps_order=True))

    async def read(self, n: int) -> AnyRun:
        run = await self._port.pull(n)
        if run or self._padding is None:
            return run
        await self._port.follow(range(self._padding, self._padding + 1))
        self._padding = None
        return await self._port.pull(n)

    def _input_array(self, positions: Any) -> Any:
        own = self._offset + self._node.index + positions * self._node.num_shards
        return np.where(own < self._input_end, own, own - self._node.index)


class _SequentialShardStage(_ShardStage):
    """Reads its input in order, and skips the other ranks' elements where that spares work. It runs on the loop.

    It reads a row only as far as it must to know which element is its own, and skips the rest on the next call.
    """

    def __init__(self, node: Shard, context: Context, mark: Mark | None) -> None:
        context.column_use = max(context.column_use, ColumnUse.SELECTED)
        super().__init__(node, context, mark)
        self._input = TrackedInput(self._port)
        self._input_cardinality = node.input.cardinality()
        self._pending: AnyRun = []  # What has been read from the start of the next row on.
        # How many elements of a row settle this rank's. Only "drop" needs to see that the row is complete.
        self._settling_length = node.num_shards if node.remainder == "drop" else node.index + 1
        if node.num_shards > 1 and any(upstream.reads_in_lanes for upstream in node.input.walk()):
            context.warn(
                f"{node.name} does not directly follow block_shuffle, so every rank fetches all the data; put it "
                "before repeat, batch, filter and the like",
                "every lane",
            )

    @property
    def lazy(self) -> bool:
        return self._port.stage.lazy

    async def pull(self, n: int) -> AnyRun:
        start = self._row_start(self.position)
        self._input.forget_before(self._consumed())
        if self._input.position < start:
            await self._input.skip(start - self._input.position)
        if self.lazy and not self._pending and self._input.position == start:
            return await self._pick_one(start)
        stop = self._row_start(self.position + n - 1) + self._settling_length
        while len(self._pending) < self._settling_length and not self._input.ended:
            self._pending = join(self._pending, await self._input.pull(stop - self._input.position))
        if len(self._pending) < self._settling_length:
            return self._take_remainder()
        return self._take_rows(n)

    def mark(self) -> Mark:
        return Mark(self.position, (self._input.at(self._consumed()), self._offset))

    async def skip(self, n: int) -> int | None:
        if self._pending:
            return None
        stop = self._row_start(self.position + n - 1) + self._node.shortest_row
        await self._input.skip(stop - self._input.position)
        return self._node.share_of(self._input.position - self._row_start(self.position))

    def _consumed(self) -> int:
        """The position up to which it is done with its input."""
        return min(self._row_start(self.position), self._input.position - len(self._pending))

    def _take_rows(self, n: int) -> AnyRun:
        """This rank's elements of up to `n` pending rows, of which at least one is settled."""
        num_shards = self._node.num_shards
        run = self._pending
        rows = min(n, 1 + (len(run) - self._settling_length) // num_shards)
        self._pending = cut(run, rows * num_shards)
        run = cut(run, 0, rows * num_shards)
        return self._keep(run, range(self._node.index, len(run), num_shards))

    def _take_remainder(self) -> AnyRun:
        """The input has ended within the pending row, or just before it."""
        run = self._pending
        self._pending = []
        self._input_end = self._input.position
        if not run or self._node.remainder != "pad":
            return self._keep(run, [])
        self._note_padding(self.position)
        return self._keep(run, range(1))

    async def _pick_one(self, start: int) -> AnyRun:
        """This rank's element of the row at `start`, without computing the other ranks'."""
        node = self._node
        own = start + node.index
        may_be_missing = self._input_cardinality is None or own >= self._input_cardinality
        # The input cannot go back, so the padding is fetched before it is known to be needed.
        may_pad = node.remainder == "pad" and node.index > 0 and may_be_missing
        run = await self._input.gather([start, own] if may_pad else [own])
        if self._input.ended:
            self._input_end = own
        if may_pad and len(run) == 1:
            self._note_padding(self.position)
        if run and node.remainder == "drop":
            rest_of_row = node.num_shards - 1 - node.index
            if await self._input.skip(rest_of_row) < rest_of_row:
                return self._keep(run, [])
        return self._keep(run, range(len(run))[-1:])

    def _keep(self, run: AnyRun, places: Sequence[int]) -> AnyRun:
        """The elements at `places` in `run`. If there are none, the stage has ended."""
        if not places and not self.position:
            self._input_end = self._input.position
            self._warn_if_no_file()
        kept = pick(run, places)
        self.context.passed_over(run, kept)
        return kept
