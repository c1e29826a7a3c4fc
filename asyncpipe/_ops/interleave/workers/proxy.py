"""What a slot sees of an inner dataset in a worker: a local dataset with the same signature, elements and marks."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.replay_log import InnerMarkLog
from asyncpipe._checkpoint.signature import Signature
from asyncpipe._engine.context import Context, Environment
from asyncpipe._engine.draining import forbid_saving, must_stop, stop_if_due
from asyncpipe._engine.failures import Failure, RunWithFailures, same_run_type
from asyncpipe._engine.node import Node
from asyncpipe._engine.pipeline import ReadRequest
from asyncpipe._engine.speculation import Overrun
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.interleave.lost import InputLost, Losable, without_loss
from asyncpipe._ops.interleave.slot import Input, InputPlan, Opener, is_saved_dataset
from asyncpipe._ops.interleave.workers.client import InputClient
from asyncpipe._ops.interleave.workers.messages import Command, Drain, OpenRequest, Reply, Status
from asyncpipe._ops.interleave.workers.worker_group import WorkerGroup


class WorkerOpener(Opener):
    """An `Opener` that has the function called in a worker. It is used on the loop.

    A list comes back whole. A dataset stays in the worker, and the slot gets a proxy for it.
    """

    def __init__(
        self,
        context: Context,
        fn: Callable[[Any], Any],
        inner_marks: InnerMarkLog,
        plan: InputPlan,
        executor: str | Executor,
        processes: int | None,
    ) -> None:
        super().__init__(context, fn, inner_marks, plan)
        self.calls_inline = False
        self.calls_wait = True
        self.executor_name = executor if isinstance(executor, str) else type(executor).__name__
        self._workers = WorkerGroup(context, fn, executor, processes)

    async def call(self, position: int, argument: Any, saved: Any) -> Input:
        opening = self._opening(position, argument)
        if is_saved_dataset(saved):
            signature, mark = saved
            client = InputClient(self._workers, opening, without_loss(signature), mark)
        else:
            client = InputClient(self._workers, opening, None, None)
        try:
            reply = await client.open()
        except InputLost as lost:
            client.close()
            return Failure(lost.error, argument)
        if reply.signature is not None:
            entries = tuple(_SignatureEntry(kind, arguments, name=kind) for kind, arguments in reply.signature)
            return _Proxy(entries, reply.is_endless, [(client, reply)], name=self.context.name)
        client.close()
        reply.raise_error()
        if reply.status is Status.CALL_FAILED:
            failure: Failure = reply.elements[0]
            return failure
        self._has_seen_input = True
        return reply.elements

    def prepare(self, node: Node, signature: Signature, mark: Mark | None) -> Node:
        """Only the worker has the real nodes, so it has checked the mark."""
        return Losable(node, signature, name=self.context.name)

    def close(self) -> None:
        self._workers.close()

    def _opening(self, position: int, argument: Any) -> OpenRequest:
        session = self.context.session
        env = self._plan.env_at(position)
        return OpenRequest(
            stage=self.context.name,
            argument=argument,
            options=session.options,
            epoch=session.epoch,
            env=Environment(env.scope, env.seed, env.stepwise),
            use_threads=self._workers.is_ours,
            folder=None if self._workers.is_cluster else session.folder,
        )


@dataclass(eq=False, repr=False)
class _SignatureEntry(Node):
    """An immutable node that is never opened, and only stands in a signature for one that is in a worker."""

    kind: str = ""  # type: ignore[misc]
    saved_arguments: dict[str, Any] = field(default_factory=dict)

    def arguments(self) -> dict[str, Any]:
        return self.saved_arguments


@dataclass(eq=False, repr=False)
class _Proxy(Node):
    """The node of a dataset that is open in a worker. It belongs to one slot, which opens it once, on the loop."""

    kind = "stand-in"
    excluded_from_state = True  # Its inputs spell out the real dataset's signature.
    hidden = True
    transparent = True  # Its marks are the real dataset's, and the worker restores from them.
    stops_itself = True  # Only the worker knows what a drain would lose.

    entries: tuple[Node, ...]
    is_endless: bool
    handover: list[tuple[InputClient, Reply]]  # Emptied on opening, because marks keep the node alive.

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.entries

    def endless(self) -> bool:
        return self.is_endless

    def open(self, context: Context, mark: Mark | None) -> Stage:
        client, first_reply = self.handover.pop()
        return _ProxyStage(context, client, first_reply)


class _ProxyStage(Stage):
    """Gives the elements, marks and statistics that come in an `InputClient`'s replies. It runs on the loop."""

    def __init__(self, context: Context, client: InputClient, first_reply: Reply) -> None:
        super().__init__(context)
        self._client = client
        self._totals = context.totals_importer()
        self._reads_iterable = first_reply.reads_iterable
        self._needs_confirming = False  # Whether a replay has read an iterable, which may have changed since the save.
        self._received: list[Any] = []  # A reply to an earlier, longer request may bring more than is wanted now.
        self._mark_before_received: Mark | None = None
        self._may_overrun = False  # Whether the worker is still busy with a speculative read.
        self._has_overrun = False  # Whether such a read has ended in an error.
        self._sending = asyncio.Lock()  # `confirm` may come during a speculative read.
        self._accept(first_reply)

    async def pull(self, n: int) -> list[Any]:
        if not self._received and not self._has_ended():
            async with self._sending:
                self._mark_before_received = self._client.mark
                await self._send(ReadRequest(n, self.context.mode))
                self._received = self._reply.take_elements()
            self._locate_failures()
        run = self._received
        if not run:
            self._raise_error()
        self._received = same_run_type(run, run[n:])
        del run[n:]
        return run

    def mark(self) -> Mark:
        mark = self._mark_before_received if self._received else self._client.mark
        assert mark is not None
        return mark.at(self.position)

    def close(self) -> None:
        self._client.close()
        self._received = []

    def begin_drain(self) -> None:
        if self._client.drain is None and not self.context.replaying:
            self._client.drain = Drain.SOURCES if must_stop(self.context) else Drain.QUEUES

    async def confirm(self) -> None:
        if not self._needs_confirming:
            return
        async with self._sending:
            if not self._received and self._reply.status is Status.IDLE:
                self._raise_error()
                await self._send(Command.CONFIRM)
                self._raise_error()
            self._needs_confirming = False

    async def skip(self, n: int) -> int | None:
        if self._received or self._reply.status is Status.BUSY:
            return None
        if self._has_ended():
            return 0
        async with self._sending:
            await self._send(ReadRequest(n, self.context.mode, skip=True))
        if self._reply.skipped:
            return self._reply.skipped
        return 0 if self._has_ended() else None

    @property
    def lazy(self) -> bool:
        return self._reply.lazy and self._reply.status is not Status.BUSY and not self._received

    def _has_ended(self) -> bool:
        """If an error ended the dataset, this raises it."""
        self._raise_error()
        return self._reply.status is Status.ENDED

    def _raise_error(self) -> None:
        """The error of a speculative read may lie beyond the replay's end, whichever later call comes upon it."""
        if self._has_overrun:
            raise Overrun
        self._reply.raise_error()

    async def _send(self, action: ReadRequest | Command) -> None:
        if self.context.session.is_draining and isinstance(action, ReadRequest):
            if self.context.replaying:  # No live source is ever replayed, so nothing is lost by stopping here.
                stop_if_due(self.context)
            self.begin_drain()
        if self._reads_iterable and self.context.replaying:
            self._needs_confirming = True
        input_id = self._client.input_id
        reply = await self._client.send(action)
        if self._client.input_id != input_id:
            self._totals.restart()
        if self._may_overrun and (reply.in_doubt or reply.error is not None):
            raise Overrun
        self._has_overrun = reply.error is not None and self.context.may_be_overrun
        self._may_overrun = reply.status is Status.BUSY and (self._may_overrun or self.context.may_be_overrun)
        self._accept(reply)

    def _accept(self, reply: Reply) -> None:
        self._reply = reply
        if reply.has_logged:
            self.context.note_decision()
        if reply.is_live:
            self.context.declare_live()
            if self._client.drain is not None:
                forbid_saving(self.context)
        if reply.in_doubt:
            self.context.note_doubt()
        self._totals.add(reply.totals)

    def _locate_failures(self) -> None:
        """An element that could not be sent has failed in no stage of the worker's, and so has no location yet."""
        if type(self._received) is RunWithFailures:
            for position, element in enumerate(self._received, self.position):
                if type(element) is Failure and not element.location:
                    element.location = self.context.location(position)
