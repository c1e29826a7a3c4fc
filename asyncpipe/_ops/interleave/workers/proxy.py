"""The node and the stage that stand in for an inner dataset that runs elsewhere."""

from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, RestoreFailed
from asyncpipe._engine.context import Context, Environment
from asyncpipe._engine.failures import Failure, RunWithFailures, same_run_type
from asyncpipe._engine.node import Node
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.interleave.lost import InputLost, without_loss
from asyncpipe._ops.interleave.workers.messages import Opening, Reply
from asyncpipe._ops.interleave.workers.outline import Outline
from asyncpipe._ops.interleave.workers.stream import Stream
from asyncpipe._ops.interleave.workers.worker_group import WorkerGroup


async def open_remotely(venue: WorkerGroup, argument: Any, env: Environment, saved: Any) -> list[Any] | Node | Failure:
    """Have the function called there. `saved` is the input's part of a state, if any."""
    context, session = venue.context, venue.context.session
    signature, mark = None, None
    if saved is not None and isinstance(saved[0], list):
        signature, mark = without_loss(saved[0]), saved[1]
    manner = venue.ours, env.stepwise, None if venue.elsewhere else session.folder
    opening = Opening(context.name, argument, session.options, session.epoch, env.seed, env.scope, *manner)
    stream = Stream(venue, opening, signature, mark)
    try:
        reply = await stream.open()
    except InputLost as lost:
        stream.release()
        return Failure(lost.args[0], argument)
    if reply.signature is not None:
        outlines = tuple(Outline(kind, False, given, name=kind) for kind, given in reply.signature)
        return _StandIn(outlines, [(stream, reply)], name=context.name)
    stream.release()
    if reply.error is not None:
        raise _error_of(reply)
    failure_or_list: list[Any] | Failure = reply.elements[0] if reply.failed else reply.elements
    return failure_or_list


def _error_of(reply: Reply) -> BaseException:
    error: BaseException = RestoreFailed(reply.error) if reply.setback else reply.error
    return error


@dataclass(eq=False, repr=False)
class _StandIn(Node):
    """It has the real dataset's signature, and its marks."""

    kind = "stand-in"
    excluded_from_state = hidden = True
    transparent = True  # restoring happens over there

    outlines: tuple[Node, ...]
    handover: list[tuple[Stream, Reply]]  # emptied on opening, since marks keep the node

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.outlines

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _StandInStage(context, *self.handover.pop())


class _StandInStage(Stage):
    """Gives the elements of a `Stream`, with the marks that the inner dataset would have if it ran here."""

    def __init__(self, context: Context, stream: Stream, opened: Reply) -> None:
        super().__init__(context)
        self._stream = stream
        self._before: Mark | None = None  # of the elements in hand
        self._held: list[Any] = []
        self._totals = context.totals_importer()
        self._reply = opened
        self._replayed = False  # a source that may have changed was read again
        self._iterates = any(kind == "from_iterable" for kind, _ in stream.signature or ())
        self._accept(opened)

    @property
    def lazy(self) -> bool:
        return self._reply.lazy and not self._reply.busy and not self._held

    async def pull(self, n: int) -> list[Any]:
        if not self._held and not self._over():
            self._before = self._stream.mark
            await self._read(n, skipping=False)
            self._held, self._reply.elements = self._reply.elements, []
            self._place_failures()
        if not self._held:
            self._over()
        run, self._held = self._held, same_run_type(self._held, self._held[n:])
        del run[n:]
        return run

    async def skip(self, n: int) -> int | None:
        if self._held or self._reply.busy:
            return None
        if self._over():
            return 0
        await self._read(n, skipping=True)
        return self._reply.skipped or (0 if self._over() else None)

    async def confirm(self) -> None:
        reply = self._reply
        if self._replayed and not (self._held or reply.busy or reply.ended):
            self._over()
            await self._read(0, skipping=False)
            self._over()
        self._replayed = False

    def mark(self) -> Mark:
        mark = self._before if self._held else self._stream.mark
        assert mark is not None
        return mark.at(self.position)

    def close(self) -> None:
        self._stream.release()
        self._held = []

    def _over(self) -> bool:
        if self._reply.error is not None:
            raise _error_of(self._reply)
        return self._reply.ended

    async def _read(self, n: int, *, skipping: bool) -> None:
        context, before = self.context, self._stream.id
        self._replayed |= context.replaying and self._iterates
        self._reply = await self._stream.read(n, skipping=skipping, replaying=context.replaying, exact=context.exact)
        if self._stream.id != before:
            self._totals.restart()
        self._accept(self._reply)

    def _accept(self, reply: Reply) -> None:
        if reply.used:
            self.context.note_decision()  # so that a state keeps this input's head
        self._totals.add(reply.figures)

    def _place_failures(self) -> None:
        if type(self._held) is RunWithFailures:
            for position, element in enumerate(self._held, self.position):
                if type(element) is Failure and not element.location:
                    element.location = self.context.location(position)
