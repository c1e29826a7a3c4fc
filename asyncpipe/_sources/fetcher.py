"""Stepping a generator that reads files, from the loop."""

import concurrent.futures
from collections.abc import Callable, Generator
from typing import Generic, TypeVar

from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._util import threads

T = TypeVar("T")


class Fetcher(Generic[T]):
    """Steps a blocking generator of blocks, one step at a time. It is used on the loop.

    Each step runs on whichever pool thread is free, so a file that is open but idle holds no thread.
    """

    def __init__(
        self,
        blocks: Generator[T, None, None],
        cancel_token: CancelToken,
        is_final: Callable[[T], bool] = lambda block: False,
    ) -> None:
        """Setting `cancel_token` must make a step that is under way return soon.

        `is_final` says of a block that nothing follows it, and that every file is closed.
        """
        self._is_final = is_final
        self._blocks = blocks
        self._cancel_token = cancel_token
        self._step: concurrent.futures.Future[T | None] | None = None  # Started, and its block not yet taken.
        self._ended = False

    def start(self) -> None:
        """Start on the next block, unless that has happened already."""
        if self._step is None and not self._ended:
            self._step = threads.submit(next, self._blocks, None)

    async def next(self) -> T | None:
        """The next block, or None at the end."""
        self.start()
        if self._step is None:
            return None
        await threads.finished(self._step)
        try:
            block = self._step.result()
        finally:
            self._step = None  # It may hold an error, which will hold the consumer's frames once that has raised it.
        if block is None or self._is_final(block):
            self._ended = True
            self._blocks.close()  # It has closed all its files, so this cannot block.
        return block

    def close(self) -> concurrent.futures.Future[None] | None:
        """Close the open file without waiting. If that goes on in the background, returns its future.

        A file may be closed only after a read of it has returned, and closing a remote one may block, so a thread does
        it. This also works after the loop has closed.
        """
        self._cancel_token.set()
        if self._ended:
            return None
        self._ended = True
        step = self._step
        self._step = None
        try:
            return threads.submit(self._close_after, step)
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            if step is None or step.done():
                self._close_after(step)
            return None

    def _close_after(self, step: concurrent.futures.Future[T | None] | None) -> None:
        if step is not None:
            concurrent.futures.wait([step])
        self._blocks.close()
