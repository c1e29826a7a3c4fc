"""Memory for large arrays, used again once every view of it has gone.

The allocator hands large blocks back to the system, and touching fresh pages takes longer than filling them. A block
is kept only while a pass runs, and is given up for one of another size, so this does not raise the peak of memory.
"""

import contextlib
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

SMALLEST = 96 << 10
_MOST_SPARE = 128 << 20
_MOST_BLOCKS = 256

# A block may come back on any thread, at any moment, so every step is one operation on a deque.
_spare: deque[Any] = deque(maxlen=_MOST_BLOCKS)
_passes: deque[None] = deque()


class _Loan:
    """The base of every array over a block."""

    __slots__ = ("__array_interface__", "_block")

    def __init__(self, block: Any) -> None:
        self._block = block
        self.__array_interface__ = block.__array_interface__

    def __del__(self, spare: deque[Any] = _spare, passes: deque[None] = _passes, most: int = _MOST_SPARE) -> None:
        if passes and len(spare) * self._block.size < most:
            spare.append(self._block)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """As `numpy.empty`, for a dtype that holds no objects."""
    size = math.prod(shape) * dtype.itemsize
    if not SMALLEST <= size <= _MOST_SPARE:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, np.asarray(_Loan(_block(size))))


def _block(size: int) -> Any:
    with contextlib.suppress(IndexError, RuntimeError):  # another thread has changed it
        for index, block in enumerate(reversed(_spare)):  # the latest is likeliest to be in the processor's cache
            if block.size == size:
                _spare.rotate(index)
                if (block := _spare.pop()).size == size:
                    return block
                break
        freed = 0
        while freed < size:
            freed += _spare.popleft().size
    return np.empty(size, np.uint8)


@contextlib.contextmanager
def during_a_pass() -> Iterator[None]:
    _passes.append(None)
    try:
        yield
    finally:
        _passes.pop()
        _spare.clear()
