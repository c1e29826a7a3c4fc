"""`sample_from_datasets`: a hash of each position says where its element comes from."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncpipe import _checks as checks
from asyncpipe._checkpoint.schemas import Schema, count, log_of, optional
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, DatasetBase
from asyncpipe._engine.randomness import Seeding, derive, scramble
from asyncpipe._ops.mixing.base import Mixture, Picker

_MIN_DRAWS = 1024  # Picks are drawn ahead in blocks, since a call to NumPy costs as much as many picks do.
_FLOAT_BITS = 53  # The precision of a float64. So many of a hash's 64 bits make a number from 0 up to 1.


@dataclass(eq=False, repr=False)
class Sample(Mixture):
    """The immutable node of `sample_from_datasets`. The weights are not among its `arguments`, so they may change."""

    kind = "sample_from_datasets"

    weights: list[float]
    seeding: Seeding

    def picker(self, context: Context, state: Any) -> Picker:
        return _RandomPicker(self, context, state)

    def picker_schema(self) -> Schema:
        """The weights in force, if any yet, and a log with each set of weights and the position where it took over."""
        return optional(self._are_weights), log_of((count, self._are_weights))

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), **self.seeding.arguments()}

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"weights": self.weights}

    def randomness(self) -> Seeding:
        return self.seeding

    def nondeterminism_reason(self) -> str | None:
        return self.seeding.nondeterminism_reason()

    def cardinality(self) -> Cardinality:
        """Unknown in general, since the weights may change on resume and bring a dataset in or leave it out."""
        counts = [part.cardinality() for part in self.parts]
        return counts[0] if len(counts) == 1 or set(counts) == {0} else None

    def endless(self) -> bool:
        weighted = [part for part, weight in zip(self.parts, self.weights, strict=True) if weight]
        infinite = [part.cardinality() == math.inf for part in weighted]
        if self.stop_on_empty_dataset:
            return all(infinite)
        return any(infinite) or all(part.endless() for part in weighted)

    def _are_weights(self, value: Any) -> bool:
        return type(value) is list and len(value) == len(self.parts) and min(value) >= 0 and 0 < sum(value) < math.inf


class _RandomPicker(Picker):
    """Draws each pick from its position, the weights in force and the exhausted datasets. It is used on the loop.

    A replay must draw with the weights that were in force at the time, whatever the node has now. So every change of
    weights is logged, and the first set too. The node's own take over when the replay has ended.
    """

    def __init__(self, node: Sample, context: Context, state: Any) -> None:
        weights, cursor = state or (None, None)
        self._context = context
        self._key = context.random_key(node.seeding)
        self._node_weights = node.weights
        self._weights: list[float] | None = weights
        self._weight_changes = context.replay_log(cursor)
        # The picks that have been drawn ahead, the position of the first, and how many datasets were exhausted then.
        self._block: list[int] = []
        self._block_start = 0
        self._block_exhausted = 0

    async def peek(self, position: int, n: int, exhausted: Collection[int]) -> list[Any]:
        self._update_weights(position)
        if not 0 <= position - self._block_start < len(self._block) or self._block_exhausted < len(exhausted):
            self._block = self._draw(position, max(n, _MIN_DRAWS), exhausted)
            self._block_start = position
            self._block_exhausted = len(exhausted)
        if (change := self._weight_changes.peek()) is not None:
            change_position, _ = change
            n = min(n, change_position - position)
        first = position - self._block_start
        return self._block[first : first + n]

    def state(self) -> Any:
        return self._weights, self._weight_changes.cursor

    def _update_weights(self, position: int) -> None:
        while (change := self._weight_changes.peek()) is not None:
            change_position, weights = change
            if change_position != position:
                break
            self._weight_changes.advance()
            self._set_weights(weights)
        if self._weights is None or (self._weights is not self._node_weights and not self._context.replaying):
            if self._weights != self._node_weights:
                self._weight_changes.write((position, self._node_weights))
            self._set_weights(self._node_weights)

    def _set_weights(self, weights: list[float]) -> None:
        self._weights = weights
        self._block = []

    def _draw(self, start: int, length: int, exhausted: Collection[int]) -> list[int]:
        """The picks from position `start` on, or none if no dataset with a weight is left.

        For each exhausted dataset in turn, the picks that fell to it are drawn again among those that were left then.
        All other picks stand, as `Picker` requires. This fixes every seeded mixture, so it can never change.
        """
        weights = np.array(self._weights)
        positions = np.arange(start, start + length, dtype=np.uint64)
        picks = _weighted_picks(derive(self._key, 0), positions, weights)
        for attempt, index in enumerate(exhausted, 1):
            weights[index] = 0
            if not weights.any():
                return []
            redrawn = np.flatnonzero(picks == index)
            if redrawn.size:
                picks[redrawn] = _weighted_picks(derive(self._key, attempt), positions[redrawn], weights)
        return list(picks.tolist())


def _weighted_picks(key: int, positions: Any, weights: Any) -> Any:
    """An index for each of the `positions`, with chances in proportion to the `weights`. All three are arrays."""
    uniform = (scramble(key, positions) >> np.uint64(64 - _FLOAT_BITS)) * 2.0**-_FLOAT_BITS
    sums = np.cumsum(weights)
    return np.searchsorted(sums / sums[-1], uniform, "right")


def checked_weights(weights: Any) -> list[float]:
    """The user's argument as a list. It raises unless those are weights."""
    if not isinstance(weights, Iterable) or isinstance(weights, (str, bytes, Mapping, DatasetBase)):
        raise TypeError(f"weights must be a list of numbers, not {type(weights).__name__}")
    numbers = [checks.positive("each of weights", weight, zero=True) for weight in weights]
    if not 0 < sum(numbers) < math.inf:
        raise ValueError(f"weights must have a finite sum above 0, and {numbers} has not")
    return numbers
