"""One input on an executor, as the interleave sees it. If its worker dies it starts again from its last mark."""

import asyncio
from dataclasses import replace
from time import monotonic
from typing import Any

from asyncpipe._checkpoint.encoding import freeze
from asyncpipe._checkpoint.marks import Mark, SaveOptions
from asyncpipe._engine.failures import Failure
from asyncpipe._executors.process.worker.pickling import process_uid
from asyncpipe._ops.interleave.lost import InputLost, Signature
from asyncpipe._ops.interleave.workers import apart
from asyncpipe._ops.interleave.workers.mark_sync import Mirror
from asyncpipe._ops.interleave.workers.messages import Opening, Reply, Request
from asyncpipe._ops.interleave.workers.worker_group import WorkerGroup
from asyncpipe.errors import CheckpointError, WorkerError

# Without an element in between: failures of its own requests, and losses that may be another input's doing.
_FAILURES, _LOSSES = 3, 8
_SILENCE = 1.0  # seconds after which a foreign worker that no request reaches counts as gone
_LONG_SILENCE = 60.0  # the same where that would lose the input: the worker may only be busy with others' tasks
_NO_LIMIT = 1 << 30


class _Gone(Exception):
    """The worker no longer has the stream."""


class Stream:
    """The requests and replies of one input. Across lost workers, it gives each element once or raises `InputLost`."""

    def __init__(self, venue: WorkerGroup, opening: Opening, signature: Signature | None, mark: Mark | None) -> None:
        self._venue, self._opening = venue, opening
        self._line = venue.line()
        self._line.streams += 1
        self.signature, self.mark = signature, mark  # the mark is after all that has been received
        self.id = venue.new_stream()
        self._mirror = Mirror(opening.options.allow_pickle)
        self._token: bytes | None = None
        self._failures = self._losses = 0
        self._cause: BaseException | None = None
        self._longest = _NO_LIMIT  # short after a loss, so that all before a deadly element gets through
        self._open = self._released = False

    async def open(self) -> Reply:
        """Like `read`, it raises `InputLost` if that keeps failing."""
        while True:
            self._mirror.assume_used()
            self._mirror = Mirror(self._opening.options.allow_pickle)
            start = self.mark and self._mirror.describe_restart(self.mark)
            self.id, self._token = self._venue.new_stream(), None
            try:
                reply = await self._ask(opening=replace(self._opening, signature=self.signature, start=start))
            except _Gone:
                self._note_loss()
                continue
            self.signature, self._open = self.signature or reply.signature, True
            return reply

    async def read(self, count: int, **manner: bool) -> Reply:
        """The next reply that has elements, an end or an error."""
        while True:
            if not self._open:
                self._check_restart()
                if (reply := await self.open()).signature is None:
                    return self._unopened(reply)
            try:
                reply = await self._ask(count=count if manner["skipping"] else min(count, self._longest), **manner)
            except _Gone:
                self._note_loss()
                continue
            self._failures = self._losses = 0
            self._longest = min(2 * self._longest, _NO_LIMIT)
            return reply

    def release(self) -> None:
        if not self._released:
            self._released = True
            self._line.streams -= 1

    async def _ask(self, **fields: Any) -> Reply:
        venue = self._venue
        while True:
            _, worker = venue.holders.get(self.id, (None, None))
            reply = await self._deliver(Request(self.id, self._token, venue.seconds, worker=worker, **fields))
            self._token, venue.holders[self.id] = reply.token, (reply.process, reply.worker)
            for message in reply.warnings:
                venue.context.session.warn(message)
            if reply.update is not None:
                self.mark = self._mirror.apply(reply.update)
            if reply.ended or reply.error is not None:
                del venue.holders[self.id]
                return reply
            if reply.update is not None:
                return reply
            fields["opening"] = None

    async def _deliver(self, request: Request) -> Reply:
        holder, _ = self._venue.holders.get(self.id, (None, None))
        since, pause = monotonic(), 0.0
        while True:
            reply = await self._line.ask(request)
            if isinstance(reply, Failure):
                self._failures, self._cause = self._failures + 1, reply.error
                if request.apart_for is not None or self._failures >= _FAILURES:
                    raise _Gone
                request = replace(request, apart_for=process_uid())
            elif reply.token is not None:
                return reply if request.apart_for is None else apart.unpack(reply, self._opening.stage)
            elif self._venue.ours or reply.process == holder or self._fell_silent(holder, since):
                raise _Gone
            else:  # a pool gave the request to another of its processes
                await asyncio.sleep(pause)
                pause = min(pause + 0.0002, 0.01)

    def _fell_silent(self, holder: bytes | None, since: float) -> bool:
        silence = monotonic() - since
        if silence <= _SILENCE or self._line.may_be_alive(holder, _SILENCE):
            return False
        # A cluster sends a request astray only once the worker that it names has left.
        return self._venue.names_workers or silence > _LONG_SILENCE or self._why_not_restartable() is None

    def _note_loss(self) -> None:
        self._venue.holders.pop(self.id, None)
        self._open, self._longest = False, 1
        self._losses += 1
        self._check_attempts()

    def _check_attempts(self) -> None:
        if self._failures >= _FAILURES or self._losses >= _LOSSES:
            raise self._lost("this input failed in one worker after another", self._cause)

    def _check_restart(self) -> None:
        self._check_attempts()
        if error := self._why_not_restartable():
            raise self._lost("this input's worker was lost, and it cannot be started again", error)

    def _why_not_restartable(self) -> CheckpointError | None:
        try:
            freeze(self.mark, SaveOptions(allow_pickle=self._opening.options.allow_pickle))
        except CheckpointError as error:
            return error.with_traceback(None)
        return None

    def _unopened(self, reply: Reply) -> Reply:
        if reply.error is not None:
            return reply
        self._open = False
        self._failures, self._cause = _FAILURES, reply.elements[0].error if reply.failed else None
        raise self._lost("this input's worker was lost, and the function did not give it again", self._cause)

    def _lost(self, what: str, cause: BaseException | None) -> InputLost:
        stage = f"{self._opening.stage}: "
        error = WorkerError(f"{stage}{what}" + (f": {str(cause).removeprefix(stage)}" if cause else ""))
        error.__cause__ = cause
        return InputLost(error)
