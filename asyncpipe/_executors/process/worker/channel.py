"""Messages between the parent and a worker: pickled tuples of plain values, each after its length."""

import pickle
import socket
import struct
from collections import deque
from typing import Any

# To the worker. Calls are numbered from 1, in the order in which a worker is sent them.
BEGIN = "begin"  # the function's key, its pickle unless the worker has it, a key to forget, the parent's surroundings
# Whether results are rows of batches, the first call's number, how many calls, the pickled arguments, the spans of
# their shared arrays, and for each call the regions that its result may use.
CHUNK = "chunk"
RECALL = "recall"  # a call to spare, and the last call to give up; on the control channel
# To the parent. Each BEGIN is answered by one of the first two.
READY = "ready"
REFUSED = "refused"  # why the function could not be loaded
RESULTS = "results"  # outcomes of the oldest calls, seconds, CPU seconds
RECALLED = "recalled"  # the last call that has an outcome or will get one

_LENGTH = struct.Struct("<Q")
_READ = 1 << 16


class Channel:
    """One end of a socket, blocking or not. Both directions raise `EOFError` once the other end has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.unsent: deque[memoryview] = deque()
        self._scratch = memoryview(bytearray(_READ))
        self._partial = bytearray()
        self._missing: memoryview | None = None  # the unread end of `_partial`, when that is one long message
        self._messages: deque[tuple[Any, ...]] = deque()

    def send(self, *message: Any) -> None:
        body = pickle.dumps(message, 5)
        head = _LENGTH.pack(len(body))
        self.unsent.extend(map(memoryview, [head + body] if len(body) < _READ else [head, body]))
        self.flush()

    def flush(self) -> None:
        """Write as much as the socket takes."""
        while self.unsent:
            try:
                count = self.socket.send(self.unsent[0])
            except BlockingIOError:
                return
            except OSError as error:
                self.unsent.clear()
                raise EOFError from error
            if rest := self.unsent.popleft()[count:]:
                self.unsent.appendleft(rest)

    def receive(self) -> tuple[Any, ...] | None:
        """The next message, or `None` if the socket does not block and has no whole one."""
        while not self._messages:
            try:
                count = self.socket.recv_into(self._missing or self._scratch)
            except BlockingIOError:
                return None
            except OSError as error:
                raise EOFError from error
            if not count:
                raise EOFError
            if self._missing is None:
                self._partial += self._scratch[:count]
                self._split()
            elif count < len(self._missing):
                self._missing = self._missing[count:]
            else:
                self._messages.append(pickle.loads(self._partial))
                self._partial, self._missing = bytearray(), None
        return self._messages.popleft()

    def receive_buffered(self) -> list[tuple[Any, ...]]:
        """The messages that came in with the last one, which polling the socket would not reveal."""
        return [self._messages.popleft() for _ in range(len(self._messages))]

    def _split(self) -> None:
        data = self._partial
        while len(data) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(data)
            end = _LENGTH.size + length
            if len(data) >= end:
                self._messages.append(pickle.loads(data[_LENGTH.size : end]))
                del data[:end]
                continue
            if length > _READ:
                have = len(data) - _LENGTH.size
                self._partial = bytearray(length)
                self._partial[:have] = data[_LENGTH.size :]
                self._missing = memoryview(self._partial)[have:]
            return
