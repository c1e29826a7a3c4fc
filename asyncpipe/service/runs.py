"""A pass that gives whole runs with their marks, for a handler to send."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncpipe._checkpoint.marks import Mark, changed
from asyncpipe._checkpoint.replay_log import LogUsage
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Node, Unary
from asyncpipe._engine.randomness import Scope, derive
from asyncpipe._engine.seeding import drawn_seedings
from asyncpipe._engine.stage import Stage
from asyncpipe._runtime.checkpoint import Checkpoint
from asyncpipe._runtime.iterators import AsyncIterator
from asyncpipe._runtime.reader import Reader

# A client that is not reading holds one run, so runs grow only as it proves that it reads.
_FIRST_RUN_BYTES, _GROWTH = 1 << 18, 32
_STRIDE = 1 << 16  # elements skipped in one go. A mark keeps tapes alive, so no mark may be held over a long skip.


class Run(NamedTuple):
    """It has no elements until the pass has come to the position that was asked for."""

    elements: list[Any]
    mark: Mark  # after them
    nbytes: int = 0


@dataclass(eq=False, repr=False)
class _Runs(Unary):
    kind = "serve"
    excluded_from_state = hidden = transparent = True

    starts: list[Checkpoint]  # the stage takes the one, so that its mark is not held
    position: int
    until: int | None
    round: int | None
    used: LogUsage

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _RunsStage(self, context)


class _RunsStage(Stage):
    def __init__(self, node: _Runs, context: Context) -> None:
        super().__init__(context)
        start, scope = node.starts.pop(), context.scope
        if node.round is not None:
            # The rounds of a served `repeat` are keyed as the client's are, and must not coincide with them.
            repeats = any(inner.kind == "repeat" for inner in node.walk())
            scope = Scope(derive(node.round) if repeats else node.round)
        context.session.drawn.update(zip(drawn_seedings(node.input), start.drawn, strict=True))
        context.metrics.busy_time = 0.0
        self._input = context.open(node.input, start.mark, scope=scope, used=node.used, pass_seed=start.seed)
        self._node = node
        self._arrived = False

    async def pull(self, n: int) -> list[Any]:
        context, input, until = self.context, self._input, self._node.until
        context.replaying = not self._arrived or until is not None
        if not self._arrived:
            gap = min(self._node.position - input.position, _STRIDE)
            if await input.skip(gap) < gap:
                raise changed(self._node.input.name, f"it ends before element {self._node.position}")
            self._arrived = input.position == self._node.position
            return [Run([], input.mark())]
        metrics = input.context.metrics
        n = (_FIRST_RUN_BYTES + metrics.bytes // _GROWTH) // (metrics.element_bytes + 1) + 1
        if until is not None:
            n = min(n, until - input.position)
        run = await input.pull(n) if n else []
        return [Run(run, input.mark(), len(run) * metrics.element_bytes)] if run else []

    def mark(self) -> Mark:
        return self._input.mark()


def open_runs(
    root: Node,
    start: Checkpoint,
    position: int = 0,
    until: int | None = None,
    round: int | None = None,
    used: LogUsage | None = None,
) -> AsyncIterator[Run]:
    """The runs from `position` on. `used` is set once a stage decides something that could come out differently."""
    node = _Runs(root, [start], position, until, round, used or LogUsage(), name="serve")
    return AsyncIterator(Reader(node, None, start.epoch))
