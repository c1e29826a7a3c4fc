"""A keyed permutation of any length, in constant memory. Both kinds of `shuffle` use it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from asyncpipe._engine.randomness import derive, hashes, scramble

if TYPE_CHECKING:
    from numpy.typing import NDArray

# These two are part of every seeded order, so they can never change.
_MAX_SORTED_LENGTH = 4096
_FEISTEL_ROUNDS = 8

# NumPy is slow for a few values at a time, so consecutive positions are worked out in blocks that reach further than
# was asked. These change only speed.
_MIN_BLOCK = 1024
_MAX_BLOCK = 8192
_REQUESTS_PER_BLOCK = 8
_FEW_POSITIONS = 64  # Up to so many scattered positions are looked up in blocks as well.


class Permutation:
    """A one-to-one mapping of `range(length)` onto itself, which depends only on the key and the length.

    A long one is a Feistel network, which maps any position without knowing the others. Such a network mixes short
    lengths badly, so a short one is found whole, by sorting the positions by their hashes. It keeps the block that it
    worked out last, so it belongs to one thread.

    >>> Permutation(key=1, length=5).at(range(5))
    [0, 4, 1, 2, 3]
    """

    def __init__(self, key: int, length: int) -> None:
        self.length = length
        self._block_start = 0
        self._block: list[int] = []
        self._round_keys: list[int] = []
        if length <= _MAX_SORTED_LENGTH:
            self._block = np.argsort(hashes(key, 0, length), kind="stable").tolist()
        else:
            self._round_keys = [derive(key, index) for index in range(_FEISTEL_ROUNDS)]

    def at(self, positions: Sequence[int]) -> list[int]:
        """What `positions` map to. They must all be below the length."""
        if isinstance(positions, range) and positions.step == 1 and positions:
            self._load(positions.start, positions.stop)
            return self._block[positions.start - self._block_start : positions.stop - self._block_start]
        if self.length > _MAX_SORTED_LENGTH and len(positions) > _FEW_POSITIONS:
            return list(self._cycle_walk(np.array(positions, np.uint64)).tolist())
        return [self._at_one(position) for position in positions]

    def of_array(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Like `at`, but any thread may call it."""
        if self.length <= _MAX_SORTED_LENGTH:
            return np.array(self._block, np.int64)[positions]
        return self._cycle_walk(positions.astype(np.uint64)).astype(np.int64)

    def _at_one(self, position: int) -> int:
        self._load(position, position + 1)
        return self._block[position - self._block_start]

    def _load(self, start: int, stop: int) -> None:
        """Make the block cover the positions from `start` up to `stop`. A short permutation's always does."""
        if self._block_start <= start and stop <= self._block_start + len(self._block):
            return
        block_length = min(max(_MIN_BLOCK, _REQUESTS_PER_BLOCK * (stop - start)), _MAX_BLOCK)
        stop = min(max(stop, start + block_length), self.length)
        self._block_start = start
        self._block = self._cycle_walk(np.arange(start, stop, dtype=np.uint64)).tolist()

    def _cycle_walk(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """The network permutes up to the next power of two, so a value beyond the length goes through it again.

        Each value lies on a cycle that leads back to where it began, so this ends, and no two results are equal.
        """
        values = self._feistel(values)
        while (outside := np.flatnonzero(values >= np.uint64(self.length))).size:
            values[outside] = self._feistel(values[outside])
        return values

    def _feistel(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Each round changes one half of the bits by a hash of the other half, which can be undone."""
        bits = (self.length - 1).bit_length()
        low_bits = bits // 2
        low_mask = np.uint64((1 << low_bits) - 1)
        high_mask = np.uint64((1 << (bits - low_bits)) - 1)
        low = values & low_mask
        high = values >> np.uint64(low_bits)
        for high_key, low_key in zip(self._round_keys[::2], self._round_keys[1::2], strict=True):
            high ^= scramble(high_key, low) & high_mask
            low ^= scramble(low_key, high) & low_mask
        return np.asarray(high << np.uint64(low_bits) | low, np.uint64)
