"""Driving a blocking generator from the loop."""

import concurrent.futures
from collections.abc import Callable, Generator, Mapping
from typing import Any, Generic, TypeVar

from asyncpipe._engine.context import Context
from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._io.storage import Storage
from asyncpipe._util import threads

T = TypeVar("T")


class Worker(Generic[T]):
    """Each step runs on a pool thread, so an idle file holds none."""

    def __init__(
        self, context: Context, options: Mapping[str, Any], make: Callable[[Storage], Generator[T, None, None]]
    ) -> None:
        self._context = context
        self._halt = CancelToken()
        self._steps = make(Storage(context.session, options, self._halt))
        self._step: concurrent.futures.Future[T | None] | None = None
        self._ended = False

    def begin(self) -> None:
        """Start on the next item, if that has not happened yet."""
        if self._step is None and not self._ended:
            self._step = threads.submit(next, self._steps, None)

    async def next(self) -> T | None:
        """The next item, or `None` at the end."""
        self.begin()
        if self._step is None:
            return None
        await threads.finished(self._step)
        step, self._step = self._step, None
        try:
            item = step.result()
        finally:
            del step  # an exception's traceback holds this frame, and the future holds the exception
        self._ended = item is None
        return item

    def conclude(self) -> None:
        """The generator has given its last item, and holds nothing that could block."""
        self._ended = True
        self._steps.close()

    def close(self) -> None:
        """A file may be closed only after a read of it has returned, and closing a remote one may block."""
        self._halt.set()
        step, self._step = self._step, None

        def finish() -> None:
            if step is not None:
                concurrent.futures.wait([step])
            self._steps.close()

        if not self._ended:
            self._ended = True
            try:
                self._context.wait_at_close(threads.submit(finish))
            except RuntimeError:  # the interpreter is exiting, and starts no threads
                if step is None or step.done():
                    finish()
