"""The stage of a mixture. A subclass says which input each element comes from."""

from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.schemas import Many, MarkOf, Schema, count_below
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import RunWithFailures, as_run
from asyncpipe._engine.node import Node
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.ending import ENDING_SCHEMA, Ending

_AT_ONCE = 4096


@dataclass(eq=False, repr=False)
class Mixture(Node):
    parts: tuple[Node, ...]
    stop_on_empty_dataset: bool

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.parts

    def arguments(self) -> dict[str, Any]:
        return {"the number of datasets": len(self.parts), "stop_on_empty_dataset": self.stop_on_empty_dataset}

    def shared_schema(self) -> Schema:
        marks = tuple(MarkOf(part) for part in self.parts)
        return marks, Many(tuple, count_below(len(self.parts))), ENDING_SCHEMA

    def rows(self) -> int | None:
        counts = {part.rows() for part in self.parts}
        return counts.pop() if len(counts) == 1 else None


class MixingStage(Stage):
    """Each input is asked for as many elements as the next picks give it, so nothing is read that is not needed.

    For that to hold, a pick of an input must stand when another input turns out to be empty.
    """

    def __init__(self, node: Mixture, context: Context, state: Any) -> None:
        super().__init__(context)
        marks, emptied, ending = state or ([None] * len(node.parts), (), None)
        self._stops = node.stop_on_empty_dataset
        self._inputs = [TrackedInput(Port(context, part, marks[role], role)) for role, part in enumerate(node.parts)]
        self._held: list[list[Any]] = [[] for _ in node.parts]  # each in reverse
        self._flawed = False
        self._ending = Ending(context, ending)
        self._snapshot: Mark | None = None
        # In the order that they were picked and found empty, which reading ahead does not change.
        self.emptied: dict[int, None] = dict.fromkeys(emptied)

    async def picks(self, position: int, n: int) -> list[Any]:
        """Up to `n` indexes of inputs, for the elements from `position` on; or one failure; or none at the end."""
        raise NotImplementedError

    def use(self, count: int) -> None:
        """So many of the picks are used up."""

    def state(self) -> Any:
        """The subclass's half of the mark's state."""
        raise NotImplementedError

    @property
    def lazy(self) -> bool:
        return any(tracked.port.stage.lazy for tracked in self._inputs)

    async def pull(self, n: int) -> list[Any]:
        return await self._next(self.position, n, skipping=False)

    def mark(self) -> Mark:
        if self._snapshot is None or self.position - self._snapshot.base >= len(self._inputs):
            inputs = zip(self._inputs, self._held, strict=True)
            marks = tuple(tracked.at(tracked.position - len(held)) for tracked, held in inputs)
            self._snapshot = Mark(self.position, ((marks, tuple(self.emptied), self._ending.state), self.state()))
        return self._snapshot.at(self.position)

    async def skip(self, n: int) -> int:
        """Skipped inputs are held as placeholders, so it goes on until all of those are used."""
        n, done = min(n, _AT_ONCE), 0
        while done < n and (run := await self._next(self.position + done, n - done, skipping=True)):
            self.context.passed_over(run)
            done += len(run)
        return done

    def close(self) -> None:
        for held in self._held:
            held.clear()

    async def _next(self, position: int, n: int, *, skipping: bool) -> list[Any]:
        held, emptied = self._held, self.emptied
        while n := self._ending.allow(position, min(n, _AT_ONCE)):
            picks = await self.picks(position, n) if len(emptied) < len(held) else []
            if not picks:
                self._ending.reach(position)
                break
            if type(picks) is RunWithFailures:
                self.use(1)
                return picks
            run, passed = [], 0
            for pick in picks:
                if held[pick]:
                    run.append(held[pick].pop())
                elif pick in emptied:
                    passed += 1
                else:
                    break
            self.use(len(run) + passed)
            if run:
                return as_run(run) if self._flawed else run
            if not passed and not await self._read(picks[0], picks.count(picks[0]), skipping):
                emptied[picks[0]] = None
                if self._stops:
                    self._ending.reach(position)
        return []

    async def _read(self, index: int, count: int, skipping: bool) -> bool:
        tracked = self._inputs[index]
        tracked.at(tracked.position)
        run = [None] * await tracked.skip(count) if skipping else await tracked.pull(count)
        self._flawed |= type(run) is RunWithFailures
        self._held[index] = run[::-1]
        return bool(run)
