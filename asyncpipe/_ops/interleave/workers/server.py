"""The function that an executor is given: it finds the inner dataset that a request is for."""

import contextlib
import os
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from asyncpipe._executors.process.worker.pickling import process_uid
from asyncpipe._ops.interleave.workers import apart
from asyncpipe._ops.interleave.workers.messages import Farewell, Reply, Request, StreamId
from asyncpipe._ops.interleave.workers.runner import InnerRunner

_FORSAKEN_SECONDS = 6 * 3600  # a driver that has died says no farewell

_guests: dict[StreamId, InnerRunner] = {}
_finished: deque[StreamId] = deque()  # kept a moment longer, in case the last reply is asked for again
_departed: deque[bytes] = deque(maxlen=256)  # passes whose requests may still be on their way

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_guests.clear)


def serve(
    fn: Callable[[Any], Any], request: Request | Farewell, whereabouts: Callable[[], str | None] | None = None
) -> Reply | None:
    if isinstance(request, Farewell):
        dismiss(request.owner)
        return None
    if request.opening is not None and request.stream not in _guests:
        _close(lambda _, guest: monotonic() - guest.asked_at > _FORSAKEN_SECONDS)
        _guests[request.stream] = InnerRunner(request.opening)
        if request.stream[0] in _departed:
            dismiss(request.stream[0])
    guest = _guests.get(request.stream)
    if guest is None or (reply := guest.answer(fn, request)) is None:
        return Reply(process_uid())
    if guest.finished:
        _finished.append(request.stream)
        with contextlib.suppress(IndexError):  # another thread was quicker
            while len(_finished) > 8:
                _guests.pop(_finished.popleft(), None)
    reply.worker = whereabouts() if whereabouts else None
    return reply if request.apart_for is None else apart.pack(reply, request.apart_for)


def dismiss(owner: bytes) -> bytes:
    """Close the streams that a pass has in this process, and say which process that is."""
    _departed.append(owner)
    _close(lambda stream, _: stream[0] == owner)
    return process_uid()


def _close(chosen: Callable[[StreamId, InnerRunner], bool]) -> None:
    for stream, guest in _guests.copy().items():
        if chosen(stream, guest) and _guests.pop(stream, None) is not None:
            guest.close()
