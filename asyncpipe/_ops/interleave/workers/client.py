"""The interleave's end of the conversation about one input, which outlasts the death of a worker."""

import asyncio
from dataclasses import replace
from time import monotonic

from asyncpipe._checkpoint.encoding import freeze
from asyncpipe._checkpoint.marks import Mark, SaveOptions
from asyncpipe._checkpoint.signature import Signature
from asyncpipe._engine.failures import Failure
from asyncpipe._engine.pipeline import ReadRequest
from asyncpipe._executors.process.worker.pickling import process_uid
from asyncpipe._ops.interleave.lost import InputLost
from asyncpipe._ops.interleave.workers.mark_sync import MarkSync
from asyncpipe._ops.interleave.workers.messages import (
    Action,
    Command,
    Drain,
    OpenRequest,
    Reply,
    Request,
    Status,
    WorkerId,
)
from asyncpipe._ops.interleave.workers.worker_group import WorkerGroup
from asyncpipe.errors import CheckpointError, WorkerError

# An input is lost after so many failed requests, or so many restarts, with no read answered in between. More restarts
# are allowed, because another input on the same worker may have been what killed it.
_MAX_FAILURES = 3
_MAX_RESTARTS = 8
# A worker of the user's executor counts as gone once no request has reached it for this long. If that would lose the
# input, it gets much longer, since it may only be busy with other people's tasks.
_SILENCE_SECONDS = 1.0
_LONG_SILENCE_SECONDS = 60.0
# The pause before a request that reached the wrong worker is sent again. It is short, because that is no fault.
_PAUSE_STEP = 0.0002
_MAX_PAUSE = 0.01
_ANY_LENGTH = 1 << 30


class _WorkerGone(Exception):
    """Raised within a client, on the loop, when the worker no longer has the input."""


class InputClient:
    """Sends the requests of one input, one at a time. It is used on the loop.

    If the worker dies, it opens the input again at the last mark that it received. So it gives each element exactly
    once, or else raises `InputLost`, as it then does on every later call.
    """

    def __init__(
        self, workers: WorkerGroup, opening: OpenRequest, signature: Signature | None, mark: Mark | None
    ) -> None:
        """`signature` and `mark` are those from a state, if the input is being restored."""
        self.mark = mark  # After all the elements that have been received.
        self.input_id = workers.new_input_id()
        self.drain: Drain | None = None  # Once it is set, each request for a read has it, even for one under way.
        self._workers = workers
        self._channel = workers.choose_channel()
        self._channel.add_input()
        self._opening = opening
        self._signature = signature
        self._marks = MarkSync(opening.options.allow_pickle)
        self._is_open = False
        self._token: bytes | None = None
        self._failures = 0
        self._restarts = 0
        self._last_error: BaseException | None = None
        # After a restart, runs start from one element, so that all those before a deadly one get through.
        self._max_length = _ANY_LENGTH

    async def open(self) -> Reply:
        """Have the function called, and its dataset opened at `mark`."""
        while True:
            self._marks.assume_all_logs_used()
            self._marks = MarkSync(self._opening.options.allow_pickle)
            start = None if self.mark is None else self._marks.describe_start(self.mark)
            self.input_id = self._workers.new_input_id()
            self._token = None
            try:
                reply = await self._carry_out(replace(self._opening, signature=self._signature, start=start))
            except _WorkerGone:
                self._note_worker_gone()
                continue
            self._signature = self._signature or reply.signature
            self._is_open = True
            return reply

    async def send(self, action: ReadRequest | Command) -> Reply:
        """The next reply that has a new mark, the end or an error."""
        while True:
            if not self._is_open:
                reply = await self._reopen()
                if reply.signature is None:
                    return reply
            try:
                reply = await self._carry_out(self._shortened(action))
            except _WorkerGone:
                self._note_worker_gone()
                continue
            self._failures = 0
            self._restarts = 0
            self._max_length = min(2 * self._max_length, _ANY_LENGTH)
            return reply

    def close(self) -> None:
        """Call this once. If the dataset has not ended, it stays in its worker until the `WorkerGroup` closes."""
        self._channel.remove_input()

    # One worker.

    def _shortened(self, action: ReadRequest | Command) -> Action:
        if isinstance(action, ReadRequest) and not action.skip and action.length > self._max_length:
            return action._replace(length=self._max_length)
        return action

    async def _carry_out(self, action: Action) -> Reply:
        """Ask until there is news. A worker replies after a moment anyway, so that a stalled input cannot hold it."""
        workers = self._workers
        while True:
            reply = await self._deliver(action)
            self._token = reply.token
            for message in reply.warnings:
                workers.warn(message)
            if reply.update is not None:
                self.mark = self._marks.apply(reply.update)
            workers.set_holder(self.input_id, None if reply.is_last else reply.sender)
            if reply.is_last or reply.update is not None:
                return reply
            if isinstance(action, OpenRequest):  # Another worker that got this would open the input a second time.
                action = Command.WAIT

    async def _deliver(self, action: Action) -> Reply:
        """Get one reply from the worker that has the input."""
        holder = self._workers.holder(self.input_id)
        worker_name = None if holder is None else holder.name
        drain = self.drain if isinstance(action, ReadRequest) else None
        request = Request(self.input_id, action, self._token, self._workers.request_seconds, worker_name, drain)
        started = monotonic()
        pause = 0.0
        while True:
            reply = await self._channel.send(request)
            if isinstance(reply, Failure):
                self._failures += 1
                self._last_error = reply.error
                if request.pickle_separately_for is not None or self._failures >= _MAX_FAILURES:
                    raise _WorkerGone
                # The worker may be well, and have an element that cannot be sent.
                request = replace(request, pickle_separately_for=process_uid())
            elif reply.token is not None:
                return reply if request.pickle_separately_for is None else reply.unpickled(self._opening.stage)
            elif self._is_gone(holder, reply.sender, monotonic() - started):
                raise _WorkerGone
            else:  # The user's pool gave the request to another of its processes.
                await asyncio.sleep(pause)
                pause = min(pause + _PAUSE_STEP, _MAX_PAUSE)

    def _is_gone(self, holder: WorkerId | None, sender: WorkerId, silence: float) -> bool:
        """Whether to give up on `holder`, now that `sender` has said that it does not have the input."""
        process = None if holder is None else holder.process
        if self._workers.is_ours or sender.process == process:
            return True
        if silence <= _SILENCE_SECONDS or self._channel.may_be_alive(process, _SILENCE_SECONDS):
            return False
        if self._workers.routes_by_name:  # A request goes elsewhere only once the worker that it names has left.
            return True
        return silence > _LONG_SILENCE_SECONDS or self._why_not_restartable() is None

    # From one worker to the next.

    def _note_worker_gone(self) -> None:
        self._workers.set_holder(self.input_id, None)
        self._is_open = False
        self._max_length = 1
        self._restarts += 1
        self._check_attempts()

    def _check_attempts(self) -> None:
        if self._failures >= _MAX_FAILURES or self._restarts >= _MAX_RESTARTS:
            raise self._lost("this input failed in one worker after another", self._last_error)

    async def _reopen(self) -> Reply:
        """A reply with the dataset's signature, or with an error that ends the pass."""
        self._check_attempts()
        if error := self._why_not_restartable():
            raise self._lost("this input's worker was lost, and it cannot be started again", error)
        reply = await self.open()
        if reply.signature is not None or reply.error is not None:
            return reply
        self._is_open = False
        self._failures = _MAX_FAILURES
        self._last_error = reply.elements[0].error if reply.status is Status.CALL_FAILED else None
        raise self._lost("this input's worker was lost, and the function did not give it again", self._last_error)

    def _why_not_restartable(self) -> CheckpointError | None:
        """An input can be opened again just if it could be saved."""
        try:
            freeze(self.mark, SaveOptions(allow_pickle=self._opening.options.allow_pickle))
        except CheckpointError as error:
            return error.with_traceback(None)
        return None

    def _lost(self, what: str, cause: BaseException | None) -> InputLost:
        prefix = f"{self._opening.stage}: "
        reason = f": {str(cause).removeprefix(prefix)}" if cause else ""
        error = WorkerError(f"{prefix}{what}{reason}")
        error.__cause__ = cause
        return InputLost(error)
