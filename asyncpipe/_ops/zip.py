"""`zip`: tuples of one element from each input, as long as the shortest lasts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import MarkOf, Schema
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import RunWithFailures, group_failure, same_run_type
from asyncpipe._engine.node import Cardinality
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.combination import Combination, outlasts_live_input


@dataclass(eq=False, repr=False)
class Zip(Combination):
    """The immutable node of `zip`. A failed element fails its tuple, so the inputs stay aligned."""

    kind = "zip"
    depends_on_positions = True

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
        self._node = node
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
                await self._warn_of_unpaired()
                return []
        runs = self._held
        self._held = [same_run_type(run, run[n:]) for run in runs]
        return _tuples(runs, n)

    def mark(self) -> Mark:
        return Mark(self.position, tuple(tracked.at(self.position) for tracked in self._inputs))

    def needs_rest_of(self, input: Port) -> bool:
        return self.context.is_live and outlasts_live_input(input)

    async def _warn_of_unpaired(self) -> None:
        context = self.context
        for held, tracked in zip(self._held, self._inputs, strict=True):
            if context.is_cut_off and tracked.port.context.is_live and (held or await tracked.pull(1)):
                context.warn(f"drain() has ended {context.name} with elements that had no partner yet", "drain")

    async def skip(self, n: int) -> int | None:
        if any(self._held):
            return None
        for tracked in self._inputs:
            n = await tracked.skip(n)
        return n

    async def gather(self, positions: Sequence[int]) -> list[Any] | None:
        """In a replay it reads its inputs side by side, as they work in a run, if that takes none past the end."""
        if not self.context.replaying or any(self._held):
            return None
        parts = self._node.parts
        finite = [role for role, part in enumerate(parts) if not part.endless()] or list(range(len(parts)))
        counts = {parts[role].cardinality() for role in finite}
        if len(finite) > 1 and not self._node.endless() and (len(counts) > 1 or None in counts):
            return None
        runs: dict[int, list[Any]] = {}
        for roles in finite, [role for role in range(len(parts)) if role not in finite]:
            found = await self.context.together([partial(self._inputs[role].gather, positions) for role in roles])
            runs.update(zip(roles, found, strict=True))
            count = min(map(len, runs.values()))
            if count < len(positions):
                ended = [self._inputs[role].port for role in roles if len(runs[role]) == count]
                self.position = min([await port.skip_rest() for port in ended])
                positions = positions[:count]
        return _tuples([runs[role] for role in range(len(parts))], len(positions))


def _tuples(runs: list[list[Any]], count: int) -> list[Any]:
    """The run of the first `count` tuples."""
    tuples = list(zip(*[run[:count] for run in runs], strict=True))
    if RunWithFailures in map(type, runs):
        return RunWithFailures(group_failure(members, covers=False) or members for members in tuples)
    return tuples
