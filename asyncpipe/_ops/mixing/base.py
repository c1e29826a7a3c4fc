"""What the mixtures share. Each adds a `Mixture` node and a `Picker`.

A *pick* is the index of the dataset that an element comes from. A dataset is *exhausted* once it has been picked and
had no element left.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from asyncpipe._checkpoint.marks import Mark, state_of
from asyncpipe._checkpoint.schemas import Many, MarkOf, Schema, count_below
from asyncpipe._engine.buffers import TrackedInput
from asyncpipe._engine.context import Context, ReadMode
from asyncpipe._engine.failures import RunWithFailures, as_run
from asyncpipe._engine.node import Cardinality, Node, Unary
from asyncpipe._engine.pacing import MAX_RUN_LENGTH
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import AGAIN, Stage
from asyncpipe._ops.combination import Combination, outlasts_live_input
from asyncpipe._ops.ending import ENDING_SCHEMA, Ending
from asyncpipe._sources.indexed import Indexed, Items

_MAX_PICKS = MAX_RUN_LENGTH  # Going through so many takes about a time slice.
_READ_AHEAD_BYTES = 16 << 20  # For all the datasets together, unless `ram_budget` is less.
_FEW_DATASETS = 16  # Looking at so many costs less than a run does.
_MAX_SURVEY_SPACING = 8  # In elements for each dataset.
_MAX_PICKS_AHEAD = 1 << 16  # Drawing and counting so many takes a few time slices.

FAILED_PICK = object()  # What `Picker.peek` gives when the next pick has failed.


class Picker:
    """Says which dataset each element of one mixture's stage comes from. It is used on the loop.

    The stage reads ahead for picks that it has only peeked at. So the pick of one dataset must stand when another turns
    out to be exhausted.
    """

    @property
    def is_live(self) -> bool:
        """Whether its picks come from a source that cannot be read again."""
        return False

    async def peek(self, position: int, n: int, exhausted: Collection[int]) -> Any:
        """An array of up to `n` picks for the elements from `position` on, which is empty at the end.

        It may also give `FAILED_PICK` or `AGAIN`. It uses nothing up, since the stage may peek at a pick many times.
        The stage peeks before every read of a dataset, so the cost must not depend on `n`. `exhausted` is in the order
        in which those datasets became so. The stage passes over picks of them.
        """
        raise NotImplementedError

    def advance(self, count: int) -> None:
        """The first `count` of the picks are used up."""

    def take_failure(self) -> list[Any]:
        """Use up the pick for which `peek` has given `FAILED_PICK`, and give a run of its failure."""
        raise NotImplementedError

    def state(self) -> Any:
        """Its part of the stage's mark."""
        raise NotImplementedError

    def close(self) -> None:
        """The stage is closing."""


@dataclass(eq=False, repr=False)
class Mixture(Combination):
    """The base of the mixtures' immutable nodes."""

    depends_on_positions = True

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

    Among many datasets each has few of the next picks, and a read costs as much as a hundred cheap elements. So where
    it may, the stage reads as many at a time as it would from one of two datasets. In a skip, it may only if nobody can
    tell. Under a `take` it may also as far as the picks show that the `take` will need the elements.

    A snapshot, and the answer to `lazy`, each take a *survey* of all the datasets. Surveys are therefore spaced by a
    number of elements in proportion to the datasets. In between, its mark is the last snapshot with a count to skip.
    """

    def __init__(self, node: Mixture, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        first_state = ([None] * len(node.parts), (), None), None
        (marks, exhausted, ending), picker_state = state_of(mark, first_state)
        self._parts = node.parts
        self._stops_when_exhausted = node.stop_on_empty_dataset
        self._inputs = [TrackedInput(Port(context, part, marks[role], role)) for role, part in enumerate(node.parts)]
        self._has_no_effects = [all(map(_has_no_effects, part.walk())) for part in node.parts]
        self._in_memory = list(map(is_in_memory, node.parts))
        self._picker = node.picker(context, picker_state)
        self._ending = Ending(context, ending)
        # An ordered set. A dataset joins it only when its pick is next, so run lengths cannot change the order.
        self._exhausted: dict[int, None] = dict.fromkeys(exhausted)
        self._held: list[list[Any]] = [[] for _ in node.parts]  # Each is reversed, so that `pop` gives the oldest.
        self._may_hold_failures = False
        self._snapshot: Mark | None = None
        datasets = len(node.parts)
        self._survey_spacing = datasets * min(1 + datasets // _FEW_DATASETS, _MAX_SURVEY_SPACING)
        self._lazy = False
        self._lazy_until = 0  # The position up to which `_lazy` serves.
        self._read_length = 0  # What each of two datasets would give for the latest pull.
        budget = context.session.options.ram_budget or _READ_AHEAD_BYTES
        self._read_ahead_bytes = min(budget, _READ_AHEAD_BYTES) // datasets  # For each dataset.
        self._counts_needs = datasets > _FEW_DATASETS and not all(self._has_no_effects)
        self._needed_until: dict[int, int] = {}  # For some datasets, a position before which a `take` needs them.
        self._next_count = 0  # The position at which to work that out again.

    @property
    def lazy(self) -> bool:
        if self.position >= self._lazy_until or len(self._inputs) <= _FEW_DATASETS:
            self._lazy = any(tracked.port.stage.lazy for tracked in self._inputs)
            self._lazy_until = self.position + self._survey_spacing
        return self._lazy

    async def pull(self, n: int) -> list[Any]:
        self._read_length = n // 2
        run = await self._next_run(self.position, n, skipping=False)
        return await self._leftovers(n) if not run and self.context.is_cut_off else run

    def needs_rest_of(self, input: Port) -> bool:
        """A live choice has been dealt with only once it has its element."""
        return self._picker.is_live and outlasts_live_input(input)

    async def _leftovers(self, n: int) -> list[Any]:
        """A drain has ended an input, and one is live. So give all that they have taken, whatever is picked."""
        for held, tracked in zip(self._held, self._inputs, strict=True):
            if self.needs_rest_of(tracked.port):
                continue
            if run := [held.pop() for _ in range(min(n, len(held)))] or await tracked.pull(n):
                return as_run(run)
        return []

    def mark(self) -> Mark:
        if self._snapshot is None or self.position - self._snapshot.base >= self._survey_spacing:
            inputs = zip(self._inputs, self._held, strict=True)
            marks = tuple(tracked.at(tracked.position - len(held)) for tracked, held in inputs)
            state = (marks, tuple(self._exhausted), self._ending.state), self._picker.state()
            self._snapshot = Mark(self.position, state)
        return self._snapshot.at(self.position)

    async def skip(self, n: int) -> int | list[Any]:
        """Skipped inputs are held as placeholders, which `pull` must never see. So it goes on until all are used."""
        n = min(n, _MAX_PICKS)
        skipped = 0
        while skipped < n:
            run = await self._next_run(self.position + skipped, n - skipped, skipping=True)
            if run is AGAIN:
                if not skipped:
                    return AGAIN
            elif not run:
                break
            self.context.passed_over(run)
            skipped += len(run)
        return skipped

    async def gather(self, positions: Sequence[int]) -> list[Any] | None:
        """A replay asks each dataset for just the wanted elements, if it can know which those are."""
        if not self.context.replaying or None in self._lengths:
            return None
        found: list[Any] = []
        while (first := len(found)) < len(positions):
            start = self.position
            n = positions[-1] + 1 - start
            if not any(self._held):
                await self._hold_wanted(n, positions, first)
            run = await self._next_run(start, n, skipping=False)
            if not run and run is not AGAIN:
                break
            self.position += len(run)
            kept = [run[offset] for offset in _offsets(positions, first, start, len(run))]
            self.context.passed_over(run, kept)
            found += kept
        return as_run(found)

    def close(self) -> None:
        for held in self._held:
            held.clear()
        self._picker.close()

    @cached_property
    def _lengths(self) -> list[Cardinality]:
        """How many elements each dataset has, unless it has none."""
        return [math.inf if part.endless() else part.cardinality() for part in self._parts]

    async def _hold_wanted(self, n: int, positions: Sequence[int], first: int) -> None:
        """Hold an input for each of up to `n` picks: the element if it goes to one of `positions`, or a placeholder.

        The exhaustion of a dataset would move the others' elements, so if there may be one, no placeholder is held.
        """
        start = self.position
        n = self._ending.allow(start, min(n, _MAX_PICKS))
        if not n or len(self._exhausted) == len(self._inputs):
            return
        picks = await self._picker.peek(start, n, self._exhausted)
        if not isinstance(picks, np.ndarray):
            return
        counts = {index: count for index, count in enumerate(np.bincount(picks).tolist()) if count}
        if any(self._inputs[index].position + count > (self._lengths[index] or 0) for index, count in counts.items()):
            return
        await self.context.together([partial(self._hold_first, index) for index in counts])
        if any(self._inputs[index].ended or index in self._exhausted for index in counts):
            return
        is_wanted = np.zeros(len(picks), bool)
        is_wanted[_offsets(positions, first, start, len(picks))] = True
        await self.context.together([partial(self._hold_some, index, is_wanted[picks == index]) for index in counts])

    async def _hold_first(self, index: int) -> None:
        """A dataset that never ends may still be empty, and only its first element shows that it is not."""
        tracked = self._inputs[index]
        if not tracked.position and self._parts[index].cardinality() is None:
            self._held[index] = await tracked.gather([0])
            self._may_hold_failures |= type(self._held[index]) is RunWithFailures

    async def _hold_some(self, index: int, is_wanted: Any) -> None:
        """`is_wanted` is an array with a bool for each of a dataset's next picks."""
        tracked = self._inputs[index]
        held = self._held[index]
        start = tracked.position
        offsets = np.flatnonzero(is_wanted[len(held) :]).tolist()
        run: list[Any] = [None] * (len(is_wanted) - len(held))
        elements = await tracked.refetch([start + offset for offset in offsets], start + len(run))
        self._may_hold_failures |= type(elements) is RunWithFailures
        for offset, element in zip(offsets, elements, strict=True):
            run[offset] = element
        self._held[index] = run[::-1] + held

    async def _next_run(self, position: int, n: int, *, skipping: bool) -> list[Any]:
        while n := self._ending.allow(position, min(n, _MAX_PICKS)):
            all_exhausted = len(self._exhausted) == len(self._inputs)
            picks = [] if all_exhausted else await self._peek(position, n)
            if picks is AGAIN:
                return AGAIN
            if picks is FAILED_PICK:
                return self._picker.take_failure()
            if not len(picks):
                self._ending.reach(position)
                break
            run, used = self._take_held(picks)
            while used < len(picks) and self._in_memory[picks[used]]:  # It cannot stall, so the run need not end.
                if not await self._read(picks[used:], skipping=skipping):
                    break
                more, more_used = self._take_held(picks[used:])
                run += more
                used += more_used
            self._picker.advance(used)
            if run:
                return as_run(run) if self._may_hold_failures else run
            if used:
                continue
            if not await self._read(picks, skipping=skipping):
                self._exhausted[int(picks[0])] = None
                if self._stops_when_exhausted:
                    self._ending.reach(position)
        return []

    async def _peek(self, position: int, n: int) -> Any:
        """`Picker.peek`. Under a `take` it now and then looks further, to count what is needed of each dataset."""
        needed = 0
        if self._counts_needs and self.context.mode is ReadMode.EXACT and position >= self._next_count:
            needed = min(self.context.needed_until() - position, _MAX_PICKS_AHEAD)
        picks = await self._picker.peek(position, max(n, needed), self._exhausted)
        if needed <= n or not isinstance(picks, np.ndarray):
            return picks
        self._count_needs(picks)
        self._next_count = position + len(picks) // 2  # Exhausted datasets leave their picks to the others meanwhile.
        return picks[:n]

    def _count_needs(self, picks: Any) -> None:
        """All of the next `picks` will be used, unless the exhaustion of a dataset ends the mixture among them."""
        counts = np.bincount(picks)
        needed_until = {
            index: self._inputs[index].position - len(self._held[index]) + int(counts[index])
            for index in np.flatnonzero(counts).tolist()
        }
        if not self._stops_when_exhausted or all(
            stop <= (self._lengths[index] or 0) for index, stop in needed_until.items()
        ):
            self._needed_until = needed_until

    def _take_held(self, picks: Any) -> tuple[list[Any], int]:
        """The elements for the first `picks`, up to one that needs a read, and how many picks that has used."""
        held = self._held
        exhausted = self._exhausted
        run = []
        passed_over = 0
        for pick in memoryview(picks):  # It gives Python's integers, and converts no more than are used.
            if held[pick]:
                run.append(held[pick].pop())
            elif pick in exhausted:
                passed_over += 1
            else:
                break
        return run, len(run) + passed_over

    def _length_ahead(self, index: int, *, skipping: bool) -> int:
        """How many elements of a dataset it may read at a time, whether they are needed yet or not."""
        has_effects = not self._has_no_effects[index]
        if self.context.replaying or (skipping and has_effects):
            return 0
        tracked = self._inputs[index]
        length = min(self._read_length, self._read_ahead_bytes // (tracked.port.element_bytes + 1))
        if self.context.exact and has_effects:
            return min(length, self._needed_until.get(index, 0) - tracked.position)
        return length

    async def _read(self, picks: Any, *, skipping: bool) -> bool:
        """Get elements of the first pick's dataset, of which none are held, and say whether it had any."""
        index = int(picks[0])
        count = int(np.count_nonzero(picks == index))
        tracked = self._inputs[index]
        tracked.forget_before(tracked.position)
        ahead = self._length_ahead(index, skipping=skipping)
        if skipping and count >= ahead:
            run: list[Any] = [None] * await tracked.skip(count)
        else:
            run = await tracked.pull(max(count, ahead))
        if type(run) is RunWithFailures:
            self._may_hold_failures = True
        self._held[index] = run[::-1]
        return bool(run)


def _offsets(positions: Sequence[int], first: int, start: int, length: int) -> list[int]:
    """Where the `positions` from index `first` on lie within the `length` elements from position `start` on."""
    return [position - start for position in positions[first : bisect_left(positions, start + length)]]


def is_in_memory(dataset: Node) -> bool:
    """Whether reading it has no effects and cannot stall."""
    return all(_has_no_effects(node) and not node.file_sets() for node in dataset.walk())


def _has_no_effects(node: Node) -> bool:
    """Whether its stage only hands on elements that are at hand, in memory or in the block of a file."""
    if isinstance(node, Unary):
        # One that changes nothing, such as `throttle`, is there for its effect.
        return node.ignores_values and (node.stops_early or node.has_no_stage or not node.transparent)
    if isinstance(node, Items):
        return type(node.sequence) in (list, tuple)  # Any other has the user's `__getitem__`.
    return isinstance(node, Indexed) or bool(node.file_sets())
