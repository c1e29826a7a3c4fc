"""What the mixtures share. Each adds a `Mixture` node and a `Picker`.

A *pick* is the index of the dataset that an element comes from. A dataset is *exhausted* once it has been picked and
had no element left.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import Many, MarkOf, Schema, count_below
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context
from asyncpipe._engine.failures import RunWithFailures, as_run
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.combination import Combination
from asyncpipe._ops.ending import ENDING_SCHEMA, Ending

_MAX_PICKS = 4096  # Going through so many takes about a time slice.


class Picker:
    """Says which dataset each element of one mixture's stage comes from. It is used on the loop.

    The stage reads ahead for picks that it has only peeked at. So the pick of one dataset must stand when another turns
    out to be exhausted.
    """

    async def peek(self, position: int, n: int, exhausted: Collection[int]) -> list[Any]:
        """Up to `n` picks for the elements from `position` on, or a run of one failure, or none at the end.

        `exhausted` is in the order in which those datasets became so. The stage passes over picks of them.
        """
        raise NotImplementedError

    def advance(self, count: int) -> None:
        """The first `count` of the picks are used up."""

    def state(self) -> Any:
        """Its part of the stage's mark."""
        raise NotImplementedError

    def close(self) -> None:
        """The stage is closing."""


@dataclass(eq=False, repr=False)
class Mixture(Combination):
    """The base of the mixtures' immutable nodes."""

    stop_on_empty_dataset: bool

    def picker(self, context: Context, state: Any) -> Picker:
        """A new picker for one stage, from what `Picker.state` gave, or from None at the start of a pass."""
        raise NotImplementedError

    def picker_schema(self) -> Schema:
        raise NotImplementedError

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _MixtureStage(self, context, mark)

    def arguments(self) -> dict[str, Any]:
        return {"the number of datasets": len(self.parts), "stop_on_empty_dataset": self.stop_on_empty_dataset}

    def state_schema(self) -> Schema:
        """Each dataset's mark at its next element, the exhausted ones and the ending; and then the picker's state."""
        marks = tuple(MarkOf(part) for part in self.parts)
        exhausted = Many(tuple, count_below(len(self.parts)))
        return (marks, exhausted, ENDING_SCHEMA), self.picker_schema()


class _MixtureStage(Stage):
    """Asks each dataset for as many elements as the next picks give it, and holds those until their turn comes.

    It gives what is ready before it reads again, so a stalled dataset holds up only what follows its pick. It runs on
    the loop.

    A snapshot costs time for each dataset, so the stage takes one only after as many elements as there are datasets.
    In between, its mark is the last snapshot with a count to skip.
    """

    def __init__(self, node: Mixture, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        first_state = ([None] * len(node.parts), (), None), None
        (marks, exhausted, ending), picker_state = state_of(mark, first_state)
        self._stops_when_exhausted = node.stop_on_empty_dataset
        self._inputs = [TrackedInput(Port(context, part, marks[role], role)) for role, part in enumerate(node.parts)]
        self._picker = node.picker(context, picker_state)
        self._ending = Ending(context, ending)
        # An ordered set. A dataset joins it only when its pick is next, so run lengths cannot change the order.
        self._exhausted: dict[int, None] = dict.fromkeys(exhausted)
        self._held: list[list[Any]] = [[] for _ in node.parts]  # Each is reversed, so that `pop` gives the oldest.
        self._may_hold_failures = False
        self._snapshot: Mark | None = None

    @property
    def lazy(self) -> bool:
        return any(tracked.port.stage.lazy for tracked in self._inputs)

    async def pull(self, n: int) -> list[Any]:
        return await self._next_run(self.position, n, skipping=False)

    def mark(self) -> Mark:
        if self._snapshot is None or self.position - self._snapshot.base >= len(self._inputs):
            inputs = zip(self._inputs, self._held, strict=True)
            marks = tuple(tracked.at(tracked.position - len(held)) for tracked, held in inputs)
            state = (marks, tuple(self._exhausted), self._ending.state), self._picker.state()
            self._snapshot = Mark(self.position, state)
        return self._snapshot.at(self.position)

    async def skip(self, n: int) -> int:
        """Skipped inputs are held as placeholders, which `pull` must never see. So it goes on until all are used."""
        n = min(n, _MAX_PICKS)
        skipped = 0
        while skipped < n and (run := await self._next_run(self.position + skipped, n - skipped, skipping=True)):
            self.context.passed_over(run)
            skipped += len(run)
        return skipped

    def close(self) -> None:
        for held in self._held:
            held.clear()
        self._picker.close()

    async def _next_run(self, position: int, n: int, *, skipping: bool) -> list[Any]:
        while n := self._ending.allow(position, min(n, _MAX_PICKS)):
            all_exhausted = len(self._exhausted) == len(self._inputs)
            picks = [] if all_exhausted else await self._picker.peek(position, n, self._exhausted)
            if not picks:
                self._ending.reach(position)
                break
            if type(picks) is RunWithFailures:
                self._picker.advance(1)
                return picks
            run, used = self._take_held(picks)
            self._picker.advance(used)
            if run:
                return as_run(run) if self._may_hold_failures else run
            if used:
                continue
            index = picks[0]
            if not await self._read(index, picks.count(index), skipping=skipping):
                self._exhausted[index] = None
                if self._stops_when_exhausted:
                    self._ending.reach(position)
        return []

    def _take_held(self, picks: list[int]) -> tuple[list[Any], int]:
        """The elements for the first `picks`, up to one that needs a read, and how many picks that has used."""
        held = self._held
        exhausted = self._exhausted
        run = []
        passed_over = 0
        for pick in picks:
            if held[pick]:
                run.append(held[pick].pop())
            elif pick in exhausted:
                passed_over += 1
            else:
                break
        return run, len(run) + passed_over

    async def _read(self, index: int, count: int, *, skipping: bool) -> bool:
        """Get up to `count` elements of a dataset of which none are held, and say whether it had any."""
        tracked = self._inputs[index]
        tracked.forget_before(tracked.position)
        run = [None] * await tracked.skip(count) if skipping else await tracked.pull(count)
        if type(run) is RunWithFailures:
            self._may_hold_failures = True
        self._held[index] = run[::-1]
        return bool(run)
