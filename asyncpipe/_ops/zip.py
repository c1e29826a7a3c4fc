"""`zip`: tuples of one element from each input, as long as the shortest lasts."""

from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import MarkOf, Schema
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import RunWithFailures, group_failure, same_run_type
from asyncpipe._engine.node import Cardinality
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.combination import Combination


@dataclass(eq=False, repr=False)
class Zip(Combination):
    """The immutable node of `zip`. A failed element fails its tuple, so the inputs stay aligned."""

    kind = "zip"

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _ZipStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"the number of inputs": len(self.parts)}

    def state_schema(self) -> Schema:
        """Each input's mark at the next tuple."""
        return tuple(MarkOf(part) for part in self.parts)

    def cardinality(self) -> Cardinality:
        counts = [part.cardinality() for part in self.parts]
        known = [count for count in counts if count is not None]
        return min(known) if len(known) == len(counts) or 0 in known else None

    def endless(self) -> bool:
        return all(part.endless() for part in self.parts)


class _ZipStage(Stage):
    """Reads its inputs one after another, on the loop, and asks each for no more than those before it have given.

    A later input may give fewer still, so it holds the surplus of the earlier ones until the next call.
    """

    def __init__(self, node: Zip, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        marks = state_of(mark, [None] * len(node.parts))
        self._inputs = [TrackedInput(Port(context, part, marks[role], role)) for role, part in enumerate(node.parts)]
        self._held: list[list[Any]] = [[] for _ in node.parts]

    @property
    def lazy(self) -> bool:
        return any(tracked.port.stage.lazy for tracked in self._inputs)

    async def pull(self, n: int) -> list[Any]:
        for index, tracked in enumerate(self._inputs):
            if not self._held[index]:
                self._held[index] = await tracked.pull(n)
            n = min(n, len(self._held[index]))
            if not n:
                return []
        runs = self._held
        self._held = [same_run_type(run, run[n:]) for run in runs]
        tuples = list(zip(*[run[:n] for run in runs], strict=True))
        if RunWithFailures in map(type, runs):
            return RunWithFailures(group_failure(members, covers=False) or members for members in tuples)
        return tuples

    def mark(self) -> Mark:
        return Mark(self.position, tuple(tracked.at(self.position) for tracked in self._inputs))

    async def skip(self, n: int) -> int | None:
        if any(self._held):
            return None
        for tracked in self._inputs:
            n = await tracked.skip(n)
        return n
