"""The bytes of a remote object: a transfer on the I/O loop reads ahead, and a thread takes what has arrived."""

import asyncio
import collections
import threading
from collections.abc import Callable, Mapping
from typing import Any

from fsspec.asyn import get_loop

from asyncpipe._engine.session import Session
from asyncpipe._io.cancel import CancelToken
from asyncpipe._io.remote.client import Client, borrowed, start
from asyncpipe._io.remote.retry import Attempts
from asyncpipe._io.remote.transfer import Identity, Transfer

_AHEAD_BYTES = 2 << 20


class _Feed:
    """The bounded queue between one transfer and the reading thread."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.pieces: collections.deque[bytes] = collections.deque()
        self.held = 0
        self.ended = False
        self.error: Exception | None = None
        self._room = asyncio.Event()

    async def put(self, piece: bytes) -> None:
        with self.changed:
            if piece:
                self.pieces.append(piece)
                self.held += len(piece)
            full = self.held >= _AHEAD_BYTES
            self._room.clear()
            self.changed.notify()
        if full:
            await self._room.wait()

    def take(self, count: int) -> bytes:
        with self.changed:
            taken, was_full = [], self.held >= _AHEAD_BYTES
            while self.pieces and count:
                piece = self.pieces.popleft()
                if len(piece) > count:
                    self.pieces.appendleft(piece[count:])
                    piece = piece[:count]
                taken.append(piece)
                count -= len(piece)
                self.held -= len(piece)
            if was_full and self.held < _AHEAD_BYTES:
                get_loop().call_soon_threadsafe(self._room.set)
        return b"".join(taken)

    def end(self, error: Exception | None = None) -> None:
        with self.changed:
            self.ended, self.error = True, error
            self.changed.notify()


class Download:
    """Makes no request until it must, so that a seek after opening costs nothing."""

    def __init__(
        self, kind: type[Client], url: str, session: Session, options: Mapping[str, Any], halt: CancelToken
    ) -> None:
        self._session = session
        self._kind, self._url, self._options, self._halt = kind, url, options, halt
        self._identity = Identity()
        self._offset = 0
        self._feed: _Feed | None = None
        self._cancel: Callable[[], object] = lambda: None

    def size(self) -> int | None:
        if not self._identity.known:
            self._wait(lambda _: self._identity.known)
        return self._identity.size

    def content_encoding(self) -> str:
        self.size()
        return self._identity.encoding

    def read(self, count: int) -> bytes:
        if self._identity.size is not None and self._offset >= self._identity.size:
            return b""
        data = self._wait(lambda feed: feed.held > 0).take(count)
        self._offset += len(data)
        return data

    def seek(self, offset: int) -> None:
        if self._feed is not None and 0 <= offset - self._offset <= _AHEAD_BYTES:  # cheaper than a new request
            while self._offset < offset and self.read(offset - self._offset):
                pass
        else:
            self.close()
        self._offset = offset

    def close(self) -> None:
        self._cancel()
        self._feed = None

    def _wait(self, ready: Callable[[_Feed], bool]) -> _Feed:
        if self._feed is None:
            self._feed = _Feed()
            self._cancel = start(self._fetch(self._feed, self._offset)).cancel
        feed = self._feed
        with self._halt.waking(feed.end), feed.changed:
            feed.changed.wait_for(lambda: feed.ended or ready(feed))
        self._halt.check()
        if feed.error is not None and not ready(feed):
            raise feed.error
        return feed

    async def _fetch(self, feed: _Feed, offset: int) -> None:
        attempts = Attempts(self._url, self._options)
        transfer = Transfer(self._url, offset, self._identity, attempts)
        try:
            async with borrowed(self._kind, self._options, self._session) as client:
                await transfer.run(client, feed.put)
        except Exception as error:
            final = attempts.final(error, transfer.offset)
            final.__context__ = None
            feed.end(final)
        else:
            feed.end()
