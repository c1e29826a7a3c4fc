"""Sends one pass to one `read_remote`, as frames. It reads on only when the client has made room."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from aiohttp import web

from asyncpipe._codec import frames, wire
from asyncpipe._codec.codec import Buffer
from asyncpipe._engine.failures import Failure, RunWithFailures, join_runs
from asyncpipe._engine.pacing import SLICE
from asyncpipe._engine.pipeline import Run
from asyncpipe._util import threads
from asyncpipe.service.resume_tokens import Issuer
from asyncpipe.service.runs import ServedRuns

_PIECE_BYTES = 1 << 19  # a transport copies what the socket does not take at once, so hand it this much at a time
_SMALL_BYTES = 1 << 15
_GATHERED_BYTES = 4 << 20


class Sender:
    """Writes a pass's runs to one response, with heartbeats between them. The last message says how it ended."""

    def __init__(self, runs: ServedRuns, position: int, issuer: Issuer | None, allow_pickle: bool) -> None:
        self.runs = runs
        self.position = position
        self.elements = self.errors = self.bytes = 0
        self._issuer, self._allow_pickle = issuer, allow_pickle
        self._end: list[Exception | None] = []

    async def send(self, response: web.StreamResponse) -> None:
        while not self._end:
            await self._write(response, await self._next_message())
        await self._write(response, wire.End(self.position, self._end.pop()))

    async def _next_message(self) -> wire.Data | None:
        run = await self._next_run(wire.HEARTBEAT)
        if run is None:
            return None if self._end else wire.Data(self.position, [])
        issuer, ticket = self._issuer, None
        if issuer is not None and issuer.cost > SLICE / 2 and run.elements:
            run = await self._gathered(run, 4 * issuer.cost)
        if issuer is not None:
            ticket = await threads.run(issuer.renew, run.mark) if issuer.cost > 10 * SLICE else issuer.renew(run.mark)
        elements, flawed = run.elements, type(run.elements) is RunWithFailures
        message = wire.Data(self.position, list(map(self._sendable, elements)) if flawed else elements, ticket, flawed)
        self.position += len(elements)
        self.elements += len(elements)
        return message

    async def _next_run(self, patience: float) -> Run | None:
        """None if none came in time, or the pass is over."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                try:
                    while (run := await anext(self.runs)).mark.position < self.position:
                        pass
                    return run
                except Exception as error:
                    self._end.append(None if isinstance(error, StopAsyncIteration) else error)
        return None

    async def _gathered(self, run: Run, seconds: float) -> Run:
        """Where a ticket is dear, as with a large shuffle after a sloppy stage, have one cover more elements."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while len(run.elements) * self.runs.element_bytes < _GATHERED_BYTES and loop.time() < deadline:
            if (more := await self._next_run(deadline - loop.time())) is None:
                break
            run = Run(join_runs(run.elements, more.elements), more.mark)
        return run

    def _sendable(self, element: Any) -> Any:
        if type(element) is not Failure:
            return element
        self.errors += 1
        assert element.error is not None
        cut = element.truncation or element.masked_truncation
        return wire.Failed(element.error, element.location, element.uncertain, element.covers, cut)

    async def _write(self, response: web.StreamResponse, message: wire.Data | wire.End | None) -> None:
        if message is not None:
            for piece in _pieces(frames.pack(wire.encode(message, self._allow_pickle))):
                await response.write(piece)
                self.bytes += len(piece)


def _pieces(buffers: list[Buffer]) -> Iterator[Buffer]:
    """The same bytes, with small buffers joined and large ones cut."""
    for small, group in itertools.groupby(buffers, lambda buffer: len(buffer) < _SMALL_BYTES):
        for buffer in [b"".join(group)] if small else group:
            for start in range(0, len(buffer), _PIECE_BYTES):
                yield memoryview(buffer)[start : start + _PIECE_BYTES]
