"""`read_remote`: the elements of a served dataset, read again from the right place after every cut."""

import asyncio
import random
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, RestoreFailed, state_mismatch, state_of
from asyncpipe._checkpoint.schemas import Either, Schema, count, log_of, optional
from asyncpipe._codec import wire
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import earlier_failure
from asyncpipe._engine.failures import Failure, RunWithFailures, same_run_type
from asyncpipe._engine.node import Node, ShardId, Unary
from asyncpipe._engine.randomness import derive
from asyncpipe._engine.stage import Stage
from asyncpipe._io.paths import redact
from asyncpipe._sources.service_client.link import Cut, Link
from asyncpipe._sources.service_client.stretches import Reach, Stretch
from asyncpipe.errors import CheckpointError, DataError, PipelineError

FIRST_CONTACT = 5.0  # seconds of trying an address that has never answered: it is probably mistyped
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_ENDED, _BROKE = "ended", "broke"
_jitter = random.Random()  # the global generator is the user's


@dataclass(eq=False, repr=False)
class ReadRemote(Node):
    kind = "read_remote"

    url: str
    token: str | None
    shard: tuple[int, int] | None
    reconnect_timeout: float

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _RemoteStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"shard": self.shard and list(self.shard)}  # not the address: a service may move

    def state_schema(self) -> Schema:
        stretch = (count, bytes, count)
        return optional(stretch), log_of((count, Either(stretch, _ENDED, _BROKE))), bool

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"url": redact(self.url)}


@dataclass(eq=False, repr=False)
class RemoteShard(Unary):
    """Stands for the server's `shard`, so that later random stages give each rank values of its own."""

    kind = "shard"
    hidden = has_no_stage = selects = True

    num_shards: int
    index: int

    def arguments(self) -> dict[str, Any]:
        return {"num_shards": self.num_shards, "index": self.index}

    def shard_id(self) -> ShardId:
        return ShardId(self.num_shards, self.index)


class _Contact:
    answered = False


class _RemoteStage(Stage):
    """Its mark is the stretch that it is in, and whether the stream is over.

    Its tape has the later stretches that an earlier ticket would not give alike, and where the stream ended or broke.
    An entry is a position, and the stretch or the event there. A replay asks for one stretch at a time and names its
    end, so that the server replays too.
    """

    def __init__(self, node: ReadRemote, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        saved, cursor, self._over = state_of(mark, (None, None, False))
        self._node = node
        self._stretch = None if saved is None else Stretch.of(node.name, saved)
        self._tape = context.replay_log(cursor)
        self._link = Link(context, node.url, node.token)
        self._until: int | None = None  # where the connection stops, if it is a replay's
        self._reach: Reach | None = None  # of the connection, once it has brought a ticket
        self._held: list[Any] = []
        self._taken = 0

    async def pull(self, n: int) -> list[Any]:
        until = self._follow()
        if self._over:
            return []
        if (entry := self._tape.peek()) is not None and entry[0] == self.position:
            self._tape.advance()
            self._stop()
            return RunWithFailures([earlier_failure()]) if entry[1] == _BROKE else []
        if self._taken == len(self._held):
            self._held, self._taken = [], 0
            try:
                self._held = await self._next_run(until)
            except CheckpointError:
                raise
            except (PipelineError, OSError, ValueError, RestoreFailed) as error:
                return self._break(error.take_error() if isinstance(error, RestoreFailed) else error)
        run = same_run_type(self._held, self._held[self._taken : self._taken + n])
        self._taken += len(run)
        return run

    async def skip(self, n: int) -> int | None:
        until = self._follow()
        return None if until is None or self._link.is_open else min(n, until - self.position)

    def mark(self) -> Mark:
        return Mark(self.position, (self._stretch, self._tape.cursor, self._over))

    def close(self) -> None:
        self._drop()

    def _follow(self) -> int | None:
        """Enter the stretch that the tape has here. Returns how far it must be replayed, or None to read afresh."""
        while (entry := self._tape.peek()) and entry[0] <= self.position and entry[1] not in (_ENDED, _BROKE):
            self._tape.advance()
            self._stretch = Stretch.of(self._node.name, entry[1])
            self._drop()
        until = None
        if self.context.replaying and self._stretch is not None and self._reach is None:
            reach = self._stretch.reach.position
            until = reach if entry is None else min(reach, entry[0])
            until = until if until > self.position else None
        if self._until is not None and until is None:
            self._drop()
        return until

    async def _next_run(self, until: int | None) -> list[Any]:
        loop, failures, since = asyncio.get_running_loop(), 0, 0.0
        while True:
            greeting = not self._link.is_open
            try:
                if greeting:
                    await self._connect(until)
                message = await self._link.receive()
            except Cut as cut:
                self._drop()
                since, failures = since if failures else loop.time(), failures + 1
                await asyncio.sleep(self._pause(cut, failures, loop.time() - since))
                continue
            if (run := self._accept(message)) or self._over:
                return run
            if not greeting:  # a heartbeat; a server that greets and then fails is not yet a working one
                failures = 0

    async def _connect(self, until: int | None) -> None:
        context, shard, ticket = self.context, self._node.shard, self._stretch and self._stretch.ticket
        query: dict[str, str | int] = {"version": wire.VERSION, "epoch": context.session.epoch, "from": self.position}
        if context.env.scope.epoch != derive(context.session.epoch):
            query["round"] = context.env.scope.epoch
        if shard is not None:
            query["shard"] = f"{shard[0]},{shard[1]}"
        if until is not None:
            query["until"] = until
        try:
            await self._link.open(query, ticket.data if ticket else None)
        finally:
            if self._link.answered:
                context.shared(_Contact).answered = True  # for the next round of a `repeat`
        self._until = until

    def _pause(self, cut: Cut, failures: int, elapsed: float) -> float:
        """The seconds until the next attempt. Raises if there is to be none."""
        place, patience = f"{redact(self._node.url)}: {cut}", self._node.reconnect_timeout
        if self._stretch is not None and self._stretch.ticket.data is None:
            reason = self._stretch.ticket.reason
            raise ConnectionError(f"{place}, and it cannot be continued, since on the server {reason}") from None
        if self._stretch is None and not self.context.shared(_Contact).answered:
            patience, remedy = min(patience, FIRST_CONTACT), "Check the address, and that the service is running"
        else:
            remedy = "To wait longer, raise reconnect_timeout"
        if elapsed >= patience:
            raise ConnectionError(f"{place}; gave up after {failures} attempts. {remedy}") from None
        pause = min(_FIRST_PAUSE * 2 ** min(failures - 1, 20), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
        return float(min(pause + cut.retry_after, patience - elapsed))

    def _accept(self, message: wire.Data | wire.End) -> list[Any]:
        if isinstance(message, wire.End) and message.error is not None:
            message.error.add_note(f"on the server of {redact(self._node.url)}")
            raise message.error if isinstance(message.error, CheckpointError) else RestoreFailed(message.error)
        if message.position != self.position:
            raise DataError(f"{redact(self._node.url)}: element {message.position} came in place of {self.position}")
        if isinstance(message, wire.End):
            if self._until is not None:
                raise state_mismatch(self._node.name, f"it had given {self._until} elements, and now ends before that")
            self._stop(_ENDED)
            return []
        if self._until is None:
            self._note(message.ticket, self.position + len(message.elements))
        if not message.has_failures:
            return message.elements
        return RunWithFailures(
            self._failure(at, x) if type(x) is wire.Failed else x for at, x in enumerate(message.elements)
        )

    def _note(self, ticket: wire.Ticket | None, reach: int) -> None:
        stretch = self._stretch
        if ticket is not None:
            # An earlier connection's tickets may hold decisions about elements that never arrived.
            decisive = ticket.decisive or self._reach is None
            if self._reach is not None and stretch is not None and ticket.start == stretch.ticket.start:
                stretch.ticket = ticket
            else:
                self._reach = self._reach or Reach(self.position)
                self._stretch = stretch = Stretch(self._node.name, ticket, self._reach)
            if decisive and not stretch.taped:
                self._tape.write((ticket.start, stretch))
                stretch.taped = True
        if self._reach is not None:
            self._reach.position = reach
        elif reach > self.position:
            raise DataError(f"{redact(self._node.url)}: elements came before any ticket")

    def _failure(self, offset: int, failed: wire.Failed) -> Failure:
        if failed.location:
            failed.error.add_note(f"on the server, {failed.location}")
        failure = Failure(failed.error, None, self.context.location(self.position + offset))
        failure.uncertain, failure.covers = failed.uncertain, failed.covers
        failure.truncation = failed.cut and f"{failed.cut} behind {self.context.name}"
        return failure

    def _break(self, error: BaseException) -> list[Any]:
        """Like a file that breaks, the stream gives one error and ends."""
        if self.context.replaying:
            raise RestoreFailed(error) from None
        self._stop(_BROKE)
        error.__context__ = None
        failure = Failure(error.with_traceback(None), None, self.context.location(self.position))
        return RunWithFailures([failure.truncates(self.context.name)])

    def _stop(self, event: str | None = None) -> None:
        if event is not None:
            self._tape.write((self.position, event))
        self._over = True
        self._link.finish()

    def _drop(self) -> None:
        self._link.drop()
        self._held, self._taken, self._until, self._reach = [], 0, None, None
