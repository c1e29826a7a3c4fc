"""How the parent and a worker communicate: messages over sockets, a status page, and shared memory.

Each worker has two sockets. The work socket carries all messages but RECALL, and is read by the worker's main thread.
The control socket carries RECALL, and is read by a second thread, which can answer while a call is running.

A message is a plain tuple that starts with its kind. As it is received, it ends with an *attachment*: bytes, perhaps
none, that are neither pickled nor copied on the way. Messages identify a call by its *number*: the calls sent to one
worker are numbered from 1, in the order of sending. A call's *index*, in the `WorkQueue`, never leaves the parent.
"""

import contextlib
import importlib
import mmap
import os
import pickle
import socket
import struct
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

Message = tuple[Any, ...]
Span = tuple[int, int]  # an offset and a length in shared memory
Address = tuple[int | str, int]  # of shared memory: an inherited descriptor, or a tag on Windows; and the size

# Messages from the parent to a worker.
#
# (LOAD, key, evicted_keys, environment): use this function from now on. Its pickle is attached, unless the worker has
# it already. `evicted_keys` names the functions to drop. See `main._follow_parent` for the items of `environment`.
LOAD = "load"
# (CHUNK, as_rows, first_number, count, argument_spans, result_regions): make the calls whose arguments are attached.
# `as_rows` says that the results will be rows of batches. `argument_spans` locates the arguments' large arrays, and
# `result_regions` is empty, or lists for each call the spans that its result's large arrays may use.
CHUNK = "chunk"
# (RECALL, spared_number, last_number): start no more calls up to `last_number`, except for `spared_number`.
RECALL = "recall"

# Messages from a worker to the parent.
#
# (LOADED,) and (LOAD_FAILED, traceback_text): each LOAD gets one of these answers.
LOADED = "loaded"
LOAD_FAILED = "load failed"
# (RESULTS, outcomes, seconds, cpu_seconds): the outcomes of the oldest unanswered calls, in order. If the last one is
# large, its pickle is attached, and None stands in its place.
RESULTS = "results"
# (RECALLED, last_kept_number): the answer to RECALL. The calls after this one will never get an outcome.
RECALLED = "recalled"

# The status page is two doubles of shared memory that the worker writes. The parent can read them even if the worker
# is stuck or dead, and so knows which call to blame.
#
# The number of the running call; or minus the number of a chunk's first call, while its arguments are unpickled; or 0.
STATUS_CALL = 0
# When that began, by `time.monotonic`, which is the same clock in all processes.
STATUS_SINCE = 1
STATUS_BYTES = 16

LARGE_BYTES = 4 << 20  # a longer pickle is not read on the event loop
STEP_BYTES = 1 << 20  # the most that is copied or decoded in one call that holds the GIL

_HEADER = struct.Struct("<QQ")  # the lengths of the pickled message and of the attachment, which follow
_TURN_BYTES = 4 << 20  # written or read in one call on a socket that does not block, so that the loop gets its turns
_READ_BYTES = 1 << 16
# Writing to a dead peer raises SIGPIPE, which ends a program that has set that signal back to its default.
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)
_SO_NOSIGPIPE = 0x1022  # what macOS has in place of that flag; `socket` does not export it
_MAP_FIXED = 0x10  # `mmap` does not export it; the value is the same on Linux, macOS and the BSDs


class Channel:
    """Sends and receives messages over one end of a socket, which blocks in a worker and does not in the parent.

    Both directions raise `EOFError` once the other end has gone, and neither raises a signal. One thread at a time may
    send, and one may receive.
    """

    def __init__(self, connection: socket.socket) -> None:
        if sys.platform == "darwin":
            with contextlib.suppress(OSError):  # the other end has gone already
                connection.setsockopt(socket.SOL_SOCKET, _SO_NOSIGPIPE, 1)
        self.socket = connection
        self._turn_bytes = sys.maxsize if connection.getblocking() else _TURN_BYTES
        self._unsent: deque[bytes | memoryview] = deque()
        self._read_buffer = memoryview(bytearray(_READ_BYTES))
        self._incomplete = bytearray()  # the start of the next message
        self._long_message = memoryview(b"")  # one that is read straight into its place, to save a copy
        self._unfilled: memoryview | None = None  # the part of that which is yet to come
        self._received: deque[Message] = deque()

    @property
    def has_unsent(self) -> bool:
        """Whether `flush` must be called again once the socket can be written."""
        return bool(self._unsent)

    def send(self, *message: Any, attachment: Sequence[bytes | memoryview] = ()) -> None:
        """Queue the message, and begin to write it. The parts of the attachment must not change until it is written."""
        body = pickle.dumps(message, 5)
        attached = sum(map(len, attachment))
        parts = [_HEADER.pack(len(body), attached), body, *attachment]
        # Joining them saves system calls, but would cost a long message a copy.
        self._unsent.extend([b"".join(parts)] if len(body) + attached < _READ_BYTES else parts)
        self.flush()

    def flush(self) -> None:
        """Write as much as the socket takes, or as one turn allows."""
        allowed = self._turn_bytes
        while self._unsent and allowed:
            part = memoryview(self._unsent[0])
            try:
                count = self.socket.send(part[:allowed], _SEND_FLAGS)
            except BlockingIOError:
                return
            except OSError as error:
                self._unsent.clear()
                raise EOFError from error
            allowed -= count
            self._unsent.popleft()
            if count < len(part):
                self._unsent.appendleft(part[count:])

    def receive(self) -> Message | None:
        """The next message, or None if the socket does not block and no whole message could be read in one turn."""
        allowed = self._turn_bytes
        while not self._received:
            if not allowed:
                return None
            try:
                count = self.socket.recv_into((self._unfilled or self._read_buffer)[:allowed])
            except BlockingIOError:
                return None
            except OSError as error:
                raise EOFError from error
            if not count:
                raise EOFError
            allowed -= count
            if self._unfilled is None:
                self._incomplete += self._read_buffer[:count]
                self._parse_messages()
            elif count < len(self._unfilled):
                self._unfilled = self._unfilled[count:]
            else:
                self._received.append(_decode(self._long_message))
                self._long_message = memoryview(b"")
                self._unfilled = None
        return self._received.popleft()

    def receive_buffered(self) -> list[Message]:
        """The messages that were read together with the last one. Polling the socket would not reveal them."""
        messages = list(self._received)
        self._received.clear()
        return messages

    def _parse_messages(self) -> None:
        """Move the whole messages in `_incomplete` to `_received`. If a long one remains, allocate room for it."""
        data = self._incomplete
        while len(data) >= _HEADER.size:
            end = _HEADER.size + sum(_HEADER.unpack_from(data))
            if len(data) >= end:
                self._received.append(_decode(memoryview(data[:end])))
                del data[:end]
                continue
            if end > _READ_BYTES:
                self._long_message = _allocate(end)
                self._long_message[: len(data)] = data
                self._unfilled = self._long_message[len(data) :]
                data.clear()
            return


def _decode(data: memoryview) -> Message:
    length, _ = _HEADER.unpack_from(data)
    end = _HEADER.size + length
    return (*pickle.loads(data[_HEADER.size : end]), data[end:])


def _allocate(size: int) -> memoryview:
    """A `bytearray` is filled with zeros in one step, so a long buffer is a mapping, whose pages come when touched."""
    if size <= _TURN_BYTES:
        return memoryview(bytearray(size))
    return memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))


class SharedMemory:
    """New shared memory, which the parent creates and a worker maps by passing its `address` to `attach`.

    It has no name in any file system, so it is freed with the last process that maps it, however that process ends.
    Its pages cost nothing until they are committed or touched. Its owner must serialise `make_private` and
    `close_descriptor`, and any thread may call the other methods.
    """

    def __init__(self, size: int) -> None:
        self._descriptor = -1
        self._shared_map: mmap.mmap | None = None  # a second mapping, which stays shared once parts of `map` are not
        if sys.platform == "win32":
            self.address: Address = (f"asyncpipe-{os.urandom(12).hex()}", size)
            self.map = attach(self.address)
            return
        self._descriptor = _open_anonymous_file()
        try:
            os.ftruncate(self._descriptor, size)
            self.map = _map_file(self._descriptor, size)
        except BaseException:
            self.close_descriptor()
            raise
        self.address = (self._descriptor, size)

    def commit(self, offset: int, size: int) -> None:
        """Allocate these pages now, or raise `OSError`. If memory ran out on first touch, that would be a bus error."""
        if hasattr(os, "posix_fallocate"):
            descriptor = os.dup(self._descriptor)
            try:
                if self._descriptor < 0:  # it was closed meanwhile, so the number may have been another file's
                    raise OSError("the shared memory is closed")
                os.posix_fallocate(descriptor, offset, size)
            finally:
                os.close(descriptor)

    def discard(self, offset: int, size: int) -> None:
        """Give these pages back to the system."""
        advice = getattr(mmap, "MADV_REMOVE", None) or getattr(mmap, "MADV_FREE", None)
        if advice is None:
            return
        with contextlib.suppress(OSError):
            for start in range(offset, offset + size, _TURN_BYTES):  # in steps, since `madvise` holds the GIL
                length = min(_TURN_BYTES, offset + size - start)
                if self._shared_map is None:
                    self.map.madvise(advice, start, length)
                else:
                    # MADV_REMOVE works only on a shared mapping, and private copies of pages are dropped separately.
                    self._shared_map.madvise(advice, start, length)
                    self.map.madvise(mmap.MADV_DONTNEED, start, length)

    def make_private(self, offset: int, size: int) -> bool:
        """Make this part of `map` copy-on-write, so that no other process sees our writes. Returns False on failure."""
        if sys.platform != "linux" or self._descriptor < 0:
            return False
        try:
            self._shared_map = self._shared_map or _map_file(self._descriptor, len(self.map))
            _remap(self.map, self._descriptor, mmap.MAP_PRIVATE, offset, size)
        except OSError:
            return False
        return True

    def close_descriptor(self) -> None:
        """Close the descriptor. `map` stays valid, but new workers can no longer attach to the memory."""
        descriptor = self._descriptor
        self._descriptor = -1
        if descriptor >= 0:
            os.close(descriptor)


def attach(address: Address) -> mmap.mmap:
    """Map the shared memory at `address`, and close the inherited descriptor."""
    handle, size = address
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=str(handle))
    try:
        return mmap.mmap(int(handle), size)
    finally:
        os.close(int(handle))


def _map_file(descriptor: int, size: int) -> mmap.mmap:
    """Map the file without the duplicate descriptor that `mmap` keeps, which any array over it would hold open."""
    if sys.version_info >= (3, 13):
        return mmap.mmap(descriptor, size, trackfd=False)
    memory = mmap.mmap(-1, size)
    _remap(memory, descriptor, mmap.MAP_SHARED, 0, size)
    return memory


def _remap(memory: mmap.mmap, descriptor: int, sharing: int, offset: int, size: int) -> None:
    """Atomically replace a part of `memory` by a mapping of the same part of the file, at the same address."""
    import ctypes  # here, because only the parent needs it

    address = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + offset
    c_mmap = ctypes.CDLL(None, use_errno=True).mmap
    c_mmap.restype = ctypes.c_void_p
    c_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    if c_mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, sharing | _MAP_FIXED, descriptor, offset) != address:
        raise OSError(ctypes.get_errno(), "shared memory cannot be mapped")


def _open_anonymous_file() -> int:
    """The descriptor of a new file without a name, in memory if the system allows."""
    with contextlib.suppress(AttributeError, OSError):
        return os.memfd_create("asyncpipe")  # not bounded by the size of /dev/shm, which is small in containers
    with contextlib.suppress(ImportError, OSError):
        # `multiprocessing.shared_memory` wraps the same calls, but starts a process to track the name.
        posix = importlib.import_module("_posixshmem")
        name = f"/ap-{os.urandom(8).hex()}"
        descriptor: int = posix.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode=0o600)
        posix.shm_unlink(name)
        return descriptor
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
