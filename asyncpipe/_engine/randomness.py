"""Keyed randomness: every random value is a hash of a key and a position, so no generator's state need be saved.

These functions fix every seeded order for good. Changing one breaks saved states.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MASK = (1 << 64) - 1
# The increment and the two multipliers of SplitMix64.
_GAMMA = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB


def derive(*parts: int) -> int:
    """A 64-bit key from integers of any size and sign."""
    key = 0
    for part in parts:
        rest = 2 * part if part >= 0 else -2 * part - 1  # Zigzag encoding, which folds the sign in.
        while True:
            rest, limb = divmod(rest, 1 << 63)
            continues = 1 if rest else 0  # Keeps one long integer apart from several short ones.
            key = (key + _GAMMA + (limb << 1 | continues)) & _MASK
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


def fresh_seed() -> int:
    """A seed for stages that were given none."""
    return int.from_bytes(os.urandom(8)) >> 1


class Scope(NamedTuple):
    """Immutable keys for the epoch and round that a stage runs in, and for the inner dataset that it belongs to."""

    epoch: int
    path: int = 0
    common_path: int | None = None  # Within `from_partitions`: the path without the partition's number.

    def round(self, depth: int, index: int) -> Scope:
        """The scope of round `index` of a `repeat` that has `depth` repeats, itself included, in its tree."""
        return self._replace(epoch=derive(self.epoch, depth, index)) if index else self

    def inner(self, *identifiers: int) -> Scope:
        """The scope of the inner dataset that `identifiers` set apart from all others."""
        common_path = None if self.common_path is None else derive(self.common_path, *identifiers)
        return Scope(self.epoch, derive(self.path, *identifiers), common_path)

    def partition(self, number: int) -> Scope:
        return Scope(self.epoch, derive(self.path, number), self.common().path)

    def common(self) -> Scope:
        """The scope of what a shard or a split divides. All partitions must see that in one order, or they overlap."""
        return self if self.common_path is None else Scope(self.epoch, self.common_path)


@dataclass(frozen=True, eq=False)
class Seeding:
    """All that a random node contributes to its key. It is immutable, and compares by identity.

    Attributes:
        seed: The user's seed, if any.
        ordinal: How many random stages its own input has. Other stages and branches therefore do not change the key.
        salt: The numbers and indexes of the shards in its input, which set the ranks of a job apart.
        each_epoch: Whether the key changes from epoch to epoch.
        drawn: A seed drawn at build time, if there is none and the order must hold over passes. A state keeps it.
    """

    seed: int | None
    ordinal: int
    salt: tuple[int, ...]
    each_epoch: bool
    drawn: int | None

    def key(self, fallback_seed: int, scope: Scope) -> int:
        seed = fallback_seed if self.seed is None else self.seed
        # A fixed order may hold data out with `take` and `skip`, so a partition has the one that others see.
        epoch, path = (scope.epoch, scope.path) if self.each_epoch else (0, scope.common().path)
        return derive(seed, epoch, self.ordinal, path, *self.salt)

    def arguments(self) -> dict[str, Any]:
        return {"seed": self.seed}

    def nondeterminism_reason(self) -> str | None:
        return "it has no seed; give it one" if self.seed is None else None
