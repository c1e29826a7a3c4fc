"""`split`: one of several disjoint parts. Like a shard, it is moved beneath one-to-one stages."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.schemas import MarkOf, Schema
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import same_run_type
from asyncpipe._engine.node import Cardinality, Node, Unary
from asyncpipe._engine.port import Port
from asyncpipe._engine.randomness import derive, hashes
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.shard import refuse_hazards

_BLOCK = 4096
_BITS = 53


def refuse_reordering(input: Node) -> None:
    refuse_hazards("split", input)
    for node in input.walk():
        if (seeding := node.randomness()) and not node.transparent and seeding.each_epoch:
            remedy = ", or give it reshuffle_each_iteration=False" if node.kind == "shuffle" else ""
            raise ValueError(
                f"split cannot follow {node.name}: it reshuffles in each epoch, so elements would move between the "
                f"parts; put split before that stage{remedy}"
            )


def intervals(weights: Sequence[float]) -> list[tuple[float, float]]:
    """Each part's stretch of the way from 0 to 1."""
    sums = [0.0, *accumulate(weights)]
    return list(pairwise(total / sums[-1] for total in sums))


@dataclass(eq=False, repr=False)
class Split(Unary):
    """Keeps the positions whose hash, as a fraction, is at least `low` and below `high`."""

    kind = "split"
    selects = ignores_values = True

    low: float
    high: float
    seed: int

    def state_schema(self) -> Schema:
        return MarkOf(self.input)

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _SplitStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"the part that the weights give it": [self.low, self.high], "seed": self.seed}

    def cardinality(self) -> Cardinality:
        count = self.input.cardinality()
        return count if count in (0, math.inf) else None


class _Part:
    """The input positions that belong to the part, worked out a block at a time, forward or back."""

    def __init__(self, node: Split, position: int, source: int) -> None:
        """`position` of the part's elements lie before the input position `source`."""
        self._key = derive(node.seed, sum(inner.kind == node.kind for inner in node.walk()))
        self._low, self._high = (np.uint64(edge * 2**_BITS) for edge in (node.low, node.high))
        self._load(source - source % _BLOCK)
        self._before = position - bisect_left(self._own, source)

    def ahead(self, source: int, n: int) -> tuple[list[int], int]:
        """Up to `n` of them in the block of `source`, from there on; and how far to read for that."""
        while source >= self._start + _BLOCK:
            self._forward()
        while source < self._start:
            self._back()
        first = bisect_left(self._own, source)
        own = self._own[first : first + n]
        return own, own[-1] + 1 if own else self._start + _BLOCK

    def source(self, position: int) -> int:
        while position >= self._before + len(self._own):
            self._forward()
        while position < self._before:
            self._back()
        return self._own[position - self._before]

    def _forward(self) -> None:
        self._before += len(self._own)
        self._load(self._start + _BLOCK)

    def _back(self) -> None:
        self._load(self._start - _BLOCK)
        self._before -= len(self._own)

    def _load(self, start: int) -> None:
        values = hashes(self._key, start, start + _BLOCK) >> np.uint64(64 - _BITS)
        self._start = start
        self._own: list[int] = (np.flatnonzero((self._low <= values) & (values < self._high)) + start).tolist()


class _SplitStage(Stage):
    """Keeps the input's positions that belong to its part, in order, and skips the gaps where that spares work."""

    def __init__(self, node: Split, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._input = Port(context, node.input, mark and mark.state)
        self._part = _Part(node, mark.base if mark else 0, self._input.position)

    @property
    def lazy(self) -> bool:
        return self._input.stage.lazy

    async def pull(self, n: int) -> list[Any]:
        port = self._input
        while not port.ended:
            own, stop = self._part.ahead(port.position, n)
            if gap := (own[0] if own else stop) - port.position:
                await port.skip(gap)
            if not own:
                continue
            if self.lazy:  # stop at the next gap, which is dear to compute
                stop = next((before + 1 for before, after in pairwise(own) if after > before + 1), stop)
            run = await port.pull(stop - own[0])
            kept = [run[source - own[0]] for source in own[: bisect_left(own, own[0] + len(run))]]
            self.context.passed_over(run, kept)
            return same_run_type(run, kept)
        return []

    def mark(self) -> Mark:
        return Mark(self.position, self._input.mark())

    async def skip(self, n: int) -> int:
        port, skipped = self._input, 0
        while not skipped and not port.ended:
            own, stop = self._part.ahead(port.position, n)
            await port.skip(stop - port.position)
            skipped = bisect_left(own, port.position)
        return skipped

    def origins(self, positions: Sequence[int], depth: int) -> Sequence[int]:
        if not depth:
            return positions
        return self._input.stage.origins(list(map(self._part.source, positions)), depth - 1)

    def locate(self, position: int) -> str | None:
        return self._input.stage.locate(self._part.source(position))
