"""The pass that a handler sends: whole runs with their marks, from the position that the client asked for."""

from asyncpipe._checkpoint.marks import state_mismatch
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._engine.context import Access, ReadMode
from asyncpipe._engine.node import Node
from asyncpipe._engine.pipeline import ReadRequest, Run
from asyncpipe._engine.randomness import Scope, derive
from asyncpipe._runtime.checkpoint import Checkpoint
from asyncpipe._runtime.consumer import Consumer
from asyncpipe._runtime.driver import PassSetup
from asyncpipe._runtime.iterators import RunIterator

# A client that is not reading holds one run, so a run may grow only by a small part of what has been read so far.
_FIRST_RUN_BYTES = 1 << 18
_GROWTH_DIVISOR = 32
_LONGEST_SKIP = 1 << 16  # A mark keeps replay logs alive, so none may be held over a long skip.


class ServedRuns(RunIterator):
    """The runs of a served dataset from `position` on. It is read by one handler, on the server's loop.

    It first replays up to `position`, and gives at least one empty run on the way, so that the handler learns the mark
    there. With `until`, the client is replaying too: so are we then, and we end at that position.
    """

    def __init__(
        self,
        root: Node,
        start: Checkpoint,
        position: int = 0,
        until: int | None = None,
        round: int | None = None,
        log_usage: LogUsage | None = None,
    ) -> None:
        """`round` is the key of the client's round, and `log_usage` is set once a stage logs a decision."""
        scope = None
        if round is not None:
            # The rounds of a served `repeat` are keyed as the client's are, and must not coincide with them.
            scope = Scope(derive(round) if any(node.repeats for node in root.walk()) else round)
        super().__init__(Consumer(root, start, None, PassSetup(Access.ON_DEMAND, scope, log_usage)))
        self._first = position
        self._until = until
        self._position = start.mark.position if start.mark else 0
        self._arrived = False

    @property
    def element_bytes(self) -> int:
        """The size of a recent element."""
        return self._consumer.last_stage.sizer.element_bytes

    async def __anext__(self) -> Run:
        if not self._arrived:
            return await self._skip_towards_first()
        bytes_read = self._consumer.last_stage.metrics.bytes
        length = (_FIRST_RUN_BYTES + bytes_read // _GROWTH_DIVISOR) // (self.element_bytes + 1) + 1
        if self._until is None:
            self.request = ReadRequest(length)
        elif self._position < self._until:
            self.request = ReadRequest(min(length, self._until - self._position), ReadMode.REPLAY)
        else:
            await self.aclose()
        run = await super().__anext__()
        self._position = run.mark.position
        return run

    async def _skip_towards_first(self) -> Run:
        self.request = ReadRequest(min(self._first - self._position, _LONGEST_SKIP), ReadMode.REPLAY, skip=True)
        try:
            run = await super().__anext__()
        except StopAsyncIteration:
            raise state_mismatch(self._consumer.root.name, f"it ends before element {self._first}") from None
        self._position = run.mark.position
        self._arrived = self._position == self._first
        return run
