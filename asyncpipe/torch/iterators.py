"""A loader's iterators: the usual ones, which also hand each batch over to the consumer's stream."""

from collections.abc import Callable
from typing import Any

from asyncpipe.running.iterators import AsyncIterator, Iterator
from asyncpipe.torch.epochs import Pass


class Batches(Iterator[Any]):
    def __init__(self, current: Pass, hand_over: Callable[[Any], Any]) -> None:
        super().__init__(current.reader)
        self._current, self._hand_over = current, hand_over

    def __next__(self) -> Any:
        self._current.read = True
        try:
            return self._hand_over(super().__next__())
        except BaseException:
            del self  # the traceback holds this frame
            raise


class AsyncBatches(AsyncIterator[Any]):
    def __init__(self, current: Pass, hand_over: Callable[[Any], Any]) -> None:
        super().__init__(current.reader)
        self._current, self._hand_over = current, hand_over

    async def __anext__(self) -> Any:
        self._current.read = True
        try:
            return self._hand_over(await super().__anext__())
        except BaseException:
            del self  # the traceback holds this frame
            raise
