"""`split`: one of several disjoint parts of a dataset.

Each position of the input hashes to a fraction between 0 and 1, and each part takes one interval of those fractions.
The hash depends on the seed alone, so the parts are the same in every epoch and process. Like a shard, a part is moved
upstream of one-to-one nodes, which then compute only its elements.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import MarkOf, Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, Node, Unary
from asyncpipe._engine.orders import Scattered
from asyncpipe._engine.port import ColumnPort
from asyncpipe._engine.randomness import derive, hashes
from asyncpipe._engine.runs import AnyRun, ColumnUse, pick
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.shard import refuse_nondeterminism

_BLOCK = 4096  # So many positions are hashed at a time.
_FRACTION_BITS = 53  # As many as a float has. This decides who is in which part, so it can never change.


def refuse_reordering(input: Node) -> None:
    """Raise unless `input` has the same order in every process and in every epoch."""
    refuse_nondeterminism("split", input)
    for node in input.walk():
        seeding = node.randomness()
        if seeding is not None and seeding.each_epoch and not node.transparent:
            can_keep_order = "reshuffle_each_iteration" in node.arguments()
            remedy = "put split before that stage"
            if node.reads_in_lanes:  # It must come straight after its reader.
                remedy = "keep the parts in separate files, or choose each with a filter"
            if can_keep_order:
                remedy += ", or give it reshuffle_each_iteration=False"
            raise ValueError(
                f"split cannot follow {node.name}: it reshuffles in each epoch, so elements would move between the "
                f"parts; {remedy}"
            )


def intervals(weights: Sequence[float]) -> list[tuple[float, float]]:
    """Each part's interval of the fractions.

    >>> intervals([3, 0, 1])
    [(0.0, 0.75), (0.75, 0.75), (0.75, 1.0)]
    """
    sums = [0.0, *accumulate(weights)]
    return list(pairwise(total / sums[-1] for total in sums))


@dataclass(eq=False, repr=False)
class Split(Unary):
    """The immutable node of one part. It keeps the positions whose fraction is at least `low` and below `high`."""

    kind = "split"
    selects = True
    ignores_values = True
    depends_on_positions = True

    low: float
    high: float
    seed: int

    def open(self, context: Context, mark: Mark | None) -> Stage:
        if self.input.indexed and not any(node.reads_in_lanes for node in self.input.walk()):
            return _IndexedSplitStage(self, context, mark)
        return _SplitStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"the part that the weights give it": [self.low, self.high], "seed": self.seed}

    def state_schema(self) -> Schema:
        return MarkOf(self.input)

    def cardinality(self) -> Cardinality:
        available = self.input.cardinality()
        return available if available in (0, math.inf) else None


class _Members:
    """The input positions that belong to one part. One thread at a time uses it.

    It knows the members in one block of positions, and how many come before that block. It moves a block at a time,
    forward as the stage reads, and back when a failure asks where an earlier element came from.
    """

    def __init__(self, node: Split, position: int, input_position: int) -> None:
        """`position` members lie before `input_position`."""
        # A split of a part gets another key, so that the two are independent even with one seed.
        depth = sum(1 for upstream in node.walk() if isinstance(upstream, Split))
        self._key = derive(node.seed, depth)
        self._low = np.uint64(node.low * 2**_FRACTION_BITS)
        self._high = np.uint64(node.high * 2**_FRACTION_BITS)
        self._block_start = input_position - input_position % _BLOCK
        self._in_block = self._find_in_block()
        self._before_block = position - bisect_left(self._in_block, input_position)

    def upcoming(self, input_position: int, n: int) -> tuple[list[int], int]:
        """Up to `n` members from `input_position` to the end of its block, and the position after the last of them.

        If there are none, that position is the end of the block.
        """
        while input_position >= self._block_start + _BLOCK:
            self._move_forward()
        while input_position < self._block_start:
            self._move_back()
        first = bisect_left(self._in_block, input_position)
        members = self._in_block[first : first + n]
        stop = members[-1] + 1 if members else self._block_start + _BLOCK
        return members, stop

    def input_position(self, position: int) -> int:
        """Where the part's element at `position` is in the input."""
        while position >= self._before_block + len(self._in_block):
            self._move_forward()
        while position < self._before_block:
            self._move_back()
        return self._in_block[position - self._before_block]

    def _move_forward(self) -> None:
        self._before_block += len(self._in_block)
        self._block_start += _BLOCK
        self._in_block = self._find_in_block()

    def _move_back(self) -> None:
        self._block_start -= _BLOCK
        self._in_block = self._find_in_block()
        self._before_block -= len(self._in_block)

    def _find_in_block(self) -> list[int]:
        start = self._block_start
        fractions = hashes(self._key, start, start + _BLOCK) >> np.uint64(64 - _FRACTION_BITS)
        members: list[int] = (np.flatnonzero((self._low <= fractions) & (fractions < self._high)) + start).tolist()
        return members


class _SplitStage(Stage):
    """Gives the members of its part in order, and skips the gaps where that spares work. It runs on the loop."""

    leaves_gaps = True

    def __init__(self, node: Split, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        context.column_use = max(context.column_use, ColumnUse.SELECTED)
        self._input = ColumnPort(context, node.input, state_of(mark, None), env=context.env.divided())
        self._members = _Members(node, 0 if mark is None else mark.base, self._input.position)

    @property
    def lazy(self) -> bool:
        return self._input.stage.lazy

    async def pull(self, n: int) -> AnyRun:
        while not self._input.ended:
            members, stop = self._members.upcoming(self._input.position, n)
            if members:
                return await self._read(members, stop)
            await self._input.skip(stop - self._input.position)
        return []

    def mark(self) -> Mark:
        return Mark(self.position, self._input.mark())

    async def skip(self, n: int) -> int:
        skipped = 0
        while not skipped and not self._input.ended:
            members, stop = self._members.upcoming(self._input.position, n)
            await self._input.skip(stop - self._input.position)
            skipped = bisect_left(members, self._input.position)
        return skipped

    def origins(self, positions: Sequence[int], depth: int) -> Sequence[int]:
        if not depth:
            return positions
        return self._input.stage.origins(list(map(self._members.input_position, positions)), depth - 1)

    def locate(self, position: int) -> str | None:
        return self._input.stage.locate(self._members.input_position(position))

    async def _read(self, members: list[int], stop: int) -> AnyRun:
        """The first of `members` and as many more as one run of the input holds, or none at the end."""
        start = members[0]
        if start > self._input.position:
            await self._input.skip(start - self._input.position)
        if self.lazy:  # The elements in a gap would be costly to compute, so the run stops at the first gap.
            stop = next((member + 1 for member, following in pairwise(members) if following > member + 1), stop)
        run = await self._input.pull(stop - start)
        kept = pick(run, [member - start for member in members[: bisect_left(members, start + len(run))]])
        self.context.passed_over(run, kept)
        return kept


class _IndexedSplitStage(_SplitStage):
    """Has an index read just the members of its part. It runs on the loop."""

    def __init__(self, node: Split, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark)
        self._node = node
        self._next = self._input.position  # The input position after the last member that was given or skipped.
        self._is_followed = False  # Whether the input's order goes on from there.

    async def pull(self, n: int) -> AnyRun:
        members = await self._upcoming(n)
        if not members:
            return []
        if not self._is_followed:
            size = (await self._input.index_view()).size
            await self._input.follow(Scattered(_member_batches(self._node, self._next, size), is_rising=True))
            self._is_followed = True
        run = await self._input.pull(len(members))
        self._next = members[len(run) - 1] + 1
        return run

    def mark(self) -> Mark:
        return Mark(self.position, self._input.mark().at(self._next))

    async def skip(self, n: int) -> int:
        if self._is_followed and n <= (await self._input.index_view()).short_gap:
            return len(await self.pull(n))
        self._is_followed = False
        members = await self._upcoming(n)
        if members:
            self._next = members[-1] + 1
        return len(members)

    async def _upcoming(self, n: int) -> list[int]:
        """Up to `n` of the next members, or none at the end."""
        size = (await self._input.index_view()).size
        start = self._next
        while start < size:
            members, start = self._members.upcoming(start, n)
            if members:
                return members[: bisect_left(members, size)]
        return []


def _member_batches(node: Split, start: int, size: int) -> Iterator[Any]:
    """The members from input position `start` on. It has its own `_Members`, since it runs on other threads."""
    all_members = _Members(node, 0, start)
    while start < size:
        members, start = all_members.upcoming(start, _BLOCK)
        if existing := members[: bisect_left(members, size)]:
            yield np.array(existing)
