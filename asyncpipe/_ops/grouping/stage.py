"""The stage of every grouping operator. A failed element is passed on at once, and the open groups stay open."""

import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from time import perf_counter
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_mismatch, state_of
from asyncpipe._checkpoint.schemas import POSITION_LOG, Many, MarkOf, Schema, count
from asyncpipe._engine.context import Context
from asyncpipe._engine.failure_log import FailureLog
from asyncpipe._engine.failures import Failure, as_run, same_run_type
from asyncpipe._engine.node import Cardinality, Unary
from asyncpipe._engine.pacing import CallTimer
from asyncpipe._engine.port import Port
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.answers import Answers
from asyncpipe._ops.batch import Batch
from asyncpipe._ops.collator import Collator
from asyncpipe._ops.grouping.grouper import Grouper

_AT_ONCE = 512  # groups made in one go, since one long element may complete any number


@dataclass(eq=False, repr=False)
class Grouping(Unary):
    def grouper(self) -> Grouper:
        raise NotImplementedError

    def question(self) -> Callable[[Any], Any] | None:
        """The user's function of each element."""
        return None

    def functions(self) -> dict[str, Any]:
        fn = self.question()
        return {} if fn is None else {"fn": fn}

    def misuse(self, element: Any) -> str | None:
        """A warning, if a first element shows that the operator will not do what was meant."""
        return None

    def collation(self) -> Batch | None:
        """The batch node whose way of collating makes an element of each group. Without one, groups stay lists."""
        return None

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _GroupingStage(self, context, mark)

    def state_schema(self) -> Schema:
        return MarkOf(self.input), Many(list, count), count, count, POSITION_LOG

    def cardinality(self) -> Cardinality:
        return 0 if self.input.cardinality() == 0 else None


class _GroupingStage(Stage):
    """A snapshot has the input's mark at the oldest element held, and the gaps between the positions of the rest."""

    def __init__(self, node: Grouping, context: Context, mark: Mark | None) -> None:
        super().__init__(context)
        self._node, self._looked = node, False
        self._grouper = grouper = node.grouper()
        input_mark, self._gaps, self._consumed, grouper.offset, cursor = state_of(mark, (None, [], 0, 0, None))
        question, collation = node.question(), node.collation()
        port = Port(context, node.input, input_mark)
        self._answers = Answers(context, port, grouper.measure if question is None else question, grouper.vet)
        self._verdicts = FailureLog(context, cursor)
        self._collator = None if collation is None else Collator(context, collation)
        self._pace = CallTimer()
        self._making: Iterator[Any] | None = None  # the groups that the last run completes
        self._ready: list[Any] = []
        self._snapshot = self._take_snapshot() if mark is None else mark.at(mark.base)

    async def restore(self) -> None:
        grouper, answers = self._grouper, self._answers
        grouper.origin = answers.mark()
        positions = list(accumulate(self._gaps))
        inputs, found = await answers.recall(positions, self._consumed)
        for position, element, answer in zip(positions, inputs, found, strict=True):
            if list(grouper.add_again(position, element, answer)):
                raise state_mismatch(self.context.name, "the elements that it held now have other keys or sizes")
            await self.context.session.slicer.maybe_yield()

    async def pull(self, n: int) -> list[Any]:
        if not await self._prepare(n):
            return []
        ready, collator = self._ready, self._collator
        run = same_run_type(ready, ready[:n])
        if collator is not None:
            members = 0 if type(run[0]) is Failure or self._grouper.splits else len(run[0])
            group_bytes = members * self._answers.tracked.port.element_bytes
            run = await collator.apply(self.position, run, group_bytes)
        del ready[: len(run)]
        return run

    def mark(self) -> Mark:
        settled = not self._ready and self._making is None
        if settled and self._answers.position - self._consumed >= len(self._gaps):  # so that its cost is spread
            self._snapshot = self._take_snapshot()
        return self._snapshot.at(self.position)

    async def skip(self, n: int) -> int | None:
        if self._ready:  # their collation may be under way
            return None
        await self._prepare(n)
        skipped = min(n, len(self._ready))
        self.context.passed_over(same_run_type(self._ready, self._ready[:skipped]))
        del self._ready[:skipped]
        return skipped

    def close(self) -> None:
        self._grouper.groups, self._ready, self._making = {}, [], None
        self._answers.close()
        if self._collator is not None:
            self._collator.close()

    async def _prepare(self, n: int) -> bool:
        """Read until a group is ready, and say whether one is."""
        grouper, answers = self._grouper, self._answers
        while not self._ready:
            inputs: list[Any] = []
            if self._making is None:
                if answers.tracked.ended:
                    return False
                start, grouper.origin = answers.position, answers.mark()
                inputs, found = await answers.next(self._wanted(n))
                found = self._verdicts.screen(start, found)
                self._look_at(inputs)
                self._making = self._groups(start, inputs, found) if inputs else iter(grouper.flush())
            started = perf_counter()
            self._ready = as_run(list(islice(self._making, _AT_ONCE)))
            if len(self._ready) < _AT_ONCE:
                self._making = None
            if inputs:
                self._pace.learn(len(inputs), started)
        return True

    def _look_at(self, inputs: list[Any]) -> None:
        for element in () if self._looked else inputs:
            if type(element) is not Failure:
                self._looked = True
                if warning := self._node.misuse(element):
                    self.context.warn(warning, "misuse")
                return

    def _wanted(self, n: int) -> int:
        if self.context.exact:  # any input may be a failure, and so the next element
            return 1 if self._grouper.splits else min(n, self._pace.stride)
        return min(n * (self._answers.position + 1) // (self.position + 1) + 1, self._pace.stride)

    def _groups(self, start: int, inputs: list[Any], answers: list[Any]) -> Iterator[Any]:
        add = self._grouper.add
        for position, element, answer in zip(itertools.count(start), inputs, answers):
            if type(answer) is Failure:
                yield answer
            elif complete := add(position, element, answer):
                yield from complete

    def _take_snapshot(self) -> Mark:
        groups = self._grouper.groups.values()
        positions = sorted(chain.from_iterable(group.positions for group in groups))
        origin = next(iter(groups)).origin.at(positions[0]) if positions else self._answers.mark()
        self._gaps, self._consumed = list(map(operator.sub, positions, [0, *positions])), self._answers.position
        return Mark(self.position, (origin, self._gaps, self._consumed, self._grouper.offset, self._verdicts.cursor))
