"""A keyed permutation of any length, in constant memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from asyncpipe._engine.randomness import derive, hashes, scramble

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Both are part of every seeded order. A Feistel network mixes short lengths badly, so those are sorted by hash.
_SORTED_UP_TO = 4096
_ROUNDS = 8

_BLOCK, _LONG_BLOCK = 1024, 8192


class Permutation:
    def __init__(self, key: int, length: int) -> None:
        self._key, self._length = key, length
        self._round_keys = [derive(key, index) for index in range(_ROUNDS)] if length > _SORTED_UP_TO else []
        self._start = 0
        self._block: list[int] = []
        if length <= _SORTED_UP_TO:
            self._block = np.argsort(hashes(key, 0, length), kind="stable").tolist()

    def at(self, positions: Sequence[int]) -> list[int]:
        if isinstance(positions, range) and positions.step == 1 and positions:
            self._cover(positions.start, positions.stop)
            return self._block[positions.start - self._start : positions.stop - self._start]
        if self._round_keys and len(positions) > _BLOCK // 16:
            return self._walk(np.array(positions, np.uint64))
        return [self._one(position) for position in positions]

    def _one(self, position: int) -> int:
        self._cover(position, position + 1)
        return self._block[position - self._start]

    def _cover(self, start: int, stop: int) -> None:
        """NumPy is dear for a few at a time, so a block reaches further than is asked."""
        if start < self._start or stop > self._start + len(self._block):
            stop = max(stop, start + min(max(_BLOCK, 8 * (stop - start)), _LONG_BLOCK))
            self._start, self._block = start, self._walk(np.arange(start, min(stop, self._length), dtype=np.uint64))

    def _walk(self, values: NDArray[np.uint64]) -> list[int]:
        """Permute within the next power of two, again and again until the value is in range."""
        values = self._feistel(values)
        while (outside := np.flatnonzero(values >= np.uint64(self._length))).size:
            values[outside] = self._feistel(values[outside])
        return list(values.tolist())

    def _feistel(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        bits = (self._length - 1).bit_length()
        low_bits = np.uint64(bits // 2)
        low_mask, high_mask = np.uint64((1 << bits // 2) - 1), np.uint64((1 << bits - bits // 2) - 1)
        low, high = values & low_mask, values >> low_bits
        for first, second in zip(self._round_keys[::2], self._round_keys[1::2], strict=True):
            high ^= scramble(first, low) & high_mask
            low ^= scramble(second, high) & low_mask
        return np.asarray(high << low_bits | low, np.uint64)
