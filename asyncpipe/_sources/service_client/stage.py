"""`read_remote`: the elements of a served dataset, each exactly once, however often the connection breaks."""

import asyncio
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_mismatch, state_of
from asyncpipe._checkpoint.schemas import Schema
from asyncpipe._codec import wire
from asyncpipe._engine.context import Context
from asyncpipe._engine.draining import Drained, must_stop, stop_if_due
from asyncpipe._engine.failure_log import earlier_failure
from asyncpipe._engine.failures import Failure, RunWithFailures, same_run_type
from asyncpipe._engine.node import Node, ShardId, Unary
from asyncpipe._engine.randomness import derive
from asyncpipe._engine.stage import Stage
from asyncpipe._io.paths import redact
from asyncpipe._sources.service_client.connection import TIMING, Connection, TransientError
from asyncpipe._sources.service_client.resume_log import BROKE, ENDED, INTERVAL_SCHEMA, LOG_SCHEMA, ResumeLog
from asyncpipe._util.tasks import loop_time
from asyncpipe.errors import CheckpointError, DataError, PipelineError


@dataclass(eq=False, repr=False)
class ReadRemote(Node):
    """The immutable node of `read_remote`."""

    kind = "read_remote"
    stops_itself = True

    url: str
    token: str | None  # The access token.
    shard: tuple[int, int] | None
    reconnect_timeout: float

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _ReadRemoteStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        """The address is left out, so that a state still fits after the service has moved."""
        return {"shard": None if self.shard is None else list(self.shard)}

    def state_schema(self) -> Schema:
        return INTERVAL_SCHEMA, LOG_SCHEMA, bool  # The last says whether the pass has ended.

    def fingerprint_inputs(self) -> dict[str, Any]:
        return {"url": redact(self.url)}


@dataclass(eq=False, repr=False)
class ServedShard(Unary):
    """An immutable node that stands for the server's `shard`, and has no stage here.

    It follows a sharded `ReadRemote`, so that later random stages give each rank values of its own.
    """

    kind = "shard"
    hidden = True
    has_no_stage = True
    selects = True

    num_shards: int
    index: int

    def arguments(self) -> dict[str, Any]:
        return {"num_shards": self.num_shards, "index": self.index}

    def shard_id(self) -> ShardId:
        return ShardId(self.num_shards, self.index)


class _ReadRemoteStage(Stage):
    """Reads a message from the server whenever it has handed on the one before. It runs on the loop.

    After a transient failure it reconnects at its own position, with the newest resume token. Any other failure, like
    a file that breaks, gives one failed element and ends the data. Only a `CheckpointError` ends the whole pass.

    In a replay it makes one request for each logged interval and names the interval's end, so that the server replays
    too. Beyond the last interval, it reads as usual.
    """

    def __init__(self, node: ReadRemote, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        interval, cursor, ended = state_of(mark, (None, None, False))
        self._node = node
        self._ended: bool = ended
        self._log = ResumeLog(context, interval, cursor)
        self._connection = Connection(context, node.url, node.token)
        self._until: int | None = None  # Where the open connection stops, if it was opened for a replay.
        self._received: list[Any] = []  # The elements of the last message.
        self._waiting: asyncio.Timeout | None = None  # A drain ends the wait for a message through this.
        self._given = 0  # How many of those have been handed on.

    async def pull(self, n: int) -> list[Any]:
        until = self._follow_log()
        if self._ended:
            return []
        if (ending := self._log.follow_ending(self.position)) is not None:
            self._finish()
            return RunWithFailures([earlier_failure()]) if ending == BROKE else []
        if self._given == len(self._received):
            self._forget_received()  # First, or two messages would be in memory at once.
            stop_if_due(self.context)
            try:
                self._received = await self._receive_unless_drained(until)
            except CheckpointError:
                raise
            except (PipelineError, OSError, ValueError) as error:
                return self._end_with_failure(error)
        run = same_run_type(self._received, self._received[self._given : self._given + n])
        self._given += len(run)
        return run

    async def skip(self, n: int) -> int | None:
        """Elements inside a logged interval are known to exist, so the next request can simply start after them."""
        until = self._follow_log()
        if until is None or self._connection.is_open:
            return None
        return min(n, until - self.position)

    def mark(self) -> Mark:
        return Mark(self.position, (self._log.interval, self._log.cursor, self._ended))

    def begin_drain(self) -> None:
        if self._waiting is not None and not self._waiting.expired() and must_stop(self.context):
            self._waiting.reschedule(loop_time())

    def close(self) -> None:
        self._disconnect()

    def _follow_log(self) -> int | None:
        """Where the replay of the current interval stops, or None to read as usual.

        It drops a connection that was opened for an earlier interval, or for a replay that is over.
        """
        if self._log.follow_intervals(self.position):
            self._disconnect()
        until = self._log.replay_stop(self.position) if self.context.replaying else None
        if until is None and self._until is not None:
            self._disconnect()
        return until

    # Connecting.

    async def _receive_unless_drained(self, until: int | None) -> list[Any]:
        waiting = asyncio.timeout(None)
        try:
            async with waiting as self._waiting:
                return await self._receive_run(until)
        except TimeoutError:
            if waiting.expired():
                raise Drained from None
            raise
        finally:
            self._waiting = None

    async def _receive_run(self, until: int | None) -> list[Any]:
        """The elements of the next message that has any, or none at the end. It connects as often as it has to."""
        failures = 0  # In a row.
        failing_since = 0.0
        while True:
            was_open = self._connection.is_open
            try:
                if not was_open:
                    await self._connect(until)
                message = await self._connection.receive()
            except TransientError as error:
                self._disconnect()
                if failures == 0:
                    failing_since = loop_time()
                failures += 1
                await asyncio.sleep(self._retry_pause(error, failures, loop_time() - failing_since))
                continue
            if isinstance(message, wire.End):
                return self._accept_end(message)
            if run := self._accept_data(message):
                return run
            # A heartbeat shows that the server works. A connection's first message does not, since a server could
            # send that and fail for ever after.
            if was_open:
                failures = 0

    async def _connect(self, until: int | None) -> None:
        epoch = self.context.session.epoch
        query: dict[str, str | int] = {"version": wire.VERSION, "epoch": epoch, "from": self.position}
        round_key = self.context.env.scope.epoch
        if round_key != derive(epoch):  # A first round has the epoch's own key.
            query["round"] = round_key
        if self._node.shard is not None:
            num_shards, index = self._node.shard
            query["shard"] = f"{num_shards},{index}"
        if until is not None:
            query["until"] = until
        token = self._log.token
        await self._connection.open(query, None if token is None else token.data)
        self._until = until

    def _retry_pause(self, error: TransientError, failures: int, elapsed: float) -> float:
        """The seconds until the next attempt. Raises `ConnectionError` if there is to be none."""
        problem = f"{redact(self._node.url)}: {error}"
        token = self._log.token
        if token is not None and token.data is None:
            raise ConnectionError(
                f"{problem}, and it cannot be continued, since on the server {token.reason}"
            ) from None
        timeout = self._node.reconnect_timeout
        remedy = "To wait longer, raise reconnect_timeout"
        if token is None and not self._connection.has_had_answer:
            timeout = min(timeout, TIMING.first_contact)
            remedy = "Check the address, and that the service is running"
        if elapsed >= timeout:
            raise ConnectionError(f"{problem}; gave up after {failures} attempts. {remedy}") from None
        # A full server tells all its clients the same wait. Adding the jittered pause keeps them from coming together.
        return min(TIMING.backoff.pause(failures) + error.retry_after, timeout - elapsed)

    def _disconnect(self) -> None:
        """Drop the connection with the elements that it brought ahead. The next one starts at the stage's position."""
        self._connection.drop()
        self._log.record_disconnect()
        self._until = None
        self._forget_received()

    def _forget_received(self) -> None:
        self._received = []
        self._given = 0

    # Messages.

    def _accept_data(self, message: wire.Data) -> list[Any]:
        self._check_position(message)
        if self._until is None:
            if message.resume_token is not None:
                self._log.record_token(message.resume_token, self.position)
            if message.elements and not self._log.is_recording:
                raise DataError(f"{redact(self._node.url)}: elements came before any ticket")
            self._log.record_progress(self.position + len(message.elements))
        if not message.has_failures:
            return message.elements
        return RunWithFailures(
            self._as_failure(element, position) if type(element) is wire.Failed else element
            for position, element in enumerate(message.elements, self.position)
        )

    def _accept_end(self, message: wire.End) -> list[Any]:
        if message.error is not None:
            message.error.add_note(f"on the server of {redact(self._node.url)}")
            if isinstance(message.error, CheckpointError):
                raise message.error
            return self._end_with_failure(message.error)
        self._check_position(message)
        if self._until is not None:  # A replay's connection is dropped at `until`, before its last message is read.
            raise state_mismatch(self._node.name, f"it had given {self._until} elements, and now ends before that")
        self._log.record_ending(self.position, ENDED)
        self._finish()
        return []

    def _check_position(self, message: wire.Data | wire.End) -> None:
        if message.position != self.position:
            raise DataError(f"{redact(self._node.url)}: element {message.position} came in place of {self.position}")

    def _as_failure(self, failed: wire.Failed, position: int) -> Failure:
        if failed.location:
            failed.error.add_note(f"on the server, {failed.location}")
        failure = Failure(failed.error, location=self.context.location(position))
        failure.uncertain = failed.uncertain
        failure.covers = failed.covers
        if failed.truncation:
            failure.truncation = f"{failed.truncation} behind {self.context.name}"
        return failure

    # Ending.

    def _end_with_failure(self, error: BaseException) -> list[Any]:
        """The last run, which holds `error` in place of all the elements that will not come."""
        # The frames of the traceback and of the context hold the request's headers, and so the access token.
        error.__context__ = None
        error = error.with_traceback(None)
        self.context.fail_if_replaying(Failure(error))
        self._log.record_ending(self.position, BROKE)
        self._finish()
        failure = Failure(error, location=self.context.location(self.position))
        return RunWithFailures([failure.truncates(self.context.name)])

    def _finish(self) -> None:
        self._ended = True
        self._connection.finish()
