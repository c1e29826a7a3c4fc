"""Fetching an object from an offset to its end, however often the connection breaks. Runs on the I/O loop."""

import asyncio
from collections.abc import Awaitable, Callable

import xxhash

from asyncpipe._io.remote.client import Client, Reply
from asyncpipe._io.remote.retry import Attempts, Refused, changed


class Identity:
    """What the first reply said of an object. Every later one must agree."""

    def __init__(self) -> None:
        self.known = False
        self.size: int | None = None
        self.encoding = ""
        self._version: str | None = None

    def admits(self, reply: Reply) -> bool:
        if not self.known:
            self.size, self._version, self.encoding, self.known = reply.size, reply.version, reply.encoding, True
        pairs = (self.size, reply.size), (self._version, reply.version)
        if None in (self.size, reply.size) and self.encoding != reply.encoding:  # offsets would count other bytes
            return False
        return all(old is None or new is None or old == new for old, new in pairs)


class Transfer:
    """Hands each piece to `deliver`, and an empty one when a reply's headers have come."""

    def __init__(self, url: str, offset: int, identity: Identity, attempts: Attempts) -> None:
        self.offset = offset
        self._url = url
        self._identity = identity
        self._attempts = attempts
        # Of everything delivered, if that began at 0. It shows a change where the server gives no version.
        self._checksum = None if offset else xxhash.xxh3_64()

    async def run(self, client: Client, deliver: Callable[[bytes], Awaitable[None]]) -> None:
        while True:
            try:
                reply = await self._request(client)
                try:
                    if not self._identity.admits(reply):
                        raise changed(self._url, self.offset)
                    await deliver(b"")
                    if await self._receive(reply, deliver):
                        return
                finally:
                    reply.close()
            except Exception as error:
                if self._identity.known and isinstance(error, Refused) and error.status in (404, 410):
                    raise changed(self._url, self.offset) from None
                if (pause := self._attempts.pause_after(error)) is None:
                    raise
                await asyncio.sleep(pause)

    async def _request(self, client: Client) -> Reply:
        async with asyncio.timeout(self._attempts.idle_timeout):
            try:
                return await client.get(self._url, self.offset)
            except Refused as refusal:
                if refusal.status != 416:
                    raise
            # The offset is at or past the end. The whole object's headers tell which.
            return await client.get(self._url, 0)

    async def _receive(self, reply: Reply, deliver: Callable[[bytes], Awaitable[None]]) -> bool:
        """True at the end of the object; false if another request must follow."""
        size = reply.size if self._identity.size is None else self._identity.size
        if size is not None and self.offset >= size:
            return True
        if reply.start > self.offset:
            raise ValueError(f"the server answered a request for byte {self.offset} from byte {reply.start}")
        began, position, repeated = self.offset, reply.start, xxhash.xxh3_64()
        while True:
            async with asyncio.timeout(self._attempts.idle_timeout):
                piece = await reply.read()
            if not piece:
                break
            behind, position = self.offset - position, position + len(piece)
            if behind > 0:
                repeated.update(piece[:behind])
                whole = position >= self.offset and reply.start == 0
                if whole and self._checksum is not None and self._checksum.digest() != repeated.digest():
                    raise changed(self._url, self.offset)
                piece = piece[behind:]
            if piece:
                if self._checksum is not None:
                    self._checksum.update(piece)
                self.offset = position
                self._attempts.progressed()
                await deliver(piece)
        if size is None:
            if position < self.offset:
                raise changed(self._url, self.offset)
            return reply.end_is_certain or self.offset == began
        if self.offset == began:
            raise ConnectionError(f"the reply ended at byte {position} of {size}")
        return self.offset >= size
