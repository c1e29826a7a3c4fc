"""The store for HTTP and S3, whose objects are streamed by a client on the I/O loop."""

import asyncio
import concurrent.futures
import glob
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import unquote

from asyncpipe._engine.session import Session
from asyncpipe._io.cancel import CancelToken, ReadCancelled
from asyncpipe._io.globbing import Listings, Tree
from asyncpipe._io.names import File
from asyncpipe._io.remote.client import Client, borrowed, start
from asyncpipe._io.remote.download import Download
from asyncpipe._io.remote.retry import Attempts

T = TypeVar("T")

_QUESTIONS_AT_ONCE = 64
_ESCAPES = re.compile(r"(%[0-9A-Fa-f]{2})+")


class StreamedStore(Tree):
    """Asks its questions side by side on the I/O loop, each with attempts of its own, while the thread waits."""

    def __init__(self, kind: type[Client], session: Session, options: Mapping[str, Any], halt: CancelToken) -> None:
        self._kind, self._session, self._options, self._halt = kind, session, options, halt

    def open(self, url: str) -> Download:
        return Download(self._kind, url, self._session, self._options, self._halt)

    def tree(self, url: str) -> Tree:
        return self

    def listings(self, folders: Sequence[str], prefix: str, deep: bool) -> Listings:
        answers = self._ask(folders, lambda client, url, timeout: client.listings(url, prefix, deep, timeout))
        return {folder: entries for answer in answers for folder, entries in answer.items()}

    def plain(self, name: str) -> str:
        return unquote(name) if self._kind.escapes else name

    def matcher(self, pattern: str) -> Callable[[str], object]:
        """An escaped bracket or star stands for itself."""
        return super().matcher(_ESCAPES.sub(lambda escapes: glob.escape(self.plain(escapes[0])), pattern))

    def look_up(self, urls: Sequence[str]) -> list[File | None]:
        return self._ask(urls, lambda client, url, timeout: asyncio.wait_for(client.look_up(url), timeout))

    def _ask(self, urls: Sequence[str], question: Callable[[Client, str, float | None], Awaitable[T]]) -> list[T]:
        answers: dict[str, T] = {}
        errors: list[Exception] = []
        waiting = iter(urls)

        async def work() -> None:
            for url in waiting:
                attempts = Attempts(url, self._options)
                while url not in answers and not errors:
                    try:
                        async with borrowed(self._kind, self._options, self._session) as client:
                            answers[url] = await question(client, url, attempts.idle_timeout)
                    except Exception as error:
                        if (pause := attempts.pause_after(error)) is None:
                            errors.append(attempts.final(error))
                        else:
                            await asyncio.sleep(pause)

        async def work_together() -> None:
            await asyncio.gather(*(work() for _ in urls[:_QUESTIONS_AT_ONCE]))

        future = start(work_together())
        try:
            with self._halt.waking(future.cancel):
                future.result()
        except concurrent.futures.CancelledError:
            raise ReadCancelled from None
        if errors:
            raise errors[0]
        return [answers[url] for url in urls]
