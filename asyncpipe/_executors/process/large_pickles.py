"""Unpickles a large value in short steps. `pickle.loads` would hold the GIL, and so the loop, from any thread."""

import codecs
import ctypes
import io
import pickle
import pickletools
import struct
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from asyncpipe._executors.process.worker.ipc import STEP_BYTES

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
# For an opcode whose argument starts with its own length: how many bytes that length takes.
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}

# Python itself can make a string only in one step, so a long one is filled through the C API.
_new_string = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_ssize_t, ctypes.c_uint32)(
    ("PyUnicode_New", ctypes.pythonapi)
)
_copy_characters = ctypes.PYFUNCTYPE(
    ctypes.c_ssize_t, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.py_object, ctypes.c_ssize_t, ctypes.c_ssize_t
)(("PyUnicode_CopyCharacters", ctypes.pythonapi))


def loads_in_steps(data: bytes | memoryview, buffers: Sequence[Any]) -> Any:
    """Like `pickle.loads`, for protocol 5, but other threads get their turns meanwhile."""
    return _Unpickler(memoryview(data), buffers).load()


class _Unpickler(pickle.Unpickler):
    """Reads a pickle through a file that is written in Python, with its long strings replaced by persistent ids.

    An unpickler reads one frame of 64 KiB at a time, and has the file fill a longer `bytes` or `bytearray` in place.
    The GIL can change hands at each of those calls. It is for one use, on one thread.
    """

    def __init__(self, data: memoryview, buffers: Sequence[Any]) -> None:
        segments, self._strings = _cut_out_long_strings(data)
        super().__init__(_SegmentReader(segments), buffers=buffers)

    def persistent_load(self, number: int) -> str:
        return _decode_in_steps(self._strings[number])


class _SegmentReader(io.RawIOBase):
    """A file that holds some pieces of memory, one after another. Each read is complete, unless the file ends."""

    def __init__(self, segments: Iterable[memoryview]) -> None:
        self._segments = deque(segments)

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer)
        filled = 0
        while filled < len(target) and self._segments:
            segment = self._segments.popleft()
            count = min(len(segment), len(target) - filled)
            if count < STEP_BYTES:
                target[filled : filled + count] = segment[:count]
            else:  # NumPy copies without the GIL
                np.frombuffer(target, np.uint8, count, filled)[:] = np.frombuffer(segment, np.uint8, count)
            filled += count
            if count < len(segment):
                self._segments.appendleft(segment[count:])
        return filled


def _cut_out_long_strings(data: memoryview) -> tuple[list[memoryview], list[memoryview]]:
    """The segments of a pickle that has a persistent id in the place of each long string, and those strings as UTF-8.

    Long strings stand between the frames, and a frame is passed over as a whole, so there are few opcodes to look at.
    """
    segments = []
    strings: list[memoryview] = []
    segment_start = 0
    position = 0
    while position < len(data):
        opcode = _OPCODES[data[position]]
        size = opcode.arg.n if opcode.arg else 0
        start = position + 1
        if length_bytes := 8 if opcode.name == "FRAME" else _LENGTH_BYTES.get(size):
            size = int.from_bytes(data[start : start + length_bytes], "little")
            start += length_bytes
        if opcode.name in ("BINUNICODE", "BINUNICODE8") and size > STEP_BYTES:
            reference = pickle.BININT + struct.pack("<i", len(strings)) + pickle.BINPERSID
            segments += [data[segment_start:position], memoryview(reference)]
            strings.append(data[start : start + size])
            segment_start = start + size
        position = start + max(size, 0)
    return [*segments, data[segment_start:]], strings


def _decode_in_steps(data: memoryview) -> str:
    slices = (data[start : start + STEP_BYTES] for start in range(0, len(data), STEP_BYTES))
    pieces = deque(codecs.iterdecode(map(bytes, slices), "utf-8", "surrogatepass"))
    # A string can be filled only while there is one reference to it. A debugger would add one to a plain variable.
    holder = [_new_string(sum(map(len, pieces)), max(map(_widest_character, pieces)))]
    position = 0
    while pieces:
        piece = pieces.popleft()
        position += _copy_characters(id(holder[0]), position, piece, 0, len(piece))
    text: str = holder[0]
    return text


def _widest_character(text: str) -> int:
    """The bound of the narrowest of Python's four kinds of string that holds `text`. No other kind would equal it."""
    if text.isascii():
        return 0x7F
    if len(text.encode("latin-1", "ignore")) == len(text):
        return 0xFF
    return 0xFFFF if len(text.encode("utf-16-le", "surrogatepass")) == 2 * len(text) else 0x10FFFF
