"""`shuffle()` of an input with random access. It holds nothing, so the first element comes at once."""

from collections.abc import Sequence
from dataclasses import dataclass

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import MarkOf, Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.orders import FollowingStage, IndexView, Order, mapped
from asyncpipe._engine.port import ColumnPort
from asyncpipe._engine.runs import AnyRun
from asyncpipe._engine.stage import Stage, existing_positions
from asyncpipe._ops.permutation import Permutation
from asyncpipe._ops.shuffle import ShuffleBase

_SHORT_GAP = 64  # Each element of an index costs a read, and starting again drops about so many.


@dataclass(eq=False, repr=False)
class Permute(ShuffleBase):
    """The immutable node of a `shuffle` that reads its input out of order. It is moved upstream of one-to-one nodes."""

    keeps_index = True

    @property
    def random_access(self) -> bool:
        return not self.indexed

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return (_IndexedPermuteStage if self.indexed else _RandomAccessPermuteStage)(self, context, mark)

    def state_schema(self) -> Schema:
        return MarkOf(self.input)


class _PermuteStage(Stage):
    """Gives at each position the input's element at the permuted position. It runs on the loop.

    The permutation follows from the key and the input's size, so a restore needs only the position.
    """

    def __init__(self, node: Permute, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._input = ColumnPort(context, node.input, state_of(mark, None))
        self._key = context.random_key(node.seeding)
        self._permutation: Permutation | None = None  # It is made on first use, since the size may take I/O to find.

    def origins(self, positions: Sequence[int], depth: int) -> Sequence[int]:
        if not depth:
            return positions
        return self._input.stage.origins(self._input_positions(positions), depth - 1)

    def _input_positions(self, positions: Sequence[int]) -> list[int]:
        assert self._permutation is not None
        return self._permutation.at(positions)


class _RandomAccessPermuteStage(_PermuteStage):
    """Asks its input for the positions of each run. It runs on the loop."""

    lazy = True  # Skipping costs nothing.

    def mark(self) -> Mark:
        return Mark(self.position, self._input.mark())

    async def pull(self, n: int) -> AnyRun:
        return await self.gather(range(self.position, min(self.position + n, await self.size())))

    async def skip(self, n: int) -> int:
        return max(0, min(n, await self.size() - self.position))

    async def gather(self, positions: Sequence[int]) -> AnyRun:
        positions = existing_positions(await self.size(), positions)
        return await self._input.gather(self._input_positions(positions))

    async def size(self) -> int:
        if self._permutation is None:
            self._permutation = Permutation(self._key, await self._input.size())
        return self._permutation.length


class _IndexedPermuteStage(FollowingStage, _PermuteStage):
    """Permutes the order that it follows. It runs on the loop."""

    def mark(self) -> Mark:
        return Mark(self.mark_position, self._input.mark())

    async def open_view(self) -> IndexView:
        view = await self._input.index_view()
        self._permutation = Permutation(self._key, view.size)
        return view._replace(short_gap=_SHORT_GAP)

    async def begin(self, order: Order) -> None:
        assert self._permutation is not None
        await self._input.follow(mapped(order, self._permutation.of_array, keeps_order=False))

    async def read(self, n: int) -> AnyRun:
        return await self._input.pull(n)

    def locate(self, position: int) -> str | None:
        if self._permutation is None or not 0 <= position < self._permutation.length:
            return None
        return self._input.stage.locate(*self._input_positions([position]))
