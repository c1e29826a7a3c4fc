"""Keyed randomness. These functions fix every seeded order for good: changing one breaks saved states."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MASK = (1 << 64) - 1
_GAMMA = 0x9E3779B97F4A7C15
_FIRST, _SECOND = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # the SplitMix64 finaliser's multipliers


def derive(*parts: int) -> int:
    """A 64-bit key from integers of any size and sign."""
    key = 0
    for part in parts:
        rest = 2 * part if part >= 0 else -2 * part - 1
        while True:
            rest, limb = divmod(rest, 1 << 63)
            key = (key + _GAMMA + (limb << 1 | bool(rest))) & _MASK
            key = (key ^ key >> 30) * _FIRST & _MASK
            key = (key ^ key >> 27) * _SECOND & _MASK
            key ^= key >> 31
            if not rest:
                break
    return key


def scramble(key: int, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """An independent 64-bit hash of each value."""
    x: NDArray[np.uint64] = values * np.uint64(_GAMMA) + np.uint64(key)
    x = (x ^ x >> np.uint64(30)) * np.uint64(_FIRST)
    x = (x ^ x >> np.uint64(27)) * np.uint64(_SECOND)
    x = x ^ x >> np.uint64(31)
    return x


def hashes(key: int, start: int, stop: int) -> NDArray[np.uint64]:
    """The hashes of the positions from `start` up to `stop`."""
    return scramble(key, np.arange(start, stop, dtype=np.uint64))


class Scope(NamedTuple):
    """Which epoch and round a stage runs in, and in which inner dataset."""

    epoch: int
    path: int = 0

    def round(self, depth: int, index: int) -> Scope:
        return Scope(derive(self.epoch, depth, index), self.path) if index else self

    def inner(self, *place: int) -> Scope:
        return Scope(self.epoch, derive(self.path, *place))
