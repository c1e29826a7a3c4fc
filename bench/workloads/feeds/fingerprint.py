"""Compares a whole pass with the data that was written, in constant memory and wherever its batches are cut."""

import enum
import zlib
from typing import NamedTuple

import numpy as np

from workloads.common import check


class Order(enum.Enum):
    WRITTEN = enum.auto()
    SHUFFLED = enum.auto()
    ANY = enum.auto()


def mixed(words):
    words = (words + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ (words >> np.uint64(29))


def row_hashes(columns):
    """A hash for each row of a dict of numeric arrays. Widening a value, as from float32 to float64, keeps it."""
    hashes = np.uint64(0)
    for name, column in columns.items():
        check(isinstance(column, np.ndarray), f"{name} is a {type(column).__name__}, not an array")
        wide = column.astype(np.float64 if column.dtype.kind == "f" else np.int64, casting="safe")
        words = wide.reshape(len(column), -1).view(np.uint64)
        places = mixed(np.arange(words.shape[1], dtype=np.uint64) + np.uint64(zlib.crc32(name.encode())))
        hashes = hashes + mixed(words ^ places).sum(axis=1)
    return mixed(hashes)


class Fingerprint(NamedTuple):
    """The number of elements, a sum of their hashes that ignores their order, and a checksum that does not."""

    count: int
    total: int
    sequence: int

    @classmethod
    def of(cls, arrays_of_hashes):
        count = total = sequence = 0
        for hashes in arrays_of_hashes:
            count += len(hashes)
            total = (total + int(hashes.sum())) % 2**64
            sequence = zlib.crc32(hashes, sequence)
        return cls(count, total, sequence)

    def check_against(self, written, order):
        check(self.count == written.count, f"{self.count:,} elements in place of {written.count:,}")
        check(self.total == written.total, "the elements are not those that were written")
        if order is Order.WRITTEN:
            check(self.sequence == written.sequence, "the elements are out of order")
        elif order is Order.SHUFFLED:
            check(self.sequence != written.sequence, "the elements were not shuffled")
