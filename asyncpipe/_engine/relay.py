"""Keeps Python's stack short in a long chain of stages.

A stage opens its input, reads it and asks it questions by calling it, so the stack would grow with the chain. At
intervals a port therefore puts a `Relay` around its stage, at which each such series of calls ends.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from asyncpipe._checkpoint.marks import Deferred, Mark, SaveOptions
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Node
from asyncpipe._engine.runs import AnyRun
from asyncpipe._engine.stage import MaybeAgain, Stage

T = TypeVar("T")


class _FirstState(Deferred):
    """The state in the first mark of a stage that has yet to be built. It is set once, before anybody can save it."""

    __slots__ = ("state",)

    state: Any

    def freeze(self, saving: SaveOptions) -> Any:
        return self.state


class Relay(Stage):
    """Stands for another stage, and gives just what that gives. It runs on the loop.

    Reads go to the stage from a new task. Its mark and `lazy` are remembered after each call. Building it, and the
    questions that it would only hand on, are left to the first relay on the stack, which does them in a loop.
    """

    def __init__(self, node: Node, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._first_state = _FirstState()
        self._mark = Mark(0, self._first_state) if mark is None else mark
        self._lazy = True  # At worst, that costs a few short skips.
        self._stage = Stage(context)  # Until the real one is built.
        self._in_turn(partial(self._build, node, mark))

    def remember(self) -> None:
        """For the port: a call has ended."""
        stage = self._stage
        self._mark = stage.mark()
        self._show(stage)

    @property
    def position(self) -> int:
        return self._stage.position

    @position.setter
    def position(self, position: int) -> None:
        self._stage.position = position

    @property
    def lazy(self) -> bool:
        return self._lazy

    def mark(self) -> Mark:
        return self._mark

    def close(self) -> None:
        self._stage.close()

    async def pull(self, n: int) -> AnyRun:
        return await self._in_new_task(self._stage.pull, n)

    async def replay(self, n: int) -> AnyRun:
        return await self._in_new_task(self._stage.replay, n)

    async def skip(self, n: int) -> int | MaybeAgain:
        return await self._in_new_task(self._stage.skip, n)

    async def gather(self, positions: Sequence[int]) -> AnyRun | None:
        return await self._in_new_task(self._stage.gather, positions)

    async def restore(self) -> MaybeAgain:
        return await self._in_new_task(self._stage.restore)

    async def size(self) -> int:
        return await self._in_new_task(self._stage.size)

    async def index_view(self) -> Any:
        return await self._in_new_task(self._stage.index_view)

    async def follow(self, order: Any) -> None:
        await self._in_new_task(self._stage.follow, order)

    async def confirm(self) -> MaybeAgain:
        return await self._stage.confirm()

    def reached(self) -> int:
        return self._stage.reached()

    def input_needed(self, stop: int) -> int:
        return self._stage.input_needed(stop)

    def begin_drain(self) -> None:
        self._stage.begin_drain()

    def needs_rest_of(self, input: Any) -> bool:
        return self._stage.needs_rest_of(input)

    def expect_batches(self, size: int, start: int) -> None:
        self._stage.expect_batches(size, start)

    def origins(self, positions: Sequence[int], depth: int) -> Sequence[int]:
        return self._in_turn(partial(self._stage.origins, positions, depth))

    def locate(self, position: int) -> str | None:
        return self._in_turn(partial(self._stage.locate, position))

    def _build(self, node: Node, mark: Mark | None) -> None:
        stage = node.open(self.context, mark)
        if mark is None:
            self._first_state.state = stage.mark().state
        else:
            stage.position = mark.position if node.transparent else mark.base
        self._stage = stage
        self._show(stage)

    def _show(self, stage: Stage) -> None:
        self._lazy = stage.lazy
        self.executor = stage.executor
        self.held = stage.held
        self.dropped_failures = stage.dropped_failures
        self.gives_any_length = stage.gives_any_length
        self.leaves_gaps = stage.leaves_gaps

    async def _in_new_task(self, read: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        (result,) = await self.context.together([partial(read, *arguments)])
        return result

    def _in_turn(self, call: Callable[[], T]) -> T:
        """The first relay on the stack makes `call` and all that later ones add, and returns the last one's result.

        A later relay returns a placeholder. That is right where each stage only returns its input's answer.
        """
        calls = self.context.session.relayed_calls
        calls.append(call)
        result: Any = None
        if len(calls) == 1:
            try:
                for waiting in calls:  # The list grows as we go.
                    result = waiting()
            finally:
                calls.clear()
        answer: T = result
        return answer
