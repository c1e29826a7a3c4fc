"""The stage protocol. A stage holds an operator's logic and nothing else; its `Port` adds the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.failures import Failure, RunWithFailures

if TYPE_CHECKING:
    from asyncpipe._engine.calls import Calls
    from asyncpipe._engine.context import Context
    from asyncpipe._engine.node import OneToOne, Unary


class Stage:
    """Gives runs: short lists of consecutive elements. Only `pull` and `mark` must be written.

    One call at a time is made to a stage. A call is cancelled only by closing, and `mark` is asked between calls.
    An exception that leaves a call ends the pass.
    """

    position = 0  # elements given or skipped so far; the port keeps it
    gives_any_length = False  # a long run of large elements would take no more memory than they do already
    inline_calls: Calls | None = None  # if its elements are just their results, so that its reader may make them too

    def __init__(self, context: Context) -> None:
        self.context = context

    async def pull(self, n: int) -> list[Any]:
        """From 1 to `n` elements, or none at the end. Return what is ready; the run then belongs to the caller."""
        raise NotImplementedError

    def mark(self) -> Mark:
        """Where it stands. Until `restore` has run the port answers for it."""
        raise NotImplementedError

    async def restore(self) -> None:
        """Refill what it held. Called once, before anything else, if it was built from a mark."""

    async def confirm(self) -> None:
        """A replay through it is over, and nothing of that has been handed on. Raise if the past has changed."""

    async def skip(self, n: int) -> int | None:
        """Move past 1 to `n` elements without computing them, and say how many; 0 at the end.

        None has the port pull and discard them.
        """
        return None

    async def gather(self, positions: Sequence[int]) -> list[Any] | None:
        """The elements at rising `positions`, all of them unless the data ends. None has the port skip and pull."""
        return None

    def close(self) -> None:
        """Let go of files and workers. Its tasks are already cancelled. It must not block or need a running loop."""

    @property
    def lazy(self) -> bool:
        """Whether skipping a few elements spares calls of a user's function."""
        return False

    async def size(self) -> int:
        """The number of elements, for a node with random access."""
        raise NotImplementedError

    def origins(self, positions: Sequence[int], depth: int) -> Sequence[int]:
        """Where `positions` were before the nearest `depth` shards and permutations."""
        return positions

    def locate(self, position: int) -> str | None:
        """The file that a recent element came from, if known."""
        return None

    def expect_batches(self, size: int, start: int) -> None:
        """A hint: from position `start` on, its elements will be stacked `size` at a time."""

    def lend(self) -> Callable[[int], None] | None:
        """For a buffer: let what is pulled from now on keep its room, until the function is told how many were used."""
        return None


def below(length: float, positions: Sequence[int]) -> Sequence[int]:
    """For `gather`: the positions that exist, which are usually all."""
    if not positions or max(positions) < length:
        return positions
    return [position for position in positions if position < length]


class PassThrough(Stage):
    """The stage of a transparent node: it hands on what its input gives, and has no state of its own."""

    def __init__(self, node: Unary, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self.input = context.open(node.input, mark)

    async def pull(self, n: int) -> list[Any]:
        return await self.input.pull(n)

    def mark(self) -> Mark:
        return self.input.mark()

    async def skip(self, n: int) -> int | None:
        return await self.input.skip(n)

    async def gather(self, positions: Sequence[int]) -> list[Any] | None:
        return await self.input.gather(positions)

    @property
    def lazy(self) -> bool:
        return self.input.stage.lazy

    def origins(self, positions: Sequence[int], depth: int) -> Sequence[int]:
        return self.input.stage.origins(positions, depth) if depth else positions

    def locate(self, position: int) -> str | None:
        return self.input.stage.locate(position)

    def lend(self) -> Callable[[int], None] | None:
        return self.input.stage.lend()


class PairWithPosition(PassThrough):
    """Pairs each element with something made from the position that it had where the user wrote the stage."""

    def __init__(self, node: OneToOne, context: Context, mark: Mark | None, depth: int = 0) -> None:
        super().__init__(node, context, mark)
        self.depth = node.beneath + depth

    def pair(self, positions: Sequence[int], run: list[Any]) -> list[Any]:
        raise NotImplementedError

    async def pull(self, n: int) -> list[Any]:
        run = await self.input.pull(n)
        return self._paired(range(self.position, self.position + len(run)), run)

    async def gather(self, positions: Sequence[int]) -> list[Any]:
        run = await self.input.gather(positions)
        return self._paired(positions[: len(run)], run)

    def _paired(self, positions: Sequence[int], run: list[Any]) -> list[Any]:
        if not run:
            return run
        pairs = self.pair(self.origins(positions, self.depth), run)
        if type(run) is RunWithFailures:
            return RunWithFailures(old if type(old) is Failure else new for old, new in zip(run, pairs, strict=True))
        return pairs
