"""`sample_from_datasets`: a hash of each position says where its element comes from."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncpipe import _checks as checks
from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import Schema, count, log_of, optional
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, DatasetBase, Node
from asyncpipe._engine.randomness import Seeding, derive, scramble
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.mixing.stage import MixingStage, Mixture

_BLOCK = 1024


@dataclass(eq=False, repr=False)
class Sample(Mixture):
    kind = "sample_from_datasets"

    weights: list[float]
    seeding: Seeding

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _SampleStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), **self.seeding.arguments()}

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"weights": self.weights}

    def _are_weights(self, value: Any) -> bool:
        return type(value) is list and len(value) == len(self.parts) and min(value) >= 0 and 0 < sum(value) < math.inf

    def randomness(self) -> Seeding:
        return self.seeding

    def nondeterminism_reason(self) -> str | None:
        return self.seeding.nondeterminism_reason()

    def state_schema(self) -> Schema:
        return self.shared_schema(), (optional(self._are_weights), log_of((count, self._are_weights)))

    def cardinality(self) -> Cardinality:
        """Unknown in general, since the weights may change on resume and bring a dataset in or leave it out."""
        counts = [part.cardinality() for part in self.parts]
        return counts[0] if len(counts) == 1 or set(counts) == {0} else None

    def endless(self) -> bool:
        drawn: list[Node] = [part for part, weight in zip(self.parts, self.weights, strict=True) if weight]
        infinite = [part.cardinality() == math.inf for part in drawn]
        return all(infinite) if self.stop_on_empty_dataset else any(infinite) or all(part.endless() for part in drawn)


def checked_weights(weights: Any) -> list[float]:
    if not isinstance(weights, Iterable) or isinstance(weights, (str, bytes, Mapping, DatasetBase)):
        raise TypeError(f"weights must be a list of numbers, not {type(weights).__name__}")
    numbers = [checks.positive("each of weights", weight, zero=True) for weight in weights]
    if not 0 < sum(numbers) < math.inf:
        raise ValueError(f"weights must have a finite sum above 0, and {numbers} has not")
    return numbers


class _SampleStage(MixingStage):
    """The tape holds each set of weights and the position where it came into force, the first set too."""

    def __init__(self, node: Sample, context: Context, mark: Mark | None) -> None:
        shared, (self._weights, cursor) = state_of(mark, (None, (None, None)))
        super().__init__(node, context, shared)
        self._asked = node.weights
        self._key = context.random_key(node.seeding)
        self._tape = context.replay_log(cursor)
        self._start = 0
        self._block: list[int] = []
        self._known = 0  # how many inputs were empty when the block was drawn

    async def picks(self, position: int, n: int) -> list[Any]:
        while (change := self._tape.peek()) is not None and change[0] == position:
            self._tape.advance()
            self._weights, self._block = change[1], []
        if self._weights is None or (self._weights is not self._asked and not self.context.replaying):
            if self._weights != self._asked:
                self._tape.write((position, self._asked))
            self._weights, self._block = self._asked, []
        if not self._start <= position < self._start + len(self._block) or self._known < len(self.emptied):
            self._start, self._block, self._known = position, self._draw(position, max(n, _BLOCK)), len(self.emptied)
        first = position - self._start
        return self._block[first : first + (n if change is None else min(n, change[0] - position))]

    def state(self) -> Any:
        return self._weights, self._tape.cursor

    def _draw(self, start: int, count: int) -> list[int]:
        """The picks that fell to an empty input are drawn again among those that were left, and the others stand."""
        weights = np.array(self._weights)
        positions = np.arange(start, start + count, dtype=np.uint64)
        picks = _drawn(derive(self._key, 0), positions, weights)
        for attempt, index in enumerate(self.emptied, 1):
            weights[index] = 0
            if not weights.any():
                return []
            if (again := np.flatnonzero(picks == index)).size:
                picks[again] = _drawn(derive(self._key, attempt), positions[again], weights)
        return list(picks.tolist())


def _drawn(key: int, positions: Any, weights: Any) -> Any:
    sums = np.cumsum(weights)
    return np.searchsorted(sums / sums[-1], (scramble(key, positions) >> np.uint64(11)) * 2.0**-53, "right")
