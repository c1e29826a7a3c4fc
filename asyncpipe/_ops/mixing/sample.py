"""`sample_from_datasets`: a hash of each position says where its element comes from."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from asyncpipe import _checks as checks
from asyncpipe._checkpoint.schemas import Schema, count, log_of, optional
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Cardinality, DatasetBase
from asyncpipe._engine.randomness import Seeding, derive, scramble
from asyncpipe._engine.stage import AGAIN
from asyncpipe._ops.mixing.base import Mixture, Picker

# Picks are drawn ahead in blocks, since a call to NumPy costs as much as many picks do. A block takes some calls for
# each exhausted dataset, so its length grows with the datasets.
_MIN_DRAWS = 1024
_MAX_DRAWS = 1 << 17
_DRAWS_PER_DATASET = 64
_MAX_REDRAWS = 16  # Drawing again for so many exhausted datasets takes about a time slice.
_FLOAT_BITS = 53  # The precision of a float64. So many of a hash's 64 bits make a number from 0 up to 1.


@dataclass(eq=False, repr=False)
class Sample(Mixture):
    """The immutable node of `sample_from_datasets`. The weights are not among its `arguments`, so they may change."""

    kind = "sample_from_datasets"

    weights: list[float]
    seeding: Seeding

    @property
    def reads_to_end(self) -> bool:
        return not self.stop_on_empty_dataset and all(self.weights)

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
        self._block: _Block | None = None

    async def peek(self, position: int, n: int, exhausted: Collection[int]) -> Any:
        self._update_weights(position)
        block = self._block
        if block is None or position >= block.stop:
            assert self._weights is not None
            length = max(n, _MIN_DRAWS, min(_DRAWS_PER_DATASET * len(self._weights), _MAX_DRAWS))
            block = self._block = _Block(self._key, self._weights, position, position + length)
        if not block.exclude(exhausted, position):
            return AGAIN
        if (change := self._weight_changes.peek()) is not None:
            change_position, _ = change
            n = min(n, change_position - position)
        return block.picks(position, n)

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
        if self._weights is not self._node_weights and self._weights != self._node_weights:
            self._context.note_doubt()

    def _set_weights(self, weights: list[float]) -> None:
        self._weights = weights
        self._block = None


class _Block:
    """The picks for consecutive positions, under one set of weights. It is used on the loop.

    For each exhausted dataset in turn, the picks that fell to it are drawn again among those that were left then. All
    other picks stand, as `Picker` requires. This fixes every seeded mixture, so it can never change.
    """

    def __init__(self, key: int, weights: list[float], start: int, stop: int) -> None:
        self.stop = stop
        self._start = start
        self._key = key
        self._weights = np.array(weights)  # With 0 for the datasets that are excluded.
        self._excluded = 0  # How many are.
        picks = _weighted_picks(derive(key, 0), np.arange(start, stop, dtype=np.uint64), self._weights)
        self._picks = picks.astype(np.min_scalar_type(len(weights)))  # Small integers are quicker to search.

    def picks(self, position: int, n: int) -> Any:
        """Up to `n` from `position` on, or none if no dataset with a weight is left."""
        first = position - self._start
        return self._picks[first : first + n]

    def exclude(self, exhausted: Collection[int], position: int) -> bool:
        """From `position` on, take some more of the `exhausted` out of the picks. Returns whether all are out."""
        if self._excluded == len(exhausted):
            return True
        for index in islice(exhausted, self._excluded, self._excluded + _MAX_REDRAWS):
            self._excluded += 1
            self._weights[index] = 0
            if not self._weights.any():
                self._picks = self._picks[:0]
            upcoming = self._picks[position - self._start :]
            redrawn = np.flatnonzero(upcoming == index)
            if redrawn.size:
                positions = (position + redrawn).astype(np.uint64)
                upcoming[redrawn] = _weighted_picks(derive(self._key, self._excluded), positions, self._weights)
        return self._excluded == len(exhausted)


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
