"""Memory for large arrays, which is used again once every view of it has gone.

The allocator returns large blocks to the system, and faulting in fresh pages takes longer than filling them with data.
So freed blocks are kept here, but only while a pass runs. Making a block of a new size first drops as many bytes of
free ones, so recycling does not raise the peak of memory.
"""

import contextlib
import functools
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

MIN_BYTES = 96 << 10  # The allocator itself reuses smaller blocks.
_MAX_FREE_BYTES = 128 << 20
_LARGEST_BLOCK_BYTES = 8 << 20  # A run and what is made of it take about so much.
_MAX_FREE_BLOCKS = 256  # This bounds the search for a block of the right size.

# A finalizer may return a block on any thread, even in the middle of a function of this module, where a lock would
# deadlock. So each change to this state is a single, atomic operation on a deque.
_free_blocks: deque[Any] = deque(maxlen=_MAX_FREE_BLOCKS)  # The most recently freed is last.
_running_passes: deque[None] = deque()  # It is a counter: only its length matters.


class _BlockOwner:
    """The `base` of every array over one block. When the last of them goes, on any thread, it frees the block."""

    __slots__ = ("__array_interface__", "_block")

    def __init__(self, block: Any) -> None:
        self._block = block
        self.__array_interface__ = block.__array_interface__

    # The globals are bound as defaults, because the interpreter may have cleared them by the time this runs at exit.
    def __del__(
        self,
        free_blocks: deque[Any] = _free_blocks,
        running_passes: deque[None] = _running_passes,
        max_bytes: int = _MAX_FREE_BYTES,
    ) -> None:
        # Blocks tend to have one size, so this estimates their total without a loop.
        if running_passes and len(free_blocks) * self._block.size < max_bytes:
            free_blocks.append(self._block)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """Like `numpy.empty`, but a large array may reuse memory. The dtype must hold no objects."""
    size = math.prod(shape) * dtype.itemsize
    if not MIN_BYTES <= size <= _MAX_FREE_BYTES:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, np.asarray(_BlockOwner(_take_block(size))))


def _take_block(size: int) -> Any:
    """A free block of exactly `size` bytes, or else a new one."""
    # These errors mean that the deque is empty, or that something else has changed it. A new block is then right too.
    with contextlib.suppress(IndexError, RuntimeError):
        # The most recently freed block is the likeliest to be in the processor's cache.
        for index, block in enumerate(reversed(_free_blocks)):
            if block.size == size:
                _free_blocks.rotate(index)
                block = _free_blocks.pop()
                if block.size == size:  # It may be another one, if the deque changed in between.
                    return block
                break
        dropped = 0
        while dropped < size:
            dropped += _free_blocks.popleft().size
    return np.empty(size, np.uint8)


@functools.cache
def _raise_trim_threshold() -> None:
    """Have the allocator keep the memory of a run or of a file's block for the next, which spares its page faults.

    glibc returns free memory to the system once there is twice as much as the largest block that was ever freed. So
    this frees a block of that size, which it never touches.
    """
    np.empty(_LARGEST_BLOCK_BYTES, np.uint8)


@contextlib.contextmanager
def during_a_pass() -> Iterator[None]:
    """Keep freed blocks for reuse until the `with` block ends. Passes may overlap, on any threads."""
    _raise_trim_threshold()
    _running_passes.append(None)
    try:
        yield
    finally:
        _running_passes.pop()
        _free_blocks.clear()
