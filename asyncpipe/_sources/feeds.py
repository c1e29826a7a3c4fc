"""SHIM"""

from collections.abc import Awaitable, Callable
from typing import Any

from asyncpipe._engine.context import Context
from asyncpipe._sources.from_iterable import feeds


class Steps:
    pass


class AsyncFeed(feeds.AsyncFeed):
    def __init__(self, context: Context, make: Callable[[], Awaitable[Any]], owned: bool, steps: Steps) -> None:
        async def open_iterator() -> feeds.OpenIterator:
            return feeds.OpenIterator(await make(), owned=owned)

        super().__init__(context, open_iterator)

    interject = feeds.AsyncFeed.insert_failure


class Breakable(feeds.TruncationLog):
    async def pull(self, feed: feeds.Feed, position: int, n: int) -> list[Any]:
        return await self.read(feed.take, position, n)
