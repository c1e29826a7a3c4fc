"""How arrays and tensors are pickled: large ones beside the pickle, in shared memory."""

import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

from asyncpipe._executors.process.worker.memory import Span
from asyncpipe._util.portable import portable

LARGE = 32 * 1024  # below this, keeping track of shared memory costs more than a copy through the socket
ALIGNMENT = 64

# Given a number of bytes, finds room for them: the memory and an offset in it.
Place = Callable[[int], tuple[mmap.mmap, int] | None]


def is_plain(array: Any) -> bool:
    """Whether the array's bytes are all there is to it."""
    return array.dtype.kind in "biufcmMSUV" and not array.dtype.hasobject


def brief(dtype: Any) -> Any:
    """A string where that says it all, since a dtype is slow to pickle."""
    return dtype.str if dtype.kind in "biufc" and dtype.metadata is None else dtype


def reduce_inline(array: Any) -> Any:
    """A reduction that holds the data, and gives a writable array."""
    if array.nbytes < LARGE and array.flags.c_contiguous and type(dtype := brief(array.dtype)) is str:
        return type(array), (array.shape, dtype, bytearray(array.data))
    return (array if array.flags.writeable else array.copy()).__reduce_ex__(5)


def laid_bare(value: Any, place: Place) -> Span | None:
    """Copy `value` to its place, if it is a large array that a shape and a dtype's name describe."""
    if type(value) is not getattr(sys.modules.get("numpy"), "ndarray", None) or not value.flags.c_contiguous:
        return None
    size = value.nbytes
    if size < LARGE or type(brief(value.dtype)) is not str or (room := place(size)) is None:
        return None
    memory, offset = room
    type(value)(value.shape, value.dtype, memory, offset)[...] = value
    return offset, size


def reduce_tensor(tensor: Any) -> Any:
    """By way of NumPy, since torch pickles slowly, and the whole storage of a view."""
    if vars(tensor):
        return NotImplemented
    try:
        return _tensor_over, (tensor.numpy(),)
    except (TypeError, RuntimeError):  # on a device, sparse, with a gradient, or of a type that NumPy lacks
        return NotImplemented


@portable
def _tensor_over(array: Any) -> Any:
    return (sys.modules.get("torch") or __import__("torch")).from_numpy(array)


def within(memory: mmap.mmap, regions: Sequence[Span]) -> Place:
    """Puts each array in the first of `regions` that still has room for it."""
    free = list(regions)

    def place(size: int) -> tuple[mmap.mmap, int] | None:
        for position, (offset, room) in enumerate(free):
            if size <= room:
                used = padded(size)
                free[position] = (offset + used, room - used)
                return memory, offset
        return None

    return place


def padded(size: int) -> int:
    return size + -size % ALIGNMENT
