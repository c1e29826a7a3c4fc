"""What all the grouping operators share. Each adds a `Grouping` node and a `Grouper`, which holds its rule.

An element goes through three steps. A function gives its *answer*, such as its key or its size. The grouper puts it
in a group by that answer. Once the group is complete, it is collated. A failed element has no answer, so it is passed
on at once, and the open groups stay open.
"""

import contextlib
import heapq
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_mismatch, state_of
from asyncpipe._checkpoint.schemas import POSITION_LOG, Either, Many, MarkOf, Schema, count
from asyncpipe._engine.context import Context
from asyncpipe._engine.draining import Flushes
from asyncpipe._engine.failure_log import FailureLog
from asyncpipe._engine.failures import Failure, as_run, same_run_type
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.pacing import CallTimer
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import AGAIN, MaybeAgain, Stage
from asyncpipe._ops.answers import Answers
from asyncpipe._ops.batch import Collation, Collator
from asyncpipe._ops.grouping.grouper import Grouper
from asyncpipe._ops.grouping.stragglers import RECORDS_SCHEMA, VALUES, Record, Stragglers

_MAX_READY = 512  # The most groups that are made in one go, since one long element may complete any number.


@dataclass(eq=False, repr=False)
class Grouping(Unary):
    """The base of the grouping operators' immutable nodes."""

    flushes = True

    def answer_function(self) -> Callable[[Any], Any]:
        """Gives each element's answer. It may be a user's function, and async."""
        raise NotImplementedError

    def grouper(self) -> Grouper:
        """A new grouper, for one stage."""
        raise NotImplementedError

    def collation(self) -> Collation | None:
        """How a complete group becomes an element. Without one, it stays a list."""
        return None

    def misuse_warning(self, element: Any) -> str | None:
        """What to tell the user, if the first element shows that the operator will not do what was meant."""
        return None

    def summary_schema(self) -> Schema:
        """The schema of `Grouper.summary`. By default nothing fits it."""
        return Either()

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return GroupingStage(self, context, mark)

    def state_schema(self) -> Schema:
        """A snapshot, which has five parts, and the records of its stragglers as a sixth if there are any.

        The five are the input's mark at the oldest other element held, the positions of all those as gaps from 0 on,
        how many inputs have been read, `Grouper.offset`, and the failure log. A grouper's summary comes seventh.
        """
        parts = MarkOf(self.input), Many(list, count), count, count, POSITION_LOG
        return Either(parts, (*parts, RECORDS_SCHEMA), (*parts, RECORDS_SCHEMA, self.summary_schema()))

    def state_is_consistent(self, mark: Mark) -> bool:
        """Every record has stragglers, all of which have been read."""
        _, _, inputs_read, _, _, records, _ = _all_parts(mark.state)
        lists = [positions for _, positions, _ in records]
        return all(positions and positions == sorted(positions) and positions[-1] < inputs_read for positions in lists)

    def cardinality(self) -> Cardinality:
        return 0 if self.input.cardinality() == 0 else None


class GroupingStage(Stage):
    """Feeds a grouper, and collates the groups that it completes. It runs on the loop.

    A snapshot costs time for each element held, so the stage takes one only after it has read as many inputs as were
    held at the last. In between, its mark is the last snapshot with a count to skip.
    """

    def __init__(self, node: Grouping, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        input_mark, _, inputs_read, _, cursor, records, summary = _all_parts(state_of(mark, (None, [], 0, 0, None)))
        collation = node.collation()
        self._node = node
        self._grouper = node.grouper()
        if inputs_read:
            self._grouper.restore_summary(summary)
        self._allow_pickle = context.session.options.allow_pickle
        self._stragglers = Stragglers(self._grouper, node.input, records, session=context.session)
        self._port = Port(context, node.input, input_mark, log_usage=self._stragglers.input_decisions)
        self._input = self._answers(self._port)
        self._failures = FailureLog(context, cursor)
        self._flushes = Flushes(context)
        self._has_ended = False
        self._collator = None if collation is None else Collator(context, collation)
        self._grouper_timer = CallTimer()
        self._checked_misuse = False
        self._completing: Iterator[Any] | None = None  # Feeds the grouper the rest of the last run, as it is advanced.
        self._ready: list[Any] = []  # A run of groups that are complete, but not yet collated.
        self._refetched: Iterator[tuple[int, Any, Any]] | None = None  # What a restore has yet to put back.
        self._next_snapshot = 0  # The input position from which on another snapshot is worth its cost.
        self._snapshot = self._take_snapshot() if mark is None else mark.at(mark.base)

    async def restore(self) -> MaybeAgain:
        if self._refetched is None:
            self._refetched = await self._refetch()
        held = next(self._refetched, None)
        if held is None:
            return None
        if list(self._grouper.add_again(*held)):
            raise state_mismatch(self.context.name, "the elements that it held now have other keys or sizes")
        return AGAIN

    async def _refetch(self) -> Iterator[tuple[int, Any, Any]]:
        """The position, the element and the answer of each input that the open groups held at the snapshot."""
        _, gaps, inputs_read, offset, *_ = self._snapshot.state
        self._grouper.begin_restore(self._input.mark(), offset)
        stragglers: list[tuple[int, Any, Any]] = []
        for record in self._stragglers.records:  # First, so that only one copy of the input is at work at a time.
            stragglers += record.values() if record.kind == VALUES else await self._read_stretch(record)
        others = await _read_again(self._input, list(itertools.accumulate(gaps)), inputs_read)
        self._next_snapshot = inputs_read + len(stragglers) + len(gaps)
        by_position = operator.itemgetter(0)
        return heapq.merge(sorted(stragglers, key=by_position), others, key=by_position)

    async def _read_stretch(self, record: Record) -> Iterator[tuple[int, Any, Any]]:
        port = Port(self.context, self._node.input, record.mark(self._node.input, self._allow_pickle))
        with contextlib.closing(self._answers(port)) as answers:
            held = await _read_again(answers, record.positions, record.positions[-1] + 1)
        await port.context.confirm()
        await port.aclose()
        return held

    def _answers(self, port: Port) -> Answers:
        return Answers(self.context, port, self._node.answer_function(), self._grouper.validate)

    async def pull(self, n: int) -> list[Any]:
        await self._make_ready(n)
        ready = self._ready
        run = same_run_type(ready, ready[:n])
        if run and self._collator is not None:
            run = await self._collator.apply(self.position, run, self._bytes_of(run[0]))
        del ready[: len(run)]
        return run

    def mark(self) -> Mark:
        # A snapshot describes only open groups, so it can be taken only when all the complete ones have been given.
        is_due = self._input.position >= self._next_snapshot and self._grouper.is_settled
        if is_due and self._is_between_inputs():
            self._snapshot = self._take_snapshot()
        return self._snapshot.at(self.position)

    def _is_between_inputs(self) -> bool:
        return not self._ready and self._completing is None

    async def skip(self, n: int) -> int | None:
        """It spares only the collation, since the groups depend on every element."""
        if self._ready:  # Their collation may be under way.
            return None
        await self._make_ready(n)
        skipped = min(n, len(self._ready))
        self.context.passed_over(same_run_type(self._ready, self._ready[:skipped]))
        del self._ready[:skipped]
        return skipped

    def close(self) -> None:
        self._refetched = iter(())
        self._ready = []
        self._completing = None
        self._grouper.close()
        self._input.close()
        if self._collator is not None:
            self._collator.close()

    async def _make_ready(self, n: int) -> None:
        """Read until a group is ready, or none is left. The reader wants `n` of them."""
        while not self._ready:
            start = self._input.position
            if self._completing is None:
                if self._has_ended:
                    return
                self._completing = await self._next_groups(n)
            started = perf_counter()
            self._ready = as_run(list(itertools.islice(self._completing, _MAX_READY)))
            if len(self._ready) < _MAX_READY:
                self._completing = None
            if self._input.position > start:
                self._grouper_timer.learn(self._input.position - start, started)

    async def _next_groups(self, n: int) -> Iterator[Any]:
        start = self._input.position
        return self._groups_of(start, *await self._read_inputs(self._inputs_for(n)))

    async def _read_inputs(self, count: int) -> tuple[list[Any], list[Any]]:
        """Up to `count` inputs and their answers, or none if it is time to flush."""
        self._grouper.begin_run(self._input.mark())
        count = self._flushes.allow(self._input.position, count)
        return await self._input.next(count) if count else ([], [])

    def _groups_of(self, start: int, inputs: list[Any], answers: list[Any]) -> Iterator[Any]:
        """The groups that these inputs complete, as they come, or else those that are left."""
        if not inputs:
            left = self._grouper.flush_early() if self._flushes.is_early(start) else self._grouper.flush()
            self._has_ended = not self._flushes.go_on(start)
            return iter(left)
        if not self._checked_misuse:
            self._check_misuse(inputs)
        return self._feed(start, inputs, self._failures.screen(start, answers))

    def _inputs_for(self, n: int) -> int:
        """How many inputs to read for `n` groups, within what the grouper takes in a time slice."""
        if not self._grouper.is_settled:
            return 1
        if not self.context.exact:
            wanted = n * (self._input.position + 1) // (self.position + 1) + 1  # Going by the groups so far.
        elif self._grouper.splits_elements:
            wanted = 1  # One input may complete all the groups.
        else:
            wanted = n  # Each input may complete a group, or fail and so be given by itself.
        return min(wanted, self._grouper_timer.stride)

    def _feed(self, start: int, inputs: list[Any], answers: list[Any]) -> Iterator[Any]:
        """Add a run of inputs to the grouper, and give the complete groups and the failures as they come."""
        add = self._grouper.add
        for position, element, answer in zip(itertools.count(start), inputs, answers):
            if type(answer) is Failure:
                yield answer
            elif complete := add(position, element, answer):
                yield from complete

    def _check_misuse(self, inputs: list[Any]) -> None:
        for element in inputs:
            if type(element) is not Failure:
                self._checked_misuse = True
                if warning := self._node.misuse_warning(element):
                    self.context.warn(warning, "misuse")
                return

    def _bytes_of(self, group: Any) -> int:
        """An estimate, which is 0 if the members are only parts of the elements that were measured."""
        if type(group) is Failure or self._grouper.splits_elements:
            return 0
        return len(group) * self._port.element_bytes

    def _take_snapshot(self) -> Mark:
        held = self._grouper.held_positions()
        positions, input_mark = self._stragglers.update(held, self._input.mark())
        gaps = list(map(operator.sub, positions, [0, *positions]))  # Small numbers keep a state short.
        inputs_read = self._input.position
        self._next_snapshot = inputs_read + len(held)
        state = input_mark, gaps, inputs_read, self._grouper.offset, self._failures.cursor
        records = self._stragglers.records
        if (summary := self._grouper.summary()) is not None:
            return Mark(self.position, (*state, records, summary))
        return Mark(self.position, (*state, records) if records else state)


def _all_parts(state: tuple[Any, ...]) -> tuple[Any, ...]:
    """A snapshot's state with all seven parts, of which the last two may have been left out."""
    defaults = None, None, None, None, None, (), None
    return state + defaults[len(state) :]


async def _read_again(input: Answers, positions: list[int], stop: int) -> Iterator[tuple[int, Any, Any]]:
    """The position, the element and the answer of each input at `positions`. The input then stands at `stop`."""
    inputs, answers = await input.refetch(positions, stop)
    return zip(positions, inputs, answers, strict=True)
