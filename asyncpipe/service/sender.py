"""Sending one pass to one `read_remote`, as frames."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from aiohttp import web

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._codec import frames, wire
from asyncpipe._codec.codec import Buffer
from asyncpipe._engine.failures import Failure, RunWithFailures, join_runs
from asyncpipe._engine.pipeline import Run
from asyncpipe._util import threads
from asyncpipe._util.tasks import loop_time
from asyncpipe.service.resume_tokens import TokenIssuer
from asyncpipe.service.runs import ServedRuns
from asyncpipe.service.settings import SETTINGS

_MAX_WRITE_BYTES = 1 << 19  # A transport copies what the socket does not take at once, so no write is larger.
_SMALL_BUFFER_BYTES = 1 << 15  # Joining smaller buffers costs less than a write for each.
_COALESCE_COST_RATIO = 4  # Runs are joined for so many times what a resume token costs.


class Sender:
    """Writes the runs of one pass to one response. It is used on the server's loop.

    The first message has no elements, and carries the resume token for the first position. Each later one has a run,
    or is a heartbeat, and the last says how the pass ended. A run is read only once the one before has been written,
    so the pass goes no faster than the client.
    """

    def __init__(self, runs: ServedRuns, position: int, issuer: TokenIssuer | None, allow_pickle: bool) -> None:
        """`position` is that of the first element. A replay has no `issuer`, since its client has the tokens."""
        self.runs = runs
        self.position = position  # Of the next element.
        # What has been sent so far. The monitor reads these.
        self.elements = 0
        self.errors = 0
        self.bytes = 0
        self._issuer = issuer
        self._allow_pickle = allow_pickle
        self._ended = False
        self._error: Exception | None = None  # What ended the pass, unless the data did.

    async def send(self, response: web.StreamResponse) -> None:
        try:
            while not self._ended:
                await self._send_next(response)
            await self._write(response, wire.End(self.position, self._error))
        finally:
            self._error = None  # Its traceback refers to this object.

    async def _send_next(self, response: web.StreamResponse) -> None:
        run = await self._next_run(SETTINGS.heartbeat)
        if run is not None:
            run = await self._coalesce(run)
            message = self._message(run.elements, await self._resume_token(run.mark))
            del run  # The write may wait long for the client, and the mark would keep replay logs alive meanwhile.
            await self._write(response, message)
        elif not self._ended:
            await self._write(response, wire.Data(self.position, []))

    async def _next_run(self, timeout: float) -> Run | None:
        """The next run, or None if none came in time or the pass has ended."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                # The handlers are inside the timeout, so that the pipeline's own `TimeoutError` is not taken for ours.
                try:
                    return await anext(self.runs)
                except StopAsyncIteration:
                    self._ended = True
                except Exception as error:
                    self._ended = True
                    self._error = error
        return None

    async def _coalesce(self, run: Run) -> Run:
        """If a token is costly, as with a large shuffle after a sloppy stage, join later runs to `run` to share one."""
        if self._issuer is None or self._issuer.cost <= SETTINGS.coalesce_above or not run.elements:
            return run
        deadline = loop_time() + _COALESCE_COST_RATIO * self._issuer.cost
        size = len(run.elements) * self.runs.element_bytes
        while size < SETTINGS.max_coalesced_bytes and loop_time() < deadline:
            following = await self._next_run(deadline - loop_time())
            if following is None:
                break
            size += len(following.elements) * self.runs.element_bytes
            run = Run(join_runs(run.elements, following.elements), following.mark)
        return run

    async def _resume_token(self, mark: Mark) -> wire.ResumeToken | None:
        if self._issuer is None:
            return None
        if self._issuer.cost > SETTINGS.offload_above:
            return await threads.run(self._issuer.token_for, mark)
        return self._issuer.token_for(mark)

    def _message(self, elements: list[Any], resume_token: wire.ResumeToken | None) -> wire.Data:
        """The message for the next elements, which count as sent from now on."""
        has_failures = type(elements) is RunWithFailures
        if has_failures:
            self.errors += sum(1 for element in elements if type(element) is Failure)
            elements = [_as_sent(element) if type(element) is Failure else element for element in elements]
        message = wire.Data(self.position, elements, resume_token, has_failures)
        self.position += len(elements)
        self.elements += len(elements)
        return message

    async def _write(self, response: web.StreamResponse, message: wire.Data | wire.End) -> None:
        for piece in _pieces(frames.pack(wire.encode(message, self._allow_pickle))):
            await response.write(piece)
            self.bytes += len(piece)


def _as_sent(failure: Failure) -> wire.Failed:
    assert failure.error is not None
    truncation = failure.truncation or failure.masked_truncation
    return wire.Failed(failure.error, failure.location, failure.uncertain, failure.covers, truncation)


def _pieces(buffers: list[Buffer]) -> Iterator[Buffer]:
    """The same bytes, with small buffers joined and large ones split."""
    for small, group in itertools.groupby(buffers, lambda buffer: len(buffer) < _SMALL_BUFFER_BYTES):
        for buffer in [b"".join(group)] if small else group:
            for start in range(0, len(buffer), _MAX_WRITE_BYTES):
                yield memoryview(buffer)[start : start + _MAX_WRITE_BYTES]
